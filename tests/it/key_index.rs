//! Look-ups by keys with no locality: what they cost, and that nothing which befalls the index changes a row.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use accrete::object_store::memory::InMemory;
use accrete::strategy::{DeleteInsert, Key, Merge, NullKeys, UpdateColumns};
use accrete::{Action, AsOf, Engine, FileSizes, Memory, Model, RunOptions, VacuumOptions};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::lake::{Lake, block_on, seeded};

pub const SIZES: FileSizes = FileSizes {
    file_rows: 3000,
    row_group_rows: 1000,
    page_rows: 100,
};

const AT_ONCE: VacuumOptions = VacuumOptions {
    retain: Some(Duration::ZERO),
    dry_run: false,
};

const TEXT: &str = "md5(range::text)";
/// No two of the first billion are equal, and neighbours lie far apart.
const SCATTERED: &str = "range * 618033989 % 1000000007";

fn segments(lake: &Lake, table: &str) -> Vec<PathBuf> {
    lake.files(&format!("{table}/_accrete/keys"), "idx")
}

/// Merges the keys of `range(ids)` into `t`.
fn merge(key: &str, ids: &str, sizes: FileSizes) -> Model {
    Model::sql("t", format!("select {key} as id, 0 as v from range({ids})"))
        .incremental(Merge::new("id"))
        .file_sizes(sizes)
}

#[derive(Debug, Clone, Copy)]
enum Event {
    Nothing,
    Delete,
    Cut,
    FlipBytes,
    Zero,
    Swap,
    /// A statement knows no key, so like another tool it adds a file that no segment covers.
    Update,
    Optimize,
    Vacuum,
    Restore,
}

/// Harms a segment or the manifest.
fn harm(lake: &Lake, how: Event, [which, place]: [Index; 2]) {
    let mut files = segments(lake, "indexed");
    files.extend(lake.files("indexed/_accrete/keys", "json"));
    let file = which.get(&files);
    let mut bytes = fs::read(file).unwrap();
    let place = place.index(bytes.len().max(1));
    match how {
        Event::Delete => return fs::remove_file(file).unwrap(),
        Event::Cut => bytes.truncate(place),
        Event::FlipBytes => (bytes[place..].iter_mut().step_by(97)).for_each(|byte| *byte ^= 1),
        Event::Zero => bytes[place..].fill(0),
        Event::Swap => bytes = fs::read(&files[0]).unwrap(),
        _ => return,
    }
    fs::write(file, bytes).unwrap();
}

fn events() -> impl Strategy<Value = Event> {
    use Event::*;
    select(vec![
        Nothing, Delete, Cut, FlipBytes, Zero, Swap, Update, Optimize, Vacuum, Restore,
    ])
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn results_are_the_same_whatever_becomes_of_the_index(
        key in select(vec![vec!["id"], vec!["part", "ID"], vec!["number"]]),
        strategy in 0..3,
        loads in vec((0..12u32, select(vec![3, 40, 701, 1100]), events(), any::<[Index; 2]>()), 3..7),
    ) {
        block_on(async {
            let lake = Lake::new();
            let key = Key::new(key).null_keys(NullKeys::Match);
            let model = |table: &str, from: u32, to: u32, step: u32| {
                let query = format!(
                    "select if(range = 7, null, {TEXT}) as id, if(range = 8, null, {SCATTERED}) as number, nullif(range % 3, 1) as part,
                            {step} as v, {from} as born from range({from}, {to}, {step})"
                );
                let model = Model::sql(table, query).key_index(table == "indexed").file_sizes(SIZES);
                match strategy {
                    0 => model.incremental(Merge::new(key.clone())),
                    1 => model.incremental(Merge::new(key.clone()).update(UpdateColumns::Except(vec!["born".into()]))),
                    _ => model.incremental(DeleteInsert::new(key.clone())),
                }
            };
            let mut kept = [0; 2];
            for table in ["indexed", "plain"] {
                lake.run(&model(table, 0, 6000, 1)).await;
            }
            assert_eq!((segments(&lake, "indexed").len(), segments(&lake, "plain").len()), (1, 0));
            for (from, step, event, places) in loads {
                harm(&lake, event, places);
                for (table, kept) in ["indexed", "plain"].into_iter().zip(&mut kept) {
                    let model = model(table, from, 6500, step);
                    match event {
                        Event::Update => lake.execute(&format!("update {table} set v = -1 where number % 5 = 0")).await,
                        Event::Optimize => drop(lake.engine.optimize(&model, &Arc::default()).await.unwrap()),
                        Event::Vacuum => *kept = lake.engine.vacuum(table, AT_ONCE).await.unwrap().oldest_version,
                        Event::Restore => drop(lake.engine.restore(table, AsOf::Version(*kept)).await.unwrap()),
                        _ => {}
                    }
                    lake.run(&model).await;
                }
                assert_eq!(lake.rows("from indexed").await, lake.rows("from plain").await);
            }
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_times_the_rows_cost_at_most_twice_the_bytes() {
    const SIZES: FileSizes = FileSizes {
        file_rows: 12_000,
        row_group_rows: 4000,
        page_rows: 500,
    };
    for key in [TEXT, SCATTERED] {
        let mut bytes = Vec::new();
        for rows in [12_000, 120_000] {
            let lake = Lake::new();
            let run = async |ids: String| lake.run(&merge(key, &ids, SIZES)).await.figures;
            run(rows.to_string()).await;
            let mut own = vec![0; 4];
            // Enough runs for compaction, and for both kinds of merge.
            for round in 0..12 {
                let new = 1_000_000 * (round + 1);
                let missed = run(format!("{new}, {}", new + 20)).await;
                assert_eq!(missed.rows_inserted, 20);
                own[2 * round.min(1)] += missed.bytes_read;
                if round % 4 == 0 {
                    let found = run(format!("{round}, {rows}, {}", rows / 20)).await;
                    assert_eq!(found.rows_updated, 20);
                    assert!(round > 0 || found.files_read == 0, "{found:?}");
                    own[2 * round.min(1) + 1] += found.bytes_read;
                }
                run(format!("{}, {}", new + 20, new + 820)).await;
            }
            assert!(segments(&lake, "t").len() <= 10, "{key} in {rows}");
            bytes.push(own);
        }
        let holds = |(small, large): (&u64, &u64)| *large <= 2 * small;
        assert!(
            bytes[0].iter().zip(&bytes[1]).all(holds),
            "{key}: {bytes:?}"
        );
    }
}

#[tokio::test]
async fn only_a_key_that_statistics_cannot_prune_is_indexed() {
    let keys = [
        (TEXT, true),
        (SCATTERED, true),
        ("date '1000-01-01' + (range * 61803 % 100003)::int", true),
        ("range % 60 * 100 + range // 60", true),
        ("range", false),
        ("-range", false),
        ("xor(range, 77)", false),
        ("lpad(range::text, 9, '0')", false),
    ];
    for (key, is_indexed) in keys {
        let lake = Lake::new();
        lake.run(&merge(key, "6000", SIZES)).await;
        lake.run(&merge(key, "5, 6000, 1000", SIZES)).await;
        assert_eq!(segments(&lake, "t").is_empty(), !is_indexed, "{key}");
    }

    let lake = Lake::new();
    let regions = Model::sql("t", "select md5((range % 7)::text) as id from range(6000)");
    let regions = regions.incremental(DeleteInsert::new("id"));
    lake.run(&regions.file_sizes(SIZES)).await;
    assert!(segments(&lake, "t").is_empty());
}

#[tokio::test]
async fn an_index_that_is_lost_or_wanted_later_comes_with_the_next_change() {
    let lake = Lake::new();
    let files_read = async |first: u32| {
        let merged = lake
            .run(&merge(TEXT, &format!("{first}, 9000, 500"), SIZES))
            .await;
        assert_eq!(merged.figures.rows_updated, 18);
        merged.figures.files_read
    };
    lake.run(&merge(TEXT, "9000", SIZES).key_index(false)).await;
    assert_eq!(
        lake.run(&merge(TEXT, "0", SIZES)).await.action,
        Action::Unchanged
    );
    assert!(segments(&lake, "t").is_empty());
    assert!(files_read(1).await >= 3);
    assert_eq!(files_read(2).await, 0);

    for extension in ["idx", "json"] {
        let files = lake.files("t/_accrete/keys", extension);
        files.iter().for_each(|file| fs::remove_file(file).unwrap());
        assert!(files_read(3).await >= 3);
        assert_eq!(files_read(4).await, 0);
    }
    // The segments that the lost manifest listed are left to a vacuum, which spares the others.
    let before = segments(&lake, "t").len();
    lake.engine.vacuum("t", AT_ONCE).await.unwrap();
    assert_eq!((before, segments(&lake, "t").len()), (5, 2));
    assert_eq!(files_read(5).await, 0);

    // `optimize` reads every byte, and needs no commit to mend the index.
    let (model, meter) = (merge(TEXT, "9000", SIZES), Arc::default());
    lake.engine.optimize(&model, &meter).await.unwrap();
    let [segment] = &segments(&lake, "t")[..] else {
        panic!("optimize leaves one segment");
    };
    let mut bytes = fs::read(segment).unwrap();
    bytes[100_000] ^= 1;
    fs::write(segment, bytes).unwrap();
    let again = lake.engine.optimize(&model, &meter).await.unwrap();
    assert_eq!(again.action, Action::Unchanged);
    assert!(!segment.exists());
    assert_eq!(files_read(6).await, 0);
}

#[tokio::test]
async fn the_index_proves_a_first_builds_key_unique_only_if_it_is() {
    let lake = Lake::new();
    for (key, named) in [
        (format!("if(range = 8999, md5('3'), {TEXT})"), "eccbc87e"),
        (
            format!("if(range = 8999, 618033989, {SCATTERED})"),
            "618033989",
        ),
        (format!("if(range % 8000 = 9, null, {TEXT})"), "NULL"),
    ] {
        let refusal = lake.refusal(&merge(&key, "9000", SIZES)).await;
        assert!(refusal.contains(named), "{refusal}");
        assert!(segments(&lake, "t").is_empty());
    }
    let built = lake.run(&merge(TEXT, "9000", SIZES)).await.figures;
    assert!(built.bytes_read < 9000 * 32 / 3, "{built:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_that_outgrows_the_memory_limit_is_built_in_pieces() {
    let mut lake = Lake::new();
    lake.engine = (lake.engine).with_memory(&Memory::new("2MB".parse().unwrap()));
    let sizes = FileSizes {
        file_rows: 20_000,
        row_group_rows: 10_000,
        page_rows: 2000,
    };
    let built = lake.run(&merge(SCATTERED, "150000", sizes)).await.figures;
    // The pieces were read back, and merged.
    assert!(built.bytes_read > 150_000 * 12, "{built:?}");
    assert_eq!(segments(&lake, "t").len(), 1);
    let merged = lake.run(&merge(SCATTERED, "0, 151000, 1000", sizes)).await;
    let figures = merged.figures;
    assert_eq!((figures.rows_updated, figures.files_read), (150, 0));
}

#[tokio::test]
async fn many_keys_take_few_requests_of_an_object_store() {
    let engine = Engine::on_store(Arc::new(InMemory::new()), "".into());
    let sizes = FileSizes {
        row_group_rows: 20_000,
        ..FileSizes::default()
    };
    engine.run(&merge(TEXT, "30000", sizes)).await.unwrap();
    let mut requests = Vec::new();
    for (ids, rows) in [("7, 8", 1), ("0, 30000, 10", 3000)] {
        let options = RunOptions::default();
        let meter = options.meter.clone();
        let merged = engine.run_with(&merge(TEXT, ids, sizes), options).await;
        let figures = merged.unwrap().figures;
        assert_eq!((figures.rows_updated, figures.files_read), (rows, 0));
        requests.push(meter.requests());
    }
    assert!(requests[1] <= requests[0] + 6, "{requests:?}");
}

#[tokio::test]
async fn a_log_of_large_entries_gets_its_checkpoints_sooner() {
    let lake = Lake::new();
    let sizes = FileSizes {
        file_rows: 40,
        row_group_rows: 40,
        page_rows: 40,
    };
    lake.run(&merge("range", "4000", sizes)).await;
    for first in 1..=2 {
        lake.run(&merge("range", &format!("{first}, 4000, 40"), sizes))
            .await;
    }
    assert!(lake.log_entry("t", 2).len() > 64 << 10);
    assert_eq!(lake.files("t/_delta_log", "parquet").len(), 1);
}
