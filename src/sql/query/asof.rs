//! `ASOF JOIN`, as a join on a range.
//!
//! A window gives each right row the time of the next one with its key. The row then matches the
//! left rows between the two times, which the join finds by binary search.

use std::mem;

use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::functions_window::lead_lag::lead_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, JoinType, LogicalPlan, Operator, WindowFrame, binary_expr,
};
use datafusion::sql::sqlparser::ast::Expr as Sql;
use itertools::Itertools;

use super::subquery::is_subquery;
use super::typed::with_hashable_keys;
use super::{Planner, nodes};
use crate::sql::errors::unsupported_err;
use crate::sql::functions::Typed;
use crate::sql::functions::compare::sort_key;
use crate::sql::syntax;

const USAGE: &str =
    "an ASOF join takes one comparison such as l.time >= r.time, and any number of equalities";

/// The condition, with each pair's left expression first.
#[derive(Default)]
struct AsofCondition {
    keys: Vec<([Expr; 2], Operator)>,
    time: Vec<([Expr; 2], Operator)>,
    /// What a right row must meet to match at all.
    candidates: Vec<Expr>,
}

impl AsofCondition {
    fn new(test: Expr, left: &DFSchema, right: &DFSchema) -> Result<Self> {
        let is_of = |expr: &Expr, side: &DFSchema| {
            let mut columns = expr.column_refs().into_iter();
            columns.all(|column| side.has_column(column))
        };
        let mut terms = Self::default();
        for term in split_conjunction_owned(test) {
            if is_of(&term, right) {
                terms.candidates.push(term);
                continue;
            }
            let Expr::BinaryExpr(BinaryExpr {
                left: a,
                op,
                right: b,
            }) = term
            else {
                return plan_err!("{USAGE}");
            };
            let (pair, op) = match op.swap() {
                _ if is_of(&a, left) && is_of(&b, right) => ([*a, *b], op),
                Some(op) if is_of(&b, left) && is_of(&a, right) => ([*b, *a], op),
                _ => return plan_err!("{USAGE}"),
            };
            if op != Operator::IsNotDistinctFrom {
                terms.candidates.push(pair[1].clone().is_not_null());
            }
            match op {
                Operator::Eq | Operator::IsNotDistinctFrom => terms.keys.push((pair, op)),
                Operator::Gt | Operator::GtEq | Operator::Lt | Operator::LtEq => {
                    terms.time.push((pair, op));
                }
                _ => return plan_err!("{USAGE}"),
            }
        }
        Ok(terms)
    }
}

impl Planner<'_> {
    pub(super) fn asof_join(
        &mut self,
        left: LogicalPlan,
        right: LogicalPlan,
        kind: JoinType,
        mut test: Sql,
    ) -> Result<LogicalPlan> {
        if matches!(kind, JoinType::Right | JoinType::Full) {
            return unsupported_err!("ASOF RIGHT JOIN and ASOF FULL JOIN are not supported");
        }
        if syntax::contains(&mut test, &is_subquery)
            || self.outer_column(&right, Some(left.schema()))?.is_some()
        {
            return unsupported_err!(
                "an ASOF join that is lateral or has a subquery is not supported"
            );
        }
        let both = left.schema().join(right.schema())?;
        let terms =
            AsofCondition::new(self.condition(test, &both)?, left.schema(), right.schema())?;
        let Ok((time, op)) = terms.time.into_iter().exactly_one() else {
            return plan_err!("{USAGE}");
        };

        let width = match kind {
            JoinType::LeftSemi | JoinType::LeftAnti => left.schema().fields().len(),
            _ => both.fields().len(),
        };
        let right = (terms.candidates.into_iter()).try_fold(right, nodes::filter)?;

        // What is computed becomes a column, since the window and the join must see one value.
        let mut computed = [Vec::new(), Vec::new()];
        let mut as_columns = |[ours, theirs]: [Expr; 2]| -> Result<[Expr; 2]> {
            let mut pair = [Typed::new(ours, &both)?, Typed::new(theirs, &both)?].map(sort_key);
            if pair[0].get_type(&both)? != pair[1].get_type(&both)? {
                return plan_err!("the sides of an ASOF join's comparison must have one type");
            }
            for (value, computed) in pair.iter_mut().zip(&mut computed) {
                if !matches!(value, Expr::Column(_)) {
                    let name = self.names.fresh("asof");
                    computed.push(mem::replace(value, nodes::column(&name)).alias(name));
                }
            }
            Ok(pair)
        };
        let [at, since] = as_columns(time)?;
        let (mut tests, mut keys) = (Vec::new(), Vec::new());
        for (pair, op) in terms.keys {
            let [ours, theirs] = as_columns(pair)?;
            keys.push(theirs.clone());
            tests.push(with_hashable_keys(binary_expr(ours, op, theirs)));
        }
        let [ours, theirs] = computed;
        let (left, mut right) = (nodes::extend(left, ours)?, nodes::extend(right, theirs)?);

        tests.push(binary_expr(at.clone(), op, since.clone()));
        // If any right row passes the comparison, one of them is the nearest.
        if !matches!(kind, JoinType::LeftSemi | JoinType::LeftAnti) {
            let is_ascending = matches!(op, Operator::Gt | Operator::GtEq);
            let mut next = WindowFunction::new(lead_udwf(), vec![since.clone()]);
            next.params.partition_by = keys;
            next.params.order_by = vec![since.sort(is_ascending, false)];
            next.params.window_frame = WindowFrame::new(Some(true));
            let name = self.names.fresh("until");
            right = nodes::window(right, vec![Expr::from(next).alias(&name)])?;
            let until = nodes::column(&name);
            let before = binary_expr(at, op.negate().unwrap_or(op), until.clone());
            tests.push(before.or(until.is_null()));
        }
        let joined = nodes::join(left, right, kind, tests)?;
        nodes::project(joined, both.iter().take(width).map(Expr::from).collect())
    }
}
