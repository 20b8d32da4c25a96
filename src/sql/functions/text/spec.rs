//! One value written to a specification such as `08.2f`, for `format` and `printf` alike.

use datafusion::common::{Result, exec_err};

use crate::sql::functions::rows::TextBuffer;

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Boolean(bool),
    Integer(i128),
    Float(f64),
    Text(&'a str),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Align {
    Left,
    Right,
    Center,
    /// The fill goes between the sign and the digits.
    Digits,
}

#[derive(Default)]
pub(super) struct Spec {
    pub fill: Option<char>,
    pub align: Option<Align>,
    /// What a number that is not negative starts with: `+` or a space.
    pub sign: Option<char>,
    /// `#`: write `0x` and the like.
    pub alternate: bool,
    pub width: usize,
    pub thousands: Option<char>,
    pub precision: Option<usize>,
    /// The letter, as in `d` or `f`.
    pub kind: Option<char>,
}

impl Spec {
    pub fn write(&self, value: Value, out: &mut TextBuffer) -> Result<()> {
        match (value, self.kind) {
            (Value::Boolean(flag), None | Some('s')) => {
                return self.write(Value::Text(if flag { "true" } else { "false" }), out);
            }
            (Value::Boolean(flag), _) => return self.write(Value::Integer(flag.into()), out),
            (Value::Text(text), None | Some('s')) => {
                let end = self
                    .precision
                    .and_then(|count| text.char_indices().nth(count));
                let shown = end.map_or(text, |(at, _)| &text[..at]);
                self.pad("", shown, Align::Left, out);
            }
            (Value::Integer(_), Some('b' | 'B' | 'o' | 'x' | 'X')) if self.thousands.is_some() => {
                return exec_err!("only decimal digits can be grouped by thousands");
            }
            (Value::Float(_), Some('g' | 'G')) if self.precision == Some(0) => {
                return exec_err!("the specifier 'g' needs a precision of at least 1");
            }
            (Value::Integer(number), None | Some('d' | 'n' | 'b' | 'B' | 'o' | 'x' | 'X')) => {
                self.integer(number, out);
            }
            (Value::Float(_), None) if self.precision.is_some() => {
                return exec_err!(
                    "a precision needs a letter after it, as in {{:.2f}} or {{:.2g}}"
                );
            }
            (Value::Float(number), None | Some('e' | 'E' | 'f' | 'F' | 'g' | 'G')) => {
                self.float(number, out)
            }
            (_, kind) => {
                let what = match value {
                    Value::Text(_) => "text",
                    Value::Float(_) => "a DOUBLE or DECIMAL",
                    _ => "an integer",
                };
                let kind = String::from_iter(kind);
                return exec_err!("the specifier '{kind}' cannot write {what}; cast the value");
            }
        }
        Ok(())
    }

    fn integer(&self, number: i128, out: &mut TextBuffer) {
        let (size, width) = (number.unsigned_abs(), self.precision.unwrap_or(0));
        let (prefix, digits) = match self.kind {
            Some('b') => ("0b", format!("{size:0width$b}")),
            Some('B') => ("0B", format!("{size:0width$b}")),
            Some('o') => (if size == 0 { "" } else { "0" }, format!("{size:0width$o}")),
            Some('x') => ("0x", format!("{size:0width$x}")),
            Some('X') => ("0X", format!("{size:0width$X}")),
            _ => ("", self.grouped(format!("{size:0width$}"))),
        };
        let prefix = self.sign_of(number < 0) + if self.alternate { prefix } else { "" };
        self.pad(&prefix, &digits, Align::Right, out);
    }

    fn float(&self, number: f64, out: &mut TextBuffer) {
        let (size, places) = (number.abs(), self.precision.unwrap_or(6));
        let mut digits = match self.kind.map(|kind| kind.to_ascii_lowercase()) {
            _ if !size.is_finite() => size.to_string().to_lowercase(),
            Some('f') => format!("{size:.places$}"),
            Some('e') => {
                let (mantissa, exponent) = scientific(size, Some(places));
                format!("{mantissa}e{exponent:+03}")
            }
            Some(_) => general(size, places, self.alternate),
            None => match scientific(size, None) {
                (_, -4..16) if size.fract() == 0.0 => format!("{size}.0"),
                (_, -4..16) => size.to_string(),
                (mantissa, exponent) => format!("{mantissa}e{exponent:+03}"),
            },
        };
        if self.kind.is_some_and(|kind| kind.is_ascii_uppercase()) {
            digits.make_ascii_uppercase();
        }
        let sign = self.sign_of(number.is_sign_negative() && !number.is_nan());
        self.pad(&sign, &self.grouped(digits), Align::Right, out);
    }

    fn sign_of(&self, negative: bool) -> String {
        String::from_iter(if negative { Some('-') } else { self.sign })
    }

    /// Separates the thousands of the leading digits. Where a point does that, a comma marks decimals.
    fn grouped(&self, number: String) -> String {
        let Some(separator) = self.thousands else {
            return number;
        };
        let whole = number.bytes().take_while(u8::is_ascii_digit).count();
        let mut grouped = String::new();
        for (index, c) in number.chars().enumerate() {
            if (1..whole).contains(&index) && (whole - index) % 3 == 0 {
                grouped.push(separator);
            }
            grouped.push(if c == '.' && separator == '.' { ',' } else { c });
        }
        grouped
    }

    fn pad(&self, prefix: &str, body: &str, default: Align, out: &mut TextBuffer) {
        let missing = self
            .width
            .saturating_sub(prefix.len() + body.chars().count());
        let (before, between) = match self.align.unwrap_or(default) {
            Align::Left => (0, 0),
            Align::Right => (missing, 0),
            Align::Center => (missing / 2, 0),
            Align::Digits => (0, missing),
        };
        for (count, text) in [
            (before, prefix),
            (between, body),
            (missing - before - between, ""),
        ] {
            (0..count).for_each(|_| out.push_char(self.fill.unwrap_or(' ')));
            out.push(text);
        }
    }
}

/// The mantissa, with so many places or as few as tell the number apart, and the exponent.
fn scientific(size: f64, places: Option<usize>) -> (String, i32) {
    let text = match places {
        Some(places) => format!("{size:.places$e}"),
        None => format!("{size:e}"),
    };
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (mantissa.to_owned(), exponent.parse().unwrap_or(0))
}

/// C's `%g`: so many significant digits, with an exponent only for very large and small numbers.
fn general(size: f64, digits: usize, keep_zeros: bool) -> String {
    let trimmed = |text: String| match text.contains('.') && !keep_zeros {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text,
    };
    let (mantissa, exponent) = scientific(size, Some(digits - 1));
    match usize::try_from(digits as i32 - 1 - exponent) {
        Ok(places) if exponent >= -4 => trimmed(format!("{size:.places$}")),
        _ => format!("{}e{exponent:+03}", trimmed(mantissa)),
    }
}
