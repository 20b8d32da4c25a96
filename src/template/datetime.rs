//! The everyday part of Python's `datetime` and `date`.

use std::cmp::Ordering;
use std::fmt::{self, Write};
use std::sync::Arc;

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, Timelike};
use chrono_tz::Tz;
use minijinja::value::{DynObject, Kwargs, Object, ObjectRepr, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::invalid;

/// A `date`, or a `datetime` without or with a zone.
#[derive(Debug, Clone, Copy)]
pub(super) enum Moment {
    Date(NaiveDate),
    Naive(NaiveDateTime),
    Zoned(DateTime<Tz>),
}

impl Moment {
    fn local(self) -> NaiveDateTime {
        match self {
            Self::Date(date) => date.and_time(NaiveTime::MIN),
            Self::Naive(time) => time,
            Self::Zoned(time) => time.naive_local(),
        }
    }

    fn microsecond(self) -> u32 {
        self.local().nanosecond() / 1000
    }

    fn strftime(self, format: &str) -> Result<String, Error> {
        // Python's %f is microseconds and chrono's is nanoseconds.
        let ours = format.split("%%").map(|part| part.replace("%f", "%6f"));
        let ours = ours.collect::<Vec<_>>().join("%%");
        let mut text = String::new();
        match self {
            Self::Zoned(time) => write!(text, "{}", time.format(&ours)),
            _ => write!(text, "{}", self.local().format(&ours)),
        }
        .map_err(|_| invalid(format!("`{format}` is not a valid format for strftime")))?;
        Ok(text)
    }

    fn isoformat(self, separator: &str) -> String {
        let local = self.local();
        let clock = match (self, self.microsecond()) {
            (Self::Date(date), _) => return date.to_string(),
            (_, 0) => local.format("%H:%M:%S"),
            _ => local.format("%H:%M:%S%.6f"),
        };
        let offset = match self {
            Self::Zoned(time) => time.format("%:z").to_string(),
            _ => String::new(),
        };
        format!("{}{separator}{clock}{offset}", local.date())
    }

    /// `replace(tzinfo=none)`, the usual way to print a time without its offset.
    fn replace(self, args: &[Value]) -> Result<Self, Error> {
        let (named,): (Kwargs,) = from_args(args)?;
        if named.args().eq(["tzinfo"]) && named.get::<Value>("tzinfo")?.is_none() {
            return Ok(Self::Naive(self.local()));
        }
        Err(invalid("replace() on a time supports only tzinfo=none"))
    }
}

impl Object for Moment {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let local = self.local();
        Some(match key.as_str()? {
            "year" => local.year().into(),
            "month" => local.month().into(),
            "day" => local.day().into(),
            "hour" => local.hour().into(),
            "minute" => local.minute().into(),
            "second" => local.second().into(),
            "microsecond" => self.microsecond().into(),
            _ => return None,
        })
    }

    fn call_method(
        self: &Arc<Self>,
        _: &mut State<'_, '_>,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        Ok(match (method, args) {
            ("strftime", _) => self.strftime(from_args::<(&str,)>(args)?.0)?.into(),
            ("isoformat", _) => {
                let (separator,): (Option<&str>,) = from_args(args)?;
                self.isoformat(separator.unwrap_or("T")).into()
            }
            ("date", []) => Value::from_object(Self::Date(self.local().date())),
            ("weekday", []) => self.local().weekday().num_days_from_monday().into(),
            ("replace", _) => Value::from_object(self.replace(args)?),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        })
    }

    fn custom_cmp(self: &Arc<Self>, other: &DynObject) -> Option<Ordering> {
        Some(match (**self, *other.downcast_ref::<Self>()?) {
            (Self::Zoned(ours), Self::Zoned(theirs)) => ours.cmp(&theirs),
            (ours, theirs) => ours.local().cmp(&theirs.local()),
        })
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.isoformat(" "))
    }
}

/// `modules.datetime`, with the two constructors that configs use for `begin`.
pub(super) fn module() -> Value {
    Value::from_pairs([
        ("date", Value::from_function(date)),
        ("datetime", Value::from_function(datetime)),
    ])
}

fn day_of(year: i32, month: u32, day: u32) -> Result<NaiveDate, Error> {
    NaiveDate::from_ymd_opt(year, month, day)
        .ok_or_else(|| invalid(format!("{year}-{month}-{day} is not a date")))
}

fn date(year: i32, month: u32, day: u32) -> Result<Value, Error> {
    Ok(Value::from_object(Moment::Date(day_of(year, month, day)?)))
}

fn datetime(
    year: i32,
    month: u32,
    day: u32,
    clock: minijinja::value::Rest<u32>,
) -> Result<Value, Error> {
    let part = |index: usize| clock.get(index).copied().unwrap_or(0);
    day_of(year, month, day)?
        .and_hms_micro_opt(part(0), part(1), part(2), part(3))
        .map(|time| Value::from_object(Moment::Naive(time)))
        .ok_or_else(|| invalid("datetime() was given a time of day that does not exist"))
}
