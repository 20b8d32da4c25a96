//! Analyses of queries and plans, for the layers above.

pub(crate) mod fallible;
pub(crate) mod lineage;
pub(crate) mod row_choice;
pub(crate) mod terms;
