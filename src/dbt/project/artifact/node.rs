//! One node as the manifest lists it.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, SecondsFormat};
use itertools::Itertools;
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use super::config::config;
use super::semantic;
use crate::dbt::project::node::{
    Column, Constraint, ConstraintKind, ModelNode, Node, NodeKind, Resource, SeedNode, SourceNode,
    StoreFailures, TestNode,
};
use crate::dbt::project::{Manifest, load, yaml};
use crate::dbt::template::{Dependency, Map};

/// dbt hashes no seed above this size, and compares its path instead.
const LARGEST_HASHED_SEED: u64 = 1 << 20;

struct JsonObject(Map);

impl JsonObject {
    fn set(&mut self, key: &str, value: impl Into<Json>) {
        self.0.insert(key.to_owned(), value.into());
    }

    fn add(&mut self, fields: Json) {
        if let Json::Object(fields) = fields {
            self.0.extend(fields);
        }
    }
}

/// `compiled` is the node's SQL, if it was rendered.
pub(in crate::dbt::project) fn node(
    manifest: &Manifest,
    node: &Node,
    compiled: Option<&str>,
) -> Json {
    let (graph, config) = (&manifest.graph, config(node));
    let mut entry = JsonObject(Map::with_capacity(48));
    entry.add(json!({
        "name": node.name,
        "resource_type": node.resource.name(),
        "package_name": node.package,
        "path": node.relative_path,
        "original_file_path": node.original_file_path,
        "unique_id": node.unique_id,
        "fqn": node.fqn,
        "description": node.description,
        "created_at": manifest.started_at.timestamp_micros() as f64 / 1e6,
    }));
    if node.resource != Resource::UnitTest {
        entry.set("unrendered_config", unrendered_config(node));
    }
    if node.resource != Resource::UnitTest && !node.resource.is_semantic() {
        entry.set("tags", node.tags.clone());
        entry.set("meta", config["meta"].clone());
    }
    if node.resource != Resource::Source {
        let macros = node.written.macros.iter().unique().collect_vec();
        let mut depends_on = json!({"macros": macros});
        if node.resource != Resource::Seed {
            // dbt lists sources first, and packages assume that a test's last parent is the node it tests.
            let parents = node.parents.iter().map(|id| &graph.nodes[*id]);
            depends_on["nodes"] = (parents.sorted_by_key(|it| it.source().is_none()))
                .map(|it| it.unique_id.as_str())
                .collect();
        }
        entry.set("depends_on", depends_on);
    }
    match &node.kind {
        NodeKind::Source(own) => source(&mut entry, node, own, &config),
        NodeKind::Exposure => exposure(&mut entry, node),
        NodeKind::Semantic => {
            references(&mut entry, node);
            entry
                .0
                .retain(|key, _| key != "sources" && key != "metrics");
            entry.add(semantic::fields(manifest, node, &config));
        }
        NodeKind::UnitTest(test) => {
            let model = &graph.nodes[test.model];
            // Defaults for an invalid unit test, which has no fixtures.
            entry.add(json!({"given": [], "expect": {"rows": []}, "overrides": null}));
            entry.add(Json::Object(node.written.entry.clone()));
            entry.0.remove("doc_blocks");
            entry.set(
                "checksum",
                sha256(json!(node.written.entry).to_string().as_bytes()),
            );
            entry.set("model", model.name.as_str());
            entry.set("schema", model.table().map(|table| table.schema()));
            entry.set("version", model.version().map(|it| version(&it.this)));
        }
        kind => {
            common_fields(&mut entry, manifest, node, &config);
            match kind {
                NodeKind::Seed(own) => seed(&mut entry, manifest, node, own),
                _ => code_fields(&mut entry, manifest, node, &config, compiled),
            }
            match kind {
                NodeKind::Model(own) if node.resource == Resource::Model => {
                    model(&mut entry, manifest, node, own)
                }
                NodeKind::Test(own) => generic_test(&mut entry, manifest, node, own),
                NodeKind::Operation(_) => entry.add(Json::Object(node.written.entry.clone())),
                _ => {}
            }
        }
    }
    entry.set("config", config);
    Json::Object(entry.0)
}

/// With dbt's spelling of the hooks.
fn unrendered_config(node: &Node) -> Json {
    let spelled = |key: &String| match key.as_str() {
        "pre_hook" | "post_hook" => key.replace('_', "-"),
        _ => key.clone(),
    };
    let settings = node.config.unrendered().iter();
    settings
        .map(|(key, value)| (spelled(key), value.clone()))
        .collect()
}

/// Adds the fields that every entry under `nodes` has.
fn common_fields(entry: &mut JsonObject, manifest: &Manifest, node: &Node, config: &Json) {
    let target = &manifest.target;
    let table = node.table();
    let has_relation = match &node.kind {
        NodeKind::Test(test) => test
            .store_failures
            .is_some_and(|it| it != StoreFailures::No),
        _ => !node.is_ephemeral(),
    };
    let alias = (node.written.alias.as_deref()).or(table.map(|table| table.name()));
    let patch_path = node.written.patch_path.as_ref();
    entry.add(json!({
        "database": table.map_or(target.database.as_str(), |table| table.database()),
        "schema": table.map_or(target.schema.as_str(), |table| table.schema()),
        "alias": alias.or(config["alias"].as_str()).unwrap_or(&node.name),
        "relation_name": table.filter(|_| has_relation).map(|table| table.quoted()),
        "group": manifest.graph.group_of(node),
        "patch_path": patch_path.map(|path| format!("{}://{path}", node.package)),
        "build_path": null,
        "doc_blocks": doc_blocks(&node.written.entry),
    }));
    if node.resource.is_refable() {
        entry.set("defer_relation", Json::Null);
    }
    entry.set("columns", columns(node));
    let docs = config.get("docs").cloned();
    entry.set(
        "docs",
        docs.unwrap_or_else(|| json!({"show": true, "node_color": null})),
    );
}

fn seed(entry: &mut JsonObject, manifest: &Manifest, node: &Node, seed: &SeedNode) {
    let is_small = std::fs::metadata(&seed.file).is_ok_and(|it| it.len() <= LARGEST_HASHED_SEED);
    let checksum = match is_small.then(|| std::fs::read(&seed.file)) {
        Some(Ok(bytes)) => json!({"name": "sha256", "checksum": sha256(bytes.trim_ascii())}),
        _ => json!({"name": "path", "checksum": node.original_file_path}),
    };
    entry.set("checksum", checksum);
    entry.set("raw_code", "");
    entry.set(
        "root_path",
        manifest.dir_of(&node.package).to_string_lossy(),
    );
}

/// Adds the fields of a node that has SQL.
fn code_fields(
    entry: &mut JsonObject,
    manifest: &Manifest,
    node: &Node,
    config: &Json,
    compiled: Option<&str>,
) {
    let (code, checksum) = match node.generic_test() {
        // Exactly dbt's text, from which some tools read the test's macro.
        Some(test) => {
            let namespace = test.namespace.iter().map(|it| format!("{it}.")).join("");
            let mut code = format!(
                "{{{{ {namespace}test_{}(**_dbt_generic_test_kwargs) }}}}",
                test.name
            );
            if !test.settings.is_empty() {
                let settings = test.settings.iter().map(|(key, it)| format!("{key}={it}"));
                code += &format!("{{{{ config({}) }}}}", settings.format(","));
            }
            (code, json!({"name": "none", "checksum": ""}))
        }
        None => {
            let code = without_padding(&node.code).trim();
            (
                code.to_owned(),
                json!({"name": "sha256", "checksum": sha256(code.as_bytes())}),
            )
        }
    };
    entry.set("checksum", checksum);
    entry.set("raw_code", code);
    entry.set(
        "language",
        if node.path.ends_with(".py") {
            "python"
        } else {
            "sql"
        },
    );
    references(entry, node);
    entry.set("functions", json!([]));
    let contract = &config["contract"];
    entry.set(
        "contract",
        json!({"enforced": contract["enforced"] == true, "alias_types": contract["alias_types"] != false, "checksum": null}),
    );
    let path = compiled.map(|_| {
        let path = manifest
            .target_dir
            .join("compiled")
            .join(node.compiled_path());
        crate::dbt::project::display(&path, &manifest.root)
    });
    entry.set("compiled_path", path);
    if let Some(sql) = compiled {
        entry.add(json!({"compiled": true, "compiled_code": sql, "extra_ctes_injected": true, "extra_ctes": []}));
    }
}

/// Strips the comment of blank lines that keeps a snapshot block at its line numbers in the file.
fn without_padding(code: &str) -> &str {
    let rest = code
        .strip_prefix("{#")
        .map(|rest| rest.trim_start_matches('\n'));
    rest.and_then(|rest| rest.strip_prefix("#}"))
        .unwrap_or(code)
}

fn references(entry: &mut JsonObject, node: &Node) {
    let (mut refs, mut sources) = (Vec::new(), Vec::new());
    for dependency in &node.dependencies {
        match dependency {
            Dependency::Source { source, table } => sources.push(json!([source, table])),
            Dependency::Model {
                package,
                name,
                version: wanted,
            } => refs.push(json!({"name": name, "package": package, "version": wanted.as_deref().map(version)})),
        }
    }
    entry.set("refs", refs);
    entry.set("sources", sources);
    entry.set("metrics", json!([]));
}

fn model(entry: &mut JsonObject, manifest: &Manifest, node: &Node, model: &ModelNode) {
    let constraints = model.constraints.iter().map(|own| {
        let mut listed = constraint(own);
        listed["columns"] = json!(own.columns);
        listed
    });
    entry.set("constraints", constraints.collect::<Json>());
    entry.set("access", node.access());
    entry.set(
        "version",
        model.version.as_ref().map(|it| version(&it.this)),
    );
    entry.set(
        "latest_version",
        model.version.as_ref().map(|it| version(&it.latest)),
    );
    let written = |key: &str| node.written.entry.get(key);
    entry.set(
        "deprecation_date",
        written("deprecation_date").and_then(instant),
    );
    entry.set("time_spine", written("time_spine").and_then(time_spine));
    entry.set("primary_key", primary_key(manifest, node, model));
}

/// A date or a time as Python's `isoformat` gives it. One with no zone is in UTC.
fn instant(written: &Json) -> Option<String> {
    let text = written.as_str()?.trim().replacen(' ', "T", 1);
    let midnight = |date: NaiveDate| date.and_time(NaiveTime::MIN);
    let naive = text
        .parse::<NaiveDateTime>()
        .or_else(|_| text.parse().map(midnight));
    let time = DateTime::parse_from_rfc3339(&text).or(naive.map(|it| it.and_utc().fixed_offset()));
    Some(time.map_or(text, |it| it.to_rfc3339_opts(SecondsFormat::AutoSi, false)))
}

fn time_spine(written: &Json) -> Option<Json> {
    let custom = written["custom_granularities"]
        .as_array()
        .into_iter()
        .flatten();
    let custom = custom.map(|it| json!({"name": it["name"], "column_name": it["column_name"]}));
    Some(json!({
        "standard_granularity_column": written.get("standard_granularity_column")?,
        "custom_granularities": custom.collect::<Json>(),
    }))
}

fn doc_blocks(written: &Map) -> Json {
    written
        .get("doc_blocks")
        .cloned()
        .unwrap_or_else(|| json!([]))
}

/// `defaults`, overridden by the keys of `written`.
fn over(defaults: Json, written: Option<&Json>) -> Json {
    let mut entry = JsonObject(Map::new());
    entry.add(defaults);
    entry.add(written.cloned().unwrap_or_default());
    Json::Object(entry.0)
}

/// As dbt infers it: the declared primary key, or else the columns tested `unique` and `not_null`, or else `unique`.
fn primary_key(manifest: &Manifest, node: &Node, model: &ModelNode) -> Vec<String> {
    let of_columns = node.columns.iter().flat_map(|column| &column.constraints);
    let mut constraints = model.constraints.iter().chain(of_columns);
    if let Some(key) = constraints.find(|it| it.kind == ConstraintKind::PrimaryKey) {
        return key.columns.clone();
    }
    let graph = &manifest.graph;
    let children = graph
        .by_id(&node.unique_id)
        .into_iter()
        .flat_map(|id| &graph.children[id]);
    let tests = children.filter_map(|id| graph.nodes[*id].generic_test());
    let tested = |name: &str| -> Vec<String> {
        let tests = tests.clone().filter(|test| test.name == name);
        let columns = tests.flat_map(|test| {
            let columns =
                (test.kwargs.get("column_name")).or(test.kwargs.get("combination_of_columns"));
            yaml::texts(columns).unwrap_or_default()
        });
        columns.sorted().dedup().collect()
    };
    let unique = [tested("unique"), tested("unique_combination_of_columns")].concat();
    let not_null = tested("not_null");
    let both: Vec<String> = (unique.iter().filter(|it| not_null.contains(it)).cloned()).collect();
    if both.is_empty() { unique } else { both }
}

fn generic_test(entry: &mut JsonObject, manifest: &Manifest, node: &Node, test: &TestNode) {
    if let Some(test) = &test.generic {
        entry.add(json!({
            "column_name": test.column,
            "file_key_name": test.file_key,
            "attached_node": manifest.graph.attached_node(node).map(|it| &it.unique_id),
            "test_metadata": {"name": test.name, "kwargs": test.kwargs, "namespace": test.namespace},
        }));
    }
}

fn source(entry: &mut JsonObject, node: &Node, source: &SourceNode, config: &Json) {
    let written = |key: &str| node.written.entry.get(key).filter(|it| !it.is_null());
    let external = written("external").filter(|it| it.is_object()).map(|own| {
        let unset = json!({"location": null, "file_format": null, "row_format": null, "tbl_properties": null, "partitions": null});
        over(unset, Some(own))
    });
    entry.add(json!({
        "database": source.database,
        "schema": source.schema,
        "identifier": source.identifier,
        "source_name": source.source_name,
        "source_description": written("source_description"),
        "source_meta": written("source_meta").filter(|it| it.is_object()).unwrap_or(&json!({})),
        "loader": written("loader").and_then(Json::as_str).unwrap_or_default(),
        "external": external,
        "doc_blocks": doc_blocks(&node.written.entry),
        "freshness": config["freshness"],
        "loaded_at_field": config["loaded_at_field"],
        "loaded_at_query": config["loaded_at_query"],
        "relation_name": source.relation.as_ref().ok().map(|relation| &relation.sql),
        "quoting": over(json!({"database": null, "schema": null, "identifier": null, "column": null}), written("quoting")),
        "patch_path": null,
    }));
    entry.set("columns", columns(node));
}

fn exposure(entry: &mut JsonObject, node: &Node) {
    let text = |key: &str| node.written.entry.get(key).and_then(Json::as_str);
    references(entry, node);
    let metrics = load::metrics_of_exposure(node).map(|name| json!([name]));
    entry.set("metrics", metrics.collect::<Json>());
    entry.set("type", text("type").unwrap_or("dashboard"));
    entry.set("owner", owner(&node.written.entry));
    for key in ["label", "maturity", "url"] {
        entry.set(key, text(key));
    }
}

/// The `owner` of an exposure or a group.
pub(super) fn owner(written: &Map) -> Json {
    over(json!({"email": null, "name": null}), written.get("owner"))
}

fn columns(node: &Node) -> Json {
    let listed = |column: &Column| {
        let own = json!({
            "name": column.name,
            "description": column.description,
            "meta": column.meta,
            "data_type": column.data_type,
            "constraints": column.constraints.iter().map(constraint).collect::<Json>(),
            "quote": column.quote,
            "config": {"meta": column.meta, "tags": column.tags},
            "tags": column.tags,
            "granularity": null,
            "doc_blocks": [],
        });
        over(own, Some(&Json::Object(column.others.clone())))
    };
    (node
        .columns
        .iter()
        .map(|column| (column.name.clone(), listed(column))))
    .collect()
}

fn constraint(constraint: &Constraint) -> Json {
    json!({
        "type": constraint.kind.name(),
        "name": constraint.name,
        "expression": constraint.expression,
        "warn_unenforced": constraint.warns[0],
        "warn_unsupported": constraint.warns[1],
        "to": constraint.to,
        "to_columns": constraint.to_columns,
    })
}

/// A version is a number where it can be.
fn version(text: &str) -> Json {
    text.parse().map_or_else(|_| text.into(), Json::Number)
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
