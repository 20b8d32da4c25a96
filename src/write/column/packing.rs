//! Parquet's encodings of integers: the RLE and bit-packing hybrid, and `DELTA_BINARY_PACKED`.

use datafusion::arrow::buffer::NullBuffer;

const BLOCK: usize = 256;
const MINIBLOCKS: usize = 4;
const MINIBLOCK: usize = BLOCK / MINIBLOCKS;

fn varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

fn zigzag(value: i64, out: &mut Vec<u8>) {
    varint(((value << 1) ^ (value >> 63)) as u64, out);
}

fn bit_width(value: u64) -> u32 {
    u64::BITS - value.leading_zeros()
}

/// Appends the `width` low bits of each value, and then zeros up to a whole number of `group` values.
#[inline]
fn pack(values: impl ExactSizeIterator<Item = u64>, width: u32, group: usize, out: &mut Vec<u8>) {
    let start = out.len();
    let length = values.len().next_multiple_of(group) * width as usize / 8;
    out.resize(start + length + 8, 0);
    let (words, _) = out[start..].as_chunks_mut::<8>();
    let (mut word, mut bits, mut at) = (0, 0, 0);
    for value in values {
        word |= value << bits;
        bits += width;
        if bits >= 64 {
            words[at] = word.to_le_bytes();
            (at, bits) = (at + 1, bits - 64);
            word = value.unbounded_shr(width - bits);
        }
    }
    words[at] = word.to_le_bytes();
    out.truncate(start + length);
}

/// The definition levels of a flat column's page, after their length.
pub(super) fn levels(nulls: Option<&NullBuffer>, rows: usize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; 4]);
    match nulls {
        // Levels of one bit are packed just as Arrow's validity is.
        Some(nulls) if nulls.null_count() < rows => {
            let bytes = rows.div_ceil(8);
            varint((bytes as u64) << 1 | 1, out);
            let end = out.len() + bytes;
            let words = nulls.inner().bit_chunks();
            out.extend(words.iter_padded().flat_map(u64::to_le_bytes));
            out.truncate(end);
        }
        _ => {
            varint((rows as u64) << 1, out);
            out.push(u8::from(nulls.is_none()));
        }
    }
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// Positions in a dictionary of `entries`, after their width.
pub(super) fn codes(codes: &[u32], entries: usize, out: &mut Vec<u8>) {
    let width = bit_width(entries.saturating_sub(1) as u64).max(1);
    out.push(width as u8);
    let literals = |codes: &[u32], out: &mut Vec<u8>| {
        if !codes.is_empty() {
            varint((codes.len().div_ceil(8) as u64) << 1 | 1, out);
            pack(codes.iter().map(|&code| code.into()), width, 8, out);
        }
    };
    // Only the last literals may be padded, so a run starts after a whole number of groups.
    let (mut written, mut at) = (0, 0);
    while let Some(&first) = codes.get(at) {
        let is_worth_a_run = codes.get(at + 15) == Some(&first);
        let same = || codes[at..].iter().take_while(|&&it| it == first).count();
        match is_worth_a_run.then(same) {
            Some(run @ 16..) => {
                literals(&codes[written..at], out);
                varint((run as u64) << 1, out);
                out.extend(&first.to_le_bytes()[..width.div_ceil(8) as usize]);
                at += run;
                written = at;
            }
            _ => at += 8,
        }
    }
    literals(&codes[written..], out);
}

/// `values` as `DELTA_BINARY_PACKED`. `minus` wraps around at the width of the physical type.
pub(super) fn deltas<T: Copy + Into<i64>>(
    values: &[T],
    minus: impl Fn(T, T) -> T,
    out: &mut Vec<u8>,
) {
    for number in [BLOCK, MINIBLOCKS, values.len()] {
        varint(number as u64, out);
    }
    zigzag(values.first().map_or(0, |&first| first.into()), out);
    let mut block = [0; BLOCK];
    let later = values.get(1..).unwrap_or_default();
    for (after, before) in later.chunks(BLOCK).zip(values.chunks(BLOCK)) {
        let block = &mut block[..after.len()];
        for (delta, (&after, &before)) in block.iter_mut().zip(after.iter().zip(before)) {
            *delta = minus(after, before).into();
        }
        delta_block(block, out);
    }
}

fn delta_block(deltas: &[i64], out: &mut Vec<u8>) {
    let least = deltas.iter().copied().fold(i64::MAX, i64::min);
    zigzag(least, out);
    let widths = out.len();
    out.extend([0; MINIBLOCKS]);
    for (at, deltas) in deltas.chunks(MINIBLOCK).enumerate() {
        let above = deltas.iter().map(|it| it.wrapping_sub(least) as u64);
        let width = bit_width(above.clone().fold(0, |all, it| all | it));
        out[widths + at] = width as u8;
        if width > 0 {
            pack(above, width, MINIBLOCK, out);
        }
    }
}
