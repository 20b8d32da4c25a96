//! Hours, days, months or years in a time zone. Periods are numbered, so counting them is a subtraction.

use std::ops::Range;

use chrono::{
    DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, Offset, TimeDelta, TimeZone, Utc,
};
use chrono_tz::Tz;

const HOUR: i64 = 3_600_000_000;

/// A calendar unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Granularity {
    Hour,
    Day,
    Month,
    Year,
}

/// Consecutive periods that cover all time. Instants are microseconds since 1970, in UTC.
///
/// Days start at local midnight, so a day has 23 or 25 hours when daylight saving time changes. Methods return `None`
/// for a time outside chrono's range of 262,000 years.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Calendar {
    pub unit: Granularity,
    pub zone: Tz,
}

impl Calendar {
    pub fn utc(unit: Granularity) -> Self {
        Self {
            unit,
            zone: Tz::UTC,
        }
    }

    /// The number of the period that holds `instant`.
    pub fn period(self, instant: i64) -> Option<i64> {
        if self.unit == Granularity::Hour {
            return Some(instant.checked_add(self.hour_offset())?.div_euclid(HOUR));
        }
        let period = self.period_of_date(self.local(instant)?.date());
        // If the clock was set back across midnight, it shows yesterday although the next day has begun.
        Some(if self.start(period + 1)? <= instant {
            period + 1
        } else {
            period
        })
    }

    /// The instants of the period with this number.
    pub fn span(self, period: i64) -> Option<Range<i64>> {
        Some(self.start(period)?..self.start(period + 1)?)
    }

    /// The first date of the day, month or year that holds `date`.
    pub fn first_date(self, date: NaiveDate) -> Option<NaiveDate> {
        self.date_of_period(self.period_of_date(date))
    }

    /// The first instant at which the zone's clocks show `local`, or the first after it if they skip it.
    pub fn instant(self, local: NaiveDateTime) -> Option<i64> {
        // Step over a gap in quarter hours. The longest gap is a day, which Samoa skipped.
        let later = (0..=100)
            .map_while(|quarters| local.checked_add_signed(TimeDelta::minutes(15 * quarters)));
        later
            .filter_map(|local| self.zone.from_local_datetime(&local).earliest())
            .map(|time| time.timestamp_micros())
            .next()
    }

    /// What the zone's clocks show at `instant`.
    pub fn local(self, instant: i64) -> Option<NaiveDateTime> {
        let utc = DateTime::<Utc>::from_timestamp_micros(instant)?.naive_utc();
        utc.checked_add_offset(self.zone.offset_from_utc_datetime(&utc).fix())
    }

    fn start(self, period: i64) -> Option<i64> {
        match self.unit {
            Granularity::Hour => period.checked_mul(HOUR)?.checked_sub(self.hour_offset()),
            _ => self.instant(self.date_of_period(period)?.and_time(NaiveTime::MIN)),
        }
    }

    fn period_of_date(self, date: NaiveDate) -> i64 {
        match self.unit {
            Granularity::Hour | Granularity::Day => date.to_epoch_days().into(),
            Granularity::Month => i64::from(date.year()) * 12 + i64::from(date.month0()),
            Granularity::Year => date.year().into(),
        }
    }

    fn date_of_period(self, period: i64) -> Option<NaiveDate> {
        let period = i32::try_from(period).ok()?;
        match self.unit {
            Granularity::Hour | Granularity::Day => NaiveDate::from_epoch_days(period),
            Granularity::Month => {
                NaiveDate::from_ymd_opt(period.div_euclid(12), period.rem_euclid(12) as u32 + 1, 1)
            }
            Granularity::Year => NaiveDate::from_ymd_opt(period, 1, 1),
        }
    }

    /// The zone's offset from UTC's whole hours, such as India's 30 minutes. It is taken at one fixed date, so that
    /// every hour has the same length.
    fn hour_offset(self) -> i64 {
        const YEAR_2020: i64 = 1_577_836_800_000_000;
        self.local(YEAR_2020).map_or(0, |local| {
            local.and_utc().timestamp_micros().rem_euclid(HOUR)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hours_of(zone: Tz, unit: Granularity, local: &str) -> (String, f64) {
        let calendar = Calendar { unit, zone };
        let span = calendar
            .span(
                calendar
                    .period(calendar.instant(local.parse().unwrap()).unwrap())
                    .unwrap(),
            )
            .unwrap();
        (
            calendar.local(span.start).unwrap().to_string(),
            (span.end - span.start) as f64 / HOUR as f64,
        )
    }

    #[test]
    fn periods_follow_the_local_clock() {
        use Granularity::*;
        let cases = [
            (
                Tz::America__New_York,
                Day,
                "2024-03-10T12:00:00",
                "2024-03-10 00:00:00",
                23.0,
            ),
            (
                Tz::America__New_York,
                Day,
                "2024-11-03T23:59:59",
                "2024-11-03 00:00:00",
                25.0,
            ),
            (
                Tz::America__Sao_Paulo,
                Day,
                "2018-11-04T00:00:00",
                "2018-11-04 01:00:00",
                23.0,
            ),
            (
                Tz::America__Havana,
                Day,
                "2024-11-03T05:00:00",
                "2024-11-03 00:00:00",
                25.0,
            ),
            (
                Tz::Asia__Kolkata,
                Hour,
                "2024-01-01T10:20:00",
                "2024-01-01 10:00:00",
                1.0,
            ),
            (
                Tz::UTC,
                Month,
                "2024-02-29T10:00:00",
                "2024-02-01 00:00:00",
                29.0 * 24.0,
            ),
            (
                Tz::UTC,
                Year,
                "1969-12-31T23:59:59",
                "1969-01-01 00:00:00",
                365.0 * 24.0,
            ),
        ];
        for (zone, unit, local, start, hours) in cases {
            assert_eq!(
                hours_of(zone, unit, local),
                (start.into(), hours),
                "{zone} {local}"
            );
        }
    }

    #[test]
    fn every_instant_lies_in_its_period() {
        // St. John's set its clocks back at a minute past midnight, and Samoa skipped a day.
        for (zone, from) in [
            (Tz::America__St_Johns, 1_289_000_000),
            (Tz::Pacific__Apia, 1_325_100_000),
        ] {
            let calendar = Calendar {
                unit: Granularity::Day,
                zone,
            };
            for instant in (0..1000).map(|step| (from + step * 300) * 1_000_000) {
                assert!(
                    calendar
                        .span(calendar.period(instant).unwrap())
                        .unwrap()
                        .contains(&instant)
                );
            }
        }
    }
}
