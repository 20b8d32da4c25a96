//! A fault at every request of a refresh that changes rows and state.

use std::sync::Arc;
use std::time::Duration;

use accrete::object_store::ObjectStore;
use accrete::object_store::memory::InMemory;
use accrete::strategy::RefreshMode;
use accrete::{Action, Engine, Model, VacuumOptions};

use crate::faults::store::{Fault, Faulty};
use crate::lake::{TINY, lines};

const QUERY: &str = "select k, sum(v) as total, max(v) as most from a group by k";

fn engine(store: Arc<dyn ObjectStore>) -> Engine {
    Engine::on_store(store, "lake".into())
}

async fn rows(engine: &Engine, query: &str) -> Vec<String> {
    lines(engine.query(query).await.unwrap()).await
}

/// The table has its old rows or its new ones, and its state fits them: the next change adds up.
async fn survives(fault: Fault) {
    let model = Model::sql("m", QUERY).file_sizes(TINY);
    let model = model.refresh_mode(RefreshMode::Incremental);
    let start = Arc::new(InMemory::new());
    let first = engine(start.clone());
    let create = "create table a as select range % 3 as k, range as v from range(40)";
    first.execute(create).await.unwrap();
    first.run(&model).await.unwrap();
    let update = "update a set v = -v where v in (4, 39)";
    first.execute(update).await.unwrap();
    let (old, new) = (rows(&first, "from m").await, rows(&first, QUERY).await);

    let mut expected = None;
    for request in 0.. {
        let store = Arc::new(start.fork());
        let faulty = Arc::new(Faulty::new(store.clone(), fault, request));
        let result = engine(faulty.clone()).run(&model).await;
        if !faulty.plan.has_struck() {
            assert!(request > 2 && result.is_ok(), "{result:?}");
            break;
        }
        let (engine, trial) = (engine(store), format!("request {request} gave {result:?}"));
        let stored = rows(&engine, "from m").await;
        assert!(stored == new || result.is_err() && stored == old, "{trial}");
        if faulty.plan.writes.lock().is_empty() {
            continue;
        }
        let everything = VacuumOptions {
            retain: Some(Duration::ZERO),
            dry_run: false,
        };
        engine.vacuum("m", everything).await.unwrap();
        engine.execute("insert into a values (1, 7)").await.unwrap();
        let action = engine.run(&model).await.unwrap().action;
        assert!(matches!(action, Action::Incremented { .. }), "{trial}");
        if expected.is_none() {
            expected = Some(rows(&engine, QUERY).await);
        }
        assert_eq!(Some(rows(&engine, "from m").await), expected, "{trial}");
    }
}

#[tokio::test]
async fn a_request_that_is_not_confirmed() {
    survives(Fault::Unconfirmed).await;
}

#[tokio::test]
async fn a_crash() {
    survives(Fault::Crash).await;
}

#[tokio::test]
async fn a_full_disk() {
    survives(Fault::Full).await;
}
