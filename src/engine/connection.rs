//! Runs SQL statements, and answers questions about tables.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use futures::FutureExt;

use super::commit::commit;
use super::statements::Executor;
use super::transaction::Transaction;
use super::{Engine, Model, Outcome, RunOptions};
use crate::catalog::{ColumnInfo, RelationKind, Scope, TableName};
use crate::error::{Error, Result, Warning};
use crate::figures::Figures;
use crate::sql::statement;

/// Runs SQL on the lake. Clones share their temporary tables.
///
/// On one from [`Engine::connection`], each call commits by itself. On one from
/// [`ModelContext::connection`](super::ModelContext::connection), changes commit with the model.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let lake = tempfile::tempdir()?;
/// let connection = accrete::Engine::open(&lake)?.connection();
/// connection.execute("create table stock as select 'tea' as item, 3 as units").await?;
/// let sold = connection.execute("update stock set units = units - 1 where item = 'tea'").await?;
/// assert_eq!(sold.figures.rows_updated, 1);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Connection {
    pub(super) lake: Lake,
    pub(super) transaction: Transaction,
}

#[derive(Clone)]
pub(super) enum Lake {
    Latest(Arc<Engine>),
    /// As an attempt at a model sees it.
    Pinned(Arc<Scope>),
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}

/// What a script did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Executed {
    /// The result of its last statement: a query's rows, the `Count` of those that were changed, or
    /// no columns at all.
    pub rows: RecordBatch,
    /// What all its statements changed and cost.
    pub figures: Figures,
    /// What the user should know.
    pub warnings: Vec<Warning>,
}

impl Connection {
    /// With `true`, changes are those of a [trial](RunOptions::trial). A model's own connection follows its run.
    pub fn trial(mut self, trial: bool) -> Self {
        if let Lake::Latest(_) = self.lake {
            self.transaction.trial = trial;
        }
        self
    }

    /// Runs queries and statements that are separated by `;`. Each sees the effect of those before
    /// it. If one fails, no table changes.
    pub async fn execute(&self, sql: &str) -> Result<Executed> {
        let script: Vec<_> = statement::parse(sql)?.into_iter().map(Arc::new).collect();
        let script = script.as_slice();
        let run = |scope: Scope, transaction: Transaction| {
            let work = async move {
                let _turn = transaction.turn.lock().await;
                let executor = Executor {
                    scope: &scope,
                    transaction: &transaction,
                };
                let (rows, figures) = executor.script(script).await?;
                Ok((rows, figures, scope.meter().clone()))
            };
            work.boxed()
        };
        let (rows, figures, meter) = match &self.lake {
            Lake::Pinned(scope) => run(Scope::clone(scope), self.transaction.clone()).await?,
            Lake::Latest(engine) => {
                let meter = Arc::default();
                let done = commit(&self.transaction, || engine.scope(&meter), run);
                done.boxed().await?.0
            }
        };
        Ok(Executed {
            rows,
            figures: meter.figures(figures),
            warnings: meter.warnings(),
        })
    }

    /// Whether `name` is a table or a view. `None` if it is neither.
    pub async fn kind(&self, name: &TableName) -> Result<Option<RelationKind>> {
        let scope = self.scope();
        // A model must not filter by a table that its run is about to replace.
        if !self.transaction.trial
            && self.transaction.model_of(name).is_some()
            && scope.version(name).await?.is_some_and(|it| it.is_trial())
        {
            return Ok(None);
        }
        scope.kind(name).await
    }

    /// The columns of a table or view. `None` if it, or a table that it reads, does not exist.
    pub async fn columns(&self, name: &TableName) -> Result<Option<Vec<ColumnInfo>>> {
        match self.scope().columns(name).await {
            Err(Error::NotFound(_)) => Ok(None),
            Err(Error::Within { cause, .. }) if matches!(*cause, Error::NotFound(_)) => Ok(None),
            found => found.map(Some),
        }
    }

    /// The columns of a query, which is not run.
    pub async fn describe(&self, query: &str) -> Result<Vec<ColumnInfo>> {
        let scope = self.scope();
        scope.describe(scope.plan(query).await?)
    }

    /// The tables and views of a database, or of one of its schemas.
    pub async fn relations(
        &self,
        database: &str,
        schema: Option<&str>,
    ) -> Result<Vec<(TableName, RelationKind)>> {
        self.scope().relations(database, schema).await
    }

    /// The schemas of a database.
    pub async fn schemas(&self, database: &str) -> Result<Vec<String>> {
        let schemas = self.scope().schemas().await?.into_iter();
        let schemas = schemas.filter(|it| it.0.to_lowercase() == database.to_lowercase());
        Ok(schemas.map(|(_, schema)| schema).collect())
    }

    /// Runs a model that shares this connection's temporary tables.
    pub(crate) async fn run(&self, model: &Model, options: RunOptions) -> Result<Outcome> {
        match &self.lake {
            Lake::Latest(engine) => engine.run_here(model, options).await,
            Lake::Pinned(_) => Err(Error::Config("a model cannot run inside another".into())),
        }
    }

    fn scope(&self) -> Scope {
        match &self.lake {
            Lake::Latest(engine) => engine.scope(&Arc::default()),
            Lake::Pinned(scope) => Scope::clone(scope),
        }
    }
}
