//! Source files that are overwritten, touched, exported again, removed and appended to.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use accrete::strategy::Auto;
use accrete::{Action, Model};
use serde_json::json;

use super::{assert_rebuilt, assert_refreshed, derived_files, following, run_checked, vacuum};
use crate::lake::Lake;
use crate::support::TestProject;

fn write(lake: &Lake, name: &str, text: &str) -> PathBuf {
    let path = lake.folder.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, text).unwrap();
    path
}

fn set_time(path: &Path, time: SystemTime) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_modified(time).unwrap();
}

/// As `cp -p` does it: in place, and with the time that it had.
fn overwrite(path: &Path, bytes: impl AsRef<[u8]>) {
    let time = fs::metadata(path).unwrap().modified().unwrap();
    fs::write(path, bytes).unwrap();
    set_time(path, time);
}

/// Changes only the file's ctime.
fn chmod(path: &Path) {
    fs::set_permissions(path, fs::metadata(path).unwrap().permissions()).unwrap();
}

/// A CSV file of 32 bytes a row.
fn numbers(rows: std::ops::Range<usize>) -> String {
    rows.map(|n| format!("{n},{:x<23}\n", n % 7)).collect()
}

#[cfg(unix)]
#[tokio::test]
async fn a_file_of_the_same_size_and_time_is_read_again() {
    // The larger is too large to be hashed.
    for rows in [2, 40_000] {
        let (lake, query) = (Lake::new(), "select sum(n) as total from 'a.csv'");
        let text = |first: u8| format!("n,s\n{first},x\n{}", numbers(0..rows));
        let (model, path) = (Model::sql("m", query), write(&lake, "a.csv", &text(1)));
        lake.run(&model).await;
        let time = fs::metadata(&path).unwrap().modified().unwrap();
        let other = |name, first| {
            let other = write(&lake, name, &text(first));
            set_time(&other, time);
            other
        };
        overwrite(&path, text(2));
        run_checked(&lake, &model, query).await;
        fs::rename(other("b.csv", 3), &path).unwrap();
        run_checked(&lake, &model, query).await;
        for target in [other("c.csv", 4), other("d.csv", 5)] {
            fs::remove_file(&path).unwrap();
            std::os::unix::fs::symlink(target, &path).unwrap();
            run_checked(&lake, &model, query).await;
        }
        assert_eq!(lake.run(&model).await.action, Action::Unchanged);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn an_equal_parquet_footer_proves_nothing() {
    let (lake, query) = (Lake::new(), "from 'a.parquet' where k = 2");
    let bytes = async |rows: &str| {
        let copy =
            format!("copy (from (values {rows}) t(k, v)) to 'new.parquet' (codec uncompressed)");
        lake.execute(&copy).await;
        fs::read(lake.folder.path().join("new.parquet")).unwrap()
    };
    let first = bytes("(1, 1), (2, 5), (3, 9)").await;
    let second = bytes("(1, 1), (2, 6), (3, 9)").await;
    assert_eq!(first.len(), second.len());
    let (model, path) = (Model::sql("m", query), lake.folder.path().join("a.parquet"));
    fs::write(&path, first).unwrap();
    lake.run(&model).await;
    overwrite(&path, second);
    lake.run(&model).await;
    assert_eq!(lake.rows("from m").await, ["2|6"]);
}

#[tokio::test]
async fn a_file_that_was_only_touched_or_written_again_changes_nothing() {
    let (lake, text) = (Lake::new(), "n\n1\n2\n");
    let model = Model::sql("m", "from 'a.csv'").incremental(Auto);
    let path = write(&lake, "a.csv", text);
    lake.run(&model).await;
    let edits: [&dyn Fn(); 3] = [
        &|| chmod(&path),
        &|| set_time(&path, SystemTime::UNIX_EPOCH),
        &|| fs::rename(write(&lake, "b.csv", text), &path).unwrap(),
    ];
    for edit in edits {
        edit();
        let outcome = lake.run(&model).await;
        assert_eq!(
            (outcome.action, outcome.version),
            (Action::Unchanged, Some(0))
        );
    }
}

#[tokio::test]
async fn a_large_file_that_was_touched_is_hashed_once() {
    let lake = Lake::new();
    (lake.execute("copy (select hash(range) as h from range(400000)) to 'a.parquet'")).await;
    let (model, path) = (
        Model::sql("m", "from 'a.parquet'"),
        lake.folder.path().join("a.parquet"),
    );
    lake.run(&model).await;
    assert_eq!(derived_files(&lake, "m", "state-").len(), 1);
    set_time(&path, SystemTime::UNIX_EPOCH);
    let figures = lake.run(&model).await.figures;
    assert!(
        figures.rows_inserted == 0 && figures.bytes_written < 10_000,
        "{figures:?}"
    );
    let outcome = lake.run(&model).await;
    assert_eq!(outcome.action, Action::Unchanged);
    assert!(outcome.figures.bytes_read < 50_000, "{outcome:?}");
}

#[tokio::test]
async fn replaced_and_removed_files_give_their_old_rows_in_each_format() {
    for (reader, extension) in [
        ("csv", "csv"),
        ("csv", "csv.gz"),
        ("json", "json"),
        ("parquet", "parquet"),
    ] {
        let (lake, mut random) = (Lake::new(), fastrand::Rng::with_seed(3));
        let query = format!(
            "select day, filename, k, sum(v) as v, count(*) as n \
             from read_{reader}('in/*/*.{extension}', filename = true) group by all"
        );
        let name = |day: u32| format!("in/day=2024-01-0{day}/part.{extension}");
        let land = async |day, salt: u32| {
            let rows =
                format!("select range % 3 as k, if(range = 4, {salt}, range) as v from range(9)");
            lake.execute(&format!("copy ({rows}) to '{}'", name(day)))
                .await;
        };
        let model = following("m", &query);
        for day in 1..4 {
            land(day, 0).await;
        }
        lake.run(&model).await;
        for step in 1..7 {
            let day = random.u32(2..5);
            if step % 2 == 1 || fs::remove_file(lake.folder.path().join(name(day))).is_err() {
                land(day, step).await;
            }
            assert_refreshed(&run_checked(&lake, &model, &query).await);
            if step % 3 == 0 {
                vacuum(&lake, "m").await;
                let files = lake.rows("select distinct filename from m").await;
                assert_eq!(derived_files(&lake, "m", "copy-").len(), files.len());
            }
        }
    }
}

#[tokio::test]
async fn a_small_file_beside_a_large_input_is_copied_and_a_damaged_copy_costs_only_a_rebuild() {
    let lake = Lake::new();
    (lake.execute(
        "create table facts as select range // 100 as k, hash(range) as v from range(200000)",
    ))
    .await;
    let names = |first: &str| {
        let others: String = (1..2000).map(|k| format!("{k},name {k}\n")).collect();
        write(&lake, "names.csv", &format!("k,name\n0,{first}\n{others}"));
    };
    let model = Model::sql("m", "from facts join 'names.csv' using (k)");
    let first_name = "select distinct name from m where k = 0";
    names("old");
    lake.run(&model).await;
    names("new");
    let outcome = lake.run(&model).await;
    assert_refreshed(&outcome);
    assert_eq!(outcome.figures.rows_updated, 100);
    assert_eq!(lake.rows(first_name).await, ["new"]);

    for copy in derived_files(&lake, "m", "copy-") {
        fs::write(
            &copy,
            fs::read_to_string(&copy).unwrap().replace("new", "wen"),
        )
        .unwrap();
    }
    names("wen");
    assert_rebuilt(&lake.run(&model).await);
    assert_eq!(lake.rows(first_name).await, ["wen"]);
}

#[cfg(unix)]
#[tokio::test]
async fn a_file_that_fewer_may_read_than_the_lake_is_not_copied() {
    use std::os::unix::fs::PermissionsExt;
    let lake = Lake::new();
    (lake.execute(
        "create table facts as select range % 2 as k, hash(range) as v from range(50000)",
    ))
    .await;
    let set_mode =
        |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    let path = write(&lake, "people.csv", "k,secret\n0,a\n1,b\n");
    for (name, mode, copies) in [("private", 0o600, 0), ("public", 0o644, 1)] {
        fs::create_dir(lake.table_folder(name)).unwrap();
        set_mode(&lake.table_folder(name), 0o755);
        set_mode(&path, mode);
        lake.run(&Model::sql(
            name,
            "select v from facts join 'people.csv' using (k)",
        ))
        .await;
        assert_eq!(derived_files(&lake, name, "copy-").len(), copies);
    }
}

#[tokio::test]
async fn a_copy_does_not_let_auto_lose_the_rows_of_a_file_that_has_gone() {
    let (lake, query) = (Lake::new(), "from 'in/*.csv'");
    let model = following("m", query).incremental(Auto);
    write(&lake, "in/a.csv", "n\n1\n");
    let second = write(&lake, "in/b.csv", "n\n2\n");
    lake.run(&model).await;
    write(&lake, "in/a.csv", "n\n3\n");
    assert_refreshed(&run_checked(&lake, &model, query).await);
    fs::remove_file(second).unwrap();
    assert!(lake.refusal(&model).await.contains("in/b.csv"));
    assert_eq!(lake.rows("from m").await, ["2", "3"]);
}

#[tokio::test]
async fn a_file_that_changes_under_a_run_is_not_compared_with_its_copy() {
    let (lake, query) = (Lake::new(), "select sum(n) as total from 'a.csv'");
    let path = write(&lake, "a.csv", "n\n1\n");
    // The file is listed with one value, read with another, and has the first again by the next run.
    let model = Model::new("m", move |context| {
        let path = path.clone();
        async move {
            let rows = context.sql(query).await?;
            fs::write(path, "n\n2\n").unwrap();
            Ok(rows)
        }
    });
    lake.run(&model).await;
    write(&lake, "a.csv", "n\n1\n");
    run_checked(&lake, &following("m", query), query).await;
}

#[tokio::test]
async fn only_the_new_lines_of_a_log_are_added() {
    type Lines = fn(std::ops::Range<usize>) -> String;
    let objects: Lines = |rows| {
        rows.map(|n| format!("{{\"n\": {n}, \"s\": \"{}\"}}\n", n % 7))
            .collect()
    };
    for (name, header, lines) in [
        ("log.csv", "n,s\n", numbers as Lines),
        ("log.json", "", objects),
    ] {
        let (lake, query) = (Lake::new(), format!("from '{name}'"));
        let path = write(&lake, name, &format!("{header}{}", lines(0..5000)));
        let append = |text: &str| {
            let mut file = File::options().append(true).open(&path).unwrap();
            file.write_all(text.as_bytes()).unwrap();
        };
        let model = following("m", &query);
        lake.run(&model).await;
        for start in [5000, 5003] {
            // Without its copy, nothing else could follow the change.
            (derived_files(&lake, "m", "copy-").iter()).for_each(|it| fs::remove_file(it).unwrap());
            append(&lines(start..start + 3));
            let outcome = run_checked(&lake, &model, &query).await;
            assert_refreshed(&outcome);
            assert_eq!(outcome.figures.rows_inserted, 3);
        }
        // A last line that goes on, and an edit beside new lines.
        append(lines(6000..6001).trim_end());
        run_checked(&lake, &model, &query).await;
        append(if header.is_empty() { "\n" } else { "y\n" });
        run_checked(&lake, &model, &query).await;
        let edited = fs::read_to_string(&path)
            .unwrap()
            .replacen("4321", "1234", 1);
        fs::write(&path, edited + &lines(7000..7001)).unwrap();
        run_checked(&lake, &model, &query).await;
    }
}

#[cfg(unix)]
#[test]
fn batches_follow_an_overwritten_file_and_ignore_a_touched_one() {
    let model = "{{ config(materialized='incremental', incremental_strategy='microbatch', lookback='auto', \
        event_time='day', begin='2024-01-01', batch_size='year') }} from 'in/*.csv'";
    let project = TestProject::new(&[
        ("models/m.sql", model),
        ("in/a.csv", "day,n\n2024-03-01,1\n"),
        ("in/b.csv", "day,n\n2024-03-02,2\n"),
    ]);
    let (first, second) = (
        project.root().join("in/a.csv"),
        project.root().join("in/b.csv"),
    );
    project.ok(&["run"]);
    overwrite(&first, "day,n\n2024-03-01,3\n");
    project.ok(&["run"]);
    // The batch can no longer be built again.
    fs::remove_file(second).unwrap();
    project.ok(&["run"]);
    chmod(&first);
    assert!(!project.ok(&["run"]).stderr.contains("late rows"));
    set_time(&first, SystemTime::UNIX_EPOCH);
    assert!(!project.ok(&["run"]).stderr.contains("late rows"));
    assert_eq!(
        project.rows("select n from m order by n"),
        json!([[2], [3]])
    );
}
