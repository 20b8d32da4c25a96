//! Finds the differences that a model makes on purpose.
//!
//! A full refresh passes through no merge clause and no hook under `is_incremental()`, so it has
//! rows that those remove, and lacks values that they set. Their SQL is not read here. It is run
//! on the rows that differ, in a transaction that is given up.

use std::sync::Arc;

use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ident, lit};
use futures::future::BoxFuture;

use crate::drift::DriftKind::{Changed, NeverSelected, NoLongerProduced};
use crate::drift::{Drift, Trace, Unmatched};
use crate::engine::{DryRun, Inspection};
use crate::error::Result;
use crate::strategy::Evolution;
use crate::table::TableVersion;

/// What the model's own statements say to the differences.
#[derive(Default)]
pub(super) struct Intent {
    /// They make these, which are so no drift.
    pub meant: Unmatched,
    /// They would not mend these as a repair does, or refuse the rows.
    pub unclear: Unmatched,
    /// Changed rows that they would delete.
    pub deleted: Unmatched,
}

pub(super) struct Trial<'a> {
    pub model: &'a Inspection,
    pub table: &'a Arc<TableVersion>,
    pub evolution: &'a Evolution,
    pub drift: &'a Drift,
    /// The columns in which a repair keeps the stored values.
    pub kept: &'a [String],
    /// Whether the strategy has conditions or clauses, and so may pass over a row that it is given.
    pub has_clauses: bool,
}

impl<'a> Trial<'a> {
    pub fn intent(self) -> BoxFuture<'a, Result<Intent>> {
        Box::pin(async move {
            let mut intent = Intent::default();
            if self.has_clauses && self.drift.count(NeverSelected) > 0 {
                match unless_refused(self.never_inserted().await)? {
                    Some(meant) => intent.meant = meant,
                    None => intent.unclear = self.drift.all(NeverSelected),
                }
            }
            if self.has_clauses && self.drift.count(Changed) > 0 {
                let tried = unless_refused(self.updates(&mut intent).await)?;
                if tried.is_none() {
                    intent.unclear.add(&self.drift.all(Changed));
                }
            }
            if self.model.edits_each_run() {
                intent.meant.add(&self.undone().await?);
            }
            Ok(intent)
        })
    }

    /// The missing rows that the clauses do not insert, or delete once they match.
    async fn never_inserted(&self) -> Result<Unmatched> {
        let (dry, batch) = (self.dry_run(), self.batch(self.drift.rows(NeverSelected)?)?);
        let once = dry.merge(batch.clone()).await?;
        // A clause may make it an error that a row comes again.
        let rows = unless_refused(dry.merge(batch).await)?.unwrap_or(once);
        self.drift.absent(NeverSelected, Trace::Key, &rows).await
    }

    /// Sorts the changed rows by what the clauses make of their new versions.
    async fn updates(&self, intent: &mut Intent) -> Result<()> {
        let (drift, dry) = (self.drift, self.dry_run());
        let rows = dry.merge(self.batch(drift.rows(Changed)?)?).await?;
        let deleted = drift.absent(Changed, Trace::Key, &rows).await?;
        let mut others = drift.absent(Changed, Trace::NewValues, &rows).await?;
        others.remove(&deleted);
        // A condition such as "the row is newer" says nothing against a row of new logic.
        if !self.model.has_other_logic(self.table) && self.evolution.added.is_empty() {
            let mut left = drift.present(Changed, Trace::OldValues, &rows).await?;
            left.retain(&others);
            others.remove(&left);
            intent.meant.add(&left);
        }
        intent.unclear.add(&others);
        intent.deleted = deleted;
        Ok(())
    }

    /// What the next run would undo of a repair, whatever its batch.
    async fn undone(&self) -> Result<Unmatched> {
        let drift = self.drift;
        if drift.count(NeverSelected) + drift.count(Changed) + drift.count(NoLongerProduced) == 0 {
            return Ok(Unmatched::default());
        }
        let no_rows = LogicalPlanBuilder::new(drift.rows(NeverSelected)?).filter(lit(false))?;
        let (dry, no_rows) = (self.repaired().await?, self.batch(no_rows.build()?)?);
        let Some(rows) = unless_refused(dry.idle(no_rows).await)? else {
            return Ok(Unmatched::default());
        };
        let mut undone = self.as_before_in(&rows).await?;
        // A hook may clear the very rows that the batch then brings.
        if undone.rows() > 0 && self.model.microbatch().is_none() {
            let dry = self.repaired().await?;
            if let Some(rows) = unless_refused(dry.run().await)? {
                undone.retain(&self.as_before_in(&rows).await?);
            }
        }
        Ok(undone)
    }

    /// The differences in which `rows` side with the table.
    async fn as_before_in(&self, rows: &LogicalPlan) -> Result<Unmatched> {
        let mut same = self.drift.absent(NeverSelected, Trace::Key, rows).await?;
        for kind in [Changed, NoLongerProduced] {
            same.add(&self.drift.present(kind, Trace::OldValues, rows).await?);
        }
        Ok(same)
    }

    fn dry_run(&self) -> DryRun {
        self.model.dry_run(self.table, self.evolution)
    }

    async fn repaired(&self) -> Result<DryRun> {
        let dry = self.dry_run();
        dry.edit(self.drift.repair(self.kept)?).await?;
        Ok(dry)
    }

    /// Some of the rebuild's rows, with the columns that the model selects.
    fn batch(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let names = self.evolution.schema.fields().iter().map(|it| it.name());
        let selected = names.filter(|name| !self.evolution.missing.contains(name));
        let rows = LogicalPlanBuilder::new(rows).project(selected.map(ident))?;
        Ok(rows.build()?)
    }
}

/// `None` if the model's statements fail on the rows that they were given.
fn unless_refused<T>(tried: Result<T>) -> Result<Option<T>> {
    match tried {
        Err(error) if error.is_outage() => Err(error),
        tried => Ok(tried.ok()),
    }
}
