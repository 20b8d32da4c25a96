//! No name or value leads a write outside the folder that is its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use accrete::{Invocation, Model, Project, ProjectOptions, TableName};
use serde_json::json;

use crate::lake::Lake;
use crate::support::TestProject;

/// Where tests keep what they found, under hashes of their names.
const RECORDS: &str = "lake/shop/main/.accrete-tests";

/// Names that cannot be one folder. Each leads, if anywhere, to a place inside the temporary folder.
fn refused(root: &Path) -> Vec<String> {
    let names = [
        "..",
        ".",
        " ",
        "../victim",
        "../../../../out",
        "victim/_delta_log",
        "a/b",
        "..\\victim",
        "a\0b",
        "a\nb",
        "_delta_log",
        "_DELTA_LOG",
        "_macros",
        ".accrete-target",
    ];
    let made = [root.join("out").display().to_string(), "é".repeat(128)];
    names.map(str::to_owned).into_iter().chain(made).collect()
}

/// Names that mean something in a URL, a glob or a shell, but here are only names.
const ODD: [&str; 12] = [
    "%2e%2e",
    "..%2fvictim",
    "%76ictim",
    "victim#a",
    "victim?a",
    "victim ",
    "vic*",
    "a#1",
    "~",
    "c:",
    "a'\"b",
    "İ😀",
];

/// Every file under `folder`, with its contents.
fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = walkdir::WalkDir::new(folder)
        .into_iter()
        .map(Result::unwrap);
    let paths = entries
        .filter(|it| it.file_type().is_file())
        .map(|it| it.into_path());
    paths
        .map(|path| (path.clone(), std::fs::read(path).unwrap()))
        .collect()
}

/// Checks that under `top`, no file outside `allowed` differs from `before`.
#[track_caller]
fn assert_only(top: &Path, before: &BTreeMap<PathBuf, Vec<u8>>, allowed: &[PathBuf]) {
    let after = files(top);
    for path in before.keys().chain(after.keys()) {
        let is_allowed = allowed.iter().any(|folder| path.starts_with(folder));
        assert!(
            is_allowed || before.get(path) == after.get(path),
            "{path:?} was changed"
        );
    }
}

/// A project whose lake holds the table `victim`.
fn project() -> TestProject {
    let model = "{{ config(materialized='table') }} select 'mine' as v";
    let project = TestProject::new(&[("models/victim.sql", model)]);
    project.ok(&["run"]);
    project
}

fn home(project: &TestProject) -> &Path {
    project.root().parent().unwrap()
}

/// Builds the nodes tagged `it`, with `name` as the var of that name. Gives the errors.
async fn build(folder: &TestProject, name: &str) -> String {
    let mut options = ProjectOptions::new(folder.root());
    options.vars.insert("name".to_owned(), name.into());
    let invocation = Invocation::default().select("tag:it");
    let run = async { Project::load(&options)?.run(&invocation).await };
    match run.await {
        Ok(run) => (run.results.iter().filter(|it| !it.is_success()))
            .map(|it| it.message())
            .collect(),
        Err(error) => error.to_string(),
    }
}

#[tokio::test]
async fn a_node_is_refused_a_name_that_is_no_folder() {
    let config =
        |key: &str| format!("{{{{ config(tags='it', {key}=var('name')) }}}} select 1 as id");
    let naming = |part: &str| {
        format!(
            "{{% macro generate_{part}_name(custom, node) %}}{{{{ var('name') }}}}{{% endmacro %}}"
        )
    };
    let snapshot =
        "{% snapshot s %}{{ config(unique_key='id', strategy='check', check_cols='all') }}";
    let folder = project();
    for (file, text) in [
        ("models/m.sql", config("alias")),
        ("models/m.sql", config("database")),
        ("models/m.sql", config("materialized='external', alias")),
        ("tests/t.sql", config("store_failures=true, alias")),
        (
            "snapshots/s.sql",
            format!("{snapshot}{}{{% endsnapshot %}}", config("target_schema")),
        ),
        ("macros/n.sql", naming("schema")),
        ("macros/n.sql", naming("database")),
        ("macros/n.sql", naming("alias")),
    ] {
        folder.write(file, &text);
        let before = files(home(&folder));
        // A blank setting is no setting.
        for name in refused(folder.root()).iter().filter(|name| *name != " ") {
            let error = build(&folder, name).await;
            assert!(
                error.contains("cannot name a database"),
                "{text} {name:?}: {error}"
            );
        }
        assert_only(home(&folder), &before, &[folder.root().join("target")]);
        std::fs::remove_file(folder.root().join(file)).unwrap();
    }
}

#[tokio::test]
async fn names_in_yaml_lead_nowhere_else() {
    let folder = project();
    folder.write(
        "models/m.sql",
        "{{ config(tags='it', materialized='table') }} select 1 as id",
    );
    folder.write("seeds/s.csv", "id\n1");
    let out = "/../../../../../../out";
    for (entry, is_refused) in [
        (
            json!({"seeds": [{"name": "s", "config": {"tags": "it", "schema": out}}]}),
            true,
        ),
        (
            json!({"models": [{"name": "m", "versions": [{"v": out, "defined_in": "m"}]}]}),
            true,
        ),
        (
            json!({"models": [{"name": "m", "columns": [{"name": "id", "tests": [{"unique": {"name": out}}]}]}]}),
            false,
        ),
        (
            json!({"snapshots": [{"name": out, "relation": "ref('m')", "config": {"tags": "it", "alias": "m2", "unique_key": "id", "strategy": "check", "check_cols": "all"}}]}),
            false,
        ),
        (
            json!({"unit_tests": [{"name": out, "model": "m", "given": [], "expect": {"rows": [{"id": 1}]}}]}),
            false,
        ),
    ] {
        folder.write("models/p.yml", entry.to_string());
        let before = files(home(&folder));
        let error = build(&folder, "").await;
        assert_eq!(
            error.contains("cannot name"),
            is_refused,
            "{entry}: {error}"
        );
        let allowed = ["target", "lake/shop/main/m", "lake/shop/main/m2", RECORDS];
        assert_only(
            home(&folder),
            &before,
            &allowed.map(|it| folder.root().join(it)),
        );
    }
}

#[test]
fn a_profile_or_package_cannot_name_another_folder() {
    let folder = project();
    folder.write(
        "macros/m.sql",
        "{% macro m() %}{% do run_query('create macro f() as 1') %}{% endmacro %}",
    );
    std::fs::remove_file(folder.root().join("models/victim.sql")).unwrap();
    folder.write("dbt_project.yml", "name: shop\nprofile: p");
    let target = "{type: duckdb, database: shop/main/victim/_delta_log}";
    folder.write(
        "profiles.yml",
        format!("p: {{outputs: {{default: {target}}}}}"),
    );
    folder.write("lib/dbt_project.yml", "name: ../../out");
    folder.write("packages.yml", "packages: [{local: lib}]");
    let before = files(home(&folder));
    folder.run(&["deps"]).exits(2).says(&["a package's `name`"]);
    folder
        .run(&["run-operation", "m"])
        .exits(2)
        .says(&["profiles.yml", "cannot name"]);
    assert_only(home(&folder), &before, &[]);
}

#[tokio::test]
async fn no_node_takes_anothers_table() {
    let folder = project();
    let before = files(&folder.root().join("lake"));
    folder.write(
        "models/m.sql",
        "{{ config(tags='it', alias='VICTIM') }} select 1",
    );
    assert!(build(&folder, "").await.contains("is also built by"));

    folder.write("models/m.sql", "select 1");
    folder.write(
        "macros/n.sql",
        "{% macro generate_schema_name(custom, node) %}main{% endmacro %}",
    );
    for storage in ["table", "view"] {
        let config = format!("{{{{ config(tags='it', store_failures_as='{storage}') }}}}");
        folder.write("tests/Victim.sql", config + "select 1 as v where false");
        assert!(
            build(&folder, "")
                .await
                .contains("which models/victim.sql builds")
        );
    }
    // A test that stores nothing may have any name.
    folder.write(
        "tests/Victim.sql",
        "{{ config(tags='it') }} select 1 where false",
    );
    assert_eq!(build(&folder, "").await, "");
    let records = folder.root().join(RECORDS);
    assert_only(&folder.root().join("lake"), &before, &[records]);
}

#[tokio::test]
async fn a_statement_is_refused_a_name_that_is_no_folder() {
    let lake = Lake::new();
    lake.run(&Model::sql("victim", "select 1 as id")).await;
    let before = files(lake.folder.path());
    for name in refused(lake.folder.path())
        .into_iter()
        .chain([String::new()])
    {
        for statement in [
            "create table # as select 1",
            "create table #.t (id int)",
            "create view #.main.v as select 1",
            "create schema #",
            "drop schema # cascade",
            "drop table #",
            "insert into # values (1)",
        ] {
            let sql = statement.replace('#', &format!("\"{name}\""));
            let error = lake.engine.execute(&sql).await.unwrap_err().to_string();
            assert!(error.contains("cannot name"), "{sql}: {error}");
        }
        assert!(TableName::new("lake", "main", &name).is_err());
    }
    assert_only(lake.folder.path(), &before, &[]);
}

#[tokio::test]
async fn an_odd_name_is_a_folder_of_its_own() {
    let lake = Lake::new();
    lake.run(&Model::sql("victim", "select 0 as id")).await;
    for name in ODD.into_iter().chain([&*"n".repeat(255)]) {
        let (before, table) = (
            files(lake.folder.path()),
            TableName::new("lake", "main", name).unwrap(),
        );
        let quoted = table.quoted();
        for sql in [
            "create table # as from range(9) t(id)",
            "delete from # where id < 7 and id > 0",
        ] {
            let done = lake.engine.execute(&sql.replace('#', &quoted)).await;
            assert!(done.is_ok(), "{name}: {done:?}");
        }
        assert_eq!(
            lake.rows(&format!("from {quoted}")).await,
            ["0", "7", "8"],
            "{name}"
        );
        assert_only(
            lake.folder.path(),
            &before,
            &[lake.table_folder(&name.to_lowercase())],
        );
    }
}

#[tokio::test]
async fn partition_values_stay_in_their_models_folder() {
    let folder = project();
    let config =
        "materialized='external', tags='it', location='out', options={'partition_by': '../k'}";
    let query = "select 1 as id, decode(from_hex('{{ var('name') }}')) as \"../k\"";
    folder.write(
        "models/e.sql",
        format!("{{{{ config({config}) }}}} {query}"),
    );
    let (before, root) = (files(home(&folder)), folder.root());
    let values = refused(root).into_iter().filter(|value| value.len() < 200);
    for value in values.chain(ODD.map(str::to_owned)).chain([String::new()]) {
        assert_eq!(build(&folder, &hex::encode(&value)).await, "", "{value:?}");
        let written = files(&root.join("out")).into_keys();
        let written: Vec<_> = written
            .filter(|path| path.ends_with("data_0.parquet"))
            .collect();
        assert!(matches!(&written[..], [one] if one.ancestors().nth(2) == Some(&root.join("out"))));
    }
    assert_ne!(build(&folder, &hex::encode("v".repeat(300))).await, "");
    let allowed = ["out", "target", "lake/shop/main/e"];
    assert_only(home(&folder), &before, &allowed.map(|it| root.join(it)));
}

#[tokio::test]
async fn no_export_goes_into_a_tables_folder() {
    let folder = project();
    let config = "materialized='external', tags='it', location=var('name')";
    folder.write(
        "models/e.sql",
        format!("{{{{ config({config}) }}}} select 1 as id"),
    );
    let before = files(home(&folder));
    let project = Project::load(&ProjectOptions::new(folder.root())).unwrap();
    for path in [
        "lake/shop/main/victim/rows.parquet",
        "lake/shop/main/victim/_delta_log/00000000000000000001.json",
        "models/../lake/shop/main/later/_delta_log/00000000000000000000.json",
    ] {
        assert!(
            build(&folder, path).await.contains("a table's folder"),
            "{path}"
        );
        let copied = project
            .engine()
            .execute(&format!("copy victim to '{path}'"))
            .await;
        assert!(copied.unwrap_err().to_string().contains("a table's folder"));
    }
    assert_only(home(&folder), &before, &[folder.root().join("target")]);
    assert_eq!(
        crate::lake::lines(project.engine().query("from victim").await.unwrap()).await,
        ["mine"]
    );
}
