//! The warning that a model's logic is not that which built its rows.

use crate::support::TestProject;

const MODEL: &str = "{{ config(materialized='incremental', unique_key='id') }}
    {% do log('rendered', info=true) %}
    select id, {{ taxed('v') }} as v, date '{{ modules.datetime.date.today() }}' as day, '{{ run_started_at }} {{ invocation_id }}' as run
    from {{ ref('feed') }}
    {% if is_incremental() %} where id > {{ var('after', 0) }} {% endif %}";
const FEED: &str = "select * from {{ source('raw', 'rows') }}";
const MACRO: &str = "{% macro taxed(x) %}{{ x }} * {{ var('rate', 2) }}{% endmacro %}";

fn project() -> TestProject {
    let project = TestProject::new(&[
        ("models/m.sql", MODEL),
        ("models/feed.sql", FEED),
        (
            "models/sources.yml",
            "sources: [{name: raw, tables: [{name: rows, config: {external_location: \"{{ var('file', 'a') }}.csv\"}}]}]",
        ),
        ("macros/taxed.sql", MACRO),
        ("a.csv", "id,v\n1,1\n"),
        ("b.csv", "id,v\n2,1\n"),
    ]);
    project.ok(&["run"]);
    project
}

fn warns(project: &TestProject, args: &[&str]) -> bool {
    let log = project.ok(&[&["run"], args].concat()).stderr;
    assert_eq!(log.matches("rendered").count(), 1, "{log}");
    log.contains("logic has changed") && log.contains("--full-refresh")
}

#[test]
fn comments_layout_the_clock_and_the_filter_do_not_count() {
    let project = project();
    assert!(!warns(&project, &["--vars", "{after: 1, file: b}"]));
    project.write(
        "models/m.sql",
        format!(
            "-- why\n{{# and how #}}\n{};",
            MODEL
                .replace("select id,", "SELECT\n  ID /* key */ ,")
                .replace("id >", "id >=")
        ),
    );
    project.write("models/feed.sql", format!("{FEED} -- all"));
    assert!(!warns(&project, &[]));
}

#[test]
fn a_change_anywhere_upstream_warns_until_the_table_is_rebuilt_or_repaired() {
    let project = project();
    for (file, changed, mend) in [
        (
            "models/m.sql",
            MODEL.replace("id, {{", "id, 1 + {{"),
            &["run", "--full-refresh"][..],
        ),
        (
            "models/feed.sql",
            format!("{FEED} where v > 0"),
            &["audit", "--repair"],
        ),
        (
            "macros/taxed.sql",
            MACRO.replace('*', "+"),
            &["audit", "--repair"],
        ),
    ] {
        project.write(file, changed);
        assert!(
            warns(&project, &["--vars", "after: 9"]) && warns(&project, &[]),
            "{file}"
        );
        project.ok(mend);
        assert!(!warns(&project, &[]), "{file}");
    }
    // Going back is enough only if no row was written in between.
    assert!(warns(&project, &["--vars", "{rate: 3, after: 9}"]) && !warns(&project, &[]));
    assert!(warns(&project, &["--vars", "rate: 3"]) && warns(&project, &["--vars", "after: 9"]));
}

#[test]
fn the_answers_to_a_templates_queries_are_no_logic() {
    let model = "{{ config(materialized='incremental', unique_key='id') }}
        {% set most = run_query(\"select max(id) from 'a.csv'\").columns[0][0] if execute else 0 %}
        select {{ most }} as id, 1 as v";
    let project = TestProject::new(&[("models/m.sql", model), ("a.csv", "id\n1\n")]);
    project.ok(&["run"]);
    project.write("a.csv", "id\n2\n");
    assert!(!project.ok(&["run"]).stderr.contains("logic"));
    project.write("models/m.sql", model.replace("1 as v", "2 as v"));
    project.ok(&["run"]).says(&["logic has changed"]);
}
