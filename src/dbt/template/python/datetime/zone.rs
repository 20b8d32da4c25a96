//! Time zones, as `pytz` has them.

use chrono::{FixedOffset, NaiveDate, NaiveDateTime, Offset, TimeDelta, TimeZone};
use chrono_tz::{OffsetName, Tz, TzOffset};

use super::{Delta, Moment};
use crate::dbt::template::python::{
    Args, EvalError, Interpreter, Module, Object, Result, Value, fail,
};

/// A zone together with one of its offsets. As in pytz, arithmetic keeps the offset, and only
/// `localize`, `normalize` and `astimezone` choose another.
#[derive(Clone, Copy)]
pub enum Zone {
    Named(Tz, TzOffset),
    Fixed(FixedOffset),
}

impl Zone {
    /// With its earliest offset, which is what `tzinfo=pytz.timezone(...)` gives in Python.
    pub fn named(tz: Tz) -> Self {
        let long_ago = NaiveDate::from_ymd_opt(1800, 1, 1).unwrap_or_default();
        Self::Named(tz, tz.offset_from_utc_date(&long_ago))
    }

    pub(super) fn of(value: &Value) -> Result<Self> {
        let zone = value.defined()?.downcast::<Self>().copied();
        zone.ok_or_else(|| {
            EvalError::error("a time zone is made with modules.pytz.timezone('UTC')")
        })
    }

    /// To the nearest minute.
    pub(super) fn offset(self) -> TimeDelta {
        let offset = match self {
            Self::Named(_, offset) => offset.fix(),
            Self::Fixed(offset) => offset,
        };
        TimeDelta::minutes((offset.local_minus_utc() + 30).div_euclid(60).into())
    }

    /// With the offset that it has at a time in UTC.
    pub(super) fn at(self, utc: NaiveDateTime) -> Self {
        match self {
            Self::Named(tz, _) => Self::Named(tz, tz.offset_from_utc_datetime(&utc)),
            fixed => fixed,
        }
    }

    /// With the offset that it has at a local time. Around a clock change, `is_dst` chooses.
    fn at_local(self, local: NaiveDateTime, is_dst: bool) -> Self {
        let Self::Named(tz, _) = self else {
            return self;
        };
        let offsets = tz.offset_from_local_datetime(&local);
        match if is_dst {
            offsets.earliest()
        } else {
            offsets.latest()
        } {
            Some(offset) => Self::Named(tz, offset),
            None => {
                let shift = TimeDelta::days(if is_dst { 1 } else { -1 });
                self.at(local.checked_add_signed(shift).unwrap_or(local))
            }
        }
    }

    /// `+01:00`, with `separator` between hours and minutes.
    pub(super) fn offset_text(self, separator: &str) -> String {
        let minutes = self.offset().num_minutes();
        let sign = if minutes < 0 { '-' } else { '+' };
        let minutes = minutes.abs();
        format!("{sign}{:02}{separator}{:02}", minutes / 60, minutes % 60)
    }

    pub(super) fn abbreviation(self) -> String {
        match self {
            Self::Named(_, offset) => (offset.abbreviation().map(str::to_owned))
                .unwrap_or_else(|| self.offset_text("").trim_end_matches("00").to_owned()),
            Self::Fixed(_) if self.offset().is_zero() => "UTC".to_owned(),
            Self::Fixed(_) => format!("UTC{}", self.offset_text(":")),
        }
    }
}

impl Object for Zone {
    fn type_name(&self) -> &'static str {
        "a time zone"
    }

    fn text(&self) -> String {
        match self {
            Self::Named(tz, _) => tz.name().to_owned(),
            Self::Fixed(_) => self.abbreviation(),
        }
    }

    fn repr(&self) -> String {
        format!("<{}>", self.text())
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        (name == "zone").then(|| self.text().into())
    }

    fn equals(&self, other: &Value) -> bool {
        (other.downcast::<Self>()).is_some_and(|other| other.text() == self.text())
    }

    fn methods(&self) -> &'static str {
        "localize normalize utcoffset tzname"
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        let [time, is_dst] = args.bind(["dt", "is_dst"])?;
        let time = Moment::of(&time.value()?)?;
        let zone = self.at_local(time.local, is_dst.is_true());
        Ok(match name {
            "localize" if time.zone.is_some() => {
                return fail("localize() needs a time without a zone");
            }
            "localize" => Value::object(Moment::at(time.local, Some(zone))),
            "normalize" => Value::object(time.in_zone(*self)?),
            "utcoffset" => Value::object(Delta(zone.offset())),
            _ => zone.abbreviation().into(),
        })
    }
}

pub fn pytz() -> Value {
    Value::object(Module {
        functions: "timezone FixedOffset",
        call: |_, name, args| {
            let only = args.one("zone")?;
            if name == "FixedOffset" {
                let seconds = only
                    .as_int()
                    .and_then(|it| i32::try_from(it.checked_mul(60)?).ok());
                return match seconds.and_then(FixedOffset::east_opt) {
                    Some(offset) => Ok(Value::object(Zone::Fixed(offset))),
                    None => fail("an offset is a number of minutes, and less than a day"),
                };
            }
            let (name, mut zones) = (only.defined()?.to_string(), chrono_tz::TZ_VARIANTS.iter());
            match zones.find(|tz| tz.name().eq_ignore_ascii_case(&name)) {
                Some(tz) => Ok(Value::object(Zone::named(*tz))),
                None => fail(format!(
                    "there is no time zone `{name}`; write it like America/New_York"
                )),
            }
        },
        constant: |name| match name {
            "utc" | "UTC" => Some(Value::object(Zone::named(Tz::UTC))),
            "all_timezones" => Some(Value::list(
                chrono_tz::TZ_VARIANTS.iter().map(|it| it.name()),
            )),
            _ => None,
        },
        constructor: None,
    })
}
