//! Makes a graph of a tree of joins, and of the filters, aliases and projections between them.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchemaRef, JoinType, Result, internal_datafusion_err};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Projection};
use itertools::Itertools;

use super::graph::{Dependence, JoinGraph, Predicate, Relation, Set, Term};
use super::{Duplicates, Ordered, Orderer, is_null_safe};

/// The qualifier of columns whose own names were taken.
const RENAMED: &str = "__accrete_joined";
/// A computed column is copied into the expressions that read it. So only this many projections
/// that compute are flattened on top of one another, and only if their expressions are small.
const MOST_LAYERS: usize = 3;
const MOST_NODES: usize = 40;

/// Whether `plan` is a join that can be reordered, or only filters and renames the rows of one.
pub(super) fn starts_at(plan: &LogicalPlan) -> bool {
    leads_to_join(plan, 0)
}

/// The same, but up to `layers` projections may compute columns.
fn leads_to_join(mut plan: &LogicalPlan, mut layers: usize) -> bool {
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
            LogicalPlan::Projection(node) if !computes(node) => &node.input,
            LogicalPlan::Projection(node) if layers > 0 && node.expr.iter().all(can_be_copied) => {
                layers -= 1;
                &node.input
            }
            _ => return false,
        }
    }
}

fn computes(projection: &Projection) -> bool {
    projection.expr.iter().any(|it| copied(it).is_none())
}

fn copied(expr: &Expr) -> Option<&Column> {
    match expr {
        Expr::Alias(alias) if alias.metadata.is_none() => copied(&alias.expr),
        other => other.try_as_col(),
    }
}

fn can_be_copied(expr: &Expr) -> bool {
    let mut nodes = 0;
    let has_obstacle = expr.exists(|part| {
        nodes += 1;
        Ok(match part {
            // The optimizer has made such a column so that it is computed once.
            Expr::Alias(alias) => {
                alias.metadata.is_some() || alias.name.starts_with("__common_expr")
            }
            _ => part.is_volatile_node() || nodes > MOST_NODES,
        })
    });
    has_obstacle.is_ok_and(|found| !found)
}

/// A flattened subplan: its relations, and the value of each of its columns.
struct Part {
    set: Set,
    schema: DFSchemaRef,
    columns: Vec<Term>,
}

fn resolve<'a>(column: &Column, parts: &[&'a Part]) -> Result<&'a Term> {
    let find = |part: &&'a Part| part.columns.get(part.schema.maybe_index_of_column(column)?);
    let found = parts.iter().find_map(find);
    found.ok_or_else(|| internal_datafusion_err!("no input of a join has the column {column}"))
}

impl JoinGraph {
    pub fn new(plan: LogicalPlan, orderer: &Orderer) -> Result<Self> {
        let mut graph = Self::default();
        graph.output = graph.flatten(plan, orderer, MOST_LAYERS)?.columns;
        graph.drop_needless_padding();
        Ok(graph)
    }

    #[recursive::recursive]
    fn flatten(&mut self, plan: LogicalPlan, orderer: &Orderer, layers: usize) -> Result<Part> {
        // What does not fit in a set is ordered on its own.
        if self.joins + 1 == Set::BITS || !leads_to_join(&plan, layers) {
            return self.add_relation(orderer.order(plan, Duplicates::Matter)?);
        }
        let schema = plan.schema().clone();
        let layers =
            layers - usize::from(matches!(&plan, LogicalPlan::Projection(node) if computes(node)));
        let mut below = |input| self.flatten(Arc::unwrap_or_clone(input), orderer, layers);
        let part = match orderer.order_subqueries(plan)? {
            LogicalPlan::Join(join) => self.add_join(join, orderer, layers)?,
            LogicalPlan::SubqueryAlias(node) => below(node.input)?,
            LogicalPlan::Filter(node) => {
                let input = below(node.input)?;
                self.add_filter(node.predicate, &[&input], None)?;
                input
            }
            LogicalPlan::Projection(node) => {
                let input = below(node.input)?;
                let value = |expr: Expr| match copied(&expr) {
                    Some(column) => resolve(column, &[&input]).cloned(),
                    None => self.term(expr.unalias_nested().data, &[&input]),
                };
                let columns = node.expr.into_iter().map(value).try_collect()?;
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
        let value = |column: Column| Term {
            expr: column.into(),
            needs: 1 << position,
            may_fail: false,
        };
        Ok(Part {
            set: 1 << position,
            schema,
            columns: columns.into_iter().map(value).collect(),
        })
    }

    fn add_join(&mut self, join: Join, orderer: &Orderer, layers: usize) -> Result<Part> {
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
        let left = self.flatten(left, orderer, layers)?;
        let right = match kind {
            Inner => self.flatten(right, orderer, layers)?,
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
        let mut needs = 0;
        let expr = expr.transform_down(|part| {
            let Expr::Column(column) = &part else {
                return Ok(Transformed::no(part));
            };
            let value = resolve(column, parts)?;
            needs |= value.needs;
            Ok(Transformed::new(
                value.expr.clone(),
                true,
                TreeNodeRecursion::Jump,
            ))
        })?;
        let may_fail = self.may_fail(&expr.data);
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
