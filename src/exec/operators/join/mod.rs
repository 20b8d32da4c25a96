//! Runs DataFusion's hash, nested loop and cross join nodes, all as one join.
//!
//! The left input is held in memory (`build`), and found by its keys (`table`) and by the
//! inequalities of the filter (`range`). The right input streams through it (`probe`). A left input
//! that does not fit is joined in parts (`spill`).

mod build;
mod existence;
mod hash_table;
mod inequality;
mod output;
mod pairs;
mod probe;
mod range;
mod share;
mod spec;
mod spill;
mod table;
#[cfg(test)]
mod tests;
mod threads;

use std::sync::Arc;

use datafusion::common::{JoinType, internal_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode,
};
use datafusion::physical_plan::stream::EmptyRecordBatchStream;
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use futures::future::try_join_all;
use futures::{TryFutureExt, TryStreamExt};

use super::feed::Plan;
use super::sort::sort_together;
use super::streams::{Later, OnceAsync, flattened, limited, spawn};
use crate::exec::memory::budget::while_holding;
use crate::exec::memory::{Budget, BufferedRows, SpilledRows};
use crate::metrics::{self, OperatorMetrics};
use build::BuildSide;
pub(in crate::exec) use share::ShareBuildSides;
use spec::JoinSpec;
use threads::Threads;

/// A build side that has been read.
pub(super) struct Build(Stored);

enum Stored {
    InMemory(Arc<BuildSide>),
    OnDisk(Vec<SpilledRows>),
}

#[derive(Clone)]
pub(super) struct Join {
    plan: Plan,
    spec: Arc<JoinSpec>,
    /// Whether each partition has a build side of its own.
    is_partitioned: bool,
    context: Arc<TaskContext>,
    budget: Budget,
    metrics: OperatorMetrics,
}

impl Join {
    pub fn runs(plan: &Plan) -> bool {
        plan.is::<HashJoinExec>() || plan.is::<NestedLoopJoinExec>() || plan.is::<CrossJoinExec>()
    }

    /// `plan` must be one that it [runs](Self::runs).
    pub fn new(plan: &Plan, context: &Arc<TaskContext>, metrics: &OperatorMetrics) -> Result<Self> {
        let mode = plan.downcast_ref().map(HashJoinExec::partition_mode);
        let spec = JoinSpec::of(plan.as_ref());
        Ok(Self {
            spec: Arc::new(
                spec.ok_or_else(|| internal_datafusion_err!("{} is no join", plan.name()))?,
            ),
            is_partitioned: mode == Some(&PartitionMode::Partitioned),
            plan: plan.clone(),
            budget: Budget::of(context, metrics),
            metrics: metrics.clone(),
            context: context.clone(),
        })
    }

    pub fn execute(self, partition: usize, shared: &OnceAsync<Build>) -> Result<Rows> {
        let (schema, fetch) = (self.spec.schema.clone(), self.spec.fetch);
        let read = || Ok(self.clone().build(partition));
        let build = match self.is_partitioned {
            true => Box::pin(read()?.map_ok(Arc::new)),
            false => shared.get(self.plan.output_partitioning().partition_count(), read)?,
        };
        let rows = Box::pin(async move {
            let build = build.await?;
            Ok(while_holding(self.probe(&build.0, partition)?, build))
        });
        Ok(limited(flattened(schema, rows), fetch))
    }

    fn probe_input(&self, partition: usize) -> Result<Rows> {
        let rows = self.plan.children()[1].execute(partition, self.context.clone())?;
        Ok(metrics::input(rows))
    }

    /// Reads the whole left input before any of the right, whose scans may filter by its keys.
    fn build(self, partition: usize) -> Later<Build> {
        Box::pin(async move {
            let (left, context) = (self.plan.children()[0].clone(), self.context.clone());
            let (input, partitions) = match self.is_partitioned {
                true => (left.execute(partition, context)?, 1),
                false => (
                    execute_stream(left, context)?,
                    self.plan.output_partitioning().partition_count(),
                ),
            };
            let mut input = metrics::input(input);
            let (held, fits) = self.budget.hold(&mut input).await?;
            if !fits {
                let parts = self.scatter(held.followed_by(input), &self.spec.build_keys, 1);
                return Ok(Build(Stored::OnDisk(parts.await?)));
            }
            drop(input);
            let threads = match self.is_partitioned {
                true => 1,
                false => self.context.session_config().target_partitions(),
            };
            let build = BuildSide::new(self.spec.clone(), held, partitions, Threads(threads))?;
            if build.shares_out_rows() {
                // In tasks, since partitions that waited for each other could wait for ever.
                let mut probes = Vec::new();
                for partition in 0..partitions {
                    let rows = (build.clone()).probe(self.probe_input(partition)?, &self.budget);
                    let drained = rows.try_for_each(|_| async { Ok(()) });
                    probes.push(spawn(&self.metrics, Box::pin(drained)));
                }
                try_join_all(probes).await?;
            }
            Ok(Build(Stored::InMemory(build)))
        })
    }

    fn probe(&self, build: &Stored, partition: usize) -> Result<Rows> {
        let parts = match build {
            Stored::InMemory(build) if build.shares_out_rows() => {
                return Ok(build.clone().share_of_rows(partition));
            }
            Stored::InMemory(build) => {
                return Ok(build
                    .clone()
                    .probe(self.probe_input(partition)?, &self.budget));
            }
            Stored::OnDisk(parts) => parts.clone(),
        };
        // Only a partition that sees all probe rows can tell that a build row has no match.
        let probe = match self.is_partitioned || follows_each_row(self.spec.kind.swap()) {
            true => self.probe_input(partition)?,
            false if partition == 0 => {
                let right = self.plan.children()[1].clone();
                metrics::input(execute_stream(right, self.context.clone())?)
            }
            false => return Ok(Box::pin(EmptyRecordBatchStream::new(self.plan.schema()))),
        };
        let rows = self.join_parts(parts, probe, 1);
        // The plan may count on the order that the rows would have had in memory.
        Ok(match self.plan.output_ordering() {
            Some(order) => sort_together(vec![rows], order, &self.context, &self.metrics)?,
            None => rows,
        })
    }

    fn in_memory(&self, spec: Arc<JoinSpec>, held: BufferedRows, probe: Rows) -> Result<Rows> {
        Ok(BuildSide::new(spec, held, 1, Threads(1))?.probe(probe, &self.budget))
    }
}

/// Whether what a left row gives does not depend on the other left rows.
pub(crate) fn follows_each_row(kind: JoinType) -> bool {
    use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi};
    matches!(kind, Inner | Left | LeftSemi | LeftAnti | LeftMark)
}
