//! Runs a strategy's plans and stages what they give.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::{execute_stream, execute_stream_partitioned};
use futures::{StreamExt, TryStreamExt};

use super::Layout;
use super::cluster::{Rows, write_clustered};
use super::file::Sink;
use super::retire::{Loss, Retired};
use super::upkeep::{Candidate, rewrites};
use crate::error::{Error, Result};
use crate::table::{Edit, FileSet, FileTable, NewFile, Staged, cast_exact};

/// Which stored files a change rewrites.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Rewrite {
    /// Those that are mostly dead, and a few small ones.
    AsNeeded,
    /// All, since they hold values that the new schema must not show.
    All,
}

/// Fills one staged change.
pub(crate) struct Writer {
    pub state: Arc<SessionState>,
    pub staged: Arc<Staged>,
    pub layout: Arc<Layout>,
}

impl Writer {
    /// Stages the rows of a whole table, and returns how many there are.
    pub async fn build(&self, rows: &LogicalPlan) -> Result<u64> {
        self.add(self.execute(rows).await?.0, self.layout.sizes.file_rows / 4)
            .await
    }

    /// Stages an increment, and returns how many rows retire and how many arrive. `retire` gives
    /// addresses in `stored`, and `arrive` the table's columns.
    pub async fn increment(
        &self,
        stored: &Arc<FileSet>,
        retire: &[LogicalPlan],
        arrive: Option<&LogicalPlan>,
        rewrite: Rewrite,
    ) -> Result<(u64, u64)> {
        let arriving = async {
            let Some(rows) = arrive else { return Ok(0) };
            // The partitions of an increment are the likeliest to be overwritten again, so each gets
            // a file, unless they are many: then upkeep would only merge the files again.
            let (rows, estimate) = self.execute(rows).await?;
            let sizes = self.layout.sizes;
            self.add(
                rows,
                (estimate / 6).min(sizes.file_rows / 4).max(sizes.page_rows),
            )
            .await
        };
        let retiring = async {
            let losses = self.losses(stored, retire).await?;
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

    async fn losses(
        &self,
        stored: &FileSet,
        plans: &[LogicalPlan],
    ) -> Result<BTreeMap<usize, Loss>> {
        let mut retired = Retired::default();
        for plan in plans {
            let mut addresses = execute_stream(
                self.state.create_physical_plan(plan).await?,
                self.state.task_ctx(),
            )?;
            while let Some(batch) = addresses.try_next().await? {
                retired.extend(&batch)?;
            }
        }
        retired.losses(stored).await
    }

    /// Drops the files that have no rows left, rewrites some, and marks dead rows in the others.
    async fn settle(
        &self,
        stored: &Arc<FileSet>,
        mut losses: BTreeMap<usize, Loss>,
        rewrite: Rewrite,
    ) -> Result<()> {
        let mut candidates = Vec::new();
        for (position, file) in stored.files.iter().enumerate() {
            let loss = losses.get(&position);
            let live = match loss {
                Some(loss) => loss.live,
                None => file.live_rows().await?,
            };
            if live == 0 {
                self.staged.remove(position);
                losses.remove(&position);
                continue;
            }
            let spoiled =
                loss.is_some_and(|loss| !self.layout.deletion_vectors || loss.dead.len() >= live);
            candidates.push(Candidate {
                position,
                live,
                bytes: file.size,
                spoiled: spoiled || rewrite == Rewrite::All,
            });
        }
        let groups = rewrites(&candidates, self.layout.sizes)
            .into_iter()
            .map(|group| {
                let changes_rows =
                    rewrite == Rewrite::All || group.iter().any(|file| losses.contains_key(file));
                let files = group.into_iter().map(|file| {
                    (
                        file,
                        losses
                            .remove(&file)
                            .map(|loss| loss.dead)
                            .unwrap_or_default(),
                    )
                });
                (
                    files.collect::<BTreeMap<_, _>>(),
                    if changes_rows {
                        Edit::Rows
                    } else {
                        Edit::Layout
                    },
                )
            });
        let groups: Vec<_> = groups.collect();
        let rewriting = async {
            for (files, edit) in groups {
                let old: Vec<_> = files.keys().copied().collect();
                let survivors =
                    provider_as_source(Arc::new(FileTable::new(stored.clone()).only(files)));
                let survivors = LogicalPlanBuilder::scan("survivors", survivors, None)?.build()?;
                // As one input, since each would get files of its own.
                let survivors = futures::stream::iter(self.execute(&survivors).await?.0)
                    .flatten()
                    .boxed();
                let files =
                    write_clustered(&self.sink(self.layout.sizes.file_rows / 4), vec![survivors])
                        .await?;
                self.staged.replace(&old, files, edit);
            }
            Ok(())
        };
        let dead = losses
            .into_iter()
            .map(|(file, loss)| (file, loss.dead))
            .collect();
        futures::try_join!(self.staged.mark_dead(dead), rewriting).map(drop)
    }

    /// The partitions of `rows`, in the stored types, and a guess at how many rows they have.
    async fn execute(&self, rows: &LogicalPlan) -> Result<(Vec<Rows>, usize)> {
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

    async fn add(&self, inputs: Vec<Rows>, partition_file_rows: usize) -> Result<u64> {
        let files = write_clustered(&self.sink(partition_file_rows), inputs).await?;
        let count = files.iter().map(NewFile::rows).sum();
        self.staged.add(files);
        Ok(count)
    }

    fn sink(&self, partition_file_rows: usize) -> Sink {
        Sink {
            staged: self.staged.clone(),
            layout: self.layout.clone(),
            partition_file_rows,
        }
    }
}
