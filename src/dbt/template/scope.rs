//! What a template is rendered with: vars, the target and, for a node, the project.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde_json::Value as Json;

use super::{Map, Relation};
use crate::Connection;
use crate::strategy::Batch;

/// A call of `ref` or `source`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Dependency {
    Model {
        package: Option<String>,
        name: String,
        version: Option<String>,
    },
    Source {
        source: String,
        table: String,
    },
}

impl Dependency {
    /// `ref(name, version=...)`, in any package.
    pub(crate) fn model(name: &str, version: Option<&str>) -> Self {
        Self::Model {
            package: None,
            name: name.to_owned(),
            version: version.map(str::to_owned),
        }
    }

    /// The name of the model, or of the source's table.
    pub(crate) fn name(&self) -> &str {
        let (Self::Model { name, .. } | Self::Source { table: name, .. }) = self;
        name
    }
}

/// The callbacks through which a node's template reaches the project. Errors are messages for the user.
pub(crate) trait Host: Send + Sync {
    /// What `ref` or `source` gives.
    fn relation(&self, dependency: Dependency) -> Result<Relation, String>;
    /// `config.get(key)`.
    fn setting(&self, key: &str) -> Option<Json>;
    /// `config(...)`, while parsing.
    fn configure(&self, _settings: Map) {}
    /// Called while parsing when a var has no value and no default. It then reads as none.
    fn missing_var(&self, _message: String) {}
    /// Called for each macro that the template calls directly.
    fn called(&self, _package: &str, _name: &str) {}
    /// `log(message, info=true)` or `print(message)`.
    fn log(&self, _message: String) {}
    /// `exceptions.warn(message)`.
    fn warn(&self, _message: String) {}
    /// The engine's warning about a statement that the template ran.
    fn warn_of_query(&self, _warning: crate::Warning) {}
    /// `model`: the node, or as much as is known of it. Asked for only on use.
    fn model(&self) -> Json {
        Json::Null
    }
    /// `graph`. Asked for only on use, once for all templates, and never while parsing.
    fn graph(&self) -> Json {
        Json::Null
    }
    /// Answers `run_query` and `adapter`.
    fn connection(&self) -> Option<Connection> {
        None
    }
    /// If false, statements that would change the lake are skipped.
    fn may_write(&self) -> bool {
        true
    }
    /// Replaces the batch placeholders in `sql` with subqueries, since only the model's own query can resolve them.
    fn unbatched(&self, sql: &str) -> String {
        sql.to_owned()
    }
}

/// The part of a scope that only nodes, hooks and operations have.
#[derive(Clone)]
pub(crate) struct ModelScope {
    pub(crate) host: Arc<dyn Host>,
    pub(crate) this: Option<Relation>,
    /// Whether the model runs in batches, or may turn out to.
    pub(crate) has_batches: bool,
    pub(crate) batch: Option<Batch>,
    /// False while the project is parsed for configs and dependencies.
    pub(crate) execute: bool,
    pub(crate) is_incremental: bool,
    /// Whether the run was started with `--full-refresh`.
    pub(crate) full_refresh: bool,
}

/// A unit test's `overrides`.
#[derive(Debug, Clone, Default)]
pub(crate) struct Overrides {
    /// What each macro returns, by `name` or `package.name`.
    pub(crate) macros: Map,
    pub(crate) vars: Map,
    pub(crate) env_vars: Map,
}

/// What `var` or `env_var` reads.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Variable {
    Var(String),
    Env(String),
}

/// Records which variables a template reads, and can replace their values.
#[derive(Debug, Default)]
pub(crate) struct Probe {
    /// Replacement values. `None` makes the variable unset.
    pub(crate) stand_ins: BTreeMap<Variable, Option<Json>>,
    /// The real values that the template has read.
    pub(crate) read: Mutex<BTreeMap<Variable, Json>>,
}

/// What `env_var` may read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(crate) enum EnvAccess {
    /// Anything but `DBT_ENV_SECRET*`, since the result may be printed or stored.
    #[default]
    Public,
    /// Anything: the chosen target of a profile.
    Secrets,
    /// Anything, and an unset variable reads as `${NAME}`: the other targets of a profile.
    Optional,
}

/// The values that a template is rendered with. Cheap to clone.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    globals: Arc<HashMap<String, Json>>,
    /// The globals of one command, which override the others.
    run_globals: Option<Arc<Map>>,
    pub(super) started_at: Option<DateTime<Utc>>,
    pub(super) frozen_clock: Option<DateTime<Utc>>,
    /// `None` means the root project.
    pub(super) package: Option<Arc<str>>,
    pub(super) vars: Arc<Map>,
    pub(super) env: EnvAccess,
    pub(super) overrides: Option<Arc<Overrides>>,
    pub(super) model: Option<ModelScope>,
    probe: Option<Arc<Probe>>,
}

impl Scope {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn with_global(mut self, name: &str, value: &Json) -> Self {
        Arc::make_mut(&mut self.globals).insert(name.to_owned(), value.clone());
        self
    }

    pub(crate) fn with_invocation(mut self, id: &str, started_at: DateTime<Utc>) -> Self {
        self.started_at = Some(started_at);
        self.with_global("invocation_id", &id.into())
    }

    /// Freezes the time and the invocation id, at values that no real run has.
    pub(crate) fn with_frozen_clock(mut self) -> Self {
        // 2001-02-03 04:05:06.789012: each field is distinct, and dates before it are still valid.
        let time = DateTime::from_timestamp(981_173_106, 789_012_000).unwrap_or_default();
        self.frozen_clock = Some(time);
        self.with_invocation(&uuid::Uuid::nil().to_string(), time)
    }

    pub(crate) fn with_package(mut self, package: &str) -> Self {
        self.package = Some(package.into());
        self
    }

    /// The project or package whose templates it is for, once that is set.
    pub(crate) fn package(&self) -> &str {
        self.package.as_deref().unwrap_or_default()
    }

    pub(crate) fn with_vars(mut self, vars: Map) -> Self {
        self.vars = Arc::new(vars);
        self
    }

    /// Adds `vars`, overriding those of the same names.
    pub(crate) fn with_more_vars(mut self, vars: Map) -> Self {
        if !vars.is_empty() {
            Arc::make_mut(&mut self.vars).extend(vars);
        }
        self
    }

    pub(crate) fn with_env(mut self, env: EnvAccess) -> Self {
        self.env = env;
        self
    }

    pub(crate) fn with_run(mut self, globals: Arc<Map>, overrides: Option<Arc<Overrides>>) -> Self {
        (self.run_globals, self.overrides) = (Some(globals), overrides);
        self
    }

    pub(crate) fn with_model(mut self, model: ModelScope) -> Self {
        self.model = Some(model);
        self
    }

    pub(crate) fn with_probe(mut self, probe: Option<Arc<Probe>>) -> Self {
        self.probe = probe;
        self
    }

    /// The value that templates see for the variable `kind(name)`: the probe's replacement, or else `real`.
    pub(super) fn probed<'a>(
        &'a self,
        kind: fn(String) -> Variable,
        name: &str,
        real: Option<&'a Json>,
    ) -> Option<&'a Json> {
        let Some(probe) = &self.probe else {
            return real;
        };
        let variable = kind(name.to_owned());
        if let Some(stand_in) = probe.stand_ins.get(&variable) {
            return stand_in.as_ref();
        }
        probe.read.lock().insert(variable, real?.clone());
        real
    }

    pub(super) fn global(&self, name: &str) -> Option<&Json> {
        let of_run = self.run_globals.as_ref().and_then(|it| it.get(name));
        of_run.or_else(|| self.globals.get(name))
    }

    /// Whether this is the render that collects a node's configs and dependencies.
    pub(super) fn is_parsing(&self) -> bool {
        self.model.as_ref().is_some_and(|model| !model.execute)
    }
}
