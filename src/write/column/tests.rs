//! Each encoding against the `parquet` crate: its reader must give the rows back, and its writer the same statistics.

use std::sync::Arc;

use datafusion::arrow::array::{
    BooleanArray, Decimal128Array, Float64Array, Int16Array, Int32Array, Int64Array, RecordBatch,
    StringViewArray,
};
use datafusion::arrow::compute::{cast, concat_batches, nullif};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::parquet::arrow::arrow_reader::{
    ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use datafusion::parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use datafusion::parquet::file::metadata::{PageIndexPolicy, ParquetMetaData};
use datafusion::parquet::file::properties::WriterProperties;
use fastrand::Rng;

use super::choice::Method;
use super::*;

const PAGE_ROWS: usize = 300;

pub(super) fn descriptor(data_type: &DataType) -> ColumnDescPtr {
    let schema = Schema::new(vec![Field::new("c", data_type.clone(), true)]);
    let leaves = ArrowSchemaConverter::new().convert(&schema).unwrap();
    leaves.column(0)
}

/// Numbers of any width and both signs, with runs, as one of the types that we encode.
fn random_column(rng: &mut Rng) -> ArrayRef {
    let (shift, repeats, mut last) = (rng.u32(0..64), rng.choice([0, 50, 98]).unwrap(), 0);
    let rows = rng.choice([1, 2, 9, 66, 258, 600, 1000]).unwrap();
    let numbers = Vec::from_iter((0..rows + 3).map(|_| {
        if rng.u8(0..100) >= repeats {
            last = rng.i64(..) >> shift;
        }
        last
    }));
    let numbers = numbers.into_iter();
    let decimals = |precision: u8| -> ArrayRef {
        let limit = 10_i128.pow(precision.into());
        let values = numbers.clone().map(|it| i128::from(it) * 999_983 % limit);
        let values = Decimal128Array::from_iter_values(values);
        Arc::new(values.with_precision_and_scale(precision, 1).unwrap())
    };
    let doubles = Float64Array::from_iter_values(numbers.clone().map(|it| match it {
        -1 => -0.0,
        _ => it as f64 / 8.0,
    }));
    let prefix = ["", "é", "https://example.com/", &"long ".repeat(12)][rng.usize(0..4)].to_owned();
    let column: ArrayRef = match rng.u8(0..10) {
        0 => Arc::new(BooleanArray::from_iter(numbers.map(|it| Some(it < 0)))),
        1 => Arc::new(Int16Array::from_iter_values(numbers.map(|it| it as i16))),
        2 => Arc::new(Int32Array::from_iter_values(numbers.map(|it| it as i32))),
        3 => Arc::new(Int64Array::from_iter_values(numbers)),
        4 => cast(&doubles, &DataType::Float32).unwrap(),
        5 => Arc::new(doubles),
        6 | 7 => decimals(rng.choice([1, 9, 18, 19, 30, 38]).unwrap()),
        _ => Arc::new(StringViewArray::from_iter_values(numbers.map(
            |it| match it {
                0 => String::new(),
                _ => format!("{prefix}{it}"),
            },
        ))),
    };
    let share = rng.choice([0, 0, 30, 99, 100]).unwrap();
    let nulls = BooleanArray::from_iter((0..rows + 3).map(|_| Some(rng.u8(0..100) < share)));
    nullif(&column, &nulls).unwrap().slice(3, rows)
}

fn pages(column: &ArrayRef) -> impl Iterator<Item = ArrayRef> {
    let starts = (0..column.len()).step_by(PAGE_ROWS);
    starts.map(|start| column.slice(start, PAGE_ROWS.min(column.len() - start)))
}

fn batch(column: &ArrayRef) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable([("c", column.clone(), true)]).unwrap()
}

fn ours(column: &ArrayRef, choice: Choice) -> Vec<u8> {
    let mut encoder = ChunkEncoder::new(descriptor(column.data_type()), choice, column.len());
    pages(column).for_each(|page| encoder.write(&page).unwrap());
    let (bytes, closed) = encoder.close().unwrap();
    let writer = ArrowWriter::try_new(Vec::new(), batch(column).schema(), None).unwrap();
    let (mut file, _) = writer.into_serialized_writer().unwrap();
    let mut group = file.next_row_group().unwrap();
    Chunk::Flat(bytes, closed).append_to(&mut group).unwrap();
    group.close().unwrap();
    file.into_inner().unwrap()
}

fn theirs(column: &ArrayRef) -> Vec<u8> {
    let properties = WriterProperties::builder().set_data_page_row_count_limit(PAGE_ROWS);
    let schema = batch(column).schema();
    let mut writer = ArrowWriter::try_new(Vec::new(), schema, Some(properties.build())).unwrap();
    pages(column).for_each(|page| writer.write(&batch(&page)).unwrap());
    writer.into_inner().unwrap()
}

fn read(file: Vec<u8>) -> (ArrayRef, Arc<ParquetMetaData>) {
    let options = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Optional);
    let reader = ParquetRecordBatchReaderBuilder::try_new_with_options(Bytes::from(file), options);
    let reader = reader.unwrap();
    let (schema, footer) = (reader.schema().clone(), reader.metadata().clone());
    let batches: Vec<_> = reader.build().unwrap().try_collect().unwrap();
    let rows = concat_batches(&schema, &batches).unwrap();
    (rows.column(0).clone(), footer)
}

#[test]
fn every_encoding_gives_the_rows_and_statistics_of_the_crates_writer() {
    use Method::*;
    // Only the crate finds a descending order, and keeps histograms of levels.
    let ignored = regex::Regex::new(r"boundary_order: \w+|histograms: (None|Some\(.*?\))");
    let ignored = ignored.unwrap();
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let column = random_column(&mut rng);
        let choice = Choice {
            method: rng
                .choice([Dictionary, Dictionary, Deltas, Snappy, Uncompressed])
                .unwrap(),
            page_bytes: rng.choice([100, 3000, 1 << 20]).unwrap(),
        };
        let (rows, footer) = read(ours(&column, choice));
        assert_eq!(&rows, &column, "seed {seed}");

        let (_, expected) = read(theirs(&column));
        let statistics = |footer: &ParquetMetaData| {
            let it = footer.row_group(0).column(0).statistics().unwrap();
            let bounds = [it.min_bytes_opt(), it.max_bytes_opt()].map(|it| it.map(Vec::from));
            (
                bounds,
                it.null_count_opt(),
                it.min_is_exact(),
                it.max_is_exact(),
            )
        };
        assert_eq!(statistics(&footer), statistics(&expected), "seed {seed}");
        // Text may have more pages than the crate gives it.
        let starts = |footer: &ParquetMetaData| {
            let pages = footer.offset_index().unwrap()[0][0].page_locations();
            pages.iter().map(|it| it.first_row_index).collect_vec()
        };
        if column.data_type().is_string() && starts(&footer) != starts(&expected) {
            continue;
        }
        let index = |footer: &ParquetMetaData| {
            let text = format!("{:?}", footer.column_index().unwrap()[0][0]);
            ignored.replace_all(&text, "").into_owned()
        };
        assert_eq!(index(&footer), index(&expected), "seed {seed}");
    }
}

#[test]
fn a_chunk_with_nan_has_no_bounds() {
    let column: ArrayRef = Arc::new(Float64Array::from(vec![1.0, f64::NAN]));
    let choice = Choice::new(&column, &descriptor(&DataType::Float64), 2).unwrap();
    let (rows, footer) = read(ours(&column, choice));
    assert_eq!(&rows, &column);
    let chunk = footer.row_group(0).column(0);
    assert_eq!(chunk.statistics().unwrap().max_bytes_opt(), None);
    assert_eq!(chunk.column_index_offset(), None);
}
