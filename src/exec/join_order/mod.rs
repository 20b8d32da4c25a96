//! Orders joins by their estimated cost, and chooses the side that each builds its hash table on.
//!
//! It runs once, between the logical optimizer and the physical planner, so the cluster gets the
//! same order. Each tree of joins is flattened to a `graph`, `search` finds the cheapest tree
//! by the figures of `cost`, and `build` makes a plan of it. A join's left input is its build side.
//! `eager` then moves a part of an aggregate below the joins.

mod build;
mod cost;
mod eager;
mod fallible;
mod flatten;
mod graph;
mod null_safe;
mod padding;
mod search;
mod split;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::JoinType::{LeftAnti, LeftSemi};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{NullEquality, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::{Aggregate, Expr, Join, LogicalPlan};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::future::BoxFuture;

use super::estimate::{Estimate, TableEstimates};
use cost::CostModel;
use graph::JoinGraph;
pub(crate) use null_safe::SwapNullSafeJoins;
use search::Tree;

/// `session`, with its joins ordered by cost. DataFusion then leaves their sides as they are.
pub(super) fn configure_session(mut session: SessionStateBuilder) -> SessionStateBuilder {
    let config = session.config().get_or_insert_default();
    config.options_mut().optimizer.join_reordering = false;
    let rules = &mut session.physical_optimizers().get_or_insert_default().rules;
    rules.insert(0, Arc::new(SwapNullSafeJoins));
    session.with_query_planner(Arc::new(OrderJoins))
}

#[derive(Debug)]
struct OrderJoins;

impl QueryPlanner for OrderJoins {
    fn create_physical_plan<'a, 'b, 'c, 'future>(
        &'a self,
        plan: &'b LogicalPlan,
        state: &'c dyn Session,
    ) -> BoxFuture<'future, Result<Arc<dyn ExecutionPlan>>>
    where
        'a: 'future,
        'b: 'future,
        'c: 'future,
    {
        Box::pin(async move {
            let ordered = order_joins(plan, state).await?;
            let planner = DefaultPhysicalPlanner::default();
            let plan = ordered.as_ref().unwrap_or(plan);
            planner.create_physical_plan(plan, state).await
        })
    }
}

/// The optimized `plan` with its joins in order, if it has any.
fn order_joins<'a>(
    plan: &'a LogicalPlan,
    state: &'a dyn Session,
) -> BoxFuture<'a, Result<Option<LogicalPlan>>> {
    Box::pin(async move {
        let (mut has_joins, mut has_subqueries) = (false, false);
        plan.apply_with_subqueries(|node| {
            has_joins |= matches!(node, LogicalPlan::Join(join) if !is_null_safe(join));
            has_subqueries |= matches!(node, LogicalPlan::Subquery(_));
            Ok(TreeNodeRecursion::Continue)
        })?;
        if !has_joins {
            return Ok(None);
        }
        let orderer = Orderer {
            tables: TableEstimates::load(plan, state).await?,
            has_subqueries,
        };
        Ok(Some(orderer.order(plan.clone(), Duplicates::Matter)?.plan))
    })
}

fn is_null_safe(join: &Join) -> bool {
    join.null_equality == NullEquality::NullEqualsNull
}

struct Orderer {
    tables: TableEstimates,
    has_subqueries: bool,
}

/// A plan whose joins are in order, with the columns and rows of the original.
struct Ordered {
    plan: LogicalPlan,
    estimate: Estimate,
    region: Option<Region>,
}

/// The tree of joins that a plan only projects.
struct Region {
    graph: JoinGraph,
    tree: Rc<Tree>,
    /// How many projections and aliases lie above it.
    depth: usize,
}

/// Whether the operators above a plan can tell how often a row occurs in it.
#[derive(Clone, Copy)]
enum Duplicates {
    Matter,
    Ignored,
}

impl Duplicates {
    /// For the first and the second input of `node`.
    fn below(self, node: &LogicalPlan) -> [Self; 2] {
        let sides = match node {
            LogicalPlan::Aggregate(node) if node.aggr_expr.is_empty() => [Self::Ignored; 2],
            LogicalPlan::Join(join) if matches!(join.join_type, LeftSemi | LeftAnti) => {
                [self, Self::Ignored]
            }
            LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => [self; 2],
            _ => [Self::Matter; 2],
        };
        let is_volatile = || node.expressions().iter().any(Expr::is_volatile);
        match sides {
            [_, Self::Ignored] if !is_volatile() => sides,
            _ => [Self::Matter; 2],
        }
    }
}

impl Orderer {
    #[recursive::recursive]
    fn order(&self, plan: LogicalPlan, duplicates: Duplicates) -> Result<Ordered> {
        if flatten::starts_at(&plan) {
            let schema = plan.schema().clone();
            let graph = JoinGraph::new(plan, self)?;
            let model = CostModel::new(&graph);
            let tree = search::cheapest(&model)?;
            return Ok(Ordered {
                plan: build::plan(&graph, &tree, schema)?,
                estimate: model.estimate(),
                region: Some(Region {
                    graph,
                    tree,
                    depth: 0,
                }),
            });
        }
        let (mut inputs, mut region) = (Vec::new(), None);
        let is_join = matches!(plan, LogicalPlan::Join(_));
        let below = duplicates.below(&plan);
        let node = self.order_subqueries(plan)?.map_children(|input| {
            let input = match below[inputs.len().min(1)] {
                Duplicates::Ignored if is_join => self.order_set(input)?,
                duplicates => self.order(input, duplicates)?,
            };
            inputs.push(input.estimate);
            region = input.region;
            Ok(Transformed::yes(input.plan))
        })?;
        let estimate = Estimate::of(&node.data, &inputs, &self.tables);
        let plan = match (node.data, &inputs[..]) {
            // A null-aware anti join has no mirror image.
            (LogicalPlan::Join(join), [left, right])
                if left.bytes() > right.bytes() && !join.null_aware =>
            {
                swapped(join)?
            }
            (LogicalPlan::Aggregate(node), [input]) if let Some(region) = &region => {
                let eager = eager::aggregate(&node, region, input, &estimate)?;
                eager.unwrap_or(LogicalPlan::Aggregate(node))
            }
            (plan @ (LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_)), _) => {
                let region = region.map(|it| Region {
                    depth: it.depth + 1,
                    ..it
                });
                return Ok(Ordered {
                    plan,
                    estimate,
                    region,
                });
            }
            (other, _) => other,
        };
        Ok(Ordered {
            plan,
            estimate,
            region: None,
        })
    }

    /// Like [`order`](Self::order), but it drops duplicate rows if that saves joining them.
    fn order_set(&self, plan: LogicalPlan) -> Result<Ordered> {
        let rows = self.order(plan, Duplicates::Ignored)?;
        let fields = rows.plan.schema().fields();
        let is_groupable = !fields.is_empty()
            && fields
                .iter()
                .all(|it| eager::groups_exactly(it.data_type()));
        let Some(region) = rows.region.as_ref().filter(|_| is_groupable) else {
            return Ok(rows);
        };
        let keys = rows.plan.schema().iter().map(Expr::from).collect();
        let distinct = Aggregate::try_new(Arc::new(rows.plan.clone()), keys, Vec::new())?;
        let estimate = rows.estimate.clone().grouped(&distinct);
        Ok(
            match eager::aggregate(&distinct, region, &rows.estimate, &estimate)? {
                Some(plan) => Ordered {
                    plan,
                    estimate,
                    region: None,
                },
                None => rows,
            },
        )
    }

    fn order_subqueries(&self, node: LogicalPlan) -> Result<LogicalPlan> {
        if !self.has_subqueries {
            return Ok(node);
        }
        let ordered = node
            .map_subqueries(|it| Ok(Transformed::yes(self.order(it, Duplicates::Matter)?.plan)));
        Ok(ordered?.data)
    }
}

/// The same rows, with the hash table built on the other side.
fn swapped(join: Join) -> Result<LogicalPlan> {
    let other = Join::try_new(
        join.right,
        join.left,
        join.on.into_iter().map(|(a, b)| (b, a)).collect(),
        join.filter,
        join.join_type.swap(),
        join.join_constraint,
        join.null_equality,
        false,
    )?;
    let columns = join.schema.columns().into_iter().map(Expr::Column);
    build::project(Arc::new(LogicalPlan::Join(other)), columns, join.schema)
}
