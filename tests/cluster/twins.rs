//! Two lakes that get the same runs, one in process and one on a cluster.

use std::collections::BTreeSet;
use std::sync::Arc;

use accrete::chrono::{DateTime, TimeDelta, Utc};
use accrete::cluster::Cluster;
use accrete::datafusion::arrow::util::display::array_value_to_string;
use accrete::object_store::ObjectStore;
use accrete::object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use accrete::object_store::local::LocalFileSystem;
use accrete::{Engine, FileSizes, Model, Outcome, RunOptions, Stores};
use futures::TryStreamExt;
use itertools::Itertools;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::services::{KEY_ID, SECRET, Services, s3_server};

pub const SMALL: FileSizes = FileSizes {
    file_rows: 2500,
    row_group_rows: 500,
    page_rows: 100,
};

pub fn model(name: &str, query: &str) -> Model {
    Model::sql(name, query).file_sizes(SMALL)
}

pub struct Twins {
    pub local: Engine,
    pub remote: Engine,
    /// The folder of both lakes.
    pub url: String,
    /// Another client of the store, and the remote lake's path there.
    raw: (Arc<dyn ObjectStore>, String),
    pub now: Arc<Mutex<DateTime<Utc>>>,
    /// Those that have done a task.
    executors: Mutex<BTreeSet<String>>,
    _disk: TempDir,
}

impl Twins {
    pub fn on(cluster: Cluster) -> Self {
        let (disk, folder) = (
            tempfile::tempdir().unwrap(),
            format!("{}/my läke", uuid::Uuid::new_v4()),
        );
        let (root, stores, raw): (_, _, Arc<dyn ObjectStore>) = match s3_server() {
            Some(endpoint) => {
                let options = [
                    (Key::Endpoint, endpoint.as_str()),
                    (Key::AccessKeyId, KEY_ID),
                    (Key::SecretAccessKey, SECRET),
                ];
                let raw = AmazonS3Builder::new()
                    .with_bucket_name("accrete")
                    .with_allow_http(true);
                let raw = options
                    .iter()
                    .fold(raw, |it, (key, value)| it.with_config(*key, *value));
                (
                    "s3://accrete".into(),
                    Stores::default().with_s3("s3://", options),
                    Arc::new(raw.build().unwrap()),
                )
            }
            None => {
                let raw = Arc::new(LocalFileSystem::new_with_prefix(&disk).unwrap());
                (disk.path().display().to_string(), Stores::default(), raw)
            }
        };
        let url = format!("{root}/{folder}");
        let now = Arc::new(Mutex::new("2024-01-10T12:00:00Z".parse().unwrap()));
        let engine = |lake| {
            let (engine, now) = (
                Engine::open_with(format!("{url}/{lake}"), stores.clone()),
                now.clone(),
            );
            engine.unwrap().with_clock(move || *now.lock())
        };
        Self {
            local: engine("local"),
            remote: engine("remote").with_cluster(cluster),
            raw: (raw, format!("{folder}/remote")),
            url,
            now,
            executors: Mutex::default(),
            _disk: disk,
        }
    }

    pub fn next_day(&self) {
        *self.now.lock() += TimeDelta::days(1);
    }

    /// Runs an input's model in both lakes, in process.
    pub async fn land(&self, model: &Model) {
        self.local.run(model).await.unwrap();
        // No plan reaches this threshold, so no scheduler is asked.
        let never = Cluster::new("127.0.0.1:1")
            .unwrap()
            .with_threshold(u64::MAX);
        let outcome = self
            .remote
            .clone()
            .with_cluster(never)
            .run(model)
            .await
            .unwrap();
        assert!(outcome.cluster_tasks.is_empty());
    }

    /// Runs the model of the table `name` both ways, and compares what they say and store.
    pub async fn run(&self, name: &str, model: &Model) -> Outcome {
        let outcome = self.run_with(name, model, false).await;
        assert!(
            outcome
                .warnings
                .iter()
                .all(|it| !matches!(it, accrete::Warning::RanLocally(_))),
            "{name}: {:?}",
            outcome.warnings
        );
        assert!(!outcome.cluster_tasks.is_empty(), "{name} ran in process");
        outcome
    }

    pub async fn run_with(&self, name: &str, model: &Model, full_refresh: bool) -> Outcome {
        let options = || RunOptions {
            full_refresh,
            ..RunOptions::default()
        };
        let local = self.local.run_with(model, options()).await;
        let local = local.unwrap_or_else(|error| panic!("{name} in process: {error}"));
        let remote = self.remote.run_with(model, options()).await;
        let remote = remote.unwrap_or_else(|error| panic!("{name}: {error}"));
        let told = |it: &Outcome| {
            let rows = [
                it.figures.rows_inserted,
                it.figures.rows_updated,
                it.figures.rows_deleted,
            ];
            let warnings = it
                .warnings
                .iter()
                .filter(|it| !matches!(it, accrete::Warning::RanLocally(_)));
            (
                it.action.clone(),
                rows,
                it.batches.clone(),
                warnings.cloned().collect_vec(),
            )
        };
        assert_eq!(told(&remote), told(&local), "{name}");
        self.compare(name).await;
        self.executors
            .lock()
            .extend(remote.cluster_tasks.keys().cloned());
        remote
    }

    pub async fn compare(&self, name: &str) {
        let query = format!("from {name}");
        let (local, remote) = (
            rows(&self.local, &query).await,
            rows(&self.remote, &query).await,
        );
        let differing = local.iter().zip(&remote).find(|(a, b)| a != b);
        assert_eq!((remote.len(), differing), (local.len(), None), "{name}");
    }

    pub fn assert_both_worked(&self, services: &Services) {
        let all = services.executors.iter().map(|it| it.name.clone());
        assert_eq!(*self.executors.lock(), all.collect());
    }

    /// The paths in the folder of the remote lake's table `name`.
    pub async fn files(&self, name: &str) -> Vec<String> {
        let folder = format!("{}/lake/main/{name}", self.raw.1);
        let path = accrete::object_store::path::Path::parse(&folder).unwrap();
        let files = self.raw.0.list(Some(&path));
        let files = files.map_ok(|file| file.location.as_ref()[folder.len() + 1..].to_owned());
        // A file may go as it is listed.
        files.try_collect().await.unwrap_or_default()
    }

    pub async fn data_files(&self, name: &str) -> Vec<String> {
        let mut files = self.files(name).await;
        files.retain(|file| file.starts_with("part-"));
        files
    }
}

/// The rows of `query` as text, sorted.
pub async fn rows(engine: &Engine, query: &str) -> Vec<String> {
    let batches = engine.query(query).await.unwrap().collect().await.unwrap();
    let rows = batches.iter().flat_map(|batch| {
        (0..batch.num_rows()).map(|row| {
            let cell = |values: &Arc<_>| match accrete::datafusion::arrow::array::Array::is_null(
                values, row,
            ) {
                true => "NULL".into(),
                false => array_value_to_string(values, row).unwrap(),
            };
            batch.columns().iter().map(cell).join("|")
        })
    });
    rows.sorted().collect()
}
