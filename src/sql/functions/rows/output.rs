//! Collects the results of a row-wise kernel in flat buffers.

use std::fmt;

use datafusion::arrow::array::{
    ArrayBuilder, BooleanArray, BooleanBufferBuilder, Decimal128Array, Float64Array,
    IntervalMonthDayNanoArray, LargeBinaryArray, LargeStringArray, ListArray, MAX_INLINE_VIEW_LEN,
    NullBufferBuilder, StringViewArray, StringViewBuilder,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{Field, IntervalMonthDayNano};
use datafusion::common::{DataFusionError, internal_datafusion_err};

use crate::sql::functions::convert::{integers, plain};
use crate::sql::functions::prelude::*;

/// The longest text that a string view holds itself.
pub(in crate::sql::functions) const INLINE: usize = MAX_INLINE_VIEW_LEN as usize;

/// The text of all rows so far, end to end. It is checked to be UTF-8 once, when the batch ends.
#[derive(Default)]
pub(crate) struct TextBuffer {
    bytes: Vec<u8>,
    /// Where each item ends, if the rows are lists.
    items: Vec<i64>,
    null_items: Vec<usize>,
}

impl TextBuffer {
    #[inline]
    pub fn push(&mut self, text: impl AsRef<[u8]>) {
        self.bytes.extend_from_slice(text.as_ref());
    }

    /// Adds the first `length` of `bytes`. A copy of a fixed size needs no call.
    #[inline]
    pub fn push_start<const N: usize>(&mut self, bytes: [u8; N], length: usize) {
        let end = self.bytes.len() + length;
        self.bytes.extend_from_slice(&bytes);
        self.bytes.truncate(end);
    }

    #[inline]
    pub fn push_char(&mut self, letter: char) {
        let mut bytes = [0; 4];
        let length = letter.encode_utf8(&mut bytes).len();
        self.push_start(bytes, length);
    }

    /// Adds ASCII `text` with the case changed of the 26 letters from `first` on. It takes a word at a time, and in
    /// short text half the time of `make_ascii_lowercase`.
    #[inline]
    pub fn push_recased(&mut self, text: &str, first: u8) {
        const ONES: u64 = u64::from_ne_bytes([1; 8]);
        let flip = |word: u64| {
            let from_first = word + ONES * u64::from(0x80 - first);
            let after_last = word + ONES * u64::from(0x80 - first - 26);
            (word ^ ((from_first & !after_last & (ONES * 0x80)) >> 2)).to_le_bytes()
        };
        let (words, rest) = text.as_bytes().as_chunks();
        for word in words {
            self.push(flip(u64::from_le_bytes(*word)));
        }
        let last = match text.as_bytes().last_chunk() {
            Some(last) => u64::from_le_bytes(*last) >> 8 >> (56 - 8 * rest.len()),
            None => rest
                .iter()
                .rfold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        self.push_start(flip(last), rest.len());
    }

    /// Adds `text`, and gives the copy to be changed.
    #[inline]
    pub fn push_mut(&mut self, text: &[u8]) -> &mut [u8] {
        let start = self.bytes.len();
        self.push(text);
        &mut self.bytes[start..]
    }

    /// Adds a number, with leading zeros up to `width` digits.
    #[inline]
    pub fn push_number(&mut self, number: u64, width: usize) {
        let pair = |pair: u32| [b'0' + (pair / 10) as u8, b'0' + (pair % 10) as u8];
        match (width, number) {
            (2, ..100) => self.push(pair(number as u32)),
            (4, ..10_000) => {
                self.push([pair(number as u32 / 100), pair(number as u32 % 100)].as_flattened());
            }
            _ => self.push_any_number(number, width),
        }
    }

    /// Takes 5 ns where `itoa` and a copy of its digits take 9.
    fn push_any_number(&mut self, number: u64, width: usize) {
        const EIGHT_DIGITS: u64 = 100_000_000;
        let (mut low, mut width) = (number, width);
        if number >= EIGHT_DIGITS || width > 8 {
            self.push_any_number(number / EIGHT_DIGITS, width.saturating_sub(8));
            (low, width) = (number % EIGHT_DIGITS, 8);
        }
        // Splits into two, four and eight lanes of one word, with the first digit lowest.
        let fours = (low / 10_000) | ((low % 10_000) << 32);
        let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
        let twos = hundreds | ((fours - hundreds * 100) << 16);
        let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
        let digits = tens | ((twos - tens * 10) << 8);
        let zeros = (digits.trailing_zeros() as usize / 8).min(8 - width.max(1));
        let text = (digits | u64::from_ne_bytes([b'0'; 8])) >> (zeros * 8);
        self.push_start(text.to_le_bytes(), 8 - zeros);
    }

    /// The same after a minus sign, if the number is negative.
    #[inline]
    pub fn push_signed(&mut self, number: i64, width: usize) {
        self.push_start(*b"-", usize::from(number < 0));
        self.push_number(number.unsigned_abs(), width);
    }

    /// Adds two lower-case digits for each byte, in under half the time of the `hex` crate.
    #[inline]
    pub fn push_hex(&mut self, bytes: &[u8]) {
        let start = self.bytes.len();
        self.bytes.resize(start + 2 * bytes.len(), 0);
        let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
        let (pairs, _) = self.bytes[start..].as_chunks_mut();
        for (pair, byte) in pairs.iter_mut().zip(bytes) {
            *pair = [digit(byte >> 4), digit(byte & 15)];
        }
    }

    /// Adds an item to the row's list.
    #[inline]
    pub fn push_item(&mut self, item: Option<&str>) {
        match item {
            Some(text) => self.push(text),
            None => self.null_items.push(self.items.len()),
        }
        self.items.push(self.bytes.len() as i64);
    }

    /// The texts that end at `ends`. One that ends before the last is empty.
    pub fn finish(mut self, ends: &[i64], nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let (offsets, longest) = offsets(ends);
        self.bytes.shrink_to_fit();
        let texts = LargeStringArray::try_new(offsets, self.bytes.into(), nulls)?;
        let views = StringViewArray::from(&texts);
        // Arrow compares and hashes views faster if they have no buffer.
        Ok(Arc::new(if longest <= INLINE { views.gc() } else { views }))
    }
}

impl fmt::Write for TextBuffer {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.push(text);
        Ok(())
    }
}

/// Offsets for values that end at `ends`, and the greatest length.
fn offsets(ends: &[i64]) -> (OffsetBuffer<i64>, usize) {
    let (mut offsets, mut last, mut longest) = (vec![0; ends.len() + 1], 0, 0);
    for (offset, &end) in offsets[1..].iter_mut().zip(ends) {
        longest = longest.max(end - last);
        last = last.max(end);
        *offset = last;
    }
    (OffsetBuffer::new(offsets.into()), longest as usize)
}

/// Only the vector that suits the result's type has rows, so a cell of another kind finds no place.
pub(super) struct Output {
    /// Integers and booleans, or where each row's text, blob or list ends.
    ints: Vec<i64>,
    doubles: Vec<f64>,
    decimals: Vec<i128>,
    intervals: Vec<IntervalMonthDayNano>,
    pub text: TextBuffer,
    /// Text that is given whole needs no check, and goes here at half the cost.
    whole_texts: StringViewBuilder,
    is_list: bool,
    valid: BooleanBufferBuilder,
}

impl Output {
    pub fn new(to: &DataType, rows: usize) -> Self {
        let mut output = Self {
            ints: Vec::new(),
            doubles: Vec::new(),
            decimals: Vec::new(),
            intervals: Vec::new(),
            text: TextBuffer::default(),
            whole_texts: StringViewBuilder::with_capacity(if to.is_string() { rows } else { 0 }),
            is_list: to.is_nested(),
            valid: BooleanBufferBuilder::new(rows),
        };
        output.valid.append_n(rows, true);
        match to {
            DataType::Decimal128(..) => output.decimals = vec![0; rows],
            DataType::Interval(_) => output.intervals = vec![IntervalMonthDayNano::ZERO; rows],
            _ if to.is_floating() => output.doubles = vec![0.0; rows],
            _ => output.ints = vec![0; rows],
        }
        if to.is_string() {
            output.text.bytes.reserve(rows * 32);
        }
        output
    }

    /// Inlined into a kernel's loop, the match on the kind of cell disappears.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn set(&mut self, row: usize, cell: Cell) -> Result<()> {
        match cell {
            Cell::Null => {
                self.valid.set_bit(row, false);
                Ok(())
            }
            Cell::Boolean(value) => put(&mut self.ints, row, value.into()),
            Cell::Int(value) => put(&mut self.ints, row, value),
            Cell::Double(value) => put(&mut self.doubles, row, value),
            Cell::Decimal(value) if self.ints.is_empty() => put(&mut self.decimals, row, value),
            Cell::Decimal(value) => match i64::try_from(value) {
                Ok(value) => put(&mut self.ints, row, value),
                Err(_) => Err(too_large(value)),
            },
            Cell::Interval(value) => put(&mut self.intervals, row, value),
            Cell::Text(value) => {
                self.skip_to(row);
                Ok(self.whole_texts.try_append_value(&*value)?)
            }
            Cell::Bytes(value) => {
                self.text.push(value);
                self.end(row)
            }
            Cell::Written => self.end(row),
        }
    }

    #[inline]
    fn skip_to(&mut self, row: usize) {
        for _ in self.whole_texts.len()..row {
            self.whole_texts.append_null();
        }
    }

    #[inline]
    fn end(&mut self, row: usize) -> Result<()> {
        let end = match self.is_list {
            true => self.text.items.len(),
            false => self.text.bytes.len(),
        };
        put(&mut self.ints, row, end as i64)
    }

    /// The rows that were `skipped` are NULL.
    pub fn finish(mut self, to: &DataType, skipped: Option<&NullBuffer>) -> Result<ArrayRef> {
        let nulls = NullBuffer::union(Some(&self.valid.finish().into()), skipped);
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        if !self.whole_texts.is_empty() {
            self.skip_to(self.ints.len());
            let texts: ArrayRef = Arc::new(self.whole_texts.finish());
            if !to.is_string() || texts.null_count() != nulls.map_or(0, |it| it.null_count()) {
                return Err(other_type());
            }
            return plain(&texts, to, OnFailure::Error);
        }
        let ints = self.ints;
        let array: ArrayRef = match to {
            DataType::Boolean => {
                let values = BooleanBuffer::collect_bool(ints.len(), |row| ints[row] != 0);
                Arc::new(BooleanArray::new(values, nulls))
            }
            DataType::Decimal128(..) => Arc::new(
                Decimal128Array::new(self.decimals.into(), nulls).with_data_type(to.clone()),
            ),
            DataType::Interval(_) => {
                Arc::new(IntervalMonthDayNanoArray::new(self.intervals.into(), nulls))
            }
            DataType::List(_) => lists(self.text, &ints, nulls)?,
            _ if to.is_floating() => Arc::new(Float64Array::new(self.doubles.into(), nulls)),
            _ if to.is_string() => self.text.finish(&ints, nulls)?,
            _ if to.is_binary() => {
                let bytes = self.text.bytes.into();
                Arc::new(LargeBinaryArray::try_new(offsets(&ints).0, bytes, nulls)?)
            }
            _ => return integers::narrow(ints.into(), nulls, to, OnFailure::Error),
        };
        plain(&array, to, OnFailure::Error)
    }
}

fn lists(mut text: TextBuffer, ends: &[i64], nulls: Option<NullBuffer>) -> Result<ArrayRef> {
    let item_ends = std::mem::take(&mut text.items);
    if i32::try_from(item_ends.len()).is_err() {
        return exec_err!("the lists of one batch have too many items");
    }
    let mut valid = NullBufferBuilder::new(item_ends.len());
    valid.append_n_non_nulls(item_ends.len());
    (text.null_items.iter()).for_each(|&item| valid.set_bit(item, false));
    let items = text.finish(&item_ends, valid.finish())?;
    let offsets = OffsetBuffer::from_lengths(offsets(ends).0.lengths());
    let field = Arc::new(Field::new_list_field(TEXT, true));
    Ok(Arc::new(ListArray::try_new(field, offsets, items, nulls)?))
}

#[inline]
fn put<T>(values: &mut [T], row: usize, value: T) -> Result<()> {
    *values.get_mut(row).ok_or_else(other_type)? = value;
    Ok(())
}

#[cold]
fn other_type() -> DataFusionError {
    internal_datafusion_err!("a function gave a value of another type than it declared")
}

#[cold]
fn too_large(value: i128) -> DataFusionError {
    exec_datafusion_err!("{value} is out of range for its type")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn case_changes_as_rust_changes_it(text in r"[\x00-\x7f]{0,26}") {
            let mut both = TextBuffer::default();
            both.push_recased(&text, b'A');
            both.push_recased(&text, b'a');
            prop_assert_eq!(both.bytes, (text.to_lowercase() + &text.to_uppercase()).into_bytes());
        }

        #[test]
        fn numbers_are_written_as_rust_writes_them(number: u64, cut in 0..64_u32, width in 0..24_usize) {
            let (number, mut text) = (number >> cut, TextBuffer::default());
            text.push_number(number, width);
            text.push_hex(&number.to_be_bytes());
            prop_assert_eq!(text.bytes, format!("{number:0width$}{number:016x}").into_bytes());
        }
    }
}
