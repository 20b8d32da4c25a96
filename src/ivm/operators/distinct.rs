//! Distinct: a row can come or go only if an equal input row has changed.
//!
//! An inserted row may be a duplicate, so it is never simply added: its key is recomputed.

use super::Rule;
use crate::ivm::node::Node;

pub(super) struct DistinctRows;

impl Rule for DistinctRows {
    fn is_insert_only(&self, _: &Node<'_>) -> bool {
        false
    }

    /// A prepared plan has an aggregate in its place.
    fn has_delta(&self, _: &Node<'_>) -> bool {
        false
    }
}
