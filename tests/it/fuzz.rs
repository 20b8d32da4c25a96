//! Feeds damaged inputs to the parsers that we wrote. Each may refuse them, but must not panic.
//!
//! | Variable | Effect |
//! |---|---|
//! | `FUZZ_ROUNDS=50` | Tries 50 times as many inputs, and prints each first, for `--nocapture` to show one that hangs |
//! | `FUZZ_SEED=7` | Tries others |
//! | `FUZZ_INPUT=file` | Tries only that one, and prints what comes of it |

mod mutate;

use std::panic::AssertUnwindSafe;
use std::time::Duration;
use std::{env, fs};

use accrete::strategy::Merge;
use accrete::{Invocation, ListFormat, Model, Project, ProjectOptions};
use futures::FutureExt;
use itertools::Itertools;

use crate::lake::Lake;
use crate::support::TestProject;
use mutate::Mutator;

/// What a parser said: the answer, or its reason for refusing.
type Said = Result<String, String>;

/// Tries `count` mutations of `corpus`. Some must be taken, or the corpus no longer fits the parser.
async fn fuzz(corpus: &[impl AsRef<[u8]>], count: usize, attempt: impl AsyncFn(&[u8]) -> Said) {
    if let Some(file) = env::var_os("FUZZ_INPUT") {
        return println!("{:?}", attempt(&fs::read(file).unwrap()).await);
    }
    let number = |name| {
        env::var(name)
            .ok()
            .map(|text| text.parse::<usize>().unwrap())
    };
    let (rounds, seed) = (number("FUZZ_ROUNDS"), number("FUZZ_SEED").unwrap_or(2013));
    let (mut mutator, count) = (
        Mutator::new(corpus, seed as u64),
        count * rounds.unwrap_or(1),
    );
    let (mut taken, mut faults) = (0, Vec::new());
    for _ in 0..count {
        let input = mutator.input();
        let shown = String::from_utf8_lossy(&input);
        if rounds.is_some() {
            println!("{shown:?}");
        }
        match AssertUnwindSafe(attempt(&input)).catch_unwind().await {
            Ok(Ok(_)) => taken += 1,
            // A panic in a task comes back as an error.
            Ok(Err(error)) if !error.contains("panicked") => {}
            _ => faults.push(format!("{shown:?}")),
        }
    }
    println!("tried {count} inputs, of which {taken} were taken");
    assert!(faults.is_empty(), "panics on:\n{}", faults.join("\n"));
    assert!(taken > 0);
}

async fn count_rows(lake: &Lake, query: &str) -> Said {
    let rows = lake
        .engine
        .query(query)
        .await
        .map_err(|it| it.to_string())?;
    let batches = rows.collect().await.map_err(|it| it.to_string())?;
    let rows: usize = batches.iter().map(|batch| batch.num_rows()).sum();
    Ok(format!("{rows} rows"))
}

/// The SQL of each record of a sqllogictest file.
fn records(text: &str) -> impl Iterator<Item = String> {
    text.split("\n\n").filter_map(|record| {
        let is_header = |line: &&str| line.starts_with("query") || line.starts_with("statement");
        let lines = record.lines().skip_while(|line| !is_header(line)).skip(1);
        Some(lines.take_while(|line| *line != "----").join("\n")).filter(|sql| !sql.is_empty())
    })
}

async fn sql_lake() -> Lake {
    let lake = Lake::new();
    for statement in records(&fs::read_to_string("tests/sql/setup.slt").unwrap()) {
        let (name, query) = statement["create table ".len()..]
            .split_once(" as ")
            .unwrap();
        let rows = lake.engine.query(query).await.unwrap().collect().await;
        lake.engine.register_batches(name, rows.unwrap()).unwrap();
    }
    lake
}

#[tokio::test]
async fn queries() {
    let files = fs::read_dir("tests/sql")
        .unwrap()
        .map(|it| it.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|it| it == "slt"));
    let texts = files.sorted().map(|path| fs::read_to_string(path).unwrap());
    let corpus = texts
        .flat_map(|text| records(&text).collect_vec())
        .collect_vec();
    let lake = sql_lake().await;
    fuzz(&corpus, 200, async |input| {
        let sql = String::from_utf8_lossy(input);
        // These may rightly ask for billions of values, so they are only planned.
        let makers = "range series repeat pad resize recursive printf format bar(";
        let is_large = sql
            .split(|c: char| !c.is_ascii_digit() && c != '_')
            .any(|it| it.trim_matches('_').len() > 6);
        if is_large && makers.split(' ').any(|it| sql.contains(it)) {
            let columns = lake.engine.connection().describe(&sql).await;
            return columns
                .map(|it| format!("{it:?}"))
                .map_err(|it| it.to_string());
        }
        // A recursive CTE may rightly have no end.
        let patience = Duration::from_secs(if sql.contains("recursive") { 1 } else { 3600 });
        let ended = tokio::time::timeout(patience, count_rows(&lake, &sql)).await;
        ended.unwrap_or_else(|_| Err("it has no end".to_owned()))
    })
    .await;
}

#[tokio::test]
async fn statements() {
    let corpus = [
        "create or replace table u (id int primary key, v text default 'a' not null, s struct(a int[]))",
        "create or replace temp table w as select * from t; drop table if exists w",
        "create or replace view v as (with c as (from t) select id from c); describe v",
        "create or replace macro m(a, b := 2) as a + b; select m(1, b := m(3))",
        "insert into t by name select 1 as id; insert into t (id, v) values (2, default), (3, 'c')",
        "with s as (select 1 as id) update t set v = 'x', id = t.id + 1 from s where s.id = t.id",
        "delete from t as a using (values (1)) s(id) where a.id = s.id; truncate t",
        "merge into t using (select 1 as id, 'a' as v) s on t.id = s.id when matched and s.v > '' then update set v = s.v \
         when not matched then insert (id, v) values (s.id, s.v) when not matched by source then delete",
        "alter table t add column if not exists n decimal(10, 2); begin; commit; set threads = 2",
        "create schema if not exists s; drop schema if exists s cascade; show tables; analyze",
    ];
    let lake = Lake::new();
    lake.engine
        .execute("create table t (id int, v text)")
        .await
        .unwrap();
    fuzz(&corpus, 60, async |input| {
        let done = lake.engine.execute(&String::from_utf8_lossy(input)).await;
        done.map(|it| format!("{:?}", it.figures))
            .map_err(|it| it.to_string())
    })
    .await;
}

#[tokio::test]
async fn templates() {
    let answers = include_str!("../../src/dbt/template/tests/answers.txt").lines();
    let corpus = answers.filter(|line| line.contains('{') && !line.starts_with("-->"));
    // Damage easily makes a loop over a growing list endless, and it takes seconds to reach the limit.
    let corpus = corpus.filter(|line| !line.contains("q.append"));
    let corpus = corpus.map(|line| line.replace('⏎', "\n")).collect_vec();
    let folder = TestProject::new(&[]);
    let project = Project::load(&ProjectOptions::new(folder.root())).unwrap();
    fuzz(&corpus, 1500, async |input| {
        let (text, invocation) = (String::from_utf8_lossy(input), Invocation::default());
        let rendered = project.compile_inline(&invocation, &text, drop).await;
        rendered.map_err(|it| it.to_string())
    })
    .await;
}

#[tokio::test]
async fn project_files() {
    let corpus = [
        "{% macro m(a, b=1) -%} {{ a }} {%- endmacro %}{# c #}{% test t(model) %}from {{ model }}{% endtest %}",
        "{% snapshot s %}{{ config(unique_key='id', strategy='check', check_cols='all') }} select 1 as id {% endsnapshot %}",
        "{% docs d %} é {% raw %}{{ a }}{% endraw %} {% enddocs %}",
        "models:\n- name: a\n  config: &c {tags: [x], enabled: yes}\n  columns:\n  - {name: id, tests: [unique, {accepted_values: {values: [1]}}]}",
        "sources:\n- name: s\n  meta: {external_location: '{name}.csv'}\n  tables: [{name: t, freshness: {warn_after: {count: 1, period: day}}}]",
    ];
    fuzz(&corpus, 200, async |input| {
        let folder = TestProject::new(&[("models/a.sql", "select 1 as id")]);
        let files: &[_] = match input.starts_with(b"{") {
            true => &["macros/m.sql", "snapshots/s.sql", "models/d.md"],
            false => &["models/p.yml"],
        };
        files.iter().for_each(|file| folder.write(file, input));
        let project = Project::load(&ProjectOptions::new(folder.root()));
        project
            .map(|it| it.name().to_owned())
            .map_err(|it| it.to_string())
    })
    .await;
}

#[tokio::test]
async fn selectors() {
    let corpus = [
        "2+a+1 @b,tag:x shop.sub.* path:models/sub file:a.sql",
        "config.materialized:view,config.meta.k:1 resource_type:test package:this",
        "source:s.t+ test_type:generic test_name:unique fqn:*[a-b]? version:latest",
        "+exposure:* group:g access:public unit_test:* models/**/é.sql",
    ];
    let folder = TestProject::new(&[
        (
            "models/a.sql",
            "{{ config(tags='x', meta={'k': 1}) }} from {{ source('s', 't') }}",
        ),
        ("models/sub/b.sql", "from {{ ref('a') }}"),
        (
            "models/p.yml",
            "sources: [{name: s, tables: [{name: t, columns: [{name: id, tests: [unique]}]}]}]",
        ),
    ]);
    let project = Project::load(&ProjectOptions::new(folder.root())).unwrap();
    fuzz(&corpus, 150, async |input| {
        let invocation = Invocation::default().select(String::from_utf8_lossy(input));
        let listing = project.list(&invocation, &ListFormat::Name);
        listing
            .map(|it| it.lines.join(" "))
            .map_err(|it| it.to_string())
    })
    .await;
}

const CSV: [&str; 5] = [
    "id,name,at,ok\n1,\"a,\"\"b\"\"\",2024-01-02 03:04:05.6+01,true\n2,,2024-01-03T00:00:00Z,F\n",
    "\u{feff}a;b;c\r\n1,5;\"x\r\ny\";02/01/2024\r\n-2e3;é;13/01/2024\r\n",
    "sep=|\nn|t\n0x1F|10:20:30\n99999999999999999999|23:59\n",
    "title\n\n# note\nx\ty\n1.50\t'q\\'r'\n12%\t$1,000\n",
    "1,2\n3,4",
];

async fn fuzz_files(corpus: &[&str], function: &str, options: &[&str]) {
    let lake = Lake::new();
    fuzz(corpus, 100, async |input| {
        fs::write(lake.folder.path().join("file"), input).unwrap();
        let options = options[input.len() % options.len()];
        count_rows(&lake, &format!("from {function}('file'{options})")).await
    })
    .await;
}

#[tokio::test]
async fn csv_files() {
    let options = [
        "",
        ", header = false",
        ", all_varchar = true, skip = 1",
        ", null_padding = true",
    ];
    fuzz_files(&CSV, "read_csv", &options).await;
}

#[tokio::test]
async fn json_files() {
    let corpus = [
        "{\"id\": 1, \"s\": {\"a\": [1.5, null], \"A\": \"\\u00e9\\ud83d\\ude00\"}}\n{\"id\": -2e3, \"s\": null}\n",
        "[{\"at\": \"2024-01-02 03:04:05\", \"l\": [[{\"k\": true}], []]},\n {\"at\": \"2024-01-03\", \"l\": {}}]",
        "{\"\": 18446744073709551616, \"a\": 1, \"a\": \"10:20:30\"} {\"é\": [\"x\", 1]}",
    ];
    let options = [
        "",
        ", columns = {id: 'int', s: 'struct(a double[])', at: 'date'}",
        ", sample_size = 1",
    ];
    fuzz_files(&corpus, "read_json", &options).await;
}

#[tokio::test]
async fn seeds() {
    let folder = TestProject::new(&[("seeds/s.csv", "")]);
    let project = Project::load(&ProjectOptions::new(folder.root())).unwrap();
    let invocation = Invocation {
        write_json: Some(false),
        ..Invocation::default()
    };
    fuzz(&CSV, 20, async |input| {
        folder.write("seeds/s.csv", input);
        fs::remove_dir_all(folder.root().join("lake")).ok();
        let run = project.run(&invocation).await.unwrap();
        let message = run.results[0].message();
        if run.is_success() {
            Ok(message)
        } else {
            Err(message)
        }
    })
    .await;
}

#[tokio::test]
async fn deletion_vectors() {
    let lake = Lake::new();
    lake.run(&Model::sql("t", "select range as id from range(100)"))
        .await;
    let merge = Model::sql("t", "select range as id from range(0, 100, 9)");
    let merge = merge.file_sizes(crate::lake::NEVER_SMALL);
    lake.run(&merge.incremental(Merge::new("id"))).await;
    let [file] = &lake.files("t", "bin")[..] else {
        panic!("the merge should write one vector");
    };
    // A version, a length, the body and its checksum. That is mended, to let the damage reach the decoder.
    let whole = fs::read(file).unwrap();
    let (head, body) = whole[..whole.len() - 4].split_at(5);
    fuzz(&[body], 30, async |input| {
        let mut bytes = body.to_vec();
        (bytes.iter_mut().zip(input)).for_each(|(byte, new)| *byte = *new);
        let checksum = crc32fast::hash(&bytes).to_be_bytes();
        fs::write(file, [head, &bytes, &checksum].concat()).unwrap();
        count_rows(&lake, "from t where id > 1").await
    })
    .await;
}

#[tokio::test]
async fn key_indexes() {
    let lake = Lake::new();
    let model = |step: u32| {
        let rows = format!("select md5(range::text) as id from range(0, 2100, {step})");
        let model = Model::sql("t", rows).file_sizes(crate::key_index::SIZES);
        model.incremental(Merge::new("id"))
    };
    lake.run(&model(1)).await;
    let [file, manifest] = ["idx", "json"].map(|it| lake.files("t/_accrete/keys", it).remove(0));
    let listed = fs::read(&manifest).unwrap();
    let log = lake.files("t/_delta_log", "json");
    fuzz(&[fs::read(&file).unwrap()], 5, async |input| {
        fs::write(&file, input).unwrap();
        fs::write(&manifest, &listed).unwrap();
        // The index is derived data, so damage must not even be an error.
        let figures = lake.run(&model(100)).await.figures;
        assert_eq!((figures.rows_updated, figures.rows_inserted), (21, 0));
        let entries = lake.files("t/_delta_log", "json").into_iter();
        (entries.filter(|it| !log.contains(it))).for_each(|it| fs::remove_file(it).unwrap());
        fs::remove_file(lake.table_folder("t").join("_accrete/head.json")).unwrap();
        Ok(String::new())
    })
    .await;
}
