//! Jinja with dbt's context. This folder knows the names that templates use, but not what a
//! project holds: [`Host`] answers for that.
//!
//! It has three layers, each of which uses only those before it: [`python`] has the values,
//! [`jinja`] the language, and [`dbt`] the context, whose macros are in `builtin/`.

mod blocks;
mod config_call;
mod dbt;
mod error;
mod generic_test;
mod jinja;
mod macros;
mod python;
mod scope;
pub(crate) mod secret;
mod suggest;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde_json::Value as Json;

pub(crate) use blocks::snapshot_blocks;
pub(crate) use config_call::config_arguments;
pub(crate) use dbt::{Relation, RelationType, StrategyArguments, wait};
pub(crate) use error::TemplateError;
pub(crate) use generic_test::generic_test;
pub(crate) use macros::{Macro, Macros};
pub(crate) use scope::{
    Dependency, EnvAccess, Host, ModelScope, Overrides, Probe, Scope, Variable,
};
pub(crate) use suggest::{did_you_mean, nearest};

use dbt::Context;
use jinja::{Renderer, Statement};
use python::{Args, EvalErrorKind, Interpreter, Source, Value};

/// The version of dbt whose behaviour we have, and report as `dbt_version`.
pub(crate) const DBT_VERSION: &str = "1.11.0";

/// A JSON object, which is how settings travel between YAML, Jinja and typed configs.
pub(crate) type Map = serde_json::Map<String, Json>;

/// Renders the templates of one project.
pub(crate) struct Templates {
    macros: Arc<Macros>,
    /// A cache by source text, since a node is rendered both when it is parsed and when it runs.
    parsed: Mutex<HashMap<Arc<str>, Arc<[Statement]>>>,
    graph: Arc<OnceLock<Value>>,
}

impl Templates {
    pub(crate) fn new(macros: Macros) -> Self {
        Self {
            macros: Arc::new(macros),
            parsed: Mutex::default(),
            graph: Arc::default(),
        }
    }

    pub(crate) fn macros(&self) -> &Macros {
        &self.macros
    }

    fn context(&self, scope: &Scope) -> Context {
        Context::new(scope.clone(), self.macros.clone(), self.graph.clone())
    }

    fn parse(&self, source: &Arc<Source>) -> python::Result<Arc<[Statement]>> {
        if let Some(known) = self.parsed.lock().get(&source.text) {
            return Ok(Arc::clone(known));
        }
        let parsed: Arc<[Statement]> = jinja::parse(source)?.into();
        (self.parsed.lock()).insert(source.text.clone(), parsed.clone());
        Ok(parsed)
    }

    /// Renders `text`, which is the whole of `file`, or one value in it if it is a YAML file.
    pub(crate) fn render(
        &self,
        file: &str,
        text: &str,
        scope: &Scope,
    ) -> Result<String, TemplateError> {
        let is_yaml = file.ends_with(".yml") || file.ends_with(".yaml");
        self.render_text(file, !is_yaml, text, scope)
    }

    /// Renders `text`, which is only part of `file`, such as a hook. Errors get no line number.
    pub(crate) fn render_setting(
        &self,
        file: &str,
        text: &str,
        scope: &Scope,
    ) -> Result<String, TemplateError> {
        self.render_text(file, false, text, scope)
    }

    fn render_text(
        &self,
        file: &str,
        is_whole_file: bool,
        text: &str,
        scope: &Scope,
    ) -> Result<String, TemplateError> {
        if !has_jinja(text) {
            return Ok(text.to_owned());
        }
        let source = Arc::new(Source {
            path: file.to_owned(),
            package: String::new(),
            text: text.into(),
            is_whole_file,
        });
        let context = self.context(scope);
        (self.parse(&source))
            .and_then(|body| Renderer::new(&context, scope.is_parsing()).text(&source, &body))
            .map_err(|fault| TemplateError::new(file, &fault))
    }

    /// Renders every string in a YAML value. A string that prints one value and nothing else keeps
    /// that value's type, so `"{{ target.name == 'prod' }}"` is a boolean.
    pub(crate) fn render_value(&self, value: &Json, scope: &Scope) -> Result<Json, String> {
        match value {
            Json::String(text) if has_jinja(text) => {
                self.evaluate(text, scope)
                    .map_err(|fault| match fault.kind {
                        // The message may quote the text, and a password may happen to hold `{{`.
                        EvalErrorKind::Syntax if scope.env != EnvAccess::Public => {
                            "this is not valid Jinja".to_owned()
                        }
                        _ => fault.message,
                    })
            }
            Json::Array(items) => items
                .iter()
                .map(|it| self.render_value(it, scope))
                .collect(),
            Json::Object(entries) => entries
                .iter()
                .map(|(key, item)| Ok((key.clone(), self.render_value(item, scope)?)))
                .collect::<Result<Map, String>>()
                .map(Json::Object),
            other => Ok(other.clone()),
        }
    }

    fn evaluate(&self, text: &str, scope: &Scope) -> python::Result<Json> {
        let (source, context) = (Source::unnamed(text), self.context(scope));
        let mut value =
            match Renderer::new(&context, false).native(&source, &self.parse(&source)?)? {
                Value::Undefined(_) => Json::Null,
                value => value.to_json()?,
            };
        if scope.env != EnvAccess::Public {
            secret::fill(&mut value).map_err(python::EvalError::error)?;
        }
        Ok(value)
    }

    /// Whether the word `name` occurs in `text`, or in any macro or var that it may reach.
    pub(crate) fn uses(&self, name: &str, text: &str, scope: &Scope) -> bool {
        let (mut pending, mut seen) = (vec![text], HashSet::new());
        while let Some(text) = pending.pop() {
            let is_separator = |c: char| !c.is_alphanumeric() && c != '_';
            for word in tag_bodies(text).flat_map(|tag| tag.split(is_separator)) {
                match word {
                    _ if word == name => return true,
                    _ if !seen.insert(word) => {}
                    "var" => pending.extend(scope.vars.values().filter_map(Json::as_str)),
                    name => {
                        let forms = self.macros.forms("", name);
                        for name in forms.iter().map(String::as_str).chain([name]) {
                            pending.extend(self.macros.anywhere(name).map(Macro::body));
                        }
                    }
                }
            }
        }
        false
    }

    /// Calls a macro, and gives its result as trimmed text.
    pub(crate) fn call(
        &self,
        callee: &Macro,
        args: &[Json],
        scope: &Scope,
    ) -> Result<String, TemplateError> {
        let args = Args::of(Vec::from_iter(args.iter().map(Value::from)));
        let context = self.context(scope);
        call(
            &context,
            &callee.path,
            Ok(context.macro_value(callee)),
            args,
        )
    }

    /// Calls `name` or `package.name`, which as in dbt may be a macro of any package.
    pub(crate) fn run_operation(
        &self,
        name: &str,
        kwargs: &Map,
        scope: &Scope,
    ) -> Result<String, TemplateError> {
        let named = kwargs
            .iter()
            .map(|(name, it)| (name.as_str().into(), it.into()));
        let args = Args {
            named: named.collect(),
            ..Args::default()
        };
        let context = self.context(scope);
        call(&context, "run-operation", context.operation(name), args)
    }

    /// Calls `get_incremental_<strategy>_sql`, which is `name`.
    pub(crate) fn call_strategy(
        &self,
        name: &str,
        arguments: &StrategyArguments,
        scope: &Scope,
    ) -> Result<String, TemplateError> {
        let (context, args) = (self.context(scope), Args::of([arguments.to_value()]));
        call(&context, name, context.operation(name), args)
    }
}

fn call(
    context: &Context,
    origin: &str,
    callee: python::Result<Value>,
    args: Args,
) -> Result<String, TemplateError> {
    callee
        .and_then(|callee| Renderer::new(context, false).call(&callee, args))
        .map(|result| result.to_string().trim().to_owned())
        .map_err(|fault| TemplateError::new(origin, &fault))
}

/// Python's `repr` of a value.
pub(crate) fn python_repr(value: &Json) -> String {
    Value::from(value).repr()
}

/// Python's `json.dumps(value, sort_keys=True)`.
pub(crate) fn python_json(value: &Json) -> String {
    let (sort_keys, indent) = (true, None);
    let dump = python::json::Dump { sort_keys, indent };
    dump.text(&value.into()).unwrap_or_default()
}

fn has_jinja(text: &str) -> bool {
    jinja::next_tag(text).is_some()
}

/// The text inside each `{{ }}` and `{% %}` tag, found without parsing. It may include some other text.
pub(crate) fn tag_bodies(text: &str) -> impl Iterator<Item = &str> {
    let tags = [("{{", "}}"), ("{%", "%}")].into_iter();
    tags.flat_map(move |(open, close)| {
        let pieces = text.split(open).skip(1);
        pieces.map(move |piece| piece.rsplit_once(close).map_or(piece, |(tag, _)| tag))
    })
}
