//! The parts of a date or time, by their many names.

use datafusion::common::DataFusionError;

use super::civil::{MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND};
use crate::sql::functions::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    IsoYear,
    YearWeek,
    Era,
    Epoch,
    Julian,
    /// The offset from UTC, or its hours or minutes: all zero, as the session is in UTC.
    Offset,
}

/// A length of time, in the field of an interval that holds it.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Step {
    Micros(i64),
    Days(i64),
    Months(i64),
}

impl Unit {
    /// By one of DuckDB's names.
    pub fn find(name: &str) -> Option<Self> {
        Some(match name.to_ascii_lowercase().as_str() {
            "microsecond" | "microseconds" | "us" | "usec" | "usecs" | "usecond" | "useconds" => {
                Self::Microsecond
            }
            "millisecond" | "milliseconds" | "ms" | "msec" | "msecs" | "msecond" | "mseconds" => {
                Self::Millisecond
            }
            "second" | "seconds" | "s" | "sec" | "secs" => Self::Second,
            "minute" | "minutes" | "m" | "min" | "mins" => Self::Minute,
            "hour" | "hours" | "h" | "hr" | "hrs" => Self::Hour,
            "day" | "days" | "d" | "dayofmonth" => Self::Day,
            "week" | "weeks" | "w" | "weekofyear" => Self::Week,
            "month" | "months" | "mon" | "mons" => Self::Month,
            "quarter" | "quarters" => Self::Quarter,
            "year" | "years" | "y" | "yr" | "yrs" => Self::Year,
            "decade" | "decades" | "dec" | "decs" => Self::Decade,
            "century" | "centuries" | "c" | "cent" => Self::Century,
            "millennium" | "millennia" | "millenniums" | "millenium" | "mil" | "mils" => {
                Self::Millennium
            }
            "dow" | "dayofweek" | "weekday" => Self::DayOfWeek,
            "isodow" => Self::IsoDayOfWeek,
            "doy" | "dayofyear" => Self::DayOfYear,
            "isoyear" => Self::IsoYear,
            "yearweek" => Self::YearWeek,
            "era" => Self::Era,
            "epoch" => Self::Epoch,
            "julian" | "jd" => Self::Julian,
            "timezone" | "timezone_hour" | "timezone_minute" => Self::Offset,
            _ => return None,
        })
    }

    /// By one of DuckDB's, Snowflake's or BigQuery's names.
    pub fn parse(name: &str) -> Result<Self> {
        let foreign = || match name.to_ascii_lowercase().as_str() {
            "mi" => Some(Self::Minute),
            "hh" => Some(Self::Hour),
            "dd" => Some(Self::Day),
            "wk" | "isoweek" | "weekiso" => Some(Self::Week),
            "mm" => Some(Self::Month),
            "q" | "qtr" => Some(Self::Quarter),
            "yy" | "yyyy" => Some(Self::Year),
            "dayofweekiso" => Some(Self::IsoDayOfWeek),
            _ => None,
        };
        Self::find(name).or_else(foreign).ok_or_else(|| {
            plan_datafusion_err!(
                "'{name}' is not a unit of time; use year, quarter, month, week, day, hour, \
                 minute, second, millisecond or microsecond"
            )
        })
    }

    /// The length of a unit that an interval can count.
    #[inline]
    pub fn length(self) -> Option<Step> {
        Some(match self {
            Self::Microsecond => Step::Micros(1),
            Self::Millisecond => Step::Micros(1000),
            Self::Second => Step::Micros(MICROS_PER_SECOND),
            Self::Minute => Step::Micros(MICROS_PER_MINUTE),
            Self::Hour => Step::Micros(MICROS_PER_HOUR),
            Self::Day => Step::Days(1),
            Self::Week => Step::Days(7),
            Self::Month => Step::Months(1),
            Self::Quarter => Step::Months(3),
            Self::Year => Step::Months(12),
            Self::Decade => Step::Months(120),
            Self::Century => Step::Months(1200),
            Self::Millennium => Step::Months(12_000),
            _ => return None,
        })
    }

    /// How often the part changes.
    #[inline(always)]
    pub fn step(self) -> Result<Step> {
        let like = match self {
            Self::DayOfWeek | Self::IsoDayOfWeek | Self::DayOfYear | Self::Julian => Self::Day,
            Self::IsoYear => Self::Year,
            Self::YearWeek => Self::Week,
            Self::Epoch => Self::Second,
            other => other,
        };
        like.length().ok_or_else(|| self.not_a_length())
    }

    #[cold]
    fn not_a_length(self) -> DataFusionError {
        plan_datafusion_err!("{} is not a length of time", self.name())
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// The argument that names a unit.
pub(super) enum UnitArg {
    Constant(Unit),
    /// Text that may differ from row to row, or NULL.
    Varying(Expr),
}

impl UnitArg {
    pub fn new(arg: Typed) -> Result<Self> {
        let Some(value) = constant::value(&arg) else {
            return implicit(arg, &TEXT, "a unit of time").map(Self::Varying);
        };
        match value.try_as_str().flatten() {
            Some(name) => Unit::parse(name).map(Self::Constant),
            None if value.is_null() => constant::null(&TEXT).map(Self::Varying),
            None => plan_err!("a unit of time is text such as 'day', not {value}"),
        }
    }

    /// Calls `run` for each row of `args`.
    pub fn call(
        self,
        name: &str,
        returns: DataType,
        args: Vec<Expr>,
        run: impl Fn(Unit, &Row) -> Result<Cell<'static>> + Send + Sync + 'static,
    ) -> Expr {
        self.call_with(name, returns, args, |kernel, _| kernel, run)
    }

    /// The same, with the fast path that `improve` gives the kernel of a constant unit.
    pub fn call_with(
        self,
        name: &str,
        returns: DataType,
        mut args: Vec<Expr>,
        improve: fn(Kernel, Unit) -> Kernel,
        run: impl Fn(Unit, &Row) -> Result<Cell<'static>> + Send + Sync + 'static,
    ) -> Expr {
        let (name, fixed) = match self {
            Self::Constant(unit) => (format!("{name}_{}", unit.name()), Some(unit)),
            Self::Varying(unit) => {
                args.push(unit);
                (name.to_owned(), None)
            }
        };
        let kernel = Kernel::rows(name, returns, move |row| {
            let unit = match fixed {
                Some(unit) => unit,
                None => Unit::parse(row.text(row.len() - 1))?,
            };
            run(unit, row)
        });
        match fixed {
            Some(unit) => improve(kernel, unit).call(args),
            None => kernel.call(args),
        }
    }
}
