//! Plants secrets, runs commands, and searches all that they print and write.
//!
//! Every secret holds [`MARK`]. No lake or source here is on a store, so none is ever sent anywhere.

use crate::support::{Ran, TestProject};

const MARK: &str = "hunter2";
const SECRET: &str = "{{ env_var('DBT_ENV_SECRET_A') }}";

/// A project whose profile has the one `target`, given as the inside of a mapping.
fn project(target: &str) -> TestProject {
    let mut project = TestProject::new(&[
        ("dbt_project.yml", "name: shop\nprofile: p"),
        (
            "models/m.sql",
            "{{ config(materialized='table') }} select $${{ target }}$$ as t",
        ),
    ]);
    project.write(
        "profiles.yml",
        format!("p:\n  outputs:\n    default: {{{target}}}"),
    );
    project.set_env("DBT_ENV_SECRET_A", "env-hunter2");
    project
}

fn has_mark(bytes: &[u8]) -> bool {
    (bytes.windows(MARK.len())).any(|it| it.eq_ignore_ascii_case(MARK.as_bytes()))
}

/// Runs a command, and searches its output and every file's name and contents.
#[track_caller]
fn run(project: &TestProject, args: &[&str]) -> Ran {
    let ran = project.run(args);
    assert!(
        !has_mark(format!("{ran:?}").as_bytes()),
        "{args:?}: {ran:?}"
    );
    for entry in walkdir::WalkDir::new(project.root().parent().unwrap()) {
        let path = entry.unwrap().into_path();
        let is_planted = path.ends_with("profiles.yml") || path.ends_with("packages.yml");
        let contents = std::fs::read(&path).unwrap_or_default();
        let is_marked = has_mark(path.as_os_str().as_encoded_bytes()) || has_mark(&contents);
        assert!(is_planted || !is_marked, "{args:?}: {path:?}");
    }
    ran
}

#[test]
fn no_command_shows_or_stores_a_secret_of_the_profile() {
    let project = project(&format!(
        "type: duckdb, path: 'md:shop?motherduck_token=hunter2', password: hunter2, token: hunter2, \
         user: \"{SECRET}\", host: \"{SECRET}\", keyfile_json: {{private_key: hunter2}}, \
         settings: {{s3_access_key_id: hunter2, s3_secret_access_key: hunter2}}, \
         secrets: [{{type: s3, key_id: hunter2, secret: \"{SECRET}\"}}], \
         attach: [{{path: 'postgres://me:hunter2@db/other', type: postgres}}]"
    ));
    let everything = "{{ [target, target.password, target.settings, target.secrets, invocation_args_dict, flags] }}";
    let shows = format!("{{% set all %}}{everything}{{% endset %}}{{{{ log(all, true) }}}}");
    let statements = "create or replace view stored as select $$' ~ all ~ '$$ as t; create or replace macro f() as $$' ~ all ~ '$$";
    for (path, text) in [
        ("models/v.sql", format!("{shows} select $${{{{ all }}}}$$ as t")),
        ("models/bad.sql", format!("select nope, $${everything}$$")),
        ("models/raised.sql", "{{ exceptions.raise_compiler_error(target) if execute }}".to_owned()),
        ("macros/op.sql", format!("{{% macro op() %}}{shows}{{% do run_query('{statements}') %}}{{% endmacro %}}")),
        ("seeds/s.csv", "id\n1".to_owned()),
        ("tests/t.sql", "{{ config(store_failures=true) }} from {{ ref('m') }}".to_owned()),
        (
            "models/p.yml",
            "sources: [{name: raw, loaded_at_field: at, freshness: {warn_after: {count: 1, period: day}}, tables: [{name: gone}]}]".to_owned(),
        ),
    ] {
        project.write(path, text);
    }
    let vars = "{api_token: hunter2, note: env-hunter2}";
    for (args, code) in [
        (&["build", "--vars", vars][..], 1),
        (
            &[
                "retry",
                "--vars",
                vars,
                "--log-format",
                "json",
                "--log-level",
                "debug",
            ],
            1,
        ),
        (&["run-operation", "op"], 0),
        (&["source", "freshness"], 1),
        (&["compile", "-s", "v"], 0),
        (&["show", "-s", "v", "--output", "json"], 0),
        (
            &["query", "from m, stored, (select f())", "--output", "csv"],
            0,
        ),
        (&["optimize", "-s", "m"], 0),
        (&["ls", "--output", "json"], 0),
        (&["parse"], 0),
        (&["debug"], 0),
        (&["deps"], 0),
        (&["run", "--target", "other"], 2),
        (&["clean"], 0),
    ] {
        run(&project, args).exits(code);
    }
}

#[test]
fn a_broken_profile_is_not_quoted() {
    for password in [
        "*hunter2",
        "!hunter2 x",
        "!!hunter2 x",
        "!!int hunter2",
        "!!binary hunter2!",
        "@hunter2",
        "'hunter2",
        "\"\\hunter2\"",
        "{{ hunter2 }}x",
        "[hunter2",
        "a: hunter2: b",
        "!hunter2!a b",
        "|hunter2",
        "x\n      <<: hunter2",
        "x\n\thunter2: 1",
        "x\n      threads: hunter2",
        "x\n      schema: [hunter2]",
        "x\n      host: '{{ hunter2'",
    ] {
        let project = project("");
        let target = format!("    default:\n      type: duckdb\n      password: {password}\n");
        project.write("profiles.yml", format!("p:\n  outputs:\n{target}"));
        let ran = run(&project, &["debug"]);
        // The parser passes over a tag that it does not know.
        if !password.starts_with('!') {
            ran.exits(2).says(&["profiles.yml"]);
        }
    }
}

#[test]
fn a_secret_cannot_become_a_name() {
    let changed = "{{ env_var('DBT_ENV_SECRET_A') | upper | replace('-', '_') }}";
    let cut = "{{ env_var('DBT_ENV_SECRET_A')[4:] }}";
    for setting in [
        format!("schema: \"{SECRET}\""),
        format!("database: \"{SECRET}\""),
        format!("lake: \"lake/{SECRET}\""),
        format!("external_root: \"{SECRET}\""),
        format!("path: \"{SECRET}.duckdb\""),
        format!("schema: \"{changed}\""),
        format!("schema: \"{cut}\""),
        "schema: \"{{ env_var('DBT_ENV_' ~ 'SECRET_A') }}\"".to_owned(),
        "path: 'postgres:host=db password=hunter2'".to_owned(),
        "path: 'ducklake:postgres:host=db password=hunter2'".to_owned(),
    ] {
        let project = project(&format!("type: duckdb, {setting}"));
        run(&project, &["run"]).exits(2).says(&["profiles.yml"]);
    }
}

#[test]
fn credentials_in_a_url_are_not_shown() {
    // The scheme is none that has a store, so nothing is contacted.
    for setting in [
        "lake: 'none://me:hunter2@bucket/lake'",
        "lake: 'none://bucket/lake?sig=hunter2'",
        "external_root: 'none://me:hunter2@bucket/out'",
        "host: 'none://me:hunter2@db', location: 'none://bucket/?token=hunter2'",
    ] {
        let project = project(&format!("type: duckdb, {setting}"));
        project.write(
            "models/e.sql",
            "{{ config(materialized='external') }} select 1 as id",
        );
        run(&project, &["debug"]);
        run(&project, &["run"]);
    }
}

#[test]
fn only_profiles_and_packages_may_read_a_secret() {
    for (file, text) in [
        ("models/m.sql", format!("select '{SECRET}'")),
        (
            "models/m.sql",
            format!("{{{{ config(post_hook=\"select '{SECRET}'\") }}}} select 1"),
        ),
        (
            "models/m.sql",
            format!("select '{{{{ render(\"{SECRET}\") }}}}'"),
        ),
        (
            "models/p.yml",
            format!("sources: [{{name: s, schema: \"{SECRET}\", tables: [{{name: t}}]}}]"),
        ),
        (
            "dbt_project.yml",
            format!("name: shop\nmodels: {{+schema: \"{SECRET}\"}}"),
        ),
        (
            "dbt_project.yml",
            format!("name: shop\non-run-start: \"select '{SECRET}'\""),
        ),
    ] {
        let project = project("type: duckdb");
        project.write(file, text);
        let ran = run(&project, &["build"]).says(&["only profiles.yml and packages.yml"]);
        assert_ne!(ran.code, Some(0));
    }
}

#[test]
fn a_secret_that_comes_another_way_is_masked_in_logs() {
    let mut project = project("type: duckdb");
    project.set_env("COPY", "env-hunter2");
    let logs = "{{ log(env_var('COPY'), true) }}{{ exceptions.warn(env_var('COPY')) }}";
    let fails = "{{ exceptions.raise_compiler_error(env_var('COPY')) }}";
    project.write(
        "macros/op.sql",
        format!("{{% macro op() %}}{logs}{fails}{{% endmacro %}}"),
    );
    project.write("models/m.sql", "{{ op() if execute }} select 1");
    for format in ["text", "json"] {
        run(&project, &["run", "--log-format", format])
            .exits(1)
            .says(&["*****"]);
        run(&project, &["run-operation", "op", "--log-format", format]).exits(1);
    }
}

#[test]
fn deps_shows_and_locks_no_secret() {
    for entry in [
        format!("local: \"{SECRET}\""),
        format!("git: \"./{SECRET}\""),
        format!("git: ./nowhere, revision: \"{SECRET}\""),
        format!("package: a/b, version: \"{SECRET}\""),
        "git: \"./{{ env_var('DBT_ENV_SECRET_A') | upper }}\", nope: 1".to_owned(),
        "git: *hunter2".to_owned(),
    ] {
        let project = project("type: duckdb");
        project.write("packages.yml", format!("packages: [{{{entry}}}]"));
        run(&project, &["deps"]).exits(2);
    }
}

#[test]
fn credentials_in_a_sources_url_reach_no_output_or_artifact() {
    let long = "x".repeat(130);
    for location in [
        "none://me:hunter2@bucket/a.csv".to_owned(),
        "none://me:a/hunter2+b@bucket/a.csv".to_owned(),
        "read_csv('none://bucket/a.csv?X-Amz-Credential=hunter2&X-Amz-Signature=hunter2')"
            .to_owned(),
        "none://me:{word}@bucket/a.csv".to_owned(),
        format!("none://me:hunter2{long}@bucket/a.csv"),
    ] {
        let mut project = project("type: duckdb");
        project.set_env("LOCATION", &location);
        project.set_env("WORD", if location.contains('{') { MARK } else { "" });
        project.write(
            "models/p.yml",
            "sources: [{name: raw, loaded_at_field: at, freshness: {warn_after: {count: 1, period: day}}, tables: [{name: t, \
             meta: {external_location: \"{{ env_var('LOCATION') }}\", word: \"{{ env_var('WORD') }}\"}, \
             columns: [{name: id, data_tests: [unique]}]}]}]",
        );
        project.write(
            "models/m.sql",
            "{{ config(materialized='incremental') }} from {{ source('raw', 't') }}",
        );
        project.write(
            "models/n.sql",
            "select {{ 'a b c' }} from {{ source('raw', 't') }}",
        );
        for (args, code) in [
            (&["run", "--log-format", "json"][..], 1),
            (&["build"], 1),
            (&["report"], 0),
            (&["source", "freshness"], 1),
            (&["compile", "-s", "m"], 0),
            (
                &[
                    "ls",
                    "--output",
                    "json",
                    "--output-keys",
                    "meta",
                    "relation_name",
                ],
                0,
            ),
            (
                &[
                    "query",
                    &format!("from '{}' a b c", location.replace('\'', "")),
                ],
                1,
            ),
        ] {
            run(&project, args).exits(code);
        }
        let modified = run(
            &project,
            &["ls", "-s", "state:modified", "--state", "target"],
        );
        assert_eq!(modified.exits(0).stdout, "");
    }
}

#[test]
fn the_librarys_errors_are_safe_to_log() {
    let cause = std::io::Error::other("cannot reach none://me:hunter2@db/a?sig=hunter2 \x1b[2J");
    let error = accrete::Error::Within {
        origin: "none://me:hunter2@db".to_owned(),
        cause: Box::new(accrete::Error::external(cause)),
    };
    let shown = format!("{error} {error:?} {error:#?}");
    assert!(!shown.contains(MARK) && !shown.contains('\x1b'), "{shown}");
    assert!(
        shown.contains("cannot reach none://db/a?sig= \\u001b[2J"),
        "{shown}"
    );
}

#[test]
fn only_the_credentials_of_a_url_are_left_out() {
    for (text, shown) in [
        ("s3://key:hunter2@bucket/a", "s3://bucket/a"),
        ("'s3://key:it''s@p@bucket/a@b'", "'s3://bucket/a@b'"),
        ("https://hunter2@h/r.git", "https://h/r.git"),
        ("h/a?key=%2Bhunter2%3D&b=1", "h/a?key=&b=1"),
        ("u like '%?token=%'", "u like '%?token=%'"),
        (r"'\?utm_key=([^&]+)'", r"'\?utm_key=([^&]+)'"),
        (
            "'md:a?motherduck_token=hunter2'",
            "'md:a?motherduck_token='",
        ),
        (
            "az://c/a?sv=1&amp;sig=hunter2</p>",
            "az://c/a?sv=1&amp;sig=</p>",
        ),
        (
            "'host=db password=hunter2 user=me'",
            "'host=db password= user=me'",
        ),
    ] {
        assert_eq!(accrete::printable(text), shown);
    }
    for text in [
        "ssh://git@h:22/r",
        "abfss://c@me.dfs.core.windows.net/x",
        "https://h:8080/a@b",
        "concat('https://',name,'@',host)",
        "a\r\n\tb",
    ] {
        assert_eq!(accrete::printable(text), text);
    }
}

#[test]
fn control_characters_in_values_do_not_reach_the_terminal() {
    let value = "'a' || chr(27) || '[2J' || chr(155) || chr(13) || chr(8238)";
    let model = |rows: &str| {
        format!(
            "{{{{ config(materialized='incremental', incremental_strategy='merge', unique_key='v') }}}} {rows}"
        )
    };
    let project = TestProject::new(&[
        (
            "models/twice.sql",
            &model(&format!("select {value} as v from range(2)")),
        ),
        ("models/drifts.sql", &model("from 'in.parquet'")),
        (
            "models/cast.sql",
            &format!("{{{{ config(materialized='table') }}}} select ({value})::int"),
        ),
        (
            "models/logs.sql",
            "{{ log('a\x1b[2J', true) }}{{ exceptions.warn('a\x1b[2J') }} select 1",
        ),
        ("models/a\x1b[2J/b.sql", "select nope"),
    ]);
    project.land("in.parquet", "select 'b' as v");
    let built = project.run(&["build"]).exits(1);
    project.land("in.parquet", &format!("select {value} as v"));
    for ran in [
        built,
        project.run(&["audit", "drifts"]).exits(1),
        project
            .run(&["audit", "drifts", "--output", "json"])
            .exits(1),
        project.ok(&["query", &format!("select {value} as v")]),
        project.ok(&["ls"]),
    ] {
        let said = ran.stdout + &ran.stderr;
        assert!(said.contains("\\u001b[2J"), "{said}");
        assert!(
            !said.contains(['\x1b', '\u{9b}', '\r', '\u{202e}']),
            "{said:?}"
        );
    }
}
