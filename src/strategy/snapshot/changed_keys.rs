//! Narrows a snapshot's run to the keys whose source rows have changed since its last one.
//!
//! A run leaves nothing to do for a second one on the same source, and each key's versions follow from that key's
//! rows alone. So comparing only the changed keys gives the rows that comparing all does.

use datafusion::logical_expr::utils::disjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, lit};
use futures::future::BoxFuture;

use super::versions::Versions;
use super::{Detection, compare};
use crate::error::Result;
use crate::exec::{filter, fold, has_subquery, select};
use crate::ivm::{Delta, DeltaPlanner, Deltas};
use crate::prune::supports_min_max;
use crate::sql::lineage::varying_function;
use crate::strategy::matches::keep_columns;
use crate::strategy::{DEST, Increment, InputChange, NullKeys, RefreshMode, SOURCE};

/// The part of a snapshot's source that a run compares.
pub(super) enum Compared {
    /// None, since no input has changed.
    Nothing,
    /// None, since the inputs' changes leave the query's rows as they were.
    NoRows,
    Keys {
        /// The source's rows that have those keys.
        rows: LogicalPlan,
        /// Rows with the key's columns. The source may have lost some of them.
        keys: LogicalPlan,
    },
    All(LogicalPlan),
}

impl Compared {
    pub fn find<'a>(
        versions: &'a Versions<'_>,
        increment: &'a Increment,
    ) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            match increment.input_changes().await? {
                Err(reason) => increment.explain(reason.to_string()),
                Ok(_) if !is_repeatable(versions, increment).await? => {}
                Ok(inputs) if inputs.iter().all(InputChange::is_empty) => return Ok(Self::Nothing),
                Ok(inputs) => match Self::of_changes(versions, increment, inputs).await {
                    Ok(Some(compared)) => return Ok(compared),
                    Ok(None) => {}
                    Err(error) if error.is_outage() => return Err(error),
                    // They hold rows that the query no longer sees, and so may fail where it does not.
                    Err(error) => increment.explain(format!("its changes cannot be read: {error}")),
                },
            }
            increment.explain("the whole source is compared");
            Ok(Self::All(
                fold(increment.planner(), increment.batch()).await?,
            ))
        })
    }

    async fn of_changes(
        versions: &Versions<'_>,
        increment: &Increment,
        inputs: Vec<InputChange>,
    ) -> Result<Option<Self>> {
        let (planner, key) = (increment.planner(), versions.key.of(SOURCE));
        // Floats are left out, since 0.0 and -0.0 are one value to some operators and two to others.
        for part in &key {
            if !supports_min_max(&part.get_type(&versions.source)?) {
                return Ok(None);
            }
        }
        let deltas = inputs.into_iter().filter_map(|input| {
            let share = input.changed_bytes as f64 / input.total_bytes.max(1) as f64;
            Some((input.scan, Delta::of(input.added, input.retired, share)?))
        });
        let (deltas, last): (Deltas, _) = (deltas.collect(), increment.last_run()?);
        let ivm = DeltaPlanner::new(planner.clone(), last.file_sizes)
            .forced(last.refresh_mode == RefreshMode::Incremental);
        let query = ivm.prepare(increment.batch())?;
        let Some(changes) = ivm.changes(&query, &deltas).await? else {
            return Ok(None);
        };
        let as_source = |rows| LogicalPlanBuilder::new(rows).alias(SOURCE)?.build();
        let narrow = |rows| keep_columns(as_source(rows)?, &key);
        let keys = match (changes.added, changes.retired) {
            (None, None) => return Ok(Some(Self::NoRows)),
            (Some(rows), None) | (None, Some(rows)) => narrow(rows)?,
            (Some(added), Some(retired)) => {
                let both = LogicalPlanBuilder::new(narrow(added)?).union(narrow(retired)?)?;
                as_source(both.build()?)?
            }
        };
        let distinct = ivm.keys(keys.clone(), &key).await?;
        increment.explain(format!("the changes reach {} keys", distinct.count()));
        let rows = ivm.rows_with(&query, &distinct, key.clone()).await?;
        Ok(Some(Self::Keys { rows, keys }))
    }
}

/// Whether a second run on the same source would do nothing.
async fn is_repeatable(versions: &Versions<'_>, increment: &Increment) -> Result<bool> {
    let (planner, key, settings) = (increment.planner(), &versions.key, versions.settings);
    if key.null_keys == NullKeys::Append || *increment.schema() != *increment.table.schema() {
        return Ok(false);
    }
    let mut exprs = key.of(SOURCE);
    exprs.extend(settings.updated_at.as_ref().map(|_| versions.time.clone()));
    if let Detection::Check(columns) = &settings.detection {
        exprs.extend(compare::checked(versions, planner, columns, &increment.missing).await?);
    }
    // The query's fingerprint covers nothing that these call or read.
    exprs.retain(|it| it.try_as_col().is_none());
    if !exprs.is_empty()
        && (exprs.iter().any(has_subquery)
            || !planner.relations.macros().await?.is_empty()
            || varying_function(&select(increment.batch(), exprs)?.build()?).is_some())
    {
        return Ok(false);
    }
    if key.null_keys != NullKeys::Error {
        return Ok(true);
    }
    // A stored NULL key fails the run that meets it again. The test of its columns lets statistics answer.
    let parts = key.of(DEST);
    let columns = parts.iter().flat_map(Expr::column_refs).cloned();
    let has_null = disjunction(columns.map(|it| Expr::Column(it).is_null()));
    let is_null = key.wholly_null(DEST).and(has_null.unwrap_or(lit(true)));
    let nulls = filter(increment.stored()?, is_null.and(versions.is_open(DEST)))?;
    Ok(planner.example(nulls, parts).await?.is_none())
}
