//! Values to and from YAML, laid out as Python's `yaml.safe_dump` does.

use serde_json::Value as Json;

use super::json::{check_depth, entries};
use super::{Result, Value, check_size};

/// `None` if `text` is not YAML.
pub fn load(text: &str) -> Option<Value> {
    if text.trim().is_empty() {
        return Some(Value::None);
    }
    let parse = || {
        let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
        serde_saphyr::from_str_with_options::<Json>(text, options).ok()
    };
    // The parser recurses, and a macro may call it from any depth.
    stacker::maybe_grow(1 << 20, 8 << 20, parse).map(|json| Value::from(&json))
}

pub fn dump(value: &Value, sort_keys: bool) -> Result<String> {
    let mut out = String::new();
    write(value, sort_keys, 0, &mut out)?;
    let is_plain = !is_block(value) && !out.starts_with(['\'', '"', '[', '{']);
    Ok(out + if is_plain { "...\n" } else { "" })
}

fn is_block(value: &Value) -> bool {
    use Value::{Dict, List, Set, Tuple};
    matches!(value, List(_) | Tuple(_) | Set(_) | Dict(_)) && value.is_true()
}

/// Writes from the present column, which is that of `depth`, to the end of a line.
fn write(value: &Value, sort_keys: bool, depth: usize, out: &mut String) -> Result<()> {
    check_depth(depth)?;
    check_size(out.len())?;
    let margin = |index: usize| "  ".repeat(if index == 0 { 0 } else { depth });
    match value.defined()? {
        _ if !is_block(value) => out.push_str(&(scalar(value) + "\n")),
        Value::Dict(_) => {
            for (index, (key, member)) in entries(value, sort_keys)?.iter().enumerate() {
                out.push_str(&format!("{}{}:", margin(index), scalar(key)));
                // A list's dashes stand in its key's column.
                let inner = depth + usize::from(matches!(member, Value::Dict(_)));
                match is_block(member) {
                    true => out.push_str(&format!("\n{}", "  ".repeat(inner))),
                    false => out.push(' '),
                }
                write(member, sort_keys, inner, out)?;
            }
        }
        list => {
            for (index, member) in list.to_vec()?.iter().enumerate() {
                out.push_str(&(margin(index) + "- "));
                write(member, sort_keys, depth + 1, out)?;
            }
        }
    }
    Ok(())
}

fn scalar(value: &Value) -> String {
    match value {
        Value::None => "null".to_owned(),
        Value::Bool(value) => value.to_string(),
        Value::Tuple(_) | Value::Set(_) => "[]".to_owned(),
        Value::Str(text) if text.contains(|c: char| c.is_control() || !c.is_ascii()) => {
            Json::from(&**text).to_string()
        }
        Value::Str(text) if !is_plain(text) => format!("'{}'", text.replace('\'', "''")),
        other => other.to_string(),
    }
}

/// Whether it reads back as the same text without quotes.
fn is_plain(text: &str) -> bool {
    const WORDS: [&str; 12] = [
        "", "~", "-", "?", "=", "null", "true", "false", "yes", "no", "on", "off",
    ];
    let is_number_or_time = text.contains(|c: char| c.is_ascii_digit())
        && (text.parse::<f64>().is_ok()
            || text.chars().all(|c| "0123456789_:".contains(c))
            || text
                .get(..10)
                .is_some_and(|day| day.parse::<chrono::NaiveDate>().is_ok()));
    !(is_number_or_time
        || WORDS.iter().any(|word| text.eq_ignore_ascii_case(word))
        || text.starts_with(|c| " ,[]{}#&*!|>'\"%@`".contains(c))
        || text.ends_with([' ', ':'])
        || ["- ", "? ", "---"].iter().any(|it| text.starts_with(it))
        || [": ", " #"].iter().any(|it| text.contains(it)))
}
