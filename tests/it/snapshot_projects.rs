//! Snapshots in a project, through the binary.

use serde_json::json;

use crate::support::TestProject;

const PLANS: &str = "select 1 as id, '{{ var('plan', 'free') }}' as plan, date '2024-01-0{{ var('day', 1) }}' as changed_on";
const TIMESTAMP: &str = "unique_key='id', strategy='timestamp', updated_at='changed_on'";

fn block(name: &str, config: &str) -> String {
    format!(
        "{{%- snapshot {name} -%}}\n{{{{ config({config}) }}}} from {{{{ ref('plans') }}}}\n{{%- endsnapshot %}}\n"
    )
}

fn ran(project: &TestProject, args: &[&str]) -> String {
    project.ok(args);
    let id =
        |result: &serde_json::Value| result["unique_id"].as_str().unwrap().replace(".shop.", ":");
    let mut ids: Vec<_> = project.results().iter().map(id).collect();
    ids.sort();
    ids.join(" ")
}

#[test]
fn each_command_takes_its_own_nodes_in_the_order_of_the_graph() {
    let project = TestProject::new(&[
        ("models/plans.sql", PLANS),
        (
            "snapshots/two.sql",
            &(block("a", TIMESTAMP) + &block("b", &format!("{TIMESTAMP}, tags='x'"))),
        ),
        (
            "models/versions.sql",
            "{{ config(materialized='table') }} select count(*) as n from {{ ref('a') }}",
        ),
    ]);
    assert_eq!(
        ran(&project, &["build"]),
        "model:plans model:versions snapshot:a snapshot:b"
    );
    assert_eq!(
        ran(&project, &["run", "--vars", "day: 2"]),
        "model:plans model:versions"
    );
    assert_eq!(project.rows("from versions"), json!([[1]]));
    assert_eq!(
        ran(&project, &["snapshot", "-s", "tag:x", "--vars", "day: 2"]),
        "snapshot:b"
    );
    assert_eq!(
        ran(&project, &["compile", "-s", "resource_type:snapshot"]),
        "snapshot:a snapshot:b"
    );
    assert!(
        project
            .read("target/compiled/shop/snapshots/two.sql/b.sql")
            .contains("plans")
    );
    project.ok(&["build", "--full-refresh", "--vars", "day: 3"]);
    assert_eq!(
        project.rows("select n, (select count(*) from b) as b from versions"),
        json!([[2, 3]])
    );
}

#[test]
fn configs_come_from_the_tree_and_from_properties() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\nsnapshot-paths: [history]\nsnapshots: {shop: {+unique_key: id, +strategy: check, +check_cols: all, \
             +snapshot_meta_column_names: {dbt_valid_to: ended}, file: {blocked: {+target_schema: literal}}}}",
        ),
        ("models/plans.sql", PLANS),
        ("history/file.sql", &block("blocked", "")),
        (
            "history/more.yml",
            "snapshots:
               - {name: blocked, config: {invalidate_hard_deletes: true}}
               - name: listed
                 relation: ref('plans')
                 config: {schema: past, alias: renamed, snapshot_meta_column_names: {dbt_scd_id: version}}",
        ),
    ]);
    project.ok(&["snapshot"]);
    project.ok(&["snapshot", "--vars", "plan: paid"]);
    assert_eq!(
        project.rows("select plan, ended is null as is_open, length(version) as n from main_past.renamed order by plan"),
        json!([["free", false, 32], ["paid", true, 32]])
    );
    project.write("models/plans.sql", format!("{PLANS} where false"));
    project.ok(&["snapshot"]);
    assert_eq!(
        project.rows("select count(ended) from literal.blocked"),
        json!([[2]])
    );
}

#[test]
fn bad_settings_name_their_file_and_write_nothing() {
    let project = TestProject::new(&[("models/plans.sql", PLANS)]);
    for (config, words) in [
        ("strategy=none", "`strategy` is missing"),
        ("strategy='mine'", "timestamp, check, changes"),
        ("unique_key=none", "`unique_key` is missing"),
        ("updated_at=none", "`updated_at` is missing"),
        ("check_cols='all'", "only strategy='check'"),
        ("strategy='check', check_cols=[]", "needs `check_cols`"),
        (
            "hard_deletes='ignore', invalidate_hard_deletes=true",
            "both set",
        ),
        ("hard_delete='invalidate'", "did you mean `hard_deletes`"),
        ("dbt_valid_to_current='9999-12-31'", "needs quotes"),
        (
            "snapshot_meta_column_names={'valid_to': 'x'}",
            "`valid_to` is not one of",
        ),
        (
            "snapshot_meta_column_names={'dbt_valid_to': 'DBT_valid_from'}",
            "two columns",
        ),
        ("materialized='table'", "the choices are snapshot"),
    ] {
        project.write(
            "snapshots/s.sql",
            block("s", &format!("{TIMESTAMP}) }}}}{{{{ config({config}")),
        );
        project
            .run(&["snapshot"])
            .exits(1)
            .says(&["snapshots/s.sql", words]);
    }
    project.write(
        "snapshots/s.sql",
        block("s", TIMESTAMP) + "{% snapshot t %}\n{% if %}{% endsnapshot %}",
    );
    project
        .run(&["snapshot"])
        .exits(2)
        .says(&["snapshots/s.sql:5"]);
    assert!(!project.root().join("lake").exists());
}

#[test]
fn two_warehouses_cannot_share_a_literal_schema() {
    let project = TestProject::new(&[
        ("dbt_project.yml", "name: shop\nprofile: shop"),
        (
            "profiles.yml",
            "shop: {target: dev, outputs: {dev: {type: postgres, host: a, schema: dev}, prod: {type: postgres, host: b, schema: prod}}}",
        ),
        ("models/plans.sql", PLANS),
        (
            "snapshots/s.sql",
            &block("s", &format!("{TIMESTAMP}, target_schema='history'")),
        ),
    ]);
    project
        .run(&["snapshot"])
        .exits(2)
        .says(&["shop/history", "`prod`"]);
    project.write(
        "snapshots/s.sql",
        block("s", &format!("{TIMESTAMP}, target_schema=target.schema")),
    );
    project.ok(&["snapshot"]);
    assert_eq!(project.rows("select id from dev.s"), json!([[1]]));
}
