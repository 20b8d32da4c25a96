//! Runs a projection that makes text or lists on few enough rows at a time that its batches stay small.

use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, async_try_stream};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use futures::TryStreamExt;
use itertools::Itertools;

use crate::arrays::BATCH_BYTES;
use crate::exec::memory::{logical_size, stream_of};

/// The rows that are computed before anything is known of their size.
const FIRST_ROWS: usize = 256;

/// The columns that `projection` computes, and whose values have no fixed size.
pub(super) fn unbounded_columns(projection: &ProjectionExec) -> Vec<usize> {
    let schema = projection.schema();
    let columns = projection.expr().iter().zip(schema.fields());
    let unbounded = columns.positions(|(it, field)| {
        let to = field.data_type();
        !it.expr.is::<Column>() && (to.is_string() || to.is_binary() || to.is_nested())
    });
    unbounded.collect()
}

pub(super) fn project(projection: &ProjectionExec, mut input: Rows) -> Result<Rows> {
    let (schema, unbounded) = (projection.schema(), unbounded_columns(projection));
    let exprs = projection.projection_expr();
    let projector = exprs.make_projector_with_schema_metadata(&input.schema(), &schema)?;
    let batches = async_try_stream(move |mut out| async move {
        let mut most = FIRST_ROWS;
        while let Some(batch) = input.try_next().await? {
            let mut start = 0;
            while start < batch.num_rows() {
                let rows = most.min(batch.num_rows() - start);
                let made = projector.project_batch(&batch.slice(start, rows))?;
                let bytes = logical_size(&made.project(&unbounded)?);
                most = (BATCH_BYTES / bytes.div_ceil(rows).max(1)).max(1);
                start += rows;
                out.emit(made).await;
            }
        }
        Ok(())
    });
    Ok(stream_of(schema, batches))
}
