//! Tells which parts of a plan are equal, and which read a subplan that will be shared.

use std::collections::HashSet;

use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use itertools::Itertools;

use crate::exec::shared::Subplans;

/// What is known of the subplans that repeat in a plan.
#[derive(Default)]
pub(super) struct Repeats {
    pub subplans: Option<Subplans>,
    /// For each subplan, whether it waits for a shared one.
    pub waits: Vec<bool>,
}

impl Repeats {
    pub fn of(plan: &LogicalPlan, may_wait: bool) -> Result<Self> {
        if !Subplans::may_repeat(plan) {
            return Ok(Self::default());
        }
        let subplans = Subplans::of(plan)?;
        let shared = subplans.candidates(&HashSet::new()).into_iter();
        let shared = shared.filter(|_| may_wait).map(|it| it.id).collect_vec();
        Ok(Self {
            waits: subplans.reading(&shared),
            subplans: Some(subplans),
        })
    }

    /// A number that equal parts have in common.
    pub fn id(&mut self, part: &LogicalPlan) -> Option<usize> {
        self.subplans.as_mut()?.add(part).ok()
    }

    pub fn waits(&mut self, part: &LogicalPlan) -> bool {
        if !self.waits.contains(&true) {
            return false;
        }
        let Some((id, subplans)) = self.id(part).zip(self.subplans.as_ref()) else {
            return false;
        };
        // A volatile part is added anew.
        for node in &subplans.nodes[self.waits.len()..] {
            (self.waits).push(node.inputs.iter().any(|&input| self.waits[input]));
        }
        self.waits[id]
    }
}
