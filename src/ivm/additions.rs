//! The rows that a plan gains, where each comes from one row that an input has gained.

use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;

use super::DeltaPlanner;
use super::joins::Side;
use super::plans::{all_positions, union, with_inputs};
use super::tree::Node;
use crate::error::Result;

impl DeltaPlanner {
    /// `node` [only gains](Node::only_gains).
    pub(super) fn additions<'a>(
        &'a self,
        node: &'a Node<'a>,
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            let (plan, mut gained) = (node.plan, Vec::new());
            if let Some(change) = node.change {
                return change.as_scan(plan, &all_positions(plan));
            }
            for input in node.inputs.iter().filter(|it| it.is_changed) {
                gained.push(self.additions(input).await?);
            }
            match plan {
                LogicalPlan::Union(_) => union(gained, plan, &all_positions(plan)),
                LogicalPlan::Join(join) => {
                    let side = if node.inputs[0].is_changed {
                        Side::Left
                    } else {
                        Side::Right
                    };
                    self.join_from(
                        plan,
                        join,
                        side,
                        gained.remove(0),
                        side.other().of(join).clone(),
                    )
                    .await
                }
                _ => with_inputs(plan, gained),
            }
        })
    }
}
