//! `merge`: an upsert. A stored row whose key is in the batch retires, and its new version arrives.
//!
//! A merge with clauses finds its matches in the same way, and then goes on in `conditional`.

mod clause;
mod conditional;
mod effects;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::Field;
use datafusion::common::{DFSchema, JoinType};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, ident, lit,
};
use futures::future::BoxFuture;
use itertools::Itertools;

pub use clause::MergeClause;
pub(crate) use effects::Effects;

use super::carry::{lacks_fields, with_stored_fields};
use super::key::{KeyParts, column_of, qualified};
use super::matches::{Matcher, Pairing, condition, keep_columns};
use super::repeats::{repeated_batch_key, repeated_key};
use super::{Change, DEST, Increment, Key, NullKeys, OutsidePredicates, SOURCE, Strategy};
use crate::delta::find_field;
use crate::error::{Error, Result};
use crate::exec::{Planner, column_position, filter};
use crate::sql::statement::When;

/// The columns that a merge takes from the batch for a row that is already stored.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum UpdateColumns {
    /// Every column.
    #[default]
    All,
    /// These: dbt's `merge_update_columns`.
    Only(Vec<String>),
    /// All but these: dbt's `merge_exclude_columns`.
    Except(Vec<String>),
}

impl UpdateColumns {
    /// For each of `columns`, whether an update keeps the stored value, as it does for the `missing` ones.
    fn kept(
        &self,
        setting: Option<&str>,
        columns: &DFSchema,
        missing: &[String],
    ) -> Result<Vec<bool>> {
        let (own_setting, names, listed_are_kept) = match self {
            Self::All => ("", &[][..], true),
            Self::Only(names) => ("merge_update_columns", &names[..], false),
            Self::Except(names) => ("merge_exclude_columns", &names[..], true),
        };
        let position =
            |name: &String| column_position(setting.unwrap_or(own_setting), name, columns);
        let listed: Vec<_> = names.iter().map(position).try_collect()?;
        let kept = columns
            .fields()
            .iter()
            .enumerate()
            .map(|(position, field)| {
                listed.contains(&position) == listed_are_kept || missing.contains(field.name())
            });
        Ok(kept.collect())
    }
}

/// An upsert: updates the stored row of each key in the batch, and inserts the other rows.
///
/// [`MergeClause`]s make it do anything that SQL's `MERGE` can, and that type has an example. A
/// row takes the first clause of its kind whose condition holds, and is skipped if none does. A
/// first build stores the model's rows as they are, whatever the clauses.
#[derive(Debug, Clone)]
pub struct Merge {
    key: Key,
    update: UpdateColumns,
    update_condition: Option<String>,
    keep_latest_by: Option<String>,
    /// An audit tries the clauses on rows that were never one batch, so their keys may repeat.
    is_dry_run: bool,
    clauses: Vec<(When, MergeClause)>,
}

impl Merge {
    /// Merges by `key`, which may occur only once in a batch.
    pub fn new(key: impl Into<Key>) -> Self {
        Self {
            key: key.into(),
            update: UpdateColumns::All,
            update_condition: None,
            keep_latest_by: None,
            is_dry_run: false,
            clauses: Vec::new(),
        }
    }

    /// Limits the columns that an update changes.
    pub fn update(self, update: UpdateColumns) -> Self {
        Self { update, ..self }
    }

    /// Updates only where this SQL condition on `DBT_INTERNAL_SOURCE` and `DBT_INTERNAL_DEST` holds.
    pub fn update_condition(self, condition: impl Into<String>) -> Self {
        Self {
            update_condition: Some(condition.into()),
            ..self
        }
    }

    /// Lets a key repeat, and keeps its row with the greatest `column`, the stored row included.
    /// NULL is least, and in a tie the batch wins. An update always changes `column`.
    pub fn keep_latest_by(self, column: impl Into<String>) -> Self {
        Self {
            keep_latest_by: Some(column.into()),
            ..self
        }
    }

    /// Adds a clause for a row of the batch and the stored row of its key. Such clauses replace the
    /// default, which updates the stored row.
    pub fn when_matched(self, clause: MergeClause) -> Self {
        self.when(When::Matched, clause)
    }

    /// Adds a clause for a row of the batch whose key is not stored. Such clauses replace the
    /// default, which inserts the row.
    pub fn when_not_matched(self, clause: MergeClause) -> Self {
        self.when(When::NotMatched, clause)
    }

    /// Adds a clause for a stored row whose key is not in the batch. Each run then reads the whole
    /// table, but for the files that the first such clause's condition rules out.
    pub fn when_not_matched_by_source(self, clause: MergeClause) -> Self {
        self.when(When::NotMatchedBySource, clause)
    }

    fn when(mut self, when: When, clause: MergeClause) -> Self {
        self.clauses.push((when, clause));
        self
    }

    /// As in dbt, a merge with clauses may lack a key, and then matches no row.
    fn key(&self) -> Option<&Key> {
        (self.clauses.is_empty() || !self.key.parts.is_empty()).then_some(&self.key)
    }

    async fn recency(&self, planner: &Planner, columns: &DFSchema) -> Result<Option<Expr>> {
        match &self.keep_latest_by {
            Some(text) => Ok(Some(
                planner
                    .column_or_expr("keep_latest_by", text, columns)
                    .await?,
            )),
            None => Ok(None),
        }
    }

    /// What a matched pair must meet to be updated.
    async fn guard(&self, planner: &Planner, columns: &DFSchema) -> Result<Option<Expr>> {
        let mut guards = Vec::new();
        if let Some(text) = &self.update_condition {
            guards.push(
                condition(
                    planner,
                    "merge_update_condition",
                    text,
                    Pairing::Rows,
                    columns,
                )
                .await?,
            );
        }
        if let Some(new) = self.recency(planner, columns).await? {
            let old = qualified(new.clone(), DEST);
            guards.push(old.clone().is_null().or(new.gt_eq(old)));
        }
        Ok(conjunction(guards))
    }

    /// The merge without clauses. It reads only the stored columns that it keeps or tests.
    fn upsert<'a>(&'a self, increment: &'a Increment) -> BoxFuture<'a, Result<Change>> {
        Box::pin(async move {
            let mut batch = increment.planner().evaluate(increment.batch()).await?;
            let planner = &increment.planner().with_batch(&batch);
            let columns = increment.batch().schema().clone();
            let matcher = Matcher::new(planner, &self.key, Pairing::Rows, &columns).await?;
            let (key, guard) = (&matcher.key, self.guard(planner, &columns).await?);
            let mut kept = self.update.kept(None, &columns, &increment.missing)?;
            // The `keep_latest_by` column must be updated, or a stale row could win a later run.
            for column in self
                .recency(planner, &columns)
                .await?
                .iter()
                .flat_map(Expr::column_refs)
            {
                kept[columns.index_of_column(column)?] = false;
            }
            if batch.rows() == 0 {
                return Ok(Change::none());
            }
            if let Some(repeat) = repeat(self, planner, key, batch.plan()).await? {
                let recency = self.recency(planner, &columns).await?.ok_or(repeat)?;
                batch = planner
                    .evaluate(latest(key, recency, batch.plan())?)
                    .await?;
            }

            let versions = columns
                .fields()
                .iter()
                .zip(kept)
                .map(|(field, kept)| updated_value(field, kept, increment))
                .collect_vec();
            let carried = versions
                .iter()
                .flat_map(Expr::column_refs)
                .filter(|column| column.relation == Some(DEST.into()));
            let carried = carried.cloned().map(Expr::Column).collect_vec();
            let pairs = matcher
                .find(increment, &batch, &[&carried, guard.as_slice()].concat())
                .await?;
            let (change, inserts) = (Change::none().as_updates(), pairs.rows() < batch.rows());
            // A table that came from another strategy may hold a key twice, and dbt updates both rows.
            if carried.is_empty()
                && guard.is_none()
                && repeated_key(planner, pairs.plan(), key.of(DEST))
                    .await?
                    .is_none()
            {
                let change = change.retire(pairs.plan())?.arrive(batch.plan())?;
                return increment.unless_same(change, &pairs, inserts).await;
            }

            let stored_part =
                |pairs| keep_columns(pairs, &[key.of(DEST), carried.clone()].concat());
            let inserted = key.join(
                (batch.plan(), SOURCE),
                JoinType::LeftAnti,
                (stored_part(pairs.plan())?, DEST),
            )?;
            let pairs = match guard {
                Some(guard) => planner.evaluate(filter(pairs.plan(), guard)?).await?,
                None => pairs,
            };
            let updated = key.join(
                (stored_part(pairs.plan())?, DEST),
                JoinType::Inner,
                (batch.plan(), SOURCE),
            )?;
            let updated = LogicalPlanBuilder::new(updated)
                .project(versions)?
                .build()?;
            let change = (change.retire(pairs.plan())?.arrive(updated)?).arrive(inserted)?;
            increment.unless_same(change, &pairs, inserts).await
        })
    }

    fn first_rows<'a>(
        &'a self,
        planner: &'a Planner,
        batch: LogicalPlan,
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            self.check_clauses()?;
            let Some(key) = self.key() else {
                return Ok(batch);
            };
            let key = key.resolve(planner, batch.schema()).await?;
            self.update.kept(None, batch.schema(), &[])?;
            match self.recency(planner, batch.schema()).await? {
                Some(recency) => latest(&key, recency, batch),
                None => Ok(batch),
            }
        })
    }

    fn refuse_repeats<'a>(
        &'a self,
        planner: &'a Planner,
        staged: LogicalPlan,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let Some(key) = self.key() else {
                return Ok(());
            };
            let key = key.resolve(planner, staged.schema()).await?;
            repeat(self, planner, &key, staged)
                .await?
                .map_or(Ok(()), Err)
        })
    }
}

#[async_trait]
impl Strategy for Merge {
    fn name(&self) -> &str {
        "merge"
    }

    fn describe(&self) -> String {
        let key = self.key.parts.join(", ");
        match (self.key(), self.clauses.is_empty()) {
            (None, _) => {
                "merge with no key: no row matches, and its clauses decide the rest".into()
            }
            (_, false) => {
                format!("merge on {key}: each row takes the first clause whose condition holds")
            }
            (_, true) => format!(
                "merge on {key}: updates the stored row of each selected key, and inserts the others"
            ),
        }
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        match self.clauses.is_empty() {
            true => self.upsert(increment).await,
            false => self.apply_clauses(increment).await,
        }
    }

    async fn build(&self, planner: &Planner, batch: LogicalPlan) -> Result<LogicalPlan> {
        self.first_rows(planner, batch).await
    }

    async fn check_build(&self, planner: &Planner, staged: LogicalPlan) -> Result<()> {
        self.refuse_repeats(planner, staged).await
    }

    fn key_columns(&self) -> &[String] {
        &self.key.parts
    }

    fn for_dry_run(&self) -> Option<Arc<dyn Strategy>> {
        let mut merge = self.clone();
        merge.is_dry_run = true;
        merge.key.outside_predicates = OutsidePredicates::Insert;
        if merge.key.null_keys == NullKeys::Error {
            merge.key.null_keys = NullKeys::Match;
        }
        (!self.clauses.is_empty()).then(|| Arc::new(merge) as Arc<dyn Strategy>)
    }

    fn computed_columns(&self) -> Vec<String> {
        let updates = self.clauses.iter().filter(|(_, clause)| clause.is_update());
        let assignments = updates.flat_map(|(_, clause)| &clause.assignments);
        assignments.map(|(name, _)| name.clone()).unique().collect()
    }

    /// As in dbt-duckdb, whose merge updates and inserts by name.
    fn keeps_missing_columns(&self) -> bool {
        self.update == UpdateColumns::All
    }
}

/// A column of an updated row.
fn updated_value(field: &Field, kept: bool, increment: &Increment) -> Expr {
    let (new, old) = (
        column_of(SOURCE, field.name()),
        column_of(DEST, field.name()),
    );
    let value = match find_field(increment.selected.schema().fields(), field.name())
        .map(|(_, selected)| selected.data_type())
    {
        _ if kept => old,
        Some(selected) if lacks_fields(selected, field.data_type()) => {
            with_stored_fields(new, old, selected.clone())
        }
        _ => new,
    };
    value.alias(field.name())
}

/// The error for a key that `batch` holds twice.
async fn repeat(
    merge: &Merge,
    planner: &Planner,
    key: &KeyParts,
    batch: LogicalPlan,
) -> Result<Option<Error>> {
    let others = match merge.clauses.is_empty() {
        true => {
            ", set keep_latest_by='<column>' to keep the row with the greatest value, or use delete+insert if a key stands for a group"
        }
        false => "",
    };
    let message = |key| {
        format!(
            "the batch holds more than one row with {key}; make the model select each key once{others}"
        )
    };
    let values = repeated_batch_key(planner, key, batch).await?;
    Ok(values.map(|values| key.duplicate_error(&values, message)))
}

/// The row of each key with the greatest `recency`.
fn latest(key: &KeyParts, recency: Expr, batch: LogicalPlan) -> Result<LogicalPlan> {
    const RANK: &str = "__accrete_rank";
    let columns = batch
        .schema()
        .columns()
        .into_iter()
        .map(Expr::Column)
        .collect_vec();
    // The other columns break ties, so that the same batch always gives the same row.
    let order = [recency]
        .into_iter()
        .chain(columns.clone())
        .unique()
        .map(|column| column.sort(false, false));
    let rank = row_number()
        .partition_by(key.of(SOURCE))
        .order_by(order.collect())
        .build()?;
    let mut wanted = ident(RANK).eq(lit(1u64));
    if key.null_keys != NullKeys::Match {
        wanted = wanted.or(key.wholly_null(SOURCE));
    }
    Ok(LogicalPlanBuilder::new(batch)
        .window([rank.alias(RANK)])?
        .filter(wanted)?
        .project(columns)?
        .build()?)
}
