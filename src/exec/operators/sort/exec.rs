//! The plan node that runs our sort, window and selection of first rows.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
};
use futures::{StreamExt, TryFutureExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use super::Sorter;
use super::reread::Reread;
use super::top::Top;
use crate::exec::memory::stream_of;
use crate::exec::operators::feed::Plan;
use crate::exec::operators::streams::{Later, OnceAsync, chained, limited};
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
    exchange: OnceAsync<Parts>,
}

/// Streams to share out. Partition `p` reads part `p`, and then whichever is next when it is free.
struct Parts {
    all: Vec<Mutex<Option<Rows>>>,
    next: AtomicUsize,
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
            exchange: OnceAsync::default(),
        })
    }

    /// The streams of the result for some input partitions.
    fn parts(
        &self,
        partitions: std::ops::Range<usize>,
        context: &Arc<TaskContext>,
    ) -> Result<Later<Vec<Rows>>> {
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
            Operator::Window(window) => {
                let evaluate = |rows| window.evaluate(rows, context, &self.metrics);
                ready(inputs()?.into_iter().map(evaluate).collect())
            }
        })
    }

    /// One partition's share of the result for all input partitions.
    fn exchanged(&self, partition: usize, context: &Arc<TaskContext>) -> Result<Rows> {
        let outputs = partitions(&self.properties);
        let parts = self.exchange.get(outputs, || {
            let parts = self.parts(0..partitions(self.input.properties()), context)?;
            Ok(Box::pin(parts.map_ok(move |parts| Parts {
                all: parts.into_iter().map(|it| Mutex::new(Some(it))).collect(),
                next: AtomicUsize::new(outputs),
            })))
        })?;
        let own = parts.map_ok(move |parts| {
            let mut first = Some(partition);
            let next = move || {
                let at = (first.take()).unwrap_or_else(|| parts.next.fetch_add(1, Relaxed));
                parts.all.get(at)?.lock().take()
            };
            stream::iter(std::iter::from_fn(next)).flatten()
        });
        Ok(stream_of(self.schema(), own.try_flatten_stream()))
    }

    /// The most rows that each partition gives.
    fn limit(&self) -> Option<usize> {
        match self.operator {
            Operator::Sort { fetch, .. } => fetch,
            _ => None,
        }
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
        if let Some(fetch) = self.limit() {
            statistics.num_rows = statistics.num_rows.map(|rows| rows.min(fetch));
        }
        Ok(Arc::new(statistics))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.set.clone_inner())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let rows = match self.is_exchange {
            true => self.exchanged(partition, &context)?,
            false => chained(
                self.schema(),
                self.parts(partition..partition + 1, &context)?,
            ),
        };
        let rows = limited(rows, self.limit());
        Ok(self.metrics.counted(self.metrics.timed_stream(rows)))
    }
}
