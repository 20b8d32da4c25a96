//! Dates and timestamps that Spark wrote in its legacy calendar.
//!
//! Spark 2, and later versions in `LEGACY` rebase mode, count days before 15 October 1582 in the
//! Julian calendar. They also give times before 1900 their zone's present standard offset, where
//! the tz database has local mean time. Rebasing finds the value that reads as the writer's did.

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, Offset, TimeZone};
use chrono_tz::Tz;
use datafusion::parquet::file::metadata::FileMetaData;

/// 15 October 1582, in days since 1970.
const FIRST_GREGORIAN_DAY: i64 = -141_427;
/// 1 January 1900, from which on the calendars agree in every zone.
const FIRST_MODERN_DAY: i64 = -25_567;
const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;

/// Rebasing moves no value at or after this day, and none to it.
pub(super) const FIRST_UNMOVED_DAY: i64 = FIRST_MODERN_DAY + 2;

/// Which of a file's columns are in the legacy calendar.
#[derive(Debug, Clone, Copy)]
pub(super) struct Legacy {
    /// Dates and INT64 timestamps.
    pub datetime: bool,
    pub int96: bool,
    /// `None` for a zone that we do not know.
    pub zone: Option<Zone>,
}

impl Legacy {
    pub fn of(file: &FileMetaData) -> Self {
        let pairs = file.key_value_metadata().map_or(&[][..], Vec::as_slice);
        let get = |key: &str| {
            let mut pairs = pairs.iter();
            let pair = pairs.find(|pair| pair.key.strip_prefix("org.apache.spark.") == Some(key));
            pair.map(|pair| pair.value.as_deref().unwrap_or_default())
        };
        let version = get("version").and_then(|version| {
            let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
            Some((numbers.next()??, numbers.next()??))
        });
        let is_legacy = |key, until| get(key).is_some() || version.is_some_and(|it| it < until);
        Self {
            datetime: is_legacy("legacyDateTime", (3, 0)),
            int96: is_legacy("legacyINT96", (3, 1)),
            // Without the key, Spark takes its session's zone too.
            zone: get("timeZone").map_or(Some(Zone::Named(Tz::UTC)), Zone::parse),
        }
    }
}

/// The zone of the session that wrote a file.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Zone {
    Named(Tz),
    Fixed(FixedOffset),
}

impl Zone {
    fn parse(name: &str) -> Option<Self> {
        let offset = name.trim_start_matches("GMT").trim_start_matches("UTC");
        match name {
            "Z" => Some(Self::Named(Tz::UTC)),
            _ => (offset.parse().ok().map(Self::Fixed)).or(name.parse().ok().map(Self::Named)),
        }
    }

    /// The offset in winter, which Java's old calendar applies to all time before 1900.
    fn standard_seconds(self) -> Option<i32> {
        let on = |month| self.seconds_at(NaiveDate::from_ymd_opt(2030, month, 15)?.into());
        Some(on(1)?.min(on(7)?))
    }

    fn seconds_at(self, local: NaiveDateTime) -> Option<i32> {
        let offset = match self {
            Self::Fixed(offset) => offset,
            Self::Named(zone) => {
                // A time that the clocks skipped takes the offset from before the change.
                let before = || local.checked_sub_days(chrono::Days::new(1));
                let offset = |time| zone.offset_from_local_datetime(&time).earliest();
                offset(local).or_else(|| offset(before()?))?.fix()
            }
        };
        Some(offset.local_minus_utc())
    }
}

/// The Gregorian day with the year, month and day that `day` has in the legacy calendar.
pub(super) fn rebase_day(day: i64) -> i64 {
    if day >= FIRST_GREGORIAN_DAY {
        return day;
    }
    // The calendars agree from 1 March 200, and part by a day at the end of February in each
    // century that is a Julian leap year only. Such a 29 February becomes 1 March.
    const MARCH_OF_YEAR_0: i64 = -719_470;
    const JULIAN_CENTURY: i64 = 36_525;
    let century = (day - MARCH_OF_YEAR_0).div_euclid(JULIAN_CENTURY);
    day - (century - century.div_euclid(4) - 2)
}

/// The instant that has the local time that `micros` has in the legacy calendar. `None` if that
/// depends on a zone that is unknown, or lies out of range.
pub(super) fn rebase_micros(micros: i64, zone: Option<Zone>) -> Option<i64> {
    if micros >= FIRST_MODERN_DAY * MICROS_PER_DAY {
        return Some(micros);
    }
    let zone = zone?;
    let legacy = micros.checked_add(i64::from(zone.standard_seconds()?) * MICROS_PER_SECOND)?;
    let day = legacy.div_euclid(MICROS_PER_DAY);
    let local = legacy + (rebase_day(day) - day) * MICROS_PER_DAY;
    let offset = zone.seconds_at(DateTime::from_timestamp_micros(local)?.naive_utc())?;
    Some(local - i64::from(offset) * MICROS_PER_SECOND)
}
