//! `DELTA_BINARY_PACKED`: all the values of a page, or a few of them.

use bytes::Bytes;
use datafusion::parquet::errors::Result;

use super::bits::{bits, unpack, varint};
use super::damaged;

fn zigzag(bytes: &[u8], at: &mut usize) -> Result<u64> {
    varint(bytes, at).map(|value| value >> 1 ^ (value & 1).wrapping_neg())
}

/// The miniblocks of a page, which hold the steps from its first value to the others.
struct Miniblocks<'a> {
    bytes: &'a [u8],
    at: usize,
    first: u64,
    per_block: usize,
    /// The steps in a miniblock, and in all that are left.
    length: usize,
    left: usize,
    /// The current block's least step, and the widths of its miniblocks that are left.
    least: u64,
    widths: &'a [u8],
}

/// Some steps, each packed as what it has above `least`.
struct Miniblock<'a> {
    least: u64,
    width: usize,
    packed: &'a [u8],
    length: usize,
}

impl<'a> Miniblocks<'a> {
    /// For a page of `count` values, which is at least one.
    fn new(bytes: &'a [u8], count: usize) -> Result<Self> {
        let mut at = 0;
        let (block, per_block) = (varint(bytes, &mut at)?, varint(bytes, &mut at)?);
        let (total, first) = (varint(bytes, &mut at)?, zigzag(bytes, &mut at)?);
        let length = block.checked_div(per_block).unwrap_or(0) as usize;
        if total != count as u64 || length == 0 || !length.is_multiple_of(32) {
            return Err(damaged());
        }
        Ok(Self {
            bytes,
            at,
            first,
            per_block: per_block as usize,
            length: length.min(count),
            left: count - 1,
            least: 0,
            widths: &[],
        })
    }

    #[inline(always)]
    fn next(&mut self) -> Result<Miniblock<'a>> {
        if self.widths.is_empty() {
            self.least = zigzag(self.bytes, &mut self.at)?;
            let widths = self.bytes[self.at..].get(..self.per_block);
            self.widths = widths.ok_or_else(damaged)?;
            self.at += self.per_block;
        }
        let (width, length) = (usize::from(self.widths[0]), self.length.min(self.left));
        let (packed, size) = (&self.bytes[self.at..], (length * width).div_ceil(8));
        // DuckDB gives 33 bits to the deltas of unsigned 32-bit integers, whose sums still wrap rightly.
        if width > 64 || size > packed.len() || length == 0 {
            return Err(damaged());
        }
        (self.widths, self.at) = (&self.widths[1..], self.at + size);
        self.left -= length;
        Ok(Miniblock {
            least: self.least,
            width,
            packed,
            length,
        })
    }
}

impl Miniblock<'_> {
    /// For a width above 32.
    #[inline(always)]
    fn wide(&self, index: usize) -> u64 {
        let high = bits(self.packed, index * self.width + 32, self.width - 32);
        u64::from(high) << 32 | u64::from(bits(self.packed, index * self.width, 32))
    }
}

/// `count` integers of `N` bytes, in the plain encoding.
pub(super) fn decode<const N: usize>(bytes: &[u8], count: usize) -> Result<Bytes> {
    if count == 0 {
        return Ok(Bytes::new());
    }
    let mut miniblocks = Miniblocks::new(bytes, count)?;
    let (mut plain, mut deltas) = (vec![0; count * N], vec![0; miniblocks.length]);
    let (first, mut rest) = plain.as_chunks_mut::<N>().0.split_at_mut(1);
    let mut last = miniblocks.first;
    store(last, &mut first[0]);
    while !rest.is_empty() {
        let own = miniblocks.next()?;
        let (least, length) = (own.least, own.length);
        let (values, deltas) = (&mut rest[..length], &mut deltas[..length]);
        if own.width == 0 {
            for value in values {
                last = last.wrapping_add(least);
                store(last, value);
            }
        } else if own.width <= 32 {
            unpack(own.packed, own.width, 0, deltas);
            for index in 0..length {
                last = last.wrapping_add(least.wrapping_add(deltas[index].into()));
                store(last, &mut values[index]);
            }
        } else {
            for (index, value) in values.iter_mut().enumerate() {
                last = last.wrapping_add(least.wrapping_add(own.wide(index)));
                store(last, value);
            }
        }
        rest = &mut rest[length..];
    }
    Ok(plain.into())
}

/// Like [`decode`], but only the values at the ascending `positions`, which count from `base`. The steps
/// between them are summed several at a time, and those after the last are not read.
pub(super) fn pick<const N: usize>(
    bytes: &[u8],
    count: usize,
    positions: &[u32],
    base: u32,
) -> Result<Bytes> {
    if count == 0 {
        return Ok(Bytes::new());
    }
    let mut miniblocks = Miniblocks::new(bytes, count)?;
    let (mut plain, mut deltas) = (vec![[0; N]; positions.len()], vec![0; miniblocks.length]);
    let mut own = Miniblock {
        least: 0,
        width: 0,
        packed: &[],
        length: 0,
    };
    // The value at `reached`, and how many of the miniblock's steps lead up to it.
    let (mut value, mut reached, mut taken) = (miniblocks.first, 0, 0);
    for (position, to) in positions.iter().zip(&mut plain) {
        let position = (position - base) as usize;
        while reached < position {
            if taken == own.length {
                (own, taken) = (miniblocks.next()?, 0);
                if (1..=32).contains(&own.width) {
                    unpack(own.packed, own.width, 0, &mut deltas[..own.length]);
                }
            }
            let steps = (own.length - taken).min(position - reached);
            let range = taken..taken + steps;
            let above = if own.width == 0 {
                0
            } else if own.width <= 24 && steps <= 256 {
                // Their sum fits 32 bits, of which a vector holds twice as many.
                deltas[range].iter().sum::<u32>().into()
            } else if own.width <= 32 {
                deltas[range].iter().copied().map(u64::from).sum()
            } else {
                range.fold(0, |sum, index| own.wide(index).wrapping_add(sum))
            };
            value = (own.least.wrapping_mul(steps as u64)).wrapping_add(value.wrapping_add(above));
            (reached, taken) = (reached + steps, taken + steps);
        }
        store(value, to);
    }
    Ok(plain.into_flattened().into())
}

/// The low bytes of `value`.
#[inline(always)]
fn store<const N: usize>(value: u64, to: &mut [u8; N]) {
    if let Some(low) = value.to_le_bytes().first_chunk() {
        *to = *low;
    }
}
