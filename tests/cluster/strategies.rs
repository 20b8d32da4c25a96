//! Each strategy gives the same rows and counts on a cluster as in process.

use std::sync::Arc;

use accrete::cluster::Cluster;
use accrete::strategy::{
    Append, Auto, CheckColumns, DeleteInsert, Granularity, HardDeletes, InsertOverwrite, Merge,
    Microbatch, OnSchemaChange, PartitionBy, Snapshot, UpdateColumns,
};
use accrete::{Action, ClusterMethod, Meter, Model, ModelContext, RunOptions};

use crate::services::Services;
use crate::twins::{SMALL, Twins, model, rows};

/// An event every two minutes from the start of 2024, of which `edition` changes some values.
fn events(ids: &str, edition: u32) -> Model {
    let query = format!(
        "select i as id, md5(i::varchar) as code, timestamp '2024-01-01' + to_minutes(i * 2) as at,
                (i * 7919 % 97)::int as kind, (i % 10 + {edition} * (i % 3))::decimal(9, 2) as amount,
                timestamp '2024-01-01' + to_days({edition} * (i % 3 > 0)::int) as updated
         from {ids} t(i)"
    );
    model("events", &query)
}

const FIRST: &str = "range(6000)";
/// Scattered old rows, and new ones.
const SECOND: &str = "(from range(0, 6000, 7) union all from range(6000, 6500))";

async fn build_and_add(twins: &Twins, models: &[(&str, Model)]) {
    for (ids, edition) in [(FIRST, 0), (SECOND, 1), ("range(5000, 6600, 3)", 2)] {
        twins.land(&events(ids, edition)).await;
        for (name, model) in models {
            twins.run(name, model).await;
        }
        twins.next_day();
    }
}

fn all(name: &'static str, configured: impl FnOnce(Model) -> Model) -> (&'static str, Model) {
    (name, configured(model(name, "from events")))
}

#[tokio::test(flavor = "multi_thread")]
async fn strategies_with_keys() {
    let services = Services::start();
    let twins = Twins::on(services.forced());
    let latest = Merge::new("code").keep_latest_by("updated");
    let models = [
        all("merged", |it| it.incremental(Merge::new("id"))),
        all("indexed", |it| {
            it.incremental(latest.update(UpdateColumns::Only(vec!["amount".into()])))
        }),
        all("replaced", |it| {
            it.incremental(DeleteInsert::new("id // 10"))
                .deletion_vectors(false)
        }),
    ];
    build_and_add(&twins, &models).await;
    twins.assert_both_worked(&services);
    let files = twins.files("merged").await;
    assert!(files.iter().any(|it| it.starts_with("deletion_vector")));
    assert!(!files.iter().any(|it| it.contains("scratch")), "{files:?}");

    // Executors skip dead rows, and the driver the files that a filter rules out.
    let recent = twins
        .run("recent", &model("recent", "from merged where id >= 5400"))
        .await;
    assert_eq!(recent.figures.rows_inserted, 1134);
    let (read, total) = (recent.figures.files_read, recent.figures.files_total);
    assert!(0 < read && read < total, "{read} of {total}");
    assert!(recent.figures.bytes_written > 10_000);

    let meter = Arc::<Meter>::default();
    let optimized = models[0].1.clone().cluster_by(["kind"]);
    twins.remote.optimize(&optimized, &meter).await.unwrap();
    assert!(!meter.cluster_tasks().is_empty());
    twins.compare("merged").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn strategies_without_keys() {
    let services = Services::start();
    let twins = Twins::on(services.forced());
    let by_day = InsertOverwrite::new(vec![PartitionBy::time("at", Granularity::Day)]);
    let listed = InsertOverwrite::new(vec![PartitionBy::column("kind")])
        .partitions(vec!["3".into(), "4".into()]);
    let models = [
        all("appended", |it| it.incremental(Append)),
        all("days", |it| it.incremental(by_day)),
        (
            "kinds",
            model("kinds", "from events where kind in (3, 4)").incremental(listed),
        ),
    ];
    build_and_add(&twins, &models).await;
    twins.assert_both_worked(&services);

    // Every stored file is written again without the column.
    let narrower = model("appended", "select * exclude (code) from events").incremental(Append);
    twins
        .run(
            "appended",
            &narrower.on_schema_change(OnSchemaChange::SyncAllColumns),
        )
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn snapshots() {
    let services = Services::start();
    let twins = Twins::on(services.forced());
    let checked = Snapshot::check("code", CheckColumns::All).hard_deletes(HardDeletes::NewRecord);
    let models = [
        all("timed", |it| {
            it.snapshot(Snapshot::timestamp("id", "updated"))
        }),
        all("checked", |it| it.snapshot(checked)),
        all("logged", |it| {
            it.snapshot(Snapshot::changes("id", "updated"))
        }),
    ];
    build_and_add(&twins, &models).await;
    twins.assert_both_worked(&services);
}

#[tokio::test(flavor = "multi_thread")]
async fn auto_follows_changes() {
    let services = Services::start();
    let twins = Twins::on(services.forced());
    let totals = "select id // 50 as block, sum(amount) as amount, avg(amount) as mean, count(*) as n from events group by all";
    let totals = model("totals", totals).incremental(Auto);
    twins
        .land(&events(FIRST, 0).incremental(Merge::new("id")))
        .await;
    twins.run("totals", &totals).await;
    twins
        .land(&events("range(5900, 6100)", 1).incremental(Merge::new("id")))
        .await;
    let outcome = twins.run("totals", &totals).await;
    assert!(
        matches!(outcome.action, Action::Incremented { .. }),
        "{:?}",
        outcome.action
    );
    twins.assert_both_worked(&services);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_the_cluster_builds_has_its_state() {
    let services = Services::start();
    let twins = Twins::on(services.forced());
    let totals = "select kind, avg(amount) + 1 as mean, max(id) as last from events group by kind";
    let totals = model("totals", totals).refresh_mode(accrete::strategy::RefreshMode::Incremental);
    twins.land(&events(FIRST, 0).incremental(Append)).await;
    twins.run("totals", &totals).await;
    let files = twins.files("totals").await;
    let has_state = files
        .iter()
        .any(|it| it.starts_with("_accrete/state/part-"));
    assert!(has_state, "{files:?}");
    twins.land(&events(SECOND, 1).incremental(Append)).await;
    let outcome = twins.run_with("totals", &totals, false).await;
    assert!(!outcome.action.replaces_all_rows(), "{:?}", outcome.action);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backfill_spreads_batches_that_are_each_too_small() {
    let services = Services::start();
    // More than a day's rows, and less than all.
    let twins = Twins::on(services.forced().with_threshold(300_000));
    twins.land(&events(FIRST, 0)).await;
    let batch = |context: ModelContext| async move {
        let context = context
            .with_batch_of("src", context.table("events").await?, "at")
            .await?;
        // Each day loses its last hour to the next.
        context
            .sql("select * replace (at + interval 1 hour as at) from src")
            .await
    };
    let days = Microbatch::new(
        "at",
        "2024-01-01T00:00:00".parse().unwrap(),
        Granularity::Day,
    );
    let daily = Model::new("daily", batch)
        .microbatch(days)
        .file_sizes(SMALL);
    let told = twins
        .remote
        .explain(&daily, &RunOptions::default(), false)
        .await
        .unwrap();
    assert!(told.placement.unwrap().starts_with("on the cluster"));
    let outcome = twins.run("daily", &daily).await;
    assert_eq!(outcome.batches.len(), 10);
    assert!(
        outcome.warnings[0] == accrete::Warning::OutsideBatch { rows: 240 },
        "{:?}",
        outcome.warnings
    );
    twins.assert_both_worked(&services);

    twins.next_day();
    assert!(
        twins
            .run_with("daily", &daily, false)
            .await
            .cluster_tasks
            .is_empty()
    );
    assert!(
        !twins
            .run_with("daily", &daily, true)
            .await
            .cluster_tasks
            .is_empty()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn files_are_clustered_and_few() {
    let services = Services::start();
    let twins = Twins::on(services.forced());
    twins.land(&events("range(20000)", 0)).await;
    let files_read = async |table: &str, filter: &str| {
        let (meter, query) = (
            Arc::<Meter>::default(),
            format!("from {table} where {filter}"),
        );
        twins
            .remote
            .query_with(&query, &meter)
            .await
            .unwrap()
            .collect()
            .await
            .unwrap();
        (meter.files_read(), meter.files_total())
    };

    // Every input partition has rows of every kind.
    twins
        .run(
            "sorted",
            &model("sorted", "from events").cluster_by(["kind desc"]),
        )
        .await;
    let (read, total) = files_read("sorted", "kind = 40").await;
    assert!(read == 1 && (8..=16).contains(&total), "{read} of {total}");

    let curved = model("curved", "from events").cluster_by(["kind", "code"]);
    twins
        .run("curved", &curved.cluster_method(ClusterMethod::ZOrder))
        .await;
    for filter in ["kind = 5", "code < '1'"] {
        let (read, total) = files_read("curved", filter).await;
        assert!(3 * read <= 2 * total, "{filter}: {read} of {total}");
    }

    twins
        .run("few", &model("few", "from events where kind = 1"))
        .await;
    assert_eq!(twins.data_files("few").await.len(), 1);
    assert_eq!(
        rows(&twins.remote, "select count(*) from few").await,
        ["206"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn small_work_stays_in_process() {
    // Nothing listens there, and nothing asks.
    let twins = Twins::on(Cluster::new("127.0.0.1:1").unwrap());
    twins.land(&events(FIRST, 0)).await;
    let (name, merged) = all("merged", |it| it.incremental(Merge::new("id")));
    for _ in 0..2 {
        assert!(
            twins
                .run_with(name, &merged, false)
                .await
                .cluster_tasks
                .is_empty()
        );
    }
    let told = twins
        .remote
        .explain(&merged, &RunOptions::default(), false)
        .await
        .unwrap();
    assert!(
        told.to_string()
            .contains("Runs        in this process, since it decodes about"),
        "{told}"
    );
}
