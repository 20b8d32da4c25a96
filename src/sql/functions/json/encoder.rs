//! Writes the rows of an Arrow array as JSON, at any depth straight into one buffer.

use datafusion::arrow::array::{Float64Array, Int64Array, LargeStringArray, LargeStringBuilder};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::cast;

use super::value::{self, Json};
use super::{JSON, Texts};
use crate::sql::functions::list::arrays::Lists;
use crate::sql::functions::prelude::*;
use crate::sql::functions::record;

/// The most digits that a double keeps. A decimal with more is written in full.
const DOUBLE_DIGITS: u8 = 15;

/// A column, or a constant.
pub(super) struct Encoder {
    values: Values,
    nulls: Option<NullBuffer>,
    is_constant: bool,
}

enum Values {
    Json(Texts),
    Integers(Int64Array),
    Doubles(Float64Array),
    /// Other numbers and booleans, whose text is their JSON.
    Unquoted(Texts),
    Quoted(Texts),
    /// Each field with what goes before it: its key and a colon, or in a tuple nothing.
    Struct([char; 2], Vec<(String, Encoder)>),
    List(Lists, Box<Encoder>),
    Map(Lists, Texts, Box<Encoder>),
}

fn as_text(values: &ArrayRef) -> Result<Texts> {
    Texts::new(&convert::array(values, &TEXT, OnFailure::Error)?)
}

impl Encoder {
    pub fn new(array: &ArrayRef) -> Result<Self> {
        let values = match array.data_type() {
            DataType::Dictionary(_, plain) => return Self::new(&cast(array, plain)?),
            DataType::Map(..) => return Self::of_pairs(array),
            DataType::Null => Values::Json(Texts::new(array)?),
            found if *found == JSON => Values::Json(Texts::new(array)?),
            DataType::Struct(fields) => {
                let is_tuple = record::is_unnamed(fields);
                let mut members = Vec::new();
                for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                    let mut key = String::new();
                    if !is_tuple {
                        write_key(Some(field.name()), &mut key)?;
                    }
                    members.push((key, Self::new(column)?));
                }
                Values::Struct(if is_tuple { ['[', ']'] } else { ['{', '}'] }, members)
            }
            found if types::item(found).is_some() => {
                let lists = Lists::new(array)?;
                let items = Box::new(Self::new(&lists.values)?);
                Values::List(lists, items)
            }
            found if found.is_signed_integer() => {
                Values::Integers(cast(array, &DataType::Int64)?.as_primitive().clone())
            }
            found
                if found.is_floating()
                    || matches!(found, DataType::Decimal128(..=DOUBLE_DIGITS, _)) =>
            {
                let numbers = convert::array(array, &DataType::Float64, OnFailure::Error)?;
                Values::Doubles(numbers.as_primitive().clone())
            }
            found if found.is_numeric() || *found == DataType::Boolean => {
                Values::Unquoted(as_text(array)?)
            }
            _ => Values::Quoted(as_text(array)?),
        };
        Ok(Self::of(array, values))
    }

    /// Of maps, or of lists of pairs, as objects.
    pub fn of_pairs(array: &ArrayRef) -> Result<Self> {
        let lists = Lists::new(array)?;
        let pairs = lists.values.as_struct();
        let (keys, values) = (as_text(pairs.column(0))?, Self::new(pairs.column(1))?);
        Ok(Self::of(array, Values::Map(lists, keys, Box::new(values))))
    }

    fn of(array: &ArrayRef, values: Values) -> Self {
        Self {
            values,
            nulls: array.logical_nulls(),
            is_constant: array.len() == 1,
        }
    }

    #[inline]
    fn index(&self, row: usize) -> usize {
        if self.is_constant { 0 } else { row }
    }

    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        (self.nulls.as_ref()).is_some_and(|nulls| nulls.is_null(self.index(row)))
    }

    pub fn write(&self, row: usize, out: &mut String) -> Result<()> {
        if self.is_null(row) {
            out.push_str("null");
            return Ok(());
        }
        let row = self.index(row);
        match &self.values {
            Values::Json(texts) => Json::parse(texts.0.value(row))?.write(out),
            Values::Integers(all) => out.push_str(itoa::Buffer::new().format(all.value(row))),
            Values::Doubles(all) => value::write_double(all.value(row), out),
            Values::Unquoted(texts) => out.push_str(texts.0.value(row)),
            Values::Quoted(texts) => value::quote(texts.0.value(row), out),
            Values::Struct(brackets, members) => {
                join(*brackets, members, out, |(key, member), out| {
                    out.push_str(key);
                    member.write(row, out)
                })?
            }
            Values::List(lists, items) => {
                let indices = lists.get(row).unwrap_or_default();
                join(['[', ']'], indices, out, |at, out| items.write(at, out))?;
            }
            Values::Map(lists, keys, values) => {
                join(
                    ['{', '}'],
                    lists.get(row).unwrap_or_default(),
                    out,
                    |at, out| {
                        write_key(keys.get(at), out)?;
                        values.write(at, out)
                    },
                )?;
            }
        }
        Ok(())
    }

    /// The first `rows` rows. A NULL stays one, and is `null` only inside another value.
    pub fn documents(&self, rows: usize) -> Result<LargeStringArray> {
        documents(rows, &mut |row, out| match self.is_null(row) {
            true => Ok(()),
            false => self.write(row, out),
        })
    }
}

/// Each value in its usual form.
pub(super) fn minified(values: &[Option<Json>]) -> Result<ArrayRef> {
    let mut write = |row: usize, out: &mut String| {
        values[row].iter().for_each(|value| value.write(out));
        Ok(())
    };
    Ok(Arc::new(documents(values.len(), &mut write)?))
}

/// The documents that `write` writes for each row, with NULL where it writes nothing.
pub(super) fn documents(
    rows: usize,
    write: &mut dyn FnMut(usize, &mut String) -> Result<()>,
) -> Result<LargeStringArray> {
    let (mut all, mut text) = (LargeStringBuilder::with_capacity(rows, 0), String::new());
    for row in 0..rows {
        text.clear();
        write(row, &mut text)?;
        all.append_option(Some(&text).filter(|it| !it.is_empty()));
    }
    Ok(all.finish())
}

#[inline]
pub(super) fn write_key(key: Option<&str>, out: &mut String) -> Result<()> {
    let key = key.ok_or_else(|| exec_datafusion_err!("a key of a JSON object cannot be NULL"))?;
    value::quote(key, out);
    out.push(':');
    Ok(())
}

/// Writes `parts` between brackets, with commas.
#[inline]
pub(super) fn join<T>(
    [open, close]: [char; 2],
    parts: impl IntoIterator<Item = T>,
    out: &mut String,
    write: impl Fn(T, &mut String) -> Result<()>,
) -> Result<()> {
    out.push(open);
    for (index, part) in parts.into_iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        write(part, out)?;
    }
    out.push(close);
    Ok(())
}
