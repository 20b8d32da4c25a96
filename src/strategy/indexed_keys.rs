//! Asks a table's index whether its keys are distinct. Building the index has compared them already.

use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::LogicalPlan;

use crate::error::Result;
use crate::scan::FileTable;
use crate::sql::lineage::Origin;

/// Whether `keys` only selects from a table whose index proves that all its rows differ in those columns.
pub(super) async fn are_proven_distinct(keys: &LogicalPlan) -> Result<bool> {
    use LogicalPlan::{Filter, Projection, SubqueryAlias, TableScan};
    let mut rows = keys;
    while let Filter(_) | Projection(_) | SubqueryAlias(_) = rows {
        rows = rows.inputs()[0];
    }
    let TableScan(scan) = rows else {
        return Ok(false);
    };
    let source = source_as_provider(&scan.source).ok();
    let Some(table) = source
        .as_ref()
        .and_then(|it| it.downcast_ref::<FileTable>())
    else {
        return Ok(false);
    };
    let origins = Origin::of_columns(keys);
    let columns = origins.iter().filter_map(Origin::unchanged);
    let columns: Vec<_> = columns.map(|(_, name)| name.as_str()).collect();
    table.files().is_unique(&columns).await
}
