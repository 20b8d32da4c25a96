//! JSON to SQL values, for casts and `from_json`.

use datafusion::arrow::array::{
    NullBufferBuilder, StringViewArray, StringViewBuilder, new_null_array,
};
use datafusion::arrow::datatypes::Fields;
use datafusion::common::DataFusionError;

use super::JSON;
use super::encoder::minified;
use super::scanner::{JsonScanner, MalformedJson, same_key};
use super::value::{Json, Kind, excerpt, malformed};
use crate::sql::functions::list::arrays::{Batch, ListOffsets};
use crate::sql::functions::prelude::*;
use crate::sql::functions::record;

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

/// Checks each document and reads it as the type `to`, in one pass.
pub(super) fn decode(
    documents: &mut dyn Iterator<Item = Option<&str>>,
    to: &DataType,
    mode: Strictness,
) -> Result<ArrayRef> {
    let mut column = Column::new(to);
    for text in documents {
        let Some(text) = text else {
            column.push_null()?;
            continue;
        };
        let mut json = JsonScanner::new(text);
        match column.read(&mut json, mode).and_then(|()| Ok(json.end()?)) {
            Ok(()) => {}
            Err(Stop::Malformed(at)) => return Err(malformed(text, at)),
            Err(Stop::Failed(error)) => return Json::parse(text).and(Err(*error)),
        }
    }
    column.finish(mode)
}

enum Stop {
    Malformed(MalformedJson),
    Failed(Box<DataFusionError>),
}

impl From<MalformedJson> for Stop {
    fn from(at: MalformedJson) -> Self {
        Self::Malformed(at)
    }
}

impl From<DataFusionError> for Stop {
    fn from(error: DataFusionError) -> Self {
        Self::Failed(Box::new(error))
    }
}

/// The values at one place in the documents.
struct Column<'a, 't> {
    to: &'t DataType,
    values: Values<'a, 't>,
}

enum Values<'a, 't> {
    /// Those of any type but a list or a struct, which are converted together.
    Leaves(Vec<Option<Json<'a>>>),
    Lists(ListOffsets, Box<Column<'a, 't>>),
    /// Each field's column has a flag, which says that the current object has given it a value.
    Structs(&'t Fields, Vec<(bool, Column<'a, 't>)>, NullBufferBuilder),
}

impl<'a, 't> Column<'a, 't> {
    fn new(to: &'t DataType) -> Self {
        let values = match (types::item(to), to) {
            (Some(item), _) => Values::Lists(ListOffsets::new(), Box::new(Self::new(item))),
            (None, DataType::Struct(fields)) => {
                let columns = fields.iter().map(|it| (false, Self::new(it.data_type())));
                Values::Structs(fields, columns.collect(), NullBufferBuilder::new(0))
            }
            (None, _) => Values::Leaves(Vec::new()),
        };
        Self { to, values }
    }

    fn push_null(&mut self) -> Result<()> {
        self.push_nothing(false)
    }

    /// Adds a NULL, or if `is_struct_valid` and this is a struct, one of NULLs.
    fn push_nothing(&mut self, is_struct_valid: bool) -> Result<()> {
        match &mut self.values {
            Values::Leaves(values) => values.push(None),
            Values::Lists(shape, _) => shape.push(None)?,
            Values::Structs(_, columns, nulls) => {
                nulls.append(is_struct_valid);
                columns.iter_mut().try_for_each(|(_, it)| it.push_null())?;
            }
        }
        Ok(())
    }

    fn read(&mut self, json: &mut JsonScanner<'a>, mode: Strictness) -> Result<(), Stop> {
        let (to, mut whole) = (self.to, *json);
        match (&mut self.values, json.peek()) {
            (Values::Leaves(values), _) => values.push(Json::checked(json.value()?).unless_null()),
            (Values::Lists(shape, items), Some(b'[')) => {
                let (mut length, mut more) = (0, json.open(b']'));
                while more {
                    items.read(json, mode)?;
                    (length, more) = (length + 1, json.more(b']')?);
                }
                shape.push(Some(length))?;
            }
            (Values::Structs(fields, columns, nulls), Some(b'{')) => {
                let mut misfit = |why: &str, key: &str| -> Result<(), Stop> {
                    if mode != Strictness::Lenient {
                        let why = format!(": {why} \"{key}\"");
                        mode.misfit::<()>(Json::checked(whole.value()?), to, &why)?;
                    }
                    Ok(())
                };
                let (mut scratch, mut more) = (String::new(), json.open(b'}'));
                while more {
                    let key = json.key(&mut scratch)?;
                    let at = fields
                        .iter()
                        .position(|it| same_key(it.name().as_bytes(), key.as_bytes()));
                    match at.map(|at| &mut columns[at]) {
                        Some((is_given @ false, column)) => {
                            *is_given = true;
                            column.read(json, mode)?;
                        }
                        other => {
                            match other {
                                Some(_) => misfit("it repeats the key", key)?,
                                None if mode == Strictness::Exact => {
                                    misfit("it also has the key", key)?
                                }
                                None => {}
                            }
                            json.value()?;
                        }
                    }
                    more = json.more(b'}')?;
                }
                for ((is_given, column), field) in columns.iter_mut().zip(fields.iter()) {
                    if !std::mem::take(is_given) {
                        misfit("it lacks the key", field.name())?;
                        column.push_null()?;
                    }
                }
                nulls.append_non_null();
            }
            _ => {
                let other = Json::checked(json.value()?).unless_null();
                other.map(|it| mode.misfit::<()>(it, to, "")).transpose()?;
                self.push_nothing(other.is_some())?;
            }
        }
        Ok(())
    }

    fn finish(self, mode: Strictness) -> Result<ArrayRef> {
        let to = self.to;
        match (self.values, to) {
            (Values::Lists(shape, items), _) => {
                convert::array(&shape.finish(items.finish(mode)?)?, to, mode.on_failure())
            }
            (Values::Structs(fields, columns, mut nulls), _) => {
                let columns = columns.into_iter().map(|(_, column)| column.finish(mode));
                struct_array(fields.clone(), columns.try_collect()?, nulls.finish())
            }
            (Values::Leaves(values), DataType::Null) => Ok(new_null_array(to, values.len())),
            (Values::Leaves(values), DataType::Map(entry, _)) => {
                maps(&values, entry.data_type(), to, mode)
            }
            (Values::Leaves(values), &JSON) => minified(&values),
            (Values::Leaves(values), _) => scalars(&values, to, mode),
        }
    }
}

/// Casts each value by way of a text that stands for it.
fn scalars(values: &[Option<Json>], to: &DataType, mode: Strictness) -> Result<ArrayRef> {
    let (is_text, is_numeric) = (to.is_string() || to.is_binary(), to.is_numeric());
    let (is_whole, is_boolean) = (to.is_integer(), *to == DataType::Boolean);
    let (mut texts, mut scratch) = (
        StringViewBuilder::with_capacity(values.len()),
        String::new(),
    );
    for value in values {
        let Some(value) = *value else {
            texts.append_null();
            continue;
        };
        let raw = value.raw();
        let double = || raw.parse::<f64>().unwrap_or(f64::NAN);
        texts.append_value(match value.kind() {
            _ if is_text => value.text_in(&mut scratch),
            Kind::Boolean if is_numeric => {
                if raw == "true" {
                    "1"
                } else {
                    "0"
                }
            }
            Kind::Boolean if is_boolean => raw,
            Kind::Number if is_boolean => {
                if double() != 0.0 {
                    "true"
                } else {
                    "false"
                }
            }
            Kind::Number if is_whole && raw.bytes().any(|it| matches!(it, b'.' | b'e' | b'E')) => {
                scratch = format!("{:.0}", double().round_ties_even() + 0.0);
                &scratch
            }
            Kind::Number if is_numeric => raw,
            Kind::Text if !is_whole || is_integer(&value.text()) => value.text_in(&mut scratch),
            _ => {
                texts.append_option(mode.misfit::<&str>(value, to, "")?);
                continue;
            }
        });
    }
    convert::array(&(Arc::new(texts.finish()) as _), to, mode.on_failure())
}

/// Whether this is an integer in its usual form. A string in JSON gets no other reading.
fn is_integer(text: &str) -> bool {
    let text = text.trim();
    let digits = text.strip_prefix('-').unwrap_or(text);
    digits.bytes().all(|byte| byte.is_ascii_digit()) && (digits == "0" || !text.starts_with('0'))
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
            members.push(Some(member.raw()));
        }
        key_shape.push(object.map(|_| keys.len() - before))?;
        value_shape.push(object.map(|_| keys.len() - before))?;
    }
    let keys: ArrayRef = Arc::new(StringViewArray::from_iter_values(keys));
    let keys = convert::array(&keys, parts[0].data_type(), OnFailure::Error)?;
    let members = decode(&mut members.into_iter(), parts[1].data_type(), mode)?;
    let maps = record::map_from_lists(&Batch {
        arrays: vec![key_shape.finish(keys)?, value_shape.finish(members)?],
        rows: values.len(),
    })?;
    convert::array(&maps, to, mode.on_failure())
}
