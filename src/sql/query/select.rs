//! One select, with its clauses in the order in which they apply.

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Distinct, Expr as Sql, Ident, OrderBy, Select, SelectItem,
    SelectItemQualifiedWildcardKind, WildcardAdditionalOptions,
};
use itertools::Itertools;

use super::call::{is_aggregate, is_window};
use super::order::OrderedPlan;
use super::scope::Column;
use super::subquery::is_subquery;
use super::typed::{column_of, with_hashable_keys};
use super::unnest::is_unnest;
use super::{Planner, nodes};
use crate::sql::syntax::{self, Star};
use crate::sql::{errors, size};

impl Planner<'_> {
    /// Plans `select` in the current scope, which must be empty.
    pub(super) fn select(
        &mut self,
        select: &Select,
        order: Option<&OrderBy>,
    ) -> Result<OrderedPlan> {
        self.scope.names_its_columns = (select.projection.iter()).all(|item| {
            matches!(
                item,
                SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. }
            )
        });
        let mut plan = self.tables(&select.from)?;
        self.scope.windows.clone_from(&select.named_window);
        for item in &select.projection {
            self.select_item(item)?;
        }
        if self.scope.outputs.is_empty() {
            return plan_err!("EXCLUDE leaves no columns to select");
        }
        if let Some(mut test) = self.bind_condition(select.selection.as_ref())? {
            self.forbid(&mut test, "WHERE")?;
            plan = self.filter(plan, test)?;
        }
        let mut grouping = self.grouping(&select.group_by)?;
        let state = self.state;
        let aggregates = |sql: &Sql| is_aggregate(state, sql);
        if select.having.is_some() || self.outputs_hold(&aggregates) {
            grouping.get_or_insert_default();
        }
        self.scope.groups = grouping.as_ref().map(|grouping| grouping.keys.clone());
        let mut having = self.bind_condition(select.having.as_ref())?;
        let mut qualify = self.bind_condition(select.qualify.as_ref())?;
        let keeps_order = grouping.is_none()
            && select.distinct != Some(Distinct::Distinct)
            && !self.scope.order.is_empty()
            && !self.outputs_hold(&is_unnest);
        let mut shape = self.bind_output(select.distinct.as_ref(), order, keeps_order)?;

        let values = shape.columns.iter_mut().map(|column| &mut column.value);
        let mut later = values.chain(&mut qualify).collect_vec();
        let mut hidden = later.iter_mut().skip(self.scope.outputs.len());
        if hidden.any(|sql| syntax::contains(sql, &aggregates)) {
            grouping.get_or_insert_default();
        }
        if let Some(grouping) = grouping {
            let all = later.iter_mut().map(|sql| &mut **sql).chain(&mut having);
            plan = self.aggregate(plan, grouping, all.collect())?;
            self.scope.order.clear();
        }
        if let Some(mut test) = having {
            self.forbid(&mut test, "HAVING")?;
            plan = self.filter(plan, test)?;
        }
        let has_windows = later
            .iter_mut()
            .any(|sql| syntax::contains(sql, &is_window));
        if has_windows {
            plan = self.windows(plan, later)?;
        }
        match qualify {
            Some(test) if has_windows => plan = self.filter(plan, test)?,
            Some(mut test) => {
                let message = "QUALIFY needs a window function, in it or in the select list";
                return Err(errors::at(syntax::span_of(&mut test), message));
            }
            None => {}
        }
        self.project_output(plan, shape)
    }

    fn outputs_hold(&mut self, wanted: &dyn Fn(&Sql) -> bool) -> bool {
        let mut outputs = self.scope.outputs.iter_mut();
        outputs.any(|output| syntax::contains(&mut output.value, wanted))
    }

    /// Adds the item's columns to the scope's outputs.
    fn select_item(&mut self, item: &SelectItem) -> Result<()> {
        let star = |table, options: &WildcardAdditionalOptions| Star {
            table,
            options: options.clone(),
        };
        let columns = match item {
            SelectItem::Wildcard(options) => self.star(star(Vec::new(), options))?,
            SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(table),
                options,
            ) => self.star(star(syntax::parts(table), options))?,
            SelectItem::UnnamedExpr(sql) => match self.expand_item(sql, None)? {
                Some(columns) => columns,
                None => vec![Column {
                    name: self.default_name(sql)?,
                    value: self.bind(sql.clone())?,
                }],
            },
            SelectItem::ExprWithAlias { expr, alias } => {
                match self.expand_item(expr, Some(alias))? {
                    Some(columns) => columns,
                    None => {
                        let value = self.bind(expr.clone())?;
                        self.scope.aliased.push(self.scope.outputs.len());
                        let name = alias.value.clone();
                        vec![Column { name, value }]
                    }
                }
            }
            other => return Err(errors::unsupported(other)),
        };
        self.scope.outputs.extend(columns);
        size::check_width(self.scope.outputs.len())
    }

    /// The columns of an item that stands for several: one with a star, or a struct's `unnest`.
    fn expand_item(&mut self, sql: &Sql, alias: Option<&Ident>) -> Result<Option<Vec<Column>>> {
        match self.expand(&mut sql.clone(), alias)? {
            None => self.unnest_struct(sql),
            found => Ok(found),
        }
    }

    /// A condition with `COLUMNS(...)` must hold for each of them.
    fn bind_condition(&mut self, test: Option<&Sql>) -> Result<Option<Sql>> {
        let mut tests = Vec::new();
        for term in test.cloned().into_iter().flat_map(conjuncts) {
            tests.extend(self.bind_each(&term)?);
        }
        Ok(tests.into_iter().tree_reduce(syntax::and))
    }

    /// Keeps the rows that meet a bound `test`.
    pub(super) fn filter(&mut self, mut plan: LogicalPlan, test: Sql) -> Result<LogicalPlan> {
        let (mut plain, mut with_subquery) = (Vec::new(), Vec::new());
        for mut term in conjuncts(test) {
            match syntax::contains(&mut term, &is_subquery) {
                true => with_subquery.push(term),
                false => plain.push(term),
            }
        }
        if let Some(test) = plain.into_iter().tree_reduce(syntax::and) {
            let test = self.condition(test, plan.schema())?;
            plan = nodes::filter(plan, with_hashable_keys(test))?;
        }
        for term in with_subquery {
            plan = self.filter_by_subquery(plan, term)?;
        }
        Ok(plan)
    }

    /// Computes bound `columns`, whose names are distinct.
    pub(super) fn project(
        &mut self,
        plan: LogicalPlan,
        mut columns: Vec<Column>,
    ) -> Result<LogicalPlan> {
        if passes_all_on(&columns, &plan) {
            return Ok(plan);
        }
        let values = columns.iter_mut().map(|column| &mut column.value);
        let mut plan = self.unnest(plan, values.collect(), false)?;
        let values = columns.iter_mut().map(|column| &mut column.value);
        self.join_siblings(&mut plan, values.collect())?;
        let mut exprs = Vec::new();
        for Column { name, value } in columns {
            exprs.push(nodes::named(self.evaluate(&mut plan, value)?.expr, &name));
        }
        nodes::project(plan, exprs)
    }
}

/// Whether `columns` are those of `plan` as they are, as in the `select *` with which most CTEs start.
fn passes_all_on(columns: &[Column], plan: &LogicalPlan) -> bool {
    let is_same = |(column, (table, field)): (&Column, (Option<&_>, &FieldRef))| {
        column.name == *field.name()
            && column_of(&column.value)
                .is_some_and(|it| it.name == column.name && it.relation.as_ref() == table)
    };
    matches!(plan, LogicalPlan::SubqueryAlias(_))
        && columns.len() == plan.schema().fields().len()
        && columns.iter().zip(plan.schema().iter()).all(is_same)
}

/// The terms that `AND` joins, from left to right.
pub(super) fn conjuncts(test: Sql) -> Vec<Sql> {
    let (mut terms, mut pending) = (Vec::new(), vec![test]);
    while let Some(term) = pending.pop() {
        match term {
            Sql::BinaryOp {
                left,
                op: BinaryOperator::And,
                right,
            } => pending.extend([*right, *left]),
            term => terms.push(term),
        }
    }
    terms
}
