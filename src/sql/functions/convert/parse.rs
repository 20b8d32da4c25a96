//! Text as values of other types. What cannot be read becomes NULL.

use std::borrow::Cow;
use std::str::FromStr;

use datafusion::arrow::array::new_null_array;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::TimeUnit;

use super::{fast_parse, instant, integers, parse_time};
use crate::sql::functions::prelude::*;
use crate::sql::functions::rows;
use crate::sql::functions::time::interval;

pub(super) fn text(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    fn read<T: Into<Cell<'static>>>(
        values: &ArrayRef,
        read_as: &DataType,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<ArrayRef> {
        rows::map(values, read_as, |row| Ok(parse(row.text(0)).into()))
    }
    let parsed = match to {
        DataType::Boolean => read(values, to, boolean)?,
        DataType::Float32 => read(values, to, |text| float::<f32>(text).map(f64::from))?,
        _ if to.is_floating() => read(values, &DataType::Float64, |text| {
            fast_parse::double(text, b'.').or_else(|| float(text))
        })?,
        _ if to.is_signed_integer() => {
            let wide = read(values, &DataType::Int64, |text| {
                let plain = text.parse::<i64>().ok();
                plain.or_else(|| integer(text)?.try_into().ok())
            })?;
            let nulls = wide.nulls().cloned();
            integers::narrow(integers::widen(&wide)?, nulls, to, OnFailure::Null)?
        }
        _ if types::is_whole(to) => read(values, &HUGEINT, integer)?,
        _ if to.is_decimal() => {
            let (precision, scale) = types::digits(to);
            read(values, &DataType::Decimal128(precision, scale), |text| {
                fast_parse::decimal(text, precision, scale)
                    .or_else(|| decimal(text, precision, scale))
            })?
        }
        DataType::Date32 | DataType::Date64 => read(values, &DataType::Date32, parse_time::date)?,
        DataType::Timestamp(unit, _) => {
            let (nanos, zoned) = (*unit == TimeUnit::Nanosecond, is_zoned(to));
            let unit = if nanos { *unit } else { TimeUnit::Microsecond };
            let exact = read(values, &DataType::Timestamp(unit, None), |text| {
                parse_time::timestamp(text, nanos, zoned)
            })?;
            instant::convert(&exact, to)?
        }
        _ if is_time(to) => read(values, &TIME, parse_time::time)?,
        _ if is_interval(to) => read(values, &INTERVAL, interval::parse)?,
        _ if to.is_binary() => read(values, &DataType::Binary, blob)?,
        _ => new_null_array(to, values.len()),
    };
    Ok(cast(&parsed, to)?)
}

fn boolean(text: &str) -> Option<bool> {
    let among = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if among(["true", "t", "yes", "y", "1"]) {
        return Some(true);
    }
    among(["false", "f", "no", "n", "0"]).then_some(false)
}

/// A number without the space around it and the `_` between its digits.
fn bare(text: &str) -> Option<Cow<'_, str>> {
    let text = text.trim_ascii();
    if !text.contains('_') {
        return Some(text.into());
    }
    let digit_at = |at: Option<usize>| Some(text.as_bytes().get(at?)?.is_ascii_digit());
    let between = |at: usize| digit_at(at.checked_sub(1)).zip(digit_at(Some(at + 1)));
    let mut marks = text.match_indices('_');
    let valid = marks.all(|(at, _)| between(at) == Some((true, true)));
    valid.then(|| text.replace('_', "").into())
}

fn float<T: FromStr>(text: &str) -> Option<T> {
    if text.ends_with(|last: char| last.is_ascii_digit())
        && let Ok(number) = text.parse()
    {
        return Some(number);
    }
    let text = bare(text)?;
    let negative_nan = text.eq_ignore_ascii_case("-nan");
    text[usize::from(negative_nan)..].parse().ok()
}

fn integer(text: &str) -> Option<i128> {
    let (radix, digits) = match text.trim_ascii().split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ => return decimal(text, 38, 0),
    };
    let value = u64::from_str_radix(&digits.replace('_', ""), radix).ok()?;
    (!digits.starts_with(['+', '_'])).then_some(value.into())
}

/// The digits of a number that is rounded, half away from zero, to `scale` places.
fn decimal(text: &str, precision: u8, scale: i8) -> Option<i128> {
    let text = bare(text)?;
    let (mantissa, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i16>().ok()?),
        None => (&*text, 0),
    };
    let unsigned = mantissa.strip_prefix(['+', '-']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    if digits().next().is_none() || !digits().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let Ok(kept) = usize::try_from(whole.len() as i64 + i64::from(exponent) + i64::from(scale))
    else {
        return Some(0);
    };
    let mut digits = digits().chain(std::iter::repeat(b'0'));
    let value = digits
        .by_ref()
        .take(kept)
        .try_fold(0_i128, |value, digit| {
            value.checked_mul(10)?.checked_add((digit - b'0').into())
        })?;
    let value = value.checked_add((digits.next() >= Some(b'5')).into())?;
    let sign = if mantissa.starts_with('-') { -1 } else { 1 };
    (value < 10_i128.pow(precision.into())).then_some(sign * value)
}

/// ASCII, with `\xFF` for any byte.
fn blob(text: &str) -> Option<Vec<u8>> {
    let mut parts = text.split('\\');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (digits, rest) = part.strip_prefix('x')?.split_at_checked(2)?;
        bytes.extend(hex::decode(digits).ok()?);
        bytes.extend(rest.bytes());
    }
    text.is_ascii().then_some(bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn decimals_round_as_integer_division_does(digits: i64, scale in 0..6_i8) {
            let text = format!("{digits}e-6");
            let unit = 10_i128.pow(6 - scale as u32);
            let rounded = (i128::from(digits).abs() + unit / 2) / unit * i128::from(digits.signum());
            prop_assert_eq!(decimal(&text, 38, scale), Some(rounded));
        }

        #[test]
        fn a_double_reads_back_from_its_text(value: f64) {
            let values: ArrayRef = Arc::new(datafusion::arrow::array::Float64Array::from(vec![value]));
            let texts = super::super::format::text(&values).unwrap();
            prop_assert_eq!(float::<f64>(texts.as_string_view().value(0)), Some(value));
        }

        #[test]
        fn short_decimals_are_read_as_any_other(text in "-?[0-9]{0,9}[._e]?[0-9]{0,4}", whole in 0..12_u8, scale in 0..7_i8) {
            let precision = (whole + scale as u8).max(1);
            if let Some(digits) = fast_parse::decimal(&text, precision, scale) {
                prop_assert_eq!(decimal(&text, precision, scale), Some(digits));
            }
        }
    }
}
