//! Stores that ignore conditional puts, or answer them with a conflict.

use std::sync::Arc;

use accrete::object_store::aws::AmazonS3Builder;
use accrete::strategy::Append;
use accrete::{Engine, Model};

use super::mock::{Mock, Request, error};
use super::s3_options;
use crate::lake::lines;

fn append() -> Model {
    Model::sql("t", "select 1 as id").incremental(Append)
}

async fn count(engine: &Engine) -> Vec<String> {
    lines(engine.query("select count(*) from t").await.unwrap()).await
}

fn is_probe(request: &Request) -> bool {
    request.path.contains("probe-") || String::from_utf8_lossy(&request.body).contains("probe-")
}

fn is_commit(request: &Request) -> bool {
    request.method == "PUT" && request.path.contains("_delta_log")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_that_ignores_conditions_is_read_but_never_written() {
    let mock = Mock::start();
    mock.engine().run(&append()).await.unwrap();
    let before = mock.state.lock().files.clone();
    mock.fault(|request| {
        request.headers.remove("if-none-match");
        None
    });
    let builder = AmazonS3Builder::new().with_bucket_name("b");
    let options = s3_options(&mock.endpoint).into_iter();
    let builder = options.fold(builder, |it, (key, value)| it.with_config(key, value));
    let own = Arc::new(builder.with_allow_http(true).build().unwrap());
    for engine in [mock.engine(), Engine::on_store(own, "lake".into())] {
        mock.requests();
        for _ in 0..2 {
            let refusal = engine.run(&append()).await.unwrap_err().to_string();
            assert!(
                refusal.contains("does not honour conditional puts"),
                "{refusal}"
            );
        }
        // This one has no data file, so its first write is the commit.
        assert!(engine.execute("create table empty (id int)").await.is_err());
        assert_eq!(mock.requests().iter().filter(|it| is_probe(it)).count(), 4);
        assert_eq!(count(&engine).await, ["1"]);
        assert!(mock.state.lock().files == before);
    }
    // Plain files need no condition.
    let copy = "copy (from t) to 's3://b/out.csv'";
    mock.engine().execute(copy).await.unwrap();
    assert_eq!(mock.state.lock().files["b/out.csv"], b"id\n1\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_probe_costs_three_requests_once_and_readers_none() {
    let mock = Mock::start();
    let engine = mock.engine();
    let other = Model::sql("other", "select 1 as id");
    let model = append();
    let (first, second) = tokio::join!(engine.run(&model), engine.run(&other));
    first.and(second).unwrap();
    engine.run(&model).await.unwrap();
    assert_eq!(count(&mock.engine()).await, ["2"]);
    assert_eq!(mock.requests().iter().filter(|it| is_probe(it)).count(), 3);
    assert!(
        !mock
            .state
            .lock()
            .files
            .keys()
            .any(|it| it.contains("probe"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_probe_that_failed_is_made_again() {
    for failing in [1, 2] {
        let mock = Mock::start();
        let (engine, mut puts) = (mock.engine(), 0);
        mock.fault(move |request| {
            puts += u32::from(request.method == "PUT");
            error(400, "RequestTimeout").filter(|_| request.method == "PUT" && puts == failing)
        });
        let refusal = engine.run(&append()).await.unwrap_err().to_string();
        assert!(refusal.contains("RequestTimeout"), "{refusal}");
        assert!(mock.state.lock().files.is_empty());
        engine.run(&append()).await.unwrap();
        assert_eq!(count(&engine).await, ["1"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn credentials_that_cannot_delete_can_still_commit() {
    let mock = Mock::start();
    mock.fault(|request| error(403, "AccessDenied").filter(|_| request.method == "POST"));
    mock.engine().run(&append()).await.unwrap();
    assert_eq!(count(&mock.engine()).await, ["1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_conflict_with_a_put_that_never_lands_is_tried_again() {
    let mock = Mock::start();
    let mut commits = 0;
    mock.fault(move |request| {
        commits += u32::from(is_commit(request));
        error(409, "ConditionalRequestConflict").filter(|_| is_commit(request) && commits <= 2)
    });
    let outcome = mock.engine().run(&append()).await.unwrap();
    assert_eq!(outcome.version, Some(0));
    assert_eq!(mock.requests().iter().filter(|it| is_commit(it)).count(), 3);
    assert_eq!(count(&mock.engine()).await, ["1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_conflict_with_a_put_that_lands_is_a_lost_race() {
    let mock = Mock::start();
    for _ in 0..2 {
        mock.engine().run(&append()).await.unwrap();
    }
    // The second commit is taken back, and lands again between two tries of ours.
    let path = format!("b/lake/lake/main/t/_delta_log/{:020}.json", 1);
    (mock.state.lock().files).remove("b/lake/lake/main/t/_accrete/head.json");
    let (mut rival, mut commits) = (mock.state.lock().files.remove(&path), 0);
    mock.fault(move |request| {
        commits += u32::from(is_commit(request));
        if is_commit(request) && commits == 2 {
            request.body = rival.take().unwrap();
            request.headers.insert("lands-first".into(), String::new());
        }
        error(409, "ConditionalRequestConflict").filter(|_| is_commit(request) && commits == 1)
    });
    let outcome = mock.engine().run(&append()).await.unwrap();
    assert_eq!(outcome.version, Some(2));
    assert_eq!(count(&mock.engine()).await, ["3"]);
}
