//! The exact delta of a join. Each side's delta is computed once, so a chain of joins costs no more than its links.
//!
//! With `L` and `R` for the rows now, and `ΔL` and `ΔR` for their changes:
//!
//! ```text
//! inner                      ΔL ⋈ R + (L - ΔL) ⋈ ΔR
//! left, semi, anti, mark     A ⋈ R + (ΔL - A) ⋈ (R - ΔR)      where A is the rows of L with a key of ΔR
//! full                       that of a left join, and that of the right side's unmatched rows
//! ```

use datafusion::common::{JoinType, NullEquality};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, ident};
use itertools::Itertools;

use super::side::{Side, null_equality};
use crate::error::Result;
use crate::exec::numbered;
use crate::ivm::DeltaPlanner;
use crate::ivm::delta::{WEIGHT, Weighted};
use crate::ivm::node::Node;
use crate::ivm::plans::{all_positions, columns, named, null_like, project, stacked, with_inputs};

const OTHER_WEIGHT: &str = "__accrete_other_weight";

pub(super) async fn delta(
    planner: &DeltaPlanner,
    node: &Node<'_>,
    join: &Join,
) -> Result<Option<Weighted>> {
    let (left, right) = (&node.inputs[0], &node.inputs[1]);
    let changes = [
        planner.consolidated(left).await?,
        planner.consolidated(right).await?,
    ];
    let terms = match join.join_type {
        JoinType::Inner => inner(planner, node.plan, join, &changes).await?,
        JoinType::Full => full(planner, node.plan, join, &changes).await?,
        _ => one_sided(planner, node.plan, join, &changes).await?,
    };
    // Several terms hold pairs that never existed, on which an expression above might fail.
    match terms.len() {
        1 => Weighted::sum(terms),
        _ => planner.consolidate(Weighted::sum(terms)?).await,
    }
}

/// The pairs of values that rows of `side` and of the other must agree in to match.
fn equalities(join: &Join, side: Side) -> Vec<(Expr, Expr)> {
    match join.null_aware {
        true => Vec::new(),
        false => side.equalities(&join.on),
    }
}

/// The rows of the other side that the `changes` of `side` may match.
async fn matchable(
    planner: &DeltaPlanner,
    join: &Join,
    side: Side,
    changes: &Weighted,
) -> Result<LogicalPlan> {
    let (other, equal) = (side.other().of(join), equalities(join, side));
    (planner.matchable(other, &changes.rows, equal, null_equality(join))).await
}

/// The join `plan` between weighted `rows` on one `side`, and `others`. Those count once each,
/// unless they have a column [`OTHER_WEIGHT`].
fn joined(
    plan: &LogicalPlan,
    side: Side,
    rows: &Weighted,
    others: LogicalPlan,
) -> Result<Weighted> {
    let mut weight = rows.weight();
    if others
        .schema()
        .has_column_with_unqualified_name(OTHER_WEIGHT)
    {
        weight = weight * ident(OTHER_WEIGHT);
    }
    let pairs = with_inputs(plan, <[_; 2]>::from(side.turn((rows.rows.clone(), others))))?;
    let fields = pairs.schema().iter();
    let values = fields.filter(|it| ![WEIGHT, OTHER_WEIGHT].contains(&it.1.name().as_str()));
    let values = named(values.map(Expr::from).collect(), plan, &all_positions(plan));
    project(pairs, values.chain([weight.alias(WEIGHT)]).collect()).map(Weighted::from)
}

async fn inner(
    planner: &DeltaPlanner,
    plan: &LogicalPlan,
    join: &Join,
    [left, right]: &[Option<Weighted>; 2],
) -> Result<Vec<Weighted>> {
    tracing::debug!(rule = "inner join");
    let mut terms = Vec::new();
    if let Some(left) = left {
        let others = matchable(planner, join, Side::Left, left).await?;
        terms.push(joined(plan, Side::Left, left, others)?);
    }
    if let Some(right) = right {
        let mut others = matchable(planner, join, Side::Right, right).await?;
        if let Some(left) = left {
            let before = Weighted::all(others, 1)?.plus(left.negated()?)?;
            others = before.reweighted(before.weight(), OTHER_WEIGHT)?.rows;
        }
        terms.push(joined(plan, Side::Right, right, others)?);
    }
    Ok(terms)
}

/// A join in which each row of the result belongs to one row of its outer side.
async fn one_sided(
    planner: &DeltaPlanner,
    plan: &LogicalPlan,
    join: &Join,
    changes: &[Option<Weighted>; 2],
) -> Result<Vec<Weighted>> {
    use JoinType::{Left, LeftAnti, LeftMark, LeftSemi};
    tracing::debug!(rule = "one-sided join");
    let side = match join.join_type {
        Left | LeftSemi | LeftAnti | LeftMark => Side::Left,
        _ => Side::Right,
    };
    let (own, other) = match side.pick(changes) {
        (own, Some(other)) => (own, other),
        (Some(own), None) => {
            let others = matchable(planner, join, side, own).await?;
            return Ok(vec![joined(plan, side, own, others)?]);
        }
        (None, None) => return Ok(Vec::new()),
    };
    let (outer, inner) = (side.of(join), side.other().of(join));
    let equal = equalities(join, side.other());
    let reached = planner.matching(outer, &other.rows, equal.clone(), null_equality(join));
    let reached = planner.counted(reached.await?).await?;

    // The inner rows with the keys of either delta, as they are and as they were.
    let (of_inner, of_outer): (Vec<_>, Vec<_>) = equal.into_iter().unzip();
    let mut now = inner.clone();
    if !of_inner.is_empty() {
        let mut keys = vec![project(other.rows.clone(), numbered(of_inner.clone()))?];
        if let Some(own) = own {
            keys.push(project(own.rows.clone(), numbered(of_outer))?);
        }
        let keys = stacked(keys)?;
        let equal = columns(&keys, &all_positions(&keys))
            .into_iter()
            .zip(of_inner);
        let nulls = NullEquality::NullEqualsNull;
        now = planner
            .matching(inner, &keys, equal.collect(), nulls)
            .await?;
    }
    let now = planner.counted(now).await?;
    let before = planner.earlier(&now, other).await?;

    let mut earlier = reached.negated()?;
    if let Some(own) = own {
        earlier = earlier.plus(own.clone())?;
    }
    let now = joined(plan, side, &reached, now.unweighted()?)?;
    Ok(vec![now, joined(plan, side, &earlier, before)?])
}

async fn full(
    planner: &DeltaPlanner,
    plan: &LogicalPlan,
    join: &Join,
    changes: &[Option<Weighted>; 2],
) -> Result<Vec<Weighted>> {
    tracing::debug!(rule = "full join");
    let mut terms = Vec::new();
    for join_type in [JoinType::Left, JoinType::RightAnti] {
        let join = Join {
            join_type,
            ..join.clone()
        };
        let part = LogicalPlan::Join(join.clone()).recompute_schema()?;
        let lacking = plan.schema().fields().len() - part.schema().fields().len();
        for term in one_sided(planner, &part, &join, changes).await? {
            let mut values: Vec<_> = (0..lacking).map(|at| null_like(plan, at)).try_collect()?;
            values.extend(term.values());
            let values = named(values, plan, &all_positions(plan)).chain([term.weight()]);
            terms.push(project(term.rows, values.collect())?.into());
        }
    }
    Ok(terms)
}
