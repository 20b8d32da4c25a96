//! Finds the differences from a rebuild that a model makes on purpose.
//!
//! A full refresh runs neither merge clauses nor hooks under `is_incremental()`. So it has rows that those would
//! remove, and lacks values that they would set. Instead of analysing their SQL, this runs it on the differing rows, in
//! a transaction that is rolled back.

use std::sync::Arc;

use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ident, lit};
use futures::future::BoxFuture;

use crate::drift::DriftKind::{Changed, NeverSelected, NoLongerProduced};
use crate::drift::{Drift, Trace, Unmatched};
use crate::engine::{DryRun, Inspection};
use crate::error::Result;
use crate::strategy::Evolution;
use crate::table::TableVersion;

/// The differences, sorted by what the model's own clauses and hooks do to them.
#[derive(Default)]
pub(super) struct Intent {
    /// Differences that they cause on purpose. These are not drift.
    pub meant: Unmatched,
    /// Differences that they would resolve otherwise than a repair does, or fail on.
    pub unclear: Unmatched,
    /// Changed rows that they would delete.
    pub deleted: Unmatched,
}

pub(super) struct IntentCheck<'a> {
    pub model: &'a Inspection,
    pub table: &'a Arc<TableVersion>,
    pub evolution: &'a Evolution,
    pub drift: &'a Drift,
    /// The columns in which a repair keeps the stored values.
    pub kept: &'a [String],
    /// Whether the strategy has conditions or clauses, and so may ignore a row of its batch.
    pub has_clauses: bool,
}

impl<'a> IntentCheck<'a> {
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

    /// The missing rows that the clauses do not insert, or that they delete on the next run.
    async fn never_inserted(&self) -> Result<Unmatched> {
        let (dry, batch) = (self.dry_run(), self.batch(self.drift.rows(NeverSelected)?)?);
        let once = dry.merge(batch.clone()).await?;
        // The second merge may fail, since a clause can raise an error for a matched row.
        let rows = unless_refused(dry.merge(batch).await)?.unwrap_or(once);
        self.drift.absent(NeverSelected, Trace::Key, &rows).await
    }

    /// Merges the new versions of the changed rows, and sorts the rows by the result.
    async fn updates(&self, intent: &mut Intent) -> Result<()> {
        let (drift, dry) = (self.drift, self.dry_run());
        let rows = dry.merge(self.batch(drift.rows(Changed)?)?).await?;
        let deleted = drift.absent(Changed, Trace::Key, &rows).await?;
        let mut others = drift.absent(Changed, Trace::NewValues, &rows).await?;
        others.remove(&deleted);
        // After a change of logic, a failed condition such as "the row is newer" does not show that the old row is
        // meant.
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

    /// The repairs that the next run would undo, even with an empty batch.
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
        // A hook may delete rows that the real batch then inserts again, so check with a real run too.
        if undone.rows() > 0 && self.model.microbatch().is_none() {
            let dry = self.repaired().await?;
            if let Some(rows) = unless_refused(dry.run().await)? {
                undone.retain(&self.as_before_in(&rows).await?);
            }
        }
        Ok(undone)
    }

    /// The differences in which `rows` agree with the stored table rather than the rebuild.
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
