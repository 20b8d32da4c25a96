//! The usual spellings of numbers, dates and times, for casts and for the readers of text files.
//!
//! Each function gives what its callers' general parsers would, and `None` only means that those must
//! decide. A double takes 6 ns where `str::parse` takes 10. For integers that is as fast, so they are not here.

use super::instant::NANOS_PER_SECOND;
use crate::sql::functions::decimal::POWERS_OF_TEN;
use crate::sql::functions::time::civil::checked_days;

/// The most digits that always fit a bigint, and that a double always keeps.
const BIGINT_DIGITS: usize = 18;
const DOUBLE_DIGITS: usize = 15;

/// Appends the digits that `bytes` start with to `number`, and gives the rest.
#[inline(always)]
fn take_digits<'a>(mut bytes: &'a [u8], number: &mut i64) -> &'a [u8] {
    while let [digit @ b'0'..=b'9', rest @ ..] = bytes {
        *number = number
            .wrapping_mul(10)
            .wrapping_add(i64::from(digit - b'0'));
        bytes = rest;
    }
    bytes
}

/// Of a number such as `-12.5`, with no leading zeros and at most `longest` bytes after its sign:
/// whether it is negative, its digits, and how many of them follow the point.
#[inline(always)]
fn number(text: &str, point: u8, longest: usize) -> Option<(bool, i64, usize)> {
    let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
    let is_padded = matches!(unsigned, [b'0', b'0'..=b'9', ..]);
    if is_padded || unsigned.len() > longest || !unsigned.first()?.is_ascii_digit() {
        return None;
    }
    let mut digits = 0;
    let places = match take_digits(unsigned, &mut digits) {
        [] => 0,
        [first, rest @ ..] if *first == point && take_digits(rest, &mut digits).is_empty() => {
            rest.len()
        }
        _ => return None,
    };
    Some((unsigned.len() < text.len(), digits, places))
}

/// Both the digits and the power of ten are exact as doubles, so their quotient is rounded correctly.
#[inline(always)]
pub(crate) fn double(text: &str, point: u8) -> Option<f64> {
    let (is_negative, digits, places) = number(text, point, DOUBLE_DIGITS)?;
    let magnitude = digits as f64 / POWERS_OF_TEN[places] as i64 as f64;
    Some(if is_negative { -magnitude } else { magnitude })
}

/// The digits of a decimal that needs no rounding.
#[inline]
pub(super) fn decimal(text: &str, precision: u8, scale: i8) -> Option<i128> {
    let (is_negative, digits, places) = number(text, b'.', BIGINT_DIGITS)?;
    let missing = usize::try_from(scale).ok()?.checked_sub(places)?;
    let magnitude = i128::from(digits) * POWERS_OF_TEN[..=BIGINT_DIGITS].get(missing)?;
    let fits = magnitude < *POWERS_OF_TEN.get(usize::from(precision))?;
    fits.then_some(if is_negative { -magnitude } else { magnitude })
}

#[inline(always)]
fn two_digits(tens: u8, ones: u8) -> Option<i64> {
    let (tens, ones) = (tens.wrapping_sub(b'0'), ones.wrapping_sub(b'0'));
    (tens < 10 && ones < 10).then(|| i64::from(tens) * 10 + i64::from(ones))
}

/// The days since 1970 of a date such as `2024-01-31` at the start of `text`, and the rest.
#[inline(always)]
pub(crate) fn date(text: &str) -> Option<(i64, &str)> {
    let &[c1, c2, y1, y2, b'-', m1, m2, b'-', d1, d2, ..] = text.as_bytes() else {
        return None;
    };
    let year = Some(two_digits(c1, c2)? * 100 + two_digits(y1, y2)?).filter(|&it| it > 0)?;
    let days = checked_days(year, two_digits(m1, m2)?, two_digits(d1, d2)?)?;
    Some((days, text.get(10..)?))
}

/// The nanoseconds since midnight of a time such as `03:04:05.678+02:00`, and its offset from UTC in
/// seconds if it states one.
#[inline(always)]
pub(crate) fn time_of_day(text: &str) -> Option<(i64, Option<i32>)> {
    let &[h1, h2, b':', m1, m2, b':', s1, s2, ref rest @ ..] = text.as_bytes() else {
        return None;
    };
    let (mut nanos, mut zone) = (0, rest);
    if let [b'.', fraction @ ..] = rest {
        zone = take_digits(fraction, &mut nanos);
        let digits = Some(fraction.len() - zone.len()).filter(|it| (1..=9).contains(it))?;
        nanos *= POWERS_OF_TEN[9 - digits] as i64;
    }
    let seconds = |hours: i64, minutes: i64, seconds: i64| {
        (hours < 24 && minutes < 60 && seconds < 60)
            .then_some((hours * 60 + minutes) * 60 + seconds)
    };
    let offset = |sign: u8, hours, minutes| {
        Some(seconds(hours, minutes, 0)? as i32 * if sign == b'-' { -1 } else { 1 })
    };
    let offset = match *zone {
        [] => None,
        [b'Z'] => Some(0),
        [sign @ (b'+' | b'-'), h1, h2] => Some(offset(sign, two_digits(h1, h2)?, 0)?),
        [sign @ (b'+' | b'-'), h1, h2, b':', m1, m2] => {
            Some(offset(sign, two_digits(h1, h2)?, two_digits(m1, m2)?)?)
        }
        _ => return None,
    };
    let whole = seconds(
        two_digits(h1, h2)?,
        two_digits(m1, m2)?,
        two_digits(s1, s2)?,
    )?;
    Some((whole * NANOS_PER_SECOND + nanos, offset))
}
