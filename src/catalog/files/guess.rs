//! Settles a column's type from sampled values, by striking out every reading that a value rules out.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;
use regex::Regex;

use super::reading::{self, Pattern, Reading, Spelling, quoted};
use crate::error::{Error, Result};
use crate::storage::Meter;

/// How many values decide whether a text column looks as if it was meant to be typed.
const LOOKS: usize = 100;

const COMMA_DOUBLE: Reading = Reading::Double {
    decimal_comma: true,
};

/// ISO comes first. Both orders of day and month are here, so that neither wins by default.
static DATE_PATTERNS: LazyLock<Vec<Pattern>> = LazyLock::new(|| {
    [
        "%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y",
        "%m.%d.%Y", "%d %b %Y", "%d-%b-%Y",
    ]
    .into_iter()
    .flat_map(Pattern::new)
    .collect()
});

static NUMBER_LIKE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let number = r"-?[$€£]?([0-9]+|[0-9]{1,3}([,.' \xA0\u202F][0-9]{3})+)([.,][0-9]+)?([eE][-+]?[0-9]+)?( ?[%€]| [a-zA-Z]{1,3})?";
    Regex::new(&format!("^({number}|true|false|TRUE|FALSE)$")).ok()
});

static DATE_LIKE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"^([0-9]{1,4}[-/][0-9]{1,2}[-/]|[0-9]{2}\.[0-9]{2}\.)[0-9]{2,4}($|[ T])").ok()
});

fn is_like(pattern: &Option<Regex>, value: &str) -> bool {
    pattern
        .as_ref()
        .is_some_and(|pattern| pattern.is_match(value))
}

/// Whether a value looks like a number, a date or a boolean, and so not like a column's name.
pub(super) fn looks_typed(value: &str) -> bool {
    is_like(&NUMBER_LIKE, value) || is_like(&DATE_LIKE, value)
}

/// Where a value stands.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub file: &'a str,
    pub line: u64,
}

#[derive(Debug, Clone)]
struct Witness {
    file: String,
    line: u64,
    value: String,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Guess {
    /// The readings that all values so far allow, narrowest first.
    candidates: Vec<Reading>,
    /// What a declared type is read as when no value tells its spelling.
    declared: Option<Reading>,
    numeric: bool,
    /// The first value, or else the one that struck out the last candidate.
    witness: Option<Witness>,
    /// Whether a false and a true value were seen.
    truths: [bool; 2],
    looks: usize,
    typed_looks: usize,
}

impl Guess {
    /// For text that may be of any type, as in CSV.
    pub(super) fn any(spelling: &Spelling) -> Self {
        let mut guess = Self::number(spelling.decimal_comma);
        guess.candidates.insert(0, Reading::Boolean);
        guess.candidates.extend(temporal(spelling, false));
        guess
    }

    pub(super) fn number(decimal_comma: bool) -> Self {
        let candidates = vec![
            Reading::BigInt,
            Reading::HugeInt,
            Reading::Double { decimal_comma },
        ];
        Self {
            candidates,
            numeric: true,
            ..Self::default()
        }
    }

    /// For text that is known not to be a number, as a JSON string is.
    pub(super) fn temporal(spelling: &Spelling) -> Self {
        Self {
            candidates: temporal(spelling, false),
            ..Self::default()
        }
    }

    /// The types that DuckDB gives to the values of Hive folders.
    pub(super) fn partition() -> Self {
        let mut candidates = temporal(&Spelling::default(), false);
        candidates.retain(|reading| reading.pattern() == DATE_PATTERNS.first());
        candidates.push(Reading::BigInt);
        Self {
            candidates,
            ..Self::default()
        }
    }

    /// For a declared type, where only the spelling of dates is left to find.
    pub(super) fn declared(data_type: &DataType, spelling: &Spelling) -> Self {
        let mut candidates = temporal(spelling, true);
        candidates.retain(|reading| reading.data_type() == *data_type);
        let declared = candidates
            .first()
            .cloned()
            .unwrap_or_else(|| match data_type {
                DataType::Utf8 | DataType::Utf8View => Reading::Text,
                _ => Reading::Cast {
                    to: data_type.clone(),
                    decimal_comma: spelling.decimal_comma,
                },
            });
        Self {
            candidates,
            declared: Some(declared),
            ..Self::default()
        }
    }

    pub(super) fn observe(&mut self, value: &str, place: Place<'_>) {
        let value = value.trim();
        if value.is_empty() {
            return;
        }
        if self.looks < LOOKS && self.declared.is_none() {
            self.looks += 1;
            self.typed_looks += usize::from(if self.numeric {
                looks_typed(value)
            } else {
                is_like(&DATE_LIKE, value)
            });
        }
        if self.candidates.is_empty() {
            return;
        }
        self.candidates.retain(|reading| reading.fits(value));
        if self.witness.is_none() || self.candidates.is_empty() {
            self.witness = Some(Witness {
                file: place.file.to_owned(),
                line: place.line,
                value: value.to_owned(),
            });
        }
        if self.candidates.first() == Some(&Reading::Boolean) {
            self.truths[usize::from(reading::boolean(value) == Some(true))] = true;
        }
    }

    /// The narrowest reading left, or text.
    pub(super) fn narrowest(&self) -> Reading {
        let left = self.witness.as_ref().zip(self.candidates.first());
        match left {
            // A column of nothing but `F` or `NO` is more likely a sex or a country.
            Some((first, Reading::Boolean))
                if first.value.len() < "true".len() && self.truths != [true; 2] =>
            {
                Reading::Text
            }
            Some((_, reading)) => reading.clone(),
            None => self.declared.clone().unwrap_or(Reading::Text),
        }
    }

    /// The patterns with the day first and with the month first, if all values fit both.
    pub(super) fn rival_patterns(&self) -> Option<[&Pattern; 2]> {
        self.witness.as_ref()?;
        let one = self.candidates.first()?.pattern()?;
        let swapped = (one.text.replace("%d", "\0"))
            .replace("%m", "%d")
            .replace('\0', "%m");
        let mut patterns = self.candidates.iter().filter_map(Reading::pattern);
        let other = patterns.find(|pattern| pattern.text == swapped)?;
        (DATE_PATTERNS.contains(one) && DATE_PATTERNS.contains(other)).then_some([one, other])
    }

    /// Like [`Self::narrowest`], but refuses dates that can be read in two ways, and warns of a
    /// column that stays text although most of it looks typed.
    pub(super) fn settle(&self, column: &str, meter: &Meter) -> Result<Reading> {
        let reading = self.narrowest();
        let Some(Witness { file, line, value }) = &self.witness else {
            return Ok(reading);
        };
        let shown = quoted(value);
        if let Some([one, other]) = self.rival_patterns() {
            let cause = format!(
                "line {line}: {shown} in column `{column}` may have the day or the month first. Set dateformat='{}' or \
                 dateformat='{}', or keep it as text with types={{'{column}': 'varchar'}}",
                one.text, other.text
            );
            return Err(Error::file(file, cause));
        }
        if reading == Reading::Text
            && self.typed_looks * 2 > self.looks
            && (!reading::is_code(value) || is_like(&DATE_LIKE, value))
        {
            let option = if is_like(&DATE_LIKE, value) {
                "dateformat or timestampformat says how dates are written"
            } else if value.contains(',') && COMMA_DOUBLE.fits(value) {
                "decimal_separator=',' reads decimal commas"
            } else if looks_typed(value) {
                "SQL can strip its units or separators and cast it"
            } else {
                "nullstr names what stands for a missing value"
            };
            meter.warn(format!(
                "{file}: line {line}: column `{column}` is read as text because of {shown}; {option}, \
                 and types={{'{column}': 'varchar'}} says that text is meant"
            ));
        }
        Ok(reading)
    }
}

/// Dates, then timestamps without and with a zone, in the user's spelling or else the usual ones.
fn temporal(spelling: &Spelling, declared: bool) -> Vec<Reading> {
    let usual = if spelling.date.is_some() {
        1
    } else {
        DATE_PATTERNS.len()
    };
    let dates = || {
        spelling
            .date
            .iter()
            .chain(DATE_PATTERNS.iter().take(usual))
            .cloned()
    };
    let mut readings: Vec<_> = dates().map(Reading::Date).collect();
    for zoned in [false, true] {
        let patterns = spelling.timestamp.clone().into_iter().chain(dates());
        readings.extend(patterns.map(|pattern| Reading::Timestamp {
            pattern,
            zoned,
            declared,
        }));
    }
    readings
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::StringViewArray;
    use datafusion::arrow::util::display::array_value_to_string;

    use super::*;

    /// The type and the values that a column of these texts gets.
    fn read(values: &[&str]) -> Result<String> {
        let mut guess = Guess::any(&Spelling::default());
        for value in values {
            guess.observe(
                value,
                Place {
                    file: "f.csv",
                    line: 2,
                },
            );
        }
        let reading = guess.settle("c", &Meter::default())?;
        let array = reading
            .convert(&StringViewArray::from(values.to_vec()))
            .unwrap();
        let shown: Vec<_> = (0..values.len())
            .map(|row| array_value_to_string(&array, row).unwrap())
            .collect();
        Ok(format!("{}: {}", array.data_type(), shown.join(" | ")))
    }

    #[test]
    fn values_get_the_narrowest_type_that_holds_them() {
        let cases: &[(&[&str], &str)] = &[
            (&["1", " -2 "], "Int64: 1 | -2"),
            (
                &["1", "2.5", "1e3", "0.0"],
                "Float64: 1.0 | 2.5 | 1000.0 | 0.0",
            ),
            (&["1700000000.25", "NaN"], "Float64: 1700000000.25 | NaN"),
            (
                &["1", "12345678901234567890"],
                "Decimal128(38, 0): 1 | 12345678901234567890",
            ),
            (&["TRUE", "false"], "Boolean: true | false"),
            (&["yes", "no"], "Boolean: true | false"),
            (
                &["9999-12-31", "0001-01-01"],
                "Date32: 9999-12-31 | 0001-01-01",
            ),
            (
                &["01/02/2024", "25/03/2024"],
                "Date32: 2024-02-01 | 2024-03-25",
            ),
            (&["1/31/2024 1:05 PM"], "Timestamp(µs): 2024-01-31T13:05:00"),
            (
                &["2024-01-02", "2024-01-02T03:04"],
                "Timestamp(µs): 2024-01-02T00:00:00 | 2024-01-02T03:04:00",
            ),
            (
                &["2024-01-02 03:04:05.5+02"],
                "Timestamp(µs, \"UTC\"): 2024-01-02T01:04:05.500Z",
            ),
        ];
        for (values, expected) in cases {
            assert_eq!(read(values).unwrap(), *expected);
        }
    }

    #[test]
    fn values_that_a_type_would_change_stay_text() {
        let cases: &[&[&str]] = &[
            &["10001", "02134"],
            &["+4930123"],
            &["1,5"],
            &["12%"],
            &["0.5", "9007199254740993"],
            &["1234567890123456.78"],
            &["1e999"],
            &["1e-999"],
            &["NO", "NO"],
            &["1.2.3"],
            &["1/2/24"],
            &["2024-02-30"],
            &["2024-01-02 03:04:05.123456789"],
            &["25/03/2024", "03/25/2024"],
        ];
        for values in cases {
            assert_eq!(
                read(values).unwrap(),
                format!("Utf8View: {}", values.join(" | "))
            );
        }
    }

    #[test]
    fn the_order_of_day_and_month_is_never_guessed() {
        let error = read(&["01/02/2024", "03/04/2024"]).unwrap_err().to_string();
        assert!(
            error.contains("dateformat='%d/%m/%Y' or dateformat='%m/%d/%Y'"),
            "{error}"
        );
    }
}
