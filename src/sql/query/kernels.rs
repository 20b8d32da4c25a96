//! The functions that the planner adds by itself, and that no query can name.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, exec_err};

use crate::sql::functions::compare::comparable;
use crate::sql::functions::kernel::Kernel;

/// Gives its argument.
pub(in crate::sql) fn same(returns: DataType) -> Kernel {
    Kernel::new("same", returns, |args| Ok(args[0].clone()))
}

/// Gives its first argument, and fails if the second counts more than one row.
pub(in crate::sql) fn only_row(returns: DataType) -> Kernel {
    Kernel::over_arrays("only_row", returns, |args| {
        let mut counts = args[1].as_primitive::<Int64Type>().iter();
        if counts.any(|count| count > Some(1)) {
            return exec_err!("a subquery that is used as a value gave more than one row");
        }
        Ok(Arc::clone(&args[0]))
    })
}

/// Bytes that are equal for two rows of arguments that are not distinct.
pub(in crate::sql) fn row_key() -> Kernel {
    Kernel::over_arrays("row_key", DataType::Binary, |args| {
        let args = args.iter().map(comparable).collect::<Result<Vec<_>>>()?;
        let fields = args
            .iter()
            .map(|arg| SortField::new(arg.data_type().clone()));
        let rows = RowConverter::new(fields.collect())?.convert_columns(&args)?;
        Ok(Arc::new(rows.try_into_binary()?))
    })
}
