//! Kernels written as a function of one row. Nothing here is generic, so each costs little to compile.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, BooleanArray, BooleanBuilder,
    Decimal128Builder, Float64Builder, Int64Builder, IntervalMonthDayNanoBuilder, ListBuilder,
    StringViewArray, StringViewBuilder,
};
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Float64Type, Int64Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType,
};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, internal_err};
use datafusion::logical_expr::ColumnarValue;

use super::convert::{OnFailure, plain};
use crate::sql::types::INTERVAL;

/// The arguments of one call. Asking for one that is missing, or of another kind, gives zero or ''.
pub(crate) struct Row<'a> {
    args: &'a [Argument],
    index: usize,
}

struct Argument {
    values: Values,
    nulls: Option<NullBuffer>,
    constant: bool,
}

enum Values {
    Boolean(BooleanArray),
    Int(ScalarBuffer<i64>),
    Double(ScalarBuffer<f64>),
    Decimal(ScalarBuffer<i128>),
    Interval(ScalarBuffer<IntervalMonthDayNano>),
    Text(StringViewArray),
    Bytes(BinaryArray),
    Other,
}

impl Argument {
    fn new(arg: &ColumnarValue) -> Result<Self> {
        let mut array = arg.to_array(1)?;
        if let DataType::Dictionary(_, values) = array.data_type().clone() {
            array = cast(&array, &values)?;
        }
        let values = match array.data_type() {
            DataType::Boolean => Values::Boolean(array.as_boolean().clone()),
            DataType::Decimal128(..) => {
                Values::Decimal(array.as_primitive::<Decimal128Type>().values().clone())
            }
            DataType::Interval(_) | DataType::Duration(_) => {
                let spans = cast(&array, &INTERVAL)?;
                let spans = spans.as_primitive::<IntervalMonthDayNanoType>();
                Values::Interval(spans.values().clone())
            }
            found if found.is_integer() || found.is_temporal() => {
                let numbers = plain(&array, &DataType::Int64, OnFailure::Error)?;
                Values::Int(numbers.as_primitive::<Int64Type>().values().clone())
            }
            found if found.is_floating() => {
                let numbers = cast(&array, &DataType::Float64)?;
                Values::Double(numbers.as_primitive::<Float64Type>().values().clone())
            }
            found if found.is_string() => {
                Values::Text(cast(&array, &DataType::Utf8View)?.as_string_view().clone())
            }
            found if found.is_binary() => {
                Values::Bytes(cast(&array, &DataType::Binary)?.as_binary::<i32>().clone())
            }
            _ => Values::Other,
        };
        Ok(Self {
            values,
            nulls: array.logical_nulls(),
            constant: matches!(arg, ColumnarValue::Scalar(_)),
        })
    }
}

impl<'a> Row<'a> {
    fn get(&self, arg: usize) -> Option<(&'a Values, usize)> {
        let arg = self.args.get(arg)?;
        Some((&arg.values, if arg.constant { 0 } else { self.index }))
    }

    /// The number of arguments.
    pub fn len(&self) -> usize {
        self.args.len()
    }

    pub fn is_null(&self, arg: usize) -> bool {
        self.args.get(arg).is_none_or(|arg| {
            let index = if arg.constant { 0 } else { self.index };
            arg.nulls.as_ref().is_some_and(|nulls| nulls.is_null(index))
        })
    }

    pub fn boolean(&self, arg: usize) -> bool {
        matches!(self.get(arg), Some((Values::Boolean(values), at)) if values.value(at))
    }

    /// An integer, the days of a date, or the ticks of a time or timestamp.
    pub fn int(&self, arg: usize) -> i64 {
        match self.get(arg) {
            Some((Values::Int(values), at)) => values[at],
            _ => 0,
        }
    }

    pub fn double(&self, arg: usize) -> f64 {
        match self.get(arg) {
            Some((Values::Double(values), at)) => values[at],
            _ => 0.0,
        }
    }

    /// The digits of a decimal without its point, or an integer.
    pub fn decimal(&self, arg: usize) -> i128 {
        match self.get(arg) {
            Some((Values::Decimal(values), at)) => values[at],
            _ => self.int(arg).into(),
        }
    }

    pub fn interval(&self, arg: usize) -> IntervalMonthDayNano {
        match self.get(arg) {
            Some((Values::Interval(values), at)) => values[at],
            _ => IntervalMonthDayNano::ZERO,
        }
    }

    pub fn text(&self, arg: usize) -> &'a str {
        match self.get(arg) {
            Some((Values::Text(values), at)) => values.value(at),
            _ => "",
        }
    }

    /// The bytes of a blob or of text.
    pub fn bytes(&self, arg: usize) -> &'a [u8] {
        match self.get(arg) {
            Some((Values::Bytes(values), at)) => values.value(at),
            _ => self.text(arg).as_bytes(),
        }
    }
}

/// The result for one row, of the kind that suits the kernel's type.
pub(crate) enum Cell<'a> {
    Null,
    Boolean(bool),
    /// For any integer, date, time or timestamp. One that does not fit the type is an error.
    Int(i64),
    Double(f64),
    /// The digits without the point, or an integer.
    Decimal(i128),
    Interval(IntervalMonthDayNano),
    Text(Cow<'a, str>),
    Bytes(Vec<u8>),
    /// For a list of text.
    Texts(Vec<Option<Cow<'a, str>>>),
}

macro_rules! cell_from {
    ($($from:ty => $kind:ident),* $(,)?) => {
        $(impl<'a> From<$from> for Cell<'a> {
            fn from(value: $from) -> Self {
                Self::$kind(value.into())
            }
        })*
    };
}

cell_from!(
    bool => Boolean,
    i32 => Int,
    u32 => Int,
    i64 => Int,
    f64 => Double,
    i128 => Decimal,
    IntervalMonthDayNano => Interval,
    &'a str => Text,
    String => Text,
    Cow<'a, str> => Text,
    Vec<u8> => Bytes,
);

impl<'a, T: Into<Cell<'a>>> From<Option<T>> for Cell<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

enum Output {
    Boolean(BooleanBuilder),
    Int(Int64Builder),
    Double(Float64Builder),
    Decimal(Decimal128Builder),
    Interval(IntervalMonthDayNanoBuilder),
    Text(StringViewBuilder),
    Bytes(BinaryBuilder),
    Texts(ListBuilder<StringViewBuilder>),
}

impl Output {
    fn new(to: &DataType, rows: usize) -> Self {
        match to {
            DataType::Boolean => Self::Boolean(BooleanBuilder::with_capacity(rows)),
            DataType::Decimal128(..) => {
                Self::Decimal(Decimal128Builder::with_capacity(rows).with_data_type(to.clone()))
            }
            DataType::Interval(_) => {
                Self::Interval(IntervalMonthDayNanoBuilder::with_capacity(rows))
            }
            DataType::List(_) => Self::Texts(ListBuilder::new(StringViewBuilder::new())),
            _ if to.is_floating() => Self::Double(Float64Builder::with_capacity(rows)),
            _ if to.is_string() => Self::Text(StringViewBuilder::with_capacity(rows)),
            _ if to.is_binary() => Self::Bytes(BinaryBuilder::new()),
            _ => Self::Int(Int64Builder::with_capacity(rows)),
        }
    }

    fn push(&mut self, cell: Cell) -> Result<()> {
        match (self, cell) {
            (Self::Boolean(out), Cell::Boolean(value)) => out.append_value(value),
            (Self::Int(out), Cell::Int(value)) => out.append_value(value),
            (Self::Int(out), Cell::Decimal(value)) => out.append_value(
                i64::try_from(value)
                    .map_err(|_| exec_datafusion_err!("{value} is out of range for its type"))?,
            ),
            (Self::Double(out), Cell::Double(value)) => out.append_value(value),
            (Self::Decimal(out), Cell::Decimal(value)) => out.append_value(value),
            (Self::Interval(out), Cell::Interval(value)) => out.append_value(value),
            (Self::Text(out), Cell::Text(value)) => out.append_value(value),
            (Self::Bytes(out), Cell::Bytes(value)) => out.append_value(value),
            (Self::Texts(out), Cell::Texts(values)) => out.append_value(values),
            (Self::Boolean(out), Cell::Null) => out.append_null(),
            (Self::Int(out), Cell::Null) => out.append_null(),
            (Self::Double(out), Cell::Null) => out.append_null(),
            (Self::Decimal(out), Cell::Null) => out.append_null(),
            (Self::Interval(out), Cell::Null) => out.append_null(),
            (Self::Text(out), Cell::Null) => out.append_null(),
            (Self::Bytes(out), Cell::Null) => out.append_null(),
            (Self::Texts(out), Cell::Null) => out.append_null(),
            _ => return internal_err!("a function gave a value of another type than it declared"),
        }
        Ok(())
    }

    fn finish(self, to: &DataType) -> Result<ArrayRef> {
        let array: ArrayRef = match self {
            Self::Boolean(mut out) => Arc::new(out.finish()),
            Self::Int(mut out) => Arc::new(out.finish()),
            Self::Double(mut out) => Arc::new(out.finish()),
            Self::Decimal(mut out) => Arc::new(out.finish()),
            Self::Interval(mut out) => Arc::new(out.finish()),
            Self::Text(mut out) => Arc::new(out.finish()),
            Self::Bytes(mut out) => Arc::new(out.finish()),
            Self::Texts(mut out) => Arc::new(out.finish()),
        };
        if *to == DataType::Date32 {
            let days = plain(&array, &DataType::Int32, OnFailure::Error)?;
            return plain(&days, to, OnFailure::Error);
        }
        plain(&array, to, OnFailure::Error)
    }
}

pub(super) type RowFn<'f> = dyn for<'a> Fn(&Row<'a>) -> Result<Cell<'a>> + 'f;

/// Whether a row with a NULL argument gives NULL without a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Nulls {
    Propagate,
    Pass,
}

/// Calls `function` for each row of `args`.
pub(super) fn each(
    args: &[ColumnarValue],
    to: &DataType,
    nulls: Nulls,
    function: &RowFn,
) -> Result<ColumnarValue> {
    let length = args.iter().find_map(|arg| match arg {
        ColumnarValue::Array(array) => Some(array.len()),
        ColumnarValue::Scalar(_) => None,
    });
    let args = args.iter().map(Argument::new).collect::<Result<Vec<_>>>()?;
    let check = nulls == Nulls::Propagate && args.iter().any(|arg| arg.nulls.is_some());
    let mut output = Output::new(to, length.unwrap_or(1));
    for index in 0..length.unwrap_or(1) {
        let row = Row { args: &args, index };
        if check && (0..row.len()).any(|arg| row.is_null(arg)) {
            output.push(Cell::Null)?;
        } else {
            output.push(function(&row)?)?;
        }
    }
    let array = output.finish(to)?;
    Ok(match length {
        Some(_) => array.into(),
        None => ScalarValue::try_from_array(&array, 0)?.into(),
    })
}

/// Calls `function` for each value of `array` that is not NULL.
pub(super) fn map(array: &ArrayRef, to: &DataType, function: &RowFn) -> Result<ArrayRef> {
    let args = [ColumnarValue::Array(Arc::clone(array))];
    each(&args, to, Nulls::Propagate, function)?.into_array(1)
}
