//! Plans `a left join b on a.k = b.k where b.k is null` as the anti join that it is.
//!
//! As an outer join it would list every matching pair, only for the filter to drop them all.

use std::sync::Arc;

use datafusion::common::{Column, JoinType, NullEquality, Result, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Projection, lit};

use crate::sql::query::nodes;

pub(super) fn outer_to_anti_join(plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    let LogicalPlan::Filter(filter) = plan else {
        return Ok(None);
    };
    let rows = unmatched_rows(&filter.input, &filter.predicate)?;
    rows.map(|rows| nodes::filter(rows, filter.predicate.clone()))
        .transpose()
}

/// The padded rows of `plan`, if it is an outer join whose other rows all fail `predicate`.
fn unmatched_rows(plan: &LogicalPlan, predicate: &Expr) -> Result<Option<LogicalPlan>> {
    let join = match plan {
        LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNothing => join,
        // The optimizer drops unused columns between the two.
        LogicalPlan::Projection(node) if node.expr.iter().all(|it| it.try_as_col().is_some()) => {
            let rows = unmatched_rows(&node.input, predicate)?;
            let rows = rows.map(|rows| Projection::try_new(node.expr.clone(), Arc::new(rows)));
            return Ok(rows.transpose()?.map(LogicalPlan::Projection));
        }
        _ => return Ok(None),
    };
    let (join_type, padded_keys): (_, Vec<_>) = match join.join_type {
        JoinType::Left => (JoinType::LeftAnti, join.on.iter().map(|it| &it.1).collect()),
        JoinType::Right => (
            JoinType::RightAnti,
            join.on.iter().map(|it| &it.0).collect(),
        ),
        _ => return Ok(None),
    };
    let rejects_matches =
        |term: &Expr| matches!(term, Expr::IsNull(value) if padded_keys.contains(&value.as_ref()));
    if !split_conjunction(predicate)
        .into_iter()
        .any(rejects_matches)
    {
        return Ok(None);
    }
    let anti = LogicalPlan::Join(Join {
        join_type,
        ..join.clone()
    });
    let anti = anti.recompute_schema()?;
    let columns = join.schema.iter().map(|(table, field)| {
        let column = Column::from((table, field));
        Ok(match anti.schema().has_column(&column) {
            true => Expr::Column(column),
            false => lit(ScalarValue::try_new_null(field.data_type())?)
                .alias_qualified(table.cloned(), field.name()),
        })
    });
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let rows = Projection::try_new_with_schema(columns, Arc::new(anti), join.schema.clone())?;
    Ok(Some(LogicalPlan::Projection(rows)))
}
