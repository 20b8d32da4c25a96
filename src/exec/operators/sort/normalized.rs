//! Sorts rows by normalized keys: integers that order as the rows do.
//!
//! Each key column is read as one or more unsigned digits, less their minimum, so that a digit takes
//! only the bits in which these rows differ. As many leading bits as fit beside the row number are
//! sorted as one word, and the next bits are read only for the rows that still tie.

use std::collections::VecDeque;
use std::ops::Range;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, MAX_INLINE_VIEW_LEN};
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::{SortColumn, SortOptions, cast};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::error::Result;
use itertools::Itertools;

use super::few_values::text_ranks;
use crate::arrays::native;

const SIGN: u64 = 1 << 63;
/// Text that still ties after this many bytes is compared whole.
const PREFIX_BYTES: usize = 64;

/// The stable order of `rows` rows, which are at most `u32::MAX`, or `None` if they are in order.
/// It is the order of Arrow's comparators.
pub(crate) fn sort_indices(columns: &[SortColumn], rows: usize) -> Result<Option<Vec<u32>>> {
    if rows < 2 {
        return Ok(None);
    }
    let (mut digits, low) = (Digits::new(columns, rows)?, bits(rows as u64 - 1));
    let (mut order, mut scratch) = ((0..rows as u32).collect_vec(), Vec::new());
    let (mut ties, mut tied_rows) = (Vec::from_iter(Some(0..rows)), None::<Vec<u32>>);
    let mut moved = false;
    while !ties.is_empty() {
        let mut words = digits.next_words(tied_rows.as_deref(), u64::BITS - low);
        let mut rest = &mut words[..];
        for run in std::mem::take(&mut ties) {
            let (words, order) = (rest.split_off_mut(..run.len()), &mut order[run.clone()]);
            let words = words.unwrap_or_default();
            for (word, row) in words.iter_mut().zip(&*order) {
                *word = *word << low | u64::from(*row);
            }
            if !words.is_sorted() {
                moved = true;
                sort_words(words, low, &mut scratch);
                for (word, row) in words.iter().zip(order) {
                    *row = (word & ((1 << low) - 1)) as u32;
                }
            }
            if !digits.left.is_empty() {
                push_ties(words, low, run.start, &mut ties);
            }
        }
        let rows = ties.iter().flat_map(|run| &order[run.clone()]);
        tied_rows = Some(rows.copied().collect());
    }
    Ok(moved.then_some(order))
}

/// The first `width` bits of each row's key, and whether those are the whole key. A row with a
/// lesser word comes first. Words of different calls are unrelated.
pub(crate) fn key_prefixes(
    columns: &[SortColumn],
    rows: usize,
    width: u32,
) -> Result<(Vec<u64>, bool)> {
    let mut digits = Digits::new(columns, rows)?;
    Ok((digits.next_words(None, width), digits.left.is_empty()))
}

/// How many bits `value` takes.
pub(crate) fn bits(value: u64) -> u32 {
    u64::BITS - value.leading_zeros()
}

fn push_ties(words: &[u64], low: u32, mut start: usize, ties: &mut Vec<Range<usize>>) {
    for run in words.chunk_by(|a, b| (a ^ b) >> low == 0) {
        if run.len() > 1 {
            ties.push(start..start + run.len());
        }
        start += run.len();
    }
}

/// Sorts words whose `low` bits ascend already. One radix pass leaves about one word in each slot.
fn sort_words(words: &mut [u64], low: u32, scratch: &mut Vec<u64>) {
    if words.len() < 256 {
        return words.sort_unstable();
    }
    let top = bits(words.iter().fold(0, |all, word| all | (word ^ words[0])));
    let width = bits(words.len() as u64 - 1).min(16).min(top - low);
    let slot = |word: u64| (word >> (top - width)) as usize & ((1 << width) - 1);
    let mut next = vec![0_u32; 1 << width];
    words.iter().for_each(|word| next[slot(*word)] += 1);
    let (mut start, mut crowded) = (0, Vec::new());
    for count in &mut next {
        if *count > 16 {
            crowded.push(start as usize..(start + *count) as usize);
        }
        start += std::mem::replace(count, start);
    }
    scratch.clear();
    scratch.extend_from_slice(words);
    for word in scratch.iter() {
        let at = &mut next[slot(*word)];
        words[*at as usize] = *word;
        *at += 1;
    }
    if top - width == low {
        return;
    }
    for run in crowded {
        words[run].sort_unstable();
    }
    for end in 1..words.len() {
        let (word, mut at) = (words[end], end);
        while at > 0 && words[at - 1] > word {
            words[at] = words[at - 1];
            at -= 1;
        }
        words[at] = word;
    }
}

/// Gives a digit of some rows, or of all.
type Read = Box<dyn Fn(Option<&[u32]>) -> Vec<u64>>;

fn read<T: ArrowNativeType>(values: ScalarBuffer<T>, digit: impl Fn(T) -> u64 + 'static) -> Read {
    Box::new(move |rows| match rows {
        Some(rows) => (rows.iter().map(|row| digit(values[*row as usize]))).collect(),
        None => values.iter().map(|value| digit(*value)).collect(),
    })
}

enum Source {
    /// What is left to compare of a digit is `(digit - base) & mask`.
    Number { read: Read, base: u64, mask: u64 },
    /// The bytes from an offset on.
    Text(BinaryViewArray, usize),
}

impl From<Read> for Source {
    fn from(read: Read) -> Self {
        let (base, mask) = (0, u64::MAX);
        Self::Number { read, base, mask }
    }
}

struct Digit {
    source: Source,
    /// Rows whose digit means nothing. An earlier digit has set them apart.
    nulls: Option<NullBuffer>,
    descending: bool,
}

/// The parts of the keys that have not been compared yet.
struct Digits {
    left: VecDeque<Digit>,
    rows: usize,
}

impl Digits {
    fn new(columns: &[SortColumn], rows: usize) -> Result<Self> {
        let left = VecDeque::new();
        let mut digits = Self { left, rows };
        for column in columns {
            digits.push_column(&column.values, column.options.unwrap_or_default())?;
        }
        Ok(digits)
    }

    fn push_column(&mut self, array: &ArrayRef, options: SortOptions) -> Result<()> {
        use DataType as T;
        let mut like = |to: &DataType| self.push_column(&cast(array, to)?, options);
        let signed = |value: i64| value as u64 ^ SIGN;
        let sources: Vec<Source> = match array.data_type() {
            T::Null => return Ok(()),
            T::Dictionary(_, values) => return like(values),
            T::Boolean | T::Int8 | T::Int16 | T::UInt8 | T::UInt16 => return like(&T::Int32),
            T::Utf8 | T::LargeUtf8 => return like(&T::Utf8View),
            T::Binary | T::LargeBinary => return like(&T::BinaryView),
            T::Utf8View => vec![Source::Text(
                array.as_string_view().clone().to_binary_view(),
                0,
            )],
            T::BinaryView => vec![Source::Text(array.as_binary_view().clone(), 0)],
            T::UInt32 => vec![read::<u32>(native(array), u64::from).into()],
            T::UInt64 => vec![read::<u64>(native(array), |value| value).into()],
            T::Int32 | T::Date32 | T::Time32(_) | T::Decimal32(..) => {
                vec![read(native(array), move |it: i32| signed(it.into())).into()]
            }
            T::Int64 | T::Timestamp(..) | T::Time64(_) | T::Duration(_) | T::Decimal64(..) => {
                vec![read(native(array), signed).into()]
            }
            T::Float32 => {
                let digit = move |it: i32| signed((it ^ ((it >> 31) & i32::MAX)).into());
                vec![read(native(array), digit).into()]
            }
            T::Float64 => {
                let digit = move |it: i64| signed(it ^ ((it >> 63) & i64::MAX));
                vec![read(native(array), digit).into()]
            }
            T::Decimal128(..) => {
                let values = native::<i128>(array);
                match values.iter().all(|it| i128::from(*it as i64) == *it) {
                    true => vec![read(values, move |it| signed(it as i64)).into()],
                    false => vec![
                        read(values.clone(), move |it| signed((it >> 64) as i64)).into(),
                        read(values, |it| it as u64).into(),
                    ],
                }
            }
            other => {
                let field = SortField::new_with_options(other.clone(), options);
                let rows =
                    RowConverter::new(vec![field])?.convert_columns(std::slice::from_ref(array))?;
                let bytes = BinaryViewArray::from_iter_values(rows.iter());
                self.push(Source::Text(bytes, 0), None, false);
                return Ok(());
            }
        };
        let nulls = array.nulls().filter(|it| it.null_count() > 0);
        if let Some(valid) = nulls.cloned() {
            let read: Read = Box::new(move |rows| {
                each_row(rows, valid.len(), |row| u64::from(valid.is_valid(row)))
            });
            self.push(read.into(), None, !options.nulls_first);
        }
        for source in sources {
            self.push(source, nulls.cloned(), options.descending);
        }
        Ok(())
    }

    fn push(&mut self, source: Source, nulls: Option<NullBuffer>, descending: bool) {
        self.left.push_back(Digit {
            source,
            nulls,
            descending,
        });
    }

    /// The next `width` bits of the keys of `rows`, which must be among those of the last call.
    fn next_words(&mut self, rows: Option<&[u32]>, width: u32) -> Vec<u64> {
        let (mut words, mut room) = (Vec::new(), width);
        while room > 0
            && let Some(mut digit) = self.left.pop_front()
        {
            let (read, base, mask) = match &mut digit.source {
                Source::Number { read, base, mask } => (read, base, mask),
                Source::Text(text, offset) => {
                    for source in text_digits(text, *offset, rows).into_iter().rev() {
                        self.left.push_front(Digit {
                            source,
                            nulls: digit.nulls.clone(),
                            descending: digit.descending,
                        });
                    }
                    continue;
                }
            };
            let mut values = read(rows);
            if let Some(nulls) = &digit.nulls {
                fill_nulls(&mut values, nulls, rows);
            }
            let flip = if digit.descending { u64::MAX } else { 0 };
            let (mut min, mut max) = (u64::MAX, 0);
            for value in &mut values {
                *value = (*value ^ flip).wrapping_sub(*base) & *mask;
                (min, max) = (min.min(*value), max.max(*value));
            }
            let needed = bits(max.saturating_sub(min));
            let (taken, rest) = (needed.min(room), needed.saturating_sub(room));
            if taken > 0 && room == width {
                values.iter_mut().for_each(|it| *it = (*it - min) >> rest);
                words = values;
            } else if taken > 0 {
                for (word, value) in words.iter_mut().zip(values) {
                    *word = *word << taken | (value - min) >> rest;
                }
            }
            room -= taken;
            if rest > 0 {
                (*base, *mask) = (base.wrapping_add(min), (1 << rest) - 1);
                self.left.push_front(digit);
            }
        }
        words.resize(rows.map_or(self.rows, <[u32]>::len), 0);
        words
    }
}

#[inline]
fn each_row<T>(rows: Option<&[u32]>, all: usize, value: impl Fn(usize) -> T) -> Vec<T> {
    match rows {
        Some(rows) => rows.iter().map(|row| value(*row as usize)).collect(),
        None => (0..all).map(value).collect(),
    }
}

/// Gives all NULLs the digit of some other row, so that they tie and take no bits.
fn fill_nulls(values: &mut [u64], nulls: &NullBuffer, rows: Option<&[u32]>) {
    let valid = each_row(rows, nulls.len(), |row| nulls.is_valid(row));
    let filler = valid.iter().position(|it| *it).map_or(0, |at| values[at]);
    for (value, valid) in values.iter_mut().zip(valid) {
        *value = if valid { *value } else { filler };
    }
}

/// The next digit of `text`, and what is left after it. Text is padded with zeros, so its length comes last.
fn text_digits(text: &BinaryViewArray, offset: usize, rows: Option<&[u32]>) -> Vec<Source> {
    let (text, length) = (text.clone(), |view: u128| u64::from(view as u32));
    let views = text.views();
    let longest = match rows {
        Some(rows) => rows.iter().map(|row| length(views[*row as usize])).max(),
        None => views.iter().map(|view| length(*view)).max(),
    };
    let left = (longest.unwrap_or(0) as usize).saturating_sub(offset);
    let lengths = read(views.clone(), length).into();
    if left == 0 {
        return vec![lengths];
    }
    // Text has few bits of information in each byte, and a rank leaves room for further keys.
    if offset == 0
        && left > 4
        && let Some(ranks) = text_ranks(&text, rows)
    {
        return vec![read::<u32>(ranks.into(), u64::from).into()];
    }
    if offset >= PREFIX_BYTES {
        let mut sorted = each_row(rows, text.len(), |row| (text.value(row), row));
        sorted.sort_unstable_by_key(|(value, _)| *value);
        let mut ranks = vec![0; text.len()];
        for (rank, run) in sorted.chunk_by(|a, b| a.0 == b.0).enumerate() {
            run.iter().for_each(|(_, row)| ranks[*row] = rank as u32);
        }
        return vec![read::<u32>(ranks.into(), u64::from).into()];
    }
    let rest = match left > 8 {
        true => Source::Text(text.clone(), offset + 8),
        false => lengths,
    };
    let padding = 8 * 8_usize.saturating_sub(left);
    let read: Read = Box::new(move |rows| {
        each_row(rows, text.len(), |row| {
            eight_bytes(&text, row, offset) >> padding
        })
    });
    vec![read.into(), rest]
}

/// The bytes of a value from `offset` on, padded with zeros, as a number that orders as they do.
#[inline]
pub(crate) fn eight_bytes(text: &BinaryViewArray, row: usize, offset: usize) -> u64 {
    let view = text.views()[row];
    if view as u32 <= MAX_INLINE_VIEW_LEN {
        let bytes = view.checked_shr(32 + 8 * offset as u32).unwrap_or(0);
        return (bytes as u64).swap_bytes();
    }
    // The last eight bytes hold what a shorter rest has.
    let value = text.value(row);
    let start = offset.min(value.len() - 8);
    let word = (value[start..].first_chunk()).map_or(0, |it| u64::from_be_bytes(*it));
    word.checked_shl(8 * (offset - start) as u32).unwrap_or(0)
}
