//! Jinja's tests, as in `x is defined`, and its comparisons.

use std::cmp::Ordering;

use super::filters;
use super::render::unknown;
use crate::dbt::template::python::{Args, Operator, Result, Value, strings};

const TESTS: &str = "boolean callable defined divisibleby eq equalto escaped even false filter float ge \
    greaterthan gt in integer iterable le lessthan lower lt mapping ne none number odd sameas sequence \
    string test true undefined upper";

pub(super) fn apply(name: &str, value: &Value, args: Args) -> Result<bool> {
    let leaves = |divisor: Value, rest: i128| {
        Ok((value.operate(Operator::Remainder, &divisor)?).equals(&Value::Int(rest)))
    };
    let is_among = |names: &str| names.split(' ').any(|name| value.as_str() == Some(name));
    Ok(match name {
        "defined" => !value.is_undefined(),
        "undefined" => value.is_undefined(),
        "none" => value.is_none(),
        "boolean" => matches!(value, Value::Bool(_)),
        "true" => matches!(value, Value::Bool(true)),
        "false" => matches!(value, Value::Bool(false)),
        "integer" => matches!(value, Value::Int(_)),
        "float" => matches!(value, Value::Float(_)),
        "number" => value.as_float().is_some(),
        "string" => matches!(value, Value::Str(_)),
        "mapping" => match value {
            Value::Object(object) => object.is_mapping(),
            other => matches!(other, Value::Dict(_)),
        },
        "sequence" => value.len().is_some() && !matches!(value, Value::Set(_)),
        "iterable" => value.iter().is_ok(),
        "callable" => matches!(value, Value::Object(object) if object.is_callable()),
        "escaped" => false,
        "lower" | "upper" => {
            strings::call(&value.to_string(), &format!("is{name}"), args)?.is_true()
        }
        "odd" => return leaves(Value::Int(2), 1),
        "even" => return leaves(Value::Int(2), 0),
        "divisibleby" => return leaves(args.one("num")?, 0),
        "filter" => is_among(filters::NAMES),
        "test" => is_among(TESTS),
        "sameas" => value.is(&args.one("other")?),
        _ => {
            let symbol = match name {
                "eq" | "equalto" => "==",
                "ne" => "!=",
                "lt" | "lessthan" => "<",
                "le" => "<=",
                "gt" | "greaterthan" => ">",
                "ge" => ">=",
                "==" | "!=" | "<" | "<=" | ">" | ">=" | "in" => name,
                _ => return unknown("test", name, TESTS),
            };
            compare(symbol, value, &args.one("other")?)?
        }
    })
}

pub(super) fn compare(symbol: &str, left: &Value, right: &Value) -> Result<bool> {
    let holds: fn(Ordering) -> bool = match symbol {
        "==" => return Ok(left.equals(right)),
        "!=" => return Ok(!left.equals(right)),
        "in" => return right.contains(left),
        "not in" => return Ok(!right.contains(left)?),
        "<" => Ordering::is_lt,
        "<=" => Ordering::is_le,
        ">" => Ordering::is_gt,
        _ => Ordering::is_ge,
    };
    Ok(left.compare(right)?.is_some_and(holds))
}
