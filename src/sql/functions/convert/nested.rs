//! Casts of lists, structs and maps: among themselves, and to and from text.

use datafusion::arrow::array::{
    ListArray, MapArray, StringViewArray, StringViewBuilder, StructArray, new_null_array,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{cast, interleave, is_null, nullif};
use datafusion::arrow::datatypes::Fields;
use datafusion::arrow::row::{RowConverter, SortField};

use super::array;
use crate::sql::functions::prelude::*;
use crate::sql::functions::record::{field_index, is_unnamed};
use crate::sql::types::JSON;

/// A list or map array, taken apart.
struct Collections {
    offsets: OffsetBuffer<i32>,
    /// The items, or the keys and the values.
    parts: Vec<ArrayRef>,
    nulls: Option<NullBuffer>,
}

impl Collections {
    fn of(values: &ArrayRef) -> Result<Option<Self>> {
        let (offsets, parts) = match values.data_type() {
            DataType::Map(..) => {
                let maps = values.as_map();
                (maps.offsets(), maps.entries().columns().to_vec())
            }
            DataType::List(_) => {
                let lists = values.as_list::<i32>();
                (lists.offsets(), vec![Arc::clone(lists.values())])
            }
            DataType::LargeList(item)
            | DataType::FixedSizeList(item, _)
            | DataType::ListView(item)
            | DataType::LargeListView(item) => {
                return Self::of(&cast(values, &DataType::List(Arc::clone(item)))?);
            }
            _ => return Ok(None),
        };
        // A slice keeps the items of other rows, which must not fail the cast.
        let (start, end) = (offsets[0] as usize, offsets[values.len()] as usize);
        Ok(Some(Self {
            offsets: OffsetBuffer::from_lengths(offsets.lengths()),
            parts: parts.iter().map(|x| x.slice(start, end - start)).collect(),
            nulls: values.nulls().cloned(),
        }))
    }

    fn into_type(self, to: &DataType, on_failure: OnFailure) -> Result<ArrayRef> {
        match (to, &self.parts[..]) {
            (DataType::Map(entries, sorted), [keys, values])
                if let (DataType::Struct(fields), Some([key, value])) =
                    (entries.data_type(), types::entry(to)) =>
            {
                let columns = vec![
                    array(keys, key, OnFailure::Error)?,
                    array(values, value, on_failure)?,
                ];
                check_distinct(&columns[0], &self.offsets)?;
                let pairs = StructArray::try_new(fields.clone(), columns, None)?;
                let entries = Arc::clone(entries);
                let maps = MapArray::try_new(entries, self.offsets, pairs, self.nulls, *sorted)?;
                Ok(Arc::new(maps))
            }
            (
                DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _),
                [items],
            ) => {
                let items = array(items, item.data_type(), on_failure)?;
                let lists = ListArray::try_new(Arc::clone(item), self.offsets, items, self.nulls)?;
                Ok(cast(&lists, to)?)
            }
            _ => Ok(new_null_array(to, self.offsets.len() - 1)),
        }
    }
}

/// Keys such as '1' and '01' may have become one, and text may repeat a key.
fn check_distinct(keys: &ArrayRef, offsets: &OffsetBuffer<i32>) -> Result<()> {
    let converter = RowConverter::new(vec![SortField::new(keys.data_type().clone())])?;
    let rows = converter.convert_columns(&[Arc::clone(keys)])?;
    let mut maps = offsets.iter().tuple_windows();
    match maps.all(|(start, end)| (*start..*end).map(|at| rows.row(at as usize)).all_unique()) {
        true => Ok(()),
        false => exec_err!("the keys of a map must be unique"),
    }
}

pub(super) fn convert(values: &ArrayRef, to: &DataType, on_failure: OnFailure) -> Result<ArrayRef> {
    if let Some(collections) = Collections::of(values)? {
        return collections.into_type(to, on_failure);
    }
    if let (Some(structs), Some([_, value])) = (values.as_struct_opt(), types::entry(to)) {
        return entries(structs, value, on_failure)?.into_type(to, on_failure);
    }
    let nothing = |to: &DataType| new_null_array(to, values.len());
    let (Some(structs), DataType::Struct(fields)) = (values.as_struct_opt(), to) else {
        return Ok(nothing(to));
    };
    let by_position = is_unnamed(structs.fields()) || is_unnamed(fields);
    let sources = fields
        .iter()
        .enumerate()
        .map(|(at, field)| match by_position {
            true => (fields.len() == structs.num_columns()).then_some(at),
            false => field_index(structs.fields(), field.name()),
        });
    let sources = sources.collect_vec();
    if sources.iter().all(Option::is_none) {
        return Ok(nothing(to));
    }
    // The fields of a NULL struct may hold anything.
    let absent = is_null(values)?;
    let columns = sources
        .iter()
        .zip(fields.iter())
        .map(|(source, field)| match source {
            Some(at) if structs.column(*at).data_type() == field.data_type() => {
                Ok(Arc::clone(structs.column(*at)))
            }
            Some(at) => array(
                &nullif(structs.column(*at), &absent)?,
                field.data_type(),
                on_failure,
            ),
            None => Ok(nothing(field.data_type())),
        });
    let columns = columns.collect::<Result<Vec<_>>>()?;
    struct_array(fields.clone(), columns, values.nulls().cloned())
}

/// Each struct as a map from the names of its fields to their values, as the type `to`.
fn entries(structs: &StructArray, to: &DataType, on_failure: OnFailure) -> Result<Collections> {
    let columns = structs
        .columns()
        .iter()
        .map(|column| array(column, to, on_failure));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let places = (0..structs.len()).cartesian_product(0..columns.len());
    let places = places.map(|(row, field)| (field, row)).collect_vec();
    let names = places
        .iter()
        .map(|(field, _)| structs.fields()[*field].name());
    let values = interleave(&columns.iter().map(AsRef::as_ref).collect_vec(), &places)?;
    Ok(Collections {
        offsets: OffsetBuffer::from_lengths(std::iter::repeat_n(columns.len(), structs.len())),
        parts: vec![Arc::new(StringViewArray::from_iter_values(names)), values],
        nulls: structs.nulls().cloned(),
    })
}

/// The text of the values inside a nested one.
struct ItemTexts {
    text: ArrayRef,
    /// Whether text that could be misread is put in quotes.
    quotes: bool,
}

impl ItemTexts {
    fn of(values: &ArrayRef) -> Result<Self> {
        Ok(Self {
            text: array(values, &TEXT, OnFailure::Error)?,
            quotes: !values.data_type().is_nested(),
        })
    }

    fn write(&self, row: usize, out: &mut String) {
        if self.text.is_null(row) {
            return out.push_str("NULL");
        }
        let text = self.text.as_string_view().value(row);
        let is_syntax = |byte| {
            matches!(
                byte,
                b'"' | b'\'' | b'\\' | b'(' | b')' | b'[' | b']' | b'{' | b'}' | b',' | b':' | b'='
            )
        };
        let misleads = || {
            text.is_empty()
                || text.trim_ascii().len() < text.len()
                || text.eq_ignore_ascii_case("null")
                || text.bytes().any(is_syntax)
        };
        match self.quotes && misleads() {
            true => out.push_str(&quoted(text)),
            false => out.push_str(text),
        }
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'"))
}

/// `[1, 2]`, `{'a': 1}`, `(1, 2)` or `{a=1}`.
pub(super) fn text(values: &ArrayRef) -> Result<ArrayRef> {
    let each = |[open, close]: [&str; 2], write: &dyn Fn(usize, &mut String)| -> Result<ArrayRef> {
        let (mut texts, mut text) = (
            StringViewBuilder::with_capacity(values.len()),
            String::new(),
        );
        for row in 0..values.len() {
            open.clone_into(&mut text);
            write(row, &mut text);
            text.push_str(close);
            texts.append_option(values.is_valid(row).then_some(&text));
        }
        Ok(Arc::new(texts.finish()))
    };
    if let Some(Collections { offsets, parts, .. }) = Collections::of(values)? {
        let mut parts = parts
            .iter()
            .map(ItemTexts::of)
            .collect::<Result<Vec<_>>>()?;
        if types::item(values.data_type()) == Some(&JSON) {
            parts.iter_mut().for_each(|items| items.quotes = false);
        }
        let brackets = if parts.len() == 1 {
            ["[", "]"]
        } else {
            ["{", "}"]
        };
        return each(brackets, &|row, out| {
            for at in offsets[row]..offsets[row + 1] {
                for (index, part) in parts.iter().enumerate() {
                    match index {
                        0 if at == offsets[row] => {}
                        0 => out.push_str(", "),
                        _ => out.push('='),
                    }
                    part.write(at as usize, out);
                }
            }
        });
    }
    let Some(structs) = values.as_struct_opt() else {
        return Ok(cast(values, &TEXT)?);
    };
    let columns: Vec<_> = structs.columns().iter().map(ItemTexts::of).try_collect()?;
    let is_tuple = is_unnamed(structs.fields());
    let prefixes = structs.fields().iter().enumerate().map(|(at, field)| {
        let comma = if at == 0 { "" } else { ", " };
        match is_tuple {
            true => comma.to_owned(),
            false => format!("{comma}{}: ", quoted(field.name())),
        }
    });
    let prefixes = prefixes.collect_vec();
    let brackets = match columns.len() {
        _ if !is_tuple => ["{", "}"],
        1 => ["(", ",)"],
        _ => ["(", ")"],
    };
    each(brackets, &|row, out| {
        for (prefix, column) in prefixes.iter().zip(&columns) {
            out.push_str(prefix);
            column.write(row, out);
        }
    })
}

/// Splits at each `separator` outside of quotes and brackets, into `most` pieces or fewer.
fn split(text: &str, separator: char, most: usize) -> Option<Vec<&str>> {
    let (mut pieces, mut start, mut depth) = (Vec::new(), 0, 0_usize);
    let (mut quote, mut escaped) = (None, false);
    for (at, character) in text.char_indices() {
        match (quote, character) {
            _ if escaped => escaped = false,
            (Some(_), '\\') => escaped = true,
            (Some(open), _) => quote = (open != character).then_some(open),
            (None, '\'' | '"') => quote = Some(character),
            (None, '[' | '{' | '(') => depth += 1,
            (None, ']' | '}' | ')') => depth = depth.checked_sub(1)?,
            _ if character == separator && depth == 0 && pieces.len() + 1 < most => {
                pieces.push(text[start..at].trim_ascii());
                start = at + 1;
            }
            _ => {}
        }
    }
    pieces.push(text[start..].trim_ascii());
    (quote.is_none() && depth == 0).then_some(pieces)
}

/// The pieces between `open` and `close`.
fn enclosed(text: &str, open: char, close: char) -> Option<Vec<&str>> {
    let inner = text.trim_ascii().strip_prefix(open)?.strip_suffix(close)?;
    match inner.trim_ascii() {
        "" => Some(Vec::new()),
        inner => split(inner, ',', usize::MAX),
    }
}

/// A piece without its quotes, or `None` for NULL. The quotes inside a nested piece are its own.
fn unquoted(piece: &str) -> Option<String> {
    if piece.starts_with(['[', '{', '(']) {
        return Some(piece.to_owned());
    }
    let (mut text, mut quote, mut characters) = (String::new(), None, piece.chars());
    while let Some(character) = characters.next() {
        match (quote, character) {
            (Some(_), '\\') => text.extend(characters.next()),
            (Some(open), _) if open == character => quote = None,
            (None, '\'' | '"') => quote = Some(character),
            _ => text.push(character),
        }
    }
    (!piece.eq_ignore_ascii_case("null")).then_some(text)
}

type Record = Vec<Option<String>>;

/// One record for each item of a list or entry of a map.
fn records(text: &str, to: &DataType) -> Option<Vec<Record>> {
    if types::item(to).is_some() {
        let items = enclosed(text, '[', ']')?.into_iter();
        return Some(items.map(|item| vec![unquoted(item)]).collect());
    }
    let entry = |entry: &str| match split(entry, '=', 2)?[..] {
        [key, value] => Some(vec![Some(unquoted(key)?), unquoted(value)]),
        _ => None,
    };
    enclosed(text, '{', '}')?.into_iter().map(entry).collect()
}

fn members(text: &str, fields: &Fields) -> Option<Record> {
    if let Some(pieces) = enclosed(text, '(', ')') {
        return (pieces.len() == fields.len()).then(|| pieces.into_iter().map(unquoted).collect());
    }
    let mut record = vec![None; fields.len()];
    for member in enclosed(text, '{', '}')? {
        let [name, value] = split(member, ':', 2)?[..] else {
            return None;
        };
        record[field_index(fields, &unquoted(name)?)?] = unquoted(value);
    }
    Some(record)
}

fn columns(records: &[Record], count: usize) -> Vec<ArrayRef> {
    let column = |at: usize| {
        let cells = records.iter().map(|record| record.get(at)?.as_deref());
        Arc::new(cells.collect::<StringViewArray>()) as ArrayRef
    };
    (0..count).map(column).collect()
}

/// Reads the forms that [`text`] writes.
pub(super) fn parse(values: &ArrayRef, to: &DataType, on_failure: OnFailure) -> Result<ArrayRef> {
    let values = cast(values, &TEXT)?;
    let texts = values.as_string_view().iter();
    if let DataType::Struct(fields) = to {
        let rows = texts.map(|text| members(text?, fields)).collect_vec();
        let nulls: NullBuffer = rows.iter().map(Option::is_some).collect();
        let rows = Vec::from_iter(rows.into_iter().map(Option::unwrap_or_default));
        let columns = columns(&rows, fields.len()).into_iter().zip(fields.iter());
        let columns = columns.map(|(text, field)| array(&text, field.data_type(), on_failure));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        return struct_array(fields.clone(), columns, Some(nulls));
    }
    let rows = texts.map(|text| records(text?, to)).collect_vec();
    let nulls: NullBuffer = rows.iter().map(Option::is_some).collect();
    let offsets =
        OffsetBuffer::from_lengths(rows.iter().map(|row| row.as_ref().map_or(0, Vec::len)));
    let all = rows.into_iter().flatten().flatten().collect_vec();
    let collections = Collections {
        offsets,
        parts: columns(&all, if types::item(to).is_some() { 1 } else { 2 }),
        nulls: Some(nulls),
    };
    collections.into_type(to, on_failure)
}
