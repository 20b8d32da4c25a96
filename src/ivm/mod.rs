//! Incremental view maintenance: finds from a query's plan which of its rows a change to its inputs affects.
//!
//! ```text
//! select day, sum(amount) from sales group by day        two rows arrive in sales
//!
//! known     `day` can be computed from a changed row, and the sum cannot
//! affected  the days of those two rows
//! lookup    the query over only the rows of those days, by which the scan prunes
//! ```
//!
//! The stored rows of those days retire, and the lookup's rows arrive. No earlier version of an
//! input is read, only the rows that it has gained and lost. Where a query can only gain rows, those
//! are simply added. Each operator's rule has a file in `operators/`.

mod coverage;
mod keys;
mod lookup;
mod node;
mod operators;
mod plans;
mod state_change;

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::optimizer::{Optimizer, OptimizerContext};
use itertools::Itertools;
use xxhash_rust::xxh3::Xxh3;

use crate::error::Result;
use crate::exec::{Planner, join_null_safe, row_hash};
use crate::prune::supports_min_max;
use crate::sql::Materialized;
use crate::table::FileSizes;
pub(crate) use coverage::whole_partitions;
pub(crate) use keys::Keys;
use node::{Node, reads_any};
use operators::Windows;
pub(crate) use state_change::{StateChange, StateEdit};

/// More columns hardly narrow the rows any further, and each must be read to find them.
const MOST_KEY_COLUMNS: usize = 6;
/// A guess at a stored row's size, by which a row group's rows become bytes.
const ROW_BYTES: u64 = 16;

/// The rows that an input has gained or lost, with all its columns.
#[derive(Clone)]
pub(crate) struct Delta {
    rows: LogicalPlan,
    is_insert_only: bool,
}

/// By the name of the scan.
pub(crate) type Deltas = HashMap<TableReference, Delta>;

impl Delta {
    /// `None` if nothing has changed. A row that was added as often as it was retired cancels out.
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
                let is_insert_only = retired.is_none();
                return Ok(added.or(retired).map(|rows| Self {
                    rows,
                    is_insert_only,
                }));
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
            is_insert_only: false,
        }))
    }

    /// A change of unknown kind, to ask whether any could be bounded.
    pub fn any(rows: LogicalPlan) -> Self {
        Self {
            rows,
            is_insert_only: false,
        }
    }
}

/// Which of a query's rows may have changed.
pub(crate) enum AffectedKeys {
    /// None, since it reads no input that has changed.
    None,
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
    /// An input counts as small if it would fit into one row group of `sizes`.
    pub fn new(planner: Planner, sizes: FileSizes) -> Self {
        Self {
            planner,
            small_bytes: sizes.row_group_rows as u64 * ROW_BYTES,
        }
    }

    /// Computes `rows` once, for use in several plans.
    async fn spool(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        Ok(self.planner.evaluate(rows).await?.plan())
    }

    /// `query` with its conditions in its joins, and as near the scans as they can be. It keeps all columns.
    pub fn prepare(&self, query: LogicalPlan) -> Result<LogicalPlan> {
        let options = self.planner.state.config_options().clone();
        let query = match Materialized::inlined(&query)? {
            Some(copies) => {
                (self.planner.state.analyzer()).execute_and_check(copies, &options, |_, _| {})?
            }
            None => query,
        };
        let optimizer = Optimizer::with_rules(vec![
            Arc::new(SimplifyExpressions::new()),
            Arc::new(ExtractEquijoinPredicate::new()),
            Arc::new(EliminateCrossJoin::new()),
            Arc::new(PushDownFilter::new()),
        ]);
        let config = OptimizerContext::new_with_config_options(options)
            .with_query_execution_start_time(self.planner.now())
            .with_max_passes(3);
        Ok(optimizer.optimize(query, &config, |_, _| {})?)
    }

    /// `query` is [prepared](Self::prepare).
    pub async fn affected_keys(
        &self,
        query: &LogicalPlan,
        deltas: &Deltas,
    ) -> Result<AffectedKeys> {
        if !reads_any(query, deltas) {
            return Ok(AffectedKeys::None);
        }
        let root = Node::new(query, deltas, Windows::ByPartition);
        if root.is_insert_only {
            return Ok(AffectedKeys::Added(self.inserted(&root).await?));
        }
        match bounding_columns(query, deltas) {
            Ok((root, columns)) => {
                let rows = self.affected(&root, &columns).await?;
                let keys = self.keys(rows, &plans::columns(query, &columns)).await?;
                Ok(AffectedKeys::Groups(keys, columns))
            }
            Err(obstacle) => Ok(AffectedKeys::Unbounded(obstacle)),
        }
    }

    /// The values that `value` has in the rows of `query` that may have changed, each once. `None` if they are not known.
    pub async fn affected_values(
        &self,
        query: &LogicalPlan,
        value: Expr,
        deltas: &Deltas,
    ) -> Result<Option<LogicalPlan>> {
        let values = LogicalPlanBuilder::new(query.clone()).project([value.alias("value")])?;
        let values = self.prepare(values.build()?)?;
        let Ok((root, columns)) = bounding_columns(&values, deltas) else {
            return Ok(None);
        };
        Ok(Some(
            LogicalPlanBuilder::new(self.affected(&root, &columns).await?)
                .distinct()?
                .build()?,
        ))
    }
}

/// The part of a prepared `query` that keeps `deltas` from being bounded, if any does.
pub(crate) fn obstacle(query: &LogicalPlan, deltas: &Deltas) -> Option<&'static str> {
    bounding_columns(query, deltas).err()
}

/// The known columns that serve as the key of changed rows, or else the operator that leaves none.
fn bounding_columns<'a>(
    query: &'a LogicalPlan,
    deltas: &'a Deltas,
) -> Result<(Node<'a>, Vec<usize>), &'static str> {
    let mut obstacle = "";
    for windows in [Windows::ByPartition, Windows::ByRow] {
        let root = Node::new(query, deltas, windows);
        let data_type = |at: &usize| query.schema().field(*at).data_type();
        // Floats are left out, since 0.0 and -0.0 are one value to some operators and two to others.
        let columns = root
            .known
            .iter()
            .positions(|known| *known)
            .filter(|at| supports_min_max(data_type(at)));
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
