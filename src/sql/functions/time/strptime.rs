//! The one `strptime`: for SQL, for the dates of CSV and JSON files, and for Python's in templates.

use datafusion::arrow::datatypes::TimeUnit;

use super::civil::{self, DAY_NAMES, MICROS_PER_SECOND, MONTH_NAMES};
use super::interval::run_of;
use super::strftime::{Item, items, width};
use super::zone::Zone;
use crate::sql::functions::cast;
use crate::sql::functions::prelude::*;

const USAGE: &str = "strptime(text, format)";

pub(super) fn strptime(args: Vec<Typed>, on_failure: OnFailure) -> Result<Expr> {
    let [text, format] = take(args, USAGE)?;
    let formats = if format.data_type.is_nested() {
        constant::texts(&format, "the formats of strptime")?
    } else {
        constant::text(&format, "the format of strptime")?.map(|format| vec![format])
    };
    Ok(parsed(text, formats, on_failure)?.expr)
}

/// `text` read in the first format that fits. The result has a zone or nanoseconds if a format has.
pub(super) fn parsed(
    text: Typed,
    formats: Option<Vec<String>>,
    on_failure: OnFailure,
) -> Result<Typed> {
    let text = cast::implicit(text, &TEXT, USAGE)?;
    let Some(formats) = formats else {
        return Ok(Typed::of(constant::null(&TIMESTAMP)?, TIMESTAMP));
    };
    let choices = (formats.iter())
        .map(|format| TimeFormat::new(format, TimeDialect::Sql))
        .collect::<Result<Vec<_>>>()?;
    let has = |letters: &str| choices.iter().any(|format| format.has(letters));
    let nanos = has("n");
    let unit = if nanos {
        TimeUnit::Nanosecond
    } else {
        TimeUnit::Microsecond
    };
    let data_type = types::timestamp(unit, has("zZ"));
    let lenient = on_failure == OnFailure::Null;
    let name = format!("{}strptime_{formats:?}", if lenient { "try_" } else { "" });
    let kernel = Kernel::rows(name, data_type.clone(), move |row| {
        let text = row.text(0);
        let found = choices.iter().find_map(|format| {
            let (fields, rest) = format.parse_start(text.trim_ascii_start())?;
            (fields.ticks(nanos)).filter(|_| rest.trim_ascii().is_empty())
        });
        match found.or_else(|| special(text)) {
            Some(time) => Ok(time.into()),
            None if lenient => Ok(Cell::Null),
            None => exec_err!(
                "'{text}' is no time in the format '{}'; try_strptime gives NULL for such text",
                formats.iter().join("' or '")
            ),
        }
    });
    Ok(Typed::of(
        kernel.with_may_fail(!lenient).call([text]),
        data_type,
    ))
}

fn special(text: &str) -> Option<i64> {
    let words = [
        ("infinity", i64::MAX),
        ("-infinity", -i64::MAX),
        ("epoch", 0),
    ];
    let found = words
        .iter()
        .find(|(word, _)| text.trim().eq_ignore_ascii_case(word));
    found.map(|(_, time)| *time)
}

/// Whose rules a format follows. Outside SQL, spaces and the fraction of a second are optional,
/// `%B` also takes a short name, `%z` also takes `Z`, and the C library's other specifiers are known.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum TimeDialect {
    #[default]
    Sql,
    /// A day's name must agree with its date, and the year `69` is 2069.
    File,
    Python,
}

/// What the specifiers that SQL lacks, or reads otherwise, stand for outside it.
const ALIASES: &str = "%_=%|%0=%|%-=%|%e=%d|%k=%H|%l=%I|%P=%p|%F=%Y-%m-%d|%D=%m/%d/%y|%x=%m/%d/%y|\
    %v=%d-%b-%Y|%R=%H:%M|%r=%I:%M:%S %p|%c=%a %b %d %H:%M:%S %Y|%+=%Y-%m-%dT%H:%M:%S.%f%z|%:z=%z|%#z=%z|\
    %t= |%3f=%g|%6f=%n|%9f=%n|%.f=.%f|%.3f=.%f|%.6f=.%f|%.9f=.%f";

/// The letter of a field that is a point and a fraction of any length, or nothing.
const OPTIONAL_FRACTION: char = '.';

/// A parsed format such as `%Y-%m-%d`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TimeFormat {
    items: Vec<Item>,
    dialect: TimeDialect,
}

impl TimeFormat {
    pub fn new(format: &str, dialect: TimeDialect) -> Result<Self> {
        if dialect == TimeDialect::Sql {
            return items(format).map(|items| Self { items, dialect });
        }
        let expand = |part: &str| {
            let aliases = ALIASES.split('|').filter_map(|alias| alias.split_once('='));
            aliases.fold(part.to_owned(), |part, (from, to)| part.replace(from, to))
        };
        let items = items(&format.split("%%").map(expand).join("%%"))?;
        let items = items.into_iter().coalesce(|one, next| match (one, next) {
            (Item::Literal('.'), Item::Field('f' | 'g' | 'n', _)) => {
                Ok(Item::Field(OPTIONAL_FRACTION, true))
            }
            _ => Err((one, next)),
        });
        let items = items.collect();
        Ok(Self { items, dialect })
    }

    /// Whether it has a field with any of these `letters`.
    pub fn has(&self, letters: &str) -> bool {
        let mut items = self.items.iter();
        items.any(|item| matches!(item, Item::Field(letter, _) if letters.contains(*letter)))
    }

    /// The fields at the start of `rest`, and the text after them.
    pub fn parse_start<'a>(&self, mut rest: &'a str) -> Option<(Fields, &'a str)> {
        let mut fields = Fields {
            dialect: self.dialect,
            ..Fields::default()
        };
        let mut after_space = false;
        for item in &self.items {
            let space = matches!(item, Item::Literal(literal) if literal.is_ascii_whitespace());
            match *item {
                _ if space && self.dialect != TimeDialect::Sql => rest = rest.trim_start(),
                // Any run of spaces matches any other.
                _ if space && after_space => {}
                _ if space => {
                    _ = run_of(&mut rest, char::is_ascii_whitespace)
                        .chars()
                        .next()?
                }
                Item::Literal(literal) => {
                    let mut letters = rest.chars();
                    letters.next().filter(|&next| next == literal)?;
                    rest = letters.as_str();
                }
                Item::Field(letter, _) => fields.read(letter, &mut rest)?,
            }
            after_space = space;
        }
        // Outside SQL, a week counts only with a day of the week.
        if self.dialect != TimeDialect::Sql && fields.weekday.is_none() {
            (fields.week, fields.iso_year, fields.iso_week) = (None, None, None);
        }
        Some((fields, rest))
    }
}

/// What a text gave. What it left out is that of 1900-01-01 00:00:00.
#[derive(Default)]
pub(crate) struct Fields {
    dialect: TimeDialect,
    pub year: Option<i64>,
    month: Option<i64>,
    day: Option<i64>,
    day_of_year: Option<i64>,
    /// The week of the year, and the day on which weeks start, counted from Monday.
    week: Option<(i64, i64)>,
    /// Counted from Monday.
    weekday: Option<i64>,
    iso_year: Option<i64>,
    iso_week: Option<i64>,
    hour: i64,
    afternoon: Option<bool>,
    minute: i64,
    second: i64,
    pub nanos: i64,
    zone: Option<Zone>,
}

impl Fields {
    #[inline]
    fn read(&mut self, letter: char, rest: &mut &str) -> Option<()> {
        let lenient = self.dialect != TimeDialect::Sql;
        if lenient && letter != OPTIONAL_FRACTION {
            *rest = rest.trim_start();
        }
        // A day's or a month's name is whole after a capital letter, and else of three letters.
        let name = |rest: &mut &str, names: &[&str]| {
            let is_whole = letter.is_ascii_uppercase();
            let whole = is_whole
                .then(|| word(rest, names.iter().copied()))
                .flatten();
            let may_be_short = lenient || !is_whole;
            whole.or_else(|| may_be_short.then(|| word(rest, names.iter().map(|it| &it[..3])))?)
        };
        match letter {
            'a' | 'A' if lenient => self.weekday = Some(name(rest, &DAY_NAMES)?),
            'a' | 'A' => _ = name(rest, &DAY_NAMES)?,
            'b' | 'B' => self.month = Some(name(rest, &MONTH_NAMES)? + 1),
            'p' => self.afternoon = Some(word(rest, ["AM", "PM"])? == 1),
            'z' if lenient && word(rest, ["Z"]).is_some() => self.zone = Some(Zone::Fixed(0)),
            'z' => self.zone = Some(Zone::Fixed(offset(rest)?)),
            'Z' if lenient => _ = run_of(rest, |c| !c.is_whitespace()),
            'Z' => {
                let name = run_of(rest, |c| c.is_ascii_alphanumeric() || "/_+-:".contains(*c));
                self.zone = Some(Zone::named(name).ok()?);
            }
            'Y' if lenient && rest.starts_with(['+', '-']) => {
                self.year = Some(sign(rest)? * digits(rest, 6)?.0);
            }
            OPTIONAL_FRACTION => {
                if word(rest, ["."]).is_some() {
                    let (number, length) = digits(rest, 9)?;
                    self.set('n', number, length)?;
                    run_of(rest, char::is_ascii_digit);
                }
            }
            _ => {
                let (number, length) = digits(rest, width(letter))?;
                self.set(letter, number, length)?;
            }
        }
        Some(())
    }

    #[inline]
    fn set(&mut self, letter: char, number: i64, length: usize) -> Option<()> {
        match (letter, number) {
            ('Y', _) => self.year = Some(number),
            ('y', ..69) => self.year = Some(2000 + number),
            ('y', 69) if self.dialect == TimeDialect::File => self.year = Some(2069),
            ('y', _) => self.year = Some(1900 + number),
            ('m', 1..=12) => self.month = Some(number),
            ('d', 1..=31) => self.day = Some(number),
            ('j', 1..=366) => self.day_of_year = Some(number),
            ('U', ..=53) if self.week.is_none() => self.week = Some((number, 6)),
            ('W', ..=53) if self.week.is_none() => self.week = Some((number, 0)),
            ('w', ..=6) | ('u', 1..=7) => self.weekday = Some((number + 6) % 7),
            ('G', _) => self.iso_year = Some(number),
            ('V', 1..=53) if self.year.is_none() || self.day.is_some() => {
                self.iso_week = Some(number)
            }
            ('I', 12) if self.dialect != TimeDialect::Sql => self.hour = 0,
            ('S', 60) if self.dialect == TimeDialect::File => self.second = 60,
            ('H', ..24) | ('I', 1..=12) => self.hour = number,
            ('M', ..60) => self.minute = number,
            ('S', ..60) => self.second = number,
            ('f' | 'g' | 'n', _) => self.nanos = number * 10_i64.pow(9 - length as u32),
            _ => return None,
        }
        Some(())
    }

    /// The days since 1970, if there is such a date.
    pub fn days(&self) -> Option<i64> {
        let days = self.named_day()?;
        let agrees = |weekday| self.dialect != TimeDialect::File || weekday == civil::weekday(days);
        self.weekday.is_none_or(agrees).then_some(days)
    }

    fn named_day(&self) -> Option<i64> {
        let year = self.year.unwrap_or(1900);
        if self.month.is_some() || self.day.is_some() {
            return civil::checked_days(year, self.month.unwrap_or(1), self.day.unwrap_or(1));
        }
        let first = civil::to_days(year, 1, 1);
        let iso = self.iso_year.is_some() || self.iso_week.is_some();
        // Two ways to name the day could contradict each other.
        if u8::from(iso) + u8::from(self.week.is_some()) + u8::from(self.day_of_year.is_some()) > 1
        {
            return None;
        }
        if iso && self.year.is_none() {
            let start = civil::iso_year_start(self.iso_year.unwrap_or(1900));
            return Some(start + (self.iso_week.unwrap_or(1) - 1) * 7 + self.weekday.unwrap_or(0));
        }
        if let Some((week, start)) = self.week {
            let week_one = first + (start - civil::weekday(first)).rem_euclid(7);
            let within = (self.weekday.unwrap_or(start) - start).rem_euclid(7);
            return Some(week_one + (week - 1) * 7 + within);
        }
        let day = first + self.day_of_year.unwrap_or(1) - 1;
        (civil::from_days(day).0 == year).then_some(day)
    }

    /// The seconds since midnight.
    pub fn seconds(&self) -> Option<i64> {
        let hour = match self.afternoon {
            Some(afternoon)
                if self.hour > 12 && (!afternoon || self.dialect == TimeDialect::Sql) =>
            {
                return None;
            }
            Some(afternoon) => self.hour % 12 + if afternoon { 12 } else { 0 },
            None => self.hour,
        };
        Some((hour * 60 + self.minute) * 60 + self.second)
    }

    /// The seconds ahead of UTC that `%z` gave.
    pub fn offset(&self) -> Option<i32> {
        match self.zone? {
            Zone::Fixed(micros) => (micros / MICROS_PER_SECOND).try_into().ok(),
            Zone::Named(_) => None,
        }
    }

    fn ticks(&self, in_nanos: bool) -> Option<i64> {
        let local = civil::join(self.days()?, self.seconds()? * MICROS_PER_SECOND)?;
        let time = self.zone.map_or(Some(local), |zone| zone.to_utc(local))?;
        if in_nanos {
            return time.checked_mul(1000)?.checked_add(self.nanos);
        }
        Some(time + self.nanos / 1000)
    }
}

/// Takes up to `most` digits off `rest`, and gives their value and count.
#[inline]
fn digits(rest: &mut &str, most: usize) -> Option<(i64, usize)> {
    let found = rest.bytes().take(most).take_while(u8::is_ascii_digit);
    let (number, length) = found.fold((0, 0), |(number, length), digit| {
        (number * 10 + i64::from(digit - b'0'), length + 1)
    });
    *rest = &rest[length..];
    (length > 0).then_some((number, length))
}

/// Takes one of `words` off `rest`, in any case, and gives its index.
fn word<'w>(rest: &mut &str, words: impl IntoIterator<Item = &'w str>) -> Option<i64> {
    let (index, after) = words.into_iter().enumerate().find_map(|(index, word)| {
        let (start, after) = rest.split_at_checked(word.len())?;
        start.eq_ignore_ascii_case(word).then_some((index, after))
    })?;
    *rest = after;
    Some(index as i64)
}

fn sign(rest: &mut &str) -> Option<i64> {
    Some(1 - 2 * word(rest, ["+", "-"])?)
}

/// Takes `+02`, `-0230` or `+02:30:15` off `rest`, and gives its microseconds.
fn offset(rest: &mut &str) -> Option<i64> {
    let sign = sign(rest)?;
    let mut seconds = 0;
    for (index, scale) in [3600, 60, 1].into_iter().enumerate() {
        let mut after = rest
            .strip_prefix(':')
            .filter(|_| index > 0)
            .unwrap_or(*rest);
        match digits(&mut after, 2) {
            Some((number, 2)) => seconds += number * scale,
            _ if index == 0 => return None,
            _ => break,
        }
        *rest = after;
    }
    Some(sign * seconds * MICROS_PER_SECOND)
}
