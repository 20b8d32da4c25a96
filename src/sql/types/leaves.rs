//! Changes the values inside lists, structs and maps, at any depth, and keeps their shape.
//!
//! Leaves are visited depth first, which is also the order of a Parquet file's columns.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, make_array};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::arrow::error::ArrowError;

/// The type with what `change` makes of each of its leaves.
pub(crate) fn map_leaf_types(
    data_type: &DataType,
    change: &mut dyn FnMut(&DataType) -> DataType,
) -> DataType {
    match has_parts(data_type) {
        true => map_part_types(data_type, &mut |part| map_leaf_types(part, change)),
        false => change(data_type),
    }
}

/// The values with what `change` makes of each of their leaves.
pub(crate) fn map_leaves<E: From<ArrowError>>(
    values: &ArrayRef,
    change: &mut dyn FnMut(&ArrayRef) -> Result<ArrayRef, E>,
) -> Result<ArrayRef, E> {
    match has_parts(values.data_type()) {
        true => map_parts(values, &mut |part| map_leaves(part, change)),
        false => change(values),
    }
}

pub(in crate::sql) fn has_parts(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(
        data_type,
        List(_) | LargeList(_) | FixedSizeList(..) | Struct(_) | Map(..)
    )
}

/// Changes one level: a list's items, a struct's members, or the struct of a map's entries.
pub(in crate::sql) fn map_parts<E: From<ArrowError>>(
    values: &ArrayRef,
    change: &mut dyn FnMut(&ArrayRef) -> Result<ArrayRef, E>,
) -> Result<ArrayRef, E> {
    let data = values.to_data();
    let mut parts = Vec::new();
    for part in data.child_data() {
        parts.push(change(&make_array(part.clone()))?.to_data());
    }
    let mut changed = parts.iter().map(|part| part.data_type());
    let data_type = map_part_types(data.data_type(), &mut |own| {
        changed.next().unwrap_or(own).clone()
    });
    let data = data.into_builder().data_type(data_type).child_data(parts);
    Ok(make_array(data.build()?))
}

fn map_part_types(data_type: &DataType, change: &mut dyn FnMut(&DataType) -> DataType) -> DataType {
    use DataType::*;
    let mut part = |field: &FieldRef| {
        let changed = change(field.data_type());
        Arc::new(field.as_ref().clone().with_data_type(changed))
    };
    match data_type {
        List(item) => List(part(item)),
        LargeList(item) => LargeList(part(item)),
        FixedSizeList(item, length) => FixedSizeList(part(item), *length),
        Struct(members) => Struct(members.iter().map(part).collect()),
        Map(entries, sorted) => Map(part(entries), *sorted),
        leaf => leaf.clone(),
    }
}
