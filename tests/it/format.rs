//! Lakes that earlier releases wrote open whole, and those of later ones are refused.

use std::fs;
use std::path::Path;

use accrete::Model;
use serde_json::{Value, json};

use crate::lake::Lake;
use crate::support::TestProject;

/// A copy of a project under `tests/lakes`, with the lake that it wrote.
fn copy_of(name: &str) -> TestProject {
    let original = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/lakes/{name}"));
    let project = TestProject::new(&[]);
    for file in walkdir::WalkDir::new(&original) {
        let file = file.unwrap().into_path();
        if file.is_file() {
            let name = file.strip_prefix(&original).unwrap().to_str().unwrap();
            project.write(name, fs::read(&file).unwrap());
        }
    }
    project
}

#[test]
fn a_lake_of_format_1_gives_the_answers_that_it_gave() {
    let project = copy_of("format-1");
    let answers: Vec<Value> = serde_json::from_str(&project.read("answers.json")).unwrap();
    assert!(answers.len() > 10);
    for answer in answers {
        let args = answer["args"].as_array().unwrap();
        let args: Vec<_> = args.iter().map(|arg| arg.as_str().unwrap()).collect();
        let rows: Vec<Value> = serde_json::from_str(&project.ok(&args).stdout).unwrap();
        let expected = answer["rows"].as_array().unwrap();
        assert_eq!(rows.len(), expected.len(), "{args:?}");
        // Later releases may add columns to `history`.
        for (row, expected) in rows.iter().zip(expected) {
            for (name, value) in expected.as_object().unwrap() {
                assert_eq!(&row[name], value, "{name} in {args:?}");
            }
        }
    }
}

#[test]
fn a_lake_of_format_1_is_built_on() {
    let project = copy_of("format-1");
    let figure = |model: &str, name: &str| project.result(model)["adapter_response"][name].clone();
    let ran = project.ok(&["build", "--vars", "{step: 5}"]);
    assert!(!ran.stderr.contains("did not build"), "{}", ran.stderr);
    assert_eq!(figure("keyed", "rows_updated"), json!(21));
    assert_eq!(figure("versions", "rows_updated"), json!(1));
    // The state says that the years up to 2022 are finished, though 2021 has no rows.
    let batches = &project.result("yearly")["batch_results"]["successful"];
    assert!(batches[0][0].as_str().unwrap().starts_with("2023-01-01"));
    assert_eq!(project.rows("select count(*) from tried"), json!([[2100]]));
    project.ok(&["restore", "keyed", "--to", "3"]);
    project.ok(&["vacuum", "--retain", "0s"]);
    assert_eq!(project.rows("select count(id) from keyed"), json!([[2100]]));
    let indexes = fs::read_dir(project.root().join("lake/kept/main/keyed/_accrete/keys"));
    assert_eq!(
        indexes.into_iter().flatten().count(),
        0,
        "a file's own index stays"
    );

    project.write(
        "profiles.yml",
        project
            .read("profiles.yml")
            .replace("kept.duckdb", "other/kept.duckdb"),
    );
    project.run(&["run"]).exits(2).says(&[".accrete-target"]);
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let lake = Lake::new();
    let model = Model::sql("t", "select 1 as id");
    lake.run(&model).await;
    crate::other_tools::set_property(&lake, "accrete.format", "2");
    let vacuum = lake.engine.vacuum("t", Default::default()).await;
    let query = lake.engine.query("from t").await;
    for message in [
        lake.refusal(&model).await,
        vacuum.unwrap_err().to_string(),
        query.unwrap_err().to_string(),
    ] {
        assert!(message.contains("a newer version of accrete"), "{message}");
    }
}
