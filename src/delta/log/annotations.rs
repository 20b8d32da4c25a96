//! What a Delta schema says beyond names and Arrow's types, such as comments, `variant` and NOT NULL.

use serde_json::{Map, Value};

use super::Metadata;
use crate::error::{Error, Result};

/// The keys for the element, key and value types of arrays and maps, each with its key for nullability.
const PARTS: [(&str, &str); 3] = [
    ("elementType", "containsNull"),
    ("keyType", ""),
    ("valueType", "valueContainsNull"),
];

impl Metadata {
    /// Copies what other tools recorded in `earlier`, such as comments, to the columns of the same names.
    pub fn keep_annotations(&mut self, earlier: &Self) -> Result<()> {
        let (mut schema, before) = (self.schema_json()?, earlier.schema_json()?);
        inherit(&mut schema, &before);
        self.schema_string = match schema == before {
            true => earlier.schema_string.clone(),
            false => schema.to_string(),
        };
        Ok(())
    }

    /// Describes a constraint in the schema that our writer does not enforce, such as NOT NULL, with its column.
    pub fn unenforced_constraint(&self) -> Result<Option<String>> {
        Ok(rule(&self.schema_json()?, ""))
    }

    fn schema_json(&self) -> Result<Value> {
        serde_json::from_str(&self.schema_string).map_err(Error::internal)
    }
}

fn fields(data_type: &Value) -> &[Value] {
    data_type["fields"].as_array().map_or(&[], Vec::as_slice)
}

fn name(field: &Value) -> &str {
    field["name"].as_str().unwrap_or_default()
}

fn inherit(data_type: &mut Value, before: &Value) {
    if before == "variant" && is_variant(data_type) {
        data_type.clone_from(before);
    }
    for (part, _) in PARTS {
        if let Some(own) = data_type.get_mut(part) {
            inherit(own, &before[part]);
        }
    }
    let own = data_type.get_mut("fields").and_then(Value::as_array_mut);
    for field in own.into_iter().flatten() {
        let wanted = name(field).to_lowercase();
        let mut earlier = fields(before).iter();
        if let Some(earlier) = earlier.find(|it| name(it).to_lowercase() == wanted) {
            inherit_field(field, earlier);
        }
    }
}

fn inherit_field(field: &mut Value, before: &Value) {
    inherit(&mut field["type"], &before["type"]);
    let kind = |field: &Value| field["type"].get("type").unwrap_or(&field["type"]).clone();
    let is_retyped = kind(field) != kind(before);
    // Our own keys come from the new schema. Of the others, only a comment survives a change of type.
    let is_kept = |key: &str| key == "comment" || !(is_retyped || key.starts_with("accrete."));
    let entries = |field: &Value| field["metadata"].as_object().cloned().unwrap_or_default();
    let mut metadata: Map<_, _> = entries(before);
    metadata.retain(|key, _| is_kept(key));
    for (key, value) in entries(field) {
        metadata.entry(key).or_insert(value);
    }
    field["metadata"] = metadata.into();
}

/// Whether this is the struct that a `variant` column is read as.
fn is_variant(data_type: &Value) -> bool {
    let members = fields(data_type).iter();
    let members = members.map(|field| (name(field), field["type"].as_str()));
    members.eq([("metadata", Some("binary")), ("value", Some("binary"))])
}

fn rule(data_type: &Value, path: &str) -> Option<String> {
    if data_type == "void" {
        return Some(format!("the type void for \"{path}\""));
    }
    let in_parts = PARTS.iter().find_map(|(part, nullable)| {
        let part = data_type.get(part)?;
        match data_type[nullable] == false {
            true => Some(format!("NOT NULL for the values in \"{path}\"")),
            false => rule(part, path),
        }
    });
    in_parts.or_else(|| {
        fields(data_type).iter().find_map(|field| {
            let path = match path {
                "" => name(field).to_owned(),
                _ => format!("{path}.{}", name(field)),
            };
            match field["nullable"] == false {
                true => Some(format!("NOT NULL for \"{path}\"")),
                false => rule(&field["type"], &path),
            }
        })
    })
}
