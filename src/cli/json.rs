//! Rows as one JSON array of objects.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, FieldRef, Float32Type, Float64Type, Schema};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::json::writer::{
    Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder,
};
use itertools::Itertools;

use super::rows::{PrintError, Printer};

const TIMESTAMP: &str = "%Y-%m-%d %H:%M:%S%.f";
const TIMESTAMP_TZ: &str = "%Y-%m-%d %H:%M:%S%.f%:z";

pub(super) struct JsonPrinter {
    /// Each column's `"name":`.
    keys: Vec<String>,
    options: EncoderOptions,
    has_rows: bool,
}

impl JsonPrinter {
    pub(super) fn new(schema: &Schema) -> Self {
        // A join can give two columns one name, and most readers would keep only one of them.
        let mut taken = HashSet::new();
        let key = |field: &FieldRef| {
            let mut name = field.name().clone();
            for repeat in 1.. {
                if taken.insert(name.clone()) {
                    break;
                }
                name = format!("{}_{repeat}", field.name());
            }
            format!("{}:", serde_json::Value::String(name))
        };
        Self {
            keys: schema.fields().iter().map(key).collect(),
            options: EncoderOptions::default()
                .with_explicit_nulls(true)
                .with_timestamp_format(TIMESTAMP.to_owned())
                .with_timestamp_tz_format(TIMESTAMP_TZ.to_owned())
                .with_encoder_factory(Arc::new(Floats)),
            has_rows: false,
        }
    }
}

impl Printer for JsonPrinter {
    fn batch(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> Result<(), PrintError> {
        let mut columns: Vec<_> = (batch.schema_ref().fields().iter().zip(batch.columns()))
            .map(|(field, column)| make_encoder(field, column, &self.options))
            .try_collect()?;
        let mut text = Vec::new();
        for row in 0..batch.num_rows() {
            text.extend(if self.has_rows { ",\n{" } else { "[{" }.as_bytes());
            self.has_rows = true;
            for (index, (key, column)) in self.keys.iter().zip(&mut columns).enumerate() {
                if index > 0 {
                    text.push(b',');
                }
                text.extend(key.as_bytes());
                if column.is_null(row) {
                    text.extend(b"null");
                } else {
                    column.encode(row, &mut text);
                }
            }
            text.push(b'}');
        }
        Ok(out.write_all(&text)?)
    }

    fn finish(&mut self, out: &mut dyn Write) -> Result<(), PrintError> {
        Ok(writeln!(out, "{}", if self.has_rows { "]" } else { "[]" })?)
    }
}

/// JSON has no NaN or infinity. Arrow writes null for them, which would pass for a missing value,
/// so they become the strings that JavaScript and Python both parse back.
#[derive(Debug)]
struct Floats;

impl EncoderFactory for Floats {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder: Box<dyn Encoder> = match array.data_type() {
            DataType::Float32 => {
                Box::new(FloatEncoder(array.as_primitive::<Float32Type>().values()))
            }
            DataType::Float64 => {
                Box::new(FloatEncoder(array.as_primitive::<Float64Type>().values()))
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

struct FloatEncoder<'a, T>(&'a [T]);

impl<T: Copy + Into<f64> + std::fmt::Debug> Encoder for FloatEncoder<'_, T> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match self.0[row].into() {
            f64::INFINITY => out.extend(b"\"Infinity\""),
            f64::NEG_INFINITY => out.extend(b"\"-Infinity\""),
            value if value.is_nan() => out.extend(b"\"NaN\""),
            _ => out.extend(format!("{:?}", self.0[row]).as_bytes()),
        }
    }
}
