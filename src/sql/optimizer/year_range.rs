//! Turns `year(ts) > 2024` in a filter into a range of `ts`, which prunes.
//!
//! DataFusion's own rewrite leaves the range open, and so takes in `infinity`, which has no year.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, lit};

use crate::sql::functions::time::civil;
use crate::sql::{FunctionId, Unit};

/// A longer `IN` list stays a lookup.
const MAX_RANGES: usize = 8;

pub(super) fn year_ranges(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Filter(mut filter) = plan else {
        return Ok(Transformed::no(plan));
    };
    let changed = put_ranges(&mut filter.predicate, filter.input.schema());
    Ok(Transformed::new_transformed(
        LogicalPlan::Filter(filter),
        changed,
    ))
}

/// Looks only below `AND` and `OR`, where false is as good as NULL.
#[recursive::recursive]
fn put_ranges(test: &mut Expr, schema: &DFSchema) -> bool {
    let range = match test {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.is_logic_operator() => {
            return put_ranges(left, schema) | put_ranges(right, schema);
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            range(left, *op, right, schema).or_else(|| range(right, op.swap()?, left, schema))
        }
        Expr::InList(InList {
            expr,
            list,
            negated: false,
        }) if list.len() <= MAX_RANGES => {
            let each = (list.iter()).map(|year| range(expr, Operator::Eq, year, schema));
            each.reduce(|one, other| Some(one?.or(other?))).flatten()
        }
        _ => None,
    };
    range.map(|range| *test = range).is_some()
}

fn range(call: &Expr, op: Operator, year: &Expr, schema: &DFSchema) -> Option<Expr> {
    let (
        FunctionId::Extract(Unit::Year),
        Expr::ScalarFunction(call),
        Some(ScalarValue::Int64(Some(year))),
    ) = (FunctionId::of(call), call, year.as_literal())
    else {
        return None;
    };
    let time = call.args.first().filter(|time| !time.is_volatile())?;
    let DataType::Timestamp(TimeUnit::Microsecond, zone) = time.get_type(schema).ok()? else {
        return None;
    };
    let at = |micros: i64| {
        lit(ScalarValue::TimestampMicrosecond(
            Some(micros),
            zone.clone(),
        ))
    };
    let start = |year: i64| civil::join(civil::checked_days(year, 1, 1)?, 0).map(at);
    let (this, next) = (start(*year)?, start(year.checked_add(1)?)?);
    let last = i64::MAX - 1;
    let before = |end: Expr| time.clone().gt_eq(at(-last)).and(time.clone().lt(end));
    let from = |start: Expr| time.clone().gt_eq(start).and(time.clone().lt_eq(at(last)));
    Some(match op {
        Operator::Eq | Operator::IsNotDistinctFrom => {
            time.clone().gt_eq(this).and(time.clone().lt(next))
        }
        Operator::NotEq => before(this).or(from(next)),
        Operator::Lt => before(this),
        Operator::LtEq => before(next),
        Operator::Gt => from(next),
        Operator::GtEq => from(this),
        _ => return None,
    })
}
