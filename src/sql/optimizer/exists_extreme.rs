//! Answers `exists (from b where b.at > a.at)` by `max(b.at)`, in place of a nested loop.

use datafusion::common::{DFSchema, JoinType, Result};
use datafusion::functions_aggregate::min_max::{max, min};
use datafusion::logical_expr::utils::{conjunction, disjunction, split_conjunction};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, Join, LogicalPlan, Operator, binary_expr,
};
use datafusion::optimizer::OptimizerConfig;

use crate::sql::functions::compare::has_several_forms;
use crate::sql::query::nodes;

pub(super) fn exists_by_extreme(
    join: &Join,
    config: &dyn OptimizerConfig,
) -> Result<Option<LogicalPlan>> {
    let filter = join.filter.as_ref().filter(|it| !it.is_volatile());
    let Some(filter) = filter.filter(|_| join.on.is_empty() && is_existence(join)) else {
        return Ok(None);
    };
    let (left, right) = (join.left.schema(), join.right.schema());
    let (mut terms, tied): (Vec<_>, Vec<_>) = (split_conjunction(filter).into_iter().cloned())
        .partition(|term| nodes::is_over(term, left));
    let Some((ours, op, theirs)) = comparison(&tied, left, right) else {
        return Ok(None);
    };
    let data_type = theirs.get_type(right)?;
    if has_several_forms(&data_type) || data_type.is_nested() || data_type.is_null() {
        return Ok(None);
    }
    let extremes = match op {
        Operator::Lt | Operator::LtEq => vec![max(theirs)],
        Operator::Gt | Operator::GtEq => vec![min(theirs)],
        Operator::NotEq => vec![min(theirs.clone()), max(theirs)],
        _ => return Ok(None),
    };
    let name = |call: Expr| call.alias(config.alias_generator().next("#extreme"));
    let calls = extremes.into_iter().map(name).collect();
    let row = nodes::aggregate(LogicalPlan::clone(&join.right), Vec::new(), calls)?;
    let tests = nodes::columns(&row).into_iter();
    terms.extend(disjunction(
        tests.map(|extreme| binary_expr(ours.clone(), op, extreme)),
    ));
    let rows = nodes::join(LogicalPlan::clone(&join.left), row, JoinType::Inner, vec![])?;
    let matches = conjunction(terms).unwrap_or_default();
    by_test(join, rows, matches).map(Some)
}

/// The one term of `terms` as `left op right`.
fn comparison(
    terms: &[Expr],
    ours: &DFSchema,
    theirs: &DFSchema,
) -> Option<(Expr, Operator, Expr)> {
    let [Expr::BinaryExpr(BinaryExpr { left, op, right })] = terms else {
        return None;
    };
    let ways = [(left, *op, right), (right, op.swap()?, left)].into_iter();
    let mut ways = ways.filter(|(a, _, b)| nodes::is_over(a, ours) && nodes::is_over(b, theirs));
    ways.next().map(|(a, op, b)| (*a.clone(), op, *b.clone()))
}

/// Whether it only asks if each left row has a match.
pub(super) fn is_existence(join: &Join) -> bool {
    use JoinType::{LeftAnti, LeftMark, LeftSemi};
    matches!(join.join_type, LeftSemi | LeftAnti | LeftMark) && !join.null_aware
}

/// The rows of such a `join`, from its left side's `rows`, in which `matches` is true if they have a match.
pub(super) fn by_test(join: &Join, rows: LogicalPlan, matches: Expr) -> Result<LogicalPlan> {
    let mut columns = nodes::columns(&join.left);
    let rows = match join.join_type {
        JoinType::LeftSemi => nodes::filter(rows, matches)?,
        JoinType::LeftAnti => nodes::filter(rows, matches.is_not_true())?,
        _ => {
            let (table, mark) = join.schema.qualified_field(columns.len());
            columns.push((matches.is_true()).alias_qualified(table.cloned(), mark.name()));
            rows
        }
    };
    nodes::project(rows, columns)
}
