//! Seeds: CSV files that are typed by dbt's rules, except that no value becomes another number.

use std::sync::Arc;

use chrono::{NaiveDate, NaiveTime};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use datafusion::arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float64Type, Int32Type, Int64Type, TimeUnit,
};

use super::csv::sheet::{SeedFile, is_null};
use super::inference::{CHECKED_VALUES, FileLine, TypeGuess};
use super::parser::{
    HUGE_DIGITS, ValueFormats, ValueParser, double, integer, is_code, nanos_since_midnight, quoted,
    time_of_day, trim,
};
use super::same_name;
use crate::sql::fast_parse;

/// After a `+`, more digits than this are taken for a telephone number.
const SIGNED_DIGITS: usize = 6;

/// A seed's rows. A column with a declared type is still text, and is left to SQL's cast, unless
/// it holds dates in a spelling that the cast would not know.
pub(crate) struct Seed {
    pub rows: RecordBatch,
    /// For each column, its index among the declared types.
    pub declared: Vec<Option<usize>>,
    /// The line on which each row starts.
    pub lines: Vec<u64>,
    pub warnings: Vec<String>,
}

impl Seed {
    /// An error is its cause, in words.
    pub fn read(
        bytes: &[u8],
        delimiter: Option<&str>,
        types: &[(&str, DataType)],
    ) -> Result<Self, String> {
        let mut warnings = Vec::new();
        let sheet = SeedFile::read(bytes, delimiter, &mut warnings)?;
        let (mut columns, mut declared) = (Vec::new(), Vec::new());
        for (name, texts) in &sheet.columns {
            let column = Column {
                name,
                texts,
                sheet: &sheet,
            };
            let place = (types.iter().position(|(given, _)| *given == name.as_str()))
                .or_else(|| (types.iter()).position(|(given, _)| same_name(given.trim(), name)));
            let values = match place.and_then(|place| types.get(place)) {
                Some((_, data_type)) => column.declared(data_type, &mut warnings)?,
                None => column.inferred(&mut warnings),
            };
            columns.push((name, values, true));
            declared.push(place);
        }
        Ok(Self {
            rows: RecordBatch::try_from_iter_with_nullable(columns).map_err(|e| e.to_string())?,
            declared,
            lines: sheet.lines.clone(),
            warnings,
        })
    }
}

/// The types that dbt tries for a column. They take other spellings than DuckDB's do.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum SeedType {
    Integer,
    Double,
    Date,
    PlainTime,
    IsoTime,
    Boolean,
}

impl SeedType {
    pub(super) fn data_type(self) -> DataType {
        match self {
            Self::Integer => DataType::Decimal128(HUGE_DIGITS, 0),
            Self::Double => DataType::Float64,
            Self::Date => DataType::Date32,
            Self::PlainTime | Self::IsoTime => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Boolean => DataType::Boolean,
        }
    }

    pub(super) fn parse_integer(self, value: &str) -> Option<i128> {
        Some(match self {
            Self::Integer => whole(value)?,
            Self::Double => return None,
            Self::Date => days(value)?.into(),
            Self::PlainTime => plain_time(value)?.into(),
            Self::IsoTime => iso_time(value)?.0.into(),
            Self::Boolean => truth(value)?.into(),
        })
    }
}

struct Column<'a> {
    name: &'a str,
    texts: &'a StringViewArray,
    sheet: &'a SeedFile,
}

impl Column<'_> {
    /// The cells as any type but text sees them.
    fn trimmed(&self) -> impl Iterator<Item = Option<&str>> {
        (self.texts.iter()).map(|text| text.map(trim).filter(|text| !is_null(text)))
    }

    /// The values that are not NULL, with their lines.
    fn values(&self) -> impl Iterator<Item = (u64, &str)> {
        (self.sheet.lines.iter().zip(self.trimmed()))
            .filter_map(|(line, text)| Some((*line, text?)))
    }

    fn observe(&self, mut guess: TypeGuess, most: usize) -> TypeGuess {
        for (line, value) in self.values().take(most) {
            guess.observe(value, FileLine { file: "", line });
        }
        guess
    }

    /// A message about the first value of which `is_odd` holds.
    fn warning_at(&self, is_odd: impl Fn(&str) -> bool, what: &str) -> Option<String> {
        let (line, value) = self.values().find(|(_, value)| is_odd(value))?;
        Some(format!(
            "line {line}: {} in column `{}` {what}",
            quoted(value),
            self.name
        ))
    }

    /// In the first type that holds every value.
    fn inferred(&self, warnings: &mut Vec<String>) -> ArrayRef {
        use SeedType::*;
        let candidates =
            [Integer, Double, Date, PlainTime, IsoTime, Boolean].map(ValueParser::Seed);
        // A wrong type fails at its first misfit, which is nearly always one of the first values.
        let values = candidates
            .iter()
            .find_map(|it| it.convert_all(self.trimmed()).ok());
        // `Nan` and `Inf` alone are words.
        let values = values.filter(|values| {
            let doubles = values.as_primitive_opt::<Float64Type>();
            doubles.is_none_or(|it| it.iter().flatten().any(f64::is_finite))
        });
        let Some(values) = values.map(narrowed) else {
            warnings.extend(self.why_text());
            return Arc::new(self.texts.clone());
        };
        warnings.extend(match values.data_type() {
            DataType::Int32 | DataType::Float64 => self.doubtful_points(),
            DataType::Timestamp(..) => self.warning_at(
                |value| iso_time(value).is_some_and(|(_, offset)| offset != 0),
                "loses its offset, as in dbt; `column_types` can make the column a timestamptz",
            ),
            _ => None,
        });
        values
    }

    /// Where semicolons separate the fields, `1.234` may well be over a thousand.
    fn doubtful_points(&self) -> Option<String> {
        let may_group = |value: &str| {
            let parts = value.trim_start_matches('-').split_once('.');
            parts.is_some_and(|(left, right)| {
                left.len() <= 3 && !left.starts_with('0') && right.len() == 3
            })
        };
        let is_doubtful = self.sheet.delimiter == b';'
            && (self.values()).all(|(_, value)| !value.contains('.') || may_group(value));
        is_doubtful.then(|| {
            self.warning_at(
                may_group,
                "is read with a decimal point; remove the point if it groups thousands, or else set `column_types`",
            )
        })?
    }

    /// Names the value that keeps a column text, if most of the column looks typed.
    fn why_text(&self) -> Option<String> {
        let guess = self.observe(TypeGuess::among(Vec::new()), CHECKED_VALUES);
        let is_plain = |value: &str| {
            double(value, false).is_some()
                || days(value).is_some()
                || plain_time(value).is_some()
                || truth(value).is_some()
        };
        // Codes such as `02134` are meant to be text.
        let is_digits = |value: &str| is_code(value) && value.parse::<i128>().is_ok();
        guess.looks_mostly_typed().then(|| {
            self.warning_at(
                |value| !is_plain(value) && !is_digits(value),
                "makes the column text. Write numbers as 1234.5, dates as 2024-01-31 and missing values as empty fields, \
                 or give the column a type with `column_types`",
            )
        })?
    }

    fn declared(&self, to: &DataType, warnings: &mut Vec<String>) -> Result<ArrayRef, String> {
        let scale = match to {
            DataType::Utf8 | DataType::Utf8View => return Ok(Arc::new(self.texts.clone())),
            DataType::Date32 | DataType::Timestamp(..) => return self.declared_dates(to),
            DataType::Decimal128(_, scale) => usize::try_from(*scale).ok(),
            _ => to.is_integer().then_some(0),
        };
        if let Some(scale) = scale {
            let is_rounded = |value: &str| {
                let fraction = value.split_once('.').map_or("", |(_, fraction)| fraction);
                fraction.bytes().all(|byte| byte.is_ascii_digit())
                    && fraction.trim_end_matches('0').len() > scale
            };
            warnings.extend(
                self.warning_at(is_rounded, "is rounded to fit its type in `column_types`"),
            );
        }
        Ok(Arc::new(self.trimmed().collect::<StringViewArray>()))
    }

    fn declared_dates(&self, to: &DataType) -> Result<ArrayRef, String> {
        let texts: StringViewArray = self.trimmed().collect();
        // A cast takes whatever comes first for the year, even the `01` of `01/02/24`.
        let year_is_later =
            |value: &str| (1..4).contains(&value.bytes().take_while(u8::is_ascii_digit).count());
        if !self.values().any(|(_, value)| year_is_later(value)) {
            return Ok(Arc::new(texts));
        }
        let read_as = match to {
            DataType::Timestamp(_, zone) => {
                DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
            }
            _ => to.clone(),
        };
        let guess = self.observe(
            TypeGuess::declared(&read_as, &ValueFormats::default()),
            usize::MAX,
        );
        let (read, cause) = match guess.ambiguous_patterns() {
            Some(_) => (None, "may have the day or the month first"),
            None => (
                guess.narrowest().convert(&texts).ok(),
                "is not a date, or not spelled like all the others",
            ),
        };
        read.ok_or_else(|| {
            let what = format!("{cause}; write dates as 2024-01-31");
            self.warning_at(year_is_later, &what).unwrap_or(what)
        })
    }
}

/// Integers in the smallest of dbt's types that holds them.
fn narrowed(values: ArrayRef) -> ArrayRef {
    if !values.data_type().is_decimal() {
        return values;
    }
    let wide = values.as_primitive::<Decimal128Type>();
    if let Ok(narrow) = wide.try_unary::<_, Int32Type, _>(i32::try_from) {
        return Arc::new(narrow);
    }
    match wide.try_unary::<_, Int64Type, _>(i64::try_from) {
        Ok(narrow) => Arc::new(narrow),
        Err(_) => values,
    }
}

/// A number without its plus sign. `None` for what is more likely a code.
pub(super) fn unsigned(value: &str) -> Option<&str> {
    let number = match value.strip_prefix('+') {
        Some(rest) if rest.starts_with('-') => return None,
        Some(rest) if rest.len() <= SIGNED_DIGITS || rest.contains('.') => rest,
        _ => value,
    };
    (!is_code(number)).then_some(number)
}

/// The exact value of a number with no fraction, such as `12`, `12.0` or `1.2e1`.
fn whole(value: &str) -> Option<i128> {
    if let Some(number) = integer::<i64>(value) {
        return Some(number.into());
    }
    let number = unsigned(value)?;
    let (mantissa, exponent) = match number.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i32>().ok()?),
        None => (number, 0),
    };
    let (digits, decimals): (i128, usize) = match mantissa.split_once('.') {
        None => (mantissa.parse().ok()?, 0),
        Some((_, fraction)) if fraction.starts_with(['-', '+']) => return None,
        Some((left, right)) => (format!("{left}{right}").parse().ok()?, right.len()),
    };
    let shift = exponent.checked_sub(decimals.try_into().ok()?)?;
    let factor = 10_i128.checked_pow(shift.unsigned_abs())?;
    let whole = match shift {
        0.. => digits.checked_mul(factor)?,
        _ => (digits % factor == 0).then_some(digits / factor)?,
    };
    (whole.unsigned_abs() < 10_u128.pow(HUGE_DIGITS.into())).then_some(whole)
}

/// The days since 1970 of the date at the start of `value`, and the rest.
fn date(value: &str) -> Option<(i64, &str)> {
    if let Some(found) = fast_parse::date(value) {
        return Some(found);
    }
    let has_year = value.bytes().take_while(u8::is_ascii_digit).count() == 4;
    let (day, rest) =
        has_year.then(|| NaiveDate::parse_and_remainder(value, "%Y-%m-%d").ok())??;
    Some((Date32Type::from_naive_date(day).into(), rest))
}

fn micros(days: i64, nanos: i64) -> i64 {
    days * 86_400_000_000 + nanos / 1000
}

fn days(value: &str) -> Option<i64> {
    let (day, rest) = date(value)?;
    rest.is_empty().then_some(day)
}

/// Whole seconds after a space. dbt leaves any other time after a space as text.
fn plain_time(value: &str) -> Option<i64> {
    let (day, rest) = date(value)?;
    let text = rest.strip_prefix(' ')?;
    let time = match fast_parse::time_of_day(text) {
        Some((time, _)) if text.len() == "00:00:00".len() => time,
        _ => nanos_since_midnight(NaiveTime::parse_from_str(text, "%H:%M:%S").ok()?),
    };
    Some(micros(day, time))
}

/// An ISO 8601 time as its own clock shows it, and its offset in seconds.
fn iso_time(value: &str) -> Option<(i64, i32)> {
    let (day, rest) = date(value)?;
    let (time, offset) = time_of_day(rest.strip_prefix('T')?)?;
    Some((micros(day, time), offset.unwrap_or(0)))
}

fn truth(value: &str) -> Option<bool> {
    let is_true = value.eq_ignore_ascii_case("true");
    (is_true || value.eq_ignore_ascii_case("false")).then_some(is_true)
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::util::display::array_value_to_string;
    use itertools::Itertools;

    use super::*;
    use crate::sql::type_name;

    /// Each column's name, type and values, and then the warnings.
    fn read(text: &str, delimiter: Option<&str>) -> Result<(String, String), String> {
        let seed = Seed::read(text.as_bytes(), delimiter, &[("day", DataType::Date32)])?;
        let columns = seed
            .rows
            .schema_ref()
            .fields()
            .iter()
            .zip(seed.rows.columns());
        let mut shown = columns.map(|(field, values)| {
            let mut values =
                (0..values.len()).map(|row| array_value_to_string(values, row).unwrap());
            format!(
                "{} {}: {}",
                field.name(),
                type_name(field.data_type()),
                values.join("|")
            )
        });
        Ok((shown.join(", "), seed.warnings.join("\n")))
    }

    fn column(values: &str) -> String {
        let rows = values
            .split('|')
            .map(|value| format!("\"{value}\"\n"))
            .join("");
        let (shown, _) = read(&format!("c\n{rows}"), Some(",")).unwrap();
        shown.replacen("c ", "", 1)
    }

    #[test]
    fn clean_columns_get_the_types_of_dbt() {
        for (values, expected) in [
            ("1.0|+2| 3 |1e3|-0|null|", "integer: 1|2|3|1000|0||"),
            ("|NULL", "integer: |"),
            (".5|5.|1e-3|NaN", "double: 0.5|5.0|0.001|NaN"),
            ("2024-1-2|9999-12-31", "date: 2024-01-02|9999-12-31"),
            ("2024-01-02 3:04:05", "timestamp: 2024-01-02T03:04:05"),
            (
                "2024-01-02T03:04|2024-01-02T03:04:05.5Z",
                "timestamp: 2024-01-02T03:04:00|2024-01-02T03:04:05.500",
            ),
            ("True|FALSE", "boolean: true|false"),
            ("1|3000000000", "bigint: 1|3000000000"),
            (
                "12345678901234567890",
                "decimal(38,0): 12345678901234567890",
            ),
        ] {
            assert_eq!(column(values), expected);
        }
    }

    #[test]
    fn what_dbt_leaves_or_would_change_is_text() {
        for values in [
            "t|f",
            "2024-01-02|2024-01-02 03:04:05",
            "2024-01-02 03:04:05.123",
            "01/02/2024",
            "2024-02-30",
            "02134|10001",
            "1,5",
            "1,000",
            "12%",
            "$5",
            "2024_01",
            "+4930123456",
            "0.5|9007199254740993",
            "Nan",
            " x|y ",
            ".-5",
        ] {
            assert_eq!(column(values), format!("varchar: {values}"));
        }
    }

    #[test]
    fn spreadsheet_layouts_give_the_right_values() {
        for (text, warning) in [
            ("\u{feff}a,b\r\n1,x\r\n\r\n", ""),
            ("a, b\n1, x\n", ""),
            ("a,b,,\n1,x,,\n", ""),
            ("sep=;\na;b\n1;x\n", ""),
            ("a;b\n1;x\n", "delimiter: \";\""),
            ("a\tb\n1\tx\n", "delimiter: \"\\t\""),
        ] {
            let (shown, warnings) = read(text, None).unwrap();
            assert_eq!(shown, "a integer: 1, b varchar: x", "{text}");
            assert!(warnings.contains(warning) && warnings.is_empty() == warning.is_empty());
        }
        let shown = |text, delimiter| read(text, delimiter).unwrap().0;
        assert_eq!(
            shown("a§b\n1§\"x§\"\n", Some("§")),
            "a integer: 1, b varchar: x§"
        );
        assert_eq!(shown("a\n1\n\n2\n\n", None), "a integer: 1||2");
        assert_eq!(
            shown("a,A,,d\n", None),
            "a integer: , A_2 integer: , c integer: , d integer: "
        );
        assert_eq!(shown("day\n25/03/2024\n", None), "day date: 2024-03-25");
    }

    #[test]
    fn doubts_name_their_line() {
        for (text, delimiter, words) in [
            (
                "Sales\n\na,b\n1,2\n",
                None,
                "line 1: this looks like a title",
            ),
            ("Sales,,\na,b,c\n1,2,3\n", None, "header on line 2"),
            ("a,b\n1,2\n3\n", None, "line 3: expected 2 fields, found 1"),
            ("a,b\n1,\"x\n2,y\n", None, "line 2: a quote is never closed"),
            (
                "a,b\n1,2\n",
                Some(";"),
                "does not hold the seed's delimiter",
            ),
            ("a,b\n", Some(""), "one character"),
            ("a\0,\0b\0", None, "not UTF-8"),
            ("", None, "empty"),
            (
                "day\n01/02/2024\n",
                None,
                "line 2: '01/02/2024' in column `day` may have",
            ),
            ("day\n01/02/24\n", None, "is not a date"),
        ] {
            let error = read(text, delimiter).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
        for (text, words) in [
            (
                "a\n1\n2\n#N/A\n",
                "line 4: '#N/A' in column `a` makes the column text",
            ),
            ("a,b\n1,2\n,\n", "the first on line 3"),
            ("a;b\n1.234;x\n", "groups thousands"),
            ("a\n2024-01-02T03:04:05+02:00\n", "loses its offset"),
            ("1,x\n2,y\n", "looks like a row"),
        ] {
            let (_, warnings) = read(text, None).unwrap();
            assert!(warnings.contains(words), "{warnings}");
        }
    }
}
