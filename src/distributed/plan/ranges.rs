//! Gives each task of a clustered write one range of the table's order, so that files do not overlap.
//!
//! Ballista shuffles only by hash, so each row gets a label that hashes to its range's partition.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::compute::{concat_batches, take};
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::hash_utils::create_hashes;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{Partitioning, PhysicalSortExpr};
use datafusion::physical_plan::repartition::{REPARTITION_RANDOM_STATE, RepartitionExec};
use futures::StreamExt;
use futures::stream::BoxStream;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::draft::MAX_TASKS;
use super::{Plan, Site, StepExec, StepKind};
use crate::delta::cast_batch;
use crate::distributed::wire::{Blob, SortSpec};
use crate::error::Result;
use crate::prune::partition_point;

const LABEL: &str = "__accrete_range";

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::distributed) struct RangeLabels {
    order: SortSpec,
    /// The first keys of each range after the first.
    starts: Blob,
    labels: Vec<u32>,
}

/// Some of the rows that a write will have.
pub(in crate::distributed) struct Sample {
    order: SortSpec,
    schema: SchemaRef,
    keys: Vec<ArrayRef>,
    rows: Rows,
    /// How many of them each partition gave.
    lengths: Vec<usize>,
}

impl Sample {
    /// `partitions` have the table's columns. Only those that `order` uses need values.
    pub fn new(
        partitions: &[RecordBatch],
        schema: &SchemaRef,
        order: &SortSpec,
        site: &Site,
    ) -> Result<Self> {
        let sort = order.keys(schema, site)?;
        let keys = keys_of(&concat_batches(schema, partitions)?, &sort)?;
        Ok(Self {
            order: order.clone(),
            schema: schema.clone(),
            rows: converter(&sort, schema)?.convert_columns(&keys)?,
            keys,
            lengths: partitions.iter().map(RecordBatch::num_rows).collect(),
        })
    }

    /// Whether the partitions are already disjoint ranges, but for some overlap between neighbours.
    pub fn is_in_ranges(&self) -> bool {
        let (mut rows, mut edges) = (self.rows.iter(), Vec::new());
        for length in &self.lengths {
            let span = rows.by_ref().take(*length).minmax().into_option();
            let span = span.filter(|(low, high)| low < high);
            edges.extend(
                span.into_iter()
                    .flat_map(|(low, high)| [(low, 1), (high, -1)]),
            );
        }
        let mut depth = 0;
        edges.into_iter().sorted().all(|(_, step)| {
            depth += step;
            depth <= 2
        })
    }

    /// `plan` in about `count` ranges. `None` if so many keys are equal that few tasks would do all the work.
    pub fn shuffle(&self, plan: Plan, count: usize, site: &Arc<Site>) -> Result<Option<Plan>> {
        let (count, row) = (count.min(MAX_TASKS), |at: &u32| self.rows.row(*at as usize));
        let sorted = (0..self.rows.num_rows() as u32)
            .sorted_by_key(row)
            .collect_vec();
        let starts =
            (0..count).filter_map(|range| sorted.get(range * sorted.len() / count).copied());
        let starts = starts
            .dedup_by(|a, b| row(a) == row(b))
            .skip(1)
            .collect_vec();
        let ranges = starts.len() + 1;
        if 4 * ranges < count {
            return Ok(None);
        }
        let starts = UInt32Array::from(starts);
        let starts: Vec<_> =
            (self.keys.iter().map(|keys| take(keys, &starts, None))).try_collect()?;
        let work = StepKind::Label(RangeLabels {
            order: self.order.clone(),
            starts: Blob::of_arrays(starts)?,
            labels: labels(ranges)?,
        });
        let (fields, label) = (
            self.schema.fields(),
            Field::new(LABEL, DataType::UInt32, false),
        );
        let labelled: Fields = fields.iter().cloned().chain([Arc::new(label)]).collect();
        let labelled = StepExec::new(work, Arc::new(Schema::new(labelled)), vec![plan], site);
        let by = Partitioning::Hash(vec![Arc::new(Column::new(LABEL, fields.len()))], ranges);
        Ok(Some(Arc::new(RepartitionExec::try_new(
            Arc::new(labelled),
            by,
        )?)))
    }
}

impl RangeLabels {
    /// `input` as `labelled`, which is the table's columns and the label.
    pub(super) fn label(
        &self,
        input: SendableRecordBatchStream,
        labelled: SchemaRef,
        site: &Site,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let table = Arc::new(labelled.project(&(0..labelled.fields().len() - 1).collect_vec())?);
        let (order, labels) = (self.order.keys(&table, site)?, self.labels.clone());
        let converter = converter(&order, &table)?;
        let starts = converter.convert_columns(&self.starts.arrays()?)?;
        let batches = input.map(move |batch| {
            let batch = cast_batch(&batch?, &table)?;
            let rows = converter.convert_columns(&keys_of(&batch, &order)?)?;
            let label =
                |row| labels[partition_point(starts.num_rows(), |at| starts.row(at) <= row)];
            let mut columns = batch.columns().to_vec();
            columns.push(Arc::new(UInt32Array::from_iter_values(
                rows.iter().map(label),
            )));
            Ok(RecordBatch::try_new(labelled.clone(), columns)?)
        });
        Ok(batches.boxed())
    }
}

fn keys_of(rows: &RecordBatch, order: &[PhysicalSortExpr]) -> Result<Vec<ArrayRef>> {
    let values = |key: &PhysicalSortExpr| key.expr.evaluate(rows)?.into_array(rows.num_rows());
    Ok(order.iter().map(values).try_collect()?)
}

fn converter(order: &[PhysicalSortExpr], columns: &Schema) -> Result<RowConverter> {
    let field = |key: &PhysicalSortExpr| {
        Ok(SortField::new_with_options(
            key.expr.data_type(columns)?,
            key.options,
        ))
    };
    Ok(RowConverter::new(
        order.iter().map(field).collect::<Result<_>>()?,
    )?)
}

/// For each of `count` partitions, a number that hashes to it. A wrong one would cost only overlap.
fn labels(count: usize) -> Result<Vec<u32>> {
    let tried = 64 * count as u32;
    let numbers: ArrayRef = Arc::new(UInt32Array::from_iter_values(0..tried));
    let (mut hashes, mut labels) = (vec![0; tried as usize], vec![0; count]);
    create_hashes(
        &[numbers],
        REPARTITION_RANDOM_STATE.random_state(),
        &mut hashes,
    )?;
    for (number, hash) in (0..tried).zip(hashes) {
        labels[(hash % count as u64) as usize] = number;
    }
    Ok(labels)
}
