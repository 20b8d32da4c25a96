//! `explain --analyze`, time by phase, and `tracing` spans.

use std::fmt::{Debug, Write};

use accrete::strategy::Merge;
use accrete::{Analysis, Engine, FileSizes, Memory, Model, OperatorProfile, RunOptions};
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Instrument, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::lake::{Lake, block_on};
use crate::support::TestProject;

async fn analyze(engine: &Engine, model: &Model) -> Analysis {
    let explanation = engine.explain_analyze(model, &RunOptions::default()).await;
    explanation.unwrap().analysis.unwrap()
}

#[track_caller]
fn operator<'a>(analysis: &'a Analysis, title: &str, name: &str) -> &'a OperatorProfile {
    let plans = analysis.plans.iter().filter(|plan| plan.title == title);
    let mut operators = plans.flat_map(|plan| &plan.operators);
    let found = operators.find(|it| it.name == name);
    found.unwrap_or_else(|| panic!("no {name} in {title}:\n{analysis}"))
}

#[test]
fn scans_and_the_writer_count_rows_files_and_bytes() {
    block_on(async {
        let lake = Lake::new();
        let sizes = FileSizes {
            file_rows: 1000,
            row_group_rows: 250,
            page_rows: 250,
        };
        let ids = "select id, md5(id::text) as name from range(10000) r(id)";
        lake.run(&Model::sql("ids", ids).file_sizes(sizes)).await;
        let model = Model::sql("m", "from ids where id between 1100 and 1299");
        let analysis = analyze(&lake.engine, &model).await;

        let scan = operator(&analysis, "write new rows", "DataSourceExec");
        assert_eq!(scan.rows, Some(200));
        assert_eq!(scan.counters["files_pruned"], 9);
        assert_eq!(scan.counters["row_groups_pruned"], 2);
        let scanned = scan.counters["bytes_scanned"];
        assert!((500 * 16..analysis.figures.bytes_read).contains(&scanned));

        let writer = operator(&analysis, "write new rows", "ParquetWriter");
        assert_eq!((writer.rows, writer.depth), (Some(200), 0));
        assert_eq!(writer.counters["files_written"], 1);
        assert!(lake.engine.query("from m").await.is_err());
        lake.run(&model).await;
        let size = lake.files("m", "parquet")[0].metadata().unwrap().len();
        assert_eq!(writer.bytes, Some(size));
    });
}

#[test]
fn joins_sorts_windows_and_spools_count_their_rows_and_spills() {
    block_on(async {
        let lake = Lake::new();
        let rows = "select id, md5(id::text) as name from range(60000) r(id)";
        lake.run(&Model::sql("t", rows)).await;
        let query = "select a.id, b.name, count(*) over (partition by a.name) as n from t a join t b on a.id = b.id";
        let stored = "select 0::bigint as id, '' as name, 0::bigint as n";
        let model = |query: &str| Model::sql("m", query).incremental(Merge::new("id"));
        lake.run(&model(stored)).await;

        let memory = Memory::new("2MB".parse().unwrap());
        let tight = analyze(&lake.engine.clone().with_memory(&memory), &model(query)).await;
        let roomy = analyze(&lake.engine, &model(query)).await;
        for name in ["HashJoinExec", "SortExec", "WindowAggExec", "Spool"] {
            let [tight, roomy] =
                [&tight, &roomy].map(|it| operator(it, "spool rows for reuse", name));
            assert_eq!(
                (tight.rows, roomy.rows),
                (Some(60_000), Some(60_000)),
                "{name}"
            );
            assert_eq!((roomy.spill_count, roomy.spilled_bytes), (0, 0), "{name}");
            // A window takes its sorted input in parts, and never spills.
            let spilled = tight.spill_count > 0 && tight.spilled_bytes > 100_000;
            assert_eq!(spilled, name != "WindowAggExec", "{name}");
        }
        let operators = tight.plans.iter().flat_map(|plan| &plan.operators);
        assert!(operators.map(|it| it.spilled_bytes).sum::<u64>() <= memory.bytes_spilled());
    });
}

fn land(project: &TestProject, day: u32) {
    let rows =
        format!("select {day} * 2 + range as id, date '2024-01-0{day}' as day from range(3)");
    project.land(&format!("landing/{day}.parquet"), &rows);
}

#[test]
fn analyzing_changes_nothing_and_foretells_the_rows_of_the_run() {
    let incremental = |config: &str| {
        format!(
            "{{{{ config(materialized='incremental', {config}) }}}} from {{{{ ref('events') }}}} \
             {{% if is_incremental() %}} where day > (select max(day) from {{{{ this }}}}) {{% endif %}}"
        )
    };
    let strategy =
        |name: &str, config: &str| incremental(&format!("incremental_strategy='{name}', {config}"));
    let batches = |config: &str| {
        format!(
            "{{{{ config(materialized='incremental', incremental_strategy='microbatch', event_time='day', batch_size='day', \
             begin='2024-01-01', {config}) }}}} from {{{{ ref('events') }}}}"
        )
    };
    let hooks = "pre_hook=['create schema notes', 'create or replace table note as select 1 as n', \"copy (select 1) to 'lake/copy.csv'\"], \
                 post_hook='delete from {{ this }} where id < (select n + 2 from note)'";
    let models = [
        ("whole", "{{ config(materialized='table') }} from {{ ref('events') }}".to_owned()),
        ("appended", strategy("append", "")),
        ("merged", strategy("merge", "unique_key='id', indexes=[{'columns': ['id'], 'unique': true}]")),
        ("replaced", strategy("delete+insert", "unique_key='id'")),
        ("overwritten", strategy("insert_overwrite", "partition_by='day'")),
        ("totals", "{{ config(materialized='incremental', incremental_strategy='auto') }} select day, count(*) as n from {{ ref('events') }} group by day".to_owned()),
        ("batched", batches("")),
        ("hooked", batches(&format!("concurrent_batches=false, {hooks}"))),
    ];
    let project = TestProject::new(&[
        (
            "models/events.sql",
            "{{ config(materialized='table', event_time='day') }} select id, max(day) as day from 'landing/*.parquet' group by id",
        ),
        (
            "snapshots/history.sql",
            "{% snapshot history %}{{ config(unique_key='id', strategy='check', check_cols='all') }} from {{ ref('events') }} {% endsnapshot %}",
        ),
    ]);
    for (name, sql) in &models {
        project.write(&format!("models/{name}.sql"), sql);
    }
    let window = [
        "--event-time-start",
        "2024-01-01",
        "--event-time-end",
        "2024-01-04",
    ];
    let rows = |figures: &Value| {
        ["rows_inserted", "rows_updated", "rows_deleted"].map(|it| figures[it].as_u64().unwrap())
    };
    for day in 1..3 {
        land(&project, day);
        project.ok(&["run", "-s", "events"]);
        let before = project.lake_files();
        let explain = [
            "explain",
            "--analyze",
            "-o",
            "json",
            "-s",
            "events+",
            "--exclude",
            "events",
        ];
        let explained = project.ok(&[&explain[..], &window[..]].concat()).json();
        assert_eq!(project.lake_files(), before);
        project.ok(&[&["build", "--exclude", "events"], &window[..]].concat());
        let explained = explained.as_array().unwrap();
        assert_eq!(explained.len(), models.len() + 1);
        for explanation in explained {
            let name = explanation["table"]
                .as_str()
                .unwrap()
                .rsplit('.')
                .next()
                .unwrap();
            let (analysis, ran) = (&explanation["analysis"], project.result(name));
            assert_eq!(
                rows(&analysis["figures"]),
                rows(&ran["adapter_response"]),
                "{name}, day {day}"
            );
            let mut plans = analysis["plans"].as_array().unwrap().iter();
            assert!(
                plans.any(|it| it["operators"][0]["name"] == "ParquetWriter"),
                "{name}, day {day}"
            );
        }
    }
    let explain = [&["explain", "--analyze", "hooked"], &window[..]].concat();
    let printed = project.ok(&explain);
    printed.prints(&["and committed nothing", "ParquetWriter: files=1", "spilled"]);
}

#[test]
fn analyzing_writes_no_external_file_and_a_failed_run_leaves_none() {
    let project = TestProject::new(&[
        (
            "models/out.sql",
            "{{ config(materialized='external', location='lake/out.parquet') }} from range(5)",
        ),
        (
            "models/bad.sql",
            "{{ config(materialized='table', post_hook=\"select error('no good')\") }} from range(5)",
        ),
    ]);
    let explained = project
        .ok(&["explain", "--analyze", "out", "-o", "json"])
        .json();
    let plan = &explained[0]["analysis"]["plans"][0];
    assert_eq!(plan["title"], json!("export rows"));
    assert_eq!(
        explained[0]["analysis"]["figures"]["rows_inserted"],
        json!(5)
    );
    project
        .run(&["explain", "--analyze", "bad"])
        .exits(1)
        .says(&["no good"]);
    assert!(project.lake_files().is_empty());
}

#[test]
fn run_results_have_phases_that_add_up() {
    let project = TestProject::new(&[(
        "models/m.sql",
        "{{ config(materialized='table') }} from range(5)",
    )]);
    project.ok(&["run"]);
    let result = project.result("m");
    let phases = result["adapter_response"]["phase_seconds"]
        .as_object()
        .unwrap();
    assert_eq!(
        phases.keys().join(" "),
        "compile plan evaluate write commit"
    );
    let sum: f64 = phases.values().map(|it| it.as_f64().unwrap()).sum();
    assert!((sum - result["execution_time"].as_f64().unwrap()).abs() < 1e-6);
    let timing = &result["timing"];
    assert_eq!(
        (&timing[0]["name"], &timing[1]["name"]),
        (&json!("compile"), &json!("execute"))
    );
    assert_eq!(timing[0]["completed_at"], timing[1]["started_at"]);
}

/// The path and fields of each span that has closed below one named `host`.
static SPANS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Recorder;

/// Where a span keeps its fields, as text.
#[derive(Default)]
struct Fields(String);

impl tracing::field::Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        write!(self.0, " {field}={value:?}").unwrap();
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.target() == "accrete"
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        context.span(id).unwrap().extensions_mut().insert(fields);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        let span = context.span(id).unwrap();
        values.record(span.extensions_mut().get_mut::<Fields>().unwrap());
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let span = context.span(&id).unwrap();
        let path = span.scope().from_root().map(|it| it.name()).join("/");
        if path.starts_with("host/") {
            let fields = span.extensions().get::<Fields>().unwrap().0.clone();
            SPANS.lock().push(path + &fields);
        }
    }
}

#[test]
fn spans_nest_across_tasks_and_hold_figures_but_no_values() {
    // Global, since spans open on the runtime's threads.
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Recorder)).unwrap();
    let project = TestProject::new(&[(
        "models/m.sql",
        "{{ config(materialized='incremental', incremental_strategy='microbatch', event_time='day', batch_size='day', begin='2024-01-01') }} \
         select date '2024-01-01' + range::int as day, 'confidential' as note from range(3)",
    )]);
    block_on(async {
        let loaded = accrete::Project::load(&accrete::ProjectOptions::new(project.root())).unwrap();
        let time = |day: &str| format!("2024-01-{day}T00:00:00").parse().unwrap();
        let invocation = accrete::Invocation {
            event_time: Some(time("01")..time("04")),
            ..Default::default()
        };
        let host = tracing::info_span!(target: "accrete", "host");
        let run = loaded.run(&invocation).instrument(host).await.unwrap();
        let result = &run.results[0];
        assert_eq!(result.outcome().unwrap().timings, result.timings);
    });
    let spans = SPANS.lock().clone();
    let count = |start: &str, part: &str| {
        (spans
            .iter()
            .filter(|it| it.starts_with(start) && it.contains(part)))
        .count()
    };
    let expected = [
        ("host/node ", "unique_id=\"model.", 1),
        ("host/node/run ", ".main.m version=1 rows_inserted=3 ", 1),
        ("host/node/run/step ", "name=\"batch 2024-01-0", 3),
        ("host/node/run/step/plan/compile", "", 3),
        (
            "host/node/run/step/evaluate ",
            "title=\"spool rows for reuse\" rows=1",
            3,
        ),
        ("host/node/run/write ", "title=\"write new rows\" rows=2", 1),
        ("host/node/run/commit", "", 2),
        ("", "confidential", 0),
    ];
    for (start, part, times) in expected {
        assert_eq!(count(start, part), times, "{start}{part} in {spans:#?}");
    }
}
