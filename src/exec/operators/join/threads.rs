//! Shares the work of a large build among the cores, whose partitions are all waiting for it.

use std::ops::Range;
use std::thread;

use parking_lot::Mutex;

/// Fewer rows are done before a thread has started.
const ROWS_PER_THREAD: usize = if cfg!(test) { 64 } else { 50_000 };
/// The rows that a thread takes at a time, whose hashes and slots stay in its cache.
const CHUNK_ROWS: usize = if cfg!(test) { 50 } else { 2048 };

#[derive(Clone, Copy)]
pub(super) struct Threads(pub usize);

impl Threads {
    /// As many of them as are worth starting for `rows`.
    pub fn for_rows(self, rows: usize) -> Self {
        Self(self.0.min(rows / ROWS_PER_THREAD).max(1))
    }

    /// These are scoped threads and not tasks, so that `work` can borrow.
    pub fn for_each<T>(self, items: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
        let items = Mutex::new(items);
        self.run(&|| std::iter::from_fn(|| items.lock().next()).for_each(&work));
    }

    /// Calls `work` with each chunk of `values` and its positions.
    pub fn for_chunks(self, values: &mut [u32], work: &(dyn Fn(Range<usize>, &mut [u32]) + Sync)) {
        let chunks = values.chunks_mut(CHUNK_ROWS).zip((0..).step_by(CHUNK_ROWS));
        self.for_each(chunks, |(chunk, start)| {
            work(start..start + chunk.len(), chunk)
        });
    }

    fn run(self, work: &(dyn Fn() + Sync)) {
        thread::scope(|scope| {
            for _ in 1..self.0 {
                // If the system has no thread to give, this one does the work.
                _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }
}
