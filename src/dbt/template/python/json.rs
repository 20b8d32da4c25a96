//! Values to and from JSON: as data, and as the text that Python's `json.dumps` writes.

use std::fmt::Write;

use serde_json::Value as Json;

use super::{Result, Value, check_length, check_size, fail, number, sorted};

const MAX_DEPTH: usize = 64;

impl From<&Json> for Value {
    fn from(json: &Json) -> Self {
        match json {
            Json::Null => Self::None,
            Json::Bool(value) => Self::Bool(*value),
            Json::Number(number) => match number.as_i128() {
                Some(whole) => Self::Int(whole),
                None => number.as_f64().map_or(Self::None, Self::Float),
            },
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => Self::list(items),
            Json::Object(entries) => {
                Self::dict(entries.iter().map(|(key, it)| (key.as_str(), it.into())))
            }
        }
    }
}

pub(super) fn check_depth(depth: usize) -> Result<()> {
    match depth > MAX_DEPTH {
        true => fail("this value is nested too deep; does it hold itself?"),
        false => Ok(()),
    }
}

impl Value {
    /// Converts to JSON, as for a config value. Dates, relations and other objects become strings.
    pub fn to_json(&self) -> Result<Json> {
        self.to_json_within(0, &mut (0, 0))
    }

    /// `made` counts values and bytes of text, since a member that is held twice is copied twice.
    fn to_json_within(&self, depth: usize, made: &mut (usize, usize)) -> Result<Json> {
        check_depth(depth)?;
        *made = (made.0 + 1, made.1 + self.as_str().map_or(0, str::len));
        check_length(made.0).and(check_size(made.1))?;
        Ok(match self.defined()? {
            Self::None => Json::Null,
            Self::Bool(value) => Json::Bool(*value),
            Self::Int(value) => i64::try_from(*value).map_or(Json::from(*value as f64), Json::from),
            Self::Float(_) | Self::Decimal(_) => self.as_float().into(),
            Self::Dict(entries) => {
                let entry = |(key, value): (Value, Value)| {
                    Ok((key.to_string(), value.to_json_within(depth + 1, made)?))
                };
                Json::Object(
                    entries
                        .pairs()
                        .into_iter()
                        .map(entry)
                        .collect::<Result<_>>()?,
                )
            }
            Self::List(_) | Self::Tuple(_) | Self::Set(_) => {
                let items = self.to_vec()?.into_iter();
                (items.map(|item| item.to_json_within(depth + 1, made))).collect::<Result<_>>()?
            }
            Self::Object(object) if object.len().is_some() => {
                Self::from(self.to_vec()?).to_json_within(depth + 1, made)?
            }
            other => Json::String(other.to_string()),
        })
    }
}

/// A mapping's entries, by key if that is wanted.
pub fn entries(value: &Value, sort_keys: bool) -> Result<Vec<(Value, Value)>> {
    let pairs = value.pairs().unwrap_or_default();
    if !sort_keys {
        return Ok(pairs);
    }
    let keys = pairs.into_iter().map(|(key, _)| (key.clone(), key));
    let keys = sorted(keys.collect(), false)?.into_iter();
    Ok(keys
        .map(|key| (key.clone(), value.subscript(&key)))
        .collect())
}

/// The options of `json.dumps`.
pub struct Dump {
    pub sort_keys: bool,
    pub indent: Option<usize>,
}

impl Dump {
    pub fn text(&self, value: &Value) -> Result<String> {
        let mut out = String::new();
        self.write(value, 0, &mut out)?;
        Ok(out)
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) -> Result<()> {
        check_depth(depth)?;
        check_size(out.len().saturating_add(self.indent.unwrap_or(0)))?;
        let (brackets, members): (_, Vec<(Option<Value>, Value)>) = match value.defined()? {
            Value::List(items) | Value::Tuple(items) => {
                let items = items.to_vec().into_iter();
                (['[', ']'], items.map(|item| (None, item)).collect())
            }
            Value::Dict(_) => {
                let pairs = entries(value, self.sort_keys)?.into_iter();
                (['{', '}'], pairs.map(|(key, it)| (Some(key), it)).collect())
            }
            Value::Str(text) => {
                write_text(text, out);
                return Ok(());
            }
            other => return scalar(other).map(|text| out.push_str(&text)),
        };
        let new_line = |depth: usize, out: &mut String| {
            if let Some(indent) = self.indent {
                out.push('\n');
                out.push_str(&" ".repeat(indent * depth));
            }
        };
        out.push(brackets[0]);
        for (index, (key, member)) in members.iter().enumerate() {
            if index > 0 {
                out.push_str(if self.indent.is_some() { "," } else { ", " });
            }
            new_line(depth + 1, out);
            if let Some(key) = key {
                match key {
                    Value::Str(text) => write_text(text, out),
                    other => write_text(&scalar(other)?, out),
                }
                out.push_str(": ");
            }
            self.write(member, depth + 1, out)?;
        }
        if !members.is_empty() {
            new_line(depth, out);
        }
        out.push(brackets[1]);
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match value {
        Value::None => "null".to_owned(),
        Value::Bool(value) => value.to_string(),
        Value::Float(value) => {
            (number::float_text(*value).replace("nan", "NaN")).replace("inf", "Infinity")
        }
        Value::Int(_) | Value::Decimal(_) => value.to_string(),
        other => {
            return fail(format!(
                "{} cannot be written as JSON; turn it into text with `| string`",
                other.type_name()
            ));
        }
    })
}

fn write_text(text: &str, out: &mut String) {
    for c in Json::from(text).to_string().chars() {
        if c.is_ascii() {
            out.push(c);
            continue;
        }
        for unit in c.encode_utf16(&mut [0; 2]) {
            let _ = write!(out, "\\u{unit:04x}");
        }
    }
}
