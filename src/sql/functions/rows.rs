//! Kernels written as a function of one row.
//!
//! Only the loop over the rows is compiled for each function. Arguments and results are held in a
//! few wide types, so all else is shared.

mod distinct;
mod output;

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, StringViewArray, UInt64Array,
};
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::ColumnarValue;

use super::convert::integers;
use crate::sql::types::INTERVAL;
use distinct::Distinct;
pub(super) use output::INLINE;
use output::Output;
pub(crate) use output::TextBuffer;

/// The arguments of one call. Asking for one that is missing, or of another kind, gives zero or ''.
pub(crate) struct Row<'a> {
    args: &'a [Argument],
    index: usize,
}

struct Argument {
    values: Values,
    nulls: Option<NullBuffer>,
    /// Turns a row's index into its value's: zero for a constant, and else all ones.
    mask: usize,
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
                Values::Int(integers::widen(&array)?)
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
            nulls: array.logical_nulls().filter(|it| it.null_count() > 0),
            mask: match arg {
                ColumnarValue::Scalar(_) => 0,
                ColumnarValue::Array(_) => usize::MAX,
            },
        })
    }

    /// Looks only where text is read or made: other functions cost less than the search.
    fn distinct(&self, result: &DataType) -> Option<Distinct> {
        let nulls = self.nulls.as_ref();
        match &self.values {
            Values::Text(texts) => Distinct::find(texts.views().iter().copied(), nulls),
            Values::Int(numbers) if result.is_string() => {
                Distinct::find(numbers.iter().map(|&it| (it as u64).into()), nulls)
            }
            _ => None,
        }
    }
}

impl<'a> Row<'a> {
    #[inline]
    fn get(&self, arg: usize) -> Option<(&'a Values, usize)> {
        let arg = self.args.get(arg)?;
        Some((&arg.values, self.index & arg.mask))
    }

    /// The number of arguments.
    #[inline]
    pub fn len(&self) -> usize {
        self.args.len()
    }

    #[inline]
    pub fn is_null(&self, arg: usize) -> bool {
        self.args.get(arg).is_none_or(|arg| {
            let index = self.index & arg.mask;
            arg.nulls.as_ref().is_some_and(|nulls| nulls.is_null(index))
        })
    }

    #[inline]
    pub fn boolean(&self, arg: usize) -> bool {
        matches!(self.get(arg), Some((Values::Boolean(values), at)) if values.value(at))
    }

    /// An integer, the days of a date, or the ticks of a time or timestamp.
    #[inline]
    pub fn int(&self, arg: usize) -> i64 {
        match self.get(arg) {
            Some((Values::Int(values), at)) => values[at],
            _ => 0,
        }
    }

    #[inline]
    pub fn double(&self, arg: usize) -> f64 {
        match self.get(arg) {
            Some((Values::Double(values), at)) => values[at],
            _ => 0.0,
        }
    }

    /// The digits of a decimal without its point, or an integer.
    #[inline]
    pub fn decimal(&self, arg: usize) -> i128 {
        match self.get(arg) {
            Some((Values::Decimal(values), at)) => values[at],
            _ => self.int(arg).into(),
        }
    }

    #[inline]
    pub fn interval(&self, arg: usize) -> IntervalMonthDayNano {
        match self.get(arg) {
            Some((Values::Interval(values), at)) => values[at],
            _ => IntervalMonthDayNano::ZERO,
        }
    }

    #[inline]
    pub fn text(&self, arg: usize) -> &'a str {
        match self.get(arg) {
            Some((Values::Text(values), at)) => values.value(at),
            _ => "",
        }
    }

    /// The bytes of a blob or of text.
    #[inline]
    pub fn bytes(&self, arg: usize) -> &'a [u8] {
        match self.get(arg) {
            Some((Values::Bytes(values), at)) => values.value(at),
            _ => self.text(arg).as_bytes(),
        }
    }

    /// Adds the text of an argument to `out`.
    #[inline]
    pub fn write(&self, arg: usize, out: &mut TextBuffer) {
        if let Some((Values::Text(values), at)) = self.get(arg) {
            let view = values.views()[at];
            match view as u32 as usize {
                length @ ..=INLINE => out.push_start((view >> 32).to_le_bytes(), length),
                _ => out.push(values.value(at)),
            }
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
    /// The text, or the list of texts, that the function has added to the [`TextBuffer`]. A
    /// function gives either this or `Text`, in all rows.
    Written,
}

macro_rules! cell_from {
    ($($from:ty => $kind:ident),* $(,)?) => {
        $(impl<'a> From<$from> for Cell<'a> {
            #[inline]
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
    #[inline]
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// Whether a row with a NULL argument gives NULL without a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Nulls {
    Propagate,
    Pass,
}

/// Calls `function` for each row of `args`, or for each distinct one.
pub(super) fn each(
    args: &[ColumnarValue],
    to: &DataType,
    nulls: Nulls,
    function: impl for<'a> Fn(&Row<'a>) -> Result<Cell<'a>>,
) -> Result<ColumnarValue> {
    write_each(args, to, nulls, |row, _| function(row))
}

/// The same for a function that may write its result.
pub(super) fn write_each(
    args: &[ColumnarValue],
    to: &DataType,
    nulls: Nulls,
    mut function: impl for<'a> FnMut(&Row<'a>, &mut TextBuffer) -> Result<Cell<'a>>,
) -> Result<ColumnarValue> {
    evaluate(args, to, nulls, &mut |args, rows, skipped, output| {
        for index in 0..rows {
            if skipped.is_none_or(|skipped| skipped.is_valid(index)) {
                let cell = function(&Row { args, index }, &mut output.text)?;
                output.set(index, cell)?;
            }
        }
        Ok(())
    })
}

/// Fills the output for a number of rows, but for those that are NULL in the buffer.
type Fill<'f> = dyn FnMut(&[Argument], usize, Option<&NullBuffer>, &mut Output) -> Result<()> + 'f;

fn evaluate(
    values: &[ColumnarValue],
    to: &DataType,
    nulls: Nulls,
    fill: &mut Fill,
) -> Result<ColumnarValue> {
    let args = values.iter().map(Argument::new);
    let mut args = args.collect::<Result<Vec<_>>>()?;
    let arrays = values.iter().enumerate().filter_map(|(at, arg)| match arg {
        ColumnarValue::Array(array) => Some((at, array)),
        ColumnarValue::Scalar(_) => None,
    });
    let arrays: Vec<_> = arrays.collect();
    let (mut rows, mut codes) = (arrays.first().map_or(1, |(_, array)| array.len()), None);
    if let [(at, array)] = arrays[..]
        && let Some(distinct) = args[at].distinct(to)
    {
        let firsts = UInt64Array::from_iter_values(distinct.firsts.iter().map(|&row| row as u64));
        args[at] = Argument::new(&take(array, &firsts, None)?.into())?;
        (rows, codes) = (firsts.len(), Some(distinct.codes));
    }
    let mut skipped = None;
    for arg in args.iter().filter(|_| nulls == Nulls::Propagate) {
        skipped = match arg.mask {
            0 if arg.nulls.is_some() => Some(NullBuffer::new_null(rows)),
            _ => NullBuffer::union(skipped.as_ref(), arg.nulls.as_ref()),
        };
    }
    let mut output = Output::new(to, rows);
    fill(&args, rows, skipped.as_ref(), &mut output)?;
    let array = output.finish(to, skipped.as_ref())?;
    Ok(match codes {
        Some(codes) => take(&array, &codes, None)?.into(),
        None if arrays.is_empty() => ScalarValue::try_from_array(&array, 0)?.into(),
        None => array.into(),
    })
}

/// Calls `function` for each value of `array` that is not NULL.
pub(super) fn map(
    array: &ArrayRef,
    to: &DataType,
    function: impl for<'a> Fn(&Row<'a>) -> Result<Cell<'a>>,
) -> Result<ArrayRef> {
    let args = [ColumnarValue::Array(Arc::clone(array))];
    each(&args, to, Nulls::Propagate, function)?.into_array(1)
}

/// The text that `function` writes for each value of `array` that is not NULL.
pub(super) fn to_text(
    array: &ArrayRef,
    function: impl Fn(&Row, &mut TextBuffer),
) -> Result<ArrayRef> {
    let args = [ColumnarValue::Array(Arc::clone(array))];
    let texts = write_each(&args, &DataType::Utf8View, Nulls::Propagate, |row, out| {
        function(row, out);
        Ok(Cell::Written)
    });
    texts?.into_array(1)
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int64Array;
    use datafusion::arrow::compute::concat;

    use super::*;

    #[test]
    fn a_batch_with_few_distinct_values_gives_what_its_rows_give_alone() {
        let mut random = fastrand::Rng::with_seed(1);
        for (distinct, most_calls) in [(1, 2), (30, 31), (1000, 400)] {
            let numbers =
                (0..400).map(|_| (random.u8(..5) > 0).then(|| random.i64(..0) % distinct));
            let numbers: ArrayRef = Arc::new(numbers.collect::<Int64Array>());
            for values in [cast(&numbers, &DataType::Utf8View).unwrap(), numbers] {
                let calls = std::cell::Cell::new(0);
                let run = |values: ArrayRef| {
                    let texts = each(&[values.into()], &DataType::Utf8View, Nulls::Pass, |row| {
                        calls.set(calls.get() + 1);
                        let text = format!("{}{}", row.text(0), row.int(0));
                        Ok(if row.is_null(0) {
                            "none".into()
                        } else {
                            text.into()
                        })
                    });
                    texts.unwrap().into_array(1).unwrap()
                };
                let together = run(values.clone());
                assert!(calls.get() <= most_calls);
                let alone: Vec<_> = (0..400).map(|row| run(values.slice(row, 1))).collect();
                let alone: Vec<&dyn Array> = alone.iter().map(AsRef::as_ref).collect();
                assert_eq!(&together, &concat(&alone).unwrap());
            }
        }
    }
}
