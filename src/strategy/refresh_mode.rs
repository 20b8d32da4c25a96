//! Whether a table that equals its query follows changes, or is built whole.

use serde::{Deserialize, Serialize};

/// How a table, a materialized view or an [`Auto`](super::Auto) model is brought up to date. The rows are the same in each mode.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RefreshMode {
    /// Follows the changes to its inputs where that is estimated to cost less than a rebuild.
    #[default]
    Auto,
    /// Follows them wherever that is possible, whatever it costs.
    Incremental,
    /// Rebuilds the table in every run, and keeps no state.
    Full,
}
