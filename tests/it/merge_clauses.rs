//! A merge's typed clauses, against the `MERGE` statement and against DuckDB's answers.

use accrete::strategy::{Key, Merge, MergeClause as Clause, NullKeys, UpdateColumns};
use accrete::{AuditOptions, AuditStatus, Figures, Model};
use itertools::Itertools;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

use crate::lake::{Lake, TINY, block_on, seeded};

/// `sql` with the strategy's names for `s` and `t`.
fn aliased(sql: &str) -> String {
    sql.replace("s.", "DBT_INTERNAL_SOURCE.")
        .replace("t.", "DBT_INTERNAL_DEST.")
}

fn model(merge: &Merge, query: &str) -> Model {
    let model = Model::sql("m", query).incremental(merge.clone());
    model.file_sizes(TINY)
}

fn counts(done: Figures) -> [u64; 3] {
    [done.rows_inserted, done.rows_updated, done.rows_deleted]
}

/// The rows and counts that `merge` gives, which must be those of a statement with `clauses`.
async fn both_ways(
    lake: &Lake,
    merge: &Merge,
    clauses: &str,
    [stored, batch]: [&str; 2],
) -> (String, [u64; 3]) {
    lake.run(&model(merge, stored)).await;
    let typed = lake.run(&model(merge, batch)).await.figures;
    let typed = (lake.rows("from m").await.join(" "), counts(typed));

    lake.execute(&format!("create table t as {stored}")).await;
    let sql = format!("merge into t using ({batch}) s on t.id is not distinct from s.id {clauses}");
    let done = lake.engine.execute(&sql).await.unwrap().figures;
    let statement = (lake.rows("from t").await.join(" "), counts(done));
    assert_eq!(typed, statement, "{sql}");
    typed
}

#[tokio::test]
async fn clauses_mean_what_they_do_on_duckdb() {
    let stored = "from (values (1, 'a', 1), (2, 'b', 2), (3, 'c', 3), (6, 'f', 0)) v(id, v, n)";
    let batch =
        "from (values (1, '9', 10), (2, 'gone', 20), (4, 'd', 40), (5, 'gone', 50)) v(id, v, n)";
    let (merge, gone) = (|| Merge::new("id"), aliased("s.v = 'gone'"));
    let greatest = "(select max(o.n) from other o where o.id > s.id)";
    let is_other = "exists (from other where other.id = s.id)";
    for (merge, clauses, rows, changed) in [
        (
            merge()
                .when_matched(Clause::delete().condition(&gone))
                .when_matched(Clause::update_all())
                .when_not_matched(Clause::insert_all().condition("v != 'gone'")),
            "when matched and s.v = 'gone' then delete when matched then update by name
             when not matched and v != 'gone' then insert by name"
                .to_owned(),
            "1|9|10 3|c|3 4|d|40 6|f|0",
            [1, 1, 1],
        ),
        (
            merge()
                .when_matched(Clause::update().set("N", aliased("t.n + s.n / 4")))
                .when_not_matched(Clause::insert().set("id", "id * 10").set("n", "'7'")),
            "when matched then update set n = t.n + s.n / 4
             when not matched then insert (id, n) values (id * 10, '7')"
                .to_owned(),
            "1|a|4 2|b|7 3|c|3 40|NULL|7 50|NULL|7 6|f|0",
            [2, 2, 0],
        ),
        (
            merge()
                .when_matched(Clause::do_nothing().condition(&gone))
                .when_matched(Clause::update_columns(UpdateColumns::Only(vec![
                    "v".into(),
                ])))
                .when_not_matched(Clause::do_nothing())
                .when_not_matched_by_source(Clause::update().set("n", "-n").condition("n > 2"))
                .when_not_matched_by_source(Clause::delete()),
            "when matched and s.v = 'gone' then do nothing when matched then update set v = s.v
             when not matched by source and n > 2 then update set n = -n
             when not matched by source then delete"
                .to_owned(),
            "1|9|1 2|b|2 3|c|-3",
            [0, 2, 1],
        ),
        (
            merge()
                .when_matched(Clause::delete().condition(aliased("s.id in (select id from other)")))
                .when_matched(Clause::update().set("n", aliased(greatest)))
                .when_not_matched(Clause::insert_all().condition("id not in (select n from other)"))
                .when_not_matched(
                    (Clause::insert().set("id", "id").set("n", "twice(n)"))
                        .condition(aliased(is_other)),
                ),
            format!(
                "when matched and s.id in (select id from other) then delete
                 when matched then update set n = {greatest}
                 when not matched and id not in (select n from other) then insert by name
                 when not matched and {is_other} then insert (id, n) values (id, twice(n))"
            ),
            "1|a|7 3|c|3 4|NULL|80 6|f|0",
            [1, 1, 1],
        ),
        // The cast would fail on every row of the batch but the one that reaches it.
        (
            merge()
                .when_matched(Clause::do_nothing().condition(&gone))
                .when_matched((Clause::update().by_position()).condition(aliased("s.v::int > 5"))),
            "when matched and s.v = 'gone' then do nothing
             when matched and s.v::int > 5 then update by position
             when not matched then insert by position"
                .to_owned(),
            "1|9|10 2|b|2 3|c|3 4|d|40 5|gone|50 6|f|0",
            [2, 1, 0],
        ),
    ] {
        let lake = Lake::new();
        lake.execute(
            "create table other as from (values (2, 7), (4, null)) v(id, n);
             create macro twice(x) as 2 * x",
        )
        .await;
        let found = both_ways(&lake, &merge, &clauses, [stored, batch]).await;
        assert_eq!(found, (rows.to_owned(), changed), "{clauses}");
    }
}

#[tokio::test]
async fn a_clause_may_test_a_column_that_is_not_stored() {
    let lake = Lake::new();
    let merge = Merge::new("id")
        .when_matched(Clause::delete().condition("op = 'D'"))
        .when_matched(Clause::update_all());
    let first = "from (values (1, 'a'), (2, 'b')) v(id, v)";
    lake.run(&model(&merge, first)).await;
    let feed = "from (values ('D', 1, 'x'), ('U', 2, 'y'), ('I', 3, 'z')) v(op, id, v)";
    lake.run(&model(&merge, feed)).await;
    assert_eq!(lake.rows("from m").await, ["2|y", "3|z"]);
}

#[tokio::test]
async fn without_a_key_no_row_matches() {
    let lake = Lake::new();
    let merge = Merge::new(Key::new(Vec::<String>::new()))
        .when_not_matched_by_source(Clause::delete().condition("id > 1"));
    for _ in 0..2 {
        lake.run(&model(&merge, "from (values (1), (2)) v(id)"))
            .await;
    }
    assert_eq!(lake.rows("from m").await, ["1", "1", "2"]);
}

#[tokio::test]
async fn clauses_prune_by_the_keys_and_by_a_condition_on_absent_rows() {
    let lake = Lake::new();
    let recent = "id >= (select min(id) from DBT_INTERNAL_SOURCE)";
    let merge = Merge::new("id")
        .when_matched(Clause::update().set("n", aliased("t.n + s.n")))
        .when_not_matched_by_source(Clause::delete().condition(recent));
    let run = |query| model(&merge, query).cluster_by(["id"]);
    let sizes = accrete::FileSizes {
        file_rows: 100,
        ..TINY
    };
    let first = run("select range as id, 1 as n from range(2000)");
    lake.run(&first.file_sizes(sizes)).await;
    let next = run("select range as id, 1 as n from range(1996, 2002, 2)");
    let done = lake.run(&next.file_sizes(sizes)).await.figures;
    assert_eq!(counts(done), [1, 2, 2]);
    assert!(done.files_total >= 20 && done.files_read <= 2, "{done:?}");
}

#[tokio::test]
async fn an_error_clause_or_a_repeated_key_writes_nothing() {
    let lake = Lake::new();
    let merge = Merge::new("id").when_matched(Clause::error("ids are final"));
    lake.run(&model(&merge, "select 1 as id")).await;
    for (batch, words) in [("(1), (2)", "ids are final"), ("(2), (2)", "id = 2")] {
        let batch = model(&merge, &format!("from (values {batch}) v(id)"));
        let refusal = lake.refusal(&batch).await;
        assert!(refusal.contains(words), "{refusal}");
        assert!(refusal.contains("main.m") || words == "id = 2", "{refusal}");
        assert!(!refusal.contains("keep_latest_by"), "{refusal}");
    }
    assert_eq!(lake.rows("from m").await, ["1"]);
}

#[tokio::test]
async fn a_last_do_nothing_may_test_a_column_that_no_other_clause_uses() {
    let lake = Lake::new();
    let merge =
        Merge::new("id").when_matched(Clause::do_nothing().condition("DBT_INTERNAL_DEST.locked"));
    lake.run(&model(&merge, "select 1 as id, true as locked"))
        .await;
    let batch = "from (values (1, false), (2, false)) v(id, locked)";
    lake.run(&model(&merge, batch)).await;
    assert_eq!(lake.rows("select id from m where locked").await, ["1"]);
    assert_eq!(lake.rows("select id from m").await, ["1", "2"]);
}

#[tokio::test]
async fn senseless_clauses_fail_the_first_build() {
    let (lake, merge) = (Lake::new(), || Merge::new("id"));
    let deleting = || merge().when_matched(Clause::delete());
    for (merge, words) in [
        (merge().when_matched(Clause::insert_all()), "cannot insert"),
        (merge().when_not_matched(Clause::delete()), "no stored row"),
        (merge().when_matched(Clause::update()), "sets no column"),
        (
            merge().when_matched(Clause::delete().set("id", "1")),
            "sets columns",
        ),
        (
            merge().when_matched(Clause::delete().condition("id >")),
            "id >",
        ),
        (
            merge().when_not_matched_by_source(Clause::update_all()),
            "to copy from",
        ),
        (
            deleting().when_matched(Clause::update_all()),
            "no row could reach",
        ),
        (deleting().update_condition("true"), "would override"),
        (deleting().keep_latest_by("id"), "keep_latest_by"),
    ] {
        let refusal = lake.refusal(&model(&merge, "select 1 as id")).await;
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[tokio::test]
async fn an_audit_does_not_count_what_clauses_do_on_purpose() {
    let lake = Lake::new();
    let merge = Merge::new("id")
        .when_matched(Clause::delete().condition(aliased("s.v < 0")))
        .when_matched(Clause::update_all().set("edits", aliased("t.edits + 1")));
    let model = model(&merge, "select *, 0 as edits from feed");
    lake.execute("create table feed as from (values (1, 1), (2, 1)) v(id, v)")
        .await;
    lake.run(&model).await;
    lake.execute("update feed set v = -1 where id = 2").await;
    lake.run(&model).await;
    assert_eq!(lake.rows("from m").await, ["1|1|1"]);
    let audit = lake
        .engine
        .audit(&model, &AuditOptions::default())
        .await
        .unwrap();
    assert_eq!((audit.status, audit.rows_meant), (AuditStatus::Equal, 1));
}

/// Rows of `id` and `v`, with each key once. Key 0 stands for NULL.
fn rows(most: usize) -> impl Strategy<Value = String> {
    btree_map(0..50, -1..6, 1..most).prop_map(|rows| {
        let rows = rows.iter().map(|(id, v)| format!("({id}, {v})")).join(", ");
        format!("select nullif(id, 0) as id, nullif(v, -1) as v from (values {rows}) r(id, v)")
    })
}

/// `picks` are a kind of clause, an action and a bound for its condition.
async fn check(picks: Vec<(usize, usize, i32)>, stored: String, batch: String) {
    let mut merge = Merge::new(Key::from("id").null_keys(NullKeys::Match));
    let mut sql = String::new();
    // The strategy has defaults for the first two kinds, which a statement lacks.
    for (kind, action, bound) in picks.into_iter().chain([(0, 0, 2), (1, 0, 2)]) {
        let value = ["s.v + t.v", "s.v * 2", "t.v + 1"][kind];
        let (clause, then) = match (kind, action) {
            (_, 2) => (Clause::do_nothing(), "do nothing".to_owned()),
            (1, 0) => (Clause::insert_all(), "insert by name".to_owned()),
            (1, _) => (
                Clause::insert().set("v", aliased(value)),
                format!("insert (v) values ({value})"),
            ),
            (_, 0) => (
                Clause::update().set("v", aliased(value)),
                format!("update set v = {value}"),
            ),
            _ => (Clause::delete(), "delete".to_owned()),
        };
        let condition = format!("({value}) % 5 >= {bound}");
        let clause = clause.condition(aliased(&condition));
        merge = match kind {
            0 => merge.when_matched(clause),
            1 => merge.when_not_matched(clause),
            _ => merge.when_not_matched_by_source(clause),
        };
        let when = ["matched", "not matched", "not matched by source"][kind];
        sql += &format!(" when {when} and {condition} then {then}");
    }
    both_ways(&Lake::new(), &merge, &sql, [&stored, &batch]).await;
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn random_clauses_do_what_the_statement_does(picks in vec((0..3usize, 0..3usize, 1..5), 0..6), stored in rows(40), batch in rows(20)) {
        block_on(check(picks, stored, batch));
    }
}
