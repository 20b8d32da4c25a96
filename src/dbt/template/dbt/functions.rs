//! The functions of dbt's context, and `exceptions`.

use md5::{Digest, Md5};

use super::Context;
use crate::dbt::template::python::json::Dump;
use crate::dbt::template::python::{
    Args, EvalError, EvalErrorKind, Interpreter, Object, Result, Value, fail, function, itertools,
    yaml,
};
use crate::dbt::template::{Dependency, EnvAccess, Variable, did_you_mean, has_jinja, secret};
use crate::redact::is_secret_variable;

pub(super) const NAMES: &str = "ref source var env_var return log print doc render load_result \
    store_result store_raw_result write tojson fromjson toyaml fromyaml set set_strict zip zip_strict \
    local_md5 diff_of_two_dicts try_or_compiler_error";

pub(super) fn get(context: &Context, name: &str) -> Option<Value> {
    let (name, context) = (NAMES.split(' ').find(|it| *it == name)?, context.clone());
    Some(match name {
        "var" => Value::object(Var(context)),
        _ => function(move |run, args| context.call(run, name, args)),
    })
}

/// An error that fails the whole project if it is raised while parsing, as in dbt.
fn raise<T>(message: impl Into<String>) -> Result<T> {
    Err(EvalError::new(EvalErrorKind::Raised, message))
}

impl Context {
    fn call(&self, run: &mut dyn Interpreter, name: &str, mut args: Args) -> Result<Value> {
        Ok(match name {
            "ref" => self.reference(args)?,
            "source" => {
                let [source, table] = args.bind(["source_name", "table_name"])?;
                let (source, table) = (source.text()?.to_owned(), table.text()?.to_owned());
                self.relation(Dependency::Source { source, table })?
            }
            "env_var" => self.env_var(args)?,
            "return" => {
                let kind = EvalErrorKind::Return(args.one("data")?);
                return Err(EvalError::new(kind, "return() works only inside a macro"));
            }
            "log" | "print" => {
                let [message, info] = args.bind(["msg", "info"])?;
                if name == "print" || info.is_true() {
                    self.log(message.value()?.to_string());
                }
                "".into()
            }
            "doc" => self.doc(run, args)?.into(),
            "render" => match args.one("string")? {
                Value::Str(text) if has_jinja(&text) => run.render("render()", &text)?.into(),
                other => other,
            },
            "load_result" => self.results.get(&args.one("name")?).into(),
            "store_result" | "store_raw_result" => self.store_result(name, args)?,
            "write" => "".into(),
            "try_or_compiler_error" if args.positional.len() >= 2 => {
                let (message, callee) = (args.positional.remove(0), args.positional.remove(0));
                run.call(&callee, args)
                    .or_else(|_| raise(message.to_string()))?
            }
            _ => convert(name, args)?,
        })
    }

    pub(super) fn log(&self, message: String) {
        if let Some(host) = self.host() {
            host.log(message);
        }
    }

    fn reference(&self, mut args: Args) -> Result<Value> {
        let (long, short) = (args.take("version"), args.take("v"));
        let version = long.given().or(short.given()).map(Value::to_string);
        let [first, second] = args.bind(["name", "name"])?;
        let (package, name) = match second.optional_text()? {
            Some(name) => (first.optional_text()?.map(str::to_owned), name.to_owned()),
            None => (None, first.text()?.to_owned()),
        };
        self.relation(Dependency::Model {
            package,
            name,
            version,
        })
    }

    fn relation(&self, dependency: Dependency) -> Result<Value> {
        let relation = self.host().map(|host| host.relation(dependency));
        relation
            .transpose()
            .map(Value::from)
            .map_err(EvalError::error)
    }

    fn env_var(&self, args: Args) -> Result<Value> {
        let [name, default] = args.bind(["var", "default"])?;
        let (name, scope) = (name.text()?, &self.scope);
        if is_secret_variable(name) {
            if scope.env == EnvAccess::Public {
                return raise(format!(
                    "{name} is a secret, which only profiles.yml and packages.yml may read"
                ));
            } else if std::env::var(name).is_ok() {
                return Ok(secret::placeholder(name).into());
            }
        }
        let fixed = scope
            .overrides
            .as_ref()
            .and_then(|it| it.env_vars.get(name));
        let found =
            (fixed.map(|it| Value::from(it).to_string())).or_else(|| std::env::var(name).ok());
        let found = found.map(serde_json::Value::String);
        let found = scope.probed(Variable::Env, name, found.as_ref());
        match found.map(Value::from).or(default.value) {
            Some(value) => Ok(value),
            None if scope.env == EnvAccess::Optional => Ok(format!("${{{name}}}").into()),
            None => raise(format!(
                "the environment variable {name} is not set; set it, or give env_var() a default"
            )),
        }
    }

    fn doc(&self, run: &mut dyn Interpreter, args: Args) -> Result<String> {
        let [first, second] = args.bind(["name", "name"])?;
        let (packages, name) = match second.optional_text()? {
            Some(name) => (vec![first.text()?], name),
            None => {
                let nearest = [self.macros.root(), self.package()].into_iter();
                (
                    nearest.chain(self.macros.package_names()).collect(),
                    first.text()?,
                )
            }
        };
        let Some(block) = self.macros.doc(&packages, name) else {
            let hint = did_you_mean(name, self.macros.docs().map(|it| it.name.as_str()));
            return fail(format!("there is no {{% docs {name} %}} block{hint}"));
        };
        Ok(run.render(name, block.body())?.trim().to_owned())
    }

    fn store_result(&self, function: &str, args: Args) -> Result<Value> {
        let (name, response, table) = if function == "store_result" {
            let [name, response, table] = args.bind(["name", "response", "agate_table"])?;
            (name, response.or_none(), table)
        } else {
            let names = ["name", "message", "code", "rows_affected", "agate_table"];
            let [name, message, code, rows, table] = args.bind(names)?;
            let parts = [
                ("_message", message),
                ("code", code),
                ("rows_affected", rows),
            ];
            (
                name,
                Value::dict(parts.map(|(key, it)| (key, it.or_none()))),
                table,
            )
        };
        let rows = table
            .given()
            .map(Value::to_vec)
            .transpose()?
            .unwrap_or_default();
        let data: Result<Vec<_>> = rows
            .iter()
            .map(|row| row.to_vec().map(Value::tuple))
            .collect();
        let result = [
            ("response", response),
            ("data", data?.into()),
            ("table", table.or_none()),
        ];
        self.results.insert(name.value()?, Value::dict(result))?;
        Ok("".into())
    }
}

/// The functions that need no context.
fn convert(name: &str, mut args: Args) -> Result<Value> {
    Ok(match name {
        "tojson" | "toyaml" => {
            let [value, _, sort_keys] = args.bind(["value", "default", "sort_keys"])?;
            let (value, sort_keys) = (value.value()?, sort_keys.is_true());
            Value::from(match name {
                "tojson" => Dump {
                    sort_keys,
                    indent: None,
                }
                .text(&value)?,
                _ => yaml::dump(&value, sort_keys)?,
            })
        }
        "fromjson" => {
            let [text, default] = args.bind(["string", "default"])?;
            let parsed = serde_json::from_str::<serde_json::Value>(text.text()?);
            parsed.map_or_else(|_| default.or_none(), |json| Value::from(&json))
        }
        "fromyaml" => {
            let [text, default] = args.bind(["value", "default"])?;
            let parsed = text.value()?.as_str().and_then(yaml::load);
            parsed.unwrap_or_else(|| default.or_none())
        }
        "set" => {
            let [items, default] = args.bind(["value", "default"])?;
            (items.value()?.to_vec().and_then(Value::set)).unwrap_or_else(|_| default.or_none())
        }
        "set_strict" => Value::set(args.one("value")?.to_vec()?)?,
        "zip" if args.positional.iter().any(|it| it.iter().is_err()) => {
            args.take("default").or_none()
        }
        "zip" | "zip_strict" => itertools::zip(&args.positional)?,
        "local_md5" => hex::encode(Md5::digest(args.bind(["value"])?[0].text()?)).into(),
        "diff_of_two_dicts" => {
            let [ours, theirs] = args.bind(["dict_a", "dict_b"])?;
            difference(&ours.value()?, &theirs.value()?)?
        }
        _ => return fail(format!("{name}() needs more arguments")),
    })
}

/// `diff_of_two_dicts`: for each key, the items in `ours` that `theirs` lacks, ignoring case.
fn difference(ours: &Value, theirs: &Value) -> Result<Value> {
    let same = |a: &Value, b: &Value| a.to_string().to_lowercase() == b.to_string().to_lowercase();
    let (theirs, mut left) = (theirs.pairs().unwrap_or_default(), Vec::new());
    for (key, items) in ours.pairs().unwrap_or_default() {
        let mut items = items.to_vec()?;
        if let Some((_, known)) = theirs.iter().find(|(other, _)| same(other, &key)) {
            let known = known.to_vec()?;
            items.retain(|item| !known.iter().any(|other| same(other, item)));
            if items.is_empty() {
                continue;
            }
        }
        left.push((key.to_string(), items.into()));
    }
    Ok(Value::dict(left))
}

struct Var(Context);

impl Var {
    fn find(&self, name: &str) -> Option<&serde_json::Value> {
        let scope = &self.0.scope;
        let fixed = scope.overrides.as_ref().and_then(|it| it.vars.get(name));
        fixed.or_else(|| scope.probed(Variable::Var, name, scope.vars.get(name)))
    }
}

impl Object for Var {
    fn type_name(&self) -> &'static str {
        "a function"
    }

    fn is_callable(&self) -> bool {
        true
    }

    fn call(&self, run: &mut dyn Interpreter, args: Args) -> Result<Value> {
        let [name, default] = args.bind(["var_name", "default"])?;
        let (name, scope) = (name.text()?, &self.0.scope);
        match (self.find(name), default.value) {
            (Some(serde_json::Value::String(text)), _) if has_jinja(text) => {
                run.render(name, text).map(Value::from)
            }
            (Some(value), _) => Ok(value.into()),
            (None, Some(default)) => Ok(default),
            (None, None) => {
                let hint = did_you_mean(name, scope.vars.keys().map(String::as_str));
                let message = format!(
                    "the var `{name}` has no value; pass --vars '{{{name}: ...}}', or give var() a default{hint}"
                );
                match self.0.host().filter(|_| scope.is_parsing()) {
                    Some(host) => host.missing_var(message),
                    None => return fail(message),
                }
                Ok(Value::None)
            }
        }
    }

    fn methods(&self) -> &'static str {
        "has_var"
    }

    fn call_method(&self, _: &mut dyn Interpreter, _: &str, args: Args) -> Result<Value> {
        Ok(self
            .find(args.bind(["var_name"])?[0].text()?)
            .is_some()
            .into())
    }
}

pub(super) struct Exceptions(pub Context);

impl Object for Exceptions {
    fn type_name(&self) -> &'static str {
        "`exceptions`"
    }

    fn methods(&self) -> &'static str {
        "raise_compiler_error warn raise_database_error raise_dependency_error raise_fail_fast_error \
         raise_not_implemented"
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        let [message, _] = args.bind(["msg", "node"])?;
        let message = message.value()?.to_string();
        if name != "warn" {
            return raise(message);
        }
        if let Some(host) = self.0.host() {
            host.warn(message);
        }
        Ok("".into())
    }
}
