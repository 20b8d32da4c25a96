//! Stops `insert_overwrite` when its batch has only part of a partition, which would lose the rest.
//!
//! The batch is compared with the query of a full refresh, in steps that each cost more and see fewer partitions:
//!
//! 1. The two plans may prove that the filter passes a partition whole. That reads nothing.
//! 2. In the other partitions that had stored rows, both sides' rows are counted and their aggregates summed.
//! 3. Where the batch has fewer rows, hashes tell whether a stored row would go.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{DataType, Field, Float64Type};
use datafusion::catalog::MemTable;
use datafusion::common::ScalarValue;
use datafusion::datasource::provider_as_source;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, ident, lit};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::attempt::{Attempt, as_source};
use super::commit::discard;
use crate::delta::{find_field, show_value};
use crate::error::{Error, Result, Warning};
use crate::exec::{conform, numbered, row_hash, select};
use crate::figures::Figures;
use crate::ivm::{DeltaPlanner, Keys, whole_partitions};
use crate::sql::lineage::Origin;
use crate::strategy::{DEST, Increment, Overwritten, SOURCE};

/// The relative tolerance for two sums, whose last digits depend on the order of their terms.
const ROUNDING: f64 = 1e-9;

impl Attempt {
    /// Fails if `overwritten` takes out rows that the model still produces. `query` gave its batch,
    /// and `figures` are those of the change.
    pub(super) fn refuse_partial_overwrite<'a>(
        &'a self,
        increment: &'a Increment,
        query: &'a LogicalPlan,
        overwritten: &'a Overwritten,
        figures: Figures,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let aside = self.within(self.scope.frozen(), self.transaction.dry());
            let found = aside
                .split_partition(increment, query, overwritten, figures)
                .await;
            discard(&aside.transaction.end()).await;
            let partition = match found {
                Ok(Some(partition)) => partition,
                Ok(None) => return Ok(()),
                Err(error) if error.is_outage() => return Err(error),
                // A bad row that the filter keeps out must not stop the model.
                Err(error) => {
                    self.scope
                        .meter()
                        .warn(Warning::UncheckedPartitions(error.to_string()));
                    return Ok(());
                }
            };
            if self.allow_deletes {
                self.scope
                    .meter()
                    .warn(Warning::PartialPartition(partition));
                return Ok(());
            }
            let or_list = if overwritten.is_listed {
                ", and each that `partitions` lists"
            } else {
                ""
            };
            let message = format!(
                "insert_overwrite replaces all of the partition {partition}, but the batch has only a part of what the query produces for it, \
                 so the rest would be lost. Nothing was written; have the incremental filter select each partition whole{or_list}, \
                 or make partition_by finer, or merge on a unique_key, or run with RunOptions::allow_deletes"
            );
            Err(Error::PartialPartition {
                table: self.name.to_string(),
                partition,
                message,
            })
        })
    }

    /// Describes a partition of which the batch has only a part, if there is one.
    fn split_partition<'a>(
        &'a self,
        increment: &'a Increment,
        query: &'a LogicalPlan,
        overwritten: &'a Overwritten,
        figures: Figures,
    ) -> BoxFuture<'a, Result<Option<String>>> {
        Box::pin(async move {
            let mut context = self.context(None);
            context.is_aside = true;
            let whole = match self.rows(context).await {
                Ok(whole) => whole,
                Err(error) if error.is_outage() => return Err(error),
                // A model that cannot be built afresh produces nothing but its batches.
                Err(_) => return Ok(None),
            };
            let (ivm, by) = (self.delta_planner(), &overwritten.by);
            let planner = &ivm.planner;
            let partitions = planner.collect(overwritten.partitions.clone()).await?;
            let proven = whole_partitions(
                planner,
                [query, &whole],
                &by.0,
                &partitions,
                overwritten.is_listed,
            );
            let unproven = BooleanArray::new(!&proven, None);
            let Some(unproven) = keys_among(&ivm, &partitions, &unproven).await? else {
                return Ok(None);
            };
            let (columns, totals) = comparable(increment, query, &whole);
            let sides = || {
                Ok::<_, Error>(Sides {
                    whole: ivm.prepare(as_source(conform(whole.clone(), increment.schema())?)?)?,
                    ivm: &ivm,
                    increment,
                    overwritten,
                    columns: columns.clone(),
                    totals: totals.clone(),
                })
            };
            let words = |partition: Vec<String>| {
                let parts = by.0.iter().zip(partition);
                parts
                    .map(|((column, _), value)| format!("{column} = {value}"))
                    .join(", ")
            };
            // Counts find no fault in a new partition, so leaving those out only saves time, and
            // little where the batch mostly replaces stored rows.
            let mostly_replaces =
                proven.count_set_bits() == 0 && figures.rows_inserted < 2 * figures.rows_deleted;
            if mostly_replaces && totals.is_empty() {
                match sides()?.split_partition(&unproven).await {
                    // A bad row in a new partition must not leave the stored ones unchecked.
                    Err(error) if !error.is_outage() => {}
                    found => return Ok(found?.map(words)),
                }
            }
            let stored = (ivm.rows_with(&increment.stored()?, &unproven, by.of(DEST))).await?;
            let occupied = ivm.keys(stored, &by.of(DEST)).await?;
            if occupied.count() == 0 {
                return Ok(None);
            }
            Ok(sides()?.split_partition(&occupied).await?.map(words))
        })
    }
}

/// The table's columns that both plans compute alike, whichever other rows they see and whenever they
/// run: first those that can be compared exactly, and then the numbers and times that several rows add up to.
fn comparable(
    increment: &Increment,
    batch: &LogicalPlan,
    whole: &LogicalPlan,
) -> (Vec<Expr>, Vec<Expr>) {
    let origins = [batch, whole].map(Origin::of_columns);
    let alike = |field: &Field| {
        let (own, _) = find_field(batch.schema().fields(), field.name())?;
        let (other, _) = find_field(whole.schema().fields(), field.name())?;
        let own = &origins[0][own];
        let is_fixed = own.varies.is_none() && own.literal().is_none() && !own.is_windowed;
        (is_fixed && own.signature == origins[1][other].signature).then_some(own.is_total)
    };
    let (mut columns, mut totals) = (Vec::new(), Vec::new());
    for field in increment.schema().fields() {
        let (column, data_type) = (ident(field.name()), field.data_type());
        match alike(field) {
            Some(false) if !increment.added.contains(field.name()) => columns.push(column),
            Some(true) if data_type.is_numeric() => totals.push(cast(column, DataType::Float64)),
            Some(true) if matches!(data_type, DataType::Date32 | DataType::Timestamp(..)) => {
                totals.push(cast(cast(column, DataType::Int64), DataType::Float64));
            }
            _ => {}
        }
    }
    (columns, totals)
}

/// Those of `partitions` that are `chosen`, if any is.
async fn keys_among(
    ivm: &DeltaPlanner,
    partitions: &RecordBatch,
    chosen: &BooleanArray,
) -> Result<Option<Keys>> {
    if chosen.true_count() == 0 {
        return Ok(None);
    }
    let rows = filter_record_batch(partitions, chosen)?;
    let rows = Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows]])?);
    let rows = LogicalPlanBuilder::scan("partitions", provider_as_source(rows), None)?.build()?;
    let values = rows.schema().iter().map(Expr::from).collect_vec();
    ivm.keys(rows, &values).await.map(Some)
}

/// The stored rows, the batch and the rows of a full refresh, all with the table's columns.
struct Sides<'a> {
    ivm: &'a DeltaPlanner,
    increment: &'a Increment,
    overwritten: &'a Overwritten,
    whole: LogicalPlan,
    columns: Vec<Expr>,
    totals: Vec<Expr>,
}

impl Sides<'_> {
    fn split_partition<'a>(
        &'a self,
        among: &'a Keys,
    ) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        Box::pin(async move {
            let width = self.overwritten.by.0.len();
            let split = |sums: &RecordBatch, row: usize| -> Result<(Vec<ScalarValue>, Vec<f64>)> {
                let (partition, sums) = sums.columns().split_at(width);
                let partition = partition
                    .iter()
                    .map(|it| ScalarValue::try_from_array(it, row));
                let sums = sums.iter().map(|it| match it.is_valid(row) {
                    true => it.as_primitive::<Float64Type>().value(row),
                    false => 0.0,
                });
                Ok((partition.collect::<Result<_, _>>()?, sums.collect()))
            };
            let batch = match (self.overwritten.sizes.clone()).filter(|_| self.totals.is_empty()) {
                Some(sizes) => {
                    let mut columns = sizes.schema().iter().map(Expr::from).collect_vec();
                    columns[width] = cast(columns[width].clone(), DataType::Float64);
                    (self.ivm.planner.collect(select(sizes, columns)?.build()?)).await?
                }
                None => self.sums(&self.overwritten.batch, among).await?,
            };
            let batch: HashMap<_, _> = (0..batch.num_rows())
                .map(|row| split(&batch, row))
                .collect::<Result<_>>()?;
            let (whole, mut is_short) = (self.sums(&self.whole, among).await?, Vec::new());
            for row in 0..whole.num_rows() {
                let (partition, all) = split(&whole, row)?;
                let selected = batch.get(&partition);
                is_short.push(selected.is_none_or(|selected| selected[0] < all[0]));
                if selected.is_some_and(|selected| {
                    selected[0] == all[0] && differ(&selected[1..], &all[1..])
                }) {
                    let values = whole.columns()[..width].iter();
                    return Ok(Some(values.map(|it| show_value(it, row)).collect()));
                }
            }
            let partitions = whole.project(&(0..width).collect_vec())?;
            match keys_among(self.ivm, &partitions, &BooleanArray::from(is_short)).await? {
                Some(short) => self.losing_rows(&short).await,
                None => Ok(None),
            }
        })
    }

    /// Each partition of `rows`, its count, and for each total the sum of its values and of their squares.
    async fn sums(&self, rows: &LogicalPlan, among: &Keys) -> Result<RecordBatch> {
        let partition = self.overwritten.by.of(SOURCE);
        let rows = self.ivm.rows_with(rows, among, partition.clone()).await?;
        let totals = (self.totals.iter()).flat_map(|it| [it.clone(), it.clone() * it.clone()]);
        let sums = std::iter::once(lit(1.0)).chain(totals).enumerate();
        let sums = sums.map(|(at, value)| sum(value).alias(format!("__accrete_sum_{at}")));
        let sums = LogicalPlanBuilder::new(rows).aggregate(numbered(partition), sums)?;
        self.ivm.planner.collect(sums.build()?).await
    }

    /// One of the partitions `short` in which a stored row goes. In the others, the batch only lacks
    /// rows that were never stored.
    async fn losing_rows(&self, short: &Keys) -> Result<Option<Vec<String>>> {
        const SIDES: [&str; 3] = ["stored", "batch", "whole"];
        let (by, stored) = (&self.overwritten.by, self.increment.stored()?);
        let sides = [
            (&stored, DEST),
            (&self.overwritten.batch, SOURCE),
            (&self.whole, SOURCE),
        ];
        let mut counted = Vec::new();
        for (own, (rows, relation)) in SIDES.into_iter().zip(sides) {
            let rows = self.ivm.rows_with(rows, short, by.of(relation)).await?;
            let mut values = numbered(by.of(relation));
            values.push(row_hash(self.columns.clone()).alias("hash"));
            values.extend(SIDES.map(|side| lit(i64::from(side == own)).alias(side)));
            counted.push(LogicalPlanBuilder::new(rows).project(values)?.build()?);
        }
        let mut all = LogicalPlanBuilder::new(counted.remove(0));
        for rows in counted {
            all = all.union(rows)?;
        }
        let partition = all.schema().iter().take(by.0.len());
        let partition = partition.map(Expr::from).collect_vec();
        let row = partition.iter().cloned().chain([ident("hash")]);
        let [stored, batch, whole] = SIDES.map(|side| ident(format!("in_{side}")));
        // A row that the source has updated since also counts as lost, since it looks the same as a deleted one.
        let goes =
            (stored.clone().gt(batch.clone())).or(stored.gt(lit(0_i64)).and(whole.gt(batch)));
        let losing = all
            .aggregate(
                row,
                SIDES.map(|side| sum(ident(side)).alias(format!("in_{side}"))),
            )?
            .filter(goes)?;
        self.ivm.planner.example(losing.build()?, partition).await
    }
}

/// Whether some total differs by more than rounding. Each has its sum, and then that of its squares.
fn differ(a: &[f64], b: &[f64]) -> bool {
    let mut pairs = a.chunks(2).zip(b.chunks(2));
    pairs.any(|(a, b)| (a[0] - b[0]).abs() > ROUNDING * a[1].max(b[1]).sqrt().max(1.0))
}
