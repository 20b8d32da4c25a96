//! Finds the rows for which `a IN (...)` or `(a, b) IN (...)` is NULL, with hash joins and no nested loop.
//!
//! A comparison of two rows is NULL if either holds a NULL and they are equal in the other places.
//! Which places those are depends on the pair, but each side has few patterns of NULLs. So each row is
//! repeated for each pattern of the other side, with those places blanked, and the results are hashed.

use datafusion::common::Result;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::logical_expr::utils::{
    disjunction, find_valid_equijoin_key_pair, split_conjunction,
};
use datafusion::logical_expr::{
    BinaryExpr, Expr, JoinType, LogicalPlan, LogicalPlanBuilder, Operator, lit, when,
};
use datafusion::sql::sqlparser::ast::Expr as Sql;
use itertools::Itertools;

use super::decorrelate::Decorrelated;
use super::group::count_rows;
use super::subquery::last_column;
use super::{NameGenerator, Planner, nodes};
use crate::sql::functions::Typed;
use crate::sql::functions::compare::equated;
use crate::sql::workarounds::{equal_values, null_keys};

impl Planner<'_> {
    /// Whether the comparison is NULL for some row, given that it is true for none.
    pub(super) fn has_unknown(
        &mut self,
        plan: &mut LogicalPlan,
        rows: &LogicalPlan,
        operands: &[Sql],
    ) -> Result<Expr> {
        let ours = operands
            .iter()
            .map(|operand| self.typed(operand.clone(), plan.schema()));
        let ours: Vec<Typed> = ours.try_collect()?;
        if let [operand] = &ours[..] {
            return self.has_null(plan, rows, operand.expr.clone());
        }
        let (outer, kind) = (plan.clone(), JoinType::LeftMark);
        if self.outer_column(rows, None)?.is_none() {
            *plan = mark(outer, ours, rows, &self.names)?;
            return Ok(last_column(plan));
        }
        let side = self.decorrelate(&outer, rows)?;
        if let Some((marked, test)) = mark_tied(&outer, ours, side, &self.names)? {
            *plan = marked;
            return Ok(test);
        }
        *plan = self.compare_rows(outer, rows, operands, kind, Expr::is_null)?;
        Ok(last_column(plan))
    }

    /// Whether the one column of `rows` has a NULL, or has any row while `operand` is NULL.
    fn has_null(
        &mut self,
        plan: &mut LogicalPlan,
        rows: &LogicalPlan,
        operand: Expr,
    ) -> Result<Expr> {
        let (value, none) = (last_column(rows), || lit(0_i64));
        if !self.is_computed_once(rows)? {
            let calls = [count_rows(), count_udaf().call(vec![value])];
            let [all, known] = self.join_aggregates(plan, rows.clone(), calls)?;
            let has_null = operand.is_null().or(all.expr.clone().gt(known.expr));
            return Ok(all.expr.gt(none()).and(has_null));
        }
        // Neither reads much: statistics rule out most NULLs, and one row is soon found.
        let nulls = nodes::filter(rows.clone(), value.is_null())?;
        let first = LogicalPlanBuilder::from(rows.clone()).limit(0, Some(1))?;
        let [nulls] = self.join_aggregates(plan, nulls, [count_rows()])?;
        let [first] = self.join_aggregates(plan, first.build()?, [count_rows()])?;
        Ok((nulls.expr.gt(none())).or(operand.is_null().and(first.expr.gt(none()))))
    }
}

/// `plan` with a last column that tells whether comparing `operands` with one of the `rows` gives NULL.
fn mark(
    plan: LogicalPlan,
    operands: Vec<Typed>,
    rows: &LogicalPlan,
    names: &NameGenerator,
) -> Result<LogicalPlan> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for (operand, column) in operands.into_iter().zip(nodes::typed_columns(rows)) {
        let mut sides = equated(vec![operand, column])?;
        theirs.extend(sides.pop());
        ours.extend(sides.pop());
    }
    let width = ours.len();
    let left = select(plan.clone(), ours.clone(), names)?;
    let right = select(rows.clone(), theirs, names)?;

    let (suspects, our_key) = blanked(&left, &right, names)?;
    let mut kept = nodes::columns(&left);
    kept.push(null_keys::row_key().call(our_key));
    let suspects = equal_values::distinct(select(suspects, kept, names)?)?;

    let (partners, mut their_key) = blanked(&right, &left, names)?;
    their_key[width..].rotate_left(width);
    let their_key = vec![null_keys::row_key().call(their_key)];
    let partners = equal_values::distinct(select(partners, their_key, names)?)?;

    let mut values = nodes::columns(&suspects);
    let keys = values.split_off(width).into_iter();
    let keys = keys.zip(nodes::columns(&partners));
    let tests = keys.map(|(ours, theirs)| ours.eq(theirs)).collect();
    let unknown = nodes::join(suspects, partners, JoinType::LeftSemi, tests)?;
    let unknown = nodes::alias(nodes::project(unknown, values)?, &names.fresh("subquery"))?;
    let test = null_keys::not_distinct(ours, nodes::columns(&unknown));
    nodes::join(plan, unknown, JoinType::LeftMark, vec![test])
}

/// The same for a subquery that only equalities tie to `plan`, with the test that tells. Their sides are
/// compared as more columns, in the rows where they are not NULL.
fn mark_tied(
    plan: &LogicalPlan,
    mut operands: Vec<Typed>,
    side: Decorrelated,
    names: &NameGenerator,
) -> Result<Option<(LogicalPlan, Expr)>> {
    let (outer, inner) = (plan.schema(), side.plan.schema());
    let mut values = side.values.into_iter().map(|it| it.expr).collect_vec();
    let (mut filters, mut tests) = (Vec::new(), Vec::new());
    for term in side.conditions.iter().flat_map(split_conjunction) {
        match term {
            _ if nodes::is_over(term, inner) => filters.push(term.clone()),
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: Operator::Eq,
                right,
            }) if !term.contains_outer()
                && let Some((ours, theirs)) =
                    find_valid_equijoin_key_pair(left, right, outer, inner)? =>
            {
                tests.push(ours.clone().is_not_null());
                filters.push(theirs.clone().is_not_null());
                operands.push(Typed::new(ours, outer)?);
                values.push(theirs);
            }
            _ => return Ok(None),
        }
    }
    if !values.iter().all(|value| nodes::is_over(value, inner)) {
        return Ok(None);
    }
    let rows = (filters.into_iter()).try_fold(side.plan.clone(), nodes::filter)?;
    let marked = mark(plan.clone(), operands, &select(rows, values, names)?, names)?;
    let test = tests.into_iter().fold(last_column(&marked), Expr::and);
    Ok(Some((marked, test)))
}

/// Each row of `side` beside each pattern of `other`, where either has a NULL. The key that it gives is
/// the blanked values, the row's own pattern, and the other.
fn blanked(
    side: &LogicalPlan,
    other: &LogicalPlan,
    names: &NameGenerator,
) -> Result<(LogicalPlan, Vec<Expr>)> {
    let pattern = |plan: &LogicalPlan| {
        let columns = nodes::columns(plan).into_iter();
        columns.map(Expr::is_null).collect_vec()
    };
    let patterns = equal_values::distinct(select(other.clone(), pattern(other), names)?)?;
    let blanks = nodes::columns(&patterns);
    let mut key = Vec::new();
    for (value, blank) in nodes::columns(side).into_iter().zip(&blanks) {
        key.push(when(!blank.clone(), value).end()?);
    }
    let flags = [pattern(side), blanks].concat();
    let has_null = Vec::from_iter(disjunction(flags.clone()));
    key.extend(flags);
    let pairs = nodes::join(patterns, side.clone(), JoinType::Inner, has_null)?;
    Ok((pairs, key))
}

fn select(plan: LogicalPlan, values: Vec<Expr>, names: &NameGenerator) -> Result<LogicalPlan> {
    let named = values.into_iter().map(|it| it.alias(names.fresh("key")));
    nodes::project(plan, named.collect())
}
