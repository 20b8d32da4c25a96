//! What the names in one select can refer to.

use std::collections::HashSet;

use datafusion::common::{DFSchema, DataFusionError, Result};
use datafusion::sql::sqlparser::ast::{Expr, Ident, WindowSpec};
use itertools::Itertools;

use crate::sql::{errors, syntax};

const MOST_NAMES_LISTED: usize = 12;

#[derive(Clone)]
pub(super) struct Column {
    pub name: String,
    /// Bound syntax that yields the column.
    pub value: Expr,
}

impl Column {
    pub fn new(qualifier: &[String], name: &str) -> Self {
        let mut parts = qualifier
            .iter()
            .map(|part| syntax::exact(part))
            .collect_vec();
        let value = if parts.is_empty() {
            Expr::Identifier(syntax::exact(name))
        } else {
            parts.push(syntax::exact(name));
            Expr::CompoundIdentifier(parts)
        };
        Self {
            name: name.to_owned(),
            value,
        }
    }
}

/// One table in a `FROM`.
pub(super) struct Source {
    /// How the user may qualify its columns.
    pub name: Vec<String>,
    /// How the bound query does.
    pub alias: String,
    pub columns: Vec<Column>,
}

impl Source {
    /// Whether the names agree as far as both go, from the right: `main.t` is `t` and `db.main.t`.
    pub fn is_called(&self, qualifier: &[Ident]) -> bool {
        let mut pairs = self.name.iter().rev().zip(qualifier.iter().rev());
        !self.name.is_empty() && pairs.all(|(ours, theirs)| same(ours, &theirs.value))
    }
}

#[derive(Default)]
pub(super) struct Scope {
    pub sources: Vec<Source>,
    /// What `*` and unqualified names see: the sources' columns, with those of `USING` merged.
    pub columns: Vec<Column>,
    /// The definitions of `WINDOW`, bound.
    pub windows: Vec<(String, WindowSpec)>,
    /// The select list, once it is bound.
    pub outputs: Vec<Column>,
    /// The keys of `GROUP BY`, once they are bound, in a select that aggregates.
    pub groups: Option<Vec<Expr>>,
}

impl Scope {
    pub fn of_schema(schema: &DFSchema) -> Self {
        let mut scope = Self::default();
        for (qualifier, field) in schema.iter() {
            let name = qualifier.map(|name| name.to_vec()).unwrap_or_default();
            let column = Column::new(&name, field.name());
            scope.columns.push(column.clone());
            match scope.sources.iter_mut().find(|source| source.name == name) {
                Some(source) => source.columns.push(column),
                None => {
                    let alias = name.last().cloned().unwrap_or_default();
                    scope.sources.push(Source {
                        name,
                        alias,
                        columns: vec![column],
                    });
                }
            }
        }
        scope
    }

    /// The column that `parts` starts with, and how many parts name it. The rest are struct fields.
    pub fn column(&self, parts: &[Ident]) -> Result<Option<(&Column, usize)>> {
        for length in (1..=parts.len().min(4)).rev() {
            let (qualifier, name) = (&parts[..length - 1], &parts[length - 1]);
            let called = |column: &&Column| same(&column.name, &name.value);
            let found = if qualifier.is_empty() {
                self.columns.iter().filter(called).collect_vec()
            } else {
                let sources = self
                    .sources
                    .iter()
                    .filter(|source| source.is_called(qualifier));
                sources
                    .flat_map(|source| &source.columns)
                    .filter(called)
                    .collect()
            };
            match found[..] {
                [] => {}
                [column] => return Ok(Some((column, length))),
                _ => return Err(ambiguous(name, &found)),
            }
        }
        Ok(None)
    }

    /// The window that `OVER name` means.
    pub fn window(&self, name: &Ident) -> Result<WindowSpec> {
        let found = self
            .windows
            .iter()
            .find(|(known, _)| same(known, &name.value));
        let known = || {
            self.windows
                .iter()
                .map(|(known, _)| known.as_str())
                .collect()
        };
        found
            .map(|(_, window)| window.clone())
            .ok_or_else(|| not_found("window", std::slice::from_ref(name), known()))
    }

    /// Fills in `OVER (name ORDER BY ...)` from the named window. DataFusion would ignore the name.
    pub fn complete(&self, window: &mut WindowSpec) -> Result<()> {
        if let Some(name) = window.window_name.take() {
            let base = self.window(&name)?;
            window.partition_by.splice(..0, base.partition_by);
            window.order_by.splice(..0, base.order_by);
            window.window_frame = window.window_frame.take().or(base.window_frame);
        }
        Ok(())
    }

    pub fn output(&self, name: &Ident) -> Option<&Column> {
        self.outputs
            .iter()
            .find(|output| same(&output.name, &name.value))
    }

    /// The place in the select list, counted from 1, of the output that a bare name means.
    pub fn position_of_name(&self, expr: &Expr) -> Option<Expr> {
        let Expr::Identifier(name) = expr else {
            return None;
        };
        self.position(|output| same(&output.name, &name.value))
    }

    /// The place in the select list of a bound expression. A number is a place already.
    pub fn position_of_value(&self, expr: &Expr) -> Option<Expr> {
        self.position(|output| !matches!(expr, Expr::Value(_)) && output.value == *expr)
    }

    fn position(&self, wanted: impl Fn(&Column) -> bool) -> Option<Expr> {
        let index = self.outputs.iter().position(wanted)?;
        Some(syntax::position(index))
    }

    /// The error for a name that means nothing here.
    pub fn unknown(&self, parts: &[Ident]) -> DataFusionError {
        let [qualifier @ .., _] = parts else {
            return unknown_column(parts, &[]);
        };
        match self
            .sources
            .iter()
            .find(|source| source.is_called(qualifier))
        {
            _ if qualifier.is_empty() && self.columns.is_empty() => {
                unknown_column(parts, &self.outputs)
            }
            _ if qualifier.is_empty() => unknown_column(parts, &self.columns),
            Some(source) => unknown_column(parts, &source.columns),
            None => self.unknown_table(qualifier),
        }
    }

    pub fn unknown_table(&self, name: &[Ident]) -> DataFusionError {
        let tables = self.sources.iter().filter_map(|source| source.name.last());
        not_found("table", name, tables.map(String::as_str).collect())
    }
}

fn ambiguous(name: &Ident, found: &[&Column]) -> DataFusionError {
    let choices = found
        .iter()
        .map(|column| column.value.to_string().replace('"', ""));
    let message = format!(
        "column \"{}\" is ambiguous; write {}",
        name.value,
        choices.format(" or ")
    );
    errors::at(name.span, message)
}

pub(super) fn unknown_column(parts: &[Ident], columns: &[Column]) -> DataFusionError {
    not_found(
        "column",
        parts,
        columns.iter().map(|column| column.name.as_str()).collect(),
    )
}

/// Lists all the known names where they are few, and else the nearest.
fn not_found(kind: &str, parts: &[Ident], known: Vec<&str>) -> DataFusionError {
    let Some((first, last)) = parts.first().zip(parts.last()) else {
        return DataFusionError::Plan(format!("a {kind} has no name"));
    };
    let mut known = known.into_iter().unique().collect_vec();
    let hint = if known.is_empty() {
        String::new()
    } else if known.len() <= MOST_NAMES_LISTED {
        format!("; the {kind}s are {}", known.join(", "))
    } else {
        let wanted = last.value.to_lowercase();
        known.sort_by_cached_key(|name| strsim::damerau_levenshtein(&name.to_lowercase(), &wanted));
        format!(
            "; the nearest of {} are {}",
            known.len(),
            known[..5].join(", ")
        )
    };
    let name = parts.iter().map(|part| &part.value).join(".");
    errors::at(first.span, format!("{kind} \"{name}\" not found{hint}"))
}

/// Whether two names are equal but for case. As in DuckDB, only ASCII letters have one.
pub(super) fn same(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b)
}

/// The one of `names` that is `wanted`, letter for letter if there is such a one.
pub(in crate::sql) fn find_name<'a>(
    names: impl IntoIterator<Item = &'a String>,
    wanted: &str,
) -> Option<&'a String> {
    let alike = names.into_iter().filter(|name| same(name, wanted));
    alike.min_by_key(|name| *name != wanted)
}

/// Adds `_1`, `_2` and so on to names that came before, as DuckDB does when it stores a result.
pub(super) fn make_distinct<'a>(names: impl IntoIterator<Item = &'a mut String>) {
    let mut seen = HashSet::new();
    for name in names {
        let stem = name.clone();
        let mut repeats = 0;
        while !seen.insert(name.to_ascii_lowercase()) {
            repeats += 1;
            *name = format!("{stem}_{repeats}");
        }
    }
}
