//! Renders the templates of a linked project: nodes, hooks and single macros.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value as Json;

use super::Manifest;
use super::materialization::Materialization;
use super::node::{Node, NodeId, NodeKind};
use super::warning::{Warn, Warning};
use crate::Connection;
use crate::dbt::template::{
    Dependency, Host, Map, ModelScope, Overrides, Probe, Relation, RelationType, Scope,
    StrategyArguments,
};
use crate::error::{Error, Result};
use crate::phase::Phase;
use crate::sql::quote;
use crate::strategy::Batch;

/// Receives what a template logs.
pub(crate) type Log = Arc<dyn Fn(String) + Send + Sync>;

/// Takes a referenced node and the SQL that reads it, and may return other SQL to read instead.
pub(crate) type Substitute =
    Arc<dyn Fn(NodeId, &str) -> Result<Option<String>, String> + Send + Sync>;

/// The run-time inputs of one render.
#[derive(Clone, Default)]
pub(crate) struct RenderOptions {
    pub(crate) is_incremental: bool,
    pub(crate) full_refresh: bool,
    pub(crate) batch: Option<Batch>,
    pub(crate) log: Option<Log>,
    /// Receives `exceptions.warn`, and the warnings of the template's queries.
    pub(crate) warn: Option<Warn>,
    /// Runs the queries of `run_query` and `adapter`.
    pub(crate) connection: Option<Connection>,
    /// Extra Jinja globals, such as `flags` and `results`.
    pub(crate) globals: Arc<Map>,
    /// A unit test's `overrides`.
    pub(crate) overrides: Option<Arc<Overrides>>,
    /// Called for each `ref` and `source`. `.render()` bypasses it, except in a unit test, where it also replaces
    /// `this`.
    pub(crate) substitute: Option<Substitute>,
    /// Freezes the time and the invocation id. Comparing with a normal render shows what depends on them.
    pub(crate) freezes_clock: bool,
    /// Records the vars and environment variables that are read, and can replace their values.
    pub(crate) probe: Option<Arc<Probe>>,
}

/// A node's query.
pub(crate) struct Compiled {
    pub(crate) sql: String,
    /// The placeholder names in `sql`, which the caller must bind to each input's rows for the batch.
    pub(crate) inputs: Vec<BatchInput>,
}

/// A `ref` or `source` with an `event_time`, which a microbatch model reads one batch at a time.
pub(crate) struct BatchInput {
    pub(crate) name: String,
    /// Selects all of its rows.
    pub(crate) query: String,
    pub(crate) event_time: String,
}

/// Why a template is rendered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// For the node's query.
    Build,
    /// For the query of a view that is being read. Statements that write are skipped, since they ran when it was built.
    Read,
    /// For the text of its logic. As in parsing, `execute` is false and no query runs.
    Outline,
    /// For a hook or a macro, which may `ref` any node, and whose inputs are not filtered to a batch.
    HookOrMacro,
}

impl Manifest {
    /// Renders a node's query.
    pub(crate) fn compile(
        self: &Arc<Self>,
        id: NodeId,
        rendering: RenderOptions,
    ) -> Result<Compiled> {
        self.compile_to(Purpose::Build, id, rendering)
    }

    pub(super) fn compile_to(
        self: &Arc<Self>,
        purpose: Purpose,
        id: NodeId,
        rendering: RenderOptions,
    ) -> Result<Compiled> {
        let node = &self.graph.nodes[id];
        if let Some(fault) = &node.fault {
            return Err(Error::Config(fault.clone()));
        }
        if let Some(source) = node.source() {
            let relation = source.relation.as_ref();
            let relation = relation.map_err(|cause| Error::Config(cause.clone()))?;
            return Ok(Compiled {
                sql: relation.select_all(),
                inputs: Vec::new(),
            });
        }
        let (scope, resolver) = self.scope_for(purpose, Some(id), rendering)?;
        let sql =
            Phase::Compile.time_call(|| self.templates.render(&node.path, &node.code, &scope))?;
        let mut inputs = std::mem::take(&mut *resolver.inputs.lock());
        // An input that is only read through `.render()` is not filtered to the batch.
        inputs.retain(|input| sql.contains(&quote(&input.name)));
        Ok(Compiled { sql, inputs })
    }

    /// Renders `text` from `file`, in the context of the node `id` or else of the project.
    pub(crate) fn render(
        self: &Arc<Self>,
        id: Option<NodeId>,
        file: &str,
        text: &str,
        rendering: RenderOptions,
    ) -> Result<String> {
        let (scope, _) = self.scope_for(Purpose::HookOrMacro, id, rendering)?;
        Ok(Phase::Compile.time_call(|| self.templates.render_setting(file, text, &scope))?)
    }

    /// Calls `name` or `package.name`, and gives its result as text.
    pub(crate) fn run_macro(
        self: &Arc<Self>,
        name: &str,
        kwargs: &Map,
        rendering: RenderOptions,
    ) -> Result<String> {
        let (scope, _) = self.scope_for(Purpose::HookOrMacro, None, rendering)?;
        Ok(self.templates.run_operation(name, kwargs, &scope)?)
    }

    /// The statements that a `get_incremental_<name>_sql` macro gives for a model.
    pub(crate) fn strategy_sql(
        self: &Arc<Self>,
        id: NodeId,
        name: &str,
        arguments: &StrategyArguments,
        rendering: RenderOptions,
    ) -> Result<String> {
        let (scope, _) = self.scope_for(Purpose::HookOrMacro, Some(id), rendering)?;
        Ok(Phase::Compile.time_call(|| self.templates.call_strategy(name, arguments, &scope))?)
    }

    fn scope_for(
        self: &Arc<Self>,
        purpose: Purpose,
        id: Option<NodeId>,
        rendering: RenderOptions,
    ) -> Result<(Scope, Arc<GraphHost>)> {
        let node = id.map(|id| &self.graph.nodes[id]);
        let resolver = Arc::new(GraphHost {
            manifest: Arc::clone(self),
            id,
            purpose,
            rendering,
            inputs: Mutex::default(),
        });
        let rendering = &resolver.rendering;
        let materialization = node.and_then(Node::model).map(|it| &it.materialization);
        let mut scope = self.scope_of(resolver.package()).clone();
        if let (Some(id), Purpose::Read | Purpose::Outline) = (id, purpose) {
            scope = scope.with_more_vars(self.kept_vars(id)?);
        }
        if rendering.freezes_clock {
            scope = scope.with_frozen_clock();
        }
        let scope = scope
            .with_run(Arc::clone(&rendering.globals), rendering.overrides.clone())
            .with_probe(rendering.probe.clone())
            .with_model(ModelScope {
                this: resolver.this().map_err(Error::Config)?,
                has_batches: matches!(
                    materialization,
                    Some(Ok(Materialization::Stored(stored))) if stored.is_microbatch()
                ),
                batch: rendering.batch.clone(),
                execute: purpose != Purpose::Outline,
                is_incremental: rendering.is_incremental,
                full_refresh: rendering.full_refresh,
                host: resolver.clone(),
            });
        Ok((scope, resolver))
    }
}

/// A model, snapshot, seed, test or source as templates see it.
fn relation_of(node: &Node, quoting: &Map) -> Option<Result<Relation, String>> {
    if let NodeKind::Source(source) = &node.kind {
        return Some(source.relation.clone());
    }
    Some(Ok(Relation {
        // As in dbt, only `adapter.get_relation` tells a table from a view.
        kind: node.is_ephemeral().then_some(RelationType::Cte),
        ..Relation::of(node.table()?).quoted_as(quoting)
    }))
}

/// Answers a template's questions from the linked graph.
struct GraphHost {
    manifest: Arc<Manifest>,
    id: Option<NodeId>,
    purpose: Purpose,
    rendering: RenderOptions,
    inputs: Mutex<Vec<BatchInput>>,
}

impl GraphHost {
    fn node(&self) -> Option<&Node> {
        Some(&self.manifest.graph.nodes[self.id?])
    }

    fn package(&self) -> &str {
        self.node()
            .map_or(&self.manifest.name, |node| &node.package)
    }

    fn this(&self) -> Result<Option<Relation>, String> {
        let this = (self.node()).and_then(|node| relation_of(node, &self.manifest.quoting));
        let (Some(id), Some(this)) = (self.id, this) else {
            return Ok(None);
        };
        match self.rendering.overrides {
            Some(_) => self.substituted(id, this?).map(Some),
            None => this.map(Some),
        }
    }

    fn substituted(&self, id: NodeId, mut relation: Relation) -> Result<Relation, String> {
        if let Some(substitute) = &self.rendering.substitute
            && let Some(sql) = substitute(id, &relation.sql)?
        {
            match self.rendering.overrides {
                Some(_) => relation.sql = sql,
                None => relation.filtered_sql = Some(sql),
            }
        }
        Ok(relation)
    }

    /// The placeholder for the batch's rows of `input`. `None` outside a batch, or if the input has no `event_time`.
    fn batch_sql(&self, input: &Node, relation: &Relation) -> Result<Option<String>, String> {
        if self.rendering.batch.is_none() || self.purpose != Purpose::Build {
            return Ok(None);
        }
        let event_time = input.config.text("event_time");
        let Some(event_time) = event_time.map_err(|cause| format!("{}: {cause}", input.path))?
        else {
            return Ok(None);
        };
        // The suffix avoids a clash with the model's own CTEs.
        let name = match input.source() {
            Some(source) => format!("{}.{} (batch)", source.source_name, input.name),
            None => format!("{} (batch)", input.name),
        };
        let (sql, mut inputs) = (quote(&name), self.inputs.lock());
        if inputs.iter().all(|known| known.name != name) {
            inputs.push(BatchInput {
                name,
                query: format!("select * from {relation}"),
                event_time,
            });
        }
        Ok(Some(sql))
    }

    /// A node's query may only `ref` nodes that parsing found, since only those are built before it.
    fn check_order(&self, input: NodeId) -> Result<(), String> {
        let Some(node) = self.node().filter(|_| self.purpose != Purpose::HookOrMacro) else {
            return Ok(());
        };
        let other = &self.manifest.graph.nodes[input];
        if self.id == Some(input) {
            return Err("a model reads its own table as {{ this }}, not through ref()".to_owned());
        }
        if other.source().is_some()
            || matches!(node.kind, NodeKind::Operation(_))
            || node.parents.contains(&input)
        {
            return Ok(());
        }
        Err(format!(
            "ref('{0}') is inside a condition, so the run cannot know to build it first; \
             add this line at the top: -- depends_on: {{{{ ref('{0}') }}}}",
            other.name
        ))
    }
}

impl Host for GraphHost {
    fn relation(&self, dependency: Dependency) -> Result<Relation, String> {
        let graph = &self.manifest.graph;
        let id = graph.resolve(&dependency, self.package())?;
        self.check_order(id)?;
        let input = &graph.nodes[id];
        let relation = relation_of(input, &self.manifest.quoting)
            .ok_or_else(|| format!("`{}` has no rows", input.name))?;
        let mut relation = self.substituted(id, relation?)?;
        if let Some(sql) = self.batch_sql(input, &relation)? {
            relation.filtered_sql = Some(sql);
        }
        Ok(relation)
    }

    fn setting(&self, key: &str) -> Option<Json> {
        self.node()?.config.get(key).cloned()
    }

    fn log(&self, message: String) {
        if let Some(log) = &self.rendering.log {
            log(message);
        }
    }

    fn warn(&self, message: String) {
        (self.rendering.warn.iter()).for_each(|warn| warn(Warning::new(Warning::JINJA, &message)));
    }

    fn warn_of_query(&self, warning: Warning) {
        (self.rendering.warn.iter()).for_each(|warn| warn(warning.clone()));
    }

    fn model(&self) -> Json {
        self.id.map_or(Json::Null, |id| self.manifest.node_json(id))
    }

    fn graph(&self) -> Json {
        self.manifest.graph_json()
    }

    fn connection(&self) -> Option<Connection> {
        self.rendering.connection.clone()
    }

    fn may_write(&self) -> bool {
        self.purpose != Purpose::Read
    }

    fn unbatched(&self, sql: &str) -> String {
        let inputs = self.inputs.lock();
        inputs.iter().fold(sql.to_owned(), |sql, input| {
            let Some(batch) = &self.rendering.batch else {
                return sql;
            };
            let (rows, time) = (&input.query, &input.event_time);
            let [start, end] = [batch.start(), batch.end()].map(|it| it.format("%F %T%:z"));
            let filtered = format!("({rows} where {time} >= '{start}' and {time} < '{end}')");
            sql.replace(&quote(&input.name), &filtered)
        })
    }
}
