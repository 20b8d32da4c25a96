//! An `auto` model keeps the rows of source files that have gone, by whichever road it comes to a rebuild.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::AUTO;
use crate::support::TestProject;

const ALL: &str = "select * from 'in/*.parquet'";

/// A table of the ids 1 and 2 from `in/a.parquet`, and 3 from `in/b.parquet`.
fn built(query: &str) -> TestProject {
    let project = TestProject::new(&[("models/feed.sql", ALL)]);
    set_query(&project, query);
    project.land("in/a.parquet", "from (values (1), (2)) r(id)");
    project.land("in/b.parquet", "select 3 as id");
    project.ok(&["run"]);
    project
}

fn set_query(project: &TestProject, query: &str) {
    project.write("models/m.sql", format!("{AUTO} {query}"));
}

fn expire(project: &TestProject, file: &str) {
    std::fs::remove_file(project.root().join(format!("in/{file}.parquet"))).unwrap();
}

fn ids(project: &TestProject) -> Value {
    project.rows("select list(id order by id) from m")[0][0].clone()
}

fn table_file(project: &TestProject, path: &str) -> PathBuf {
    project.root().join("lake/shop/main/m").join(path)
}

fn state_files(project: &TestProject) -> Vec<PathBuf> {
    let files = project.lake_files().into_iter().map(|(path, _)| path);
    let start = table_file(project, "_accrete/state-");
    files
        .filter(|path| path.to_str().unwrap().starts_with(start.to_str().unwrap()))
        .collect()
}

#[track_caller]
fn stops(project: &TestProject, words: &str) {
    let before = project.rows("from m order by all");
    (project.run(&["run"]).exits(1)).says(&[words, "--allow-deletes"]);
    assert_eq!(project.rows("from m order by all"), before);
}

#[test]
fn an_expired_file_stops_the_model_until_deletes_are_allowed() {
    let project = built("from {{ ref('feed') }}");
    expire(&project, "a");
    project.land("in/c.parquet", "select 4 as id");
    stops(&project, "(in/a.parquet)");
    project.ok(&["run", "--empty"]);
    stops(&project, "2 of the table's rows");
    project.ok(&["retry", "--allow-deletes"]);
    assert_eq!(ids(&project), json!([3, 4]));
    project.ok(&["run"]).says(&["unchanged"]);

    expire(&project, "b");
    project.ok(&["run", "--full-refresh"]);
    expire(&project, "c");
    project.run(&["run"]).exits(1).says(&["no file matches"]);
    assert_eq!(ids(&project), json!([4]));
}

#[test]
fn new_rows_and_equal_rows_hide_no_loss() {
    for (query, new_ids) in [
        ("select 1 as k, count(*) as n from 'in/*.parquet'", 5),
        ("select 1 as k from 'in/*.parquet'", 1),
    ] {
        let project = built(query);
        expire(&project, "a");
        let rows = format!("select range::int as id from range({new_ids})");
        project.land("in/c.parquet", &rows);
        stops(&project, "in/a.parquet");
    }
}

#[test]
fn a_change_of_logic_drops_rows_only_while_their_files_are_there() {
    let project = built(ALL);
    set_query(&project, &format!("{ALL} where id > 1"));
    project.ok(&["run"]);
    // The query no longer reads `a`, which has not gone.
    set_query(&project, "from 'in/b*.parquet'");
    project.ok(&["run"]);
    assert_eq!(ids(&project), json!([3]));
    set_query(&project, ALL);
    project.ok(&["run"]);

    expire(&project, "a");
    for query in [
        "select *, 1 as more from 'in/*.parquet'",
        "select 'no ' || id as id from 'in/*.parquet'",
        "select id as other from 'in/*.parquet'",
        "from read_parquet('./in/*', union_by_name = true)",
        "select 3 as id",
    ] {
        set_query(&project, query);
        stops(&project, "in/a.parquet");
    }
}

#[test]
fn a_file_that_is_replaced_respelt_renamed_or_merged_has_not_expired() {
    let project = built(ALL);
    let absolute = format!("{}/in/*.parquet", project.root().display());
    for (path, id) in [("./in/*.parquet", 5), (&absolute, 6), ("in", 7)] {
        project.land("in/a.parquet", &format!("select {id} as id"));
        set_query(&project, &format!("from read_parquet('{path}')"));
        project.ok(&["run"]);
        assert_eq!(ids(&project), json!([3, id]));
    }
    let file = |name: &str| project.root().join(format!("in/{name}.parquet"));
    std::fs::rename(file("a"), file("renamed")).unwrap();
    project.land("in/b.parquet", "select 4 as id");
    project.ok(&["run"]);
    project.land("in/merged.parquet", "from (values (4), (7), (8)) r(id)");
    expire(&project, "renamed");
    expire(&project, "b");
    project.ok(&["run"]);
    assert_eq!(ids(&project), json!([4, 7, 8]));
}

#[test]
fn the_record_of_files_outlasts_hooks_statements_and_other_tools() {
    let hook = "{{ config(post_hook='delete from {{ this }} where id = 1') }}";
    let project = built(&format!("{hook} {ALL}"));
    project.land("in/b.parquet", "select 4 as id");
    project.ok(&["run"]);
    expire(&project, "a");
    stops(&project, "in/a.parquet");

    let project = built(ALL);
    project.land("in/c.parquet", "select 4 as id");
    project.ok(&["run"]);
    let entry = |version: u32| table_file(&project, &format!("_delta_log/{version:020}.json"));
    let last = std::fs::read_to_string(entry(1)).unwrap();
    let mut actions = last.lines().map(|line| line.parse::<Value>().unwrap());
    let add = actions.find_map(|it| it.get("add").cloned());
    let add = add.unwrap();
    // Another tool takes the table's one file away, and puts it back.
    let remove = json!({"remove": {"path": add["path"], "dataChange": true}});
    std::fs::write(entry(2), format!("{remove}\n")).unwrap();
    std::fs::write(entry(3), format!("{}\n", json!({"add": add}))).unwrap();
    project.ok(&["vacuum", "--retain", "0s"]);
    expire(&project, "a");
    project.land("in/d.parquet", "select 5 as id");
    stops(&project, "in/a.parquet");
}

#[test]
fn with_no_record_a_rebuild_must_lose_nothing() {
    let project = built(ALL);
    let forget = || (state_files(&project).iter()).for_each(|it| std::fs::remove_file(it).unwrap());
    forget();
    project.land("in/c.parquet", "select 4 as id");
    project.ok(&["run"]);
    forget();
    expire(&project, "a");
    stops(&project, "may have gone");
}

#[test]
fn a_state_with_only_hashes_of_paths_tells_an_expiry_from_a_respelling() {
    let project = built(ALL);
    let drop_paths = || {
        for file in state_files(&project) {
            let state: Value = std::fs::read_to_string(&file).unwrap().parse().unwrap();
            let state = json!({"format": 1, "fragile": true, "auto": state["auto"]});
            std::fs::write(file, state.to_string()).unwrap();
        }
    };
    drop_paths();
    project.land("in/a.parquet", "select 1 as id");
    set_query(&project, "from './in/*.parquet'");
    project.ok(&["run"]);
    assert_eq!(ids(&project), json!([1, 3]));
    drop_paths();
    expire(&project, "a");
    stops(&project, "source files have gone");
}

#[test]
fn a_repair_does_not_hide_an_expiry_from_the_next_run() {
    let project = built(ALL);
    project.land("in/c.parquet", "select 4 as id");
    expire(&project, "a");
    (project.run(&["audit", "--repair"]).exits(1)).prints(&["1 inserted", "in/a.parquet"]);
    stops(&project, "in/a.parquet");
    project.land("in/a.parquet", "from (values (1), (2)) r(id)");
    expire(&project, "c");
    stops(&project, "in/c.parquet");
}

#[test]
fn mirrors_and_what_reads_them_follow_their_files() {
    let external = "materialized='external', location='out', options={'partition_by': 'id'}";
    for config in [
        "materialized='table'",
        "materialized='materialized_view'",
        external,
    ] {
        let project = built("select id::int as id from {{ ref('feed') }}");
        let feed = format!("{{{{ config({config}) }}}} select id, 0 as v from 'in/*.parquet'");
        project.write("models/feed.sql", feed);
        project.ok(&["run"]);
        expire(&project, "a");
        project.ok(&["run"]);
        assert_eq!(ids(&project), json!([3]), "{config}");
    }
}

#[test]
fn batches_lose_the_rows_of_a_partition_that_an_external_model_deletes() {
    let feed = "{{ config(materialized='external', location='out', options={'partition_by': 'id'}, event_time='day') }} \
        select id, date '2024-03-09' as day from 'in/*.parquet'";
    let batches = "{{ config(materialized='incremental', incremental_strategy='microbatch', lookback='auto', \
        event_time='day', begin='2024-01-01', batch_size='year') }} select id::int as id, day from {{ ref('feed') }}";
    let project = TestProject::new(&[("models/feed.sql", feed), ("models/m.sql", batches)]);
    project.land("in/a.parquet", "from (values (1), (2)) r(id)");
    project.land("in/b.parquet", "select 3 as id");
    project.ok(&["run"]);
    expire(&project, "a");
    project.ok(&["run"]);
    assert_eq!(ids(&project), json!([3]));
}
