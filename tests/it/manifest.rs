//! `manifest.json`, as orchestrators read it.

use serde_json::{Value, json};

use crate::selection::shop;
use crate::support::TestProject;

fn manifest(project: &TestProject) -> Value {
    serde_json::from_str(&project.read("target/manifest.json")).unwrap()
}

/// The expected values are those in dbt's manifest of the same project.
#[test]
fn nodes_have_dbts_ids_and_fields() {
    let project = shop();
    project.ok(&["compile", "-s", "orders"]);
    let manifest = manifest(&project);
    let (orders, unique) = ("model.shop.orders", "test.shop.unique_orders_id.1360ecc70e");
    let known = "test.shop.known.1660278199";
    for (id, pointer, expected) in [
        (orders, "/relation_name", json!(r#""shop"."main"."orders""#)),
        (orders, "/path", json!("marts/orders.sql")),
        (
            orders,
            "/patch_path",
            json!("shop://models/marts/schema.yml"),
        ),
        (orders, "/tags", json!(["mart", "daily"])),
        (orders, "/meta", json!({"owner": "ann"})),
        (orders, "/config/materialized", json!("table")),
        (orders, "/columns/id/tags", json!(["key"])),
        (orders, "/primary_key", json!(["id"])),
        (orders, "/depends_on/macros", json!(["macro.shop.cents"])),
        (
            orders,
            "/depends_on/nodes",
            json!(["model.shop.stg_a", "model.kit.rates"]),
        ),
        (
            orders,
            "/compiled_path",
            json!("target/compiled/shop/models/marts/orders.sql"),
        ),
        (
            "model.shop.dim.v2",
            "/fqn",
            json!(["shop", "marts", "dim", "v2"]),
        ),
        ("model.shop.dim.v2", "/alias", json!("dim_v2")),
        ("model.shop.dim.v1", "/latest_version", json!(2)),
        (
            "model.kit.rates",
            "/original_file_path",
            json!("models/rates.sql"),
        ),
        (
            "snapshot.shop.snap",
            "/fqn",
            json!(["shop", "history", "snap"]),
        ),
        ("seed.shop.codes", "/config/materialized", json!("seed")),
        (unique, "/attached_node", json!(orders)),
        (unique, "/group", json!("finance")),
        (unique, "/schema", json!("main_dbt_test__audit")),
        (known, "/test_metadata/kwargs/to", json!("ref('stg_a')")),
        (known, "/config/severity", json!("warn")),
        (
            "test.shop.has_id.55f60b12fb",
            "/sources",
            json!([["raw", "people"]]),
        ),
    ] {
        assert_eq!(
            manifest["nodes"][id].pointer(pointer),
            Some(&expected),
            "{id}{pointer}"
        );
    }
    assert!(
        manifest["nodes"][orders]["compiled_code"]
            .as_str()
            .unwrap()
            .contains("id * 100")
    );
    assert!(manifest["nodes"].get("model.shop.old").is_none());
    assert_eq!(
        manifest["child_map"]["model.shop.report"],
        json!(["exposure.shop.board"])
    );
    assert_eq!(
        manifest["parent_map"]["unit_test.shop.stg_a.copies"],
        json!(["model.shop.stg_a"])
    );
    assert_eq!(
        manifest["sources"]["source.shop.raw.people"]["relation_name"],
        "'raw/people.csv'"
    );
    assert_eq!(
        manifest["macros"]["macro.shop.cents"]["depends_on"]["macros"],
        json!(["macro.shop.scaled"])
    );
    assert_eq!(manifest["group_map"]["finance"][0], orders);
}

#[test]
fn descriptions_take_docs_blocks() {
    let project = TestProject::new(&[
        ("models/m.sql", "select 1 as id"),
        ("models/d.md", "{% docs key %}\nThe key.\n{% enddocs %}"),
        (
            "models/p.yml",
            "models:\n- name: m\n  description: \"{{ doc('absent') }}\"\n  columns: [{name: id, description: \"{{ doc('key') }}\"}]",
        ),
    ]);
    project.ok(&["run"]).says(&["models/p.yml:3", "absent"]);
    let manifest = manifest(&project);
    assert_eq!(
        manifest["nodes"]["model.shop.m"]["columns"]["id"]["description"],
        "The key."
    );
    assert_eq!(
        manifest["docs"]["doc.shop.key"]["block_contents"],
        "The key."
    );
}

const SEMANTIC: &str = r#"
sources: [{name: raw, tables: [{name: t, config: {freshness: null}}]}]
models:
  - name: days
    deprecation_date: 2099-01-01
    time_spine: {standard_granularity_column: dd}
    columns: [{name: dd, granularity: day, data_tests: [{accepted_values: {values: [1], name: known}}]}]
  - {name: inner, versions: [{v: 1}], config: {materialized: ephemeral}}
semantic_models:
  - name: calendar
    model: ref('days')
    measures: [{name: entries, agg: count, expr: id}, {name: total, agg: sum, expr: 1, create_metric: true}]
metrics:
  - {name: many, label: M, type: simple, type_params: {measure: entries}, filter: "{{ Dimension('a__b') }}"}
  - {name: share, label: S, type: ratio, type_params: {numerator: many, denominator: {name: total}}}
  - {name: week, label: W, type: cumulative, type_params: {measure: total, window: 7 days}}
  - {name: gone, label: G, type: simple, type_params: {measure: total}, config: {enabled: false}}
saved_queries: [{name: weekly, query_params: {metrics: [week]}, exports: [{name: out, config: {export_as: table}}]}]
exposures: [{name: board, type: ml, owner: {name: A}, depends_on: ["metric('share')"]}]
"#;

/// The expected values are those in dbt's `graph` of such a project.
#[test]
fn graph_has_what_dbts_has() {
    let orders = "select {{ outer() }}, {{ dbt.type_int() }} from {{ ref('days') }}, {{ source('raw', 't') }} \
                  {% if is_incremental() %}{{ dbt.hash('a') }}{% endif %}";
    let project = TestProject::new(&[
        ("models/p.yml", SEMANTIC),
        ("models/days.sql", "select 1 as dd"),
        ("models/inner_v1.sql", "select 1"),
        ("models/orders.sql", orders),
        (
            "macros/m.sql",
            "{% macro outer() %}{{ dbt.type_string() }}{% endmacro %}{% macro dump() %}{{ print(tojson(graph)) }}{% endmacro %}",
        ),
    ]);
    let graph = project.ok(&["run-operation", "dump"]).json();
    let manifest = manifest(&project);
    let mut ids = graph["nodes"].as_object().unwrap().keys();
    let test = ids.find(|id| id.starts_with("test.")).unwrap();
    for (pointer, expected) in [
        (
            "/nodes/model.shop.orders/depends_on",
            json!({
                "macros": ["macro.shop.outer", "macro.dbt.type_int", "macro.dbt.is_incremental"],
                "nodes": ["source.shop.raw.t", "model.shop.days"],
            }),
        ),
        (
            &format!("/nodes/{test}/depends_on/macros"),
            json!([
                "macro.dbt.test_accepted_values",
                "macro.dbt.get_where_subquery"
            ]),
        ),
        ("/nodes/model.shop.orders/time_spine", json!(null)),
        (
            "/nodes/model.shop.days/time_spine",
            json!({"standard_granularity_column": "dd", "custom_granularities": []}),
        ),
        (
            "/nodes/model.shop.days/columns/dd/granularity",
            json!("day"),
        ),
        (
            "/nodes/model.shop.days/deprecation_date",
            json!("2099-01-01T00:00:00+00:00"),
        ),
        ("/nodes/model.shop.inner.v1/alias", json!("inner_v1")),
        ("/sources/source.shop.raw.t/freshness", json!(null)),
        (
            "/semantic_models/semantic_model.shop.calendar/node_relation/alias",
            json!("days"),
        ),
        (
            "/metrics/metric.shop.many/filter",
            json!({"where_filters": [{"where_sql_template": "{{ Dimension('a__b') }}"}]}),
        ),
        (
            "/metrics/metric.shop.total/depends_on/nodes",
            json!(["semantic_model.shop.calendar"]),
        ),
        (
            "/metrics/metric.shop.share/depends_on/nodes",
            json!(["metric.shop.many", "metric.shop.total"]),
        ),
        (
            "/metrics/metric.shop.share/type_params/input_measures/1/name",
            json!("total"),
        ),
        (
            "/metrics/metric.shop.week/type_params/cumulative_type_params/window",
            json!({"count": 7, "granularity": "day"}),
        ),
        (
            "/saved_queries/saved_query.shop.weekly/exports/0/config/alias",
            json!("out"),
        ),
        (
            "/exposures/exposure.shop.board/depends_on/nodes",
            json!(["metric.shop.share"]),
        ),
    ] {
        assert_eq!(graph.pointer(pointer), Some(&expected), "{pointer}");
        assert_eq!(manifest.pointer(pointer), Some(&expected), "{pointer}");
    }
    assert_eq!(graph["metrics"].as_object().unwrap().len(), 4);
    assert_eq!(manifest["macros"]["macro.dbt.type_int"]["name"], "type_int");
    for selector in ["+exposure:board", "+metric:share", "+saved_query:weekly"] {
        let listed = project.ok(&["ls", "-s", selector, "--resource-type", "model"]);
        assert_eq!(listed.stdout, "shop.days\n", "{selector}");
    }
}
