//! Constrains the shape of sampled JSON to the types that a table has stored.

use super::column::join;
use super::shape::Shape;
use crate::sources::inference::TypeGuess;
use crate::sources::parser::ValueFormats;
use crate::sources::typing::{Columns, SourceTyping, Type, find, keep_absent};

const JSON: &str = "json";
const BOOLEAN: &str = "boolean";

impl Shape {
    pub(super) fn keys(&self) -> Vec<&str> {
        match self {
            Self::Object { members, .. } => members.values().map(|it| it.0.as_str()).collect(),
            _ => Vec::new(),
        }
    }

    /// Where the sample has another structure, the remembered one stays, and the scan refuses what does
    /// not fit it. `keeps` tells whether a key which the sample lacks is read all the same.
    pub(super) fn remember(
        &mut self,
        remembered: &Type,
        keeps: &mut dyn FnMut(&str) -> bool,
        formats: &ValueFormats,
    ) {
        match (&mut *self, remembered) {
            (_, Type::Unknown) | (Self::Declared(_) | Self::Object { declared: true, .. }, _) => {}
            (
                Self::Number(guess) | Self::String(guess) | Self::Mixed(guess),
                Type::Scalar(name),
            ) if name != JSON => guess.remember(name),
            (Self::List(item), Type::List(old)) => item.remember(&old[0], keeps, formats),
            (Self::Object { members, .. }, Type::Struct(old)) => {
                let is_empty = members.is_empty();
                for (name, old) in old {
                    match members.get_mut(&name.to_lowercase()) {
                        Some((_, member)) => member.remember(old, keeps, formats),
                        None if is_empty || keeps(name) => {
                            let member = (name.clone(), Self::of(old, formats));
                            members.insert(name.to_lowercase(), member);
                        }
                        None => {}
                    }
                }
            }
            _ => *self = Self::of(remembered, formats),
        }
    }

    fn of(remembered: &Type, formats: &ValueFormats) -> Self {
        match remembered {
            Type::Unknown => Self::Unknown,
            Type::Scalar(name) if name == JSON => Self::Json,
            Type::Scalar(name) => {
                let mut guess = TypeGuess::any(formats);
                guess.remember(name);
                Self::String(guess)
            }
            Type::List(item) => Self::List(Box::new(Self::of(&item[0], formats))),
            Type::Struct(columns) => {
                let member = |(name, old): (&String, &Type)| {
                    (name.to_lowercase(), (name.clone(), Self::of(old, formats)))
                };
                Self::Object {
                    members: columns.iter().map(member).collect(),
                    declared: false,
                }
            }
        }
    }

    /// The type to remember of the values at `path` in `column`, which was `before`. Both are empty for whole records.
    pub(super) fn conclude(
        &mut self,
        column: &str,
        path: &str,
        before: Option<&Type>,
        typing: &mut SourceTyping,
    ) -> Type {
        match self {
            Self::Unknown => {
                *self = Self::String(TypeGuess::default());
                self.conclude(column, path, before, typing)
            }
            Self::Boolean => Type::Scalar(BOOLEAN.into()),
            Self::Json => Type::Scalar(JSON.into()),
            Self::Number(guess)
            | Self::String(guess)
            | Self::Mixed(guess)
            | Self::Declared(guess) => typing.conclude(column, path, before, guess),
            Self::List(item) => {
                let before = match before {
                    Some(Type::List(item)) => Some(&item[0]),
                    _ => None,
                };
                let item = item.conclude(column, &format!("{path}[]"), before, typing);
                Type::List(Box::new([item]))
            }
            Self::Object { members, .. } => {
                if members.is_empty() {
                    return Type::Scalar(JSON.into());
                }
                let before = match before {
                    Some(Type::Struct(columns)) => Some(columns),
                    _ => None,
                };
                let mut columns = Columns::new();
                for (name, member) in members.values_mut() {
                    let column = if path.is_empty() {
                        name.as_str()
                    } else {
                        column
                    };
                    let before = before.and_then(|it| find(it, name));
                    let member = member.conclude(column, &join(path, name), before, typing);
                    columns.insert(name.clone(), member);
                }
                if let Some(before) = before {
                    keep_absent(&mut columns, before);
                }
                Type::Struct(columns)
            }
        }
    }
}
