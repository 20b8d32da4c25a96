//! Chooses each column's encoding and compression from a sample of its values.
//!
//! Parquet's default tries a dictionary on everything and compresses everything. Ids and hashes
//! gain from neither, and pay for both. Text is plain, since [Spark](crate::write::spark) misreads its deltas.

use datafusion::arrow::array::{Array, ArrayRef, UInt32Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::parquet::schema::types::ColumnDescriptor;
use hashbrown::HashSet;

use super::values::Values;
use crate::error::Result;
use crate::prune::hash_rows;

const SAMPLE_ROWS: usize = 1024;
/// The values on which Snappy is tried.
const COMPRESSED_ROWS: usize = 256;
/// Snappy is used if it leaves no more of their bytes than this.
const USEFUL_PERCENT: usize = 85;
const PAGE_BYTES: usize = 1 << 20;
/// Sorted text gets larger pages and dictionaries. Its pages then end with those of other columns,
/// and so keep their statistics.
const SORTED_PAGE_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// With Snappy. Pages are plain once the dictionary is full.
    Dictionary,
    /// Bit-packed differences, which leave nothing to compress.
    Deltas,
    Snappy,
    Uncompressed,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Choice {
    pub method: Method,
    /// The size at which a page of text ends early, and a dictionary is full.
    pub page_bytes: usize,
}

impl Choice {
    /// For a column that starts with `values`, in row groups of about `group_rows`.
    pub fn new(values: &ArrayRef, column: &ColumnDescriptor, group_rows: usize) -> Result<Self> {
        let valid = values.len() - values.null_count();
        let rows = (0..values.len() as u32).filter(|&row| values.is_valid(row as usize));
        let rows = rows.step_by(valid.div_ceil(SAMPLE_ROWS).max(1));
        let sample = take(values, &UInt32Array::from_iter_values(rows), None)?;
        let is_sorted = is_rising(&sample)?;
        Ok(Self {
            method: method(
                &sample,
                is_sorted,
                column,
                group_rows * valid / values.len().max(1),
            )?,
            page_bytes: if is_sorted {
                SORTED_PAGE_BYTES
            } else {
                PAGE_BYTES
            },
        })
    }
}

fn is_rising(sample: &ArrayRef) -> Result<bool> {
    let order = make_comparator(sample, sample, SortOptions::default())?;
    Ok((1..sample.len()).all(|row| order(row - 1, row).is_le()))
}

/// `sample` has no NULLs, and stands for `rows` values.
fn method(
    sample: &ArrayRef,
    is_sorted: bool,
    column: &ColumnDescriptor,
    rows: usize,
) -> Result<Method> {
    let values = sample.len();
    let head = Values::new(&sample.slice(0, values.min(COMPRESSED_ROWS)), column)?;
    let is_integer = matches!(head, Values::Int32(_) | Values::Int64(_));
    if is_integer && is_sorted {
        return Ok(Method::Deltas);
    }
    let seen = HashSet::<u64>::from_iter(hash_rows(std::slice::from_ref(sample))?).len();
    // By the birthday bound, n draws from d values repeat about n² / 2d times.
    let distinct = match values - seen {
        _ if seen * 2 <= values || values == rows => seen,
        0 => rows,
        repeats => values * values / (2 * repeats),
    };
    Ok(match head {
        Values::Boolean(_) => Method::Snappy,
        _ if is_integer && distinct > rows / 32 => Method::Deltas,
        _ if distinct <= rows / 4 => Method::Dictionary,
        _ => {
            let mut plain = Vec::new();
            head.plain(&mut plain);
            let packed = snap::raw::Encoder::new().compress_vec(&plain);
            // The lengths before text always shrink a little.
            let lengths = match sample.data_type() {
                DataType::Utf8View => 2 * values.min(COMPRESSED_ROWS),
                _ => 0,
            };
            match packed.map_or(0, |it| it.len() + lengths) * 100 > plain.len() * USEFUL_PERCENT {
                true => Method::Uncompressed,
                false => Method::Snappy,
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{Int64Array, StringViewArray};
    use xxhash_rust::xxh3::xxh3_128;

    use super::*;

    #[test]
    fn each_kind_of_column_gets_its_encoding() {
        let random = |row: i64| xxh3_128(&row.to_le_bytes());
        let numbers = |value: &dyn Fn(i64) -> i64| {
            Arc::new((0..1024).map(value).collect::<Int64Array>()) as ArrayRef
        };
        let texts = |value: &dyn Fn(i64) -> String| {
            Arc::new(StringViewArray::from_iter_values((0..1024).map(value))) as ArrayRef
        };
        let cases = [
            (numbers(&|row| row * 7), Method::Deltas),
            (numbers(&|row| (random(row) % 9) as i64), Method::Dictionary),
            (
                texts(&|row| format!("kind {}", random(row) % 50)),
                Method::Dictionary,
            ),
            (
                texts(&|row| format!("{:x}", random(row))),
                Method::Uncompressed,
            ),
            (texts(&|row| format!("/shop/item/{row}")), Method::Snappy),
            (
                Arc::new(Int64Array::from_iter(
                    (0..4096).map(|row| (row % 2 == 1).then(|| (random(row) % 9) as i64)),
                )),
                Method::Dictionary,
            ),
        ];
        for (sample, expected) in cases {
            let column = super::super::tests::descriptor(sample.data_type());
            let choice = Choice::new(&sample, &column, 100_000).unwrap();
            assert_eq!(choice.method, expected);
        }
    }
}
