//! Hides a value from DataFusion where it assumes too much: that a unique key is still unique after
//! `unnest`, and that a scalar subquery over a column without NULLs is never NULL.
//!
//! ```text
//! select count(*) from (select distinct k
//!   from (select k, unnest([1, 2]) from (select k from (values (1)) t(k) group by k)))
//! right: 1
//! DataFusion: 2
//! ```
//!
//! ```text
//! select (select 1 from (values (1)) t(k) where k > 1) is null
//! right: true
//! DataFusion: false
//! ```

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::sql::FunctionId;
use crate::sql::functions::Typed;
use crate::sql::functions::kernel::Kernel;
use crate::sql::query::nodes::{project, typed_columns};

/// The identity function.
pub(crate) fn kernel(returns: DataType) -> Kernel {
    Kernel::new("same", returns, |args| Ok(args[0].clone())).with_id(FunctionId::FirstArgument)
}

/// The same value, of which DataFusion assumes nothing: it may be NULL, and may repeat.
pub(in crate::sql) fn value(value: Typed) -> Expr {
    kernel(value.data_type).call([value.expr])
}

/// The same rows, with no column known to be unique.
pub(in crate::sql) fn without_unique_keys(plan: LogicalPlan) -> Result<LogicalPlan> {
    if plan.schema().functional_dependencies().is_empty() {
        return Ok(plan);
    }
    let columns = typed_columns(&plan).into_iter().zip(plan.schema().iter());
    let exprs = columns
        .map(|(column, (table, field))| value(column).alias_qualified(table.cloned(), field.name()))
        .collect();
    project(plan, exprs)
}
