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
use super::{Part, Plan, Scratch, Site, Step, Work, items, operator, windows};
use crate::distributed::failure::Failure;
use crate::error::{Error, Result};
use crate::scan::PlannedScan;
use crate::task::try_join_spawned;

/// What a task decodes: about one data file's worth.
const TASK_BYTES: u64 = 256 << 20;
/// A shuffle has as many pieces as the square of this.
pub(super) const MOST_TASKS: usize = 512;

/// How many rows, and how much they take when they are decoded.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(in crate::distributed) struct Size {
    pub rows: u64,
    pub bytes: u64,
}

impl Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |a, b| Self {
            rows: a.rows + b.rows,
            bytes: a.bytes + b.bytes,
        })
    }
}

impl Size {
    pub fn tasks(self, least: usize) -> usize {
        (self.bytes.div_ceil(TASK_BYTES) as usize).clamp(least, MOST_TASKS)
    }

    /// What `leaf` reads, if an executor can.
    fn of(leaf: &Plan) -> Option<Self> {
        let scan = PlannedScan::of(leaf.as_ref()).map(|scan| Self {
            rows: scan.rows(),
            bytes: scan.bytes(),
        });
        scan.or_else(|| leaf.downcast_ref::<Step>()?.size)
    }
}

/// A plan that has been pruned, and has no shuffles yet.
pub(in crate::distributed) struct Draft {
    plan: Plan,
    site: Arc<Site>,
    /// The parts that the driver computes, in the plan's order.
    own: Vec<Plan>,
    /// What executors read.
    pub size: Size,
    /// Why the driver must read some of what executors could.
    pub obstacle: Option<String>,
}

impl Draft {
    /// No part is given to the driver until the draft is [divided](Self::divided).
    pub async fn new(plan: &LogicalPlan, site: Arc<Site>) -> Result<Self> {
        let state = unoptimized(&site.state);
        let plan = state.optimize(plan)?;
        let site = Arc::new(Site {
            window_filters: windows::filters(&plan, &state)?,
            ..Site::clone(&site)
        });
        let plan = state
            .query_planner()
            .create_physical_plan(&plan, &state)
            .await?;
        Ok(Self {
            size: size_of(&plan, &[]),
            plan,
            site,
            own: Vec::new(),
            obstacle: None,
        })
    }

    pub fn divided(mut self) -> Result<Self> {
        self.plan.apply(|node| {
            if Size::of(node).is_some() {
                return Ok(TreeNodeRecursion::Jump);
            }
            // All of it, since a limit or a total may leave little of what its leaves give.
            if !node.exists(|below| Ok(Size::of(below).is_some()))? {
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
        // The final plan has sorts and keys of its own, which may not be sent either.
        let nothing = self.own.iter().map(|part| self.scratch(part, Vec::new()));
        if let Err(error) = self.finish(2, &nothing.collect_vec()) {
            (self.size, self.obstacle) = (Size::default(), Some(cause(error)));
        }
        Ok(self)
    }

    /// Whether it only filters and projects what it reads, so that it is cheap to run twice.
    pub fn is_plain(&self) -> bool {
        fn is_plain(node: &Plan) -> bool {
            let streams =
                node.is::<FilterExec>() || node.is::<ProjectionExec>() || node.is::<UnionExec>();
            Size::of(node).is_some() || streams && node.children().into_iter().all(is_plain)
        }
        self.own.is_empty() && is_plain(&self.plan)
    }

    /// Computes the driver's parts into files whose URLs begin with `start`, and gives the plan to
    /// send. Each scan has at least `least_tasks`, if it has as many row groups.
    pub async fn send(&self, least_tasks: usize, start: &str) -> Result<Plan> {
        let (state, mut stored) = (&self.site.state, Vec::new());
        for part in &self.own {
            let mut plan = part.clone();
            for rule in state.physical_optimizers() {
                plan = rule.optimize(plan, state.config_options())?;
            }
            let write = |rows| {
                let (start, site) = (start.to_owned(), self.site.clone());
                async move { Part::write(rows, &start, &site).await }
            };
            let partitions = execute_stream_partitioned(plan, state.task_ctx())?;
            let parts = try_join_spawned(partitions.into_iter().map(write).collect_vec());
            stored.push(self.scratch(part, parts.await?));
        }
        self.finish(least_tasks, &stored)
    }

    fn scratch(&self, part: &Plan, parts: Vec<Part>) -> Arc<Scratch> {
        Arc::new(Scratch {
            parts,
            schema: part.schema(),
            site: self.site.clone(),
        })
    }

    fn finish(&self, least_tasks: usize, stored: &[Arc<Scratch>]) -> Result<Plan> {
        let site = &self.site;
        let plan = self.plan.clone().transform_down(|node| {
            let own = self.own.iter().position(|part| Arc::ptr_eq(part, &node));
            let step = match (own, PlannedScan::of(node.as_ref()).zip(Size::of(&node))) {
                (Some(own), _) => stored[own].scan((0..node.schema().fields().len()).collect())?,
                (_, Some((scan, size))) => {
                    let shares = items::leaf(&scan.shares(size.tasks(least_tasks))?)?;
                    let work = Work::Scan(scan.portable(site.as_ref())?);
                    Step::new(work, node.schema(), vec![shares], site).sized(size)
                }
                _ => return Ok(Transformed::no(node)),
            };
            Ok(Transformed::new(
                Arc::new(step) as _,
                true,
                TreeNodeRecursion::Jump,
            ))
        })?;
        let all: Size = (stored.iter().map(|it| it.size()).chain([self.size])).sum();
        Ok(distribute(plan.data, all.tasks(least_tasks), site)?)
    }
}

/// `state` with no physical rules. Its scans neither share row groups nor tell what they prune.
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
fn size_of(plan: &Plan, left_out: &[Plan]) -> Size {
    if left_out.iter().any(|part| Arc::ptr_eq(part, plan)) {
        return Size::default();
    }
    let below = || {
        plan.children()
            .into_iter()
            .map(|it| size_of(it, left_out))
            .sum()
    };
    Size::of(plan).unwrap_or_else(below)
}

pub(super) fn cause(error: Error) -> String {
    let text = error.to_string();
    match Failure::within(&text) {
        Some(_) => "one of its functions cannot be made again on an executor".into(),
        None => text,
    }
}
