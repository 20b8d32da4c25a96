//! Chooses the records of text files from which their types are inferred, and reads them.

use itertools::Itertools;

use super::chunk::{ChunkEnd, Fault, LONGEST_RECORD, LineCounter, Progress};
use super::inference::FileLine;
use super::input::{Input, TextFile};
use super::listing::oldest;
use super::options::{Options, SampleSize};
use super::typing::SourceTyping;
use crate::error::Result;

/// The default sample: this many bytes, shared among this many of the first and the last files.
const SAMPLE_BYTES: usize = 8 << 20;
const SAMPLE_FILES: usize = 32;
const MIN_SAMPLE_BYTES: usize = 32 << 10;
pub(super) const CHUNK_BYTES: usize = 64 << 10;

pub(super) struct Sample {
    /// Each file's share.
    share: Amount,
    /// The columns shared by this many of the first sampled files are required in every file.
    pub defining_files: usize,
    /// Whether some files are not sampled at all.
    pub skips_files: bool,
    taken: Amount,
}

#[derive(Default, Clone, Copy)]
struct Amount {
    rows: u64,
    bytes: usize,
}

/// The sampling of one chunk.
pub(super) struct SampledChunk<'a> {
    pub text: &'a str,
    pub is_last: bool,
    file: &'a TextFile,
    lines: LineCounter<'a>,
    left: &'a mut Amount,
}

impl<'a> SampledChunk<'a> {
    /// The line of the record at `offset`.
    pub fn place(&mut self, offset: usize) -> FileLine<'a> {
        self.file.place(self.lines.line_at(offset))
    }

    /// Counts a record of this length, and says whether to go on.
    pub fn spend(&mut self, bytes: usize) -> bool {
        self.left.rows = self.left.rows.saturating_sub(1);
        self.left.bytes = self.left.bytes.saturating_sub(bytes + 1);
        self.left.rows > 0 && self.left.bytes > 0
    }
}

impl Sample {
    /// The files to sample, and how.
    pub fn plan<'a>(
        files: &'a [TextFile],
        options: &Options,
        typing: &SourceTyping,
    ) -> (Vec<&'a TextFile>, Self) {
        let (mut chosen, mut defining_files) = ((0..files.len()).collect_vec(), vec![0]);
        if !options.union_by_name
            && !matches!(options.sample_size, SampleSize::Everything)
            && files.len() > SAMPLE_FILES
        {
            chosen.drain(SAMPLE_FILES / 2..files.len() - SAMPLE_FILES / 2);
        }
        // Names need not sort by time, and it is the latest deliveries that bring new columns and values.
        if typing.is_remembered() {
            let time = |file: &usize| files[*file].source.modified;
            chosen.extend((0..files.len()).k_largest_by_key(SAMPLE_FILES / 2, time));
            defining_files.push(oldest(files.iter().map(|file| &file.source)));
            defining_files.dedup();
        }
        let chosen = defining_files.iter().copied().chain(chosen).unique();
        let chosen = chosen.filter_map(|file| files.get(file)).collect_vec();
        let (rows, bytes) = match options.sample_size {
            SampleSize::Default => (
                u64::MAX,
                (SAMPLE_BYTES / chosen.len().max(1)).max(MIN_SAMPLE_BYTES),
            ),
            SampleSize::Rows(rows) => (rows, usize::MAX),
            SampleSize::Everything => (u64::MAX, usize::MAX),
        };
        let sample = Self {
            share: Amount { rows, bytes },
            defining_files: defining_files.len(),
            skips_files: chosen.len() < files.len(),
            taken: Amount::default(),
        };
        (chosen, sample)
    }

    /// Hands the chunks of a file to `observe`, which gives the length of the whole records in
    /// each, or `None` once the file's share is spent.
    pub fn read(
        &mut self,
        mut input: Input<'_>,
        split_point: &dyn Fn(&[u8]) -> Option<usize>,
        observe: &mut dyn FnMut(SampledChunk<'_>) -> Result<Option<usize>, Fault>,
    ) -> Result<()> {
        let (file, mut left, mut goes_on) = (input.file, self.share, true);
        let mut progress = Progress::new(file, input.start, LONGEST_RECORD);
        while goes_on {
            let Some(chunk) = progress.join(input.next_chunk(CHUNK_BYTES, split_point)?)? else {
                continue;
            };
            let parsed = chunk.parse(|text, is_last| {
                let length = observe(SampledChunk {
                    text,
                    is_last,
                    file,
                    lines: LineCounter::new(text.as_bytes(), progress.position),
                    left: &mut left,
                })?;
                Ok((length.is_some(), length))
            });
            goes_on = progress.advance(&chunk, parsed)? && chunk.end != ChunkEnd::File;
        }
        self.taken.rows += self.share.rows - left.rows;
        self.taken.bytes += self.share.bytes - left.bytes;
        Ok(())
    }

    /// The mean length of the sampled records.
    pub fn record_bytes(&self) -> usize {
        (self.taken.bytes / (self.taken.rows as usize).max(1)).max(2)
    }
}
