//! Merges, seeds and external models write nothing if they would only write the same rows again.

use accrete::strategy::{DeleteInsert, Merge};
use accrete::{Action, Model};
use serde_json::json;

use crate::lake::Lake;
use crate::support::TestProject;

#[tokio::test]
async fn a_batch_is_written_only_if_it_differs_from_its_stored_rows() {
    let strategies: [fn(Model) -> Model; 3] = [
        |model| model.incremental(Merge::new("id")),
        |model| model.incremental(Merge::new("id").keep_latest_by("id")),
        |model| model.incremental(DeleteInsert::new("id")),
    ];
    for strategy in strategies {
        let lake = Lake::new();
        let writes = async |rows: &str| {
            let query =
                format!("select id, a::int as a, b::int as b from (values {rows}) r(id, a, b)");
            let outcome = lake.run(&strategy(Model::sql("m", &query))).await;
            assert!(
                lake.rows(&format!("{query} except from m"))
                    .await
                    .is_empty()
            );
            outcome.action != Action::Unchanged
        };
        assert!(writes("(1, 1, 1), (2, 2, 2)").await);
        assert!(writes("(2, 5, null), (3, 6, 7)").await);
        assert!(!writes("(3, 6, 7), (2, 5, null)").await);
        assert!(!writes("(3, 6, 7)").await);
        // The same values in other columns, and in other rows.
        assert!(writes("(2, null, 5), (3, 6, 7)").await);
        assert!(writes("(3, null, 5), (2, 6, 7)").await);
        lake.execute("update m set a = 0 where id = 2").await;
        assert!(writes("(3, null, 5), (2, 6, 7)").await);
        assert_eq!(lake.rows("from m").await, ["1|1|1", "2|6|7", "3|NULL|5"]);
    }
}

#[test]
fn an_unchanged_seed_runs_its_hooks_and_is_loaded_again_once_its_table_has_changed() {
    let config = "name: shop\nseeds:\n  +pre-hook: create table if not exists runs (n int)\n  +post-hook: insert into runs values (1)";
    let project = TestProject::new(&[("dbt_project.yml", config), ("seeds/s.csv", "id\n1\n2\n")]);
    project.ok(&["seed"]);
    project.write("seeds/s.csv", "id\r\n1\r\n2\r\n");
    project.ok(&["seed"]).says(&["unchanged"]);
    assert_eq!(project.rows("select count(*) from runs"), json!([[2]]));
    project.write(
        "macros/drop_one.sql",
        "{% macro drop_one() %}{% do run_query('delete from s where id = 1') %}{% endmacro %}",
    );
    project.ok(&["run-operation", "drop_one"]);
    project.ok(&["seed"]).says(&["2 inserted"]);
    assert_eq!(project.rows("from s"), json!([[1], [2]]));
}

#[test]
fn an_external_model_is_exported_again_only_if_its_query_its_inputs_or_its_files_have_changed() {
    for (place, file) in [
        ("location='out.csv'", "out.csv"),
        (
            "location='out', options={'partition_by': 'id'}",
            "out/id=1/data_0.parquet",
        ),
    ] {
        let model = |v: u32| {
            format!(
                "{{{{ config(materialized='external', {place}) }}}} select id, {v} as v from 'in.csv'"
            )
        };
        let project = TestProject::new(&[
            ("in.csv", "id\n1\n"),
            ("models/e.sql", &model(1)),
            (
                "models/m.sql",
                "{{ config(materialized='table') }} select sum(id * v)::int from {{ ref('e') }}",
            ),
        ]);
        let exports = |args: &[&str], total: u32| {
            let ran = project.ok(args);
            assert_eq!(project.rows("from m"), json!([[total]]));
            ran.stderr.contains("exported to")
        };
        assert!(exports(&["run"], 1));
        let before = project.lake_files();
        assert!(!exports(&["run"], 1));
        assert_eq!(project.lake_files(), before);
        assert!(exports(&["run", "--full-refresh"], 1));
        project.write("in.csv", "id\n1\n2\n");
        assert!(exports(&["run"], 3));
        project.write("models/e.sql", model(2));
        assert!(exports(&["run"], 6));
        std::fs::remove_file(project.root().join(file)).unwrap();
        assert!(exports(&["run"], 6));
    }
}
