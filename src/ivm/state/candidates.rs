//! The parts of a query that could have a state table.

use std::collections::{HashMap, HashSet};

use datafusion::common::JoinType;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::totals::distinct_values;
use crate::ivm::operators::{Side, keeps_columns};

/// Raise this when what a state table holds changes, so that those of earlier releases are not found.
const LAYOUT: u64 = 1;

/// An aggregate or a limit.
pub(super) struct Candidate {
    pub id: String,
    pub plan: LogicalPlan,
    pub place: Place,
    /// Whether it only lists the values of which its parent counts the distinct ones.
    pub is_distinct_values: bool,
}

/// What lies above a part of a query.
#[derive(Clone)]
pub(super) struct Place {
    /// Only operators that take each row by itself.
    pub is_top: bool,
    /// The ids of the candidates, outermost first.
    pub within: Vec<String>,
    /// The other sides of the joins that drop its rows unless they match.
    pub joined_to: Vec<LogicalPlan>,
}

/// The id of the state table that `plan` would have, if it is of a kind that can.
pub(super) fn id(plan: &LogicalPlan) -> Option<String> {
    matches!(plan, LogicalPlan::Aggregate(_) | LogicalPlan::Limit(_)).then(|| hash_of(plan))
}

/// A plan's own hash differs between builds of accrete, and its text does not.
fn hash_of(plan: &LogicalPlan) -> String {
    let text = plan.display_indent_schema().to_string();
    format!("{:016x}", xxh3_64_with_seed(text.as_bytes(), LAYOUT))
}

/// Each comes after those that it reads.
pub(super) fn candidates(query: &LogicalPlan) -> Vec<Candidate> {
    let top = Place {
        is_top: true,
        within: Vec::new(),
        joined_to: Vec::new(),
    };
    let mut found = Vec::new();
    add(query, top, &mut found);
    // The text leaves some things out, such as the last rows of a long `values`.
    let mut plans = HashMap::new();
    let differ = (found.iter()).filter(|it| **plans.entry(&it.id).or_insert(&it.plan) != it.plan);
    let ambiguous: HashSet<_> = differ.map(|it| it.id.clone()).collect();
    found.retain(|it| !ambiguous.contains(&it.id));
    found
}

#[recursive::recursive]
fn add(plan: &LogicalPlan, place: Place, found: &mut Vec<Candidate>) {
    // Its rows differ from one round to the next.
    if matches!(plan, LogicalPlan::RecursiveQuery(_)) {
        return;
    }
    let (own, mut below) = (id(plan), place.clone());
    below.within.extend(own.clone());
    below.is_top &= keeps_columns(plan) || matches!(plan, LogicalPlan::Projection(_));
    let apart = Place {
        is_top: false,
        joined_to: Vec::new(),
        ..below.clone()
    };
    _ = plan.apply_subqueries(|subquery| {
        if let LogicalPlan::Subquery(it) = subquery
            && it.outer_ref_columns.is_empty()
        {
            add(&it.subquery, apart.clone(), found);
        }
        Ok(TreeNodeRecursion::Continue)
    });
    match plan {
        LogicalPlan::Join(join) => {
            for side in Side::BOTH {
                let mut below = below.clone();
                let is_semi = matches!(join.join_type, JoinType::LeftSemi | JoinType::RightSemi);
                if !join.on.is_empty() && (is_semi || side.other().stands_alone(join)) {
                    below.joined_to.push(side.other().of(join).clone());
                }
                add(side.of(join), below, found);
            }
        }
        LogicalPlan::Limit(limit) => add(&limit.input, apart.clone(), found),
        _ => (plan.inputs().into_iter()).for_each(|input| add(input, below.clone(), found)),
    }
    if let LogicalPlan::Aggregate(aggregate) = plan {
        found.extend(
            distinct_values(aggregate)
                .into_iter()
                .map(|plan| Candidate {
                    id: hash_of(&plan),
                    plan,
                    place: apart.clone(),
                    is_distinct_values: true,
                }),
        );
    }
    found.extend(own.map(|id| Candidate {
        id,
        plan: plan.clone(),
        place,
        is_distinct_values: false,
    }));
}
