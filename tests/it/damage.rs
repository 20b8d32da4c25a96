//! Files that are missing or cut short give an error that names them, never fewer rows.

use std::fs;
use std::path::{Path, PathBuf};

use accrete::Model;
use accrete::strategy::{Granularity, Merge, Microbatch};
use itertools::Itertools;

use crate::lake::{Lake, TINY};
use crate::support::TestProject;

fn merge(ids: &str) -> Model {
    let query = format!("select range as id from range({ids})");
    Model::sql("t", query).incremental(Merge::new("id"))
}

/// What a file may become. `None` is that it is gone.
fn harms(whole: &[u8]) -> Vec<Option<Vec<u8>>> {
    let mut lengths = vec![0, 12, whole.len() / 2, whole.len() - 2];
    if whole.starts_with(b"{") {
        let line_ends = whole.iter().positions(|byte| *byte == b'\n');
        lengths.extend(line_ends.map(|end| end + 1).filter(|it| *it < whole.len()));
    }
    let cut = lengths.into_iter().map(|length| whole[..length].to_vec());
    let others = [None, Some(vec![0; whole.len()])];
    cut.map(Some).chain(others).collect()
}

fn set(file: &Path, contents: Option<&[u8]>) {
    match contents {
        Some(contents) => fs::write(file, contents).unwrap(),
        None => fs::remove_file(file).unwrap(),
    }
}

fn log_file(lake: &Lake, name: &str) -> PathBuf {
    lake.table_folder("t").join("_delta_log").join(name)
}

#[tokio::test]
async fn any_data_file_vector_or_log_entry() {
    let lake = Lake::new();
    for ids in ["0, 30", "15, 17", "40, 45"] {
        lake.run(&merge(ids).file_sizes(TINY)).await;
    }
    let kinds = [("t", "parquet"), ("t", "bin"), ("t/_delta_log", "json")];
    let files = kinds.map(|(folder, kind)| lake.files(folder, kind));
    assert_eq!(files.each_ref().map(Vec::len), [4, 1, 3]);
    let mut tried = 0;
    for file in files.concat() {
        let whole = fs::read(&file).unwrap();
        for harm in harms(&whole) {
            set(&file, harm.as_deref());
            let error = lake.error(&Model::sql("copy", "from t")).await;
            assert!(
                matches!(&error, accrete::Error::File { path, .. } if file == std::path::Path::new(path)),
                "{error}"
            );
            tried += 1;
        }
        set(&file, Some(&whole));
    }
    assert_eq!(lake.rows("select count(*) from t").await, ["35"]);
    println!("{tried} faults");
}

#[tokio::test]
async fn a_table_whose_log_is_gone_is_neither_rebuilt_nor_vacuumed() {
    let lake = Lake::new();
    lake.run(&merge("3")).await;
    fs::remove_dir_all(log_file(&lake, "")).unwrap();
    let message = lake.refusal(&merge("1")).await;
    assert!(
        message.contains("00000000000000000000.json: this entry"),
        "{message}"
    );
    let options = accrete::VacuumOptions {
        retain: Some(std::time::Duration::ZERO),
        dry_run: false,
    };
    assert!(lake.engine.vacuum("t", options).await.is_err());
    set(&lake.table_folder("t").join("_accrete/head.json"), None);
    lake.engine.vacuum("t", options).await.unwrap();
    assert_eq!(lake.files("t", "parquet").len(), 1);
}

#[tokio::test]
async fn the_way_out_of_a_lost_last_entry_works() {
    let lake = Lake::new();
    lake.run(&merge("3")).await;
    lake.run(&merge("5")).await;
    set(&log_file(&lake, "00000000000000000001.json"), None);
    assert!(
        lake.refusal(&merge("4"))
            .await
            .contains("_accrete/head.json")
    );
    set(&lake.table_folder("t").join("_accrete/head.json"), None);
    assert_eq!(lake.run(&merge("4")).await.figures.rows_inserted, 1);
}

#[tokio::test]
async fn checkpoints_and_pointers_can_be_done_without() {
    let lake = Lake::new();
    for ids in ["0, 8", "7, 9"] {
        lake.run(&merge(ids)).await;
    }
    let optimized = lake.engine.optimize(&merge("0"), &Default::default()).await;
    assert_eq!(optimized.unwrap().version, Some(2));
    lake.run(&merge("9, 10")).await;
    let checkpoint = log_file(&lake, "00000000000000000002.checkpoint.parquet");
    let head = lake.table_folder("t").join("_accrete/head.json");
    for file in [&checkpoint, &log_file(&lake, "_last_checkpoint"), &head] {
        let whole = fs::read(file).unwrap();
        for harm in harms(&whole) {
            set(file, harm.as_deref());
            if *file == checkpoint && harm.is_some() {
                let message = lake.refusal(&merge("1")).await;
                assert!(message.contains(file.to_str().unwrap()), "{message}");
            } else {
                assert_eq!(
                    lake.rows("select count(id), sum(id) from t").await,
                    ["10|45"]
                );
            }
        }
        set(file, Some(&whole));
    }
}

/// Changes one bit of every `step`th byte of `file` in turn, and asks each time for `check`.
async fn with_each_flip(file: &Path, step: usize, check: impl AsyncFn(usize)) {
    let whole = fs::read(file).unwrap();
    for byte in (0..whole.len()).step_by(step) {
        let mut changed = whole.clone();
        changed[byte] ^= 1 << (byte % 7);
        set(file, Some(&changed));
        check(byte).await;
    }
    set(file, Some(&whole));
}

async fn is_refused_by_name(lake: &Lake, file: &Path) -> bool {
    let opened = lake
        .engine
        .is_table(&lake.engine.table_name("t").unwrap())
        .await;
    opened.is_err_and(|error| error.to_string().contains(file.to_str().unwrap()))
}

#[tokio::test]
async fn a_changed_bit_in_the_log_is_noticed() {
    let lake = Lake::new();
    for ids in ["0, 8", "7, 9"] {
        lake.run(&merge(ids)).await;
    }
    let entry = log_file(&lake, "00000000000000000001.json");
    let refused =
        async |file: &Path, byte| assert!(is_refused_by_name(&lake, file).await, "byte {byte}");
    with_each_flip(&entry, 1, async |byte| refused(&entry, byte).await).await;
    // As Git may check it out.
    set(
        &entry,
        Some(lake.log_entry("t", 1).replace('\n', "\r\n").as_bytes()),
    );

    lake.engine
        .optimize(&merge("0"), &Default::default())
        .await
        .unwrap();
    let checkpoint = log_file(&lake, "00000000000000000002.checkpoint.parquet");
    with_each_flip(&checkpoint, 97, async |byte| {
        refused(&checkpoint, byte).await
    })
    .await;
    let hints = lake.files("t/_accrete", "json");
    assert_eq!(hints.len(), 2);
    for hint in hints {
        with_each_flip(&hint, 1, async |_| {
            let history = lake.engine.history("t", 1).await.unwrap();
            assert_eq!(history[0].number, 2);
        })
        .await;
    }
}

#[tokio::test]
async fn a_changed_bit_in_the_state_is_noticed() {
    let lake = Lake::new();
    let begin = "2024-10-01T00:00:00".parse().unwrap();
    let model = Model::sql("t", "select timestamp '2024-10-02' as at").microbatch(Microbatch::new(
        "at",
        begin,
        Granularity::Day,
    ));
    let entry = lake.log_entry("t", lake.run(&model).await.version.unwrap());
    let is_named = |file: &PathBuf| entry.contains(file.file_name().unwrap().to_str().unwrap());
    let files = lake.files("t/_accrete", "json");
    let state = files.into_iter().find(is_named).unwrap();
    with_each_flip(&state, 3, async |byte| {
        let message = lake.refusal(&model).await;
        assert!(
            message.contains(state.to_str().unwrap()),
            "byte {byte}: {message}"
        );
    })
    .await;
}

#[test]
fn a_page_on_which_the_parquet_crate_panics_gives_only_the_error() {
    let project = TestProject::new(&[]);
    project.land("rows.parquet", "select range as id from range(10)");
    let file = project.root().join("rows.parquet");
    let mut bytes = fs::read(&file).unwrap();
    // The first page's type, after the magic bytes and a field's tag, becomes DATA_PAGE_V2.
    assert_eq!(bytes[4], 0x15);
    bytes[5] = 6;
    fs::write(&file, bytes).unwrap();
    let ran = project.run(&["query", "select sum(id) from 'rows.parquet'"]);
    let ran = ran.exits(1).says(&["rows.parquet", "a page is damaged"]);
    assert!(!ran.stderr.contains("panicked"), "{}", ran.stderr);
}
