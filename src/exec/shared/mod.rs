//! Computes a subplan that is read more than once, such as a CTE or a view, first and once.
//!
//! A plan holds a copy for each reader, so that view maintenance and key pushdown can give each its
//! own scans. Just before it runs, [`subplans`] finds the copies that are still equal, [`candidates`]
//! picks the costly ones, and [`demand`] works out the columns and rows that their readers need.
//! Those are spooled, here or on the cluster, and the readers are optimized with the exact row count.

mod candidates;
mod demand;
mod subplans;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{ScalarValue, TableReference};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Projection, ident, lit};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::Spool;
use super::fold::fold_all;
use super::memory::Budget;
use super::spool::Purpose;
use crate::error::Result;
use crate::phase::Phase;
use crate::sql::{Materialized, unique_name};
pub(super) use demand::any_of;
use demand::{Above, Demand, add_readers, has_cross_join, pushed_down, scanned_bytes};
pub(super) use subplans::Subplans;

/// `plan`, reading spools in the place of its shared subplans. They count against the memory limit while it lives.
pub(crate) fn share<'a>(
    state: &'a Arc<SessionState>,
    plan: &'a LogicalPlan,
) -> BoxFuture<'a, LogicalPlan> {
    Box::pin(async move {
        if !Subplans::may_repeat(plan) {
            return plan.clone();
        }
        // One reader's columns are computed in another's rows too, where they may fail. The copies then run.
        match try_share(state, plan).await {
            Ok(Some(shared)) => shared,
            Ok(None) => plan.clone(),
            Err(error) => {
                tracing::debug!(
                    "subplans are not shared: {}",
                    crate::redact::message(&error.to_string())
                );
                plan.clone()
            }
        }
    })
}

fn try_share<'a>(
    state: &'a Arc<SessionState>,
    plan: &'a LogicalPlan,
) -> BoxFuture<'a, Result<Option<LogicalPlan>>> {
    Box::pin(async move {
        let planning = Phase::Plan.start();
        let subplans = Subplans::of(plan)?;
        if subplans.candidates(&HashSet::new()).is_empty() {
            return Ok(None);
        }
        // A spool needs the final types.
        let subplans = Subplans::of(&analyze(state, plan.clone())?)?;
        let steps = choose(&subplans, state)?;
        drop(planning);

        let mut spools = HashMap::new();
        for (at, step) in steps.iter().enumerate().rev() {
            let rows = analyze(state, step.rows(&subplans, &spools)?)?;
            let rows = fold_all(state, rows).await?;
            let spool = Spool::of(state, &rows, Purpose::Subplan).await?;
            spools.insert(step.id, step.reader(&subplans, &spool)?);
            for done in steps.iter().filter(|it| it.last_reader == Some(at)) {
                spools.remove(&done.id);
            }
        }
        let plan = subplans.plan(subplans.root, &spools)?;
        fold_all(state, plan).await.map(Some)
    })
}

fn analyze(state: &SessionState, plan: LogicalPlan) -> Result<LogicalPlan> {
    let options = state.config_options();
    Ok((state.analyzer()).execute_and_check(plan, options, |_, _| {})?)
}

/// A subplan to spool.
struct Step {
    id: usize,
    demand: Demand,
    /// The first step that reads it, which runs last. `None` if the plan itself reads it.
    last_reader: Option<usize>,
}

/// The subplans to spool, each before those that it reads.
fn choose(subplans: &Subplans, state: &SessionState) -> Result<Vec<Step>> {
    let mut declined = HashSet::new();
    'again: loop {
        let candidates = subplans.candidates(&declined);
        let (mut scans, mut names) = (HashMap::new(), Vec::new());
        for candidate in &candidates {
            let (name, plan) = (unique_name("shared"), &subplans.nodes[candidate.id].plan);
            let scan = Materialized::reader(&name, plan.clone(), 0)?;
            names.push(TableReference::bare(name));
            scans.insert(candidate.id, scan);
        }
        let mut demands = HashMap::new();
        if !candidates.is_empty() {
            let root = pushed_down(subplans.plan(subplans.root, &scans)?, state)?;
            add_readers(&root, Above::default(), &mut demands)?;
        }
        let ids = candidates.iter().map(|it| it.id).collect_vec();
        let (reads_shared, mut steps) = (subplans.reading(&ids), Vec::new());
        for (candidate, name) in candidates.iter().zip(&names) {
            let (id, node) = (candidate.id, &subplans.nodes[candidate.id]);
            let step = Step {
                id,
                demand: demands.remove(name).unwrap_or_default(),
                last_reader: last_reader(subplans, id, &ids),
            };
            let has_join = || {
                node.plan
                    .exists(|it| Ok(matches!(it, LogicalPlan::Join(_))))
            };
            let copies_do_little = step.demand.is_limited() && !candidate.is_blocking
                || step.demand.filters_differ() && has_join()?;
            if copies_do_little && !node.is_materialized() {
                decline(subplans, id, &mut declined);
                continue 'again;
            }
            if candidate.is_pipelined || node.inputs.iter().any(|&input| reads_shared[input]) {
                let rows = pushed_down(step.rows(subplans, &scans)?, state)?;
                let fit = scanned_bytes(&rows) <= Budget::new(state.runtime_env()).limit() / 3;
                let is_worth = step.demand.is_worth_a_join(fit) && !has_cross_join(&rows)?;
                if candidate.is_pipelined && !is_worth && !step.demand.is_empty() {
                    decline(subplans, id, &mut declined);
                    continue 'again;
                }
                add_readers(&rows, Above::default(), &mut demands)?;
            }
            steps.push(step);
        }
        return Ok(steps);
    }
}

/// The position in `shared` of the first that reads the node `id`, unless the root reads it itself.
fn last_reader(subplans: &Subplans, id: usize, shared: &[usize]) -> Option<usize> {
    let mut reads = vec![false; subplans.nodes.len()];
    let is_stop: HashSet<_> = shared.iter().collect();
    for (at, node) in subplans.nodes.iter().enumerate().skip(id + 1) {
        let leads_there = |input: &usize| *input == id || reads[*input] && !is_stop.contains(input);
        reads[at] = node.inputs.iter().any(leads_there);
    }
    let first = shared.iter().position(|&reader| reads[reader]);
    first.filter(|_| !reads[subplans.root])
}

/// Declines a node, and those below it down to its joins, which have the same readers.
fn decline(subplans: &Subplans, mut id: usize, declined: &mut HashSet<usize>) {
    declined.insert(id);
    while let [input] = subplans.nodes[id].inputs[..] {
        declined.insert(input);
        id = input;
    }
}

impl Step {
    /// What its readers need of the subplan, with `stand_ins` for the shared subplans that it reads.
    fn rows(
        &self,
        subplans: &Subplans,
        stand_ins: &HashMap<usize, LogicalPlan>,
    ) -> Result<LogicalPlan> {
        let node = &subplans.nodes[self.id];
        let all = match node.inputs[..] {
            [own] if node.is_materialized() => match stand_ins.get(&own) {
                Some(shared) => shared.clone(),
                None => subplans.plan(own, stand_ins)?,
            },
            _ => subplans.plan(self.id, stand_ins)?,
        };
        let columns = all.schema().iter().map(Expr::from).enumerate();
        let columns = columns.map(|(at, column)| column.alias(Materialized::column(at)));
        let mut rows = project(columns.collect(), all)?;
        // No reader is left after a `limit 0`.
        let none = self.demand.is_empty().then(|| lit(false));
        if let Some(filter) = none.or_else(|| self.demand.filter()) {
            rows = LogicalPlan::Filter(Filter::try_new(filter, Arc::new(rows))?);
        }
        let needed = self.demand.columns().into_iter();
        let needed = needed.map(|at| ident(Materialized::column(at)));
        project(needed.pad_using(1, |_| lit(true)).collect(), rows)
    }

    /// A plan with the subplan's columns that reads `spool`. Those that no reader needs are NULL.
    fn reader(&self, subplans: &Subplans, spool: &Spool) -> Result<LogicalPlan> {
        let (rows, needed) = (spool.plan(), self.demand.columns());
        let columns = subplans.nodes[self.id].plan.schema().iter().enumerate();
        let columns = columns.map(|(at, (table, field))| {
            let value = match needed.binary_search(&at) {
                Ok(_) => ident(Materialized::column(at)),
                Err(_) => lit(ScalarValue::try_new_null(field.data_type())?),
            };
            Ok(value.alias_qualified(table.cloned(), field.name()))
        });
        project(columns.collect::<Result<_>>()?, rows)
    }
}

fn project(columns: Vec<Expr>, rows: LogicalPlan) -> Result<LogicalPlan> {
    let projection = Projection::try_new(columns, Arc::new(rows))?;
    Ok(LogicalPlan::Projection(projection))
}
