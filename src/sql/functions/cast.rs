//! Casts, written or implied: DataFusion's where it agrees with DuckDB, and else a kernel.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Expr, Operator, binary_expr, cast, try_cast};

use super::convert::{self, OnFailure};
use super::kernel::Kernel;
use super::{Typed, take};
use crate::sql::types::is_instant;

pub(super) fn strict(args: Vec<Typed>) -> Result<Expr> {
    written(args, OnFailure::Error)
}

pub(super) fn lenient(args: Vec<Typed>) -> Result<Expr> {
    written(args, OnFailure::Null)
}

fn written(args: Vec<Typed>, on_failure: OnFailure) -> Result<Expr> {
    let [value, Typed { data_type: to, .. }, _] = take(args, "cast")?;
    let from = value.value_type();
    // Arrow would count days or ticks since 1970.
    if (from.is_numeric() && is_instant(&to)) || (is_instant(from) && to.is_numeric()) {
        return plan_err!("cannot cast {from} to {to}");
    }
    // Even a cast to the same type stays, for a bare integer literal would adapt to its neighbours.
    if value.data_type == to && value.expr.as_literal().is_some() {
        return Ok(cast(value.expr, to));
    }
    Ok(choose(value, &to, on_failure))
}

/// Casts `value` as DuckDB would, unless it has the type already.
pub(in crate::sql) fn convert(value: Typed, to: &DataType) -> Expr {
    choose(value, to, OnFailure::Error)
}

fn choose(value: Typed, to: &DataType, on_failure: OnFailure) -> Expr {
    use DataType::{Decimal128, Duration, Interval, Timestamp};
    if value.data_type == *to {
        return value.expr;
    }
    let from = value.value_type();
    let conversion = match (from, to) {
        (Timestamp(..), _) if to.is_string() => convert::timestamp_to_text,
        (_, Timestamp(..)) if from.is_string() => convert::text_to_timestamp,
        (Interval(_), Duration(_)) => convert::interval_to_duration,
        _ if to.is_integer() && (from.is_floating() || from.is_decimal() || from.is_string()) => {
            convert::round_to_integer
        }
        // Arrow's cast is right for these, but the optimizer would move it to the other side of a
        // comparison, where it rounds the constant.
        (Decimal128(_, before), Decimal128(_, after)) if after < before => convert::plain,
        _ if is_instant(from) && is_instant(to) => convert::in_utc,
        _ if on_failure == OnFailure::Null => return try_cast(value.expr, to.clone()),
        _ => return cast(value.expr, to.clone()),
    };
    let name = match on_failure {
        OnFailure::Error => format!("to_{to}"),
        OnFailure::Null => format!("try_to_{to}"),
    };
    let (plain, target) = (from.clone(), to.clone());
    let arg = convert(value, &plain);
    Kernel::over_arrays(name, to.clone(), move |args| {
        conversion(&args[0], &target, on_failure)
    })
    .with_preimage(convert::instants_giving)
    .call([arg])
}

/// `value` as text, if it is not text or bytes already.
pub(in crate::sql) fn as_text(value: Typed) -> Expr {
    match value.value_type() {
        found if found.is_string() || found.is_binary() || found.is_nested() => value.expr,
        _ => convert(value, &DataType::Utf8View),
    }
}

/// `||`, which takes values of any type.
pub(super) fn concatenate(args: Vec<Typed>) -> Result<Expr> {
    let [left, right] = take(args, "||")?.map(as_text);
    Ok(binary_expr(left, Operator::StringConcat, right))
}
