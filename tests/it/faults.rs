//! Every kind of commit, with each kind of fault at each of its requests.

pub mod store;

use std::sync::Arc;
use std::time::Duration;

use accrete::chrono::{NaiveDateTime, TimeDelta};
use accrete::datafusion::arrow::array::{ArrayRef, BinaryArray, RecordBatch};
use accrete::object_store::memory::InMemory;
use accrete::object_store::path::Path;
use accrete::object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use accrete::strategy::{
    Append, DeleteInsert, Granularity, HardDeletes, InsertOverwrite, Merge, Microbatch,
    OnSchemaChange, PartitionBy, Snapshot,
};
use accrete::{AsOf, Engine, Error, FileSizes, Model, ModelContext, RunOptions, VacuumOptions};
use futures::TryStreamExt;
use serde_json::Value;

use crate::lake::{TINY, lines};
use store::{Fault, Faulty};

const TABLE: &str = "lake/main/t";

const EVERYTHING: VacuumOptions = VacuumOptions {
    retain: Some(Duration::ZERO),
    dry_run: false,
};

/// Something that changes the table `t`, and that leaves the same rows if it is done twice.
#[derive(Clone)]
enum Job {
    Run(Model),
    FullRefresh(Model),
    Optimize(Model),
    Script(&'static str),
    Restore(u64),
    Vacuum,
}

impl Job {
    async fn run(&self, engine: &Engine) -> Result<(), Error> {
        match self {
            Self::Run(model) => engine.run(model).await.map(drop),
            Self::FullRefresh(model) => {
                let options = RunOptions {
                    full_refresh: true,
                    ..RunOptions::default()
                };
                engine.run_with(model, options).await.map(drop)
            }
            Self::Optimize(model) => engine.optimize(model, &Arc::default()).await.map(drop),
            Self::Script(sql) => engine.execute(sql).await.map(drop),
            Self::Restore(version) => engine.restore("t", AsOf::Version(*version)).await.map(drop),
            Self::Vacuum => engine.vacuum("t", EVERYTHING).await.map(drop),
        }
    }
}

fn day(days: i64) -> NaiveDateTime {
    "2024-01-01T00:00:00".parse::<NaiveDateTime>().unwrap() + TimeDelta::days(days)
}

fn engine(store: Arc<dyn ObjectStore>) -> Engine {
    Engine::on_store(store, Path::default()).with_clock(|| day(5).and_utc())
}

/// Rows with these ids, one for every four hours.
fn rows(ids: std::ops::Range<i64>, value: i64) -> String {
    format!(
        "select range as id, range // 6 as part, timestamp '2024-01-01' + to_hours(4 * range) as at, {value} as v from range({}, {})",
        ids.start, ids.end
    )
}

fn model(query: impl Into<String>) -> Model {
    Model::sql("t", query).file_sizes(TINY)
}

fn merge(ids: std::ops::Range<i64>, value: i64) -> Model {
    model(rows(ids, value)).incremental(Merge::new("id"))
}

/// What a reader and the next run find.
#[derive(Debug, PartialEq)]
struct Found {
    rows: Option<Vec<String>>,
    state: Option<String>,
}

async fn text(store: &InMemory, name: &str) -> String {
    let file = store.get(&format!("{TABLE}/{name}").into()).await.unwrap();
    String::from_utf8(file.bytes().await.unwrap().into()).unwrap()
}

/// The table at `version`, or else as it is now.
async fn found(store: &Arc<InMemory>, version: Option<u64>) -> Found {
    let (engine, meter) = (engine(store.clone()), Arc::default());
    let query = "select hash(columns(*)) from t";
    let rows = match version {
        Some(version) => (engine.query_as_of(query, AsOf::Version(version), &meter)).await,
        None => engine.query(query).await,
    };
    let rows = match rows {
        Err(Error::NotFound(_)) => None,
        rows => Some(lines(rows.unwrap()).await),
    };
    let mut state = None;
    if let Some(version) = version.or(latest(store).await) {
        let entry = text(store, &format!("_delta_log/{version:020}.json")).await;
        let info: Value = serde_json::from_str(entry.lines().next().unwrap()).unwrap();
        if let Some(name) = info["commitInfo"]["accrete"]["state"].as_str() {
            state = Some(text(store, name).await);
        }
    }
    Found { rows, state }
}

async fn files(store: &InMemory) -> Vec<ObjectMeta> {
    store.list(Some(&TABLE.into())).try_collect().await.unwrap()
}

async fn latest(store: &InMemory) -> Option<u64> {
    let version = |file: ObjectMeta| {
        file.location
            .filename()?
            .strip_suffix(".json")?
            .parse()
            .ok()
    };
    files(store).await.into_iter().filter_map(version).max()
}

/// Checks that no log entry was begun while a file of the table was still on its way.
fn assert_files_come_before_their_entry(writes: &[String]) {
    let mut open = 0;
    for write in writes.iter().filter(|write| write.contains(TABLE)) {
        let is_begin = write.starts_with("begin");
        let is_entry = write.contains("_delta_log") && write.ends_with(".json");
        assert!(!(is_begin && is_entry) || open == 0, "{writes:#?}");
        open += if is_begin { 1 } else { -1 };
    }
}

/// Does `job` after `setup` once for each fault that can befall it.
async fn survives(setup: impl IntoIterator<Item = Job>, job: Job) {
    let start = Arc::new(InMemory::new());
    for job in setup {
        job.run(&engine(start.clone())).await.unwrap();
    }
    let untouched = files(&start).await;
    let mut versions = vec![found(&start, None).await];

    let clean = Arc::new(start.fork());
    let watched = Arc::new(Faulty::new(clean.clone(), Fault::Refused, 1 << 30));
    job.run(&engine(watched.clone())).await.unwrap();
    assert_files_come_before_their_entry(&watched.plan.writes.lock());
    let first = latest(&start).await.map_or(0, |version| version + 1);
    for version in first..=latest(&clean).await.unwrap() {
        versions.push(found(&clean, Some(version)).await);
    }
    assert!(versions.len() > 1, "the job commits nothing");

    let (done, mut tried) = (versions.last().unwrap(), 0);
    for fault in [
        Fault::Refused,
        Fault::Unconfirmed,
        Fault::Crash,
        Fault::Full,
    ] {
        for request in 0.. {
            let store = Arc::new(start.fork());
            let faulty = Arc::new(Faulty::new(store.clone(), fault, request));
            let result = job.run(&engine(faulty.clone())).await;
            if !faulty.plan.has_struck() {
                result.unwrap();
                break;
            }
            tried += 1;
            let trial = format!("{fault:?} at request {request} gave {result:?}");
            if let Err(error) = &result {
                assert!(error.to_string().contains("an injected fault"), "{trial}");
                if files(&store).await == untouched {
                    continue;
                }
                assert!(versions.contains(&found(&store, None).await), "{trial}");
                job.run(&engine(store.clone())).await.expect(&trial);
            }
            // Whatever the fault left behind goes, and nothing that is needed goes with it.
            Job::Vacuum.run(&engine(store.clone())).await.expect(&trial);
            assert_eq!(&found(&store, None).await, done, "{trial}");
        }
    }
    assert!(tried > 10);
    println!("{tried} faults");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_first_build() {
    survives([], Job::Run(merge(0..20, 1))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_refresh() {
    let refresh = Job::FullRefresh(merge(5..15, 2));
    survives([Job::Run(merge(0..20, 1))], refresh).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_is_uploaded_in_parts() {
    let mut noise = vec![0; 11 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let noise: ArrayRef = Arc::new(BinaryArray::from_iter_values(noise.chunks(1 << 20)));
    let batch = RecordBatch::try_from_iter([("noise", noise)]).unwrap();
    let model = Model::new("t", move |_| {
        let rows = accrete::datafusion::prelude::SessionContext::new().read_batch(batch.clone());
        async { Ok(rows?) }
    });
    survives([], Job::Run(model)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_append_past_the_high_water_mark() {
    let source = Job::Run(Model::sql("source", rows(0..30, 1)).file_sizes(TINY));
    let append = model("from source where at > (select max(at) from t)").incremental(Append);
    survives([source, Job::Run(model(rows(0..20, 1)))], Job::Run(append)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_merge_that_extends_a_deletion_vector() {
    let setup = [merge(0..16, 1), merge(2..3, 2)].map(Job::Run);
    survives(setup, Job::Run(merge(14..18, 3))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_merge_that_rewrites_files() {
    let rewrite = merge(14..18, 2).deletion_vectors(false);
    survives([Job::Run(merge(0..16, 1))], Job::Run(rewrite)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_merge_by_a_key_index() {
    let merge = |step, value| {
        let query =
            format!("select md5(range::text) as id, {value} as v from range(0, 300, {step})");
        let model = Model::sql("t", query).file_sizes(FileSizes {
            file_rows: 300,
            row_group_rows: 100,
            page_rows: 50,
        });
        Job::Run(model.incremental(Merge::new("id")))
    };
    survives([merge(1, 1)], merge(100, 2)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delete_and_insert() {
    let replace = |ids, v| Job::Run(model(rows(ids, v)).incremental(DeleteInsert::new("part")));
    survives([replace(0..16, 1)], replace(13..20, 2)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_overwrite_of_partitions() {
    let overwrite = |ids, value| {
        let by_day = InsertOverwrite::new(vec![PartitionBy::time("at", Granularity::Day)]);
        Job::Run(model(rows(ids, value)).incremental(by_day))
    };
    survives([overwrite(0..12, 1)], overwrite(8..15, 2)).await;
}

fn microbatch(begin: i64, concurrent: bool) -> Model {
    let query = |context: ModelContext| async move { context.sql(&rows(0..36, 1)).await };
    let daily = Microbatch::new("at", day(begin), Granularity::Day).concurrent(concurrent);
    Model::new("t", query).microbatch(daily)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_microbatch_backfill() {
    let backfill = Job::Run(microbatch(1, true));
    survives([Job::Run(microbatch(3, true))], backfill).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_microbatch_full_refresh() {
    let refresh = Job::FullRefresh(microbatch(2, false));
    survives([Job::Run(microbatch(4, true))], refresh).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot() {
    let snapshot = |ids, hours| {
        let query = format!(
            "select id, at + to_hours({hours} * (id % 2)) as at from ({})",
            rows(ids, 1)
        );
        let settings = Snapshot::timestamp("id", "at").hard_deletes(HardDeletes::Invalidate);
        Job::Run(Model::sql("t", query).snapshot(settings))
    };
    survives([snapshot(0..8, 0)], snapshot(1..10, 1)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_schema_change_that_rewrites_the_table() {
    let query = format!(
        "select id, at, v * 1.5 as v, 'new' as w from ({})",
        rows(8..12, 2)
    );
    let change = model(query).incremental(Merge::new("id"));
    let change = change.on_schema_change(OnSchemaChange::SyncAllColumns);
    survives([Job::Run(merge(0..10, 1))], Job::Run(change)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_script_of_statements() {
    let script = "delete from t where id in (3, 99); insert into t (id) values (99); update t set v = 5 where id = 4";
    survives([Job::Run(merge(0..16, 1))], Job::Script(script)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_that_compacts_small_files() {
    let small = |id| Job::Run(merge(id..id + 1, 1).file_sizes(FileSizes::default()));
    survives((0..12).map(small), small(12)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn optimize_and_its_checkpoint() {
    let setup = [merge(0..8, 1), merge(7..9, 2)].map(Job::Run);
    survives(setup, Job::Optimize(merge(0..0, 0))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore() {
    let setup = [microbatch(4, true), microbatch(2, true)].map(Job::Run);
    survives(setup, Job::Restore(0)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_vacuum() {
    let setup = [microbatch(4, true), microbatch(2, true)].map(Job::Run);
    survives(setup, Job::Vacuum).await;
}
