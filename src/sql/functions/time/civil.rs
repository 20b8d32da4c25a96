//! The proleptic Gregorian calendar, over days and microseconds since 1970.
//!
//! The year before 1 is 0. Unlike chrono's, these functions cover every value that a date can hold.

pub const MICROS_PER_SECOND: i64 = 1_000_000;
pub const MICROS_PER_MINUTE: i64 = 60 * MICROS_PER_SECOND;
pub const MICROS_PER_HOUR: i64 = 60 * MICROS_PER_MINUTE;
pub const MICROS_PER_DAY: i64 = 24 * MICROS_PER_HOUR;

pub const MONTH_NAMES: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub const DAY_NAMES: [&str; 7] = [
    "Monday",
    "Tuesday",
    "Wednesday",
    "Thursday",
    "Friday",
    "Saturday",
    "Sunday",
];

/// The calendar repeats every 400 years.
const DAYS_PER_CYCLE: i64 = 146_097;
/// From 1 March of the year 0. Years that start in March have their leap day last.
const DAYS_BEFORE_1970: i64 = 719_468;

/// Cycles that are added so that no day or year is negative, which makes division cheaper.
const CYCLES: i64 = 1 << 36;

/// The year, month and day, by Neri and Schneider's Euclidean affine functions.
#[inline]
pub fn from_days(days: i64) -> (i64, u32, u32) {
    let days = days.wrapping_add(DAYS_BEFORE_1970 + CYCLES * DAYS_PER_CYCLE) as u64;
    let quarters = days.wrapping_mul(4) | 3;
    let (century, quarters) = (
        quarters / DAYS_PER_CYCLE as u64,
        (quarters % DAYS_PER_CYCLE as u64) as u32 | 3,
    );
    let (year, day) = (quarters / 1461, quarters % 1461 / 4);
    let packed = 2141 * day + 197_913;
    let (month, is_next_year) = (packed >> 16, u32::from(day >= 306));
    let year = century as i64 * 100 + i64::from(year + is_next_year) - CYCLES * 400;
    (
        year,
        month - 12 * is_next_year,
        (packed & 0xffff) / 2141 + 1,
    )
}

/// The reverse of [`from_days`].
#[inline]
pub fn to_days(year: i64, month: u32, day: u32) -> i64 {
    let year = (year + CYCLES * 400 - i64::from(month <= 2)) as u64;
    let month = if month <= 2 { month + 12 } else { month };
    let days = year * 365 + year / 4 - year / 100
        + year / 400
        + u64::from((979 * month - 2919) / 32 + day);
    days as i64 - 1 - CYCLES * DAYS_PER_CYCLE - DAYS_BEFORE_1970
}

/// Like [`to_days`], if there is such a date.
#[inline]
pub fn checked_days(year: i64, month: i64, day: i64) -> Option<i64> {
    let (Ok(year), 1..=12, 1..=31) = (i32::try_from(year), month, day) else {
        return None;
    };
    let days = to_days(year.into(), month as u32, day as u32);
    let exists = day <= 28 || i64::from(from_days(days).2) == day;
    (exists && is_finite_date(days)).then_some(days)
}

/// The months since the start of the year 0.
#[inline]
pub fn month_number(days: i64) -> i64 {
    let (year, month, _) = from_days(days);
    year * 12 + i64::from(month) - 1
}

/// The first day of the month with this [`month_number`].
#[inline]
pub fn month_start(number: i64) -> i64 {
    to_days(number.div_euclid(12), number.rem_euclid(12) as u32 + 1, 1)
}

pub fn month_end(days: i64) -> i64 {
    month_start(month_number(days) + 1) - 1
}

/// The same day in another month, or that month's last.
#[inline]
pub fn add_months(days: i64, months: i64) -> i64 {
    if months == 0 {
        return days;
    }
    let (year, month, day) = from_days(days);
    let month = year * 12 + i64::from(month) - 1 + months;
    let moved = month_start(month) + i64::from(day) - 1;
    match day {
        ..=28 => moved,
        _ => moved.min(month_start(month + 1) - 1),
    }
}

/// The days since Monday.
#[inline]
pub fn weekday(days: i64) -> i64 {
    (days + 3).rem_euclid(7)
}

pub fn day_name(days: i64) -> &'static str {
    DAY_NAMES[weekday(days) as usize]
}

pub fn month_name(days: i64) -> &'static str {
    MONTH_NAMES[from_days(days).1 as usize - 1]
}

/// Counts from 1.
#[inline]
pub fn day_of_year(days: i64) -> i64 {
    days - to_days(from_days(days).0, 1, 1) + 1
}

/// The ISO year and week, which are those of the week's Thursday.
#[inline]
pub fn iso_week(days: i64) -> (i64, i64) {
    let thursday = days - weekday(days) + 3;
    (from_days(thursday).0, (day_of_year(thursday) - 1) / 7 + 1)
}

/// The Monday of the ISO year's first week.
pub fn iso_year_start(year: i64) -> i64 {
    let fourth = to_days(year, 1, 4);
    fourth - weekday(fourth)
}

/// A timestamp's day, and the time since its midnight.
#[inline]
pub fn split(time: i64) -> (i64, i64) {
    (
        time.div_euclid(MICROS_PER_DAY),
        time.rem_euclid(MICROS_PER_DAY),
    )
}

/// The timestamp `micros` after the day's midnight, if that is in range.
#[inline]
pub fn join(days: i64, micros: i64) -> Option<i64> {
    let time = days.checked_mul(MICROS_PER_DAY)?.checked_add(micros)?;
    is_finite(time).then_some(time)
}

/// The greatest timestamp stands for `infinity`, and its negative for `-infinity`.
#[inline]
pub fn is_finite(time: i64) -> bool {
    time.unsigned_abs() < i64::MAX.unsigned_abs()
}

#[inline]
pub fn is_finite_date(days: i64) -> bool {
    days.unsigned_abs() < u64::from(i32::MAX.unsigned_abs())
}

#[cfg(test)]
mod tests {
    use chrono::{Datelike, NaiveDate, TimeDelta};

    use super::*;

    #[test]
    fn agrees_with_chrono() {
        for days in (-800_000..800_000).step_by(37).chain(10_900..11_400) {
            let date = NaiveDate::default() + TimeDelta::days(days);
            let (year, week) = (i64::from(date.year()), date.iso_week());
            assert_eq!(from_days(days), (year, date.month(), date.day()));
            assert_eq!(to_days(year, date.month(), date.day()), days);
            assert_eq!(iso_week(days), (week.year().into(), week.week().into()));
        }
    }
}
