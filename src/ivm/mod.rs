//! Incremental view maintenance: brings a table up to date with its query, from the changes to the query's inputs.
//!
//! ```text
//! select day, sum(amount) from sales group by day        a row of sales is updated
//!
//! delta     its old version with the weight -1, and its new one with +1
//! state     each day's sum and count, to which the weighted rows are added
//! root      the day's stored row is found and retires, and its new one arrives
//! ```
//!
//! [`View`] cuts a query into the tables of `state/` and a top. Each of those is brought up to date
//! in one of three ways, and `cost.rs` chooses:
//!
//! - by its exact delta, which the rules in `operators/` derive from those of the inputs;
//! - where the query has no one right answer to subtract, as a sum of floats has not, by finding the
//!   keys that the changes affect and looking their rows up again;
//! - by computing it whole, from the state below it.
//!
//! No earlier version of an input is read, only the rows that it has gained and lost.

mod affected;
mod assess;
mod cost;
mod coverage;
mod delta;
mod determinism;
mod keys;
mod locate;
mod lookup;
mod node;
mod obstacle;
mod operators;
mod parameters;
mod plans;
mod root;
mod state;
mod view;

use std::hash::{Hash, Hasher};
use std::time::Instant;

use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{LogicalPlan, TableProviderFilterPushDown};
use datafusion::optimizer::OptimizerContext;
use xxhash_rust::xxh3::Xxh3;

use crate::error::Result;
use crate::exec::{Planner, Spool};
use crate::sql::{Materialized, normalize};
use crate::table::FileSizes;
pub(crate) use affected::obstacle;
use cost::Scale;
pub(crate) use cost::scanned_rows;
pub(crate) use coverage::whole_partitions;
pub(crate) use delta::{Changes, Delta, Deltas};
use determinism::Ties;
pub(crate) use keys::Keys;
pub(crate) use obstacle::Obstacle;
pub(crate) use parameters::{chance_function, clock_has_moved};
pub(crate) use root::Update;
pub(crate) use state::{Additive, StateChange, StateCheck, StateEdit};
pub(crate) use view::{Maintained, View, ViewState};

/// Follows changes through plans.
#[derive(Clone)]
pub(crate) struct DeltaPlanner {
    pub planner: Planner,
    scale: Scale,
    /// Which ties end the work with [`Obstacle::Ties`].
    ties: Ties,
    /// When it ends with [`Obstacle::TooSlow`].
    deadline: Option<Instant>,
}

impl DeltaPlanner {
    /// What counts as small follows from the row groups of `sizes`.
    pub fn new(planner: Planner, sizes: FileSizes) -> Self {
        Self {
            planner,
            scale: Scale::of(sizes),
            ties: Ties::Allowed,
            deadline: None,
        }
    }

    /// It follows each change that it can, whatever that costs.
    pub fn forced(mut self, is_forced: bool) -> Self {
        self.scale.is_forced = is_forced;
        self
    }

    /// The size up to which an input is read whole, rather than by keys.
    pub fn small_bytes(&self) -> u64 {
        self.scale.small_bytes()
    }

    pub fn until(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    fn refusing(&self, ties: Ties) -> Self {
        Self {
            ties,
            ..self.clone()
        }
    }

    /// `rows` as they are to run in a refresh.
    fn checked(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        match self.deadline {
            Some(deadline) if Instant::now() > deadline => Err(Obstacle::TooSlow.into()),
            _ => self.ties.guard(rows),
        }
    }

    /// Computes `rows` once, for use in several plans.
    async fn spool(&self, rows: LogicalPlan) -> Result<Spool> {
        self.planner.evaluate(self.checked(rows)?).await
    }

    /// `query` with its conditions in its joins or near its scans, and with only the columns that it needs.
    pub fn prepare(&self, query: LogicalPlan) -> Result<LogicalPlan> {
        let options = self.planner.state.config_options().clone();
        let query = Materialized::inlined(&query)?.unwrap_or(query);
        let analyzer = self.planner.state.analyzer();
        let query = analyzer.execute_and_check(query, &options, |_, _| {})?;
        let config = OptimizerContext::new_with_config_options(options)
            .with_query_execution_start_time(self.planner.now());
        // A rule may run a scan under another filter than its own. The optimizer pushes that down again.
        let unfiltered = normalize(query, &config)?.transform_up_with_subqueries(|node| {
            let LogicalPlan::TableScan(mut scan) = node else {
                return Ok(limit_on_its_sort(node)?);
            };
            let filters = std::mem::take(&mut scan.filters);
            let kinds = (scan.source).supports_filters_pushdown(&Vec::from_iter(&filters))?;
            let pairs = filters.into_iter().zip(kinds);
            let exact = pairs.filter(|(_, kind)| *kind == TableProviderFilterPushDown::Exact);
            scan.filters = exact.map(|(filter, _)| filter).collect();
            Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
        });
        Ok(unfiltered?.data)
    }
}

/// `node`, unless it is a limit. That goes below the projections which the optimizer has put between it and its sort.
fn limit_on_its_sort(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Limit(limit) = &node else {
        return Ok(Transformed::no(node));
    };
    let (mut between, mut below) = (Vec::new(), &*limit.input);
    while let LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) = below {
        between.push(below);
        below = below.inputs()[0];
    }
    if between.is_empty() || !matches!(below, LogicalPlan::Sort(_)) {
        return Ok(Transformed::no(node));
    }
    let mut above = [&node].into_iter().chain(between.into_iter().rev());
    let moved = above.try_fold(below.clone(), |rows, plan| plans::with_inputs(plan, [rows]));
    moved.map(Transformed::yes)
}

/// Differs between any two plans that could give other rows from the same inputs, and may between builds of accrete.
pub(crate) fn fingerprint(plan: &LogicalPlan) -> String {
    let mut hasher = Xxh3::new();
    plan.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
