//! Works out from a query's plan which of its rows a change to its inputs can reach.
//!
//! ```text
//! select day, sum(amount) from sales group by day        two rows arrive in sales
//!
//! tree      `day` can be told from a changed row, and the sum cannot
//! reach     the days of those two rows
//! restrict  the query, over only the rows of those days; the scan prunes by them
//! ```
//!
//! The stored rows of those days retire, and the restricted query's rows arrive. No earlier
//! version of an input is read, only the rows that it has gained and lost. Where inputs have only
//! gained rows, and each gives rows of its own, those are simply added (`additions`).

mod additions;
mod coverage;
mod joins;
mod keys;
mod plans;
mod reach;
mod restrict;
mod tree;

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use datafusion::optimizer::Optimizer;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use itertools::Itertools;
use xxhash_rust::xxh3::Xxh3;

use crate::error::Result;
use crate::exec::{Planner, join_null_safe, row_hash};
use crate::prune::has_bounds;
pub(crate) use coverage::whole_partitions;
pub(crate) use keys::Keys;
use tree::{Node, Windows};

/// More columns hardly narrow the rows any further, and each must be read to find them.
const MOST_KEY_COLUMNS: usize = 6;

/// The rows that an input has gained or lost, with all its columns.
#[derive(Clone)]
pub(crate) struct Changed {
    rows: LogicalPlan,
    only_gained: bool,
}

/// By the name of the scan.
pub(crate) type Changes = HashMap<TableReference, Changed>;

impl Changed {
    /// `None` if nothing has changed. A row that has come as often as it has gone has not.
    pub async fn new(
        planner: &Planner,
        added: Option<LogicalPlan>,
        retired: Option<LogicalPlan>,
    ) -> Result<Option<Self>> {
        const HASH: &str = "__accrete_hash";
        const SIGN: &str = "__accrete_sign";
        let (added, retired) = match (added, retired) {
            (Some(added), Some(retired)) => (added, retired),
            (added, retired) => {
                let only_gained = retired.is_none();
                return Ok(added.or(retired).map(|rows| Self { rows, only_gained }));
            }
        };
        let names = added
            .schema()
            .fields()
            .iter()
            .map(|it| ident(it.name()))
            .collect_vec();
        let signed = |rows, sign: i64| {
            let more = [row_hash(names.clone()).alias(HASH), lit(sign).alias(SIGN)];
            LogicalPlanBuilder::new(rows).project(names.iter().cloned().chain(more))
        };
        let both = signed(added, 1)?.union(signed(retired, -1)?.build()?)?;
        let both = planner.evaluate(both.build()?).await?.plan();
        let net = LogicalPlanBuilder::new(both.clone())
            .aggregate([ident(HASH).alias("hash")], [sum(ident(SIGN)).alias("net")])?
            .filter(ident("net").not_eq(lit(0_i64)))?;
        let net = planner.evaluate(net.build()?).await?;
        let on = vec![(ident("hash"), ident(HASH))];
        let rows = join_null_safe(
            net.plan(),
            datafusion::common::JoinType::RightSemi,
            both,
            on,
        )?;
        let rows = LogicalPlanBuilder::new(rows).project(names)?.build()?;
        Ok((net.rows() > 0).then_some(Self {
            rows,
            only_gained: false,
        }))
    }

    /// A change of unknown kind, to ask whether any could be bounded.
    pub fn any(rows: LogicalPlan) -> Self {
        Self {
            rows,
            only_gained: false,
        }
    }
}

/// Which of a query's rows may have changed.
pub(crate) enum AffectedKeys {
    /// These are new, and all others are as they were.
    Added(LogicalPlan),
    /// Those that have one of the keys in the columns at these positions.
    Groups(Keys, Vec<usize>),
    /// Any, because of this part of the query.
    Unbounded(&'static str),
}

/// Follows changes through plans.
pub(crate) struct DeltaPlanner {
    pub planner: Planner,
    /// An input up to this size is read whole, rather than by the keys that the other side of its join has.
    pub small_bytes: u64,
}

impl DeltaPlanner {
    /// `query` with its conditions in its joins, and as near the scans as they can be. It keeps all columns.
    pub fn prepare(&self, query: LogicalPlan) -> Result<LogicalPlan> {
        let optimizer = Optimizer::with_rules(vec![
            Arc::new(SimplifyExpressions::new()),
            Arc::new(ExtractEquijoinPredicate::new()),
            Arc::new(EliminateCrossJoin::new()),
            Arc::new(PushDownFilter::new()),
        ]);
        Ok(optimizer.optimize(query, self.planner.state.as_ref(), |_, _| {})?)
    }

    /// `query` is [prepared](Self::prepare).
    pub async fn trace(&self, query: &LogicalPlan, changes: &Changes) -> Result<AffectedKeys> {
        let root = Node::new(query, changes, Windows::ByPartition);
        if root.only_gains {
            return Ok(AffectedKeys::Added(self.additions(&root).await?));
        }
        match bounding_columns(query, changes) {
            Ok((root, columns)) => {
                let keys = self
                    .keys(
                        self.reach(&root, &columns).await?,
                        &plans::columns(query, &columns),
                    )
                    .await?;
                Ok(AffectedKeys::Groups(keys, columns))
            }
            Err(obstacle) => Ok(AffectedKeys::Unbounded(obstacle)),
        }
    }

    /// The values that `value` has in the rows of `query` that may have changed, each once. `None` if they cannot be told.
    pub async fn values_reached(
        &self,
        query: &LogicalPlan,
        value: Expr,
        changes: &Changes,
    ) -> Result<Option<LogicalPlan>> {
        let values = LogicalPlanBuilder::new(query.clone()).project([value.alias("value")])?;
        let values = self.prepare(values.build()?)?;
        let Ok((root, columns)) = bounding_columns(&values, changes) else {
            return Ok(None);
        };
        Ok(Some(
            LogicalPlanBuilder::new(self.reach(&root, &columns).await?)
                .distinct()?
                .build()?,
        ))
    }
}

/// The part of a prepared `query` that keeps `changes` from being bounded, if any does.
pub(crate) fn obstacle(query: &LogicalPlan, changes: &Changes) -> Option<&'static str> {
    bounding_columns(query, changes).err()
}

/// The columns by which changed rows can be told, or else what keeps them from it.
fn bounding_columns<'a>(
    query: &'a LogicalPlan,
    changes: &'a Changes,
) -> Result<(Node<'a>, Vec<usize>), &'static str> {
    let mut obstacle = "";
    for windows in [Windows::ByPartition, Windows::ByRow] {
        let root = Node::new(query, changes, windows);
        let data_type = |at: &usize| query.schema().field(*at).data_type();
        // Floats are left out, since 0.0 and -0.0 are one value to some operators and two to others.
        let columns = root
            .known
            .iter()
            .positions(|known| *known)
            .filter(|at| has_bounds(data_type(at)));
        let columns = columns
            .sorted_by_key(|at| data_type(at).is_string())
            .take(MOST_KEY_COLUMNS);
        let columns = columns.sorted().collect_vec();
        if !columns.is_empty() {
            return Ok((root, columns));
        }
        obstacle = root.obstacle();
    }
    Err(obstacle)
}

/// Differs between any two plans that could give other rows from the same inputs, and may between builds of accrete.
pub(crate) fn fingerprint(plan: &LogicalPlan) -> String {
    let mut hasher = Xxh3::new();
    (env!("CARGO_PKG_VERSION"), plan).hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
