//! The binary, killed, interrupted or out of space in the middle of a run.

#![cfg(unix)]

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use accrete::Engine;
use serde_json::json;

use crate::lake::{block_on, lines};
use crate::support::{Ran, TestProject};

/// Each step brings 500 new rows, and changes the last 100 of the step before.
fn project() -> TestProject {
    let source = "{{ config(materialized='ephemeral') }} \
        select range as id, md5(range::text) as hash, least((range + 100) // 500 + 1, {{ var('step') }}) as step \
        from range({{ var('step') }} * 500)";
    let changed = "from {{ ref('source') }} {% if is_incremental() %} where step > (select max(step) from {{ this }}) {% endif %}";
    let appended = "{{ config(materialized='incremental') }} select id, hash from {{ ref('source') }} \
        {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}";
    let merged =
        format!("{{{{ config(materialized='incremental', unique_key='hash') }}}} {changed}");
    let history = "{% snapshot history %} {{ config(unique_key='id', strategy='check', check_cols=['step']) }} \
        from {{ ref('source') }} {% endsnapshot %}";
    TestProject::new(&[
        ("models/source.sql", source),
        ("models/appended.sql", appended),
        ("models/merged.sql", &merged),
        ("snapshots/history.sql", history),
    ])
}

fn build(project: &TestProject, step: u64) -> Command {
    project.command(&["build", "--vars", &format!("{{step: {step}}}")])
}

/// Checks that each table is whole, and gives the step that it has reached.
fn steps(project: &TestProject) -> Vec<u64> {
    let engine = Engine::open(project.root().join("lake")).unwrap();
    let engine = engine.with_defaults("shop", "main");
    let whole = "count(*) = count(distinct id) and count(*) = max(id) + 1";
    let current = "bool_and(step = least((id + 100) // 500 + 1, (select max(step) from merged)))";
    let queries = [
        format!("select count(*) // 500, {whole} from appended"),
        format!("select count(*) // 500, {whole} and {current} from merged"),
        format!(
            "select count(*) // 500, {whole} and (select count(*) from history) = count(*) + (count(*) // 500 - 1) * 100 \
             from history where dbt_valid_to is null"
        ),
    ];
    let step = |query: &String| {
        let row = block_on(async { lines(engine.query(query).await.unwrap()).await }).remove(0);
        row.strip_suffix("|true").expect(query).parse().unwrap()
    };
    queries.iter().map(step).collect()
}

/// Sends `signal` at `rounds` random moments of a run, each followed by a run that is left alone.
fn signalled(signal: &str, rounds: u64) -> TestProject {
    let (project, mut random) = (project(), fastrand::Rng::with_seed(6));
    Ran::of(&mut build(&project, 1)).exits(0);
    let started = Instant::now();
    Ran::of(&mut build(&project, 2)).exits(0);
    let (length, mut cut_short) = (started.elapsed(), 0);
    for step in 3..3 + rounds {
        let mut run = build(&project, step)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        // The first line says that the project is loaded.
        let mut log = BufReader::new(run.stderr.take().unwrap()).lines();
        log.next();
        // The first signal comes at once, so that one is sure to cut a run short.
        std::thread::sleep(length.mul_f64(if step == 3 { 0.0 } else { random.f64() }));
        let kill = format!("kill -{signal} {}", run.id());
        Command::new("sh").args(["-c", &kill]).status().unwrap();
        let (log, status) = (
            log.map_while(Result::ok).collect::<String>(),
            run.wait().unwrap(),
        );
        assert!(!log.contains("panicked"), "{log}");
        if !status.success() {
            cut_short += 1;
            assert!(signal == "KILL" || status.code() == Some(2), "{log}");
        }
        assert!(
            steps(&project)
                .iter()
                .all(|it| (step - 1..=step).contains(it))
        );
        Ran::of(&mut build(&project, step)).exits(0);
        assert_eq!(steps(&project), [step; 3]);
    }
    assert!(cut_short > 0);
    project
}

/// `CRASH_ROUNDS` asks for more.
#[test]
fn sigkill_at_random_moments() {
    let rounds = std::env::var("CRASH_ROUNDS").map_or(8, |rounds| rounds.parse().unwrap());
    let project = signalled("KILL", rounds);
    project.ok(&["vacuum", "--retain", "0s", "--vars", "{step: 0}"]);
    assert_eq!(steps(&project), [2 + rounds; 3]);
}

#[test]
fn ctrl_c_at_random_moments() {
    signalled("INT", 3);
    signalled("TERM", 1);
}

/// A limit on the size of files makes writes fail as a full disk does, part of the way through.
#[test]
fn a_full_disk() {
    let project = project();
    Ran::of(&mut build(&project, 1)).exits(0);
    for blocks in [0, 1, 4, 16] {
        let mut limited = Command::new("sh");
        let script =
            format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" build --vars '{{step: 2}}'");
        limited.args(["-c", &script, env!("CARGO_BIN_EXE_accrete")]);
        Ran::of(limited.env_clear().current_dir(project.root()))
            .exits(1)
            .says(&["cannot write", "lake/shop/main/merged/"]);
        assert_eq!(steps(&project), [1; 3]);
    }
    Ran::of(&mut build(&project, 2)).exits(0);
    assert_eq!(steps(&project), [2; 3]);
    assert_eq!(
        project.result("appended")["adapter_response"]["rows_inserted"],
        json!(500)
    );
}

#[test]
fn a_vacuum_frees_a_disk_that_takes_no_commit() {
    let project = project();
    Ran::of(&mut build(&project, 1)).exits(0);
    Ran::of(build(&project, 2).arg("--full-refresh")).exits(0);
    let left = format!(
        "lake/shop/main/merged/part-00000-00000-{}.parquet",
        uuid::Uuid::new_v4()
    );
    project.write(&left, "x");
    let planned = project
        .ok(&["vacuum", "--retain", "0s", "--dry-run"])
        .stdout;
    assert!(planned.lines().count() >= 3, "{planned}");
    let mut limited = Command::new("sh");
    let script = "trap '' XFSZ; ulimit -f 0; exec \"$0\" vacuum --retain 0s";
    limited.args(["-c", script, env!("CARGO_BIN_EXE_accrete")]);
    Ran::of(limited.env_clear().current_dir(project.root()))
        .exits(0)
        .says(&["the log cannot note that"]);
    assert!(
        planned
            .lines()
            .all(|file| !project.root().join("lake").join(file).exists())
    );
    assert_eq!(steps(&project), [2; 3]);
}
