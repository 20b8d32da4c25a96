//! Joins. The right side is planned in a scope of its own, within the left side's, so that it may
//! use the left side's columns with or without the word `LATERAL`.

use std::mem;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::logical_expr::{JoinType, LogicalPlan, TableScan};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr as Sql, Ident, Join, JoinConstraint, JoinOperator, Spanned, TableFactor,
    TableWithJoins, Value,
};
use itertools::Itertools;

use super::order::sort_by;
use super::scope::{Column, unknown_column};
use super::subquery::is_subquery;
use super::typed::with_hashable_keys;
use super::{Planner, nodes};
use crate::sql::errors::unsupported_err;
use crate::sql::names::same;
use crate::sql::size::{MAX_TABLES, check_width};
use crate::sql::{errors, syntax};

impl Planner<'_> {
    /// Plans a whole `FROM` into the current scope.
    pub(super) fn tables(&mut self, from: &[TableWithJoins]) -> Result<LogicalPlan> {
        let Some((first, rest)) = from.split_first() else {
            return Ok(nodes::one_row());
        };
        let mut plan = self.joined_tables(first)?;
        for tables in rest {
            plan = self.narrowed(plan)?;
            let right = self.right_side(&plan, |planner| planner.joined_tables(tables))?;
            plan = self.join_plans(plan, right, JoinType::Inner, None)?;
        }
        Ok(plan)
    }

    pub(super) fn joined_tables(&mut self, tables: &TableWithJoins) -> Result<LogicalPlan> {
        let first = self.table(&tables.relation, false)?;
        let mut joins = tables.joins.iter();
        joins.try_fold(first, |plan, join| self.join(plan, join))
    }

    /// Plans the table to join, and adds its sources to the scope.
    fn right_side(
        &mut self,
        left: &LogicalPlan,
        plan: impl FnOnce(&mut Self) -> Result<LogicalPlan>,
    ) -> Result<LogicalPlan> {
        let (right, added) = self.in_new_scope(|planner| {
            let right = plan(planner)?;
            Ok((right, mem::take(&mut planner.scope)))
        })?;
        let right = self.narrowed(right)?;
        self.scope.sources.extend(added.sources);
        self.scope.columns.extend(added.columns);
        self.scope.order.clear();
        if self.scope.sources.len() > MAX_TABLES {
            return plan_err!("a FROM joins more than {MAX_TABLES} tables; join some in a CTE");
        }
        check_width(self.scope.columns.len())?;
        self.scope.schema = Some(Arc::new(left.schema().join(right.schema())?));
        Ok(right)
    }

    fn join(&mut self, left: LogicalPlan, join: &Join) -> Result<LogicalPlan> {
        use JoinOperator as Op;
        let (mut kind, constraint) = match &join.join_operator {
            Op::Join(on) | Op::Inner(on) | Op::CrossJoin(on) => (JoinType::Inner, on),
            Op::Left(on) | Op::LeftOuter(on) => (JoinType::Left, on),
            Op::Right(on) | Op::RightOuter(on) => (JoinType::Right, on),
            Op::FullOuter(on) => (JoinType::Full, on),
            Op::Semi(on) | Op::LeftSemi(on) => (JoinType::LeftSemi, on),
            Op::Anti(on) | Op::LeftAnti(on) => (JoinType::LeftAnti, on),
            _ => return Err(errors::unsupported(join)),
        };
        if join.global && *constraint == JoinConstraint::None {
            return self.positional_join(left, &join.relation);
        }
        let left = self.narrowed(left)?;
        let is_call = matches!(join.relation, TableFactor::Table { args: Some(_), .. });
        let always = JoinConstraint::On(Sql::value(Value::Boolean(true)));
        let keep_empty = is_call && kind == JoinType::Left && *constraint == always;
        if keep_empty {
            kind = JoinType::Inner;
        }
        let (sources, middle) = (self.scope.sources.len(), self.scope.columns.len());
        let right = self.right_side(&left, |planner| planner.table(&join.relation, keep_empty))?;
        let placed = |error: DataFusionError| errors::locate(error, join.relation.span());
        let condition = match constraint {
            JoinConstraint::On(test) => {
                let mut test = self.bind(test.clone())?;
                self.forbid(&mut test, "ON")?;
                Some(test)
            }
            JoinConstraint::None => None,
            _ => Some(
                self.using(constraint, kind, middle, join.global)
                    .map_err(placed)?,
            ),
        };
        let plan = match condition {
            Some(test) if join.global => self.asof_join(left, right, kind, test),
            test => self.join_plans(left, right, kind, test),
        };
        let plan = plan.map_err(placed)?;
        if matches!(kind, JoinType::LeftSemi | JoinType::LeftAnti) {
            self.scope.sources.truncate(sources);
            self.scope.columns.truncate(middle);
        }
        self.scope.schema = Some(Arc::clone(plan.schema()));
        Ok(plan)
    }

    fn positional_join(&mut self, left: LogicalPlan, table: &TableFactor) -> Result<LogicalPlan> {
        let names = [(); 2].map(|()| self.names.fresh("position"));
        let left = self.in_position(left, &names[0])?;
        let right = self.right_side(&left, |planner| {
            let right = planner.table(table, false)?;
            planner.in_position(right, &names[1])
        })?;
        let test = nodes::column(&names[0]).eq(nodes::column(&names[1]));
        nodes::join(left, right, JoinType::Full, vec![test])
    }

    /// Numbers the rows of the scope's one source, which must have an order.
    fn in_position(&mut self, plan: LogicalPlan, name: &str) -> Result<LogicalPlan> {
        let mut order = Vec::new();
        for key in self.scope.order.clone() {
            order.push(sort_by(self.typed(key.expr, plan.schema())?, key.options));
        }
        if (order.is_empty() && !is_listed(&plan)) || self.outer_column(&plan, None)?.is_some() {
            return unsupported_err!(
                "POSITIONAL JOIN is not supported over rows with no order; give each side an ORDER BY"
            );
        }
        nodes::number_rows(plan, Vec::new(), order, name)
    }

    /// The condition of `USING` or `NATURAL`. The right side's columns start at `middle`.
    fn using(
        &mut self,
        constraint: &JoinConstraint,
        kind: JoinType,
        middle: usize,
        is_asof: bool,
    ) -> Result<Sql> {
        let shared = if let JoinConstraint::Using(names) = constraint {
            names.iter().flat_map(syntax::parts).collect_vec()
        } else {
            let (left, right) = self.scope.columns.split_at(middle);
            let is_shared =
                |ours: &&Column| right.iter().any(|other| same(&ours.name, &other.name));
            let shared = left.iter().filter(is_shared);
            shared.map(|column| syntax::exact(&column.name)).collect()
        };
        let mut tests = Vec::new();
        for (index, name) in shared.iter().enumerate() {
            let (left, right) = self.merge_using_column(name, kind, middle)?;
            let op = match is_asof && index + 1 == shared.len() {
                true => BinaryOperator::GtEq,
                false => BinaryOperator::Eq,
            };
            let mut test = syntax::binary(left, op, right);
            self.coerce_uuids(&mut test);
            tests.push(test);
        }
        let test = tests.into_iter().reduce(syntax::and);
        test.ok_or_else(|| DataFusionError::Plan("the joined tables share no column name".into()))
    }

    /// Makes one column of the two that `USING (name)` joins on, and returns both.
    fn merge_using_column(
        &mut self,
        name: &Ident,
        kind: JoinType,
        middle: usize,
    ) -> Result<(Sql, Sql)> {
        let columns = &mut self.scope.columns;
        let find = |side: &[Column]| {
            let found = side
                .iter()
                .positions(|column| same(&column.name, &name.value));
            match found.at_most_one() {
                Ok(Some(index)) => Ok(index),
                Ok(None) => Err(unknown_column(std::slice::from_ref(name), side)),
                Err(_) => Err(errors::at(
                    name.span,
                    format!("USING ({name}) is ambiguous"),
                )),
            }
        };
        let index = find(&columns[..middle])?;
        let right = middle + find(&columns[middle..])?;
        let (left, right) = (columns[index].value.clone(), columns.remove(right).value);
        columns[index].value = match kind {
            JoinType::Right => right.clone(),
            JoinType::Full => syntax::call("coalesce", [left.clone(), right.clone()]),
            _ => left.clone(),
        };
        Ok((left, right))
    }

    fn join_plans(
        &mut self,
        mut left: LogicalPlan,
        mut right: LogicalPlan,
        kind: JoinType,
        mut test: Option<Sql>,
    ) -> Result<LogicalPlan> {
        let has_subquery = (test.as_mut()).is_some_and(|test| syntax::contains(test, &is_subquery));
        if let Some(test) = test.take_if(|_| has_subquery && kind == JoinType::Inner) {
            let pairs = self.join_plans(left, right, kind, None)?;
            return self.filter(pairs, test);
        }
        let mut tests = Vec::new();
        if let Some(mut test) = test {
            self.join_subqueries_to_sides(&mut left, &mut right, &mut test)?;
            let both = left.schema().join(right.schema())?;
            tests.push(with_hashable_keys(self.condition(test, &both)?));
        }
        match self.outer_column(&right, Some(left.schema()))? {
            Some(_) => self.lateral_join(left, right, kind, tests),
            None => nodes::join(left, right, kind, tests),
        }
    }
}

/// Whether the rows come in the order in which the query lists them or counts them.
fn is_listed(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{EmptyRelation, Projection, SubqueryAlias, TableScan, Unnest, Values};
    match plan {
        Projection(_) | SubqueryAlias(_) | Unnest(_) => plan.inputs().into_iter().all(is_listed),
        TableScan(scan) => is_series(scan),
        other => matches!(other, EmptyRelation(_) | Values(_)),
    }
}

pub(crate) fn is_series(scan: &TableScan) -> bool {
    let name = scan.table_name.table();
    scan.table_name.schema().is_none()
        && name.ends_with(')')
        && matches!(name.split_once('('), Some(("range" | "generate_series", _)))
}
