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

use super::job::Taken;
use crate::delta::cast_exact;
use crate::distributed::plan::{Draft, Plan, Sample, Step, Work};
use crate::error::Result;
use crate::table::NewFile;
use crate::write::{Fill, PortableOrder, Writer};

/// Enough that a range is mostly within a tenth of its size.
const SAMPLES_PER_RANGE: f64 = 128.0;
/// What a Z-order curve is fitted to.
const LEAST_SAMPLES: f64 = 8192.0;

pub(super) async fn write(mut job: Taken, writer: &Writer, mut fill: Fill) -> Result<Vec<NewFile>> {
    let (layout, schema, site) = (&writer.layout, writer.staged.schema(), job.site.clone());
    let is_ordered = !layout.order.is_empty() || !layout.curve.is_empty();
    if is_ordered && !job.draft.is_plain() {
        // The sample would run the joins a second time.
        let kept = job.kept(schema.clone(), None).await?;
        let rows = LogicalPlanBuilder::scan("kept", provider_as_source(kept.table), None)?;
        return writer.write(&rows.build()?, fill).await;
    }
    let (rows, file_rows) = (job.draft.size.rows, layout.sizes.file_rows as u64);
    fill.expected_rows = fill.expected_rows.max(rows as usize);
    let is_one_task = fill.sorts_all && rows <= 2 * file_rows;
    if is_one_task {
        job.least_tasks = 1;
    }
    let (mut order, mut ranges) = (PortableOrder::new(&[], site.as_ref())?, None);
    if is_ordered {
        // A range that is a little larger than planned should still be one file.
        let range_rows = 0.85 * file_rows as f64;
        let rate = (SAMPLES_PER_RANGE / range_rows)
            .max(LEAST_SAMPLES / rows as f64)
            .min(1.0);
        let partitions = match is_one_task && layout.curve.is_empty() {
            true => Vec::new(),
            false => sample(&job, writer, rate).await?,
        };
        let table = MemTable::try_new(schema.clone(), vec![partitions.clone()])?;
        let table = LogicalPlanBuilder::scan("sample", provider_as_source(Arc::new(table)), None)?;
        order = PortableOrder::new(&writer.order(&table.build()?).await?, site.as_ref())?;
        let sampled: usize = partitions.iter().map(RecordBatch::num_rows).sum();
        let count = (sampled as f64 / rate / range_rows).ceil() as usize;
        let sample = Sample::new(&partitions, schema, &order, &site)?;
        ranges = (fill.sorts_all || !sample.is_in_ranges()).then_some((sample, count));
    }
    let work = Work::Write(writer.portable(order, fill.expected_rows)?);
    let last = |plan: Plan| {
        let is_several = plan.properties().partitioning.partition_count() > 1;
        let plan = match ranges {
            _ if is_one_task && is_several => Arc::new(CoalescePartitionsExec::new(plan)),
            Some((sample, count)) if !is_one_task => {
                (sample.shuffle(plan.clone(), count.max(1), &site)?).unwrap_or(plan)
            }
            _ => plan,
        };
        Ok(Step::last(work, plan, &site))
    };
    let tasks = Taken::written(job.submit(last).await?).await?;
    writer.adopt(tasks).await
}

/// About `rate` of each partition's rows. They have the table's columns, but only those that order it have values.
async fn sample(job: &Taken, writer: &Writer, rate: f64) -> Result<Vec<RecordBatch>> {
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
    let sampling = Taken {
        run: job.run.clone(),
        site: job.site.clone(),
        draft: Draft::new(&logical, job.site.clone()).await?.divided()?,
        logical,
        least_tasks: job.least_tasks,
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
