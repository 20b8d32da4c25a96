//! Commits a transaction, and stages it again for as long as other writers get there first.
//!
//! All steps on one table are one commit, and the model's own table commits first. If that commit
//! conflicts, nothing has been written and the whole attempt is retried. If a later table's commit
//! conflicts, only that table's statements are retried, on the same versions of their inputs.

use std::time::Instant;

use futures::future::BoxFuture;
use indexmap::IndexMap;

use super::retry::Backoff;
use super::statements::Executor;
use super::transaction::{Step, Transaction};
use super::{Action, Outcome};
use crate::catalog::{Scope, TableName};
use crate::delta::CommitMetadata;
use crate::error::{Error, Result, Warning};
use crate::figures::Figures;
use crate::phase::Phase;
use crate::table::{BUILD, Commit, OPTIMIZE, REPAIR, Sandbox, Staged};

/// Commits what `stage` adds to a transaction like `settings`. Each attempt gets its own scope from
/// `scope`, so the loser of a commit starts again from the winner's version.
pub(super) async fn commit<'a, T>(
    settings: &Transaction,
    scope: impl Fn() -> Scope,
    stage: impl Fn(Scope, Transaction) -> BoxFuture<'a, Result<T>>,
) -> Result<(T, Outcome)> {
    let (mut backoff, started) = (Backoff::default(), Instant::now());
    loop {
        let (scope, transaction) = (scope(), settings.begin());
        let temporary = scope.catalog().temporary.read().clone();
        let staged = stage(scope.clone(), transaction.clone()).await;
        let steps = transaction.end();
        let ending = match staged {
            Ok(value) => {
                let published = publish(settings, &scope, steps, started);
                let published = Phase::Commit.time(published).await;
                published.map(|ending| ending.map(|outcome| (value, outcome)))
            }
            Err(error) => {
                discard(&steps).await;
                let lost = Box::pin(backoff.vacuumed(&scope, &steps)).await;
                lost.map(Err).ok_or(error)
            }
        };
        let exported = transaction.exported.lock().take();
        let settled = match exported {
            Some(files) => Box::pin(files.settle(matches!(ending, Ok(Ok(_))))).await,
            None => Ok(()),
        };
        let ending = ending?;
        settled?;
        match ending {
            Ok(done) => return Ok(done),
            Err(lost) => backoff.wait(&lost).await?,
        }
        *scope.catalog().temporary.write() = temporary;
    }
}

/// The outcome, or the table whose commit conflicted.
type Ending = Result<Outcome, TableName>;

fn publish<'a>(
    settings: &'a Transaction,
    scope: &'a Scope,
    steps: Vec<Step>,
    started: Instant,
) -> BoxFuture<'a, Result<Ending>> {
    Box::pin(async move {
        let mut tables: IndexMap<TableName, Vec<Step>> = IndexMap::new();
        for step in steps {
            tables.entry(step.table.clone()).or_default().push(step);
        }
        tables.sort_by_cached_key(|table, _| settings.model_of(table).is_none());
        let mut publisher = Publisher {
            settings,
            scope,
            started,
            unused: Vec::new(),
            committed: Vec::new(),
        };
        let ending = publisher.tables(&mut tables).await;
        // Files are discarded last, since a statement that is run again may read what an earlier step staged.
        for steps in tables.values().chain(&publisher.unused) {
            discard(steps).await;
        }
        for (whole, steps) in &publisher.committed {
            for step in steps {
                step.write.staged.discard_outside(whole).await;
            }
        }
        ending
    })
}

struct Publisher<'a> {
    settings: &'a Transaction,
    scope: &'a Scope,
    started: Instant,
    unused: Vec<Vec<Step>>,
    committed: Vec<(Staged, Vec<Step>)>,
}

impl Publisher<'_> {
    /// Takes each table's steps out of `tables` as it gets to them.
    async fn tables(&mut self, tables: &mut IndexMap<TableName, Vec<Step>>) -> Result<Ending> {
        let stores_rows = (tables.values().flatten()).any(|it| it.write.action != Action::View);
        if stores_rows
            && !self.settings.trial
            && let Some((table, _)) = self.scope.inputs().iter().find(|(_, it)| it.is_trial())
        {
            return Err(only_a_trial(table));
        }
        if let Some(table) = self.overtaken(tables).await? {
            return Ok(Err(table));
        }
        let meter = self.scope.meter();
        let (mut action, mut version, mut rows) = (Action::Unchanged, None, Figures::default());
        for (table, steps) in tables.iter_mut() {
            let (steps, is_first) = (std::mem::take(steps), self.committed.is_empty());
            let done = if is_first {
                self.table(table, steps).await?
            } else {
                let done = self.persist(table, steps).await;
                Some(done.map_err(|cause| {
                    cause.within(format!(
                        "the change to {table}, after those before it had committed"
                    ))
                })?)
            };
            let Some(done) = done else {
                return Ok(Err(table.clone()));
            };
            if self.settings.owner.is_none() || self.settings.model_of(table).is_some() {
                (action, version) = (done.action, done.version);
                rows.add_rows(done.figures);
            }
        }
        Ok(Ok(Outcome::new(action, version, rows, meter)))
    }

    /// Finds a later table that is to lose rows, and has changed since it was read. A script that copies
    /// rows and then deletes them must start again whole, or it would delete some that it never copied.
    /// A model starts again only if it read that table, since the hooks of all models may share a log.
    async fn overtaken(
        &self,
        tables: &IndexMap<TableName, Vec<Step>>,
    ) -> Result<Option<TableName>> {
        let inputs = self.scope.inputs();
        for (table, steps) in tables.iter().skip(1) {
            if let Some(first) = steps.first()
                && (self.settings.owner.is_none() || inputs.contains_key(table))
                && steps.iter().any(|step| step.write.staged.removes_rows())
            {
                let latest = self.scope.seeing(table, None).version(table).await?;
                if latest.map(|it| it.number()) != first.write.staged.base_version() {
                    return Ok(Some(table.clone()));
                }
            }
        }
        Ok(None)
    }

    /// Commits `steps`, running their statements again each time that another writer is first.
    async fn persist(&mut self, table: &TableName, mut steps: Vec<Step>) -> Result<Outcome> {
        let origins: Vec<_> = steps.iter().filter_map(|it| it.origin.clone()).collect();
        let mut backoff = Backoff::default();
        loop {
            if let Some(done) = self.table(table, steps).await? {
                return Ok(done);
            }
            backoff.wait(table).await?;
            let (transaction, mut version) = (self.settings.begin(), None);
            for (statement, inputs) in &origins {
                let scope = inputs.seeing(table, version);
                let executor = Executor {
                    scope: &scope,
                    transaction: &transaction,
                };
                if let Err(error) = executor.run(statement).await {
                    self.unused.push(transaction.end());
                    return Err(error);
                }
                version = scope.version(table).await?;
            }
            steps = transaction.end();
        }
    }

    /// Commits one table's steps. `None` if another writer was first.
    async fn table(&mut self, table: &TableName, steps: Vec<Step>) -> Result<Option<Outcome>> {
        let meter = self.scope.meter();
        let unchanged = |version, rows| Some(Outcome::new(Action::Unchanged, version, rows, meter));
        let staged: Vec<&Staged> = steps.iter().map(|it| &*it.write.staged).collect();
        let own = steps.iter().rfind(|step| step.origin.is_none());
        let (Some((first, later)), Some(main)) = (staged.split_first(), own.or(steps.last()))
        else {
            return Ok(unchanged(None, Figures::default()));
        };
        let (whole, action) = (first.and_then(later)?, main.write.action.clone());
        let mut rows = Figures::default();
        for step in &steps {
            if step.write.action.replaces_all_rows() || step.write.action == Action::View {
                rows = Figures {
                    rows_deleted: replaced_rows(&whole).await,
                    ..Figures::default()
                };
            }
            rows.add_rows(step.write.rows);
        }
        let is_real = (whole.base()).is_some_and(|base| base.is_readable() && !base.is_trial());
        if self.settings.trial && is_real {
            meter.warn(Warning::TrialNotWritten(format!(
                "{table} holds the rows of an ordinary run, so this trial leaves it as it is"
            )));
            self.unused.push(steps);
            return Ok(unchanged(whole.base_version(), Figures::default()));
        }
        if whole.is_empty() && !action.replaces_all_rows() && action != Action::Repaired {
            self.unused.push(steps);
            return Ok(unchanged(whole.base_version(), rows));
        }
        let operation = match &action {
            Action::Incremented { strategy } => strategy.to_uppercase(),
            Action::Optimized { .. } => OPTIMIZE.into(),
            Action::View | Action::Exported { .. } => "REPLACE WITH VIEW".into(),
            Action::Repaired => REPAIR.into(),
            _ => BUILD.into(),
        };
        // After an error the commit may have happened all the same, so its files must stay.
        let note = CommitMetadata::new(meter.figures(rows), self.started.elapsed());
        let commit = match Sandbox::of(self.scope.state()) {
            Some(sandbox) => {
                let location = self.scope.catalog().location(table)?;
                let files = steps.iter().map(|it| it.write.staged.clone()).collect();
                sandbox.commit(&location, &whole, files).await?
            }
            None => whole.commit(&operation, note).await?,
        };
        match commit {
            Commit::Done { version } => {
                self.committed.push((whole, steps));
                Ok(Some(Outcome::new(action, Some(version), rows, meter)))
            }
            Commit::Lost => {
                self.unused.push(steps);
                Ok(None)
            }
        }
    }
}

/// The rows of the version that `staged` replaces, which the log gives without a read.
async fn replaced_rows(staged: &Staged) -> u64 {
    match staged.base() {
        // Another tool may have logged no counts, and a damaged file must not stop its replacement.
        Some(base) => base.files().live_rows().await.unwrap_or_default(),
        None => 0,
    }
}

/// Rows that an ordinary run takes from a trial's table would be wrong, and those it adds would be erased.
pub(super) fn only_a_trial(table: &TableName) -> Error {
    Error::Config(format!(
        "{table} was built under RunOptions::trial, and lacks its real rows; build it in an ordinary run first"
    ))
}

pub(super) async fn discard(steps: &[Step]) {
    for step in steps {
        step.write.staged.discard().await;
    }
}
