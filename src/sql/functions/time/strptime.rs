//! Reading a timestamp in a given format.

use datafusion::arrow::datatypes::TimeUnit;
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::Expr;
use itertools::Itertools;

use super::super::convert::OnFailure;
use super::super::kernel::Kernel;
use super::super::rows::Cell;
use super::super::{Typed, cast, constant, take};
use super::civil::{self, DAY_NAMES, MICROS_PER_SECOND, MONTH_NAMES};
use super::interval::run_of;
use super::strftime::{Item, items, width};
use super::zone::Zone;
use crate::sql::types::{self, TEXT, TIMESTAMP};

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
        return Ok(Typed {
            expr: constant::null(&TIMESTAMP)?,
            data_type: TIMESTAMP,
        });
    };
    let choices = formats
        .iter()
        .map(|format| items(format))
        .collect::<Result<Vec<_>>>()?;
    let has = |letters: &str| {
        let mut all = choices.iter().flatten();
        all.any(|item| matches!(item, Item::Field(letter, _) if letters.contains(*letter)))
    };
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
        let found = choices
            .iter()
            .find_map(|items| read(items, text)?.ticks(nanos));
        match found.or_else(|| special(text)) {
            Some(time) => Ok(time.into()),
            None if lenient => Ok(Cell::Null),
            None => exec_err!(
                "'{text}' is no time in the format '{}'; try_strptime gives NULL for such text",
                formats.iter().join("' or '")
            ),
        }
    });
    Ok(Typed {
        expr: kernel.fallible(!lenient).call([text]),
        data_type,
    })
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

#[derive(Default)]
struct Fields {
    year: Option<i64>,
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
    nanos: i64,
    zone: Option<Zone>,
}

fn read(items: &[Item], text: &str) -> Option<Fields> {
    let mut fields = Fields::default();
    let mut rest = text.trim_ascii_start();
    let mut after_space = false;
    for item in items {
        let space = matches!(item, Item::Literal(literal) if literal.is_ascii_whitespace());
        match *item {
            // Any run of spaces matches any other.
            _ if space && after_space => {}
            _ if space => {
                run_of(&mut rest, char::is_ascii_whitespace)
                    .chars()
                    .next()?;
            }
            Item::Literal(literal) => rest = rest.strip_prefix(literal)?,
            Item::Field(letter, _) => fields.read(letter, &mut rest)?,
        }
        after_space = space;
    }
    rest.trim_ascii().is_empty().then_some(fields)
}

impl Fields {
    fn read(&mut self, letter: char, rest: &mut &str) -> Option<()> {
        match letter {
            'a' => _ = word(rest, &DAY_NAMES.map(|name| &name[..3]))?,
            'A' => _ = word(rest, &DAY_NAMES)?,
            'b' => self.month = Some(word(rest, &MONTH_NAMES.map(|name| &name[..3]))? + 1),
            'B' => self.month = Some(word(rest, &MONTH_NAMES)? + 1),
            'p' => self.afternoon = Some(word(rest, &["AM", "PM"])? == 1),
            'z' => self.zone = Some(Zone::Fixed(offset(rest)?)),
            'Z' => {
                let name = run_of(rest, |c| c.is_ascii_alphanumeric() || "/_+-:".contains(*c));
                self.zone = Some(Zone::named(name).ok()?);
            }
            _ => {
                let (number, length) = digits(rest, width(letter))?;
                self.set(letter, number, length)?;
            }
        }
        Some(())
    }

    fn set(&mut self, letter: char, number: i64, length: usize) -> Option<()> {
        match (letter, number) {
            ('Y', _) => self.year = Some(number),
            ('y', ..69) => self.year = Some(2000 + number),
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
            ('H', ..24) | ('I', 1..=12) => self.hour = number,
            ('M', ..60) => self.minute = number,
            ('S', ..60) => self.second = number,
            ('f' | 'g' | 'n', _) => self.nanos = number * 10_i64.pow(9 - length as u32),
            _ => return None,
        }
        Some(())
    }

    fn days(&self) -> Option<i64> {
        let year = self.year.unwrap_or(1900);
        let first = civil::to_days(year, 1, 1);
        if self.month.is_some() || self.day.is_some() {
            return civil::checked_days(year, self.month.unwrap_or(1), self.day.unwrap_or(1));
        }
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

    fn ticks(&self, in_nanos: bool) -> Option<i64> {
        let hour = match self.afternoon {
            Some(_) if self.hour > 12 => return None,
            Some(afternoon) => self.hour % 12 + if afternoon { 12 } else { 0 },
            None => self.hour,
        };
        let seconds = (hour * 60 + self.minute) * 60 + self.second;
        let local = civil::join(self.days()?, seconds * MICROS_PER_SECOND)?;
        let time = self.zone.map_or(Some(local), |zone| zone.to_utc(local))?;
        if in_nanos {
            return time.checked_mul(1000)?.checked_add(self.nanos);
        }
        Some(time + self.nanos / 1000)
    }
}

/// Takes up to `most` digits off `rest`, and gives their value and count.
fn digits(rest: &mut &str, most: usize) -> Option<(i64, usize)> {
    let length = rest
        .bytes()
        .take(most)
        .take_while(u8::is_ascii_digit)
        .count();
    let (number, after) = rest.split_at(length);
    *rest = after;
    Some((number.parse().ok()?, length))
}

/// Takes one of `words` off `rest`, in any case, and gives its index.
fn word(rest: &mut &str, words: &[&str]) -> Option<i64> {
    let (index, after) = words.iter().enumerate().find_map(|(index, word)| {
        let (start, after) = rest.split_at_checked(word.len())?;
        start.eq_ignore_ascii_case(word).then_some((index, after))
    })?;
    *rest = after;
    Some(index as i64)
}

/// Takes `+02`, `-0230` or `+02:30:15` off `rest`, and gives its microseconds.
fn offset(rest: &mut &str) -> Option<i64> {
    let sign = 1 - 2 * word(rest, &["+", "-"])?;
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
