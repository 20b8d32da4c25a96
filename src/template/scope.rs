//! What a template can see: vars, the environment, the target and, in a model, the project.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use minijinja::value::{Kwargs, Object, ObjectRepr, from_args};
use minijinja::{Error, ErrorKind, State, Value, context};
use serde_json::Value as Json;

use super::datetime::Moment;
use super::functions::raise;
use super::objects::{self, NoBatchYet};
use super::{Macros, Map, Relation, has_jinja, invalid, to_value};
use crate::strategy::Batch;

/// How deep macros and vars may call one another before we take it for endless recursion.
const MAX_DEPTH: usize = 32;

/// A call of `ref` or `source`.
#[derive(Debug, Clone)]
pub(crate) enum Dependency {
    Model {
        package: Option<String>,
        name: String,
    },
    Source {
        source: String,
        table: String,
    },
}

/// The project's side of a model's template. Errors are messages for the user.
pub(crate) trait Host: Send + Sync {
    /// What `ref` or `source` gives.
    fn relation(&self, dependency: Dependency) -> Result<Relation, String>;
    /// `config(...)`.
    fn configure(&self, _settings: Map) {}
    /// `config.get(key)`.
    fn setting(&self, key: &str) -> Option<Json>;
    /// A var with no value and no default was read while parsing, where it counts as none.
    fn missing_var(&self, _message: String) {}
    /// `log(message, info=true)` or `print(message)`.
    fn log(&self, _message: String) {}
}

/// The part of a scope that only a model has.
#[derive(Clone)]
pub(crate) struct ModelScope {
    pub(crate) host: Arc<dyn Host>,
    pub(crate) name: String,
    pub(crate) this: Relation,
    /// Whether the model runs in batches, or may turn out to.
    pub(crate) has_batches: bool,
    pub(crate) batch: Option<Batch>,
    /// False while the project is parsed for configs and dependencies.
    pub(crate) execute: bool,
    pub(crate) is_incremental: bool,
    /// Whether the run was started with `--full-refresh`.
    pub(crate) full_refresh: bool,
}

/// What `env_var` may read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum EnvAccess {
    /// Anything but `DBT_ENV_SECRET*`, since the result may be printed or stored.
    Public,
    /// Anything: the chosen target of a profile.
    Secrets,
    /// Anything, and an unset variable reads as `${NAME}`: the other targets of a profile.
    Optional,
}

/// The values that a template is rendered with. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Scope {
    globals: Arc<HashMap<&'static str, Value>>,
    vars: Arc<Map>,
    env: EnvAccess,
    model: Option<ModelScope>,
}

impl Scope {
    pub(crate) fn new() -> Self {
        Self {
            globals: Arc::default(),
            vars: Arc::default(),
            env: EnvAccess::Public,
            model: None,
        }
    }

    fn with_value(mut self, name: &'static str, value: Value) -> Self {
        Arc::make_mut(&mut self.globals).insert(name, value);
        self
    }

    pub(crate) fn with_global(self, name: &'static str, value: &Json) -> Self {
        self.with_value(name, to_value(value))
    }

    pub(crate) fn with_invocation(self, id: &str, started_at: DateTime<Utc>) -> Self {
        let started_at = Moment::Zoned(started_at.with_timezone(&chrono_tz::UTC));
        self.with_value("invocation_id", id.into())
            .with_value("run_started_at", Value::from_object(started_at))
    }

    pub(crate) fn with_vars(mut self, vars: Map) -> Self {
        self.vars = Arc::new(vars);
        self
    }

    pub(crate) fn with_env(mut self, env: EnvAccess) -> Self {
        self.env = env;
        self
    }

    pub(crate) fn with_model(mut self, model: ModelScope) -> Self {
        self.model = Some(model);
        self
    }

    /// The vars that are templates themselves.
    pub(super) fn templated_vars(&self) -> impl Iterator<Item = &str> {
        let texts = self.vars.values().filter_map(Json::as_str);
        texts.filter(|text| has_jinja(text))
    }

    pub(super) fn context(&self, macros: Arc<Macros>) -> Value {
        Value::from_object(Context {
            scope: self.clone(),
            macros,
            depth: 0,
        })
    }
}

/// A scope as minijinja sees it. Names are resolved on use, so a render pays only for those.
#[derive(Clone)]
struct Context {
    scope: Scope,
    macros: Arc<Macros>,
    depth: usize,
}

impl fmt::Debug for Context {
    // Vars may hold anything, and Jinja's `debug()` would print them.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<context>")
    }
}

impl Object for Context {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let name = key.as_str()?;
        let function = |function| Some(Value::from_object(Bound(Arc::clone(self), function)));
        if self.macros.contains(name) {
            return function(Function::Macro(name.to_owned()));
        }
        match (name, &self.scope.model) {
            ("var", _) => function(Function::Var),
            ("env_var", _) => function(Function::EnvVar),
            ("log", _) => function(Function::Log),
            ("print", _) => function(Function::Print),
            ("ref", Some(_)) => function(Function::Ref),
            ("source", Some(_)) => function(Function::Source),
            ("config", Some(_)) => function(Function::Config),
            ("this", Some(model)) => Some(Value::from_object(model.this.clone())),
            ("database", Some(model)) => Some(Value::from(&model.this.database)),
            ("schema", Some(model)) => Some(Value::from(&model.this.schema)),
            ("model", Some(model)) => {
                let batch = match &model.batch {
                    Some(batch) => objects::batch(batch),
                    None if model.has_batches => Value::from_object(NoBatchYet),
                    None => Value::from(()),
                };
                Some(Value::from_pairs([
                    ("name", Value::from(&model.name)),
                    ("database", Value::from(&model.this.database)),
                    ("schema", Value::from(&model.this.schema)),
                    ("alias", Value::from(&model.this.identifier)),
                    ("config", function(Function::Config)?),
                    ("batch", batch),
                ]))
            }
            ("execute", Some(model)) => Some(model.execute.into()),
            ("flags", Some(model)) => Some(context! { FULL_REFRESH => model.full_refresh }),
            ("is_incremental", Some(model)) => {
                let answer = model.is_incremental;
                Some(Value::from_function(move || answer))
            }
            _ => self.scope.globals.get(name).cloned(),
        }
    }
}

impl Context {
    fn deeper(&self, name: &str) -> Result<Value, Error> {
        if self.depth == MAX_DEPTH {
            return Err(invalid(format!(
                "`{name}` is nested more than {MAX_DEPTH} deep; does it call itself without end?"
            )));
        }
        Ok(Value::from_object(Self {
            depth: self.depth + 1,
            ..self.clone()
        }))
    }

    fn host(&self) -> Result<&dyn Host, Error> {
        let model = self.scope.model.as_ref();
        model
            .map(|model| model.host.as_ref())
            .ok_or_else(|| invalid("this function works only in a model"))
    }

    fn var(&self, state: &State, args: &[Value]) -> Result<Value, Error> {
        let (name, default) = name_and_default(args)?;
        match (self.scope.vars.get(name), default) {
            (Some(Json::String(text)), _) if has_jinja(text) => state
                .env()
                .render_str(text, self.deeper(name)?)
                .map(Value::from)
                // The inner error's place is the var's text, not a file.
                .map_err(|error| invalid(super::describe(&error))),
            (Some(value), _) => Ok(to_value(value)),
            (None, Some(default)) => Ok(default),
            (None, None) => {
                let message = format!(
                    "the var `{name}` has no value; pass --vars '{{{name}: ...}}', or give var() a default"
                );
                match &self.scope.model {
                    Some(model) if !model.execute => model.host.missing_var(message),
                    _ => return Err(invalid(message)),
                }
                Ok(Value::from(()))
            }
        }
    }

    fn env_var(&self, args: &[Value]) -> Result<Value, Error> {
        let (name, default) = name_and_default(args)?;
        if self.scope.env == EnvAccess::Public && name.to_uppercase().starts_with("DBT_ENV_SECRET")
        {
            return Err(raise(format!(
                "{name} is a secret, which only profiles.yml may read"
            )));
        }
        match std::env::var(name).ok().map(Value::from).or(default) {
            Some(value) => Ok(value),
            None if self.scope.env == EnvAccess::Optional => Ok(format!("${{{name}}}").into()),
            None => Err(raise(format!(
                "the environment variable {name} is not set; set it, or give env_var() a default"
            ))),
        }
    }

    fn log(&self, args: &[Value], always: bool) -> Result<Value, Error> {
        let (message, info, named): (Option<Value>, Option<Value>, Kwargs) = from_args(args)?;
        let message = message.or(named.get("msg")?).unwrap_or_default();
        let info = info.or(named.get("info")?);
        if let Some(model) = &self.scope.model
            && (always || info.is_some_and(|info| info.is_true()))
        {
            model.host.log(message.to_string());
        }
        Ok("".into())
    }

    fn reference(&self, args: &[Value]) -> Result<Value, Error> {
        let (first, second, named): (String, Option<String>, Kwargs) = from_args(args)?;
        if named.has("v") || named.has("version") {
            return Err(invalid("model versions are not supported yet"));
        }
        named.assert_all_used()?;
        let (package, name) = match second {
            Some(name) => (Some(first), name),
            None => (None, first),
        };
        self.relation(Dependency::Model { package, name })
    }

    fn source(&self, args: &[Value]) -> Result<Value, Error> {
        let (source, table) = from_args(args)?;
        self.relation(Dependency::Source { source, table })
    }

    fn relation(&self, dependency: Dependency) -> Result<Value, Error> {
        let relation = self.host()?.relation(dependency);
        relation.map(Value::from_object).map_err(invalid)
    }

    fn configure(&self, args: &[Value]) -> Result<Value, Error> {
        for settings in args {
            let mut map = Map::new();
            let keys = settings.try_iter().ok();
            let keys = keys.filter(|_| settings.kind() == minijinja::value::ValueKind::Map);
            let usage = "config() takes named settings, as in config(materialized='table')";
            for key in keys.ok_or_else(|| invalid(usage))? {
                let value = settings.get_item(&key)?;
                // `unique_key=id`, with the quotes forgotten, must not mean "no key".
                let items = value.try_iter().into_iter().flatten();
                if value.is_undefined() || items.into_iter().any(|item| item.is_undefined()) {
                    return Err(invalid(format!(
                        "config() gives `{key}` an undefined name; text needs quotes"
                    )));
                }
                let value = serde_json::to_value(value).map_err(|e| invalid(e.to_string()))?;
                map.insert(key.to_string(), value);
            }
            self.host()?.configure(map);
        }
        Ok("".into())
    }
}

/// The arguments of `var`, `env_var` and `config.get`, for which a default of none is a default.
fn name_and_default(args: &[Value]) -> Result<(&str, Option<Value>), Error> {
    let name = args.first().and_then(Value::as_str);
    let name = name.ok_or_else(|| invalid("the first argument must be a name in quotes"))?;
    let default = match args.get(1) {
        Some(named) if named.is_kwargs() => {
            Some(named.get_attr("default")?).filter(|value| !value.is_undefined())
        }
        other => other.cloned(),
    };
    Ok((name, default))
}

#[derive(Debug)]
enum Function {
    Var,
    EnvVar,
    Log,
    Print,
    Ref,
    Source,
    Config,
    Macro(String),
}

/// A function together with the context that it was found in.
#[derive(Debug)]
struct Bound(Arc<Context>, Function);

impl Object for Bound {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let Self(context, Function::Config) = self.as_ref() else {
            return None;
        };
        Some(to_value(&context.host().ok()?.setting(key.as_str()?)?))
    }

    fn call(self: &Arc<Self>, state: &mut State<'_, '_>, args: &[Value]) -> Result<Value, Error> {
        let Self(context, function) = self.as_ref();
        match function {
            Function::Var => context.var(state, args),
            Function::EnvVar => context.env_var(args),
            Function::Log => context.log(args, false),
            Function::Print => context.log(args, true),
            Function::Ref => context.reference(args),
            Function::Source => context.source(args),
            Function::Config => context.configure(args),
            Function::Macro(name) => context
                .macros
                .call(state, name, args, context.deeper(name)?),
        }
    }

    fn call_method(
        self: &Arc<Self>,
        _: &mut State<'_, '_>,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        let Self(context, function) = self.as_ref();
        match (function, method) {
            (Function::Config, "get") => {
                let (key, default) = name_and_default(args)?;
                let value = context.host()?.setting(key).map(|value| to_value(&value));
                Ok(value.or(default).unwrap_or(Value::from(())))
            }
            (Function::Var, "has_var") => {
                let (name, _) = name_and_default(args)?;
                Ok(context.scope.vars.contains_key(name).into())
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}
