//! Why a model that can be refreshed incrementally was built whole.

/// Why a table, an [`Auto`](super::Auto) model, or one with a strategy of the caller's own, was built whole.
///
/// It displays as a clause that can follow "rebuilt, since".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RebuildReason {
    /// There is no table yet, or a full refresh was asked for.
    #[error("the table is built anew")]
    FullBuild,
    /// Another strategy or materialization built the table.
    #[error("the table was not built as an auto model")]
    StrategyChanged,
    /// A statement or another tool has written to the table.
    #[error("something other than the model has changed the table's rows")]
    TableChanged,
    /// The query's plan is not the one that gave the stored rows.
    #[error("the model's logic, an input's columns or accrete itself has changed")]
    LogicChanged,
    /// A setting that shapes a table's files, or a constraint that its rows must meet, is not as it was.
    #[error("the model's layout, constraints or hooks have changed")]
    SettingsChanged,
    /// The model or the run has [`RefreshMode::Full`](super::RefreshMode::Full).
    #[error("its refresh mode is full")]
    FullRefreshMode,
    /// The table's state is damaged, or the last run kept none.
    #[error("the table's state is lost")]
    StateLost,
    /// A table's query reads the rows of its last run.
    #[error("the query reads its own table")]
    ReadsItself,
    /// A table's query calls a function of the caller's own, and its model names no [logic](crate::Model::logic).
    #[error(
        "the query calls {function}(), and the model has no Model::logic to tell when that changes"
    )]
    UnversionedFunction {
        /// Its name.
        function: String,
    },
    /// The query may give other rows for the same inputs.
    #[error("the query calls {function}(), which depends on the clock or on chance")]
    VolatileFunction {
        /// Such as `now` or `random`.
        function: String,
    },
    /// An input has no versions, as registered data has none.
    #[error("{input} is neither a table nor files, so its changes are not known")]
    UntrackedInput {
        /// Its name.
        input: String,
    },
    /// An input's changes since the last run cannot be read.
    #[error("the changes to {input} are not known: {cause}")]
    UnknownChanges {
        /// Its name.
        input: String,
        /// Such as a removed file, or a vacuumed version.
        cause: String,
    },
    /// No key bounds the rows that a change can affect.
    #[error("a change can reach any row through {operator}")]
    Unbounded {
        /// The part of the query, such as `a limit`.
        operator: String,
    },
    /// A large share of the inputs has changed.
    #[error("so much of its inputs has changed that a rebuild is cheaper")]
    LargeChange,
    /// The changes affect a large share of the table.
    #[error("the changes reach so many of its rows that a rebuild is cheaper")]
    ManyRowsAffected,
    /// Following a change of this size has lately taken longer than a rebuild.
    #[error("following such a change takes longer than a rebuild")]
    SlowRefresh,
    /// Rows that differ tie in the order of a window function or an aggregate, so which of them an earlier run chose is not known.
    #[error("rows tie in the order of a window function or an aggregate")]
    Ties,
    /// The incremental plan failed, as it may on rows that the query never sees together.
    #[error("the changes could not be followed: {cause}")]
    RefreshFailed {
        /// The error's message.
        cause: String,
    },
    /// The reason of a strategy of the caller's own.
    #[error("{0}")]
    Other(String),
}
