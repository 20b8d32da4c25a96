//! Python's `datetime`, `date` and `time`.

use std::cmp::Ordering;
use std::fmt::Write;

use chrono::{
    DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, SubsecRound, TimeDelta, TimeZone,
    Timelike, Utc,
};
use chrono_tz::Tz;

use super::{Delta, Zone, out_of_range};
use crate::dbt::template::python::{Args, EvalError, Interpreter, Object, Operator, Result, Value};

const FIELDS: [&str; 8] = [
    "year",
    "month",
    "day",
    "hour",
    "minute",
    "second",
    "microsecond",
    "tzinfo",
];

/// Which of the three classes a [`Moment`] is of.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MomentKind {
    DateTime,
    Date,
    Time,
}

#[derive(Clone, Copy)]
pub struct Moment {
    shape: MomentKind,
    pub(super) local: NaiveDateTime,
    pub(super) zone: Option<Zone>,
}

impl From<NaiveDateTime> for Moment {
    fn from(local: NaiveDateTime) -> Self {
        Self::at(local, None)
    }
}

impl From<DateTime<Tz>> for Moment {
    fn from(time: DateTime<Tz>) -> Self {
        Self::at(
            time.naive_local(),
            Some(Zone::Named(time.timezone(), *time.offset())),
        )
    }
}

impl From<DateTime<Utc>> for Moment {
    fn from(time: DateTime<Utc>) -> Self {
        time.with_timezone(&Tz::UTC).into()
    }
}

impl Moment {
    pub(super) fn at(local: NaiveDateTime, zone: Option<Zone>) -> Self {
        Self {
            shape: MomentKind::DateTime,
            local: local.trunc_subsecs(6),
            zone,
        }
    }

    pub fn date(day: NaiveDate) -> Self {
        Self {
            shape: MomentKind::Date,
            ..Self::at(day.into(), None)
        }
    }

    pub fn time(time: NaiveTime) -> Self {
        Self {
            shape: MomentKind::Time,
            ..Self::at(NaiveDate::default().and_time(time), None)
        }
    }

    pub(super) fn of(value: &Value) -> Result<Self> {
        let found = value.defined()?.downcast::<Self>().copied();
        found
            .ok_or_else(|| EvalError::error(format!("{} is not a date or time", value.type_name())))
    }

    /// Python's years have four digits.
    pub(super) fn checked(self) -> Result<Self> {
        match self.local.year() {
            1..10_000 => Ok(self),
            _ => Err(out_of_range()),
        }
    }

    fn shifted(self, by: TimeDelta) -> Result<Self> {
        let local = self.local.checked_add_signed(by).ok_or_else(out_of_range)?;
        Self { local, ..self }.checked()
    }

    /// A time without a zone is taken for the machine's local time.
    fn utc(self) -> NaiveDateTime {
        let utc = match self.zone {
            Some(zone) => self.local.checked_sub_signed(zone.offset()),
            None => (chrono::Local.from_local_datetime(&self.local).earliest())
                .map(|time| time.naive_utc()),
        };
        utc.unwrap_or(self.local)
    }

    pub(super) fn in_zone(self, zone: Zone) -> Result<Self> {
        let zone = zone.at(self.utc());
        Self::at(self.utc(), Some(zone)).shifted(zone.offset())
    }

    /// Both times in comparable form. `None` if their classes differ, or only one has a zone.
    fn beside(self, other: &Value) -> Option<(NaiveDateTime, NaiveDateTime)> {
        let other = other
            .downcast::<Self>()
            .filter(|it| it.shape == self.shape)?;
        match (self.zone, other.zone) {
            (None, None) => Some((self.local, other.local)),
            (Some(_), Some(_)) => Some((self.utc(), other.utc())),
            _ => None,
        }
    }

    fn numbers(self) -> [i64; 7] {
        let time = self.local;
        let rest = [
            time.month(),
            time.day(),
            time.hour(),
            time.minute(),
            time.second(),
        ];
        let [month, day, hour, minute, second] = rest.map(i64::from);
        let micros = i64::from(time.nanosecond() / 1000);
        [time.year().into(), month, day, hour, minute, second, micros]
    }

    /// The indexes in [`FIELDS`] that its class has.
    fn fields(self) -> std::ops::Range<usize> {
        match self.shape {
            MomentKind::DateTime => 0..8,
            MomentKind::Date => 0..3,
            MomentKind::Time => 3..8,
        }
    }

    pub(super) fn replace(self, mut args: Args) -> Result<Self> {
        if self.shape == MomentKind::Time {
            args.positional
                .splice(..0, [Value::None, Value::None, Value::None]);
        }
        let (given, mut numbers) = (args.bind(FIELDS)?, [0_u32; 7]);
        for ((number, ours), given) in numbers.iter_mut().zip(self.numbers()).zip(&given) {
            *number = given.int_or(ours)?.try_into().map_err(|_| out_of_range())?;
        }
        let [year, month, day, hour, minute, second, micros] = numbers;
        let local = NaiveDate::from_ymd_opt(year.cast_signed(), month, day)
            .and_then(|day| day.and_hms_micro_opt(hour, minute, second, micros))
            .ok_or_else(out_of_range)?;
        let zone = match &given[7].value {
            None => self.zone,
            Some(Value::None) => None,
            Some(zone) => Some(Zone::of(zone)?),
        };
        Self {
            local,
            zone,
            ..self
        }
        .checked()
    }

    pub fn strftime(self, format: &str) -> Result<String> {
        let offset = self.zone.map(|it| it.offset_text("")).unwrap_or_default();
        let name = self.zone.map(Zone::abbreviation).unwrap_or_default();
        // Python's %f is microseconds and chrono's is nanoseconds.
        let ours = |part: &str| {
            part.replace("%f", "%6f")
                .replace("%z", &offset)
                .replace("%Z", &name)
        };
        let ours = format.split("%%").map(ours).collect::<Vec<_>>().join("%%");
        let mut text = String::new();
        write!(text, "{}", self.local.format(&ours))
            .map_err(|_| EvalError::error(format!("`{format}` is not a format for strftime")))?;
        Ok(text)
    }

    fn isoformat(self, separator: &str, precision: &str) -> String {
        let clock = self.local.format(match precision {
            "hours" => "%H",
            "minutes" => "%H:%M",
            "milliseconds" => "%H:%M:%S%.3f",
            "microseconds" => "%H:%M:%S%.6f",
            "auto" if self.local.nanosecond() != 0 => "%H:%M:%S%.6f",
            _ => "%H:%M:%S",
        });
        let offset = self.zone.map(|it| it.offset_text(":")).unwrap_or_default();
        match self.shape {
            MomentKind::DateTime => format!("{}{separator}{clock}{offset}", self.local.date()),
            MomentKind::Date => self.local.date().to_string(),
            MomentKind::Time => format!("{clock}{offset}"),
        }
    }
}

impl Object for Moment {
    fn type_name(&self) -> &'static str {
        match (self.shape, self.zone) {
            (MomentKind::DateTime, None) => "a datetime",
            (MomentKind::DateTime, Some(_)) => "a datetime with a zone",
            (MomentKind::Date, _) => "a date",
            (MomentKind::Time, _) => "a time",
        }
    }

    fn text(&self) -> String {
        self.isoformat(" ", "auto")
    }

    fn repr(&self) -> String {
        let numbers = self.numbers();
        let end = numbers
            .iter()
            .rposition(|it| *it != 0)
            .map_or(5, |at| 5.max(at + 1));
        let (class, shown) = match self.shape {
            MomentKind::DateTime => ("datetime", &numbers[..end]),
            MomentKind::Date => ("date", &numbers[..3]),
            MomentKind::Time => ("time", &numbers[3..end]),
        };
        let mut parts: Vec<String> = shown.iter().map(i64::to_string).collect();
        parts.extend(self.zone.map(|zone| format!("tzinfo={}", zone.repr())));
        format!("datetime.{class}({})", parts.join(", "))
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        let index = self.fields().find(|index| FIELDS[*index] == name)?;
        Some(match self.numbers().get(index) {
            Some(number) => Value::from(*number),
            None => self.zone.map(Value::object).into(),
        })
    }

    fn attributes(&self) -> Vec<String> {
        self.fields()
            .map(|index| FIELDS[index].to_owned())
            .collect()
    }

    fn methods(&self) -> &'static str {
        match self.shape {
            MomentKind::DateTime => {
                "strftime isoformat replace weekday isoweekday isocalendar toordinal ctime \
                 date time timestamp astimezone utcoffset tzname"
            }
            MomentKind::Date => {
                "strftime isoformat replace weekday isoweekday isocalendar toordinal ctime"
            }
            MomentKind::Time => "strftime isoformat replace",
        }
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, mut args: Args) -> Result<Value> {
        let local = self.local;
        Ok(match name {
            "strftime" => self.strftime(args.bind(["format"])?[0].text()?)?.into(),
            "ctime" => self.strftime("%c")?.into(),
            "isoformat" => {
                if self.shape == MomentKind::Time {
                    args.positional.insert(0, Value::None);
                }
                let [separator, precision] = args.bind(["sep", "timespec"])?;
                let separator = separator.optional_text()?.unwrap_or("T");
                (self.isoformat(separator, precision.optional_text()?.unwrap_or("auto"))).into()
            }
            "replace" => Value::object(self.replace(args)?),
            "weekday" => local.weekday().num_days_from_monday().into(),
            "isoweekday" => local.weekday().number_from_monday().into(),
            "isocalendar" => Value::object(IsoDate([
                local.iso_week().year().into(),
                local.iso_week().week().into(),
                local.weekday().number_from_monday().into(),
            ])),
            "toordinal" => i64::from(local.num_days_from_ce()).into(),
            "date" => Value::object(Self::date(local.date())),
            "time" => Value::object(Self::time(local.time())),
            "timestamp" => Value::Float(self.utc().and_utc().timestamp_micros() as f64 / 1e6),
            "astimezone" => Value::object(self.in_zone(match args.bind(["tz"])?[0].given() {
                Some(zone) => Zone::of(zone)?,
                None => Zone::Fixed(chrono::Local.offset_from_utc_datetime(&self.utc())),
            })?),
            "utcoffset" => self.zone.map(|it| Value::object(Delta(it.offset()))).into(),
            _ => self.zone.map(Zone::abbreviation).into(),
        })
    }

    fn compare(&self, other: &Value) -> Option<Ordering> {
        self.beside(other).map(|(ours, theirs)| ours.cmp(&theirs))
    }

    fn operate(&self, operator: Operator, other: &Value) -> Option<Result<Value>> {
        if let (Operator::Subtract, Some((ours, theirs))) = (operator, self.beside(other)) {
            return Some(Ok(Value::object(Delta(ours - theirs))));
        }
        let delta = other.downcast::<Delta>()?;
        let by = match self.shape {
            MomentKind::DateTime => delta.0,
            MomentKind::Date => TimeDelta::try_days(delta.attribute("days")?.as_int()?)?,
            MomentKind::Time => return None,
        };
        match operator {
            Operator::Add => Some(self.shifted(by).map(Value::object)),
            Operator::Subtract => Some(self.shifted(-by).map(Value::object)),
            _ => None,
        }
    }
}

/// What `isocalendar` gives: a tuple whose members have names too.
struct IsoDate([i64; 3]);

impl Object for IsoDate {
    fn type_name(&self) -> &'static str {
        "an ISO date"
    }

    fn text(&self) -> String {
        let [year, week, day] = self.0;
        format!("datetime.IsoCalendarDate(year={year}, week={week}, weekday={day})")
    }

    fn item(&self, key: &Value) -> Option<Value> {
        let named = |name| {
            ["year", "week", "weekday"]
                .iter()
                .position(|it| *it == name)
        };
        let index = key.as_index(3).or_else(|| named(key.as_str()?))?;
        Some(self.0[index].into())
    }

    fn len(&self) -> Option<usize> {
        Some(3)
    }

    fn iter(&self) -> Option<crate::dbt::template::python::Iter> {
        Some(Box::new(self.0.into_iter().map(Value::from)))
    }
}
