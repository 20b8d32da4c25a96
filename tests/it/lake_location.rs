//! Where the lake lies when only the profile's `path` says anything.

use serde_json::json;

use crate::support::{Ran, TestProject};

const APPENDS: &str = "{{ config(materialized='incremental') }} select 1 as id";

fn profile(outputs: &str) -> String {
    format!("p: {{target: dev, outputs: {{{outputs}}}}}")
}

fn project(path: &str) -> TestProject {
    TestProject::new(&[
        ("dbt_project.yml", "name: shop\nprofile: p"),
        (
            "profiles.yml",
            &profile(&format!("dev: {{type: duckdb, path: '{path}'}}")),
        ),
        ("models/m.sql", APPENDS),
    ])
}

fn has_table(project: &TestProject, lake: &str) -> bool {
    project
        .root()
        .join(lake)
        .join("shop/main/m/_delta_log")
        .is_dir()
}

#[test]
fn the_lake_lies_beside_a_database_file_that_lasts() {
    for (path, lake) in [
        ("shop.duckdb", "lake"),
        ("data/shop.duckdb", "data/lake"),
        ("../db/shop.duckdb", "../db/lake"),
        ("~/db/shop.duckdb", "../db/lake"),
        ("ducklake:sqlite:../db/shop.sqlite", "../db/lake"),
        ("target/shop.duckdb", "lake"),
        ("md:shop", "lake"),
        ("s3://bucket/db/shop.duckdb", "lake"),
    ] {
        let project = project(path);
        project.ok(&["run"]);
        project.ok(&["clean"]);
        assert!(has_table(&project, lake), "{path}");
    }
}

#[test]
fn copies_of_a_project_share_the_tables_of_one_database() {
    let project = project("shop.duckdb");
    project.ok(&["run"]);
    let outside = project.root().parent().unwrap();
    project.write(
        "../conf/profiles.yml",
        profile("dev: {type: duckdb, path: 'my shop/shop.duckdb'}"),
    );
    for task in ["task1", "task2"] {
        project.write(
            &format!("../{task}/dbt_project.yml"),
            "name: shop\nprofile: p",
        );
        project.write(&format!("../{task}/models/m.sql"), APPENDS);
        // As in dbt-duckdb, the path starts at the current folder.
        let mut command =
            project.command(&["run", "--project-dir", task, "--profiles-dir", "conf"]);
        Ran::of(command.current_dir(outside)).exits(0);
        std::fs::remove_dir_all(outside.join(task)).unwrap();
    }
    assert_eq!(project.rows("select count(*) from m"), json!([[3]]));
}

#[cfg(unix)]
#[test]
fn a_link_to_the_database_is_followed() {
    let project = project("shop.duckdb");
    project.write("../db/shop.duckdb", "");
    std::os::unix::fs::symlink("../db/shop.duckdb", project.root().join("shop.duckdb")).unwrap();
    project.ok(&["run"]);
    assert!(has_table(&project, "../db/lake"));
}

#[test]
fn a_lake_in_the_project_stays_in_use_for_the_target_that_wrote_it() {
    let project = project("");
    let outputs =
        "dev: {type: duckdb, path: ../a/shop.duckdb}, prod: {type: duckdb, path: ../b/shop.duckdb}";
    project.write("profiles.yml", profile(outputs));
    project.ok(&["run", "--lake", "lake"]);
    project.ok(&["run"]);
    project.ok(&["run", "-t", "prod"]);
    assert_eq!(project.rows("select count(*) from m"), json!([[2]]));
    assert!(has_table(&project, "../b/lake") && !has_table(&project, "../a/lake"));

    // A changed path must not quietly leave that history behind.
    project.write(
        "profiles.yml",
        profile("dev: {type: duckdb, path: ../c/shop.duckdb}"),
    );
    project.run(&["run"]).exits(2).says(&["has only moved"]);
}

#[test]
fn a_file_of_the_same_name_elsewhere_is_another_database() {
    let project = project("../db/shop.duckdb");
    project.ok(&["run"]);
    project.write(
        "profiles.yml",
        profile("dev: {type: duckdb, path: shop.duckdb}"),
    );
    project
        .run(&["run", "--lake", "../db/lake"])
        .exits(2)
        .says(&["holds the tables of"]);
}
