//! Turns a join on `a.x = b.x or a.y = b.y` into hash joins, in place of a nested loop.
//!
//! Each row is repeated for each alternative, with that one's key. A pair of rows counts for the first
//! alternative that it meets. Whether a row has any match is asked of each alternative in turn.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, JoinType, Result, ScalarValue, UnnestOptions};
use datafusion::logical_expr::utils::{
    can_hash, disjunction, find_valid_equijoin_key_pair, split_binary, split_conjunction,
};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, Join, LogicalPlan, Operator, Sort, lit, when,
};
use datafusion::optimizer::OptimizerConfig;
use itertools::Itertools;

use super::exists_extreme::{by_test, is_existence};
use crate::sql::query::{is_nondeterministic, nodes};
use crate::sql::workarounds::null_keys::row_key;

/// Each alternative costs about as much as one hash join.
const MAX_ALTERNATIVES: usize = 8;

pub(super) fn hash_or_join(
    join: &Join,
    config: &dyn OptimizerConfig,
) -> Result<Option<LogicalPlan>> {
    let (left, right) = match join.join_type {
        JoinType::Right => (&*join.right, &*join.left),
        _ => (&*join.left, &*join.right),
    };
    let filter = join.filter.as_ref().filter(|_| join.on.is_empty());
    let Some(condition) = filter.and_then(|it| Condition::of(it, left, right, config)) else {
        return Ok(None);
    };
    let rows = match join.join_type {
        JoinType::Inner => condition.pairs(left.clone(), right, JoinType::Inner)?.0,
        // The others read the right side more than once.
        _ if may_vary(right)? => return Ok(None),
        JoinType::Left | JoinType::Right => condition.outer(left, right)?,
        JoinType::Full
            if !may_vary(left)?
                && let Some(mirrored) =
                    filter.and_then(|it| Condition::of(it, right, left, config)) =>
        {
            let (marked, matches) = mirrored.marked(right, left)?;
            let unmatched = nodes::filter(marked, matches.is_not_true())?;
            return padded_union([condition.outer(left, right)?, unmatched], join).map(Some);
        }
        _ if is_existence(join) => {
            let (marked, matches) = condition.marked(left, right)?;
            return by_test(join, marked, matches).map(Some);
        }
        _ => return Ok(None),
    };
    nodes::project(rows, join.schema.iter().map(Expr::from).collect()).map(Some)
}

/// Whether two runs of `plan` may give other rows.
fn may_vary(plan: &LogicalPlan) -> Result<bool> {
    let is_limit = |node: &LogicalPlan| {
        Ok(matches!(
            node,
            LogicalPlan::Limit(_) | LogicalPlan::Sort(Sort { fetch: Some(_), .. })
        ))
    };
    Ok(plan.exists(is_limit)? || is_nondeterministic(plan)?)
}

/// The rows of both `branches` with the columns of `join`. Those that a branch lacks are NULL.
fn padded_union(branches: [LogicalPlan; 2], join: &Join) -> Result<LogicalPlan> {
    let name = |at: usize| format!("#column{at}");
    let padded = |rows: LogicalPlan| {
        let columns = join.schema.iter().enumerate().map(|(at, column)| {
            let value = match rows.schema().has_column(&column.into()) {
                true => Expr::from(column),
                false => lit(ScalarValue::try_new_null(column.1.data_type())?),
            };
            Ok(value.alias(name(at)))
        });
        let columns = columns.collect::<Result<_>>()?;
        nodes::project(rows, columns)
    };
    let rows = nodes::union(branches.into_iter().map(padded).try_collect()?)?;
    let columns = join.schema.columns().into_iter().enumerate();
    let columns =
        columns.map(|(at, it)| nodes::column(&name(at)).alias_qualified(it.relation, it.name));
    nodes::project(rows, columns.collect())
}

/// A join's condition: all of the `rest`, and one of the `alternatives`.
struct Condition<'a> {
    alternatives: Vec<Alternative>,
    rest: Vec<Expr>,
    config: &'a dyn OptimizerConfig,
}

/// The equality of a left and a right key, and more terms.
struct Alternative {
    keys: [Expr; 2],
    rest: Vec<Expr>,
}

impl Alternative {
    fn of(test: &Expr, left: &LogicalPlan, right: &LogicalPlan) -> Option<Self> {
        let (ours, theirs) = (left.schema(), right.schema());
        let keys = |term: &Expr| {
            let Expr::BinaryExpr(BinaryExpr { left, op, right }) = term else {
                return None;
            };
            let (a, b) = find_valid_equijoin_key_pair(left, right, ours, theirs).ok()??;
            let own = a.get_type(ours).ok()?;
            let is_key = *op == Operator::Eq && can_hash(&own) && !own.is_nested();
            (is_key && own == b.get_type(theirs).ok()?).then_some([a, b])
        };
        let mut rest = split_conjunction(test).into_iter().cloned().collect_vec();
        let (at, keys) = (rest.iter().enumerate()).find_map(|(at, it)| Some((at, keys(it)?)))?;
        rest.remove(at);
        Some(Self { keys, rest })
    }

    fn test(&self) -> Expr {
        let [left, right] = self.keys.clone();
        self.rest.iter().cloned().fold(left.eq(right), Expr::and)
    }
}

impl<'a> Condition<'a> {
    fn of(
        filter: &Expr,
        left: &LogicalPlan,
        right: &LogicalPlan,
        config: &'a dyn OptimizerConfig,
    ) -> Option<Self> {
        let mut terms = split_conjunction(filter);
        let (at, alternatives) = terms.iter().enumerate().find_map(|(at, term)| {
            let tests = split_binary(term, Operator::Or);
            (2..=MAX_ALTERNATIVES)
                .contains(&tests.len())
                .then_some(())?;
            let each = tests.iter().map(|test| Alternative::of(test, left, right));
            Some((at, each.collect::<Option<_>>()?))
        })?;
        terms.remove(at);
        (!filter.is_volatile()).then(|| Self {
            alternatives,
            rest: terms.into_iter().cloned().collect(),
            config,
        })
    }

    /// The left outer join, with more columns.
    fn outer(&self, left: &LogicalPlan, right: &LogicalPlan) -> Result<LogicalPlan> {
        let (marked, matches) = self.marked(left, right)?;
        let (pairs, [ours, theirs]) = self.pairs(marked, right, JoinType::Left)?;
        let is_padded = ours.eq(lit(0_u8)).and(matches.is_not_true());
        nodes::filter(pairs, theirs.is_not_null().or(is_padded))
    }

    /// `left` with more columns, and the test over those of whether a row has a match.
    fn marked(&self, left: &LogicalPlan, right: &LogicalPlan) -> Result<(LogicalPlan, Expr)> {
        let (mut rows, mut marks) = (left.clone(), Vec::new());
        for alternative in &self.alternatives {
            let rest = alternative.rest.iter().chain(&self.rest).cloned().collect();
            let keys = alternative.keys.clone();
            let marked = keyed_join(rows, right.clone(), JoinType::LeftMark, keys, rest)?;
            let (mut columns, name) = (nodes::columns(&marked), self.name());
            let mark = columns.pop().map(|mark| mark.alias(&name));
            columns.extend(mark);
            rows = nodes::project(marked, columns)?;
            marks.push(nodes::column(&name));
        }
        Ok((rows, disjunction(marks).unwrap_or_default()))
    }

    /// The join of both sides' copies, and the column of each that numbers the alternatives.
    fn pairs(
        &self,
        left: LogicalPlan,
        right: &LogicalPlan,
        kind: JoinType,
    ) -> Result<(LogicalPlan, [Expr; 2])> {
        let (left, ours, our_key) = self.copies(left, 0)?;
        let (right, theirs, their_key) = self.copies(right.clone(), 1)?;
        let (mut has_key, mut is_first) = (Vec::new(), Vec::new());
        for (at, alternative) in self.alternatives.iter().enumerate() {
            let is_own = theirs.clone().eq(lit(at as u8));
            has_key.push((is_own.clone()).and(alternative.keys[1].clone().is_not_null()));
            let earlier = self.alternatives[..at].iter();
            let earlier = earlier.map(|it| it.test().is_not_true());
            let terms = alternative.rest.iter().cloned().chain(earlier);
            is_first.push(terms.fold(is_own, Expr::and));
        }
        // As bytes, NULL would match NULL.
        let right = nodes::filter(right, disjunction(has_key).unwrap_or_default())?;
        let terms = self.rest.iter().cloned().chain(disjunction(is_first));
        let pairs = keyed_join(left, right, kind, [our_key, their_key], terms.collect())?;
        Ok((pairs, [ours, theirs]))
    }

    /// The rows of the left or right `side` once for each alternative, with its number and its key.
    fn copies(&self, rows: LogicalPlan, side: usize) -> Result<(LogicalPlan, Expr, Expr)> {
        let numbers = (0..self.alternatives.len() as u8).map(ScalarValue::from);
        let numbers = ScalarValue::new_list_nullable(&numbers.collect_vec(), &DataType::UInt8);
        let name = self.name();
        let rows = nodes::extend(rows, vec![lit(ScalarValue::List(numbers)).alias(&name)])?;
        let lists = vec![Column::new_unqualified(&name)];
        let rows = nodes::unnest(rows, lists, UnnestOptions::new())?;
        let number = nodes::column(&name);
        let mut key = vec![number.clone()];
        for (at, alternative) in self.alternatives.iter().enumerate() {
            let is_own = number.clone().eq(lit(at as u8));
            key.push(when(is_own, alternative.keys[side].clone()).end()?);
        }
        Ok((rows, number, row_key().call(key)))
    }

    fn name(&self) -> String {
        self.config.alias_generator().next("#alternative")
    }
}

fn keyed_join(
    left: LogicalPlan,
    right: LogicalPlan,
    kind: JoinType,
    keys: [Expr; 2],
    terms: Vec<Expr>,
) -> Result<LogicalPlan> {
    let mut plan = nodes::join(left, right, kind, terms)?;
    if let LogicalPlan::Join(join) = &mut plan {
        join.on.push(keys.into());
    }
    Ok(plan)
}
