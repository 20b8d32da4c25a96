//! The two sides of a join, and what links them.

use std::sync::Arc;

use datafusion::common::{JoinConstraint, JoinType};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Join, LogicalPlan};
use itertools::Itertools;

use super::plans;
use super::tree::Node;
use crate::error::Result;
use crate::sql::FunctionId;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Left,
    Right,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Left, Self::Right];

    pub fn other(self) -> Self {
        match self {
            Self::Left => Self::Right,
            Self::Right => Self::Left,
        }
    }

    /// Left and right as this side and the other, or the other way round.
    pub fn turn<T>(self, (a, b): (T, T)) -> (T, T) {
        match self {
            Self::Left => (a, b),
            Self::Right => (b, a),
        }
    }

    /// This side and the other.
    pub fn pick<T>(self, sides: &[T]) -> (&T, &T) {
        self.turn((&sides[0], &sides[1]))
    }

    pub fn of(self, join: &Join) -> &LogicalPlan {
        self.turn((&join.left, &join.right)).0
    }

    /// The side from which the join's column `at` comes, and its position there. A mark has none.
    pub fn of_column(join: &Join, at: usize) -> Option<(Self, usize)> {
        use JoinType::*;
        let sides: &[Self] = match join.join_type {
            Inner | Left | Right | Full => &Self::BOTH,
            LeftSemi | LeftAnti | LeftMark => &[Self::Left],
            RightSemi | RightAnti | RightMark => &[Self::Right],
        };
        let columns = sides.iter().flat_map(|&side| {
            plans::all_positions(side.of(join))
                .into_iter()
                .map(move |at| (side, at))
        });
        columns.into_iter().nth(at)
    }

    /// Whether each row of the result belongs to one row of this side, and needs no other of them.
    pub fn stands_alone(self, join: &Join) -> bool {
        use JoinType::*;
        !join.null_aware
            && match self {
                Self::Left => matches!(
                    join.join_type,
                    Inner | Left | LeftSemi | LeftAnti | LeftMark
                ),
                Self::Right => matches!(
                    join.join_type,
                    Inner | Right | RightSemi | RightAnti | RightMark
                ),
            }
    }

    /// Whether its rows that have no match are kept, beside NULLs.
    pub fn is_padded_when_unmatched(self, join: &Join) -> bool {
        join.join_type == JoinType::Full
            || join.join_type == self.turn((JoinType::Left, JoinType::Right)).0
    }

    /// The pairs of this side's and the other's values that `on` wants equal.
    pub fn equalities(self, on: &[(Expr, Expr)]) -> Vec<(Expr, Expr)> {
        let pairs = on.iter().flat_map(|pair| match pair {
            // This is how SQL's planner has NULL match NULL.
            (Expr::ScalarFunction(a), Expr::ScalarFunction(b))
                if *FunctionId::of(&pair.0) == FunctionId::RowKey && a.func == b.func =>
            {
                a.args.iter().cloned().zip(b.args.iter().cloned()).collect()
            }
            _ => vec![pair.clone()],
        });
        pairs.map(|pair| self.turn(pair)).collect()
    }
}

/// Those of a join's conditions that can be told for changed rows. Every pair that matches meets them.
pub(super) struct Link {
    pub on: Vec<(Expr, Expr)>,
    filters: Vec<Expr>,
}

impl Link {
    /// `None` if too little is left of the conditions to find a row's matches by.
    pub fn new(join: &Join, sides: &[Node]) -> Option<Self> {
        let is_known = |expr: &Expr| sides.iter().all(|side| side.knows(expr));
        let filters = join.filter.iter().flat_map(split_conjunction).collect_vec();
        let link = Self {
            on: join
                .on
                .iter()
                .filter(|(a, b)| is_known(a) && is_known(b))
                .cloned()
                .collect(),
            filters: filters
                .iter()
                .copied()
                .filter(|it| is_known(it))
                .cloned()
                .collect(),
        };
        let is_whole =
            join.on.is_empty() && !filters.is_empty() && link.filters.len() == filters.len();
        (!link.on.is_empty() || is_whole).then_some(link)
    }

    /// The positions of the columns of `side` that it needs.
    pub fn columns_of(&self, side: &LogicalPlan) -> Vec<usize> {
        plans::positions(
            side,
            self.on
                .iter()
                .flat_map(|(a, b)| [a, b])
                .chain(&self.filters),
        )
    }

    pub fn pairs(
        &self,
        join: &Join,
        (left, right): (LogicalPlan, LogicalPlan),
    ) -> Result<LogicalPlan> {
        Ok(LogicalPlan::Join(Join::try_new(
            Arc::new(left),
            Arc::new(right),
            self.on.clone(),
            conjunction(self.filters.clone()),
            JoinType::Inner,
            JoinConstraint::On,
            join.null_equality,
            false,
        )?))
    }
}
