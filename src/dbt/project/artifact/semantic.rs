//! Semantic models, metrics and saved queries in `manifest.json`, with dbt's defaults filled in and shorthands
//! expanded.

use itertools::Itertools;
use serde_json::{Value as Json, json};

use crate::dbt::project::node::{Node, Resource};
use crate::dbt::project::{Manifest, load, yaml};

/// The fields that are specific to this kind of node.
pub(super) fn fields(manifest: &Manifest, node: &Node, config: &Json) -> Json {
    let written = Json::Object(node.written.entry.clone());
    let mut fields = match node.resource {
        Resource::Metric => metric(manifest, node, &written, config),
        Resource::SemanticModel => semantic_model(manifest, node, &written, config),
        _ => saved_query(manifest, node, &written, config),
    };
    fields["label"] = written["label"].clone();
    fields["metadata"] = Json::Null;
    fields["group"] = config["group"].clone();
    if node.resource != Resource::Metric {
        fields["description"] = written["description"].clone();
    }
    fields
}

/// `defaults`, with the values that `written` has for its keys. Null if nothing is written.
fn filled(written: &Json, mut defaults: Json) -> Json {
    if written.is_null() {
        return Json::Null;
    }
    for (key, value) in defaults.as_object_mut().into_iter().flatten() {
        match &written[key] {
            Json::Null if key == "name" && written.is_string() => *value = written.clone(),
            Json::Null => {}
            own => *value = own.clone(),
        }
    }
    defaults
}

fn each(list: &Json, entry: impl Fn(&Json) -> Json) -> Json {
    let items = list.as_array().into_iter().flatten();
    items.filter(|it| !it.is_null()).map(entry).collect()
}

fn text(value: &Json) -> Json {
    json!(yaml::text(Some(value)).ok().flatten())
}

fn lower(value: &Json) -> Json {
    json!(value.as_str().map(str::to_lowercase))
}

/// One condition or a list of them.
fn filter(written: &Json) -> Json {
    match yaml::texts(Some(written)).unwrap_or_default() {
        none if none.is_empty() => Json::Null,
        all => {
            json!({"where_filters": all.iter().map(|sql| json!({"where_sql_template": sql})).collect::<Json>()})
        }
    }
}

/// A time window, such as `7 days`.
fn window(written: &Json) -> Json {
    let Some((count, unit)) = written.as_str().and_then(|it| it.trim().split_once(' ')) else {
        return Json::Null;
    };
    let unit = unit.trim().to_lowercase();
    json!({"count": count.parse::<i64>().ok(), "granularity": unit.strip_suffix('s').unwrap_or(&unit)})
}

/// A measure or a metric that a metric reads.
fn input(written: &Json, defaults: Json) -> Json {
    let mut input = filled(written, defaults);
    if let Some(slot) = input.get_mut("filter") {
        *slot = filter(slot);
    }
    if let Some(slot) = input.get_mut("offset_window") {
        *slot = window(slot);
    }
    input
}

fn input_measure(written: &Json) -> Json {
    input(
        written,
        json!({"name": null, "filter": null, "alias": null, "join_to_timespine": false, "fill_nulls_with": null}),
    )
}

fn input_metric(written: &Json) -> Json {
    input(
        written,
        json!({"name": null, "filter": null, "alias": null, "offset_window": null, "offset_to_grain": null}),
    )
}

fn metric(manifest: &Manifest, node: &Node, written: &Json, config: &Json) -> Json {
    let (params, kind) = (&written["type_params"], lower(&written["type"]));
    let conversion = Some(&params["conversion_type_params"]).filter(|it| it.is_object());
    let conversion = conversion.map(|own| {
        json!({
            "base_measure": input_measure(&own["base_measure"]),
            "conversion_measure": input_measure(&own["conversion_measure"]),
            "entity": own["entity"],
            "calculation": own["calculation"].as_str().unwrap_or("conversion_rate"),
            "window": window(&own["window"]),
            "constant_properties": own["constant_properties"],
        })
    });
    let cumulative = (kind == "cumulative").then(|| {
        let own = &params["cumulative_type_params"];
        let given = |key: &str| {
            Some(&own[key])
                .filter(|it| !it.is_null())
                .unwrap_or(&params[key])
        };
        json!({
            "window": window(given("window")),
            "grain_to_date": given("grain_to_date"),
            "period_agg": own["period_agg"].as_str().unwrap_or("first"),
            "metric": null,
        })
    });
    let measures = load::input_measures(&manifest.graph, node).into_iter();
    let measures = measures.map(input_measure).unique_by(Json::to_string);
    let meta = [&config["meta"], &written["meta"]]
        .into_iter()
        .find(|it| yaml::is_set(it));
    json!({
        "type": kind,
        "type_params": {
            "measure": input_measure(&params["measure"]),
            "input_measures": measures.collect::<Json>(),
            "numerator": input_metric(&params["numerator"]),
            "denominator": input_metric(&params["denominator"]),
            "expr": text(&params["expr"]),
            "window": window(&params["window"]),
            "grain_to_date": params["grain_to_date"],
            "metrics": each(&params["metrics"], input_metric),
            "conversion_type_params": conversion,
            "cumulative_type_params": cumulative,
            "metric_aggregation_params": null,
        },
        "filter": filter(&written["filter"]),
        "time_granularity": written["time_granularity"],
        "meta": meta.unwrap_or(&config["meta"]),
        "tags": node.tags,
        "sources": [],
        "metrics": [],
    })
}

fn semantic_model(manifest: &Manifest, node: &Node, written: &Json, config: &Json) -> Json {
    // An entity, measure or dimension. Each inherits the semantic model's `meta`.
    let element = |own: &Json, defaults: Json| {
        let mut element = filled(own, defaults);
        let mut meta = yaml::mapping(config.get("meta")).unwrap_or_default();
        meta.extend(yaml::mapping(own["config"].get("meta")).unwrap_or_default());
        for key in ["name", "description", "label", "expr"] {
            element[key] = text(&own[key]);
        }
        element["config"] = json!({"meta": meta});
        element
    };
    let entity = |own: &Json| element(own, json!({"type": null, "role": null}));
    let measure = |own: &Json| {
        let mut measure = element(own, json!({"agg_time_dimension": null}));
        measure["agg"] = lower(&own["agg"]);
        // Always false, as in dbt, which has already created the metric.
        measure["create_metric"] = false.into();
        measure["agg_params"] = filled(
            &own["agg_params"],
            json!({"percentile": null, "use_discrete_percentile": false, "use_approximate_percentile": false}),
        );
        measure["non_additive_dimension"] = filled(
            &own["non_additive_dimension"],
            json!({"name": null, "window_choice": "min", "window_groupings": []}),
        );
        measure
    };
    let dimension = |own: &Json| {
        let mut dimension = element(own, json!({"is_partition": false, "metadata": null}));
        dimension["type"] = lower(&own["type"]);
        dimension["type_params"] = filled(
            &own["type_params"],
            json!({"time_granularity": null, "validity_params": null}),
        );
        dimension
    };
    let model = node.parents.first().map(|id| &manifest.graph.nodes[*id]);
    let relation = model.and_then(|model| {
        let table = model.table()?;
        Some(json!({
            "alias": model.written.alias.as_deref().unwrap_or(table.name()),
            "schema_name": table.schema(),
            "database": table.database(),
            "relation_name": (!model.is_ephemeral()).then(|| table.quoted()),
        }))
    });
    json!({
        "model": written["model"],
        "node_relation": relation,
        "defaults": filled(&written["defaults"], json!({"agg_time_dimension": null})),
        "entities": each(&written["entities"], entity),
        "measures": each(&written["measures"], measure),
        "dimensions": each(&written["dimensions"], dimension),
        "primary_entity": written["primary_entity"],
    })
}

fn saved_query(manifest: &Manifest, node: &Node, written: &Json, config: &Json) -> Json {
    let params = &written["query_params"];
    let list = |key: &str| yaml::texts(params.get(key)).unwrap_or_default();
    let export = |own: &Json| {
        let given = |key: &str| Some(&own["config"][key]).filter(|it| !it.is_null());
        json!({
            "name": own["name"],
            "config": {
                "export_as": given("export_as").unwrap_or(&config["export_as"]),
                "schema_name": given("schema").unwrap_or(&config["schema"]).as_str().unwrap_or(&manifest.target.schema),
                "alias": given("alias").unwrap_or(&own["name"]),
                "database": manifest.target.database,
            },
            "unrendered_config": yaml::mapping(own.get("config")).unwrap_or_default(),
        })
    };
    json!({
        "query_params": {
            "metrics": list("metrics"),
            "group_by": list("group_by"),
            "where": filter(&params["where"]),
            "order_by": list("order_by"),
            "limit": params["limit"],
        },
        "exports": each(&written["exports"], export),
        "tags": node.tags,
    })
}
