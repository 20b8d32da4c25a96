//! A strategy's answer.

use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ident};
use serde::Serialize;
use serde_json::Value;

use super::RebuildReason;
use super::partitions::{Overwritten, Partitioning};
use crate::error::{Error, Result};
use crate::ivm::StateChange;
use crate::scan::{FILE, ROW};

/// The stored rows that retire and the rows that arrive, as plans that have not run yet.
#[derive(Debug, Clone, Default)]
pub struct Change {
    /// Plans of (file, row number), where a NULL row stands for the whole file.
    pub(crate) retire: Vec<LogicalPlan>,
    pub(crate) arrive: Option<LogicalPlan>,
    /// At most this many retired rows arrive again, changed.
    pub(crate) updates: u64,
    /// More rows that arrive, and whose partitions retire. Those are known once the rows are written.
    pub(crate) replace: Option<(Partitioning, LogicalPlan)>,
    /// The partitions that retire because the batch is taken for all their rows.
    pub(crate) overwritten: Option<Overwritten>,
    pub(crate) rebuild: Option<RebuildReason>,
    pub(crate) state: Option<Value>,
    pub(crate) skips_commit: bool,
    /// All of a mirror's rows, in order, to be written in place of the stored ones. They may read its new state.
    pub(crate) whole: Option<LogicalPlan>,
    /// How many rows `whole` has gained and lost, unless the table counts as rebuilt.
    pub(crate) difference: Option<(u64, u64)>,
    /// The stored rows that `retire` addresses, with the table's columns, if they are at hand.
    pub(crate) retired_rows: Option<LogicalPlan>,
    /// A mirror's state tables. They and `state` are committed with a rebuild too.
    pub(crate) state_tables: Vec<StateChange>,
}

impl Change {
    /// A change in which no row retires or arrives yet. A stateful strategy still commits it, and
    /// so has consumed its inputs' changes.
    pub fn none() -> Self {
        Self::default()
    }

    /// There is nothing to do: nothing commits, and the next run sees the same changes again.
    /// Rows or state that are added to it make it an ordinary change.
    pub fn no_op() -> Self {
        Self {
            skips_commit: true,
            ..Self::default()
        }
    }

    /// The table is to be built as on a full refresh, which also ends the strategy's state.
    /// Rows or state that are added to this answer are not used.
    pub fn rebuild(reason: RebuildReason) -> Self {
        Self {
            rebuild: Some(reason),
            ..Self::default()
        }
    }

    /// Commits `state` with the rows, as JSON, for a later run's [`Increment::state`](super::Increment::state).
    /// A change with none keeps the earlier one. The strategy must be [stateful](super::Strategy::is_stateful).
    pub fn with_state(mut self, state: impl Serialize) -> Result<Self> {
        self.state = Some(serde_json::to_value(state).map_err(Error::external)?);
        Ok(self)
    }

    pub(crate) fn is_no_op(&self) -> bool {
        let has_rows = !self.retire.is_empty() || self.arrive.is_some() || self.whole.is_some();
        self.skips_commit && !has_rows && self.state.is_none()
    }

    /// Retires the rows of `stored`: a plan over [`Increment::stored`](super::Increment::stored)
    /// that has kept its address columns. A row may come more than once.
    pub fn retire(mut self, stored: LogicalPlan) -> Result<Self> {
        let addresses = LogicalPlanBuilder::new(stored)
            .project([ident(FILE), ident(ROW)])
            .map_err(|_| {
                Error::Config(format!(
                    "the rows to retire must keep the columns {FILE} and {ROW} of the stored rows"
                ))
            })?;
        self.retire.push(addresses.build()?);
        Ok(self)
    }

    /// Adds `rows`, which must have the table's columns, matched by name.
    pub fn arrive(mut self, rows: LogicalPlan) -> Result<Self> {
        self.arrive = Some(match self.arrive {
            Some(earlier) => LogicalPlanBuilder::new(earlier)
                .union_by_name(rows)?
                .build()?,
            None => rows,
        });
        Ok(self)
    }

    /// Says that each retired row arrives again, changed, so that the pair counts as one update
    /// rather than as a delete and an insert.
    pub fn as_updates(self) -> Self {
        Self {
            updates: u64::MAX,
            ..self
        }
    }
}
