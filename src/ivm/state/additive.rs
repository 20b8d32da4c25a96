//! The state of an aggregate of counts and exact sums, for a caller that keeps those few rows itself.

use std::sync::Arc;

use datafusion::functions_aggregate::sum::sum;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, ident, lit, when};
use itertools::Itertools;

use super::totals::{Kind, Totals, aggregate, total, total_name};
use crate::error::{Error, Result};
use crate::exec::filter;
use crate::ivm::Changes;
use crate::ivm::plans::{all_positions, project, renamed, stacked};

pub(crate) struct Additive(Totals);

impl Additive {
    /// `None` if `node` has a result that cannot be taken away from.
    pub fn of(node: &Aggregate) -> Result<Option<Self>> {
        let adds_up = |totals: &Totals| {
            (totals.totals.iter()).all(|it| matches!(it.kind, Kind::Count | Kind::Sum { .. }))
        };
        Ok(Totals::of(node)?.filter(adds_up).map(Self))
    }

    pub fn aggregate(&self) -> &Aggregate {
        &self.0.aggregate
    }

    /// The state, from all of the aggregate's input.
    pub fn definition(&self) -> LogicalPlan {
        self.0.definition.clone()
    }

    /// The state `before`, after the `changes` to that input.
    pub fn after(&self, before: LogicalPlan, changes: Changes) -> Result<LogicalPlan> {
        let Totals {
            totals, columns, ..
        } = &self.0;
        let (keys, positions) = (self.0.key_columns(), || 0..totals.len());
        let with_totals = |rows, value: &dyn Fn(usize) -> Result<Expr>| {
            let values = positions().map(|at| Ok(value(at)?.alias(total_name(at))));
            let values = keys.iter().cloned().map(Ok).chain(values);
            project(rows, values.collect::<Result<_>>()?)
        };
        let mut terms = vec![before];
        if let Some(rows) = changes.added {
            terms.push(self.over(rows)?);
        }
        if let Some(rows) = changes.retired {
            terms.push(with_totals(self.over(rows)?, &|at| Ok(-total(at)))?);
        }
        let net = |at: usize| format!("net_{at}");
        let sums = positions().map(|at| sum(total(at)).alias(net(at)));
        let mut sums = aggregate(stacked(terms)?, keys.clone(), sums.collect_vec())?;
        if !keys.is_empty() {
            sums = filter(sums, ident(net(0)).not_eq(lit(0_i64)))?;
        }
        let value = |at: usize| match totals[at].kind {
            Kind::Sum { count } => {
                Ok(when(ident(net(count)).gt(lit(0_i64)), ident(net(at))).end()?)
            }
            _ => Ok(ident(net(at))),
        };
        columns.to_stored(with_totals(sums, &value)?)
    }

    /// The aggregate's rows, from its `state`.
    pub fn rows(&self, state: LogicalPlan) -> Result<LogicalPlan> {
        self.0.finish(self.0.outputs(state)?)
    }

    /// The state for `rows` in place of the aggregate's input.
    fn over(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let mut node = self.0.aggregate.clone();
        node.input = Arc::new(renamed(rows, &node.input, &all_positions(&node.input))?);
        let totals = Totals::of(&node)?.map(|it| it.definition);
        totals.ok_or_else(|| Error::internal("an aggregate's changes have other types"))
    }
}
