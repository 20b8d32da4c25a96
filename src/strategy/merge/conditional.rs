//! A merge that has clauses: sorts the rows into matched and unmatched ones, for those to act on.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Fields, Schema};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, JoinType, TableReference};
use datafusion::logical_expr::{EmptyRelation, Expr, LogicalPlan, LogicalPlanBuilder};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::effects::{Effects, plan_clauses};
use super::{Merge, MergeClause, UpdateColumns, repeat};
use crate::delta::find_field;
use crate::error::{Error, Result};
use crate::exec::{Planner, conform, join_null_safe, select};
use crate::scan::{FILE, ROW};
use crate::sql::statement::{Clause, When};
use crate::strategy::key::column_of;
use crate::strategy::matches::{Matcher, Pairing, keep_columns};
use crate::strategy::{Change, DEST, Increment, SOURCE};

impl Merge {
    fn has_clause(&self, when: When) -> bool {
        self.clauses.iter().any(|(other, _)| *other == when)
    }

    /// Refuses on a first build what would fail, or be ignored, on the next run.
    pub(super) fn check_clauses(&self) -> Result<()> {
        let limits_updates = self.update != UpdateColumns::All || self.update_condition.is_some();
        if limits_updates && self.has_clause(When::Matched) {
            return Err(Error::Config(
                "when_matched would override the merge's update columns and update condition; say those in the clause".into(),
            ));
        }
        if self.keep_latest_by.is_some() && !self.clauses.is_empty() {
            return Err(Error::Config(
                "keep_latest_by cannot go with merge clauses; have the model select the latest row of each key".into(),
            ));
        }
        let mut clauses = self.clauses.iter().enumerate();
        clauses.try_for_each(|(position, (when, it))| it.check(*when, &self.clauses[..position]))
    }

    /// Its clauses, with the default ones where it has none.
    fn resolve_clauses(&self, increment: &Increment, source: &[String]) -> Result<Vec<Clause>> {
        let mut update = MergeClause::update_columns(self.update.clone());
        if let Some(condition) = &self.update_condition {
            update = update.condition(condition);
        }
        let defaults = [
            (When::Matched, update),
            (When::NotMatched, MergeClause::insert_all()),
        ];
        let defaults = defaults.iter().filter(|(when, _)| !self.has_clause(*when));
        (self.clauses.iter().chain(defaults))
            .map(|(when, clause)| clause.resolve(*when, increment, source))
            .collect()
    }

    pub(super) fn apply_clauses<'a>(
        &'a self,
        increment: &'a Increment,
    ) -> BoxFuture<'a, Result<Change>> {
        Box::pin(async move {
            self.check_clauses()?;
            let (batch, names) = batch_with_all_columns(increment)?;
            let clauses = self.resolve_clauses(increment, &names)?;
            let batch = increment.planner().evaluate(batch).await?;
            let planner = &increment.planner().with_batch(&batch);
            // Clauses see the columns that the model selects, and not the NULLs that stand for the others.
            let source = names.iter().map(|it| column_of(SOURCE, it)).collect_vec();
            let schema = increment.schema().clone();
            let mut effects = Effects::new(planner.clone(), increment.name.to_string(), schema);
            let (mut new, mut absent) = (batch.plan(), increment.stored()?);

            if let Some(key) = self.key() {
                let columns = increment.batch.schema();
                let matcher = Matcher::new(planner, key, Pairing::Rows, columns).await?;
                let key = &matcher.key;
                if !self.is_dry_run
                    && let Some(repeat) = repeat(self, planner, key, batch.plan()).await?
                {
                    return Err(repeat);
                }
                let both = (absent.schema()).join(keep_columns(batch.plan(), &source)?.schema())?;
                let used = (columns_used(planner, &clauses, both).await).map_err(in_clause)?;
                let address = vec![column_of(DEST, FILE), column_of(DEST, ROW)];
                let is_stored = |it: &&Expr| {
                    it.try_as_col()
                        .is_some_and(|it| it.relation == Some(DEST.into()))
                };
                let wanted = used.iter().filter(is_stored).cloned().collect_vec();
                let matched = matcher.find(increment, &batch, &wanted).await?.plan();
                let matched =
                    keep_columns(matched, &[wanted, key.of(DEST), address.clone()].concat())?;

                let pairs = key.join(
                    (matched.clone(), DEST),
                    JoinType::Inner,
                    (new.clone(), SOURCE),
                )?;
                let pairs = keep_columns(pairs, &[used, address.clone()].concat())?;
                let pairs = planner.evaluate(pairs).await?.plan();
                (effects.merge(&clauses, When::Matched, pairs).await).map_err(in_clause)?;

                new = key.join((new, SOURCE), JoinType::LeftAnti, (matched.clone(), DEST))?;
                let matched = select(matched, address.clone())?.build()?;
                let on = matched.schema().columns().into_iter().map(Expr::Column);
                let on = on.zip(address).collect();
                absent = join_null_safe(matched, JoinType::RightAnti, absent, on)?;
            }
            let new = keep_columns(new, &source)?;
            (effects.merge(&clauses, When::NotMatched, new).await).map_err(in_clause)?;
            let by_source = effects.merge(&clauses, When::NotMatchedBySource, absent);
            by_source.await.map_err(in_clause)?;
            effects.into_change()
        })
    }
}

/// Without this, a position in a clause would be taken for one in the model's query.
fn in_clause(cause: Error) -> Error {
    cause.within("a merge clause")
}

/// The batch, with any columns that the model selects and the table does not store, since a clause
/// may test them. Also the names in it of the model's columns, in the model's order.
fn batch_with_all_columns(increment: &Increment) -> Result<(LogicalPlan, Vec<String>)> {
    let (stored, selected) = (
        increment.schema().fields(),
        increment.selected.schema().fields(),
    );
    let names = selected.iter().map(|field| {
        let field = find_field(stored, field.name()).map_or(field, |(_, stored)| stored);
        field.name().clone()
    });
    let others = (selected.iter()).filter(|field| find_field(stored, field.name()).is_none());
    let all: Fields = stored.iter().chain(others).cloned().collect();
    let batch = match all.len() == stored.len() {
        true => increment.batch(),
        false => LogicalPlanBuilder::new(conform(increment.selected.clone(), &Schema::new(all))?)
            .alias(TableReference::bare(SOURCE))?
            .build()?,
    };
    Ok((batch, names.collect()))
}

/// Those of `columns` that the `WHEN MATCHED` clauses use. No other is read from the table.
async fn columns_used(
    planner: &Planner,
    clauses: &[Clause],
    columns: DFSchema,
) -> Result<Vec<Expr>> {
    let all = columns.columns();
    let no_rows = LogicalPlan::EmptyRelation(EmptyRelation {
        produce_one_row: false,
        schema: Arc::new(columns),
    });
    let mut used = HashSet::new();
    for (_, plan) in plan_clauses(planner, clauses, When::Matched, no_rows).await? {
        plan.apply(|node| {
            for expr in node.expressions() {
                used.extend(expr.column_refs().into_iter().cloned());
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    let used = all.into_iter().filter(|column| used.contains(column));
    Ok(used.map(Expr::Column).collect())
}
