//! Time zones, and `AT TIME ZONE`.

use std::sync::OnceLock;

use chrono::{DateTime, Offset, TimeZone};
use chrono_tz::{TZ_VARIANTS, Tz};

use super::civil::{self, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND};
use super::operand::{in_micros, in_range, precise_instant};
use super::part;
use super::unit::Unit;
use crate::sql::functions::prelude::*;

/// Short names that DuckDB takes although the IANA database lacks them.
const SHORT_NAMES: [(&str, Tz); 5] = [
    ("AET", Tz::Australia__Sydney),
    ("CST", Tz::America__Chicago),
    ("IST", Tz::Asia__Kolkata),
    ("JST", Tz::Asia__Tokyo),
    ("PST", Tz::America__Los_Angeles),
];

/// The last year for which chrono-tz knows the changes to and from summer time.
const LAST_TABULATED_YEAR: i64 = 2099;

#[derive(Debug, Clone, Copy)]
pub enum Zone {
    Named(Tz),
    /// Microseconds ahead of UTC.
    Fixed(i64),
}

impl Zone {
    /// An IANA name in any case, or an offset such as `UTC+3` or `GMT-05:30`.
    pub fn named(name: &str) -> Result<Self> {
        let other_case = || {
            let all = TZ_VARIANTS.iter().map(|zone| (zone.name(), *zone));
            let found = all
                .chain(SHORT_NAMES)
                .find(|(known, _)| known.eq_ignore_ascii_case(name));
            found.map(|(_, zone)| zone)
        };
        let known = name.parse().ok().or_else(other_case).map(Self::Named);
        known.or_else(|| Self::fixed(name)).ok_or_else(|| {
            plan_datafusion_err!("'{name}' is not the name of a time zone, such as 'Europe/Paris'")
        })
    }

    fn fixed(name: &str) -> Option<Self> {
        let (base, rest) = name.split_at_checked(3)?;
        let (sign, rest) = match rest.split_at_checked(1)? {
            ("+", rest) => (1, rest),
            ("-", rest) => (-1, rest),
            _ => return None,
        };
        let (hours, minutes) = match rest.split_once(':') {
            Some(parts) => parts,
            None if rest.len() == 4 => rest.split_at_checked(2)?,
            None => (rest, "0"),
        };
        let (hours, minutes) = (hours.parse::<u8>().ok()?, minutes.parse::<u8>().ok()?);
        // DuckDB drops the minutes after `UTC`, which nobody would mean.
        let known =
            base.eq_ignore_ascii_case("gmt") || (base.eq_ignore_ascii_case("utc") && minutes == 0);
        let offset = i64::from(hours) * MICROS_PER_HOUR + i64::from(minutes) * MICROS_PER_MINUTE;
        (known && hours < 24 && minutes < 60).then_some(Self::Fixed(sign * offset))
    }

    /// What the zone's clocks show at an instant.
    pub fn to_local(self, time: i64) -> Option<i64> {
        time.checked_add(self.offset_at(time)?)
    }

    /// The instant at which the zone's clocks show a time. Of two it is the later, and a time that
    /// the clocks skipped is read as if they had not changed yet.
    pub fn to_utc(self, local: i64) -> Option<i64> {
        let after = self.offset_at(local.checked_add(MICROS_PER_DAY)?)?;
        if self.offset_at(local.checked_sub(after)?)? == after {
            return Some(local - after);
        }
        local.checked_sub(self.offset_at(local.checked_sub(MICROS_PER_DAY)?)?)
    }

    fn offset_at(self, time: i64) -> Option<i64> {
        let zone = match self {
            Self::Named(zone) => zone,
            Self::Fixed(offset) => return Some(offset),
        };
        let time = DateTime::from_timestamp_micros(tabulated(time)?)?.naive_utc();
        let seconds = zone.offset_from_utc_datetime(&time).fix().local_minus_utc();
        Some(i64::from(seconds) * MICROS_PER_SECOND)
    }
}

/// A zone's offsets by week since 1970, each found when a row first needs it.
#[derive(Default)]
struct WeeklyOffsets(OnceLock<Vec<OnceLock<Option<i64>>>>);

impl WeeklyOffsets {
    const WEEKS: usize = (LAST_TABULATED_YEAR as usize - 1970) * 52;

    /// The offset near `time`, which may be local or not, unless it changes within days.
    #[inline]
    fn get(&self, zone: Zone, time: i64) -> Option<i64> {
        let week = time.div_euclid(7 * MICROS_PER_DAY);
        let weeks = self.0.get_or_init(|| vec![OnceLock::new(); Self::WEEKS]);
        *weeks.get(usize::try_from(week).ok()?)?.get_or_init(|| {
            let days = week * 7 - 2..=week * 7 + 9;
            let mut offsets = days.map(|day| zone.offset_at(day * MICROS_PER_DAY));
            offsets.all_equal_value().ok()?
        })
    }
}

/// `time`, or the same moment in a tabulated year that has the same calendar.
fn tabulated(time: i64) -> Option<i64> {
    let (day, micros) = civil::split(time);
    let (year, ..) = civil::from_days(day);
    if year <= LAST_TABULATED_YEAR {
        return Some(time);
    }
    let start = |year: i64| civil::to_days(year, 1, 1);
    let calendar = |year: i64| (civil::weekday(start(year)), start(year + 1) - start(year));
    let mut recent = LAST_TABULATED_YEAR - 28..LAST_TABULATED_YEAR;
    let twin = recent.find(|other| calendar(*other) == calendar(year))?;
    civil::join(day - start(year) + start(twin), micros)
}

/// `AT TIME ZONE`: an instant as the zone's clocks show it, or the instant at which they show a time.
pub(super) fn timezone(args: Vec<Typed>) -> Result<Expr> {
    if args.len() == 1 {
        return part::named(Unit::Offset, args);
    }
    let [zone, time] = take(args, "timezone(zone, timestamp)")?;
    Ok(at(zone, time)?.expr)
}

pub(super) fn at(zone: Typed, time: Typed) -> Result<Typed> {
    let (time, ticks) = precise_instant(time)?;
    let zoned = is_zoned(&time.data_type);
    let data_type = match time.data_type {
        DataType::Timestamp(unit, _) => types::timestamp(unit, !zoned),
        other => other,
    };
    let name = constant::value(&zone);
    let name = name.as_ref().and_then(|name| name.try_as_str().flatten());
    let known = name.map(Zone::named).transpose()?;
    let offsets = WeeklyOffsets::default();
    let kernel = Kernel::rows("timezone", data_type.clone(), move |row| {
        let zone = known.map_or_else(|| Zone::named(row.text(0)), Ok)?;
        let time = row.int(1);
        if !civil::is_finite(time) {
            return Ok(time.into());
        }
        let micros = in_micros(time, ticks);
        let other = match known.and_then(|zone| offsets.get(zone, micros)) {
            Some(offset) => Some(if zoned {
                micros + offset
            } else {
                micros - offset
            }),
            None if zoned => zone.to_local(micros),
            None => zone.to_utc(micros),
        };
        let other = other.and_then(|other| time.checked_add((other - micros) * ticks));
        Ok(in_range(other, "timestamp")?.into())
    });
    let zone = implicit(zone, &TEXT, "timezone(zone, timestamp)")?;
    let kernel = kernel.with_id(FunctionId::AtTimeZone);
    Ok(Typed::of(kernel.call([zone, time.expr]), data_type))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weeks_offset_is_that_of_each_time_in_it() {
        let (mut random, mut found) = (fastrand::Rng::with_seed(1), 0);
        for name in [
            "America/New_York",
            "Pacific/Apia",
            "Africa/Casablanca",
            "UTC+14",
        ] {
            let (zone, offsets) = (Zone::named(name).unwrap(), WeeklyOffsets::default());
            for _ in 0..5000 {
                let time = random.i64(14_000 * MICROS_PER_DAY..17_000 * MICROS_PER_DAY);
                if let Some(offset) = offsets.get(zone, time) {
                    assert_eq!(zone.to_local(time), Some(time + offset));
                    assert_eq!(zone.to_utc(time), Some(time - offset));
                    found += 1;
                }
            }
        }
        assert!(found > 15_000, "{found}");
    }
}
