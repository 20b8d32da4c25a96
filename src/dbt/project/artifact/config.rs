//! A node's config in `manifest.json`: every key that dbt writes, with the types that its schema requires.

use serde_json::{Value as Json, json};

use crate::dbt::project::node::{
    Age, Freshness, Hook, Node, NodeKind, Resource, Severity, StoreFailures,
};
use crate::dbt::project::yaml;

/// Keys that may be given as the text `true` or `false`.
const FLAGS: [&str; 3] = ["enabled", "full_refresh", "quote_columns"];

/// Keys that may be given as a number.
const TEXTS: [&str; 5] = ["alias", "schema", "database", "group", "where"];

pub(in crate::dbt::project) fn config(node: &Node) -> Json {
    let mut config = defaults(node.resource);
    for (key, value) in node.config.entries() {
        let slot = match key.as_str() {
            "pre_hook" | "post_hook" | "tags" => continue,
            key => &mut config[key],
        };
        match (value, &mut *slot) {
            (Json::Null, _) => {}
            (Json::Object(own), Json::Object(defaults)) => defaults.extend(own.clone()),
            // A value of the wrong shape would make the whole manifest invalid.
            (_, Json::Object(_)) => {}
            _ if FLAGS.contains(&key.as_str()) => {
                *slot = json!(yaml::flag(Some(value)).ok().flatten())
            }
            _ if TEXTS.contains(&key.as_str()) => {
                *slot = json!(yaml::text(Some(value)).ok().flatten())
            }
            _ => *slot = value.clone(),
        }
    }
    if !node.resource.is_semantic() {
        config["tags"] = json!(node.config.texts("tags").unwrap_or_default());
    }
    if let Some(Json::Object(after)) = config.pointer_mut("/freshness/build_after") {
        after.entry("updates_on").or_insert("any".into());
    }
    if let Some(hooks) = node.hooks() {
        let listed = |hooks: &[Hook]| -> Json {
            let hook = |hook: &Hook| json!({"sql": hook.sql, "transaction": hook.transaction, "index": null});
            hooks.iter().map(hook).collect()
        };
        config["pre-hook"] = listed(&hooks.pre);
        config["post-hook"] = listed(&hooks.post);
    }
    match &node.kind {
        NodeKind::Model(model) => config["contract"]["enforced"] = model.contract_enforced.into(),
        NodeKind::Test(test) => {
            if !config["severity"].is_string() || test.severity == Severity::Warn {
                config["severity"] = "warn".into();
            }
            config["limit"] = json!(test.limit);
            config["fail_calc"] = test.fail_calc.as_str().into();
            config["warn_if"] = test.warn_if.as_str().into();
            config["error_if"] = test.error_if.as_str().into();
            config["store_failures"] = json!(test.store_failures.map(|it| it != StoreFailures::No));
            config["store_failures_as"] = json!(test.store_failures.map(|kind| match kind {
                StoreFailures::No => "ephemeral",
                StoreFailures::Table => "table",
                StoreFailures::View => "view",
            }));
        }
        NodeKind::Source(source) => {
            config["freshness"] = freshness(&source.freshness);
            config["loaded_at_field"] = json!(source.freshness.loaded_at_field);
            config["loaded_at_query"] = json!(source.freshness.loaded_at_query);
        }
        _ => {}
    }
    config
}

fn freshness(freshness: &Freshness) -> Json {
    if freshness.is_off {
        return Json::Null;
    }
    let age = |age: Option<Age>| json!({"count": age.map(|it| it.count), "period": age.map(|it| it.period)});
    json!({
        "warn_after": age(freshness.warn_after),
        "error_after": age(freshness.error_after),
        "filter": freshness.filter,
    })
}

fn defaults(resource: Resource) -> Json {
    let mut config = match resource.is_semantic() {
        true => json!({"enabled": true, "group": null, "meta": {}}),
        false => json!({"enabled": true, "tags": [], "meta": {}}),
    };
    let mut add = |more: Json| {
        if let (Json::Object(config), Json::Object(more)) = (&mut config, more) {
            config.extend(more);
        }
    };
    if super::section(resource) == "nodes" {
        add(
            json!({"alias": null, "schema": null, "database": null, "group": null, "static_analysis": null}),
        );
    }
    if resource.is_refable() || matches!(resource, Resource::Analysis | Resource::Operation) {
        add(json!({
            "materialized": "view",
            "incremental_strategy": null,
            "batch_size": null,
            "lookback": 1,
            "begin": null,
            "persist_docs": {},
            "post-hook": [],
            "pre-hook": [],
            "quoting": {},
            "column_types": {},
            "full_refresh": null,
            "unique_key": null,
            "on_schema_change": "ignore",
            "on_configuration_change": "apply",
            "grants": {},
            "packages": [],
            "docs": {"show": true, "node_color": null},
            "contract": {"enforced": false, "alias_types": true},
            "event_time": null,
            "concurrent_batches": null,
        }));
    }
    match resource {
        Resource::Model => add(json!({"access": "protected", "freshness": null})),
        Resource::Seed => {
            add(json!({"materialized": "seed", "delimiter": ",", "quote_columns": null}))
        }
        Resource::Snapshot => add(json!({
            "strategy": null,
            "target_schema": null,
            "target_database": null,
            "updated_at": null,
            "check_cols": null,
            "snapshot_meta_column_names": {
                "dbt_valid_to": null, "dbt_valid_from": null, "dbt_scd_id": null, "dbt_updated_at": null, "dbt_is_deleted": null,
            },
            "dbt_valid_to_current": null,
        })),
        Resource::Test => add(json!({"materialized": "test", "severity": "ERROR", "where": null})),
        Resource::Source => add(json!({"event_time": null, "static_analysis": null})),
        Resource::SavedQuery => {
            add(json!({"export_as": null, "schema": null, "cache": {"enabled": false}}))
        }
        _ => {}
    }
    config
}
