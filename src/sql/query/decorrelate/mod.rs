//! Decorrelates subqueries: rewrites one that uses outer columns into a join.
//!
//! The outer values that it uses are its **keys**. They are joined in at the subquery's leaves, and
//! carried up through each node: an aggregate groups by them too, a window or a limit partitions
//! by them. The result then joins the outer query on them. Where a filter says `inner = key`, the
//! inner column serves as the key, and the outer query need not be read twice.

mod push;
mod siblings;

use std::cell::Cell;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, Result, plan_err};
use datafusion::functions::core::coalesce;
use datafusion::logical_expr::{Aggregate, Expr, JoinType, LogicalPlan, Operator, lit};

use super::repeatable::{is_nondeterministic, repeatable};
use super::typed::substitute;
use super::{NameGenerator, Planner, nodes};
use crate::sql::errors::unsupported_err;
use crate::sql::functions::Typed;
use crate::sql::workarounds::{equal_values, null_keys};

/// A subquery that is ready to be joined to the outer query.
pub(super) struct Decorrelated {
    pub plan: LogicalPlan,
    /// These and the values may use the columns of both.
    pub conditions: Vec<Expr>,
    pub values: Vec<Typed>,
}

/// A plan whose columns include the keys, under these names.
type Keyed = (LogicalPlan, Vec<String>);

/// The keys, and the outer rows from which they come.
struct Domain<'a> {
    outer: &'a LogicalPlan,
    keys: Vec<Expr>,
    /// Whether the keys are all the outer columns and each outer row is joined in, repeats included.
    is_whole: bool,
    /// Whether the outer rows were joined in. If not, each key comes from an equality, and is never NULL.
    is_joined: Cell<bool>,
    names: &'a NameGenerator,
}

impl Planner<'_> {
    /// A column of an enclosing query that `plan` uses: one of `among`, or any.
    pub(super) fn outer_column(
        &self,
        plan: &LogicalPlan,
        among: Option<&DFSchema>,
    ) -> Result<Option<Column>> {
        if !self.correlated {
            return Ok(None);
        }
        outer_column(plan, among)
    }

    /// The subquery `rows`, for a join in which it matters only whether a row matches.
    pub(super) fn decorrelate(
        &self,
        outer: &LogicalPlan,
        rows: &LogicalPlan,
    ) -> Result<Decorrelated> {
        let (core, top) = peel(rows)?;
        let domain = self.domain(outer, core)?;
        let keyed = match domain.keys.is_empty() {
            true => (core.clone(), Vec::new()),
            false => domain.push(core)?,
        };
        domain.attach(keyed, core, top)
    }

    /// Joins a subquery that has one row whatever it reads, and gives its values.
    pub(super) fn join_one_row(
        &self,
        outer: &mut LogicalPlan,
        rows: &LogicalPlan,
    ) -> Result<Option<Vec<Typed>>> {
        let (core, mut top) = peel(rows)?;
        let domain = self.domain(outer, core)?;
        let (keyed, kind) = match core {
            _ if !top.conditions.is_empty() => return Ok(None),
            _ if nodes::is_one_row(core) => {
                return Ok(Some(domain.localized(top, &|_| None)?.values));
            }
            LogicalPlan::Aggregate(node) if node.group_expr.is_empty() => {
                if domain.keys.is_empty() {
                    ((core.clone(), Vec::new()), JoinType::Inner)
                } else {
                    let (columns, filled) = (nodes::columns(core), over_no_rows(node, core)?);
                    let fill =
                        |part: &Expr| Some(filled[columns.iter().position(|c| c == part)?].clone());
                    for value in &mut top.values {
                        value.expr = substitute(value.expr.clone(), &fill)?;
                    }
                    (domain.grouped(node)?, JoinType::Left)
                }
            }
            _ => return Ok(None),
        };
        let side = domain.attach(keyed, core, top)?;
        *outer = nodes::join(outer.clone(), side.plan, kind, side.conditions)?;
        Ok(Some(side.values))
    }

    /// Joins a `right` side that uses the columns of the `left`.
    pub(super) fn lateral_join(
        &self,
        left: LogicalPlan,
        right: LogicalPlan,
        kind: JoinType,
        mut tests: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        if matches!(kind, JoinType::Right | JoinType::Full) {
            return plan_err!("the right side of a RIGHT or FULL join cannot use the left side");
        }
        if kind == JoinType::Inner && is_row_wise(&right, left.schema())? {
            let keys = left.schema().iter().map(|column| {
                Expr::OuterReferenceColumn(Arc::clone(column.1), Column::from(column))
            });
            let domain = Domain {
                outer: &left,
                keys: keys.collect(),
                is_whole: true,
                is_joined: Cell::new(false),
                names: &self.names,
            };
            let (plan, names) = domain.push(&right)?;
            let ours = keys_in(&plan, &names)?
                .into_iter()
                .zip(left.schema().iter());
            let ours = ours.map(|(key, (qualifier, field))| {
                key.alias_qualified(qualifier.cloned(), field.name())
            });
            let joined = nodes::project(plan, ours.chain(nodes::columns(&right)).collect())?;
            return tests.into_iter().try_fold(joined, nodes::filter);
        }
        let left = repeatable(left)?;
        let domain = self.domain(&left, &right)?;
        let (plan, names) = domain.push(&right)?;
        tests.extend(domain.ties(keys_in(&plan, &names)?)?);
        nodes::join(left, plan, kind, tests)
    }

    fn domain<'d>(&'d self, outer: &'d LogicalPlan, inner: &LogicalPlan) -> Result<Domain<'d>> {
        let mut domain = Domain {
            outer,
            keys: Vec::new(),
            is_whole: false,
            is_joined: Cell::new(false),
            names: &self.names,
        };
        if self.correlated {
            inner.apply(|node| {
                node.apply_expressions(|expr| {
                    domain.find_keys(expr)?;
                    Ok(TreeNodeRecursion::Continue)
                })
            })?;
        }
        Ok(domain)
    }
}

impl Domain<'_> {
    /// A whole side of an equality is a key if it can be, so that the other side can replace it.
    fn find_keys(&mut self, expr: &Expr) -> Result<()> {
        expr.apply_children(|part| {
            let is_side = matches!(expr, Expr::BinaryExpr(it) if it.op == Operator::Eq);
            match is_side && self.is_outer(part)? {
                true => self.add_key(part),
                false => self.find_keys(part)?,
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        if matches!(expr, Expr::OuterReferenceColumn(..)) && self.is_outer(expr)? {
            self.add_key(expr);
        }
        Ok(())
    }

    fn add_key(&mut self, key: &Expr) {
        if self.key(key).is_none() {
            self.keys.push(key.clone());
        }
    }

    /// Whether `expr` uses outer columns and no others.
    fn is_outer(&self, expr: &Expr) -> Result<bool> {
        let is_foreign = |part: &Expr| match part {
            Expr::OuterReferenceColumn(_, column) => Ok(!self.outer.schema().has_column(column)),
            _ => Ok(matches!(part, Expr::Column(_) | Expr::LambdaVariable(_))),
        };
        Ok(expr.contains_outer() && !expr.is_volatile() && !expr.exists(is_foreign)?)
    }

    fn key(&self, expr: &Expr) -> Option<usize> {
        self.keys.iter().position(|key| match (key, expr) {
            (Expr::OuterReferenceColumn(_, a), Expr::OuterReferenceColumn(_, b)) => a == b,
            _ => key == expr,
        })
    }

    /// `expr` as the outer query sees it.
    fn local(&self, expr: Expr, inner: &dyn Fn(&Expr) -> Option<Expr>) -> Result<Expr> {
        substitute(expr, &|part| match part {
            Expr::OuterReferenceColumn(_, column) if self.outer.schema().has_column(column) => {
                Some(Expr::Column(column.clone()))
            }
            _ => inner(part),
        })
    }

    fn localized(
        &self,
        mut top: Decorrelated,
        inner: &dyn Fn(&Expr) -> Option<Expr>,
    ) -> Result<Decorrelated> {
        let values = top.values.iter_mut().map(|value| &mut value.expr);
        for expr in values.chain(&mut top.conditions) {
            *expr = self.local(std::mem::take(expr), inner)?;
        }
        Ok(top)
    }

    fn outer_keys(&self) -> Result<Vec<Expr>> {
        let keys = self.keys.iter().cloned();
        keys.map(|key| self.local(key, &|_| None)).collect()
    }

    /// The conditions on which the outer query joins a subquery that has the `keys`. Plain equalities
    /// let the optimizer move filters and joins across.
    fn ties(&self, keys: Vec<Expr>) -> Result<Vec<Expr>> {
        let outer = self.outer_keys()?;
        Ok(match self.is_joined.get() {
            true => vec![null_keys::not_distinct(outer, keys)],
            false => outer.into_iter().zip(keys).map(|(a, b)| a.eq(b)).collect(),
        })
    }

    fn fresh_names(&self) -> Vec<String> {
        self.keys
            .iter()
            .map(|_| self.names.fresh("outer"))
            .collect()
    }

    /// The keys' values in the outer rows.
    fn values(&self) -> Result<Keyed> {
        self.is_joined.set(true);
        let names = self.fresh_names();
        let keys = self.outer_keys()?.into_iter().zip(&names);
        let keys = keys.map(|(key, name)| key.alias(name)).collect();
        let plan = nodes::project(self.outer.clone(), keys)?;
        if self.is_whole {
            return Ok((plan, names));
        }
        if is_nondeterministic(&plan)? {
            return unsupported_err!(
                "a subquery that is tied by more than equalities is not supported over rows \
                 that depend on random() or uuid(); store those rows as a table"
            );
        }
        Ok((equal_values::distinct(plan)?, names))
    }

    /// Gives the keyed `core` names that the outer query lacks, and rewrites `top` to use them.
    fn attach(
        &self,
        (plan, names): Keyed,
        core: &LogicalPlan,
        top: Decorrelated,
    ) -> Result<Decorrelated> {
        let own = nodes::columns(core);
        let mut exprs = [own.clone(), keys_in(&plan, &names)?].concat();
        if exprs.is_empty() {
            exprs.push(lit(true));
        }
        let exprs = exprs
            .into_iter()
            .map(|expr| expr.alias(self.names.fresh("inner")));
        let plan = nodes::project(plan, exprs.collect())?;
        let plan = nodes::alias(plan, &self.names.fresh("subquery"))?;
        let mut renamed = nodes::columns(&plan);
        let rename = |part: &Expr| Some(renamed[own.iter().position(|own| own == part)?].clone());
        let mut side = self.localized(top, &rename)?;
        if !names.is_empty() {
            let keys = renamed.split_off(own.len());
            side.conditions.extend(self.ties(keys)?);
        }
        side.plan = plan;
        Ok(side)
    }
}

fn outer_column(plan: &LogicalPlan, among: Option<&DFSchema>) -> Result<Option<Column>> {
    let mut found = None;
    let mut visit = |part: &Expr| match part {
        Expr::OuterReferenceColumn(_, column) if among.is_none_or(|all| all.has_column(column)) => {
            found = Some(column.clone());
            Ok(TreeNodeRecursion::Stop)
        }
        _ => Ok(TreeNodeRecursion::Continue),
    };
    plan.apply(|node| node.apply_expressions(|expr| expr.apply(&mut visit)))?;
    Ok(found)
}

fn keys_in(plan: &LogicalPlan, names: &[String]) -> Result<Vec<Expr>> {
    let column = |name: &String| plan.schema().qualified_field_with_unqualified_name(name);
    names
        .iter()
        .map(|name| column(name).map(Expr::from))
        .collect()
}

/// Takes the projections and filters off the top of `plan`. They can be part of a join as they are.
fn peel(mut plan: &LogicalPlan) -> Result<(&LogicalPlan, Decorrelated)> {
    let mut top = Decorrelated {
        plan: nodes::one_row(),
        conditions: Vec::new(),
        values: nodes::typed_columns(plan),
    };
    loop {
        plan = match plan {
            LogicalPlan::Filter(node) if !node.predicate.is_volatile() => {
                top.conditions.push(node.predicate.clone());
                &node.input
            }
            LogicalPlan::Projection(node) if !node.expr.iter().any(Expr::is_volatile) => {
                let definition = |part: &Expr| {
                    let index = node.schema.maybe_index_of_column(part.try_as_col()?)?;
                    Some(node.expr[index].clone().unalias())
                };
                let values = top.values.iter_mut().map(|value| &mut value.expr);
                for expr in values.chain(&mut top.conditions) {
                    *expr = substitute(std::mem::take(expr), &definition)?;
                }
                &node.input
            }
            _ => return Ok((plan, top)),
        };
    }
}

/// The columns of an aggregate with no keys, with a count's zero where a join found no group.
fn over_no_rows(node: &Aggregate, plan: &LogicalPlan) -> Result<Vec<Expr>> {
    let columns = nodes::typed_columns(plan).into_iter().zip(&node.aggr_expr);
    let filled = columns.map(|(column, call)| {
        let Expr::AggregateFunction(call) = call.clone().unalias() else {
            return Ok(column.expr);
        };
        Ok(match call.func.default_value(&column.data_type)? {
            default if default.is_null() => column.expr,
            default => coalesce().call(vec![column.expr, lit(default)]),
        })
    });
    filled.collect()
}

/// Whether `plan` treats each row alone, so that it can take the outer rows as they are.
fn is_row_wise(plan: &LogicalPlan, outer: &DFSchema) -> Result<bool> {
    use LogicalPlan::{Filter, Projection, SubqueryAlias, Unnest};
    match (plan, &plan.inputs()[..]) {
        (Filter(_) | Projection(_) | SubqueryAlias(_) | Unnest(_), [input]) => {
            is_row_wise(input, outer)
        }
        _ => Ok(outer_column(plan, Some(outer))?.is_none()),
    }
}
