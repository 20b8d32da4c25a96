//! Microbatch: the rows of some time windows retire, and the batches built for them arrive.

use std::fmt;
use std::ops::Range;

use async_trait::async_trait;
use chrono::{DateTime, NaiveDateTime, NaiveTime, Utc};
use chrono_tz::Tz;
use datafusion::arrow::datatypes::{DataType, FieldRef, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, lit};
use futures::future::BoxFuture;

use super::partitions::Partitioning;
use super::{Change, Granularity, Increment, Strategy, WriteMode};
use crate::delta::type_name;
use crate::error::{Error, Result};
use crate::exec::{Planner, column_position, filter};
use crate::prune::{Bucket, Calendar};

/// Builds a table one time window at a time, each from a run of the model's query of its own.
#[derive(Debug, Clone)]
pub struct Microbatch {
    pub(crate) event_time: String,
    pub(crate) begin: NaiveDateTime,
    pub(crate) calendar: Calendar,
    pub(crate) lookback: u32,
    pub(crate) follows_inputs: bool,
    pub(crate) concurrent: bool,
}

impl Microbatch {
    /// Batches of one `batch_size` of the column `event_time`, from the one that holds `begin`.
    pub fn new(
        event_time: impl Into<String>,
        begin: NaiveDateTime,
        batch_size: Granularity,
    ) -> Self {
        Self {
            event_time: event_time.into(),
            begin,
            calendar: Calendar::utc(batch_size),
            lookback: 1,
            follows_inputs: false,
            concurrent: true,
        }
    }

    /// How many batches before the current one each run builds again, for late rows. The default is 1.
    pub fn lookback(self, lookback: u32) -> Self {
        Self {
            lookback,
            follows_inputs: false,
            ..self
        }
    }

    /// Builds again the batches that the changes to the model's inputs touch, however old, and no
    /// others. One that has lost a source file is left as it is, with a warning.
    pub fn auto_lookback(self) -> Self {
        Self {
            lookback: 0,
            follows_inputs: true,
            ..self
        }
    }

    /// Makes batches, and `begin`, follow this zone's clock. A timestamp with no zone counts as UTC.
    pub fn timezone(mut self, zone: Tz) -> Self {
        self.calendar.zone = zone;
        self
    }

    /// With `false`, batches run in order and each sees the table as the one before left it.
    pub fn concurrent(self, concurrent: bool) -> Self {
        Self { concurrent, ..self }
    }

    pub(crate) fn first_batch(&self) -> Result<Batch> {
        self.batch_at(self.instant(self.begin)?)
    }

    /// A local time of the model's zone, in microseconds since 1970.
    pub(crate) fn instant(&self, local: NaiveDateTime) -> Result<i64> {
        self.calendar.instant(local).ok_or_else(beyond_calendar)
    }

    /// The batch that holds `instant`.
    pub(crate) fn batch_at(&self, instant: i64) -> Result<Batch> {
        let period = self.calendar.period(instant).ok_or_else(beyond_calendar)?;
        Batch::new(self.calendar, period)
    }

    /// The strategy that replaces the rows of `batches`.
    pub(crate) fn replacing<'a>(&'a self, batches: &'a [Batch]) -> impl Strategy + 'a {
        let settings = self;
        ReplaceBatches { settings, batches }
    }

    /// The model's event time among `columns`.
    pub(crate) fn column(&self, columns: &DFSchema) -> Result<(Expr, FieldRef)> {
        let position = column_position("event_time", &self.event_time, columns)?;
        Ok((
            Expr::from(columns.qualified_field(position)),
            columns.fields()[position].clone(),
        ))
    }
}

/// One time window of a microbatch model. It displays as its start, such as `2024-03-09`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Batch {
    calendar: Calendar,
    pub(crate) period: i64,
    /// In microseconds since 1970.
    pub(crate) span: Range<i64>,
}

impl Batch {
    pub(crate) fn new(calendar: Calendar, period: i64) -> Result<Self> {
        Ok(Self {
            calendar,
            period,
            span: calendar.span(period).ok_or_else(beyond_calendar)?,
        })
    }

    /// One window over the years 1678 to 2261, which every type of timestamp holds.
    pub(crate) fn all_time(calendar: Calendar) -> Self {
        Self::spanning(calendar, -9_214_560_000_000_000..9_214_646_400_000_000)
    }

    /// A window that need not be one of the calendar's periods.
    pub(crate) fn spanning(calendar: Calendar, span: Range<i64>) -> Self {
        Self {
            calendar,
            period: 0,
            span,
        }
    }

    /// Its first instant, in the model's zone.
    pub fn start(&self) -> DateTime<Tz> {
        self.time(self.span.start)
    }

    /// The first instant after it.
    pub fn end(&self) -> DateTime<Tz> {
        self.time(self.span.end)
    }

    /// dbt's name for it: `2024`, `202403`, `20240309` or `20240309T13`.
    pub fn id(&self) -> String {
        let form = match self.calendar.unit {
            Granularity::Hour => "%Y%m%dT%H",
            Granularity::Day => "%Y%m%d",
            Granularity::Month => "%Y%m",
            Granularity::Year => "%Y",
        };
        self.start().format(form).to_string()
    }

    pub(crate) fn window(&self) -> Range<DateTime<Utc>> {
        self.start().to_utc()..self.end().to_utc()
    }

    /// One window from this batch's start to the end of `last`.
    pub(crate) fn until(&self, last: &Self) -> Self {
        Self {
            span: self.span.start..last.span.end,
            ..self.clone()
        }
    }

    /// The rows whose `event_time` lies in this batch.
    pub(crate) fn filter(&self, rows: LogicalPlan, event_time: Expr) -> Result<LogicalPlan> {
        let within = self.holds(event_time, rows.schema())?;
        filter(rows, within)
    }

    /// Whether `event_time` lies in this batch. The bounds have the column's own type, so that they prune.
    pub(crate) fn holds(&self, event_time: Expr, columns: &DFSchema) -> Result<Expr> {
        let [start, end] = self.bounds(&event_time, &event_time.get_type(columns)?)?;
        Ok(event_time
            .clone()
            .gt_eq(lit(start))
            .and(event_time.lt(lit(end))))
    }

    /// The first value in the batch, and the first after it.
    fn bounds(&self, event_time: &Expr, data_type: &DataType) -> Result<[ScalarValue; 2]> {
        let bound = |instant: i64| match data_type {
            DataType::Timestamp(unit, zone) => Ok(match unit {
                TimeUnit::Second => {
                    ScalarValue::TimestampSecond(Some(instant / 1_000_000), zone.clone())
                }
                TimeUnit::Millisecond => {
                    ScalarValue::TimestampMillisecond(Some(instant / 1000), zone.clone())
                }
                TimeUnit::Microsecond => {
                    ScalarValue::TimestampMicrosecond(Some(instant), zone.clone())
                }
                TimeUnit::Nanosecond => ScalarValue::TimestampNanosecond(
                    Some(instant.saturating_mul(1000)),
                    zone.clone(),
                ),
            }),
            // A date is a local day, and belongs to the batch in which that day begins.
            DataType::Date32 | DataType::Date64 => {
                let date = self.time(instant).date_naive();
                let begun = self
                    .calendar
                    .instant(date.and_time(NaiveTime::MIN))
                    .is_some_and(|midnight| midnight < instant);
                Ok(
                    ScalarValue::Date32(Some(date.to_epoch_days() + i32::from(begun)))
                        .cast_to(data_type)?,
                )
            }
            other => {
                let name = event_time
                    .try_as_col()
                    .map_or_else(|| event_time.to_string(), |column| column.name.clone());
                Err(Error::Config(format!(
                    "the event_time \"{name}\" is {}, and must be a date or timestamp; cast it in a model, and give that model the event_time",
                    type_name(other),
                )))
            }
        };
        Ok([bound(self.span.start)?, bound(self.span.end)?])
    }

    fn time(&self, instant: i64) -> DateTime<Tz> {
        DateTime::<Utc>::from_timestamp_micros(instant)
            .unwrap_or_default()
            .with_timezone(&self.calendar.zone)
    }
}

impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let form = if self.calendar.unit == Granularity::Hour {
            "%Y-%m-%d %H:%M"
        } else {
            "%Y-%m-%d"
        };
        self.start().format(form).fmt(f)
    }
}

/// An event time as a date, or as a timestamp in the unit that tables store.
pub(crate) fn in_microseconds(event_time: Expr, columns: &DFSchema) -> Result<Expr> {
    Ok(match event_time.get_type(columns)? {
        DataType::Timestamp(_, zone) => {
            event_time.cast_to(&DataType::Timestamp(TimeUnit::Microsecond, zone), columns)?
        }
        _ => event_time,
    })
}

pub(crate) fn beyond_calendar() -> Error {
    Error::Config("a batch lies beyond the calendar; check begin and Batches::Between".into())
}

/// Replaces the rows of `batches` with the batch, which must lie within them.
#[derive(Debug)]
struct ReplaceBatches<'a> {
    settings: &'a Microbatch,
    batches: &'a [Batch],
}

impl ReplaceBatches<'_> {
    fn change<'a>(&'a self, increment: &'a Increment) -> BoxFuture<'a, Result<Change>> {
        Box::pin(async move {
            let (column, field) = self.settings.column(increment.batch().schema())?;
            let mut starts = Vec::new();
            for batch in self.batches {
                let [start, end] = batch.bounds(&column, field.data_type())?;
                starts.extend((start < end).then(|| vec![lit(start)]));
            }
            if starts.is_empty() {
                return Ok(Change::none());
            }
            let windows = Partitioning(vec![(
                field.name().clone(),
                Bucket::Time(self.settings.calendar),
            )]);
            windows
                .retire(increment, &LogicalPlanBuilder::values(starts)?.build()?)
                .await?
                .arrive(increment.batch())
        })
    }
}

#[async_trait]
impl Strategy for ReplaceBatches<'_> {
    fn name(&self) -> &str {
        "microbatch"
    }

    fn write_mode(&self) -> WriteMode {
        WriteMode::ReplacePartitions
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        self.change(increment).await
    }

    async fn partitions(&self, _: &Planner, columns: &DFSchema) -> Result<Vec<Expr>> {
        Ok(vec![
            Bucket::Time(self.settings.calendar).expr(self.settings.column(columns)?.0),
        ])
    }
}
