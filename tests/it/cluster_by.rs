//! The order in which a project's `cluster_by` stores rows.

use serde_json::json;

use crate::support::TestProject;

fn clustered(config: &str) -> TestProject {
    let rows = "from (values (1, 2), (2, null), (3, 1), (4, 2)) t(id, \"a desc\") select *, \"a desc\" as n";
    let model = format!("{{{{ config(materialized='table', {config}) }}}} {rows}");
    TestProject::new(&[("models/m.sql", &model)])
}

#[test]
fn a_direction_is_obeyed() {
    for (config, ids) in [
        ("cluster_by='id desc'", [4, 3, 2, 1]),
        ("cluster_by='n DESC, id\tdesc'", [4, 1, 3, 2]),
        ("sorted_by=['n desc nulls first', 'id asc']", [2, 1, 4, 3]),
        (
            "sort_by=['n  nulls  first', '-id nulls last']",
            [2, 3, 4, 1],
        ),
        ("cluster_by=['\"a desc\"', 'id']", [3, 1, 4, 2]),
    ] {
        let project = clustered(config);
        project.ok(&["run", "--warn-error"]);
        assert_eq!(
            project.rows("select id from m"),
            json!(ids.map(|id| [id])),
            "{config}"
        );
    }
}

#[test]
fn a_curve_says_that_it_has_no_direction() {
    let project = clustered("cluster_by='n, id desc', cluster_method='zorder'");
    project
        .ok(&["run"])
        .says(&["\"id desc\": a Z-order curve has no direction"]);
}
