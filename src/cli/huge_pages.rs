//! Uses transparent huge pages for the heap, but only once a command has run for a moment.
//!
//! Faulting the heap in 4 kB at a time takes a quarter of a merge. But a command with nothing to do
//! touches little memory in many places, and would lose time by clearing 2 MB for each.

use std::time::Duration;

/// About as long as a command takes to get to its data.
const DELAY: Duration = Duration::from_millis(10);

/// Turns huge pages off now, and on again after [`DELAY`]. If the user has turned them off, they stay so.
pub(super) fn postpone() {
    use rustix::thread::{disable_transparent_huge_pages, transparent_huge_pages_are_disabled};
    if transparent_huge_pages_are_disabled() == Ok(false)
        && disable_transparent_huge_pages(true).is_ok()
    {
        _ = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(DELAY);
            disable_transparent_huge_pages(false)
        });
    }
}
