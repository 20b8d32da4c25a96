//! Keeps semi, anti and mark joins linear when a key repeats on both sides.
//!
//! DataFusion's hash join lists every matching pair before it asks whether there was one, so a million
//! rows of one day on each side make a million million pairs. Here the subquery's side first loses the rows
//! that decide nothing. One row of each key is enough, or under a comparison such as `b.at > a.at` its least and its greatest.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, UInt64Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, concat_batches, is_null, take_record_batch};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinSide, JoinType};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, async_try_stream};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::utils::{collect_columns, split_conjunction};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use futures::TryStreamExt;
use itertools::Itertools;

use crate::exec::memory::budget::hash_keys;
use crate::exec::memory::{Budget, BufferedRows, logical_size, stream_of};

/// Up to this many rows of one key, listing the pairs costs less than avoiding them.
const MOST_REPEATS: u8 = 24;

/// What is done to the probe side of one join, once its build side is known.
#[derive(Clone, Default)]
pub(super) struct ProbeReducer(Option<(Arc<Subquery>, usize)>);

impl ProbeReducer {
    /// `build` holds the join's side `built`. If that is the subquery's, it is reduced here and now.
    pub fn new(join: &HashJoinExec, built: JoinSide, build: &mut BufferedRows) -> Result<Self> {
        let Some(subquery) = Subquery::of(join)? else {
            return Ok(Self::default());
        };
        if !repeats_a_key(build, &keys(join, built))? {
            return Ok(Self::default());
        }
        if subquery.side == built {
            build.batches = vec![subquery.reduce(&concat_batches(&build.schema, &build.batches)?)?];
            return Ok(Self::default());
        }
        Ok(Self(Some((Arc::new(subquery), build.rows()))))
    }

    /// Reduces as many rows at a time as the build side has, since each such run may match all of it.
    pub fn apply(&self, mut probe: Rows, budget: &Budget) -> Rows {
        let Some((subquery, run_rows)) = self.0.clone() else {
            return probe;
        };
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
                output.emit(subquery.reduce(&all)?).await;
                if is_last {
                    return Ok(());
                }
                account.free();
                rows = 0;
            }
        });
        stream_of(schema, batches)
    }
}

fn keys(join: &HashJoinExec, side: JoinSide) -> Vec<PhysicalExprRef> {
    let pairs = join.on.iter().cloned();
    (pairs.map(|(left, right)| if side == JoinSide::Left { left } else { right })).collect()
}

/// Whether some key has more than [`MOST_REPEATS`] rows. Keys that share a counter may make it seem so.
fn repeats_a_key(build: &BufferedRows, keys: &[PhysicalExprRef]) -> Result<bool> {
    let mut counts = vec![0_u8; (build.rows() / 4).next_power_of_two()];
    let mask = counts.len() - 1;
    for batch in &build.batches {
        for hash in hash_keys(batch, keys, 0)? {
            let count = &mut counts[(hash >> 32) as usize & mask];
            *count += 1;
            if *count > MOST_REPEATS {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The side of a join of which it matters only whether some row matches.
struct Subquery {
    side: JoinSide,
    /// Its keys, and the columns that the join's filter reads in any other way than as `compared`.
    groups: Vec<PhysicalExprRef>,
    /// What the filter compares with a value of the other side.
    compared: Option<PhysicalExprRef>,
}

impl Subquery {
    fn of(join: &HashJoinExec) -> Result<Option<Self>> {
        let side = match join.join_type {
            JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => JoinSide::Right,
            JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => JoinSide::Left,
            _ => return Ok(None),
        };
        let (mut groups, mut compared) = (keys(join, side), None);
        if let Some(filter) = join.filter() {
            if is_volatile(filter.expression()) {
                return Ok(None);
            }
            for term in split_conjunction(filter.expression()) {
                if compared.is_none()
                    && let Some(operand) = operand_of(term, filter, side)
                {
                    compared = Some(over_input(operand.clone(), filter)?);
                    continue;
                }
                for column in collect_columns(term) {
                    if filter.column_indices()[column.index()].side == side {
                        groups.push(over_input(Arc::new(column), filter)?);
                    }
                }
            }
        }
        Ok(Some(Self {
            side,
            groups,
            compared,
        }))
    }

    /// Some of `rows`, which match whatever row any of them matches.
    fn reduce(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let values = |expr: &PhysicalExprRef| expr.evaluate(rows)?.into_array(rows.num_rows());
        let mut columns: Vec<_> = self.groups.iter().map(values).try_collect()?;
        // The join computes it only in rows whose keys match, so it may fail in others.
        let Ok(compared) = self.compared.as_ref().map(values).transpose() else {
            return Ok(rows.clone());
        };
        let order = match &compared {
            Some(values) => {
                columns.push(Arc::new(is_null(values)?));
                Some(make_comparator(values, values, SortOptions::default())?)
            }
            None => None,
        };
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
fn operand_of<'a>(
    term: &'a PhysicalExprRef,
    filter: &JoinFilter,
    side: JoinSide,
) -> Option<&'a PhysicalExprRef> {
    use Operator::{Gt, GtEq, IsDistinctFrom, Lt, LtEq, NotEq};
    let term = term.downcast_ref::<BinaryExpr>()?;
    let reads_only = |operand: &PhysicalExprRef, side: JoinSide| {
        let mut columns = collect_columns(operand).into_iter();
        columns.all(|column| filter.column_indices()[column.index()].side == side)
    };
    let (own, _) = [(term.left(), term.right()), (term.right(), term.left())]
        .into_iter()
        .filter(|(_, other)| !collect_columns(other).is_empty())
        .find(|(own, other)| reads_only(own, side) && reads_only(other, side.negate()))?;
    let is_plain = own
        .data_type(filter.schema())
        .is_ok_and(|it| !it.is_nested());
    (is_plain && matches!(term.op(), Lt | LtEq | Gt | GtEq | NotEq | IsDistinctFrom)).then_some(own)
}

/// A part of `filter` that reads one side, as an expression over that side's rows.
fn over_input(expr: PhysicalExprRef, filter: &JoinFilter) -> Result<PhysicalExprRef> {
    let moved = expr.transform_up(|part| {
        Ok(match part.downcast_ref::<Column>() {
            Some(column) => {
                let index = filter.column_indices()[column.index()].index;
                Transformed::yes(Arc::new(Column::new(column.name(), index)) as _)
            }
            None => Transformed::no(part),
        })
    });
    Ok(moved?.data)
}
