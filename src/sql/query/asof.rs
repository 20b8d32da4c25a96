//! `ASOF JOIN`, at the cost of one sort.
//!
//! The rows of both sides are put together, and sorted by time within each key. A left row's match
//! is then the last right row before it, which a window carries forward.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::functions_aggregate::first_last::last_value_udaf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, JoinType, LogicalPlan, Operator, WindowFrame, lit,
};
use datafusion::sql::sqlparser::ast::Expr as Sql;
use itertools::Itertools;

use super::subquery::is_subquery;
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
    keys: Vec<[Expr; 2]>,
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
                Operator::Eq | Operator::IsNotDistinctFrom => terms.keys.push(pair),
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

        // Each column of the union, as a left row and as a right row has it.
        let null = |data_type: &DataType| ScalarValue::try_from(data_type).map(lit);
        let mut pairs = vec![[lit(false), lit(true)]];
        for [ours, theirs] in [time].into_iter().chain(terms.keys) {
            pairs.push([Typed::new(ours, &both)?, Typed::new(theirs, &both)?].map(sort_key));
        }
        let (first_left, left_width) = (pairs.len(), left.schema().fields().len());
        for (index, column) in both.iter().enumerate() {
            let mut pair = [Expr::from(column), null(column.1.data_type())?];
            pair.rotate_left(usize::from(index >= left_width));
            pairs.push(pair);
        }
        let names = pairs.iter().map(|_| self.names.fresh("asof")).collect_vec();
        let side = |plan: LogicalPlan, side: usize| {
            let exprs = pairs.iter().zip(&names);
            let exprs = exprs.map(|(pair, name)| pair[side].clone().alias(name));
            nodes::project(plan, exprs.collect())
        };
        for [ours, theirs] in &pairs[..first_left] {
            if ours.get_type(&both)? != theirs.get_type(&both)? {
                return plan_err!("the sides of an ASOF join's comparison must have one type");
            }
        }
        let right = terms
            .candidates
            .into_iter()
            .try_fold(right, nodes::filter)?;
        let all = nodes::union(vec![side(left, 0)?, side(right, 1)?])?;

        let mut columns = nodes::columns(&all);
        let is_right = columns[0].clone();
        // A left row with no time comes first, and finds nothing. Ties go as the comparison says.
        let order = vec![
            (columns[1].clone()).sort(matches!(op, Operator::Gt | Operator::GtEq), true),
            (is_right.clone()).sort(matches!(op, Operator::Gt | Operator::Lt), true),
        ];
        let keys = columns[2..first_left].to_vec();
        let mut carried = Vec::new();
        for index in [0]
            .into_iter()
            .chain(first_left + left_width..columns.len())
        {
            let mut call = WindowFunction::new(last_value_udaf(), vec![columns[index].clone()]);
            call.params.partition_by.clone_from(&keys);
            call.params.order_by.clone_from(&order);
            call.params.window_frame = WindowFrame::new(Some(true));
            call.params.filter = Some(Box::new(is_right.clone()));
            let name = self.names.fresh("match");
            carried.push(Expr::from(call).alias(&name));
            columns[index] = nodes::column(&name);
        }
        let kept = match kind {
            JoinType::Left => !is_right,
            JoinType::LeftAnti => (!is_right).and(columns[0].clone().is_null()),
            _ => (!is_right).and(columns[0].clone().is_not_null()),
        };
        let matched = nodes::filter(nodes::window(all, carried)?, kept)?;
        let outputs = columns.into_iter().skip(first_left).zip(both.iter());
        let outputs = outputs.map(|(value, (qualifier, field))| {
            value.alias_qualified(qualifier.cloned(), field.name())
        });
        let width = match kind {
            JoinType::LeftSemi | JoinType::LeftAnti => left_width,
            _ => both.fields().len(),
        };
        nodes::project(matched, outputs.take(width).collect())
    }
}
