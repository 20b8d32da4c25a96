//! Collects the measurements that advice is based on.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::{LogicalPlanBuilder, ident};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::AdviceOptions;
use super::clustering::{self, Clustering};
use super::lateness::{self, Lateness};
use crate::drift::{DriftKind, grouping_key};
use crate::engine::{Inspection, Rebuild};
use crate::error::Result;
use crate::insight::Audit;
use crate::insight::examine::BuiltModel;
use crate::insight::scale::{DAY, Scale, points};
use crate::ivm::{self, Delta};
use crate::prune::{Bucket, Calendar, Granularity};
use crate::sql::lineage::varying_function;
use crate::strategy::{WriteMode, repeated_key};
use crate::table::{AsOf, Version};

/// How many runs are considered. Older ones say little about the model as it is now.
const RUNS: usize = 20;
/// Fewer for a non-incremental table, since each build must be compared with the previous one.
const COMPARED_BUILDS: usize = 3;

#[derive(Default)]
pub(super) struct Measurements {
    pub is_incremental: bool,
    /// Whether statements from a macro apply its batches.
    pub is_scripted: bool,
    pub is_mirror: bool,
    /// Whether it is a plain table whose runs mostly compute only what has changed.
    pub is_refreshed: bool,
    pub rows: u64,
    pub bytes: u64,
    pub window: Option<Duration>,
    /// The last full build's time and rows.
    pub build: Option<(Duration, u64)>,
    /// The latest runs after the first, newest first.
    pub runs: Vec<RunSummary>,
    /// The model's key. Empty unless it is unique in the table.
    pub key: Vec<String>,
    /// Whether the strategy replaces whole partitions or groups of rows.
    pub replaces_groups: bool,
    pub event_time: Option<EventTime>,
    pub lateness: Option<Lateness>,
    /// The effective lookback: how far below the greatest stored value a row is still selected. `None` if unlimited.
    pub reach: Option<i64>,
    /// How long one batch of a microbatch model is.
    pub batch_span: Option<i64>,
    pub clustering: Option<Clustering>,
    pub audit: Option<Audit>,
    pub hazards: Vec<String>,
    /// Whether `auto` could apply a change to the largest input incrementally.
    pub suits_auto: bool,
}

/// What one run did.
pub(super) struct RunSummary {
    /// How many rows the table had before.
    pub stored: u64,
    pub added: u64,
    /// Stored rows that it replaced or removed.
    pub retired: u64,
    pub elapsed: Duration,
}

pub(super) struct EventTime {
    pub column: String,
    pub is_date: bool,
    pub first_day: chrono::NaiveDate,
    /// How many days have rows.
    pub days: u64,
    pub median_day: u64,
    pub largest_day: u64,
}

impl Measurements {
    /// `None` if the model has no table.
    pub fn measure<'a>(
        model: Inspection,
        options: &'a AdviceOptions,
        audit: Option<&'a Audit>,
    ) -> BoxFuture<'a, Result<Option<Self>>> {
        Box::pin(async move {
            let Some(table) = model.table().await? else {
                return Ok(None);
            };
            model.prepare(None).await?;
            let query = match model.microbatch() {
                Some(_) => model.plain_query().await?,
                None => model.query(None).await?,
            };
            let examined = BuiltModel::new(model.clone(), table.clone(), query).await?;
            let history = table.history(usize::MAX).await?;
            let build = history.iter().find(|it| it.is_build() || it.number == 0);
            let (key, is_unique) = key(&examined, options).await?;
            let event_time = examined.event_time(options.event_time.as_deref()).await?;
            let mut facts = Self {
                is_incremental: model.is_incremental(),
                is_scripted: model.is_scripted(),
                is_mirror: model.is_mirror() && !model.is_table(),
                is_refreshed: model.is_mirror()
                    && model.is_table()
                    && is_mostly_refreshed(&history),
                rows: table.files().live_rows().await?,
                bytes: table.files().bytes(),
                window: options.window,
                build: build.and_then(|it| first_build(it, &history)),
                replaces_groups: model.write_mode() == WriteMode::ReplacePartitions
                    || model.write_mode() == WriteMode::ReplaceGroups && !is_unique,
                key: if is_unique { key } else { Vec::new() },
                reach: reach(&examined),
                batch_span: batch_span(&model),
                audit: audit.cloned(),
                hazards: examined
                    .hazards
                    .iter()
                    .map(|hazard| hazard.text.clone())
                    .collect(),
                suits_auto: suits_auto(&model).await?,
                ..Self::default()
            };
            let runs = history
                .iter()
                .filter(|it| it.is_run())
                .take(RUNS + 1)
                .collect_vec();
            facts.runs = match facts.is_incremental {
                true => increments(&history, facts.rows),
                false => builds(&examined, &runs, &facts.key).await?,
            };
            if let Some(column) = &event_time {
                facts.event_time = Some(days(&examined, column).await?);
            }
            facts.lateness = lateness::measure(&examined, event_time.as_deref(), &runs).await?;
            facts.clustering = clustering::measure(&examined, &facts.key, &runs).await?;
            Ok(Some(facts))
        })
    }

    /// The last full build's time, scaled to the rows that the table has now.
    pub fn rebuild_time(&self) -> Option<Duration> {
        let (time, rows) = self.build?;
        Some(
            time.max(Duration::from_millis(1))
                .mul_f64((self.rows as f64 / rows.max(1) as f64).clamp(1.0, 1e6)),
        )
    }

    /// Whether the table has drifted, or its filter and strategy are unsafe together.
    pub fn is_wrong(&self) -> bool {
        !self.hazards.is_empty()
            || self
                .audit
                .as_ref()
                .is_some_and(|it| !it.findings.is_empty())
    }

    pub fn drift(&self, kind: DriftKind) -> u64 {
        self.audit.as_ref().map_or(0, |audit| audit.count(kind))
    }
}

fn is_mostly_refreshed(history: &[Version]) -> bool {
    let runs = history.iter().filter(|it| it.is_run() && it.number > 0);
    let (builds, others): (Vec<&Version>, Vec<_>) = runs.take(RUNS).partition(|it| it.is_build());
    others.len() > builds.len()
}

/// The time and rows of a full build. That of a microbatch model spans many commits, each of which only adds rows.
fn first_build(build: &Version, history: &[Version]) -> Option<(Duration, u64)> {
    let later = history.iter().rev().filter(|it| it.number > build.number);
    let follows = |(a, b): &(&Version, &Version)| {
        b.operation == "MICROBATCH"
            && b.figures
                .zip(a.figures)
                .is_some_and(|(b, a)| b.bytes_written > a.bytes_written && b.rows_deleted == 0)
    };
    let parts = [build]
        .into_iter()
        .chain(later)
        .tuple_windows()
        .take_while(follows)
        .map(|(_, next)| next);
    let (mut rows, mut end) = (build.figures?.rows_inserted, build.time);
    for part in parts {
        (rows, end) = (rows + part.figures?.rows_inserted, part.time);
    }
    Some((
        build.elapsed? + (end - build.time).to_std().unwrap_or_default(),
        rows,
    ))
}

/// The model's key, as the table's columns, and whether no two rows share it.
async fn key(model: &BuiltModel, options: &AdviceOptions) -> Result<(Vec<String>, bool)> {
    let own = model
        .model
        .strategy()
        .map(|it| it.key_columns().to_vec())
        .unwrap_or_default();
    let names = [options.key.clone(), own, grouping_key(model.query.schema())]
        .into_iter()
        .find(|key| !key.is_empty());
    let Some(key) = names.and_then(|names| {
        names
            .iter()
            .map(|name| model.column(name))
            .collect::<Option<Vec<_>>>()
    }) else {
        return Ok((Vec::new(), false));
    };
    let (planner, rows) = (model.model.planner(), model.model.scan(&model.table)?);
    // Under append, duplicate keys are the very problem that a merge would fix, so the key still counts.
    let is_unique = model.model.write_mode() == WriteMode::Append
        || repeated_key(&planner, rows, key.iter().map(ident).collect())
            .await?
            .is_none();
    Ok((key, is_unique))
}

fn batch_span(model: &Inspection) -> Option<i64> {
    let span = model.microbatch()?.calendar.span(0)?;
    Some(span.end - span.start)
}

fn reach(model: &BuiltModel) -> Option<i64> {
    if let Some(settings) = model.model.microbatch() {
        let span = batch_span(&model.model)?;
        return (!settings.follows_inputs).then(|| span * i64::from(settings.lookback));
    }
    let mark = model.filter.marks.first()?;
    Some(mark.lookback? - i64::from(!mark.bound.is_inclusive))
}

/// The runs since the last full build.
fn increments(history: &[Version], mut rows: u64) -> Vec<RunSummary> {
    let mut runs = Vec::new();
    for version in history
        .iter()
        .take_while(|it| !it.is_build() && it.restored.is_none())
    {
        let Some(figures) = version.figures else {
            continue;
        };
        rows = (rows + figures.rows_deleted).saturating_sub(figures.rows_inserted);
        if version.is_run() && rows > 0 {
            runs.push(RunSummary {
                stored: rows,
                added: figures.rows_inserted.saturating_sub(figures.rows_deleted),
                retired: figures.rows_updated + figures.rows_deleted,
                elapsed: version.elapsed.unwrap_or_default(),
            });
        }
    }
    runs.truncate(RUNS);
    runs
}

/// What each of a non-incremental table's latest builds changed.
async fn builds(model: &BuiltModel, runs: &[&Version], key: &[String]) -> Result<Vec<RunSummary>> {
    let (mut found, mut newer) = (Vec::new(), model.table.clone());
    for (run, earlier) in runs.iter().tuple_windows().take(COMPARED_BUILDS) {
        let Ok(older) = model
            .table
            .as_of(AsOf::Version(earlier.number), &Arc::default())
            .await
        else {
            break;
        };
        if older.schema() != newer.schema() || older.is_view() {
            break;
        }
        let rebuild = Rebuild {
            rows: model.model.scan(&newer)?,
            query: model.query.clone(),
        };
        let drift = model
            .model
            .compare(&older, &rebuild, key)
            .await?
            .0
            .run()
            .await?;
        let retired = drift.count(DriftKind::Changed)
            + drift.count(DriftKind::NoLongerProduced)
            + drift.count(DriftKind::InsertedTwice);
        if retired + drift.count(DriftKind::NeverSelected) > 0 {
            found.push(RunSummary {
                stored: drift.stored_rows,
                added: drift.rebuilt_rows.saturating_sub(drift.stored_rows),
                retired,
                elapsed: run.elapsed.unwrap_or_default(),
            });
        }
        newer = Arc::new(older);
    }
    Ok(found)
}

async fn days(model: &BuiltModel, column: &str) -> Result<EventTime> {
    let day = Bucket::Time(Calendar::utc(Granularity::Day)).expr(ident(column));
    let days =
        LogicalPlanBuilder::new(model.model.scan(&model.table)?).aggregate([day], [count_all()])?;
    let days = model.model.planner().collect(days.build()?).await?;
    let sizes = days
        .column(1)
        .as_primitive::<Int64Type>()
        .values()
        .iter()
        .map(|rows| *rows as u64)
        .sorted()
        .collect_vec();
    let first = points(days.column(0)).and_then(|days| days.iter().flatten().min());
    Ok(EventTime {
        column: column.to_owned(),
        is_date: model.type_of(column) == Some(&DataType::Date32),
        first_day: first
            .and_then(chrono::DateTime::from_timestamp_micros)
            .unwrap_or_default()
            .date_naive(),
        days: sizes.len() as u64,
        median_day: sizes
            .get(sizes.len().saturating_sub(1) / 2)
            .copied()
            .unwrap_or(0),
        largest_day: sizes.last().copied().unwrap_or(0),
    })
}

async fn suits_auto(model: &Inspection) -> Result<bool> {
    let query = model.plain_query().await?;
    let scans = crate::exec::scans(&query);
    let inputs: Option<Vec<_>> = scans
        .iter()
        .map(|scan| {
            Some((
                model
                    .input(scan)
                    .filter(|_| !model.name().is_scanned_by(scan))?,
                scan,
            ))
        })
        .collect();
    let Some((input, scan)) = inputs
        .into_iter()
        .flatten()
        .max_by_key(|(input, _)| input.bytes())
    else {
        return Ok(false);
    };
    let changes = [(scan.table_name.clone(), Delta::any(input.rows_of(&[])?))].into();
    Ok(varying_function(&query).is_none()
        && ivm::obstacle(&model.delta_planner().prepare(query)?, &changes).is_none())
}

/// Rounds `lateness` up to whole days, if it is a time.
pub(super) fn rounded_up(lateness: i64, scale: Scale) -> i64 {
    match scale {
        Scale::Time => (lateness.saturating_add(DAY - 1) / DAY).saturating_mul(DAY),
        Scale::Number => lateness,
    }
}
