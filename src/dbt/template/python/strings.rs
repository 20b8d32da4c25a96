//! The methods of text. Positions count characters, not bytes.

use super::{Arg, Args, Result, Value, check_length, check_size, fail, format};

pub(super) const METHODS: &str = "lower upper split strip replace startswith endswith format join \
    capitalize casefold center count encode decode expandtabs find format_map index isalnum isalpha \
    isascii isdecimal isdigit isidentifier islower isnumeric isspace istitle isupper ljust lstrip \
    partition removeprefix removesuffix rfind rindex rjust rpartition rsplit rstrip splitlines \
    swapcase title zfill";

pub fn call(text: &str, method: &str, args: Args) -> Result<Value> {
    let all = |test: fn(char) -> bool| Value::from(!text.is_empty() && text.chars().all(test));
    let any = |test: fn(char) -> bool| text.chars().any(test);
    Ok(match method {
        "lower" => text.to_lowercase().into(),
        "casefold" => text.to_lowercase().replace('ß', "ss").into(),
        "upper" => text.to_uppercase().into(),
        "capitalize" => recase(text, |before| before.is_none()).into(),
        "title" => title(text).into(),
        "swapcase" => Value::from(String::from_iter(text.chars().map(
            |c| match c.is_uppercase() {
                true => c.to_lowercase().to_string(),
                false => c.to_uppercase().to_string(),
            },
        ))),
        "isalnum" => all(char::is_alphanumeric),
        "isalpha" => all(char::is_alphabetic),
        "isdecimal" | "isdigit" => all(|c| c.is_ascii_digit()),
        "isnumeric" => all(char::is_numeric),
        "isspace" => all(char::is_whitespace),
        "isascii" => text.is_ascii().into(),
        "isidentifier" => is_identifier(text).into(),
        "islower" => (any(char::is_lowercase) && !any(char::is_uppercase)).into(),
        "isupper" => (any(char::is_uppercase) && !any(char::is_lowercase)).into(),
        "istitle" => (any(char::is_uppercase) && title(text) == text).into(),
        // There is no bytes type here. Templates use these two as a pair, so both do nothing.
        "encode" | "decode" => text.into(),
        "strip" | "lstrip" | "rstrip" => {
            let [chars] = args.bind(["chars"])?;
            let chars = chars.optional_text()?;
            let goes = |c: char| chars.map_or(c.is_whitespace(), |chars| chars.contains(c));
            Value::from(match method {
                "lstrip" => text.trim_start_matches(goes),
                "rstrip" => text.trim_end_matches(goes),
                _ => text.trim_matches(goes),
            })
        }
        "removeprefix" | "removesuffix" => {
            let [part] = args.bind(["part"])?;
            let rest = match method {
                "removeprefix" => text.strip_prefix(part.text()?),
                _ => text.strip_suffix(part.text()?),
            };
            rest.unwrap_or(text).into()
        }
        "split" | "rsplit" => {
            let [separator, most] = args.bind(["sep", "maxsplit"])?;
            let parts = split(
                text,
                separator.optional_text()?,
                most.limit()?,
                method == "rsplit",
            )?;
            Value::list(parts)
        }
        "splitlines" => {
            let [keep] = args.bind(["keepends"])?;
            Value::list(lines(text, keep.is_true()))
        }
        "partition" | "rpartition" => {
            let [separator] = args.bind(["sep"])?;
            let separator = separator.text()?;
            let with = |(before, after)| [before, separator, after];
            let parts = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], with),
                _ => text.rsplit_once(separator).map_or(["", "", text], with),
            };
            Value::tuple(parts.map(Value::from))
        }
        "replace" => {
            let [old, new, count] = args.bind(["old", "new", "count"])?;
            replace(text, old.text()?, new.text()?, count.limit()?)?.into()
        }
        "join" => {
            let items = args.one("iterable")?.to_vec()?;
            if let Some(other) = items.iter().find(|item| item.as_str().is_none()) {
                return fail(format!(
                    "join() takes only text, not {}; the filter `| join` takes any value",
                    other.defined()?.type_name()
                ));
            }
            join(&items, text)?.into()
        }
        "format" => format::braces(text, &args)?.into(),
        "format_map" => {
            let pairs = args.one("mapping")?.pairs().unwrap_or_default();
            let named = pairs
                .into_iter()
                .map(|(key, it)| (key.to_string().into(), it));
            let args = Args {
                named: named.collect(),
                ..Args::default()
            };
            format::braces(text, &args)?.into()
        }
        "center" | "ljust" | "rjust" | "zfill" => pad(text, method, args)?.into(),
        "expandtabs" => {
            let [size] = args.bind(["tabsize"])?;
            expand_tabs(text, size.count_or(8)?)?.into()
        }
        _ => search(text, method, args.bind(["sub", "start", "end"])?)?,
    })
}

fn search(text: &str, method: &str, [part, start, end]: [Arg; 3]) -> Result<Value> {
    let (window, skipped);
    let within = match start.given().or(end.given()) {
        None => {
            skipped = 0;
            text
        }
        Some(_) => {
            let whole = Value::from(text);
            let before = [Value::None, start.int_or(0)?.into(), Value::None];
            skipped = whole.slice(before)?.len().unwrap_or(0);
            window = whole.slice([start.or_none(), end.or_none(), Value::None])?;
            window.as_str().unwrap_or_default()
        }
    };
    if let "startswith" | "endswith" = method {
        let choices = match part.value()? {
            Value::Tuple(items) | Value::List(items) => items.to_vec(),
            _ => vec![part.text()?.into()],
        };
        let mut choices = choices.iter().filter_map(Value::as_str);
        return Ok(Value::from(match method {
            "startswith" => choices.any(|choice| within.starts_with(choice)),
            _ => choices.any(|choice| within.ends_with(choice)),
        }));
    }
    let found = match method {
        "count" => return Ok(within.matches(part.text()?).count().into()),
        "find" | "index" => within.find(part.text()?),
        _ => within.rfind(part.text()?),
    };
    match found {
        Some(at) => Ok((skipped + within[..at].chars().count()).into()),
        None if method.ends_with("find") => Ok(Value::Int(-1)),
        None => fail(format!("{method}() did not find the text")),
    }
}

pub fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_numeric())
        && text.chars().all(|c| c.is_alphanumeric() || c == '_')
}

/// Upper case where `is_start` says so of the character before, and lower case elsewhere.
pub fn recase(text: &str, is_start: fn(Option<char>) -> bool) -> String {
    let (mut out, mut before) = (String::new(), None);
    for c in text.chars() {
        match is_start(before.replace(c)) {
            true => out.extend(c.to_uppercase()),
            false => out.extend(c.to_lowercase()),
        }
    }
    out
}

fn title(text: &str) -> String {
    recase(text, |before| {
        !before.is_some_and(|c| c.is_lowercase() || c.is_uppercase())
    })
}

fn split<'a>(
    text: &'a str,
    separator: Option<&str>,
    most: usize,
    from_end: bool,
) -> Result<Vec<&'a str>> {
    let mut parts: Vec<&str> = match (separator, from_end) {
        (Some(""), _) => return fail("split() needs a separator that is not empty"),
        (Some(separator), false) => text.splitn(most.saturating_add(1), separator).collect(),
        (Some(separator), true) => text.rsplitn(most.saturating_add(1), separator).collect(),
        (None, _) => {
            let (mut parts, mut rest) = (Vec::new(), text);
            loop {
                rest = if from_end {
                    rest.trim_end()
                } else {
                    rest.trim_start()
                };
                let cut = match from_end {
                    true => (rest.rsplit_once(char::is_whitespace)).map(|(rest, it)| (it, rest)),
                    false => rest.split_once(char::is_whitespace),
                };
                let Some((word, after)) = cut.filter(|_| parts.len() < most) else {
                    parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
                    break parts;
                };
                parts.push(word);
                rest = after;
            }
        }
    };
    check_length(parts.len())?;
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

pub fn lines(mut text: &str, keep_ends: bool) -> Vec<&str> {
    let mut lines = Vec::new();
    while !text.is_empty() {
        let end = text
            .find(['\n', '\r', '\x0b', '\x0c'])
            .unwrap_or(text.len());
        let ending = if text[end..].starts_with("\r\n") {
            2
        } else {
            1
        };
        let (line, rest) = text.split_at(text.len().min(end + ending));
        lines.push(if keep_ends { line } else { &line[..end] });
        text = rest;
    }
    lines
}

pub fn replace(text: &str, old: &str, new: &str, most: usize) -> Result<String> {
    let count = text.matches(old).take(most).count();
    check_size(count.saturating_mul(new.len()))?;
    Ok(text.replacen(old, new, count))
}

pub fn join(items: &[Value], separator: &str) -> Result<String> {
    let mut out = String::new();
    for (index, item) in items.iter().enumerate() {
        out.push_str(if index == 0 { "" } else { separator });
        match item {
            Value::Str(text) => out.push_str(text),
            other => out.push_str(&other.to_string()),
        }
        check_size(out.len())?;
    }
    Ok(out)
}

fn pad(text: &str, method: &str, args: Args) -> Result<String> {
    let [width, fill] = args.bind(["width", "fillchar"])?;
    let width = usize::try_from(width.int()?).unwrap_or(0);
    let fill = fill.optional_text()?.unwrap_or(" ");
    check_size(width.saturating_mul(fill.len().max(1)))?;
    let gap = width.saturating_sub(text.chars().count());
    let left = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok(format!("{sign}{}{digits}", "0".repeat(gap)));
        }
        "ljust" => 0,
        "rjust" => gap,
        // As in Python, an odd gap puts its extra character on the left only if the width is odd too.
        _ => gap / 2 + (gap & width & 1),
    };
    Ok(format!(
        "{}{text}{}",
        fill.repeat(left),
        fill.repeat(gap - left)
    ))
}

fn expand_tabs(text: &str, size: usize) -> Result<String> {
    check_size(size.saturating_mul(text.matches('\t').count()))?;
    let (mut out, mut column) = (String::new(), 0_usize);
    for c in text.chars() {
        if c == '\t' {
            let gap = column.checked_rem(size).map_or(0, |used| size - used);
            out.push_str(&" ".repeat(gap));
            column += gap;
        } else {
            out.push(c);
            column = if c == '\n' { 0 } else { column + 1 };
        }
    }
    Ok(out)
}
