//! Many source files, partitions and columns, each at a fifth of its full size and at all of it.
//! Time that grows with the input is five times as long. Few files may be open at once.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use accrete::datafusion::arrow::array::{Int64Array, RecordBatch};
use accrete::datafusion::parquet::arrow::ArrowWriter;
use accrete::strategy::{InsertOverwrite, Merge, PartitionBy};
use accrete::{MemoryLimit, Model};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::apart;
use crate::fixture::report;

const ROWS_PER_FILE: u64 = 10;
const ROWS_PER_PARTITION: u64 = 200;
const WIDE_ROWS: u64 = 20_000;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
enum Shape {
    Files,
    /// Its filter does not name the partition, so the full query runs too, to see that none is split.
    Partitions,
    /// Its filter selects by the partition's column.
    NamedPartitions,
    Columns,
}

/// The first run builds a table, and the second replaces half of its rows.
#[derive(Serialize, Deserialize)]
pub struct Step {
    shape: Shape,
    size: u64,
    run: u64,
}

impl Step {
    fn rows(&self) -> u64 {
        match self.shape {
            Shape::Files => self.size * ROWS_PER_FILE,
            Shape::Partitions | Shape::NamedPartitions => self.size * ROWS_PER_PARTITION,
            Shape::Columns => WIDE_ROWS,
        }
    }

    pub fn model(&self) -> Model {
        let (Self { size, run, .. }, rows) = (self, self.rows());
        let tested = match self.shape {
            Shape::NamedPartitions => "part",
            _ => "id",
        };
        let from = format!("from range({rows}) ids(id) where {tested} % {run} = 0");
        match self.shape {
            Shape::Files => Model::sql(
                "t",
                format!("select *, {run} as run from 'in/*.parquet' where id % {run} = 0"),
            )
            .incremental(Merge::new("id")),
            Shape::Partitions | Shape::NamedPartitions => {
                Model::sql("t", format!("select id, id % {size} as part {from}"))
                    .incremental(InsertOverwrite::new(vec![PartitionBy::column("part")]))
            }
            Shape::Columns => {
                let column = |n: u64| match n % 4 {
                    0 => format!("'text ' || id % {n} as c{n}"),
                    _ => format!("id * {n} + {run} as c{n}"),
                };
                let columns = (1..*size).map(column).join(", ");
                Model::sql("t", format!("select id, {columns} {from}"))
                    .incremental(Merge::new("id"))
            }
        }
    }
}

pub fn bench() {
    if !apart::is_wanted("breadth") {
        return;
    }
    let shapes = [
        (Shape::Files, 50_000),
        (Shape::Partitions, 10_000),
        (Shape::NamedPartitions, 10_000),
        (Shape::Columns, 1000),
    ];
    let sizes = (shapes.into_iter()).flat_map(|(shape, full)| [(shape, full / 5), (shape, full)]);
    let lines = sizes.map(|(shape, size)| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        if let Shape::Files = shape {
            land(&folder.path().join("in"), size);
        }
        let [build, increment] = [1, 2].map(|run| {
            let step = Step { shape, size, run };
            let rows = step.rows() / run;
            let cost = apart::Step::Breadth(step).run(folder.path(), MemoryLimit::default());
            assert_eq!(cost.rows_inserted + cost.rows_updated, rows);
            assert_eq!(cost.rows_deleted + cost.rows_updated, rows * (run - 1));
            cost
        });
        let peak = build.peak_bytes.max(increment.peak_bytes) / 1_000_000;
        let [build, increment] = [build, increment].map(|cost| cost.seconds * 1000.0);
        format!("{shape:?},{size},{build:.0},{increment:.0},{peak}").to_lowercase()
    });
    let header = "shape,size,build_ms,increment_ms,peak_mb";
    report("breadth", header, &lines.collect_vec());
}

fn land(folder: &Path, files: u64) {
    std::fs::create_dir_all(folder).unwrap();
    for file in 0..files {
        let ids = (file * ROWS_PER_FILE..(file + 1) * ROWS_PER_FILE).map(|id| id as i64);
        let ids = Arc::new(Int64Array::from_iter_values(ids));
        let batch = RecordBatch::try_from_iter([("id", ids.clone() as _), ("amount", ids as _)]);
        let (batch, path) = (batch.unwrap(), folder.join(format!("{file:06}.parquet")));
        let mut writer =
            ArrowWriter::try_new(File::create(path).unwrap(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        writer.close().unwrap();
    }
}
