//! Finds the addresses of the stored rows that a delta retires, and reads as few columns as it can.
//!
//! If as many stored rows as retiring ones agree in some columns, those are the rows. Only where there
//! are more are further columns read, and only of those rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch, UInt32Array, UInt64Array};
use datafusion::arrow::compute::{concat_batches, filter_record_batch};
use datafusion::arrow::datatypes::{Schema, UInt32Type, UInt64Type};
use datafusion::catalog::MemTable;
use datafusion::logical_expr::{LogicalPlan, ident};
use foldhash::{HashMap, HashSet};
use futures::TryStreamExt;
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::plans::project;
use super::{DeltaPlanner, Obstacle};
use crate::error::Result;
use crate::exec::{row_hash, row_hashes};
use crate::prune::{KeySet, supports_min_max};
use crate::scan::{FILE, FileSet, FileTable, ROW};
use crate::sql::unique_scan;

/// How many columns are compared at most before all are.
const FEW_COLUMNS: usize = 4;
/// A stored row that agrees with a retiring one: its hash and its address.
type Candidate = (u64, u32, u64);

impl DeltaPlanner {
    /// The addresses in `files` of one stored row for each of `rows`, which have the table's columns.
    pub(super) async fn locate(
        &self,
        files: &Arc<FileSet>,
        rows: LogicalPlan,
    ) -> Result<LogicalPlan> {
        let (rows, budget) = (self.planner.hold(rows).await?, self.planner.budget());
        let account = budget.account("the rows to retire");
        if !budget.charge(&account, 2 * rows.bytes() + 64 * rows.rows()) {
            return Err(Obstacle::ManyRows.into());
        }
        let batches: Vec<_> = rows.stream().try_collect().await?;
        let mut wanted = concat_batches(&rows.stream().schema(), &batches)?;
        let mut table = FileTable::new(files.clone()).with_addresses();
        let mut stages = vec![(0..wanted.num_columns()).collect_vec()];
        if files.bytes() > self.scale.small_bytes() {
            stages.splice(..0, narrow_stages(files, &wanted).await?);
        }
        if let [first, _, ..] = &stages[..] {
            let keys = first.iter().try_fold(KeySet::default(), |keys, &at| {
                keys.with_column(files.schema.field(at).name(), wanted.column(at).clone())
            });
            table = table.near(Arc::new(keys?));
        }
        let mut found = Vec::new();
        for (stage, columns) in stages.iter().enumerate() {
            let hashes = row_hashes(wanted.project(columns)?.columns(), wanted.num_rows())?;
            let mut needed = HashMap::<u64, usize>::default();
            hashes
                .iter()
                .for_each(|hash| *needed.entry(*hash).or_default() += 1);
            let mut candidates = self.candidates(table, columns, &needed).await?;
            candidates.sort_unstable();
            let (mut open, mut undecided) = (HashSet::default(), Vec::new());
            for same in candidates.chunk_by(|a, b| a.0 == b.0) {
                let count = needed.remove(&same[0].0).unwrap_or_default();
                match same.get(..count).ok_or(Obstacle::MissingRow)? {
                    rows if rows.len() == same.len() || stage + 1 == stages.len() => {
                        found.extend(rows)
                    }
                    _ => {
                        open.insert(same[0].0);
                        undecided.extend(same);
                    }
                }
            }
            if !needed.is_empty() {
                return Err(Obstacle::MissingRow.into());
            }
            if undecided.is_empty() {
                break;
            }
            let is_open =
                BooleanArray::from(hashes.iter().map(|it| open.contains(it)).collect_vec());
            wanted = filter_record_batch(&wanted, &is_open)?;
            table = only(files, undecided).await?;
        }
        addresses(files, found)
    }

    /// The rows of `table` whose hash of `columns` is among those `needed`.
    async fn candidates(
        &self,
        table: FileTable,
        columns: &[usize],
        needed: &HashMap<u64, usize>,
    ) -> Result<Vec<Candidate>> {
        let values = columns
            .iter()
            .map(|&at| ident(table.files().schema.field(at).name()));
        let values = vec![
            row_hash(values.collect()).alias("hash"),
            ident(FILE),
            ident(ROW),
        ];
        let rows = self.checked(project(unique_scan("stored", Arc::new(table))?, values)?)?;
        let title = "find the stored rows to update or delete";
        let partitions = crate::exec::execute(&self.planner.state, &rows, title).await?;
        let spawned = |rows| datafusion::physical_plan::common::spawn_buffered(rows, 1);
        let mut batches = futures::stream::select_all(partitions.into_iter().map(spawned));
        let (budget, mut found) = (self.planner.budget(), Vec::new());
        let account = budget.account("the addresses of stored rows");
        while let Some(batch) = batches.try_next().await? {
            let [hashes, rows] =
                [0, 2].map(|at| batch.column(at).as_primitive::<UInt64Type>().values());
            let files = batch.column(1).as_primitive::<UInt32Type>().values();
            let all = itertools::izip!(hashes, files, rows).map(|(a, b, c)| (*a, *b, *c));
            let before = found.len();
            found.extend(all.filter(|it| needed.contains_key(&it.0)));
            if !budget.charge(
                &account,
                2 * size_of::<Candidate>() * (found.len() - before),
            ) {
                return Err(Obstacle::ManyRows.into());
            }
        }
        Ok(found)
    }
}

/// The sets of columns to try before all of them: those that tell `rows` apart best, and are cheap to search.
async fn narrow_stages(files: &FileSet, rows: &RecordBatch) -> Result<Vec<Vec<usize>>> {
    if let Some(largest) = files.files.iter().max_by_key(|file| file.size) {
        largest.footer().await?;
    }
    let sample = rows.slice(0, rows.num_rows().min(4096));
    let mut ranked = Vec::new();
    for (at, field) in files.schema.fields().iter().enumerate() {
        if supports_min_max(field.data_type()) {
            let hashes = row_hashes(&sample.columns()[at..=at], sample.num_rows())?;
            let distinct = HashSet::from_iter(hashes).len();
            let is_indexed = files.has_index(&[field.name()]).await?;
            let overlap = if is_indexed {
                0.0
            } else {
                files.overlap(field.name())
            };
            let is_telling = 8 * distinct > sample.num_rows();
            let is_text = field.data_type().is_string() && !is_indexed;
            let rank = (
                !is_telling,
                overlap > 0.5,
                is_text,
                std::cmp::Reverse(distinct),
            );
            ranked.push((
                rank,
                (overlap * 100.0) as u32,
                !field.data_type().is_integer(),
                at,
            ));
        }
    }
    ranked.sort_unstable();
    let is_telling = ranked.first().is_some_and(|it| !it.0.0);
    // Text costs the most to read, so it waits for the last stage if it can.
    let first = ranked.first().map(|it| it.3);
    ranked.sort_by_key(|it| (Some(it.3) != first, it.0.2));
    let few = ranked.iter().map(|it| it.3).take(FEW_COLUMNS).collect_vec();
    let stages = [
        few.iter()
            .copied()
            .take(usize::from(is_telling))
            .collect_vec(),
        few,
    ];
    Ok(stages
        .into_iter()
        .filter(|it| !it.is_empty())
        .dedup()
        .collect())
}

/// A table of just these rows of `files`.
async fn only(files: &Arc<FileSet>, rows: Vec<Candidate>) -> Result<FileTable> {
    let mut others = BTreeMap::<usize, RoaringTreemap>::new();
    for (_, file, row) in rows {
        others.entry(file as usize).or_default().insert(row);
    }
    for (file, rows) in &mut others {
        let mut all = RoaringTreemap::new();
        all.insert_range(0..files.files[*file].rows().await?);
        *rows = all - &*rows;
    }
    Ok(FileTable::new(files.clone()).with_addresses().only(others))
}

fn addresses(files: &Arc<FileSet>, mut rows: Vec<Candidate>) -> Result<LogicalPlan> {
    rows.sort_unstable_by_key(|it| (it.1, it.2));
    let all =
        datafusion::catalog::TableProvider::schema(&FileTable::new(files.clone()).with_addresses());
    let schema = Arc::new(Schema::new(&all.fields()[files.schema.fields().len()..]));
    let files = UInt32Array::from_iter_values(rows.iter().map(|it| it.1));
    let rows = UInt64Array::from_iter_values(rows.iter().map(|it| it.2));
    let batch = RecordBatch::try_new(schema.clone(), vec![Arc::new(files), Arc::new(rows)])?;
    let table = MemTable::try_new(schema, vec![vec![batch]])?;
    Ok(unique_scan("addresses", Arc::new(table))?)
}
