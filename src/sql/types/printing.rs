//! Values for Arrow's formatter and JSON writer.
//!
//! Those know no infinite dates, no years past 262,142 and no `24:00:00`, and would print an error
//! in the value's place.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, LargeStringArray, StringViewArray, StringViewBuilder,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef, Float32Type, Float64Type};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::json::writer::{
    Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder,
};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::common::datatype::DataTypeExt;

use super::leaves::{has_parts, map_leaves, map_parts};
use super::{JSON, TEXT, is_instant, is_time};
use crate::sql::functions::json;
use crate::sql::to_text;

const TIME_FORMS: FormatOptions<'static> = FormatOptions::new()
    .with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.f"))
    .with_timestamp_tz_format(Some("%Y-%m-%d %H:%M:%S%.f%:z"));

/// The values with their dates, times and timestamps as text, at any depth.
pub(crate) fn printable(values: &ArrayRef) -> Result<ArrayRef> {
    map_leaves(values, &mut |leaf| match leaf.data_type() {
        DataType::Dictionary(_, plain) => printable(&cast(leaf, plain)?),
        found if is_instant(found) || is_time(found) => times(leaf),
        _ => Ok(leaf.clone()),
    })
}

/// ISO 8601 where that can hold the value, and else what a cast to text gives.
fn times(values: &ArrayRef) -> Result<ArrayRef> {
    let formatter = ArrayFormatter::try_new(values.as_ref(), &TIME_FORMS)?;
    let texts = to_text(values, &TEXT)?;
    let has_no_zone = matches!(
        values.data_type(),
        DataType::Date32 | DataType::Timestamp(_, None)
    );
    let (mut printed, mut line) = (
        StringViewBuilder::with_capacity(values.len()),
        String::new(),
    );
    for (row, text) in texts.as_string_view().iter().enumerate() {
        match text {
            None => printed.append_null(),
            // In nanoseconds these would pass for days in 2262 and 1677.
            Some(end @ ("infinity" | "-infinity")) => printed.append_value(end),
            // The formatter is slow, and for an ordinary year only pads the fraction to 3, 6 or 9 digits.
            Some(text) if has_no_zone && text.find('-') == Some(4) && !text.contains('(') => {
                let digits = text.split_once('.').map_or(0, |(_, it)| it.len());
                line.clear();
                line.extend([text, &"00"[..digits.next_multiple_of(3) - digits]]);
                printed.append_value(&line);
            }
            Some(text) => {
                let iso = formatter.value(row).try_to_string();
                printed.append_value(iso.as_deref().unwrap_or(text));
            }
        }
    }
    Ok(Arc::new(printed.finish()))
}

/// Each value as standard JSON on one line, as `accrete query --output json` writes it.
///
/// Numbers keep all their digits. NaN and infinite numbers and dates become strings. `LargeUtf8`,
/// which is SQL's type `JSON`, is nested rather than quoted.
pub fn to_json(values: &ArrayRef) -> Result<StringViewArray> {
    let values = with_text_keys(&printable(values)?)?;
    let field = values.data_type().clone().into_nullable_field_ref();
    let options = EncoderOptions::default()
        .with_explicit_nulls(true)
        .with_encoder_factory(Arc::new(Encoders));
    let mut encoder = make_encoder(&field, values.as_ref(), &options)?;
    let (mut texts, mut text) = (StringViewBuilder::with_capacity(values.len()), Vec::new());
    for row in 0..values.len() {
        text.clear();
        match encoder.is_null(row) {
            true => text.extend(b"null"),
            false => encoder.encode(row, &mut text),
        }
        texts.append_value(String::from_utf8_lossy(&text));
    }
    Ok(texts.finish())
}

/// The keys of a JSON object are text, while a map's can have any type.
fn with_text_keys(values: &ArrayRef) -> Result<ArrayRef> {
    match values.data_type() {
        DataType::Map(..) => map_parts(values, &mut |entries| {
            let mut is_key = true;
            map_parts(entries, &mut |half| match std::mem::take(&mut is_key) {
                true => to_text(half, &TEXT),
                false => with_text_keys(half),
            })
        }),
        found if has_parts(found) => map_parts(values, &mut with_text_keys),
        _ => Ok(values.clone()),
    }
}

#[derive(Debug)]
struct Encoders;

impl EncoderFactory for Encoders {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder: Box<dyn Encoder> = match array.data_type() {
            DataType::Float32 => Box::new(Floats(array.as_primitive::<Float32Type>().values())),
            DataType::Float64 => Box::new(Floats(array.as_primitive::<Float64Type>().values())),
            found if *found == JSON => {
                let documents = json::encoded(&array.slice(0, array.len()))?;
                Box::new(Documents(documents))
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

/// JSON has no NaN or infinity. Arrow writes null for them, which would pass for a missing value,
/// so they become the strings that JavaScript and Python both parse back.
struct Floats<'a, T>(&'a [T]);

impl<T: Copy + Into<f64> + std::fmt::Debug> Encoder for Floats<'_, T> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match self.0[row].into() {
            f64::INFINITY => out.extend(b"\"Infinity\""),
            f64::NEG_INFINITY => out.extend(b"\"-Infinity\""),
            value if value.is_nan() => out.extend(b"\"NaN\""),
            _ => out.extend(format!("{:?}", self.0[row]).as_bytes()),
        }
    }
}

struct Documents(LargeStringArray);

impl Encoder for Documents {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.extend(self.0.value(row).as_bytes());
    }
}
