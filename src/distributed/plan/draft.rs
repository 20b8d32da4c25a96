//! Divides a plan between executors and the driver, and tells how large the executors' part is.
//!
//! Executors scan Parquet and run the operators that can be sent. Whatever else the plan has, such as
//! a CSV file, registered rows or a recursive query, the driver computes first and stores for them.

use std::iter::Sum;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execute_stream_partitioned;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::prelude::SessionConfig;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::distribute::distribute;
use super::{Plan, Scratch, ScratchPart, Site, StepExec, StepKind, items, operator};
use crate::distributed::failure::Failure;
use crate::distributed::wire::PlannedScan;
use crate::error::{Error, Result};
use crate::task::try_join_spawned;

/// What a task decodes: about one data file's worth.
const TASK_BYTES: u64 = 256 << 20;
/// A shuffle between N tasks has N² parts, so N is limited.
pub(super) const MAX_TASKS: usize = 512;

/// How many rows, and how much they take when they are decoded.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(in crate::distributed) struct PlanSize {
    pub rows: u64,
    pub bytes: u64,
}

impl Sum for PlanSize {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |a, b| Self {
            rows: a.rows + b.rows,
            bytes: a.bytes + b.bytes,
        })
    }
}

impl PlanSize {
    pub fn tasks(self, least: usize) -> usize {
        (self.bytes.div_ceil(TASK_BYTES) as usize).clamp(least, MAX_TASKS)
    }

    /// What `leaf` reads, if an executor can.
    fn of(leaf: &Plan) -> Option<Self> {
        let scan = PlannedScan::of(leaf.as_ref()).map(|scan| Self {
            rows: scan.rows(),
            bytes: scan.bytes(),
        });
        scan.or_else(|| leaf.downcast_ref::<StepExec>()?.size)
    }
}

/// A physical plan whose scans are pruned, and that has no shuffles yet.
pub(in crate::distributed) struct DraftPlan {
    plan: Plan,
    site: Arc<Site>,
    /// The subplans that the driver computes, in the plan's order.
    own: Vec<Plan>,
    /// What executors read.
    pub size: PlanSize,
    /// Why the driver must run a scan that executors could have run.
    pub obstacle: Option<String>,
}

impl DraftPlan {
    /// No part is given to the driver until the draft is [divided](Self::divided).
    pub async fn new(plan: &LogicalPlan, site: Arc<Site>) -> Result<Self> {
        let state = unoptimized(&site.state);
        let mut site = Site::clone(&site);
        let plan = site.window_calls.name_all(state.optimize(plan)?)?;
        let plan = state
            .query_planner()
            .create_physical_plan(&plan, &state)
            .await?;
        Ok(Self {
            size: size_of(&plan, &[]),
            plan,
            site: Arc::new(site),
            own: Vec::new(),
            obstacle: None,
        })
    }

    pub fn divided(mut self) -> Result<Self> {
        self.plan.apply(|node| {
            if PlanSize::of(node).is_some() {
                return Ok(TreeNodeRecursion::Jump);
            }
            // The driver takes the whole subplan, since a limit or an aggregate may shrink it.
            if !node.exists(|below| Ok(PlanSize::of(below).is_some()))? {
                self.own.push(node.clone());
                return Ok(TreeNodeRecursion::Jump);
            }
            let sent = || operator::encode(node, &self.site).err();
            let Some(error) = (!node.is::<UnionExec>()).then(sent).flatten() else {
                return Ok(TreeNodeRecursion::Continue);
            };
            if size_of(node, &[]).rows > 0 {
                self.obstacle.get_or_insert(cause(error.into()));
            }
            self.own.push(node.clone());
            Ok(TreeNodeRecursion::Jump)
        })?;
        self.size = size_of(&self.plan, &self.own);
        // A trial run: distributing adds sorts and shuffle keys, which may fail to encode too.
        let nothing = self.own.iter().map(|part| self.scratch(part, Vec::new()));
        if let Err(error) = self.finish(2, &nothing.collect_vec()) {
            (self.size, self.obstacle) = (PlanSize::default(), Some(cause(error)));
        }
        Ok(self)
    }

    /// Whether it only filters and projects what it reads, so that it is cheap to run twice.
    pub fn is_cheap(&self) -> bool {
        fn is_cheap(node: &Plan) -> bool {
            let streams =
                node.is::<FilterExec>() || node.is::<ProjectionExec>() || node.is::<UnionExec>();
            PlanSize::of(node).is_some() || streams && node.children().into_iter().all(is_cheap)
        }
        self.own.is_empty() && is_cheap(&self.plan)
    }

    /// Computes the driver's parts into files whose URLs begin with `prefix`, and gives the plan to
    /// send. Each scan has at least `min_tasks`, if it has as many row groups.
    pub async fn send(&self, min_tasks: usize, prefix: &str) -> Result<Plan> {
        let (state, mut stored) = (&self.site.state, Vec::new());
        for part in &self.own {
            let mut plan = part.clone();
            for rule in state.physical_optimizers() {
                plan = rule.optimize(plan, state.config_options())?;
            }
            let write = |rows| {
                let (prefix, site) = (prefix.to_owned(), self.site.clone());
                async move { ScratchPart::write(rows, &prefix, &site).await }
            };
            let partitions = execute_stream_partitioned(plan, state.task_ctx())?;
            let parts = try_join_spawned(partitions.into_iter().map(write).collect_vec());
            stored.push(self.scratch(part, parts.await?));
        }
        self.finish(min_tasks, &stored)
    }

    fn scratch(&self, part: &Plan, parts: Vec<ScratchPart>) -> Arc<Scratch> {
        Arc::new(Scratch {
            parts,
            schema: part.schema(),
            site: self.site.clone(),
        })
    }

    fn finish(&self, min_tasks: usize, stored: &[Arc<Scratch>]) -> Result<Plan> {
        let site = &self.site;
        let plan = self.plan.clone().transform_down(|node| {
            let own = self.own.iter().position(|part| Arc::ptr_eq(part, &node));
            let step = match (own, PlannedScan::of(node.as_ref()).zip(PlanSize::of(&node))) {
                (Some(own), _) => stored[own].scan((0..node.schema().fields().len()).collect())?,
                (_, Some((scan, size))) => {
                    let splits = items::leaf(&scan.splits(size.tasks(min_tasks))?)?;
                    let work = StepKind::Scan(scan.spec(site)?);
                    StepExec::new(work, node.schema(), vec![splits], site).sized(size)
                }
                _ => return Ok(Transformed::no(node)),
            };
            Ok(Transformed::new(
                Arc::new(step) as _,
                true,
                TreeNodeRecursion::Jump,
            ))
        })?;
        let all: PlanSize = (stored.iter().map(|it| it.size()).chain([self.size])).sum();
        Ok(distribute(plan.data, all.tasks(min_tasks), site)?)
    }
}

/// `state` without physical rules, and without extensions such as the row group cache and pruning metrics.
fn unoptimized(state: &SessionState) -> SessionState {
    let config = SessionConfig::from(state.config_options().as_ref().clone());
    // With one partition, joins and aggregates would be planned as if there could be no more.
    let config = config.with_target_partitions(state.config().target_partitions().max(2));
    SessionStateBuilder::new_from_existing(state.clone())
        .with_config(config)
        .with_physical_optimizer_rules(Vec::new())
        .build()
}

/// What the leaves of `plan` read, but for those in `left_out`.
#[recursive::recursive]
fn size_of(plan: &Plan, left_out: &[Plan]) -> PlanSize {
    if left_out.iter().any(|part| Arc::ptr_eq(part, plan)) {
        return PlanSize::default();
    }
    let below = || {
        plan.children()
            .into_iter()
            .map(|it| size_of(it, left_out))
            .sum()
    };
    PlanSize::of(plan).unwrap_or_else(below)
}

fn cause(error: Error) -> String {
    let text = error.to_string();
    match Failure::within(&text) {
        Some(_) => "one of its functions cannot be made again on an executor".into(),
        None => text,
    }
}
