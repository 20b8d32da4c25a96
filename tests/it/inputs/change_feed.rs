//! The rows that a table has gained and lost, as its readers see them.

use std::sync::Arc;

use accrete::strategy::{Change, Increment, Strategy};
use accrete::{Model, Result};
use async_trait::async_trait;
use datafusion::prelude::{DataFrame, SessionContext};
use parking_lot::Mutex;

use super::{assert_rebuilt, assert_refreshed, derived_files, following, run_checked, vacuum};
use crate::lake::{Lake, lines};

/// Notes the rows that its one input has gained and lost, and checks the numbers that come with them.
#[derive(Debug, Clone, Default)]
struct Watcher(Arc<Mutex<[Vec<String>; 2]>>);

#[async_trait]
impl Strategy for Watcher {
    fn name(&self) -> &str {
        "watcher"
    }

    fn is_stateful(&self) -> bool {
        true
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        let input = increment.input_changes().await?.unwrap().remove(0);
        let mut seen = [Vec::new(), Vec::new()];
        let sides = [
            (input.added, input.added_rows),
            (input.retired, input.retired_rows),
        ];
        for (seen, (rows, count)) in seen.iter_mut().zip(sides) {
            if let Some(rows) = rows {
                *seen = lines(DataFrame::new(SessionContext::new().state(), rows)).await;
            }
            assert_eq!(count, Some(seen.len() as u64));
        }
        *self.0.lock() = seen;
        Ok(Change::none())
    }
}

impl Watcher {
    async fn changes(&self, lake: &Lake, table: &str) -> [Vec<String>; 2] {
        let model = Model::sql("watcher", format!("from {table}")).incremental(self.clone());
        lake.run(&model).await;
        self.0.lock().clone()
    }
}

#[tokio::test]
async fn the_old_rows_with_the_changes_are_the_new_rows() {
    let (lake, watcher) = (Lake::new(), Watcher::default());
    let mut random = fastrand::Rng::with_seed(8);
    (lake.execute("create table t as select range as id, 0 as v from range(60)")).await;
    watcher.changes(&lake, "t").await;
    for step in 0..25 {
        let mut before = lake.rows("from t").await;
        for _ in 0..random.u32(1..5) {
            let id = random.u32(..60);
            let statement = match random.u32(..9) {
                0..3 => format!("insert into t select range, {step} from range({id}, {id} + 4)"),
                3..6 => format!("update t set v = v + 1 where id % 20 = {}", id % 20),
                6..8 => format!("delete from t where id = {id} or v = {step}"),
                _ => format!("create or replace table t as from t where id <> {id}"),
            };
            lake.execute(&statement).await;
        }
        let [added, retired] = watcher.changes(&lake, "t").await;
        let mut after = lake.rows("from t").await;
        before.extend(added);
        after.extend(retired);
        before.sort();
        after.sort();
        assert_eq!(before, after, "step {step}");
    }
}

#[tokio::test]
async fn rows_that_came_and_went_are_no_change() {
    let (lake, watcher) = (Lake::new(), Watcher::default());
    lake.execute("create table t as select 1 as id").await;
    watcher.changes(&lake, "t").await;
    lake.execute("insert into t values (2)").await;
    lake.execute("delete from t where id = 2").await;
    lake.execute("insert into t values (3)").await;
    assert_eq!(watcher.changes(&lake, "t").await, [vec!["3"], vec![]]);
}

#[tokio::test]
async fn a_reader_follows_a_rebuilt_table_and_one_that_gains_a_column() {
    let (lake, query) = (
        Lake::new(),
        "select id % 3 as k, sum(v) as v from t group by 1",
    );
    let create = async |more: &str| {
        let rows = format!("select range as id, {more} from range(30)");
        lake.execute(&format!("create or replace table t as {rows}"))
            .await;
    };
    let model = following("m", query);
    create("1 as v").await;
    lake.run(&model).await;
    create("if(range = 4, 2, 1) as v").await;
    let outcome = run_checked(&lake, &model, query).await;
    assert_refreshed(&outcome);
    assert_eq!(outcome.figures.rows_updated, 1);

    let watcher = Watcher::default();
    watcher.changes(&lake, "(select id from t)").await;
    lake.execute("alter table t add column w int").await;
    lake.execute("insert into t values (30, 1, 7)").await;
    let changes = watcher.changes(&lake, "(select id from t)").await;
    assert_eq!(changes, [vec!["30|1|7"], vec![]]);
    run_checked(&lake, &model, query).await;
    create("1.5 as v").await;
    assert_rebuilt(&run_checked(&lake, &model, query).await);
}

#[tokio::test]
async fn a_commit_keeps_its_retired_rows_and_hides_those_that_it_only_moves() {
    let (lake, watcher) = (Lake::new(), Watcher::default());
    (lake.execute(
        "create table t as select range as id, [range::text] as l, 0 as v from range(5000)",
    ))
    .await;
    let model = following("m", "from t");
    lake.run(&model).await;
    watcher.changes(&lake, "m").await;
    let update = async |id: u32| {
        lake.execute(&format!("update t set v = v + 1 where id = {id}"))
            .await;
        assert_refreshed(&lake.run(&model).await);
    };
    update(7).await;
    assert_eq!(
        watcher.changes(&lake, "m").await,
        [["7|[7]|1"], ["7|[7]|0"]]
    );

    update(8).await;
    for file in derived_files(&lake, "m", "retired-") {
        std::fs::write(file, "damaged").unwrap();
    }
    let [added, retired] = watcher.changes(&lake, "m").await;
    assert_eq!(added.len(), retired.len());
    assert!(added.contains(&"8|[8]|1".into()) && retired.contains(&"8|[8]|0".into()));
    vacuum(&lake, "m").await;
    assert!(derived_files(&lake, "m", "retired-").is_empty());
}
