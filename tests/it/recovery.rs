//! History, earlier versions, restore and vacuum.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use accrete::chrono::{NaiveDateTime, TimeDelta, Utc};
use accrete::strategy::{Granularity, Merge, Microbatch, OnSchemaChange};
use accrete::{AsOf, Model, RunOptions, VacuumOptions};
use itertools::Itertools;
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::lake::{Lake, TINY, block_on, lines, seeded};
use crate::support::TestProject;

const DAY: Duration = Duration::from_secs(24 * 3600);

fn merge(ids: std::ops::Range<i64>, value: usize) -> Model {
    let (start, end) = (ids.start, ids.end);
    let query = format!("select range as id, {value} as v from range({start}, {end})");
    Model::sql("t", query)
        .incremental(Merge::new("id"))
        .file_sizes(TINY)
}

async fn as_of(lake: &Lake, version: u64) -> Result<Vec<String>, String> {
    let (as_of, meter) = (AsOf::Version(version), Arc::default());
    match lake.engine.query_as_of("from t", as_of, &meter).await {
        Ok(rows) => Ok(lines(rows).await),
        Err(error) => Err(error.to_string()),
    }
}

fn all_files(folder: &std::path::Path) -> Vec<std::path::PathBuf> {
    let entries = walkdir::WalkDir::new(folder).sort_by_file_name();
    let paths = entries.into_iter().map(|entry| entry.unwrap().into_path());
    paths.filter(|path| path.is_file()).collect()
}

/// Makes all that has happened to the table lie `days` further back.
fn age(lake: &Lake, days: u32) {
    let by = DAY * days;
    for file in all_files(&lake.table_folder("t")) {
        let written: SystemTime = file.metadata().unwrap().modified().unwrap();
        if let Ok(text) = fs::read_to_string(&file)
            && let Some((info, actions)) = text.split_once('\n')
            && let Ok(mut info) = serde_json::from_str::<Value>(info)
            && let Some(time) = info["commitInfo"]["timestamp"].as_u64()
        {
            if let Some(ours) = info["commitInfo"].get_mut("accrete") {
                ours.as_object_mut().unwrap().shift_remove("checksum");
            }
            info["commitInfo"]["timestamp"] = json!(time - by.as_millis() as u64);
            fs::write(&file, format!("{info}\n{actions}")).unwrap();
        }
        let file = File::options().write(true).open(file).unwrap();
        file.set_modified(written - by).unwrap();
    }
}

#[derive(Debug, Clone)]
enum Step {
    Merge(i64, i64),
    Rebuild(i64),
    Optimize,
    Restore(prop::sample::Index),
    Wait(u32),
    Vacuum,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..40i64, 1..12i64).prop_map(|(first, count)| Step::Merge(first, count)),
        1 => (1..30i64).prop_map(Step::Rebuild),
        2 => Just(Step::Optimize),
        2 => any::<prop::sample::Index>().prop_map(Step::Restore),
        // Even numbers, so that no version lies just at the end of the seven days.
        3 => (1..4u32).prop_map(|half| Step::Wait(2 * half)),
        3 => Just(Step::Vacuum),
    ]
}

proptest! {
    #![proptest_config(seeded(10))]

    #[test]
    fn every_version_of_the_last_seven_days_stays_readable_and_restorable(steps in vec(step(), 8..20)) {
        block_on(async {
            let lake = Lake::new();
            lake.run(&merge(0..30, 0)).await;
            // Each version's rows and day, and the oldest that no vacuum has given up.
            let (mut versions, mut today, mut oldest) = (vec![(lake.rows("from t").await, 0)], 0, 0);
            for step in steps.into_iter().chain([Step::Vacuum]) {
                let value = versions.len();
                match step {
                    Step::Merge(first, count) => drop(lake.run(&merge(first..first + count, value)).await),
                    Step::Rebuild(count) => {
                        let options = RunOptions { full_refresh: true, ..RunOptions::default() };
                        lake.engine.run_with(&merge(0..count, value), options).await.unwrap();
                    }
                    Step::Optimize => drop(lake.engine.optimize(&merge(0..0, 0), &Arc::default()).await.unwrap()),
                    Step::Restore(index) => {
                        let version = index.index(versions.len());
                        let restored = lake.engine.restore("t", AsOf::Version(version as u64)).await;
                        assert_eq!(restored.is_ok(), version >= oldest, "{restored:?}");
                        let expected = if restored.is_ok() { version } else { versions.len() - 1 };
                        assert_eq!(lake.rows("from t").await, versions[expected].0);
                    }
                    Step::Wait(days) => {
                        age(&lake, days);
                        today += days;
                    }
                    Step::Vacuum => {
                        let done = lake.engine.vacuum("t", VacuumOptions::default()).await.unwrap();
                        let expired = versions.iter().rposition(|(_, day)| today - day > 7);
                        assert_eq!(done.oldest_version as usize, oldest.max(expired.unwrap_or(0)));
                        if !done.files.is_empty() {
                            oldest = done.oldest_version as usize;
                        }
                    }
                }
                if lake.engine.history("t", 1).await.unwrap()[0].number as usize == versions.len() {
                    versions.push((lake.rows("from t").await, today));
                }
            }
            for version in lake.engine.history("t", usize::MAX).await.unwrap() {
                assert_eq!(version.is_kept, version.number as usize >= oldest);
                match as_of(&lake, version.number).await {
                    Ok(rows) => assert_eq!(rows, versions[version.number as usize].0),
                    Err(message) => assert!(!version.is_kept && message.contains("a vacuum has deleted"), "{message}"),
                }
            }
        });
    }
}

#[tokio::test]
async fn a_vacuum_clears_what_crashes_left_and_nothing_of_anyone_else() {
    let lake = Lake::new();
    let hashes = |rows| {
        let query = format!("select md5(range::text) as id from range({rows})");
        let model = Model::sql("t", query).file_sizes(crate::key_index::SIZES);
        model.incremental(Merge::new("id"))
    };
    lake.run(&hashes(2100)).await;
    lake.run(&hashes(2200)).await;
    let (folder, id) = (lake.table_folder("t"), uuid::Uuid::new_v4());
    let left = [
        ".draft-a1b2c3".to_owned(),
        format!("_accrete/state-{id}.json"),
        format!("_accrete/keys/{id}.idx"),
        "_delta_log/.draft-d4e5f6".to_owned(),
        format!("part-00000-00000-{id}.parquet"),
    ];
    let theirs = ["README.md", "export.parquet"].map(str::to_owned);
    for name in left.iter().chain(&theirs) {
        fs::write(folder.join(name), "x").unwrap();
    }
    let mut options = VacuumOptions::default();
    age(&lake, 6);
    assert!(
        lake.engine
            .vacuum("t", options)
            .await
            .unwrap()
            .files
            .is_empty()
    );

    age(&lake, 2);
    let before = all_files(&folder);
    options.dry_run = true;
    let planned = lake.engine.vacuum("t", options).await.unwrap();
    assert_eq!(all_files(&folder), before);
    options.dry_run = false;
    let done = lake.engine.vacuum("t", options).await.unwrap();
    assert_eq!((&done.files, done.bytes), (&planned.files, planned.bytes));
    // The first version's data file goes too.
    assert_eq!(done.files.len(), left.len() + 1, "{done:?}");
    assert!(left.iter().all(|name| !folder.join(name).exists()));
    assert!(theirs.iter().all(|name| folder.join(name).exists()));
    assert_eq!(lake.files("t/_accrete/keys", "idx").len(), 1);
    assert_eq!(
        lake.rows("select count(distinct id) from t").await,
        ["2200"]
    );
    assert!(
        lake.engine
            .vacuum("t", options)
            .await
            .unwrap()
            .files
            .is_empty()
    );
}

#[tokio::test]
async fn a_vacuum_is_not_misled_by_a_slow_clock_and_keeps_a_tables_own_retention() {
    let lake = Lake::new();
    lake.run(&merge(0..5, 0)).await;
    lake.run(&merge(0..5, 1)).await;
    age(&lake, 30);
    let vacuum = async || lake.engine.vacuum("t", VacuumOptions::default()).await;
    let entry = |version| (lake.table_folder("t")).join(format!("_delta_log/{version:020}.json"));
    // The entry is new, and only says that it is old.
    fs::write(entry(1), lake.log_entry("t", 1)).unwrap();
    assert!(vacuum().await.unwrap().files.is_empty());
    let own = r#""configuration":{"delta.deletedFileRetentionDuration":"interval 90 days","#;
    let first = lake.log_entry("t", 0).replace(r#""configuration":{"#, own);
    fs::write(entry(0), first).unwrap();
    age(&lake, 30);
    assert!(vacuum().await.unwrap().files.is_empty());
    age(&lake, 70);
    assert_eq!(vacuum().await.unwrap().files.len(), 1);
}

#[tokio::test]
async fn a_restore_brings_back_columns_and_state_after_a_full_refresh() {
    let lake = Lake::new();
    let day =
        |days| "2024-01-01T00:00:00".parse::<NaiveDateTime>().unwrap() + TimeDelta::days(days);
    let model = |columns: &str| {
        let at = "timestamp '2024-01-01' + to_days(range::int) as at";
        Model::sql("t", format!("select {at}, {columns} from range(10)"))
            .microbatch(Microbatch::new("at", day(0), Granularity::Day))
            .on_schema_change(OnSchemaChange::Fail)
    };
    lake.set_clock(day(5));
    let good = lake.run(&model("'good' as v")).await.version.unwrap();
    let (rows, then) = (lake.rows("from t").await, Utc::now());
    tokio::time::sleep(Duration::from_millis(2)).await;
    lake.set_clock(day(9));
    let options = RunOptions {
        full_refresh: true,
        ..RunOptions::default()
    };
    let bad = lake.engine.run_with(&model("1 as other"), options).await;

    let restored = lake.engine.restore("t", AsOf::Time(then)).await.unwrap();
    assert_eq!(
        (restored.restored, restored.figures.rows_deleted),
        (good, 9)
    );
    assert_eq!(lake.rows("from t").await, rows);
    let again = lake.engine.restore("t", AsOf::Version(good)).await;
    assert_eq!(again.unwrap().version, None);
    // The full refresh had finished these days, but the restored state knows nothing of it.
    let next = lake.run(&model("'good' as v")).await;
    assert_eq!(next.batches[0].start, day(4).and_utc());
    assert_eq!(lake.rows("select count(v) from t").await, ["9"]);
    assert_eq!(
        as_of(&lake, bad.unwrap().version.unwrap())
            .await
            .unwrap()
            .len(),
        9
    );
}

#[tokio::test]
async fn a_restore_is_refused_if_a_file_of_the_version_is_gone() {
    let lake = Lake::new();
    lake.run(&merge(0..5, 0)).await;
    let file = lake.files("t", "parquet").remove(0);
    lake.run(&merge(0..5, 1)).await;
    fs::remove_file(&file).unwrap();
    let error = lake
        .engine
        .restore("t", AsOf::Version(0))
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains(file.to_str().unwrap()),
        "{error}"
    );
    assert_eq!(lake.rows("select sum(v) from t").await, ["5"]);
}

#[test]
fn the_commands_list_read_restore_and_vacuum() {
    let orders = "{{ config(materialized='incremental', unique_key='id', alias='all_orders') }} \
                  select range as id, {{ var('n', 0) }} as n from range({{ var('n', 0) }})";
    let project = TestProject::new(&[
        ("models/orders.sql", orders),
        (
            "models/total.sql",
            "select count(*) as n from {{ ref('orders') }}",
        ),
        (
            "models/other.sql",
            "{{ config(materialized='table', refresh_mode='full') }} select 1 as id",
        ),
    ]);
    for vars in ["{n: 2}", "{n: 3}"] {
        project.ok(&["build", "--vars", vars]);
    }
    project.ok(&["build", "--full-refresh", "--vars", "{n: 1}"]);
    let json = |args: &[&str]| -> Value {
        serde_json::from_str(&project.ok(&[args, &["-o", "json"]].concat()).stdout).unwrap()
    };
    let history = json(&["history", "orders"]);
    let columns = ["version", "operation", "rows_inserted", "rows_updated"];
    assert_eq!(
        Value::from_iter(columns.map(|name| history[1][name].clone())),
        json!([1, "MERGE", 1, 2])
    );
    let time = history[1]["time"].as_str().unwrap();
    for as_of in ["1", time] {
        assert_eq!(
            json(&["query", "from total", "--as-of", as_of]),
            json!([{"n": 3}])
        );
    }
    let refused: [(&[&str], i32, &str); 9] = [
        (&["vacuum", "--exclude", "ordrs"], 2, "ordrs"),
        (
            &["query", "from orders", "--as-of", "7"],
            1,
            "the latest is 2",
        ),
        (
            &["query", "from orders", "--as-of", "2001-01-01"],
            1,
            "does not reach back",
        ),
        (
            &["query", "from orders, other", "--as-of", "1"],
            1,
            "give a time",
        ),
        (
            &["query", "select 1", "--as-of", "1"],
            1,
            "no table of the lake",
        ),
        (&["restore", "orders", "--to", "yesterday"], 2, "2024-03-09"),
        (&["restore", "total", "--to", "0"], 1, "has no versions"),
        (&["history", "nothing"], 1, "does not exist"),
        (&["vacuum", "--retain", "1m"], 2, "minutes or months"),
    ];
    for (args, code, words) in refused {
        project.run(args).exits(code).says(&[words]);
    }
    let restored = project.ok(&["restore", "orders", "--to", "1"]);
    restored.says(&["as version 3"]);
    assert_eq!(project.rows("from total"), json!([[3]]));

    project.ok(&["vacuum"]).says(&["deleted 0 files"]);
    let planned = project.ok(&["vacuum", "--retain", "0s", "--dry-run", "-s", "orders"]);
    let files = planned
        .stdout
        .lines()
        .map(|it| project.root().join("lake").join(it));
    let files = files.collect_vec();
    assert!(files.len() == 2 && files.iter().all(|file| file.exists()));
    let vacuumed = project.ok(&["vacuum", "--retain", "0s"]);
    vacuumed.says(&["deleted 4 files", "in 2 tables"]);
    assert!(files.iter().all(|file| !file.exists()));
    assert_eq!(project.rows("from total"), json!([[3]]));
    let history = json(&["history", "all_orders", "--limit", "3"]);
    let kept = (0..3).map(|row| json!([history[row]["operation"], history[row]["kept"]]));
    assert_eq!(
        Value::from_iter(kept),
        json!([
            ["VACUUM", true],
            ["RESTORE TO 1", true],
            ["CREATE OR REPLACE TABLE AS SELECT", false]
        ])
    );
}

#[test]
fn a_vacuum_keeps_to_its_own_target() {
    let profile = "shop:\n  target: dev\n  outputs:\n    dev: {type: duckdb, path: dev.duckdb}\n    prod: {type: duckdb, path: prod.duckdb}\n";
    let project = TestProject::new(&[
        ("dbt_project.yml", "name: shop\nprofile: shop\n"),
        ("profiles.yml", profile),
        (
            "models/t.sql",
            "{{ config(materialized='table', refresh_mode='full') }} select 1 as id",
        ),
    ]);
    for target in ["dev", "dev", "prod", "prod"] {
        project.ok(&["run", "--target", target]);
    }
    let prod = all_files(&project.root().join("lake/prod"));
    project
        .ok(&["vacuum", "--retain", "0s"])
        .says(&["deleted 1 file "]);
    assert_eq!(all_files(&project.root().join("lake/prod")), prod);
}
