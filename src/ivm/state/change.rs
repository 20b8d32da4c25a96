//! What a run does to the tables that hold a view's state.

use datafusion::logical_expr::LogicalPlan;

/// One state table that the commit is to list. Those that a change does not name are dropped.
#[derive(Debug, Clone)]
pub(crate) struct StateChange {
    /// A hash of the part of the query whose rows it holds.
    pub id: String,
    /// The columns by which its rows are looked up, and so sorted.
    pub key: Vec<String>,
    pub edit: StateEdit,
}

#[derive(Debug, Clone)]
pub(crate) enum StateEdit {
    Keep,
    /// These are all its rows.
    Replace(LogicalPlan),
    Update {
        /// Addresses in the stored table.
        retire: LogicalPlan,
        arrive: LogicalPlan,
    },
}
