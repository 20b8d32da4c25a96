//! Incremental strategies. Each answers, with logical plans, which stored rows retire and which
//! rows arrive.
//!
//! To add one, implement [`Strategy`]; `examples/custom_strategy.rs` shows how. The built-in
//! ones, [`Auto`] among them, are run through the same trait.

mod append;
mod auto;
pub(crate) mod carry;
mod change;
mod delete_insert;
mod increment;
mod indexed_keys;
mod inputs;
mod insert_overwrite;
mod key;
mod matches;
mod merge;
mod microbatch;
mod partitions;
mod rebuild_reason;
mod refresh_mode;
mod repeats;
mod same_rows;
mod schema_change;
mod snapshot;

use std::fmt::Debug;

use async_trait::async_trait;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan};

pub use append::Append;
pub use auto::Auto;
pub use change::Change;
pub use delete_insert::DeleteInsert;
pub(crate) use increment::stored_rows;
pub use increment::{DEST, Increment, SOURCE};
pub use inputs::InputChange;
pub(crate) use inputs::{LastRun, not_stateful};
pub use insert_overwrite::{InsertOverwrite, PartitionBy};
pub(crate) use key::key_list;
pub use key::{Key, NullKeys, OutsidePredicates};
pub(crate) use merge::Effects;
pub use merge::{Merge, MergeClause, UpdateColumns};
pub use microbatch::{Batch, Microbatch};
pub(crate) use microbatch::{beyond_calendar, in_microseconds};
pub(crate) use partitions::Overwritten;
pub use rebuild_reason::RebuildReason;
pub use refresh_mode::RefreshMode;
pub(crate) use repeats::{may_repeat, repeated_key};
pub use schema_change::OnSchemaChange;
pub(crate) use schema_change::{Evolution, reconcile};
pub(crate) use snapshot::Snapshotting;
pub use snapshot::{CheckColumns, HardDeletes, MetaColumns, Snapshot};

use crate::error::Result;
pub use crate::exec::{Planner, Spool};
pub use crate::prune::{Granularity, KeySet};

/// What a strategy does to the stored rows. Explain, audit and advise reason from it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WriteMode {
    /// It retires nothing, so a row that is selected twice is stored twice.
    Append,
    /// It replaces all stored rows of each [key](Strategy::key_columns) in the batch, which may be many.
    ReplaceGroups,
    /// It replaces whole [partitions](Strategy::partitions).
    ReplacePartitions,
    /// It keeps the table equal to the query, as [`Auto`] does. Such a strategy is always
    /// [stateful](Strategy::is_stateful), and its batch is the whole query.
    ///
    /// The engine rebuilds the table without asking it if the query has changed, depends on the
    /// clock or reads registered data, or if something else has written to the table. It refuses
    /// a rebuild that would lose the rows of source files that have gone.
    Mirror,
    /// Anything else, such as an upsert. Nothing is assumed.
    #[default]
    Other,
}

/// How a model's batch is applied to its table.
///
/// Every batch that a strategy sees has the table's columns and types, under the name [`SOURCE`].
#[async_trait]
pub trait Strategy: Debug + Send + Sync {
    /// The name that logs and the table's history show.
    fn name(&self) -> &str;

    /// What it does with a batch, for `explain`.
    fn describe(&self) -> String {
        self.name().to_owned()
    }

    /// What it does to the stored rows.
    fn write_mode(&self) -> WriteMode {
        WriteMode::Other
    }

    /// Whether each commit records the version of each input, and the strategy's own state. It can
    /// then ask for [`Increment::input_changes`] and [`Increment::state`].
    fn is_stateful(&self) -> bool {
        false
    }

    /// Which stored rows retire and which rows arrive, or that there is [nothing to do](Change::no_op),
    /// or that the table is to be [rebuilt](Change::rebuild).
    async fn plan(&self, increment: &Increment) -> Result<Change>;

    /// The rows of a first build or full refresh. This is also the place to refuse bad settings
    /// before the second run.
    async fn build(&self, _planner: &Planner, batch: LogicalPlan) -> Result<LogicalPlan> {
        Ok(batch)
    }

    /// Checks the rows of a build once they are staged, and before any reader sees them.
    async fn check_build(&self, _planner: &Planner, _staged: LogicalPlan) -> Result<()> {
        Ok(())
    }

    /// Expressions over the table's `columns` whose rows are kept together in files, so that a
    /// file can later be dropped or skipped whole.
    async fn partitions(&self, _planner: &Planner, _columns: &DFSchema) -> Result<Vec<Expr>> {
        Ok(Vec::new())
    }

    /// Columns that [`build`](Self::build) adds and the model does not select. They are NULL in a batch.
    fn own_columns(&self) -> Vec<String> {
        Vec::new()
    }

    /// Settings that give the stored rows their meaning, each with its value if it is set. The
    /// table records them, and refuses an incremental run in which one has changed.
    async fn pinned_settings(
        &self,
        _planner: &Planner,
        _columns: &DFSchema,
    ) -> Result<Vec<(String, Option<String>)>> {
        Ok(Vec::new())
    }

    /// The columns by which stored rows are looked up. The log always keeps their min/max
    /// statistics, and where those cannot prune them, the table gets an index.
    fn key_columns(&self) -> &[String] {
        &[]
    }

    /// For a strategy that skips, changes or deletes rows on purpose, as merge clauses do: a copy
    /// that accepts rows from outside any batch. An audit tries it on the rows that differ from a
    /// rebuild, to tell intended differences from drift.
    fn for_dry_run(&self) -> Option<std::sync::Arc<dyn Strategy>> {
        None
    }

    /// The columns that it updates to values of its own, which an audit leaves out.
    fn computed_columns(&self) -> Vec<String> {
        Vec::new()
    }

    /// Whether a batch may lack stored columns under [`OnSchemaChange::Ignore`].
    fn keeps_missing_columns(&self) -> bool {
        false
    }
}
