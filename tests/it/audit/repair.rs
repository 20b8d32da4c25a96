//! What a repair leaves: totals that may count expired rows, and what the model does on purpose.

use serde_json::json;

use super::{FEED, filtered, found, land, project, set_model};
use crate::support::TestProject;

const NEW_DAYS: &str = "day > (select max(day) from {{ this }})";

fn expire(project: &TestProject, file: &str) {
    std::fs::remove_file(project.root().join(format!("landing/{file}.parquet"))).unwrap();
}

fn totals(columns: &str, from: &str) -> String {
    format!(
        "select day, {columns} {from} {{% if is_incremental() %}} where false {{% endif %}} group by day"
    )
}

#[test]
fn totals_that_lost_rows_stay_and_those_that_gained_some_are_mended() {
    for (columns, stored, mended) in [
        ("count(*) as a", 2, 2),
        ("round(sum(v) * 2)::int as a", 28, 12),
        ("min(v) as a", 4, 1),
        ("min(v::double)::int as a", 4, 1),
        ("max(-v) as a", -4, -1),
        ("avg(v)::int as a, count(*) as n", 7, 3),
    ] {
        let project = project("unique_key='day'", &totals(columns, FEED));
        land(&project, "a", "(1, 1, 4)");
        land(&project, "b", "(2, 1, 10), (3, 2, 5)");
        project.ok(&["run"]);
        expire(&project, "a");
        land(&project, "c", "(4, 2, 1), (5, 3, 0)");
        let repaired = project.run(&["audit", "--repair"]).exits(1);
        repaired.prints(&["1 inserted, 1 updated", "Left 1 row", "--allow-deletes"]);
        let rows = project.rows("select a from m where day < '2024-01-03' order by day");
        assert_eq!(rows, json!([[stored], [mended]]), "{columns}");
        project.ok(&["audit", "--repair", "--allow-deletes"]);
        assert_eq!(found(&project, &[]), json!({}));
    }
}

#[test]
fn a_row_that_was_chosen_from_an_expired_file_stays() {
    let once = "{% if is_incremental() %} where false {% endif %}";
    let rank = "qualify row_number() over (partition by id order by day desc) = 1";
    for (config, query) in [
        ("", format!("select * {FEED} {once} {rank}")),
        (
            "",
            format!("select distinct on (id) * {FEED} {once} order by id, v desc"),
        ),
        (
            "incremental_strategy='merge', keep_latest_by='day',",
            filtered("false"),
        ),
    ] {
        let project = project(&format!("{config} unique_key='id'"), &query);
        land(&project, "a", "(1, 5, 5)");
        land(&project, "b", "(1, 1, 1), (2, 1, 1)");
        project.ok(&["run"]);
        expire(&project, "a");
        land(&project, "c", "(2, 3, 3)");
        (project.run(&["audit", "--repair"]).exits(1)).prints(&["1 updated", "Left 1 row"]);
        let rows = project.rows("select v from m order by id");
        assert_eq!(rows, json!([[5], [3]]), "{query}");
    }
}

#[test]
fn a_value_that_was_joined_from_an_expired_file_stays() {
    let query = "select id, a.v, b.v as paid from 'landing/a.parquet' a left join 'landing/b*.parquet' b using (id)";
    let project = project("unique_key='id'", query);
    land(&project, "a", "(1, 1, 0), (2, 1, 0)");
    land(&project, "b1", "(1, 1, 7)");
    land(&project, "b2", "(2, 1, 8)");
    project.ok(&["run"]);
    expire(&project, "b1");
    land(&project, "a", "(1, 1, 0), (2, 1, null)");
    (project.run(&["audit", "--repair"]).exits(1)).prints(&["1 updated", "Left 1 row"]);
    let rows = project.rows("select v, paid from m order by id");
    assert_eq!(rows, json!([[0, 7], [null, 8]]));
}

#[test]
fn an_expiry_is_remembered_and_holds_what_may_move_either_way() {
    let lookup = format!(
        "select id, coalesce(d.v, -1) as a from 'landing/z.parquet' z left join (select * {FEED} where v in (7, 100)) d using (id)
         {{% if is_incremental() %}} where false {{% endif %}}"
    );
    let sums = format!(
        "select id, sum(v) as a {FEED} {{% if is_incremental() %}} where id > 2 {{% endif %}} group by id"
    );
    for (query, first, [kept, rebuilt, last]) in [
        (lookup, "(1, 1, 7)", [7, -1, 100]),
        (sums, "(1, 1, -30)", [20, 50, 150]),
    ] {
        let project = project("unique_key='id'", &query);
        land(&project, "a", first);
        land(&project, "z", "(1, 1, 50), (2, 1, -5)");
        project.ok(&["run"]);
        expire(&project, "a");
        land(&project, "b", "(3, 1, 0)");
        project.ok(&["run"]);
        (project.run(&["audit", "--repair"]).exits(1)).prints(&["Left 1 row"]);
        assert_eq!(
            project.rows("select a::int from m where id = 1"),
            json!([[kept]])
        );
        project.ok(&["audit", "--repair", "--allow-deletes"]);
        assert_eq!(
            project.rows("select a::int from m where id = 1"),
            json!([[rebuilt]])
        );
        // Nothing has gone since.
        land(&project, "c", "(1, 1, 100)");
        project.ok(&["audit", "--repair"]);
        assert_eq!(
            project.rows("select a::int from m where id = 1"),
            json!([[last]])
        );
    }
}

#[test]
fn a_sum_does_not_rise_for_the_loss_of_a_refund() {
    let project = project("unique_key='day'", &totals("sum(v)::int as a", FEED));
    land(&project, "a", "(1, 1, -30)");
    land(&project, "b", "(2, 1, 105), (3, 1, -5)");
    project.ok(&["run"]);
    expire(&project, "a");
    (project.run(&["audit", "--repair"]).exits(1)).prints(&["Left 1 row"]);
    assert_eq!(project.rows("select a from m"), json!([[70]]));
}

#[test]
fn with_no_key_a_first_row_gets_no_second_beside_it() {
    let query = filtered("false") + " qualify row_number() over (partition by id order by day) = 1";
    let project = project("incremental_strategy='append'", &query);
    land(&project, "a", "(1, 1, 5)");
    land(&project, "b", "(1, 2, 6)");
    project.ok(&["run"]);
    expire(&project, "a");
    (project.run(&["audit", "--repair"]).exits(1)).prints(&["--allow-deletes"]);
    assert_eq!(project.rows("select v from m"), json!([[5]]));
}

#[test]
fn a_total_follows_a_table_that_loses_rows() {
    let project = project(
        "unique_key='day'",
        &totals("count(*) as n", "from {{ ref('feed') }}"),
    );
    let feed = format!("{{{{ config(materialized='table') }}}} {FEED}");
    project.write("models/feed.sql", feed);
    land(&project, "a", "(1, 1, 0), (2, 1, 0)");
    project.ok(&["run"]);
    land(&project, "a", "(1, 1, 0)");
    project.ok(&["run"]);
    project.ok(&["audit", "--repair"]);
    assert_eq!(project.rows("select n from m"), json!([[1]]));
}

#[test]
fn with_no_key_neither_a_total_nor_an_equal_row_is_given_up() {
    for (columns, rows) in [("count(*) as n", json!([[2]])), ("v", json!([[0], [0]]))] {
        let query = filtered("false").replacen('*', columns, 1);
        let project = project("incremental_strategy='append'", &query);
        land(&project, "a", "(1, 1, 0)");
        land(&project, "b", "(2, 1, 0)");
        project.ok(&["run"]);
        expire(&project, "a");
        (project.run(&["audit", "--repair"]).exits(1)).prints(&["--allow-deletes"]);
        assert_eq!(project.rows("from m"), rows);
    }
}

/// The latest row of each id, in which `v = -1` asks for a delete.
fn latest() -> String {
    filtered(NEW_DAYS) + " qualify row_number() over (partition by id order by day desc) = 1"
}

#[test]
fn rows_that_clauses_or_hooks_removed_do_not_come_back() {
    let delete = "{'action': 'delete', 'condition': 'DBT_INTERNAL_SOURCE.v < 0'}";
    let matched = format!("'when_matched': [{delete}, {{'action': 'update'}}]");
    let unmatched = "'when_not_matched': [{'action': 'insert', 'condition': 'v >= 0'}]";
    let hook = "{% if is_incremental() %} delete from {{ this }} where v < 0 {% endif %}";
    for setting in [
        format!("merge_clauses={{{matched}, {unmatched}}}"),
        format!("merge_clauses={{{matched}}}"),
        format!("post_hook='{hook}'"),
    ] {
        let config = format!("incremental_strategy='merge', unique_key='id', {setting}");
        let project = project(&config, &latest());
        land(&project, "a", "(1, 1, 0), (2, 1, 0)");
        project.ok(&["run"]);
        land(&project, "b", "(2, 5, -1), (5, 5, 0)");
        project.ok(&["run"]);
        let before = project.lake_files();
        (project.ok(&["audit", "--repair"])).prints(&["Not counted: 1 row"]);
        assert_eq!(project.lake_files(), before, "{setting}");

        land(&project, "late", "(1, 2, 7), (3, 2, 0)");
        assert_eq!(
            found(&project, &["--repair"]),
            json!({"never_selected": 1, "changed": 1}),
            "{setting}"
        );
        let rows = project.rows("select id, v from m order by id");
        assert_eq!(rows, json!([[1, 7], [3, 0], [5, 0]]), "{setting}");
    }
}

#[test]
fn a_delete_that_the_filter_missed_needs_leave() {
    let config = "incremental_strategy='merge', unique_key='id', merge_clauses={'when_matched': \
                  [{'action': 'delete', 'condition': 'DBT_INTERNAL_SOURCE.v < 0'}, {'action': 'update'}]}";
    let project = project(config, &latest());
    land(&project, "a", "(1, 1, 0), (2, 5, 0)");
    project.ok(&["run"]);
    land(&project, "late", "(1, 2, -1)");
    assert_eq!(
        found(&project, &["--repair"]),
        json!({"no_longer_produced": 1})
    );
    project.ok(&["audit", "--repair", "--allow-deletes"]);
    assert_eq!(project.rows("select id from m"), json!([[2]]));
}

#[test]
fn what_clauses_or_hooks_keep_set_or_pass_over_is_not_overwritten() {
    let by_source = "{'action': 'delete', 'by': 'source'}, {'action': 'insert'}";
    for (setting, rows) in [
        (
            "merge_update_condition='DBT_INTERNAL_SOURCE.v > DBT_INTERNAL_DEST.v'".to_owned(),
            json!([[1, 5], [2, 5], [3, 1]]),
        ),
        (
            "merge_update_set_expressions={'v': 'DBT_INTERNAL_SOURCE.v + DBT_INTERNAL_DEST.v'}".to_owned(),
            json!([[1, 5], [2, 7], [3, 1]]),
        ),
        (
            "merge_insert_condition='v > 1'".to_owned(),
            json!([[1, 5], [2, 2]]),
        ),
        (
            format!("merge_clauses={{'when_not_matched': [{by_source}]}}"),
            json!([[2, 2], [3, 1]]),
        ),
        (
            "pre_hook='{% if is_incremental() %} update {{ this }} set v = 0 where id = 1 {% endif %}'".to_owned(),
            json!([[1, 0], [2, 2], [3, 1]]),
        ),
    ] {
        let config = format!("incremental_strategy='merge', unique_key='id', {setting}");
        let project = project(&config, &latest());
        land(&project, "a", "(1, 1, 5), (2, 1, 5)");
        project.ok(&["run"]);
        land(&project, "b", "(2, 5, 2), (3, 5, 1)");
        project.ok(&["run"]);
        project.ok(&["audit", "--repair", "--allow-deletes"]);
        assert_eq!(project.rows("select id, v from m order by id"), rows, "{setting}");
    }
}

#[test]
fn a_hook_excuses_only_what_it_takes_out_for_good() {
    let reload = "pre_hook='{% if is_incremental() %} delete from {{ this }} {% endif %}'";
    let config = format!("incremental_strategy='append', {reload}");
    let project = project(&config, &filtered("true"));
    land(&project, "a", "(1, 1, 0)");
    project.ok(&["run"]);
    land(&project, "b", "(2, 1, -1)");
    assert_eq!(found(&project, &[]), json!({"never_selected": 1}));

    let config = "incremental_strategy='microbatch', event_time='day', batch_size='year', begin='2024-01-01', \
                  post_hook='delete from {{ this }} where v < 0'";
    set_model(&project, config, &format!("select * {FEED}"));
    project.ok(&["run", "--full-refresh"]);
    land(&project, "c", "(3, 1, 0)");
    assert_eq!(found(&project, &["--repair"]), json!({"never_selected": 1}));
    assert_eq!(
        project.rows("select id from m order by id"),
        json!([[1], [3]])
    );
}

#[test]
fn the_warning_that_advises_a_repair_does_not_stop_it_under_warn_error() {
    let hook = "{% if is_incremental() %} delete from {{ this }} where id = 1 {% endif %}";
    let config = format!("unique_key='id', post_hook='{hook}'");
    let project = project(&config, &filtered(NEW_DAYS));
    land(&project, "a", "(1, 2, 4), (2, 2, 5)");
    project.ok(&["run"]);
    project.ok(&["run"]);
    land(&project, "b", "(3, 1, 6)");
    let other_logic = format!("from ({}) where v > 0", filtered(NEW_DAYS));
    set_model(&project, &config, &other_logic);
    (project.run(&["run", "--warn-error"]).exits(1)).says(&["logic has changed"]);
    project.ok(&["audit", "--repair", "--warn-error"]);
    project.ok(&["run", "--warn-error"]);
    assert_eq!(
        project.rows("select id from m order by id"),
        json!([[2], [3]])
    );
}
