//! Pushes the join with the outer query's keys down through each kind of node.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Distinct, Expr, FetchType, Join, JoinType, Limit, LogicalPlan, Operator,
    SkipType, lit,
};
use itertools::Itertools;

use super::{Domain, Keyed, keys_in, outer_column, over_no_rows};
use crate::sql::errors::unsupported_err;
use crate::sql::query::nodes;
use crate::sql::query::typed::substitute;
use crate::sql::workarounds::null_keys;

impl Domain<'_> {
    /// `exprs` with the columns `keys` in the place of outer values.
    fn with_keys(&self, exprs: &[Expr], keys: &[Expr]) -> Result<Vec<Expr>> {
        let key = |part: &Expr| Some(keys[self.key(part)?].clone());
        let exprs = exprs.iter().cloned();
        exprs.map(|expr| substitute(expr, &key)).collect()
    }

    fn is_used_by(&self, plan: &LogicalPlan) -> Result<bool> {
        Ok(outer_column(plan, Some(self.outer.schema()))?.is_some())
    }

    /// The rows of `plan` for each value of the keys.
    pub(super) fn push(&self, plan: &LogicalPlan) -> Result<Keyed> {
        if !self.is_used_by(plan)? {
            let (values, names) = self.values()?;
            if nodes::is_one_row(plan) {
                return Ok((values, names));
            }
            return Ok((
                nodes::join(plan.clone(), values, JoinType::Inner, Vec::new())?,
                names,
            ));
        }
        let (input, names) = match plan {
            LogicalPlan::Aggregate(node) => return self.push_aggregate(node, plan),
            LogicalPlan::Join(node) => return self.push_join(node),
            LogicalPlan::Union(node) => return self.push_union(&node.inputs),
            LogicalPlan::Limit(node) => return self.push_limit(node),
            LogicalPlan::Filter(node) => match self.inner_keys(&node.predicate, &node.input)? {
                Some(keyed) => keyed,
                None => self.push(&node.input)?,
            },
            _ => match plan.inputs()[..] {
                [input] => self.push(input)?,
                _ => return unsupported("a recursive CTE"),
            },
        };
        let keys = keys_in(&input, &names)?;
        let plan = match plan {
            LogicalPlan::Filter(node) => {
                let mut tests = self.with_keys(std::slice::from_ref(&node.predicate), &keys)?;
                nodes::filter(input, tests.remove(0))?
            }
            LogicalPlan::Projection(node) => {
                nodes::project(input, [self.with_keys(&node.expr, &keys)?, keys].concat())?
            }
            LogicalPlan::Window(node) => {
                let mut calls = self.with_keys(&node.window_expr, &keys)?;
                for call in &mut calls {
                    if let Expr::Alias(alias) = call
                        && let Expr::WindowFunction(call) = &mut *alias.expr
                    {
                        call.params.partition_by.extend_from_slice(&keys);
                    }
                }
                nodes::window(input, calls)?
            }
            LogicalPlan::SubqueryAlias(node) => nodes::alias(input, node.alias.table())?,
            LogicalPlan::Unnest(node) => {
                nodes::unnest(input, node.exec_columns.clone(), node.options.clone())?
            }
            LogicalPlan::Distinct(Distinct::All(_)) => {
                let columns = nodes::columns(&input);
                nodes::aggregate(input, columns, Vec::new())?
            }
            LogicalPlan::Sort(_) => input,
            other => return unsupported(&other.display().to_string()),
        };
        Ok((plan, names))
    }

    /// `input` with keys of its own, if `test` equates each key with one of its expressions.
    fn inner_keys(&self, test: &Expr, input: &LogicalPlan) -> Result<Option<Keyed>> {
        if self.is_whole || self.is_used_by(input)? {
            return Ok(None);
        }
        let mut equals = vec![None; self.keys.len()];
        for term in split_conjunction(test) {
            let Expr::BinaryExpr(BinaryExpr {
                left,
                op: Operator::Eq,
                right,
            }) = term
            else {
                continue;
            };
            for (key, inner) in [(left, right), (right, left)] {
                if let Some(key) = self.key(key).filter(|_| !inner.contains_outer()) {
                    equals[key] = Some((**inner).clone());
                }
            }
        }
        let names = self.fresh_names();
        let keys = equals.into_iter().zip(&names);
        match keys.map(|(inner, name)| Some(inner?.alias(name))).collect() {
            Some(keys) => Ok(Some((nodes::extend(input.clone(), keys)?, names))),
            None => Ok(None),
        }
    }

    /// The aggregate for each value of the keys that has rows.
    pub(super) fn grouped(&self, node: &Aggregate) -> Result<Keyed> {
        if matches!(node.group_expr[..], [Expr::GroupingSet(_)]) {
            return unsupported("grouping sets");
        }
        let (input, names) = self.push(&node.input)?;
        let keys = keys_in(&input, &names)?;
        let fields = node.schema.fields().iter().skip(node.group_expr.len());
        let calls = self
            .with_keys(&node.aggr_expr, &keys)?
            .into_iter()
            .zip(fields);
        let calls = calls.map(|(call, field)| call.unalias().alias(field.name()));
        let groups = [self.with_keys(&node.group_expr, &keys)?, keys].concat();
        Ok((nodes::aggregate(input, groups, calls.collect())?, names))
    }

    fn push_aggregate(&self, node: &Aggregate, plan: &LogicalPlan) -> Result<Keyed> {
        let (groups, found) = self.grouped(node)?;
        if !node.group_expr.is_empty() {
            return Ok((groups, found));
        }
        // With no GROUP BY, a key that has no rows still has a result.
        let (values, names) = self.values()?;
        let keys = nodes::columns(&values);
        let test = null_keys::not_distinct(keys.clone(), keys_in(&groups, &found)?);
        let joined = nodes::join(values, groups, JoinType::Left, vec![test])?;
        let filled = over_no_rows(node, plan)?
            .into_iter()
            .zip(nodes::names(plan));
        let filled = filled.map(|(value, name)| nodes::named(value, &name));
        Ok((nodes::project(joined, filled.chain(keys).collect())?, names))
    }

    fn push_join(&self, node: &Join) -> Result<Keyed> {
        let (mut left, mut right) = ((*node.left).clone(), (*node.right).clone());
        let mut tests = Vec::new();
        let names;
        if matches!(node.join_type, JoinType::Right | JoinType::Full) {
            return unsupported("a RIGHT or FULL join");
        } else if !self.is_used_by(&right)? {
            (left, names) = self.push(&left)?;
        } else if node.join_type == JoinType::Inner && !self.is_used_by(&left)? {
            (right, names) = self.push(&right)?;
        } else {
            let theirs;
            (left, names) = self.push(&left)?;
            (right, theirs) = self.push(&right)?;
            tests.push(null_keys::not_distinct(
                keys_in(&left, &names)?,
                keys_in(&right, &theirs)?,
            ));
        }
        let keys = keys_in(&left, &names).or_else(|_| keys_in(&right, &names))?;
        tests.extend(self.with_keys(node.filter.as_slice(), &keys)?);
        Ok((nodes::join(left, right, node.join_type, tests)?, names))
    }

    fn push_union(&self, branches: &[Arc<LogicalPlan>]) -> Result<Keyed> {
        let names = self.fresh_names();
        let branches = branches.iter().map(|branch| {
            let (plan, own) = self.push(branch)?;
            let keys = keys_in(&plan, &own)?.into_iter().zip(&names);
            let keys = keys.map(|(key, name)| key.alias(name));
            nodes::project(
                plan,
                nodes::columns(branch).into_iter().chain(keys).collect(),
            )
        });
        Ok((nodes::union(branches.try_collect()?)?, names))
    }

    fn push_limit(&self, node: &Limit) -> Result<Keyed> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (node.get_skip_type()?, node.get_fetch_type()?)
        else {
            return unsupported("a computed LIMIT");
        };
        let order = match &*node.input {
            LogicalPlan::Sort(sort) => sort.expr.clone(),
            _ => Vec::new(),
        };
        let (input, names) = self.push(&node.input)?;
        let (columns, keys) = (nodes::columns(&input), keys_in(&input, &names)?);
        let name = self.names.fresh("rank");
        let (rank, last) = (
            nodes::column(&name),
            skip.saturating_add(fetch.unwrap_or(usize::MAX)),
        );
        let test = (rank.clone().gt(lit(skip as u64))).and(rank.lt_eq(lit(last as u64)));
        let kept = nodes::filter(nodes::number_rows(input, keys, order, &name)?, test)?;
        Ok((nodes::project(kept, columns)?, names))
    }
}

fn unsupported<T>(form: &str) -> Result<T> {
    unsupported_err!("{form} is not supported in a subquery that uses outer columns; write a join")
}
