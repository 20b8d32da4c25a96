//! Casts, written or implied: DataFusion's where it agrees with DuckDB, and else a kernel.

use datafusion::logical_expr::{Operator, binary_expr, cast};

use super::prelude::*;
use super::{Expand, list, uuid};
use crate::sql::errors::Mistake;
use crate::sql::parse;
use crate::sql::types::JSON;

pub(super) const MACROS: &[(&str, Expand)] = by_name! {
    "cast" => |args| written(args, OnFailure::Error),
    "try_cast" => |args| written(args, OnFailure::Null),
    "cast_to_type" => |args| {
        let [value, sample] = take(args, "cast_to_type(value, sample)")?;
        Ok(convert(value, sample.value_type()))
    },
    "typeof" => |args| {
        let [value] = take(args, "typeof(value)")?;
        Ok(text(types::name(&value.data_type)))
    },
    "to_boolean" => |args| to(args, DataType::Boolean, OnFailure::Error),
    "to_double" => |args| to(args, DataType::Float64, OnFailure::Error),
    "to_number" => |args| to(args, HUGEINT, OnFailure::Error),
    "try_to_boolean" => |args| to(args, DataType::Boolean, OnFailure::Null),
    "try_to_double" => |args| to(args, DataType::Float64, OnFailure::Null),
    "try_to_number" => |args| to(args, HUGEINT, OnFailure::Null),
};

fn text(value: String) -> Expr {
    lit(ScalarValue::Utf8View(Some(value)))
}

/// The arguments are the value, a NULL of the type, and the type as it was written.
fn written(args: Vec<Typed>, on_failure: OnFailure) -> Result<Expr> {
    let [value, Typed { data_type: to, .. }, label] = take(args, "cast")?;
    let label = label.text_literal().unwrap_or_default();
    if uuid::is_type_name(label) {
        return Ok(uuid::from(value, on_failure));
    }
    if to.is_nested() && uuid::is_in_type(label) {
        let leaves = types::uuid_leaves(&parse::data_type(label)?);
        let value = Typed::of(choose(value, &to, on_failure), to);
        return Ok(uuid::within(value, leaves, on_failure));
    }
    // The cast stays even if it changes nothing, for a bare literal would adapt to its neighbours.
    let same = value.data_type == to || (value.text_literal().is_some() && to == TEXT);
    if same && value.expr.as_literal().is_some() {
        return Ok(cast(value.expr, to));
    }
    Ok(choose(value, &to, on_failure))
}

/// Snowflake's `to_number(x)` and the like.
fn to(args: Vec<Typed>, to: DataType, on_failure: OnFailure) -> Result<Expr> {
    match <[Typed; 1]>::try_from(args) {
        Ok([value]) => Ok(choose(value, &to, on_failure)),
        Err(_) => {
            unsupported_err!("a conversion with a format or a scale is not supported; use a cast")
        }
    }
}

/// Casts `value` as DuckDB would, unless it has the type already.
pub(in crate::sql) fn convert(value: Typed, to: &DataType) -> Expr {
    choose(value, to, OnFailure::Error)
}

/// Casts an argument of the function `usage`, if that is a cast which DuckDB makes implicitly.
pub(in crate::sql) fn implicit(value: Typed, to: &DataType, usage: &str) -> Result<Expr> {
    if value.text_literal().is_none() && !is_implicit(value.value_type(), to) {
        let error = plan_datafusion_err!(
            "{usage} needs {}, not {}; add a cast",
            types::name(to),
            types::name(&value.data_type)
        );
        return Err(match to.is_string() {
            true => Mistake::UsedAsText(value.data_type).attach(error),
            false => error,
        });
    }
    Ok(convert(value, to))
}

fn is_implicit(from: &DataType, to: &DataType) -> bool {
    let both = |test: fn(&DataType) -> bool| test(from) && test(to);
    match (types::item(from), types::item(to)) {
        (Some(from), Some(to)) => is_implicit(from, to),
        _ if from.is_null() || from == to => true,
        _ if is_whole(from) => to.is_numeric(),
        _ if from.is_decimal() => to.is_numeric() && !is_whole(to),
        _ if is_instant(from) => matches!(to, DataType::Timestamp(..)),
        _ => {
            both(DataType::is_floating)
                || both(DataType::is_string)
                || both(DataType::is_binary)
                || both(is_time)
                || both(is_interval)
        }
    }
}

fn choose(value: Typed, to: &DataType, on_failure: OnFailure) -> Expr {
    if value.data_type == *to {
        return value.expr;
    }
    if let Some(constant) = value.text_literal().filter(|_| *to == TEXT) {
        return text(constant.to_owned());
    }
    let from = value.value_type();
    if from == to || from.is_null() || (on_failure == OnFailure::Error && arrow_agrees(from, to)) {
        return cast(value.expr, to.clone());
    }
    let plain = from.clone();
    kernel(to, on_failure)
        .with_may_fail(on_failure == OnFailure::Error && plain.is_string())
        .call([convert(value, &plain)])
}

/// The cast of any value.
pub(crate) fn kernel(to: &DataType, on_failure: OnFailure) -> Kernel {
    let (name, id) = match on_failure {
        OnFailure::Error => (format!("to_{to}"), FunctionId::Cast(to.clone())),
        OnFailure::Null => (format!("try_to_{to}"), FunctionId::TryCast(to.clone())),
    };
    let target = to.clone();
    Kernel::over_arrays(name, to.clone(), move |args| {
        convert::array(&args[0], &target, on_failure)
    })
    .with_id(id)
    .with_preimage(convert::instant::preimage)
}

/// Whether Arrow's cast is right, also when the optimizer moves it to the other side of a comparison.
fn arrow_agrees(from: &DataType, to: &DataType) -> bool {
    use DataType::{Decimal128, Float32, Float64};
    let is_text = |found: &DataType| found.is_string() && *found != JSON;
    match (from, to) {
        (Decimal128(_, before), Decimal128(_, after)) => after >= before,
        (Float32, Float64) => true,
        _ if from.is_integer() => to.is_numeric() || is_text(to),
        _ => is_text(from) && is_text(to),
    }
}

/// `value` as text, if it is not text already.
pub(in crate::sql) fn as_text(value: Typed) -> Expr {
    match value.data_type {
        DataType::Utf8 => value.expr,
        _ => convert(value, &TEXT),
    }
}

/// `||`, which joins two lists, two blobs, or else the text of any values.
pub(in crate::sql) fn concatenate(args: Vec<Typed>) -> Result<Expr> {
    if args.iter().any(|arg| types::item(&arg.data_type).is_some()) {
        return list::join(args);
    }
    let args: [Typed; 2] = take(args, "||")?;
    let [left, right] = match args.iter().all(|arg| arg.value_type().is_binary()) {
        true => args.map(|arg| convert(arg, &DataType::Binary)),
        false => args.map(as_text),
    };
    Ok(binary_expr(left, Operator::StringConcat, right))
}
