//! The `timestamp` and `check` snapshot strategies, which compare each key's current row in the
//! source with its open version.

use datafusion::common::JoinType;
use datafusion::functions::expr_fn::{coalesce, greatest};
use datafusion::functions_aggregate::expr_fn::max;
use datafusion::logical_expr::utils::disjunction;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Operator, binary_expr, ident, lit,
};
use itertools::Itertools;

use super::source::Source;
use super::versions::{Meta, TIME, Versions, earliest, is_open, scd_id, text};
use super::{CheckColumns, Detection, HardDeletes};
use crate::error::{Error, Result, Warning};
use crate::exec::{Planner, filter, fold, join_null_safe, numbered};
use crate::scan::FileTable;
use crate::strategy::key::{column_of, qualified};
use crate::strategy::matches::keep_columns;
use crate::strategy::{Change, DEST, Increment, SOURCE};

/// The latest end of a key's earlier versions.
const LAST_END: &str = "__accrete_last_end";

/// The first version of each row.
pub(super) async fn build(
    versions: &Versions<'_>,
    planner: &Planner,
    batch: LogicalPlan,
) -> Result<LogicalPlan> {
    // A mistake in `check_cols` should fail the first run, not the second.
    changed(versions, planner, &[], &[]).await?;
    let source = Source::checked(versions, planner, batch, Vec::new()).await?;
    let source = source.whole.unwrap_or_else(|| source.held.plan());
    let meta = versions.new_version(&source)?;
    versions.rows(source, SOURCE, meta)
}

/// Compares the source with the open versions. Only their keys and the compared columns are read,
/// and then the rest of those that close. If `rows` are only those of some `keys`, no other key is looked at.
pub(super) async fn apply(
    versions: &Versions<'_>,
    increment: &Increment,
    rows: LogicalPlan,
    keys: Option<LogicalPlan>,
) -> Result<Change> {
    let (planner, key, names) = (increment.planner(), &versions.key, &versions.names);
    let deletes = versions.settings.hard_deletes;
    let is_tombstone = if versions.marks_deletes {
        column_of(DEST, &names.is_deleted)
            .eq(text("True"))
            .is_true()
    } else {
        lit(false)
    };
    let changed = changed(versions, planner, &increment.added, &increment.missing)
        .await?
        .or(is_tombstone.clone());
    let compared = vec![changed.clone()];
    let Source { held, whole } = Source::checked(versions, planner, rows, compared).await?;
    let (is_empty, source) = (held.rows() == 0, held.plan());

    // Most sources have nearly all keys, which would then prune nothing.
    let is_partial = keys.is_none()
        && deletes == HardDeletes::Ignore
        && 2 * (held.rows() as u64) < open_rows(versions, increment).await?;
    let stored = match keys.clone().or(is_partial.then(|| source.clone())) {
        Some(keys) => increment.stored_near(key.set(planner, keys, SOURCE).await?)?,
        None => increment.stored()?,
    };
    let mut open = key.matchable(filter(stored, versions.is_open(DEST))?, DEST)?;
    let is_whole = keys.is_none();
    if let Some(keys) = keys.filter(|_| deletes != HardDeletes::Ignore) {
        open = key.among(open, DEST, (keys, SOURCE))?;
    }
    let mut open = keep_columns(open, &[key.of(DEST), vec![changed.clone()]].concat())?;
    if deletes != HardDeletes::Ignore {
        open = planner.evaluate(open).await?.plan();
    }
    let nulls = filter(source.clone(), key.wholly_null(SOURCE))?;
    if (planner.example(nulls.clone(), key.of(SOURCE)).await?).is_some() {
        let met = key.join((nulls, SOURCE), JoinType::LeftSemi, (open.clone(), DEST))?;
        key.refuse_null_match(planner, met, SOURCE).await?;
    }

    let fresh = key.join_where(
        (source.clone(), SOURCE),
        JoinType::LeftAnti,
        (open.clone(), DEST),
        changed.is_not_true(),
    )?;
    let fresh = planner.evaluate(fresh).await?;
    let mut change = Change::none().as_updates();
    if fresh.rows() > 0 {
        let mut fresh = fresh.plan();
        if let Some(whole) = whole {
            fresh = (planner
                .evaluate(key.fetch(planner, whole, fresh).await?)
                .await?)
                .plan();
        }
        change = supersede(versions, increment, change, fresh).await?;
    }
    if deletes != HardDeletes::Ignore {
        let gone = key.join(
            (filter(open, !is_tombstone)?, DEST),
            JoinType::LeftAnti,
            (source, SOURCE),
        )?;
        let gone = planner.evaluate(gone).await?;
        if gone.rows() > 0 {
            let has_no_rows = || async {
                let rows = fold(planner, increment.batch()).await?;
                Ok::<_, Error>(planner.example(rows, key.of(SOURCE)).await?.is_none())
            };
            if is_empty && (is_whole || has_no_rows().await?) {
                planner.warn(Warning::EmptySnapshot {
                    closed: gone.rows() as u64,
                });
            }
            change = close_deleted(versions, increment, change, gone.plan()).await?;
        }
    }
    Ok(change)
}

/// How many rows the files with open versions hold.
async fn open_rows(versions: &Versions<'_>, increment: &Increment) -> Result<u64> {
    let is_open = is_open(ident(&versions.names.valid_to), &versions.no_end);
    let (table, state) = (
        FileTable::new(increment.files.clone()),
        &increment.planner.state,
    );
    let mut rows = 0;
    for file in table.files_passing(state.as_ref(), &[is_open]).await? {
        rows += increment.files.files[file].live_rows().await?;
    }
    Ok(rows)
}

/// Closes the open version of each of the `fresh` rows' keys, and adds the rows as new versions.
async fn supersede(
    versions: &Versions<'_>,
    increment: &Increment,
    change: Change,
    fresh: LogicalPlan,
) -> Result<Change> {
    let (planner, key, names) = (increment.planner(), &versions.key, &versions.names);
    let keys = key.set(planner, fresh.clone(), SOURCE).await?;
    let times = keep_columns(
        key.matchable(fresh.clone(), SOURCE)?,
        &[key.of(SOURCE), vec![ident(TIME)]].concat(),
    )?;
    let open = filter(increment.stored_near(keys.clone())?, versions.is_open(DEST))?;
    let closing = planner
        .evaluate(key.join((times, SOURCE), JoinType::Inner, (open, DEST))?)
        .await?
        .plan();
    let valid_from = column_of(DEST, &names.valid_from);
    let end = coalesce(vec![
        greatest(vec![ident(TIME), valid_from]),
        versions.now.clone(),
    ]);
    let closed = versions.rows(
        closing.clone(),
        DEST,
        Meta {
            valid_to: end.clone(),
            ..versions.stored_version(DEST)
        },
    )?;

    // A key that was deleted may return with a time from before its deletion. Its new version
    // still begins where the last one ended. The test on `valid_to` prunes older history.
    let valid_to = column_of(DEST, &names.valid_to);
    let recent = valid_to.clone().gt(earliest(planner, &fresh).await?);
    let history = key.matchable(
        filter(
            increment.stored_near(keys)?,
            recent.and(!versions.is_open(DEST)),
        )?,
        DEST,
    )?;
    let parts = numbered(key.of(DEST));
    let ends = |rows, end: Expr| {
        LogicalPlanBuilder::new(rows).project(parts.iter().cloned().chain([end.alias(LAST_END)]))
    };
    let ends = ends(closing.clone(), end)?.union(ends(history, valid_to)?.build()?)?;
    let parts = ends
        .schema()
        .columns()
        .into_iter()
        .take(parts.len())
        .map(Expr::Column)
        .collect_vec();
    let ends = ends
        .aggregate(parts.clone(), [max(ident(LAST_END)).alias(LAST_END)])?
        .build()?;
    let fresh = join_null_safe(
        ends,
        JoinType::Right,
        fresh,
        parts.into_iter().zip(key.of(SOURCE)).collect(),
    )?;
    let meta = Meta {
        valid_from: greatest(vec![ident(TIME), ident(LAST_END)]),
        ..versions.new_version(&fresh)?
    };
    change
        .retire(closing)?
        .arrive(closed)?
        .arrive(versions.rows(fresh, SOURCE, meta)?)
}

/// Closes the open version of each key in `gone`, and adds its tombstone if those are kept.
async fn close_deleted(
    versions: &Versions<'_>,
    increment: &Increment,
    change: Change,
    gone: LogicalPlan,
) -> Result<Change> {
    let (planner, key) = (increment.planner(), &versions.key);
    let open = filter(
        increment.stored_near(key.set(planner, gone.clone(), DEST).await?)?,
        versions.is_open(DEST),
    )?;
    let closing = planner
        .evaluate(key.among(open, DEST, (gone, DEST))?)
        .await?
        .plan();
    let stored = || versions.stored_version(DEST);
    let end = greatest(vec![versions.now.clone(), stored().valid_from]);
    let closed = versions.rows(
        closing.clone(),
        DEST,
        Meta {
            valid_to: end.clone(),
            ..stored()
        },
    )?;
    let change = change.retire(closing.clone())?.arrive(closed)?;
    if versions.settings.hard_deletes != HardDeletes::NewRecord {
        return Ok(change);
    }
    let tombstone = Meta {
        id: scd_id([stored().id, versions.now.clone()], closing.schema())?,
        updated_at: versions.now.clone(),
        valid_from: end,
        valid_to: lit(versions.no_end.clone()),
        is_deleted: text("True"),
    };
    change.arrive(versions.rows(closing, DEST, tombstone)?)
}

/// Whether a source row differs from its open version. `added` and `missing` are the columns that
/// the source has gained and lost.
async fn changed(
    versions: &Versions<'_>,
    planner: &Planner,
    added: &[String],
    missing: &[String],
) -> Result<Expr> {
    let checked = match &versions.settings.detection {
        Detection::Check(columns) => checked(versions, planner, columns, missing).await?,
        // Not `valid_from`, which may have been moved past the version before.
        _ => return Ok(ident(TIME).gt(column_of(DEST, &versions.names.updated_at))),
    };
    let used = checked
        .iter()
        .flat_map(Expr::column_refs)
        .map(|column| &column.name)
        .collect_vec();
    if let Some(lost) = used.iter().find(|name| missing.contains(name)) {
        return Err(Error::Config(format!(
            "check_cols names \"{lost}\", which the snapshot's query no longer selects"
        )));
    }
    if used.iter().any(|name| added.contains(name)) {
        return Ok(lit(true));
    }
    let differs =
        |new: Expr| binary_expr(qualified(new.clone(), DEST), Operator::IsDistinctFrom, new);
    disjunction(checked.into_iter().map(differs))
        .ok_or_else(|| Error::Config("check_cols is empty; list columns, or say 'all'".into()))
}

/// The values of a source row that the `check` strategy compares.
pub(super) async fn checked(
    versions: &Versions<'_>,
    planner: &Planner,
    columns: &CheckColumns,
    missing: &[String],
) -> Result<Vec<Expr>> {
    Ok(match columns {
        CheckColumns::All => {
            let columns = versions
                .source
                .columns()
                .into_iter()
                .filter(|column| !missing.contains(&column.name));
            columns.map(Expr::Column).collect()
        }
        CheckColumns::Only(names) => {
            let mut checked = Vec::new();
            for name in names {
                checked.push(
                    planner
                        .column_or_expr("check_cols", name, &versions.source)
                        .await?,
                );
            }
            checked
        }
    })
}
