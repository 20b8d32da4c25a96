//! Parses the chunks of text files on several threads, and gives their rows in the files' order.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_plan::metrics::{Count, Time};
use tokio::runtime::Handle;

use super::chunk::{Chunk, ChunkEnd, Fault, Parsed, Position, Progress};
use super::input::{Input, TextFile};
use super::scan::TextFormat;
use crate::error::{Error, Result};

/// The wanted columns of some rows, and the number of those rows.
pub(super) type Batch = (Vec<ArrayRef>, usize);

/// Parses the wanted columns from any part of one file.
pub(super) trait ChunkParser: Send + Sync {
    /// Where a record probably starts, after the start of `bytes` and near their end.
    fn split_point(&self, bytes: &[u8]) -> Option<usize>;

    /// A batch of up to `most` records, and their length. `text` starts with a record, and may end
    /// within one unless it `is_last`. `expected` is a guess at the number of rows.
    fn parse(
        &self,
        text: &str,
        is_last: bool,
        most: usize,
        expected: usize,
    ) -> Result<(Batch, usize), Fault>;
}

#[derive(Debug, Clone)]
pub(super) struct Settings {
    pub chunk_bytes: usize,
    /// How many chunks are parsed at a time.
    pub threads: usize,
    pub batch_rows: usize,
    /// The usual length of a record.
    pub record_bytes: usize,
    pub longest_record: usize,
    pub time: Time,
    pub bytes_scanned: Count,
}

impl Settings {
    fn parse(&self, parser: &dyn ChunkParser, chunk: &Chunk) -> Outcome {
        let _timer = self.time.timer();
        chunk.parse(|text, is_last| {
            let (mut batches, mut done) = (Vec::new(), 0);
            loop {
                let rows = (text.len() - done) / self.record_bytes;
                let expected = (rows + rows / 8 + 1).min(self.batch_rows);
                let parsed = parser.parse(&text[done..], is_last, self.batch_rows, expected);
                let (batch, length) = parsed.map_err(|fault| Fault {
                    offset: done + fault.offset,
                    ..fault
                })?;
                let is_full = batch.1 == self.batch_rows;
                batches.extend((batch.1 > 0).then_some(batch));
                done += length;
                if !is_full {
                    break;
                }
            }
            Ok((batches, Some(done)))
        })
    }
}

type Outcome = Result<Parsed<Vec<Batch>>, Fault>;

/// A chunk that is being parsed on the assumption that it starts with a record.
struct Task {
    file: usize,
    /// Where the file's records start, if this is its first chunk.
    start: Option<Position>,
    parser: Arc<dyn ChunkParser>,
    bytes: usize,
    work: SpawnedTask<(Chunk, Option<Outcome>)>,
}

/// Reads `files` in turn. It blocks, so keep it off async threads.
pub(super) struct ParallelReader<'a> {
    format: &'a dyn TextFormat,
    columns: &'a [usize],
    files: &'a [&'a TextFile],
    settings: Arc<Settings>,
    account: MemoryReservation,
    /// How many files have been opened, and the last of them until it ends.
    opened: usize,
    open: Option<(Input<'a>, Arc<dyn ChunkParser>)>,
    /// A failure to read waits its turn too, so that the first fault in the files is the one reported.
    tasks: VecDeque<Result<Task>>,
    progress: Option<Progress<'a>>,
}

impl<'a> ParallelReader<'a> {
    pub fn new(
        format: &'a dyn TextFormat,
        columns: &'a [usize],
        files: &'a [&'a TextFile],
        settings: Settings,
        account: MemoryReservation,
    ) -> Self {
        Self {
            format,
            columns,
            files,
            settings: Arc::new(settings),
            account,
            opened: 0,
            open: None,
            tasks: VecDeque::new(),
            progress: None,
        }
    }

    /// The next batches, with the position of their file.
    pub fn next(&mut self) -> Result<Option<(usize, Vec<Batch>)>> {
        while self.tasks.len() <= self.settings.threads
            && !matches!(self.tasks.back(), Some(Err(_)))
            && let Some(task) = self.start_task().transpose()
        {
            self.tasks.push_back(task);
        }
        // The rows take about as much again as their text.
        let waiting: usize = self.tasks.iter().flatten().map(|task| task.bytes).sum();
        let unfinished = self.progress.as_ref().map_or(0, |it| it.unfinished.len());
        self.account.resize(2 * (waiting + unfinished));
        let Some(task) = self.tasks.pop_front().transpose()? else {
            return Ok(None);
        };
        let runtime = Handle::try_current().map_err(Error::internal)?;
        let (chunk, outcome) = (runtime.block_on(task.work.join())).map_err(Error::internal)?;
        let (file, longest) = (self.files[task.file], self.settings.longest_record);
        let progress = match (task.start, &mut self.progress) {
            (None, Some(progress)) => progress,
            (start, slot) => slot.insert(Progress::new(file, start.unwrap_or_default(), longest)),
        };
        let outcome = outcome.filter(|_| progress.unfinished.is_empty());
        let Some(chunk) = progress.join(chunk)? else {
            return Ok(Some((task.file, Vec::new())));
        };
        let outcome = outcome.unwrap_or_else(|| self.settings.parse(&*task.parser, &chunk));
        Ok(Some((task.file, progress.advance(&chunk, outcome)?)))
    }

    fn start_task(&mut self) -> Result<Option<Task>> {
        let mut start = None;
        let (mut input, parser) = loop {
            if let Some(open) = self.open.take() {
                break open;
            }
            let Some(file) = self.files.get(self.opened) else {
                return Ok(None);
            };
            self.opened += 1;
            file.count_as_read();
            let mut input = file.open(self.settings.chunk_bytes)?;
            let parser = self.format.open(&mut input, self.columns)?;
            input.skip_unwanted()?;
            start = Some(input.start);
            self.open = parser.map(|parser| (input, parser));
        };
        let chunk = input.next_chunk(self.settings.chunk_bytes, |it| parser.split_point(it))?;
        if chunk.end != ChunkEnd::File {
            self.open = Some((input, Arc::clone(&parser)));
        }
        let (bytes, settings) = (chunk.bytes.len(), Arc::clone(&self.settings));
        settings.bytes_scanned.add(bytes);
        Ok(Some(Task {
            file: self.opened - 1,
            start,
            parser: Arc::clone(&parser),
            bytes,
            work: SpawnedTask::spawn_blocking(move || {
                let is_whole = chunk.end != ChunkEnd::Anywhere;
                let outcome = is_whole.then(|| settings.parse(&*parser, &chunk));
                (chunk, outcome)
            }),
        }))
    }
}
