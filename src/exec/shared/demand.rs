//! The columns and rows that the readers of a shared subplan need.
//!
//! Each reader is given a scan in the subplan's place, and the optimizer pushes its filters and
//! its projection into that.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType, TableReference};
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::{conjunction, disjunction};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::eliminate_filter::EliminateFilter;
use datafusion::optimizer::eliminate_limit::EliminateLimit;
use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::optimizer::{Optimizer, OptimizerContext};
use indexmap::IndexSet;
use itertools::Itertools;

use crate::exec::{has_subquery, scans};
use crate::scan::FileTable;
use crate::sql::Materialized;

/// With this many readers, a join is shared although each might skip most of its rows.
const MANY_READERS: usize = 4;

/// How much smaller Parquet commonly is than Arrow.
const COMPRESSION: usize = 4;

/// What all readers of a subplan need.
#[derive(Default)]
pub(super) struct Demand(Vec<Reader>);

struct Reader {
    columns: Vec<usize>,
    filters: Vec<Expr>,
    above: Above,
}

/// What the nodes above a reader do with its rows.
#[derive(Clone, Copy, Default)]
pub(super) struct Above {
    /// Whether a join or a limit may leave most of them unread.
    may_skip: bool,
    /// Whether they stream to a limit, as those of an `EXISTS` do.
    has_limit: bool,
}

impl Demand {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn columns(&self) -> Vec<usize> {
        let all = self.0.iter().flat_map(|reader| reader.columns.clone());
        all.sorted().dedup().collect()
    }

    /// A condition that every row meets that some reader needs.
    pub fn filter(&self) -> Option<Expr> {
        let filters = self.0.iter().map(|reader| reader.filters.clone());
        conjunction(any_of(&filters.collect_vec()))
    }

    /// Whether each reader stops after its first rows.
    pub fn is_limited(&self) -> bool {
        !self.is_empty() && self.0.iter().all(|reader| reader.above.has_limit)
    }

    /// Whether each reader has a filter, but their disjunction cannot move into either side of a join.
    pub fn filters_differ(&self) -> bool {
        let filters = self.0.iter().map(|reader| reader.filters.clone());
        let filters = filters.collect_vec();
        let is_shared = |term: &Expr| only_column(term).is_some() || filters[0].contains(term);
        let terms = any_of(&filters);
        !terms.is_empty() && !terms.iter().any(is_shared)
    }

    /// Whether computing all that is needed costs no more than the readers would spend on copies of a join.
    /// Running a join again is cheaper than spilling its rows, so that matters unless they `fit` in memory.
    pub fn is_worth_a_join(&self, fit: bool) -> bool {
        if !fit {
            return self.0.len() >= 2 * MANY_READERS;
        }
        let all_filter = self.0.iter().all(|reader| !reader.filters.is_empty());
        let reads_all = |it: &&Reader| !it.above.may_skip && (all_filter || it.filters.is_empty());
        let whole = self.0.iter().filter(reads_all).collect_vec();
        let width: usize = whole.iter().map(|reader| reader.columns.len()).sum();
        let is_covered = whole.len() >= if all_filter { self.0.len() } else { 1 };
        self.0.len() >= MANY_READERS || is_covered && width >= self.columns().len()
    }
}

/// Terms that all hold wherever all terms of one of the `conditions` do.
///
/// Beside the disjunction itself there is one for each column, since those move further down and prune.
pub(in crate::exec) fn any_of(conditions: &[Vec<Expr>]) -> Vec<Expr> {
    let first = conditions.first().into_iter().flatten();
    let common = first.filter(|term| conditions.iter().all(|terms| terms.contains(term)));
    let mut all: IndexSet<_> = common.cloned().collect();
    let rest = conditions.iter().map(|terms| {
        let own = terms.iter().filter(|term| !all.contains(*term));
        own.collect_vec()
    });
    let rest = rest.collect_vec();
    let either = |column: Option<&Column>| {
        let each = rest.iter().map(|terms| {
            let is_on = |term: &&&Expr| column.is_none() || only_column(term) == column;
            conjunction(terms.iter().filter(is_on).map(|&term| term.clone()))
        });
        disjunction(each.collect::<Option<IndexSet<_>>>()?)
    };
    let columns = rest.iter().take(1).flatten();
    let columns = columns.filter_map(|term| only_column(term)).unique();
    all.extend(columns.map(Some).chain([None]).filter_map(either));
    all.into_iter().collect()
}

fn only_column(term: &Expr) -> Option<&Column> {
    term.column_refs().into_iter().exactly_one().ok()
}

/// `plan` with its filters and projections in its scans.
pub(super) fn pushed_down(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let optimizer = Optimizer::with_rules(vec![
        Arc::new(ExtractEquijoinPredicate::new()),
        Arc::new(EliminateFilter::new()),
        Arc::new(EliminateCrossJoin::new()),
        Arc::new(EliminateLimit::new()),
        Arc::new(EliminateOuterJoin::new()),
        Arc::new(PushDownLimit::new()),
        Arc::new(PushDownFilter::new()),
        Arc::new(OptimizeProjections::new()),
    ]);
    let config = OptimizerContext::new_with_config_options(state.config_options().clone());
    optimizer.optimize(plan, &config.with_max_passes(1), |_, _| {})
}

/// Adds each scan of a [`Materialized`] in a plan that is [`pushed_down`] to the demand under its name.
#[recursive::recursive]
pub(super) fn add_readers(
    plan: &LogicalPlan,
    above: Above,
    demands: &mut HashMap<TableReference, Demand>,
) -> Result<()> {
    plan.apply_subqueries(|query| {
        add_readers(query, Above::default(), demands).map(|()| TreeNodeRecursion::Continue)
    })?;
    let below = match plan {
        LogicalPlan::TableScan(scan) if Materialized::of(scan).is_some() => {
            let all = || (0..scan.source.schema().fields().len()).collect();
            let is_plain = |term: &&Expr| !term.contains_outer() && !has_subquery(term);
            let filters = scan.filters.iter().filter(is_plain).cloned();
            let demand = demands.entry(scan.table_name.clone()).or_default();
            demand.0.push(Reader {
                columns: scan.projection.clone().unwrap_or_else(all),
                filters: filters.map(unnormalize_col).collect(),
                above,
            });
            return Ok(());
        }
        LogicalPlan::Join(join) => {
            use JoinType::{Full, Left, LeftAnti, LeftMark, Right, RightAnti, RightMark};
            let keeps_left = matches!(join.join_type, Left | LeftAnti | LeftMark | Full);
            let keeps_right = matches!(join.join_type, Right | RightAnti | RightMark | Full);
            let skips = |keeps: bool, other| Above {
                may_skip: above.may_skip || !keeps && is_selective(other),
                ..above
            };
            add_readers(&join.left, skips(keeps_left, &join.right), demands)?;
            return add_readers(&join.right, skips(keeps_right, &join.left), demands);
        }
        LogicalPlan::Limit(limit) if limit.fetch.is_some() => Above {
            may_skip: true,
            has_limit: true,
        },
        LogicalPlan::Window(window) if window.window_expr.iter().all(streams) => above,
        LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) | LogicalPlan::Sort(_) => {
            Above::default()
        }
        _ => above,
    };
    (plan.inputs().into_iter()).try_for_each(|input| add_readers(input, below, demands))
}

/// Whether a window function takes the rows as they come.
fn streams(call: &Expr) -> bool {
    match call {
        Expr::Alias(alias) => streams(&alias.expr),
        Expr::WindowFunction(call) => {
            call.params.partition_by.is_empty() && call.params.order_by.is_empty()
        }
        _ => false,
    }
}

/// Whether `plan` may have few of the keys that the other side of its join has.
fn is_selective(plan: &LogicalPlan) -> bool {
    let found = plan.exists(|node| {
        Ok(match node {
            LogicalPlan::TableScan(scan) if Materialized::of(scan).is_none() => {
                let table = source_as_provider(&scan.source)?;
                (table.downcast_ref().and_then(FileTable::whole)).is_none()
            }
            LogicalPlan::Filter(_) | LogicalPlan::Limit(_) | LogicalPlan::Values(_) => true,
            _ => false,
        })
    });
    found.unwrap_or(true)
}

/// Roughly what the Parquet columns that a plan reads take when they are decoded, once it is [`pushed_down`].
pub(super) fn scanned_bytes(plan: &LogicalPlan) -> usize {
    let decoded = |scan: &TableScan| {
        let table = source_as_provider(&scan.source).ok()?;
        let stored = table.downcast_ref::<FileTable>()?.bytes() as usize;
        let all = table.schema().fields().len().max(1);
        Some(stored / all * scan.projected_schema.fields().len() * COMPRESSION)
    };
    scans(plan).iter().filter_map(decoded).sum()
}

/// Whether a plan that is [`pushed_down`] pairs all rows of two inputs. Its readers may hold the join's condition.
pub(super) fn has_cross_join(plan: &LogicalPlan) -> Result<bool> {
    plan.exists(|node| {
        Ok(matches!(node, LogicalPlan::Join(join)
            if join.on.is_empty()
                && join.filter.is_none()
                && join.left.max_rows().or(join.right.max_rows()).is_none()))
    })
}
