//! Runs a projection that makes text or lists on few enough rows at a time that its batches stay small.

use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, async_try_stream};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::Projector;
use datafusion::physical_plan::projection::ProjectionExec;
use futures::TryStreamExt;
use itertools::Itertools;

use super::feed::Plan;
use crate::arrays::BATCH_BYTES;
use crate::exec::memory::{logical_size, stream_of};

/// The rows that are computed before anything is known of their size.
const FIRST_ROWS: usize = 256;

#[derive(Clone)]
pub(super) struct SlicedProjection {
    projector: Projector,
    /// The columns that it computes, and whose values have no fixed size.
    unbounded: Vec<usize>,
}

impl SlicedProjection {
    /// `None` unless `node` is a projection that makes text or lists.
    pub fn of(node: &Plan) -> Result<Option<Self>> {
        let Some(projection) = node.downcast_ref::<ProjectionExec>() else {
            return Ok(None);
        };
        let (input, schema) = (projection.input().schema(), node.schema());
        let columns = projection.expr().iter().zip(schema.fields());
        let unbounded = columns.positions(|(it, field)| {
            let to = field.data_type();
            !it.expr.is::<Column>() && (to.is_string() || to.is_binary() || to.is_nested())
        });
        let (unbounded, exprs) = (unbounded.collect_vec(), projection.projection_expr());
        if unbounded.is_empty() {
            return Ok(None);
        }
        let projector = exprs.make_projector_with_schema_metadata(&input, &schema)?;
        Ok(Some(Self {
            projector,
            unbounded,
        }))
    }

    pub fn project(&self, mut input: Rows) -> Rows {
        let (projector, unbounded) = (self.projector.clone(), self.unbounded.clone());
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
        stream_of(self.projector.output_schema().clone(), batches)
    }
}
