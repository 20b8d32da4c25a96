//! Finds the stored rows that have a batch's keys: the part that `merge` and `delete+insert` share.

use std::collections::HashSet;

use datafusion::common::{DFSchema, JoinType};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};

use super::key::{KeyParts, column_of, qualified};
use super::{DEST, Increment, Key, OutsidePredicates, SOURCE};
use crate::error::Result;
use crate::exec::{Planner, Spool, filter, has_subquery, join_null_safe, select};
use crate::scan::{FILE, ROW};

/// What dbt's adapters call the stored rows in predicates, beside [`DEST`].
const OTHER_DEST_NAMES: [&str; 2] = ["dbt_incremental_target", "dbt_internal_target"];

/// How a batch's rows pair with stored ones. A stored row is hidden if it fails the predicates.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Pairing {
    /// An inner join, for `merge`. It is an error if all stored rows of a key are hidden.
    Rows,
    /// A semi join, for `delete+insert`. Any hidden row is an error, since it would split a group.
    Groups,
}

/// A [`Key`] with its settings planned.
#[derive(Debug)]
pub(super) struct Matcher {
    pub key: KeyParts,
    pairing: Pairing,
    predicate: Option<Expr>,
    outside: OutsidePredicates,
}

impl Matcher {
    /// `columns` are the batch's.
    pub async fn new(
        planner: &Planner,
        key: &Key,
        pairing: Pairing,
        columns: &DFSchema,
    ) -> Result<Self> {
        let mut predicates = Vec::new();
        for text in &key.predicates {
            predicates
                .push(condition(planner, "incremental_predicates", text, pairing, columns).await?);
        }
        let parts = key.resolve(planner, columns).await?;
        Ok(Self {
            key: parts,
            pairing,
            predicate: conjunction(predicates),
            outside: key.outside_predicates,
        })
    }

    /// The stored rows that match `batch` and meet the predicates, with their addresses and keys
    /// and the columns that `wanted` uses. No other column is read.
    pub async fn find(
        &self,
        increment: &Increment,
        batch: &Spool,
        wanted: &[Expr],
    ) -> Result<Spool> {
        let planner = increment.planner();
        let batch = self.key.matchable(batch.plan(), SOURCE)?;
        let keys = self.key.set(planner, batch.clone(), SOURCE).await?;
        let may_be_null = keys.may_hold_null();
        let kind = if self.pairing == Pairing::Rows {
            JoinType::Inner
        } else {
            JoinType::RightSemi
        };
        let mut pairs =
            self.key
                .join((batch, SOURCE), kind, (increment.stored_near(keys)?, DEST))?;

        // Predicates can prune the scan only if the rows that they hide need not be reported.
        let (early, late) = match self.outside {
            OutsidePredicates::Insert => (self.predicate.clone(), None),
            OutsidePredicates::Error => (None, self.predicate.clone()),
        };
        if let Some(predicate) = early {
            pairs = filter(pairs, predicate)?;
        }
        let address = [column_of(DEST, FILE), column_of(DEST, ROW)];
        let used = [wanted, &address, &self.key.of(DEST), late.as_slice()].concat();
        let mut pairs = planner.evaluate(keep_columns(pairs, &used)?).await?;

        if may_be_null {
            (self.key.refuse_null_match(planner, pairs.plan(), DEST)).await?;
        }
        if let Some(predicate) = late {
            let visible = planner.evaluate(filter(pairs.plan(), predicate)?).await?;
            if visible.rows() < pairs.rows() {
                self.refuse_hidden(planner, &pairs, &visible, &address)
                    .await?;
            }
            pairs = visible;
        }
        Ok(pairs)
    }

    async fn refuse_hidden(
        &self,
        planner: &Planner,
        all: &Spool,
        visible: &Spool,
        address: &[Expr],
    ) -> Result<()> {
        let (identity, harm) = match self.pairing {
            Pairing::Rows => (
                self.key.of(DEST),
                "the stored row of {key}, so the merge would store that key twice",
            ),
            Pairing::Groups => (
                address.to_vec(),
                "stored rows of {key}, which would stay beside their replacements",
            ),
        };
        let seen = select(visible.plan(), identity.clone())?.build()?;
        let on = identity
            .into_iter()
            .zip(seen.schema().columns().into_iter().map(Expr::Column))
            .collect();
        let hidden = join_null_safe(all.plan(), JoinType::LeftAnti, seen, on)?;
        match planner.example(hidden, self.key.of(DEST)).await? {
            None => Ok(()),
            Some(key) => Err(self.key.duplicate_error(&key, |key| format!(
                "incremental_predicates hide {}; drop the predicates, since accrete prunes without them, or set \
                 outside_predicates='insert' to do as dbt does",
                harm.replace("{key}", &key),
            ))),
        }
    }
}

/// Plans a condition on stored rows, which in a merge may also name the batch's row. A bare
/// column means the stored one.
pub(super) async fn condition(
    planner: &Planner,
    setting: &str,
    text: &str,
    pairing: Pairing,
    batch: &DFSchema,
) -> Result<Expr> {
    let named = |name: &str| DFSchema::try_from_qualified_schema(name, batch.as_arrow());
    let mut planned = planner.expr(setting, text, &named(DEST)?).await;
    for name in OTHER_DEST_NAMES {
        if planned.is_err()
            && let Ok(expr) = planner.expr(setting, text, &named(name)?).await
        {
            planned = Ok(qualified(expr, DEST));
        }
    }
    match planned {
        Err(_) if pairing == Pairing::Rows => {
            planner
                .expr(setting, text, &named(DEST)?.join(&named(SOURCE)?)?)
                .await
        }
        other => other,
    }
}

/// `rows` with only the columns that `exprs` use.
pub(super) fn keep_columns(rows: LogicalPlan, exprs: &[Expr]) -> Result<LogicalPlan> {
    let mut used = HashSet::new();
    for expr in exprs {
        expr.add_column_refs(&mut used);
        // A subquery may use any of them.
        if has_subquery(expr) {
            return Ok(rows);
        }
    }
    let columns: Vec<_> = rows
        .schema()
        .columns()
        .into_iter()
        .filter(|column| used.contains(column))
        .map(Expr::Column)
        .collect();
    Ok(LogicalPlanBuilder::new(rows).project(columns)?.build()?)
}
