//! The two sides of a join, so that each rule is written once for both.

use datafusion::common::{JoinType, NullEquality};
use datafusion::logical_expr::{Expr, Join, LogicalPlan};

use crate::ivm::plans::all_positions;
use crate::sql::FunctionId;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::ivm) enum Side {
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
            all_positions(side.of(join))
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

/// Whether a NULL in any of the [equalities](Side::equalities) of `join` can match.
pub(super) fn null_equality(join: &Join) -> NullEquality {
    let is_encoded = |(key, _): &(Expr, Expr)| *FunctionId::of(key) == FunctionId::RowKey;
    match join.on.iter().any(is_encoded) {
        true => NullEquality::NullEqualsNull,
        false => join.null_equality,
    }
}
