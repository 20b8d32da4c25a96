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

fn set_log(project: &TestProject, config: &str, columns: &str) {
    project.write(
        "snapshots/s.sql",
        format!("{{% snapshot s %}}{{{{ config(unique_key='id', updated_at='t', {config}) }}}} select {columns} from 'log.parquet' {{% endsnapshot %}}"),
    );
}

fn land_log(project: &TestProject, rows: &str) {
    let query = format!(
        "select id, date '2024-01-01' + day as t, v::text as v from (values {rows}) r(id, day, v) where id > 0"
    );
    project.land("log.parquet", &query);
}

#[test]
fn a_later_run_refuses_another_row_of_the_same_key_and_time() {
    let project = TestProject::new(&[]);
    let stamped = "*, now() as seen, '{{ invocation_id }}' as run";
    set_log(&project, "strategy='changes'", stamped);
    land_log(&project, "(1, 0, 'placed'), (2, 0, null)");
    project.ok(&["snapshot"]);
    for other in ["(1, 0, 'paid')", "(1, 0, null)", "(2, 0, 'placed')"] {
        land_log(&project, &format!("{other}, (3, 1, 'new')"));
        project
            .run(&["snapshot"])
            .exits(1)
            .says(&["at 2024-01-01 that differs in v from"]);
    }
    // Neither the run's own columns nor one that the stored versions predate make a row another.
    set_log(
        &project,
        "strategy='changes'",
        &format!("{stamped}, id * 2 as twice"),
    );
    land_log(&project, "(1, 0, 'placed'), (2, 0, null), (1, 1, 'paid')");
    project.ok(&["snapshot"]);
    project.ok(&["snapshot"]);
    assert_eq!(
        project.rows("select v, twice from s order by id, t"),
        json!([["placed", null], ["paid", 2], [null, null]])
    );
    set_log(
        &project,
        "strategy='changes'",
        &format!("{stamped}, id * 3 as twice"),
    );
    project
        .run(&["snapshot"])
        .exits(1)
        .says(&["id = 1 at 2024-01-02 that differs in twice"]);
}

#[test]
fn an_empty_source_that_closes_every_version_warns() {
    for mode in ["invalidate", "new_record"] {
        let project = TestProject::new(&[]);
        set_log(
            &project,
            &format!("strategy='timestamp', hard_deletes='{mode}'"),
            "*",
        );
        land_log(&project, "(1, 0, 'a'), (2, 0, 'b'), (3, 0, 'c')");
        project.ok(&["snapshot"]);
        land_log(&project, "(1, 0, 'a'), (2, 0, 'b')");
        project.ok(&["snapshot", "--warn-error"]);
        land_log(&project, "(0, 0, 'none')");
        let closed = || project.rows("select count(dbt_valid_to) from s");
        project.run(&["snapshot", "--warn-error"]).exits(1);
        assert_eq!(closed(), json!([[1]]));
        project
            .ok(&["snapshot"])
            .says(&["closes every open version (2)"]);
        assert!(project.result("s").to_string().contains("returned no rows"));
        assert_eq!(closed(), json!([[3]]));
        project.ok(&["snapshot", "--warn-error"]);
    }
}
