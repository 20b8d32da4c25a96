//! Runs a strategy's plans, and adds the resulting files to an uncommitted table version.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::{LogicalPlan, Union};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use itertools::Itertools;

use super::Rewrite;
use super::cluster::{Rows, write_clustered};
use super::file::Sink;
use super::index::{Indexer, Occasion};
use super::retire::deletes;
use super::z_order::z_order;
use crate::delta::cast_batch;
use crate::error::{Error, Result};
use crate::exec::{JOBS_AT_ONCE, Offload, Runnable};
use crate::metrics::OperatorMetrics;
use crate::phase::Phase;
use crate::scan::FileSet;
use crate::table::{Layout, NewFile, Staged, WriteHints};

/// Fills one staged change.
#[derive(Clone)]
pub(crate) struct Writer {
    pub state: Arc<SessionState>,
    pub staged: Arc<Staged>,
    pub layout: Arc<Layout>,
}

impl Writer {
    /// Stages the rows of a whole table, and returns how many there are.
    pub async fn build(&self, rows: &LogicalPlan) -> Result<u64> {
        let count = self.add(rows, WriteHints::WHOLE).await?;
        self.update_indexes(Occasion::Build).await?;
        Ok(count)
    }

    /// Stages the rows that an increment adds, and returns how many there are.
    pub fn arrive<'a>(&'a self, rows: Option<&'a LogicalPlan>) -> BoxFuture<'a, Result<u64>> {
        match rows {
            Some(rows) => Box::pin(self.add(rows, WriteHints::default())),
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
            let deletes = deletes(&self.state, stored, retire).await?;
            let deleted = deletes.values().map(|it| it.deleted).sum();
            if deleted > 0 || rewrite == Rewrite::All {
                (Phase::Write.time(self.apply_deletes(stored, deletes, rewrite).boxed())).await?;
            }
            Ok::<u64, Error>(deleted)
        };
        let (arrived, retired) = futures::try_join!(arriving, retiring)?;
        // Compaction happens only alongside a change, so that a run with nothing new writes nothing.
        if arrived > 0 && retired == 0 && rewrite == Rewrite::AsNeeded {
            let compacting = self.apply_deletes(stored, BTreeMap::new(), rewrite);
            Phase::Write.time(compacting.boxed()).await?;
        }
        self.update_indexes(Occasion::Increment).await?;
        Ok((retired, arrived))
    }

    /// Writes `rows` as new ones.
    pub(super) async fn add(&self, rows: &LogicalPlan, hints: WriteHints) -> Result<u64> {
        let files = self.write(rows, hints).await?;
        let count = files.iter().map(NewFile::rows).sum();
        self.staged.add(files);
        Ok(count)
    }

    /// Writes `rows` as data files, here or on workers.
    pub fn write<'a>(
        &'a self,
        rows: &'a LogicalPlan,
        hints: WriteHints,
    ) -> BoxFuture<'a, Result<Vec<NewFile>>> {
        Box::pin(async move {
            let (writer, mut hints) = self.gathering(hints).await?;
            let rows = Runnable::new(&self.state, rows).await;
            if let Some(job) = rows.job(true).await? {
                let writing = job.write(writer.staged, writer.layout, hints);
                return Phase::Write.time(writing).await;
            }
            let title = match hints.sorts_all {
                true => "rewrite stored files",
                false => "write new rows",
            };
            let execution = rows.start(Phase::Write, title).await?;
            let estimate = StatisticsContext::new()
                .compute(execution.plan.as_ref(), &StatisticsArgs::new())?
                .num_rows;
            hints.expected_rows = (hints.expected_rows).max(*estimate.get_value().unwrap_or(&0));
            let sink = writer.sink(rows.plan(), hints).await?;
            let write = |inputs: Vec<SendableRecordBatchStream>| {
                let stored = |rows| as_stored(rows, self.staged.schema().clone());
                let mut inputs = inputs.into_iter().map(stored).collect_vec();
                // Otherwise each input would get files of its own.
                if hints.sorts_all && sink.layout.order.is_empty() {
                    inputs = vec![futures::stream::iter(inputs).flatten().boxed()];
                }
                write_clustered(&sink, inputs).boxed()
            };
            (execution.consume("ParquetWriter", &sink.metrics, write)).await
        })
    }

    /// Writes the rows of each of `groups`, which come from files, into files that do not overlap.
    pub async fn write_again(&self, groups: Vec<LogicalPlan>) -> Result<Vec<Vec<NewFile>>> {
        let mut writer = self.clone();
        if groups.len() > 1 && Offload::of(&self.state).is_some() {
            let all = groups.iter().cloned().map(Arc::new).collect();
            let all = LogicalPlan::Union(Union::try_new(all)?);
            writer.state = Offload::spreading(&self.state, &all).await?;
        }
        let at_once = match Offload::is_spreading(&writer.state) {
            true => JOBS_AT_ONCE,
            false => 1,
        };
        let writes = groups
            .iter()
            .map(|rows| writer.write(rows, WriteHints::AGAIN));
        let writes = futures::stream::iter(writes.collect_vec());
        writes.buffered(at_once).try_collect().await
    }

    /// Where `rows` go. A curve is fitted to the rows that follow it.
    pub async fn sink(&self, rows: &LogicalPlan, hints: WriteHints) -> Result<Sink> {
        let mut layout = self.layout.clone();
        if !layout.curve.is_empty() {
            let position = z_order(&self.state, rows, &layout.curve).await?;
            let position = self
                .state
                .create_physical_expr(position, &self.staged.schema().clone().try_into()?)?;
            Arc::make_mut(&mut layout)
                .order
                .push(PhysicalSortExpr::new_default(position).nulls_last());
        }
        Ok(Sink {
            state: self.state.clone(),
            staged: self.staged.clone(),
            indexers: Indexer::all(&self.state, &self.staged, &layout, hints),
            layout,
            hints,
            first_run: 0,
            metrics: OperatorMetrics::default(),
        })
    }
}

/// The leading columns of `rows`, in the stored types.
pub(crate) fn as_stored(rows: SendableRecordBatchStream, schema: SchemaRef) -> Rows {
    rows.map(move |batch| cast_batch(&batch?, &schema)).boxed()
}
