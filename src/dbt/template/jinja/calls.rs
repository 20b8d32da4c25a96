//! Calls macros.

use std::sync::Arc;

use super::ast::MacroDefinition;
use super::loops::Loop;
use super::parse;
use super::render::{Output, Renderer, Site};
use crate::dbt::template::did_you_mean;
use crate::dbt::template::python::{
    Args, EvalErrorKind, Interpreter, Object, Result, Source, Value, fail,
};

/// The limit on nested calls. Python's own recursion limit is reached earlier.
const MAX_DEPTH: usize = 250;

/// A macro as a value.
pub struct Closure {
    site: Site,
    definition: Arc<MacroDefinition>,
    /// A dispatched override, which is called instead of the body with the same arguments.
    stand_in: Option<Value>,
}

impl Closure {
    /// A top-level macro, which has no enclosing scope.
    pub fn new(
        source: Arc<Source>,
        definition: Arc<MacroDefinition>,
        stand_in: Option<Value>,
    ) -> Self {
        Self {
            stand_in,
            ..Self::within(Site::top(source), definition)
        }
    }

    pub(super) fn within(site: Site, definition: Arc<MacroDefinition>) -> Self {
        Self {
            site,
            definition,
            stand_in: None,
        }
    }

    /// Sets its parameters in the innermost scope, which is `site`.
    fn bind(&self, run: &mut Renderer, site: &Site, args: Args) -> Result<()> {
        let MacroDefinition {
            name,
            parameters,
            takes,
            ..
        } = &*self.definition;
        let (mut positional, mut named) = (args.positional.into_iter(), args.named);
        let mut take = |wanted: &str| {
            let index = named.iter().position(|(name, _)| &**name == wanted)?;
            Some(named.remove(index).1)
        };
        let mut missing = Vec::new();
        for (parameter, default) in parameters {
            match positional.next().or_else(|| take(parameter)) {
                Some(value) => run.set(parameter, value),
                None => missing.push((parameter, default)),
            }
        }
        let declares = |wanted: &str| parameters.iter().any(|(name, _)| &**name == wanted);
        if takes.caller && !declares("caller") {
            let why =
                || "there is no `caller`, since no {% call %} block called this macro".to_owned();
            run.set(
                &"caller".into(),
                take("caller").unwrap_or_else(|| Value::undefined(why)),
            );
        }
        if takes.kwargs && !declares("kwargs") {
            run.set(&"kwargs".into(), Value::dict(named));
        } else if let Some((extra, _)) = named.first() {
            let hint = did_you_mean(extra, parameters.iter().map(|(name, _)| &**name));
            return fail(match declares(extra) {
                true => format!("the macro `{name}` is given `{extra}` twice"),
                false => format!("the macro `{name}` takes no argument `{extra}`{hint}"),
            });
        }
        if takes.varargs && !declares("varargs") {
            run.set(&"varargs".into(), Value::tuple(Vec::from_iter(positional)));
        } else if positional.len() > 0 {
            let (most, given) = (parameters.len(), parameters.len() + positional.len());
            return fail(format!(
                "the macro `{name}` takes at most {most} arguments, not {given}"
            ));
        }
        for (parameter, default) in missing {
            let value = match default {
                Some(default) => run.evaluate(site, default)?,
                None => {
                    let (name, parameter) = (name.clone(), parameter.clone());
                    Value::undefined(move || {
                        format!("the macro `{name}` was given no `{parameter}`")
                    })
                }
            };
            run.set(parameter, value);
        }
        Ok(())
    }

    fn run(&self, run: &mut Renderer, args: Args) -> Result<Value> {
        let definition = &self.definition;
        let result = run.scoped(self.site.clone(), |run, site| {
            self.bind(run, site, args)?;
            if let Some(stand_in) = &self.stand_in {
                let values = definition
                    .parameters
                    .iter()
                    .map(|(name, _)| run.get(site, name));
                let args = Args::of(Vec::from_iter(values));
                return run.call(stand_in, args);
            }
            let mut output = Output::default();
            run.body(site, &definition.body, &mut output)?;
            Ok(output.text.into())
        });
        result.or_else(|fault| match &fault.kind {
            EvalErrorKind::Return(value) if &*definition.name != "caller" => Ok(value.clone()),
            _ => Err(fault),
        })
    }
}

impl Object for Closure {
    fn type_name(&self) -> &'static str {
        "a macro"
    }

    fn text(&self) -> String {
        format!("<Macro '{}'>", self.definition.name)
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        let parameters = self.definition.parameters.iter();
        match name {
            "name" => Some(Value::Str(self.definition.name.clone())),
            "arguments" => Some(Value::tuple(Vec::from_iter(
                parameters.map(|(name, _)| Value::Str(name.clone())),
            ))),
            _ => None,
        }
    }

    fn is_callable(&self) -> bool {
        true
    }
}

impl Renderer<'_> {
    /// Runs a nested template or macro, within the depth limit. The caller then adds its own position to any error.
    pub(super) fn descend<T>(
        &mut self,
        name: &str,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return fail(format!(
                "`{name}` is nested more than {MAX_DEPTH} calls deep; does it call itself without end?"
            ));
        }
        self.spend(4)?;
        self.depth += 1;
        // Leaves room for the host's own work, which a macro may ask for at any depth.
        let result = stacker::maybe_grow(256 << 10, 4 << 20, || work(self));
        self.depth -= 1;
        result.map_err(|mut fault| {
            fault.has_position = false;
            fault
        })
    }
}

impl Interpreter for Renderer<'_> {
    fn call(&mut self, callee: &Value, args: Args) -> Result<Value> {
        if let Some(closure) = callee.downcast::<Closure>() {
            let package = &closure.site.source.package;
            if self.depth == 0 && !package.is_empty() {
                self.globals.called(package, &closure.definition.name);
            }
            return self.descend(&closure.definition.name, |run| closure.run(run, args));
        }
        if let Some(state) = callee.downcast::<Loop>() {
            return self.descend("loop", |run| state.recurse(run, &args.one("iterable")?));
        }
        match callee {
            Value::Object(object) => object.call(self, args),
            Value::Undefined(_) if self.is_lenient => Ok(callee.clone()),
            other => fail(format!("{} cannot be called", other.defined()?.type_name())),
        }
    }

    fn now(&self) -> chrono::DateTime<chrono::Utc> {
        self.globals.now()
    }

    fn render(&mut self, name: &str, text: &str) -> Result<String> {
        let source = Source::unnamed(text);
        self.spend(text.len() / 16)?;
        self.descend(name, |run| run.text(&source, &parse(&source)?))
    }
}
