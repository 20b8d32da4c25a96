//! Plans a grouping subquery that is written twice, as macros often do, only once.
//!
//! Planned anew it would get other generated names, and not be seen to be the same when the plan runs.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;
use std::ops::ControlFlow;

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{GroupByExpr, Query, SetExpr, Visit, Visitor};

use super::Planner;
use super::order::OrderedPlan;
use super::repeatable::is_nondeterministic;

/// The grouping queries that a statement has more than once.
#[derive(Default)]
pub(super) struct RepeatedQueries {
    seen: HashSet<u64>,
    plans: HashMap<Query, Option<OrderedPlan>>,
}

impl RepeatedQueries {
    pub fn of(statement: &Query) -> Self {
        let mut repeated = Self::default();
        _ = statement.visit(&mut repeated);
        repeated
    }
}

impl Visitor for RepeatedQueries {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        if groups(query) && !self.seen.insert(self.plans.hasher().hash_one(query)) {
            self.plans.insert(query.clone(), None);
        }
        ControlFlow::Continue(())
    }
}

fn groups(query: &Query) -> bool {
    matches!(&*query.body, SetExpr::Select(select)
        if !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty()))
}

impl Planner<'_> {
    /// Plans a query within another.
    pub(super) fn inner_query(&mut self, query: &Query) -> Result<OrderedPlan> {
        let known = groups(query).then(|| self.repeated.plans.get(query));
        match known.flatten() {
            None => self.query(query),
            Some(Some(rows)) => Ok(rows.clone()),
            Some(None) => {
                let before = self.volatile_calls;
                let rows = self.query(query)?;
                if self.volatile_calls == before
                    && self.is_computed_once(&rows.plan)?
                    && !is_nondeterministic(&rows.plan)?
                {
                    self.repeated
                        .plans
                        .insert(query.clone(), Some(rows.clone()));
                }
                Ok(rows)
            }
        }
    }
}
