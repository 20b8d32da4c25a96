//! History, time travel, restore and vacuum.

use std::sync::Arc;
use std::time::Instant;

use datafusion::prelude::DataFrame;
use futures::future::BoxFuture;

use super::retry::Backoff;
use super::{Engine, ModelName};
use crate::catalog::{Scope, TableName};
use crate::delta::CommitMetadata;
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::storage::Meter;
use crate::table::{AsOf, Commit, Staged, TableVersion, Vacuum, VacuumOptions, Vacuumed, Version};

/// What a restore did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Restored {
    /// The version whose rows the table has again.
    pub restored: u64,
    /// The version that the restore committed. `None` if the table was like that already.
    pub version: Option<u64>,
    /// The rows that came back and those that went. One that was updated counts as both.
    pub figures: Figures,
}

impl Engine {
    /// The table that a name stands for, as a query would find it. For a view, the table that it may once have been.
    pub fn table_name(&self, name: impl Into<ModelName>) -> Result<TableName> {
        let scope = self.scope(&Arc::default());
        scope.catalog().table_or_view(&name.into().0)
    }

    /// The names of all table folders in the lake, with those that were dropped or never finished.
    pub async fn table_folders(&self) -> Result<Vec<TableName>> {
        self.scope(&Arc::default()).catalog().table_folders().await
    }

    /// The latest `limit` commits to a table, newest first.
    pub async fn history(&self, table: impl Into<ModelName>, limit: usize) -> Result<Vec<Version>> {
        let (scope, table) = (self.scope(&Arc::default()), self.table_name(table)?);
        latest(&scope, &table).await?.history(limit).await
    }

    /// Like [`query_with`](Self::query_with), over the lake's tables as they were. Files are read as they are.
    ///
    /// Each table counts its own versions, so a query as of a version can read only one table.
    pub async fn query_as_of(
        &self,
        query: &str,
        as_of: AsOf,
        meter: &Arc<Meter>,
    ) -> Result<DataFrame> {
        let scope = self.scope(meter).rewound(as_of);
        let rows = self.query_in(&scope, query).await?;
        match (scope.inputs().len(), as_of) {
            (0, _) => Err(Error::Config(format!(
                "the query reads no table of the lake, and nothing else can be read as of {as_of}"
            ))),
            (2.., AsOf::Version(_)) => Err(Error::Config(
                "the query reads several tables, and each counts its own versions; give a time instead"
                    .into(),
            )),
            _ => Ok(rows),
        }
    }

    /// Gives a table the rows, columns and state of an earlier version, in a new commit. The next
    /// run goes on from there, and the versions in between stay in its history.
    pub async fn restore(&self, table: impl Into<ModelName>, to: AsOf) -> Result<Restored> {
        self.restore_table(&self.table_name(table)?, to).await
    }

    fn restore_table<'a>(
        &'a self,
        table: &'a TableName,
        to: AsOf,
    ) -> BoxFuture<'a, Result<Restored>> {
        Box::pin(async move {
            let (meter, started) = (Arc::default(), Instant::now());
            let mut backoff = Backoff::default();
            loop {
                let latest = latest(&self.scope(&meter), table).await?;
                let earlier = latest.as_of(to, &meter).await?;
                let (staged, rows) = Staged::restore(latest, &earlier, &meter).await?;
                let (restored, figures) = (earlier.number(), meter.figures(rows));
                let mut version = None;
                if !staged.is_empty() {
                    let note = CommitMetadata::of_restore(restored, figures, started.elapsed());
                    let Commit::Done { version: new } = staged.commit("RESTORE", note).await?
                    else {
                        backoff.wait(table).await?;
                        continue;
                    };
                    version = Some(new);
                }
                return Ok(Restored {
                    restored,
                    version,
                    figures,
                });
            }
        })
    }

    /// Deletes the files of a table's old versions, and those that crashed runs left. Writers may
    /// run meanwhile. Files that neither we nor the log know are left alone.
    pub async fn vacuum(
        &self,
        table: impl Into<ModelName>,
        options: VacuumOptions,
    ) -> Result<Vacuumed> {
        let scope = self.scope(&Arc::default());
        let table = scope.catalog().complete(&table.into().0)?;
        let mut vacuum = Vacuum::new(&scope.catalog().location(&table)?, options).await?;
        let mut backoff = Backoff::default();
        loop {
            match vacuum.attempt().await? {
                Some(done) => return Ok(done),
                None => backoff.wait(&table).await?,
            }
        }
    }
}

async fn latest(scope: &Scope, table: &TableName) -> Result<Arc<TableVersion>> {
    let lake = &scope.catalog().lake;
    scope.version(table).await?.ok_or_else(|| {
        Error::NotFound(format!(
            "the table {table} does not exist in the lake at {lake}, and a view or a source has no versions; check the name"
        ))
    })
}
