//! Values as text. Surrogate keys hash this text, so it must be DuckDB's to the letter.

use std::fmt::Write;

use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::TimeUnit;

use super::instant::{NANOS_PER_DAY, NANOS_PER_SECOND, infinity, nanos_per_tick};
use super::nested;
use crate::sql::functions::prelude::*;
use crate::sql::functions::rows;
use crate::sql::functions::time::{civil, interval};

/// The text of each value, as [`TEXT`].
pub(in crate::sql::functions) fn text(values: &ArrayRef) -> Result<ArrayRef> {
    let from = values.data_type();
    let each =
        |show: &dyn Fn(&Row) -> String| rows::to_text(values, |row, out| out.push(show(row)));
    match *from {
        DataType::Float64 => rows::to_text(values, |row, out| double(out, row.double(0))),
        DataType::Float32 => each(&|row| exponent(format!("{:?}", row.double(0) as f32))),
        DataType::Decimal128(precision, scale @ 0..) => rows::to_text(values, |row, out| {
            decimal(out, row.decimal(0), precision, scale.unsigned_abs());
        }),
        DataType::Date64 => text(&cast(values, &DataType::Date32)?),
        _ if from.is_signed_integer() => {
            rows::to_text(values, |row, out| out.push_signed(row.int(0), 1))
        }
        _ if is_instant(from) => instants(values),
        _ if is_time(from) => {
            let nanos = cast(values, &DataType::Time64(TimeUnit::Nanosecond))?;
            rows::to_text(&nanos, |row, out| clock(out, row.int(0).unsigned_abs()))
        }
        _ if is_interval(from) => each(&|row| interval::format(row.interval(0))),
        _ if from.is_binary() => each(&|row| blob(row.bytes(0))),
        _ if from.is_nested() => nested::text(values),
        _ => Ok(cast(values, &TEXT)?),
    }
}

/// The shortest digits that read back as `value`: `1.0`, `1e+20`, `1e-05`, `inf` or `nan`.
fn double(out: &mut TextBuffer, value: f64) {
    match value.abs() {
        0.0 | 1e-4..1e16 => out.push(zmij::Buffer::new().format_finite(value)),
        _ => out.push(exponent(format!("{value:?}"))),
    }
}

/// Rust changes to an exponent where DuckDB does, but writes it without sign or padding.
fn exponent(shortest: String) -> String {
    match shortest.split_once('e') {
        Some((digits, power)) => match power.strip_prefix('-') {
            Some(power) => format!("{digits}e-{power:0>2}"),
            None => format!("{digits}e+{power:0>2}"),
        },
        None if shortest == "NaN" => "nan".to_owned(),
        None => shortest,
    }
}

/// A type with no digit before the point shows none: `.50`.
#[inline]
fn decimal(out: &mut TextBuffer, value: i128, precision: u8, scale: u8) {
    out.push_start(*b"-", usize::from(value < 0));
    let digits = u64::try_from(value.unsigned_abs()).ok();
    match digits.zip(10_u64.checked_pow(scale.into())) {
        Some((digits, 1)) => out.push_number(digits, 1),
        Some((digits, unit)) if precision > scale => {
            out.push_number(digits / unit, 1);
            out.push(".");
            out.push_number(digits % unit, scale.into());
        }
        _ => {
            let width = usize::from(scale) + usize::from(precision > scale);
            let mut text = format!("{:0width$}", value.unsigned_abs());
            if scale > 0 {
                text.insert(text.len() - usize::from(scale), '.');
            }
            out.push(text);
        }
    }
}

fn instants(values: &ArrayRef) -> Result<ArrayRef> {
    let from = values.data_type();
    let (end, step) = (infinity(from), nanos_per_tick(from).unwrap_or(1));
    let (per_day, zoned) = (NANOS_PER_DAY / step, is_zoned(from));
    rows::to_text(values, |row, out| {
        let (days, rest) = match row.int(0) {
            ticks if ticks == end => return out.push("infinity"),
            ticks if ticks == -end => return out.push("-infinity"),
            ticks if per_day == civil::MICROS_PER_DAY => civil::split(ticks),
            ticks => (ticks.div_euclid(per_day), ticks.rem_euclid(per_day)),
        };
        let (year, month, day) = civil::from_days(days);
        out.push_signed(if year > 0 { year } else { 1 - year }, 4);
        out.push(pairs(b'-', month, day));
        if year <= 0 {
            out.push(" (BC)");
        }
        if per_day > 1 {
            out.push(" ");
            clock(out, (rest * step).unsigned_abs());
        }
        if zoned {
            out.push("+00");
        }
    })
}

/// Two numbers of two digits, each after the separator.
#[inline]
fn pairs(separator: u8, a: u32, b: u32) -> [u8; 6] {
    let digit = |number: u32| b'0' + (number % 10) as u8;
    [
        separator,
        digit(a / 10),
        digit(a),
        separator,
        digit(b / 10),
        digit(b),
    ]
}

/// Adds `13:00:00.25`.
#[inline]
fn clock(out: &mut TextBuffer, nanos: u64) {
    const SECOND: u64 = NANOS_PER_SECOND as u64;
    let (seconds, mut fraction) = ((nanos / SECOND) as u32, nanos % SECOND);
    out.push_number((seconds / 3600).into(), 2);
    out.push(pairs(b':', seconds / 60 % 60, seconds % 60));
    if fraction != 0 {
        let mut width = 9;
        if fraction.is_multiple_of(1000) {
            (fraction, width) = (fraction / 1000, 6);
        }
        while fraction.is_multiple_of(10) {
            (fraction, width) = (fraction / 10, width - 1);
        }
        out.push(".");
        out.push_number(fraction, width);
    }
}

fn blob(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for &byte in bytes {
        if matches!(byte, b' '..=b'~') && !b"\\'\"".contains(&byte) {
            text.push(byte.into());
        } else {
            let _ = write!(text, "\\x{byte:02X}");
        }
    }
    text
}
