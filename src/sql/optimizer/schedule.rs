//! Runs each rule only as often as it can help.
//!
//! DataFusion runs all its rules three times, which takes longer than many queries do. Here only the
//! rules that move filters are repeated, and a rule is skipped if the plan has no node for it.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, Hasher};

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::decorrelate_lateral_join::DecorrelateLateralJoin;
use datafusion::optimizer::decorrelate_predicate_subquery::DecorrelatePredicateSubquery;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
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
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use datafusion::optimizer::rewrite_set_comparison::RewriteSetComparison;
use datafusion::optimizer::scalar_subquery_to_join::ScalarSubqueryToJoin;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::optimizer::single_distinct_to_groupby::SingleDistinctToGroupBy;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use foldhash::fast::FixedState;
use parking_lot::Mutex;

use super::anti_join::OuterToAntiJoin;
use super::exists_extreme::ExistsByExtreme;
use super::masked_aggregates::MaskAggregates;
use super::null_safe_keys::NullSafeKeys;
use super::or_join::HashOrJoins;
use super::year_range::YearRanges;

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
        let (mut run, simplify) = (Run::new(plan, config)?, SimplifyChanged::default());
        run.apply(run.has.subquery, &RewriteSetComparison::new())?;
        run.apply(run.has.distinct, &ReplaceDistinctWithAggregate::new())?;
        run.move_filters(&simplify)?;
        // This also drops unused windows, which filters can then pass.
        run.apply(true, &OptimizeProjections::new())?;
        let pruned = run.hash();
        for _ in 1..MAX_ROUNDS {
            if !run.move_filters(&simplify)? {
                break;
            }
        }
        run.finish()?;
        run.apply(run.hash() != pruned, &OptimizeProjections::new())?;
        Ok(Transformed::yes(run.plan))
    }
}

/// Simplifies the expressions of each node, unless they are plain columns or as an earlier round left them.
#[derive(Debug, Default)]
struct SimplifyChanged {
    done: Mutex<HashSet<u64>>,
}

impl SimplifyChanged {
    /// `None` if the node computes nothing.
    fn hash(node: &LogicalPlan) -> Result<Option<u64>> {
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
}

impl OptimizerRule for SimplifyChanged {
    fn name(&self) -> &str {
        "simplify_changed"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if Self::hash(&plan)?.is_none_or(|hash| self.done.lock().contains(&hash)) {
            return Ok(Transformed::no(plan));
        }
        let simplified = SimplifyExpressions::new().rewrite(plan, config)?;
        self.done.lock().extend(Self::hash(&simplified.data)?);
        Ok(simplified)
    }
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
    config: &'a dyn OptimizerConfig,
}

impl<'a> Run<'a> {
    fn new(plan: LogicalPlan, config: &'a dyn OptimizerConfig) -> Result<Self> {
        let has = Kinds::of(&plan)?;
        Ok(Self { plan, has, config })
    }

    /// Simplifies expressions, and pushes filters and limits down. Tells whether a filter moved.
    fn move_filters(&mut self, simplify: &SimplifyChanged) -> Result<bool> {
        self.apply(self.has.union, &OptimizeUnions::new())?;
        self.apply(true, simplify)?;
        self.apply(self.has.filter, &YearRanges)?;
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
        self.apply(has.keyless_join, &EliminateCrossJoin::new())?;
        self.apply(has.limit, &EliminateLimit::new())?;
        self.apply(true, &PropagateEmptyRelation::new())?;
        self.apply(has.outer_join, &EliminateOuterJoin::new())?;
        self.apply(has.outer_join, &OuterToAntiJoin)?;
        self.apply(has.limit, &PushDownLimit::new())?;
        if !has.filter && !has.join {
            return Ok(false);
        }
        let before = self.hash();
        self.apply(true, &PushDownFilter::new())?;
        self.has.filter = true;
        Ok(self.hash() != before)
    }

    /// The rules that need each condition to be in its place.
    fn finish(&mut self) -> Result<()> {
        let has = Kinds::of(&self.plan)?;
        // The last round may have put an equality into a join.
        self.apply(has.keyless_join, &ExtractEquijoinPredicate::new())?;
        self.apply(has.keyless_join, &ExistsByExtreme)?;
        self.apply(has.keyless_join, &HashOrJoins)?;
        self.apply(has.join, &NullSafeKeys)?;
        if self.apply(has.join, &EliminateJoin::new())? {
            self.apply(true, &PropagateEmptyRelation::new())?;
        }
        self.apply(has.aggregate || has.sort, &EliminateDuplicatedExpr::new())?;
        self.apply(has.aggregate, &SingleDistinctToGroupBy::new())?;
        self.apply(has.aggregate, &EliminateGroupByConstant::new())?;
        self.apply(true, &CommonSubexprEliminate::new())?;
        self.apply(has.aggregate, &MaskAggregates)?;
        Ok(())
    }

    /// Applies `rule` if it is `wanted`, and tells whether it may have changed the plan.
    fn apply(&mut self, wanted: bool, rule: &dyn OptimizerRule) -> Result<bool> {
        if !wanted {
            return Ok(false);
        }
        let (plan, config) = (std::mem::take(&mut self.plan), self.config);
        let rewrite = |node| rule.rewrite(node, config);
        let done = match (rule.apply_order(), self.has.subquery) {
            (None, _) => rewrite(plan),
            (Some(ApplyOrder::TopDown), false) => plan.transform_down(rewrite),
            (Some(ApplyOrder::TopDown), true) => plan.transform_down_with_subqueries(rewrite),
            (Some(ApplyOrder::BottomUp), false) => plan.transform_up(rewrite),
            (Some(ApplyOrder::BottomUp), true) => plan.transform_up_with_subqueries(rewrite),
        }?;
        self.plan = done.data;
        Ok(done.transformed)
    }

    /// Many rules claim a change when they have only rebuilt a node.
    fn hash(&self) -> u64 {
        FixedState::default().hash_one(&self.plan)
    }
}
