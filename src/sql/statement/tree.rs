//! Builds the syntax of queries from parsed parts.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Distinct, Expr, Join, JoinOperator, ObjectName, Query, SelectItem, SetExpr, TableFactor,
    TableWithJoins, Value, WildcardAdditionalOptions, visit_expressions,
};

use crate::sql::syntax::{self, exact, query};

/// Selects `values`, under names that can hide no column.
pub(super) fn select(
    values: Vec<Expr>,
    from: Vec<TableWithJoins>,
    filter: Option<Expr>,
) -> Box<Query> {
    let item = |(position, expr)| SelectItem::ExprWithAlias {
        expr,
        alias: exact(&format!("__value_{position}")),
    };
    let mut select = syntax::select(values.into_iter().enumerate().map(item).collect(), None);
    (select.from, select.selection) = (from, filter);
    query(SetExpr::Select(select))
}

/// A query of [`select`], with each row once.
pub(super) fn distinct(mut query: Box<Query>) -> Box<Query> {
    if let SetExpr::Select(select) = &mut *query.body {
        select.distinct = Some(Distinct::Distinct);
    }
    query
}

pub(super) fn select_all(from: TableWithJoins) -> Box<Query> {
    let all = SelectItem::Wildcard(WildcardAdditionalOptions::default());
    let mut select = syntax::select(vec![all], None);
    select.from.push(from);
    query(SetExpr::Select(select))
}

pub(super) fn alone(relation: TableFactor) -> TableWithJoins {
    TableWithJoins {
        relation,
        joins: Vec::new(),
    }
}

pub(super) fn table(name: ObjectName, alias: Option<&str>) -> TableWithJoins {
    alone(TableFactor::Table {
        name,
        alias: alias.map(|alias| syntax::table_alias(exact(alias), Vec::new())),
        args: None,
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    })
}

pub(super) fn named(parts: &[impl AsRef<str>], alias: Option<&str>) -> TableWithJoins {
    let parts: Vec<_> = parts.iter().map(|part| exact(part.as_ref())).collect();
    table(ObjectName::from(parts), alias)
}

pub(super) fn join(
    mut left: TableWithJoins,
    join_operator: JoinOperator,
    right: TableWithJoins,
) -> TableWithJoins {
    left.joins.push(Join {
        relation: right.relation,
        global: false,
        join_operator,
    });
    left
}

pub(super) fn column(table: &str, name: &str) -> Expr {
    Expr::CompoundIdentifier(vec![exact(table), exact(name)])
}

pub(super) fn null() -> Expr {
    Expr::value(Value::Null)
}

pub(super) fn has_subquery(expr: &Expr) -> bool {
    let found = visit_expressions(expr, |part| match part {
        Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}
