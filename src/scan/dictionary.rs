//! Groups by a text column's dictionary codes, so that no row's text is built or hashed.
//!
//! It takes the place of a partial aggregate that stands right on a scan, or on its filter. Each
//! row group gives one row of states for each of its values, and DataFusion's final aggregate
//! merges those as it would any others.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayData, AsArray, Int32Array, RecordBatch, make_array};
use datafusion::arrow::compute::{cast, filter_record_batch, take};
use datafusion::arrow::datatypes::{Int32Type, SchemaRef};
use datafusion::common::Statistics;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coop::{CooperativeExec, make_cooperative};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayFormatType, ExecutionPlan, InputOrderMode, Partitioning};
use futures::{StreamExt, TryStreamExt};

use super::exec::Scan;

/// The optimizer rule that makes this replacement. Plans give the same rows without it.
#[derive(Debug)]
pub(crate) struct GroupByCodes;

impl PhysicalOptimizerRule for GroupByCodes {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let swapped = plan.transform_up(|node| {
            Ok(match node.downcast_ref().and_then(CodedGroups::of) {
                Some(groups) => Transformed::yes(DataSourceExec::from_data_source(groups) as _),
                None => Transformed::no(node),
            })
        });
        Ok(swapped?.data)
    }

    fn name(&self) -> &str {
        "group_by_codes"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct CodedGroups {
    scan: Scan,
    work: Arc<PartialAggregate>,
}

/// The filter and the partial aggregate that the scan's batches go through.
#[derive(Debug)]
struct PartialAggregate {
    filter: Option<FilterExec>,
    /// The group column's position, after the filter.
    column: usize,
    aggregates: Vec<Arc<AggregateFunctionExpr>>,
    output: SchemaRef,
}

impl CodedGroups {
    fn of(aggregate: &AggregateExec) -> Option<Self> {
        let [(group, _)] = aggregate.group_expr().expr() else {
            return None;
        };
        let column = group.downcast_ref::<Column>()?.index();
        let reads = |expr: &Arc<dyn PhysicalExpr>, column| {
            (collect_columns(expr).iter()).any(|read| read.index() == column)
        };
        let is_plain = *aggregate.mode() == AggregateMode::Partial
            && aggregate.group_expr().is_single()
            && aggregate.limit_options().is_none()
            && *aggregate.input_order_mode() == InputOrderMode::Linear
            && aggregate.filter_expr().iter().all(Option::is_none)
            && aggregate.aggr_expr().iter().all(|function| {
                function.groups_accumulator_supported()
                    && function.order_bys().is_empty()
                    && !function.expressions().iter().any(|arg| reads(arg, column))
            });
        let filter = aggregate.input().downcast_ref::<FilterExec>();
        let scanned = match filter.and_then(|filter| filter.projection().as_ref()) {
            Some(projection) => *projection.get(column)?,
            None => column,
        };
        let is_in_the_way =
            |filter: &FilterExec| filter.fetch().is_some() || reads(filter.predicate(), scanned);
        if !is_plain || filter.is_some_and(is_in_the_way) {
            return None;
        }
        let input = filter.map_or(aggregate.input(), FilterExec::input);
        let input = (input.downcast_ref()).map_or(input, CooperativeExec::input);
        let source = input.downcast_ref::<DataSourceExec>()?.data_source();
        Some(Self {
            scan: source.downcast_ref::<Scan>()?.coded(scanned)?,
            work: Arc::new(PartialAggregate {
                filter: filter.cloned(),
                column,
                aggregates: aggregate.aggr_expr().to_vec(),
                output: aggregate.schema(),
            }),
        })
    }
}

impl PartialAggregate {
    fn filtered(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let Some(filter) = &self.filter else {
            return Ok(batch);
        };
        let passed = filter.predicate().evaluate(&batch)?;
        let passed = passed.into_array(batch.num_rows())?;
        let batch = match filter.projection() {
            Some(projection) => batch.project(projection)?,
            None => batch,
        };
        Ok(filter_record_batch(&batch, as_boolean_array(&passed)?)?)
    }

    /// Adds `batch` to `open`. If that was for another dictionary, its states are returned.
    fn add(
        &self,
        open: &mut Option<GroupStates>,
        batch: RecordBatch,
    ) -> Result<Option<RecordBatch>> {
        let batch = self.filtered(batch)?;
        if batch.num_rows() == 0 {
            return Ok(None);
        }
        let coded = batch.column(self.column).as_dictionary::<Int32Type>();
        let dictionary = coded.values().to_data();
        let ended = open.take_if(|current| !current.dictionary.ptr_eq(&dictionary));
        let current = match open {
            Some(current) => current,
            None => open.insert(GroupStates::new(dictionary, &self.aggregates)?),
        };
        let groups = current.groups_of(coded.keys());
        for (function, accumulator) in self.aggregates.iter().zip(&mut current.accumulators) {
            let args = function.expressions();
            let args = args
                .iter()
                .map(|arg| arg.evaluate(&batch)?.into_array(batch.num_rows()));
            let args = args.collect::<Result<Vec<_>>>()?;
            accumulator.update_batch(&args, &groups, None, current.codes.len())?;
        }
        ended
            .map(|current| current.states(&self.output))
            .transpose()
    }
}

/// The groups among the rows that share one dictionary.
struct GroupStates {
    dictionary: ArrayData,
    /// Each code's group, then that of NULL. Accumulators expect groups to be numbered as they appear.
    groups: Vec<Option<u32>>,
    /// Each group's code.
    codes: Vec<usize>,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
}

impl GroupStates {
    fn new(dictionary: ArrayData, aggregates: &[Arc<AggregateFunctionExpr>]) -> Result<Self> {
        let accumulators = aggregates.iter().map(|it| it.create_groups_accumulator());
        Ok(Self {
            groups: vec![None; dictionary.len() + 1],
            dictionary,
            codes: Vec::new(),
            accumulators: accumulators.collect::<Result<_>>()?,
        })
    }

    fn groups_of(&mut self, codes: &Int32Array) -> Vec<usize> {
        // A writer numbers values as they appear too, so soon each code is its own group.
        if codes.null_count() == 0 && self.codes.iter().copied().eq(0..self.dictionary.len()) {
            return codes.values().iter().map(|code| *code as usize).collect();
        }
        let (null, groups, seen) = (self.dictionary.len(), &mut self.groups[..], &mut self.codes);
        let mut group = |code: usize| {
            *groups[code].get_or_insert_with(|| {
                seen.push(code);
                seen.len() as u32 - 1
            }) as usize
        };
        if codes.null_count() == 0 {
            return (codes.values().iter().map(|code| group(*code as usize))).collect();
        }
        let codes = codes.iter().map(|it| it.map_or(null, |code| code as usize));
        codes.map(group).collect()
    }

    fn states(self, output: &SchemaRef) -> Result<RecordBatch> {
        let null = self.dictionary.len();
        let codes = self.codes.iter();
        let codes: Int32Array = (codes.map(|&it| (it != null).then_some(it as i32))).collect();
        let values = take(&make_array(self.dictionary), &codes, None)?;
        let mut columns = vec![cast(&values, output.field(0).data_type())?];
        for mut accumulator in self.accumulators {
            columns.extend(accumulator.state(EmitTo::All)?);
        }
        Ok(RecordBatch::try_new(output.clone(), columns)?)
    }
}

impl DataSource for CodedGroups {
    fn open(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = make_cooperative(self.scan.rows(partition));
        let (work, mut open) = (self.work.clone(), None);
        let states = batches
            .map(Some)
            .chain(futures::stream::iter([None]))
            .map(move |batch| match batch {
                Some(batch) => work.add(&mut open, batch?),
                None => (open.take().map(|current| current.states(&work.output))).transpose(),
            })
            .try_filter_map(|states| std::future::ready(Ok(states)));
        let states = RecordBatchStreamAdapter::new(self.work.output.clone(), states);
        let metrics = &self.scan.metrics;
        Ok(metrics.counted(metrics.timed_stream(Box::pin(states))))
    }

    fn metrics(&self) -> ExecutionPlanMetricsSet {
        self.scan.metrics()
    }

    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.scan.fmt_as(format, f)?;
        if let Some(filter) = &self.work.filter {
            write!(f, ", filter={}", filter.predicate())?;
        }
        write!(f, ", grouped_by_code={}", self.work.output.field(0).name())
    }

    fn output_partitioning(&self) -> Partitioning {
        self.scan.output_partitioning()
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(self.work.output.clone())
    }

    fn partition_statistics(&self, _: Option<usize>) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::new_unknown(&self.work.output)))
    }

    fn with_fetch(&self, _: Option<usize>) -> Option<Arc<dyn DataSource>> {
        None
    }

    fn fetch(&self) -> Option<usize> {
        None
    }

    fn try_swapping_with_projection(
        &self,
        _: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        Ok(None)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
