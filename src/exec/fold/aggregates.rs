//! Computes several one-row aggregates over the same rows in one pass.
//!
//! `(select count(*) from t where k = 1)` and `(select avg(x) from t where k = 2)` become
//! `select count(*) filter (k = 1), avg(x) filter (k = 2) from t where k = 1 or k = 2`.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Aggregate, Expr, Filter, LogicalPlan};
use futures::future::BoxFuture;
use indexmap::IndexMap;
use itertools::Itertools;

use super::{Part, compute, literal_row, summary};
use crate::error::Result;
use crate::exec::shared::{Subplans, any_of};

/// An aggregate with no keys, and the terms of the filter below it.
struct Member<'a> {
    id: usize,
    aggregate: &'a Aggregate,
    terms: Vec<Expr>,
}

/// The plan with literals for the aggregates that share a pass, if any do. Those that `waits` marks are left.
pub(super) fn merged<'a>(
    state: &'a Arc<SessionState>,
    subplans: &'a Subplans,
    waits: &'a [bool],
) -> BoxFuture<'a, Result<Option<LogicalPlan>>> {
    Box::pin(async move {
        let mut literals = HashMap::new();
        for ((input, _), members) in groups(subplans, waits) {
            let Some(plan) = one_pass(&members, &subplans.nodes[input].plan)? else {
                continue;
            };
            // One's filter may fail in another's rows. Each then runs by itself.
            let Ok(Some(mut row)) = compute(state, Part::Query(plan)).await else {
                continue;
            };
            for Member { id, aggregate, .. } in members {
                let own = row.drain(..aggregate.aggr_expr.len()).collect();
                literals.insert(id, literal_row(&aggregate.schema, own)?);
            }
        }
        Ok(match literals.is_empty() {
            true => None,
            false => Some(subplans.plan(subplans.root, &literals)?),
        })
    })
}

/// The aggregates by their input and by the columns that they filter on. Filters on other columns
/// would prune other files, so that one pass could read more than two.
fn groups<'a>(
    subplans: &'a Subplans,
    waits: &[bool],
) -> IndexMap<(usize, BTreeSet<Column>), Vec<Member<'a>>> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    if subplans.nodes.iter().any(|node| node.is_materialized()) {
        return groups;
    }
    for (id, node) in subplans.nodes.iter().enumerate() {
        let (LogicalPlan::Aggregate(aggregate), &[mut input]) = (&node.plan, &node.inputs[..])
        else {
            continue;
        };
        let is_left = waits[id] || !node.is_closed() || !aggregate.group_expr.is_empty();
        if is_left || summary(aggregate).is_some() {
            continue;
        }
        let mut terms = Vec::new();
        let below = &subplans.nodes[input];
        if let (LogicalPlan::Filter(filter), &[rows]) = (&below.plan, &below.inputs[..]) {
            terms.extend(split_conjunction(&filter.predicate).into_iter().cloned());
            input = rows;
        }
        if !terms
            .iter()
            .chain(&aggregate.aggr_expr)
            .any(Expr::is_volatile)
        {
            let columns = terms.iter().flat_map(Expr::column_refs).cloned().collect();
            groups.entry((input, columns)).or_default().push(Member {
                id,
                aggregate,
                terms,
            });
        }
    }
    groups
}

/// All calls of the `members` over `input`. `None` if there is one member, or if they join its tables in other ways.
fn one_pass(members: &[Member<'_>], input: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    if members.len() < 2 {
        return Ok(None);
    }
    let is_common = |term: &Expr| members.iter().all(|it| it.terms.contains(term));
    let joins = |term: &Expr| !(term.column_refs().iter().map(|it| &it.relation)).all_equal();
    let mut calls = Vec::new();
    for member in members {
        let own = member.terms.iter().filter(|term| !is_common(term));
        let own = own.cloned().collect_vec();
        if own.iter().any(joins) {
            return Ok(None);
        }
        for call in &member.aggregate.aggr_expr {
            let Expr::AggregateFunction(mut call) = call.clone().unalias_nested().data else {
                return Ok(None);
            };
            let terms = own.iter().cloned();
            let filter = conjunction(terms.chain(call.params.filter.take().map(|it| *it)));
            call.params.filter = filter.map(Box::new);
            calls.push(Expr::AggregateFunction(call).alias(format!("_{}", calls.len())));
        }
    }
    let mut rows = Arc::new(input.clone());
    let conditions = members.iter().map(|it| it.terms.clone()).collect_vec();
    if let Some(filter) = conjunction(any_of(&conditions)) {
        rows = Arc::new(LogicalPlan::Filter(Filter::try_new(filter, rows)?));
    }
    let aggregate = Aggregate::try_new(rows, Vec::new(), calls)?;
    Ok(Some(LogicalPlan::Aggregate(aggregate)))
}
