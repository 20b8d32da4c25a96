//! Subqueries in expressions.
//!
//! One that gives a value and is computed once stays a subquery, so that it can be computed first
//! and prune files. Every other becomes a join, as DataFusion's own rewrites take only some
//! shapes and lose the NULL of `x IN (...)`.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{DFSchema, Result, ScalarValue, Spans, exec_err, plan_datafusion_err};
use datafusion::functions_aggregate::first_last::{first_value, first_value_udaf};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Expr, JoinType, LogicalPlan, LogicalPlanBuilder, Subquery, exists, in_subquery, lit, when,
};
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr as Sql, Query, UnaryOperator};
use datafusion::sql::sqlparser::tokenizer::Span;

use super::group::count_rows;
use super::repeatable::repeatable;
use super::typed::{column_of, is_name};
use super::{Planner, nodes};
use crate::sql::FunctionId;
use crate::sql::errors::{self, unsupported_err};
use crate::sql::functions::cast::convert;
use crate::sql::functions::compare::sort_key;
use crate::sql::functions::kernel::Kernel;
use crate::sql::functions::{Typed, common_type};
use crate::sql::syntax::{self, binary, call, number};
use crate::sql::workarounds::opaque;

/// Bound syntax holds a subquery as a call of this, with its number and then its operands.
const SUBQUERY: &str = "#subquery";

#[derive(Clone, PartialEq)]
pub(super) enum SubqueryKind {
    Value,
    Exists,
    /// `x op ANY (...)`, of which `IN` and `ALL` are forms.
    Any(BinaryOperator),
}

#[derive(Clone)]
pub(super) struct Subplan {
    plan: LogicalPlan,
    test: SubqueryKind,
}

pub(super) fn is_subquery(sql: &Sql) -> bool {
    syntax::called(sql) == Some(SUBQUERY)
}

fn boolean(expr: Expr) -> Typed {
    Typed::of(expr, DataType::Boolean)
}

fn scalar(plan: LogicalPlan) -> Typed {
    let has_row = matches!(plan.inputs()[..], [LogicalPlan::Aggregate(node)]
        if node.group_expr.is_empty() && matches!(plan, LogicalPlan::Projection(_)));
    let mut value = Typed {
        data_type: plan.schema().field(0).data_type().clone(),
        expr: Expr::ScalarSubquery(Subquery {
            outer_ref_columns: plan.all_out_ref_exprs(),
            subquery: Arc::new(plan),
            spans: Spans::new(),
        }),
    };
    // DataFusion overlooks that no row gives NULL, even of a column that has none.
    if !has_row {
        value.expr = opaque::value(value.clone());
    }
    value
}

impl Planner<'_> {
    /// Plans `query`, and gives the bound syntax for its `test` of a bound `operand`.
    pub(super) fn subquery(
        &mut self,
        query: &Query,
        test: SubqueryKind,
        operand: Option<Sql>,
    ) -> Result<Sql> {
        let rows = self.inner_query(query)?;
        let mut operands = Vec::from_iter(operand);
        if rows.width > 1 {
            operands = operands.into_iter().flat_map(syntax::row_items).collect();
        }
        let (width, wanted) = (rows.width, operands.len().max(1));
        let span = operands.first_mut().map_or(Span::empty(), syntax::span_of);
        if test != SubqueryKind::Exists && width != wanted {
            let message = format!("the subquery gives {width} columns, and must give {wanted}");
            return Err(errors::at(span, message));
        }
        if wanted > 1 && test != SubqueryKind::Any(BinaryOperator::Eq) {
            let message = "comparing several columns with a subquery is not supported, but for IN";
            return Err(errors::unsupported_at(span, message));
        }
        let mut plan = rows.unordered()?;
        if !operands.is_empty() {
            plan = self.coerce_uuids_in_subquery(&mut operands, plan)?;
        }
        self.subqueries.push(Subplan { plan, test });
        operands.insert(0, number(self.subqueries.len() - 1));
        Ok(call(SUBQUERY, operands))
    }

    fn planned(&self, call: &Sql) -> Result<(Subplan, Vec<Sql>)> {
        let mut args = syntax::arguments(call).into_iter();
        let index = args.next().and_then(syntax::as_number);
        let found = index.and_then(|index| self.subqueries.get(index));
        let found = found.ok_or_else(|| plan_datafusion_err!("{SUBQUERY} is not a function"))?;
        Ok((found.clone(), args.cloned().collect()))
    }

    /// The plan of a subquery, if it is used as a value.
    pub(super) fn value_subquery(&self, call: &Sql) -> Result<Option<LogicalPlan>> {
        let (Subplan { plan, test }, _) = self.planned(call)?;
        Ok((test == SubqueryKind::Value).then_some(plan))
    }

    /// Puts a NULL of the right type in the place of each subquery.
    pub(super) fn null_subqueries(&mut self, sql: &mut Sql) -> Result<()> {
        for call in syntax::find(sql, &is_subquery) {
            let (Subplan { plan, test }, _) = self.planned(call)?;
            let data_type = match test {
                SubqueryKind::Value => plan.schema().field(0).data_type().clone(),
                _ => DataType::Boolean,
            };
            let expr = lit(ScalarValue::try_from(&data_type)?);
            *call = self.placeholder(Typed { expr, data_type });
        }
        Ok(())
    }

    /// Leaves the subqueries to DataFusion, for an expression that has no plan to join them to.
    pub(super) fn keep_subqueries(&mut self, sql: &mut Sql, schema: &DFSchema) -> Result<()> {
        for call in syntax::find(sql, &is_subquery) {
            let (Subplan { plan, test }, mut operands) = self.planned(call)?;
            let value = match (test, &mut operands[..]) {
                (SubqueryKind::Value, _) => scalar(plan),
                (SubqueryKind::Exists, _) => boolean(exists(Arc::new(plan))),
                (SubqueryKind::Any(BinaryOperator::Eq), [operand]) => {
                    self.keep_subqueries(operand, schema)?;
                    let mut sides = nodes::typed_columns(&plan);
                    sides.push(self.typed(operand.clone(), schema)?);
                    let to = common_type::for_equality(&sides)?;
                    let plan = nodes::reshape(plan, vec![("value".to_owned(), to.clone())])?;
                    boolean(in_subquery(convert(sides.remove(1), &to), Arc::new(plan)))
                }
                _ => {
                    return unsupported_err!(
                        "ANY, ALL and IN over several columns are not supported here"
                    );
                }
            };
            *call = self.placeholder(value);
        }
        Ok(())
    }

    /// Joins what the subqueries of `sql` need to `plan`, and puts placeholders in their place.
    pub(super) fn join_subqueries(&mut self, plan: &mut LogicalPlan, sql: &mut Sql) -> Result<()> {
        for call in syntax::find(sql, &is_subquery) {
            let (Subplan { plan: rows, test }, operands) = self.prepare_subquery(plan, call)?;
            let value = match test {
                SubqueryKind::Value => self.single_value(plan, rows)?,
                SubqueryKind::Exists => boolean(self.has_rows(plan, rows)?),
                SubqueryKind::Any(op) => {
                    let found = self.has_match(plan, &rows, &operands, &op)?;
                    let unknown = self.has_unknown(plan, &rows, &operands)?;
                    let null = lit(ScalarValue::Boolean(None));
                    let mut case = when(found, lit(true));
                    boolean(case.when(unknown, null).otherwise(lit(false))?)
                }
            };
            *call = self.placeholder(value);
        }
        Ok(())
    }

    /// The same for the condition of an outer join, where each must go to one of the sides.
    pub(super) fn join_subqueries_to_sides(
        &mut self,
        left: &mut LogicalPlan,
        right: &mut LogicalPlan,
        test: &mut Sql,
    ) -> Result<()> {
        for call in syntax::find(test, &is_subquery) {
            match (
                self.uses_side(call, left.schema())?,
                self.uses_side(call, right.schema())?,
            ) {
                (true, true) => {
                    return unsupported_err!(
                        "in an outer join's condition, a subquery that uses both sides is not supported"
                    );
                }
                (_, true) => self.join_subqueries(right, call)?,
                _ => self.join_subqueries(left, call)?,
            }
        }
        Ok(())
    }

    /// Whether the subquery or its operands use a column of `side`.
    fn uses_side(&self, call: &Sql, side: &DFSchema) -> Result<bool> {
        let (planned, mut operands) = self.planned(call)?;
        let mut needs = self.outer_column(&planned.plan, Some(side))?.is_some();
        for operand in &mut operands {
            for part in syntax::find(operand, &|part| is_name(part) || is_subquery(part)) {
                needs |= match column_of(part) {
                    Some(column) => side.has_column(&column),
                    None => self.uses_side(part, side)?,
                };
            }
        }
        Ok(needs)
    }

    /// Keeps the rows that meet `term`. Where NULL is as good as false, a filtering join does it.
    pub(super) fn filter_by_subquery(
        &mut self,
        mut plan: LogicalPlan,
        mut term: Sql,
    ) -> Result<LogicalPlan> {
        let (call, kind) = match &term {
            Sql::UnaryOp {
                op: UnaryOperator::Not,
                expr,
            } => (&**expr, JoinType::LeftAnti),
            other => (other, JoinType::LeftSemi),
        };
        if is_subquery(call) {
            let (Subplan { plan: rows, test }, operands) =
                self.prepare_subquery(&mut plan, call)?;
            if test == SubqueryKind::Exists
                && self.outer_column(&rows, Some(plan.schema()))?.is_some()
            {
                return self.match_rows(plan, &rows, &[], kind);
            }
            if test == SubqueryKind::Any(BinaryOperator::Eq) {
                if kind == JoinType::LeftAnti {
                    let unknown = self.has_unknown(&mut plan, &rows, &operands)?;
                    plan = nodes::filter(plan, !unknown)?;
                }
                return self.match_rows(plan, &rows, &operands, kind);
            }
        }
        self.join_subqueries(&mut plan, &mut term)?;
        let test = self.condition(term, plan.schema())?;
        nodes::filter(plan, test)
    }

    /// The subquery, and its operands with no subqueries left in them.
    fn prepare_subquery(
        &mut self,
        plan: &mut LogicalPlan,
        call: &Sql,
    ) -> Result<(Subplan, Vec<Sql>)> {
        let (planned, mut operands) = self.planned(call)?;
        if operands.len() > 1 || self.outer_column(&planned.plan, None)?.is_some() {
            *plan = repeatable(plan.clone())?;
        }
        for operand in &mut operands {
            self.join_subqueries(plan, operand)?;
        }
        Ok((planned, operands))
    }

    /// Whether the subquery is the same for each outer row, and in each step of a recursion.
    pub(super) fn is_computed_once(&self, rows: &LogicalPlan) -> Result<bool> {
        Ok(self.outer_column(rows, None)?.is_none() && !self.reads_working_table(rows)?)
    }

    fn single_value(&mut self, plan: &mut LogicalPlan, rows: LogicalPlan) -> Result<Typed> {
        if self.is_computed_once(&rows)? {
            return Ok(scalar(rows));
        }
        if let Some(mut values) = self.join_one_row(plan, &rows)? {
            return Ok(values.remove(0));
        }
        let first = first_value_udaf().call(nodes::columns(&rows));
        let [value, count] = self.join_aggregates(plan, rows, [first, count_rows()])?;
        // The check comes after the join, so that it sees only the keys that the outer query has.
        let kernel = only_row(value.data_type.clone());
        let expr = kernel.call([value.expr, count.expr]);
        Ok(Typed { expr, ..value })
    }

    /// The values of aggregate `calls` over the subquery's `rows`, for each row of `plan`.
    pub(super) fn join_aggregates<const N: usize>(
        &mut self,
        plan: &mut LogicalPlan,
        rows: LogicalPlan,
        calls: [Expr; N],
    ) -> Result<[Typed; N]> {
        let calls = calls.map(|call| call.alias(self.names.fresh("summary")));
        let row = nodes::aggregate(rows, Vec::new(), calls.into())?;
        let values = self.join_one_row(plan, &row)?;
        let values = values.and_then(|values| values.try_into().ok());
        values.map_or_else(|| unsupported_err!("this subquery is not supported"), Ok)
    }

    fn has_rows(&mut self, plan: &mut LogicalPlan, rows: LogicalPlan) -> Result<Expr> {
        if !self.is_computed_once(&rows)? {
            return self.mark(plan, &rows, &[]);
        }
        let first = LogicalPlanBuilder::from(rows).limit(0, Some(1))?.build()?;
        let count = nodes::aggregate(first, Vec::new(), vec![count_rows()])?;
        Ok(scalar(count).expr.gt(lit(0_i64)))
    }

    /// Whether the comparison is true for some row.
    fn has_match(
        &mut self,
        plan: &mut LogicalPlan,
        rows: &LogicalPlan,
        operands: &[Sql],
        op: &BinaryOperator,
    ) -> Result<Expr> {
        let ([operand], false) = (operands, *op == BinaryOperator::Eq) else {
            return self.mark(plan, rows, operands);
        };
        // If any row passes such a test, the least or the greatest does.
        let value = nodes::typed_columns(rows).remove(0);
        let extremes = match sort_key(value.clone()) {
            key if key == value.expr => {
                [min_udaf(), max_udaf()].map(|pick| pick.call(vec![key.clone()]))
            }
            key => [true, false].map(|ascending| {
                first_value(value.expr.clone(), vec![key.clone().sort(ascending, false)])
            }),
        };
        let [least, greatest] = self
            .join_aggregates(plan, rows.clone(), extremes)?
            .map(|extreme| binary(operand.clone(), op.clone(), self.placeholder(extreme)));
        self.condition(binary(least, BinaryOperator::Or, greatest), plan.schema())
    }

    /// Adds a column that tells whether some row of the subquery equals the operands.
    fn mark(
        &mut self,
        plan: &mut LogicalPlan,
        rows: &LogicalPlan,
        operands: &[Sql],
    ) -> Result<Expr> {
        *plan = self.match_rows(plan.clone(), rows, operands, JoinType::LeftMark)?;
        Ok(last_column(plan))
    }

    fn match_rows(
        &mut self,
        plan: LogicalPlan,
        rows: &LogicalPlan,
        operands: &[Sql],
        kind: JoinType,
    ) -> Result<LogicalPlan> {
        self.compare_rows(plan, rows, operands, kind, |equal| equal)
    }

    /// Joins on what `test` makes of the equality of the operands and the subquery's columns.
    pub(super) fn compare_rows(
        &mut self,
        plan: LogicalPlan,
        rows: &LogicalPlan,
        operands: &[Sql],
        kind: JoinType,
        test: fn(Expr) -> Expr,
    ) -> Result<LogicalPlan> {
        let mut side = self.decorrelate(&plan, rows)?;
        let mut equal = Vec::new();
        for (operand, value) in operands.iter().zip(side.values) {
            let comparison = binary(operand.clone(), BinaryOperator::Eq, self.placeholder(value));
            equal.push(self.condition(comparison, plan.schema())?);
        }
        side.conditions.extend(conjunction(equal).map(test));
        nodes::join(plan, side.plan, kind, side.conditions)
    }
}

pub(super) fn last_column(plan: &LogicalPlan) -> Expr {
    nodes::columns(plan).pop().unwrap_or_default()
}

/// Gives its first argument, and fails if the second counts more than one row.
pub(crate) fn only_row(returns: DataType) -> Kernel {
    Kernel::over_arrays("only_row", returns, |args| {
        let mut counts = args[1].as_primitive::<Int64Type>().iter();
        if counts.any(|count| count > Some(1)) {
            return exec_err!("a subquery that is used as a value gave more than one row");
        }
        Ok(Arc::clone(&args[0]))
    })
    .with_id(FunctionId::FirstArgument)
}
