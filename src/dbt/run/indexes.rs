//! The `indexes` config. Only unique indexes are created, since only they can change a result.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::engine::Model;
use crate::error::{Error, Result};
use crate::sql::quote;

#[derive(Deserialize)]
struct IndexConfig {
    columns: Vec<String>,
    unique: bool,
}

/// Makes `model` create the missing unique indexes of `config` before any post-hook runs, and drop those that only an
/// earlier config had.
pub(super) fn with_indexes(mut model: Model, config: Option<&Value>) -> Result<Model> {
    let malformed = || {
        Error::Config(
            "`indexes` must be a list of entries such as {'columns': ['id'], 'unique': true}"
                .into(),
        )
    };
    model.configured_indexes = Some(Vec::new());
    let Some(config) = config.filter(|config| !config.is_null()) else {
        return Ok(model);
    };
    for entry in config.as_array().ok_or_else(malformed)? {
        // Other adapters have entries of other shapes.
        if entry["unique"].is_null() {
            continue;
        }
        let index = IndexConfig::deserialize(entry).map_err(|_| malformed())?;
        if !index.unique {
            continue;
        }
        let keys: Arc<str> = index.columns.join(", ").into();
        let name = format!("({keys})");
        (model.configured_indexes.get_or_insert_default()).push(name.clone());
        model = model.check(move |context, _| {
            let sql = format!(
                "create unique index if not exists {} on {} ({keys})",
                quote(&name),
                context.name().quoted()
            );
            async move {
                let created = context.connection().execute(&sql).await;
                created
                    .map(drop)
                    .map_err(|cause| cause.within("the config `indexes`"))
            }
        });
    }
    Ok(model)
}
