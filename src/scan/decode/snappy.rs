//! Decompresses Snappy, which is a fifth to a third of a scan's time.
//!
//! Parquet's pages compress to short literals and short copies, mostly in turn. The `snap` crate
//! branches on each, and waits for a table to find the next. Taking them in pairs, as blocks of a fixed
//! size, is 1.4 to 1.8 times as fast, which saves such a scan 10 to 20%. Whatever does not fit a pair
//! is taken one tag at a time.

use std::hint::select_unpredictable;
use std::ops::Range;

use bytes::Bytes;
use datafusion::parquet::errors::Result;

use super::bits::{varint, word};
use super::damaged;

/// The longest literal or copy in a pair.
const BLOCK: usize = 32;
/// What a pair may look at of the input: a tag and the longest literal that it can announce, then a word.
const WINDOW: usize = 72;
/// Three bytes give at most 64.
const MOST_EXPANSION: usize = 22;

/// By a copy's tag: the mask for the offset in the next bytes, the offset's bits in the tag, and the
/// length. For any other tag the offset comes out as zero.
const COPIES: [(u16, u16, u8); 256] = {
    let (mut copies, mut tag) = ([(0, 0, 1); 256], 0);
    while tag < 256 {
        match tag & 3 {
            1 => copies[tag] = (0xff, (tag as u16 >> 5) << 8, 4 + (tag as u8 >> 2 & 7)),
            2 => copies[tag] = (0xffff, 0, 1 + (tag as u8 >> 2)),
            _ => {}
        }
        tag += 1;
    }
    copies
};

/// The offset and length of the copy whose tag is the lowest of `bytes`.
#[inline(always)]
fn copy(bytes: usize) -> (usize, usize) {
    let (mask, high, length) = COPIES[bytes & 0xff];
    (
        usize::from((bytes >> 8) as u16 & mask | high),
        usize::from(length),
    )
}

#[inline(always)]
fn get<const N: usize>(bytes: &[u8], at: usize) -> Option<&[u8; N]> {
    bytes.get(at..at + N)?.first_chunk()
}

#[inline(always)]
fn put<const N: usize>(bytes: &mut [u8], at: usize, block: [u8; N]) -> Option<()> {
    *bytes.get_mut(at..at + N)?.first_chunk_mut()? = block;
    Some(())
}

pub(super) fn decompress(input: &Bytes) -> Result<Bytes> {
    if input.is_empty() {
        return Ok(Bytes::new());
    }
    let (mut read, mut written) = (0, 0);
    let size = varint(input, &mut read)?;
    if size > (input.len() * MOST_EXPANSION).min(i32::MAX as usize) as u64 {
        return Err(damaged());
    }
    // A page that does not compress, as packed codes seldom do, is one literal.
    if let Some(literal) = literal(input, read)
        && (literal.len() as u64, literal.end) == (size, input.len())
    {
        return Ok(input.slice(literal));
    }
    let (input, mut output) = (&input[..], vec![0; size as usize]);
    while read < input.len() {
        (read, written) = pairs(input, &mut output, read, written).ok_or_else(damaged)?;
        (read, written) = single(input, &mut output, read, written).ok_or_else(damaged)?;
    }
    match (read, written) == (input.len(), output.len()) {
        true => Ok(output.into()),
        false => Err(damaged()),
    }
}

/// Takes a copy after an optional literal for as long as it can, and gives the new positions, at
/// which another tag starts. Blocks are written whole, and later ones overwrite their excess.
#[inline(never)]
fn pairs(
    input: &[u8],
    output: &mut [u8],
    mut read: usize,
    mut written: usize,
) -> Option<(usize, usize)> {
    let (Some(last_read), Some(last_written)) = (
        input.len().checked_sub(WINDOW),
        output.len().checked_sub(3 * BLOCK),
    ) else {
        return Some((read, written));
    };
    let mut tag = usize::from(*input.get(read)?);
    while read <= last_read && written <= last_written {
        let window = get::<WINDOW>(input, read)?;
        let is_literal = tag & 3 == 0;
        let skipped = select_unpredictable(is_literal, (tag >> 2 & 63) + 2, 0);
        if skipped > BLOCK + 1 {
            break;
        }
        put::<BLOCK>(output, written, *get(window, 1)?)?;
        written += skipped - usize::from(is_literal);
        read += skipped;

        let bytes = u32::from_le_bytes(*get(window, skipped)?) as usize;
        let (offset, length) = copy(bytes);
        if length > BLOCK || length > offset || offset > written {
            break;
        }
        let block = *get::<BLOCK>(output, written - offset)?;
        put(output, written, block)?;
        written += length;
        read += (bytes & 3) + 1;
        tag = select_unpredictable(bytes & 1 == 1, bytes >> 16 & 0xff, bytes >> 24);
    }
    Some((read, written))
}

/// Where the bytes lie that the tag at `read` announces, if it is a literal's.
#[inline(always)]
fn literal(input: &[u8], read: usize) -> Option<Range<usize>> {
    let tag = usize::from(*input.get(read).filter(|tag| *tag & 3 == 0)?) >> 2;
    let count = tag.saturating_sub(59);
    let length = match count {
        0 => tag,
        _ => (word(input, read + 1) & ((1 << (8 * count)) - 1)) as usize,
    };
    Some(read + 1 + count..read + 2 + count + length)
}

/// Takes one literal or copy of any kind, and gives the new positions.
#[inline]
fn single(input: &[u8], output: &mut [u8], read: usize, written: usize) -> Option<(usize, usize)> {
    let (tag, after) = (usize::from(*input.get(read)?), word(input, read + 1));
    let low_bytes = |count: usize| (after & ((1 << (8 * count)) - 1)) as usize;
    let ((offset, length), read) = match tag & 3 {
        0 => {
            let literal = literal(input, read)?;
            let (read, end) = (literal.end, written + literal.len());
            (output.get_mut(written..end)?).copy_from_slice(input.get(literal)?);
            return Some((read, end));
        }
        3 => ((low_bytes(4), 1 + (tag >> 2)), read + 5),
        kind => (copy(low_bytes(2) << 8 | tag), read + 1 + kind),
    };
    let (from, end) = (written.checked_sub(offset)?, written + length);
    if offset == 0 || end > output.len() {
        return None;
    }
    // A copy that overlaps its source repeats it.
    let mut done = 0;
    if end + 8 <= output.len() {
        // Each step doubles what is known of a short pattern.
        while done < length && offset + done < 8 {
            let known = *get::<8>(output, from)?;
            put(output, written + done, known)?;
            done = 2 * done + offset;
        }
        let distance = offset + done;
        if distance == 8 && written + done + 64 <= output.len() {
            // A run of equal numbers. Reading back each word would wait for its store.
            let known = *get::<8>(output, from)?;
            let words = output[written + done..].first_chunk_mut::<64>()?;
            for word in words.as_chunks_mut::<8>().0 {
                *word = known;
            }
            return Some((read, end));
        }
        while done < length {
            let known = *get::<8>(output, written + done - distance)?;
            put(output, written + done, known)?;
            done += 8;
        }
    }
    (done..length).for_each(|at| output[written + at] = output[from + at]);
    Some((read, end))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Stretches of new bytes, and of earlier ones from near and far.
    fn random_bytes(rng: &mut Rng) -> Vec<u8> {
        let (size, longest) = (rng.usize(..3000), [3, 12, 90, 400][rng.usize(..4)]);
        let mut bytes = vec![rng.u8(..)];
        while bytes.len() < size {
            let farthest = [9, 40, usize::MAX][rng.usize(..3)].min(bytes.len());
            let (offset, is_new) = (rng.usize(1..=farthest), rng.bool());
            for _ in 0..rng.usize(1..=longest) {
                bytes.push(if is_new {
                    rng.u8(..)
                } else {
                    bytes[bytes.len() - offset]
                });
            }
        }
        bytes
    }

    #[test]
    fn whole_and_damaged_input_give_what_the_crate_gives() {
        for seed in 0..500 {
            let rng = &mut Rng::with_seed(seed);
            let bytes = random_bytes(rng);
            let whole = snap::raw::Encoder::new().compress_vec(&bytes).unwrap();
            assert_eq!(
                decompress(&whole.clone().into()).unwrap(),
                bytes,
                "seed {seed}"
            );
            for _ in 0..8 {
                let (mut packed, at) = (whole.clone(), rng.usize(2..whole.len()));
                match rng.u8(..8) {
                    0 => packed.truncate(at),
                    _ => packed[at] = rng.u8(..),
                }
                let expected = snap::raw::Decoder::new().decompress_vec(&packed).ok();
                let found = decompress(&packed.into()).ok();
                assert_eq!(found.map(Vec::from), expected, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_copy_may_have_an_offset_of_four_bytes() {
        let packed = [7, 1 << 2, b'a', b'b', 4 << 2 | 3, 2, 0, 0, 0];
        assert_eq!(decompress(&packed.to_vec().into()).unwrap(), "abababa");
    }
}
