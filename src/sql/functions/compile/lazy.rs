//! `CASE`, `AND` and `OR`, whose parts are needed only in some rows.
//!
//! DataFusion filters all columns of the batch at each step, and scatters the results back. Here the
//! open rows are a bitmap. A part that is cheap and cannot fail runs on the whole batch, and any other
//! on those rows of the columns that it reads.

use datafusion::arrow::array::{BooleanArray, RecordBatch, new_null_array};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, Literal, NotExpr,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;

use super::{Evaluate, Physical, literal, tree};
use crate::sql::fallible::operator_may_fail;
use crate::sql::functions::merge::{Branch, merge};
use crate::sql::functions::prelude::*;

/// With more constants to match, DataFusion's lookup table is quicker.
const FEW_CONSTANTS: usize = 8;

struct Part {
    /// It reads `columns`, by their position there.
    expr: Physical,
    columns: Vec<usize>,
    is_cheap: bool,
}

impl Part {
    fn new(expr: &Physical) -> Result<Self> {
        let columns = collect_columns(expr).into_iter().map(|it| it.index());
        let columns = columns.sorted().dedup().collect_vec();
        let narrow = Arc::clone(expr).transform_up(|part| {
            let Some(column) = part.downcast_ref::<Column>() else {
                return Ok(Transformed::no(part));
            };
            // In nested parts most columns stay where they are, and rebuilding a CASE is slow.
            let position = columns.partition_point(|&index| index < column.index());
            if position == column.index() {
                return Ok(Transformed::no(part));
            }
            Ok(Transformed::yes(
                Arc::new(Column::new(column.name(), position)) as _,
            ))
        })?;
        Ok(Self {
            expr: tree(&narrow.data)?,
            columns,
            is_cheap: !expr.exists(|part| Ok(!is_cheap(part)))?,
        })
    }

    /// Its values in at least these `rows`, which are not none. If `may_run_in_all` rows, it does
    /// so unless few are wanted.
    fn evaluate(
        &self,
        batch: &RecordBatch,
        rows: BooleanBuffer,
        may_run_in_all: bool,
    ) -> Result<Branch> {
        let enough = match (self.is_cheap, may_run_in_all) {
            (true, _) if self.expr.children().is_empty() => 0,
            (true, _) => rows.len() / 16,
            (false, true) => rows.len() / 2 + 1,
            (false, false) => rows.len(),
        };
        let mut batch = batch.project(&self.columns)?;
        if rows.count_set_bits() < enough {
            batch = filter_record_batch(&batch, &BooleanArray::new(rows.clone(), None))?;
        }
        let values = self.expr.evaluate(&batch)?.into_array(1)?;
        Ok(Branch { rows, values })
    }
}

/// Whether the node itself is cheap and cannot fail.
fn is_cheap(node: &Physical) -> bool {
    match node.downcast_ref().map(BinaryExpr::op) {
        Some(&op) => !operator_may_fail(op) && op != Operator::StringConcat,
        None => {
            node.is::<Column>()
                || node.is::<Literal>()
                || node.is::<NotExpr>()
                || node.is::<IsNullExpr>()
                || node.is::<IsNotNullExpr>()
                || node.is::<InListExpr>()
        }
    }
}

/// The rows of the branch in which its condition is `wanted`, and not NULL.
fn rows_where(condition: &Branch, wanted: bool) -> BooleanBuffer {
    let Some(values) = condition.values.as_boolean_opt() else {
        return BooleanBuffer::new_unset(condition.rows.len());
    };
    let bits = if wanted {
        values.values().clone()
    } else {
        !values.values()
    };
    match values.nulls() {
        Some(nulls) => condition.rows_with(&(&bits & nulls.inner())),
        None => condition.rows_with(&bits),
    }
}

/// A chain of `AND` or of `OR`.
pub(super) fn connective(op: Operator, terms: &[&Physical]) -> Result<Evaluate> {
    let mut terms: Vec<_> = terms.iter().copied().map(Part::new).try_collect()?;
    terms.sort_by_key(|term| !term.is_cheap);
    let deciding = op == Operator::Or;
    Ok(Box::new(move |batch| {
        let mut open = BooleanBuffer::new_set(batch.num_rows());
        let mut unknown = None;
        for term in &terms {
            if open.count_set_bits() == 0 {
                break;
            }
            let term = match term.evaluate(batch, open.clone(), true) {
                // It may have failed in a row that an earlier term decides. DataFusion turns a
                // boolean CASE into such terms.
                Err(_) if open.count_set_bits() < open.len() => term.evaluate(batch, open, false),
                evaluated => evaluated,
            }?;
            if term.values.logical_null_count() > 0 {
                let nulls = &term.rows ^ &term.valid_rows();
                unknown = Some(unknown.map_or_else(|| nulls.clone(), |before| &before | &nulls));
            }
            open = &term.rows ^ &rows_where(&term, deciding);
        }
        let nulls = unknown.map(|unknown| NullBuffer::new(!&(&unknown & &open)));
        let values = if deciding { !&open } else { open };
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::new(
            values, nulls,
        ))))
    }))
}

enum Arm {
    When(Part, Part),
    /// `WHEN x IS NOT NULL THEN x`, which `coalesce` becomes.
    UnlessNull(Part),
    Else(Part),
}

pub(super) fn case(case: &CaseExpr) -> Result<Option<Evaluate>> {
    let (mut pairs, mut arms) = (case.when_then_expr().to_vec(), Vec::new());
    // `CASE true WHEN` only keeps the optimizer from taking it apart.
    let subject = case.expr().filter(|it| literal(it) != Some(&true.into()));
    let mut otherwise = case.else_expr();
    // A CASE in the ELSE, as nested `if` gives, only has further arms.
    while let Some(inner) = otherwise.and_then(|it| it.downcast_ref::<CaseExpr>())
        && subject.or(inner.expr()).is_none()
    {
        pairs.extend_from_slice(inner.when_then_expr());
        otherwise = inner.else_expr();
    }
    if subject.is_some()
        && (pairs.len() > FEW_CONSTANTS || pairs.iter().any(|it| literal(&it.0).is_none()))
    {
        return Ok(None);
    }
    for (when, then) in &pairs {
        let tested = when.downcast_ref().map(IsNotNullExpr::arg);
        arms.push(if subject.is_some() {
            let equal = BinaryExpr::new(
                Arc::new(Column::new("subject", 0)),
                Operator::Eq,
                Arc::clone(when),
            );
            Arm::When(Part::new(&(Arc::new(equal) as _))?, Part::new(then)?)
        } else if tested == Some(then) && !is_volatile(then) {
            Arm::UnlessNull(Part::new(then)?)
        } else {
            Arm::When(Part::new(when)?, Part::new(then)?)
        });
    }
    arms.extend(otherwise.map(Part::new).transpose()?.map(Arm::Else));
    let subject = subject.map(tree).transpose()?;
    let results = pairs.iter().map(|(_, then)| then).chain(otherwise);
    let results = results.cloned().collect_vec();
    Ok(Some(Box::new(move |batch| {
        let (rows, schema) = (batch.num_rows(), batch.schema_ref());
        let mut types = results.iter().map(|result| result.data_type(schema));
        let to = types.find(|found| !matches!(found, Ok(DataType::Null)));
        let to = to.unwrap_or(Ok(DataType::Null))?;
        let tested = match &subject {
            Some(it) => {
                &RecordBatch::try_from_iter([("subject", it.evaluate(batch)?.into_array(rows)?)])?
            }
            None => batch,
        };
        let mut branches = branches(&arms, tested, batch)?;
        for branch in branches
            .iter_mut()
            .filter(|it| *it.values.data_type() != to)
        {
            branch.values = convert::plain(&branch.values, &to, OnFailure::Error)?;
        }
        Ok(match &branches[..] {
            [] => new_null_array(&to, 0).into(),
            [only] if only.values.len() == rows => Arc::clone(&only.values).into(),
            _ => merge(branches, rows, &to)?.into(),
        })
    })))
}

/// The conditions read `tested`, and the results `batch`. No branch is without rows.
fn branches(arms: &[Arm], tested: &RecordBatch, batch: &RecordBatch) -> Result<Vec<Branch>> {
    let (mut open, mut branches) = (BooleanBuffer::new_set(batch.num_rows()), Vec::new());
    let is_empty = |rows: &BooleanBuffer| rows.count_set_bits() == 0;
    for arm in arms {
        if is_empty(&open) {
            break;
        }
        let branch = match arm {
            Arm::When(test, result) => {
                let rows = rows_where(&test.evaluate(tested, open.clone(), false)?, true);
                if is_empty(&rows) {
                    continue;
                }
                result.evaluate(batch, rows, false)?
            }
            Arm::UnlessNull(value) => value
                .evaluate(batch, open.clone(), false)?
                .without_nulls()?,
            Arm::Else(result) => result.evaluate(batch, open.clone(), false)?,
        };
        open = &open ^ &branch.rows;
        branches.extend((!is_empty(&branch.rows)).then_some(branch));
    }
    if !is_empty(&open) {
        let values = new_null_array(&DataType::Null, 1);
        branches.push(Branch { rows: open, values });
    }
    Ok(branches)
}
