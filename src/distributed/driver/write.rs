//! Divides a write among tasks, so that its files are clustered as one process would leave them.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, new_null_array};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::FieldRef;
use datafusion::catalog::MemTable;
use datafusion::datasource::provider_as_source;
use datafusion::functions::math::random;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, lit};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use futures::TryStreamExt;
use itertools::Itertools;

use super::job::ClusterJob;
use crate::delta::cast_exact;
use crate::distributed::plan::{DraftPlan, Plan, Sample, StepExec, StepKind};
use crate::distributed::wire::{SortSpec, WriteSpec};
use crate::error::Result;
use crate::scan::FileTable;
use crate::table::{NewFile, WriteHints};
use crate::write::Writer;
use crate::write::compaction::SMALL_BYTES;

/// Enough that most ranges are within 10% of their planned size.
const SAMPLES_PER_RANGE: f64 = 128.0;
/// Enough to fit a Z-order curve.
const MIN_SAMPLES: f64 = 8192.0;

pub(super) async fn write(
    mut job: ClusterJob,
    writer: &Writer,
    mut hints: WriteHints,
) -> Result<Vec<NewFile>> {
    let (layout, schema, site) = (&writer.layout, writer.staged.schema(), job.site.clone());
    let is_ordered = !layout.order.is_empty() || !layout.curve.is_empty();
    if is_ordered && !job.draft.is_cheap() {
        // The sample would run the joins a second time.
        let kept = job.kept(schema.clone(), None).await?;
        let rows = LogicalPlanBuilder::scan("kept", provider_as_source(kept.table), None)?;
        return writer.write(&rows.build()?, hints).await;
    }
    let (rows, file_rows) = (job.draft.size.rows, layout.sizes.file_rows as u64);
    hints.expected_rows = hints.expected_rows.max(rows as usize);
    let is_one_task = hints.sorts_all && rows <= 2 * file_rows;
    if is_one_task {
        job.min_tasks = 1;
    }
    let (mut order, mut ranges) = (SortSpec::default(), None);
    if is_ordered {
        // A range that is a little larger than planned should still be one file.
        let range_rows = 0.85 * file_rows as f64;
        let rate = (SAMPLES_PER_RANGE / range_rows)
            .max(MIN_SAMPLES / rows as f64)
            .min(1.0);
        let partitions = match is_one_task && layout.curve.is_empty() {
            true => Vec::new(),
            false => sample(&job, writer, rate).await?,
        };
        let table = MemTable::try_new(schema.clone(), vec![partitions.clone()])?;
        let table = LogicalPlanBuilder::scan("sample", provider_as_source(Arc::new(table)), None)?;
        // This fits a Z-order curve to the sample.
        let sink = writer.sink(&table.build()?, WriteHints::WHOLE).await?;
        order = SortSpec::new(&sink.layout.order, &site)?;
        let sampled: usize = partitions.iter().map(RecordBatch::num_rows).sum();
        let count = (sampled as f64 / rate / range_rows).ceil() as usize;
        let sample = Sample::new(&partitions, schema, &order, &site)?;
        ranges = (hints.sorts_all || !sample.is_in_ranges()).then_some((sample, count));
    }
    let work = StepKind::Write(WriteSpec::new(writer, order, hints)?);
    let last = |plan: Plan| {
        let is_several = plan.properties().partitioning.partition_count() > 1;
        let plan = match ranges {
            _ if is_one_task && is_several => Arc::new(CoalescePartitionsExec::new(plan)),
            Some((sample, count)) if !is_one_task => {
                (sample.shuffle(plan.clone(), count.max(1), &site)?).unwrap_or(plan)
            }
            _ => plan,
        };
        Ok(StepExec::last(work, plan, &site))
    };
    let tasks = ClusterJob::written(job.submit(last).await?).await?;
    adopt(writer, tasks).await
}

/// Takes over the files of each task. Neighbouring tasks that had few rows, as after a filter or an
/// aggregate, would leave many small files, so theirs are compacted.
async fn adopt(writer: &Writer, mut tasks: Vec<Vec<NewFile>>) -> Result<Vec<NewFile>> {
    let staged = &writer.staged;
    for file in tasks.iter_mut().flatten() {
        staged.reserve(&file.add.path)?;
        for (key, segment) in std::mem::take(&mut file.segments) {
            staged.add_segment(key, segment)?;
        }
    }
    let full = writer.layout.sizes.file_rows as u64;
    let (mut group, mut held) = (0, 0);
    let groups = tasks.into_iter().chunk_by(|files| {
        let rows: u64 = files.iter().map(NewFile::rows).sum();
        let bytes: u64 = files.iter().map(|file| file.add.size as u64).sum();
        let is_small = rows < full / 8 && bytes < SMALL_BYTES;
        let rows = if is_small { rows } else { full };
        if held + rows > full {
            (group, held) = (group + 1, 0);
        }
        held += rows;
        group
    });
    let groups = groups.into_iter().map(|(_, tasks)| {
        let tasks = tasks.filter(|files| !files.is_empty());
        tasks.collect_vec()
    });
    let (mut files, mut small, mut plans) = (Vec::new(), Vec::new(), Vec::new());
    for tasks in groups.collect_vec() {
        let is_alone = tasks.len() <= 1;
        let own = tasks.into_iter().flatten().collect_vec();
        if is_alone {
            files.extend(own);
            continue;
        }
        let version = staged.version_of(own.iter().map(|file| file.add.clone()).collect())?;
        let table = provider_as_source(Arc::new(FileTable::new(version.files().clone())));
        let name = format!("small_{}", plans.len());
        plans.push(LogicalPlanBuilder::scan(name, table, None)?.build()?);
        for file in &own {
            small.push(staged.location.join(&file.add.path)?);
        }
    }
    files.extend(writer.write_again(plans).await?.into_iter().flatten());
    staged.delete_files(small).await;
    Ok(files)
}

/// A random fraction `rate` of each partition, with the table's columns. All but the sort columns are NULL.
async fn sample(job: &ClusterJob, writer: &Writer, rate: f64) -> Result<Vec<RecordBatch>> {
    let (layout, schema) = (&writer.layout, writer.staged.schema());
    let sorted = layout
        .order
        .iter()
        .flat_map(|key| collect_columns(&key.expr));
    let curved = layout.curve.iter().flat_map(Expr::column_refs);
    let curved = curved.filter_map(|column| schema.index_of(&column.name).ok());
    let used: BTreeSet<_> = sorted.map(|column| column.index()).chain(curved).collect();
    let columns = (used.iter()).map(|at| Expr::from(job.logical.schema().qualified_field(*at)));
    let logical = LogicalPlanBuilder::new(job.logical.clone())
        .filter(random().call(Vec::new()).lt(lit(rate)))?
        .project(columns)?
        .build()?;
    let sampling = ClusterJob {
        driver: job.driver.clone(),
        site: job.site.clone(),
        draft: DraftPlan::new(&logical, job.site.clone())
            .await?
            .divided()?,
        logical,
        min_tasks: job.min_tasks,
    };
    let mut partitions = Vec::new();
    for rows in sampling.submit(Ok).await? {
        let own = rows.schema();
        let rows = concat_batches(&own, &rows.try_collect::<Vec<_>>().await?)?;
        let nulls = |field: &FieldRef| new_null_array(field.data_type(), rows.num_rows());
        let mut columns: Vec<_> = schema.fields().iter().map(nulls).collect();
        for (at, values) in used.iter().zip(rows.columns()) {
            let field = schema.field(*at);
            columns[*at] = cast_exact(field.name(), values, field.data_type())?;
        }
        partitions.push(RecordBatch::try_new(schema.clone(), columns)?);
    }
    Ok(partitions)
}
