//! Live counters of one model's run.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Location;
use crate::error::Warning;
use crate::figures::Figures;

/// What a run has read and written so far. Poll it from another task to show progress.
#[derive(Debug, Default)]
pub struct Meter {
    pub(crate) requests: AtomicU64,
    pub(crate) bytes_read: AtomicU64,
    pub(crate) bytes_written: AtomicU64,
    pub(crate) rows_written: AtomicU64,
    rows_left_out: AtomicU64,
    batches_done: AtomicU64,
    batches_total: AtomicU64,
    pub(crate) files_seen: Mutex<HashSet<String>>,
    pub(crate) files_read: Mutex<HashSet<String>>,
    warnings: Mutex<Vec<Warning>>,
    pub(crate) tasks: Mutex<BTreeMap<String, u64>>,
}

impl Meter {
    /// Bytes fetched from storage: data, footers, deletion vectors and logs.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    /// Reads, writes and listings asked of storage. On a disk, ranges of one file that are asked for together count once.
    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    /// Bytes sent to storage.
    pub fn bytes_written(&self) -> u64 {
        self.bytes_written.load(Relaxed)
    }

    /// Rows encoded into data files, those moved by compaction included.
    pub fn rows_written(&self) -> u64 {
        self.rows_written.load(Relaxed)
    }

    /// Data files from which rows were read. A footer alone does not count.
    pub fn files_read(&self) -> u64 {
        self.files_read.lock().len() as u64
    }

    /// Data files in the model's inputs and in its own table.
    pub fn files_total(&self) -> u64 {
        self.files_seen.lock().len() as u64
    }

    /// What the run wants its user to know, each thing once.
    pub fn warnings(&self) -> Vec<Warning> {
        self.warnings.lock().clone()
    }

    /// How many batches of a microbatch model are computed, and how many the run has.
    pub fn batches(&self) -> (u64, u64) {
        let total = self.batches_total.load(Relaxed);
        (self.batches_done.load(Relaxed).min(total), total)
    }

    /// How many tasks each executor of a cluster has done for the run.
    pub fn cluster_tasks(&self) -> BTreeMap<String, u64> {
        self.tasks.lock().clone()
    }

    /// The row counts of `rows`, with the I/O so far.
    pub(crate) fn figures(&self, rows: Figures) -> Figures {
        Figures {
            files_total: self.files_total(),
            files_read: self.files_read(),
            bytes_read: self.bytes_read(),
            bytes_written: self.bytes_written(),
            ..rows
        }
    }

    /// Rows that a microbatch model gave outside their batch.
    pub(crate) fn rows_left_out(&self) -> u64 {
        self.rows_left_out.load(Relaxed)
    }

    pub(crate) fn left_out_rows(&self, rows: usize) {
        self.rows_left_out.fetch_add(rows as u64, Relaxed);
    }

    pub(crate) fn expect_batches(&self, count: usize) {
        self.batches_total.store(count as u64, Relaxed);
    }

    pub(crate) fn finished_batch(&self) {
        self.batches_done.fetch_add(1, Relaxed);
    }

    pub(crate) fn warn(&self, warning: impl Into<Warning>) {
        let warning = warning.into();
        let mut warnings = self.warnings.lock();
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    pub(crate) fn saw_file(&self, file: &Location) {
        self.files_seen.lock().insert(file.to_string());
    }

    pub(crate) fn read_file(&self, file: &Location) {
        self.saw_file(file);
        self.files_read.lock().insert(file.to_string());
    }

    pub(crate) fn has_read(&self, file: &Location) -> bool {
        self.files_read.lock().contains(&file.to_string())
    }

    pub(crate) fn wrote_rows(&self, rows: u64) {
        self.rows_written.fetch_add(rows, Relaxed);
    }

    pub(super) fn requested(&self) {
        self.requests.fetch_add(1, Relaxed);
    }

    pub(super) fn read_bytes(&self, bytes: u64) {
        self.bytes_read.fetch_add(bytes, Relaxed);
    }

    pub(super) fn wrote_bytes(&self, bytes: usize) {
        self.bytes_written.fetch_add(bytes as u64, Relaxed);
    }
}
