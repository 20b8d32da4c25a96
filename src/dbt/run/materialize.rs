//! Builds a node as its config says: with its hooks, a strategy from a macro, or as external files.

use std::sync::Arc;

use futures::future::BoxFuture;
use indicatif::HumanCount;

use super::Project;
use super::hooks::{HookRunner, Phase};
use crate::dbt::project::{Log, MacroStrategy, NodeId, Resource, StoredConfig};
use crate::dbt::template::{Relation, StrategyArguments};
use crate::engine::Script;
use crate::error::{Error, Result};
use crate::sql::quote;
use crate::{ColumnInfo, Model, ModelContext, Outcome, RunOptions, TableName};

/// Runs `model`, which gives the rows of a model, snapshot or seed.
pub(super) fn stored<'a>(
    project: &'a Project,
    id: NodeId,
    stored: &'a StoredConfig,
    model: Model,
    options: RunOptions,
    log: &'a Log,
) -> BoxFuture<'a, Result<Outcome>> {
    Box::pin(async move {
        let (hooks, model) = configured(project, id, stored, model, options.full_refresh, log)?;
        if !stored.keeps_rows() && hooks.node().resource != Resource::Snapshot && !options.trial {
            refuse_to_replace(&hooks).await?;
        }
        run(&hooks, model, options).await
    })
}

/// Applies all the node's settings to `model`. The hooks are returned separately.
pub(super) fn configured(
    project: &Project,
    id: NodeId,
    stored: &StoredConfig,
    model: Model,
    full_refresh: bool,
    log: &Log,
) -> Result<(Arc<HookRunner>, Model)> {
    let hooks = Arc::new(HookRunner {
        project: project.clone(),
        id,
        log: Arc::clone(log),
        full_refresh,
        may_increment: stored.is_incremental() && !full_refresh,
    });
    // As in dbt, files outside the lake take no index.
    let indexes = (hooks.node().config.get("indexes")).filter(|_| stored.external.is_none());
    let mut model = super::indexes::with_indexes(stored.configure(model), indexes)?;
    let node = hooks.node();
    if let Some(own) = node.hooks() {
        let texts = own.pre.iter().chain(&own.post);
        model.hook_texts = texts.map(|hook| hook.sql.clone()).collect();
    }
    if let Some(strategy) = &stored.in_macro {
        model = model.scripted(script(&hooks, strategy));
    }
    if let Some(external) = &stored.external {
        let rendering = hooks.rendering(&project.engine.connection(), false);
        let render = |text: &str| hooks.render(text, rendering.clone());
        model = model.export(external.export(table(&hooks)?, render)?);
    }
    Ok((hooks, model))
}

/// Builds a view, which only checks its SQL. As in dbt, `query` is rendered before any hook runs.
pub(super) fn view<'a>(
    project: &'a Project,
    id: NodeId,
    query: BoxFuture<'a, Result<String>>,
    trial: bool,
    log: &'a Log,
) -> BoxFuture<'a, Result<Outcome>> {
    Box::pin(async move {
        let hooks = Arc::new(HookRunner {
            project: project.clone(),
            id,
            log: Arc::clone(log),
            full_refresh: false,
            may_increment: false,
        });
        if !trial {
            refuse_to_replace(&hooks).await?;
        }
        let model = Model::sql(table(&hooks)?.clone(), query.await?).view();
        let options = RunOptions {
            trial,
            ..RunOptions::default()
        };
        run(&hooks, model, options).await
    })
}

/// Fails if `full_refresh=false` protects an incremental table that the node is about to replace.
async fn refuse_to_replace(hooks: &HookRunner) -> Result<()> {
    let (config, table) = (&hooks.node().config, table(hooks)?);
    if config.flag("full_refresh").map_err(Error::Config)? != Some(false) {
        return Ok(());
    }
    match hooks.project.engine.incremental_rows(table).await? {
        0 => Ok(()),
        rows => Err(Error::HistoryLoss {
            table: table.to_string(),
            rows: Some(rows),
            files: Vec::new(),
            message: format!(
                "{table} was built incrementally, and full_refresh=false protects its rows ({}), which another materialization would drop. \
             Nothing was written; set materialized='incremental' again, or give them up with full_refresh=true for one run",
                HumanCount(rows)
            ),
        }),
    }
}

fn table(hooks: &HookRunner) -> Result<&TableName> {
    let node = hooks.node();
    node.table()
        .ok_or_else(|| Error::Config(format!("{} has no table", node.unique_id)))
}

/// Hooks with `transaction: false` run first and last, each in its own commit.
async fn run(hooks: &Arc<HookRunner>, model: Model, options: RunOptions) -> Result<Outcome> {
    let engine = &hooks.project.engine;
    let connection = engine.connection().trial(options.trial);
    let has_any = |phase| !hooks.templates(phase, false).is_empty();
    let is_incremental = hooks.may_increment
        && (has_any(Phase::Before) || has_any(Phase::After))
        && engine.is_table(table(hooks)?).await?;
    let rendering = hooks.rendering(&connection, is_incremental);
    hooks
        .run(Phase::Before, false, &connection, rendering.clone())
        .await?;
    let mut model = hooks.attach(model);
    if let Some(warnings) = &hooks.project.warnings {
        model = warnings.guard(model);
    }
    let outcome = connection.run(&model, options).await?;
    hooks
        .run(Phase::After, false, &connection, rendering)
        .await?;
    Ok(outcome)
}

fn script(hooks: &Arc<HookRunner>, strategy: &MacroStrategy) -> Script {
    let (hooks, own) = (Arc::clone(hooks), strategy.clone());
    let statements = move |context: &ModelContext, batch: &str, columns: Vec<ColumnInfo>| {
        let arguments = StrategyArguments {
            target: Relation::of(context.name()),
            temp: Relation {
                identifier: batch.to_owned(),
                sql: quote(batch),
                ..Relation::default()
            },
            unique_key: own.unique_key.clone(),
            columns,
            predicates: own.predicates.clone(),
        };
        let rendering = hooks.rendering(&context.connection(), true);
        (hooks.project.manifest).strategy_sql(hooks.id, &own.macro_name, &arguments, rendering)
    };
    Script {
        name: strategy.name.clone(),
        origin: format!("the statements of the {} strategy", strategy.name),
        statements: Arc::new(statements),
    }
}
