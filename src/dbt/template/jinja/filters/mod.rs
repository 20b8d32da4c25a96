//! Jinja's filters, and the five that dbt adds.

mod sequences;
mod text;

use super::ast::{Expr, ExprKind, Statement};
use super::render::{Renderer, unknown};
use crate::dbt::template::python::json::Dump;
use crate::dbt::template::python::{Args, Name, Operator, Result, Source, Value, fail, number};

pub(super) const NAMES: &str = "abs as_bool as_native as_number as_text attr batch capitalize center count \
    d default dictsort e escape filesizeformat first float forceescape format groupby indent int is_list \
    items join last length list lower map max min pprint random reject rejectattr replace reverse round \
    safe select selectattr slice sort string striptags sum title tojson trim truncate unique upper \
    urlencode wordcount wordwrap";

pub(super) fn apply(run: &mut Renderer, name: &str, value: Value, args: Args) -> Result<Value> {
    Ok(match name {
        "default" | "d" => {
            let [default, if_false] = args.bind(["default_value", "boolean"])?;
            match value.is_undefined() || (if_false.is_true() && !value.is_true()) {
                true => default.or(""),
                false => value,
            }
        }
        "int" => {
            let [default, base] = args.bind(["default", "base"])?;
            let whole = number::to_int(value.defined()?, base.int_or(10)?.try_into().unwrap_or(10));
            whole.map_or_else(|| default.or(0_i64), Value::Int)
        }
        "float" => {
            let [default] = args.bind(["default"])?;
            let float = number::to_float(value.defined()?);
            float.map_or_else(|| default.or(Value::Float(0.0)), Value::Float)
        }
        "abs" => match value.defined()?.as_float() {
            Some(float) if float.is_sign_negative() => value.negate()?,
            Some(_) => value,
            None => return fail(format!("`abs` needs a number, not {}", value.type_name())),
        },
        "round" => round(&value, args)?,
        "attr" => {
            let name = Name::from(args.bind(["name"])?[0].text()?);
            (value.attribute(&name)).unwrap_or_else(|| value.lacking(Value::Str(name)))
        }
        "pprint" => value.repr().into(),
        "tojson" => {
            let [indent] = args.bind(["indent"])?;
            let indent = indent.given().map(|_| indent.count_or(0)).transpose()?;
            let text = Dump {
                sort_keys: true,
                indent,
            }
            .text(&value)?;
            // Jinja makes it safe within HTML, and so within quotes in SQL.
            let safe = |text: String, c: char| text.replace(c, &format!("\\u{:04x}", u32::from(c)));
            "<>&'".chars().fold(text, safe).into()
        }
        "is_list" => matches!(value, Value::List(_)).into(),
        "as_bool" | "as_number" | "as_native" | "as_text" if !run.is_native => value,
        "as_text" => value.to_string().into(),
        "as_native" => literal(&value.to_string()).unwrap_or(value),
        // Neither of these quotes the value in its error, since in a profile it may be a secret.
        "as_bool" => match value.to_string().trim().to_lowercase().as_str() {
            "true" => true.into(),
            "false" => false.into(),
            _ => return fail("as_bool needs True or False"),
        },
        "as_number" => {
            let text = value.to_string();
            let whole = text.trim().parse().map(Value::Int);
            let number = whole.or_else(|_| text.trim().parse().map(Value::Float));
            number.or_else(|_| fail("as_number needs a number"))?
        }
        _ if sequences::NAMES.split(' ').any(|it| it == name) => {
            sequences::apply(run, name, &value, args)?
        }
        _ if NAMES.split(' ').any(|it| it == name) => text::apply(name, &value, args)?,
        _ => return unknown("filter", name, NAMES),
    })
}

fn round(value: &Value, args: Args) -> Result<Value> {
    let [places, method] = args.bind(["precision", "method"])?;
    let step: fn(f64) -> f64 = match method.optional_text()?.unwrap_or("common") {
        "common" => return number::round(value, places.int_or(0)?),
        "ceil" => f64::ceil,
        "floor" => f64::floor,
        _ => return fail("the method of `round` is 'common', 'ceil' or 'floor'"),
    };
    let scale = Value::Int(10).operate(Operator::Power, &places.or(0_i64))?;
    match value
        .defined()?
        .as_float()
        .and(value.operate(Operator::Multiply, &scale)?.as_float())
    {
        Some(scaled) => Value::Float(step(scaled) + 0.0).operate(Operator::Divide, &scale),
        None => fail(format!("{} cannot be rounded", value.type_name())),
    }
}

/// The value that `text` spells, if it is a literal such as `[1, 'a']`.
fn literal(text: &str) -> Option<Value> {
    match super::parse(&Source::unnamed(&format!("{{{{ {text} }}}}")))
        .ok()?
        .as_slice()
    {
        [Statement::Print(expr)] => constant(expr),
        _ => None,
    }
}

#[recursive::recursive]
fn constant(expr: &Expr) -> Option<Value> {
    let each = |items: &[Expr]| items.iter().map(constant).collect::<Option<Vec<_>>>();
    match &expr.kind {
        ExprKind::Constant(value) => Some(value.clone()),
        ExprKind::Negative(value) => constant(value)?.negate().ok(),
        ExprKind::List(items) => each(items).map(Value::from),
        ExprKind::Tuple(items) => each(items).map(Value::tuple),
        ExprKind::Dict(pairs) => {
            let pair = |(key, it): &(Expr, Expr)| Some((constant(key)?.to_string(), constant(it)?));
            pairs
                .iter()
                .map(pair)
                .collect::<Option<Vec<_>>>()
                .map(Value::dict)
        }
        _ => None,
    }
}
