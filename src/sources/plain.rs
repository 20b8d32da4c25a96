//! The usual spellings of numbers, dates and times, read straight from their bytes.
//!
//! Each function gives what the general parser would. `None` only means that the general one must decide.

use chrono::NaiveTime;

use crate::sql::checked_days;

/// The most digits that always fit a bigint, and that a double always keeps.
const BIGINT_DIGITS: usize = 18;
const DOUBLE_DIGITS: usize = 15;
const POWERS_OF_TEN: [f64; DOUBLE_DIGITS + 1] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
];

/// `str::trim`, which is slow to find that there is nothing to do.
#[inline(always)]
pub(super) fn trim(text: &str) -> &str {
    let is_visible = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_graphic);
    match is_visible(text.as_bytes().first()) && is_visible(text.as_bytes().last()) {
        true => text,
        false => text.trim(),
    }
}

/// Appends the digits that `bytes` start with to `number`, and gives the rest.
#[inline(always)]
fn take_digits<'a>(mut bytes: &'a [u8], number: &mut u64) -> &'a [u8] {
    while let [digit @ b'0'..=b'9', rest @ ..] = bytes {
        *number = number
            .wrapping_mul(10)
            .wrapping_add(u64::from(digit - b'0'));
        bytes = rest;
    }
    bytes
}

/// Whether it is negative, and what follows the sign, if that starts with a digit and no padding.
#[inline(always)]
fn signed(text: &str) -> Option<(bool, &[u8])> {
    let unsigned = text.as_bytes().strip_prefix(b"-");
    match unsigned.unwrap_or(text.as_bytes()) {
        [b'0', b'0'..=b'9', ..] => None,
        digits @ [b'0'..=b'9', ..] => Some((unsigned.is_some(), digits)),
        _ => None,
    }
}

#[inline(always)]
pub(super) fn integer(text: &str) -> Option<i64> {
    let ((is_negative, digits), mut number) = (signed(text)?, 0);
    let fits = digits.len() <= BIGINT_DIGITS && take_digits(digits, &mut number).is_empty();
    fits.then(|| number as i64 * if is_negative { -1 } else { 1 })
}

/// Both the digits and the power of ten are exact as doubles, so their quotient is rounded correctly.
#[inline(always)]
pub(super) fn double(text: &str, point: u8) -> Option<f64> {
    let ((is_negative, digits), mut number) = (signed(text)?, 0);
    if digits.len() > DOUBLE_DIGITS {
        return None;
    }
    let decimals = match take_digits(digits, &mut number) {
        [] => 0,
        [first, rest @ ..] if *first == point && take_digits(rest, &mut number).is_empty() => {
            rest.len()
        }
        _ => return None,
    };
    let magnitude = number as i64 as f64 / POWERS_OF_TEN[decimals];
    Some(if is_negative { -magnitude } else { magnitude })
}

#[inline(always)]
fn two_digits(tens: u8, ones: u8) -> Option<u32> {
    let (tens, ones) = (tens.wrapping_sub(b'0'), ones.wrapping_sub(b'0'));
    (tens < 10 && ones < 10).then(|| u32::from(tens) * 10 + u32::from(ones))
}

/// The days since 1970 of a date such as `2024-01-31` at the start of `text`, and the rest.
#[inline(always)]
pub(super) fn date(text: &str) -> Option<(i64, &str)> {
    let &[c1, c2, y1, y2, b'-', m1, m2, b'-', d1, d2, ..] = text.as_bytes() else {
        return None;
    };
    let year = Some(two_digits(c1, c2)? * 100 + two_digits(y1, y2)?).filter(|&it| it > 0)?;
    let (month, day) = (two_digits(m1, m2)?, two_digits(d1, d2)?);
    Some((
        checked_days(year.into(), month.into(), day.into())?,
        text.get(10..)?,
    ))
}

/// A time such as `03:04:05.678+02:00`, with its offset from UTC in seconds if it states one.
#[inline(always)]
pub(super) fn time_of_day(text: &str) -> Option<(NaiveTime, Option<i32>)> {
    let &[h1, h2, b':', m1, m2, b':', s1, s2, ref rest @ ..] = text.as_bytes() else {
        return None;
    };
    let (mut nanos, mut zone) = (0, rest);
    if let [b'.', fraction @ ..] = rest {
        zone = take_digits(fraction, &mut nanos);
        let digits = Some(fraction.len() - zone.len()).filter(|it| (1..=9).contains(it))?;
        nanos *= POWERS_OF_TEN[9 - digits] as u32 as u64;
    }
    let offset = |sign: u8, hours: u32, minutes: u32| {
        let seconds = (hours * 60 + minutes) as i32 * if sign == b'-' { -60 } else { 60 };
        (hours < 24 && minutes < 60).then_some(seconds)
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
    let (hour, minute) = (two_digits(h1, h2)?, two_digits(m1, m2)?);
    let time = NaiveTime::from_hms_nano_opt(hour, minute, two_digits(s1, s2)?, nanos as u32);
    Some((time?, offset))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::parser::{self, DatePattern};

    /// One of `seeds` with a few characters replaced, added or removed.
    fn mutated(random: &mut fastrand::Rng, seeds: &[&str]) -> String {
        let mut text: Vec<char> = seeds[random.usize(..seeds.len())].chars().collect();
        for _ in 0..random.usize(..4) {
            let at = random.usize(..=text.len());
            let new = "00123456789-+.,:e Zé".chars().nth(random.usize(..24));
            text.splice(at..(at + random.usize(..2)).min(text.len()), new);
        }
        text.into_iter().collect()
    }

    #[test]
    fn shortcuts_give_what_the_general_parsers_give() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), [0; 4]);
        let iso = DatePattern::new("%Y-%m-%d").unwrap();
        for _ in 0..20_000 {
            let numbers = ["0", "-0.0", "12,5", "999999999999999999", "1234567890.1234"];
            let text = mutated(&mut random, &numbers);
            if let Some(number) = integer(&text) {
                assert_eq!(parser::any_integer(&text), Some(number), "{text}");
                taken[0] += 1;
            }
            for point in *b".," {
                if let Some(number) = double(&text, point) {
                    let general = parser::any_double(&text, point == b',');
                    assert_eq!(general.map(f64::to_bits), Some(number.to_bits()), "{text}");
                    taken[1] += 1;
                }
            }
            let text = mutated(&mut random, &["2024-02-29", "0001-01-01", "1969-12-31 1"]);
            if let Some((day, rest)) = date(&text) {
                assert_eq!(iso.any_date(&text), Some((day, rest)));
                taken[2] += 1;
            }
            let times = [
                "23:59:59",
                "03:04:05.123456789Z",
                "00:00:00.5-11:30",
                "10:00:00+23",
            ];
            let text = mutated(&mut random, &times);
            if let Some(time) = time_of_day(&text) {
                assert_eq!(parser::any_time_of_day(&text), Some(time), "{text}");
                taken[3] += 1;
            }
        }
        assert!(taken.iter().all(|&count| count > 2000), "{taken:?}");
    }
}
