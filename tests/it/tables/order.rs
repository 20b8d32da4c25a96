//! A final `order by` orders a maintained table's files.

use std::sync::Arc;

use accrete::strategy::RefreshMode;
use accrete::{Action, FileSizes, Model};

use super::with_source;
use crate::lake::{Lake, lines_in_order};

async fn in_order(lake: &Lake, query: &str) -> Vec<String> {
    let rows = lake.engine.query(query).await.unwrap();
    lines_in_order(rows).await.unwrap()
}

#[tokio::test]
async fn a_small_table_stays_one_file_in_the_querys_order() {
    for query in [
        "select id, k from s order by k desc, id",
        "select id as a, k / 2 as b from s order by b nulls first, a desc",
        "select id, k from s order by id * (k - 1), id",
        "select id + 1 as next from s order by k, id",
        "with r as (select id, k from s order by k, id desc limit 50) select * from r",
        "select k, sum(id) as n from s group by k order by n desc, k",
    ] {
        let lake = with_source(9).await;
        let model = Model::sql("t", query).refresh_mode(RefreshMode::Incremental);
        for edit in [
            "select 1",
            "insert into s values (20, 1), (-3, null)",
            "update s set k = 2 where id = 0",
            "delete from s where id = 4",
        ] {
            lake.execute(edit).await;
            lake.run(&model).await;
            let stored = in_order(&lake, "from t").await;
            assert_eq!(stored, in_order(&lake, query).await, "{query} after {edit}");
        }
    }
}

#[tokio::test]
async fn a_large_table_gets_files_in_that_order_and_optimize_keeps_it() {
    let (lake, query) = (
        with_source(60).await,
        "select id, k from s order by k desc, id desc",
    );
    let model = Model::sql("t", query).refresh_mode(RefreshMode::Incremental);
    let model = model.file_sizes(FileSizes {
        file_rows: 1000,
        row_group_rows: 50,
        page_rows: 10,
    });
    lake.run(&model).await;
    let first = lake.files("t", "parquet");
    lake.execute("insert into s values (70, 0), (71, 2), (72, 0), (73, 1)")
        .await;
    lake.run(&model).await;
    let mut new = lake.files("t", "parquet");
    new.retain(|file| !first.contains(file));
    let new = in_order(&lake, &format!("from '{}'", new[0].display())).await;
    assert_eq!(new, ["71|2", "73|1", "72|0", "70|0"]);

    lake.engine.optimize(&model, &Arc::default()).await.unwrap();
    assert_eq!(
        in_order(&lake, "from t").await,
        in_order(&lake, query).await
    );
    assert_eq!(lake.run(&model).await.action, Action::Unchanged);
}
