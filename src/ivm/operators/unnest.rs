//! Unnest: a changed row is unnested like any other.
//!
//! Only the columns that are repeated beside the unnested ones can be keys.

use datafusion::logical_expr::{Expr, LogicalPlan, Unnest};

use super::{Rule, UNSUPPORTED};
use crate::ivm::plans::columns;

impl Rule for Unnest {
    fn input_expr(&self, input: &LogicalPlan, at: usize) -> Option<Expr> {
        let from = self.dependency_indices[at];
        let is_unnested = self.struct_type_columns.contains(&from)
            || self.list_type_columns.iter().any(|(list, _)| *list == from);
        (!is_unnested).then(|| columns(input, &[from]).remove(0))
    }

    fn obstacle(&self) -> &'static str {
        UNSUPPORTED
    }
}
