//! Our decoder against the crate's, on random files.

use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::{cast, concat_batches, take_record_batch};
use datafusion::arrow::datatypes::{DataType, Int64Type, Schema, TimeUnit};
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::parquet::basic::{Compression, Encoding};
use datafusion::parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};
use fastrand::Rng;
use futures::TryStreamExt;
use itertools::Itertools;

use crate::arrays::BATCH_BYTES;
use crate::error::Result;
use crate::scan::read::{Reader, RowGroupScan};
use crate::scan::row_group::RowGroup;
use crate::scan::selection::Selection;
use crate::scan::zip::decode;
use crate::scan::{DataFile, FileSet};
use crate::storage::Location;

/// Integers of a random width, with runs of equal values and of NULLs.
fn integers(rng: &mut Rng, rows: usize, most_bits: u32) -> Int64Array {
    let shift = 64 - rng.u32(1..=most_bits);
    let (nulls, repeats) = ([0, 0, 5, 50, 100][rng.usize(..5)], [0, 90][rng.usize(..2)]);
    let mut last = Some(0);
    let mut next = |_| {
        if rng.u32(..100) >= repeats {
            last = (rng.u32(..100) >= nulls).then(|| rng.i64(..) >> shift);
        }
        last
    };
    (0..rows).map(&mut next).collect()
}

fn random_rows(rng: &mut Rng, rows: usize) -> RecordBatch {
    let mut typed = |bits, to: DataType| cast(&integers(rng, rows, bits), &to).unwrap();
    let text = |numbers: ArrayRef, longest: u64| -> ArrayRef {
        let text = |it: i64| format!("{}{}", "é".repeat((it as u64 % longest) as usize), it % 999);
        let numbers = numbers.as_primitive::<Int64Type>().iter();
        Arc::new(numbers.map(|it| it.map(text)).collect::<StringArray>())
    };
    let lists = typed(3, DataType::Int64);
    let lists = lists.as_primitive::<Int64Type>().iter();
    let lists = lists.map(|it| it.map(|it| vec![Some(it); it.unsigned_abs() as usize]));
    let columns = [
        (
            "id",
            Arc::new(Int64Array::from_iter_values(7..7 + rows as i64)) as ArrayRef,
        ),
        ("int", typed(32, DataType::Int32)),
        ("big", typed(64, DataType::Int64)),
        ("unsigned", typed(33, DataType::UInt32)),
        (
            "time",
            typed(50, DataType::Timestamp(TimeUnit::Microsecond, None)),
        ),
        ("float", typed(20, DataType::Float32)),
        ("double", typed(40, DataType::Float64)),
        ("price", typed(20, DataType::Decimal128(9, 2))),
        ("total", typed(50, DataType::Decimal128(18, 2))),
        ("huge", typed(60, DataType::Decimal128(30, 2))),
        ("sum", typed(64, DataType::Decimal128(38, 2))),
        ("flag", typed(2, DataType::Boolean)),
        ("short", text(typed(12, DataType::Int64), 4)),
        ("long", text(typed(12, DataType::Int64), 40)),
        (
            "list",
            Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists)),
        ),
    ];
    // A column without NULLs is written as required.
    RecordBatch::try_from_iter(columns).unwrap()
}

fn random_properties(rng: &mut Rng) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_writer_version(
            [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0][rng.usize(..2)],
        )
        .set_compression([Compression::UNCOMPRESSED, Compression::SNAPPY][rng.usize(..2)])
        .set_dictionary_enabled(rng.u8(..3) > 0)
        .set_dictionary_page_size_limit([300, 1 << 20][rng.usize(..2)])
        .set_write_batch_size(rng.usize(10..100))
        .set_data_page_row_count_limit(rng.usize(10..1000));
    for column in ["id", "int", "big", "price", "total"] {
        if rng.bool() {
            properties =
                properties.set_column_encoding(column.into(), Encoding::DELTA_BINARY_PACKED);
        }
    }
    properties.build()
}

fn random_selection(rng: &mut Rng, rows: u32) -> Selection {
    let (run, gap) = ([1, 5, 400][rng.usize(..3)], [1, 30, 400][rng.usize(..3)]);
    let mut end = 0;
    let runs = std::iter::repeat_with(|| {
        let start = end + rng.u32(..=gap);
        end = start + rng.u32(1..=run);
        start..end.min(rows)
    });
    Selection::of_runs(runs.take_while(|run| run.start < rows))
}

fn written(rows: &RecordBatch, properties: WriterProperties) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), Some(properties)).unwrap();
    writer.write(rows).unwrap();
    writer.into_inner().unwrap()
}

/// Some rows of the only row group of a file with these bytes.
async fn read(
    folder: &Path,
    bytes: &[u8],
    rows: Selection,
    uses_index: bool,
    batch_rows: usize,
) -> Result<Vec<RecordBatch>> {
    std::fs::write(folder.join("rows.parquet"), bytes).unwrap();
    let location = Location::on_disk("rows.parquet", folder)?;
    let file = Arc::new(DataFile::new(location, bytes.len() as u64, Vec::new()));
    let footer = match uses_index {
        true => file.paged_footer().await?,
        false => file.footer().await?,
    };
    let schema = Arc::new(Schema::new(footer.columns()));
    let files = FileSet {
        schema: schema.clone(),
        files: vec![file.clone()],
        indexes: None,
        logged_schema: None,
        constants: Vec::new(),
        meter: Arc::default(),
    };
    let reader = Reader {
        batch_rows,
        cores: 4,
        ..Reader::plain(Arc::new(files), schema.clone())
    };
    let scan = RowGroupScan {
        file: 0,
        group: 0,
        rows: footer.rows_of(0),
    };
    let group = RowGroup::new(&reader, &scan, footer)?;
    decode(group, &schema, rows).await?.try_collect().await
}

fn all(rows: u32) -> Selection {
    Selection::of_runs(std::iter::once(0..rows))
}

#[tokio::test(flavor = "multi_thread")]
async fn chosen_rows_are_those_that_the_crate_decodes() {
    let folder = tempfile::tempdir().unwrap();
    for seed in 0..80 {
        let rng = &mut Rng::with_seed(seed);
        // The first are large enough to be decoded on several tasks.
        let count = rng.u32(if seed < 2 { 30_000..40_000 } else { 1..1500 });
        let bytes = written(&random_rows(rng, count as usize), random_properties(rng));
        let builder = ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(bytes.clone()));
        let mut decoder = builder.unwrap().with_batch_size(40_000).build().unwrap();
        let every = decoder.next().unwrap().unwrap();
        for rows in [
            all(count),
            random_selection(rng, count),
            random_selection(rng, count),
        ] {
            let expected: UInt32Array = rows.runs().flatten().collect();
            let expected = take_record_batch(&every, &expected).unwrap();
            let found = read(folder.path(), &bytes, rows, rng.bool(), rng.usize(20..900));
            let found = found.await.unwrap();
            let Some(first) = found.first() else {
                assert_eq!(expected.num_rows(), 0, "seed {seed}");
                continue;
            };
            let found = concat_batches(&first.schema(), &found).unwrap();
            for (found, expected) in found.columns().iter().zip_eq(expected.columns()) {
                let expected = cast(expected, found.data_type()).unwrap();
                assert_eq!(found, &expected, "seed {seed}");
            }
        }
    }
}

#[tokio::test]
async fn a_damaged_page_gives_an_error_that_names_the_file_or_as_many_rows() {
    let (folder, mut errors) = (tempfile::tempdir().unwrap(), 0);
    for seed in 0..20 {
        let rng = &mut Rng::with_seed(seed);
        let whole = written(&random_rows(rng, 200), random_properties(rng));
        let footer = u32::from_le_bytes(*whole[whole.len() - 8..].first_chunk().unwrap());
        for _ in 0..15 {
            let mut bytes = whole.clone();
            bytes[rng.usize(4..whole.len() - 8 - footer as usize)] = rng.u8(..);
            let rows = random_selection(rng, 200);
            match read(folder.path(), &bytes, rows.clone(), rng.bool(), 64).await {
                Ok(found) => {
                    let count: usize = found.iter().map(RecordBatch::num_rows).sum();
                    assert_eq!(count, rows.len());
                }
                Err(error) => {
                    assert!(error.to_string().contains("rows.parquet"), "{error}");
                    errors += 1;
                }
            }
        }
    }
    assert!(errors > 10, "{errors}");
}

#[tokio::test]
async fn long_text_comes_in_batches_of_few_rows_with_or_without_a_dictionary() {
    let folder = tempfile::tempdir().unwrap();
    let texts = (0..400).map(|row| (row % 3).to_string().repeat(100_000));
    let texts = Arc::new(StringArray::from_iter_values(texts)) as ArrayRef;
    let rows = RecordBatch::try_from_iter([("text", texts.clone())]).unwrap();
    for has_dictionary in [false, true] {
        // Without statistics, the footer does not say how much text the codes stand for.
        let properties = WriterProperties::builder()
            .set_dictionary_enabled(has_dictionary)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_write_batch_size(8);
        let bytes = written(&rows, properties.build());
        let found = read(folder.path(), &bytes, all(400), false, 8192)
            .await
            .unwrap();
        assert!((found.iter()).all(|batch| batch.num_rows() <= BATCH_BYTES / 100_000 + 1));
        let found = found.iter().flat_map(|it| it.column(0).as_string_view());
        assert!(found.eq(texts.as_string::<i32>()));
    }
}

#[test]
fn deltas_may_be_wider_than_their_integers() {
    // One miniblock of 32 for 0, 2^32 - 1 and 0, whose least delta is 1 - 2^32.
    let mut page = vec![32, 1, 3, 0, 0xfd, 0xff, 0xff, 0xff, 0x1f, 33];
    page.extend((2 * u128::from(u32::MAX)).to_le_bytes());
    let plain = super::deltas::decode::<4>(&page, 3).unwrap();
    assert_eq!(plain, [0, u32::MAX, 0].map(u32::to_le_bytes).concat());
}
