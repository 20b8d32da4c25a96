//! Formats such as `%Y-%m-%d`, and writing a timestamp in one.

use std::ops::Range;

use super::civil::{self, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND};
use super::fast_path::once_per_day;
use super::operand::{Kind, in_micros, precise_instant};
use crate::sql::functions::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Item {
    Literal(char),
    /// The letter after `%`, and whether a number gets leading zeros.
    Field(char, bool),
}

pub(super) fn items(format: &str) -> Result<Vec<Item>> {
    if format.is_empty() {
        return plan_err!("the format of a date or time cannot be empty");
    }
    let mut found = Vec::new();
    let mut chars = format.chars().peekable();
    while let Some(next) = chars.next() {
        if next != '%' {
            found.push(Item::Literal(next));
            continue;
        }
        let padded = chars.next_if_eq(&'-').is_none();
        match chars.next() {
            Some(letter) if "dHIjmMSy".contains(letter) => found.push(Item::Field(letter, padded)),
            Some(letter) if padded && "aAbBfgGnpuUVwWYzZ".contains(letter) => {
                found.push(Item::Field(letter, padded));
            }
            Some('%') if padded => found.push(Item::Literal('%')),
            Some('h') if padded => found.extend(items("%b")?),
            Some('c') if padded => found.extend(items("%Y-%m-%d %H:%M:%S")?),
            Some('x') if padded => found.extend(items("%Y-%m-%d")?),
            Some('X' | 'T') if padded => found.extend(items("%H:%M:%S")?),
            other => {
                let (flag, letter) = (if padded { "" } else { "-" }, String::from_iter(other));
                return plan_err!(
                    "the format '{format}' has the unknown specifier %{flag}{letter}"
                );
            }
        }
    }
    Ok(found)
}

/// The digits that a numeric field has at most, years apart.
#[inline]
pub(super) fn width(letter: char) -> usize {
    match letter {
        'u' | 'w' => 1,
        'g' | 'j' => 3,
        'G' | 'Y' => 4,
        'f' => 6,
        'n' => 9,
        _ => 2,
    }
}

/// Takes its arguments in either order.
pub(super) fn strftime(args: Vec<Typed>) -> Result<Expr> {
    let [mut time, mut format] = take(args, "strftime(timestamp, format)")?;
    if Kind::of(&format).is_some() {
        (time, format) = (format, time);
    }
    formatted(time, constant::text(&format, "the format of strftime")?)
}

pub(super) fn formatted(time: Typed, format: Option<String>) -> Result<Expr> {
    let (time, ticks) = precise_instant(time)?;
    let Some(format) = format else {
        return constant::null(&TEXT);
    };
    let (items, zoned) = (items(&format)?, is_zoned(&time.data_type));
    let layout = Layout::of(&items);
    let is_date = items.iter().all(|item| match item {
        Item::Field(letter, _) => "aAbBdGjmuUVwWyY".contains(*letter),
        Item::Literal(_) => true,
    });
    let kernel = Kernel::text(format!("strftime_{format}"), move |row, out| {
        match row.int(0) {
            time if civil::is_finite(time) => {
                let micros = in_micros(time, ticks);
                if let Some(layout) = layout
                    .as_ref()
                    .filter(|_| FOUR_DIGIT_YEARS.contains(&micros))
                {
                    layout.write(out, micros);
                    return Ok(());
                }
                write(
                    out,
                    &items,
                    micros,
                    time.wrapping_sub(micros.wrapping_mul(ticks)),
                    zoned,
                );
            }
            0.. => out.push("infinity"),
            _ => out.push("-infinity"),
        }
        Ok(())
    });
    let kernel = if is_date {
        once_per_day(kernel)
    } else {
        kernel
    };
    Ok(kernel.call([time.expr]))
}

/// From the year 1 to 9999.
const FOUR_DIGIT_YEARS: Range<i64> = -719_162 * MICROS_PER_DAY..2_932_897 * MICROS_PER_DAY;

/// A format whose fields are all pairs of digits in fixed places, as in `%Y-%m-%d %H:%M`.
#[derive(Default)]
struct Layout {
    text: String,
    /// The place of each pair, and its position in [`Self::PAIRS`].
    pairs: Vec<(usize, usize)>,
}

impl Layout {
    const PAIRS: &str = "YymdHMS";

    fn of(items: &[Item]) -> Option<Self> {
        let mut layout = Self::default();
        for item in items {
            match *item {
                Item::Literal(literal) => layout.text.push(literal),
                Item::Field(letter, true) => {
                    let first = Self::PAIRS.find(letter)?;
                    for pair in first..first + width(letter) / 2 {
                        layout.pairs.push((layout.text.len(), pair));
                        layout.text.push_str("00");
                    }
                }
                Item::Field(_, false) => return None,
            }
        }
        Some(layout)
    }

    #[inline]
    fn write(&self, out: &mut TextBuffer, time: i64) {
        let (days, micros) = civil::split(time);
        let (year, month, day) = civil::from_days(days);
        let (year, seconds) = (year as u32, (micros / MICROS_PER_SECOND) as u32);
        let pairs = [
            year / 100,
            year % 100,
            month,
            day,
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60,
        ];
        let text = out.push_mut(self.text.as_bytes());
        for &(place, pair) in &self.pairs {
            let pair = pairs[pair] as u8;
            text[place..place + 2].copy_from_slice(&[b'0' + pair / 10, b'0' + pair % 10]);
        }
    }
}

fn write(out: &mut TextBuffer, items: &[Item], time: i64, nanos: i64, zoned: bool) {
    let (days, micros) = civil::split(time);
    let (year, month, day) = civil::from_days(days);
    let (hour, since_monday) = (micros / MICROS_PER_HOUR, civil::weekday(days));
    let week_from = |weekday: i64| (civil::day_of_year(days) + 6 - weekday) / 7;
    for item in items {
        let (letter, padded) = match *item {
            Item::Field(letter, padded) => (letter, padded),
            Item::Literal(literal) => {
                out.push_char(literal);
                continue;
            }
        };
        let number = match letter {
            'd' => day.into(),
            'f' => micros % MICROS_PER_SECOND,
            'g' => micros % MICROS_PER_SECOND / 1000,
            'G' => civil::iso_week(days).0,
            'H' => hour,
            'I' => (hour + 11) % 12 + 1,
            'j' => civil::day_of_year(days),
            'm' => month.into(),
            'M' => micros / MICROS_PER_MINUTE % 60,
            'n' => micros % MICROS_PER_SECOND * 1000 + nanos,
            'S' => micros / MICROS_PER_SECOND % 60,
            'u' => since_monday + 1,
            'U' => week_from((since_monday + 1) % 7),
            'V' => civil::iso_week(days).1,
            'w' => (since_monday + 1) % 7,
            'W' => week_from(since_monday),
            'y' => year.abs() % 100,
            'Y' => year,
            _ => {
                out.push(word(letter, days, hour, zoned));
                continue;
            }
        };
        let width = if padded && number >= 0 {
            width(letter)
        } else {
            0
        };
        out.push_signed(number, width);
    }
}

fn word(letter: char, days: i64, hour: i64, zoned: bool) -> &'static str {
    match letter {
        'a' => &civil::day_name(days)[..3],
        'A' => civil::day_name(days),
        'b' => &civil::month_name(days)[..3],
        'B' => civil::month_name(days),
        'p' if hour < 12 => "AM",
        'p' => "PM",
        'z' => "+00",
        'Z' if zoned => "UTC",
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_writes_what_its_items_do() {
        let mut random = fastrand::Rng::with_seed(1);
        let items = items("%d.%m.%y é %Y%%%H:%M:%S").unwrap();
        let (layout, Range { start, end }) = (Layout::of(&items).unwrap(), FOUR_DIGIT_YEARS);
        for time in (0..1000)
            .map(|_| random.i64(start..end))
            .chain([start, end - 1])
        {
            let (mut fixed, mut general) = (TextBuffer::default(), TextBuffer::default());
            layout.write(&mut fixed, time);
            write(&mut general, &items, time, 0, false);
            let text = |out: TextBuffer| out.finish(&[25], None).unwrap();
            assert_eq!(&text(fixed), &text(general));
        }
    }
}
