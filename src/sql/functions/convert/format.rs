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
pub(super) fn text(values: &ArrayRef) -> Result<ArrayRef> {
    let from = values.data_type();
    let each =
        |show: &dyn Fn(&Row) -> String| rows::map(values, &TEXT, &|row| Ok(show(row).into()));
    match *from {
        DataType::Float64 => each(&|row| double(row.double(0))),
        DataType::Float32 => each(&|row| exponent(format!("{:?}", row.double(0) as f32))),
        DataType::Decimal128(precision, scale @ 0..) => {
            each(&|row| decimal(row.decimal(0), precision, scale.unsigned_abs()))
        }
        DataType::Date64 => text(&cast(values, &DataType::Date32)?),
        _ if is_instant(from) => each(&|row| instant(row.int(0), from)),
        _ if is_time(from) => {
            let nanos = cast(values, &DataType::Time64(TimeUnit::Nanosecond))?;
            rows::map(&cast(&nanos, &DataType::Int64)?, &TEXT, &|row| {
                let mut text = String::new();
                clock(&mut text, row.int(0));
                Ok(text.into())
            })
        }
        _ if is_interval(from) => each(&|row| interval::format(row.interval(0))),
        _ if from.is_binary() => each(&|row| blob(row.bytes(0))),
        _ if from.is_nested() => nested::text(values),
        _ => Ok(cast(values, &TEXT)?),
    }
}

/// The shortest digits that read back as `value`: `1.0`, `1e+20`, `1e-05`, `inf` or `nan`.
pub(super) fn double(value: f64) -> String {
    exponent(format!("{value:?}"))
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
fn decimal(value: i128, precision: u8, scale: u8) -> String {
    let sign = if value < 0 { "-" } else { "" };
    let width = usize::from(scale) + usize::from(precision > scale);
    let mut text = format!("{sign}{:0width$}", value.unsigned_abs());
    if scale > 0 {
        text.insert(text.len() - usize::from(scale), '.');
    }
    text
}

fn instant(ticks: i64, data_type: &DataType) -> String {
    match infinity(data_type) {
        end if ticks == end => return "infinity".to_owned(),
        end if ticks == -end => return "-infinity".to_owned(),
        _ => {}
    }
    let step = nanos_per_tick(data_type).unwrap_or(1);
    let per_day = NANOS_PER_DAY / step;
    let (year, month, day) = civil::from_days(ticks.div_euclid(per_day));
    let mut text = match year {
        1.. => format!("{year:04}-{month:02}-{day:02}"),
        _ => format!("{:04}-{month:02}-{day:02} (BC)", 1 - year),
    };
    if *data_type != DataType::Date32 {
        text.push(' ');
        clock(&mut text, ticks.rem_euclid(per_day) * step);
    }
    if is_zoned(data_type) {
        text.push_str("+00");
    }
    text
}

/// Adds `13:00:00.25`.
fn clock(text: &mut String, nanos: i64) {
    let (seconds, fraction) = (nanos / NANOS_PER_SECOND, nanos % NANOS_PER_SECOND);
    let (hour, minute, second) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    let _ = write!(text, "{hour:02}:{minute:02}:{second:02}");
    if fraction != 0 {
        let _ = write!(text, ".{fraction:09}");
        text.truncate(text.trim_end_matches('0').len());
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
