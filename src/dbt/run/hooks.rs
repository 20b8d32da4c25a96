//! A node's `pre_hook`, `sql_header` and `post_hook`.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::Project;
use crate::dbt::project::{Hook, Log, Node, NodeId, RenderOptions};
use crate::error::{Error, Result};
use crate::{Connection, Model, ModelContext};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Before,
    After,
}

/// Renders and runs templates in one node's context.
#[derive(Clone)]
pub(super) struct HookRunner {
    pub project: Project,
    pub id: NodeId,
    pub log: Log,
    pub full_refresh: bool,
    /// Whether `is_incremental()` is true once the table exists.
    pub may_increment: bool,
}

impl HookRunner {
    pub fn node(&self) -> &Node {
        &self.project.manifest.graph.nodes[self.id]
    }

    pub fn rendering(&self, connection: &Connection, is_incremental: bool) -> RenderOptions {
        RenderOptions {
            is_incremental: is_incremental && self.may_increment,
            full_refresh: self.full_refresh,
            ..self.project.rendering(connection, &self.log)
        }
    }

    pub fn render(&self, text: &str, rendering: RenderOptions) -> Result<String> {
        (self.project.manifest).render(Some(self.id), &self.node().path, text, rendering)
    }

    /// The templates of one phase that run inside the transaction, or outside it, each with its name.
    pub fn templates(&self, phase: Phase, inside: bool) -> Vec<(String, &str)> {
        let (name, hooks): (_, &[Hook]) = match (self.node().hooks(), phase) {
            (Some(hooks), Phase::Before) => ("pre_hook", &hooks.pre),
            (Some(hooks), Phase::After) => ("post_hook", &hooks.post),
            (None, _) => ("", &[]),
        };
        let hooks = hooks
            .iter()
            .zip(1..)
            .filter(|(hook, _)| hook.transaction == inside);
        let hooks = hooks.map(|(hook, number)| (format!("{name} {number}"), hook.sql.as_str()));
        let header = self
            .node()
            .config
            .get("sql_header")
            .and_then(|it| it.as_str());
        let header = header.filter(|_| inside && phase == Phase::Before);
        hooks
            .chain(header.map(|sql| ("sql_header".to_owned(), sql)))
            .collect()
    }

    /// Adds the hooks that run inside the model's transaction to `model`.
    pub fn attach(self: &Arc<Self>, mut model: Model) -> Model {
        for phase in [Phase::Before, Phase::After] {
            if self.templates(phase, true).is_empty() {
                continue;
            }
            let hooks = Arc::clone(self);
            let hook = move |context: ModelContext| {
                let hooks = Arc::clone(&hooks);
                async move {
                    let connection = context.connection();
                    let rendering = RenderOptions {
                        batch: context.batch().cloned(),
                        ..hooks.rendering(&connection, context.is_incremental())
                    };
                    hooks.run(phase, true, &connection, rendering).await
                }
            };
            model = match phase {
                Phase::Before => model.pre_hook(hook),
                Phase::After => model.post_hook(hook),
            };
        }
        model
    }

    /// Runs the hooks in order. Each is rendered only after the previous ones have run.
    pub fn run<'a>(
        &'a self,
        phase: Phase,
        inside: bool,
        connection: &'a Connection,
        rendering: RenderOptions,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            for (mut origin, template) in self.templates(phase, inside) {
                if phase == Phase::After && !inside {
                    origin.push_str(", after the model had committed");
                }
                let within = |cause: Error| cause.within(origin.clone());
                let sql = self.render(template, rendering.clone()).map_err(within)?;
                // After the commit, it is too late for `--warn-error` to stop anything.
                if inside || phase == Phase::Before {
                    self.project.check_warnings()?;
                }
                let executed = connection.execute(&sql).await.map_err(within)?;
                if let Some(warnings) = &self.project.warnings {
                    warnings.extend(executed.warnings);
                }
            }
            Ok(())
        })
    }
}
