//! Narrows a plan to the rows that have certain keys, by pushing the keys down to its scans.

use datafusion::common::{JoinType, NullEquality};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, TableScan};

use super::keys::Part;
use super::operators::rule;
use super::plans::with_inputs;
use super::{DeltaPlanner, Keys};
use crate::error::Result;
use crate::exec::{filter, has_subquery, join_null_safe, scans};
use crate::prune::supports_min_max;
use crate::scan::FileTable;
use crate::sql::lineage::replace_columns;

/// Some of a plan's rows, among them all that have the keys.
pub(super) struct Lookup {
    pub rows: LogicalPlan,
    /// Whether there are no others.
    pub is_exact: bool,
}

impl Lookup {
    pub fn superset(rows: LogicalPlan) -> Self {
        let is_exact = false;
        Self { rows, is_exact }
    }

    fn exactly(self, keys: &Keys, parts: Vec<Part>) -> Result<LogicalPlan> {
        match self.is_exact {
            true => Ok(self.rows),
            false => join_null_safe(keys.plan(), JoinType::RightSemi, self.rows, parts),
        }
    }
}

impl DeltaPlanner {
    /// The rows of `plan` in which `values` are one of `keys`. NULL is a value like any other.
    pub async fn rows_with(
        &self,
        plan: &LogicalPlan,
        keys: &Keys,
        values: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        self.lookup_exactly(plan, keys, keys.parts(values)).await
    }

    /// Some rows of `plan`, with all that could match one of `rows`. Each pair has a value of `rows` first.
    pub(super) async fn matchable(
        &self,
        plan: &LogicalPlan,
        rows: &LogicalPlan,
        equal: Vec<(Expr, Expr)>,
        nulls: NullEquality,
    ) -> Result<LogicalPlan> {
        match self.is_large(plan) {
            true => Ok(self.matches(plan, rows, equal, nulls).await?.0.rows),
            false => Ok(plan.clone()),
        }
    }

    /// Those rows of `plan` that agree with one of `rows` in the pairs that can be keys.
    pub(super) async fn matching(
        &self,
        plan: &LogicalPlan,
        rows: &LogicalPlan,
        equal: Vec<(Expr, Expr)>,
        nulls: NullEquality,
    ) -> Result<LogicalPlan> {
        match self.matches(plan, rows, equal, nulls).await? {
            (found, Some((keys, parts))) => found.exactly(&keys, parts),
            (found, None) => Ok(found.rows),
        }
    }

    async fn matches(
        &self,
        plan: &LogicalPlan,
        rows: &LogicalPlan,
        mut equal: Vec<(Expr, Expr)>,
        nulls: NullEquality,
    ) -> Result<(Lookup, Option<(Keys, Vec<Part>)>)> {
        equal.retain(|(own, value)| is_plain(plan, value) && !has_subquery(own));
        let (own, values): (Vec<_>, Vec<_>) = equal.into_iter().unzip();
        let Some(known) = conjunction(own.iter().map(|it| it.clone().is_not_null())) else {
            return Ok((Lookup::superset(plan.clone()), None));
        };
        let lack_nulls = nulls == NullEquality::NullEqualsNothing;
        let rows = match lack_nulls {
            true => filter(rows.clone(), known)?,
            false => rows.clone(),
        };
        let mut keys = self.keys(rows, &own).await?;
        keys.lack_nulls = lack_nulls;
        let parts = keys.parts(values);
        let found = self.lookup(plan, &keys, &parts).await?;
        Ok((found, Some((keys, parts))))
    }

    /// Whether reading it by keys could save more than finding those costs.
    pub(super) fn is_large(&self, plan: &LogicalPlan) -> bool {
        let tables = scans(plan).into_iter().filter_map(|it| file_table(&it));
        tables.map(|table| table.bytes()).sum::<u64>() > self.scale.small_bytes()
    }

    pub(super) async fn lookup_exactly(
        &self,
        plan: &LogicalPlan,
        keys: &Keys,
        parts: Vec<Part>,
    ) -> Result<LogicalPlan> {
        self.lookup(plan, keys, &parts).await?.exactly(keys, parts)
    }

    pub(super) async fn lookup(
        &self,
        plan: &LogicalPlan,
        keys: &Keys,
        parts: &[Part],
    ) -> Result<Lookup> {
        if parts.is_empty() {
            let (rows, is_exact) = (plan.clone(), true);
            return Ok(Lookup { rows, is_exact });
        }
        rule(plan).lookup(self, plan, keys, parts).await
    }

    /// The lookup of an operator that takes each row by itself, so that extra rows do no harm.
    pub(super) async fn lookup_rows(
        &self,
        plan: &LogicalPlan,
        keys: &Keys,
        parts: &[Part],
    ) -> Result<Lookup> {
        let (mut inputs, mut is_exact) = (Vec::new(), true);
        for input in plan.inputs() {
            let pushed = without_subqueries(pushed_down(plan, input, parts));
            let found = self.lookup(input, keys, &pushed).await?;
            is_exact &= found.is_exact && pushed.len() == parts.len();
            inputs.push(found.rows);
        }
        let rows = with_inputs(plan, inputs)?;
        Ok(Lookup { rows, is_exact })
    }

    /// The lookup of an operator that would give a wrong row for part of a group. Those of `parts`
    /// that select whole groups are `pushed` to its input.
    pub(super) async fn lookup_groups(
        &self,
        plan: &LogicalPlan,
        keys: &Keys,
        parts: &[Part],
        pushed: Vec<Part>,
    ) -> Result<Lookup> {
        let (input, pushed) = (plan.inputs()[0], without_subqueries(pushed));
        Ok(Lookup {
            is_exact: pushed.len() == parts.len(),
            rows: with_inputs(plan, [self.lookup_exactly(input, keys, pushed).await?])?,
        })
    }
}

/// Those of `parts`, which are over the columns of `plan`, that can be put in terms of its `input`.
pub(super) fn pushed_down(plan: &LogicalPlan, input: &LogicalPlan, parts: &[Part]) -> Vec<Part> {
    let of = |column: &_| {
        let at = plan.schema().maybe_index_of_column(column)?;
        Some(rule(plan).input_expr(input, at)?.unalias())
    };
    (parts.iter())
        .filter(|(_, value)| value.column_refs().into_iter().all(|it| of(it).is_some()))
        .map(|(key, value)| (key.clone(), replace_columns(value, of)))
        .collect()
}

/// A join's key cannot hold a subquery.
fn without_subqueries(mut parts: Vec<Part>) -> Vec<Part> {
    parts.retain(|(_, value)| !has_subquery(value));
    parts
}

/// Whether two values of `value` that are equal in a join are the same key to us.
pub(super) fn is_plain(plan: &LogicalPlan, value: &Expr) -> bool {
    value
        .get_type(plan.schema())
        .is_ok_and(|found| supports_min_max(&found))
        && !has_subquery(value)
}

pub(super) fn file_table(scan: &TableScan) -> Option<FileTable> {
    source_as_provider(&scan.source)
        .ok()?
        .downcast_ref()
        .cloned()
}
