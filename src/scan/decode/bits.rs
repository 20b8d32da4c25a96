//! Parquet's bit-packing: runs of levels or dictionary codes.

use std::ops::Range;

use bytes::Bytes;
use datafusion::arrow::array::BooleanBufferBuilder;
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::parquet::errors::Result;

use super::damaged;

/// A run of up to so many values is written as a block of this size, which takes no branch on its length.
pub(super) const SHORT_RUN: usize = 24;

/// The eight bytes from `at`, with zeros for any past the end.
#[inline(always)]
pub(super) fn word(bytes: &[u8], at: usize) -> u64 {
    #[cold]
    fn padded(rest: &[u8]) -> u64 {
        (rest.iter().rev()).fold(0, |word, byte| word << 8 | u64::from(*byte))
    }
    let rest = bytes.get(at..).unwrap_or_default();
    match rest.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => padded(rest),
    }
}

/// The `width` bits from the bit `at`, for a width up to 32.
#[inline(always)]
pub(super) fn bits(bytes: &[u8], at: usize, width: usize) -> u32 {
    (word(bytes, at / 8) >> (at % 8) & ((1 << width) - 1)) as u32
}

#[inline(always)]
pub(super) fn varint(bytes: &[u8], at: &mut usize) -> Result<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.get(*at).ok_or_else(damaged)?;
        *at += 1;
        value |= u64::from(byte & 0x7f) << shift;
        if *byte < 0x80 {
            return Ok(value);
        }
    }
    Err(damaged())
}

/// `bytes` has eight to spare after the groups. With a constant width, each value is a load and a shift.
fn unpack_groups<const WIDTH: usize>(bytes: &[u8], groups: &mut [[u32; 8]]) {
    for (index, group) in groups.iter_mut().enumerate() {
        let packed = &bytes[index * WIDTH..][..WIDTH + 8];
        for (index, value) in group.iter_mut().enumerate() {
            *value = match WIDTH {
                ..=8 => (word(packed, 0) >> (index * WIDTH) & ((1 << WIDTH) - 1)) as u32,
                _ => bits(packed, index * WIDTH, WIDTH),
            };
        }
    }
}

/// Fills `values` with those from the position `first` on, each of `width` bits and at most 32.
pub(super) fn unpack(bytes: &[u8], width: usize, first: usize, values: &mut [u32]) {
    if width == 0 {
        return values.fill(0);
    }
    let one_by_one = |first: usize, values: &mut [u32]| {
        for (position, value) in (first..).zip(values) {
            *value = bits(bytes, position * width, width);
        }
    };
    let (head, rest) = values.split_at_mut((first.wrapping_neg() % 8).min(values.len()));
    one_by_one(first, head);
    let first = first + head.len();
    let packed = bytes.get(first / 8 * width..).unwrap_or_default();
    let mut count = rest.len() / 8;
    if count * width + 8 > packed.len() {
        count = packed.len().saturating_sub(8) / width;
    }
    let (groups, tail) = rest.split_at_mut(count * 8);
    macro_rules! by_width {
        ($($width:literal)*) => {
            match width {
                $($width => unpack_groups::<$width>(packed, groups.as_chunks_mut().0),)*
                _ => one_by_one(first, groups),
            }
        };
    }
    by_width!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24);
    one_by_one(first + count * 8, tail);
}

/// The hybrid of run-length encoding and bit-packing, with its runs listed so that any value can be found.
pub(super) struct Hybrid {
    bytes: Bytes,
    width: usize,
    runs: Vec<Run>,
}

struct Run {
    positions: Range<u32>,
    is_packed: bool,
    /// Where the packed values start, or else the one that repeats.
    data: u32,
}

impl Hybrid {
    /// Fails unless `bytes` hold `count` values.
    pub fn new(bytes: Bytes, width: usize, count: u32) -> Result<Self> {
        if width > 32 {
            return Err(damaged());
        }
        let (mut runs, mut at, mut start, page) = (Vec::new(), 0, 0, &bytes[..]);
        let value_bytes = width.div_ceil(8);
        while start < count {
            let header = varint(page, &mut at)?;
            let (is_packed, left) = (header & 1 == 1, u64::from(count - start));
            // Some writers cut the last run short after its last value.
            let (length, size, data) = if is_packed {
                let length = (header >> 1).saturating_mul(8).min(left);
                (length, (width * length as usize).div_ceil(8), at as u32)
            } else {
                let value = bits(page, at * 8, value_bytes * 8);
                ((header >> 1).min(left), value_bytes, value)
            };
            let positions = start..start + length as u32;
            (at, start) = (at + size, positions.end);
            runs.push(Run {
                positions,
                is_packed,
                data,
            });
        }
        if at > page.len() {
            return Err(damaged());
        }
        Ok(Self { bytes, width, runs })
    }

    fn runs_from(&self, position: u32) -> &[Run] {
        &self.runs[(self.runs).partition_point(|run| run.positions.end <= position)..]
    }

    /// Adds the values at `positions` to `values`.
    pub fn read(&self, mut positions: Range<u32>, values: &mut Vec<u32>) {
        let start = values.len();
        let count = positions.len();
        values.resize(start + count + SHORT_RUN, 0);
        let (mut rest, bytes) = (&mut values[start..], &self.bytes[..]);
        for run in self.runs_from(positions.start) {
            if positions.start == positions.end {
                break;
            }
            let end = run.positions.end.min(positions.end);
            let length = (end - positions.start) as usize;
            match rest.first_chunk_mut() {
                _ if run.is_packed => {
                    let first = (positions.start - run.positions.start) as usize;
                    unpack(
                        &bytes[run.data as usize..],
                        self.width,
                        first,
                        &mut rest[..length],
                    );
                }
                Some(block) if length <= SHORT_RUN => *block = [run.data; SHORT_RUN],
                _ => rest[..length].fill(run.data),
            }
            (rest, positions.start) = (&mut rest[length..], end);
        }
        values.truncate(start + count);
    }

    /// Adds the values at `positions`, which ascend and count from `base`, to `values`.
    pub fn gather(&self, positions: &[u32], base: u32, values: &mut Vec<u32>) {
        let (Some(&first), Some(&last)) = (positions.first(), positions.last()) else {
            return;
        };
        if (last - first) as usize / 6 < positions.len() {
            let mut all = Vec::new();
            self.read(first - base..last - base + 1, &mut all);
            return values.extend(positions.iter().map(|at| all[(at - first) as usize]));
        }
        let (runs, bytes, mut current) = (self.runs_from(first - base), &self.bytes[..], 0);
        values.extend(positions.iter().map(|position| {
            let position = position - base;
            while runs[current].positions.end <= position {
                current += 1;
            }
            let run = &runs[current];
            if !run.is_packed {
                return run.data;
            }
            let offset = (position - run.positions.start) as usize * self.width;
            bits(bytes, run.data as usize * 8 + offset, self.width)
        }));
    }

    /// Values of one bit as a bitmap, or `None` if they are runs of ones.
    pub fn bitmap(&self) -> Result<Option<BooleanBuffer>> {
        if self.runs.iter().all(|run| !run.is_packed && run.data == 1) {
            return Ok(None);
        }
        let count = self.runs.last().map_or(0, |run| run.positions.end);
        let mut bitmap = BooleanBufferBuilder::new(count as usize);
        for run in &self.runs {
            let length = run.positions.len();
            match (run.is_packed, run.data as usize) {
                (true, at) => bitmap.append_packed_range(0..length, &self.bytes[at..]),
                (false, value @ ..=1) => bitmap.append_n(length, value == 1),
                (false, _) => return Err(damaged()),
            }
        }
        Ok(Some(bitmap.finish()))
    }
}
