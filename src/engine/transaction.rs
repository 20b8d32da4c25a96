//! The changes that one attempt has staged so far, each on top of those before it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::statements::enforce;
use super::{Action, Model};
use crate::catalog::{Scope, TableName};
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::sql::statement::Statement;
use crate::table::Staged;

/// A change that is ready to commit.
pub(super) struct StagedWrite {
    pub staged: Arc<Staged>,
    pub action: Action,
    pub rows: Figures,
}

impl StagedWrite {
    /// `staged` if it was `written` in full. A failed attempt leaves no files behind.
    pub async fn of(
        staged: &Arc<Staged>,
        action: Action,
        written: Result<Figures>,
    ) -> Result<Self> {
        if written.is_err() {
            staged.discard().await;
        }
        Ok(Self {
            staged: staged.clone(),
            action,
            rows: written?,
        })
    }

    /// Gives the write up if a later step on it has failed.
    pub async fn unless_failed(self, step: Result<()>) -> Result<Self> {
        Self::of(&self.staged, self.action, step.map(|()| self.rows)).await
    }
}

pub(super) struct Step {
    pub table: TableName,
    pub write: StagedWrite,
    /// The statement that made it and the versions that it read, or `None` for a model's own change.
    pub origin: Option<(Arc<Statement>, Scope)>,
}

/// The default takes no changes until it is [begun](Self::begin).
#[derive(Clone, Default)]
pub(super) struct Transaction {
    /// A trial writes only new tables, and those that other trials built.
    pub trial: bool,
    /// Whether it will be rolled back, so that nothing may be written outside the tables.
    pub is_dry: bool,
    /// The same for all attempts of a run.
    pub id: uuid::Uuid,
    /// The model that is being run, if any.
    pub owner: Option<Arc<(TableName, Model)>>,
    /// Held while a script runs. Two at once would stage on the same version.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    /// The files that an external model has added to a folder, which stay only if this commits.
    pub exported: Arc<Mutex<Option<super::export::Pending>>>,
    steps: Arc<Mutex<Option<Vec<Step>>>>,
}

impl Transaction {
    pub fn new(owner: Option<(TableName, Model)>, trial: bool) -> Self {
        Self {
            trial,
            id: uuid::Uuid::new_v4(),
            owner: owner.map(Arc::new),
            ..Self::default()
        }
    }

    /// An empty transaction with the same settings.
    pub fn begin(&self) -> Self {
        Self {
            turn: Arc::default(),
            exported: Arc::default(),
            steps: Arc::new(Mutex::new(Some(Vec::new()))),
            ..self.clone()
        }
    }

    /// Like [`begin`](Self::begin), for steps that will be rolled back.
    pub fn dry(&self) -> Self {
        Self {
            is_dry: true,
            ..self.begin()
        }
    }

    /// Takes its steps, after which it takes no more.
    pub fn end(&self) -> Vec<Step> {
        self.steps.lock().take().unwrap_or_default()
    }

    /// The model that is being run, if `table` is its table.
    pub fn model_of(&self, table: &TableName) -> Option<&Model> {
        let (name, model) = self.owner.as_deref()?;
        (name == table).then_some(model)
    }

    /// Adds a last step, unless it breaks a constraint or unique index of its table.
    pub async fn add_checked(&self, scope: &Scope, step: Step) -> Result<()> {
        if let Err(broken) = enforce(self, scope, &step).await {
            step.write.staged.discard().await;
            return Err(broken);
        }
        self.add(step).await
    }

    /// Adds a last step, which nothing needs to read.
    pub async fn add(&self, step: Step) -> Result<()> {
        let (table, staged) = (step.table.clone(), step.write.staged.clone());
        let added = self.steps.lock().as_mut().map(|steps| steps.push(step));
        if added.is_none() {
            staged.discard().await;
            return Err(Error::Config(format!(
                "{table} cannot be changed from here, since no commit would follow; \
                 a microbatch model changes tables in its hooks"
            )));
        }
        Ok(())
    }

    /// Adds a step, and has `scope` see its effect.
    pub async fn advance(&self, scope: &Scope, step: Step) -> Result<()> {
        let (table, staged) = (step.table.clone(), step.write.staged.clone());
        self.add_checked(scope, step).await?;
        scope.pin(&table, staged.next().await?);
        Ok(())
    }
}
