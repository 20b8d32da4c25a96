//! Comparisons, and the order of values that Arrow would order otherwise.

use datafusion::arrow::array::{DynComparator, make_comparator};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::kernels::cmp::gt;
use datafusion::arrow::compute::{SortOptions, cast};
use datafusion::arrow::datatypes::TimeUnit;
use datafusion::functions::core;
use datafusion::logical_expr::{Operator, binary_expr};

use super::common_type::{for_equality, for_ordering, required};
use super::list::keys::Keys;
pub(in crate::sql) use super::list::keys::comparable;
use super::merge::{Branch, merge};
use super::prelude::*;

/// Arrow compares intervals field by field, so that 48 hours would be less than a day.
pub(super) const LENGTH: DataType = DataType::Duration(TimeUnit::Microsecond);

/// Whether equal values of the type may differ in their bits: `0.0` and `-0.0`, two NaNs, a day and
/// 24 hours, or nested values that hold these.
pub(in crate::sql) fn has_several_forms(data_type: &DataType) -> bool {
    match data_type {
        DataType::Struct(fields) => fields.iter().any(|it| has_several_forms(it.data_type())),
        DataType::Map(entries, _) => has_several_forms(entries.data_type()),
        DataType::Dictionary(_, values) => has_several_forms(values),
        found if let Some(item) = types::item(found) => has_several_forms(item),
        found => found.is_floating() || is_interval(found),
    }
}

/// What `value` is sorted and partitioned by. Equal values have the same key, bit for bit, and a
/// NULL inside a nested value is the greatest in either direction.
pub(in crate::sql) fn sort_key(value: Typed) -> Expr {
    match value.value_type().clone() {
        found if is_interval(&found) => convert(value, &LENGTH),
        found if found.is_floating() => key_kernel(found.clone()).call([convert(value, &found)]),
        found if found.is_nested() => key_kernel(DataType::Binary).call([value.expr]),
        _ => value.expr,
    }
}

/// The sort key of a float, which is a float, or of a nested value, which is a blob.
pub(crate) fn key_kernel(returns: DataType) -> Kernel {
    Kernel::over_arrays("sort_key", returns, |args| match args[0].data_type() {
        found if found.is_floating() => Ok(cast(&comparable(&args[0])?, found)?),
        _ => Keys::new(&args[0])?.into_array(),
    })
    .infallible()
}

/// Whether a group or a join needs the sort key to tell which values of the type are equal.
/// DataFusion knows that the two zeros of a plain float are.
pub(in crate::sql) fn needs_key(data_type: &DataType) -> bool {
    has_several_forms(data_type) && !data_type.is_floating()
}

/// The values as the type `to`, or their sort keys. A column that stays as it is can prune.
fn operands(values: Vec<Typed>, to: &DataType, by_key: bool) -> Vec<Expr> {
    let operand = |value: Typed| match by_key {
        true => sort_key(value.cast(to)),
        false => convert(value, to),
    };
    values.into_iter().map(operand).collect()
}

/// The operands of `=` or `IN`, ready for DataFusion to compare.
pub(in crate::sql) fn equated(values: Vec<Typed>) -> Result<Vec<Expr>> {
    let to = for_equality(&values)?;
    Ok(operands(values, &to, needs_key(&to)))
}

/// The operands of `CASE x WHEN y`, which DataFusion compares by their bits.
pub(in crate::sql) fn matched(values: Vec<Typed>) -> Result<Vec<Expr>> {
    let to = for_equality(&values)?;
    Ok(operands(values, &to, has_several_forms(&to)))
}

/// The value and the list of an `IN`, which DataFusion also compares by their bits. A float that is
/// looked up among constants other than zero stays as it is, and so prunes.
pub(in crate::sql) fn listed(values: Vec<Typed>) -> Result<Vec<Expr>> {
    let is_plain = |item: &Typed| {
        let number = constant::value(&item.clone().cast(&DataType::Float64));
        matches!(number, Some(ScalarValue::Float64(x)) if x != Some(0.0))
    };
    match for_equality(&values)?.is_floating() && values.iter().skip(1).all(is_plain) {
        true => equated(values),
        false => matched(values),
    }
}

/// The operands of `<` or `BETWEEN`.
pub(in crate::sql) fn ordered(values: Vec<Typed>) -> Result<Vec<Expr>> {
    let to = for_ordering(&values)?;
    Ok(operands(values, &to, needs_key(&to) || to.is_nested()))
}

pub(in crate::sql) fn operator(op: Operator, sides: Vec<Typed>) -> Result<Expr> {
    use Operator::{Gt, GtEq, Lt, LtEq};
    let sides = Vec::from(take::<2>(sides, "a comparison")?);
    let mut sides = match op {
        Lt | LtEq | Gt | GtEq => ordered(sides)?,
        _ => equated(sides)?,
    };
    Ok(binary_expr(sides.remove(0), op, sides.remove(0)))
}

/// Compares rows of two arrays of one type in DuckDB's order, in which NULL is last.
pub(super) fn comparator(left: &ArrayRef, right: &ArrayRef) -> Result<DynComparator> {
    let key = |values: &ArrayRef| match has_several_forms(values.data_type()) {
        true => comparable(values),
        false => Ok(Arc::clone(values)),
    };
    let options = SortOptions::new(false, false);
    Ok(make_comparator(&key(left)?, &key(right)?, options)?)
}

/// `greatest` or `least`, which pass over NULLs.
pub(super) fn extreme(args: Vec<Typed>, greatest: bool) -> Result<Expr> {
    let (name, id, built_in) = match greatest {
        true => ("greatest", FunctionId::Greatest, core::greatest()),
        false => ("least", FunctionId::Least, core::least()),
    };
    let to = required(&args, name)?;
    let args: Vec<Expr> = args.into_iter().map(|arg| convert(arg, &to)).collect();
    if args.is_empty() {
        return Ok(built_in.call(args));
    }
    let kernel = Kernel::over_arrays(name, to.clone(), move |args| {
        let (mut best, rows) = (Arc::clone(&args[0]), args[0].len());
        for next in args.iter().skip(1).filter(|x| !x.data_type().is_null()) {
            let (high, low) = if greatest {
                (next, &best)
            } else {
                (&best, next)
            };
            let mut wins = if to.is_nested() {
                let compare = comparator(high, low)?;
                BooleanBuffer::collect_bool(rows, |row| compare(row, row).is_gt())
            } else {
                gt(high, low)?.into_parts().0
            };
            if let Some(nulls) = best.logical_nulls() {
                wins = &wins | &!nulls.inner();
            }
            if let Some(nulls) = next.logical_nulls() {
                wins = &wins & nulls.inner();
            }
            let branches = [(!&wins, best), (wins, Arc::clone(next))];
            let branches = branches.map(|(rows, values)| Branch { rows, values });
            best = merge(branches.into(), rows, &to)?;
        }
        Ok(best)
    });
    Ok(kernel.with_id(id).call(args))
}
