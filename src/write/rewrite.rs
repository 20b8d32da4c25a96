//! Changes stored files: drops them, gives them deletion vectors, or compacts them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::compute::{cast, concat, rank};
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::{StreamExt, TryStreamExt};
use roaring::RoaringTreemap;

use super::Writer;
use super::compaction::{Candidate, rewrites, to_optimize};
use super::index::Occasion;
use super::retire::{FileDeletes, deletes};
use super::spark::is_misread;
use crate::error::Result;
use crate::exec::{Purpose, Spool};
use crate::scan::{FileSet, FileTable};
use crate::table::{Edit, WriteHints};

/// A file is rewritten once it has this many dead rows for each live one. At one, a change to half of
/// a table's rows would write as much as a rebuild does.
const DEAD_PER_LIVE: u64 = 2;

/// Which stored files a change rewrites.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Rewrite {
    /// Those whose rows are mostly deleted, and a few small ones.
    AsNeeded,
    /// All, since they hold values that the new schema must not show.
    All,
    /// All, sorted together with the rows that arrive, since the table is small and is to stay in order.
    InOrder,
}

impl Writer {
    /// Drops the files that have no rows left, rewrites some, and writes deletion vectors for the others.
    pub(super) async fn apply_deletes(
        &self,
        stored: &Arc<FileSet>,
        mut deletes: BTreeMap<usize, FileDeletes>,
        rewrite: Rewrite,
    ) -> Result<()> {
        let mut candidates = self.candidates(stored).await?;
        let marks = self.layout.deletion_vectors && self.staged.may_write_vectors();
        for file in &mut candidates {
            if let Some(it) = deletes.get(&file.position) {
                file.live = it.live;
                file.must_rewrite = !marks || it.dead.len() >= DEAD_PER_LIVE * it.live;
            }
            file.must_rewrite |= rewrite == Rewrite::All;
        }
        // Some readers cannot open a table that has deletion vectors, and a small one gains little from them.
        if candidates.iter().map(|file| file.live).sum::<u64>() < self.layout.small_rows {
            for file in &mut candidates {
                file.must_rewrite |= deletes.contains_key(&file.position)
                    || stored.files[file.position].dead_rows() > 0;
            }
        }
        for emptied in candidates.extract_if(.., |file| file.live == 0) {
            self.staged.remove(emptied.position);
            deletes.remove(&emptied.position);
        }
        let groups = rewrites(&candidates, self.layout.sizes);
        let groups = groups.into_iter().map(|group| {
            let changes_rows =
                rewrite == Rewrite::All || group.iter().any(|file| deletes.contains_key(file));
            let files = group.into_iter().map(|file| {
                (
                    file,
                    deletes.remove(&file).map(|it| it.dead).unwrap_or_default(),
                )
            });
            (
                files.collect::<BTreeMap<_, _>>(),
                if changes_rows {
                    Edit::Rows
                } else {
                    Edit::Layout
                },
            )
        });
        let groups: Vec<_> = groups.collect();
        let rewriting = self.rewrite(stored, groups);
        let dead = deletes
            .into_iter()
            .map(|(file, it)| (file, it.dead))
            .collect();
        futures::try_join!(self.staged.add_deletion_vectors(dead), rewriting).map(drop)
    }

    /// Writes the rows of `stored` again in order, without those that `retire` addresses and with those of `arrive`.
    /// Returns how many rows retire and how many arrive.
    pub async fn rewrite_in_order(
        &self,
        stored: &Arc<FileSet>,
        retire: &[LogicalPlan],
        arrive: Option<&LogicalPlan>,
    ) -> Result<(u64, u64)> {
        let mut deletes = deletes(&self.state, stored, retire).await?;
        let retired: u64 = deletes.values().map(|it| it.deleted).sum();
        let mut inputs = Vec::new();
        match arrive {
            Some(rows) if retired > 0 => inputs.push(rows.clone()),
            // A change that turns out to be empty writes nothing.
            Some(rows) => {
                let rows = Spool::of(&self.state, rows, Purpose::Reuse(None)).await?;
                inputs.extend((rows.rows() > 0).then(|| rows.plan()));
            }
            None => {}
        }
        if retired == 0 && inputs.is_empty() {
            return Ok((0, 0));
        }
        let mut survivors = BTreeMap::new();
        for file in 0..stored.files.len() {
            self.staged.remove(file);
            match deletes.remove(&file) {
                Some(it) if it.live == 0 => {}
                it => _ = survivors.insert(file, it.map(|it| it.dead).unwrap_or_default()),
            }
        }
        let survivors = Arc::new(FileTable::new(stored.clone()).only(survivors));
        let mut rows = LogicalPlanBuilder::new(crate::sql::unique_scan("survivors", survivors)?);
        for arrivals in inputs {
            rows = rows.union(arrivals)?;
        }
        let written = self.add(&rows.build()?, WriteHints::AGAIN).await?;
        self.update_indexes(Occasion::Increment).await?;
        let kept = stored.live_rows().await? - retired;
        Ok((retired, written.saturating_sub(kept)))
    }

    /// Does at once all the compaction that runs do a little at a time. No row changes.
    pub async fn optimize(&self, stored: &Arc<FileSet>) -> Result<()> {
        let mut candidates = self.candidates(stored).await?;
        // A curve is fitted to the rows of one write, so statistics cannot tell whether files follow it.
        let mixed = !self.layout.curve.is_empty() && !self.staged.base_is_one_write();
        let checks: Vec<_> = stored
            .files
            .iter()
            .map(|file| file.footer_passes(is_misread))
            .collect();
        let misread: Vec<bool> = futures::stream::iter(checks)
            .buffered(32)
            .try_collect()
            .await?;
        for (file, misread) in candidates.iter_mut().zip(misread) {
            file.must_rewrite = mixed || misread || stored.files[file.position].dead_rows() > 0;
        }
        let to_optimize = to_optimize(&candidates, self.layout.sizes);
        if !to_optimize.is_empty() {
            let files = to_optimize
                .iter()
                .map(|&file| (file, RoaringTreemap::new()));
            self.rewrite(stored, vec![(files.collect(), Edit::Layout)])
                .await?;
        }
        self.update_indexes(Occasion::Optimize).await
    }

    /// Writes the rows of each group's files again, without the dead ones and those given for each.
    async fn rewrite(
        &self,
        stored: &Arc<FileSet>,
        groups: Vec<(BTreeMap<usize, RoaringTreemap>, Edit)>,
    ) -> Result<()> {
        let (mut edits, mut plans) = (Vec::new(), Vec::new());
        for (files, edit) in groups {
            edits.push((files.keys().copied().collect::<Vec<_>>(), edit));
            let table = Arc::new(FileTable::new(stored.clone()).only(files));
            plans.push(crate::sql::unique_scan("survivors", table)?);
        }
        for ((old, edit), new) in edits.into_iter().zip(self.write_again(plans).await?) {
            self.staged.replace(&old, new, edit);
        }
        Ok(())
    }

    async fn candidates(&self, stored: &FileSet) -> Result<Vec<Candidate>> {
        let mut spans = self.spans(stored).unwrap_or_default().into_iter();
        let mut candidates = Vec::new();
        for (position, file) in stored.files.iter().enumerate() {
            let (live, span) = (file.live_rows().await?, spans.next().unwrap_or_default());
            candidates.push(Candidate {
                position,
                live,
                bytes: file.size,
                must_rewrite: false,
                span,
            });
        }
        Ok(candidates)
    }

    /// Each file's bounds on the leading cluster column, as ranks.
    fn spans(&self, stored: &FileSet) -> Option<Vec<Range<u32>>> {
        let bounds = stored.bounds(
            stored
                .schema
                .field_with_name(self.layout.leading_column()?)
                .ok()?,
        )?;
        let mut values = concat(&[&bounds.min, &bounds.max]).ok()?;
        if values.data_type().is_string() {
            // Arrow ranks no views.
            values = cast(&values, &DataType::Utf8).ok()?;
        }
        let ranks = rank(&values, None).ok()?;
        let count = stored.files.len();
        let span = |file| {
            if bounds.min.is_null(file) || bounds.max.is_null(file) {
                0..0
            } else {
                ranks[file]..ranks[count + file]
            }
        };
        Some((0..count).map(span).collect())
    }
}
