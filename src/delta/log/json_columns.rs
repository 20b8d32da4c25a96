//! Marks which string columns are JSON, a type that Delta lacks.
//!
//! A field's metadata lists the paths that hold JSON: `$` is the field itself, and `.element`, `.key` and `.value` step
//! into arrays and maps. The members of a struct have their own metadata.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields};
use serde_json::Value;

use crate::sql::JSON;

const KEY: &str = "accrete.json";

/// The fields of a Delta schema, with the type JSON where their metadata says so.
pub(super) fn restored(fields: &Fields) -> Fields {
    let restore = |field: &FieldRef| {
        let places = field.metadata().get(KEY).map_or("", String::as_str);
        restored_at(field, "$", &places.split(',').collect::<Vec<_>>())
    };
    fields.iter().map(restore).collect()
}

fn restored_at(field: &Field, path: &str, places: &[&str]) -> FieldRef {
    let part = |part: &Field, step: &str| restored_at(part, &format!("{path}.{step}"), places);
    let data_type = match field.data_type() {
        DataType::Utf8 if places.contains(&path) => JSON,
        DataType::Struct(members) => DataType::Struct(restored(members)),
        DataType::List(item) => DataType::List(part(item, "element")),
        DataType::Map(entries, sorted) if let DataType::Struct(pair) = entries.data_type() => {
            let halves = pair.iter().zip(["key", "value"]);
            let pair = DataType::Struct(halves.map(|(half, step)| part(half, step)).collect());
            let entries = entries.as_ref().clone().with_data_type(pair);
            DataType::Map(Arc::new(entries), *sorted)
        }
        other => other.clone(),
    };
    Arc::new(field.clone().with_data_type(data_type))
}

/// Records in `schema`, the Delta struct type for `fields`, which paths hold JSON.
pub(super) fn mark(schema: &mut Value, fields: &Fields) {
    let logged = schema.get_mut("fields").and_then(Value::as_array_mut);
    for (logged, field) in logged.into_iter().flatten().zip(fields) {
        let mut places = Vec::new();
        if let Some(logged_type) = logged.get_mut("type") {
            mark_at(logged_type, field.data_type(), "$", &mut places);
        }
        if let Some(metadata) = logged.get_mut("metadata").and_then(Value::as_object_mut) {
            match places.is_empty() {
                true => metadata.shift_remove(KEY),
                false => metadata.insert(KEY.into(), places.join(",").into()),
            };
        }
    }
}

fn mark_at(logged: &mut Value, data_type: &DataType, path: &str, places: &mut Vec<String>) {
    let parts = match data_type {
        DataType::Struct(members) => return mark(logged, members),
        DataType::List(item) => vec![(item, "element")],
        DataType::Map(entries, _) if let DataType::Struct(pair) = entries.data_type() => {
            pair.iter().zip(["key", "value"]).collect()
        }
        leaf => return places.extend((*leaf == JSON).then(|| path.to_owned())),
    };
    for (part, step) in parts {
        if let Some(logged) = logged.get_mut(format!("{step}Type")) {
            mark_at(logged, part.data_type(), &format!("{path}.{step}"), places);
        }
    }
}
