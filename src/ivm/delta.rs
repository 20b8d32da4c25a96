//! Signed deltas: the rows that a plan has gained, each with the weight +1, and those it has lost, with -1.

use std::collections::HashMap;

use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::Int8Type;
use datafusion::common::TableReference;
use datafusion::logical_expr::{Expr, LogicalPlan, ident, lit};
use futures::future::{BoxFuture, try_join_all};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use parking_lot::Mutex;

use super::determinism::Ties;
use super::node::Node;
use super::operators::rule;
use super::plans::{all_positions, columns, project, renamed, stacked};
use super::{DeltaPlanner, Obstacle};
use crate::error::{Error, Result};
use crate::exec::memory::stream_of;
use crate::exec::{Spool, filter, row_hashes};
use crate::sql::Materialized;

pub(super) const WEIGHT: &str = "__accrete_weight";
/// A row's hash, and its entry in a table of them.
const BYTES_PER_ROW: usize = 32;

/// The rows that an input has gained or lost, with all its columns. A row may be among both.
#[derive(Clone)]
pub(crate) struct Delta {
    pub(super) added: Option<LogicalPlan>,
    pub(super) retired: Option<LogicalPlan>,
    /// How many rows those are for each of the input's, as far as that is known.
    pub(super) share: f64,
}

/// By the name of the scan.
pub(crate) type Deltas = HashMap<TableReference, Delta>;

impl Delta {
    /// `None` if nothing has changed.
    pub fn of(
        added: Option<LogicalPlan>,
        retired: Option<LogicalPlan>,
        share: f64,
    ) -> Option<Self> {
        (added.is_some() || retired.is_some()).then_some(Self {
            added,
            retired,
            share,
        })
    }

    /// Rows that have come or gone, to ask which keys they affect.
    pub fn any(rows: LogicalPlan) -> Self {
        Self {
            added: None,
            retired: Some(rows),
            share: 0.0,
        }
    }
}

/// The rows that a query has gained and lost. None is among both.
pub(crate) struct Changes {
    pub added: Option<LogicalPlan>,
    pub retired: Option<LogicalPlan>,
}

/// Rows with the columns of a plan, and a weight as their last.
#[derive(Clone)]
pub(super) struct Weighted {
    pub rows: LogicalPlan,
    /// How many have each sign, once they are computed and no row has both.
    pub counts: Option<Counts>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub added: usize,
    pub retired: usize,
}

impl From<LogicalPlan> for Weighted {
    fn from(rows: LogicalPlan) -> Self {
        Self { rows, counts: None }
    }
}

impl Weighted {
    /// Each of `rows` with the same weight.
    pub fn all(rows: LogicalPlan, weight: i8) -> Result<Self> {
        let mut values = columns(&rows, &all_positions(&rows));
        values.push(lit(weight).alias(WEIGHT));
        project(rows, values).map(Self::from)
    }

    /// The rows of all `terms`, which have the same types, under the first one's names.
    pub fn sum(terms: impl IntoIterator<Item = Self>) -> Result<Option<Self>> {
        let mut terms = terms.into_iter().collect_vec();
        match terms.len() {
            0 | 1 => Ok(terms.pop()),
            _ => stacked(terms.into_iter().map(|it| it.rows).collect()).map(|it| Some(it.into())),
        }
    }

    pub fn plus(self, other: Self) -> Result<Self> {
        stacked(vec![self.rows, other.rows]).map(Self::from)
    }

    pub fn values(&self) -> Vec<Expr> {
        let width = self.rows.schema().fields().len() - 1;
        columns(&self.rows, &(0..width).collect_vec())
    }

    pub fn weight(&self) -> Expr {
        let schema = self.rows.schema();
        Expr::from(schema.qualified_field(schema.fields().len() - 1))
    }

    /// The same rows with `weight`, under `name`.
    pub fn reweighted(&self, weight: Expr, name: &str) -> Result<Self> {
        let values = self.values().into_iter().chain([weight.alias(name)]);
        project(self.rows.clone(), values.collect()).map(Self::from)
    }

    pub fn negated(&self) -> Result<Self> {
        self.reweighted(-self.weight(), WEIGHT)
    }

    pub fn unweighted(&self) -> Result<LogicalPlan> {
        project(self.rows.clone(), self.values())
    }

    /// The rows whose weight is `sign`, without it.
    pub fn side(&self, sign: i8) -> Result<LogicalPlan> {
        let rows = filter(self.rows.clone(), self.weight().eq(lit(sign)))?;
        project(rows, self.values())
    }

    pub fn changes(&self) -> Result<Changes> {
        let side = |count: Option<usize>, sign| (count != Some(0)).then(|| self.side(sign));
        Ok(Changes {
            added: side(self.counts.map(|it| it.added), 1).transpose()?,
            retired: side(self.counts.map(|it| it.retired), -1).transpose()?,
        })
    }
}

/// The name under which a change to `plan` is listed, if it is an input or a state table.
pub(super) fn leaf_name(plan: &LogicalPlan) -> Option<&TableReference> {
    match plan {
        LogicalPlan::TableScan(scan) => Some(&scan.table_name),
        LogicalPlan::SubqueryAlias(alias) if super::state::is_state(plan) => Some(&alias.alias),
        _ => None,
    }
}

/// What has changed below a query, and the deltas that have been computed from it.
pub(super) struct Changed {
    pub deltas: Deltas,
    /// By a plan and its form under the earlier parameters. `None` stands for no row.
    computed: Mutex<HashMap<(LogicalPlan, LogicalPlan), Option<Weighted>>>,
}

/// The change to the columns that one scan reads.
pub(super) struct Leaf(Option<Weighted>);

impl Leaf {
    fn delta(&self) -> Result<&Weighted> {
        (self.0.as_ref()).ok_or_else(|| Error::internal("an input's changes have not been read"))
    }

    pub fn rows(&self) -> Result<LogicalPlan> {
        Ok(self.delta()?.rows.clone())
    }

    pub fn counts(&self) -> Option<Counts> {
        self.0.as_ref()?.counts
    }
}

impl Changed {
    pub fn new(deltas: Deltas) -> Self {
        let computed = Mutex::default();
        Self { deltas, computed }
    }

    fn known(&self, plan: &LogicalPlan, before: &LogicalPlan) -> Option<Option<Weighted>> {
        let key = (plan.clone(), before.clone());
        self.computed.lock().get(&key).cloned()
    }

    fn remember(&self, plan: &LogicalPlan, before: &LogicalPlan, delta: Option<Weighted>) {
        (self.computed.lock()).insert((plan.clone(), before.clone()), delta);
    }

    /// The change to `plan`, if it is a leaf that is not known to be as it was.
    pub fn leaf(&self, plan: &LogicalPlan) -> Option<Leaf> {
        self.deltas.get(leaf_name(plan)?)?;
        match self.known(plan, plan) {
            Some(delta) => delta.map(|delta| Leaf(Some(delta))),
            None => Some(Leaf(None)),
        }
    }

    /// The leaves of `plan` and its subqueries whose input has changed, each once.
    pub fn leaves(&self, plan: &LogicalPlan) -> Vec<(LogicalPlan, &Delta)> {
        let mut leaves = Vec::new();
        Materialized::visit(plan, &mut |node| {
            if let Some(delta) = leaf_name(node).and_then(|name| self.deltas.get(name))
                && !leaves.iter().any(|(known, _)| known == node)
            {
                leaves.push((node.clone(), delta));
            }
        });
        leaves
    }

    /// Whether any of them is not known to be as it was.
    pub fn reaches(&self, plan: &LogicalPlan) -> bool {
        (self.leaves(plan).iter()).any(|(leaf, _)| self.leaf(leaf).is_some())
    }
}

impl DeltaPlanner {
    /// The exact changes to a [prepared](Self::prepare) `query` that reads neither the clock nor chance.
    /// `None` if they cannot be derived, or if running the query is estimated to cost less.
    pub fn changes<'a>(
        &'a self,
        query: &'a LogicalPlan,
        deltas: &'a Deltas,
    ) -> BoxFuture<'a, Result<Option<Changes>>> {
        let found = async move {
            let (changed, ivm) = (Changed::new(deltas.clone()), self.refusing(Ties::Refused));
            let none = Changes {
                added: None,
                retired: None,
            };
            let Some(step) = ivm.assess(query, None, &changed, None).await? else {
                return Ok(none);
            };
            let root = step.node(&changed);
            step.check_exact(&root)?;
            (ivm.consolidated(&root).await?).map_or(Ok(none), |delta| delta.changes())
        };
        Box::pin(async move {
            match found.await {
                Ok(changes) => Ok(Some(changes)),
                Err(error) => Obstacle::of(error).map(|_| None),
            }
        })
    }

    /// Reads the changed rows of the inputs of `plan`, in the columns that it uses. A change to others is none.
    pub(super) async fn read_changes(&self, plan: &LogicalPlan, changed: &Changed) -> Result<()> {
        let mut leaves = changed.leaves(plan);
        leaves.retain(|(leaf, _)| changed.known(leaf, leaf).is_none());
        let reads = leaves.iter().map(|(leaf, delta)| async move {
            let side = |rows: &Option<LogicalPlan>, sign| {
                let names = leaf.schema().fields().iter().map(|it| ident(it.name()));
                let own = project(rows.clone()?, names.collect());
                let own = own.and_then(|own| renamed(own, leaf, &all_positions(leaf)));
                Some(own.and_then(|own| Weighted::all(own, sign)))
            };
            let sides = [side(&delta.added, 1), side(&delta.retired, -1)];
            let sides: Vec<_> = sides.into_iter().flatten().try_collect()?;
            let net = self.consolidate(Weighted::sum(sides)?).await?;
            changed.remember(leaf, leaf, net);
            Ok::<_, Error>(())
        });
        try_join_all(reads.collect_vec()).await.map(drop)
    }

    /// The rows that `node` has gained and lost. A row may be among both, and then may never have existed.
    pub(super) async fn delta(&self, node: &Node<'_>) -> Result<Option<Weighted>> {
        match &node.leaf {
            _ if !node.is_changed => Ok(None),
            Some(leaf) => leaf.delta().cloned().map(Some),
            None => rule(node.plan).delta(self, node).await,
        }
    }

    /// The same, computed once for all equal nodes, and with no row among both.
    pub(super) async fn consolidated(&self, node: &Node<'_>) -> Result<Option<Weighted>> {
        if !node.is_changed {
            return Ok(None);
        }
        if let Some(known) = node.changed.known(node.plan, node.before) {
            return Ok(known);
        }
        let delta = self.consolidate(self.delta(node).await?).await?;
        node.changed.remember(node.plan, node.before, delta.clone());
        Ok(delta)
    }

    /// Computes `rows` once, each with the weight 1. A spool cannot count rows that have no column.
    pub(super) async fn counted(&self, rows: LogicalPlan) -> Result<Weighted> {
        Ok(self
            .spool(Weighted::all(rows, 1)?.rows)
            .await?
            .plan()
            .into())
    }

    /// The rows that were there before `delta`, of those that are there `now`. These include all with its keys.
    pub(super) async fn earlier(&self, now: &Weighted, delta: &Weighted) -> Result<LogicalPlan> {
        let both = now.clone().plus(delta.negated()?)?;
        match self.consolidate(Some(both)).await? {
            Some(rows) if rows.counts.is_some_and(|it| it.retired > 0) => {
                Err(Obstacle::MissingRow.into())
            }
            Some(rows) => rows.unweighted(),
            None => now.side(-1),
        }
    }

    /// Computes `delta`, and cancels each row that it adds against an equal one that it retires.
    pub(super) fn consolidate(
        &self,
        delta: Option<Weighted>,
    ) -> BoxFuture<'_, Result<Option<Weighted>>> {
        Box::pin(async move {
            let Some(Weighted { rows, counts: None }) = delta else {
                return Ok(delta);
            };
            let mut rows = self.planner.hold(self.checked(rows)?).await?;
            let mut counts = count(&rows).await?;
            if counts.added > 0 && counts.retired > 0 {
                rows = self.cancel(&rows).await?;
                counts = count(&rows).await?;
            }
            Ok((rows.rows() > 0).then(|| Weighted {
                rows: rows.plan(),
                counts: Some(counts),
            }))
        })
    }

    /// Rows count as equal if their 64-bit hashes are.
    async fn cancel(&self, rows: &Spool) -> Result<Spool> {
        let budget = self.planner.budget();
        let account = budget.account("the hashes of changed rows");
        if !budget.charge(&account, rows.rows() * BYTES_PER_ROW) {
            return Err(Obstacle::LargeChange.into());
        }
        let mut net = foldhash::HashMap::<u64, i64>::default();
        net.reserve(rows.rows() / 2);
        let (mut hashes, mut batches) = (Vec::with_capacity(rows.rows()), rows.stream());
        while let Some(batch) = batches.try_next().await? {
            let own = row_hashes(
                &batch.columns()[..batch.num_columns() - 1],
                batch.num_rows(),
            )?;
            for (hash, weight) in own.iter().zip(weights(&batch)) {
                *net.entry(*hash).or_default() += i64::from(*weight);
            }
            hashes.extend(own);
        }
        let (mut hashes, batches) = (hashes.into_iter(), rows.stream());
        let schema = batches.schema();
        let kept = batches.map(move |batch| {
            let batch = batch?;
            let stays = weights(&batch)
                .iter()
                .zip(&mut hashes)
                .map(|(weight, hash)| {
                    let (left, weight) = (net.entry(hash).or_default(), i64::from(*weight));
                    let stays = left.signum() == weight;
                    *left -= weight * i64::from(stays);
                    stays
                });
            Ok(filter_record_batch(
                &batch,
                &BooleanArray::from(stays.collect_vec()),
            )?)
        });
        let columns = rows.plan().schema().clone();
        (self
            .planner
            .hold_streams(columns, vec![stream_of(schema, kept)]))
        .await
    }
}

fn weights(batch: &RecordBatch) -> &[i8] {
    let last = batch.column(batch.num_columns() - 1);
    last.as_primitive::<Int8Type>().values()
}

async fn count(rows: &Spool) -> Result<Counts> {
    let (mut added, mut batches) = (0, rows.stream());
    while let Some(batch) = batches.try_next().await? {
        added += weights(&batch).iter().filter(|it| **it > 0).count();
    }
    let retired = rows.rows() - added;
    Ok(Counts { added, retired })
}
