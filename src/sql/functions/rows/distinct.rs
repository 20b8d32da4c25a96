//! Finds the few distinct values of a batch, so that a costly function runs once for each.
//!
//! Text from a Parquet dictionary arrives as repeated views, which compare without their bytes.

use datafusion::arrow::array::UInt16Array;
use datafusion::arrow::buffer::NullBuffer;

/// Twice the distinct values that are worth finding.
const SLOTS: usize = 1024;

/// No view or integer has these bits.
const NULL: u128 = u128::MAX;

pub(super) struct Distinct {
    /// The first row of each value, in order.
    pub firsts: Vec<usize>,
    /// For each row, the position of its value in `firsts`.
    pub codes: UInt16Array,
}

impl Distinct {
    /// `None` as soon as too many of the `keys` differ.
    pub fn find(
        keys: impl ExactSizeIterator<Item = u128>,
        nulls: Option<&NullBuffer>,
    ) -> Option<Self> {
        let most = (keys.len() / 8).min(SLOTS / 2);
        if most < 8 {
            return None;
        }
        let mut slots = [u16::MAX; SLOTS];
        let (mut known, mut firsts) = (Vec::with_capacity(most), Vec::with_capacity(most));
        let mut codes = vec![0; keys.len()];
        for (row, (key, code)) in keys.zip(&mut codes).enumerate() {
            let is_null = nulls.is_some_and(|nulls| nulls.is_null(row));
            let key = if is_null { NULL } else { key };
            let folded = key as u64 ^ ((key >> 64) as u64).rotate_left(21);
            let mut slot = (folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize;
            *code = loop {
                let found = slots[slot % SLOTS];
                match known.get(usize::from(found)) {
                    Some(&other) if other == key => break found,
                    Some(_) => slot += 1,
                    None if known.len() == most => return None,
                    // With so few repeats by now, there are too many values.
                    None if known.len() == 128 && row < 134 => return None,
                    None => {
                        slots[slot % SLOTS] = known.len() as u16;
                        known.push(key);
                        firsts.push(row);
                    }
                }
            };
        }
        let codes = codes.into();
        Some(Self { firsts, codes })
    }
}
