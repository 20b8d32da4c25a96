//! Parsers from text to typed values.
//!
//! The same functions tell whether a sampled value fits a type and convert the column later, so
//! inference and the scan cannot disagree.

use std::borrow::Cow;

use chrono::format::{Parsed, StrftimeItems};
use chrono::{NaiveTime, Timelike};
use datafusion::arrow::datatypes::{DataType, TimeUnit};

use super::plain;
use super::seed::SeedType;
use crate::sql::{self, TimeDialect, TimeFormat};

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
            Self::BigInt => plain::integer(value).or_else(|| any_integer(value))?.into(),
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

pub(super) fn boolean(value: &str) -> Option<bool> {
    let is_any = |words: [&str; 3]| words.iter().any(|word| value.eq_ignore_ascii_case(word));
    if is_any(["true", "t", "yes"]) {
        Some(true)
    } else {
        is_any(["false", "f", "no"]).then_some(false)
    }
}

/// Whether a number would lose something: `02134` is a code and `+4930123` a telephone number.
pub(super) fn is_code(value: &str) -> bool {
    matches!(
        value.trim_start_matches('-').as_bytes(),
        [b'+', ..] | [b'0', b'0'..=b'9', ..]
    )
}

pub(super) fn any_integer<T: std::str::FromStr>(value: &str) -> Option<T> {
    value.parse().ok().filter(|_| !is_code(value))
}

fn whole(value: &str, padded: bool) -> Option<i64> {
    if let Some(number) = plain::integer(value) {
        return Some(number);
    }
    let (digits, fraction) = value.split_once('.').unwrap_or((value, ""));
    let is_plain = !is_code(digits) || padded && digits.starts_with('0');
    let is_whole = fraction.bytes().all(|digit| digit == b'0');
    digits.parse().ok().filter(|_| is_plain && is_whole)
}

fn huge_integer(value: &str) -> Option<i128> {
    let fits = |n: &i128| n.unsigned_abs() < 10_u128.pow(HUGE_DIGITS.into());
    (plain::integer(value).map(i128::from)).or_else(|| any_integer(value).filter(fits))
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
    plain::double(value, point).or_else(|| any_double(value, decimal_comma))
}

pub(super) fn any_double(value: &str, decimal_comma: bool) -> Option<f64> {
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
        let plain = plain::date(value).filter(|_| self.is_iso);
        plain.or_else(|| self.any_date(value))
    }

    pub(super) fn any_date<'a>(&self, value: &'a str) -> Option<(i64, &'a str)> {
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
            let (time, offset) = match rest.as_bytes() {
                [] => (NaiveTime::MIN, None),
                [b' ' | b'T', ..] => time_of_day(&rest[1..])?,
                _ => return None,
            };
            let seconds = time.num_seconds_from_midnight();
            (days, seconds.into(), time.nanosecond().into(), offset)
        };
        let is_exact = nanos % 1000 == 0 && (zoned || offset.is_none());
        let seconds = days * 86_400 + seconds - i64::from(offset.unwrap_or(0));
        let micros = seconds.checked_mul(1_000_000)?.checked_add(nanos / 1000);
        micros.filter(|_| is_exact || declared)
    }
}

/// A time of day, with its offset from UTC in seconds if it states one.
#[inline(always)]
pub(super) fn time_of_day(text: &str) -> Option<(NaiveTime, Option<i32>)> {
    plain::time_of_day(text).or_else(|| any_time_of_day(text))
}

pub(super) fn any_time_of_day(text: &str) -> Option<(NaiveTime, Option<i32>)> {
    if text.ends_with(['M', 'm']) {
        let time = ["%I:%M:%S%.f %p", "%I:%M %p"]
            .iter()
            .find_map(|f| NaiveTime::parse_from_str(text, f).ok())?;
        return Some((time, None));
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
    Some((time, offset))
}
