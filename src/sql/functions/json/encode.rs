//! SQL values to JSON.

use datafusion::arrow::array::LargeStringArray;

use super::encoder::{Encoder, documents, join, write_key};
use super::{JSON, Texts};
use crate::sql::functions::list::arrays::kernel;
use crate::sql::functions::prelude::*;

/// Each value as JSON. A NULL stays one, and is `null` only inside another value.
pub(super) fn encode(values: &ArrayRef) -> Result<LargeStringArray> {
    Encoder::new(values)?.documents(values.len())
}

pub(super) fn value(value: Expr) -> Expr {
    kernel("to_json", JSON, |batch| {
        Ok(Arc::new(encode(batch.array(0)?)?))
    })
    .call([value])
}

pub(super) fn to_json(args: Vec<Typed>) -> Result<Expr> {
    let [only] = take(args, "to_json(value)")?;
    Ok(value(only.expr))
}

/// `to_json` for one kind of value.
pub(super) fn only(args: Vec<Typed>, kind: &str, is_kind: fn(&DataType) -> bool) -> Result<Expr> {
    match args.first().map(Typed::value_type) {
        Some(found) if !is_kind(found) && !found.is_null() => {
            plan_err!(
                "expected {kind}, not {}; to_json takes any value",
                types::name(found)
            )
        }
        _ => to_json(args),
    }
}

fn constant(json: &str) -> Expr {
    lit(ScalarValue::LargeUtf8(Some(json.to_owned())))
}

pub(super) fn array(args: Vec<Typed>) -> Result<Expr> {
    if args.is_empty() {
        return Ok(constant("[]"));
    }
    let built = kernel("json_array", JSON, |batch| {
        let items: Vec<_> = batch.arrays.iter().map(Encoder::new).try_collect()?;
        let mut array =
            |row, out: &mut String| join(['[', ']'], &items, out, |item, out| item.write(row, out));
        Ok(Arc::new(documents(batch.rows, &mut array)?))
    });
    Ok(built.call(args.into_iter().map(|arg| arg.expr).collect_vec()))
}

/// Keys and their values.
type Pairs = [(Texts, Encoder)];

pub(super) fn object(args: Vec<Typed>) -> Result<Expr> {
    of_pairs(args, "json_object", |pairs, row, out| {
        join(['{', '}'], pairs, out, |(keys, values), out| {
            write_key(keys.get(row), out)?;
            values.write(row, out)
        })
    })
}

/// Snowflake's `object_construct`, which sorts its keys and leaves out pairs that have a NULL.
pub(super) fn known_members(args: Vec<Typed>) -> Result<Expr> {
    of_pairs(args, "object_construct", |pairs, row, out| {
        let known = pairs.iter().filter(|(_, values)| !values.is_null(row));
        let known = known.filter_map(|(keys, values)| Some((keys.get(row)?, values)));
        join(
            ['{', '}'],
            known.sorted_by_key(|(key, _)| *key),
            out,
            |(key, values), out| {
                write_key(Some(key), out)?;
                values.write(row, out)
            },
        )
    })
}

fn of_pairs(
    args: Vec<Typed>,
    function: &str,
    write: fn(&Pairs, usize, &mut String) -> Result<()>,
) -> Result<Expr> {
    if args.is_empty() {
        return Ok(constant("{}"));
    }
    if args.len() % 2 == 1 {
        return plan_err!("{function} takes keys and values in pairs");
    }
    let mut keys = args.iter().step_by(2).map(Typed::value_type);
    if let Some(other) = keys.find(|key| !key.is_string() && !key.is_null()) {
        return plan_err!("{function} takes keys of text, not {}", types::name(other));
    }
    let built = kernel(function, JSON, move |batch| {
        let pairs = batch.arrays.iter().tuples();
        let pairs = pairs.map(|(keys, values)| Ok((Texts::new(keys)?, Encoder::new(values)?)));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(documents(batch.rows, &mut |row, out| {
            write(&pairs, row, out)
        })?))
    });
    Ok(built.call(args.into_iter().map(|arg| arg.expr).collect_vec()))
}
