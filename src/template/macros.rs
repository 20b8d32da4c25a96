//! The project's macros. Each is cut out of its file and compiled on first use, so that blocks
//! which only dbt's Jinja knows (`test`, `materialization`) and unused macros cost nothing.

use std::collections::HashMap;
use std::error::Error as _;

use minijinja::{State, Value};

use super::blocks::{TAG, padding};
use super::invalid;
use crate::error::{Error, Result};

/// The name that every macro has inside its own template. A macro that calls itself then goes
/// through the context like any other call, so `return` leaves one level and not all of them.
const ENTRY: &str = "__macro__";

#[derive(Debug)]
struct Macro {
    file: String,
    /// Starts with a blank line for each line above the macro, so line numbers are the file's.
    source: String,
}

/// Macros by name.
#[derive(Debug, Default)]
pub(crate) struct Macros {
    macros: HashMap<String, Macro>,
    materializations: HashMap<String, String>,
}

impl Macros {
    pub(crate) fn add_file(&mut self, file: &str, text: &str) -> Result<()> {
        let fail = |cause| Error::File {
            path: file.to_owned(),
            cause,
        };
        let mut open = Vec::new();
        for tag in TAG.captures_iter(text) {
            if let (Some(kind), Some(name)) = (tag.name("kind"), tag.name("name")) {
                match kind.as_str() {
                    "macro" => open.push((tag.get_match().start(), name)),
                    "materialization" => {
                        self.materializations
                            .insert(name.as_str().to_owned(), file.to_owned());
                    }
                    _ => {}
                }
            } else if let Some(end) = tag.name("end")
                && let Some((start, name)) = open.pop()
                && open.is_empty()
            {
                let source = format!(
                    "{}{}{ENTRY}{}",
                    padding(&text[..start]),
                    &text[start..name.start()],
                    &text[name.end()..end.end()],
                );
                let (name, file) = (name.as_str(), file.to_owned());
                if let Some(first) = self.macros.insert(name.to_owned(), Macro { file, source }) {
                    return Err(fail(format!(
                        "the macro `{name}` is also defined in {}; rename one of them",
                        first.file
                    )));
                }
            }
        }
        match open.first() {
            Some((_, name)) => Err(fail(format!(
                "the macro `{}` has no {{% endmacro %}}",
                name.as_str()
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.macros.contains_key(name)
    }

    /// The macro that dbt would call in place of its own `name` under `adapter`.
    pub(crate) fn overriding(&self, name: &str, adapter: &str) -> Option<String> {
        [
            name.to_owned(),
            format!("{adapter}__{name}"),
            format!("default__{name}"),
        ]
        .into_iter()
        .find(|candidate| self.contains(candidate))
    }

    /// The file in which the project defines its own materialization of this name.
    pub(crate) fn materialization(&self, name: &str) -> Option<&str> {
        self.materializations.get(name).map(String::as_str)
    }

    /// The source of the template that [`Self::call`] asks for.
    pub(super) fn source(&self, key: &str) -> Option<String> {
        let (_, name) = key.rsplit_once('\0')?;
        self.text(name).map(str::to_owned)
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        Some(&self.macros.get(name)?.source)
    }

    pub(super) fn call(
        &self,
        state: &State,
        name: &str,
        args: &[Value],
        context: Value,
    ) -> Result<Value, minijinja::Error> {
        let file = self.macros.get(name).map_or("", |found| &found.file);
        let template = state.env().get_template(&format!("{file}\0{name}"))?;
        let output = template
            .render_captured(context)?
            .with_state_mut(|state| state.call_macro(ENTRY, args));
        output.map(Value::from).or_else(|error| {
            let returned = error.source().and_then(|source| source.downcast_ref());
            match returned {
                Some(Returned(value)) => Ok(value.clone()),
                None => Err(error),
            }
        })
    }
}

/// The user's file behind a template's name.
pub(super) fn file_of(template: &str) -> &str {
    template.split('\0').next().unwrap_or(template)
}

/// Jinja has no early exit, so `return` travels as an error up to the macro's call.
#[derive(Debug, thiserror::Error)]
#[error("a macro's result")]
struct Returned(Value);

pub(super) fn return_value(value: Value) -> Result<Value, minijinja::Error> {
    Err(invalid("return() works only inside a macro").with_source(Returned(value)))
}
