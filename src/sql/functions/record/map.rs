//! Maps, which are worked on as a list of keys and a list of values.

use std::collections::HashSet;

use datafusion::arrow::array::{MapArray, StructArray};
use datafusion::arrow::compute::{is_null, nullif};
use datafusion::arrow::datatypes::{Field, FieldRef, Fields};
use indexmap::IndexMap;

use super::build;
use crate::sql::functions::constant::null;
use crate::sql::functions::list::arrays::{Batch, ListPicker, Lists, chain, kernel, pick};
use crate::sql::functions::list::keys::Keys;
use crate::sql::functions::list::search::{self, Search};
use crate::sql::functions::list::{self, List, any_value, list_type, meet};
use crate::sql::functions::prelude::*;

fn entry_fields(key: &DataType, value: &DataType) -> Fields {
    Fields::from(vec![
        Field::new("key", key.clone(), false),
        Field::new("value", value.clone(), true),
    ])
}

fn entries_field(fields: Fields) -> FieldRef {
    Arc::new(Field::new("entries", DataType::Struct(fields), false))
}

pub(in crate::sql) fn map_type(key: &DataType, value: &DataType) -> DataType {
    DataType::Map(entries_field(entry_fields(key, value)), false)
}

/// The types of a pair's two fields.
fn pair(entry: &DataType) -> Option<[DataType; 2]> {
    match entry {
        DataType::Struct(fields) if fields.len() == 2 => {
            Some([0, 1].map(|at| fields[at].data_type().clone()))
        }
        DataType::Null => Some([DataType::Null, DataType::Null]),
        _ => None,
    }
}

/// The types of the keys and of the values.
fn parts(map: &Typed, function: &str) -> Result<[DataType; 2]> {
    let parts = match &map.data_type {
        DataType::Map(entry, _) => pair(entry.data_type()),
        DataType::Null => pair(&DataType::Null),
        _ => None,
    };
    match parts {
        Some(parts) => Ok(parts),
        None => plan_err!(
            "{function} takes a map, not {}",
            types::name(&map.data_type)
        ),
    }
}

/// Maps of the keys and values in two lists, or NULL where either list is.
pub(in crate::sql::functions) fn from_lists(batch: &Batch) -> Result<ArrayRef> {
    let (keys, values) = (batch.lists(0)?, batch.lists(1)?);
    let bytes = Keys::new(&keys.values)?;
    let (mut key_picks, mut value_indices) = (ListPicker::new(), Vec::new());
    for row in 0..batch.rows {
        let (Some(key_indices), Some(indices)) = (keys.get(row), values.get(row)) else {
            key_picks.null()?;
            continue;
        };
        if key_indices.len() != indices.len() {
            let (keys, values) = (key_indices.len(), indices.len());
            return exec_err!("a map needs a value for each key, not {values} for {keys}");
        }
        let mut seen = HashSet::new();
        for at in key_indices.clone() {
            match bytes.get(at) {
                None => return exec_err!("a map cannot have a NULL key"),
                Some(key) if !seen.insert(key) => return exec_err!("a map has a key twice"),
                Some(_) => {}
            }
        }
        key_picks.list(key_indices)?;
        value_indices.extend(indices);
    }
    let keys = key_picks.finish(&keys.values)?;
    let (keys, values) = (keys.as_list::<i32>(), pick(&values.values, value_indices)?);
    let fields = entry_fields(keys.values().data_type(), values.data_type());
    let columns = vec![Arc::clone(keys.values()), values];
    let entries = StructArray::try_new(fields.clone(), columns, None)?;
    let (offsets, nulls) = (keys.offsets().clone(), keys.nulls().cloned());
    let maps = MapArray::try_new(entries_field(fields), offsets, entries, nulls, false)?;
    Ok(Arc::new(maps))
}

/// `map(keys, values)` and `map()`.
pub(super) fn new(mut args: Vec<Typed>) -> Result<Expr> {
    if args.is_empty() {
        let empty = Typed::of(list::value(Vec::new())?, list_type(&DataType::Null));
        args = vec![empty; 2];
    }
    let [keys, values] = take(args, "map(keys, values)")?;
    let (keys, values) = (List::new(keys, "map")?, List::new(values, "map")?);
    let returns = map_type(&keys.item, &values.item);
    Ok(kernel("map", returns, from_lists).call([keys.expr(), values.expr()]))
}

/// The first or second field of each pair in a map or a list, as a list.
fn side(pairs: Expr, index: usize, item: &DataType) -> Typed {
    let data_type = list_type(item);
    let name = ["map_keys", "map_values"][index];
    let side = kernel(name, data_type.clone(), move |batch| {
        let lists = batch.lists(0)?;
        let mut column = Arc::clone(lists.values.as_struct().column(index));
        if lists.values.null_count() > 0 && !column.data_type().is_null() {
            column = nullif(&column, &is_null(&lists.values)?)?;
        }
        lists.select(batch.rows, &column, |_, all| all)
    });
    Typed::of(side.call([pairs]), data_type)
}

/// The keys and the values as lists.
fn sides(map: Typed, function: &str) -> Result<[Typed; 2]> {
    let parts = parts(&map, function)?;
    let map = match map.data_type {
        DataType::Null => null(&map_type(&parts[0], &parts[1]))?,
        _ => map.expr,
    };
    Ok([0, 1].map(|index| side(map.clone(), index, &parts[index])))
}

pub(super) fn keys(args: Vec<Typed>) -> Result<Expr> {
    let [map] = take(args, "map_keys(map)")?;
    let [keys, _] = sides(map, "map_keys")?;
    Ok(keys.expr)
}

pub(super) fn values(args: Vec<Typed>) -> Result<Expr> {
    let [map] = take(args, "map_values(map)")?;
    let [_, values] = sides(map, "map_values")?;
    Ok(values.expr)
}

fn entry_list(map: Typed, function: &str) -> Result<Typed> {
    let fields = ["key", "value"].into_iter().zip(parts(&map, function)?);
    let fields: Fields = fields
        .map(|(name, part)| Field::new(name, part, true))
        .collect();
    let data_type = list_type(&DataType::Struct(fields.clone()));
    let entries = kernel("map_entries", data_type.clone(), move |batch| {
        let lists = batch.lists(0)?;
        let columns = lists.values.as_struct().columns().to_vec();
        let entries = struct_array(fields.clone(), columns, None)?;
        lists.select(batch.rows, &entries, |_, all| all)
    });
    let expr = match map.data_type {
        DataType::Null => null(&data_type)?,
        _ => entries.call([map.expr]),
    };
    Ok(Typed { expr, data_type })
}

pub(super) fn entries(args: Vec<Typed>) -> Result<Expr> {
    let [map] = take(args, "map_entries(map)")?;
    Ok(entry_list(map, "map_entries")?.expr)
}

pub(super) fn from_entries(args: Vec<Typed>) -> Result<Expr> {
    let [entries] = take(args, "map_from_entries(list)")?;
    let entries = List::new(entries, "map_from_entries")?;
    let Some(parts) = pair(&entries.item) else {
        return plan_err!("map_from_entries takes a list of structs of a key and a value");
    };
    let entries = match entries.item {
        DataType::Null => entries.of(&DataType::Struct(super::unnamed(parts.clone()))),
        _ => entries.expr(),
    };
    new(vec![
        side(entries.clone(), 0, &parts[0]),
        side(entries, 1, &parts[1]),
    ])
}

pub(in crate::sql::functions) fn contains(args: Vec<Typed>) -> Result<Expr> {
    let [map, key] = take(args, "map_contains(map, key)")?;
    let [keys, _] = sides(map, "map_contains")?;
    search::list_contains(vec![keys, key])
}

pub(super) fn contains_value(args: Vec<Typed>) -> Result<Expr> {
    let [map, value] = take(args, "map_contains_value(map, value)")?;
    let [_, values] = sides(map, "map_contains_value")?;
    search::list_contains(vec![values, value])
}

pub(super) fn contains_entry(args: Vec<Typed>) -> Result<Expr> {
    let [map, key, value] = take(args, "map_contains_entry(map, key, value)")?;
    let entry = build(vec![("key".to_owned(), key), ("value".to_owned(), value)])?;
    search::list_contains(vec![entry_list(map, "map_contains_entry")?, entry])
}

/// The keys, the key to find and the values, and the type of a value.
fn lookup(args: Vec<Typed>, usage: &str) -> Result<([Expr; 3], DataType)> {
    let [map, key] = take(args, usage)?;
    let [_, value] = parts(&map, usage)?;
    let [keys, values] = sides(map, usage)?;
    let [keys, key] = search::operands(vec![keys, key], usage)?;
    Ok(([keys, key, values.expr], value))
}

/// `map[key]`.
pub(in crate::sql::functions) fn value(args: Vec<Typed>) -> Result<Expr> {
    let (args, value) = lookup(args, "map[key]")?;
    let found = kernel("map_extract_value", value, |batch| {
        let (search, values) = (Search::new(batch)?, batch.lists(2)?);
        let indices = (0..batch.rows).map(|row| values.get(row)?.nth(search.find(row)?));
        pick(&values.values, indices)
    });
    Ok(found.call(args))
}

/// A list of the key's value, or an empty one.
pub(super) fn extract(args: Vec<Typed>) -> Result<Expr> {
    let (args, value) = lookup(args, "map_extract(map, key)")?;
    let found = kernel("map_extract", list_type(&value), |batch| {
        let (search, values) = (Search::new(batch)?, batch.lists(2)?);
        values.select(batch.rows, &values.values, |row, all| {
            search.find(row).map(|at| all.start + at)
        })
    });
    Ok(found.call(args))
}

/// All entries of the maps. A key keeps its first place and takes its last value.
pub(super) fn concat(args: Vec<Typed>) -> Result<Expr> {
    if args.len() < 2 {
        return plan_err!("map_concat takes at least two maps");
    }
    let parts: Vec<_> = args
        .iter()
        .map(|map| parts(map, "map_concat"))
        .try_collect()?;
    let common = |index: usize| {
        let types = parts.iter().map(|parts| any_value(&parts[index]));
        meet(&types.collect_vec(), "map_concat")
    };
    let to = map_type(&common(0)?, &common(1)?);
    let maps = args.into_iter().map(|map| convert(map, &to)).collect_vec();
    Ok(kernel("map_concat", to, merged).call(maps))
}

fn merged(batch: &Batch) -> Result<ArrayRef> {
    let maps: Vec<_> = batch.arrays.iter().map(Lists::new).try_collect()?;
    let (entries, starts) = chain(maps.iter().map(|map| &map.values))?;
    let entries = entries.as_struct();
    let keys = Keys::new(entries.column(0))?;
    let mut picks = [ListPicker::new(), ListPicker::new()];
    for row in 0..batch.rows {
        let mut latest = IndexMap::new();
        for (map, start) in maps.iter().zip(&starts) {
            let indices = map.get(row).unwrap_or_default().map(|at| start + at);
            latest.extend(indices.map(|at| (keys.get(at), at)));
        }
        for picks in &mut picks {
            match maps.iter().any(|map| map.get(row).is_some()) {
                true => picks.list(latest.values().copied())?,
                false => picks.null()?,
            }
        }
    }
    let lists = picks.into_iter().zip(entries.columns());
    from_lists(&Batch {
        arrays: lists
            .map(|(picks, column)| picks.finish(column))
            .try_collect()?,
        rows: batch.rows,
    })
}
