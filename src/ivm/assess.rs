//! Decides, before the work is done, whether the changes are followed through a plan.

use chrono::{DateTime, Utc};
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;

use super::affected::bounding_columns;
use super::cost::{CostModel, WRITE, consolidation, scanned_rows, sum_scans, width, writing};
use super::delta::Changed;
use super::determinism::{follows_stored_order, inexact_part};
use super::node::Node;
use super::operators::Windows;
use super::parameters::at_time;
use super::root::first_operator;
use super::{DeltaPlanner, Obstacle};
use crate::error::Result;
use crate::exec::Estimates;
use crate::scan::FileSet;

/// Finding which rows have changed may cost this share of a rebuild, since it can prove to be in vain.
const MOST_TO_COMPARE: f64 = 0.2;
/// Following them may be estimated at this share. The rest is for the estimate's error.
const MOST_TO_FOLLOW: f64 = 0.7;

/// A plan through which changes are worth following.
pub(super) struct Assessed {
    /// With its parameters bound.
    pub plan: LogicalPlan,
    before: Option<LogicalPlan>,
    /// The part that may give other rows each time.
    inexact: Option<&'static str>,
    /// The estimated cost, as a share of that of computing it whole. Zero if it is plainly small.
    pub share: f64,
}

impl Assessed {
    fn before(&self) -> &LogicalPlan {
        self.before.as_ref().unwrap_or(&self.plan)
    }

    pub fn node<'a>(&'a self, changed: &'a Changed) -> Node<'a> {
        Node::new(&self.plan, self.before(), changed, Windows::ByPartition)
    }

    /// The plan's node, and the columns that bound the rows which have changed.
    pub fn keyed<'a>(&'a self, changed: &'a Changed) -> Result<(Node<'a>, Vec<usize>), Obstacle> {
        bounding_columns(&self.plan, self.before(), changed).map_err(Obstacle::Unbounded)
    }

    /// Fails unless the delta of `root` can be derived, and takes away just the rows that earlier runs gave.
    pub fn check_exact(&self, root: &Node<'_>) -> Result<(), Obstacle> {
        let inexact = self.inexact.filter(|_| !root.is_insert_only);
        (root.without_delta().or(inexact)).map_or(Ok(()), |it| Err(Obstacle::Unbounded(it)))
    }
}

impl DeltaPlanner {
    /// `None` if `plan` has the rows that it had at `then`. It fails with an [`Obstacle`] if the plan
    /// is to be computed whole. `table` holds its rows, if any does.
    pub(super) fn assess<'a>(
        &'a self,
        plan: &'a LogicalPlan,
        then: Option<DateTime<Utc>>,
        changed: &'a Changed,
        table: Option<&'a FileSet>,
    ) -> BoxFuture<'a, Result<Option<Assessed>>> {
        Box::pin(async move {
            let now = self.planner.now();
            if !changed.reaches(plan) && at_time(plan, then.unwrap_or(now))? == at_time(plan, now)?
            {
                return Ok(None);
            }
            let scanned = scanned_rows(plan);
            let is_free =
                self.scale.is_forced || table.is_none() && scanned <= self.scale.small_rows();
            let is_tiny =
                |table: &FileSet| scanned.max(table.known_rows()) <= self.scale.tiny_rows();
            if !is_free && table.is_some_and(is_tiny) {
                return Err(Obstacle::SmallInputs.into());
            }
            self.check_comparison(plan, changed, table, is_free)?;
            self.read_changes(plan, changed).await?;
            let (bound, before) = self.bind(plan, then, changed).await?;
            let mut assessed = Assessed {
                plan: bound,
                before,
                inexact: inexact_part(plan),
                share: 0.0,
            };
            let root = assessed.node(changed);
            if !root.is_changed {
                return Ok(None);
            }
            // An estimate reads footers, which may be more than a few rows cost.
            if is_free || row_by_row(&root).is_some_and(|rows| 100.0 * rows < scanned) {
                return Ok(Some(assessed));
            }
            let share = self.estimate(&root, table).await?;
            if share > MOST_TO_FOLLOW {
                let obstacle = assessed.keyed(changed).err();
                return Err(obstacle.unwrap_or(Obstacle::ManyRows).into());
            }
            assessed.share = share;
            Ok(Some(assessed))
        })
    }

    /// Fails if the rows that the inputs have gained should not be compared with those that they have lost.
    fn check_comparison(
        &self,
        plan: &LogicalPlan,
        changed: &Changed,
        table: Option<&FileSet>,
        is_free: bool,
    ) -> Result<(), Obstacle> {
        let mut leaves = changed.leaves(plan);
        leaves.retain(|(_, delta)| delta.added.is_some() && delta.retired.is_some());
        // An input that was written anew may have the same rows in another order.
        let is_anew = leaves.iter().any(|(_, delta)| delta.share >= 1.0);
        // A copy of it keeps that order, for the models that take rows as they are stored.
        if is_anew && !is_free && matches!(first_operator(plan), LogicalPlan::TableScan(_)) {
            return Err(Obstacle::LargeChange);
        }
        if is_anew && follows_stored_order(plan) {
            return Err(Obstacle::Unbounded(
                "a function that takes rows in their stored order",
            ));
        }
        let costs = (leaves.iter())
            .map(|(leaf, delta)| delta.share * scanned_rows(leaf) * consolidation(leaf));
        let whole =
            sum_scans(plan, |scan, rows| rows * (4.0 + width(scan))) + table.map_or(0.0, writing);
        match is_free
            || costs.sum::<f64>() <= (MOST_TO_COMPARE * whole).max(16.0 * self.scale.plan())
        {
            true => Ok(()),
            false => Err(Obstacle::LargeChange),
        }
    }

    /// The cost of following the changes to `root` into `table`, as a share of that of building it.
    async fn estimate(&self, root: &Node<'_>, table: Option<&FileSet>) -> Result<f64> {
        let model = CostModel {
            estimates: Estimates::load(&self.planner, root.plan).await?,
            scale: self.scale,
        };
        let (work, mut whole) = (
            model.delta(root),
            model.whole(root.plan) + self.scale.plan(),
        );
        let mut cost = work.cost + work.rows * consolidation(root.plan);
        if let Some(table) = table {
            whole += writing(table);
            // Each is written, or found among the stored rows.
            cost += (work.rows * 2.0 * WRITE * width(root.plan)).min(2.0 * writing(table));
            cost += if root.is_insert_only {
                0.0
            } else {
                table.known_rows()
            };
        }
        Ok(cost / whole)
    }
}

/// How many rows have changed below `node`, if it needs no others.
fn row_by_row(node: &Node<'_>) -> Option<f64> {
    use LogicalPlan::{Filter, Projection, Sort, SubqueryAlias, Union, Unnest};
    if let Some(leaf) = &node.leaf {
        return leaf.counts().map(|it| (it.added + it.retired) as f64);
    }
    let is_plain = matches!(
        node.plan,
        Projection(_) | Filter(_) | SubqueryAlias(_) | Sort(_) | Union(_) | Unnest(_)
    );
    let inputs = node.changed_inputs().into_iter();
    (is_plain && !node.has_moved).then(|| inputs.map(row_by_row).sum())?
}
