//! Takes a Parquet writer's output without keeping a second copy of the column chunks in it.

use std::collections::VecDeque;
use std::io::{self, Write};

use bytes::Bytes;

/// Each part is a write of its own, so fewer bytes are copied after all.
const LEAST_PART_BYTES: usize = 32 << 10;

/// The bytes of a file as parts. Where they are [known](Self::announce) already, those stand in for what is written.
#[derive(Default)]
pub(super) struct Splicer {
    parts: Vec<Bytes>,
    /// What has been written since the last part.
    open: Vec<u8>,
    position: usize,
    /// The bytes to come, each after its offset in the file.
    announced: VecDeque<(usize, Bytes)>,
}

impl Splicer {
    /// Says that `bytes` will be written at `offset`, which lies after all that were announced before.
    pub fn announce(&mut self, offset: usize, bytes: &Bytes) {
        if bytes.len() >= LEAST_PART_BYTES {
            self.announced.push_back((offset, bytes.clone()));
        }
    }

    /// The parts since the last call.
    pub fn take(&mut self) -> Vec<Bytes> {
        self.end_part();
        std::mem::take(&mut self.parts)
    }

    fn end_part(&mut self) {
        if !self.open.is_empty() {
            self.parts.push(std::mem::take(&mut self.open).into());
        }
    }
}

impl Write for Splicer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (start, known) = self
            .announced
            .front()
            .cloned()
            .unwrap_or((usize::MAX, Bytes::new()));
        let end = if self.position < start {
            start
        } else {
            start + known.len()
        };
        let bytes = &bytes[..bytes.len().min(end - self.position)];
        if self.position < start {
            self.open.extend_from_slice(bytes);
        } else {
            debug_assert!(known[self.position - start..].starts_with(bytes));
            if self.position + bytes.len() == end {
                self.end_part();
                self.parts.push(known);
                self.announced.pop_front();
            }
        }
        self.position += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_are_what_was_written_and_share_the_known_bytes() {
        let file = Bytes::from_iter((0..200_000).map(|at| (at % 251) as u8));
        for size in [7, 8192, 200_000] {
            let (mut splicer, mut parts) = (Splicer::default(), Vec::new());
            for range in [4..40_000, 40_000..40_001, 50_000..90_000, 90_000..150_000] {
                splicer.announce(range.start, &file.slice(range));
            }
            for bytes in file.chunks(size) {
                splicer.write_all(bytes).unwrap();
                parts.extend(splicer.take());
            }
            assert_eq!(parts.concat(), file);
            assert!(
                parts
                    .iter()
                    .any(|part| std::ptr::eq(&part[..], &file[50_000..90_000]))
            );
        }
    }
}
