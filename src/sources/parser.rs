//! Parsers from text to typed values.
//!
//! The same functions tell whether a sampled value fits a type and convert the column later, so
//! inference and the scan cannot disagree.

use std::borrow::Cow;

use chrono::format::{Parsed, StrftimeItems};
use chrono::{NaiveTime, Timelike};
use datafusion::arrow::datatypes::{DataType, TimeUnit};

use super::seed::SeedType;
use crate::sql::{self, TimeDialect, TimeFormat, fast_parse};

pub(super) const HUGE_DIGITS: u8 = 38;

/// The options `decimal_separator`, `dateformat` and `timestampformat`.
#[derive(Debug, Default, Clone)]
pub(super) struct ValueFormats {
    pub decimal_comma: bool,
    pub date: Option<DatePattern>,
    pub timestamp: Option<DatePattern>,
}

/// A `strptime` format: a date that a time of day may follow, or a whole timestamp.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct DatePattern {
    pub text: String,
    format: TimeFormat,
    has_time: bool,
    /// Whether it leaves out no part of the date, or of the time that it has. If not, nothing fits it.
    is_complete: bool,
    is_iso: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum ValueParser {
    Text,
    Boolean,
    BigInt,
    /// A column that is known to be bigint, in which `5.0` is 5. If `padded`, so is `05`.
    Whole {
        padded: bool,
    },
    /// A column of this type, in which the sample had no value and the scan allows none.
    Blank(DataType),
    /// Integers beyond bigint, as `decimal(38, 0)`.
    HugeInt,
    Double {
        decimal_comma: bool,
    },
    Date(DatePattern),
    /// `declared` lets a value lose its zone or its nanoseconds, as a cast would.
    Timestamp {
        pattern: DatePattern,
        zoned: bool,
        declared: bool,
    },
    /// By dbt's rules.
    Seed(SeedType),
    /// Any other type that the user declared.
    Cast {
        to: DataType,
        decimal_comma: bool,
    },
}

impl ValueParser {
    pub(super) const JSON: Self = Self::Cast {
        to: sql::JSON,
        decimal_comma: false,
    };

    pub(super) fn data_type(&self) -> DataType {
        match self {
            Self::Text => DataType::Utf8View,
            Self::Boolean => DataType::Boolean,
            Self::BigInt | Self::Whole { .. } => DataType::Int64,
            Self::Blank(data_type) => data_type.clone(),
            Self::HugeInt => DataType::Decimal128(HUGE_DIGITS, 0),
            Self::Double { .. } => DataType::Float64,
            Self::Date(_) => DataType::Date32,
            Self::Timestamp { zoned, .. } => {
                DataType::Timestamp(TimeUnit::Microsecond, zoned.then(|| "UTC".into()))
            }
            Self::Seed(own) => own.data_type(),
            Self::Cast { to, .. } => to.clone(),
        }
    }

    pub(super) fn pattern(&self) -> Option<&DatePattern> {
        match self {
            Self::Date(pattern) | Self::Timestamp { pattern, .. } => Some(pattern),
            _ => None,
        }
    }

    /// Whether the trimmed value parses with no loss.
    pub(super) fn fits(&self, value: &str) -> bool {
        matches!(self, Self::Text | Self::Cast { .. })
            || self.parse_integer(value).is_some()
            || self.parse_double(value).is_some()
    }

    /// For the types that are integers underneath, as booleans, dates and timestamps are too.
    #[inline(always)]
    pub(super) fn parse_integer(&self, value: &str) -> Option<i128> {
        Some(match self {
            Self::Boolean => boolean(value)?.into(),
            Self::BigInt => integer::<i64>(value)?.into(),
            Self::Whole { padded } => whole(value, *padded)?.into(),
            Self::HugeInt => huge_integer(value)?,
            Self::Date(pattern) => pattern.days(value)?.into(),
            Self::Timestamp {
                pattern,
                zoned,
                declared,
            } => pattern.micros(value, *zoned, *declared)?.into(),
            Self::Seed(own) => own.parse_integer(value)?,
            Self::Text | Self::Blank(_) | Self::Double { .. } | Self::Cast { .. } => return None,
        })
    }

    #[inline(always)]
    pub(super) fn parse_double(&self, value: &str) -> Option<f64> {
        match self {
            Self::Double { decimal_comma } => double(value, *decimal_comma),
            Self::Seed(SeedType::Double) => double(super::seed::unsigned(value)?, false),
            _ => None,
        }
    }

    /// Says why a value was refused and what to do about it.
    pub(super) fn error_message(&self, column: &str, value: &str) -> String {
        let kind = match self {
            Self::Text => "text".into(),
            Self::Boolean => "a boolean".into(),
            Self::BigInt | Self::Whole { .. } => "a bigint".into(),
            Self::Blank(_) => "NULL, which is all that the sample had".into(),
            Self::HugeInt => "an integer of up to 38 digits".into(),
            Self::Double { .. } => "a double".into(),
            Self::Date(pattern) => format!("a date like {}", pattern.text),
            Self::Timestamp { pattern, .. } => format!("a timestamp like {}", pattern.text),
            Self::Seed(own) => sql::type_name(&own.data_type()),
            Self::Cast { to, .. } if *to == sql::JSON => "JSON".into(),
            Self::Cast { to, .. } => format!("the declared type, {to}"),
        };
        format!(
            "{} in column `{column}` cannot be read exactly as {kind}. Give the column another type with \
             types={{'{column}': 'varchar'}}, or guess types from every row with sample_size=-1",
            quoted(value)
        )
    }
}

/// A value as a message shows it: short, and free of control characters.
pub(super) fn quoted(value: &str) -> String {
    const SHOWN: usize = 60;
    let start: String = value.chars().take(SHOWN).collect();
    let more = if start.len() < value.len() { "..." } else { "" };
    format!("'{}{more}'", start.escape_debug())
}

/// `str::trim`, which is slow to find that there is nothing to do.
#[inline(always)]
pub(super) fn trim(text: &str) -> &str {
    let is_visible = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_graphic);
    match is_visible(text.as_bytes().first()) && is_visible(text.as_bytes().last()) {
        true => text,
        false => text.trim(),
    }
}

pub(super) fn boolean(value: &str) -> Option<bool> {
    let is_any = |words: [&str; 3]| words.iter().any(|word| value.eq_ignore_ascii_case(word));
    if is_any(["true", "t", "yes"]) {
        Some(true)
    } else {
        is_any(["false", "f", "no"]).then_some(false)
    }
}

/// Whether a number would lose something: `02134` is a code and `+4930123` a telephone number.
#[inline]
pub(super) fn is_code(value: &str) -> bool {
    matches!(
        value.strip_prefix('-').unwrap_or(value).as_bytes(),
        [b'+', ..] | [b'0', b'0'..=b'9', ..]
    )
}

#[inline]
pub(super) fn integer<T: std::str::FromStr>(value: &str) -> Option<T> {
    value.parse().ok().filter(|_| !is_code(value))
}

fn whole(value: &str, padded: bool) -> Option<i64> {
    if let Some(number) = integer(value) {
        return Some(number);
    }
    let (digits, fraction) = value.split_once('.').unwrap_or((value, ""));
    let is_plain = !is_code(digits) || padded && digits.starts_with('0');
    let is_whole = fraction.bytes().all(|digit| digit == b'0');
    digits.parse().ok().filter(|_| is_plain && is_whole)
}

fn huge_integer(value: &str) -> Option<i128> {
    let fits = |n: &i128| n.unsigned_abs() < 10_u128.pow(HUGE_DIGITS.into());
    integer(value).filter(fits)
}

pub(super) fn with_point(value: &str, decimal_comma: bool) -> Option<Cow<'_, str>> {
    match decimal_comma {
        false => Some(value.into()),
        // Beside decimal commas, a point groups thousands.
        true if value.contains('.') => None,
        true => Some(value.replace(',', ".").into()),
    }
}

#[inline(always)]
pub(super) fn double(value: &str, decimal_comma: bool) -> Option<f64> {
    let point = if decimal_comma { b',' } else { b'.' };
    fast_parse::double(value, point).or_else(|| any_double(value, decimal_comma))
}

fn any_double(value: &str, decimal_comma: bool) -> Option<f64> {
    let value = with_point(value, decimal_comma)?;
    let number: f64 = value.parse().ok().filter(|_| !is_code(&value))?;
    // Below a billion, only decimals past the sixth can be rounded, as in any double.
    if number.is_normal() && number.abs() < 1e9 {
        return Some(number);
    }
    let digits = |text: &str| {
        let mantissa = text.chars().take_while(|c| !matches!(c, 'e' | 'E'));
        let digits: String = mantissa.filter(char::is_ascii_digit).collect();
        digits.trim_matches('0').to_owned()
    };
    let written = digits(&value);
    let precision = written.len().saturating_sub(1).min(400);
    (written == digits(&format!("{number:e}"))
        || written == digits(&format!("{number:.precision$e}")))
    .then_some(number)
}

impl DatePattern {
    pub(super) fn new(text: &str) -> Result<Self, String> {
        // The length of a fraction without a point is a guess, and %Z would drop the zone.
        let format = TimeFormat::new(text, TimeDialect::File).ok();
        let format = format.filter(|it| !it.has("fZ")).ok_or_else(|| {
            format!("is not a format that can be read: '{text}'; an example is '%d/%m/%Y'")
        })?;
        let has_all = |parts: &[&str]| parts.iter().all(|letters| format.has(letters));
        let has_date = has_all(&["Yy", "mbB", "d"])
            || has_all(&["Yy", "j"])
            || has_all(&["YyG", "UVW", "aAuw"]);
        let has_time = format.has("HI");
        Ok(Self {
            text: text.to_owned(),
            is_complete: has_date && (!has_time || has_all(&["Hp", "M"])),
            is_iso: text == "%Y-%m-%d",
            has_time,
            format,
        })
    }

    fn days(&self, value: &str) -> Option<i32> {
        let (days, rest) = self.date(value)?;
        days.try_into().ok().filter(|_| rest.is_empty())
    }

    /// The day at the start of `value` and the rest, for a pattern that has no time.
    #[inline(always)]
    fn date<'a>(&self, value: &'a str) -> Option<(i64, &'a str)> {
        let iso = fast_parse::date(value).filter(|_| self.is_iso);
        iso.or_else(|| self.any_date(value))
    }

    fn any_date<'a>(&self, value: &'a str) -> Option<(i64, &'a str)> {
        let (fields, rest) = self.format.parse_start(value)?;
        let fits = !self.has_time && self.is_whole_date(fields.year, value);
        Some((fields.days().filter(|_| fits)?, rest))
    }

    /// %Y takes fewer than four digits too, but `1/2/24` and `1.2.3` are not dates in the first century.
    fn is_whole_date(&self, year: Option<i64>, value: &str) -> bool {
        self.is_complete && year.is_none_or(|it| it >= 1000 || value.contains(&format!("{it:04}")))
    }

    fn micros(&self, value: &str, zoned: bool, declared: bool) -> Option<i64> {
        let (days, seconds, nanos, offset) = if self.has_time {
            let (fields, rest) = self.format.parse_start(value)?;
            let fits = rest.is_empty() && self.is_whole_date(fields.year, value);
            let days = fields.days().filter(|_| fits)?;
            (days, fields.seconds()?, fields.nanos, fields.offset())
        } else {
            let (days, rest) = self.date(value)?;
            let (nanos, offset) = match rest.as_bytes() {
                [] => (0, None),
                [b' ' | b'T', ..] => time_of_day(&rest[1..])?,
                _ => return None,
            };
            (days, 0, nanos, offset)
        };
        let is_exact = nanos % 1000 == 0 && (zoned || offset.is_none());
        let seconds = days * 86_400 + seconds - i64::from(offset.unwrap_or(0));
        let micros = seconds.checked_mul(1_000_000)?.checked_add(nanos / 1000);
        micros.filter(|_| is_exact || declared)
    }
}

pub(super) fn nanos_since_midnight(time: NaiveTime) -> i64 {
    i64::from(time.num_seconds_from_midnight()) * 1_000_000_000 + i64::from(time.nanosecond())
}

/// The nanoseconds since midnight of a time, with its offset from UTC in seconds if it states one.
#[inline(always)]
pub(super) fn time_of_day(text: &str) -> Option<(i64, Option<i32>)> {
    fast_parse::time_of_day(text).or_else(|| any_time_of_day(text))
}

fn any_time_of_day(text: &str) -> Option<(i64, Option<i32>)> {
    if text.ends_with(['M', 'm']) {
        let time = ["%I:%M:%S%.f %p", "%I:%M %p"]
            .iter()
            .find_map(|f| NaiveTime::parse_from_str(text, f).ok())?;
        return Some((nanos_since_midnight(time), None));
    }
    let (time, zone) = ["%H:%M:%S%.f", "%H:%M"]
        .iter()
        .find_map(|f| NaiveTime::parse_and_remainder(text, f).ok())?;
    let offset = match zone.trim_start() {
        "" => None,
        "Z" | "UTC" => Some(0),
        zone => {
            let mut parsed = Parsed::new();
            chrono::format::parse(&mut parsed, zone, StrftimeItems::new("%#z")).ok()?;
            parsed.offset()
        }
    };
    Some((nanos_since_midnight(time), offset))
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn fast_paths_give_what_the_general_parsers_give() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), [0; 3]);
        let iso = DatePattern::new("%Y-%m-%d").unwrap();
        for _ in 0..20_000 {
            let numbers = ["0", "-0.0", "12,5", "999999999999999999", "1234567890.1234"];
            let text = mutated(&mut random, &numbers);
            for point in *b".," {
                if let Some(number) = fast_parse::double(&text, point) {
                    let general = any_double(&text, point == b',');
                    assert_eq!(general.map(f64::to_bits), Some(number.to_bits()), "{text}");
                    taken[0] += 1;
                }
            }
            let text = mutated(&mut random, &["2024-02-29", "0001-01-01", "1969-12-31 1"]);
            if let Some((day, rest)) = fast_parse::date(&text) {
                assert_eq!(iso.any_date(&text), Some((day, rest)));
                taken[1] += 1;
            }
            let times = [
                "23:59:59",
                "03:04:05.123456789Z",
                "00:00:00.5-11:30",
                "10:00:00+23",
            ];
            let text = mutated(&mut random, &times);
            if let Some(time) = fast_parse::time_of_day(&text) {
                assert_eq!(any_time_of_day(&text), Some(time), "{text}");
                taken[2] += 1;
            }
        }
        assert!(taken.iter().all(|&count| count > 2000), "{taken:?}");
    }
}
