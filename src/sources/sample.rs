//! Chooses the records of text files from which their types are inferred, and reads them.
//!
//! Nearly all chunks tell nothing new. That is checked on all cores, and only the others are observed, in order.

use std::sync::LazyLock;

use itertools::Itertools;

use super::chunk::{
    Chunk, ChunkEnd, Fault, LONGEST_RECORD, LineCounter, Parsed, Position, Progress,
};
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
pub(super) const FIRST_CHUNK_BYTES: usize = 64 << 10;
const CHUNK_BYTES: usize = 512 << 10;
/// More would wait for the one thread that reads.
const MAX_THREADS: usize = 16;

/// Infers types from the records of one file. Both methods give the length of the chunk's whole
/// records, or `None` if they stop early.
pub(super) trait Observer: Sync {
    fn split_point(&self, bytes: &[u8]) -> Option<usize>;

    /// Stops where the file's share is spent.
    fn observe(&mut self, chunk: SampledChunk<'_>) -> Result<Option<usize>, Fault>;

    /// Stops there too, and at any record that may change the types.
    fn check(&self, chunk: SampledChunk<'_>) -> Result<Option<usize>, Fault>;
}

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

impl Amount {
    fn minus(self, other: Self) -> Self {
        Self {
            rows: self.rows - other.rows,
            bytes: self.bytes - other.bytes,
        }
    }
}

static THREADS: LazyLock<usize> = LazyLock::new(|| {
    std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MAX_THREADS)
});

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

    /// Shows a file's share to `observer`.
    pub fn read(&mut self, mut input: Input<'_>, observer: &mut dyn Observer) -> Result<()> {
        let (file, mut left) = (input.file, self.share);
        let mut progress = Progress::new(file, input.start, LONGEST_RECORD);
        let (mut length, mut threads) = (FIRST_CHUNK_BYTES, 1);
        'file: loop {
            let mut chunks: Vec<Chunk> = Vec::new();
            while chunks.len() < threads && chunks.last().is_none_or(|it| it.end != ChunkEnd::File)
            {
                chunks.push(input.next_chunk(length, |bytes| observer.split_point(bytes))?);
            }
            let checked = check_all(&chunks, file, left, observer);
            for (chunk, checked) in chunks.into_iter().zip(checked) {
                let checked = checked.filter(|(_, spent)| {
                    progress.unfinished.is_empty() && spent.bytes < left.bytes
                });
                let Some(chunk) = progress.join(chunk)? else {
                    continue;
                };
                let parsed = match checked {
                    Some((parsed, spent)) => {
                        left = left.minus(spent);
                        Ok(parsed)
                    }
                    None => visit(&chunk, file, progress.position, &mut left, &mut |it| {
                        observer.observe(it)
                    }),
                };
                if !progress.advance(&chunk, parsed)? || chunk.end == ChunkEnd::File {
                    break 'file;
                }
            }
            // There is no telling how many bytes a given number of rows takes.
            if self.share.rows == u64::MAX {
                length = left.bytes.clamp(FIRST_CHUNK_BYTES, CHUNK_BYTES);
                threads = (left.bytes / length).clamp(1, *THREADS);
            }
        }
        let spent = self.share.minus(left);
        self.taken.rows += spent.rows;
        self.taken.bytes += spent.bytes;
        Ok(())
    }

    /// The mean length of the sampled records.
    pub fn record_bytes(&self) -> usize {
        (self.taken.bytes / (self.taken.rows as usize).max(1)).max(2)
    }
}

/// Hands a chunk that starts at `start` to a method of an observer, and tells whether that read it all.
fn visit(
    chunk: &Chunk,
    file: &TextFile,
    start: Position,
    left: &mut Amount,
    method: &mut dyn FnMut(SampledChunk<'_>) -> Result<Option<usize>, Fault>,
) -> Result<Parsed<bool>, Fault> {
    chunk.parse(|text, is_last| {
        let length = method(SampledChunk {
            text,
            is_last,
            file,
            lines: LineCounter::new(text.as_bytes(), start),
            left,
        })?;
        Ok((length.is_some(), length))
    })
}

/// For each chunk that tells nothing new if it starts with a record, its extent and what it spends.
fn check_all(
    chunks: &[Chunk],
    file: &TextFile,
    left: Amount,
    observer: &dyn Observer,
) -> Vec<Option<(Parsed<bool>, Amount)>> {
    let check = |chunk: &Chunk| {
        let (chunk, mut after) = (Some(chunk).filter(|it| it.end != ChunkEnd::Anywhere)?, left);
        let parsed = visit(chunk, file, Position::default(), &mut after, &mut |it| {
            observer.check(it)
        });
        Some((parsed.ok().filter(|it| it.value)?, left.minus(after)))
    };
    let [first, others @ ..] = chunks else {
        return Vec::new();
    };
    if others.is_empty() {
        return vec![None];
    }
    std::thread::scope(|scope| {
        let start = |chunk| std::thread::Builder::new().spawn_scoped(scope, move || check(chunk));
        let threads = others.iter().map(start).collect_vec();
        // What no thread could check is observed.
        let others = threads.into_iter().map(|thread| thread.ok()?.join().ok()?);
        std::iter::once(check(first)).chain(others).collect()
    })
}
