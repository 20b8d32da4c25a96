//! The `changes` snapshot strategy, whose source is a change log. Each of its rows is a version,
//! identified by its key and time, which is valid until that key's next version.

use datafusion::common::{JoinType, TableReference};
use datafusion::functions::expr_fn::{coalesce, least};
use datafusion::functions_window::expr_fn::lead;
use datafusion::logical_expr::utils::disjunction;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, Operator, binary_expr, ident, lit,
};
use itertools::Itertools;

use super::versions::{Meta, TIME, Versions, earliest};
use crate::error::{Error, Result};
use crate::exec::{Planner, Spool, filter, join_null_safe, row_hash};
use crate::scan::FILE;
use crate::sql::lineage::Origin;
use crate::strategy::key::column_of;
use crate::strategy::repeats::{refuse_repeated_null, repeated_key};
use crate::strategy::{Change, DEST, Increment, SOURCE};

/// The column that holds the new `valid_to` of a version.
const END: &str = "__accrete_end";

pub(super) async fn build(
    versions: &Versions<'_>,
    planner: &Planner,
    batch: LogicalPlan,
) -> Result<LogicalPlan> {
    let entries = entries(versions, planner, batch).await?.plan();
    let chain = with_ends(
        versions,
        versions.rows(entries.clone(), SOURCE, versions.new_version(&entries)?)?,
    )?;
    as_versions(versions, chain)
}

/// Adds the log's new rows, and shortens the stored versions that they fall into.
pub(super) async fn apply(
    versions: &Versions<'_>,
    increment: &Increment,
    log: LogicalPlan,
) -> Result<Change> {
    let (planner, key, names) = (increment.planner(), &versions.key, &versions.names);
    let entries = entries(versions, planner, log).await?.plan();
    let new = new_entries(versions, increment, entries).await?;
    if new.rows() == 0 {
        return Ok(Change::none());
    }

    let new = new.plan();
    let valid_to = column_of(DEST, &names.valid_to);
    let lasting = valid_to
        .clone()
        .is_null()
        .or(valid_to.clone().gt(earliest(planner, &new).await?));
    let neighbours = filter(
        increment.stored_near(key.set(planner, new.clone(), SOURCE).await?)?,
        lasting,
    )?;
    let neighbours = key.among(neighbours, DEST, (new.clone(), SOURCE))?;
    (key.refuse_null_match(planner, neighbours.clone(), DEST)).await?;
    // The new rows get NULL for the address that they lack.
    let all = LogicalPlanBuilder::new(neighbours).union_by_name(versions.rows(
        new.clone(),
        SOURCE,
        versions.new_version(&new)?,
    )?)?;
    let moved =
        binary_expr(valid_to, Operator::IsDistinctFrom, ident(END)).and(ident(END).is_not_null());
    let touched = planner
        .evaluate(filter(
            with_ends(versions, all.build()?)?,
            ident(FILE).is_null().or(moved),
        )?)
        .await?
        .plan();
    Change::none()
        .as_updates()
        .retire(touched.clone())?
        .arrive(as_versions(versions, touched)?)
}

/// Those of `entries` that no stored version has. One that differs from the version of its key and time is an error.
async fn new_entries(
    versions: &Versions<'_>,
    increment: &Increment,
    entries: LogicalPlan,
) -> Result<Spool> {
    let (planner, key) = (increment.planner(), &versions.key);
    let compared = compared_columns(versions, increment);
    let hash = |relation| {
        row_hash(
            compared
                .iter()
                .map(|name| column_of(relation, name))
                .collect(),
        )
    };
    let same_values = Some((hash(SOURCE), hash(DEST)));
    let unseen = join_stored(
        versions,
        increment,
        entries,
        JoinType::LeftAnti,
        same_values,
    )
    .await?;
    let unseen = planner.evaluate(unseen).await?;
    if unseen.rows() == 0 {
        return Ok(unseen);
    }
    let new = join_stored(versions, increment, unseen.plan(), JoinType::LeftAnti, None).await?;
    let new = planner.evaluate(new).await?;
    if new.rows() == unseen.rows() {
        return Ok(new);
    }

    let later = increment.table.columns_added_since_build().await?;
    let differs = |name: &String| {
        let stored = column_of(DEST, name);
        let value = |column| row_hash(vec![column]);
        let differs = value(column_of(SOURCE, name)).not_eq(value(stored.clone()));
        // The version may be older than the column.
        if later.contains(name) {
            differs.and(stored.is_not_null())
        } else {
            differs
        }
    };
    let differences = compared.iter().map(differs).collect_vec();
    let pairs = join_stored(versions, increment, unseen.plan(), JoinType::Inner, None).await?;
    let pairs = filter(
        pairs,
        disjunction(differences.clone()).unwrap_or(lit(false)),
    )?;
    let shown = [key.of(SOURCE), vec![ident(TIME)], differences].concat();
    let Some(values) = planner.example(pairs, shown).await? else {
        return Ok(new);
    };
    let (identity, differences) = values.split_at(values.len() - compared.len());
    let columns = compared
        .iter()
        .zip(differences)
        .filter(|(_, differs)| *differs == "true");
    Err(key.duplicate_error(identity, |key| format!(
        "the log holds a row with {key} at {} that differs in {} from the stored version of that key and time; \
         make updated_at finer, or filter the row out",
        identity[identity.len() - 1],
        columns.map(|(name, _)| name).join(", "),
    )))
}

/// Joins `entries` with the stored versions that have their key and time, and agree in `also`.
async fn join_stored(
    versions: &Versions<'_>,
    increment: &Increment,
    entries: LogicalPlan,
    kind: JoinType,
    also: Option<(Expr, Expr)>,
) -> Result<LogicalPlan> {
    let (planner, key) = (increment.planner(), &versions.key);
    let keys = key.set(planner, entries.clone(), SOURCE).await?;
    let updated_at = column_of(DEST, &versions.names.updated_at);
    let known = filter(
        increment.stored_near(keys)?,
        updated_at.clone().gt_eq(earliest(planner, &entries).await?),
    )?;
    let on = key.of(SOURCE).into_iter().zip(key.of(DEST));
    let on = on.chain([(ident(TIME), updated_at)]).chain(also);
    join_null_safe(entries, kind, known, on.collect())
}

/// The columns in which a redelivered row must equal its stored version. Left out are values that
/// may differ between runs: `now()`, the run's id, window functions and sums of floats.
fn compared_columns(versions: &Versions<'_>, increment: &Increment) -> Vec<String> {
    let batch = increment.batch();
    let origins = Origin::of_columns(&batch);
    let is_literal_row = origins.iter().all(|it| it.constant.is_some());
    let columns = batch.schema().fields().iter().zip(origins);
    let columns = columns.filter(|(field, origin)| {
        let name = field.name();
        let is_stored = !increment.added.contains(name) && !increment.missing.contains(name);
        let varies = origin.varies.is_some()
            || origin.literal().is_some() && !is_literal_row
            || origin.is_windowed
            || origin.is_total && field.data_type().is_floating();
        is_stored && !varies && versions.source.has_column_with_unqualified_name(name)
    });
    columns.map(|(field, _)| field.name().clone()).collect()
}

/// The log's rows with their times, each version once.
async fn entries(versions: &Versions<'_>, planner: &Planner, batch: LogicalPlan) -> Result<Spool> {
    let key = &versions.key;
    let mut entries = planner.evaluate(versions.timed(batch)?).await?;
    if let Some(values) = planner
        .example(
            filter(entries.plan(), ident(TIME).is_null())?,
            key.of(SOURCE),
        )
        .await?
    {
        return Err(Error::Rows(format!(
            "updated_at is NULL in a row with {}, so it has no place among the key's versions; filter it out or give it a time",
            key.describe(&values),
        )));
    }
    let identity = || [key.of(SOURCE), vec![ident(TIME)]].concat();
    if repeated_key(planner, entries.plan(), identity())
        .await?
        .is_some()
    {
        // A row that was delivered twice is one change.
        let distinct = LogicalPlanBuilder::new(entries.plan()).distinct()?;
        entries = planner.evaluate(distinct.build()?).await?;
        if let Some(values) = repeated_key(planner, entries.plan(), identity()).await? {
            return Err(key.duplicate_error(&values, |key| format!(
                "the log holds different rows with {key} at the same time, {}; keep one of them, or make updated_at finer",
                values[values.len() - 1],
            )));
        }
    }
    refuse_repeated_null(planner, key, entries.plan()).await?;
    Ok(entries)
}

/// `rows` under the name [`DEST`], each with the [`END`] that the next version gives it, if any.
fn with_ends(versions: &Versions<'_>, rows: LogicalPlan) -> Result<LogicalPlan> {
    let Meta {
        valid_from,
        valid_to,
        ..
    } = versions.stored_version(DEST);
    let order = vec![
        valid_from.clone().sort(true, true),
        valid_to.clone().sort(true, false),
    ];
    let next = lead(valid_from, Some(1), None)
        .partition_by(versions.key.of(DEST))
        .order_by(order)
        .build()?;
    let rows = LogicalPlanBuilder::new(rows).alias(TableReference::bare(DEST))?;
    let columns = rows.schema().columns().into_iter().map(Expr::Column);
    // A version that a deletion closed early stays closed then.
    let end = least(vec![valid_to, ident(END)]).alias(END);
    Ok(rows
        .window([next.alias(END)])?
        .project(columns.chain([end]))?
        .build()?)
}

/// The table's columns of `chain`, with its [`END`] as `valid_to`.
fn as_versions(versions: &Versions<'_>, chain: LogicalPlan) -> Result<LogicalPlan> {
    let valid_to = coalesce(vec![ident(END), lit(versions.no_end.clone())]);
    versions.rows(
        chain,
        DEST,
        Meta {
            valid_to,
            ..versions.stored_version(DEST)
        },
    )
}
