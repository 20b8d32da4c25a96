//! Runs each rule only as often as it can help.
//!
//! DataFusion runs all its rules three times, which takes longer than many queries do. Here only the
//! rules that move filters are repeated, and a rule is skipped if the plan has no node for it.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, Hasher};

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::logical_expr::{Expr, Join, LogicalPlan};
use datafusion::optimizer::ApplyOrder::{self, BottomUp, TopDown};
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::decorrelate_lateral_join::DecorrelateLateralJoin;
use datafusion::optimizer::decorrelate_predicate_subquery::DecorrelatePredicateSubquery;
use datafusion::optimizer::eliminate_duplicated_expr::EliminateDuplicatedExpr;
use datafusion::optimizer::eliminate_filter::EliminateFilter;
use datafusion::optimizer::eliminate_group_by_constant::EliminateGroupByConstant;
use datafusion::optimizer::eliminate_join::EliminateJoin;
use datafusion::optimizer::eliminate_limit::EliminateLimit;
use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::optimize_unions::OptimizeUnions;
use datafusion::optimizer::propagate_empty_relation::PropagateEmptyRelation;
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use datafusion::optimizer::rewrite_set_comparison::RewriteSetComparison;
use datafusion::optimizer::scalar_subquery_to_join::ScalarSubqueryToJoin;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::optimizer::single_distinct_to_groupby::SingleDistinctToGroupBy;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};
use foldhash::fast::FixedState;

use super::anti_join::outer_to_anti_join;
use super::exists_extreme::exists_by_extreme;
use super::guarded_columns::{eliminate_cross_join, push_down_filter};
use super::masked_aggregates::mask_aggregates;
use super::null_safe_keys::null_safe_keys;
use super::or_join::hash_or_join;
use super::year_range::year_ranges;

type Rewritten = Result<Transformed<LogicalPlan>>;

/// A filter needs another round for each outer join that it turns into an inner one.
const MAX_ROUNDS: usize = 4;

/// All the logical rules as one, for a session that makes one pass.
#[derive(Debug)]
pub(in crate::sql) struct Schedule;

impl OptimizerRule for Schedule {
    fn name(&self) -> &str {
        "schedule"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let mut run = Run::new(plan, config, Limits::PushedDown)?;
        let pruned = run.settle()?;
        run.finish()?;
        run.apply(run.hash() != pruned, &OptimizeProjections::new())?;
        Ok(Transformed::yes(run.plan))
    }
}

/// `plan` with its conditions in its joins or near its scans, and without the columns that nothing uses.
/// Its aggregates and limits stay as they were written.
pub(crate) fn normalize(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    let mut run = Run::new(plan, config, Limits::InPlace)?;
    let pruned = run.settle()?;
    run.apply(run.has.join, &ExtractEquijoinPredicate::new())?;
    run.apply(run.hash() != pruned, &OptimizeProjections::new())?;
    Ok(run.plan)
}

#[derive(Clone, Copy, PartialEq)]
enum Limits {
    PushedDown,
    InPlace,
}

/// Simplifies the expressions of `node`, unless they are plain columns or as an earlier round left them.
fn simplify(node: LogicalPlan, done: &mut HashSet<u64>, config: &dyn OptimizerConfig) -> Rewritten {
    if hash_of_computed(&node)?.is_none_or(|hash| done.contains(&hash)) {
        return Ok(Transformed::no(node));
    }
    let simplified = SimplifyExpressions::new().rewrite(node, config)?;
    done.extend(hash_of_computed(&simplified.data)?);
    Ok(simplified)
}

/// The hash of the expressions of `node`, unless it computes nothing.
fn hash_of_computed(node: &LogicalPlan) -> Result<Option<u64>> {
    let (mut hasher, mut computes) = (FixedState::default().build_hasher(), false);
    node.apply_expressions(|expr| {
        computes |= match expr {
            Expr::Alias(alias) => alias.expr.try_as_col().is_none(),
            other => other.try_as_col().is_none(),
        };
        expr.hash(&mut hasher);
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(computes.then(|| hasher.finish()))
}

fn replaced(node: LogicalPlan, by: Option<LogicalPlan>) -> Rewritten {
    Ok(by.map_or(Transformed::no(node), Transformed::yes))
}

/// The kinds of node in a plan.
#[derive(Clone, Copy, Default)]
struct Kinds {
    subquery: bool,
    filter: bool,
    join: bool,
    outer_join: bool,
    keyless_join: bool,
    union: bool,
    limit: bool,
    distinct: bool,
    aggregate: bool,
    sort: bool,
}

impl Kinds {
    fn of(plan: &LogicalPlan) -> Result<Self> {
        let mut has = Self::default();
        plan.apply_with_subqueries(|node| {
            match node {
                LogicalPlan::Subquery(_) => has.subquery = true,
                LogicalPlan::Filter(_) => has.filter = true,
                LogicalPlan::Join(join) => {
                    use JoinType::{Full, Left, Right};
                    has.join = true;
                    has.outer_join |= matches!(join.join_type, Left | Right | Full);
                    has.keyless_join |= join.on.is_empty();
                }
                LogicalPlan::Union(_) => has.union = true,
                LogicalPlan::Limit(_) => has.limit = true,
                LogicalPlan::Distinct(_) => has.distinct = true,
                LogicalPlan::Aggregate(_) => has.aggregate = true,
                LogicalPlan::Sort(_) => has.sort = true,
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(has)
    }
}

struct Run<'a> {
    plan: LogicalPlan,
    has: Kinds,
    limits: Limits,
    config: &'a dyn OptimizerConfig,
}

impl<'a> Run<'a> {
    fn new(plan: LogicalPlan, config: &'a dyn OptimizerConfig, limits: Limits) -> Result<Self> {
        let has = Kinds::of(&plan)?;
        Ok(Self {
            plan,
            has,
            limits,
            config,
        })
    }

    /// Moves filters until they stay. Gives the plan's hash as of when its unused columns were dropped.
    fn settle(&mut self) -> Result<u64> {
        let mut simplified = HashSet::new();
        self.apply(self.has.subquery, &RewriteSetComparison::new())?;
        self.apply(self.has.distinct, &ReplaceDistinctWithAggregate::new())?;
        self.move_filters(&mut simplified)?;
        // This also drops unused windows, which filters can then pass.
        self.apply(true, &OptimizeProjections::new())?;
        let pruned = self.hash();
        for _ in 1..MAX_ROUNDS {
            if !self.move_filters(&mut simplified)? {
                break;
            }
        }
        Ok(pruned)
    }

    /// Simplifies expressions, and pushes filters and limits down. Tells whether a filter moved.
    fn move_filters(&mut self, simplified: &mut HashSet<u64>) -> Result<bool> {
        let config = self.config;
        self.apply(self.has.union, &OptimizeUnions::new())?;
        self.walk(true, BottomUp, &mut |it| simplify(it, simplified, config))?;
        self.walk(self.has.filter, BottomUp, &mut year_ranges)?;
        // Our SQL leaves only uncorrelated values as subqueries, but a `DataFrame` may have any.
        self.apply(self.has.subquery, &DecorrelatePredicateSubquery::new())?;
        self.apply(self.has.subquery, &ScalarSubqueryToJoin::new())?;
        self.apply(self.has.subquery, &DecorrelateLateralJoin::new())?;
        self.apply(
            self.has.join || self.has.subquery,
            &ExtractEquijoinPredicate::new(),
        )?;
        let has = Kinds::of(&self.plan)?;
        self.has = has;
        self.apply(has.filter, &EliminateFilter::new())?;
        self.walk(has.keyless_join, TopDown, &mut |it| {
            eliminate_cross_join(it, config)
        })?;
        self.apply(has.limit, &EliminateLimit::new())?;
        self.apply(true, &PropagateEmptyRelation::new())?;
        self.apply(has.outer_join, &EliminateOuterJoin::new())?;
        self.walk(has.outer_join, TopDown, &mut |node| {
            let anti = outer_to_anti_join(&node)?;
            replaced(node, anti)
        })?;
        let moves_limits = has.limit && self.limits == Limits::PushedDown;
        self.apply(moves_limits, &PushDownLimit::new())?;
        if !has.filter && !has.join {
            return Ok(false);
        }
        let before = self.hash();
        self.walk(true, TopDown, &mut |it| push_down_filter(it, config))?;
        self.has.filter = true;
        Ok(self.hash() != before)
    }

    /// The rules that need each condition to be in its place.
    fn finish(&mut self) -> Result<()> {
        let (has, config) = (Kinds::of(&self.plan)?, self.config);
        // The last round may have put an equality into a join.
        self.apply(has.keyless_join, &ExtractEquijoinPredicate::new())?;
        self.replace_joins(has.keyless_join, &|it| exists_by_extreme(it, config))?;
        self.replace_joins(has.keyless_join, &|it| hash_or_join(it, config))?;
        self.replace_joins(has.join, &|it| Ok(null_safe_keys(it)))?;
        if self.apply(has.join, &EliminateJoin::new())? {
            self.apply(true, &PropagateEmptyRelation::new())?;
        }
        self.apply(has.aggregate || has.sort, &EliminateDuplicatedExpr::new())?;
        self.apply(has.aggregate, &SingleDistinctToGroupBy::new())?;
        self.apply(has.aggregate, &EliminateGroupByConstant::new())?;
        self.apply(true, &CommonSubexprEliminate::new())?;
        self.walk(has.aggregate, BottomUp, &mut mask_aggregates)?;
        Ok(())
    }

    /// Applies `rule` if it is `wanted`, and tells whether it may have changed the plan.
    fn apply(&mut self, wanted: bool, rule: &dyn OptimizerRule) -> Result<bool> {
        let config = self.config;
        match rule.apply_order() {
            Some(order) => self.walk(wanted, order, &mut |node| rule.rewrite(node, config)),
            // It walks the plan itself.
            None => self.walk(wanted, TopDown, &mut |root| {
                let done = rule.rewrite(root, config)?;
                Ok(Transformed::new(
                    done.data,
                    done.transformed,
                    TreeNodeRecursion::Stop,
                ))
            }),
        }
    }

    fn replace_joins(
        &mut self,
        wanted: bool,
        by: &dyn Fn(&Join) -> Result<Option<LogicalPlan>>,
    ) -> Result<bool> {
        self.walk(wanted, BottomUp, &mut |node| {
            let other = match &node {
                LogicalPlan::Join(join) => by(join)?,
                _ => None,
            };
            replaced(node, other)
        })
    }

    fn walk(
        &mut self,
        wanted: bool,
        order: ApplyOrder,
        rewrite: &mut dyn FnMut(LogicalPlan) -> Rewritten,
    ) -> Result<bool> {
        if !wanted {
            return Ok(false);
        }
        let plan = std::mem::take(&mut self.plan);
        let done = match (order, self.has.subquery) {
            (TopDown, false) => plan.transform_down(rewrite),
            (TopDown, true) => plan.transform_down_with_subqueries(rewrite),
            (BottomUp, false) => plan.transform_up(rewrite),
            (BottomUp, true) => plan.transform_up_with_subqueries(rewrite),
        }?;
        self.plan = done.data;
        Ok(done.transformed)
    }

    /// Many rules claim a change when they have only rebuilt a node.
    fn hash(&self) -> u64 {
        FixedState::default().hash_one(&self.plan)
    }
}
