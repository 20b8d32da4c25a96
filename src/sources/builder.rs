//! Builds an Arrow array from the texts of a column's values, parsing each as it comes.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, BooleanArray, Date32Array, Decimal128Array, Float64Array, Int64Array,
    LargeStringBuilder, NullBufferBuilder, StringBuilder, StringViewArray, StringViewBuilder,
    TimestampMicrosecondArray, new_null_array,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;

use super::chunk::Fault;
use super::parser::{ValueParser, trim, with_point};
use crate::sql;

pub(super) struct ColumnBuilder<'a> {
    /// For messages.
    name: &'a str,
    parser: &'a ValueParser,
    values: Values,
    /// Of the values that are kept in a `Vec`.
    nulls: NullBufferBuilder,
}

enum Values {
    Text(StringViewBuilder),
    NestedText(StringBuilder),
    Json(LargeStringBuilder),
    /// Also booleans, dates and timestamps.
    Integers(Vec<i64>),
    Decimals(Vec<i128>),
    Doubles(Vec<f64>),
    Blank(usize),
    /// Texts for Arrow to cast, each with its offset for a message.
    Uncast {
        texts: StringViewBuilder,
        offsets: Vec<usize>,
        decimal_comma: bool,
    },
}

impl<'a> ColumnBuilder<'a> {
    pub fn new(name: &'a str, parser: &'a ValueParser, rows: usize) -> Self {
        let values = match (parser, parser.data_type()) {
            (ValueParser::Text, _) => Values::Text(StringViewBuilder::with_capacity(rows)),
            (ValueParser::Blank(_), _) => Values::Blank(0),
            (_, sql::JSON) => Values::Json(LargeStringBuilder::with_capacity(rows, 0)),
            (ValueParser::Cast { decimal_comma, .. }, to) => Values::Uncast {
                texts: StringViewBuilder::with_capacity(rows),
                offsets: Vec::with_capacity(rows),
                decimal_comma: *decimal_comma && to.is_numeric(),
            },
            (_, DataType::Float64) => Values::Doubles(Vec::with_capacity(rows)),
            (_, DataType::Decimal128(..)) => Values::Decimals(Vec::with_capacity(rows)),
            _ => Values::Integers(Vec::with_capacity(rows)),
        };
        Self {
            name,
            parser,
            values,
            nulls: NullBufferBuilder::new(rows),
        }
    }

    /// The same for the inside of a list or struct, where text is no view.
    pub fn nested(name: &'a str, parser: &'a ValueParser, rows: usize) -> Self {
        match parser {
            ValueParser::Text => Self {
                values: Values::NestedText(StringBuilder::with_capacity(rows, 8 * rows)),
                ..Self::new(name, parser, 0)
            },
            _ => Self::new(name, parser, rows),
        }
    }

    /// Adds the value of the record at `offset`. Nothing but spaces is NULL in every type but text.
    #[inline(always)]
    pub fn append(&mut self, text: &str, offset: usize) -> Result<(), Fault> {
        let fits = match &mut self.values {
            Values::Text(texts) => {
                texts.append_value(text);
                return Ok(());
            }
            Values::NestedText(texts) => {
                texts.append_value(text);
                return Ok(());
            }
            Values::Integers(all) => {
                (self.parser.parse_integer(trim(text))).map(|it| all.push(it as i64))
            }
            Values::Doubles(all) => self.parser.parse_double(trim(text)).map(|it| all.push(it)),
            _ => self.append_rare(trim(text), offset),
        };
        if fits.is_none() {
            return self.append_unfit(text, offset);
        }
        self.nulls.append_non_null();
        Ok(())
    }

    fn append_rare(&mut self, value: &str, offset: usize) -> Option<()> {
        match &mut self.values {
            _ if value.is_empty() => return None,
            Values::Decimals(all) => all.push(self.parser.parse_integer(value)?),
            Values::Json(all) if sql::is_json(value) => all.append_value(value),
            Values::Uncast {
                texts,
                offsets,
                decimal_comma,
            } => {
                texts.append_value(with_point(value, *decimal_comma)?);
                offsets.push(offset);
            }
            _ => return None,
        }
        Some(())
    }

    #[cold]
    fn append_unfit(&mut self, text: &str, offset: usize) -> Result<(), Fault> {
        if !text.trim().is_empty() || matches!(self.values, Values::Blank(_)) {
            return Err(Fault::new(
                offset,
                self.parser.error_message(self.name, text),
            ));
        }
        self.append_null();
        Ok(())
    }

    pub fn append_null(&mut self) {
        match &mut self.values {
            Values::Text(all) => return all.append_null(),
            Values::NestedText(all) => return all.append_null(),
            Values::Json(all) => all.append_null(),
            Values::Integers(all) => all.push(0),
            Values::Decimals(all) => all.push(0),
            Values::Doubles(all) => all.push(0.0),
            Values::Blank(rows) => *rows += 1,
            Values::Uncast { texts, offsets, .. } => {
                texts.append_null();
                offsets.push(0);
            }
        }
        self.nulls.append_null();
    }

    pub fn finish(mut self) -> Result<ArrayRef, Fault> {
        let (to, nulls) = (self.parser.data_type(), self.nulls.finish());
        Ok(match self.values {
            Values::Text(mut all) => Arc::new(all.finish()),
            Values::NestedText(mut all) => Arc::new(all.finish()),
            Values::Json(mut all) => Arc::new(all.finish()),
            Values::Blank(rows) => new_null_array(&to, rows),
            Values::Doubles(all) => Arc::new(Float64Array::new(all.into(), nulls)),
            Values::Decimals(all) => {
                Arc::new(Decimal128Array::new(all.into(), nulls).with_data_type(to))
            }
            Values::Integers(all) => match to {
                DataType::Boolean => {
                    let truths = all.iter().map(|&it| it == 1).collect();
                    Arc::new(BooleanArray::new(truths, nulls))
                }
                DataType::Date32 => {
                    let days = all.iter().map(|&it| it as i32).collect();
                    Arc::new(Date32Array::new(days, nulls))
                }
                DataType::Timestamp(..) => {
                    Arc::new(TimestampMicrosecondArray::new(all.into(), nulls).with_data_type(to))
                }
                _ => Arc::new(Int64Array::new(all.into(), nulls)),
            },
            Values::Uncast {
                mut texts,
                offsets,
                decimal_comma,
            } => {
                let texts = texts.finish();
                let values = cast(&texts, &to).unwrap_or_else(|_| new_null_array(&to, texts.len()));
                let is_lost = |&row: &usize| texts.is_valid(row) && values.is_null(row);
                if values.null_count() > texts.null_count()
                    && let Some(row) = (0..texts.len()).find(is_lost)
                {
                    let point = if decimal_comma { "," } else { "." };
                    let written = texts.value(row).replace('.', point);
                    let cause = self.parser.error_message(self.name, &written);
                    return Err(Fault::new(offsets[row], cause));
                }
                values
            }
        })
    }
}

impl ValueParser {
    /// Converts a column, or gives the row of the first value that does not fit.
    pub(super) fn convert(&self, texts: &StringViewArray) -> Result<ArrayRef, usize> {
        self.convert_all(texts.iter())
    }

    pub(super) fn convert_all<'t>(
        &self,
        texts: impl Iterator<Item = Option<&'t str>>,
    ) -> Result<ArrayRef, usize> {
        let mut column = ColumnBuilder::new("", self, texts.size_hint().0);
        for (row, text) in texts.enumerate() {
            match text {
                Some(text) => column.append(text, row).map_err(|fault| fault.offset)?,
                None => column.append_null(),
            }
        }
        column.finish().map_err(|fault| fault.offset)
    }
}
