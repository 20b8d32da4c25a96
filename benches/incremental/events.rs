//! Generated events: days of history in a landing folder, then one day's batch.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use accrete::datafusion::arrow::array::{
    ArrayRef, Date32Array, Decimal128Array, Int64Array, RecordBatch, StringArray,
    TimestampMicrosecondArray,
};
use accrete::datafusion::parquet::arrow::ArrowWriter;
use accrete::datafusion::parquet::basic::Compression;
use accrete::datafusion::parquet::file::properties::WriterProperties;
use itertools::Itertools;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

pub const ROWS_PER_DAY: i64 = 20_000;
const DAY: i64 = 86_400_000_000;
/// 2015-01-01, in days since 1970.
pub const FIRST_DAY: i64 = 16_436;
const KINDS: [&str; 8] = [
    "view", "click", "cart", "buy", "refund", "search", "login", "share",
];

/// The order in which history lands.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Time,
    Shuffled,
}

fn random(id: i64, seed: u64, below: i64) -> i64 {
    (xxh3_64_with_seed(&id.to_le_bytes(), seed) % below as u64) as i64
}

fn occurred_at(id: i64) -> i64 {
    FIRST_DAY * DAY + id * (DAY / ROWS_PER_DAY) + 1
}

/// The events `ids`. Corrections have a `loaded_at` of their own, which also changes their values.
pub fn events(ids: &[i64], loaded_at: Option<i64>) -> RecordBatch {
    let revision = loaded_at.unwrap_or(0) as u64;
    let numbers = |value: &dyn Fn(i64) -> i64| ids.iter().map(|&id| value(id)).collect_vec();
    let texts = |value: &dyn Fn(i64) -> String| {
        Arc::new(StringArray::from_iter_values(
            ids.iter().map(|&id| value(id)),
        ))
    };
    let amounts = Decimal128Array::from_iter_values(
        ids.iter()
            .map(|&id| random(id, 6 + revision, 50_000).into()),
    );
    let columns: [(_, ArrayRef); 10] = [
        ("event_id", Arc::new(Int64Array::from(ids.to_vec()))),
        (
            "event_uuid",
            texts(&|id| uuid::Uuid::from_u128(xxh3_128(&id.to_le_bytes())).to_string()),
        ),
        (
            "user_id",
            Arc::new(Int64Array::from(numbers(&|id| random(id, 1, 2_000_000)))),
        ),
        (
            "kind",
            texts(&|id| KINDS[random(id, 2 + revision, 8) as usize].into()),
        ),
        ("country", texts(&|id| format!("C{}", random(id, 3, 60)))),
        (
            "url",
            texts(&|id| format!("/shop/{}/item/{}", random(id, 4, 40), random(id, 5, 5000))),
        ),
        (
            "amount",
            Arc::new(amounts.with_precision_and_scale(12, 2).unwrap()),
        ),
        (
            "occurred_at",
            Arc::new(TimestampMicrosecondArray::from(numbers(&occurred_at))),
        ),
        (
            "event_date",
            Arc::new(Date32Array::from_iter_values(
                ids.iter().map(|id| (FIRST_DAY + id / ROWS_PER_DAY) as i32),
            )),
        ),
        (
            "loaded_at",
            Arc::new(TimestampMicrosecondArray::from(numbers(&|id| {
                loaded_at.unwrap_or(occurred_at(id))
            }))),
        ),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

fn write(file: &Path, ids: &[i64], loaded_at: Option<i64>) {
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(122_880));
    let mut writer = ArrowWriter::try_new(
        File::create(file).unwrap(),
        events(&[], None).schema(),
        Some(properties.build()),
    )
    .unwrap();
    ids.chunks(8192)
        .for_each(|ids| writer.write(&events(ids, loaded_at)).unwrap());
    writer.close().unwrap();
}

fn ids_of(days: Range<i64>) -> Range<i64> {
    days.start * ROWS_PER_DAY..days.end * ROWS_PER_DAY
}

/// Lands `days` of history in `folder`, in files of 30 days' worth.
pub fn land_history(folder: &Path, days: i64, order: Order) {
    let rows = days * ROWS_PER_DAY;
    // Multiplying by a prime that does not divide the count visits each id once.
    let id = |row| {
        if order == Order::Time {
            row
        } else {
            (i128::from(row) * 2_147_483_647 % i128::from(rows)) as i64
        }
    };
    let file = |first: i64| {
        write(
            &folder.join(format!("{first:06}.parquet")),
            &ids_of(first..days.min(first + 30)).map(id).collect_vec(),
            None,
        )
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || {
                (0..days)
                    .step_by(30)
                    .skip(thread)
                    .step_by(threads)
                    .for_each(file)
            });
        }
    });
}

/// Lands the day `day`: its new rows, and 30% as many corrections to the `corrected_days` before it.
pub fn land_day(folder: &Path, day: i64, corrected_days: i64) {
    let corrections = if corrected_days > 0 {
        ROWS_PER_DAY * 3 / 10
    } else {
        0
    };
    land_batch(
        folder,
        ids_of(day..day + 1),
        corrections,
        corrected_days * ROWS_PER_DAY,
    );
}

/// Lands the events `new`, and up to `corrections` drawn from the `reach` events before them.
pub fn land_batch(folder: &Path, new: Range<i64>, corrections: i64, reach: i64) {
    let corrected = (0..corrections).map(|draw| new.start - 1 - random(draw, 9, reach));
    let ids = corrected.chain(new.clone()).sorted().dedup().collect_vec();
    write(
        &folder.join(format!("batch-{:012}.parquet", new.start)),
        &ids,
        Some(occurred_at(new.end) - 1),
    );
}

/// Lands corrections to a `share` of the events of the first `days`, spread over all of them.
pub fn land_corrections(folder: &Path, days: i64, share: f64) {
    let ids = ids_of(0..days)
        .filter(|&id| (random(id, 9, 1_000_000) as f64) < share * 1e6)
        .collect_vec();
    write(
        &folder.join("corrections.parquet"),
        &ids,
        Some(occurred_at(days * ROWS_PER_DAY)),
    );
}
