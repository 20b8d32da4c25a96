//! Gathers the index entries of data files in memory, and stores them as a segment.

use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::concat;
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use parking_lot::Mutex;

use super::upload::upload;
use crate::error::Result;
use crate::exec::memory::Budget;
use crate::scan::IndexedKey;
use crate::scan::key_index::{Shape, is_repetitive, looks_scattered};
use crate::table::{FileSizes, Layout, Staged, WriteHints};
use crate::write::cluster::Rows;

/// Entries are radix-partitioned by their first byte as they come.
const PARTITIONS: usize = 256;
const ENTRY_BYTES: usize = size_of::<u128>();
/// Entries take up to this part of the memory limit. Then they are stored, and later merged with the rest.
const LIMIT_SHARE: usize = 6;

/// The entries of some neighbouring rows, by partition.
struct Slab {
    entries: Vec<u128>,
    /// Where each partition starts, and then where the last one ends.
    starts: [u32; PARTITIONS + 1],
}

impl Slab {
    /// A counting sort.
    fn new(batches: &[Vec<u128>]) -> Self {
        let partition = |entry: &u128| (entry >> 120) as usize;
        let mut starts = [0; PARTITIONS + 1];
        (batches.iter().flatten()).for_each(|entry| starts[partition(entry) + 1] += 1);
        (0..PARTITIONS).for_each(|at| starts[at + 1] += starts[at]);
        let (mut entries, mut next) = (vec![0; starts[PARTITIONS] as usize], starts);
        batches.iter().flatten().for_each(|entry| {
            entries[next[partition(entry)] as usize] = *entry;
            next[partition(entry)] += 1;
        });
        Self { entries, starts }
    }
}

/// The entries of one data file so far.
#[derive(Default)]
pub(in crate::write) struct FileEntries {
    slabs: Vec<Slab>,
    rows: u64,
}

impl FileEntries {
    /// Adds the file's next rows.
    pub fn extend(&mut self, key: &IndexedKey, batches: &[RecordBatch]) -> Result<()> {
        let mut entries = Vec::new();
        for rows in batches {
            entries.push(key.entries(&key.parts_of(rows)?, self.rows as u32)?);
            self.rows += rows.num_rows() as u64;
        }
        self.slabs.push(Slab::new(&entries));
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.rows as usize * ENTRY_BYTES + self.slabs.len() * size_of::<Slab>()
    }
}

/// Whole files, each after its id.
struct Held {
    files: Vec<(u64, FileEntries)>,
    rows: u64,
    account: MemoryReservation,
}

impl Held {
    fn new(budget: &Budget) -> Self {
        Self {
            files: Vec::new(),
            rows: 0,
            account: budget.account("index entries"),
        }
    }

    /// The entries of one part, with their rows numbered on end.
    fn part(&self, part: usize, parts: usize) -> Vec<u128> {
        let [from, to] = [part, part + 1].map(|part| part * PARTITIONS / parts);
        let mean = self.rows as usize / parts;
        let (mut all, mut first) = (Vec::with_capacity(mean + mean / 16), 0);
        for (_, file) in &self.files {
            for Slab { entries, starts } in &file.slabs {
                let own = &entries[starts[from] as usize..starts[to] as usize];
                all.extend(own.iter().map(|entry| entry + first));
            }
            first += u128::from(file.rows);
        }
        all
    }
}

/// Takes the entries of one key from all the files of a write, and gives its segments to the staged change.
pub(crate) struct Indexer {
    state: Arc<SessionState>,
    staged: Arc<Staged>,
    pub key: IndexedKey,
    /// If it is not known that the key needs an index, the rows under which it does not.
    least_rows: Option<u64>,
    guess: OnceLock<bool>,
    budget: Budget,
    held: Mutex<Held>,
}

impl Indexer {
    pub(super) fn new(
        state: &Arc<SessionState>,
        staged: &Arc<Staged>,
        key: &IndexedKey,
        least_rows: Option<u64>,
    ) -> Self {
        let budget = Budget::new(state.runtime_env());
        Self {
            state: state.clone(),
            staged: staged.clone(),
            key: key.clone(),
            least_rows,
            guess: OnceLock::new(),
            held: Mutex::new(Held::new(&budget)),
            budget,
        }
    }

    /// One for each of the layout's keys.
    pub fn all(
        state: &Arc<SessionState>,
        staged: &Arc<Staged>,
        layout: &Layout,
        hints: WriteHints,
    ) -> Arc<[Self]> {
        let new = |key: &IndexedKey| {
            let least_rows = key.least_rows(layout.sizes.page_rows);
            Self::new(
                state,
                staged,
                key,
                hints.guesses_indexes.then_some(least_rows),
            )
        };
        layout.indexed_keys.iter().map(new).collect()
    }

    /// Whether entries are worth gathering in a write that starts with `rows`. A wrong guess costs only time.
    pub(in crate::write) fn wants(&self, rows: &[RecordBatch]) -> Result<bool> {
        if let Some(guess) = self
            .guess
            .get()
            .or(self.least_rows.is_none().then_some(&true))
        {
            return Ok(*guess);
        }
        let batches: Vec<_> = rows.iter().map(|it| self.key.parts_of(it)).try_collect()?;
        let part = |at: usize| concat(&batches.iter().map(|it| it[at].as_ref()).collect_vec());
        let parts: Vec<ArrayRef> = (0..self.key.columns().len()).map(part).try_collect()?;
        let guess = looks_scattered(&parts)? && !is_repetitive(&parts)?;
        Ok(*self.guess.get_or_init(|| guess))
    }

    /// How many entries it may hold.
    pub(super) fn most_rows(&self) -> usize {
        self.budget.limit() / LIMIT_SHARE / ENTRY_BYTES
    }

    /// Whether the entries of a file of `rows` fit in memory. Another tool's may be of any size.
    pub(super) fn takes(&self, rows: u64, sizes: FileSizes) -> bool {
        let most = self.most_rows().max(sizes.file_rows);
        (1..=most.min(i32::MAX as usize) as u64).contains(&rows)
    }

    /// Adds the stored file `id`, which has these `keys`.
    pub(super) fn read(self: Arc<Self>, id: u64, mut keys: Rows) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let (mut file, account) =
                (FileEntries::default(), self.budget.account("index entries"));
            while let Some(rows) = keys.try_next().await? {
                file.extend(&self.key, &[rows])?;
                account.resize(file.bytes());
            }
            drop(account);
            self.add(id, file).await
        })
    }

    /// Adds all the entries of the data file `id`.
    pub(in crate::write) async fn add(&self, id: u64, file: FileEntries) -> Result<()> {
        // A segment numbers its rows in 32 bits.
        if !(1..=i32::MAX as u64).contains(&file.rows) {
            return Ok(());
        }
        let full = {
            let (mut held, bytes) = (self.held.lock(), file.bytes());
            let fits = self.budget.try_keep(&held.account, bytes);
            if !fits {
                held.account.grow(bytes);
            }
            held.rows += file.rows;
            held.files.push((id, file));
            let has_room = fits
                && held.account.size() <= self.budget.limit() / LIMIT_SHARE
                && held.rows <= i32::MAX as u64;
            (!has_room).then(|| std::mem::replace(&mut *held, Held::new(&self.budget)))
        };
        match full {
            Some(full) => self.store(full).await,
            None => Ok(()),
        }
    }

    /// Stores what is left.
    pub(in crate::write) async fn finish(&self) -> Result<()> {
        let held = std::mem::replace(&mut *self.held.lock(), Held::new(&self.budget));
        match held.rows >= self.least_rows.unwrap_or(1) {
            true => self.store(held).await,
            false => Ok(()),
        }
    }

    async fn store(&self, held: Held) -> Result<()> {
        let shape = Shape::new(&self.key, held.rows, PARTITIONS);
        let files = held.files.iter().map(|(id, file)| (*id, file.rows as u32));
        let (files, held) = (files.collect(), Arc::new(held));
        let part = move |part| -> BoxFuture<'static, _> {
            let held = held.clone();
            Box::pin(async move { Some(held.part(part, shape.parts)) })
        };
        if let Some(segment) = upload(&self.state, &self.staged, shape, files, &part).await? {
            self.staged.add_segment(self.key.signature(), segment)?;
        }
        Ok(())
    }
}
