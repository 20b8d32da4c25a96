//! Gathers a plan's keys for pruning: all of them while there is room, and else a summary.

use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::compute::{cast, concat_batches};
use datafusion::arrow::datatypes::FieldRef;
use datafusion::logical_expr::LogicalPlan;
use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::Planner;
use crate::error::Result;
use crate::exec::memory::logical_size;
use crate::prune::CoarseKeys;
use crate::prune::KeySet;

/// What a scan needs for each key beside copies of it: hashes, a filter, and an index's hits.
const KEY_OVERHEAD: usize = 48;

impl Planner {
    /// The rows of `plan` as keys, and whether every column has a NULL. `stored` gives, for each
    /// column, the table's column that it is a value of, if any.
    pub(crate) fn keys_of(
        &self,
        plan: LogicalPlan,
        stored: Vec<Option<FieldRef>>,
    ) -> BoxFuture<'_, Result<(KeySet, bool)>> {
        Box::pin(async move {
            let keys = |rows: &RecordBatch| -> Result<KeySet> {
                let mut keys = KeySet::default();
                for (field, values) in stored.iter().zip(rows.columns()) {
                    if let Some(field) = field {
                        // An integer that the column cannot hold becomes NULL, and matched no row anyway.
                        keys = keys.with_column(field.name(), cast(values, field.data_type())?)?;
                    }
                }
                Ok(keys)
            };
            let (budget, partitions) = (self.budget(), self.execute(&plan).await?);
            let schema =
                (partitions.first()).map_or(plan.schema().inner().clone(), |it| it.schema());
            let mut input = futures::stream::select_all(partitions);
            let (account, mut has_null) = (budget.account("keys"), vec![false; stored.len()]);
            let (mut batches, mut coarse) = (Vec::new(), None);
            while let Some(batch) = input.try_next().await? {
                for (has_null, values) in has_null.iter_mut().zip(batch.columns()) {
                    *has_null |= values.logical_null_count() > 0;
                }
                let bytes = 2 * logical_size(&batch) + KEY_OVERHEAD * batch.num_rows();
                batches.push(batch);
                if coarse.is_none() && !budget.charge(&account, bytes) {
                    account.resize(budget.limit() / 16);
                    coarse = Some(CoarseKeys::new(account.size()));
                }
                if let Some(coarse) = &mut coarse {
                    (batches.drain(..)).try_for_each(|batch| coarse.extend(&keys(&batch)?))?;
                }
            }
            let keys = match coarse {
                Some(coarse) => coarse.finish()?,
                None => keys(&concat_batches(&schema, &batches)?)?,
            };
            let may_be_null = has_null.into_iter().all(|has_null| has_null);
            Ok((keys.charged_to(Arc::new(account)), may_be_null))
        })
    }
}
