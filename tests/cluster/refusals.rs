//! A cluster that cannot do the work says why, and nothing is committed.

use std::sync::Arc;

use accrete::cluster::{Cluster, Executor};
use accrete::datafusion::arrow::compute::kernels::numeric::neg;
use accrete::datafusion::arrow::datatypes::DataType::Int64;
use accrete::datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use accrete::object_store::memory::InMemory;
use accrete::{Engine, Error, Model, Stores};

use crate::relay::{Meddling, Relay};
use crate::services::{Service, Services, forced, launcher, own_host};
use crate::twins::{Twins, model, rows};

async fn assert_refused(engine: &Engine, query: &str, words: &[&str]) {
    let error = engine.run(&Model::sql("t", query)).await.unwrap_err();
    assert!(matches!(error, Error::Cluster(_)), "{error:?}");
    for word in words {
        assert!(error.to_string().contains(word), "no `{word}` in: {error}");
    }
    assert!(engine.query("from t").await.is_err());
}

/// Has `engine` work for `scheduler` in this process.
fn employ(engine: Engine, scheduler: &Service) {
    let address = format!("{}:0", own_host()).parse().unwrap();
    let executor = Executor::bind(address, forced(&scheduler.name)).unwrap();
    tokio::spawn(async move { engine.run_executor(executor).await });
}

#[tokio::test(flavor = "multi_thread")]
async fn another_version() {
    let scheduler = Service::scheduler();
    let relay = Relay::to(&scheduler.name, Meddling::RaisesTheVersion);
    let executor = Service::executor(&relay.name);
    for (url, refuser) in [
        (&relay.name, "the scheduler".into()),
        (&scheduler.name, format!("the executor {}", executor.name)),
    ] {
        let words = [
            &format!("{refuser} runs accrete ")[..],
            "by accrete 9",
            "the same version",
        ];
        assert_refused(&Twins::on(forced(url)).remote, "select 1 as id", &words).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lake_that_an_executor_cannot_reach() {
    let in_memory = || {
        let stores = Stores::default().with_store("memory://m", Arc::new(InMemory::new()));
        Engine::open_with("memory://m/lake", stores).unwrap()
    };
    let words = ["the executor ", "cannot reach the lake at memory://m/lake"];
    let services = Services::start();
    assert_refused(
        &in_memory().with_cluster(services.forced()),
        "select 1 as id",
        &words,
    )
    .await;

    // As with the same path on two machines, this one could write, and no reader would find its files.
    let scheduler = Service::scheduler();
    employ(in_memory(), &scheduler);
    assert_refused(
        &in_memory().with_cluster(forced(&scheduler.name)),
        "select 1 as id",
        &words,
    )
    .await;

    // Across namespaces, no executor sees the driver's disk.
    if launcher().is_some() {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::open(&folder)
            .unwrap()
            .with_cluster(services.forced());
        assert_refused(&engine, "select 1 as id", &["cannot reach the lake at /"]).await;
    }

    let nameless = Engine::on_store(Arc::new(InMemory::new()), "lake".into());
    assert_refused(
        &nameless.with_cluster(services.forced()),
        "select 1 as id",
        &["its store has no URL"],
    )
    .await;
}

fn negation(name: &str) -> ScalarUDF {
    let run = |args: &[ColumnarValue]| Ok(neg(&args[0].to_array(1)?)?.into());
    create_udf(
        name,
        vec![Int64],
        Int64,
        Volatility::Immutable,
        Arc::new(run),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_that_an_executor_lacks() {
    let services = Services::start();
    let twins = Twins::on(services.forced());
    twins.land(&model("source", "from range(1, 3) t(id)")).await;
    // DataFusion has an `abs` too, which must not stand in for it.
    for name in ["minus", "abs"] {
        twins.remote.register_udf(negation(name));
        let (query, words) = (
            format!("select {name}(id) as id from source"),
            format!("lacks the function {name}"),
        );
        assert_refused(&twins.remote, &query, &["the executor ", &words]).await;
    }

    let scheduler = Service::scheduler();
    employ(twins.remote.clone(), &scheduler);
    let engine = twins.remote.clone().with_cluster(forced(&scheduler.name));
    let query = "select abs(id) as a, list_transform([id], lambda n: minus(n))[1] as b from source";
    let outcome = engine.run(&Model::sql("t", query)).await.unwrap();
    assert_eq!((outcome.cluster_tasks.len(), outcome.warnings), (1, vec![]));
    assert_eq!(rows(&engine, "from t").await, ["-1|-1", "-2|-2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scheduler_with_no_executor() {
    let scheduler = Service::scheduler();
    let twins = Twins::on(forced(&scheduler.name));
    assert_refused(&twins.remote, "select 1 as id", &["has no executor"]).await;
}

#[test]
fn a_scheduler_is_named_in_the_usual_ways() {
    for text in [
        "h",
        "h:50050",
        " http://h:50050/ ",
        "HTTP://h",
        "df://h:50050",
    ] {
        assert_eq!(Cluster::new(text).unwrap().to_string(), "http://h:50050");
    }
    assert_eq!(
        Cluster::new("[::1]:80").unwrap().to_string(),
        "http://[::1]:80"
    );
    for text in [
        "",
        "https://h",
        "h:port",
        "50050",
        "true",
        "h/path",
        "me:hunter2@h",
        "h?token=hunter2",
    ] {
        assert!(
            !Cluster::new(text)
                .unwrap_err()
                .to_string()
                .contains("hunter2")
        );
    }
}
