//! Builds Arrow arrays from JSON values, one level at a time.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, ListArray, StringViewBuilder, StructArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field};
use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::records::Value;
use crate::error::Result;
use crate::sources::input::TextFile;
use crate::sources::parser::{ValueParser, quoted};
use crate::sql::JSON;

const WAY_OUT: &str =
    "Guess columns from every row with sample_size=-1, or state them with `columns`";

/// A value, if the record has one here, and the record's line.
pub(super) type Slot<'a> = (Option<&'a RawValue>, u64);

#[derive(Debug)]
pub(super) enum Column {
    Scalar(ValueParser),
    List(Box<Column>),
    Struct(Members),
}

#[derive(Debug, Default)]
pub(super) struct Members {
    /// By key in lower case, with its spelling.
    pub columns: IndexMap<String, (String, Column)>,
    /// Whether the user listed the keys, so that others are left out.
    pub declared: bool,
}

pub(super) fn join(path: &str, key: &str) -> String {
    if path.is_empty() {
        key.to_owned()
    } else {
        format!("{path}.{key}")
    }
}

fn parse<'a>((raw, line): Slot<'a>, file: &TextFile) -> Result<Value<'a>> {
    raw.map_or(Ok(Value::Null), Value::parse)
        .map_err(|cause| file.error_at(line, cause))
}

impl Column {
    pub(super) fn data_type(&self) -> DataType {
        match self {
            Self::Scalar(parser) => parser.data_type(),
            Self::List(item) => DataType::new_list(item.nested_type(), true),
            Self::Struct(members) => DataType::Struct(members.nested_fields().collect()),
        }
    }

    /// Text is a view only at the top level, as in stored tables.
    fn nested_type(&self) -> DataType {
        match self.data_type() {
            DataType::Utf8View => DataType::Utf8,
            other => other,
        }
    }

    fn build_nested(&self, slots: &[Slot<'_>], path: &str, file: &TextFile) -> Result<ArrayRef> {
        Ok(cast(&self.build(slots, path, file)?, &self.nested_type())?)
    }

    pub(super) fn build(
        &self,
        slots: &[Slot<'_>],
        path: &str,
        file: &TextFile,
    ) -> Result<ArrayRef> {
        let nulls = || {
            let is_valid = |slot: &Slot| slot.0.is_some_and(|raw| raw.get() != "null");
            Some(slots.iter().map(is_valid).collect::<NullBuffer>())
        };
        match self {
            Self::Scalar(parser) => {
                let mut texts = StringViewBuilder::with_capacity(slots.len());
                for &slot in slots {
                    match parse(slot, file)? {
                        Value::Null => texts.append_null(),
                        _ if parser.data_type() == JSON => {
                            texts.append_option(slot.0.map(RawValue::get))
                        }
                        Value::String(text) => texts.append_value(text),
                        Value::Boolean(text) | Value::Number(text) => texts.append_value(text),
                        Value::Array(_) | Value::Object(_) => {
                            texts.append_option(slot.0.map(RawValue::get))
                        }
                    }
                }
                let texts = texts.finish();
                parser.convert(&texts).map_err(|row| {
                    file.error_at(slots[row].1, parser.error_message(path, texts.value(row)))
                })
            }
            Self::List(item) => {
                let (mut items, mut lengths) = (Vec::new(), Vec::new());
                for &slot in slots {
                    let found = match parse(slot, file)? {
                        Value::Null => vec![],
                        Value::Array(found) => found,
                        _ => {
                            let cause = format!("`{path}` is not an array here. {WAY_OUT}");
                            return Err(file.error_at(slot.1, cause));
                        }
                    };
                    lengths.push(found.len());
                    items.extend(found.into_iter().map(|raw| (Some(raw), slot.1)));
                }
                let field = Arc::new(Field::new_list_field(item.nested_type(), true));
                let items = item.build_nested(&items, path, file)?;
                let offsets = OffsetBuffer::from_lengths(lengths);
                let lists = ListArray::try_new(field, offsets, items, nulls())?;
                Ok(Arc::new(lists))
            }
            Self::Struct(members) => {
                let children = (members.columns.values()).zip(members.split(slots, path, file)?);
                let children = children.map(|((name, column), slots)| {
                    column.build_nested(&slots, &join(path, name), file)
                });
                let children = children.collect::<Result<_>>()?;
                let fields = members.nested_fields().collect();
                Ok(Arc::new(StructArray::try_new(fields, children, nulls())?))
            }
        }
    }
}

impl Members {
    fn nested_fields(&self) -> impl Iterator<Item = Field> {
        self.columns
            .values()
            .map(|(name, column)| Field::new(name, column.nested_type(), true))
    }

    /// Distributes the members of these objects among their columns.
    pub(super) fn split<'a>(
        &self,
        objects: &[Slot<'a>],
        path: &str,
        file: &TextFile,
    ) -> Result<Vec<Vec<Slot<'a>>>> {
        let absent: Vec<Slot<'a>> = objects.iter().map(|&(_, line)| (None, line)).collect();
        let mut columns = vec![absent; self.columns.len()];
        for (row, &slot) in objects.iter().enumerate() {
            let members = match parse(slot, file)? {
                Value::Null => continue,
                Value::Object(members) => members,
                _ => {
                    return Err(
                        file.error_at(slot.1, format!("`{path}` is not an object here. {WAY_OUT}"))
                    );
                }
            };
            for (key, raw) in members {
                let column = self
                    .columns
                    .get_index_of(key.as_ref())
                    .or_else(|| self.columns.get_index_of(&key.to_lowercase()));
                let fault = match column {
                    Some(column) if columns[column][row].0.replace(raw).is_none() => continue,
                    None if self.declared => continue,
                    Some(_) => {
                        "comes twice in one object, ignoring case; remove or rename one".to_owned()
                    }
                    None => format!("is in none of the sampled records. {WAY_OUT}"),
                };
                let key = quoted(&join(path, &key));
                return Err(file.error_at(slot.1, format!("the key {key} {fault}")));
            }
        }
        Ok(columns)
    }
}
