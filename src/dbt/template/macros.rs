//! The macros of a project, of its packages and of dbt itself, and the rules for finding one.
//!
//! Files are only scanned for their blocks. A macro is parsed when it is first called, and the
//! built-in ones are scanned only once a template asks for a name that nothing else has.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock, OnceLock};

use indexmap::IndexMap;

use super::blocks::{Block, blocks};
use super::jinja::{MacroDefinition, parse_definition};
use super::python::{self, EvalError, EvalErrorKind, Source};
use crate::error::{Error, Result};

/// The package of the built-in macros.
pub(super) const DBT: &str = "dbt";

type MacrosByName = IndexMap<String, Macro>;

static BUILTIN: LazyLock<MacrosByName> = LazyLock::new(|| {
    let mut macros = Macros::default();
    for text in [
        include_str!("builtin/context.sql"),
        include_str!("builtin/functions.sql"),
        include_str!("builtin/strategies.sql"),
        include_str!("builtin/tests.sql"),
    ] {
        // This cannot fail: a unit test parses every built-in macro.
        let _ = macros.add_file(DBT, "", text);
    }
    macros.packages.swap_remove(DBT).unwrap_or_default()
});

/// A `{% macro %}`, `{% test %}` or `{% docs %}` block.
pub(crate) struct Macro {
    pub(crate) package: String,
    pub(crate) name: String,
    pub(crate) path: String,
    pub(super) source: Arc<Source>,
    whole: Range<usize>,
    body: Range<usize>,
    /// An error is a message and its offset.
    parsed: OnceLock<Result<Arc<MacroDefinition>, (String, usize)>>,
}

impl Macro {
    fn new(source: &Arc<Source>, name: String, block: Block) -> Self {
        Self {
            package: source.package.clone(),
            name,
            path: source.path.clone(),
            source: Arc::clone(source),
            whole: block.whole,
            body: block.body,
            parsed: OnceLock::new(),
        }
    }

    pub(crate) fn is_built_in(&self) -> bool {
        self.package == DBT
    }

    /// The block with its tags.
    pub(crate) fn text(&self) -> &str {
        &self.source.text[self.whole.clone()]
    }

    /// The block without its tags.
    pub(crate) fn body(&self) -> &str {
        &self.source.text[self.body.clone()]
    }

    pub(super) fn definition(&self) -> python::Result<Arc<MacroDefinition>> {
        let parsed = self.parsed.get_or_init(|| {
            let parsed = parse_definition(&self.source, self.whole.clone(), &self.name);
            parsed.map(Arc::new).map_err(|fault| {
                let at = fault.trace.first().map_or(self.whole.start, |it| it.at);
                (fault.message, at)
            })
        });
        parsed.clone().map_err(|(message, at)| {
            let mut fault = EvalError::new(EvalErrorKind::Error, message).at(&self.source, at);
            fault.has_position = false;
            fault
        })
    }
}

/// Macros and docs blocks, by package and name.
#[derive(Default)]
pub(crate) struct Macros {
    root: String,
    adapter: String,
    packages: IndexMap<String, MacrosByName>,
    docs: IndexMap<String, MacrosByName>,
    search_orders: HashMap<String, Vec<String>>,
    materializations: Vec<CustomMaterialization>,
}

/// A `{% materialization %}` block.
pub(crate) struct CustomMaterialization {
    pub(crate) name: String,
    /// The type of adapter that it is for, or `default`.
    pub(crate) adapter: String,
    pub(crate) package: String,
    pub(crate) path: String,
}

/// The `duckdb` of `, adapter='duckdb', supported_languages=['sql']`.
fn adapter_of(arguments: &str) -> &str {
    let given = arguments.split(',').find_map(|argument| {
        let (key, value) = argument.split_once('=')?;
        (key.trim() == "adapter").then(|| value.trim().trim_matches(['\'', '"']))
    });
    given.unwrap_or("default")
}

fn source(package: &str, path: &str, text: &str) -> Arc<Source> {
    Arc::new(Source {
        path: path.to_owned(),
        package: package.to_owned(),
        text: text.into(),
        is_whole_file: true,
    })
}

fn insert(package: &mut MacrosByName, kind: &str, new: Macro) -> Result<()> {
    if let Some(first) = package.get(&new.name) {
        let (name, first) = (&new.name, &first.path);
        let cause = format!("the {kind} `{name}` is also defined in {first}; rename one of them");
        return Err(Error::file(&new.path, cause));
    }
    package.insert(new.name.clone(), new);
    Ok(())
}

impl Macros {
    /// For the project `root`, whose target is of the type `adapter`.
    pub(crate) fn new(root: &str, adapter: &str) -> Self {
        let mut macros = Self {
            root: root.to_owned(),
            adapter: adapter.to_owned(),
            ..Self::default()
        };
        macros.add_package(root);
        macros
    }

    pub(crate) fn add_package(&mut self, name: &str) {
        self.packages.entry(name.to_owned()).or_default();
    }

    pub(crate) fn add_file(&mut self, package: &str, path: &str, text: &str) -> Result<()> {
        let source = source(package, path, text);
        let macros = self.packages.entry(package.to_owned()).or_default();
        for block in blocks(
            path,
            text,
            &["macro", "test", "data_test", "materialization"],
        )? {
            let name = match block.keyword {
                "macro" => block.name.to_owned(),
                "materialization" => {
                    self.materializations.push(CustomMaterialization {
                        name: block.name.to_owned(),
                        adapter: adapter_of(block.arguments).to_owned(),
                        package: package.to_owned(),
                        path: path.to_owned(),
                    });
                    continue;
                }
                _ => format!("test_{}", block.name),
            };
            insert(macros, "macro", Macro::new(&source, name, block))?;
        }
        Ok(())
    }

    pub(crate) fn add_docs(&mut self, package: &str, path: &str, text: &str) -> Result<()> {
        let source = source(package, path, text);
        let docs = self.docs.entry(package.to_owned()).or_default();
        for block in blocks(path, text, &["docs"])? {
            insert(
                docs,
                "docs block",
                Macro::new(&source, block.name.to_owned(), block),
            )?;
        }
        Ok(())
    }

    /// An entry of `dispatch:`.
    pub(crate) fn set_search_order(&mut self, namespace: &str, packages: Vec<String>) {
        self.search_orders.insert(namespace.to_owned(), packages);
    }

    /// The macros of the project and its packages.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Macro> {
        self.packages.values().flat_map(MacrosByName::values)
    }

    pub(crate) fn built_in(&self, name: &str) -> Option<&Macro> {
        self.get(DBT, name)
    }

    pub(crate) fn docs(&self) -> impl Iterator<Item = &Macro> {
        self.docs.values().flat_map(MacrosByName::values)
    }

    pub(crate) fn materializations(&self) -> &[CustomMaterialization] {
        &self.materializations
    }

    pub(super) fn root(&self) -> &str {
        &self.root
    }

    pub(super) fn adapter(&self) -> &str {
        match self.adapter.as_str() {
            "" => "duckdb",
            adapter => adapter,
        }
    }

    pub(super) fn package_names(&self) -> impl Iterator<Item = &str> {
        self.packages.keys().map(String::as_str).chain([DBT])
    }

    pub(super) fn package(&self, name: &str) -> Option<&MacrosByName> {
        match name {
            DBT => Some(&BUILTIN),
            _ => self.packages.get(name),
        }
    }

    /// Looks up a macro. A built-in one also answers to `default__<name>` and `duckdb__<name>`.
    pub(super) fn get(&self, package: &str, name: &str) -> Option<&Macro> {
        let plain = match name.split_once("__") {
            Some(("default" | "duckdb", plain)) if package == DBT => plain,
            _ => name,
        };
        self.package(package)?.get(plain)
    }

    /// The user's macro for an unqualified `name` in the nodes of `package`: the package's own, or else the root
    /// project's.
    pub(super) fn own(&self, package: &str, name: &str) -> Option<&Macro> {
        (self.packages.get(package).and_then(|it| it.get(name)))
            .or_else(|| self.get(&self.root, name))
    }

    /// The macro that `name` or `package.name` means in the nodes of `from`. A generic test may
    /// also be that of any package.
    pub(crate) fn find(&self, from: &str, name: &str) -> Option<&Macro> {
        if let Some((package, name)) = name.split_once('.') {
            return self.get(package, name);
        }
        let found = self.own(from, name).or_else(|| self.get(DBT, name));
        found.or_else(|| {
            name.starts_with("test_")
                .then(|| self.anywhere(name).next())?
        })
    }

    /// The macros of this name, in the project and its packages.
    pub(super) fn anywhere(&self, name: &str) -> impl Iterator<Item = &Macro> + use<'_> {
        let found = self.packages.values().filter_map(|it| it.get(name));
        found.collect::<Vec<_>>().into_iter()
    }

    pub(crate) fn doc(&self, packages: &[&str], name: &str) -> Option<&Macro> {
        packages
            .iter()
            .find_map(|package| self.docs.get(*package)?.get(name))
    }

    /// The dispatch candidates for `name` in `package`, best first. The root project was written for its target's
    /// adapter, so that variant comes first. In a package it comes last, since the SQL runs in DuckDB's dialect.
    pub(super) fn forms(&self, package: &str, name: &str) -> [String; 3] {
        let prefixes = match package == self.root {
            true => [self.adapter(), "duckdb", "default"],
            false => ["duckdb", "default", self.adapter()],
        };
        prefixes.map(|prefix| format!("{prefix}__{name}"))
    }

    /// The packages that `adapter.dispatch` searches for a node of `from`.
    pub(super) fn search_order<'a>(
        &'a self,
        from: &'a str,
        namespace: Option<&'a str>,
    ) -> Vec<&'a str> {
        match namespace.map(|name| (name, self.search_orders.get(name))) {
            Some((_, Some(order))) if !order.is_empty() => {
                order.iter().map(String::as_str).collect()
            }
            Some((name, _)) if self.package_names().any(|it| it == name) => vec![&self.root, name],
            _ => vec![from, &self.root, DBT],
        }
    }

    pub(super) fn dispatch<'a>(
        &self,
        packages: impl IntoIterator<Item = &'a str>,
        name: &str,
    ) -> Option<&Macro> {
        packages.into_iter().find_map(|package| {
            (self.forms(package, name).iter()).find_map(|form| self.get(package, form))
        })
    }

    /// The user's override of a built-in macro, such as `duckdb__dateadd`.
    pub(super) fn stand_in(&self, name: &str) -> Option<&Macro> {
        let order = self.search_order(&self.root, Some(DBT));
        self.dispatch(order.into_iter().take_while(|it| *it != DBT), name)
    }

    /// The user's macro that runs in place of dbt's `name` for the nodes of `package`.
    pub(crate) fn replacing(&self, package: &str, name: &str) -> Option<&Macro> {
        self.own(package, name).or_else(|| self.stand_in(name))
    }

    /// The user's macro that dbt would call instead of its own `name` while building a node of `package`. `prefixes`
    /// are the dispatch prefixes, best first, or empty if dbt does not dispatch it.
    pub(crate) fn overriding(
        &self,
        package: &str,
        name: &str,
        prefixes: &[&str],
    ) -> Option<&Macro> {
        self.own(package, name).or_else(|| {
            let order = self.search_order(&self.root, Some(DBT)).into_iter();
            order.take_while(|it| *it != DBT).find_map(|package| {
                let mut forms = prefixes.iter().map(|prefix| format!("{prefix}__{name}"));
                forms.find_map(|form| self.get(package, &form))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_macro_parses() {
        for name in ["run_query", "date_spine", "get_merge_sql", "test_unique"] {
            assert!(
                BUILTIN.contains_key(name),
                "the file of {name} has a mistake"
            );
        }
        for (name, builtin) in BUILTIN.iter() {
            let fault = builtin.definition().err().map(|fault| fault.message);
            assert_eq!(fault, None, "{name}");
        }
    }
}
