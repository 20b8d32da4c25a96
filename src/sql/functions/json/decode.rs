//! JSON to SQL values, for casts and `from_json`.

use std::borrow::Cow;

use datafusion::arrow::array::{LargeStringArray, StringViewArray, new_null_array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::{Field, Fields};

use super::value::{Json, Kind, excerpt};
use super::{JSON, Texts, document};
use crate::sql::functions::list::arrays::{Batch, ListOffsets, kernel};
use crate::sql::functions::list::list_type;
use crate::sql::functions::prelude::*;
use crate::sql::functions::record;
use crate::sql::{depth, parse};

/// The deepest type that a structure may describe.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Strictness {
    /// What does not fit is NULL.
    Lenient,
    /// What does not fit is an error, except for a key that the struct lacks.
    Strict,
    Exact,
}

impl Strictness {
    fn on_failure(self) -> OnFailure {
        match self {
            Self::Lenient => OnFailure::Null,
            Self::Strict | Self::Exact => OnFailure::Error,
        }
    }

    /// NULL, or an error.
    fn misfit<T>(self, value: Json, to: &DataType, why: &str) -> Result<Option<T>> {
        if self == Self::Lenient {
            return Ok(None);
        }
        let (value, to) = (excerpt(value.raw()), types::name(to));
        exec_err!("cannot cast the JSON {value} to {to}{why}")
    }

    /// The value if it is of this kind.
    fn only<'a>(
        self,
        kind: Kind,
        value: Option<Json<'a>>,
        to: &DataType,
    ) -> Result<Option<Json<'a>>> {
        match value.and_then(Json::unless_null) {
            Some(other) if other.kind() != kind => self.misfit(other, to, ""),
            fitting => Ok(fitting),
        }
    }
}

pub(super) fn decode(values: &[Option<Json>], to: &DataType, mode: Strictness) -> Result<ArrayRef> {
    let known = values.iter().map(|value| value.and_then(Json::unless_null));
    if let Some(item) = types::item(to) {
        let (mut shape, mut items) = (ListOffsets::new(), Vec::new());
        for value in known {
            let (array, before) = (mode.only(Kind::Array, value, to)?, items.len());
            items.extend(array.into_iter().flat_map(Json::items).map(Some));
            shape.push(array.map(|_| items.len() - before))?;
        }
        let lists = shape.finish(decode(&items, item, mode)?)?;
        return convert::array(&lists, to, mode.on_failure());
    }
    match to {
        DataType::Null => Ok(new_null_array(to, values.len())),
        DataType::Struct(fields) => records(values, fields, to, mode),
        DataType::Map(entry, _) => maps(values, entry.data_type(), to, mode),
        _ if *to == JSON => {
            let texts = known.map(|value| Some(value?.minified()));
            Ok(Arc::new(texts.collect::<LargeStringArray>()))
        }
        _ => {
            let texts = known.map(|value| value.map_or(Ok(None), |value| scalar(value, to, mode)));
            let texts: ArrayRef = Arc::new(texts.collect::<Result<StringViewArray>>()?);
            convert::array(&texts, to, mode.on_failure())
        }
    }
}

/// The text whose cast to `to` is the value.
fn scalar<'a>(value: Json<'a>, to: &DataType, mode: Strictness) -> Result<Option<Cow<'a, str>>> {
    let raw = value.raw();
    let double = || raw.parse::<f64>().unwrap_or(f64::NAN);
    Ok(Some(match value.kind() {
        _ if to.is_string() || to.is_binary() => value.text(),
        Kind::Boolean if to.is_numeric() => if raw == "true" { "1" } else { "0" }.into(),
        Kind::Boolean if *to == DataType::Boolean => raw.into(),
        Kind::Number if *to == DataType::Boolean => (double() != 0.0).to_string().into(),
        Kind::Number if to.is_integer() && raw.contains(['.', 'e', 'E']) => {
            format!("{:.0}", double().round_ties_even() + 0.0).into()
        }
        Kind::Number if to.is_numeric() => raw.into(),
        Kind::Text if !to.is_integer() || is_integer(&value.text()) => value.text(),
        _ => return mode.misfit(value, to, ""),
    }))
}

/// Whether this is an integer in its usual form. A string in JSON gets no other reading.
fn is_integer(text: &str) -> bool {
    let text = text.trim();
    let digits = text.strip_prefix('-').unwrap_or(text);
    digits.bytes().all(|byte| byte.is_ascii_digit()) && (digits == "0" || !text.starts_with('0'))
}

fn records(
    values: &[Option<Json>],
    fields: &Fields,
    to: &DataType,
    mode: Strictness,
) -> Result<ArrayRef> {
    let mut columns = vec![vec![None; values.len()]; fields.len()];
    for (row, value) in values.iter().enumerate() {
        let Some(object) = mode.only(Kind::Object, *value, to)? else {
            continue;
        };
        let misfit = |why: &str, key: &str| match mode {
            Strictness::Lenient => Ok(None),
            _ => mode.misfit::<()>(object, to, &format!(": {why} \"{key}\"")),
        };
        for (key, member) in object.members() {
            match fields.find(&key) {
                Some((at, _)) if columns[at][row].is_none() => columns[at][row] = Some(member),
                Some(_) => _ = misfit("it repeats the key", &key)?,
                None if mode == Strictness::Exact => _ = misfit("it also has the key", &key)?,
                None => {}
            }
        }
        if let Some(missing) = columns.iter().position(|column| column[row].is_none()) {
            misfit("it lacks the key", fields[missing].name())?;
        }
    }
    let columns = columns.iter().zip(fields);
    let columns = columns.map(|(column, field)| decode(column, field.data_type(), mode));
    let known = values
        .iter()
        .map(|value| value.and_then(Json::unless_null).is_some());
    let nulls = Some(known.collect::<NullBuffer>());
    struct_array(fields.clone(), columns.try_collect()?, nulls)
}

fn maps(
    values: &[Option<Json>],
    entry: &DataType,
    to: &DataType,
    mode: Strictness,
) -> Result<ArrayRef> {
    let parts = match entry {
        DataType::Struct(parts) if parts.len() == 2 => parts,
        _ => return exec_err!("cannot cast JSON to {}", types::name(to)),
    };
    let (mut key_shape, mut value_shape) = (ListOffsets::new(), ListOffsets::new());
    let (mut keys, mut members) = (Vec::new(), Vec::new());
    for value in values {
        let (object, before) = (mode.only(Kind::Object, *value, to)?, keys.len());
        for (key, member) in object.into_iter().flat_map(Json::members) {
            keys.push(key);
            members.push(Some(member));
        }
        key_shape.push(object.map(|_| keys.len() - before))?;
        value_shape.push(object.map(|_| keys.len() - before))?;
    }
    let keys: ArrayRef = Arc::new(StringViewArray::from_iter_values(keys));
    let keys = convert::array(&keys, parts[0].data_type(), OnFailure::Error)?;
    let members = decode(&members, parts[1].data_type(), mode)?;
    let maps = record::map_from_lists(&Batch {
        arrays: vec![key_shape.finish(keys)?, value_shape.finish(members)?],
        rows: values.len(),
    })?;
    convert::array(&maps, to, mode.on_failure())
}

/// `from_json(json, structure)`.
pub(super) fn transform(args: Vec<Typed>, mode: Strictness) -> Result<Expr> {
    let [json, structure] = take(args, "from_json(json, structure)")?;
    let Some(structure) = structure.text_literal() else {
        return plan_err!(
            "from_json takes its structure as constant text, such as '[\"INTEGER\"]'"
        );
    };
    let to = described(Json::parse(structure)?, 0)?;
    let name = format!("from_json_{mode:?}({structure})");
    let decoded = kernel(name, to.clone(), move |batch| {
        let texts = Texts::new(batch.array(0)?)?;
        let values = (0..batch.rows).map(|row| texts.get(row).map(Json::parse).transpose());
        decode(&values.collect::<Result<Vec<_>>>()?, &to, mode)
    });
    Ok(decoded.call([document(json, "from_json")?]))
}

/// The type that a structure such as `{"a": ["INTEGER"]}` describes.
fn described(structure: Json, depth: usize) -> Result<DataType> {
    if depth > MAX_DEPTH {
        return plan_err!("the JSON structure is nested too deeply");
    }
    let members = structure.members().collect_vec();
    match (structure.kind(), &structure.items().collect_vec()[..]) {
        (Kind::Text, _) if structure.text().eq_ignore_ascii_case("null") => Ok(DataType::Null),
        (Kind::Text, _) if structure.text().eq_ignore_ascii_case("uuid") => {
            unsupported_err!("UUID in a JSON structure is not supported; read VARCHAR and cast it")
        }
        (Kind::Text, _) => {
            let name = structure.text();
            depth::with_stack_for(&name, || types::to_arrow(&parse::data_type(&name)?))
        }
        (Kind::Array, [item]) => Ok(list_type(&described(*item, depth + 1)?)),
        (Kind::Object, _)
            if !members.is_empty()
                && members
                    .iter()
                    .map(|(key, _)| key.to_lowercase())
                    .all_unique() =>
        {
            let fields = members.iter().map(|(key, member)| {
                Ok(Field::new(
                    key.as_ref(),
                    described(*member, depth + 1)?,
                    true,
                ))
            });
            Ok(DataType::Struct(fields.collect::<Result<_>>()?))
        }
        _ => plan_err!(
            "{} is not a JSON structure: a type's name, an array of one structure, or an object of some",
            excerpt(structure.raw())
        ),
    }
}
