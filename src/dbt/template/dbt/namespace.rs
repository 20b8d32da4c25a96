//! Names as values: a package, `context` and `builtins`.

use super::Context;
use crate::dbt::template::jinja::Globals;
use crate::dbt::template::python::{Args, Interpreter, Iter, Object, Result, Value};

pub(super) enum MacroNamespace {
    Package(Context, String),
    Everything(Context),
    Builtins(Context),
}

impl Object for MacroNamespace {
    fn type_name(&self) -> &'static str {
        match self {
            Self::Package(..) => "the package",
            _ => "the context",
        }
    }

    fn is_mapping(&self) -> bool {
        true
    }

    fn item(&self, key: &Value) -> Option<Value> {
        let name = key.as_str()?;
        match self {
            Self::Package(context, package) => context.member(package, name),
            Self::Everything(context) => context.get(name, ""),
            Self::Builtins(context) => context.builtin(name),
        }
    }

    fn attributes(&self) -> Vec<String> {
        match self {
            Self::Package(context, package) => {
                let macros = context.macros.package(package).into_iter();
                macros.flat_map(|it| it.keys().cloned()).collect()
            }
            Self::Everything(context) | Self::Builtins(context) => {
                context.names().into_iter().map(str::to_owned).collect()
            }
        }
    }

    fn iter(&self) -> Option<Iter> {
        Some(Box::new(self.attributes().into_iter().map(Value::from)))
    }

    fn pairs(&self) -> Option<Vec<(Value, Value)>> {
        let pair = |name: Value| self.item(&name).map(|value| (name, value));
        Some(self.iter()?.filter_map(pair).collect())
    }

    fn methods(&self) -> &'static str {
        "get keys values items"
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        if name == "get" {
            return self.get_item(args);
        }
        let pairs = self.pairs().into_iter().flatten();
        Ok(Value::list(pairs.map(|(key, value)| match name {
            "keys" => key,
            "values" => value,
            _ => Value::tuple([key, value]),
        })))
    }
}
