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

/// The year, month and day.
pub fn from_days(days: i64) -> (i64, u32, u32) {
    let days = days + DAYS_BEFORE_1970;
    let (cycle, day) = (
        days.div_euclid(DAYS_PER_CYCLE),
        days.rem_euclid(DAYS_PER_CYCLE),
    );
    let year = (day - day / 1460 + day / 36_524 - day / (DAYS_PER_CYCLE - 1)) / 365;
    let day = day - (year * 365 + year / 4 - year / 100);
    // Each run of five months from March on has 153 days.
    let month = (day * 5 + 2) / 153;
    let day = day - (month * 153 + 2) / 5 + 1;
    let year = cycle * 400 + year + i64::from(month >= 10);
    (year, ((month + 2) % 12 + 1) as u32, day as u32)
}

/// The reverse of [`from_days`].
pub fn to_days(year: i64, month: u32, day: u32) -> i64 {
    let year = year - i64::from(month <= 2);
    let (cycle, year) = (year.div_euclid(400), year.rem_euclid(400));
    let day = ((i64::from(month) + 9) % 12 * 153 + 2) / 5 + i64::from(day) - 1;
    cycle * DAYS_PER_CYCLE + year * 365 + year / 4 - year / 100 + day - DAYS_BEFORE_1970
}

/// Like [`to_days`], if there is such a date.
pub fn checked_days(year: i64, month: i64, day: i64) -> Option<i64> {
    let year = i32::try_from(year).ok()?.into();
    let month = u32::try_from(month)
        .ok()
        .filter(|month| (1..=12).contains(month))?;
    let days = to_days(year, month, u8::try_from(day).ok()?.into());
    (i64::from(from_days(days).2) == day && from_days(days).1 == month && is_finite_date(days))
        .then_some(days)
}

/// The months since the start of the year 0.
pub fn month_number(days: i64) -> i64 {
    let (year, month, _) = from_days(days);
    year * 12 + i64::from(month) - 1
}

/// The first day of the month with this [`month_number`].
pub fn month_start(number: i64) -> i64 {
    to_days(number.div_euclid(12), number.rem_euclid(12) as u32 + 1, 1)
}

pub fn month_end(days: i64) -> i64 {
    month_start(month_number(days) + 1) - 1
}

/// The same day in another month, or that month's last.
pub fn add_months(days: i64, months: i64) -> i64 {
    if months == 0 {
        return days;
    }
    let month = month_number(days) + months;
    let day = i64::from(from_days(days).2);
    (month_start(month) + day).min(month_start(month + 1)) - 1
}

/// The days since Monday.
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
pub fn day_of_year(days: i64) -> i64 {
    days - to_days(from_days(days).0, 1, 1) + 1
}

/// The ISO year and week, which are those of the week's Thursday.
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
pub fn split(time: i64) -> (i64, i64) {
    (
        time.div_euclid(MICROS_PER_DAY),
        time.rem_euclid(MICROS_PER_DAY),
    )
}

/// The timestamp `micros` after the day's midnight, if that is in range.
pub fn join(days: i64, micros: i64) -> Option<i64> {
    let time = days.checked_mul(MICROS_PER_DAY)?.checked_add(micros)?;
    is_finite(time).then_some(time)
}

/// The greatest timestamp stands for `infinity`, and its negative for `-infinity`.
pub fn is_finite(time: i64) -> bool {
    time.unsigned_abs() < i64::MAX.unsigned_abs()
}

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
