//! Decides which batches a run builds.

use std::collections::HashSet;
use std::ops::Range;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Utc};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use itertools::Itertools;

use super::state::BatchState;
use crate::error::{Error, Result};
use crate::exec::Planner;
use crate::prune::Bucket;
use crate::strategy::{Batch, Microbatch, beyond_calendar};

const MOST_BATCHES: i64 = 200_000;

/// Which batches of a microbatch model a run builds. Other models ignore it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Batches {
    /// The current batch, those within the lookback, and every unfinished one since `begin`.
    #[default]
    Due,
    /// Those that overlap this range of the model's local time: dbt's event-time flags.
    Between(Range<NaiveDateTime>),
    /// Those that overlap any of these time ranges, such as the ones that failed before.
    Only(Vec<Range<DateTime<Utc>>>),
}

/// The batches of one run, oldest first.
#[derive(Debug, Default)]
pub(super) struct Schedule {
    pub build: Vec<Batch>,
    /// Old ones that hold rows from before the table had a batch state, and are left alone.
    pub inherited: Vec<Batch>,
}

impl Schedule {
    /// `stored` is a scan of the table that the run adds to, with its batch state.
    pub async fn new(
        settings: &Microbatch,
        choice: &Batches,
        planner: &Planner,
        stored: Option<(LogicalPlan, &BatchState)>,
    ) -> Result<Self> {
        let instant = |local| settings.instant(local);
        let spans = match choice {
            Batches::Due => return Self::due(settings, planner, stored).await,
            Batches::Between(range) if range.is_empty() => {
                return Err(Error::Config(format!(
                    "the event-time end, {}, must be after its start, {}",
                    range.end, range.start
                )));
            }
            Batches::Between(range) => {
                Vec::from_iter(Some(instant(range.start)?..instant(range.end)?))
            }
            Batches::Only(ranges) => ranges
                .iter()
                .map(|range| range.start.timestamp_micros()..range.end.timestamp_micros())
                .collect(),
        };
        let periods: Vec<_> = spans
            .iter()
            .map(|span| periods(settings, span))
            .try_collect()?;
        if periods
            .iter()
            .map(|range| range.end - range.start)
            .sum::<i64>()
            > MOST_BATCHES
        {
            return Err(too_many(
                "narrow the event-time start and end, move begin later",
            ));
        }
        Ok(Self {
            build: batches(settings, periods.into_iter().flatten().sorted().dedup())?,
            inherited: Vec::new(),
        })
    }

    async fn due(
        settings: &Microbatch,
        planner: &Planner,
        stored: Option<(LogicalPlan, &BatchState)>,
    ) -> Result<Self> {
        let all = all_batches(settings, planner)?;
        let refusal = || {
            too_many(&format!(
                "check begin, which is {}; move it later",
                settings.begin
            ))
        };
        let Some((rows, state)) = stored else {
            let build = if all.end - all.start > MOST_BATCHES {
                Err(refusal())
            } else {
                batches(settings, all)
            };
            return Ok(Self {
                build: build?,
                inherited: Vec::new(),
            });
        };
        let recent = all.end - 1 - i64::from(settings.lookback);
        let due = all.map(|period| Batch::new(settings.calendar, period));
        let due = due.filter_ok(|batch| {
            batch.period >= recent && !settings.follows_inputs || !state.is_finished(batch)
        });
        let due: Vec<_> = due.take(MOST_BATCHES as usize + 1).try_collect()?;
        if due.len() > MOST_BATCHES as usize {
            return Err(refusal());
        }
        let is_unknown = |batch: &Batch| batch.period < recent && !state.has_record(batch);
        let occupied = match due
            .iter()
            .filter(|batch| is_unknown(batch))
            .minmax_by_key(|batch| batch.period)
            .into_option()
        {
            Some((first, last)) => occupied(settings, planner, rows, &first.until(last)).await?,
            None => HashSet::new(),
        };
        let (inherited, build) = due
            .into_iter()
            .partition(|batch| is_unknown(batch) && occupied.contains(&batch.period));
        Ok(Self { build, inherited })
    }
}

/// The numbers of the batches from `begin` to the current one.
pub(super) fn all_batches(settings: &Microbatch, planner: &Planner) -> Result<Range<i64>> {
    let begin = settings.instant(settings.begin)?;
    periods(settings, &(begin..planner.now().timestamp_micros()))
}

/// The numbers of the batches that overlap `span`: at least the one in which it starts.
fn periods(settings: &Microbatch, span: &Range<i64>) -> Result<Range<i64>> {
    let period = |instant| {
        settings
            .calendar
            .period(instant)
            .ok_or_else(beyond_calendar)
    };
    let first = period(span.start)?;
    Ok(first..period(span.end - 1)?.max(first) + 1)
}

fn batches(settings: &Microbatch, periods: impl Iterator<Item = i64>) -> Result<Vec<Batch>> {
    periods
        .map(|period| Batch::new(settings.calendar, period))
        .collect()
}

fn too_many(way_out: &str) -> Error {
    Error::Config(format!(
        "this run would build more than 200,000 batches; {way_out}, or choose a larger batch_size"
    ))
}

/// The numbers of the batches within `range` that hold any of `rows`.
async fn occupied(
    settings: &Microbatch,
    planner: &Planner,
    rows: LogicalPlan,
    range: &Batch,
) -> Result<HashSet<i64>> {
    let (event_time, _) = settings.column(rows.schema())?;
    let rows = LogicalPlanBuilder::new(range.filter(rows, event_time.clone())?);
    let starts = planner
        .collect(
            rows.project([Bucket::Time(settings.calendar).expr(event_time)])?
                .distinct()?
                .build()?,
        )
        .await?;
    Ok(periods_of(settings, &starts))
}

/// The numbers of the batches that hold the times in the first column of `starts`.
pub(super) fn periods_of(settings: &Microbatch, starts: &RecordBatch) -> HashSet<i64> {
    let period = |row| {
        let start = match ScalarValue::try_from_array(starts.column(0), row).ok()? {
            ScalarValue::TimestampMicrosecond(start, _) => start?,
            ScalarValue::Date32(day) => settings
                .calendar
                .instant(NaiveDate::from_epoch_days(day?)?.and_time(NaiveTime::MIN))?,
            _ => return None,
        };
        settings.calendar.period(start)
    };
    (0..starts.num_rows()).filter_map(period).collect()
}
