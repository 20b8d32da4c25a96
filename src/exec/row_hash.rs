//! A 64-bit hash of whole rows, strong enough to compare rows by.
//!
//! DataFusion's own is made for hash tables: it skips NULL, so `(NULL, 5)` and `(5, NULL)` agree.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, UInt64Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::logical_expr::{Expr, ScalarUDF, lit};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::sql;

/// 64 bits that two rows of `values` share only if they are the same, or by a chance of 2^-64.
pub(crate) fn row_hash(values: Vec<Expr>) -> Expr {
    if values.is_empty() {
        return lit(0_u64);
    }
    function().call(values)
}

pub(crate) fn function() -> ScalarUDF {
    sql::kernel("row_hash", DataType::UInt64, |columns| {
        let hashes = row_hashes(columns, columns[0].len())?;
        Ok(Arc::new(UInt64Array::from(hashes)))
    })
}

/// The [`row_hash`] of each of the `rows` rows of `columns`.
pub(crate) fn row_hashes(columns: &[ArrayRef], rows: usize) -> Result<Vec<u64>, ArrowError> {
    let mut hashes = vec![0; rows];
    for column in columns {
        mix_column(&mut hashes, column)?;
    }
    Ok(hashes)
}

fn mix_column(hashes: &mut [u64], column: &ArrayRef) -> Result<(), ArrowError> {
    if let Some(texts) = column.as_string_view_opt() {
        mix(hashes, column, |row| texts.value(row).as_bytes());
    } else if let Some(width) = column.data_type().primitive_width() {
        let data = column.to_data();
        let bytes = &data.buffers()[0][data.offset() * width..];
        mix(hashes, column, |row| &bytes[row * width..][..width]);
    } else {
        let converter = RowConverter::new(vec![SortField::new(column.data_type().clone())])?;
        let rows = converter.convert_columns(std::slice::from_ref(column))?;
        mix(hashes, column, |row| rows.row(row).data());
    }
    Ok(())
}

fn mix<'a>(hashes: &mut [u64], column: &ArrayRef, bytes: impl Fn(usize) -> &'a [u8]) {
    let nulls = column.nulls();
    for (row, hash) in hashes.iter_mut().enumerate() {
        *hash = match nulls.is_some_and(|nulls| nulls.is_null(row)) {
            true => xxh3_64_with_seed(b"NULL", !*hash),
            false => xxh3_64_with_seed(bytes(row), *hash),
        };
    }
}
