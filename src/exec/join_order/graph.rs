//! A tree of joins as a set of relations and the conditions between them, with no order.
//!
//! Inner joins and filters dissolve into conditions. So does the preserved side of a left, semi or
//! anti join, whose other side becomes a *dependent* relation: one that can be joined, by its own
//! condition, to any rows that have the columns for it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::{Column, ExprSchema, JoinType, Result, internal_datafusion_err};
use datafusion::logical_expr::{Expr, LogicalPlan};
use itertools::Itertools;

use crate::exec::estimate::{ColumnEstimate, Estimate};

/// Relations, as the bits of their positions.
pub(super) type Set = u64;

pub(super) fn members(mut set: Set) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let first = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        first
    })
}

pub(super) fn covers(set: Set, part: Set) -> bool {
    part & !set == 0
}

#[derive(Debug)]
pub(super) struct Relation {
    pub plan: Arc<LogicalPlan>,
    pub estimate: Estimate,
    pub dependence: Option<Dependence>,
}

/// How a dependent relation is joined, as the right side.
#[derive(Debug)]
pub(super) struct Dependence {
    pub kind: JoinType,
    pub on: Vec<[Term; 2]>,
    pub filter: Vec<Term>,
    pub needs: Set,
    /// The relations that the join has in the query.
    pub written: Set,
}

/// An expression, with the relations that must be joined before it is evaluated.
///
/// Those are the ones that it reads or, if it may fail, all whose joins came before it in the query.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Term {
    pub expr: Expr,
    pub needs: Set,
    pub may_fail: bool,
}

#[derive(Debug)]
pub(super) struct Predicate {
    pub term: Term,
    /// The sides of an equality that can be a key.
    pub key: Option<[Term; 2]>,
    /// The relations of the join whose own filter it was in.
    pub filter_of: Option<Set>,
}

impl Predicate {
    /// Its operands in the order of the sides, if it is a key for the join of `a` and `b`.
    pub fn key_between(&self, a: Set, b: Set) -> Option<[&Term; 2]> {
        let [first, second] = self.key.as_ref()?;
        let mut orders = [[first, second], [second, first]].into_iter();
        orders.find(|[of_a, of_b]| covers(a, of_a.needs) && covers(b, of_b.needs))
    }
}

#[derive(Debug, Default)]
pub(super) struct JoinGraph {
    pub relations: Vec<Relation>,
    /// Each is a list of expressions over single relations, all equal to one another.
    pub classes: Vec<Vec<Term>>,
    /// The other conditions, in the order in which the query applies them.
    pub predicates: Vec<Predicate>,
    /// The values of the tree's columns.
    pub output: Vec<Term>,
    /// Each column's relation and position.
    pub columns: HashMap<Column, (usize, usize)>,
    /// Their names, without qualifiers.
    pub names: HashSet<String>,
    pub joins: u32,
}

impl JoinGraph {
    pub fn all(&self) -> Set {
        Set::MAX >> (Set::BITS as usize - self.relations.len())
    }

    pub fn relation_of(&self, column: &Column) -> Option<usize> {
        self.columns.get(column).map(|(relation, _)| *relation)
    }

    pub fn estimate_of(&self, column: &Column) -> Option<ColumnEstimate> {
        let (relation, position) = *self.columns.get(column)?;
        self.relations[relation]
            .estimate
            .columns
            .get(position)
            .copied()
    }

    /// Those of `columns` that the relations of `set` have, in their order.
    pub fn columns_in<'a>(&self, set: Set, columns: &HashSet<&'a Column>) -> Vec<&'a Column> {
        let placed = columns
            .iter()
            .filter_map(|&it| Some((self.columns.get(it)?, it)));
        let own = placed.filter(|((relation, _), _)| covers(set, 1 << relation));
        own.sorted().map(|(_, column)| column).collect()
    }

    /// How `set` is joined, if it is one dependent relation.
    pub fn dependence(&self, set: Set) -> Option<&Dependence> {
        let relation = set
            .is_power_of_two()
            .then(|| &self.relations[set.ilog2() as usize]);
        relation?.dependence.as_ref()
    }
}

impl ExprSchema for JoinGraph {
    fn field_from_column(&self, column: &Column) -> Result<&FieldRef> {
        let found = self.columns.get(column);
        let (relation, position) =
            found.ok_or_else(|| internal_datafusion_err!("no relation has {column}"))?;
        Ok(self.relations[*relation].plan.schema().field(*position))
    }
}
