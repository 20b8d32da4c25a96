//! A model: a query, and how its rows become a table.

use std::fmt;
use std::sync::Arc;

use datafusion::prelude::DataFrame;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::hooks::Hooks;
use super::layout::ClusterKey;
use super::{Export, ModelContext, Script};
use crate::catalog::TableName;
use crate::error::Result;
use crate::strategy::{
    Auto, Microbatch, OnSchemaChange, RefreshMode, Snapshot, Snapshotting, Strategy,
};
use crate::table::{ClusterMethod, FileSizes};

type Query = dyn Fn(ModelContext) -> BoxFuture<'static, Result<DataFrame>> + Send + Sync;

/// A [`TableName`], or text of the form `name`, `schema.name` or `database.schema.name`.
#[derive(Debug, Clone)]
pub struct ModelName(pub(super) Vec<String>);

impl From<&str> for ModelName {
    fn from(name: &str) -> Self {
        Self(name.split('.').map(str::to_owned).collect())
    }
}

impl From<TableName> for ModelName {
    fn from(name: TableName) -> Self {
        Self(name.parts().to_vec())
    }
}

/// A table and the query that fills it. After each run the table has the query's rows, unless the model is made
/// [`incremental`](Self::incremental). A run [computes only what has changed](Self::refresh_mode), where it can.
#[derive(Clone)]
pub struct Model {
    pub(super) name: ModelName,
    pub(super) query: Arc<Query>,
    /// The variables that choose which rows a run builds, and are no part of its logic.
    pub(super) chosen_by: Vec<String>,
    pub(super) materialization: Materialization,
    pub(super) cluster_by: Vec<ClusterKey>,
    pub(super) cluster_method: ClusterMethod,
    pub(super) key_index: bool,
    /// The keys by which rows are looked up, beside the strategy's own.
    pub(super) indexed: Vec<Vec<String>>,
    pub(super) deletion_vectors: bool,
    pub(super) on_schema_change: OnSchemaChange,
    pub(super) file_sizes: FileSizes,
    pub(super) refresh_mode: RefreshMode,
    pub(super) hooks: Hooks,
    /// The text of its hooks, where that is known.
    pub(crate) hook_texts: Vec<String>,
    /// The names of the unique indexes that its config lists, if it has a config. Its table drops those of earlier configs.
    pub(crate) configured_indexes: Option<Vec<String>>,
    pub(super) script: Option<Script>,
    pub(super) logic: Option<String>,
    /// Differs whenever the registered data that it reads does, which then counts as versioned.
    pub(crate) data_version: Option<String>,
    /// The key by which a table that becomes `auto` is checked for rows that it would lose.
    pub(super) former_key: Vec<String>,
    /// Whether an `auto` table gives up the rows of source files that have gone.
    pub(super) mirrors_files: bool,
}

#[derive(Debug, Clone)]
pub(super) enum Materialization {
    Table,
    Incremental(Arc<dyn Strategy>),
    Microbatch(Microbatch),
    Snapshot(Arc<Snapshotting>),
    /// Only checked, since its readers plan the query for themselves.
    View,
    Files(Arc<Export>),
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("name", &self.name)
            .field("materialization", &self.materialization)
            .finish_non_exhaustive()
    }
}

impl Model {
    /// A model whose rows come from a function of the table's current version.
    ///
    /// The function is called again if another writer commits first, and then sees that writer's rows.
    pub fn new<F, Rows>(name: impl Into<ModelName>, query: F) -> Self
    where
        F: Fn(ModelContext) -> Rows + Send + Sync + 'static,
        Rows: Future<Output = Result<DataFrame>> + Send + 'static,
    {
        Self {
            name: name.into(),
            query: Arc::new(move |context| query(context).boxed()),
            chosen_by: Vec::new(),
            materialization: Materialization::Table,
            cluster_by: Vec::new(),
            cluster_method: ClusterMethod::default(),
            key_index: true,
            indexed: Vec::new(),
            deletion_vectors: true,
            on_schema_change: OnSchemaChange::default(),
            file_sizes: FileSizes::default(),
            refresh_mode: RefreshMode::default(),
            hooks: Hooks::default(),
            hook_texts: Vec::new(),
            configured_indexes: None,
            script: None,
            logic: None,
            data_version: None,
            former_key: Vec::new(),
            mirrors_files: false,
        }
    }

    /// A model whose rows come from the same SQL query on every run.
    pub fn sql(name: impl Into<ModelName>, query: impl Into<String>) -> Self {
        let query: Arc<str> = query.into().into();
        Self::new(name, move |context| {
            let query = query.clone();
            async move { context.sql(&query).await }
        })
    }

    /// Applies each run's rows to the table with `strategy`, once the table exists.
    pub fn incremental(self, strategy: impl Strategy + 'static) -> Self {
        Self {
            materialization: Materialization::Incremental(Arc::new(strategy)),
            ..self
        }
    }

    /// Like [`incremental`](Self::incremental) with [`Auto`], but the table also loses the rows of
    /// source files that have gone, with no need for [`allow_deletes`](crate::RunOptions::allow_deletes).
    pub fn materialized_view(self) -> Self {
        Self {
            mirrors_files: true,
            ..self.incremental(Auto)
        }
    }

    /// Decides whether a table, a materialized view or an [`Auto`] model follows the changes to its inputs, or is rebuilt.
    pub fn refresh_mode(self, refresh_mode: RefreshMode) -> Self {
        Self {
            refresh_mode,
            ..self
        }
    }

    /// Names the model's logic, by a version or by its text, of which only a hash is stored. A run
    /// warns while the table has rows from another, and a table or an [`Auto`] model is rebuilt.
    /// Without one, a table that calls a function of your own is rebuilt in every run.
    pub fn logic(self, logic: &str) -> Self {
        let hash = xxhash_rust::xxh3::xxh3_64(logic.as_bytes());
        Self {
            logic: Some(format!("{hash:016x}")),
            ..self
        }
    }

    /// Builds the table one time window at a time. The query runs once for each, and should read
    /// its inputs through [`ModelContext::with_batch_of`]. Rows outside the window are left out.
    pub fn microbatch(self, microbatch: Microbatch) -> Self {
        Self {
            materialization: Materialization::Microbatch(microbatch),
            ..self
        }
    }

    /// Keeps every version of the query's rows. New columns are added to the table, and nothing
    /// erases its history: neither a full refresh nor `on_schema_change`.
    pub fn snapshot(self, snapshot: Snapshot) -> Self {
        Self {
            materialization: Materialization::Snapshot(Arc::new(Snapshotting(snapshot))),
            ..self
        }
    }

    /// Writes files sorted by these columns or SQL expressions, each with an optional `desc` and `nulls first`.
    pub fn cluster_by(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            cluster_by: columns
                .into_iter()
                .map(|text| ClusterKey::Sql(text.into()))
                .collect(),
            ..self
        }
    }

    /// Like [`cluster_by`](Self::cluster_by), with DataFusion expressions: `col("day")`, or
    /// `col("day").sort(false, true)` for a direction.
    pub fn cluster_by_exprs(self, keys: impl IntoIterator<Item = impl Into<ClusterKey>>) -> Self {
        Self {
            cluster_by: keys.into_iter().map(Into::into).collect(),
            ..self
        }
    }

    /// Decides how several [`cluster_by`](Self::cluster_by) columns order the rows.
    pub fn cluster_method(self, cluster_method: ClusterMethod) -> Self {
        Self {
            cluster_method,
            ..self
        }
    }

    /// With `false`, no key gets an index. That saves up to 18 bytes a row, and a run then
    /// reads every stored key that bounds cannot rule out.
    pub fn key_index(self, key_index: bool) -> Self {
        Self { key_index, ..self }
    }

    /// Names more keys by which rows are looked up. Each gets an index where min/max statistics
    /// cannot prune it. A key with a column that the table lacks is ignored.
    pub(crate) fn indexed(self, indexed: Vec<Vec<String>>) -> Self {
        Self { indexed, ..self }
    }

    /// With `false`, a file that loses rows is always rewritten, for readers that lack deletion vectors.
    pub fn deletion_vectors(self, deletion_vectors: bool) -> Self {
        Self {
            deletion_vectors,
            ..self
        }
    }

    /// Decides what an incremental run does when the model's columns have changed.
    pub fn on_schema_change(self, on_schema_change: OnSchemaChange) -> Self {
        Self {
            on_schema_change,
            ..self
        }
    }

    /// Sets the size of the files, row groups and pages that are written.
    pub fn file_sizes(self, file_sizes: FileSizes) -> Self {
        Self { file_sizes, ..self }
    }

    /// Adds a function that runs before the query. What it changes through
    /// [`ModelContext::connection`] the query sees, and nothing of it stays if the model fails.
    ///
    /// Like the query, it is called again if another writer commits first. A microbatch model runs
    /// it with its first batch.
    pub fn pre_hook<F, Done>(mut self, hook: F) -> Self
    where
        F: Fn(ModelContext) -> Done + Send + Sync + 'static,
        Done: Future<Output = Result<()>> + Send + 'static,
    {
        (self.hooks.pre).push(Arc::new(move |context| hook(context).boxed()));
        self
    }

    /// Like [`pre_hook`](Self::pre_hook), for a function that sees the model's rows before they
    /// commit. A microbatch model runs it with its last batch.
    pub fn post_hook<F, Done>(mut self, hook: F) -> Self
    where
        F: Fn(ModelContext) -> Done + Send + Sync + 'static,
        Done: Future<Output = Result<()>> + Send + 'static,
    {
        (self.hooks.post).push(Arc::new(move |context| hook(context).boxed()));
        self
    }

    /// Adds a test of the staged table, which runs before any post-hook, and again if those change
    /// the table. If it fails, nothing commits.
    ///
    /// The context sees the table as it would be. The `DataFrame` holds the rows of its new files:
    /// all that the run adds, and perhaps some that it moved.
    pub fn check<F, Done>(mut self, check: F) -> Self
    where
        F: Fn(ModelContext, DataFrame) -> Done + Send + Sync + 'static,
        Done: Future<Output = Result<()>> + Send + 'static,
    {
        (self.hooks.checks).push(Arc::new(move |context, rows| check(context, rows).boxed()));
        self
    }

    /// Adds a test of the table as it is about to commit, after its post-hooks. If it fails, nothing
    /// commits. A microbatch model runs it before each of its commits.
    pub fn publish_after<F, Done>(mut self, test: F) -> Self
    where
        F: Fn(ModelContext) -> Done + Send + Sync + 'static,
        Done: Future<Output = Result<()>> + Send + 'static,
    {
        (self.hooks.gates).push(Arc::new(move |context| test(context).boxed()));
        self
    }

    pub(crate) fn former_key(self, former_key: Vec<String>) -> Self {
        Self { former_key, ..self }
    }

    /// Has `script` apply the batches of an incremental model.
    pub(crate) fn scripted(self, script: Script) -> Self {
        Self {
            script: Some(script),
            ..self
        }
    }

    pub(crate) fn view(self) -> Self {
        Self {
            materialization: Materialization::View,
            ..self
        }
    }

    /// Writes the rows as files, which readers of the model's name then read.
    pub(crate) fn export(self, export: Export) -> Self {
        Self {
            materialization: Materialization::Files(Arc::new(export)),
            ..self
        }
    }
}
