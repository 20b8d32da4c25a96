//! The BLAKE3 hashes of many keys at once.
//!
//! The `blake3` crate vectorizes only within one long input, and hashing short keys one by one was a
//! fifth of a first build. Keys that fit one block are hashed side by side here, in under half the time.

/// The keys that are hashed together.
const LANES: usize = 64;
const BLOCK_BYTES: usize = 64;
const IV: [u32; 8] = [
    0x6A09_E667,
    0xBB67_AE85,
    0x3C6E_F372,
    0xA54F_F53A,
    0x510E_527F,
    0x9B05_688C,
    0x1F83_D9AB,
    0x5BE0_CD19,
];
/// `CHUNK_START`, `CHUNK_END` and `ROOT`.
const ONLY_BLOCK: u32 = 0b1011;

/// The first 128 bits of the hash of each of `rows` keys, whose bytes `write` appends to a vector.
pub(super) fn hash_keys(rows: usize, write: impl Fn(usize, &mut Vec<u8>)) -> Vec<u128> {
    let (mut hashes, mut key, mut long) = (Vec::with_capacity(rows), Vec::new(), Vec::new());
    let (mut blocks, mut lengths) = ([[0; LANES]; 16], [0; LANES]);
    for start in (0..rows).step_by(LANES) {
        let count = LANES.min(rows - start);
        for lane in 0..count {
            key.clear();
            write(start + lane, &mut key);
            if key.len() > BLOCK_BYTES {
                long.push((start + lane, blake3::hash(&key)));
                continue;
            }
            lengths[lane] = key.len() as u32;
            key.extend_from_slice(&[0; BLOCK_BYTES]);
            for (words, word) in blocks.iter_mut().zip(key[..BLOCK_BYTES].as_chunks().0) {
                words[lane] = u32::from_le_bytes(*word);
            }
        }
        let words = match long.len() < count {
            true => compress(&blocks, &lengths),
            false => [[0; LANES]; 4],
        };
        let join =
            |lane| (words.iter().rev()).fold(0, |high, it| high << 32 | u128::from(it[lane]));
        hashes.extend((0..count).map(join));
        for (row, hash) in long.drain(..) {
            hashes[row] = u128::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]));
        }
    }
    hashes
}

/// The loop's body has no loop or call of its own, so that the compiler vectorizes it.
#[inline(never)]
fn compress(blocks: &[[u32; LANES]; 16], lengths: &[u32; LANES]) -> [[u32; LANES]; 4] {
    let mut hashes = [[0; LANES]; 4];
    for lane in 0..LANES {
        let mut block = [0; 16];
        for at in 0..16 {
            block[at] = blocks[at][lane];
        }
        let ([a, b, c, d, e, f, g, h], length) = (IV, lengths[lane]);
        let mut state = [a, b, c, d, e, f, g, h, a, b, c, d, 0, 0, length, ONLY_BLOCK];
        round(&mut state, &mut block);
        round(&mut state, &mut block);
        round(&mut state, &mut block);
        round(&mut state, &mut block);
        round(&mut state, &mut block);
        round(&mut state, &mut block);
        round(&mut state, &mut block);
        for at in 0..4 {
            hashes[at][lane] = state[at] ^ state[at + 8];
        }
    }
    hashes
}

#[inline(always)]
fn round(state: &mut [u32; 16], block: &mut [u32; 16]) {
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p] = *block;
    mix(state, [0, 4, 8, 12], a, b);
    mix(state, [1, 5, 9, 13], c, d);
    mix(state, [2, 6, 10, 14], e, f);
    mix(state, [3, 7, 11, 15], g, h);
    mix(state, [0, 5, 10, 15], i, j);
    mix(state, [1, 6, 11, 12], k, l);
    mix(state, [2, 7, 8, 13], m, n);
    mix(state, [3, 4, 9, 14], o, p);
    *block = [c, g, d, k, h, a, e, n, b, l, m, f, j, o, p, i];
}

/// The specification's function G.
#[inline(always)]
fn mix(state: &mut [u32; 16], [a, b, c, d]: [usize; 4], x: u32, y: u32) {
    state[a] = state[a].wrapping_add(state[b]).wrapping_add(x);
    state[d] = (state[d] ^ state[a]).rotate_right(16);
    state[c] = state[c].wrapping_add(state[d]);
    state[b] = (state[b] ^ state[c]).rotate_right(12);
    state[a] = state[a].wrapping_add(state[b]).wrapping_add(y);
    state[d] = (state[d] ^ state[a]).rotate_right(8);
    state[c] = state[c].wrapping_add(state[d]);
    state[b] = (state[b] ^ state[c]).rotate_right(7);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_of_any_length_hash_as_the_crate_hashes_them() {
        let mut random = fastrand::Rng::with_seed(1);
        for (rows, lengths) in [(0, 0..1), (1, 0..1), (1000, 0..80), (130, 65..2000)] {
            let mut key =
                |_| Vec::from_iter((0..random.usize(lengths.clone())).map(|_| random.u8(..)));
            let keys = Vec::from_iter((0..rows).map(&mut key));
            let hashes = hash_keys(rows, |row, bytes| bytes.extend(&keys[row]));
            assert_eq!(hashes.len(), rows);
            for (key, hash) in keys.iter().zip(hashes) {
                assert_eq!(hash.to_le_bytes(), blake3::hash(key).as_bytes()[..16]);
            }
        }
    }
}
