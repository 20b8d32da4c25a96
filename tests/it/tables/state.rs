//! The files of state tables, through rollback, damage, restore and vacuum.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use accrete::strategy::{RebuildReason, RefreshMode};
use accrete::{Action, AsOf, AuditOptions, AuditStatus, Error, Model, RunOptions, VacuumOptions};

use super::{rebuilt, refreshed, with_source};
use crate::lake::{Lake, TINY};

/// Its rows do not tell the sums and counts behind them.
const QUERY: &str = "select id % 12 as g, avg(k) + 1 as mean from s group by 1 having sum(id) > 0";

fn model() -> Model {
    let model = Model::sql("t", QUERY).file_sizes(TINY);
    model.refresh_mode(RefreshMode::Incremental)
}

/// All files of the table, or those whose path has `part`.
fn files(lake: &Lake, part: &str) -> Vec<PathBuf> {
    let all = walkdir::WalkDir::new(lake.table_folder("t")).sort_by_file_name();
    let all = all
        .into_iter()
        .flatten()
        .filter(|it| it.file_type().is_file());
    let paths = all.map(|it| it.into_path());
    paths
        .filter(|it| it.to_string_lossy().contains(part))
        .collect()
}

async fn built() -> Lake {
    let lake = with_source(60).await;
    lake.run(&model()).await;
    assert!(!files(&lake, "_accrete/state/").is_empty());
    lake
}

/// Adds a row to the input, and runs the model.
async fn step(lake: &Lake, id: u32) -> Action {
    lake.execute(&format!("insert into s values ({id}, {id})"))
        .await;
    let action = lake.run(&model()).await.action;
    assert_eq!(lake.rows("from t").await, lake.rows(QUERY).await);
    action
}

async fn vacuum(lake: &Lake, retain: Duration) -> Vec<String> {
    let options = VacuumOptions {
        retain: Some(retain),
        dry_run: false,
    };
    lake.engine.vacuum("t", options).await.unwrap().files
}

#[tokio::test]
async fn a_vacuum_keeps_the_state_tables_of_the_versions_that_it_keeps() {
    let lake = built().await;
    for id in 100..116 {
        assert_eq!(step(&lake, id).await, refreshed());
    }
    // Versions 16 and later are within the retention period, though most of their files are older.
    let old = std::time::SystemTime::now() - Duration::from_secs(7200);
    for file in files(&lake, "_accrete/state") {
        std::fs::File::open(file)
            .unwrap()
            .set_modified(old)
            .unwrap();
    }
    assert_eq!(vacuum(&lake, Duration::from_secs(3600)).await, [""; 0]);
    lake.engine.restore("t", AsOf::Version(3)).await.unwrap();
    assert_eq!(step(&lake, 200).await, refreshed());

    lake.engine
        .optimize(&model(), &Arc::default())
        .await
        .unwrap();
    let deleted = vacuum(&lake, Duration::ZERO).await;
    for kind in ["_accrete/state/part-", "_accrete/state/deletion_vector_"] {
        assert!(deleted.iter().any(|it| it.starts_with(kind)), "{deleted:?}");
    }
    lake.execute("update s set k = k + 1").await;
    assert_eq!(step(&lake, 201).await, refreshed());

    lake.run(&model().refresh_mode(RefreshMode::Full)).await;
    vacuum(&lake, Duration::ZERO).await;
    assert_eq!(files(&lake, "_accrete/state"), Vec::<PathBuf>::new());
}

#[tokio::test]
async fn lost_or_damaged_state_is_computed_again() {
    let lake = built().await;
    let damages: [fn(&PathBuf); 2] = [
        |file| std::fs::remove_file(file).unwrap(),
        |file| std::fs::write(file, "{\"format\": 1, \"frag").unwrap(),
    ];
    for damage in damages {
        for part in ["_accrete/state/part-", "_accrete/state-"] {
            files(&lake, part).iter().for_each(damage);
            step(&lake, 7).await;
            let audit = lake.engine.audit(&model(), &AuditOptions::default()).await;
            assert_eq!(audit.unwrap().status, AuditStatus::Equal, "{part}");
            assert_eq!(step(&lake, 8).await, refreshed(), "{part}");
        }
    }
    let view = Model::sql("t", QUERY).materialized_view();
    lake.run(&view).await;
    files(&lake, "_accrete/state-").iter().for_each(damages[1]);
    assert_eq!(
        lake.run(&view).await.action,
        rebuilt(RebuildReason::StateLost)
    );
}

#[tokio::test]
async fn a_run_that_does_not_commit_leaves_no_state_behind() {
    let lake = built().await;
    lake.execute("insert into s values (7, 7)").await;
    let (before, options) = (files(&lake, ""), RunOptions::default());
    let failing = model().publish_after(|_| async { Err(Error::Rows("no".into())) });
    lake.error(&failing).await;
    lake.error(&failing.cluster_by(["g"])).await;
    lake.engine.explain(&model(), &options, true).await.unwrap();
    lake.engine
        .explain_analyze(&model(), &options)
        .await
        .unwrap();
    assert_eq!(files(&lake, ""), before);

    // The hook ends the state that the same commit would have had.
    let hooked = model().post_hook(|context| async move {
        let hook = "delete from t where g = 1";
        context.connection().execute(hook).await.map(drop)
    });
    let before = files(&lake, "_accrete/state");
    lake.run(&hooked).await;
    assert_eq!(files(&lake, "_accrete/state"), before);
    assert_eq!(step(&lake, 8).await, rebuilt(RebuildReason::TableChanged));
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_runs_and_vacuums_count_each_row_once() {
    let (lake, model) = (built().await, model());
    for id in 100..106 {
        lake.execute(&format!("insert into s values ({id}, 5)"))
            .await;
        tokio::join!(
            lake.run(&model),
            lake.run(&model),
            vacuum(&lake, Duration::ZERO)
        );
        assert_eq!(lake.rows("from t").await, lake.rows(QUERY).await);
    }
    assert_eq!(step(&lake, 7).await, refreshed());
}

#[tokio::test]
async fn an_audit_finds_wrong_state_behind_right_rows_and_a_repair_drops_it() {
    let lake = with_source(60).await;
    let audit = async |model: &Model, repair| {
        let options = AuditOptions {
            repair,
            ..AuditOptions::default()
        };
        lake.engine.audit(model, &options).await.unwrap()
    };
    for query in [
        "from s order by k, id limit 3",
        "select k, sum(id / 7) as n from s group by k",
    ] {
        let model = Model::sql("other", query).file_sizes(TINY);
        let model = model.refresh_mode(RefreshMode::Incremental);
        lake.run(&model).await;
        lake.execute("update s set id = id + 100 where id % 20 = 0")
            .await;
        lake.run(&model).await;
        assert_eq!(
            audit(&model, false).await.status,
            AuditStatus::Equal,
            "{query}"
        );
    }
    lake.run(&model()).await;
    let first = files(&lake, "_accrete/state/part-");
    step(&lake, 7).await;
    assert_eq!(audit(&model(), false).await.status, AuditStatus::Equal);

    // The state forgets the files of that run, and with them a group.
    let state = |file: &PathBuf| std::fs::read_to_string(file).unwrap();
    for file in files(&lake, "_accrete/state-") {
        let mut state: serde_json::Value = state(&file).parse().unwrap();
        state.as_object_mut().unwrap().shift_remove("checksum");
        for table in state["tables"].as_object_mut().unwrap().values_mut() {
            let is_first = |path: &str| first.iter().any(|it| it.ends_with(path));
            let files = table["files"].as_array_mut().unwrap();
            files.retain(|it| is_first(it["path"].as_str().unwrap()));
        }
        std::fs::write(file, state.to_string()).unwrap();
    }
    let found = audit(&model(), false).await;
    assert_eq!(
        (found.status, found.findings.len()),
        (AuditStatus::Drifted, 0)
    );
    assert!(
        found.to_string().contains("differs in 1 of its rows"),
        "{found}"
    );
    assert_eq!(audit(&model(), true).await.status, AuditStatus::Repaired);
    assert!(step(&lake, 27).await.replaces_all_rows());

    for file in files(&lake, "_accrete/state/part-") {
        std::fs::remove_file(file).unwrap();
    }
    let found = audit(&model(), false).await.to_string();
    assert!(found.contains("wrong state: it cannot be read"), "{found}");
}
