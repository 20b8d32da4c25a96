//! The only operator of ours in a plan that is sent. It wraps a scan, a write or an operator of DataFusion's.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Statistics, internal_err};
use datafusion::error::{DataFusionError, Result as DfResult};
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::{Distribution, EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::filter::batch_filter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, InputDistributionRequirements, Partitioning,
    PlanProperties, StatisticsArgs,
};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::ranges::RangeLabels;
use super::{Plan, PlanSize, Scratch, ScratchPart, Site, items, operator};
use crate::delta::cast_batch;
use crate::distributed::wire::{Blob, ScanSpec, WriteSpec};
use crate::error::{Error, Result};
use crate::exec::memory::stream_of;
use crate::sql::workarounds::equivalences::{BarrierExec, Passes};

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::distributed) enum StepKind {
    /// One of DataFusion's operators.
    Operator(operator::OperatorSpec),
    /// A [`BarrierExec`], which hides its input's ordering and equivalences from the next operator.
    Barrier(Passes),
    /// Reads the splits of Parquet files that its input lists.
    Scan(ScanSpec),
    /// Reads these columns of the [`ScratchPart`]s that its input lists.
    Read(Vec<usize>),
    /// Adds a column by whose hash each row goes to the partition of its range.
    Label(RangeLabels),
    /// Writes the rows that meet the condition as a [`ScratchPart`]. Gives that, and how many did not.
    Keep {
        prefix: String,
        schema: SchemaRef,
        condition: Option<Blob>,
    },
    /// Writes data files, and gives their descriptions.
    Write(WriteSpec),
}

/// The part of a step that is serialized.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct StepSpec {
    work: Arc<StepKind>,
    schema: SchemaRef,
    /// For each input, whether every task reads all of it, and not just the task's own partition.
    whole: Vec<bool>,
}

#[derive(Debug, Clone)]
pub(in crate::distributed) struct StepExec {
    pub(super) spec: StepSpec,
    inputs: Vec<Plan>,
    site: Arc<Site>,
    properties: Arc<PlanProperties>,
    /// An estimate of a leaf's output. Only the driver has it.
    pub(super) size: Option<PlanSize>,
    /// Keeps the scratch files that it reads from being deleted.
    files: Option<Arc<Scratch>>,
}

impl StepExec {
    pub(super) fn new(
        work: StepKind,
        schema: SchemaRef,
        inputs: Vec<Plan>,
        site: &Arc<Site>,
    ) -> Self {
        let whole = inputs.iter().map(super::distribute::is_gathered).collect();
        let work = Arc::new(work);
        Self::of(
            StepSpec {
                work,
                schema,
                whole,
            },
            inputs,
            site,
        )
    }

    /// The last step of a job, which gives descriptions of what it has written.
    pub fn last(work: StepKind, input: Plan, site: &Arc<Site>) -> Plan {
        Arc::new(Self::new(work, items::SCHEMA.clone(), vec![input], site))
    }

    pub(super) fn of(spec: StepSpec, inputs: Vec<Plan>, site: &Arc<Site>) -> Self {
        let own = inputs.iter().zip(&spec.whole).rfind(|(_, whole)| !**whole);
        let count = own.map_or(1, |(it, _)| it.properties().partitioning.partition_count());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(spec.schema.clone()),
            Partitioning::UnknownPartitioning(count),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self {
            spec,
            inputs,
            site: site.clone(),
            properties: Arc::new(properties),
            size: None,
            files: None,
        }
    }

    /// Wraps `node`, with `inputs` in the place of its children.
    pub(super) fn of_operator(node: &Plan, inputs: Vec<Plan>, site: &Arc<Site>) -> DfResult<Self> {
        let work = StepKind::Operator(operator::encode(node, site)?);
        let mut spec = Self::new(work, node.schema(), inputs.clone(), site).spec;
        let needs = node.input_distribution_requirements();
        for (whole, need) in spec.whole.iter_mut().zip(needs.per_child_distributions()) {
            *whole |= matches!(need, Distribution::SinglePartition);
        }
        // An operator has the partitions of its last input.
        if spec.whole.last() == Some(&true) {
            spec.whole.fill(true);
        }
        Ok(Self::of(spec, inputs, site))
    }

    pub(super) fn sized(self, size: PlanSize) -> Self {
        let size = Some(size);
        Self { size, ..self }
    }

    pub(super) fn holding(self, files: &Arc<Scratch>) -> Self {
        let files = Some(files.clone());
        Self { files, ..self }
    }

    /// `plan` as `site` runs it, with DataFusion's operators in the place of their steps.
    pub fn open(plan: Plan, site: &Arc<Site>) -> DfResult<Plan> {
        let opened = plan.transform_up(|node| {
            let Some(Self { spec, inputs, .. }) = node.downcast_ref() else {
                return Ok(Transformed::no(node));
            };
            let opened: Plan = match spec.work.as_ref() {
                StepKind::Operator(encoded) => operator::decode(encoded, inputs, site)?,
                StepKind::Barrier(passes) => BarrierExec::over(inputs[0].clone(), *passes)?,
                _ => Arc::new(Self::of(spec.clone(), inputs.clone(), site)),
            };
            // The scheduler has divided the work by the step's partitions.
            let count = |it: &Plan| it.properties().partitioning.partition_count();
            match count(&opened) == count(&node) {
                true => Ok(Transformed::yes(opened)),
                false => internal_err!("{} has other partitions than its step", opened.name()),
            }
        });
        Ok(opened?.data)
    }

    fn run(
        self,
        input: Rows,
    ) -> BoxFuture<'static, Result<BoxStream<'static, Result<RecordBatch>>>> {
        Box::pin(async move {
            let (site, schema) = (self.site.as_ref(), self.spec.schema.clone());
            let one = |row| futures::stream::iter([row]).boxed();
            let mut streams = Vec::new();
            match self.spec.work.as_ref() {
                StepKind::Operator(operator::OperatorSpec { name, .. }) => {
                    return Err(Error::Cluster(format!("{name} runs only on an executor")));
                }
                StepKind::Barrier(_) => streams.push(input.map_err(Error::from).boxed()),
                StepKind::Scan(scan) => {
                    for split in items(input).await? {
                        streams.push(scan.read(split, schema.clone(), site).await?);
                    }
                }
                StepKind::Read(columns) => {
                    for part in items::<ScratchPart>(input).await? {
                        let (columns, files) = (columns.clone(), self.files.clone());
                        let wanted = part.read(site)?.map(move |batch| {
                            let _still_needed = &files;
                            Ok(batch?.project(&columns)?)
                        });
                        streams.push(wanted.boxed());
                    }
                }
                StepKind::Label(ranges) => streams.push(ranges.label(input, schema, site)?),
                StepKind::Keep {
                    prefix,
                    schema,
                    condition,
                } => {
                    let kept = keep(input, prefix, schema, condition.as_ref(), site).await?;
                    streams.push(one(items::row(&kept)));
                }
                StepKind::Write(write) => {
                    let files = write.write(input, site).await?;
                    streams.push(one(items::row(&files)));
                }
            }
            Ok(futures::stream::iter(streams).flatten().boxed())
        })
    }
}

async fn keep(
    input: Rows,
    prefix: &str,
    schema: &SchemaRef,
    condition: Option<&Blob>,
    site: &Site,
) -> Result<(ScratchPart, usize)> {
    let condition = condition.map(|it| site.decode(it, &input.schema()));
    let (condition, left_out) = (condition.transpose()?, Arc::new(Mutex::new(0)));
    let (own, count) = (schema.clone(), left_out.clone());
    let kept = input.map(move |all| {
        let all = all?;
        let kept = match &condition {
            Some(condition) => batch_filter(&all, condition)?,
            None => all.clone(),
        };
        *count.lock() += all.num_rows() - kept.num_rows();
        Ok(cast_batch(&kept, &own)?)
    });
    let part = ScratchPart::write(stream_of(schema.clone(), kept), prefix, site).await?;
    Ok((part, *left_out.lock()))
}

impl DisplayAs for StepExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let work = match self.spec.work.as_ref() {
            StepKind::Operator(operator::OperatorSpec { name, .. }) => name,
            StepKind::Barrier(_) => "barrier",
            StepKind::Scan(_) => "scan",
            StepKind::Read(_) => "read",
            StepKind::Label(_) => "label",
            StepKind::Keep { .. } => "keep",
            StepKind::Write(_) => "write",
        };
        write!(f, "Step: {work}")
    }
}

impl ExecutionPlan for StepExec {
    fn name(&self) -> &str {
        "StepExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    /// Tells Ballista which inputs not to split among tasks.
    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        let each = self.spec.whole.iter().map(|whole| match whole {
            true => Distribution::SinglePartition,
            false => Distribution::UnspecifiedDistribution,
        });
        InputDistributionRequirements::new(each.collect())
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.inputs.len()]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> DfResult<TreeNodeRecursion>,
    ) -> DfResult<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> DfResult<Plan> {
        Ok(Arc::new(Self {
            size: self.size,
            files: self.files.clone(),
            ..Self::of(self.spec.clone(), inputs, &self.site)
        }))
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> DfResult<Arc<Statistics>> {
        let mut statistics = Statistics::new_unknown(&self.spec.schema);
        if let (Some(size), None) = (self.size, args.partition()) {
            statistics.num_rows = Precision::Inexact(size.rows as usize);
            statistics.total_byte_size = Precision::Inexact(size.bytes as usize);
        }
        Ok(Arc::new(statistics))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> DfResult<Rows> {
        let input = self.inputs[0].execute(partition, context)?;
        let rows = self.clone().run(input).try_flatten_stream();
        let rows = rows.map_err(DataFusionError::from);
        Ok(make_cooperative(stream_of(self.schema(), rows)))
    }
}
