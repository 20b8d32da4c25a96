//! Copies the wanted values of pages into Arrow arrays.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{
    ArrayData, ArrayRef, LargeStringArray, MAX_INLINE_VIEW_LEN, StringViewArray, UInt32Array,
    make_array,
};
use datafusion::arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::parquet::basic::Type as PhysicalType;
use datafusion::parquet::errors::{ParquetError, Result};
use datafusion::parquet::schema::types::ColumnDescriptor;

use super::bits::{Hybrid, SHORT_RUN};
use super::{Decoded, damaged};

/// Text up to this length is copied as a block of this size, which needs no call.
const BLOCK_BYTES: usize = 48;

/// How a value is stored, and how Arrow holds it.
#[derive(Debug, Clone, Copy)]
pub(super) enum Layout {
    Fixed32,
    Fixed64,
    Decimal32,
    Decimal64,
    /// Big-endian, in so many bytes.
    DecimalBytes(usize),
    Text,
}

impl Layout {
    pub fn of(stored: &ColumnDescriptor, decoded: &DataType) -> Option<Self> {
        use DataType::*;
        Some(match (stored.physical_type(), decoded) {
            (PhysicalType::INT32, Int32 | UInt32 | Date32 | Time32(_))
            | (PhysicalType::FLOAT, Float32) => Self::Fixed32,
            (PhysicalType::INT64, Int64 | UInt64 | Timestamp(..) | Time64(_))
            | (PhysicalType::DOUBLE, Float64) => Self::Fixed64,
            (PhysicalType::INT32, Decimal128(..)) => Self::Decimal32,
            (PhysicalType::INT64, Decimal128(..)) => Self::Decimal64,
            (PhysicalType::FIXED_LEN_BYTE_ARRAY, Decimal128(..)) => match stored.type_length() {
                width @ 1..=16 => Self::DecimalBytes(width as usize),
                _ => return None,
            },
            (PhysicalType::BYTE_ARRAY, Utf8View) => Self::Text,
            _ => return None,
        })
    }

    pub fn stored_width(self) -> Option<usize> {
        match self {
            Self::Fixed32 | Self::Decimal32 => Some(4),
            Self::Fixed64 | Self::Decimal64 => Some(8),
            Self::DecimalBytes(width) => Some(width),
            Self::Text => None,
        }
    }
}

/// Ascending positions in a page.
pub(super) enum Positions<'a> {
    Range(Range<u32>),
    /// With the number to take off each.
    List(&'a [u32], u32),
}

impl Positions<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Range(run) => run.len(),
            Self::List(positions, _) => positions.len(),
        }
    }
}

/// The values of a page.
pub(super) enum Values {
    Codes(Hybrid),
    Fixed(Bytes),
    /// Not decoded yet, with the bytes of a value and their number.
    Deltas(Bytes, usize, usize),
    /// With where each value's length starts, and then where the last value ends.
    Text(Bytes, Vec<u32>),
}

impl Values {
    /// Fails unless `bytes` hold `count` values in the plain encoding.
    pub fn plain(bytes: Bytes, layout: Layout, count: u32) -> Result<Self> {
        let (width, count) = (layout.stored_width(), count as usize);
        if count * width.unwrap_or(4) > bytes.len() {
            return Err(damaged());
        }
        if width.is_some() {
            return Ok(Self::Fixed(bytes));
        }
        let (mut starts, mut at, page) = (vec![0; count + 1], 0, &bytes[..]);
        for next in &mut starts[1..] {
            let length = page.get(at..).and_then(<[u8]>::first_chunk);
            at += 4 + u32::from_le_bytes(*length.ok_or_else(damaged)?) as usize;
            *next = at as u32;
        }
        match at <= bytes.len() {
            true => Ok(Self::Text(bytes, starts)),
            false => Err(damaged()),
        }
    }
}

/// The values read so far, without gaps for NULLs.
pub(super) enum Builder {
    Codes(Vec<u32>),
    Fixed32(Vec<i32>),
    Fixed64(Vec<i64>),
    Decimal32(Vec<i128>),
    Decimal64(Vec<i128>),
    DecimalBytes(Vec<i128>, usize),
    /// With where each value starts, and then where the last ends.
    Text(Vec<u8>, Vec<i64>),
}

impl Builder {
    /// For up to `rows` of `values`, and of other pages that it [takes](Self::takes).
    pub fn new(values: &Values, layout: Layout, rows: usize) -> Self {
        // With room for what is written past the end.
        let rows = rows + SHORT_RUN;
        match (values, layout) {
            (Values::Codes(_), _) => Self::Codes(Vec::with_capacity(rows)),
            (_, Layout::Fixed32) => Self::Fixed32(Vec::with_capacity(rows)),
            (_, Layout::Fixed64) => Self::Fixed64(Vec::with_capacity(rows)),
            (_, Layout::Decimal32) => Self::Decimal32(Vec::with_capacity(rows)),
            (_, Layout::Decimal64) => Self::Decimal64(Vec::with_capacity(rows)),
            (_, Layout::DecimalBytes(width)) => Self::DecimalBytes(Vec::with_capacity(rows), width),
            (_, Layout::Text) => {
                let mut offsets = Vec::with_capacity(rows);
                offsets.push(0);
                Self::Text(Vec::new(), offsets)
            }
        }
    }

    pub fn takes(&self, values: &Values) -> bool {
        matches!(self, Self::Codes(_)) == matches!(values, Values::Codes(_))
    }

    pub fn extend(&mut self, values: &Values, wanted: Positions) {
        match (self, values) {
            (Self::Codes(codes), Values::Codes(page)) => match wanted {
                Positions::Range(run) => page.read(run, codes),
                Positions::List(positions, base) => page.gather(positions, base, codes),
            },
            (Self::Fixed32(to), Values::Fixed(page)) => copy(page, wanted, to, i32::from_le_bytes),
            (Self::Fixed64(to), Values::Fixed(page)) => copy(page, wanted, to, i64::from_le_bytes),
            (Self::Decimal32(to), Values::Fixed(page)) => {
                copy(page, wanted, to, |value| i32::from_le_bytes(value).into());
            }
            (Self::Decimal64(to), Values::Fixed(page)) => {
                copy(page, wanted, to, |value| i64::from_le_bytes(value).into());
            }
            (Self::DecimalBytes(to, 16), Values::Fixed(page)) => {
                copy(page, wanted, to, i128::from_be_bytes);
            }
            (Self::DecimalBytes(to, width), Values::Fixed(page)) => {
                let value = |at: u32| short_decimal(&page[at as usize * *width..], *width);
                match wanted {
                    Positions::Range(run) => to.extend(run.map(value)),
                    Positions::List(all, base) => to.extend(all.iter().map(|at| value(at - base))),
                }
            }
            (Self::Text(text, offsets), Values::Text(page, starts)) => match wanted {
                Positions::Range(run) => copy_text(page, starts, run, text, offsets),
                Positions::List(positions, base) => {
                    let positions = positions.iter().map(|position| position - base);
                    copy_text(page, starts, positions, text, offsets);
                }
            },
            _ => debug_assert!(false, "a page of another kind"),
        }
    }

    pub fn finish(
        self,
        nulls: Option<NullBuffer>,
        data_type: &DataType,
        dictionary_size: usize,
    ) -> Result<Decoded> {
        fn array<T: ArrowNativeType>(
            values: Vec<T>,
            nulls: Option<NullBuffer>,
            data_type: &DataType,
        ) -> Result<ArrayRef> {
            let values = pad_nulls(values, nulls.as_ref());
            let data = ArrayData::builder(data_type.clone()).len(values.len());
            let data = data.add_buffer(Buffer::from_vec(values)).nulls(nulls);
            Ok(make_array(data.build()?))
        }
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        Ok(Decoded::Values(match self {
            Self::Codes(codes) => {
                let size = dictionary_size as u32;
                // With no early exit, this is vectorized.
                if codes.iter().fold(false, |any, code| any | (*code >= size)) {
                    return Err(damaged());
                }
                let codes = pad_nulls(codes, nulls.as_ref());
                return Ok(Decoded::Codes(UInt32Array::try_new(codes.into(), nulls)?));
            }
            Self::Fixed32(values) => array(values, nulls, data_type)?,
            Self::Fixed64(values) => array(values, nulls, data_type)?,
            Self::Decimal32(values) | Self::Decimal64(values) | Self::DecimalBytes(values, _) => {
                array(values, nulls, data_type)?
            }
            Self::Text(text, offsets) => Arc::new(views(text, offsets, nulls)?),
        }))
    }
}

#[inline]
fn copy<const N: usize, T>(
    page: &[u8],
    wanted: Positions,
    to: &mut Vec<T>,
    read: impl Fn([u8; N]) -> T,
) {
    let (values, _) = page.as_chunks::<N>();
    match wanted {
        Positions::Range(run) => {
            let values = &values[run.start as usize..run.end as usize];
            to.extend(values.iter().map(|value| read(*value)));
        }
        Positions::List(positions, base) => {
            to.extend((positions.iter()).map(|at| read(values[(at - base) as usize])));
        }
    }
}

/// The big-endian number in the first `width` of `bytes`.
#[inline]
fn short_decimal(bytes: &[u8], width: usize) -> i128 {
    let block = bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; 16];
        padded[..width].copy_from_slice(&bytes[..width]);
        padded
    });
    i128::from_be_bytes(block) >> (128 - 8 * width)
}

/// Arrow checks views into the page one by one, which takes up to twice as long as this copy and one
/// check of it. The copy also keeps a few rows from holding on to their whole page.
fn copy_text(
    page: &[u8],
    starts: &[u32],
    positions: impl Iterator<Item = u32> + Clone,
    text: &mut Vec<u8>,
    offsets: &mut Vec<i64>,
) {
    let range = |at: u32| starts[at as usize] as usize + 4..starts[at as usize + 1] as usize;
    let mut end = text.len();
    let size: usize = positions.clone().map(|at| range(at).len()).sum();
    text.resize(end + size + BLOCK_BYTES, 0);
    let to = &mut text[..];
    offsets.extend(positions.map(|at| {
        let range = range(at);
        let length = range.end - range.start;
        match (
            page[range.start..].first_chunk::<BLOCK_BYTES>(),
            to[end..].first_chunk_mut(),
        ) {
            (Some(block), Some(to)) if length <= BLOCK_BYTES => *to = *block,
            _ => to[end..end + length].copy_from_slice(&page[range]),
        }
        end += length;
        end as i64
    }));
    text.truncate(end);
}

fn views(
    text: Vec<u8>,
    mut offsets: Vec<i64>,
    nulls: Option<NullBuffer>,
) -> Result<StringViewArray> {
    let is_inline =
        (offsets.windows(2)).all(|ends| ends[1] - ends[0] <= MAX_INLINE_VIEW_LEN.into());
    if let Some(nulls) = &nulls {
        let mut next = 0;
        let ends = nulls.iter().map(|is_valid| {
            next += usize::from(is_valid);
            offsets[next]
        });
        offsets = [0].into_iter().chain(ends).collect();
    }
    let text = LargeStringArray::try_new(OffsetBuffer::new(offsets.into()), text.into(), nulls)
        .map_err(|_| ParquetError::General("encountered non UTF-8 data".into()))?;
    let views = StringViewArray::from(&text);
    // Arrow's kernels are faster on views that have no buffer at all.
    Ok(if is_inline { views.gc() } else { views })
}

/// For each byte of a bitmap, how many of its bits are set below each one, and in all.
const RANKS: [[u8; 9]; 256] = {
    let (mut ranks, mut at) = ([[0; 9]; 256], 0);
    while at < 256 * 9 {
        ranks[at / 9][at % 9] = ((at / 9) & ((1 << (at % 9)) - 1)).count_ones() as u8;
        at += 1;
    }
    ranks
};

/// `values`, with a slot for each NULL. That repeats the next value, or is zero.
fn pad_nulls<T: Copy + Default>(mut values: Vec<T>, nulls: Option<&NullBuffer>) -> Vec<T> {
    let Some(nulls) = nulls else {
        return values;
    };
    values.extend([T::default(); 8]);
    let (bytes, mut rest) = (nulls.inner().sliced(), &values[..]);
    let mut padded = vec![T::default(); nulls.len().next_multiple_of(8)];
    for (to, byte) in padded
        .as_chunks_mut::<8>()
        .0
        .iter_mut()
        .zip(bytes.as_slice())
    {
        let (Some(from), ranks) = (rest.first_chunk::<8>(), &RANKS[usize::from(*byte)]) else {
            break;
        };
        for row in 0..8 {
            to[row] = from[usize::from(ranks[row] % 8)];
        }
        rest = &rest[usize::from(ranks[8])..];
    }
    padded.truncate(nulls.len());
    padded
}
