//! A tree of joins as a set of relations and the conditions between them, with no order.
//!
//! Inner joins and filters dissolve into conditions. So does the preserved side of a left, semi or
//! anti join, whose other side becomes a *dependent* relation: one that can be joined, by its own
//! condition, to any rows that have the columns for it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{
    Column, DFSchema, DFSchemaRef, JoinType, Result, internal_datafusion_err,
};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Projection};
use itertools::Itertools;

use super::fallible::may_fail;
use super::{Duplicates, Ordered, Orderer, is_null_safe};
use crate::exec::estimate::{ColumnEstimate, Estimate};

/// The qualifier of columns whose own names were taken.
const RENAMED: &str = "__accrete_joined";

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

pub(super) struct Relation {
    pub plan: Arc<LogicalPlan>,
    pub estimate: Estimate,
    pub dependence: Option<Dependence>,
}

/// How a dependent relation is joined, as the right side.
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
#[derive(Clone, PartialEq)]
pub(super) struct Term {
    pub expr: Expr,
    pub needs: Set,
    pub may_fail: bool,
}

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

#[derive(Default)]
pub(super) struct JoinGraph {
    pub relations: Vec<Relation>,
    /// Each is a list of expressions over single relations, all equal to one another.
    pub classes: Vec<Vec<Term>>,
    /// The other conditions, in the order in which the query applies them.
    pub predicates: Vec<Predicate>,
    /// The relations' columns that the tree gives.
    pub output: Vec<Column>,
    /// Each column's relation and position.
    columns: HashMap<Column, (usize, usize)>,
    names: HashSet<String>,
    joins: u32,
}

/// Whether `plan` is a join that can be reordered, or only filters and renames the rows of one.
pub(super) fn starts_at(mut plan: &LogicalPlan) -> bool {
    use JoinType::{Full, LeftMark, RightMark};
    loop {
        plan = match plan {
            LogicalPlan::Join(join) => {
                let keys = join.on.iter().flat_map(|(a, b)| [a, b]);
                return !(matches!(join.join_type, Full | LeftMark | RightMark)
                    || is_null_safe(join)
                    || join.null_aware
                    || keys.chain(&join.filter).any(Expr::is_volatile));
            }
            LogicalPlan::Filter(node) if !node.predicate.is_volatile() => &node.input,
            LogicalPlan::SubqueryAlias(node) => &node.input,
            LogicalPlan::Projection(node) if node.expr.iter().all(|it| copied(it).is_some()) => {
                &node.input
            }
            _ => return false,
        }
    }
}

fn copied(expr: &Expr) -> Option<&Column> {
    match expr {
        Expr::Alias(alias) if alias.metadata.is_none() => copied(&alias.expr),
        other => other.try_as_col(),
    }
}

/// A flattened subplan: its relations, and which of their columns each of its own is.
struct Part {
    set: Set,
    schema: DFSchemaRef,
    columns: Vec<Column>,
}

fn resolve(column: &Column, parts: &[&Part]) -> Result<Column> {
    let find =
        |part: &&Part| Some(part.columns[part.schema.maybe_index_of_column(column)?].clone());
    let found = parts.iter().find_map(find);
    found.ok_or_else(|| internal_datafusion_err!("no input of a join has the column {column}"))
}

impl JoinGraph {
    pub fn new(plan: LogicalPlan, orderer: &Orderer) -> Result<Self> {
        let mut graph = Self::default();
        graph.output = graph.flatten(plan, orderer)?.columns;
        graph.drop_needless_padding();
        Ok(graph)
    }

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

    pub fn type_of(&self, column: &Column) -> Option<&DataType> {
        let (relation, position) = *self.columns.get(column)?;
        Some(
            self.relations[relation]
                .plan
                .schema()
                .field(position)
                .data_type(),
        )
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

    #[recursive::recursive]
    fn flatten(&mut self, plan: LogicalPlan, orderer: &Orderer) -> Result<Part> {
        // What does not fit in a set is ordered on its own.
        if self.joins + 1 == Set::BITS || !starts_at(&plan) {
            return self.add_relation(orderer.order(plan, Duplicates::Matter)?);
        }
        let schema = plan.schema().clone();
        let mut below = |input| self.flatten(Arc::unwrap_or_clone(input), orderer);
        let part = match orderer.order_subqueries(plan)? {
            LogicalPlan::Join(join) => self.add_join(join, orderer)?,
            LogicalPlan::SubqueryAlias(node) => below(node.input)?,
            LogicalPlan::Filter(node) => {
                let input = below(node.input)?;
                self.add_filter(node.predicate, &[&input], None)?;
                input
            }
            LogicalPlan::Projection(node) => {
                let input = below(node.input)?;
                let columns = node.expr.iter().filter_map(copied);
                let columns = columns.map(|it| resolve(it, &[&input])).try_collect()?;
                Part { columns, ..input }
            }
            other => self.add_relation(orderer.order(other, Duplicates::Matter)?)?,
        };
        Ok(Part { schema, ..part })
    }

    fn add_relation(&mut self, relation: Ordered) -> Result<Part> {
        let Ordered {
            mut plan, estimate, ..
        } = relation;
        let (schema, position) = (plan.schema().clone(), self.relations.len());
        let mut columns = schema.columns();
        // Subqueries that are flattened together may use the same names.
        let is_taken = |column: &Column| match column.relation {
            None => self.names.contains(&column.name),
            Some(_) => {
                let bare = Column::new_unqualified(&column.name);
                self.columns.contains_key(column) || self.columns.contains_key(&bare)
            }
        };
        if columns.iter().any(is_taken) {
            let mut exprs = Vec::new();
            for (at, column) in columns.iter_mut().enumerate() {
                let name = format!("{}#{position}.{at}", column.name);
                let old = std::mem::replace(column, Column::new(Some(RENAMED), &name));
                exprs.push(Expr::Column(old).alias_qualified(Some(RENAMED), name));
            }
            plan = LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(plan))?);
        }
        for (at, column) in columns.iter().enumerate() {
            self.names.insert(column.name.clone());
            self.columns.insert(column.clone(), (position, at));
        }
        self.relations.push(Relation {
            plan: Arc::new(plan),
            estimate,
            dependence: None,
        });
        Ok(Part {
            set: 1 << position,
            schema,
            columns,
        })
    }

    fn add_join(&mut self, join: Join, orderer: &Orderer) -> Result<Part> {
        use JoinType::*;
        self.joins += 1;
        let (mut kind, mut on) = (join.join_type, join.on);
        let mut inputs = [join.left, join.right].map(Arc::unwrap_or_clone);
        let is_mirrored = matches!(kind, Right | RightSemi | RightAnti);
        if is_mirrored {
            inputs.reverse();
            (kind, on) = (kind.swap(), on.into_iter().map(|(a, b)| (b, a)).collect());
        }
        let [left, right] = inputs;
        let left = self.flatten(left, orderer)?;
        let right = match kind {
            Inner => self.flatten(right, orderer)?,
            Left => self.add_relation(orderer.order(right, Duplicates::Matter)?)?,
            _ => self.add_relation(orderer.order_set(right)?)?,
        };
        let (both, set) = ([&left, &right], left.set | right.set);
        let mut keys = Vec::new();
        for (a, b) in on {
            keys.push([self.term(a, &[&left])?, self.term(b, &[&right])?]);
        }
        if kind == Inner {
            keys.into_iter().for_each(|key| self.add_key(key));
            if let Some(filter) = join.filter {
                self.add_filter(filter, &both, Some(set))?;
            }
        } else {
            let terms = join.filter.into_iter().flat_map(split_conjunction_owned);
            let filter: Vec<_> = terms.map(|it| self.term(it, &both)).try_collect()?;
            let terms = keys.iter().map(|[key, _]| key).chain(&filter);
            let needs = terms.fold(0, |all, it| all | it.needs);
            self.relations[right.set.ilog2() as usize].dependence = Some(Dependence {
                kind,
                on: keys,
                filter,
                needs: needs & left.set,
                written: set,
            });
        }
        let columns = match kind {
            LeftSemi | LeftAnti => left.columns,
            _ if is_mirrored => [right.columns, left.columns].concat(),
            _ => [left.columns, right.columns].concat(),
        };
        Ok(Part {
            set,
            schema: join.schema,
            columns,
        })
    }

    /// `expr`, which is evaluated on the rows of `parts`, in terms of the relations' columns.
    fn term(&self, expr: Expr, parts: &[&Part]) -> Result<Term> {
        let schemas: Vec<&DFSchema> = parts.iter().map(|part| part.schema.as_ref()).collect();
        let (may_fail, mut needs) = (may_fail(&expr, &schemas), 0);
        let expr = expr.transform_down(|part| {
            let Expr::Column(column) = &part else {
                return Ok(Transformed::no(part));
            };
            let column = resolve(column, parts)?;
            needs |= self.relation_of(&column).map_or(0, |it| 1 << it);
            Ok(Transformed::new(
                column.into(),
                true,
                TreeNodeRecursion::Jump,
            ))
        })?;
        if may_fail || needs == 0 {
            needs = parts.iter().fold(0, |all, part| all | part.set);
        }
        Ok(Term {
            expr: expr.data,
            needs,
            may_fail,
        })
    }

    fn add_filter(&mut self, filter: Expr, parts: &[&Part], filter_of: Option<Set>) -> Result<()> {
        for expr in split_conjunction_owned(filter) {
            self.predicates.push(Predicate {
                term: self.term(expr, parts)?,
                key: None,
                filter_of,
            });
        }
        Ok(())
    }

    pub fn add_key(&mut self, key: [Term; 2]) {
        if !key.iter().all(|side| side.needs.is_power_of_two()) {
            let [a, b] = &key;
            let term = Term {
                expr: a.expr.clone().eq(b.expr.clone()),
                needs: a.needs | b.needs,
                may_fail: a.may_fail || b.may_fail,
            };
            self.predicates.push(Predicate {
                term,
                key: Some(key),
                filter_of: None,
            });
            return;
        }
        let is_linked = |class: &mut Vec<Term>| key.iter().any(|side| class.contains(side));
        let mut class = self.classes.extract_if(.., is_linked).concat();
        for side in key {
            if !class.contains(&side) {
                class.push(side);
            }
        }
        self.classes.push(class);
    }
}
