//! Resolves the global names of a dbt template. Values are built on first use.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use serde_json::Value as Json;

use super::adapter::{self, Adapter};
use super::config::{self, ConfigObject};
use super::functions;
use super::namespace::MacroNamespace;
use crate::dbt::template::jinja::{self, Closure, Globals};
use crate::dbt::template::macros::DBT;
use crate::dbt::template::python::datetime::{self, Moment};
use crate::dbt::template::python::{self, Entries, Name, Result, Value, fail, function};
use crate::dbt::template::{DBT_VERSION, Host, Macro, Macros, Scope, did_you_mean};

/// The names that only a node, hook or operation has, and those that any template has.
const NODE_NAMES: &str = "ref source config this model graph";
const NAMES: &str = "adapter api builtins context database dbt_version exceptions execute flags \
    invocation_id is_incremental modules project_name run_started_at schema selected_resources target";

/// The context of one render. Cheap to clone.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

pub struct Shared {
    pub(super) scope: Scope,
    pub(super) macros: Arc<Macros>,
    graph: Arc<OnceLock<Value>>,
    model: OnceLock<Value>,
    /// What `statement` has stored for `load_result`.
    pub(super) results: Entries,
}

impl Deref for Context {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Context {
    pub fn new(scope: Scope, macros: Arc<Macros>, graph: Arc<OnceLock<Value>>) -> Self {
        Self(Arc::new(Shared {
            scope,
            macros,
            graph,
            model: OnceLock::new(),
            results: Entries::default(),
        }))
    }

    /// The package of the node that is rendered.
    pub(super) fn package(&self) -> &str {
        self.scope.package.as_deref().unwrap_or(self.macros.root())
    }

    pub(super) fn host(&self) -> Option<&Arc<dyn Host>> {
        Some(&self.scope.model.as_ref()?.host)
    }

    pub(super) fn is_executing(&self) -> bool {
        self.scope.model.as_ref().is_some_and(|model| model.execute)
    }

    /// A unit test's override for a macro.
    fn overridden(&self, package: &str, name: &str) -> Option<Value> {
        let fixed = &self.scope.overrides.as_ref()?.macros;
        let is_plain = [DBT, self.package(), self.macros.root()].contains(&package);
        let plain = fixed.get(name).filter(|_| is_plain);
        fixed
            .get(&format!("{package}.{name}"))
            .or(plain)
            .map(Value::from)
    }

    /// A macro as a callable value, without dispatch. It is parsed on first use.
    pub fn macro_value(&self, found: &Macro) -> Value {
        self.closure(found, None)
    }

    fn closure(&self, found: &Macro, stand_in: Option<&Macro>) -> Value {
        if let Some(result) = self.overridden(&found.package, &found.name) {
            return function(move |_, _| Ok(result.clone()));
        }
        match found.definition() {
            Ok(definition) => {
                let stand_in = stand_in.map(|it| self.macro_value(it));
                Value::object(Closure::new(found.source.clone(), definition, stand_in))
            }
            // A syntax error in a macro is raised only when the macro is called.
            Err(_) => {
                let (context, package, name) =
                    (self.clone(), found.package.clone(), found.name.clone());
                function(move |_, _| {
                    let found = context.macros.get(&package, &name);
                    found
                        .map(Macro::definition)
                        .transpose()
                        .map(|_| Value::None)
                })
            }
        }
    }

    /// `package.name`. A built-in macro dispatches to the user's override, such as `duckdb__<name>`, as dbt's own do.
    pub(super) fn member(&self, package: &str, name: &str) -> Option<Value> {
        let found = self.macros.get(package, name)?;
        let is_dispatched = package == DBT && found.name == name && name != "is_incremental";
        Some(self.closure(
            found,
            is_dispatched.then(|| self.macros.stand_in(name)).flatten(),
        ))
    }

    /// The macro that a command or config names.
    pub fn operation(&self, name: &str) -> Result<Value> {
        let found = self.macros.find(self.package(), name);
        let found = found.or_else(|| self.macros.anywhere(name).next());
        if let Some(value) = found.and_then(|found| self.member(&found.package, &found.name)) {
            return Ok(value);
        }
        let names = self.macros.iter().map(|it| match name.contains('.') {
            true => format!("{}.{}", it.package, it.name),
            false => it.name.clone(),
        });
        let names: Vec<String> = names.collect();
        let hint = did_you_mean(name, names.iter().map(String::as_str));
        fail(format!("there is no macro `{name}`{hint}"))
    }

    /// `builtins.<name>`: the meaning of a name, ignoring any macro that overrides it.
    pub(super) fn builtin(&self, name: &str) -> Option<Value> {
        let value = self.provided(name)?;
        Some(match self.overridden(DBT, name) {
            None => value,
            Some(fixed) if matches!(&value, Value::Object(it) if it.is_callable()) => {
                function(move |_, _| Ok(fixed.clone()))
            }
            Some(fixed) => fixed,
        })
    }

    fn provided(&self, name: &str) -> Option<Value> {
        let model = self.scope.model.as_ref();
        let this = model.and_then(|model| model.this.as_ref());
        let global = |name| self.scope.global(name).map(Value::from);
        Some(match name {
            "ref" | "source" => functions::get(self, name).filter(|_| model.is_some())?,
            "config" => Value::object(ConfigObject::new(model?)),
            "this" => this?.clone().into(),
            "database" | "schema" => match this {
                Some(this) if name == "schema" => this.schema.as_str().into(),
                Some(this) => this.database.as_str().into(),
                None => self.scope.global("target")?.get(name)?.into(),
            },
            "model" => {
                let model = model?;
                self.model.get_or_init(|| config::model(model)).clone()
            }
            "graph" => match model? {
                model if model.execute => {
                    (self.graph.get_or_init(|| Value::from(&model.host.graph()))).clone()
                }
                _ => Value::Dict(Arc::default()),
            },
            "execute" => self.is_executing().into(),
            "is_incremental" => {
                let answer = model.is_some_and(|model| model.is_incremental);
                function(move |_, _| Ok(answer.into()))
            }
            "flags" => self.flags(),
            "selected_resources" => global(name).unwrap_or_else(|| Vec::new().into()),
            "invocation_args_dict" => global(name).unwrap_or_else(|| Value::Dict(Arc::default())),
            "run_started_at" => Value::object(Moment::from(self.scope.started_at?)),
            "dbt_version" => DBT_VERSION.into(),
            "thread_id" => "MainThread".into(),
            "adapter" => Value::object(Adapter(self.clone())),
            "api" => adapter::api(),
            "exceptions" => Value::object(functions::Exceptions(self.clone())),
            "context" => Value::object(MacroNamespace::Everything(self.clone())),
            "builtins" => Value::object(MacroNamespace::Builtins(self.clone())),
            "modules" => Value::dict([
                ("datetime", datetime::module()),
                ("pytz", datetime::pytz()),
                ("re", python::re::module()),
                ("itertools", python::itertools::module()),
            ]),
            _ => global(name).or_else(|| functions::get(self, name))?,
        })
    }

    fn flags(&self) -> Value {
        let given = self.scope.global("flags").and_then(Json::as_object);
        let given = given
            .into_iter()
            .flatten()
            .map(|(name, it)| (name.as_str(), it.into()));
        let unset = [
            "FULL_REFRESH",
            "STORE_FAILURES",
            "EMPTY",
            "FAIL_FAST",
            "WARN_ERROR",
        ];
        let full_refresh = self.scope.model.as_ref().filter(|it| it.full_refresh);
        Value::dict(
            (unset.map(|name| (name, Value::Bool(false))).into_iter())
                .chain([("WHICH", "parse".into())])
                .chain(given)
                .chain(full_refresh.map(|_| ("FULL_REFRESH", Value::Bool(true)))),
        )
    }

    /// The names that a template of this node can use.
    pub(super) fn names(&self) -> Vec<&str> {
        let packages = [self.package(), self.macros.root(), DBT].into_iter();
        let macros = packages
            .filter_map(|it| self.macros.package(it))
            .flat_map(|it| it.keys());
        ([NODE_NAMES, NAMES, functions::NAMES].into_iter())
            .flat_map(str::split_whitespace)
            .chain(jinja::FUNCTIONS)
            .chain(self.macros.package_names())
            .chain(macros.map(String::as_str))
            .collect()
    }

    fn why_undefined(&self, name: &str, locals: &[Name]) -> String {
        if NODE_NAMES.split(' ').any(|it| it == name) {
            return format!(
                "`{name}` has no meaning here, since this template is not that of a model"
            );
        }
        let hint = match self.macros.anywhere(name).next() {
            Some(found) => format!("; did you mean `{}.{name}`?", found.package),
            None => did_you_mean(name, locals.iter().map(|it| &**it).chain(self.names())),
        };
        match hint.is_empty() && name.starts_with("dbt_") {
            true => format!(
                "`{name}` is not defined; if it is a package, add it to packages.yml and run `accrete deps`"
            ),
            false => format!("`{name}` is not defined{hint}"),
        }
    }
}

impl Globals for Context {
    fn now(&self) -> chrono::DateTime<chrono::Utc> {
        self.scope.frozen_clock.unwrap_or_else(chrono::Utc::now)
    }

    /// Looks `name` up in dbt's order, and last in the package of the calling macro.
    fn get(&self, name: &str, asking: &str) -> Option<Value> {
        if let Some(own) = self.macros.own(self.package(), name) {
            return Some(self.macro_value(own));
        }
        // In dbt `is_incremental` is a macro, so it must be recorded among a node's macro calls.
        if let Some(value) = self.builtin(name).filter(|_| name != "is_incremental") {
            return Some(value);
        }
        if self.macros.package_names().any(|it| it == name) {
            return Some(Value::object(MacroNamespace::Package(
                self.clone(),
                name.to_owned(),
            )));
        }
        if jinja::FUNCTIONS.contains(&name) {
            return None;
        }
        self.member(DBT, name).or_else(|| {
            let test = || {
                self.macros
                    .find(asking, name)
                    .filter(|_| name.starts_with("test_"))
            };
            Some(self.macro_value(self.macros.get(asking, name).or_else(test)?))
        })
    }

    fn called(&self, package: &str, name: &str) {
        if let Some(host) = self.host() {
            host.called(package, name);
        }
    }

    fn explain(&self, name: Name, locals: Vec<Name>) -> Value {
        let context = self.clone();
        Value::undefined(move || context.why_undefined(&name, &locals))
    }
}
