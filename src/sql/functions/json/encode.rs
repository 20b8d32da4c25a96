//! SQL values to JSON.

use datafusion::arrow::array::LargeStringArray;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::Float64Type;

use super::value::{self, Json};
use super::{JSON, Texts};
use crate::sql::functions::list::arrays::{Lists, kernel, row_index};
use crate::sql::functions::prelude::*;
use crate::sql::functions::record;

/// The most digits that a double keeps. A decimal with more is written in full.
const DOUBLE_DIGITS: u8 = 15;

fn as_text(values: &ArrayRef) -> Result<Texts> {
    Texts::new(&convert::array(values, &TEXT, OnFailure::Error)?)
}

fn get(values: &LargeStringArray, at: usize) -> Option<&str> {
    let at = row_index(values, at);
    values.is_valid(at).then(|| values.value(at))
}

fn or_null(values: &LargeStringArray, at: usize) -> &str {
    get(values, at).unwrap_or("null")
}

fn written(write: impl FnOnce(&mut String)) -> String {
    let mut out = String::new();
    write(&mut out);
    out
}

/// Each value as JSON. A NULL stays one, and is `null` only inside another value.
pub(super) fn encode(values: &ArrayRef) -> Result<LargeStringArray> {
    let rows = 0..values.len();
    Ok(match values.data_type() {
        DataType::Null => LargeStringArray::new_null(values.len()),
        DataType::Dictionary(_, plain) => encode(&cast(values, plain)?)?,
        found if *found == JSON => {
            let texts = values.as_string::<i64>().iter();
            let usual = |text| Json::parse(text).map(|json| json.to_string());
            texts
                .map(|text| text.map(usual).transpose())
                .try_collect()?
        }
        DataType::Struct(fields) => {
            let columns: Vec<_> = values
                .as_struct()
                .columns()
                .iter()
                .map(encode)
                .try_collect()?;
            let is_tuple = record::is_unnamed(fields);
            let record = |row| {
                let values = columns.iter().map(|column| or_null(column, row));
                match is_tuple {
                    true => value::array(values),
                    false => value::object(fields.iter().map(|field| field.name()).zip(values)),
                }
            };
            rows.map(|row| values.is_valid(row).then(|| record(row)))
                .collect()
        }
        DataType::Map(..) => objects(&Lists::new(values)?, values.len())?,
        found if types::item(found).is_some() => {
            let lists = Lists::new(values)?;
            let items = encode(&lists.values)?;
            let array = |row| Some(value::array(lists.get(row)?.map(|at| or_null(&items, at))));
            rows.map(array).collect()
        }
        found
            if found.is_floating()
                || matches!(found, DataType::Decimal128(..=DOUBLE_DIGITS, _)) =>
        {
            let numbers = convert::array(values, &DataType::Float64, OnFailure::Error)?;
            let numbers = numbers.as_primitive::<Float64Type>().iter();
            let write = |number| written(|out| value::write_double(number, out));
            numbers.map(|number| number.map(write)).collect()
        }
        found if found.is_numeric() || *found == DataType::Boolean => {
            let texts = as_text(values)?;
            rows.map(|row| texts.get(row)).collect()
        }
        _ => {
            let texts = as_text(values)?;
            let quoted = |text| written(|out| value::quote(text, out));
            rows.map(|row| texts.get(row).map(quoted)).collect()
        }
    })
}

fn key(key: Option<&str>) -> Result<&str> {
    key.ok_or_else(|| exec_datafusion_err!("a key of a JSON object cannot be NULL"))
}

/// Lists of pairs as objects.
pub(super) fn objects(lists: &Lists, rows: usize) -> Result<LargeStringArray> {
    let pairs = lists.values.as_struct();
    let (keys, values) = (as_text(pairs.column(0))?, encode(pairs.column(1))?);
    let object = |indices: std::ops::Range<usize>| -> Result<String> {
        let members = indices.map(|at| Ok((key(keys.get(at))?, or_null(&values, at))));
        Ok(value::object(members.collect::<Result<Vec<_>>>()?))
    };
    (0..rows)
        .map(|row| lists.get(row).map(object).transpose())
        .collect()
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
        let items: Vec<_> = batch.arrays.iter().map(encode).try_collect()?;
        let array = |row| value::array(items.iter().map(|item| or_null(item, row)));
        Ok(Arc::new(LargeStringArray::from_iter_values(
            (0..batch.rows).map(array),
        )))
    });
    Ok(built.call(args.into_iter().map(|arg| arg.expr).collect_vec()))
}

type Members<'a> = Vec<(Option<&'a str>, Option<&'a str>)>;

pub(super) fn object(args: Vec<Typed>) -> Result<Expr> {
    of_pairs(args, "json_object", |members| {
        let members = members
            .into_iter()
            .map(|(name, value)| Ok((key(name)?, value.unwrap_or("null"))));
        Ok(value::object(members.collect::<Result<Vec<_>>>()?))
    })
}

/// Snowflake's `object_construct`, which sorts its keys and leaves out pairs that have a NULL.
pub(super) fn known_members(args: Vec<Typed>) -> Result<Expr> {
    of_pairs(args, "object_construct", |members| {
        let known = members
            .into_iter()
            .filter_map(|(key, value)| key.zip(value));
        Ok(value::object(known.sorted()))
    })
}

fn of_pairs(
    args: Vec<Typed>,
    function: &str,
    write: fn(Members) -> Result<String>,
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
        let pairs = pairs.map(|(keys, values)| Ok((Texts::new(keys)?, encode(values)?)));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let objects = (0..batch.rows).map(|row| {
            let members = pairs
                .iter()
                .map(|(keys, values)| (keys.get(row), get(values, row)));
            write(members.collect()).map(Some)
        });
        Ok(Arc::new(objects.collect::<Result<LargeStringArray>>()?))
    });
    Ok(built.call(args.into_iter().map(|arg| arg.expr).collect_vec()))
}
