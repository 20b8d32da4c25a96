//! MD5 of many short values at once, which dbt's surrogate keys spend their time in.
//!
//! Each step of one hash waits for the step before. A loop over many hashes has no such wait, and
//! the compiler turns it into vector instructions. Surrogate keys then take under three quarters of
//! DuckDB's time, where a hash for each row took more than DuckDB.

use md5::{Digest, Md5};

const LANES: usize = 32;

/// A value with more blocks is hashed alone, since all lanes wait for the longest.
const MOST_BLOCKS: usize = 4;

type Lanes = [u32; LANES];

const START: [u32; 4] = [0x6745_2301, 0xefcd_ab89, 0x98ba_dcfe, 0x1032_5476];

/// Calls `emit` with the digest of each of `count` values, in order.
pub(super) fn digests<'a>(
    count: usize,
    value: impl Fn(usize) -> &'a [u8],
    mut emit: impl FnMut([u8; 16]),
) {
    // RFC 1321 defines the constants so. None is near enough to a whole number for rounding to matter.
    let sines =
        std::array::from_fn(|step| (((step + 1) as f64).sin().abs() * 4_294_967_296.0) as u32);
    // The value is followed by a byte 0x80 and eight of length.
    let blocks = |value: &[u8]| (value.len() + 9).div_ceil(64);
    let mut words = [[0; LANES]; 16];
    for first in (0..count).step_by(LANES) {
        let used = LANES.min(count - first);
        let (mut values, mut counts, mut rounds) = ([&[][..]; LANES], [0; LANES], 0);
        for lane in 0..used {
            values[lane] = value(first + lane);
            counts[lane] = blocks(values[lane]);
            if counts[lane] <= MOST_BLOCKS {
                rounds = rounds.max(counts[lane]);
            }
        }
        let mut states = [START.map(|word| [word; LANES]); MOST_BLOCKS + 1];
        for block in 0..rounds {
            let mut padded = [[0_u8; 64]; LANES];
            for ((bytes, value), count) in padded.iter_mut().zip(values).zip(counts) {
                if let Some(rest) = value.get(block * 64..) {
                    let length = rest.len().min(64);
                    bytes[..length].copy_from_slice(&rest[..length]);
                    bytes[length..]
                        .iter_mut()
                        .take(1)
                        .for_each(|end| *end = 0x80);
                }
                if block + 1 == count {
                    bytes[56..].copy_from_slice(&(value.len() as u64 * 8).to_le_bytes());
                }
            }
            for (lane, bytes) in padded.iter().enumerate() {
                for (word, bytes) in words.iter_mut().zip(bytes.as_chunks().0) {
                    word[lane] = u32::from_le_bytes(*bytes);
                }
            }
            states[block + 1] = states[block];
            compress(&mut states[block + 1], &words, &sines);
        }
        for lane in 0..used {
            emit(match states.get(counts[lane]) {
                Some(state) => {
                    let words = state.iter().rev().map(|word| u128::from(word[lane]));
                    words.fold(0, |all, word| all << 32 | word).to_le_bytes()
                }
                None => Md5::digest(values[lane]).into(),
            });
        }
    }
}

#[inline(never)]
fn compress(state: &mut [Lanes; 4], words: &[Lanes; 16], sines: &[u32; 64]) {
    let before = *state;
    let [a, b, c, d] = state;
    // A round is 16 steps with one way to mix, in which `$word` gives the word for a step.
    macro_rules! round {
        ($round:literal, $mix:expr, $word:expr, $shifts:expr) => {
            for step in ($round * 16..($round + 1) * 16).step_by(4) {
                let input = |at: usize| (&words[$word(step + at) % 16], sines[step + at]);
                let inputs = [input(0), input(1), input(2), input(3)];
                for lane in 0..LANES {
                    let next = |at: usize, a: u32, b: u32, c: u32, d: u32| {
                        let sum = a
                            .wrapping_add(inputs[at].0[lane])
                            .wrapping_add(inputs[at].1);
                        let mixed: u32 = $mix(b, c, d);
                        b.wrapping_add(sum.wrapping_add(mixed).rotate_left($shifts[at]))
                    };
                    a[lane] = next(0, a[lane], b[lane], c[lane], d[lane]);
                    d[lane] = next(1, d[lane], a[lane], b[lane], c[lane]);
                    c[lane] = next(2, c[lane], d[lane], a[lane], b[lane]);
                    b[lane] = next(3, b[lane], c[lane], d[lane], a[lane]);
                }
            }
        };
    }
    round!(
        0,
        |b: u32, c: u32, d: u32| d ^ (b & (c ^ d)),
        |step| step,
        [7, 12, 17, 22]
    );
    round!(
        1,
        |b: u32, c: u32, d: u32| c ^ (d & (b ^ c)),
        |step| 5 * step + 1,
        [5, 9, 14, 20]
    );
    round!(
        2,
        |b: u32, c: u32, d: u32| b ^ c ^ d,
        |step| 3 * step + 5,
        [4, 11, 16, 23]
    );
    round!(
        3,
        |b: u32, c: u32, d: u32| c ^ (b | !d),
        |step| 7 * step,
        [6, 10, 15, 21]
    );
    for (word, before) in state
        .as_flattened_mut()
        .iter_mut()
        .zip(before.as_flattened())
    {
        *word = word.wrapping_add(*before);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_one_at_a_time_at_every_length() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes = |length| {
            std::iter::repeat_with(|| random.u8(..))
                .take(length)
                .collect()
        };
        let mut values: Vec<Vec<u8>> = (0..333).map(bytes).collect();
        for _ in 0..2 {
            let mut found = Vec::new();
            digests(values.len(), |at| &values[at], |digest| found.push(digest));
            let wanted: Vec<[u8; 16]> = values.iter().map(|it| Md5::digest(it).into()).collect();
            assert_eq!(found, wanted);
            random.shuffle(&mut values);
        }
    }
}
