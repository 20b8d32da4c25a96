//! Asks a table's index whether its keys are distinct. Building the index has compared them already.

use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::error::Result;
use crate::scan::FileTable;

/// Whether `keys` only selects from a table whose index proves that all its rows differ in those columns.
pub(super) async fn are_proven_distinct(keys: &LogicalPlan) -> Result<bool> {
    let Some((table, names)) = stored_columns(keys) else {
        return Ok(false);
    };
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    table.files().is_unique(&names).await
}

/// The table of which `plan` gives some rows, each at most once, and those columns that it gives unchanged.
fn stored_columns(mut plan: &LogicalPlan) -> Option<(FileTable, Vec<String>)> {
    let mut positions: Vec<_> = (0..plan.schema().fields().len()).collect();
    loop {
        plan = match plan {
            LogicalPlan::Filter(filter) => &filter.input,
            LogicalPlan::SubqueryAlias(alias) => &alias.input,
            LogicalPlan::Projection(projection) => {
                let below = |at: &usize| match projection.expr[*at].clone().unalias() {
                    Expr::Column(it) => projection.input.schema().maybe_index_of_column(&it),
                    _ => None,
                };
                positions = positions.iter().filter_map(below).collect();
                &projection.input
            }
            LogicalPlan::TableScan(scan) => {
                let table = source_as_provider(&scan.source).ok()?;
                let name = |at: &usize| scan.projected_schema.field(*at).name().clone();
                let names = positions.iter().map(name).collect();
                return Some((table.downcast_ref::<FileTable>()?.clone(), names));
            }
            _ => return None,
        };
    }
}
