//! Configures an engine: its session, and the data and functions that SQL can name.

use std::path::PathBuf;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::MemTable;
use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{AggregateUDF, LogicalPlan, LogicalPlanBuilder, ScalarUDF};
use datafusion::optimizer::OptimizerRule;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::prelude::{DataFrame, SessionContext};

use super::Engine;
use crate::catalog::Definitions;
use crate::error::{Error, Result};
use crate::exec::memory::Memory;
use crate::sql;

/// Settings, or groups of them, that the SQL dialect relies on.
const FIXED_SETTINGS: [&str; 4] = [
    "datafusion.sql_parser.",
    "datafusion.execution.time_zone",
    "datafusion.execution.enable_ansi_mode",
    "datafusion.execution.skip_physical_aggregate_schema_check",
];

impl Engine {
    /// Sets the database and schema of names that give none.
    pub fn with_defaults(mut self, database: &str, schema: &str) -> Self {
        self.catalog.defaults = (database.into(), schema.into());
        self
    }

    /// Sets the folder at which relative file paths in SQL start, instead of the current one.
    pub fn with_base_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.catalog.base_dir = folder.into();
        self
    }

    /// Holds this engine to the limit of `memory`, instead of [the process's](Memory::of_process).
    /// Functions that are registered later are not shared with earlier clones.
    pub fn with_memory(self, memory: &Memory) -> Self {
        self.with_session(|session| memory.configure_session(session))
    }

    /// Sets one of [DataFusion's settings](https://datafusion.apache.org/user-guide/configs.html),
    /// such as `datafusion.execution.batch_size`. Those that would change what SQL means are refused.
    ///
    /// [`with_memory`](Self::with_memory) sets `target_partitions`, so call that first.
    pub fn with_setting(self, key: &str, value: &str) -> Result<Self> {
        if FIXED_SETTINGS.iter().any(|fixed| key.starts_with(fixed)) {
            return Err(Error::Config(format!(
                "{key} cannot be set, since the meaning of accrete's SQL depends on it"
            )));
        }
        let mut config = self.session.copied_config();
        let set = config.options_mut().set(key, value);
        set.map_err(|cause| Error::Config(format!("{key}: {}", Error::from(cause))))?;
        Ok(self.with_session(|session| {
            session.with_config(config.with_create_default_catalog_and_schema(false))
        }))
    }

    /// Adds a logical optimizer rule, after DataFusion's and accrete's.
    pub fn with_optimizer_rule(self, rule: Arc<dyn OptimizerRule + Send + Sync>) -> Self {
        self.with_session(|session| session.with_optimizer_rule(rule))
    }

    /// Adds a physical optimizer rule. It runs after the others, and before joins, sorts and windows
    /// are wrapped to keep within the memory limit.
    pub fn with_physical_optimizer_rule(
        self,
        rule: Arc<dyn PhysicalOptimizerRule + Send + Sync>,
    ) -> Self {
        let mut rules = self.session.state().physical_optimizers().to_vec();
        rules.insert(rules.len().saturating_sub(1), rule);
        self.with_session(|session| session.with_physical_optimizer_rules(rules))
    }

    /// The engine on a changed copy of its session, which earlier clones do not share.
    fn with_session(self, change: impl FnOnce(SessionStateBuilder) -> SessionStateBuilder) -> Self {
        let session = change(SessionStateBuilder::new_from_existing(self.session.state()));
        Self {
            session: SessionContext::new_with_state(session.build()),
            ..self
        }
    }

    /// Adds views and aliases, such as those of a project.
    pub fn with_definitions(mut self, definitions: Arc<dyn Definitions>) -> Self {
        self.catalog.definitions = Some(definitions);
        self
    }

    /// Sets the clock behind `now()`, snapshots' times and the current batch.
    pub fn with_clock(self, clock: impl Fn() -> DateTime<Utc> + Send + Sync + 'static) -> Self {
        Self {
            clock: Arc::new(clock),
            ..self
        }
    }

    /// Makes a function available to SQL.
    pub fn register_udf(&self, function: ScalarUDF) {
        self.note_function(function.name(), function.aliases());
        self.session.register_udf(function);
    }

    /// Makes an aggregate function available to SQL.
    pub fn register_udaf(&self, function: AggregateUDF) {
        self.note_function(function.name(), function.aliases());
        self.session.register_udaf(function);
    }

    fn note_function(&self, name: &str, aliases: &[String]) {
        let names = aliases.iter().map(String::as_str).chain([name]);
        (self.catalog.functions.write()).extend(names.map(str::to_lowercase));
    }

    /// Makes Arrow data available under `name`, in place of any earlier. For no rows, give one empty batch.
    pub fn register_batches(&self, name: &str, batches: Vec<RecordBatch>) -> Result<()> {
        self.register(name, sql::json_as_text(Self::scan_of(name, batches)?)?);
        Ok(())
    }

    /// Like [`register_batches`](Self::register_batches), for rows whose `LargeUtf8` is JSON.
    pub(crate) fn register_with_json(&self, name: &str, rows: RecordBatch) -> Result<()> {
        self.register(name, Self::scan_of(name, vec![rows])?);
        Ok(())
    }

    fn scan_of(name: &str, batches: Vec<RecordBatch>) -> Result<LogicalPlan> {
        let no_schema = || {
            Error::Config(format!(
                "{name} has no batch to take its columns from; give an empty one"
            ))
        };
        let table = MemTable::try_new(
            batches.first().ok_or_else(no_schema)?.schema(),
            vec![batches],
        )?;
        let scan = LogicalPlanBuilder::scan(
            TableReference::bare(name),
            provider_as_source(Arc::new(table)),
            None,
        )?;
        Ok(scan.build()?)
    }

    /// Makes a `DataFrame` available under `name`. It runs each time that it is read.
    pub fn register_dataframe(&self, name: &str, rows: DataFrame) {
        let rows = rows.into_unoptimized_plan();
        // A plan that cannot be projected fails with its own error when it is read.
        self.register(name, sql::json_as_text(rows.clone()).unwrap_or(rows));
    }

    fn register(&self, name: &str, plan: LogicalPlan) {
        self.catalog
            .registered
            .write()
            .insert(name.to_lowercase(), plan);
    }
}
