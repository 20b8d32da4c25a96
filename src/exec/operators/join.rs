//! A Grace hash join. If the build side does not fit, both sides are split on disk by the hash of
//! their keys, and DataFusion's hash join runs on each pair of parts.
//!
//! Rows that can match lie in the same pair, so every kind of join gives the rows that it would in
//! memory. A part that is still too large is split again. One that has a single key cannot be, and
//! is joined a block at a time with all of the other side.

use std::sync::{Arc, OnceLock};

use datafusion::common::{JoinSide, JoinType};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext, async_try_stream};
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::limit::LimitStream;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::stream::EmptyRecordBatchStream;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, execute_stream};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::existence::ProbeReducer;
use super::feed::{Plan, StreamSourceExec, unlimited};
use super::sort::sort;
use crate::exec::memory::budget::while_holding;
use crate::exec::memory::{Budget, BufferedRows, SpilledRows, logical_size, stream_of};
use crate::metrics::{self, OperatorMetrics};

/// The build side of a join whose partitions all probe the same rows.
pub(super) type SharedBuild =
    OnceLock<Shared<BoxFuture<'static, Result<Arc<Build>, Arc<DataFusionError>>>>>;

pub(super) enum Build {
    Fits {
        join: Plan,
        probe: Arc<StreamSourceExec>,
        reducer: ProbeReducer,
        _rows: BufferedRows,
    },
    OnDisk(SpilledRows),
}

#[derive(Clone)]
pub(super) struct Join {
    plan: Arc<HashJoinExec>,
    context: Arc<TaskContext>,
    budget: Budget,
    metrics: OperatorMetrics,
}

impl Join {
    pub fn new(
        plan: &HashJoinExec,
        context: Arc<TaskContext>,
        metrics: &OperatorMetrics,
    ) -> Result<Self> {
        Ok(Self {
            plan: Arc::new(plan.builder().reset_state().build()?),
            budget: Budget::of(&context, metrics),
            metrics: metrics.clone(),
            context,
        })
    }

    fn input(&self, side: &Plan, partition: usize) -> Result<Rows> {
        let rows = side.execute(partition, self.context.clone())?;
        Ok(metrics::input(rows))
    }

    pub fn execute(self, partition: usize, shared: Arc<SharedBuild>) -> Result<Rows> {
        let schema = self.plan.schema();
        let rows = if self.plan.mode == PartitionMode::Partitioned {
            let build = self.input(&self.plan.left, partition)?;
            let probe = self.input(&self.plan.right, partition)?;
            self.partitioned(partition, build, probe).boxed()
        } else {
            self.broadcast(partition, shared).boxed()
        };
        Ok(stream_of(schema, futures::stream::once(rows).try_flatten()))
    }

    async fn partitioned(self, partition: usize, mut build: Rows, probe: Rows) -> Result<Rows> {
        let (mut held, fits) = self.budget.hold(&mut build).await?;
        if !fits {
            return Ok(self.as_planned(self.split(held.followed_by(build), probe, 1)));
        }
        let reducer = ProbeReducer::new(&self.plan, JoinSide::Left, &mut held)?;
        let probe = reducer.apply(probe, &self.budget);
        let join = self.with_inputs(
            StreamSourceExec::like(&self.plan.left).give(partition, held.take()),
            StreamSourceExec::like(&self.plan.right).give(partition, probe),
        )?;
        let rows = join.execute(partition, unlimited(&self.context))?;
        Ok(while_holding(rows, held))
    }

    /// The planner expected a small build side, and gave it whole to each partition.
    async fn broadcast(self, partition: usize, shared: Arc<SharedBuild>) -> Result<Rows> {
        let read = || {
            let build = self.clone().build();
            let build = build.map(|it| it.map(Arc::new).map_err(Arc::new));
            build.boxed().shared()
        };
        let build = shared.get_or_init(read).clone();
        let build = build.await.map_err(DataFusionError::Shared)?;
        let own = || self.input(&self.plan.right, partition);
        let rows = match build.as_ref() {
            Build::Fits {
                join,
                probe,
                reducer,
                ..
            } => {
                probe.give(partition, reducer.apply(own()?, &self.budget));
                join.execute(partition, unlimited(&self.context))?
            }
            Build::OnDisk(build) => {
                // Only a partition that sees all probe rows can tell that a build row has no match.
                let probe = match follows_each_row(self.plan.join_type.swap()) {
                    true => own()?,
                    false if partition == 0 => {
                        let all = execute_stream(self.plan.right.clone(), self.context.clone())?;
                        metrics::input(all)
                    }
                    false => return Ok(Box::pin(EmptyRecordBatchStream::new(self.plan.schema()))),
                };
                self.as_planned(match self.plan.null_aware {
                    // One NULL anywhere decides a `not in` for every row.
                    true => self.block_nested_loop(build.clone(), self.budget.spill(probe).await?),
                    false => self.split(build.read(), probe, 1),
                })
            }
        };
        Ok(while_holding(rows, build))
    }

    async fn build(self) -> Result<Build> {
        let mut input = self.input(&self.plan.left, 0)?;
        let (mut held, fits) = self.budget.hold(&mut input).await?;
        if !fits {
            let rows = self.budget.spill(held.followed_by(input));
            return rows.await.map(Build::OnDisk);
        }
        let (build, probe) = (
            StreamSourceExec::like(&self.plan.left),
            StreamSourceExec::like(&self.plan.right),
        );
        Ok(Build::Fits {
            reducer: ProbeReducer::new(&self.plan, JoinSide::Left, &mut held)?,
            join: self.with_inputs(build.give(0, held.take()), probe.clone())?,
            probe,
            _rows: held,
        })
    }

    fn with_inputs(&self, build: Plan, probe: Plan) -> Result<Plan> {
        let join = self.plan.builder().reset_state();
        join.with_new_children(vec![build, probe])?.build_exec()
    }

    /// Restores the ordering and the limit that the in-memory join would have had.
    fn as_planned(&self, mut rows: Rows) -> Rows {
        let plan: &dyn ExecutionPlan = self.plan.as_ref();
        if let Some(order) = plan.output_ordering() {
            rows = sort(rows, order.clone(), &self.context, &self.metrics);
        }
        let metrics = BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
        Box::pin(LimitStream::new(rows, 0, plan.fetch(), metrics))
    }

    fn split(&self, build: Rows, probe: Rows, depth: u64) -> Rows {
        let join = self.clone();
        let pairs = async move {
            let (left, right): (Vec<_>, Vec<_>) = join.plan.on.iter().cloned().unzip();
            let build = join.budget.scatter(build, &left, depth).await?;
            let probe = join.budget.scatter(probe, &right, depth).await?;
            let all: usize = build.iter().map(|part| part.rows).sum();
            let pairs = futures::stream::iter(build.into_iter().zip(probe));
            let pairs = pairs.then(move |(build, probe)| {
                let is_one_key = build.rows * 10 > all * 9;
                (join.clone()).pair(build, probe, (!is_one_key).then_some(depth + 1))
            });
            Ok::<_, DataFusionError>(pairs.try_flatten())
        };
        let rows = futures::stream::once(pairs).try_flatten();
        stream_of(self.plan.schema(), rows)
    }

    /// Joins two parts. `depth` is that of a further split, if one would help.
    fn pair(
        self,
        build: SpilledRows,
        probe: SpilledRows,
        depth: Option<u64>,
    ) -> BoxFuture<'static, Result<Rows>> {
        Box::pin(async move {
            let mut rest = build.read();
            let (held, fits) = self.budget.hold(&mut rest).await?;
            match depth {
                _ if fits => self.in_memory(held, probe.read(), false),
                Some(depth) => Ok(self.split(held.followed_by(rest), probe.read(), depth)),
                None if self.plan.join_type == JoinType::Full => {
                    self.whole(held, rest, probe).await
                }
                None => Ok(self.block_nested_loop(build, probe)),
            }
        })
    }

    /// A full join has no side that can be taken in blocks, so it must fit.
    async fn whole(
        &self,
        mut held: BufferedRows,
        mut rest: Rows,
        probe: SpilledRows,
    ) -> Result<Rows> {
        let pinned = (self.budget).pinned("a full join whose rows mostly have one key");
        pinned.try_grow(held.account.free())?;
        while let Some(batch) = rest.try_next().await? {
            pinned.try_grow(3 * logical_size(&batch))?;
            held.batches.push(batch);
        }
        let rows = self.in_memory(held, probe.read(), false)?;
        Ok(while_holding(rows, pinned))
    }

    /// Joins each block of one side that fits in memory with the whole of the other side.
    fn block_nested_loop(&self, build: SpilledRows, probe: SpilledRows) -> Rows {
        let (join, kind) = (self.clone(), self.plan.join_type);
        let swapped =
            !follows_each_row(kind) || kind == JoinType::Inner && probe.bytes < build.bytes;
        let (mut blocks, other) = match swapped {
            true => (probe.read(), build),
            false => (build.read(), probe),
        };
        let batches = async_try_stream(move |mut output| async move {
            loop {
                let (held, is_last) = join.budget.hold(&mut blocks).await?;
                let mut rows = join.in_memory(held, other.read(), swapped)?;
                while let Some(batch) = rows.try_next().await? {
                    output.emit(batch).await;
                }
                if is_last {
                    return Ok(());
                }
            }
        });
        stream_of(self.plan.schema(), batches)
    }

    /// Builds on `held`, which is of the plan's probe side if `swapped`.
    fn in_memory(&self, mut held: BufferedRows, other: Rows, swapped: bool) -> Result<Rows> {
        let built = if swapped {
            JoinSide::Right
        } else {
            JoinSide::Left
        };
        let other = ProbeReducer::new(&self.plan, built, &mut held)?.apply(other, &self.budget);
        let mut sides = vec![
            StreamSourceExec::of(held.take()),
            StreamSourceExec::of(other),
        ];
        if swapped {
            sides.reverse();
        }
        let join = (self.plan.builder().reset_state().with_fetch(None))
            .with_partition_mode(PartitionMode::CollectLeft)
            .with_new_children(sides)?
            .build()?;
        let join = match swapped {
            true => join.swap_inputs(PartitionMode::CollectLeft)?,
            false => Arc::new(join),
        };
        Ok(while_holding(
            join.execute(0, unlimited(&self.context))?,
            held,
        ))
    }
}

/// Whether what a left row gives does not depend on the other left rows.
pub(crate) fn follows_each_row(kind: JoinType) -> bool {
    use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi};
    matches!(kind, Inner | Left | LeftSemi | LeftAnti | LeftMark)
}
