//! `explain`, `audit` and `advise` for a project's models, with what their configs and tests add.

pub(super) mod advise;
pub(super) mod audit;
mod explain;
