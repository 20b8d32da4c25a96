//! Comparisons, and the order of values that Arrow would order otherwise.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray, DynComparator, make_comparator};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::{SortOptions, interleave};
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions::core;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, binary_expr, lit};

use super::cast::convert;
use super::common_type::{for_equality, for_ordering, required};
use super::convert::{self, OnFailure};
use super::kernel::Kernel;
use super::{Typed, constant, math, take};
use crate::sql::types::is_span;

/// Arrow compares intervals field by field, so that 48 hours would be less than a day.
const LENGTH: DataType = DataType::Duration(TimeUnit::Microsecond);

/// What `value` is sorted by.
pub(in crate::sql) fn sort_key(value: Typed) -> Expr {
    match is_span(value.value_type()) {
        true => convert(value, &LENGTH),
        false => value.expr,
    }
}

fn keys(values: Vec<Typed>, to: &DataType) -> Vec<Expr> {
    let key = |value: Typed| sort_key(value.cast(to));
    values.into_iter().map(key).collect()
}

/// The operands of `=` or `IN`, ready for DataFusion to compare.
pub(in crate::sql) fn equated(values: Vec<Typed>) -> Result<Vec<Expr>> {
    let to = for_equality(&values)?;
    Ok(keys(values, &to))
}

/// DataFusion looks a float up in an `IN` list by its bits.
pub(in crate::sql) fn add_negative_zero(list: &mut Vec<Expr>, schema: &DFSchema) -> Result<()> {
    for item in list.iter() {
        let to = item.get_type(schema)?;
        if !to.is_floating() {
            break;
        }
        let zero = ScalarValue::new_zero(&to)?;
        if constant::value(&Typed::of(item.clone(), to)).as_ref() == Some(&zero) {
            list.push(lit(zero.arithmetic_negate()?));
            break;
        }
    }
    Ok(())
}

/// `value` with one zero, if it is a float: adding zero turns -0.0 into 0.0.
pub(super) fn with_one_zero(value: Typed) -> Result<Typed> {
    if !value.data_type.is_floating() {
        return Ok(value);
    }
    let doubles = math::unary("plus_zero", vec![value], |x| x + 0.0)?;
    Ok(Typed::of(doubles, DataType::Float64))
}

/// The operands of `<` or `BETWEEN`.
pub(in crate::sql) fn ordered(values: Vec<Typed>) -> Result<Vec<Expr>> {
    let to = for_ordering(&values)?;
    Ok(keys(values, &to))
}

pub(in crate::sql) fn operator(op: Operator, sides: Vec<Typed>) -> Result<Expr> {
    use Operator::{Gt, GtEq, Lt, LtEq};
    let orders = matches!(op, Lt | LtEq | Gt | GtEq);
    let to = match orders {
        true => for_ordering(&sides)?,
        false => for_equality(&sides)?,
    };
    let [left, right] = take(sides, "a comparison")?.map(|side| sort_key(side.cast(&to)));
    if !(orders && to.is_nested()) {
        return Ok(binary_expr(left, op, right));
    }
    // DataFusion puts a NULL inside a list or struct first.
    let kernel = Kernel::over_arrays(format!("compare{op}"), DataType::Boolean, move |args| {
        let compare = comparator(&args[0], &args[1])?;
        let holds = BooleanBuffer::collect_bool(args[0].len(), |row| match op {
            Lt => compare(row, row).is_lt(),
            LtEq => compare(row, row).is_le(),
            Gt => compare(row, row).is_gt(),
            _ => compare(row, row).is_ge(),
        });
        let nulls = NullBuffer::union(args[0].nulls(), args[1].nulls());
        Ok(Arc::new(BooleanArray::new(holds, nulls)))
    });
    Ok(kernel.call([left, right]))
}

/// Compares rows of two arrays of one type in DuckDB's order, in which NULL is last.
pub(super) fn comparator(left: &ArrayRef, right: &ArrayRef) -> Result<DynComparator> {
    let key = |values: &ArrayRef| match is_span(values.data_type()) {
        true => convert::array(values, &LENGTH, OnFailure::Error),
        false => Ok(Arc::clone(values)),
    };
    let options = SortOptions::new(false, false);
    Ok(make_comparator(&key(left)?, &key(right)?, options)?)
}

/// `greatest` or `least`, which pass over NULLs.
pub(super) fn extreme(args: Vec<Typed>, greatest: bool) -> Result<Expr> {
    let (name, built_in) = match greatest {
        true => ("greatest", core::greatest()),
        false => ("least", core::least()),
    };
    let to = required(&args, name)?;
    let args: Vec<Expr> = args.into_iter().map(|arg| convert(arg, &to)).collect();
    if args.is_empty() || !(to.is_nested() || to.is_null()) {
        return Ok(built_in.call(args));
    }
    let kernel = Kernel::over_arrays(name, to, move |args| {
        let mut best = Arc::clone(&args[0]);
        for next in args.iter().skip(1).filter(|x| !x.data_type().is_null()) {
            let compare = comparator(next, &best)?;
            let pick = |row: usize| {
                let order = compare(row, row);
                let better = if greatest {
                    order.is_gt()
                } else {
                    order.is_lt()
                };
                let wins = next.is_valid(row) && (best.is_null(row) || better);
                (usize::from(wins), row)
            };
            let picks: Vec<_> = (0..best.len()).map(pick).collect();
            best = interleave(&[best.as_ref(), next.as_ref()], &picks)?;
        }
        Ok(best)
    });
    Ok(kernel.call(args))
}
