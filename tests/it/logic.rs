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

/// Whether a model with these settings and `query` warns when `x` goes from the first value to the second.
fn warns_of(settings: &str, query: &str, values: [&str; 2]) -> bool {
    let model = format!("{{{{ config(materialized='incremental', {settings}) }}}} {query}");
    let project = TestProject::new(&[
        ("models/m.sql", &model.replace("$x", "{{ var('x') }}")),
        ("models/src.sql", "from 'in/*.csv'"),
        (
            "models/of_day.sql",
            "from 'in/*.csv' where day::text = '{{ var('x') }}'",
        ),
        ("in/2024-01-01.csv", "id,day,kind,v\n1,2024-01-01,a,1\n"),
        ("in/2024-01-02.csv", "id,day,kind,v\n2,2024-01-02,b,2\n"),
    ]);
    let logs = values.map(|it| project.ok(&["run", "-s", "+m", "--vars", &format!("x: {it}")]));
    logs[1].stderr.contains("logic has changed")
}

const DAYS: [&str; 2] = ["2024-01-01", "2024-01-02"];
const BY_ID: &str = "unique_key='id'";

#[test]
fn a_var_that_chooses_rows_is_no_logic() {
    for (settings, query, values) in [
        (BY_ID, "from src where day = '$x'", DAYS),
        (BY_ID, "from src where day >= '$x' and v > 0", DAYS),
        (BY_ID, "from {{ ref('of_day') }}", DAYS),
        (BY_ID, "from 'in/$x.csv'", DAYS),
        (BY_ID, "from read_csv('in/$x.csv', header = true)", DAYS),
        (BY_ID, "from src where id = $x", ["1", "2"]),
        (
            BY_ID,
            "from src where kind in ('{{ var('x') | join(\"', '\") }}')",
            ["[a]", "[a, b, c]"],
        ),
        (
            BY_ID,
            "from src {% if var('x', none) %} where day = '$x' {% endif %}",
            ["null", "2024-01-02"],
        ),
        (
            BY_ID,
            "from src where day = '{{ modules.datetime.datetime.strptime(var('x') | string, '%Y%m%d').date() }}'",
            ["20240101", "20240102"],
        ),
        (
            BY_ID,
            "select *, date '$x' as loaded_for from src where day >= '$x' and day < date '$x' + 1",
            DAYS,
        ),
        (
            BY_ID,
            "from (select *, row_number() over (partition by id order by v) as n from src where day >= '$x') where n = 1",
            DAYS,
        ),
        (
            BY_ID,
            "with run as (select date '$x' as wanted) select src.* from src, run where day = wanted",
            DAYS,
        ),
        (
            BY_ID,
            "with a as (from src where day >= '$x'), b as (from src where day >= '$x') select a.*, b.v as w from a left join b using (id)",
            DAYS,
        ),
        (
            "unique_key='d'",
            "with new as (from src where day >= '$x') select day as d, sum(v) as v from new group by 1",
            DAYS,
        ),
        (
            "incremental_strategy='append'",
            "select '$x' as d, count(*) as n from src where day = '$x'",
            DAYS,
        ),
        (
            "incremental_strategy='insert_overwrite', partition_by='as_of'",
            "select date '$x' as as_of, * from src",
            DAYS,
        ),
    ] {
        assert!(!warns_of(settings, query, values), "{query}");
    }
}

#[test]
fn a_var_that_changes_columns_or_values_is_logic() {
    let (numbers, kinds) = (["1", "2"], ["a", "b"]);
    for (query, values) in [
        ("select id, v * $x as v from src", numbers),
        ("select id, v - $x as v from src where v >= $x", numbers),
        (
            "select id, date '$x' - day as age from src where day <= '$x'",
            DAYS,
        ),
        ("select id, '$x' as label from src", kinds),
        (
            "select id {% if var('x') == 'b' %}, v {% endif %} from src where kind = '$x'",
            kinds,
        ),
        (
            "select id, sum(v) as v from src where kind = '$x' group by id",
            kinds,
        ),
        (
            "select id, sum(v) as v from src where day >= '$x' group by all",
            DAYS,
        ),
        (
            "select id, count(*) as n from {{ ref('of_day') }} group by 1",
            DAYS,
        ),
        (
            "select id, sum(v) over (order by day) as v from src where day >= '$x'",
            DAYS,
        ),
        (
            "select a.id, b.v from src a left join (from src where day = '$x') b using (id)",
            DAYS,
        ),
        (
            "select a.id, b.v from src a join src b on b.v > 0 and b.kind = '$x'",
            kinds,
        ),
        (
            "select id, (select max(v) from src where day <= '$x') as v from src",
            DAYS,
        ),
    ] {
        assert!(warns_of(BY_ID, query, values), "{query}");
    }
}

#[test]
fn a_model_that_is_run_by_day_is_told_what_a_full_refresh_would_lose() {
    let model = "{{ config(materialized='incremental', unique_key='id') }}
        select id, v * {{ var('rate', 1) }} as v from 'in.csv' where day = '{{ env_var('DAY') }}'";
    let rows = "id,day,v\n1,2024-01-01,1\n2,2024-01-02,1\n";
    let mut project = TestProject::new(&[("models/m.sql", model), ("in.csv", rows)]);
    for day in DAYS {
        project.set_env("DAY", day);
        project.ok(&["run", "--warn-error"]);
    }
    for day in DAYS {
        project.set_env("DAY", day);
        (project.ok(&["run", "--vars", "rate: 2"])).says(&[
            "logic has changed",
            "would keep only the rows chosen by the environment variable DAY",
        ]);
    }
    project.run(&["audit", "--repair", "--vars", "rate: 2"]);
    project.ok(&["run", "--warn-error", "--vars", "rate: 2"]);
    let stored = project.rows("from m order by id");
    assert_eq!(stored, serde_json::json!([[1, 2], [2, 2]]));
}
