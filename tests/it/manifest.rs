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
