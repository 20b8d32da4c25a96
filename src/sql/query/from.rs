//! The tables of a `FROM`, each of which adds a source to the scope.

use std::sync::Arc;

use datafusion::common::{Result, plan_datafusion_err};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{Ident, Spanned, TableAlias, TableFactor};
use itertools::Itertools;

use super::order::OrderedPlan;
use super::scope::{Column, Source};
use super::table_function::Call;
use super::{Planner, nodes};
use crate::sql::names::make_distinct;
use crate::sql::{errors, syntax};

impl Planner<'_> {
    /// Plans a table into the current scope, which must be empty. See [`Call`] for `keep_empty`.
    pub(super) fn table(&mut self, table: &TableFactor, keep_empty: bool) -> Result<LogicalPlan> {
        let (rows, name, alias) = match table {
            TableFactor::Table {
                name,
                alias,
                args,
                with_ordinality,
                version: None,
                sample: None,
                ..
            } => {
                let mut parts = syntax::parts(name);
                let last = parts.pop().unwrap_or_else(|| Ident::new(""));
                if let Some(args) = args {
                    let call = Call {
                        name: last,
                        args: &args.args,
                        with_ordinality: *with_ordinality,
                        keep_empty,
                    };
                    return self.function_source(call, alias.as_ref());
                }
                if *with_ordinality {
                    let message = "WITH ORDINALITY is not supported for files";
                    return Err(errors::unsupported_at(name.span(), message));
                }
                let rows = match self.inputs.get(&last.value) {
                    Some(plan) => self.read_input(&last.value, plan)?.into(),
                    None => self.read_cte(&last.value, parts.first().unwrap_or(&last))?,
                };
                let name = parts.into_iter().map(|part| part.value).collect();
                return self.add_source(rows, name, alias.as_ref());
            }
            TableFactor::Derived {
                subquery,
                alias,
                sample: None,
                ..
            } => (self.inner_query(subquery)?, "unnamed_subquery", alias),
            TableFactor::NestedJoin {
                table_with_joins,
                alias: None,
            } => return self.joined_tables(table_with_joins),
            TableFactor::NestedJoin {
                table_with_joins,
                alias,
            } => {
                let plan = self.in_new_scope(|planner| {
                    let plan = planner.joined_tables(table_with_joins)?;
                    planner.project_table(plan, planner.scope.columns.clone())
                })?;
                (plan.into(), "", alias)
            }
            TableFactor::Pivot { alias, .. } | TableFactor::Unpivot { alias, .. } => {
                let plan = self.in_new_scope(|planner| planner.pivot_or_unpivot(table))?;
                (plan.into(), "unnamed_pivot", alias)
            }
            other => return Err(errors::unsupported(other)),
        };
        self.add_source(rows, vec![name.to_owned()], alias.as_ref())
    }

    /// Computes `columns` as a table's, with distinct names.
    pub(super) fn project_table(
        &mut self,
        plan: LogicalPlan,
        mut columns: Vec<Column>,
    ) -> Result<LogicalPlan> {
        make_distinct(columns.iter_mut().map(|column| &mut column.name));
        self.project(plan, columns)
    }

    fn function_source(&mut self, call: Call, alias: Option<&TableAlias>) -> Result<LogicalPlan> {
        let name = call.name.value.to_lowercase();
        let plan = self.table_function(call)?;
        let mut alias = alias.cloned();
        let is_one_column = nodes::names(&plan).first() == Some(&name);
        let bare = alias.as_mut().filter(|alias| alias.columns.is_empty());
        let bare = bare.filter(|_| is_one_column);
        let renamed = bare.is_some();
        if let Some(alias) = bare {
            *alias = syntax::table_alias(alias.name.clone(), vec![alias.name.clone()]);
        }
        let plan = self.add_source(plan.into(), vec![name.clone()], alias.as_ref())?;
        if let Some(source) = self.scope.sources.last_mut().filter(|_| renamed) {
            let value = source.columns.first().map(|column| column.value.clone());
            source.synonym = value.map(|value| Column { name, value });
        }
        Ok(plan)
    }

    /// Makes `rows` the scope's one source, under `name` unless there is an alias.
    pub(super) fn add_source(
        &mut self,
        rows: OrderedPlan,
        name: Vec<String>,
        alias: Option<&TableAlias>,
    ) -> Result<LogicalPlan> {
        if let Some(alias) = alias.filter(|alias| alias.columns.len() > rows.width) {
            let (given, width) = (alias.columns.len(), rows.width);
            let message = format!("{given} names are given to {width} columns");
            return Err(errors::at(alias.name.span, message));
        }
        let OrderedPlan { plan, width, order } = renamed(rows, alias)?;
        let name = alias.map_or(name, |alias| vec![alias.name.value.clone()]);
        let last = name.last();
        let unique =
            self.unique_alias(last.ok_or_else(|| plan_datafusion_err!("a table has no name"))?);
        let plan = nodes::alias(plan, &unique)?;
        let qualifier = std::slice::from_ref(&unique);
        let names = nodes::names(&plan).into_iter();
        let mut columns = names
            .map(|name| Column::new(qualifier, &name))
            .collect_vec();
        let keys = order.into_iter();
        let keys =
            keys.map(|(index, options)| syntax::sort_key(columns[index].value.clone(), options));
        self.scope.order = keys.collect();
        columns.truncate(width);
        self.scope.columns.clone_from(&columns);
        self.scope.schema = Some(Arc::clone(plan.schema()));
        self.scope.sources.push(Source {
            name,
            alias: unique,
            columns,
            synonym: None,
            plan: Some(plan.clone()),
        });
        Ok(plan)
    }

    fn unique_alias(&self, name: &str) -> String {
        let sources = || self.outer.iter().flat_map(|scope| &scope.sources);
        let mut alias = name.to_owned();
        while sources().any(|source| source.alias == alias) {
            alias.push('\'');
        }
        alias
    }
}

/// Applies the list in `t(a, b)`, which may be short, and makes the names distinct.
pub(super) fn renamed(rows: OrderedPlan, alias: Option<&TableAlias>) -> Result<OrderedPlan> {
    let mut names = nodes::names(&rows.plan);
    let given = alias.iter().flat_map(|alias| &alias.columns);
    for (name, given) in names.iter_mut().take(rows.width).zip(given) {
        name.clone_from(&given.name.value);
    }
    make_distinct(&mut names);
    let plan = nodes::rename(rows.plan, names)?;
    Ok(OrderedPlan { plan, ..rows })
}
