//! Bit operators on integers.

use datafusion::logical_expr::{Operator, binary_expr};

use crate::sql::functions::arithmetic::{over_integers, whole_type};
use crate::sql::functions::prelude::*;

fn width(integer: &DataType) -> u32 {
    8 * integer.primitive_width().unwrap_or(16) as u32
}

/// All the bits of a value of this type.
fn mask(integer: &DataType) -> u128 {
    u128::MAX >> (128 - width(integer))
}

pub(super) fn combine(op: Operator, args: Vec<Typed>) -> Result<Expr> {
    let (name, function): (_, fn(i128, i128) -> Option<i128>) = match op {
        Operator::BitwiseAnd => ("&", |a, b| Some(a & b)),
        Operator::BitwiseOr => ("|", |a, b| Some(a | b)),
        _ => ("xor", |a, b| Some(a ^ b)),
    };
    let args: [Typed; 2] = take(args, name)?;
    let to = whole_type(name, &args)?;
    // The optimizer would take `xor(x, x)` to be zero, even for NULL.
    if !to.is_integer() || op == Operator::BitwiseXor {
        return over_integers(name, args.into(), &to, function);
    }
    let [left, right] = args.map(|arg| convert(arg, &to));
    Ok(binary_expr(left, op, right))
}

pub(super) fn not(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 1] = take(args, "~")?;
    let to = whole_type("~", &args)?;
    let ones = match to.is_unsigned_integer() {
        true => mask(&to) as i128,
        false => -1,
    };
    over_integers("~", args.into(), &to, move |a, _| Some(a ^ ones))
}

/// A negative operand, or a bit that would be lost, is an error.
pub(super) fn shift_left(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 2] = take(args, "<<")?;
    let to = whole_type("<<", &args)?;
    let most = (mask(&to) >> u32::from(!to.is_unsigned_integer())) as i128;
    over_integers("<<", args.into(), &to, move |value, by| match value {
        _ if value < 0 || by < 0 => None,
        0 => Some(0),
        _ => (by < 127 && value <= most >> by).then(|| value << by),
    })
}

pub(super) fn shift_right(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 2] = take(args, ">>")?;
    let to = whole_type(">>", &args)?;
    let bits = 0..i128::from(width(&to));
    over_integers(">>", args.into(), &to, move |value, by| {
        Some(if bits.contains(&by) { value >> by } else { 0 })
    })
}

pub(super) fn count(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 1] = take(args, "bit_count(integer)")?;
    let from = whole_type("bit_count", &args)?;
    let (mask, to) = match from.is_integer() {
        true => (mask(&from), DataType::Int8),
        false => (u128::MAX, DataType::Int16),
    };
    over_integers("bit_count", args.into(), &to, move |value, _| {
        Some((value as u128 & mask).count_ones().into())
    })
}
