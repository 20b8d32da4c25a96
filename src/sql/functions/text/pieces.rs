//! Joining texts, and splitting them at a separator or as a path.

use datafusion::arrow::array::StringViewArray;
use datafusion::arrow::datatypes::DataType::{Boolean, Int64};

use super::slice::find;
use crate::sql::functions::prelude::*;

pub(super) fn list_type() -> DataType {
    DataType::new_list(TEXT, true)
}

#[inline]
pub(super) fn list<'a>(
    out: &mut TextBuffer,
    pieces: impl IntoIterator<Item = &'a str>,
) -> Cell<'a> {
    pieces
        .into_iter()
        .for_each(|piece| out.push_item(Some(piece)));
    Cell::Written
}

/// Takes values of any type, and skips NULLs.
pub fn concat(args: Vec<Typed>) -> Result<Expr> {
    if args.is_empty() {
        return plan_err!("concat(value, ...) needs an argument");
    }
    let kernel = Kernel::writing("concat", TEXT, Nulls::Pass, |row, out| {
        let parts = (0..row.len()).filter(|&arg| !row.is_null(arg));
        parts.for_each(|arg| row.write(arg, out));
        Ok(Cell::Written)
    });
    let texts = args.into_iter().map(|arg| convert(arg, &TEXT));
    Ok(kernel.infallible().call(texts.collect_vec()))
}

/// The items of a list count as arguments of their own.
pub(super) fn concat_ws(mut args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "concat_ws(separator, value, ...)";
    if args.len() < 2 {
        return plan_err!("{USAGE} needs at least two arguments");
    }
    let separator = implicit(args.remove(0), &TEXT, USAGE)?;
    let mut parts = vec![separator.clone()];
    for arg in args {
        parts.push(match arg.value_type() {
            DataType::List(item) if matches!(item.data_type(), DataType::List(_)) => {
                return plan_err!("{USAGE} takes no list of lists");
            }
            DataType::List(_) => {
                joined_items().call([convert(arg, &list_type()), separator.clone()])
            }
            _ => convert(arg, &TEXT),
        });
    }
    let kernel = Kernel::writing("concat_ws", TEXT, Nulls::Pass, |row, out| {
        if row.is_null(0) {
            return Ok(Cell::Null);
        }
        for (at, arg) in (1..row.len()).filter(|&arg| !row.is_null(arg)).enumerate() {
            if at > 0 {
                row.write(0, out);
            }
            row.write(arg, out);
        }
        Ok(Cell::Written)
    });
    Ok(kernel.call(parts))
}

/// Gives NULL for a list that has nothing but NULLs.
fn joined_items() -> Kernel {
    Kernel::over_arrays("joined_items", TEXT, |args| {
        let rows = args[0]
            .as_list::<i32>()
            .iter()
            .zip(args[1].as_string_view());
        let texts = rows.map(|(items, separator)| {
            let (items, separator) = (items?, separator?);
            let items = items.as_string_view().iter().flatten().collect_vec();
            (!items.is_empty()).then(|| items.join(separator))
        });
        Ok(Arc::new(texts.collect::<StringViewArray>()))
    })
}

/// An empty separator splits between all characters.
#[inline]
fn split<'a>(text: &'a str, separator: &'a str) -> impl Iterator<Item = &'a str> {
    let mut rest = Some(text).filter(|text| !text.is_empty() || !separator.is_empty());
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let end = match separator {
            "" => text.char_indices().nth(1).map(|(at, _)| at),
            _ => find(text.as_bytes(), separator.as_bytes()),
        };
        rest = end.map(|end| &text[end + separator.len()..]);
        Some(&text[..end.unwrap_or(text.len())])
    })
}

/// A NULL separator splits nowhere.
pub(super) fn string_split(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::writing("string_split", list_type(), Nulls::Pass, |row, out| {
        Ok(match (row.is_null(0), row.is_null(1)) {
            (true, _) => Cell::Null,
            (_, true) => list(out, [row.text(0)]),
            _ => list(out, split(row.text(0), row.text(1))),
        })
    });
    kernel.bind(args, "string_split(text, separator)", &[TEXT, TEXT], 0)
}

pub(super) fn split_part(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("split_part", TEXT, |row| {
        let pieces = || split(row.text(0), row.text(1));
        let index = match row.int(2) {
            position @ 0.. => position - 1,
            position => pieces().count() as i64 + position,
        };
        let piece = usize::try_from(index)
            .ok()
            .and_then(|index| pieces().nth(index));
        Ok(piece.unwrap_or("").into())
    });
    let usage = "split_part(text, separator, position)";
    kernel.bind(args, usage, &[TEXT, TEXT, Int64], 0)
}

/// A function of a path, and of the characters that separate its parts.
type OfPath = for<'a> fn(&'a str, &'static [char], &mut TextBuffer) -> Cell<'a>;

fn separators(option: &str) -> &'static [char] {
    match option {
        "forward_slash" => &['/'],
        "backslash" => &['\\'],
        "system" => &[std::path::MAIN_SEPARATOR],
        _ => &['/', '\\'],
    }
}

fn of_path(name: &str, returns: DataType, args: Vec<Typed>, run: OfPath) -> Result<Expr> {
    let args = bind(
        args,
        &format!("{name}(path[, separator])"),
        &[TEXT, TEXT],
        1,
    )?;
    let kernel = Kernel::writing(name, returns, Nulls::Propagate, move |row, out| {
        Ok(run(row.text(0), separators(row.text(1)), out))
    });
    Ok(kernel.call(args))
}

/// A leading separator is a part of its own.
pub(super) fn parse_path(args: Vec<Typed>) -> Result<Expr> {
    of_path("parse_path", list_type(), args, |path, separators, out| {
        let root = path.starts_with(separators).then(|| &path[..1]);
        list(
            out,
            root.into_iter()
                .chain(path.split(separators).filter(|part| !part.is_empty())),
        )
    })
}

/// The first folder.
pub(super) fn parse_dirname(args: Vec<Typed>) -> Result<Expr> {
    of_path("parse_dirname", TEXT, args, |path, separators, _| {
        path.find(separators)
            .map_or("", |end| &path[..end.max(1)])
            .into()
    })
}

/// All folders.
pub(super) fn parse_dirpath(args: Vec<Typed>) -> Result<Expr> {
    of_path(
        "parse_dirpath",
        TEXT,
        args,
        |path, separators, _| match path.rfind(separators) {
            Some(_) if path.len() == 1 => path.into(),
            end => path[..end.unwrap_or(0)].into(),
        },
    )
}

pub(super) fn parse_filename(args: Vec<Typed>) -> Result<Expr> {
    let usage = "parse_filename(path[, trim_extension][, separator])";
    let flagged = args.len() == 3 || args.get(1).is_some_and(|arg| arg.data_type == Boolean);
    let args = match flagged {
        true => bind(args, usage, &[TEXT, Boolean, TEXT], 1)?,
        false => bind(args, usage, &[TEXT, TEXT], 1)?,
    };
    let kernel = Kernel::rows("parse_filename", TEXT, move |row| {
        let separators = separators(row.text(if flagged { 2 } else { 1 }));
        let name = row.text(0).rsplit(separators).next().unwrap_or("");
        let stem = name.rsplit_once('.').filter(|_| row.boolean(1));
        Ok(stem.map_or(name, |(stem, _)| stem).into())
    });
    Ok(kernel.call(args))
}
