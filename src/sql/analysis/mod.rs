//! Read-only questions about a query, which the layers above ask.

pub(crate) mod lineage;
pub(crate) mod row_choice;
pub(crate) mod terms;
