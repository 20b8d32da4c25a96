//! The filters that take a value as text.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::dbt::template::python::{
    Args, Result, Value, check_size, fail, format, number, strings,
};

const URL: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'_')
    .remove(b'.')
    .remove(b'-')
    .remove(b'~');
const PATH: &AsciiSet = &URL.remove(b'/');

pub(super) fn apply(name: &str, value: &Value, mut args: Args) -> Result<Value> {
    let text = value.to_string();
    Ok(Value::from(match name {
        "lower" | "upper" | "capitalize" => return strings::call(&text, name, args),
        "trim" => return strings::call(&text, "strip", args),
        "center" => {
            let width = args.bind(["width"])?[0].or(80_i64);
            return strings::call(&text, name, Args::of([width]));
        }
        "wordcount" => {
            let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
            return Ok(words.filter(|word| !word.is_empty()).count().into());
        }
        "title" => strings::recase(&text, |before| {
            before.is_none_or(|c| c.is_whitespace() || "-({[<".contains(c))
        }),
        "replace" => {
            let [old, new, count] = args.bind(["old", "new", "count"])?;
            let (old, new) = (old.value()?.to_string(), new.value()?.to_string());
            strings::replace(&text, &old, &new, count.limit()?)?
        }
        "format" => match args.named.is_empty() {
            true => format::percent(&text, &Value::tuple(args.positional))?,
            false => format::percent(&text, &Value::dict(args.named))?,
        },
        "escape" | "e" | "forceescape" => (text.replace('&', "&amp;"))
            .replace('<', "&lt;")
            .replace('>', "&gt;")
            .replace('\'', "&#39;")
            .replace('"', "&#34;"),
        "striptags" => {
            let mut pieces = text.split('<');
            let first = pieces.next().unwrap_or_default().to_owned();
            let bare = pieces.fold(first, |bare, piece| match piece.split_once('>') {
                Some((_, after)) => bare + after,
                None => bare + "<" + piece,
            });
            bare.split_whitespace().collect::<Vec<_>>().join(" ")
        }
        "urlencode" => match value.pairs() {
            None => utf8_percent_encode(&text, PATH).to_string(),
            Some(pairs) => {
                let encode = |it: &Value| utf8_percent_encode(&it.to_string(), URL).to_string();
                let pairs = pairs
                    .iter()
                    .map(|(key, it)| encode(key) + "=" + &encode(it));
                pairs.collect::<Vec<_>>().join("&").replace("%20", "+")
            }
        },
        "filesizeformat" => file_size(
            value,
            args.take("binary").is_true() || args.positional.iter().any(Value::is_true),
        ),
        "indent" => indent(&text, args)?,
        "truncate" => truncate(text, args)?,
        "wordwrap" => wrap(&text, args)?,
        _ => text,
    }))
}

fn indent(text: &str, args: Args) -> Result<String> {
    let [width, first, blank] = args.bind(["width", "first", "blank"])?;
    let margin = match width.given().and_then(Value::as_str) {
        Some(margin) => margin.to_owned(),
        None => {
            let width = width.count_or(4)?;
            check_size(width).map(|()| " ".repeat(width))?
        }
    };
    let (ended, mut out) = (format!("{text}\n"), String::new());
    for (index, line) in strings::lines(&ended, false).into_iter().enumerate() {
        let is_indented = match index {
            0 => first.is_true(),
            _ => blank.is_true() || !line.is_empty(),
        };
        out.push_str(if index == 0 { "" } else { "\n" });
        out.push_str(if is_indented { &margin } else { "" });
        out.push_str(line);
        check_size(out.len())?;
    }
    Ok(out)
}

fn truncate(text: String, args: Args) -> Result<String> {
    let [length, in_words, end, leeway] = args.bind(["length", "killwords", "end", "leeway"])?;
    let (length, end) = (length.count_or(255)?, end.optional_text()?.unwrap_or("..."));
    let Some(kept) = length.checked_sub(end.chars().count()) else {
        return fail("the length for `truncate` is less than that of its ending");
    };
    if text.chars().count() <= length.saturating_add(leeway.count_or(5)?) {
        return Ok(text);
    }
    let kept: String = text.chars().take(kept).collect();
    Ok(match kept.rsplit_once(' ') {
        Some((words, _)) if !in_words.is_true() => format!("{words}{end}"),
        _ => kept + end,
    })
}

fn wrap(text: &str, args: Args) -> Result<String> {
    let names = [
        "width",
        "break_long_words",
        "wrapstring",
        "break_on_hyphens",
    ];
    let [width, break_words, ending, _] = args.bind(names)?;
    let (width, mut lines) = (width.count_or(79)?.max(1), Vec::new());
    for paragraph in strings::lines(text, false) {
        let mut line: Vec<char> = Vec::new();
        for word in paragraph.split_whitespace() {
            let length = word.chars().count();
            let is_broken = length > width && break_words.or(true).is_true();
            let needed = if is_broken { 1 } else { length };
            if !line.is_empty() && line.len() + 1 + needed > width {
                lines.push(Value::from(String::from_iter(line.drain(..))));
            }
            line.extend((!line.is_empty()).then_some(' '));
            for c in word.chars() {
                if is_broken && line.len() == width {
                    lines.push(Value::from(String::from_iter(line.drain(..))));
                }
                line.push(c);
            }
        }
        lines.push(Value::from(String::from_iter(line)));
    }
    strings::join(&lines, ending.optional_text()?.unwrap_or("\n"))
}

fn file_size(value: &Value, is_binary: bool) -> String {
    let bytes = number::to_float(value).unwrap_or(0.0);
    let (base, units) = match is_binary {
        true => (1024.0_f64, ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]),
        false => (1000.0_f64, ["kB", "MB", "GB", "TB", "PB", "EB"]),
    };
    let sizes = (1..).map(|power| bytes / base.powi(power)).zip(units);
    match sizes.take_while(|(size, _)| *size >= 1.0).last() {
        Some((size, unit)) => format!("{size:.1} {unit}"),
        None if bytes == 1.0 => "1 Byte".to_owned(),
        None => format!("{} Bytes", bytes as i64),
    }
}
