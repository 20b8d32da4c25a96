//! Every function that the queries of `tests/sql` use is made again from its description, and gives the same values.

use std::sync::Arc;

use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, WindowFunctionDefinition};
use datafusion::prelude::DataFrame;
use datafusion_proto::physical_plan::PhysicalExtensionCodec;
use itertools::Itertools;

use crate::Engine;
use crate::distributed::{Cluster, Site};
use crate::storage::Stores;

fn sent(mut call: Expr, site: &Site) -> Result<Transformed<Expr>> {
    let mut bytes = Vec::new();
    match &mut call {
        Expr::ScalarFunction(call) => {
            site.try_encode_udf(&call.func, &mut bytes)?;
            call.func = site.try_decode_udf(call.name(), &bytes)?;
        }
        Expr::WindowFunction(call) => {
            if let WindowFunctionDefinition::WindowUDF(function) = &mut call.fun {
                site.try_encode_udwf(function, &mut bytes)?;
                *function = site.try_decode_udwf(function.name(), &bytes)?;
            }
        }
        _ => {}
    }
    Ok(Transformed::new_transformed(call, !bytes.is_empty()))
}

/// Queries never ask the scheduler.
fn driver(lake: &tempfile::TempDir) -> Engine {
    let cluster = Cluster::new("127.0.0.1:1").unwrap();
    Engine::open(lake).unwrap().with_cluster(cluster)
}

fn site() -> Site {
    let state = Arc::new(crate::sql::session().build());
    Site::new("the test", state, Stores::default(), Arc::default())
}

fn all_sent(plan: LogicalPlan, site: &Site) -> Result<Transformed<LogicalPlan>> {
    plan.transform_up_with_subqueries(|node| {
        node.map_expressions(|it| it.transform_up(|it| sent(it, site)))
    })
}

async fn lines(rows: DataFrame) -> Option<Vec<String>> {
    let text = pretty_format_batches(&rows.collect().await.ok()?)
        .ok()?
        .to_string();
    Some(text.lines().map(str::to_owned).sorted().collect())
}

/// How many of the file's queries were compared, and what went wrong.
async fn check(text: String) -> (usize, Vec<String>) {
    let lake = tempfile::tempdir().unwrap();
    let (engine, mut compared, mut faults) = (driver(&lake), 0, Vec::new());
    let site = site();
    for record in text.split("\n\n") {
        let mut record = record.lines().skip_while(|it| it.starts_with(['#', 'o']));
        let header = record.next().unwrap_or_default();
        let sql = record.take_while(|line| *line != "----").join("\n");
        if let Some((name, query)) = sql
            .strip_prefix("create table ")
            .and_then(|it| it.split_once(" as"))
        {
            engine.register_dataframe(
                name,
                engine.query(query).await.unwrap().cache().await.unwrap(),
            );
        }
        if !header.starts_with("query ") || header.starts_with("query error") {
            continue;
        }
        let Ok(rows) = engine.query(&sql).await else {
            continue;
        };
        let (state, plan) = rows.clone().into_parts();
        match all_sent(plan, &site) {
            // A plan that has it stays on the driver.
            Err(_) if sql.starts_with("select string_agg(distinct s, '' order by instr") => {}
            Err(error) => faults.push(format!("{sql}\n  {}", crate::Error::from(error))),
            Ok(plan) if plan.transformed => {
                let (expected, found) = (
                    lines(rows.clone()).await,
                    lines(DataFrame::new(state, plan.data)).await,
                );
                compared += 1;
                // One that depends on chance differs from itself too.
                if expected != found && expected == lines(rows).await {
                    faults.push(format!("{sql}\n  {expected:?}\n  {found:?}"));
                }
            }
            Ok(_) => {}
        }
    }
    (compared, faults)
}

#[tokio::test(flavor = "multi_thread")]
async fn functions_that_are_made_again_give_the_same_values() {
    let setup = std::fs::read_to_string("tests/sql/setup.slt").unwrap();
    let files = std::fs::read_dir("tests/sql")
        .unwrap()
        .map(|it| it.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|it| it == "slt"));
    let texts = files.map(|path| format!("{setup}\n{}", std::fs::read_to_string(path).unwrap()));
    let runs = texts.map(|text| tokio::spawn(check(text))).collect_vec();
    let (mut compared, mut faults) = (0, Vec::new());
    for run in runs {
        let (count, own) = run.await.unwrap();
        compared += count;
        faults.extend(own);
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(compared > 1000, "{compared}");
}

#[tokio::test]
async fn a_cluster_changes_no_plan_and_without_one_no_recipe_is_kept() {
    let lake = tempfile::tempdir().unwrap();
    let sql = "select sha1(s), list_transform([s], lambda x: md5(x)) from (values ('a')) t(s)";
    let mut plans = Vec::new();
    for engine in [Engine::open(&lake).unwrap(), driver(&lake)] {
        plans.push(engine.query(sql).await.unwrap().into_unoptimized_plan());
    }
    assert_eq!(plans[0], plans[1]);
    let is_sent = |plan| all_sent(plan, &site()).is_ok();
    assert_eq!(plans.into_iter().map(is_sent).collect_vec(), [false, true]);
}
