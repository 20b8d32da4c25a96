//! One suite for every kind of store: a disk, memory, and the servers that variables name.
//!
//! `.ci/s3-server` sets `ACCRETE_TEST_S3`. docs/guides/object-stores.md tells how to set `ACCRETE_TEST_AZURE`.
//! Every client here has an endpoint and credentials, so none asks a cloud's metadata service.

mod conditional;
mod mock;
mod projects;
mod requests;

use std::sync::Arc;

use accrete::chrono::NaiveDateTime;
use accrete::datafusion::arrow::array::{ArrayRef, BinaryArray, Int64Array, RecordBatch};
use accrete::object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as S3Key};
use accrete::object_store::azure::{AzureConfigKey as AzureKey, MicrosoftAzureBuilder};
use accrete::object_store::local::LocalFileSystem;
use accrete::object_store::memory::InMemory;
use accrete::object_store::path::Path;
use accrete::object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use accrete::strategy::{
    Append, DeleteInsert, Granularity, InsertOverwrite, Merge, Microbatch, PartitionBy, Snapshot,
};
use accrete::{Action, AsOf, Engine, Model, ModelContext, Outcome, Stores, VacuumOptions};
use futures::TryStreamExt;
use futures::future::join_all;
use tempfile::TempDir;

use crate::lake::{TINY, lines};

const BUCKET: &str = "accrete";
const KEY_ID: &str = "writer-key-id";
const SECRET: &str = "writer-secret";
/// A service account that needs no token.
const GCS_KEY: &str =
    r#"{"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true}"#;

fn s3_server() -> Option<String> {
    std::env::var("ACCRETE_TEST_S3").ok()
}

fn s3_options(endpoint: &str) -> [(S3Key, &str); 3] {
    [
        (S3Key::Endpoint, endpoint),
        (S3Key::AccessKeyId, KEY_ID),
        (S3Key::SecretAccessKey, SECRET),
    ]
}

/// A folder that no other test uses, with a name that URLs would spoil.
fn new_folder() -> String {
    format!("{}/my läke 100% + #a", uuid::Uuid::new_v4())
}

/// An empty folder on one store, with a lake in it.
struct Place {
    url: String,
    stores: Stores,
    engine: Engine,
    /// Another client of the same store, and the folder's path there.
    raw: (Arc<dyn ObjectStore>, String),
    _disk: Option<TempDir>,
}

impl Place {
    fn all() -> impl Iterator<Item = Self> {
        let disk = tempfile::tempdir().unwrap();
        let local = LocalFileSystem::new_with_prefix(&disk).unwrap();
        let root = disk.path().display().to_string();
        let on_disk = Self::new(&root, Stores::default(), Arc::new(local), Some(disk));

        let memory = Arc::new(InMemory::new());
        let stores = Stores::default().with_store("memory://m", memory.clone());
        let in_memory = Self::new("memory://m", stores, memory, None);

        let on_s3 = s3_server().map(|endpoint| {
            let options = s3_options(&endpoint);
            let builder = AmazonS3Builder::new().with_bucket_name(BUCKET);
            let builder =
                (options.iter()).fold(builder, |it, (key, value)| it.with_config(*key, *value));
            let raw = Arc::new(builder.with_allow_http(true).build().unwrap());
            let stores = Stores::default().with_s3("s3://", options);
            Self::new(&format!("s3://{BUCKET}"), stores, raw, None)
        });

        let on_azure = std::env::var("ACCRETE_TEST_AZURE").ok().map(|endpoint| {
            let options = [
                (AzureKey::Endpoint, endpoint.as_str()),
                (AzureKey::AccountName, "writer"),
                (AzureKey::AccessKey, "c2VjcmV0"),
            ];
            let builder = MicrosoftAzureBuilder::new().with_container_name(BUCKET);
            let builder =
                (options.iter()).fold(builder, |it, (key, value)| it.with_config(*key, *value));
            let raw = Arc::new(builder.with_allow_http(true).build().unwrap());
            let stores = Stores::default().with_azure("az://", options);
            Self::new(&format!("az://{BUCKET}"), stores, raw, None)
        });
        let all = [on_disk, in_memory]
            .into_iter()
            .chain(on_s3)
            .chain(on_azure);
        all.inspect(|place| println!("on {}", place.url))
    }

    fn new(root: &str, stores: Stores, raw: Arc<dyn ObjectStore>, disk: Option<TempDir>) -> Self {
        let folder = new_folder();
        let url = format!("{root}/{folder}");
        Self {
            engine: Engine::open_with(format!("{url}/lake"), stores.clone()).unwrap(),
            url,
            stores,
            raw: (raw, folder),
            _disk: disk,
        }
    }

    async fn run(&self, model: Model) -> Outcome {
        self.engine.run(&model.file_sizes(TINY)).await.unwrap()
    }

    /// `~` in `query` stands for the folder's URL.
    async fn rows(&self, query: &str) -> Vec<String> {
        let query = query.replace('~', &self.url);
        lines(self.engine.query(&query).await.unwrap()).await
    }

    async fn refusal(&self, query: &str) -> String {
        let query = query.replace('~', &self.url);
        self.engine.execute(&query).await.unwrap_err().to_string()
    }

    async fn execute(&self, script: &str) {
        let script = script.replace('~', &self.url);
        self.engine.execute(&script).await.unwrap();
    }

    fn path(&self, below: &str) -> Path {
        Path::parse(format!("{}/{below}", self.raw.1)).unwrap()
    }

    async fn put(&self, file: &str, text: &'static str) {
        self.raw.0.put(&self.path(file), text.into()).await.unwrap();
    }

    async fn files(&self, folder: &str, ending: &str) -> Vec<ObjectMeta> {
        let listing = self.raw.0.list(Some(&self.path(folder)));
        let mut files: Vec<_> = listing.try_collect().await.unwrap();
        files.retain(|file| file.location.as_ref().ends_with(ending));
        files
    }
}

/// The ids in `range`, in groups of ten, all with the value `v`.
fn ids(name: &str, range: &str, v: u32) -> Model {
    let columns = format!("range as id, 'key ' || range as key, range // 10 as ten, {v} as v");
    Model::sql(name, format!("select {columns} from range({range})"))
}

const TOTALS: &str = "select count(*), sum(v) from";

#[tokio::test(flavor = "multi_thread")]
async fn each_strategy_gives_the_same_rows_everywhere() {
    type Setup = fn(Model) -> Model;
    let cases: [(&str, Setup, &str); 6] = [
        ("replaced", |model| model, "10|10"),
        ("appended", |model| model.incremental(Append), "50|10"),
        (
            "merged",
            |model| model.incremental(Merge::new("id")),
            "45|10",
        ),
        (
            "indexed",
            |model| model.incremental(Merge::new("key")).key_index(true),
            "45|10",
        ),
        (
            "rewritten",
            |model| {
                model
                    .incremental(DeleteInsert::new("id"))
                    .deletion_vectors(false)
            },
            "45|10",
        ),
        (
            "overwritten",
            |model| model.incremental(InsertOverwrite::new(vec![PartitionBy::column("ten")])),
            "40|10",
        ),
    ];
    for place in Place::all() {
        for (name, setup, totals) in cases {
            place.run(setup(ids(name, "0, 40", 0))).await;
            place.run(setup(ids(name, "35, 45", 1))).await;
            assert_eq!(place.rows(&format!("{TOTALS} {name}")).await, [totals]);
        }
        assert_eq!(place.rows("show tables").await.len(), cases.len());
        assert!(!format!("{:?}", place.files("lake", "").await).contains("probe"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn microbatch_remembers_its_batches_and_snapshots_their_history() {
    let day = |day: u32| -> NaiveDateTime { format!("2024-01-0{day}T00:00:00").parse().unwrap() };
    for place in Place::all() {
        let events = "select timestamp '2024-01-01' + range * interval 6 hour as at from range(24)";
        place.run(Model::sql("events", events)).await;
        let batch = |context: ModelContext| async move {
            let events = context.table("events").await?;
            let context = context.with_batch_of("batch", events, "at").await?;
            context.sql("from batch").await
        };
        let model = Model::new("daily", batch);
        let model = model.microbatch(Microbatch::new("at", day(1), Granularity::Day).lookback(0));
        for (today, batches, rows) in [(4, 4, "16"), (6, 3, "24")] {
            let now = day(today).and_utc() + accrete::chrono::TimeDelta::hours(23);
            let engine = place.engine.clone().with_clock(move || now);
            assert_eq!(engine.run(&model).await.unwrap().batches.len(), batches);
            assert_eq!(place.rows("select count(*) from daily").await, [rows]);
        }

        for (state, at) in [("open", day(1)), ("paid", day(2))] {
            let row = format!("select 1 as id, '{state}' as state, timestamp '{at}' as at");
            let model = Model::sql("history", row).snapshot(Snapshot::timestamp("id", "at"));
            place.run(model).await;
        }
        assert_eq!(
            place
                .rows("select state, dbt_valid_to::date from history")
                .await,
            ["open|2024-01-02", "paid|NULL"]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_writers_all_commit_in_some_order() {
    let next = |context: ModelContext| async move {
        match context.is_incremental() {
            true => context.sql("select max(n) + 1 as n from counter").await,
            false => context.sql("select 1 as n").await,
        }
    };
    let model = Model::new("counter", next).incremental(Append);
    for place in Place::all() {
        let writers = (0..4).map(|_| {
            let lake = format!("{}/lake", place.url);
            let engine = Engine::open_with(lake, place.stores.clone()).unwrap();
            let model = model.clone();
            tokio::spawn(async move { engine.run(&model).await.unwrap() })
        });
        for writer in join_all(writers).await {
            writer.unwrap();
        }
        assert_eq!(place.rows("from counter").await, ["1", "2", "3", "4"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn optimize_writes_a_checkpoint_that_later_runs_build_on() {
    for place in Place::all() {
        let merge = |range, v| ids("Ünï côde 5%", range, v).incremental(Merge::new("id"));
        place.run(merge("0, 40", 0)).await;
        place.run(merge("3, 5", 1)).await;
        let meter = Arc::default();
        let optimized = place.engine.optimize(&merge("0", 0), &meter).await.unwrap();
        assert!(matches!(
            optimized.action,
            Action::Optimized { files_after: 1, .. }
        ));
        assert_eq!(place.files("lake", ".checkpoint.parquet").await.len(), 1);
        place.run(merge("39, 41", 1)).await;
        let totals = place.rows(&format!("{TOTALS} \"Ünï côde 5%\"")).await;
        assert_eq!(totals, ["41|4"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn history_restore_and_vacuum_work_everywhere() {
    for place in Place::all() {
        place.run(ids("t", "0, 10", 1)).await;
        place.run(ids("t", "0, 5", 0)).await;
        let engine = &place.engine;
        engine.restore("t", AsOf::Version(0)).await.unwrap();
        let history = engine.history("t", 10).await.unwrap();
        let versions: Vec<_> = history.iter().map(|it| (it.number, it.restored)).collect();
        assert_eq!(versions, [(2, Some(0)), (1, None), (0, None)]);

        let kept = engine.vacuum("t", VacuumOptions::default()).await.unwrap();
        assert!(kept.files.is_empty());
        let options = VacuumOptions {
            retain: Some(std::time::Duration::ZERO),
            dry_run: false,
        };
        engine.vacuum("t", options).await.unwrap();
        assert_eq!(
            place
                .files("lake", ".parquet")
                .await
                .iter()
                .filter(|it| it.location.as_ref().contains("/part-"))
                .count(),
            1
        );
        assert_eq!(place.rows(&format!("{TOTALS} t")).await, ["10|10"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_file_goes_up_in_parts_and_comes_back_whole() {
    let mut random = fastrand::Rng::with_seed(6);
    let mut noise = vec![0; 22 << 20];
    random.fill(&mut noise);
    let data = BinaryArray::from_iter_values(noise.chunks(16 << 10));
    let id = Int64Array::from_iter_values(0..1408);
    let given = [
        ("id", Arc::new(id) as ArrayRef),
        ("data", Arc::new(data) as ArrayRef),
    ];
    let given = RecordBatch::try_from_iter(given).unwrap();
    for place in Place::all() {
        let engine = &place.engine;
        engine
            .register_batches("given", vec![given.clone()])
            .unwrap();
        engine.run(&Model::sql("big", "from given")).await.unwrap();
        let [file] = &place.files("lake", ".parquet").await[..] else {
            panic!("not one file")
        };
        assert!(file.size > noise.len() as u64);
        // S3 ends the tag of an upload in parts with their number.
        let is_in_parts = file.e_tag.as_ref().is_some_and(|tag| tag.contains('-'));
        assert!(is_in_parts || !place.url.starts_with("s3://"));
        let same = "select count(*) from big join given using (id) where big.data = given.data";
        assert_eq!(place.rows(same).await, ["1408"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn globs_and_folders_find_the_same_files_everywhere() {
    for place in Place::all() {
        for (file, text) in [
            ("raw/2024-01/eu/a b+c.csv", "id\n1\n"),
            ("raw/2024-01/us/50%25 é.csv", "id\n2\n"),
            ("raw/2024-02/eu/deep/x&y=z.csv", "id\n3\n"),
            ("raw/2025-01/eu/a.csv", "id\n4\n"),
            ("raw/top.csv", "id\n5\n"),
            ("raw/2024-01/_SUCCESS", ""),
            ("raw/2024-01/_temporary/eu/a.csv", "id\n6\n"),
            ("raw/.hidden.csv", "id\n7\n"),
            ("raw2/a.csv", "id\n8\n"),
            ("more/a.jsonl", "{\"id\": 9}\n"),
        ] {
            place.put(file, text).await;
        }
        for (path, ids) in [
            ("raw", "12345"),
            ("raw/", "12345"),
            ("raw/**", "12345"),
            ("raw/**/*.csv", "12345"),
            ("raw/**/**/a*.csv", "14"),
            ("raw/**/eu/*.csv", "14"),
            ("raw/**/eu/**", "134"),
            ("raw/2024-*/*/*.csv", "12"),
            ("raw/202[5]-0?/eu/a.csv", "4"),
            ("raw/2024-0[12]/**/*.csv", "123"),
            ("raw*/*.csv", "58"),
            ("raw/2024-01/us/50%25 é.csv", "2"),
            ("more/*.jsonl", "9"),
        ] {
            let found = place.rows(&format!("select id from '~/{path}'")).await;
            assert_eq!(found.concat(), ids, "{path}");
        }
        let named = "select filename from read_csv('~/raw/t*.csv', filename = true)";
        assert_eq!(
            place.rows(named).await,
            [format!("{}/raw/top.csv", place.url)]
        );
        let refusal = place.refusal("from '~/raw/none*.csv'").await;
        assert_eq!(
            refusal,
            format!("{}/raw/none*.csv: no file matches this pattern", place.url)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn hive_folders_and_delta_tables_are_written_and_read_by_url() {
    for place in Place::all() {
        let rows = "from (values (1, 'a/b'), (2, 'c d'), (3, null)) t(id, part)";
        let copy = |filter: &str| {
            format!(
                "copy ({rows} where {filter}) to '~/out.parquet' (format parquet, partition_by (part), overwrite)"
            )
        };
        place.execute(&copy("true")).await;
        let all = "select id, part from '~/out.parquet'";
        assert_eq!(place.rows(all).await, ["1|a/b", "2|c d", "3|NULL"]);
        let one = format!(
            "from '{}/out.parquet/*/*.parquet' where part = 'c d'",
            place.url
        );
        let figures = place.run(Model::sql("one", one)).await.figures;
        assert_eq!((figures.rows_inserted, figures.files_read), (1, 1));
        place.execute(&copy("id = 2")).await;
        assert_eq!(place.rows(all).await, ["2|c d"]);

        for table in [
            "'~/lake/lake/main/one'",
            "delta_scan('~/lake/lake/main/one/')",
        ] {
            assert_eq!(place.rows(&format!("from {table}")).await, ["2|c d"]);
        }
        let refusal = place.refusal("from '~/lake/lake/main/one/*.parquet'").await;
        let way_out = format!("delta_scan('{}/lake/lake/main/one')", place.url);
        assert!(refusal.contains(&way_out), "{refusal}");
    }
}

#[tokio::test]
async fn files_of_one_path_in_two_buckets_are_two_files() {
    let stores = Stores::default()
        .with_store("memory://a", Arc::new(InMemory::new()))
        .with_store("memory://b", Arc::new(InMemory::new()));
    let engine = Engine::open_with("memory://a/lake", stores).unwrap();
    let copy = "copy (select 1 as id) to 'memory://a/f.parquet'; copy (select 2 as id) to 'memory://b/f.parquet'";
    engine.execute(copy).await.unwrap();
    let both = "from read_parquet(['memory://a/f.parquet', 'memory://b/f.parquet'])";
    let figures = engine.run(&Model::sql("t", both)).await.unwrap().figures;
    assert_eq!((figures.files_total, figures.files_read), (2, 2));
    assert_eq!(
        lines(engine.query("from t").await.unwrap()).await,
        ["1", "2"]
    );
}
