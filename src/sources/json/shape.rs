//! Infers the type of the sampled JSON values at one path.

use datafusion::arrow::datatypes::DataType;
use indexmap::IndexMap;

use super::column::{Column, Member, Members, join};
use super::records::Layout;
use crate::error::Result;
use crate::sources::chunk::Fault;
use crate::sources::inference::{FileLine, TypeGuess};
use crate::sources::parser::{ValueFormats, ValueParser};
use crate::sources::sample::{Observer, SampledChunk};
use crate::sql::{JsonScanner, MalformedJson};
use crate::storage::Meter;

/// Deeper values stay JSON, which bounds the recursion here and in Arrow.
const MAX_DEPTH: usize = 24;
/// A nested object with more keys than this is a map, not a record, and stays JSON.
const MAX_KEYS: usize = 200;

/// A scalar that has been read, or the kind of container that comes next.
enum Value<'a> {
    Null,
    Boolean(&'a str),
    Number(&'a str),
    String(&'a str),
    Array,
    Object,
}

impl<'a> Value<'a> {
    #[inline(always)]
    fn read<'t: 'a>(
        json: &mut JsonScanner<'t>,
        scratch: &'a mut String,
    ) -> Result<Self, MalformedJson> {
        Ok(match json.peek() {
            Some(b'"') => Self::String(json.string(scratch)?),
            Some(b'[') => Self::Array,
            Some(b'{') => Self::Object,
            _ => match json.value()? {
                "null" => Self::Null,
                text @ ("true" | "false") => Self::Boolean(text),
                text => Self::Number(text),
            },
        })
    }
}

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

    /// Reads the next value.
    fn observe(
        &mut self,
        json: &mut JsonScanner<'_>,
        depth: usize,
        place: FileLine<'_>,
        formats: &ValueFormats,
    ) -> Result<(), MalformedJson> {
        let (before, mut scratch) = (*json, String::new());
        let value = Value::read(json, &mut scratch)?;
        if matches!(self, Self::Unknown) {
            *self = match value {
                Value::Null => Self::Unknown,
                Value::Boolean(_) => Self::Boolean,
                Value::Number(_) => Self::Number(TypeGuess::number(false)),
                Value::String(_) => Self::String(TypeGuess::temporal(formats)),
                _ if depth >= MAX_DEPTH => Self::Json,
                Value::Array => Self::List(Box::new(Self::Unknown)),
                Value::Object => Self::Object {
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
            ) => guess.observe(text, place),
            (Self::List(item), Value::Array) => {
                let mut more = json.open(b']');
                while more {
                    item.observe(json, depth + 1, place, formats)?;
                    more = json.more(b']')?;
                }
            }
            (Self::Object { members, declared }, Value::Object) => {
                let (mut next, mut more) = (0, json.open(b'}'));
                while more {
                    let key = json.key(&mut scratch)?;
                    let at = position(members, key, next);
                    let add = || {
                        members
                            .insert_full(key.to_lowercase(), (key.into(), Self::Unknown))
                            .0
                    };
                    match at.or_else(|| (!*declared).then(add)) {
                        Some(at) => {
                            members[at].1.observe(json, depth + 1, place, formats)?;
                            next = at + 1;
                        }
                        None => _ = json.value()?,
                    }
                    more = json.more(b'}')?;
                }
                if depth > 0 && !*declared && members.len() > MAX_KEYS {
                    *self = Self::Json;
                }
            }
            (
                Self::Declared(_) | Self::Object { declared: true, .. },
                Value::Array | Value::Object,
            ) => {
                json.value()?;
            }
            (_, Value::Null)
            | (Self::Boolean, Value::Boolean(_))
            | (Self::Declared(_) | Self::Object { declared: true, .. }, _) => {}
            (_, Value::Array | Value::Object) => {
                *self = Self::Json;
                json.value()?;
            }
            (Self::Json | Self::List(_) | Self::Object { .. }, _) => *self = Self::Json,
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
                *json = before;
                self.observe(json, depth, place, formats)?;
            }
        }
        Ok(())
    }

    /// Reads the next value, or stops within it once it is not sure that observing it would change nothing.
    fn is_unchanged_by(&self, json: &mut JsonScanner<'_>) -> Result<bool, MalformedJson> {
        let mut scratch = String::new();
        Ok(match (self, Value::read(json, &mut scratch)?) {
            (Self::Number(guess) | Self::Mixed(guess), Value::Number(text))
            | (Self::Mixed(guess), Value::Boolean(text))
            | (
                Self::String(guess) | Self::Mixed(guess) | Self::Declared(guess),
                Value::String(text),
            ) => guess.is_unchanged_by(text),
            (Self::List(item), Value::Array) => {
                let mut more = json.open(b']');
                while more && item.is_unchanged_by(json)? {
                    more = json.more(b']')?;
                }
                !more
            }
            (Self::Object { members, declared }, Value::Object) => {
                let (mut next, mut more) = (0, json.open(b'}'));
                while more {
                    match position(members, json.key(&mut scratch)?, next) {
                        Some(at) if members[at].1.is_unchanged_by(json)? => next = at + 1,
                        None if *declared => _ = json.value()?,
                        _ => break,
                    }
                    more = json.more(b'}')?;
                }
                !more
            }
            (Self::Json | Self::Declared(_), Value::Array | Value::Object) => {
                json.value().map(|_| true)?
            }
            (_, Value::Null)
            | (Self::Boolean, Value::Boolean(_))
            | (Self::Json | Self::Declared(_), _) => true,
            _ => false,
        })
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
                    let path = join(path, &name);
                    let member = Member {
                        column: shape.resolve(&path, meter)?,
                        quoted: serde_json::Value::from(name.as_str()).to_string(),
                        name,
                        path,
                    };
                    Ok((key, member))
                };
                Column::Struct(Members {
                    columns: members.into_iter().map(resolve).collect::<Result<_>>()?,
                    declared,
                })
            }
        })
    }
}

/// Most records have their keys in the same order, so the one at `next` is tried first.
fn position(members: &IndexMap<String, (String, Shape)>, key: &str, next: usize) -> Option<usize> {
    match members.get_index(next) {
        Some((_, (name, _))) if name == key => Some(next),
        _ => members.get_index_of(&key.to_lowercase()),
    }
}

pub(super) struct JsonObserver<'a> {
    pub layout: Layout,
    pub shape: &'a mut Shape,
    pub formats: &'a ValueFormats,
}

impl Observer for JsonObserver<'_> {
    fn split_point(&self, bytes: &[u8]) -> Option<usize> {
        self.layout.split_point(bytes)
    }

    fn observe(&mut self, mut chunk: SampledChunk<'_>) -> Result<Option<usize>, Fault> {
        let visited = self
            .layout
            .for_each(chunk.text, chunk.is_last, |json, start| {
                self.shape
                    .observe(json, 0, chunk.place(start), self.formats)?;
                Ok(chunk.spend(json.since(start).len()))
            })?;
        Ok((!visited.is_stopped).then_some(visited.length))
    }

    fn check(&self, mut chunk: SampledChunk<'_>) -> Result<Option<usize>, Fault> {
        let mut is_unchanged = true;
        let visited = self
            .layout
            .for_each(chunk.text, chunk.is_last, |json, start| {
                is_unchanged = self.shape.is_unchanged_by(json)?;
                Ok(is_unchanged && chunk.spend(json.since(start).len()))
            })?;
        Ok((is_unchanged && !visited.is_stopped).then_some(visited.length))
    }
}
