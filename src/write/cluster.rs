//! Writes rows in cluster order, sorting only those that do not come in order.
//!
//! Each input partition is written as it comes for as long as it stays in order. What is left of
//! all of them, which is everything if they are small or shuffled, is sorted once, together.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::{
    SortColumn, concat_batches, lexsort_to_indices, take_record_batch,
};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::DataFusionError;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::stream::{EmptyRecordBatchStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::file::{FileWriter, ROW_GROUP_BYTES, SLAB_ROWS, Sink, logical_size};
use super::order::Neighbours;
use crate::error::{Error, Result};
use crate::table::NewFile;
use crate::task::side_by_side;

/// Memory for sorting each input partition, beyond which the sort spills to disk.
const SORT_MEMORY: usize = 256 << 20;

/// Rows in the table's schema.
pub(super) type Rows = BoxStream<'static, Result<RecordBatch>>;

/// The rows of one input that are not written yet.
#[derive(Default)]
struct Leftover {
    head: Vec<RecordBatch>,
    rest: Option<Rows>,
}

pub(super) async fn write_clustered(sink: &Sink, inputs: Vec<Rows>) -> Result<Vec<NewFile>> {
    let last_run = inputs.len();
    let runs = inputs
        .into_iter()
        .enumerate()
        .map(|(run, input)| write_while_ordered(sink.clone(), run, input));
    let (files, leftovers): (Vec<_>, Vec<_>) = side_by_side(runs.collect::<Vec<_>>())
        .await?
        .into_iter()
        .unzip();
    let mut rows = if leftovers.iter().all(|leftover| leftover.rest.is_none()) {
        let batches = sort_in_memory(
            sink,
            leftovers
                .into_iter()
                .flat_map(|leftover| leftover.head)
                .collect(),
        )?;
        futures::stream::iter(batches).map(Ok).boxed()
    } else {
        sort_spilling(sink, leftovers)?
    };
    let mut writer = FileWriter::new(sink, last_run);
    while let Some(batch) = rows.try_next().await? {
        writer.write(batch).await?;
    }
    let sorted = writer.finish().await?;
    Ok(files.into_iter().flatten().chain(sorted).collect())
}

async fn write_while_ordered(
    sink: Sink,
    run: usize,
    mut input: Rows,
) -> Result<(Vec<NewFile>, Leftover)> {
    let mut order = Neighbours::new(&sink.layout.order);
    let mut writer = FileWriter::new(&sink, run);
    let mut left = Leftover::default();
    let (mut rows, mut bytes) = (0, 0);
    let mut ordered = !sink.sorts_all || sink.layout.order.is_empty();
    // Nothing is written until there is enough for a row group, so that small inputs share a file.
    // Files end with partitions anyway, so ordered input that has those need not wait as long.
    let group_rows = sink.layout.sizes.row_group_rows;
    let enough = |ordered| {
        if ordered && sink.layout.partition_keys > 0 {
            group_rows.min(SLAB_ROWS)
        } else {
            group_rows
        }
    };
    while rows < enough(ordered) && bytes < ROW_GROUP_BYTES {
        let Some(batch) = input.try_next().await? else {
            return Ok((Vec::new(), left));
        };
        ordered = ordered && order.in_order(&batch)?;
        rows += batch.num_rows();
        bytes += logical_size(&batch);
        left.head.push(batch);
    }
    while ordered {
        for batch in std::mem::take(&mut left.head) {
            writer.write(batch).await?;
        }
        let Some(batch) = input.try_next().await? else {
            return Ok((writer.finish().await?, left));
        };
        ordered = order.in_order(&batch)?;
        left.head.push(batch);
    }
    left.rest = Some(input);
    Ok((writer.finish().await?, left))
}

fn sort_in_memory(sink: &Sink, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
    let mut order = Neighbours::new(&sink.layout.order);
    if batches.iter().try_fold(true, |ordered, batch| {
        Ok::<_, Error>(ordered && order.in_order(batch)?)
    })? {
        return Ok(batches);
    }
    let all = concat_batches(sink.staged.schema(), &batches)?;
    let keys = sink
        .layout
        .order
        .iter()
        .map(|key| key.evaluate_to_sort_column(&all));
    let mut keys = keys.collect::<Result<Vec<_>, _>>()?;
    // Ties keep the order they came in, which often clusters other columns for free.
    let position = UInt32Array::from_iter_values(0..all.num_rows() as u32);
    keys.push(SortColumn {
        values: Arc::new(position),
        options: None,
    });
    Ok(vec![take_record_batch(
        &all,
        &lexsort_to_indices(&keys, None)?,
    )?])
}

fn sort_spilling(sink: &Sink, leftovers: Vec<Leftover>) -> Result<Rows> {
    let schema = sink.staged.schema();
    let inputs = leftovers.into_iter().map(|Leftover { head, rest }| {
        let rows = futures::stream::iter(head)
            .map(Ok)
            .chain(futures::stream::iter(rest).flatten());
        Arc::new(Once {
            schema: schema.clone(),
            rows: Mutex::new(Some(rows.boxed())),
        }) as Arc<dyn PartitionStream>
    });
    let inputs: Vec<_> = inputs.collect();
    let pool = Arc::new(FairSpillPool::new(SORT_MEMORY * inputs.len()));
    let context = TaskContext::default().with_runtime(
        RuntimeEnvBuilder::new()
            .with_memory_pool(pool)
            .build_arc()?,
    );
    let input = Arc::new(StreamingTableExec::try_new(
        schema.clone(),
        inputs,
        None,
        [],
        false,
        None,
    )?);
    let sorted = match LexOrdering::new(sink.layout.order.clone()) {
        Some(order) => {
            let runs =
                Arc::new(SortExec::new(order.clone(), input).with_preserve_partitioning(true));
            execute_stream(
                Arc::new(SortPreservingMergeExec::new(order, runs)),
                Arc::new(context),
            )?
        }
        None => execute_stream(input, Arc::new(context))?,
    };
    Ok(sorted.map_err(Error::from).boxed())
}

/// A stream that is already running, as the input of a DataFusion operator.
struct Once {
    schema: SchemaRef,
    rows: Mutex<Option<Rows>>,
}

impl std::fmt::Debug for Once {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Once")
    }
}

impl PartitionStream for Once {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        match self.rows.lock().take() {
            Some(rows) => Box::pin(RecordBatchStreamAdapter::new(
                self.schema.clone(),
                rows.map_err(DataFusionError::from),
            )),
            None => Box::pin(EmptyRecordBatchStream::new(self.schema.clone())),
        }
    }
}
