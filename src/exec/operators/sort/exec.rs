//! The plan node that runs our sort, window and selection of first rows.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::limit::LimitStream;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use super::Sorter;
use super::reread::Reread;
use super::top::Top;
use crate::exec::memory::stream_of;
use crate::exec::operators::feed::Plan;
use crate::exec::operators::window::{Rank, Window};
use crate::metrics::{OperatorMetrics, input};

type Order = Vec<PhysicalSortExpr>;

#[derive(Clone)]
pub(super) enum Operator {
    /// Each output partition is in order, and has all or none of the rows that agree on the first `grouped` keys.
    Sort {
        order: Order,
        grouped: usize,
        fetch: Option<usize>,
    },
    /// See [`Top::select`].
    Top(Order, Top, Option<SchemaRef>),
    Reread(Arc<Reread>),
    /// See [`Top::thinned`].
    Thin(Order, Top),
    Window(Arc<Window>),
}

pub(super) struct OrderedExec {
    pub operator: Operator,
    input: Plan,
    /// Whether it reads all input partitions together, in place of an exchange.
    pub is_exchange: bool,
    properties: Arc<PlanProperties>,
    metrics: OperatorMetrics,
    /// The exchange that is under way, and how many partitions have joined it.
    running: Mutex<Option<(Exchange, usize)>>,
}

type Exchange = Shared<BoxFuture<'static, Result<Arc<Mutex<Parts>>, Arc<DataFusionError>>>>;

/// Streams to share out. Partition `p` reads part `p`, and then whichever is next when it is free.
struct Parts {
    all: Vec<Option<Rows>>,
    next: usize,
}

impl OrderedExec {
    pub fn plan(
        operator: Operator,
        input: &Plan,
        is_exchange: bool,
        properties: &Arc<PlanProperties>,
    ) -> Plan {
        Arc::new(Self {
            operator,
            input: input.clone(),
            is_exchange,
            properties: properties.clone(),
            metrics: OperatorMetrics::default(),
            running: Mutex::default(),
        })
    }

    /// The streams of the result for some input partitions.
    fn parts(
        &self,
        partitions: std::ops::Range<usize>,
        context: &Arc<TaskContext>,
    ) -> Result<BoxFuture<'static, Result<Vec<Rows>>>> {
        let read = |it| self.input.execute(it, context.clone()).map(input);
        let inputs = || partitions.clone().map(read).collect::<Result<Vec<_>>>();
        let schema = self.input.schema();
        let sorter = |order| Sorter::new(&schema, order, context, &self.metrics);
        let thinned = |inputs: Vec<_>, order, top: Top| {
            let sorter = sorter(order)?;
            Result::<Vec<_>>::Ok((inputs.into_iter().map(|it| top.thinned(&sorter, it))).collect())
        };
        let ready = |parts| Box::pin(std::future::ready(Ok(parts)));
        Ok(match &self.operator {
            Operator::Sort {
                order,
                grouped,
                fetch,
            } => {
                let inputs = match fetch {
                    Some(fetch) => thinned(inputs()?, order, first_rows(*fetch))?,
                    None => inputs()?,
                };
                sorter(order)?.sort(inputs, *grouped)
            }
            Operator::Top(order, top, ranked) => {
                top.select(sorter(order)?, inputs()?, ranked.clone())
            }
            Operator::Reread(scan) => scan.clone().run(context.clone(), self.metrics.clone()),
            Operator::Thin(order, top) => ready(thinned(inputs()?, order, *top)?),
            Operator::Window(window) => ready(
                (inputs()?
                    .into_iter()
                    .map(|it| window.evaluate(it, context, &self.metrics)))
                .collect(),
            ),
        })
    }

    /// Joins the exchange, which is freed once every partition has run.
    fn exchange(&self, context: &Arc<TaskContext>) -> Result<Exchange> {
        let (mut running, outputs) = (self.running.lock(), partitions(&self.properties));
        let (exchange, joined) = match running.take() {
            Some(running) => running,
            None => {
                let parts = self.parts(0..partitions(self.input.properties()), context)?;
                let parts: BoxFuture<'static, _> = Box::pin(parts.map(move |parts| {
                    let (all, next) = (parts?.into_iter().map(Some).collect(), outputs);
                    Ok(Arc::new(Mutex::new(Parts { all, next })))
                }));
                (parts.shared(), 0)
            }
        };
        *running = (joined + 1 < outputs).then(|| (exchange.clone(), joined + 1));
        Ok(exchange)
    }
}

pub(super) fn first_rows(count: usize) -> Top {
    Top {
        grouped: 0,
        rank: Rank::Row,
        limit: count.max(1),
    }
}

pub(super) fn partitions(properties: &PlanProperties) -> usize {
    properties.partitioning.partition_count()
}

impl fmt::Debug for OrderedExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for OrderedExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (order, grouped, limit) = match &self.operator {
            Operator::Window(window) => return window.node.fmt_as(format, f),
            Operator::Sort {
                order,
                grouped,
                fetch,
            } => (order, *grouped, *fetch),
            Operator::Reread(scan) => (&scan.order, scan.top.grouped, Some(scan.top.limit)),
            Operator::Top(order, top, _) | Operator::Thin(order, top) => {
                (order, top.grouped, Some(top.limit))
            }
        };
        write!(f, "{}: expr=[{}]", self.name(), order.iter().format(", "))?;
        if grouped > 0 {
            let keys = order[..grouped].iter().map(|key| &key.expr);
            write!(f, ", partition_by=[{}]", keys.format(", "))?;
        }
        limit.map_or(Ok(()), |limit| write!(f, ", fetch={limit}"))
    }
}

impl ExecutionPlan for OrderedExec {
    fn name(&self) -> &str {
        match &self.operator {
            Operator::Sort { .. } => "SortExec",
            Operator::Top(..) => "TopPerKeyExec",
            Operator::Reread(_) => "TopPerKeyScanExec",
            Operator::Thin(..) => "PartialTopKExec",
            Operator::Window(window) => window.node.name(),
        }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let (operator, input) = (self.operator.clone(), &children[0]);
        let properties = match operator {
            Operator::Top(.., None) | Operator::Thin(..) => input.properties(),
            _ => &self.properties,
        };
        Ok(Self::plan(operator, input, self.is_exchange, properties))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition.filter(|_| !self.is_exchange))]
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let mut statistics = Statistics::new_unknown(&self.schema());
        statistics.num_rows = inputs[0].num_rows.to_inexact();
        if let Operator::Sort {
            fetch: Some(fetch), ..
        } = self.operator
        {
            statistics.num_rows = statistics.num_rows.map(|rows| rows.min(fetch));
        }
        Ok(Arc::new(statistics))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.set.clone_inner())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let mut rows = if self.is_exchange {
            let own = self.exchange(&context)?.map(move |parts| {
                let (parts, mut own) = (parts.map_err(DataFusionError::Shared)?, Some(partition));
                Result::<_>::Ok(stream::iter(std::iter::from_fn(move || {
                    let mut parts = parts.lock();
                    parts.next += usize::from(own.is_none());
                    let at = own.take().unwrap_or(parts.next - 1);
                    parts.all.get_mut(at)?.take()
                })))
            });
            let batches = stream::once(own).map_ok(StreamExt::flatten).try_flatten();
            stream_of(self.schema(), batches)
        } else {
            let parts = stream::once(self.parts(partition..partition + 1, &context)?);
            let batches = parts.map_ok(|parts| stream::iter(parts).flatten());
            stream_of(self.schema(), batches.try_flatten())
        };
        if let Operator::Sort {
            fetch: fetch @ Some(_),
            ..
        } = self.operator
        {
            let unread = BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
            rows = Box::pin(LimitStream::new(rows, 0, fetch, unread));
        }
        Ok(self.metrics.counted(self.metrics.timed_stream(rows)))
    }
}
