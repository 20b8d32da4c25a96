//! A first build of unsorted rows with `cluster_by`, and a merge of a fifth as many, under a limit
//! far below their size. Each unit of scale is a million rows and 10 MB, so 100 gives 100M and 1 GB.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use accrete::datafusion::arrow::array::{
    ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use accrete::datafusion::parquet::arrow::ArrowWriter;
use accrete::datafusion::parquet::basic::Compression;
use accrete::datafusion::parquet::file::properties::WriterProperties;
use accrete::strategy::Merge;
use accrete::{MemoryLimit, Model};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::apart;
use crate::fixture::{report, scale};

const FILE_ROWS: i64 = 1_000_000;
/// From this limit on, the program and its buffers are a small part of the peak.
const JUDGED_BYTES: u64 = 1_000_000_000;

/// Merges the files in this folder.
#[derive(Serialize, Deserialize)]
pub struct Step(String);

impl Step {
    pub fn model(&self) -> Model {
        Model::sql("events", format!("from '{}/*.parquet'", self.0))
            .incremental(Merge::new("event_id"))
            .cluster_by(["occurred_at"])
    }
}

pub fn bench() {
    if !apart::is_wanted("memory") {
        return;
    }
    let (rows, bytes) = (scale() * 1_000_000, scale() as u64 * 10_000_000);
    let limit: MemoryLimit = bytes.to_string().parse().unwrap();
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let half = rows / 10;
    land(&folder.path().join("build"), rows, 1, |row| row);
    // Half of the batch is new, and half corrects every tenth stored row.
    let batch = |row| {
        if row < half {
            row * 10
        } else {
            rows + row - half
        }
    };
    land(&folder.path().join("merge"), 2 * half, 2, batch);

    let mut peaks = Vec::new();
    let steps = [("build", rows, 0), ("merge", half, half)].map(|(name, inserted, updated)| {
        let cost = apart::Step::Memory(Step(name.into())).run(folder.path(), limit);
        assert_eq!(
            (cost.rows_inserted, cost.rows_updated),
            (inserted as u64, updated as u64)
        );
        peaks.push(cost.peak_bytes);
        let [limit, peak, spilled] =
            [bytes, cost.peak_bytes, cost.bytes_spilled].map(|bytes| bytes / 1_000_000);
        let (rows, seconds) = (inserted + updated, cost.seconds);
        format!("{name},{rows},{limit},{peak},{spilled},{seconds:.1}")
    });
    let header = "step,rows,limit_mb,peak_mb,spilled_mb,seconds";
    report("memory", header, &steps);
    assert!(
        bytes < JUDGED_BYTES || peaks.iter().all(|peak| *peak < bytes / 2 * 3),
        "a step took more than one and a half times its limit"
    );
}

/// Lands the events that `id` gives for `0..rows`, shuffled, with the values of their `revision`.
fn land(folder: &Path, rows: i64, revision: u64, id: impl Fn(i64) -> i64 + Sync) {
    std::fs::create_dir_all(folder).unwrap();
    let urls = (0..5000).map(|item| format!("/shop/{}/item/{item}", item % 40));
    let urls = urls.collect_vec();
    let file = |first: i64| {
        // Multiplying by a prime that does not divide the count visits each row once.
        let shuffled = |row| id((i128::from(row) * 2_147_483_647 % i128::from(rows)) as i64);
        let ids = (first..rows.min(first + FILE_ROWS)).map(shuffled);
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(false)
            .set_column_dictionary_enabled("url".into(), true)
            .set_max_row_group_row_count(Some(122_880));
        let mut writer = ArrowWriter::try_new(
            File::create(folder.join(format!("{first:012}.parquet"))).unwrap(),
            events(&[], revision, &urls).schema(),
            Some(properties.build()),
        )
        .unwrap();
        for ids in ids.collect_vec().chunks(8192) {
            writer.write(&events(ids, revision, &urls)).unwrap();
        }
        writer.close().unwrap();
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let firsts = (0..rows).step_by(FILE_ROWS as usize);
            scope.spawn(move || firsts.skip(thread).step_by(threads).for_each(file));
        }
    });
}

fn events(ids: &[i64], revision: u64, urls: &[String]) -> RecordBatch {
    let random = |seed: u64, below: u64| {
        (ids.iter()).map(move |id| xxh3_64_with_seed(&id.to_le_bytes(), seed) % below)
    };
    let times = ids.iter().map(|id| 1_420_070_400_000_000 + id * 1_000_000);
    let users = random(0, 2_000_000).map(|user| user as i64);
    let urls = random(9, urls.len() as u64).map(|url| &urls[url as usize]);
    let amounts = random(revision, 50_000).map(|cents| cents as f64 / 100.0);
    let columns: [(_, ArrayRef); 5] = [
        ("event_id", Arc::new(Int64Array::from(ids.to_vec()))),
        (
            "occurred_at",
            Arc::new(TimestampMicrosecondArray::from_iter_values(times)),
        ),
        ("user_id", Arc::new(Int64Array::from_iter_values(users))),
        ("url", Arc::new(StringArray::from_iter_values(urls))),
        ("amount", Arc::new(Float64Array::from_iter_values(amounts))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}
