//! Many files, partitions and columns: requests and files grow no faster than the input.
//! The `breadth` benchmark has the full sizes.

use std::sync::Arc;

use accrete::datafusion::arrow::array::{Int64Array, RecordBatch};
use accrete::datafusion::parquet::arrow::ArrowWriter;
use accrete::strategy::{InsertOverwrite, Merge, PartitionBy};
use accrete::{FileSizes, Meter, Model, RunOptions};
use itertools::Itertools;
use serde_json::json;

use crate::lake::Lake;
use crate::support::{Ran, TestProject};

fn parquet(id: i64) -> Vec<u8> {
    let ids = Arc::new(Int64Array::from(vec![id]));
    let batch = RecordBatch::try_from_iter([("id", ids as _)]).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

async fn requests(lake: &Lake, model: &Model) -> u64 {
    let meter = Arc::<Meter>::default();
    let options = RunOptions {
        meter: meter.clone(),
        ..RunOptions::default()
    };
    lake.engine.run_with(model, options).await.unwrap();
    meter.requests()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_small_source_file_costs_two_requests_and_all_share_a_data_file() {
    let lake = Lake::new();
    for id in 0..500 {
        std::fs::write(
            lake.folder.path().join(format!("{id}.parquet")),
            parquet(id),
        )
        .unwrap();
    }
    let made = requests(&lake, &Model::sql("t", "from '*.parquet'")).await;
    // A run also hashes up to 64 small files.
    assert!(made <= 2 * 500 + 64 + 20, "{made}");
    let rows = lake.rows("select count(*), sum(id) from t").await;
    assert_eq!(rows, ["500|124750"]);
    assert_eq!(lake.files("t", "parquet").len(), 1);
}

#[cfg(unix)]
#[test]
fn a_source_may_have_more_files_than_can_be_open() {
    let model = "{{ config(materialized='table') }} from 'in/*.parquet' union all from 'in/*.csv'";
    let project = TestProject::new(&[("models/t.sql", model)]);
    for id in 0..400 {
        project.write(&format!("in/{id}.parquet"), parquet(id));
        project.write(&format!("in/{id}.csv"), format!("id\n{id}\n"));
    }
    let accrete = project.command(&[]);
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", "ulimit -n 128 && exec \"$0\" run"]);
    limited
        .arg(accrete.get_program())
        .current_dir(project.root());
    for (name, value) in accrete.get_envs() {
        match value {
            Some(value) => limited.env(name, value),
            None => limited.env_remove(name),
        };
    }
    Ran::of(&mut limited).exits(0);
    let rows = project.rows("select count(*), count(distinct id) from t");
    assert_eq!(rows, json!([[800, 400]]));
}

#[tokio::test(flavor = "multi_thread")]
async fn small_partitions_share_files_and_are_overwritten_in_few_requests() {
    let lake = Lake::new();
    let by = InsertOverwrite::new(["shop", "day"].map(PartitionBy::column).into());
    let model = |run: u32| {
        let rows = format!(
            "select range % 100 as shop, range // 100 % 100 as day, {run} as run from range(20000) where range % {run} = 0"
        );
        Model::sql("t", rows).incremental(by.clone())
    };
    for run in [1, 2] {
        let made = requests(&lake, &model(run)).await;
        assert!(made <= 60, "{made}");
    }
    let partitions = "select run, count(*), count(distinct (shop, day)) from t group by run";
    assert_eq!(
        lake.rows(partitions).await,
        ["1|10000|5000", "2|10000|5000"]
    );
    assert!(lake.files("t", "parquet").len() <= 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_of_unknown_size_that_is_sorted_gets_few_files() {
    let lake = Lake::new();
    let sizes = FileSizes {
        page_rows: 100,
        ..FileSizes::default()
    };
    let by = InsertOverwrite::new(vec![PartitionBy::column("part")]);
    for first in [0, 1000] {
        let rows = format!("select unnest(range(20000)) % 1000 + {first} as part");
        lake.run(
            &Model::sql("t", rows)
                .incremental(by.clone())
                .file_sizes(sizes),
        )
        .await;
    }
    assert_eq!(lake.files("t", "parquet").len(), 1 + 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wide_table_takes_no_more_requests_than_a_narrow_one_but_for_its_footer() {
    let mut made = Vec::new();
    for width in [3, 300] {
        let lake = Lake::new();
        let model = |first: u32| {
            let mut columns =
                (0..width).map(|column| format!("range + {first} + {column} as Col{column}"));
            let columns = columns.join(", ");
            let rows = format!("select range as id, {columns} from range({first}, {first} + 100)");
            Model::sql("t", rows).incremental(Merge::new("id"))
        };
        lake.run(&model(0)).await;
        made.push(requests(&lake, &model(90)).await);
        let sums = format!(
            "select count(*), sum(col{} - col0), sum(col0 - id) from t",
            width - 1
        );
        assert_eq!(
            lake.rows(&sums).await,
            [format!("190|{}|9000", 190 * (width - 1))]
        );
        assert_eq!(lake.files("t", "parquet").len(), 3);
    }
    assert!(made[1] <= made[0] + 2, "{made:?}");
}
