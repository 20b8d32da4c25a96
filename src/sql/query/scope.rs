//! What the names in one select can refer to.

use std::sync::Arc;

use datafusion::common::{DFSchema, DFSchemaRef, DataFusionError, Result};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{Expr as Sql, Ident, NamedWindowDefinition, OrderByExpr};
use itertools::Itertools;

use crate::sql::names::{nearest, same};
use crate::sql::{errors, syntax};

const MAX_NAMES_LISTED: usize = 12;

#[derive(Clone)]
pub(super) struct Column {
    pub name: String,
    /// Bound syntax that yields the column.
    pub value: Sql,
}

impl Column {
    pub fn new(qualifier: &[String], name: &str) -> Self {
        let mut parts = Vec::from_iter(qualifier.iter().map(|part| syntax::exact(part)));
        let value = if parts.is_empty() {
            Sql::Identifier(syntax::exact(name))
        } else {
            parts.push(syntax::exact(name));
            Sql::CompoundIdentifier(parts)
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
    /// Its qualifier in the plan. It is unique across scopes, so that outer columns stay distinct.
    pub alias: String,
    pub columns: Vec<Column>,
    /// The column of `range(3) r` is called `r`, but answers to `range` too.
    pub synonym: Option<Column>,
    /// `None` if only its schema is known.
    pub plan: Option<LogicalPlan>,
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
    /// The sources' columns as the plan has them.
    pub schema: Option<DFSchemaRef>,
    /// The order of the one source, if it is a query with `ORDER BY`.
    pub order: Vec<OrderByExpr>,
    /// Whether the select list has no star.
    pub names_its_columns: bool,
    pub windows: Vec<NamedWindowDefinition>,
    /// The select list so far, and the indices in it of the items that have an alias.
    pub outputs: Vec<Column>,
    pub aliased: Vec<usize>,
    /// The keys of `GROUP BY`, once they are bound, in a select that aggregates.
    pub groups: Option<Vec<Sql>>,
    /// Whether the expression being bound is inside an aggregate.
    pub in_aggregate: bool,
    pub lambda_parameters: Vec<String>,
    /// The column that `COLUMNS(...)` stands for, in this copy of its expression.
    pub expanding: Option<Column>,
}

impl Scope {
    pub fn of_schema(schema: &DFSchema) -> Self {
        let mut scope = Self {
            schema: Some(Arc::new(schema.clone())),
            ..Self::default()
        };
        for (qualifier, field) in schema.iter() {
            let name = qualifier.map(|name| name.to_vec()).unwrap_or_default();
            let column = Column::new(&name, field.name());
            scope.columns.push(column.clone());
            match scope.sources.iter_mut().find(|source| source.name == name) {
                Some(source) => source.columns.push(column),
                None => scope.sources.push(Source {
                    alias: name.last().cloned().unwrap_or_default(),
                    name,
                    columns: vec![column],
                    synonym: None,
                    plan: None,
                }),
            }
        }
        scope
    }

    pub fn schema_or_empty(&self) -> DFSchemaRef {
        (self.schema.clone()).unwrap_or_else(|| Arc::new(DFSchema::empty()))
    }

    /// The column that `parts` starts with, and how many parts name it. The rest are struct fields.
    pub fn column(&self, parts: &[Ident]) -> Result<Option<(&Column, usize)>> {
        for length in (1..=parts.len().min(4)).rev() {
            let (qualifier, name) = (&parts[..length - 1], &parts[length - 1]);
            let called = |column: &&Column| same(&column.name, &name.value);
            let sources = self.sources.iter();
            let sources = sources.filter(|source| source.is_called(qualifier));
            // In `o.address.city`, `o` is no schema of a table that is called `address`.
            let sources = sources.filter(|source| qualifier.len() <= source.name.len());
            let mut found = if qualifier.is_empty() {
                self.columns.iter().filter(called).collect_vec()
            } else {
                let columns = sources.clone().flat_map(|source| &source.columns);
                columns.filter(called).collect()
            };
            if found.is_empty() {
                found.extend(sources.flat_map(|source| &source.synonym).filter(called));
            }
            match found[..] {
                [] => {}
                [column] => return Ok(Some((column, length))),
                _ => return Err(ambiguous(name, &found)),
            }
        }
        Ok(None)
    }

    pub fn source(&self, name: &[Ident]) -> Option<&Source> {
        self.sources.iter().find(|source| source.is_called(name))
    }

    /// The index in the select list of the last item with this alias.
    pub fn alias(&self, name: &Ident) -> Option<usize> {
        let mut indices = self.aliased.iter().copied();
        indices.rfind(|&index| same(&self.outputs[index].name, &name.value))
    }

    /// The index in the select list of the item that a bare name means.
    pub fn output(&self, name: &Ident) -> Option<usize> {
        let called = |output: &Column| same(&output.name, &name.value);
        self.alias(name)
            .or_else(|| self.outputs.iter().position(called))
    }

    /// The error for a name that means nothing here.
    pub fn unknown(&self, parts: &[Ident]) -> DataFusionError {
        match parts {
            [qualifier @ .., _] if !qualifier.is_empty() => match self.source(qualifier) {
                Some(source) => unknown_column(parts, &source.columns),
                None => self.unknown_table(qualifier),
            },
            _ => {
                let aliases = self.aliased.iter().map(|&index| &self.outputs[index]);
                unknown_column(parts, self.columns.iter().chain(aliases))
            }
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

pub(super) fn unknown_column<'a>(
    parts: &[Ident],
    columns: impl IntoIterator<Item = &'a Column>,
) -> DataFusionError {
    let names = columns.into_iter().map(|column| column.name.as_str());
    not_found("column", parts, names.collect())
}

/// Suggests a name that is near, and else lists the known ones if they are few.
pub(super) fn not_found(kind: &str, parts: &[Ident], known: Vec<&str>) -> DataFusionError {
    let Some((first, last)) = parts.first().zip(parts.last()) else {
        return DataFusionError::Plan(format!("a {kind} has no name"));
    };
    let known = known.into_iter().unique().collect_vec();
    let hint = match nearest(known.iter().copied(), &last.value) {
        Some(near) => format!("; did you mean \"{near}\"?"),
        None if (1..=MAX_NAMES_LISTED).contains(&known.len()) => {
            format!("; the {kind}s are {}", known.join(", "))
        }
        None => String::new(),
    };
    let parts = parts.iter().map(|part| part.value.clone()).collect_vec();
    let message = format!("{kind} \"{}\" not found{hint}", parts.join("."));
    errors::Mistake::UnknownName(parts).attach(errors::at(first.span, message))
}
