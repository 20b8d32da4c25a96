//! `incremental_strategy='auto'`: what it reads, when it rebuilds, and what it refuses.

mod ceilings;
mod custom;
mod expiry;

use std::sync::Arc;
use std::time::Duration;

use accrete::strategy::{Append, Auto, Merge, RefreshMode};
use accrete::{Action, AsOf, FileSizes, Model, Outcome, RunOptions, VacuumOptions};
use serde_json::json;

use crate::lake::{Lake, block_on};
use crate::support::TestProject;

const SIZES: FileSizes = FileSizes {
    file_rows: 1000,
    row_group_rows: 250,
    page_rows: 50,
};
const TOTALS: &str = "select day, sum(amount) as total from sales group by day";

/// It follows each change that it can, though these tables are so small that a rebuild may cost less.
fn auto(query: &str) -> Model {
    let model = Model::sql("m", query).incremental(Auto).file_sizes(SIZES);
    model.refresh_mode(RefreshMode::Incremental)
}

/// Twenty days of a thousand sales each, in a file for each day.
async fn shop() -> Lake {
    let lake = Lake::new();
    lake.run(&sales("from range(20000)")).await;
    lake.execute("create table shops as select range::int as shop, 'r' || range % 3 as region from range(10)").await;
    lake
}

fn sales(ids: &str) -> Model {
    let rows = format!(
        "select id, date '2024-01-01' + (id // 1000)::int as day, timestamp '2024-01-01' + to_seconds(id * 86.4) as at, \
         (id % 10)::int as shop, (id % 7)::int as amount from ({ids}) r(id)"
    );
    Model::sql("sales", rows)
        .incremental(Append)
        .file_sizes(SIZES)
}

async fn refresh(lake: &Lake, query: &str) -> Outcome {
    let outcome = lake.run(&auto(query)).await;
    assert_eq!(lake.rows("from m").await, lake.rows(query).await, "{query}");
    outcome
}

#[track_caller]
fn rebuilt(outcome: Outcome, words: &str) {
    assert!(
        matches!(&outcome.action, Action::Rebuilt { reason } if reason.to_string().contains(words)),
        "{:?}",
        outcome.action
    );
}

#[test]
fn a_late_row_reads_only_the_files_that_it_reaches() {
    block_on(async {
        let lake = shop().await;
        for (query, retired) in [
            (TOTALS, 1),
            (
                "select at::date as day, count(*) as n from sales group by 1",
                1,
            ),
            (
                "select date_trunc('hour', at) as hour, count(*) as n from sales group by 1",
                1,
            ),
            (
                "select day, region, max(amount) as top from sales join shops using (shop) group by all",
                0,
            ),
            (
                "select day, region, count(*) as n from sales, shops where sales.shop = shops.shop group by all",
                1,
            ),
            (
                "select * from sales qualify row_number() over (partition by id order by amount) = 1",
                0,
            ),
            (
                "select id, region from sales left join shops using (shop)",
                0,
            ),
            (
                "select distinct day, shop from sales union all select date '2030-01-01', shop from shops",
                0,
            ),
        ] {
            refresh(&lake, query).await;
            lake.run(&sales("values (4321)")).await;
            let outcome = refresh(&lake, query).await;
            assert_eq!(
                outcome.action,
                Action::Incremented {
                    strategy: "auto".into()
                },
                "{query}"
            );
            assert_eq!(
                outcome.figures.rows_updated + outcome.figures.rows_deleted,
                retired,
                "{query}"
            );
            // At most the day's file, the late rows so far, the dimension, and one of the table's own.
            assert!(
                outcome.figures.files_read <= 11,
                "{query}: {:?}",
                outcome.figures
            );
        }
    });
}

#[test]
fn no_change_and_compaction_read_no_data_and_write_nothing() {
    block_on(async {
        let lake = shop().await;
        lake.execute("delete from sales where id = 5").await;
        refresh(&lake, TOTALS).await;
        for _ in 0..2 {
            let Outcome {
                action,
                figures,
                version,
                ..
            } = refresh(&lake, TOTALS).await;
            assert_eq!(
                (action, version, figures.files_read, figures.bytes_written),
                (Action::Unchanged, Some(0), 0, 0)
            );
            lake.engine
                .optimize(&sales(""), &Arc::default())
                .await
                .unwrap();
        }
        // The same rows, written again, change no row downstream.
        lake.execute("create or replace table sales as from sales")
            .await;
        let figures = refresh(&lake, TOTALS).await.figures;
        assert_eq!(
            figures.rows_inserted + figures.rows_updated + figures.rows_deleted,
            0
        );
    });
}

#[test]
fn what_cannot_be_bounded_is_rebuilt_with_the_reason() {
    block_on(async {
        let lake = shop().await;
        for (query, reason) in [
            (
                "select day from sales where random() < 2 group by day",
                "random()",
            ),
            (
                "select id, day from sales order by id limit 300000",
                "a limit",
            ),
            (
                "select count(*) as n, mode(amount // 9) as usual from sales",
                "an aggregate over all rows",
            ),
            (
                "with recursive r as (select id from sales where id < 5 union all select id + 5 from r where id < 5) from r",
                "a recursive query",
            ),
        ] {
            refresh(&lake, query).await;
            lake.run(&sales("values (3)")).await;
            rebuilt(refresh(&lake, query).await, reason);
        }
        rebuilt(refresh(&lake, TOTALS).await, "logic");
        // Comments and layout are no logic, and a limit over an input that rests is no obstacle.
        assert_eq!(
            refresh(&lake, &format!("-- totals\n{}", TOTALS.replace(' ', "\n ")))
                .await
                .action,
            Action::Unchanged
        );
        let query =
            "select id, region from sales join (from shops order by shop limit 2) using (shop)";
        refresh(&lake, query).await;
        lake.run(&sales("values (20001)")).await;
        assert_eq!(refresh(&lake, query).await.figures.rows_inserted, 1);

        refresh(&lake, TOTALS).await;
        lake.execute("delete from m where total > 0").await;
        rebuilt(
            refresh(&lake, TOTALS).await,
            "something other than the model",
        );

        lake.execute("delete from sales where day = '2024-01-02'")
            .await;
        let now = VacuumOptions {
            retain: Some(Duration::ZERO),
            dry_run: false,
        };
        lake.engine.vacuum("sales", now).await.unwrap();
        rebuilt(refresh(&lake, TOTALS).await, "vacuumed");
    });
}

#[test]
fn a_cte_that_is_large_or_volatile_may_be_read_twice() {
    let chain = |first: &str, links: usize| {
        let link = |at: usize| {
            format!(
                ", c{} as (select day, a.total + b.total as total from c{at} a join c{at} b using (day))",
                at + 1
            )
        };
        let links = String::from_iter((0..links).map(link)) + &format!(" from c{links}");
        format!("with c0 as ({first}){links}")
    };
    block_on(async {
        let lake = shop().await;
        let branches = vec!["select 0, 0 where false"; 340].join(" union all ");
        let large = chain(
            &format!(
                "select day - date '2024-01-01' as day, sum(amount) as total from sales group by 1 union all {branches}"
            ),
            1,
        );
        for (at, (query, reason)) in [
            (large, None),
            (chain(TOTALS, 12), Some("too large to copy")),
            (
                chain(&format!("{TOTALS} having random() < 2"), 1),
                Some("random"),
            ),
        ]
        .into_iter()
        .enumerate()
        {
            lake.run(&auto(&query)).await;
            if reason != Some("random") {
                assert_eq!(lake.run(&auto(&query)).await.action, Action::Unchanged);
            }
            lake.run(&sales(&format!("select 1002 + 7 * {at}"))).await;
            let outcome = refresh(&lake, &query).await;
            match reason {
                Some(words) => rebuilt(outcome, words),
                None => assert_eq!(outcome.figures.rows_updated, 1, "{:?}", outcome.action),
            }
        }
    });
}

#[test]
fn restore_takes_the_consumed_versions_back_too() {
    block_on(async {
        let lake = shop().await;
        let query = "select id from sales where id % 1000 = 1";
        refresh(&lake, query).await;
        lake.run(&sales("values (20001)")).await;
        refresh(&lake, query).await;
        lake.engine.restore("m", AsOf::Version(0)).await.unwrap();
        lake.engine
            .optimize(&auto(query), &Arc::default())
            .await
            .unwrap();
        assert_eq!(refresh(&lake, query).await.figures.rows_inserted, 1);
    });
}

#[test]
fn explain_gives_the_reasoning_beforehand() {
    block_on(async {
        let lake = shop().await;
        refresh(&lake, TOTALS).await;
        lake.execute("update sales set amount = 50 where id in (5, 7005)")
            .await;
        let told = lake
            .engine
            .explain(&auto(TOTALS), &RunOptions::default(), false)
            .await
            .unwrap();
        assert_eq!((told.is_incremental, told.rows_retired), (true, Some(2)));
        assert!(
            (told.to_string())
                .contains("aggregate by (day): adds the changes to its stored totals"),
            "{told}"
        );
        assert_eq!(refresh(&lake, TOTALS).await.figures.rows_updated, 2);
    });
}

const AUTO: &str = "{{ config(materialized='incremental', incremental_strategy='auto') }}";

#[test]
fn files_are_followed_through_views_and_down_a_chain() {
    for format in ["parquet", "csv", "json"] {
        let project = TestProject::new(&[
            (
                "models/feed.sql",
                &format!("select * from 'landing/*.{format}'"),
            ),
            (
                "models/big.sql",
                "{{ config(materialized='ephemeral') }} select * from {{ ref('feed') }} where n > 0",
            ),
            (
                "models/latest.sql",
                &format!(
                    "{AUTO} from {{{{ ref('big') }}}} qualify row_number() over (partition by id order by n desc) = 1"
                ),
            ),
            (
                "models/teams.sql",
                "{{ config(materialized='materialized_view') }} select team, count(*) as n from {{ ref('latest') }} group by team",
            ),
        ]);
        let land = |file: u32, rows: &str| {
            project.land(
                &format!("landing/{file}.{format}"),
                &format!("from (values {rows}) r(id, n, team)"),
            )
        };
        let build = |message: &str, rows| {
            project.ok(&["build", "--allow-deletes"]);
            assert!(
                project.result("latest")["message"]
                    .as_str()
                    .unwrap()
                    .contains(message),
                "{}",
                project.result("latest")
            );
            assert_eq!(project.rows("from teams order by 1"), rows);
        };
        land(1, "(1, 1, 'a'), (2, 1, 'a'), (3, 1, 'b')");
        build("built", json!([["a", 2], ["b", 1]]));
        let before = project.lake_files();
        build("unchanged", json!([["a", 2], ["b", 1]]));
        assert_eq!(project.lake_files(), before);
        land(2, "(3, 2, null), (4, 1, 'a')");
        build("auto", json!([["a", 3], [null, 1]]));
        assert_eq!(project.result("teams")["message"], "auto");
        land(2, "(3, 2, 'c')");
        build("a file was replaced", json!([["a", 2], ["c", 1]]));
        std::fs::remove_file(project.root().join(format!("landing/1.{format}"))).unwrap();
        build("a file was removed", json!([["c", 1]]));
        assert_eq!(project.result("teams")["message"], "auto");
    }
}

#[test]
fn a_table_that_outlives_its_source_does_not_become_auto_unasked() {
    let query = "select * from 'landing/*.parquet'";
    let merge = format!("{{{{ config(materialized='incremental', unique_key='id') }}}} {query}");
    let project = TestProject::new(&[("models/m.sql", &merge)]);
    project.land("landing/1.parquet", "select 1 as id");
    project.land("landing/2.parquet", "select 2 as id");
    project.ok(&["run"]);
    project.write("models/m.sql", format!("{AUTO} {query}"));
    project.ok(&["run"]).says(&["rebuilt"]);

    project.write("models/m.sql", &merge);
    project.land("landing/3.parquet", "select 3 as id");
    project.ok(&["run"]);
    std::fs::remove_file(project.root().join("landing/1.parquet")).unwrap();
    project.write("models/m.sql", format!("{AUTO} {query}"));
    project
        .run(&["run"])
        .exits(1)
        .says(&["1 of the table's rows", "--full-refresh"]);
    assert_eq!(project.rows("from m order by 1"), json!([[1], [2], [3]]));
    project.ok(&["run", "--full-refresh"]);
    assert_eq!(project.rows("from m order by 1"), json!([[2], [3]]));

    for (model, refusal) in [
        (
            format!("{AUTO} {query} where id not in (from {{{{ this }}}})"),
            "its own table",
        ),
        (
            format!("{AUTO} {{{{ config(full_refresh=false) }}}} {query}"),
            "cannot protect",
        ),
    ] {
        project.write("models/m.sql", model);
        project.run(&["run"]).exits(1).says(&[refusal]);
    }
}

#[test]
fn registered_rows_have_no_known_changes() {
    block_on(async {
        let lake = Lake::new();
        for n in 1..3 {
            let rows = lake
                .engine
                .query(&format!("select {n} as n"))
                .await
                .unwrap()
                .collect()
                .await
                .unwrap();
            lake.engine.register_batches("given", rows).unwrap();
            let outcome = refresh(&lake, "from given").await;
            if n > 1 {
                rebuilt(outcome, "neither a table nor files");
            }
        }
    });
}

#[test]
fn a_total_beside_a_constant_gains_no_empty_twin() {
    block_on(async {
        let lake = Lake::new();
        lake.execute("create table a as select 1 as v; create table b as select 1 as v")
            .await;
        let query = "select 'a' as k, count(*) as n from a union all select 'b', count(*) from b";
        refresh(&lake, query).await;
        lake.execute("insert into a values (2)").await;
        assert_eq!(refresh(&lake, query).await.figures.rows_inserted, 0);
    });
}

#[test]
fn two_series_are_not_taken_for_one() {
    block_on(async {
        let lake = Lake::new();
        lake.execute("create table a as select 1 as v").await;
        let query = "select v + (select count(*) from range(7)) * (select count(*) from range(2)) as v from a";
        refresh(&lake, query).await;
        lake.execute("insert into a values (2)").await;
        refresh(&lake, query).await;
        assert_eq!(lake.rows("from m").await, ["15", "16"]);
    });
}

#[test]
fn files_that_another_tool_has_vacuumed_lead_to_a_rebuild() {
    block_on(async {
        let lake = Lake::new();
        lake.execute("create table a as select 1 as v").await;
        refresh(&lake, "from a").await;
        lake.execute("insert into a values (2)").await;
        let files = walkdir::WalkDir::new(lake.folder.path())
            .into_iter()
            .flatten();
        let is_data = |path: &std::path::PathBuf| {
            path.parent().is_some_and(|it| it.ends_with("a"))
                && path.extension().is_some_and(|it| it == "parquet")
        };
        let old: Vec<_> = files
            .map(walkdir::DirEntry::into_path)
            .filter(is_data)
            .collect();
        lake.engine
            .optimize(&Model::sql("a", "from a"), &Default::default())
            .await
            .unwrap();
        old.iter()
            .for_each(|file| std::fs::remove_file(file).unwrap());
        rebuilt(refresh(&lake, "from a").await, "vacuumed");
    });
}

#[test]
fn a_change_to_most_medians_of_a_large_input_is_rebuilt() {
    block_on(async {
        let lake = Lake::new();
        let rows = "select range % 4 as k, md5(range::text) as noise from range";
        lake.execute(&format!("create table a as {rows}(300000)"))
            .await;
        let medians = auto("select k, median(len(noise)) as n from a group by k");
        let medians = medians.refresh_mode(RefreshMode::Auto);
        lake.run(&medians).await;
        lake.execute(&format!("insert into a {rows}(3)")).await;
        rebuilt(lake.run(&medians).await, "cheaper");
    });
}

#[test]
fn a_delete_is_seen_though_its_vector_comes_with_tight_bounds() {
    block_on(async {
        let lake = Lake::new();
        let merge = |rows: &str| {
            let model = Model::sql("a", rows).incremental(Merge::new("id"));
            model.file_sizes(crate::lake::NEVER_SMALL)
        };
        lake.run(&merge("select range as id, 0 as v from range(100)"))
            .await;
        let query = "select id, v from a where id >= 95 and v = 0";
        refresh(&lake, query).await;
        lake.run(&merge("select range as id, 1 as v from range(95, 100)"))
            .await;
        // As another tool would log it, with the bounds of the live rows.
        let stats = json!({"numRecords": 100, "minValues": {"id": 0}, "maxValues": {"id": 94}, "nullCount": {"id": 0}, "tightBounds": true});
        let mut entry = String::new();
        for line in lake.log_entry("a", 1).lines() {
            let mut action: serde_json::Value = line.parse().unwrap();
            if action["add"]["deletionVector"].is_object() {
                let add = &mut action["add"];
                (add["stats"], add["tags"]) = (stats.to_string().into(), json!({}));
            }
            if action.get("commitInfo").is_none() {
                entry += &format!("{action}\n");
            }
        }
        assert!(entry.contains(":94}"));
        let file = format!("_delta_log/{:020}.json", 1);
        std::fs::write(lake.table_folder("a").join(file), entry).unwrap();
        assert_eq!(refresh(&lake, query).await.figures.rows_deleted, 5);
    });
}
