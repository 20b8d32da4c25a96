//! Chooses each column's encoding and compression from a sample of its values.
//!
//! Parquet's default tries a dictionary on everything and compresses everything. Ids and hashes
//! gain from neither, and pay for both. Text is plain, since [Spark](super::spark) misreads its deltas.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_comparator};
use datafusion::arrow::compute::{SortOptions, interleave};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::parquet::basic::{Compression, Encoding};
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::parquet::schema::types::ColumnPath;
use itertools::Itertools;

use crate::error::Result;
use crate::prune::hash_rows;
use crate::table::FileSizes;

const SAMPLE_ROWS: usize = 1024;
/// Parquet's delta encoder takes a megabyte however few its rows, so a wide table's later columns go without.
const MOST_DELTA_COLUMNS: usize = 64;
/// Sorted text gets larger pages and dictionaries. Its pages then end with those of other columns,
/// and so keep their statistics.
const SORTED_PAGE_BYTES: usize = 4 << 20;

#[derive(Debug, PartialEq)]
enum Choice {
    /// A dictionary, and Snappy.
    Default,
    /// Bit-packed differences, which leave nothing to compress.
    Deltas,
    Plain(Compression),
}

/// The settings for a file that starts with `batches`, and whose row groups have about `group_rows`.
pub(super) fn properties(
    schema: &Schema,
    batches: &[RecordBatch],
    group_rows: usize,
    sizes: FileSizes,
) -> Result<WriterProperties> {
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let step = rows.div_ceil(SAMPLE_ROWS).max(1);
    let picks = batches.iter().enumerate().flat_map(|(index, batch)| {
        (0..batch.num_rows())
            .step_by(step)
            .map(move |row| (index, row))
    });
    let picks: Vec<_> = picks.collect();
    let mut properties = WriterProperties::builder()
        .set_created_by(concat!("accrete version ", env!("CARGO_PKG_VERSION")).into())
        .set_compression(Compression::SNAPPY)
        .set_data_page_row_count_limit(sizes.page_rows)
        .set_write_batch_size(sizes.page_rows.min(1024));
    let mut delta_columns = 0;
    for (position, field) in schema
        .fields()
        .iter()
        .enumerate()
        .filter(|(_, field)| !field.data_type().is_nested())
    {
        let columns: Vec<_> = batches
            .iter()
            .map(|batch| batch.column(position).as_ref())
            .collect();
        let sample = interleave(&columns, &picks)?;
        let column = || ColumnPath::new(vec![field.name().clone()]);
        if field.data_type().is_string() && is_rising(&sample)? {
            properties = properties
                .set_column_data_page_size_limit(column(), SORTED_PAGE_BYTES)
                .set_column_dictionary_page_size_limit(column(), SORTED_PAGE_BYTES);
        }
        let choice = choose(&sample, group_rows)?;
        delta_columns += usize::from(choice == Choice::Deltas);
        let (encoding, compression) = match choice {
            Choice::Default => continue,
            Choice::Deltas if delta_columns > MOST_DELTA_COLUMNS => {
                (Encoding::PLAIN, Compression::SNAPPY)
            }
            Choice::Deltas => (Encoding::DELTA_BINARY_PACKED, Compression::UNCOMPRESSED),
            Choice::Plain(compression) => (Encoding::PLAIN, compression),
        };
        properties = properties
            .set_column_dictionary_enabled(column(), false)
            .set_column_encoding(column(), encoding)
            .set_column_compression(column(), compression);
    }
    Ok(properties.build())
}

fn is_rising(sample: &ArrayRef) -> Result<bool> {
    let order = make_comparator(sample, sample, SortOptions::default())?;
    Ok((1..sample.len()).all(|row| order(row - 1, row).is_le()))
}

fn choose(sample: &ArrayRef, rows: usize) -> Result<Choice> {
    let values = sample.len() - sample.null_count();
    let hashes = hash_rows(std::slice::from_ref(sample))?;
    let seen = (0..sample.len())
        .filter(|&row| sample.is_valid(row))
        .map(|row| hashes[row])
        .unique()
        .count();
    // By the birthday bound, n draws from d values repeat about n² / 2d times.
    let distinct = match values - seen {
        _ if seen * 2 <= values => seen,
        0 => rows,
        repeats => values * values / (2 * repeats),
    };
    Ok(match sample.data_type() {
        DataType::Int8
        | DataType::Int16
        | DataType::Int32
        | DataType::Int64
        | DataType::Date32
        | DataType::Timestamp(..)
        | DataType::Decimal128(..=18, _) => {
            if is_rising(sample)? || distinct > rows / 32 {
                Choice::Deltas
            } else {
                Choice::Default
            }
        }
        _ if distinct <= rows / 4 => Choice::Default,
        DataType::Utf8View => {
            let text: String = sample.as_string_view().iter().flatten().take(256).collect();
            let packed = snap::raw::Encoder::new()
                .compress_vec(text.as_bytes())
                .map_or(0, |packed| packed.len());
            Choice::Plain(if packed * 10 > text.len() * 9 {
                Compression::UNCOMPRESSED
            } else {
                Compression::SNAPPY
            })
        }
        DataType::Boolean => Choice::Default,
        _ => Choice::Plain(Compression::SNAPPY),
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
            (numbers(&|row| row * 7), Choice::Deltas),
            (numbers(&|row| (random(row) % 9) as i64), Choice::Default),
            (
                texts(&|row| format!("kind {}", random(row) % 50)),
                Choice::Default,
            ),
            (
                texts(&|row| format!("{:x}", random(row))),
                Choice::Plain(Compression::UNCOMPRESSED),
            ),
            (
                texts(&|row| format!("/shop/item/{row}")),
                Choice::Plain(Compression::SNAPPY),
            ),
        ];
        for (sample, expected) in cases {
            assert_eq!(choose(&sample, 100_000).unwrap(), expected);
        }
    }
}
