//! Executors and schedulers that die or stall in the middle of a write.

use std::time::Duration;

use accrete::{Model, Outcome, VacuumOptions};
use itertools::Itertools;

use crate::relay::{Meddling, Relay};
use crate::services::{Service, Services, forced};
use crate::twins::{Twins, model, rows};

const ROWS: u64 = 200_000;

async fn twins_with_input(services: &Services) -> Twins {
    let twins = Twins::on(services.forced());
    let sizes = accrete::FileSizes {
        row_group_rows: 10_000,
        ..Default::default()
    };
    twins
        .land(&Model::sql("source", format!("from range({ROWS}) t(id)")).file_sizes(sizes))
        .await;
    twins
}

/// Slow enough that a task is far from done when its first file shows.
fn hashed(from: &str) -> Model {
    model(
        "t",
        &format!("select id, sha256(sha256(id::varchar)) as hash from {from}"),
    )
}

/// Waits until the tasks that have begun to write, each as often as it has, pass `test`.
async fn until(twins: &Twins, test: impl Fn(Vec<&str>) -> bool) {
    loop {
        let files = twins.data_files("t").await;
        let firsts = files.iter().map(|name| name.split('-').collect_vec());
        if test(
            firsts
                .filter(|it| it[2] == "00000")
                .map(|it| it[1])
                .collect(),
        ) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Runs `model`, all of `fault` beside it, and nothing else.
async fn run_through(
    twins: &Twins,
    model: &Model,
    fault: impl Future<Output = ()>,
) -> accrete::Result<Outcome> {
    let mut run = std::pin::pin!(twins.remote.run(model));
    tokio::select! {
        ended = &mut run => panic!("the run ended before the fault: {ended:?}"),
        () = fault => run.await,
    }
}

/// Checks that the table has files that no version holds, and that a vacuum takes those alone.
async fn vacuum_leftovers(twins: &Twins) {
    let before = twins.data_files("t").await.len();
    let at_once = VacuumOptions {
        retain: Some(Duration::ZERO),
        dry_run: false,
    };
    // An object store gives times in whole seconds.
    tokio::time::sleep(Duration::from_secs(1)).await;
    twins.remote.vacuum("t", at_once).await.unwrap();
    assert!(twins.data_files("t").await.len() < before);
    assert!(
        !twins
            .files("t")
            .await
            .iter()
            .any(|it| it.contains("scratch"))
    );
    twins.compare("t").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_executor_is_killed_as_it_writes() {
    let services = Services::start();
    let (twins, model) = (twins_with_input(&services).await, hashed("source"));
    twins.local.run(&model).await.unwrap();
    let kill = async {
        // Each executor runs one task at a time.
        until(&twins, |tasks| tasks.len() >= 2).await;
        services.executors[0].signal("KILL");
    };
    let outcome = run_through(&twins, &model, kill).await.unwrap();
    assert_eq!(
        (outcome.figures.rows_inserted, outcome.version),
        (ROWS, Some(0))
    );
    twins.compare("t").await;
    vacuum_leftovers(&twins).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tasks_run_twice_and_both_runs_finish() {
    let services = Services::start();
    let (twins, model) = (twins_with_input(&services).await, hashed("source"));
    twins.local.run(&model).await.unwrap();
    let stall = async {
        // Each executor has reported its first task by the time that it begins its second.
        until(&twins, |tasks| tasks.len() >= 4).await;
        services.executors[0].signal("STOP");
        until(&twins, |tasks| !tasks.iter().all_unique()).await;
        services.executors[0].signal("CONT");
    };
    let outcome = run_through(&twins, &model, stall).await.unwrap();
    assert_eq!(outcome.figures.rows_inserted, ROWS);
    twins.compare("t").await;
    vacuum_leftovers(&twins).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_executor_is_lost_with_a_shuffle_that_cannot_be_repeated() {
    let services = Services::start();
    let twins = twins_with_input(&services).await;
    let by_chance = "(select id, floor(random() * 1000) as lot from source)";
    let model = hashed(&format!(
        "(from {by_chance} qualify count(*) over (partition by lot) > 0)"
    ));
    let kill = async {
        // By the third task, one has finished with what the first stage gave.
        until(&twins, |tasks| tasks.len() >= 3).await;
        services.executors[0].signal("KILL");
    };
    run_through(&twins, &model, kill).await.unwrap();
    let counts = rows(&twins.remote, "select count(*), count(distinct id) from t").await;
    assert_eq!(counts, [format!("{ROWS}|{ROWS}")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_executor_loses_the_call_that_brings_its_task() {
    let scheduler = Service::scheduler();
    let relay = Relay::to(&scheduler.name, Meddling::CutsTheFirstPlan);
    let (_executor, twins) = (
        Service::executor(&relay.name),
        Twins::on(forced(&scheduler.name)),
    );
    twins.run("t", &model("t", "from range(10)")).await;
    assert!(relay.has_cut());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_scheduler_leaves_the_table_as_it_was() {
    let services = Services::start();
    let twins = twins_with_input(&services).await;
    twins.land(&model("t", "select 1 as id")).await;
    let kill = async {
        // The table's own file counts as one.
        until(&twins, |tasks| tasks.len() >= 3).await;
        services.scheduler.signal("KILL");
    };
    let error = run_through(&twins, &hashed("source"), kill)
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("was lost while a job ran"),
        "{error}"
    );
    assert_eq!(rows(&twins.remote, "from t").await, ["1"]);
    let error = twins.remote.run(&hashed("source")).await.unwrap_err();
    let expected = format!("cannot reach the scheduler at {}", services.forced());
    assert!(error.to_string().contains(&expected), "{error}");
    drop(services);
    vacuum_leftovers(&twins).await;
}

#[test]
fn an_executor_can_be_stopped_with_or_without_its_scheduler() {
    let mut services = Services::start();
    services.executors[0].signal("TERM");
    assert!(services.executors[0].ends());
    services.scheduler.signal("KILL");
    std::thread::sleep(Duration::from_secs(2));
    services.executors[1].signal("TERM");
    assert!(services.executors[1].ends());
}
