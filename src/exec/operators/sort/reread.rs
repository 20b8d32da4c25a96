//! Late materialization for the first rows of a large, wide scan: it is read for its keys, and again
//! for the winners. So no other column is held or spilled, and pages with no winner are never decoded.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::expressions::{Column, LambdaExpr};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::replace_children_if_necessary;
use futures::TryStreamExt;
use futures::future::{BoxFuture, try_join_all};
use itertools::Itertools;
use parking_lot::Mutex;

use super::Sorter;
use super::exec::{Operator, OrderedExec};
use super::top::Top;
use crate::exec::memory::budget::while_holding;
use crate::exec::operators::feed::Plan;
use crate::metrics::{OperatorMetrics, input};
use crate::scan::exec::Scan;

/// Fewer rows are cheap to hold, and a second pass would double the requests to a remote store.
const LEAST_ROWS: u64 = 200_000;

pub(super) struct Reread {
    scan: Scan,
    keys: Scan,
    /// Over the columns of `keys`.
    pub order: Vec<PhysicalSortExpr>,
    pub top: Top,
}

impl Reread {
    /// `plan` with just the `top` rows of all its partitions, if it is projections of a scan that is worth reading twice.
    pub fn plan(plan: &Plan, order: &[PhysicalSortExpr], top: Top) -> Result<Option<Plan>> {
        let over = |input: Option<Plan>| {
            (input.map(|it| replace_children_if_necessary(plan.clone(), vec![it]))).transpose()
        };
        // A volatile key would differ above, and a lambda's variables are numbered after its input's columns.
        let is_fixed = |it: &PhysicalExprRef| Ok(it.is_volatile_node() || it.is::<LambdaExpr>());
        for key in order {
            if key.expr.exists(is_fixed)? {
                return Ok(None);
            }
        }
        if let Some(node) = plan.downcast_ref::<CooperativeExec>() {
            return over(Self::plan(node.input(), order, top)?);
        }
        if let Some(node) = plan.downcast_ref::<ProjectionExec>() {
            let order = with_columns(order, |column| node.expr()[column.index()].expr.clone())?;
            return over(Self::plan(node.input(), &order, top)?);
        }
        let source = plan.downcast_ref().map(DataSourceExec::data_source);
        let Some(scan) = source.and_then(|it| it.downcast_ref::<Scan>()) else {
            return Ok(None);
        };
        let columns = order.iter().flat_map(|key| collect_columns(&key.expr));
        let columns = columns.map(|it| it.index()).sorted().dedup().collect_vec();
        let Some(keys) = scan.first_pass(&columns, LEAST_ROWS) else {
            return Ok(None);
        };
        let order = with_columns(order, |column| {
            let at = columns.partition_point(|it| *it < column.index());
            Arc::new(Column::new(column.name(), at))
        })?;
        let scan = scan.clone();
        let reread = Operator::Reread(Arc::new(Self {
            scan,
            keys,
            order,
            top,
        }));
        Ok(Some(OrderedExec::plan(
            reread,
            plan,
            true,
            plan.properties(),
        )))
    }

    /// The winners among the rows of each partition.
    pub fn run(
        self: Arc<Self>,
        context: Arc<TaskContext>,
        metrics: OperatorMetrics,
    ) -> BoxFuture<'static, Result<Vec<Rows>>> {
        Box::pin(async move {
            let (partitions, schema) = (0..self.scan.partitions.len(), &self.keys.reader.output);
            let read = |it| self.scan.metrics.timed_stream(self.keys.rows(it));
            let sorter = Sorter::new(schema, &self.order, &context, &metrics)?;
            let (unchosen, file) = (self.scan.all_unchosen(), schema.fields().len() - 2);
            let account = Arc::new(sorter.budget.account("winners"));
            account.grow(unchosen.bytes());
            let (unchosen, keys) = (Arc::new(Mutex::new(unchosen)), partitions.clone().map(read));
            let rank = Field::new("rank", DataType::UInt64, false).into();
            let ranked = Arc::new(Schema::new([&schema.fields()[..], &[rank]].concat()));
            let winners = self
                .top
                .select(sorter.clone(), keys.collect(), Some(ranked));
            let choose = |mut winners: Rows| {
                let unchosen = unchosen.clone();
                sorter.spawn(async move {
                    while let Some(batch) = winners.try_next().await? {
                        (unchosen.lock()).choose(batch.column(file), batch.column(file + 1));
                    }
                    Ok(())
                })
            };
            try_join_all(winners.await?.into_iter().map(choose).collect_vec()).await?;
            let scan = self.scan.second_pass(std::mem::take(&mut *unchosen.lock()));
            let read = |it| {
                Ok(while_holding(
                    input(scan.open(it, context.clone())?),
                    account.clone(),
                ))
            };
            partitions.map(read).collect()
        })
    }
}

/// `order`, with each column replaced.
fn with_columns(
    order: &[PhysicalSortExpr],
    value: impl Fn(&Column) -> PhysicalExprRef,
) -> Result<Vec<PhysicalSortExpr>> {
    let replace = |part: PhysicalExprRef| {
        Ok(match part.downcast_ref().map(&value) {
            Some(value) => Transformed::yes(value),
            None => Transformed::no(part),
        })
    };
    let key = |key: &PhysicalSortExpr| {
        let expr = key.expr.clone().transform_up(replace).data()?;
        Ok(PhysicalSortExpr::new(expr, key.options))
    };
    order.iter().map(key).collect()
}
