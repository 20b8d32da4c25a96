//! Joins on `IS NOT DISTINCT FROM`. DataFusion forgets that NULL matches NULL when it reorders inner
//! joins, so the keys are encoded as bytes, which are never NULL.
//!
//! ```text
//! with t(k, n) as (values (1, 1), (null, 1))
//! select count(*) from t a join t b on a.k is not distinct from b.k join t c on c.n = b.n
//! right: 4
//! DataFusion: 2
//! ```

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::Result;
use datafusion::logical_expr::Expr;

use crate::sql::FunctionId;
use crate::sql::functions::compare::comparable;
use crate::sql::functions::kernel::Kernel;

/// Whether each value on the left is not distinct from its counterpart, as a key for a hash join.
pub(in crate::sql) fn not_distinct(left: Vec<Expr>, right: Vec<Expr>) -> Expr {
    row_key().call(left).eq(row_key().call(right))
}

/// Bytes that are equal for two rows of arguments that are not distinct.
pub(crate) fn row_key() -> Kernel {
    Kernel::over_arrays("row_key", DataType::Binary, |args| {
        let args = args.iter().map(comparable).collect::<Result<Vec<_>>>()?;
        let fields = args
            .iter()
            .map(|arg| SortField::new(arg.data_type().clone()));
        let rows = RowConverter::new(fields.collect())?.convert_columns(&args)?;
        Ok(Arc::new(rows.try_into_binary()?))
    })
    .with_id(FunctionId::RowKey)
}
