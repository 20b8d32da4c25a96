//! Turns a left join into an inner one if a later condition drops all its padded rows.
//!
//! DataFusion does that for a plain comparison in a `WHERE`, but not for the key of a later join.

use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use super::graph::{JoinGraph, Predicate};
use crate::sql::FunctionId;
use crate::sql::functions::kernel::Kernel;

/// Whether `expr` is sure to be NULL in a row where the columns that are `padded` are.
pub(super) fn is_null_with(expr: &Expr, padded: &dyn Fn(&Column) -> bool) -> bool {
    use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    let is_null = |operand: &Expr| is_null_with(operand, padded);
    match expr {
        Expr::Column(column) => padded(column),
        Expr::Alias(alias) => is_null(&alias.expr),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq) && (is_null(left) || is_null(right))
        }
        other => strict_operands(other).iter().any(is_null),
    }
}

/// The operands of `expr`, if it is a cast or a call that gives NULL where any of them is NULL.
pub(super) fn strict_operands(expr: &Expr) -> &[Expr] {
    match expr {
        Expr::Cast(cast) => std::slice::from_ref(&cast.expr),
        Expr::ScalarFunction(call)
            if Kernel::called_by(expr).is_some_and(|kernel| kernel.is_strict)
                || matches!(FunctionId::of(expr), FunctionId::Cast(_)) =>
        {
            &call.args
        }
        _ => &[],
    }
}

impl JoinGraph {
    /// From the last to the first, since the keys of a join that becomes inner may read an earlier one.
    pub(super) fn drop_needless_padding(&mut self) {
        for position in (0..self.relations.len()).rev() {
            let is_needless = self
                .dependence(1 << position)
                .is_some_and(|it| it.kind == JoinType::Left)
                && self.drops_padding_of(position);
            let Some(join) = self.relations[position].dependence.take_if(|_| is_needless) else {
                continue;
            };
            join.on.into_iter().for_each(|key| self.add_key(key));
            self.predicates
                .extend(join.filter.into_iter().map(|term| Predicate {
                    term,
                    key: None,
                    filter_of: Some(join.written),
                }));
        }
    }

    fn drops_padding_of(&self, position: usize) -> bool {
        let joins = self
            .relations
            .iter()
            .filter_map(|it| it.dependence.as_ref());
        let semi_joins = joins.filter(|join| join.kind == JoinType::LeftSemi);
        let mut never_null = (self.classes.iter().flatten())
            .chain(self.predicates.iter().map(|it| &it.term))
            .chain(semi_joins.flat_map(|join| join.on.iter().map(|[own, _]| own)));
        never_null.any(|term| {
            term.needs & 1 << position != 0
                && is_null_with(&term.expr, &|column| {
                    self.relation_of(column) == Some(position)
                })
        })
    }
}
