//! Pre-hooks, checks and post-hooks, which commit together with the model's own change.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::prelude::DataFrame;
use futures::future::BoxFuture;

use super::ModelContext;
use super::attempt::Attempt;
use super::transaction::{StagedWrite, Step};
use crate::error::Result;
use crate::phase;
use crate::strategy::Batch;
use crate::table::TableVersion;

pub(super) type Hook = dyn Fn(ModelContext) -> BoxFuture<'static, Result<()>> + Send + Sync;
pub(super) type Check =
    dyn Fn(ModelContext, DataFrame) -> BoxFuture<'static, Result<()>> + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Hooks {
    pub pre: Vec<Arc<Hook>>,
    pub checks: Vec<Arc<Check>>,
    pub post: Vec<Arc<Hook>>,
    pub gates: Vec<Arc<Hook>>,
}

/// Where one commit lies in its run, of which a microbatch model makes several.
#[derive(Clone, Default)]
pub(super) struct Place {
    pub is_first: bool,
    pub is_last: bool,
    /// False for a full refresh.
    pub increments: bool,
    pub batch: Option<Batch>,
}

impl Place {
    /// That of a run with one commit.
    pub fn whole_run(increments: bool, batch: Option<Batch>) -> Self {
        Self {
            is_first: true,
            is_last: true,
            increments,
            batch,
        }
    }
}

impl Attempt {
    /// Stages `change` between the model's hooks. It gives `None` if it has added its own steps, or has none.
    pub fn between_hooks<'a>(
        self,
        place: Place,
        change: BoxFuture<'a, Result<Option<StagedWrite>>>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let Hooks {
                pre,
                checks,
                post,
                gates,
            } = &self.model.hooks;
            // A dry run publishes nothing, so it needs no tests.
            let (checks, gates) = match self.transaction.is_dry {
                true => (&[][..], &[][..]),
                false => (&checks[..], &gates[..]),
            };
            let pre = if place.is_first { &pre[..] } else { &[] };
            let post = if place.is_last { &post[..] } else { &[] };
            // As in dbt, a post-hook of a first build is still told that there was no table.
            let stored = self.table().await?.filter(|_| place.increments);
            let mut context = self.context(stored);
            context.batch = place.batch;
            let before = self.scope.version(&self.name).await?;
            for hook in pre {
                phase::step("pre-hook", hook(context.clone())).await?;
            }
            let change = match change.await {
                Ok(change) => change,
                Err(error) => return Err(self.blame_first_values(error).await),
            };
            if let Some(write) = change {
                let step = self.step(write);
                if checks.is_empty() && post.is_empty() && gates.is_empty() {
                    return self.transaction.add_checked(&self.scope, step).await;
                }
                self.transaction.advance(&self.scope, step).await?;
            }
            self.check_changes(checks, before).await?;
            let checked = self.scope.version(&self.name).await?;
            for hook in post {
                phase::step("post-hook", hook(context.clone())).await?;
            }
            let last = self.scope.version(&self.name).await?;
            let number = |it: &Option<Arc<TableVersion>>| it.as_ref().map(|it| it.number());
            if number(&last) != number(&checked) {
                self.check_changes(checks, checked).await?;
            }
            for gate in gates {
                phase::step("tests", gate(context.clone())).await?;
            }
            Ok(())
        })
    }

    /// Runs `checks` on the staged table, and on the rows of the files that `before` lacks.
    async fn check_changes(
        &self,
        checks: &[Arc<Check>],
        before: Option<Arc<TableVersion>>,
    ) -> Result<()> {
        if !checks.is_empty()
            && let Some(after) = self.table().await?
        {
            let written = provider_as_source(Arc::new(after.files_since(before.as_deref())));
            let name = TableReference::bare(format!("{} (new)", self.name));
            let written = LogicalPlanBuilder::scan(name, written, None)?.build()?;
            let context = self.context(Some(after));
            for check in checks {
                let checking = check(context.clone(), context.frame(written.clone()));
                phase::step("constraints", checking).await?;
            }
        }
        Ok(())
    }

    /// `stored` is the table that the run adds to.
    pub async fn run_pre_hooks(&self, stored: Option<Arc<TableVersion>>) -> Result<()> {
        for hook in &self.model.hooks.pre {
            hook(self.context(stored.clone())).await?;
        }
        Ok(())
    }

    /// Gives `work` the lake as the pre-hooks leave it, and then rolls back what they changed.
    pub async fn after_dry_hooks<T>(
        &self,
        work: impl for<'a> FnOnce(&'a Self) -> BoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let dry = self.within(self.scope.frozen(), self.transaction.dry());
        let done = async {
            let stored = dry.table().await?.filter(|_| !self.model.is_table());
            dry.run_pre_hooks(stored).await?;
            work(&dry).await
        };
        let done = done.await;
        super::commit::discard(&dry.transaction.end()).await;
        done
    }

    /// The model's own change as a step.
    pub fn step(&self, write: StagedWrite) -> Step {
        Step {
            table: self.name.clone(),
            write,
            origin: None,
        }
    }
}
