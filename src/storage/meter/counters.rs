//! A meter as named counters, in which a task's figures reach the run that it was part of.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Meter;

const FILE_READ: &str = "accrete.file_read ";
const TASKS: &str = "accrete.tasks ";

impl Meter {
    fn totals(&self) -> [(&'static str, &AtomicU64); 4] {
        [
            ("accrete.requests", &self.requests),
            ("accrete.bytes_read", &self.bytes_read),
            ("accrete.bytes_written", &self.bytes_written),
            ("accrete.rows_written", &self.rows_written),
        ]
    }

    /// What it has counted, as one task of `executor`.
    pub(crate) fn counters(&self, executor: &str) -> Vec<(String, u64)> {
        let totals = self.totals();
        let totals = totals.map(|(name, total)| (name.to_owned(), total.load(Relaxed)));
        let files = self.files_read.lock().clone().into_iter();
        let once = files.map(|file| format!("{FILE_READ}{file}"));
        let once = once.chain([format!("{TASKS}{executor}")]);
        once.map(|name| (name, 1)).chain(totals).collect()
    }

    /// Adds one of another meter's [counters](Self::counters), and passes over any other name.
    pub(crate) fn count(&self, name: &str, value: u64) {
        if let Some(file) = name.strip_prefix(FILE_READ) {
            // Files that the run wrote itself are none of its inputs.
            if self.files_seen.lock().contains(file) {
                self.files_read.lock().insert(file.to_owned());
            }
        } else if let Some(executor) = name.strip_prefix(TASKS) {
            *self.tasks.lock().entry(executor.to_owned()).or_default() += value;
        } else if let Some((_, total)) = self.totals().iter().find(|(own, _)| *own == name) {
            total.fetch_add(value, Relaxed);
        }
    }
}
