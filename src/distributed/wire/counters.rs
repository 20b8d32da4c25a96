//! A task's meter as named counters, which reach the driver among Ballista's metrics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::storage::Meter;

const FILE_READ: &str = "accrete.file_read ";
const TASKS: &str = "accrete.tasks ";

fn totals(meter: &Meter) -> [(&'static str, &AtomicU64); 4] {
    [
        ("accrete.requests", &meter.requests),
        ("accrete.bytes_read", &meter.bytes_read),
        ("accrete.bytes_written", &meter.bytes_written),
        ("accrete.rows_written", &meter.rows_written),
    ]
}

/// What `meter` has counted, as one task of `executor`.
pub(in crate::distributed) fn of_task(meter: &Meter, executor: &str) -> Vec<(String, u64)> {
    let totals = totals(meter).map(|(name, total)| (name.to_owned(), total.load(Relaxed)));
    let files = meter.files_read.lock().clone().into_iter();
    let once = files.map(|file| format!("{FILE_READ}{file}"));
    let once = once.chain([format!("{TASKS}{executor}")]);
    once.map(|name| (name, 1)).chain(totals).collect()
}

/// Adds one counter [of a task](of_task) to the run's `meter`. Any other name is ignored.
pub(in crate::distributed) fn add(meter: &Meter, name: &str, value: u64) {
    if let Some(file) = name.strip_prefix(FILE_READ) {
        // Files that the run wrote itself are not among its inputs.
        if meter.files_seen.lock().contains(file) {
            meter.files_read.lock().insert(file.to_owned());
        }
    } else if let Some(executor) = name.strip_prefix(TASKS) {
        *meter.tasks.lock().entry(executor.to_owned()).or_default() += value;
    } else if let Some((_, total)) = totals(meter).iter().find(|(own, _)| *own == name) {
        total.fetch_add(value, Relaxed);
    }
}
