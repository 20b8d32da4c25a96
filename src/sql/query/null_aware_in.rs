//! Finds the rows for which `(a, b) IN (...)` is NULL, with hash joins and no nested loop.
//!
//! A comparison of two rows is NULL if either holds a NULL and they are equal in the other places.
//! Which places those are depends on the pair, but each side has few patterns of NULLs. So each row is
//! repeated for each pattern of the other side, with those places blanked, and the results are hashed.

use datafusion::common::Result;
use datafusion::logical_expr::utils::disjunction;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, when};
use itertools::Itertools;

use super::{NameGenerator, nodes};
use crate::sql::functions::Typed;
use crate::sql::functions::compare::equated;
use crate::sql::workarounds::{equal_values, null_keys};

/// `plan` with a last column that tells whether comparing `operands` with one of the `rows` gives NULL.
pub(super) fn mark(
    plan: LogicalPlan,
    operands: Vec<Typed>,
    rows: &LogicalPlan,
    names: &NameGenerator,
) -> Result<LogicalPlan> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for (operand, column) in operands.into_iter().zip(nodes::typed_columns(rows)) {
        let mut sides = equated(vec![operand, column])?;
        theirs.extend(sides.pop());
        ours.extend(sides.pop());
    }
    let width = ours.len();
    let left = select(plan.clone(), ours.clone(), names)?;
    let right = select(rows.clone(), theirs, names)?;

    let (suspects, our_key) = blanked(&left, &right, names)?;
    let mut kept = nodes::columns(&left);
    kept.push(null_keys::row_key().call(our_key));
    let suspects = equal_values::distinct(select(suspects, kept, names)?)?;

    let (partners, mut their_key) = blanked(&right, &left, names)?;
    their_key[width..].rotate_left(width);
    let their_key = vec![null_keys::row_key().call(their_key)];
    let partners = equal_values::distinct(select(partners, their_key, names)?)?;

    let mut values = nodes::columns(&suspects);
    let keys = values.split_off(width).into_iter();
    let keys = keys.zip(nodes::columns(&partners));
    let tests = keys.map(|(ours, theirs)| ours.eq(theirs)).collect();
    let unknown = nodes::join(suspects, partners, JoinType::LeftSemi, tests)?;
    let unknown = nodes::alias(nodes::project(unknown, values)?, &names.fresh("subquery"))?;
    let test = null_keys::not_distinct(ours, nodes::columns(&unknown));
    nodes::join(plan, unknown, JoinType::LeftMark, vec![test])
}

/// Each row of `side` beside each pattern of `other`, where either has a NULL. The key that it gives is
/// the blanked values, the row's own pattern, and the other.
fn blanked(
    side: &LogicalPlan,
    other: &LogicalPlan,
    names: &NameGenerator,
) -> Result<(LogicalPlan, Vec<Expr>)> {
    let pattern = |plan: &LogicalPlan| {
        let columns = nodes::columns(plan).into_iter();
        columns.map(Expr::is_null).collect_vec()
    };
    let patterns = equal_values::distinct(select(other.clone(), pattern(other), names)?)?;
    let blanks = nodes::columns(&patterns);
    let mut key = Vec::new();
    for (value, blank) in nodes::columns(side).into_iter().zip(&blanks) {
        key.push(when(!blank.clone(), value).end()?);
    }
    let flags = [pattern(side), blanks].concat();
    let has_null = Vec::from_iter(disjunction(flags.clone()));
    key.extend(flags);
    let pairs = nodes::join(patterns, side.clone(), JoinType::Inner, has_null)?;
    Ok((pairs, key))
}

fn select(plan: LogicalPlan, values: Vec<Expr>, names: &NameGenerator) -> Result<LogicalPlan> {
    let named = values.into_iter().map(|it| it.alias(names.fresh("key")));
    nodes::project(plan, named.collect())
}
