//! The library leaves its host's globals alone. This is a test binary of its own, so that no other test shares them.

use accrete::strategy::Merge;
use accrete::{Engine, Model};

#[tokio::test]
async fn opening_an_engine_and_running_a_model_changes_no_global() {
    let globals = || {
        let stack = (
            recursive::get_minimum_stack_size(),
            recursive::get_stack_allocation_size(),
        );
        (stack, tracing::dispatcher::has_been_set())
    };
    let before = globals();
    let lake = tempfile::tempdir().unwrap();
    let engine = Engine::open(&lake).unwrap();
    let model = |v: u8| {
        let query = format!("select range as id, {v} as v from range(10)");
        Model::sql("t", query).incremental(Merge::new("id"))
    };
    engine.run(&model(1)).await.unwrap();
    assert_eq!(
        engine.run(&model(2)).await.unwrap().figures.rows_updated,
        10
    );
    assert_eq!(globals(), before);
}
