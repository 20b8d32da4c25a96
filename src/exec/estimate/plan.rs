//! The estimates for all nodes of a plan, for the cost model of view maintenance.

use std::collections::HashMap;
use std::marker::PhantomData;

use datafusion::logical_expr::{Expr, LogicalPlan};
use itertools::Itertools;

use super::{Estimate, TableEstimates, UNKNOWN_ROWS, groups};
use crate::error::Result;
use crate::exec::Planner;

/// By the address of each node of a plan that lives for `'a`.
pub(crate) struct Estimates<'a>(HashMap<usize, Estimate>, PhantomData<&'a ()>);

impl<'a> Estimates<'a> {
    /// It reads a few footers of each table.
    pub async fn load(planner: &Planner, plan: &'a LogicalPlan) -> Result<Self> {
        let tables = TableEstimates::load(plan, planner.state.as_ref()).await?;
        let mut all = Self(HashMap::new(), PhantomData);
        all.add(plan, &tables);
        Ok(all)
    }

    #[recursive::recursive]
    fn add(&mut self, node: &LogicalPlan, tables: &TableEstimates) -> Estimate {
        let inputs = node.inputs().into_iter().map(|it| self.add(it, tables));
        let estimate = Estimate::of(node, &inputs.collect_vec(), tables);
        self.0.insert(address(node), estimate.clone());
        estimate
    }

    pub fn rows(&self, node: &LogicalPlan) -> f64 {
        self.0
            .get(&address(node))
            .map_or(UNKNOWN_ROWS, |it| it.rows)
    }

    /// How many combinations of `keys` the rows of `node` draw from.
    pub fn distinct(&self, node: &LogicalPlan, keys: &[Expr]) -> f64 {
        self.0.get(&address(node)).map_or(1.0, |rows| {
            let keys = keys.iter().map(|key| rows.value(key, node.schema()));
            groups(&keys.collect_vec(), rows.rows)
        })
    }
}

fn address(node: &LogicalPlan) -> usize {
    std::ptr::from_ref(node).addr()
}
