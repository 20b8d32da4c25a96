//! Z-order, the upkeep that runs do, and `optimize`.

use accrete::chrono::NaiveDateTime;
use accrete::strategy::{Append, Granularity, Merge, Microbatch};
use accrete::{Action, ClusterMethod, FileSizes, Model, Outcome};

use crate::lake::{Lake, TINY};

async fn optimize(lake: &Lake, model: &Model) -> Outcome {
    lake.engine
        .optimize(model, &Default::default())
        .await
        .unwrap()
}

async fn files_read(lake: &Lake, filter: &str) -> u64 {
    let found = Model::sql("found", format!("select * from t where {filter}"));
    let found = found.refresh_mode(accrete::strategy::RefreshMode::Full);
    lake.run(&found).await.figures.files_read
}

#[tokio::test]
async fn on_a_curve_a_filter_on_either_column_prunes() {
    let grid = "select range % 128 as x, 'name ' || (1000 + range // 128) as y from range(16384)";
    let sizes = FileSizes {
        file_rows: 256,
        ..FileSizes::default()
    };
    for (method, most_by_x, most_by_y) in [
        (ClusterMethod::Sort, 1, 64),
        (ClusterMethod::ZOrder, 20, 20),
    ] {
        let lake = Lake::new();
        let model = Model::sql("t", grid)
            .cluster_by(["x", "y"])
            .cluster_method(method)
            .file_sizes(sizes);
        lake.run(&model).await;
        assert!(files_read(&lake, "x = 70").await <= most_by_x);
        assert!(files_read(&lake, "y = 'name 1070'").await <= most_by_y);
        assert_eq!(
            lake.rows("select count(distinct x) from found").await,
            ["128"]
        );
        assert_eq!(optimize(&lake, &model).await.action, Action::Unchanged);
    }
}

#[tokio::test]
async fn runs_keep_overlaps_shallow_and_optimize_removes_them() {
    let lake = Lake::new();
    let sizes = FileSizes {
        file_rows: 64,
        ..TINY
    };
    let load = |run| {
        Model::sql(
            "t",
            format!("select (10000 + range * 100 + {run})::text as id from range(16)"),
        )
        .incremental(Append)
        .cluster_by(["id"])
        .file_sizes(sizes)
    };
    for run in 0..30 {
        lake.run(&load(run)).await;
    }
    assert!(files_read(&lake, "id = '10815'").await <= 13);
    let before = lake.rows("from t").await;
    let optimized = optimize(&lake, &load(0)).await;
    assert!(
        matches!(optimized.action, Action::Optimized { files_after: 8, .. }),
        "{optimized:?}"
    );
    assert!(
        !lake
            .log_entry("t", optimized.version.unwrap())
            .contains("\"dataChange\":true")
    );
    assert_eq!(
        (
            files_read(&lake, "id = '10815'").await,
            lake.rows("from t").await
        ),
        (1, before)
    );
    assert_eq!(optimize(&lake, &load(0)).await.action, Action::Unchanged);
}

#[tokio::test]
async fn optimize_drops_dead_rows_and_keeps_the_record_of_batches() {
    let lake = Lake::new();
    let merge = |to| {
        Model::sql("t", format!("select range as id from range({to})"))
            .incremental(Merge::new("id"))
    };
    lake.run(&merge(100)).await;
    lake.run(&merge(10)).await;
    assert_eq!(
        optimize(&lake, &merge(0)).await.action,
        Action::Optimized {
            files_before: 2,
            files_after: 1
        }
    );
    assert_eq!(
        lake.rows("select count(distinct id), count(id) from t")
            .await,
        ["100|100"]
    );

    let begin: NaiveDateTime = "2024-01-01T00:00:00".parse().unwrap();
    let daily = Model::sql(
        "b",
        "select date '2024-01-01' + range::int * 3 as day from range(4)",
    );
    let daily = daily.microbatch(Microbatch::new("day", begin, Granularity::Day));
    lake.set_clock("2024-01-10T12:00:00".parse().unwrap());
    lake.run(&daily).await;
    assert!(matches!(
        optimize(&lake, &daily).await.action,
        Action::Optimized { .. }
    ));
    assert_eq!(lake.run(&daily).await.batches.len(), 2);
}
