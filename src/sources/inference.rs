//! Type inference for CSV, JSON and Hive folders, and for the dates of seeds.
//!
//! A column starts with a list of candidate parsers. Each sampled value removes those that reject it,
//! and the first one left gives the type. Only the list differs between formats.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;
use regex::Regex;

use super::parser::{self, DatePattern, ValueFormats, ValueParser, quoted, trim};
use super::typing::Widening;
use crate::error::{Error, Result, Warning};
use crate::sql::type_name;
use crate::storage::Meter;

/// How many values decide whether to warn that a column stays text.
pub(super) const CHECKED_VALUES: usize = 100;

const COMMA_DOUBLE: ValueParser = ValueParser::Double {
    decimal_comma: true,
};

/// ISO comes first. Both orders of day and month are here, so that neither wins by default.
static DATE_PATTERNS: LazyLock<Vec<DatePattern>> = LazyLock::new(|| {
    [
        "%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y",
        "%m.%d.%Y", "%d %b %Y", "%d-%b-%Y",
    ]
    .into_iter()
    .flat_map(DatePattern::new)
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
    pattern.as_ref().is_some_and(|it| it.is_match(value))
}

/// Whether a value looks like a number, a date or a boolean, and so not like a column's name.
pub(super) fn looks_typed(value: &str) -> bool {
    is_like(&NUMBER_LIKE, value) || is_like(&DATE_LIKE, value)
}

/// Where a value is, for messages.
#[derive(Clone, Copy)]
pub(super) struct FileLine<'a> {
    pub file: &'a str,
    pub line: u64,
}

#[derive(Debug, Clone)]
pub(super) struct Example {
    pub file: String,
    pub line: u64,
    pub value: String,
}

impl Example {
    fn new(value: &str, place: FileLine<'_>) -> Self {
        Self {
            file: place.file.to_owned(),
            line: place.line,
            value: value.to_owned(),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct TypeGuess {
    /// The parsers that all values so far allow, narrowest first.
    candidates: Vec<ValueParser>,
    /// What a declared type is read as when no value tells its spelling.
    declared: Option<ValueParser>,
    numeric: bool,
    /// The first value, or else the one that ruled out the last candidate.
    example: Option<Example>,
    /// Whether a false and a true value were seen.
    truths: [bool; 2],
    checked_values: usize,
    typed_values: usize,
    /// More parsers that all values allow, but that only a remembered type can choose.
    fallbacks: Vec<ValueParser>,
    has_values: bool,
    /// How the column is read if it has no value, other than as text.
    blank: Option<ValueParser>,
    /// The parsers that are ruled out, each with the value that did so.
    rejected: Vec<(ValueParser, Example)>,
    /// The [name](name_of) of the parser that earlier files had.
    remembered: Option<String>,
}

impl TypeGuess {
    /// For text that may be of any type, as in CSV.
    pub(super) fn any(formats: &ValueFormats) -> Self {
        let mut guess = Self::number(formats.decimal_comma);
        guess.candidates.insert(0, ValueParser::Boolean);
        guess.candidates.extend(temporal(formats, false));
        guess
    }

    /// For text that may be of any of these types, which are in order of preference.
    pub(super) fn among(candidates: Vec<ValueParser>) -> Self {
        Self {
            candidates,
            numeric: true,
            ..Self::default()
        }
    }

    pub(super) fn number(decimal_comma: bool) -> Self {
        let double = ValueParser::Double { decimal_comma };
        Self {
            fallbacks: Vec::from_iter(
                (!decimal_comma).then_some(ValueParser::Whole { padded: false }),
            ),
            ..Self::among(vec![ValueParser::BigInt, ValueParser::HugeInt, double])
        }
    }

    /// The same guess for a column that is text, unless another type is remembered.
    pub(super) fn into_text(mut self) -> Self {
        self.fallbacks.append(&mut self.candidates);
        self
    }

    /// For text that is known not to be a number, as a JSON string is.
    pub(super) fn temporal(formats: &ValueFormats) -> Self {
        Self {
            candidates: temporal(formats, false),
            numeric: false,
            ..Self::number(false).into_text()
        }
    }

    /// The types that DuckDB gives to the values of Hive folders.
    pub(super) fn partition() -> Self {
        let mut candidates = temporal(&ValueFormats::default(), false);
        candidates.retain(|parser| parser.pattern() == DATE_PATTERNS.first());
        candidates.push(ValueParser::BigInt);
        Self {
            candidates,
            fallbacks: vec![ValueParser::Whole { padded: true }],
            ..Self::default()
        }
    }

    /// For a declared type, where only the spelling of dates is left to find.
    pub(super) fn declared(data_type: &DataType, formats: &ValueFormats) -> Self {
        let mut candidates = temporal(formats, true);
        candidates.retain(|parser| parser.data_type() == *data_type);
        let declared = match (candidates.first(), data_type) {
            (Some(first), _) => first.clone(),
            (None, DataType::Utf8 | DataType::Utf8View) => ValueParser::Text,
            (None, _) => ValueParser::Cast {
                to: data_type.clone(),
                decimal_comma: formats.decimal_comma,
            },
        };
        Self {
            candidates,
            declared: Some(declared),
            ..Self::default()
        }
    }

    pub(super) fn observe(&mut self, value: &str, place: FileLine<'_>) {
        if !self.is_unchanged_by(value) {
            self.has_values = true;
            self.narrow(trim(value), place);
        }
    }

    /// Whether it is sure that observing `value` would change nothing, as holds for nearly all.
    #[inline]
    pub(super) fn is_unchanged_by(&self, value: &str) -> bool {
        let value = trim(value);
        let is_settled = (self.checked_values == CHECKED_VALUES || self.declared.is_some())
            && (self.example.is_some() || self.candidates.is_empty());
        let is_new_truth = || {
            matches!(self.candidates.first(), Some(ValueParser::Boolean))
                && !self.truths[usize::from(parser::boolean(value) == Some(true))]
        };
        let mut parsers = self.candidates.iter().chain(&self.fallbacks);
        self.has_values
            && (value.is_empty()
                || is_settled && !is_new_truth() && parsers.all(|it| it.fits(value)))
    }

    fn narrow(&mut self, value: &str, place: FileLine<'_>) {
        if value.is_empty() {
            return;
        }
        if self.checked_values < CHECKED_VALUES && self.declared.is_none() {
            self.checked_values += 1;
            self.typed_values += usize::from(if self.numeric {
                looks_typed(value)
            } else {
                is_like(&DATE_LIKE, value)
            });
        }
        let had_candidates = !self.candidates.is_empty();
        let rejected = self.candidates.extract_if(.., |it| !it.fits(value));
        let rejected = rejected.chain(self.fallbacks.extract_if(.., |it| !it.fits(value)));
        self.rejected
            .extend(rejected.map(|parser| (parser, Example::new(value, place))));
        if had_candidates && (self.example.is_none() || self.candidates.is_empty()) {
            self.example = Some(Example::new(value, place));
        }
        if self.candidates.first() == Some(&ValueParser::Boolean) {
            self.truths[usize::from(parser::boolean(value) == Some(true))] = true;
        }
    }

    /// Once all values are observed, keeps the parser that earlier files had, which is called
    /// `name`. If a value has ruled that out, keeps those of the same or a wider type.
    pub(super) fn remember(&mut self, name: &str) {
        if self.declared.is_some() {
            return;
        }
        // The warning that it stays text was given on the first run.
        (self.remembered, self.typed_values) = (Some(name.to_owned()), 0);
        let mut allowed = self.fallbacks.iter().chain(&self.candidates);
        if let Some(same) = allowed.find(|it| name_of(it) == name).cloned() {
            self.candidates = vec![same];
            return;
        }
        let rival = (self.rejection()).and_then(|(parser, _)| Some(swapped(parser.pattern()?)));
        let wider: &[&str] = match type_in(name) {
            "bigint" => &["decimal(38,0)", "double"],
            "decimal(38,0)" => &["double"],
            "date" => &["timestamp", "timestamptz"],
            "timestamp" => &["timestamptz"],
            _ => &[],
        };
        self.candidates.append(&mut self.fallbacks);
        self.candidates.retain(|parser| {
            let own = type_name(&parser.data_type());
            (own == type_in(name) || wider.contains(&own.as_str()))
                && (parser.pattern()).is_none_or(|it| Some(&it.text) != rival.as_ref())
        });
    }

    /// The remembered parser and the value that ruled it out, if one did.
    fn rejection(&self) -> Option<&(ValueParser, Example)> {
        let name = self.remembered.as_ref()?;
        self.rejected.iter().rfind(|(it, _)| name_of(it) == *name)
    }

    /// Why the values at `path` in `column` do not have the remembered type, if they do not.
    pub(super) fn widening(&self, column: &str, path: &str) -> Option<Widening> {
        let (from, to) = (self.remembered.as_ref()?, self.narrowest().data_type());
        let example = self.rejection().map(|it| &it.1).or(self.example.as_ref())?;
        (type_name(&to) != type_in(from)).then(|| Widening {
            column: column.to_owned(),
            path: path.to_owned(),
            from: from.clone(),
            to,
            example: example.clone(),
        })
    }

    /// The value that has made a column with no type so far other than text, if one has.
    pub(super) fn first_value(&self, column: &str) -> Option<Widening> {
        let (example, to) = (self.example.as_ref()?, self.narrowest().data_type());
        (self.is_unconstrained() && !to.is_string()).then(|| Widening {
            column: column.to_owned(),
            path: column.to_owned(),
            from: "no value".into(),
            to,
            example: example.clone(),
        })
    }

    /// Whether its type is neither declared nor remembered.
    pub(super) fn is_unconstrained(&self) -> bool {
        self.declared.is_none() && self.remembered.is_none()
    }

    /// Whether no value has been observed.
    pub(super) fn is_blank(&self) -> bool {
        !self.has_values
    }

    /// Gives a column with no sampled value this type, and makes any value in it an error.
    pub(super) fn expect_no_value(&mut self, data_type: DataType) {
        self.blank = Some(ValueParser::Blank(data_type));
    }

    /// The name of its parser, if later files must use it too.
    pub(super) fn to_remember(&self) -> Option<String> {
        let is_known = match &self.declared {
            Some(declared) => *declared == ValueParser::Text,
            None => self.remembered.is_some() || !self.is_blank(),
        };
        is_known.then(|| name_of(&self.narrowest()))
    }

    /// Whether most of the first values look like numbers, dates or booleans.
    pub(super) fn looks_mostly_typed(&self) -> bool {
        self.typed_values * 2 > self.checked_values
    }

    /// The narrowest parser left, or text.
    pub(super) fn narrowest(&self) -> ValueParser {
        if self.remembered.is_some() {
            return self
                .candidates
                .first()
                .cloned()
                .unwrap_or(ValueParser::Text);
        }
        let left = self.example.as_ref().zip(self.candidates.first());
        match left {
            // A column of nothing but `F` or `NO` is more likely a sex or a country.
            Some((first, ValueParser::Boolean))
                if first.value.len() < "true".len() && self.truths != [true; 2] =>
            {
                ValueParser::Text
            }
            Some((_, parser)) => parser.clone(),
            None => (self.declared.clone().or(self.blank.clone())).unwrap_or(ValueParser::Text),
        }
    }

    /// The patterns with the day first and with the month first, if all values fit both.
    pub(super) fn ambiguous_patterns(&self) -> Option<[&DatePattern; 2]> {
        self.example.as_ref()?;
        let one = self.candidates.first()?.pattern()?;
        let swapped = swapped(one);
        let mut patterns = self.candidates.iter().filter_map(ValueParser::pattern);
        let other = patterns.find(|pattern| pattern.text == swapped)?;
        (DATE_PATTERNS.contains(one) && DATE_PATTERNS.contains(other)).then_some([one, other])
    }

    /// Like [`Self::narrowest`], but refuses dates that can be read in two ways, and warns of a
    /// column that stays text although most of it looks typed.
    pub(super) fn resolve(&self, column: &str, meter: &Meter) -> Result<ValueParser> {
        let parser = self.narrowest();
        let Some(Example { file, line, value }) = &self.example else {
            return Ok(parser);
        };
        let shown = quoted(value);
        if let Some([one, other]) = self.ambiguous_patterns() {
            let cause = format!(
                "line {line}: {shown} in column `{column}` may have the day or the month first. Set dateformat='{}' or \
                 dateformat='{}', or keep it as text with types={{'{column}': 'varchar'}}",
                one.text, other.text
            );
            return Err(Error::file(file, cause));
        }
        if parser == ValueParser::Text
            && self.looks_mostly_typed()
            && (!parser::is_code(value) || is_like(&DATE_LIKE, value))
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
            meter.warn(Warning::file(
                file,
                format!(
                    "line {line}: column `{column}` is read as text because of {shown}; {option}, \
                 and types={{'{column}': 'varchar'}} says that text is meant"
                ),
            ));
        }
        Ok(parser)
    }
}

/// The pattern's text with the day and the month in each other's place.
fn swapped(pattern: &DatePattern) -> String {
    (pattern.text.replace("%d", "\0"))
        .replace("%m", "%d")
        .replace('\0', "%m")
}

/// A parser's type in SQL, followed by its pattern if it has one.
fn name_of(parser: &ValueParser) -> String {
    let name = type_name(&parser.data_type());
    match parser.pattern() {
        Some(pattern) => format!("{name} {}", pattern.text),
        None => name,
    }
}

/// The type in a parser's [name](name_of).
fn type_in(name: &str) -> &str {
    name.split_once(' ')
        .map_or(name, |(data_type, _)| data_type)
}

/// Dates, then timestamps without and with a zone, in the user's spelling or else the usual ones.
fn temporal(formats: &ValueFormats, declared: bool) -> Vec<ValueParser> {
    let usual = match formats.date {
        Some(_) => &DATE_PATTERNS[..1],
        None => &DATE_PATTERNS[..],
    };
    let dates = || formats.date.iter().chain(usual).cloned();
    let mut parsers: Vec<_> = dates().map(ValueParser::Date).collect();
    for zoned in [false, true] {
        let patterns = formats.timestamp.clone().into_iter().chain(dates());
        parsers.extend(patterns.map(|pattern| ValueParser::Timestamp {
            pattern,
            zoned,
            declared,
        }));
    }
    parsers
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::StringViewArray;
    use datafusion::arrow::util::display::array_value_to_string;

    use super::*;

    /// The type and the values that a column of these texts gets.
    fn read(values: &[&str]) -> Result<String> {
        let mut guess = TypeGuess::any(&ValueFormats::default());
        for value in values {
            guess.observe(
                value,
                FileLine {
                    file: "f.csv",
                    line: 2,
                },
            );
        }
        let parser = guess.resolve("c", &Meter::default())?;
        let array = parser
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
