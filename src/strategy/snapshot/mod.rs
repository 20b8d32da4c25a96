//! Snapshots: open versions that changed retire, and their closed copies and the new versions arrive.
//!
//! A key's versions never overlap, none ends before it begins, and at most one is open.

mod change_log;
mod changed_keys;
mod compare;
mod source;
mod versions;

use async_trait::async_trait;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use futures::future::BoxFuture;

use super::{Change, Increment, Key, Strategy};
use crate::delta::show_value;
use crate::error::Result;
use crate::exec::Planner;
use crate::table::HISTORY;
use changed_keys::Compared;
use versions::Versions;

/// Keeps every version of each source row: a slowly changing dimension of type 2.
///
/// Give it to [`Model::snapshot`](crate::Model::snapshot).
#[derive(Debug, Clone)]
pub struct Snapshot {
    key: Key,
    detection: Detection,
    updated_at: Option<String>,
    hard_deletes: HardDeletes,
    valid_to_current: Option<String>,
    names: MetaColumns,
}

/// How a new version is recognised.
#[derive(Debug, Clone)]
enum Detection {
    Timestamp,
    Check(CheckColumns),
    Changes,
}

/// The columns whose change makes a new version.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CheckColumns {
    /// Every column of the source.
    All,
    /// These columns.
    Only(Vec<String>),
}

/// What a key's absence from the source means.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HardDeletes {
    /// Nothing: its version stays open.
    #[default]
    Ignore,
    /// Its version is closed.
    Invalidate,
    /// Its version is closed, and followed by an open copy that is marked as deleted.
    NewRecord,
}

/// The names of the columns that a snapshot adds. The defaults are dbt's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MetaColumns {
    /// The MD5 of the version's key and time.
    pub scd_id: String,
    /// The version's time in the source, or else that of the run.
    pub updated_at: String,
    /// When the version begins.
    pub valid_from: String,
    /// When it ends.
    pub valid_to: String,
    /// `'True'` or `'False'`, under [`HardDeletes::NewRecord`] only.
    pub is_deleted: String,
}

impl Default for MetaColumns {
    fn default() -> Self {
        Self {
            scd_id: "dbt_scd_id".into(),
            updated_at: "dbt_updated_at".into(),
            valid_from: "dbt_valid_from".into(),
            valid_to: "dbt_valid_to".into(),
            is_deleted: "dbt_is_deleted".into(),
        }
    }
}

impl Snapshot {
    /// A row is a new version when its `updated_at` is later than its open version's.
    pub fn timestamp(key: impl Into<Key>, updated_at: impl Into<String>) -> Self {
        Self::new(key.into(), Detection::Timestamp).updated_at(updated_at)
    }

    /// A row is a new version when one of `columns` differs from its open version's.
    pub fn check(key: impl Into<Key>, columns: CheckColumns) -> Self {
        Self::new(key.into(), Detection::Check(columns))
    }

    /// The source is a log with many rows per key, in any order, and each is a version.
    pub fn changes(key: impl Into<Key>, updated_at: impl Into<String>) -> Self {
        Self::new(key.into(), Detection::Changes).updated_at(updated_at)
    }

    /// The column or expression that dates a version. Without one, the time of the run does.
    pub fn updated_at(self, updated_at: impl Into<String>) -> Self {
        Self {
            updated_at: Some(updated_at.into()),
            ..self
        }
    }

    /// Decides what a key's absence means.
    pub fn hard_deletes(self, hard_deletes: HardDeletes) -> Self {
        Self {
            hard_deletes,
            ..self
        }
    }

    /// A SQL value that open versions end at, in place of NULL.
    pub fn valid_to_current(self, value: impl Into<String>) -> Self {
        Self {
            valid_to_current: Some(value.into()),
            ..self
        }
    }

    /// Renames the added columns.
    pub fn meta_columns(self, names: MetaColumns) -> Self {
        Self { names, ..self }
    }

    fn new(key: Key, detection: Detection) -> Self {
        Self {
            key,
            detection,
            updated_at: None,
            hard_deletes: HardDeletes::default(),
            valid_to_current: None,
            names: MetaColumns::default(),
        }
    }
}

/// [`Snapshot`] as a strategy. It is kept apart so that nobody runs one as an ordinary incremental
/// model, which a full refresh would erase.
#[derive(Debug)]
pub(crate) struct Snapshotting(pub Snapshot);

impl Snapshotting {
    fn change<'a>(&'a self, increment: &'a Increment) -> BoxFuture<'a, Result<Change>> {
        Box::pin(async move {
            let versions = Versions::of_table(&self.0, increment).await?;
            let (rows, keys) = match Compared::find(&versions, increment).await? {
                Compared::Nothing => return Ok(Change::no_op()),
                Compared::NoRows => return Ok(Change::none()),
                Compared::Keys { rows, keys } => (rows, Some(keys)),
                Compared::All(rows) => (rows, None),
            };
            match &self.0.detection {
                Detection::Changes => change_log::apply(&versions, increment, rows).await,
                _ => compare::apply(&versions, increment, rows, keys).await,
            }
        })
    }

    fn first_rows<'a>(
        &'a self,
        planner: &'a Planner,
        batch: LogicalPlan,
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            let versions = Versions::of_source(&self.0, planner, batch.schema()).await?;
            match &self.0.detection {
                Detection::Changes => change_log::build(&versions, planner, batch).await,
                _ => compare::build(&versions, planner, batch).await,
            }
        })
    }
}

#[async_trait]
impl Strategy for Snapshotting {
    fn name(&self) -> &str {
        "snapshot"
    }

    fn is_stateful(&self) -> bool {
        true
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        self.change(increment).await
    }

    async fn build(&self, planner: &Planner, batch: LogicalPlan) -> Result<LogicalPlan> {
        self.first_rows(planner, batch).await
    }

    /// Closed versions are kept apart from open ones, so that later runs skip their files and pages.
    async fn partitions(&self, planner: &Planner, columns: &DFSchema) -> Result<Vec<Expr>> {
        let (valid_to, end) = versions::open_end(&self.0, planner, columns).await?;
        Ok(vec![versions::is_open(valid_to, &end)])
    }

    /// If `valid_to_current` changed, every open version would look closed.
    async fn pinned_settings(
        &self,
        planner: &Planner,
        columns: &DFSchema,
    ) -> Result<Vec<(String, Option<String>)>> {
        let (_, end) = versions::open_end(&self.0, planner, columns).await?;
        let text = (!end.is_null())
            .then(|| end.to_array().map(|end| show_value(&end, 0)))
            .transpose()?;
        Ok(vec![
            (HISTORY.into(), Some("true".into())),
            ("dbt_valid_to_current".into(), text),
        ])
    }

    fn key_columns(&self) -> &[String] {
        &self.0.key.parts
    }

    fn own_columns(&self) -> Vec<String> {
        let MetaColumns {
            scd_id,
            updated_at,
            valid_from,
            valid_to,
            is_deleted,
        } = self.0.names.clone();
        let marks_deletes = self.0.hard_deletes == HardDeletes::NewRecord;
        [scd_id, updated_at, valid_from, valid_to]
            .into_iter()
            .chain(marks_deletes.then_some(is_deleted))
            .collect()
    }
}
