//! Computes the state that a view lacks, and decides which is worth keeping.

use std::collections::HashSet;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::Int64Type;
use datafusion::functions_aggregate::sum::sum;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::candidates::{Candidate, candidates};
use super::totals::{Kind, Totals, aggregate, total};
use super::{Current, State, StateEdit, States};
use crate::error::Result;
use crate::exec::{Estimates, Spool};
use crate::ivm::cost::{Scale, scanned_rows};
use crate::ivm::parameters::at_time;
use crate::sql::Materialized;

/// With fewer rows for each group, looking those up costs about as much as the state does.
const ROWS_PER_GROUP: f64 = 4.0;
/// The distinct values of a `count(distinct)` take a pass of their own, so they must be fewer.
const ROWS_PER_VALUE: f64 = 8.0;
/// A join to a side that keeps less of its rows spares an aggregate most of its groups, unless that has a state.
const SELECTIVE: f64 = 0.15;

/// A quick test, which the queries of most models fail.
pub(in crate::ivm) fn may_keep_state(query: &LogicalPlan, scale: Scale) -> bool {
    use LogicalPlan::{Aggregate, Distinct, Limit};
    let mut has_candidate = false;
    Materialized::visit(query, &mut |node| {
        has_candidate |= matches!(node, Aggregate(_) | Distinct(_) | Limit(_));
    });
    has_candidate && (scale.is_forced || scanned_rows(query) > scale.small_rows())
}

impl States<'_> {
    /// Computes the states of `query` that are not current. Gives the query over them, if there are any.
    pub fn build<'b>(
        &'b mut self,
        query: &'b LogicalPlan,
    ) -> BoxFuture<'b, Result<Option<LogicalPlan>>> {
        Box::pin(async move {
            let all = candidates(query);
            // What a kept state has added up might differ from what a new one below it would hold.
            let is_covered = |it: &&Candidate| {
                it.place
                    .within
                    .iter()
                    .any(|id| self.current.contains_key(id))
            };
            let covered: HashSet<_> = all.iter().filter(is_covered).map(|it| &it.id).collect();
            for candidate in all
                .iter()
                .filter(|it| !it.is_distinct_values && !covered.contains(&it.id))
            {
                if self.current.contains_key(&candidate.id) {
                    continue;
                }
                let Some(state) = State::of(candidate, self.ivm.scale)? else {
                    continue;
                };
                if !self.is_wanted(candidate, &state).await? {
                    continue;
                }
                let rows = self.compute(&state).await?;
                // More footers have been read by now.
                let scanned = scanned_rows(&self.substitute(state.definition())?);
                let is_kept = match &state {
                    State::Totals(it) => {
                        it.keys.is_empty() || rows.rows() as f64 * ROWS_PER_GROUP <= scanned
                    }
                    State::TopK(_) => true,
                };
                if let (State::Totals(totals), true) = (&state, is_kept) {
                    let is_own = |it: &&Candidate| {
                        it.is_distinct_values && it.place.within.last() == Some(&candidate.id)
                    };
                    let lists = all
                        .iter()
                        .filter(is_own)
                        .unique_by(|it| &it.id)
                        .collect_vec();
                    self.build_distinct_values(totals, &rows, lists, scanned)
                        .await?;
                }
                self.add(candidate, state, rows, is_kept);
            }
            (!self.current.is_empty())
                .then(|| self.substitute(query))
                .transpose()
        })
    }

    /// The rows of a state that is not kept still spare this run from computing them again.
    fn add(&mut self, candidate: &Candidate, state: State, rows: Spool, is_kept: bool) {
        let id = &candidate.id;
        if matches!(&state, State::TopK(it) if rows.rows() < it.capacity) {
            self.complete.insert(id.clone());
        }
        let (rows, is_top) = (rows.plan(), candidate.place.is_top);
        if is_kept {
            self.changes
                .push(state.change(id, StateEdit::Replace(rows.clone())));
        }
        self.current.insert(
            id.clone(),
            Current {
                state,
                rows,
                is_top,
            },
        );
    }

    async fn is_wanted(&self, candidate: &Candidate, state: &State) -> Result<bool> {
        let (scale, place) = (self.ivm.scale, &candidate.place);
        let is_large = scale.is_forced
            || scanned_rows(&self.substitute(state.definition())?) > scale.small_rows();
        let State::Totals(totals) = state else {
            return Ok(is_large || !place.is_top);
        };
        // The table itself then has all that such a state would.
        if !is_large || place.is_top && totals.has(&Kind::Other) {
            return Ok(false);
        }
        for other in place
            .joined_to
            .iter()
            .filter(|_| !totals.keys.is_empty() && !scale.is_forced)
        {
            let other = at_time(other, self.ivm.planner.now())?;
            let estimates = Estimates::load(&self.ivm.planner, &other).await?;
            if share_kept(&estimates, &other) < SELECTIVE {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Keeps those of the `lists` of distinct values that are short, as the counts in `rows` tell.
    async fn build_distinct_values(
        &mut self,
        totals: &Totals,
        rows: &Spool,
        lists: Vec<&Candidate>,
        scanned: f64,
    ) -> Result<()> {
        let counts = totals
            .totals
            .iter()
            .positions(|it| it.kind == Kind::Distinct);
        for (at, list) in counts.zip(lists) {
            let count = aggregate(rows.plan(), Vec::new(), vec![sum(total(at))])?;
            let count = self.ivm.planner.collect_as(count, "count rows").await?;
            let count = count
                .column(0)
                .as_primitive::<Int64Type>()
                .iter()
                .flatten()
                .sum::<i64>();
            if count as f64 * ROWS_PER_VALUE <= scanned
                && !self.current.contains_key(&list.id)
                && let Some(state) = State::of(list, self.ivm.scale)?
            {
                let rows = self.compute(&state).await?;
                self.add(list, state, rows, true);
            }
        }
        Ok(())
    }
}

/// The share of its rows that the filters of `plan` are estimated to keep.
#[recursive::recursive]
fn share_kept(estimates: &Estimates<'_>, plan: &LogicalPlan) -> f64 {
    let inputs = plan
        .inputs()
        .into_iter()
        .map(|it| share_kept(estimates, it));
    match plan {
        LogicalPlan::Filter(filter) => {
            inputs.product::<f64>() * estimates.rows(plan) / estimates.rows(&filter.input)
        }
        LogicalPlan::Limit(_) => 0.0,
        _ => inputs.fold(1.0, f64::min),
    }
}
