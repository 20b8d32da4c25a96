//! A Z-order curve over several columns, so that a filter on any one of them prunes.
//!
//! Each value is replaced by its rank among a sample of its column, which makes a date and a name
//! equally wide. The ranks' bits are then interleaved: `a1 a0` and `b1 b0` give `a1 b1 a0 b0`.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array, UInt64Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, concat_batches, sort, take_record_batch};
use datafusion::arrow::datatypes::DataType;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};
use futures::TryStreamExt;

use crate::arrays::compact_batch;
use crate::error::Result;
use crate::exec::stream;
use crate::prune::partition_point;

const SAMPLE_ROWS: usize = 4096;

/// The position on the curve of each of `rows`. It runs `rows` once, for `columns` alone.
pub(super) async fn z_order(
    state: &Arc<SessionState>,
    rows: &LogicalPlan,
    columns: &[Expr],
) -> Result<Expr> {
    let numbered = columns
        .iter()
        .enumerate()
        .map(|(position, column)| column.clone().alias(format!("_{position}")));
    let values = LogicalPlanBuilder::new(rows.clone())
        .project(numbered)?
        .build()?;
    let mut batches = stream(state, &values, "sample values for the Z-order").await?;
    // Every `step`th row, where the step doubles whenever the sample has grown too large.
    let (mut sample, mut step, mut seen) = (RecordBatch::new_empty(batches.schema()), 1, 0usize);
    while let Some(batch) = batches.try_next().await? {
        sample = concat_batches(
            &sample.schema(),
            [
                &sample,
                &every(&batch, seen.next_multiple_of(step) - seen, step)?,
            ],
        )?;
        seen += batch.num_rows();
        while sample.num_rows() > 2 * SAMPLE_ROWS {
            (sample, step) = (every(&sample, 0, 2)?, step * 2);
        }
    }
    let samples = sample
        .columns()
        .iter()
        .map(|values| sort(values, None))
        .collect::<Result<_, _>>()?;
    Ok(through(samples).call(columns.to_vec()))
}

pub(crate) fn through(samples: Vec<ArrayRef>) -> ScalarUDF {
    ScalarUDF::new_from_impl(ZOrder {
        id: uuid::Uuid::new_v4(),
        samples,
        signature: Signature::variadic_any(Volatility::Immutable),
    })
}

fn every(batch: &RecordBatch, first: usize, step: usize) -> Result<RecordBatch> {
    let rows = UInt32Array::from_iter_values(
        (first..batch.num_rows())
            .step_by(step)
            .map(|row| row as u32),
    );
    Ok(compact_batch(&take_record_batch(batch, &rows)?)?)
}

#[derive(Debug)]
pub(crate) struct ZOrder {
    id: uuid::Uuid,
    /// Sorted values of each column.
    pub samples: Vec<ArrayRef>,
    signature: Signature,
}

impl PartialEq for ZOrder {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for ZOrder {}

impl Hash for ZOrder {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl ScalarUDFImpl for ZOrder {
    fn name(&self) -> &str {
        "z_order"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(DataType::UInt64)
    }

    fn invoke_with_args(
        &self,
        call: ScalarFunctionArgs,
    ) -> datafusion::error::Result<ColumnarValue> {
        let columns = self.samples.len();
        let bits = (64 / columns).min(SAMPLE_ROWS.ilog2() as usize);
        let mut positions = vec![0u64; call.number_rows];
        for (column, (values, sample)) in call.args.iter().zip(&self.samples).enumerate() {
            let order = make_comparator(
                sample,
                &values.to_array(call.number_rows)?,
                SortOptions::default(),
            )?;
            for (row, position) in positions.iter_mut().enumerate() {
                let rank = (partition_point(sample.len(), |other| order(other, row).is_lt())
                    << bits)
                    / (sample.len() + 1);
                for bit in 0..bits {
                    *position |= (rank as u64 >> bit & 1) << (bit * columns + columns - 1 - column);
                }
            }
        }
        Ok(ColumnarValue::Array(Arc::new(UInt64Array::from(positions))))
    }
}
