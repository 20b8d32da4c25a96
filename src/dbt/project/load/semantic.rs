//! Semantic models, metrics and saved queries. They build nothing, and are read so that `graph`, the
//! manifest and selectors know them. Checking them is left to dbt, so a mistake in one stops no run.

use std::collections::{HashMap, HashSet};

use serde_json::{Value as Json, json};

use super::parser::{NodeParser, ParsedNodes};
use super::properties::{self, YamlEntry};
use crate::dbt::project::files::ProjectFile;
use crate::dbt::project::graph::Graph;
use crate::dbt::project::node::{Node, NodeId, NodeKind, Resource};
use crate::dbt::project::yaml;
use crate::dbt::template::Map;

const LISTS: [(&str, Resource); 3] = [
    ("semantic_models", Resource::SemanticModel),
    ("metrics", Resource::Metric),
    ("saved_queries", Resource::SavedQuery),
];

impl<'a> NodeParser<'a> {
    /// Takes the three lists out of `document`.
    pub(super) fn semantic_entries(
        &self,
        file: &'a ProjectFile,
        document: &mut Map,
        warnings: &mut Vec<String>,
    ) -> Vec<(Resource, YamlEntry<'a>)> {
        let mut entries = Vec::new();
        for (key, resource) in LISTS {
            let listed = properties::take_named(document, key).unwrap_or_else(|cause| {
                warnings.push(self.fail(&file.path, &[], cause).to_string());
                Vec::new()
            });
            for (name, mut fields) in listed {
                self.render_semantic(&mut fields);
                let name = yaml::text(fields.get("name"))
                    .ok()
                    .flatten()
                    .unwrap_or(name);
                entries.push((resource, YamlEntry { file, name, fields }));
            }
        }
        entries
    }

    /// Renders all but filters, whose Jinja belongs to the semantic layer. Text that fails to render is left as it is.
    fn render_semantic(&self, fields: &mut Map) {
        let rendered = fields
            .iter_mut()
            .filter(|(key, _)| !matches!(key.as_str(), "filter" | "where"));
        let mut pending: Vec<&mut Json> = rendered.map(|(_, value)| value).collect();
        while let Some(value) = pending.pop() {
            match value {
                Json::Object(fields) => self.render_semantic(fields),
                Json::Array(items) => pending.extend(items),
                text => {
                    if let Ok(rendered) = self.naming.templates.render_value(text, self.scope) {
                        *text = rendered;
                    }
                }
            }
        }
    }

    pub(super) fn semantic(&self, resource: Resource, entry: &YamlEntry, found: &mut ParsedNodes) {
        let YamlEntry { file, name, fields } = entry;
        let mut node = self.node(resource, file, &[name]);
        node.config
            .apply(&yaml::mapping(fields.get("config")).unwrap_or_default());
        node.tags = yaml::texts(fields.get("tags")).unwrap_or_default();
        let is_enabled = self
            .finish_config(&mut node, found)
            .unwrap_or_else(|error| {
                found.warnings.push(error.to_string());
                false
            });
        if !is_enabled {
            return;
        }
        let model = fields.get("model").and_then(Json::as_str);
        let model = model.and_then(|call| self.reference(&node, call).ok());
        node.dependencies.extend(model);
        node.kind = NodeKind::Semantic;
        node.description = properties::description(fields);
        node.written.entry = fields.clone();
        let meta = yaml::mapping(node.config.get("meta")).unwrap_or_default();
        found.nodes.push(node);
        for measure in items(fields.get("measures")).filter(|it| it["create_metric"] == true) {
            if let Some((name, fields)) = metric_of(measure, meta.clone()) {
                self.semantic(Resource::Metric, &YamlEntry { file, name, fields }, found);
            }
        }
    }
}

/// The name and entry of the metric that a measure's `create_metric` implies. `meta` is its semantic model's.
fn metric_of(measure: &Json, mut meta: Map) -> Option<(String, Map)> {
    let name = measure["name"].as_str()?;
    let given = |key: &str| yaml::text(measure.get(key)).ok().flatten();
    meta.extend(yaml::mapping(measure["config"].get("meta")).unwrap_or_default());
    let entry = json!({
        "label": given("label").as_deref().unwrap_or(name),
        "description": given("description").unwrap_or_else(|| format!("Metric created from measure {name}")),
        "type": "simple",
        "type_params": {"measure": name, "expr": given("expr").as_deref().unwrap_or(name)},
        "config": {"meta": meta, "enabled": true},
    });
    Some((name.to_owned(), entry.as_object()?.clone()))
}

fn items(list: Option<&Json>) -> impl Iterator<Item = &Json> {
    list.and_then(Json::as_array).into_iter().flatten()
}

/// An input is a name, or a mapping that has one.
fn name_of(input: &Json) -> Option<&str> {
    input.as_str().or(input["name"].as_str())
}

/// The measures that a metric names itself, as they are written.
fn own_measures(metric: &Node) -> impl Iterator<Item = &Json> {
    let params = metric
        .written
        .entry
        .get("type_params")
        .unwrap_or(&Json::Null);
    let conversion = &params["conversion_type_params"];
    let measures = [
        &params["measure"],
        &conversion["base_measure"],
        &conversion["conversion_measure"],
    ];
    measures.into_iter().filter(|it| !it.is_null())
}

/// The measures of a metric and of those that it is made from, as they are written.
pub(in crate::dbt::project) fn input_measures<'a>(
    graph: &'a Graph,
    metric: &'a Node,
) -> Vec<&'a Json> {
    let (mut measures, mut pending, mut seen) = (Vec::new(), vec![metric], HashSet::new());
    while let Some(node) = pending.pop() {
        if node.resource == Resource::Metric && seen.insert(&node.unique_id) {
            measures.extend(own_measures(node));
            pending.extend(node.parents.iter().rev().map(|id| &graph.nodes[*id]));
        }
    }
    measures
}

/// The names in the `metric('name')` that an exposure depends on.
pub(in crate::dbt::project) fn metrics_of_exposure(exposure: &Node) -> impl Iterator<Item = &str> {
    let calls = items(exposure.written.entry.get("depends_on")).filter_map(Json::as_str);
    let calls = calls.filter(|call| call.trim_start().starts_with("metric"));
    calls.filter_map(|call| call.rsplit(['\'', '"']).nth(1))
}

/// The names of the metrics that a metric, saved query or exposure reads.
fn metrics_of(node: &Node) -> Vec<&str> {
    let field = |key: &str| node.written.entry.get(key).unwrap_or(&Json::Null);
    match node.resource {
        Resource::Metric => {
            let params = field("type_params");
            let ratio = [&params["numerator"], &params["denominator"]].into_iter();
            (ratio
                .chain(items(params.get("metrics")))
                .filter_map(name_of))
            .collect()
        }
        Resource::SavedQuery => items(field("query_params").get("metrics"))
            .filter_map(name_of)
            .collect(),
        Resource::Exposure => metrics_of_exposure(node).collect(),
        _ => Vec::new(),
    }
}

/// Adds the edges from semantic models to the metrics that use their measures, and from metrics to their readers.
pub(super) fn link(graph: &mut Graph) {
    let (mut metrics, mut measures) = (HashMap::new(), HashMap::new());
    for (id, node) in graph.nodes.iter().enumerate() {
        if node.resource == Resource::Metric {
            metrics.insert(node.name.as_str(), id);
        } else if node.resource == Resource::SemanticModel {
            let names = items(node.written.entry.get("measures")).filter_map(name_of);
            measures.extend(names.map(|name| (name, id)));
        }
    }
    let mut edges: Vec<(NodeId, NodeId)> = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        let models = own_measures(node).filter_map(|it| measures.get(name_of(it)?));
        let inputs = metrics_of(node)
            .into_iter()
            .filter_map(|name| metrics.get(name));
        edges.extend(models.chain(inputs).map(|parent| (*parent, id)));
    }
    for (parent, child) in edges {
        graph.add_edge(parent, child);
    }
}
