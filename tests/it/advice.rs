//! Each branch of `advise`, on data that is built to need it.

use std::time::Duration;

use accrete::strategy::{Append, DeleteInsert, InsertOverwrite, Merge, PartitionBy};
use accrete::{Advice, AdviceOptions, Model, ModelContext};
use serde_json::json;

use crate::lake::{Lake, block_on};
use crate::support::TestProject;

/// Windows that any rebuild fills, and that none comes near.
const TIGHT: Option<Duration> = Some(Duration::from_micros(1));
const WIDE: Option<Duration> = Some(Duration::from_secs(86_400));
const NEW: &str = "at > (select max(at) from m)";

/// A hundred events a day.
fn events(ids: &str) -> String {
    format!(
        "select id, timestamp '2024-01-01' + to_minutes(id * 14) as at, (id // 100)::int + date '2024-01-01' as day, 0 as v from ({ids}) r(id)"
    )
}

fn model(query: &'static str, filter: &'static str) -> Model {
    Model::new("m", move |context: ModelContext| async move {
        let filter = if context.is_incremental() {
            filter
        } else {
            "true"
        };
        context
            .sql(&query.replace('#', &format!("from 'landing/*.parquet' where {filter}")))
            .await
    })
}

/// Lands `history` and each of three `days`, with a run after each.
async fn lived(model: &Model, history: &str, days: impl Fn(u32) -> String) -> Lake {
    let lake = Lake::new();
    for (file, rows) in [history.to_owned()]
        .into_iter()
        .chain((0..3).map(days))
        .enumerate()
    {
        lake.execute(&format!("copy ({rows}) to 'landing/{file}.parquet'"))
            .await;
        lake.run(model).await;
    }
    lake
}

/// Twenty days of history, and then a day at a time with the events `more`, where `#` is its first id.
async fn daily(model: &Model, more: &str) -> Lake {
    let day = |day: u32| {
        events(
            &format!("from range(#, # + 100) {more}").replace('#', &(2000 + day * 100).to_string()),
        )
    };
    lived(
        model,
        &events("from range(2000) where range % 50 <> 49"),
        day,
    )
    .await
}

async fn advise(lake: &Lake, model: &Model, window: Option<Duration>, words: &[&str]) -> Advice {
    let advice = lake
        .engine
        .advise(
            model,
            &AdviceOptions {
                window,
                ..AdviceOptions::default()
            },
        )
        .await
        .unwrap();
    for word in words {
        assert!(
            advice.to_string().contains(word),
            "no `{word}` in:\n{advice}"
        );
    }
    advice
}

#[test]
fn too_little_history_is_said_so() {
    block_on(async {
        let (lake, model) = (Lake::new(), model("#", NEW).incremental(Append));
        lake.execute(&format!(
            "copy ({}) to 'landing/0.parquet'",
            events("from range(9)")
        ))
        .await;
        advise(&lake, &model, WIDE, &["has not been built"]).await;
        lake.run(&model).await;
        let advice = advise(
            &lake,
            &model,
            WIDE,
            &[
                "too little history to tell",
                "too little history to measure lateness",
            ],
        )
        .await;
        assert_eq!((advice.recommended, advice.config), (None, None));
    });
}

#[test]
fn a_table_becomes_incremental_only_if_all_three_conditions_hold() {
    block_on(async {
        let table = model("#", "true");
        let maintained = ["keep it a table: its runs compute only what has changed\n"];
        advise(&daily(&table, "").await, &table, WIDE, &maintained).await;
        let table = table.refresh_mode(accrete::strategy::RefreshMode::Full);
        let lake = daily(&table, "").await;
        let advice = advise(
            &lake,
            &table,
            TIGHT,
            &[
                "yes: it is mostly appended to",
                "added 100 rows, changed 0%",
                "append, since rows never change or repeat",
            ],
        )
        .await;
        assert!(
            advice
                .config
                .unwrap()
                .contains("where at > (select coalesce(max(at), '1900-01-01') from {{ this }})")
        );
        advise(
            &lake,
            &table,
            WIDE,
            &["keep it a table: its rebuild is far from the schedule window\n"],
        )
        .await;
        advise(&lake, &table, None, &["AdviceOptions::window"]).await;
        for (query, failure) in [
            (
                "select id, at, count(*) over () as n #",
                "keep it a table: it is not mostly appended to\n",
            ),
            ("select id #", "keep it a table: it has no event time\n"),
            (
                "select id, greatest(at, day) as at #",
                "keep it a table: the lateness of its event time is not known\n",
            ),
        ] {
            let table = model(query, "true");
            advise(&daily(&table, "").await, &table, TIGHT, &[failure]).await;
        }
    });
}

#[test]
fn an_incremental_model_goes_back_if_it_is_small_or_keeps_changing_unless_rows_would_go() {
    block_on(async {
        let append = model("#", NEW).incremental(Append);
        let lake = daily(&append, "").await;
        advise(
            &lake,
            &append,
            TIGHT,
            &["keep it incremental", "rows arrive in the order of at"],
        )
        .await;
        let advice = advise(
            &lake,
            &append,
            WIDE,
            &["go back to being a table: it is small"],
        )
        .await;
        assert_eq!(advice.config.unwrap(), "{{ config(materialized='table') }}");
        std::fs::remove_file(lake.folder.path().join("landing/0.parquet")).unwrap();
        let advice = advise(
            &lake,
            &append,
            WIDE,
            &["it holds 1,960 rows that the source no longer has"],
        )
        .await;
        assert!(!advice.to_string().contains("auto"));

        let everything = model("#", "true").incremental(Merge::new("id"));
        advise(
            &daily(&everything, "").await,
            &everything,
            TIGHT,
            &["most of its history keeps changing"],
        )
        .await;
    });
}

#[test]
fn keyed_updates_get_a_merge_and_the_order_that_would_have_pruned() {
    block_on(async {
        let query = "select * # qualify row_number() over (partition by id order by v desc) = 1";
        for (key, words) in [
            (
                "id",
                &[
                    "a clustered merge",
                    "cluster_by id",
                    "sorted by id, the last run's keys would have pruned 9",
                    "cluster_by='id'",
                ][..],
            ),
            ("hash", &["no order helps"]),
        ] {
            let merge = model(query, "v > (select max(v) from m)").incremental(Merge::new("id"));
            let rows = |ids: &str, v: u32| {
                let id = if key == "id" { "id" } else { "md5(id::text)" };
                format!(
                    "select * replace ({id} as id, {v} as v) from ({})",
                    events(ids)
                )
            };
            let reach = if key == "id" { 50 } else { 500 };
            let day = |day: u32| {
                rows(
                    &format!(
                        "from range({}, {})",
                        2000 + day * 100 - reach,
                        2100 + day * 100
                    ),
                    day + 1,
                )
            };
            advise(
                &lived(&merge, &rows("from range(2000)", 0), day).await,
                &merge,
                TIGHT,
                words,
            )
            .await;
        }
    });
}

#[test]
fn whole_days_get_an_overwrite_unless_they_are_skewed_or_the_series_is_long() {
    block_on(async {
        let filter = "day >= (select max(day) - 1 from m)";
        let overwrite =
            model("#", filter).incremental(InsertOverwrite::new(vec![PartitionBy::column("day")]));
        let advice = advise(
            &daily(&overwrite, "").await,
            &overwrite,
            TIGHT,
            &[
                "insert_overwrite, since days can be replaced whole",
                "'field': 'day'",
            ],
        )
        .await;
        assert!(!advice.to_string().contains("Unsafe"));

        let by_day = model("#", filter).incremental(DeleteInsert::new("day"));
        let day = |day: u32| events(&format!("from range({0}, {0} + 100)", 40_000 + day * 100));
        let long = lived(&by_day, &events("from range(0, 40000, 20)"), |it| {
            format!("{} limit 5", day(it))
        })
        .await;
        advise(
            &long,
            &by_day,
            TIGHT,
            &[
                "microbatch, since it is a long time series",
                "403 days",
                "begin='2024-01-01'",
            ],
        )
        .await;
        let skewed = lived(
            &by_day,
            &events("from range(39000, 40000, 20) union all select 39000 from range(5000)"),
            day,
        )
        .await;
        advise(
            &skewed,
            &by_day,
            TIGHT,
            &["too skewed to be replaced whole", "better still, auto"],
        )
        .await;
    });
}

#[test]
fn lateness_gives_the_lookback_and_the_share_that_is_missed() {
    block_on(async {
        // Each day brings one event that is half a day late, and one that is three days late.
        let late = "where range % 50 <> 49 union all values (# - 51), (# - 301)";
        let merge = model("#", "at > (select max(at) - interval 1 day from m)")
            .incremental(Merge::new("id"));
        let words = [
            "of 300 rows in 3 arrivals, 2% (6 rows)",
            "today's filter misses 1% (3 rows)",
            "the table lacks 3 rows",
            "a lookback of 3 days on at",
            "interval 3 day",
            "better still, auto",
        ];
        advise(&daily(&merge, late).await, &merge, TIGHT, &words).await;
        let wide = model("#", "at > (select max(at) - interval 4 day from m)")
            .incremental(Merge::new("id"));
        advise(
            &daily(&wide, late).await,
            &wide,
            TIGHT,
            &["today's lookback covers the latest row", "misses 0%"],
        )
        .await;
    });
}

#[test]
fn unsafe_pairs_are_found_from_the_plan() {
    block_on(async {
        let lake = Lake::new();
        lake.execute(&format!(
            "copy ({}) to 'landing/0.parquet'",
            events("from range(150)")
        ))
        .await;
        let by_day = || InsertOverwrite::new(vec![PartitionBy::column("day")]);
        let totals = "select day, max(at) as at, count(*) as n # group by day";
        for (model, hazard) in [
            (
                model("#", "true").incremental(Append),
                "append with no incremental filter",
            ),
            (
                model("#", "at >= (select max(at) from m)").incremental(Append),
                "`>=` with append",
            ),
            (
                model("#", "at > (select max(at) - interval 2 hour from m)").incremental(Append),
                "a lookback of 2 hours with append",
            ),
            (
                model("#", "day > (select max(day) from m)").incremental(Append),
                "`>` on the date day",
            ),
            (
                model("#", "at > (select max(at) from m where false)").incremental(Append),
                "passes no row",
            ),
            (
                model("#", "at > (select max(at) + interval 9 year from m)").incremental(Append),
                "in the future",
            ),
            (model("#", NEW).incremental(by_day()), "only a part of one"),
            (
                model(totals, NEW).incremental(Merge::new("day")),
                "comes before an aggregate",
            ),
            (
                model(
                    "select id, at, lag(at) over (partition by v order by at) as last #",
                    NEW,
                )
                .incremental(Merge::new("id")),
                "comes before a window",
            ),
            (model("#", NEW).incremental(Append), ""),
            (
                model("#", "id not in (select id from m)").incremental(Append),
                "",
            ),
            (
                model("#", "at >= (select max(at) from m)").incremental(Merge::new("id")),
                "",
            ),
            (
                model(totals, "day >= (select max(day) from m)").incremental(by_day()),
                "",
            ),
        ] {
            lake.execute("drop table if exists m").await;
            lake.run(&model).await;
            let advice = advise(&lake, &model, None, &[hazard]).await;
            assert_eq!(
                advice.to_string().contains("Unsafe pair"),
                !hazard.is_empty(),
                "{advice}"
            );
        }
    });
}

#[test]
fn the_config_block_can_be_pasted() {
    let query = "select * from 'landing/*.parquet'";
    let project = TestProject::new(&[
        (
            "models/m.sql",
            &format!("{{{{ config(materialized='table') }}}} {query}"),
        ),
        (
            "models/m.yml",
            "models: [{name: m, columns: [{name: id, data_tests: [unique]}]}]",
        ),
    ]);
    let land = |day: u32| {
        project.land(
            &format!("landing/{day}.parquet"),
            &events(&format!(
                "from range({0}, {0} + 99) union all values ({0} - 101)",
                1000 + day * 100
            )),
        )
    };
    for day in 0..3 {
        land(day);
        project.ok(&["run"]);
    }
    let advice = project
        .ok(&["advise", "--window", "1us", "--output", "json"])
        .json();
    assert_eq!(advice[0]["recommended"], "merge", "{advice}");
    let (config, filter) = advice[0]["config"]
        .as_str()
        .unwrap()
        .split_once('\n')
        .unwrap();
    project.write("models/m.sql", format!("{config}\n{query}\n{filter}"));
    land(3);
    project.ok(&["run"]).says(&["merge: 100 inserted"]);
    project.ok(&["audit"]);
    assert_eq!(project.rows("select count(*) from m"), json!([[400]]));
}

/// A model with `config` that has had three runs, each of which sent ten keys again.
fn advised(config: &str, project_file: &str) -> (TestProject, String, serde_json::Value) {
    let query = "select * from 'landing/*.parquet' {% if is_incremental() %} where n > (select max(n) from {{ this }}) {% endif %}";
    let project = TestProject::new(&[
        ("dbt_project.yml", &format!("name: shop\n{project_file}")),
        (
            "models/m.sql",
            &format!("{{{{ config({config}) }}}} {query}"),
        ),
    ]);
    for n in 0..3 {
        let rows = format!("select {n} as n, range + {n} * 1000 as id from range(1010)");
        project.land(&format!("landing/{n}.parquet"), &rows);
        project.ok(&["run"]);
    }
    let advice = project.ok(&["advise", "--output", "json"]).json()[0].clone();
    let block = advice["config"]
        .as_str()
        .unwrap()
        .lines()
        .next()
        .unwrap()
        .to_owned();
    project.write("models/m.sql", format!("{block} {query}"));
    (project, block, advice["recommended"].clone())
}

#[test]
fn the_block_keeps_the_models_settings_and_never_gives_up_a_protection() {
    let kept = [
        "unique_key='id'",
        "keep_latest_by='n'",
        "cluster_by=['id desc', 'n']",
        "on_schema_change=var('mode', 'fail')",
        "post_hook=\"delete from {{ this }} where id in (-1, -2)\"",
    ];
    let (project, block, choice) = advised(
        &format!("materialized='incremental', {}", kept.join(", ")),
        "",
    );
    assert_eq!(choice, "merge");
    assert!(kept.iter().all(|it| block.contains(it)), "{block}");
    project.ok(&["run", "--full-refresh", "--warn-error"]);
    assert_eq!(project.rows("select count(*) from m"), json!([[3010]]));

    let (project, block, choice) =
        advised("{'materialized': 'incremental', 'full_refresh': false}", "");
    assert_eq!(choice, "append");
    assert!(block.ends_with("full_refresh=false) }}"), "{block}");
    project.ok(&["run", "--warn-error"]);

    let inherited = "models: {+incremental_strategy: append}";
    let (project, block, _) = advised("materialized='incremental', tags=['a']", inherited);
    assert_eq!(
        block,
        "{{ config(materialized='table', tags=['a'], incremental_strategy=none) }}"
    );
    project.ok(&["run", "--warn-error"]);
}
