//! Under a tiny memory limit, work goes to disk and gives the rows that it gives with none.

mod growth;

use accrete::chrono::{NaiveDateTime, TimeDelta};
use accrete::datafusion::arrow::array::AsArray;
use accrete::datafusion::arrow::datatypes::Int64Type;
use accrete::datafusion::prelude::DataFrame;
use accrete::strategy::{
    CheckColumns, DeleteInsert, Granularity, HardDeletes, InsertOverwrite, Key, Merge, Microbatch,
    NullKeys, PartitionBy, Snapshot, UpdateColumns,
};
use accrete::{Batches, FileSizes, Memory, MemoryLimit, Model, RunOptions};

use crate::lake::{Lake, lines};
use crate::support::TestProject;

/// Two lakes that are given the same work.
struct Pair {
    roomy: Lake,
    tight: Lake,
    memory: Memory,
}

impl Pair {
    fn new() -> Self {
        let (memory, mut tight) = (Memory::new("1MB".parse().unwrap()), Lake::new());
        tight.engine = tight.engine.clone().with_memory(&memory);
        Self {
            roomy: Lake::new(),
            tight,
            memory,
        }
    }

    async fn execute(&self, sql: &str) {
        for lake in [&self.roomy, &self.tight] {
            lake.engine.execute(sql).await.unwrap();
        }
    }

    /// Runs a model of the table `t`, and tells whether that spilled.
    async fn run(&self, model: &Model, options: impl Fn() -> RunOptions) -> bool {
        let before = self.memory.bytes_spilled();
        let mut counts = Vec::new();
        for lake in [&self.roomy, &self.tight] {
            let done = lake
                .engine
                .run_with(model, options())
                .await
                .unwrap()
                .figures;
            counts.push((done.rows_inserted, done.rows_updated, done.rows_deleted));
        }
        assert_eq!(counts[0], counts[1], "{model:?}");
        let spilled = self.memory.bytes_spilled() > before;
        self.agree("select * from t").await;
        spilled
    }

    async fn agree(&self, query: &str) {
        let (expected, found) = (self.roomy.rows(query).await, self.tight.rows(query).await);
        assert!(!expected.is_empty() && expected == found, "{query}");
    }

    /// Tasks that were cancelled give their share back a moment after the run.
    async fn is_left_empty(&self) {
        let left = || (self.memory.bytes_held(), self.memory.bytes_on_disk());
        for _ in 0..1000 {
            if left() != (0, 0) {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
        }
        assert_eq!(left(), (0, 0));
    }
}

/// The ids from `first`, shuffled. One `part` in nine is NULL.
fn events(first: u32, count: u32, run: u32) -> String {
    format!(
        "select id, nullif(id % 9, 0) as part, 'the key of event ' || id as name, id % 5000 * {run} as amount, \
         timestamp '1970-01-01' + to_seconds(id * 20) as happened, {run} as run \
         from (select {first} + range * 7919 % {count} as id from range({count}))"
    )
}

const SMALL_FILES: FileSizes = FileSizes {
    file_rows: 4096,
    row_group_rows: 2048,
    page_rows: 256,
};

async fn increment_spills(configure: impl Fn(Model) -> Model) {
    let pair = Pair::new();
    let model = |rows| configure(Model::sql("t", rows).file_sizes(SMALL_FILES));
    let (first, second) = (events(0, 10_000, 1), events(5000, 10_000, 2));
    pair.run(&model(first), RunOptions::default).await;
    assert!(pair.run(&model(second), RunOptions::default).await);
    pair.is_left_empty().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_merge_gives_the_same_rows_from_disk() {
    increment_spills(|model| model.incremental(Merge::new("id")).cluster_by(["id"])).await;
    let some = UpdateColumns::Only(vec!["amount".into()]);
    let merge = Merge::new(Key::new(["name", "part"])).update(some);
    increment_spills(|model| model.incremental(merge.clone())).await;
    let latest = Merge::new(Key::from("nullif(id // 2, 3000)").null_keys(NullKeys::Match));
    increment_spills(|model| model.incremental(latest.clone().keep_latest_by("amount"))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_other_strategies_give_the_same_rows_from_disk() {
    let groups = DeleteInsert::new(Key::new(["amount", "part"]));
    increment_spills(|model| model.incremental(groups.clone())).await;
    let days = InsertOverwrite::new(vec![PartitionBy::time("happened", Granularity::Day)]);
    increment_spills(|model| model.incremental(days.clone())).await;
    let append = accrete::strategy::Append;
    increment_spills(|model| model.incremental(append).cluster_by(["name"])).await;

    let (pair, begin) = (Pair::new(), NaiveDateTime::default());
    let daily = Microbatch::new("happened", begin, Granularity::Day);
    let options = || RunOptions {
        batches: Batches::Between(begin..begin + TimeDelta::days(3)),
        ..RunOptions::default()
    };
    for run in [1, 2] {
        let model = Model::sql("t", events(0, 10_000, run)).microbatch(daily.clone());
        assert!(pair.run(&model, options).await);
    }
    pair.is_left_empty().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_keeps_the_same_history_from_disk() {
    let check = Snapshot::check("id", CheckColumns::All).hard_deletes(HardDeletes::NewRecord);
    increment_spills(|model| model.snapshot(check.clone())).await;
    increment_spills(|model| model.snapshot(Snapshot::changes("name", "run"))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_statement_changes_the_same_rows_from_disk() {
    let pair = Pair::new();
    let (stored, changes) = (events(0, 10_000, 1), events(2000, 10_000, 2));
    pair.execute(&format!("create table t as {stored}")).await;
    pair.execute(&format!(
        "update t set amount = c.amount from ({changes}) c where t.name = c.name"
    ))
    .await;
    assert!(pair.memory.bytes_spilled() > 0);
    pair.agree("select * from t").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unsorted_build_is_clustered_through_disk() {
    let pair = Pair::new();
    let model = Model::sql("t", events(0, 50_000, 1)).cluster_by(["id"]);
    assert!(pair.run(&model, RunOptions::default).await);
    let [file] = &pair.tight.files("t", "parquet")[..] else {
        panic!("one file was expected");
    };
    let query = format!("select id from '{}'", file.display());
    let stored = pair.tight.engine.query(&query);
    let ids = stored.await.unwrap().collect_partitioned().await.unwrap();
    let ids = (ids.iter().flatten()).flat_map(|it| it.column(0).as_primitive::<Int64Type>());
    assert!(ids.eq((0..50_000).map(Some)));
    pair.is_left_empty().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_repeats_is_found_among_hashes_on_disk() {
    let pair = Pair::new();
    let rows = |last| format!("select range as id from range(60000) union all select {last}");
    let model = |last| Model::sql("t", rows(last)).incremental(Merge::new("id"));
    let refusal = pair.tight.error(&model(17)).await;
    assert!(
        matches!(&refusal, accrete::Error::DuplicateKey { key, .. } if key[0].1 == "17"),
        "{refusal}"
    );
    assert!(pair.run(&model(-1), RunOptions::default).await);
}

/// Most of `few` has one key, so splitting by key never makes it fit.
const SIDES: &str = "
    create table few as select range as id, case when range % 3 > 0 then 7 when range % 900 > 0 then range end as k,
        repeat('x', 90) || range as text from range(4500);
    create table many as select range as id, nullif(range * 2 - 1, 5) as k, repeat('y', 90) || range as text from range(5000)";

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_join_gives_the_same_rows_from_disk() {
    let pair = Pair::new();
    pair.execute(SIDES).await;
    let both = "select a.id, b.id, a.text < b.text from {a} a";
    let one = "select a.id, a.text[90:] from {a} a where";
    let related = "from {b} b where a.k = b.k and a.text[91:] <> b.text[91:]";
    let queries = [
        format!("{both} join {{b}} b on a.k is not distinct from b.k"),
        format!("{both} left join {{b}} b on a.k = b.k and a.id <> b.id"),
        format!("{both} full join {{b}} b on a.k = b.k"),
        format!("{one} exists (select 1 {related})"),
        format!("{one} not exists (select 1 {related})"),
        format!("{one} a.id % 5 = 0 or exists (select 1 {related})"),
        format!("{one} a.text not in (select 'x' || text from {{b}})"),
    ];
    let sides = [("few", "many"), ("many", "few")];
    for (query, (a, b)) in itertools::iproduct!(queries, sides) {
        let query = query.replace("{a}", a).replace("{b}", b);
        let expected = pair.roomy.rows(&query).await;
        // Each partition builds on its own part of one side, or all share the whole of it.
        for shared_up_to in [0, usize::MAX] {
            let (mut state, plan) = pair.tight.engine.query(&query).await.unwrap().into_parts();
            let optimizer = &mut state.config_mut().options_mut().optimizer;
            optimizer.hash_join_single_partition_threshold = shared_up_to;
            optimizer.hash_join_single_partition_threshold_rows = shared_up_to;
            let before = pair.memory.bytes_spilled();
            let found = lines(DataFrame::new(state, plan)).await;
            assert!(!found.is_empty() && found == expected, "{query}");
            assert!(pair.memory.bytes_spilled() > before, "{query}");
        }
    }
    pair.is_left_empty().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sorts_windows_and_groups_give_the_same_rows_from_disk() {
    let pair = Pair::new();
    pair.execute(SIDES).await;
    let rows = events(0, 20_000, 1);
    for query in [
        format!("select id, row_number() over (order by name desc) from ({rows})"),
        format!("select name, sum(id) over (partition by id % 700) from ({rows})"),
        // The join's order stands in for a sort.
        "select b.id, a.text, lag(b.id) over (order by b.id) from few a \
         join (select * from many order by id limit 5000) b on a.id = b.id"
            .to_owned(),
        "select count(*), sum(n), max(text) from \
         (select repeat('z', 200) || range as text, count(*) as n from range(60000) group by 1)"
            .to_owned(),
    ] {
        let before = pair.memory.bytes_spilled();
        pair.agree(&query).await;
        assert!(pair.memory.bytes_spilled() > before, "{query}");
    }
    pair.is_left_empty().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_join_with_no_equality_is_done_in_blocks() {
    let pair = Pair::new();
    let side =
        |rows| format!("select range as n, repeat('x', 50000) || range as text from range({rows})");
    let (a, b) = (side(40), side(50));
    for join in [
        "left join b on a.text > b.text",
        "full join b on a.n between b.n - 22 and b.n - 20",
        "asof join b on a.n < b.n",
        "cross join b",
    ] {
        let before = pair.memory.bytes_spilled();
        pair.agree(&format!(
            "with a as ({a}), b as ({b}) select a.n, b.n, a.text[50000 + b.n % 2:], b.text[50000 + a.n % 2:] from a {join}"
        ))
        .await;
        assert!(pair.memory.bytes_spilled() > before, "{join}");
    }
    pair.is_left_empty().await;
}

#[test]
fn models_side_by_side_share_the_limit_and_leave_no_spill_file() {
    let joined = format!(
        "{{{{ config(materialized='table', cluster_by='name') }}}} \
         select a.name, b.amount from ({}) a join ({}) b using (name)",
        events(0, 10_000, 1),
        events(4000, 10_000, 2)
    );
    let files = ["models/a.sql", "models/b.sql", "models/c.sql"].map(|path| (path, &*joined));
    let mut project = TestProject::new(&files);
    project.set_env("ACCRETE_MEMORY_LIMIT", "1MB");
    project.ok(&["run", "--threads", "3", "--spill-dir", "spill"]);
    let all = "select count(*) from (from a union all from b union all from c)";
    assert_eq!(project.rows(all), serde_json::json!([[18_000]]));
    // The folder is made by the first spill.
    let spill = std::fs::read_dir(project.root().join("spill")).unwrap();
    assert_eq!(spill.count(), 0);

    let unusable = project.run(&[
        "run",
        "-f",
        "-s",
        "a",
        "--spill-dir",
        "dbt_project.yml/spill",
    ]);
    unusable.exits(1).says(&["cannot spill", "--spill-dir"]);
    assert_eq!(project.rows(all), serde_json::json!([[18_000]]));
}

#[tokio::test]
async fn long_computed_text_comes_in_small_batches() {
    let query = "select range, repeat(md5(range::text), 300) as text from range(3000)";
    let frame = Lake::new().engine.query(query).await.unwrap();
    let batches = frame.collect().await.unwrap();
    let rows = || batches.iter().map(|batch| batch.num_rows());
    assert_eq!(rows().sum::<usize>(), 3000);
    assert!(rows().all(|rows| rows * 32 * 300 <= 8 << 20));
}

#[test]
fn what_cannot_fit_fails_by_name_and_leaves_the_table() {
    let model = |rows| {
        format!(
            "{{{{ config(materialized='table') }}}} \
             select median(text) over () as most from (select repeat('x', 200) || range as text from range({rows}))"
        )
    };
    let project = TestProject::new(&[("models/t.sql", model(10).as_str())]);
    project.ok(&["run", "--memory-limit", "1MB"]);
    project.write("models/t.sql", model(100_000));
    let failed = project.run(&["run", "--memory-limit", "1MB"]).exits(1);
    failed.says(&["window function", "1.0 MB", "--memory-limit"]);
    let rows = project.rows("select count(*) from t");
    assert_eq!(rows, serde_json::json!([[10]]));

    let refused = project.run(&["run", "--memory-limit", "512"]).exits(2);
    refused.says(&["--memory-limit", "such as 4GB"]);
}

#[test]
fn a_limit_is_a_size_or_a_share() {
    let bytes = |text: &str| text.parse().map(MemoryLimit::bytes).ok();
    assert_eq!(bytes("2GB"), Some(2_000_000_000));
    assert_eq!(bytes(" 1.5 gib"), Some(3 << 29));
    assert_eq!(bytes("60%"), Some(MemoryLimit::default().bytes()));
    assert!(bytes("30%") < bytes("60%"));
    for text in ["", "0", "-1GB", "0%", "101%", "nan%", "lots"] {
        assert_eq!(bytes(text), None, "{text}");
    }
}
