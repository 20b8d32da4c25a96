//! Keeps semi, anti and mark joins with a filter linear when a key repeats on both sides.
//!
//! A million rows of one day on each side make a million million pairs, and each may fail the filter.
//! So the subquery's side first loses the rows that decide nothing. Of rows that agree in all that the
//! join reads, one is enough, and under a comparison such as `b.at <> a.at` the least and the greatest.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, UInt64Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, concat_batches, is_null, take_record_batch};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::JoinSide;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, async_try_stream};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::utils::{collect_columns, split_conjunction};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use datafusion::physical_plan::joins::utils::JoinFilter;
use futures::TryStreamExt;
use itertools::Itertools;

use super::spec::{FilterPart, JoinSpec};
use crate::exec::memory::{Budget, logical_size, stream_of};

/// The side of a join of which it matters only whether some row matches.
pub(super) struct Subquery {
    pub side: JoinSide,
    /// Its keys, and the columns that the join's filter reads in any other way than as `compared`.
    groups: Vec<PhysicalExprRef>,
    /// What the filter compares with a value of the other side.
    compared: Option<FilterPart>,
}

impl Subquery {
    pub fn of(join: &JoinSpec) -> Option<Self> {
        let side = join.subquery_side()?;
        let filter = join
            .filter
            .as_ref()
            .filter(|it| !is_volatile(it.expression()))?;
        let keys = if side == JoinSide::Left {
            &join.build_keys
        } else {
            &join.probe_keys
        };
        let (mut groups, mut compared) = (keys.clone(), None);
        for term in split_conjunction(filter.expression()) {
            if compared.is_none()
                && let Some(operand) = operand_of(term, filter, side)
            {
                compared = Some(operand);
                continue;
            }
            for column in collect_columns(term) {
                let source = &filter.column_indices()[column.index()];
                if source.side == side {
                    groups.push(Arc::new(Column::new(column.name(), source.index)));
                }
            }
        }
        Some(Self {
            side,
            groups,
            compared,
        })
    }

    /// Reduces `run_rows` at a time: as many as the build side has, since each such run may match all of it.
    pub fn reduce_stream(
        self: Arc<Self>,
        mut probe: Rows,
        run_rows: usize,
        budget: &Budget,
    ) -> Rows {
        let (schema, budget) = (probe.schema(), budget.clone());
        let batches = async_try_stream(move |mut output| async move {
            let (account, mut run, mut rows) = (budget.account("subquery"), Vec::new(), 0);
            loop {
                let batch = probe.try_next().await?;
                let is_last = batch.is_none();
                if let Some(batch) = batch {
                    let fits = budget.charge(&account, 3 * logical_size(&batch));
                    rows += batch.num_rows();
                    run.push(batch);
                    if fits && rows < run_rows {
                        continue;
                    }
                }
                let all = concat_batches(&probe.schema(), &std::mem::take(&mut run))?;
                output.emit(self.reduce(&all)?).await;
                if is_last {
                    return Ok(());
                }
                account.free();
                rows = 0;
            }
        });
        stream_of(schema, batches)
    }

    /// Some of `rows`, which match whatever row any of them matches.
    pub fn reduce(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let values = |expr: &PhysicalExprRef| expr.evaluate(rows)?.into_array(rows.num_rows());
        let mut columns: Vec<_> = self.groups.iter().map(values).try_collect()?;
        // The join computes it only in rows whose keys match, so it may fail in others.
        let Ok(compared) = self
            .compared
            .as_ref()
            .map(|it| it.evaluate_on(rows))
            .transpose()
        else {
            return Ok(rows.clone());
        };
        let order = match &compared {
            Some(values) => {
                columns.push(Arc::new(is_null(values)?));
                Some(make_comparator(values, values, SortOptions::default())?)
            }
            None => None,
        };
        if columns.is_empty() {
            return Ok(rows.slice(0, rows.num_rows().min(1)));
        }
        let mut ends: Vec<[usize; 2]> = Vec::new();
        for (row, group) in group_indices(&columns)?.into_iter().enumerate() {
            if group >= ends.len() {
                ends.resize(group + 1, [usize::MAX; 2]);
            }
            let [least, greatest] = &mut ends[group];
            match &order {
                _ if *least == usize::MAX => (*least, *greatest) = (row, row),
                Some(order) if order(row, *least).is_lt() => *least = row,
                Some(order) if order(row, *greatest).is_gt() => *greatest = row,
                _ => {}
            }
        }
        // A key can be a constant, and then the rows may have no column to take from.
        let kept = ends.into_iter().flatten().dedup().map(|row| row as u64);
        let kept = UInt64Array::from_iter_values(kept);
        match rows.num_columns() {
            0 => Ok(rows.slice(0, kept.len())),
            _ => Ok(take_record_batch(rows, &kept)?),
        }
    }
}

fn group_indices(columns: &[ArrayRef]) -> Result<Vec<usize>> {
    let field = |column: &ArrayRef| Field::new("key", column.data_type().clone(), true);
    let schema = Schema::new(columns.iter().map(field).collect_vec());
    let mut indices = Vec::new();
    new_group_values(schema.into(), &GroupOrdering::None)?.intern(columns, &mut indices)?;
    Ok(indices)
}

/// The operand of `term` that reads `side`, if `term` holds for the least or the greatest of its values whenever it does for any.
fn operand_of(term: &PhysicalExprRef, filter: &JoinFilter, side: JoinSide) -> Option<FilterPart> {
    use Operator::{Gt, GtEq, IsDistinctFrom, Lt, LtEq, NotEq};
    let term = term.downcast_ref::<BinaryExpr>()?;
    let (own, _) = [[term.left(), term.right()], [term.right(), term.left()]]
        .into_iter()
        .map(|operands| operands.map(|it| FilterPart::new(it, filter)).into())
        .find(|(own, other): &(FilterPart, FilterPart)| {
            own.side() == Some(side) && other.side() == Some(side.negate())
        })?;
    let is_plain = own.data_type().is_ok_and(|it| !it.is_nested());
    (is_plain && matches!(term.op(), Lt | LtEq | Gt | GtEq | NotEq | IsDistinctFrom)).then_some(own)
}
