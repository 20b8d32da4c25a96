//! Builds the syntax of queries from parsed parts.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CaseWhen, Distinct, Expr, GroupByExpr, Join, JoinOperator, ObjectName, Query,
    Select, SelectFlavor, SelectItem, SetExpr, TableAlias, TableFactor, TableWithJoins, Value,
    WildcardAdditionalOptions, visit_expressions,
};

use crate::sql::syntax::{binary, call, exact, query};

pub(super) fn select(
    projection: Vec<SelectItem>,
    from: Vec<TableWithJoins>,
    selection: Option<Expr>,
) -> Box<Query> {
    query(SetExpr::Select(Box::new(Select {
        select_token: AttachedToken::empty(),
        optimizer_hints: Vec::new(),
        distinct: None,
        select_modifiers: None,
        top: None,
        top_before_distinct: false,
        projection,
        exclude: None,
        into: None,
        from,
        lateral_views: Vec::new(),
        prewhere: None,
        selection,
        connect_by: Vec::new(),
        group_by: GroupByExpr::Expressions(Vec::new(), Vec::new()),
        cluster_by: Vec::new(),
        distribute_by: Vec::new(),
        sort_by: Vec::new(),
        having: None,
        named_window: Vec::new(),
        qualify: None,
        window_before_qualify: false,
        value_table_mode: None,
        flavor: SelectFlavor::Standard,
    })))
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
    select(vec![all], vec![from], None)
}

/// A select list whose names can hide no column.
pub(super) fn numbered(values: impl IntoIterator<Item = Expr>) -> Vec<SelectItem> {
    let item = |(position, expr)| SelectItem::ExprWithAlias {
        expr,
        alias: exact(&format!("__value_{position}")),
    };
    values.into_iter().enumerate().map(item).collect()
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
        alias: alias.map(|alias| TableAlias {
            explicit: true,
            name: exact(alias),
            columns: Vec::new(),
            at: None,
        }),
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

/// `wanted`, unless one of `earlier` holds. Each is computed only for rows that got past those before.
pub(super) fn unless(earlier: &[Expr], wanted: Option<Expr>) -> Option<Expr> {
    if earlier.is_empty() {
        return wanted;
    }
    let number = |digit: &str| Expr::value(Value::Number(digit.to_owned(), false));
    let when = |condition: Expr, result: &str| CaseWhen {
        condition,
        result: number(result),
    };
    let wanted = wanted.unwrap_or_else(|| Expr::value(Value::Boolean(true)));
    let earlier = earlier.iter().map(|condition| when(condition.clone(), "0"));
    let choice = Expr::Case {
        case_token: AttachedToken::empty(),
        end_token: AttachedToken::empty(),
        operand: None,
        conditions: earlier.chain([when(wanted, "1")]).collect(),
        else_result: None,
    };
    // The call keeps the optimizer from taking the CASE apart, and running its parts on any row.
    Some(binary(
        call("abs", [choice]),
        BinaryOperator::Eq,
        number("1"),
    ))
}

pub(super) fn has_subquery(expr: &Expr) -> bool {
    let found = visit_expressions(expr, |part| match part {
        Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}
