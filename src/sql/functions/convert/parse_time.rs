//! Dates, times and timestamps from text.

use super::fast_parse;
use super::instant::{NANOS_PER_DAY, NANOS_PER_SECOND};
use crate::sql::functions::time::zone::Zone;
use crate::sql::functions::time::{MICROS_PER_DAY, civil};

/// What is left to read.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn eat(&mut self, prefix: &str) -> bool {
        let rest = self.0.strip_prefix(prefix);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    fn digits(&mut self, most: usize) -> &'a str {
        let count = self
            .0
            .bytes()
            .take(most)
            .take_while(u8::is_ascii_digit)
            .count();
        let (digits, rest) = self.0.split_at(count);
        self.0 = rest;
        digits
    }

    fn number(&mut self, most: usize) -> Option<i64> {
        self.digits(most).parse().ok()
    }

    fn two_digits(&mut self) -> Option<i64> {
        Some(self.digits(2)).filter(|x| x.len() == 2)?.parse().ok()
    }

    /// Days since 1970.
    fn date(&mut self) -> Option<i64> {
        let negative = self.eat("-");
        let year = self.number(9)?;
        let separator = ["-", "/", "\\", " "].into_iter().find(|x| self.eat(x))?;
        let month = self.number(2)?;
        self.eat(separator).then_some(())?;
        let day = self.number(2)?;
        let year = match self.eat(" (BC)") || self.eat(" (bc)") {
            true if negative || year == 0 => return None,
            true => 1 - year,
            false if negative => -year,
            false => year,
        };
        civil::checked_days(year, month, day)
    }

    /// Nanoseconds since midnight.
    fn clock(&mut self) -> Option<i64> {
        let hour = self.number(2)?;
        self.eat(":").then_some(())?;
        let minute = self.number(2).or(self.0.is_empty().then_some(0))?;
        let (mut second, mut fraction) = (0, 0);
        if self.eat(":") {
            second = self.number(2).or(self.0.is_empty().then_some(0))?;
            if self.eat(".") {
                let digits = self.digits(usize::MAX).bytes().chain([b'0'; 9]).take(9);
                fraction = digits.fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
            }
        }
        let nanos = ((hour * 60 + minute) * 60 + second) * NANOS_PER_SECOND + fraction;
        (minute < 60 && second < 60 && nanos <= NANOS_PER_DAY).then_some(nanos)
    }

    /// The seconds east of UTC that the rest gives, or zero if it is empty.
    fn offset(&mut self) -> Option<i64> {
        if matches!(self.0, "" | "Z") {
            return Some(0);
        }
        let sign = if self.eat("+") {
            1
        } else {
            self.eat("-").then_some(-1)?
        };
        let mut seconds = self.two_digits()? * 3600;
        for unit in [60, 1] {
            if !self.0.is_empty() {
                self.eat(":");
                seconds += self.two_digits()? * unit;
            }
        }
        self.0.is_empty().then_some(sign * seconds)
    }
}

/// A timestamp as written.
#[derive(Debug, PartialEq)]
struct Written {
    days: i64,
    nanos: i64,
    /// Microseconds east of UTC.
    offset: i64,
}

#[inline]
fn written(text: &str) -> Option<Written> {
    iso(text).or_else(|| any_form(text))
}

/// Reads the usual `2025-01-31` and `2025-01-31 13:00:00.25+02`.
#[inline]
fn iso(text: &str) -> Option<Written> {
    let (days, rest) = fast_parse::date(text)?;
    let (nanos, offset) = match rest {
        "" => (0, None),
        _ => fast_parse::time_of_day(rest.strip_prefix([' ', 'T'])?)?,
    };
    Some(Written {
        days,
        nanos,
        offset: i64::from(offset.unwrap_or(0)) * 1_000_000,
    })
}

fn any_form(text: &str) -> Option<Written> {
    let mut cursor = Cursor(text);
    let days = cursor.date()?;
    let (mut nanos, mut offset) = (0, 0);
    if !cursor.0.is_empty() {
        (cursor.eat(" ") || cursor.eat("T")).then_some(())?;
        cursor.0 = cursor.0.trim_ascii_start();
        nanos = cursor.clock()?;
        offset = match cursor.0.strip_prefix(' ') {
            Some(zone) if zone.starts_with(char::is_alphabetic) => {
                let local = days
                    .checked_mul(MICROS_PER_DAY)?
                    .checked_add(nanos / 1000)?;
                local - Zone::named(zone).ok()?.to_utc(local)?
            }
            _ => cursor.offset()? * 1_000_000,
        };
    }
    Some(Written {
        days,
        nanos,
        offset,
    })
}

/// 1 for `infinity`, -1 for `-infinity` and 0 for `epoch`.
fn special(text: &str) -> Option<i64> {
    let words = [
        ("infinity", 1),
        ("inf", 1),
        ("-infinity", -1),
        ("-inf", -1),
        ("epoch", 0),
    ];
    let mut words = words.into_iter();
    Some(words.find(|(word, _)| word.eq_ignore_ascii_case(text))?.1)
}

/// Days since 1970. The text may go on with a time, which is left out.
pub(super) fn date(text: &str) -> Option<i64> {
    let text = text.trim_ascii();
    let finite = written(text).map(|found| found.days);
    finite.or_else(|| Some(special(text)? * i64::from(i32::MAX)))
}

/// Microseconds or nanoseconds since 1970. Unless `zoned`, the text's zone is ignored.
pub(super) fn timestamp(text: &str, in_nanos: bool, zoned: bool) -> Option<i64> {
    let text = text.trim_ascii();
    let Some(Written {
        days,
        nanos,
        offset,
    }) = written(text)
    else {
        return Some(special(text)? * i64::MAX);
    };
    let midnight = days.checked_mul(MICROS_PER_DAY)?;
    let micros = midnight.checked_add(nanos / 1000 - if zoned { offset } else { 0 })?;
    match in_nanos {
        true => micros.checked_mul(1000)?.checked_add(nanos % 1000),
        false => Some(micros),
    }
}

/// Microseconds since midnight, of a time or of a timestamp.
pub(super) fn time(text: &str) -> Option<i64> {
    let text = text.trim_ascii();
    let mut cursor = Cursor(text);
    let alone = cursor.clock().filter(|_| cursor.offset().is_some());
    Some(alone.or_else(|| Some(written(text)?.nanos))? / 1000)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn iso_text_is_read_as_any_other(
            text in r"[0-9]{4}-[01][0-9]-[0-3][0-9]([ T][0-2][0-9]:[0-6][0-9]:[0-6][0-9](\.[0-9]{0,10})?)?(Z|[+-][0-2][0-9](:[0-6][0-9])?)?"
        ) {
            if let Some(found) = iso(&text) {
                prop_assert_eq!(any_form(&text), Some(found));
            }
        }
    }
}
