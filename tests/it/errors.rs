//! Errors and warnings that a caller can match.

use std::error::Error as _;

use accrete::datafusion::error::DataFusionError;
use accrete::strategy::{Append, Auto, Merge};
use accrete::{Command, Engine, Error, Invocation, Model, Project, ProjectOptions, Warning};

use crate::lake::Lake;
use crate::support::TestProject;

/// Whether `error` is a constraint that a row breaks with `value` in `column`.
pub fn is_constraint(error: &Error, column: &str, value: &str) -> bool {
    matches!(error.find_root(), Error::Constraint { row, .. } if pairs(row) == [(column, value)])
}

fn pairs(row: &[(String, String)]) -> Vec<(&str, &str)> {
    row.iter().map(|it| (&*it.0, &*it.1)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_key_is_given_with_its_table() {
    let lake = Lake::new();
    let model = |ids| {
        Model::sql("t", format!("select unnest({ids}::int[]) as id")).incremental(Merge::new("id"))
    };
    lake.run(&model("[1]")).await;
    let error = lake.error(&model("[2, 7, 7]")).await;
    let Error::DuplicateKey { table, key, .. } = &error else {
        panic!("{error}");
    };
    assert_eq!((&**table, pairs(key)), ("lake.main.t", vec![("id", "7")]));

    let error = lake.error(&model("[null, null]")).await;
    assert!(
        matches!(&error, Error::NullKey { table, columns, .. } if table == "lake.main.t" && columns == &["id"]),
        "{error}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_broken_constraint_is_given_with_a_row() {
    let lake = Lake::new();
    (lake.execute("create table t (id int primary key, v int not null)")).await;
    for (rows, rule, values) in [
        ("(1, 1), (1, 2)", "the unique key", ("id", "1")),
        ("(1, null)", "not null", ("v", "NULL")),
    ] {
        let insert = format!("insert into t values {rows}");
        let error = lake.engine.execute(&insert).await.unwrap_err();
        let Error::Constraint {
            constraint, row, ..
        } = error.find_root()
        else {
            panic!("{error}");
        };
        assert_eq!((&**constraint, pairs(row)), (rule, vec![values]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn lost_history_is_counted_and_the_way_out_suits_its_reader() {
    let lake = Lake::new();
    (lake.execute(
        "copy (select 1 as id) to 'in/a.parquet'; copy (select 2 as id) to 'in/b.parquet'",
    ))
    .await;
    let model = Model::sql("t", "from 'in/*.parquet'").incremental(Auto);
    lake.run(&model).await;
    std::fs::remove_file(lake.folder.path().join("in/a.parquet")).unwrap();
    let error = lake.error(&model).await;
    assert!(
        matches!(&error, Error::HistoryLoss { rows: Some(1), files, .. } if files == &["in/a.parquet"]),
        "{error}"
    );
    assert!((error.to_string()).contains("run with RunOptions::allow_deletes"));
    assert!(Project::reword(&error).contains("run with --allow-deletes"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_querys_error_has_its_source_unless_that_holds_a_secret() {
    let lake = Lake::new();
    let error = lake.error(&Model::sql("t", "select nothing")).await;
    assert!(matches!(error, Error::Query(_)), "{error}");
    assert!(error.source().unwrap().is::<DataFusionError>());

    let model = Model::sql("t", "select error('none://me:' || 'hunter2@db')");
    let error = lake.error(&model).await;
    assert!(matches!(error, Error::Query(_)) && error.source().is_none());
    assert!(!format!("{error} {error:?}").contains("hunter2"));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_not_implemented_and_what_is_a_fault_are_told_apart() {
    let lake = Lake::new();
    for error in [
        Engine::open("none://nowhere/lake").unwrap_err(),
        lake.error(&Model::sql("t", "select 1::money")).await,
        lake.error(&Model::sql("t", "from range(3) using sample 1"))
            .await,
        lake.engine.execute("attach 'other.db'").await.unwrap_err(),
    ] {
        assert!(
            matches!(error.find_root(), Error::Unsupported { .. }),
            "{error}"
        );
    }
    let error = Error::from(DataFusionError::Internal("a fault".into()).context("a rule"));
    assert!(matches!(error, Error::Internal { .. }) && error.source().is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_warning_has_its_facts_and_shows_no_secret() {
    let lake = Lake::new();
    let model = |query| Model::sql("t", query).incremental(Append);
    lake.run(&model("select 1 as a")).await;
    let warnings = lake.run(&model("select 2 as a, 3 as b")).await.warnings;
    let ignored = Warning::NewColumnsIgnored(vec!["b".into()]);
    assert!(warnings.contains(&ignored), "{warnings:?}");

    let own = Warning::from("cannot reach none://me:hunter2@db");
    let json = serde_json::to_string(&own).unwrap();
    assert!(!format!("{own} {own:?} {json}").contains("hunter2"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_nodes_result_has_the_error_beside_its_message() {
    let insert = "{% do run_query('create table kept (id int not null); insert into kept values (null)') %} select 1 as id";
    let files = TestProject::new(&[
        (
            "models/twice.sql",
            "{{ config(materialized='incremental', unique_key='id') }} select unnest([4, 4]) as id",
        ),
        (
            "models/tested.sql",
            "{{ config(materialized='table', publish='after_tests') }} select unnest([4, 4]) as id",
        ),
        (
            "models/tests.yml",
            "models: [{name: tested, columns: [{name: id, data_tests: [unique]}]}]",
        ),
        ("models/template.sql", insert),
    ]);
    let project = Project::load(&ProjectOptions::new(files.root())).unwrap();
    let invocation = Invocation {
        command: Command::Run,
        ..Invocation::default()
    };
    let run = project.run(&invocation).await.unwrap();
    let error = |name| run.get(name).unwrap().error.as_ref().unwrap().find_root();
    assert!(matches!(error("twice"), Error::DuplicateKey { .. }));
    assert!(matches!(error("template"), Error::Constraint { .. }));
    assert!(
        matches!(error("tested"), Error::TestsFailed { tests, .. } if tests == &[("unique_tested_id".to_owned(), 1)])
    );
}
