//! Runs a strategy's plans and stages what they give.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::execute_stream_partitioned;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use futures::StreamExt;
use futures::future::BoxFuture;

use super::cluster::{Rows, write_clustered};
use super::curve::z_order;
use super::file::{Sink, WHOLE};
use super::retire::losses;
use super::{Layout, Rewrite};
use crate::error::{Error, Result};
use crate::table::{FileSet, NewFile, Staged, cast_exact};

/// Fills one staged change.
pub(crate) struct Writer {
    pub state: Arc<SessionState>,
    pub staged: Arc<Staged>,
    pub layout: Arc<Layout>,
}

impl Writer {
    /// Stages the rows of a whole table, and returns how many there are.
    pub async fn build(&self, rows: &LogicalPlan) -> Result<u64> {
        self.add(rows, WHOLE).await
    }

    /// Stages the rows that an increment adds, and returns how many there are.
    pub fn arrive<'a>(&'a self, rows: Option<&'a LogicalPlan>) -> BoxFuture<'a, Result<u64>> {
        match rows {
            Some(rows) => Box::pin(self.add(rows, 0)),
            None => Box::pin(futures::future::ok(0)),
        }
    }

    /// Stages an increment, and returns how many rows retire and how many arrive. `retire` gives
    /// addresses in `stored`, and `arriving` is a call of [`Self::arrive`], which runs beside it.
    pub async fn increment(
        &self,
        stored: &Arc<FileSet>,
        retire: &[LogicalPlan],
        arriving: BoxFuture<'_, Result<u64>>,
        rewrite: Rewrite,
    ) -> Result<(u64, u64)> {
        let retiring = async {
            let losses = losses(&self.state, stored, retire).await?;
            let lost = losses.values().map(|loss| loss.lost).sum();
            if lost > 0 || rewrite == Rewrite::All {
                self.settle(stored, losses, rewrite).await?;
            }
            Ok::<u64, Error>(lost)
        };
        let (arrived, retired) = futures::try_join!(arriving, retiring)?;
        // Upkeep rides on a change, so that a run with nothing new writes nothing.
        if arrived > 0 && retired == 0 && rewrite == Rewrite::AsNeeded {
            self.settle(stored, BTreeMap::new(), rewrite).await?;
        }
        Ok((retired, arrived))
    }

    /// Writes `rows` as new ones, in files fit for at least `expected_rows` of them.
    async fn add(&self, rows: &LogicalPlan, expected_rows: usize) -> Result<u64> {
        let (inputs, estimate) = self.execute(rows).await?;
        let files =
            write_clustered(&self.sink(rows, expected_rows.max(estimate)).await?, inputs).await?;
        let count = files.iter().map(NewFile::rows).sum();
        self.staged.add(files);
        Ok(count)
    }

    /// The partitions of `rows`, in the stored types, and a guess at how many rows they have.
    pub(super) async fn execute(&self, rows: &LogicalPlan) -> Result<(Vec<Rows>, usize)> {
        let plan = self.state.create_physical_plan(rows).await?;
        let estimate = StatisticsContext::new()
            .compute(plan.as_ref(), &StatisticsArgs::new())?
            .num_rows;
        let partitions = execute_stream_partitioned(plan, self.state.task_ctx())?;
        let inputs = partitions.into_iter().map(|batches| -> Rows {
            let schema = self.staged.schema().clone();
            let stored = batches.map(move |batch| {
                let batch = batch?;
                let columns = schema.fields().iter().zip(batch.columns());
                let columns = columns
                    .map(|(field, values)| cast_exact(field.name(), values, field.data_type()));
                Ok(RecordBatch::try_new(
                    schema.clone(),
                    columns.collect::<Result<_>>()?,
                )?)
            });
            stored.boxed()
        });
        Ok((inputs.collect(), estimate.get_value().copied().unwrap_or(0)))
    }

    /// Where `rows` go. A curve is fitted to the rows that follow it.
    pub(super) async fn sink(&self, rows: &LogicalPlan, expected_rows: usize) -> Result<Sink> {
        let mut layout = self.layout.clone();
        if !layout.curve.is_empty() {
            let position = z_order(&self.state, rows, &layout.curve).await?;
            let position = self
                .state
                .create_physical_expr(position, &self.staged.schema().clone().try_into()?)?;
            Arc::make_mut(&mut layout)
                .order
                .push(PhysicalSortExpr::new_default(position));
        }
        Ok(Sink {
            state: self.state.clone(),
            staged: self.staged.clone(),
            layout,
            expected_rows,
            sorts_all: false,
        })
    }
}
