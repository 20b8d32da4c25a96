//! Infers the type of the sampled JSON values at one path.

use datafusion::arrow::datatypes::DataType;
use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::column::{Column, Members};
use super::records::Value;
use crate::error::Result;
use crate::sources::inference::{FileLine, TypeGuess};
use crate::sources::parser::{ValueFormats, ValueParser};
use crate::storage::Meter;

/// Deeper values stay JSON, which bounds the recursion here and in Arrow.
const MAX_DEPTH: usize = 24;
/// A nested object with more keys than this is a map, not a record, and stays JSON.
const MAX_KEYS: usize = 200;

pub(super) enum Shape {
    Unknown,
    Boolean,
    Number(TypeGuess),
    String(TypeGuess),
    Declared(TypeGuess),
    /// Strings, numbers and booleans side by side, which are read as text.
    Mixed(TypeGuess),
    /// Arrays or objects that fit no one type.
    Json,
    List(Box<Shape>),
    Object {
        /// By key in lower case, with its first spelling.
        members: IndexMap<String, (String, Shape)>,
        /// Whether the user listed the keys, so that others are left out.
        declared: bool,
    },
}

impl Shape {
    pub(super) fn declared(data_type: &DataType, formats: &ValueFormats) -> Self {
        match data_type {
            DataType::List(item) => Self::List(Box::new(Self::declared(item.data_type(), formats))),
            DataType::Struct(fields) => {
                let members = fields.iter().map(|field| {
                    let shape = Self::declared(field.data_type(), formats);
                    (field.name().to_lowercase(), (field.name().clone(), shape))
                });
                Self::Object {
                    members: members.collect(),
                    declared: true,
                }
            }
            _ => Self::Declared(TypeGuess::declared(data_type, formats)),
        }
    }

    pub(super) fn observe(
        &mut self,
        raw: &RawValue,
        depth: usize,
        place: FileLine<'_>,
        formats: &ValueFormats,
    ) -> Result<(), String> {
        let value = Value::parse(raw)?;
        if matches!(self, Self::Unknown) {
            *self = match value {
                Value::Null => Self::Unknown,
                Value::Boolean(_) => Self::Boolean,
                Value::Number(_) => Self::Number(TypeGuess::number(false)),
                Value::String(_) => Self::String(TypeGuess::temporal(formats)),
                _ if depth >= MAX_DEPTH => Self::Json,
                Value::Array(_) => Self::List(Box::new(Self::Unknown)),
                Value::Object(_) => Self::Object {
                    members: IndexMap::new(),
                    declared: false,
                },
            };
        }
        match (&mut *self, value) {
            (Self::Number(guess), Value::Number(text))
            | (Self::Mixed(guess), Value::Number(text) | Value::Boolean(text)) => {
                guess.observe(text, place)
            }
            (
                Self::String(guess) | Self::Mixed(guess) | Self::Declared(guess),
                Value::String(text),
            ) => guess.observe(&text, place),
            (Self::List(item), Value::Array(items)) => {
                items
                    .into_iter()
                    .try_for_each(|raw| item.observe(raw, depth + 1, place, formats))?;
            }
            (Self::Object { members, declared }, Value::Object(found)) => {
                for (key, raw) in found {
                    let folded = key.to_lowercase();
                    if !*declared || members.contains_key(&folded) {
                        let (_, shape) = members
                            .entry(folded)
                            .or_insert_with(|| (key.into_owned(), Self::Unknown));
                        shape.observe(raw, depth + 1, place, formats)?;
                    }
                }
                if depth > 0 && !*declared && members.len() > MAX_KEYS {
                    *self = Self::Json;
                }
            }
            (_, Value::Null)
            | (Self::Boolean, Value::Boolean(_))
            | (Self::Declared(_) | Self::Object { declared: true, .. }, _) => {}
            (Self::Json | Self::List(_) | Self::Object { .. }, _)
            | (_, Value::Array(_) | Value::Object(_)) => *self = Self::Json,
            _ => {
                let guess = match std::mem::replace(self, Self::Unknown) {
                    Self::Number(guess) | Self::String(guess) => guess,
                    _ => {
                        let mut guess = TypeGuess::any(formats);
                        guess.observe("true", place);
                        guess
                    }
                };
                *self = Self::Mixed(guess.into_text());
                self.observe(raw, depth, place, formats)?;
            }
        }
        Ok(())
    }

    /// `path` names the place in messages, as in `address.zip`.
    pub(super) fn resolve(self, path: &str, meter: &Meter) -> Result<Column> {
        Ok(match self {
            Self::Unknown => Column::Scalar(ValueParser::Text),
            Self::Mixed(guess) => Column::Scalar(guess.narrowest()),
            Self::Json => Column::Scalar(ValueParser::JSON),
            Self::Boolean => Column::Scalar(ValueParser::Boolean),
            Self::Number(guess) | Self::String(guess) | Self::Declared(guess) => {
                Column::Scalar(guess.resolve(path, meter)?)
            }
            Self::List(item) => Column::List(Box::new(item.resolve(path, meter)?)),
            // Parquet cannot store a struct without fields.
            Self::Object { members, .. } if members.is_empty() => Column::Scalar(ValueParser::JSON),
            Self::Object { members, declared } => {
                let resolve = |(key, (name, shape)): (String, (String, Self))| {
                    let column = shape.resolve(&super::column::join(path, &name), meter)?;
                    Ok((key, (name, column)))
                };
                Column::Struct(Members {
                    columns: members.into_iter().map(resolve).collect::<Result<_>>()?,
                    declared,
                })
            }
        })
    }
}
