//! The memory pool, which divides the limit among operators.
//!
//! Work that can spill may grow until it holds as much as is still free. One sort so gets half of
//! the limit and two get a third each, and there is always room for work that starts later. Work
//! that cannot spill is refused only once such work alone passes the limit: the rest then spills.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytesize::ByteSize;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};

/// DataFusion's operators fail if they are refused the few batches that they need to spill at all.
const LEAST_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(super) struct Pool {
    pub limit: usize,
    held: AtomicUsize,
    /// The part of `held` that cannot spill.
    pinned: AtomicUsize,
}

impl Pool {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            held: AtomicUsize::new(0),
            pinned: AtomicUsize::new(0),
        }
    }
}

/// Whether work that can spill may grow from `own` bytes by `more`, while all work holds `held`.
pub(super) fn has_room(limit: usize, held: usize, own: usize, more: usize) -> bool {
    own + more <= limit.saturating_sub(held + more)
}

/// A merge holds one batch of each input, but counts all of the buffers that those point into.
fn is_merge(reservation: &MemoryReservation) -> bool {
    reservation.consumer().name().contains("Merge")
}

fn is_pinned(reservation: &MemoryReservation) -> bool {
    !reservation.consumer().can_spill() && !is_merge(reservation)
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "accrete"
    }

    fn grow(&self, reservation: &MemoryReservation, more: usize) {
        self.held.fetch_add(more, Relaxed);
        if is_pinned(reservation) {
            self.pinned.fetch_add(more, Relaxed);
        }
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        self.held.fetch_sub(less, Relaxed);
        if is_pinned(reservation) {
            self.pinned.fetch_sub(less, Relaxed);
        }
    }

    fn try_grow(&self, reservation: &MemoryReservation, more: usize) -> Result<()> {
        let own = reservation.size();
        let fits = match reservation.consumer().can_spill() {
            // With nothing to spill, a refusal would only be a failure.
            true if own == 0 => more <= self.limit,
            true => has_room(self.limit, self.reserved(), own, more),
            false => is_merge(reservation) || self.pinned.load(Relaxed) + more <= self.limit,
        };
        if fits || own + more <= LEAST_BYTES.max(self.limit / 64) {
            self.grow(reservation, more);
            return Ok(());
        }
        // On `ResourcesExhausted`, a nested loop join starts again from disk in a way that repeats
        // the unmatched rows of a left join in each partition. So it gets an error that is final.
        let error = match reservation.consumer().can_spill() {
            true => DataFusionError::ResourcesExhausted,
            false => DataFusionError::Execution,
        };
        Err(error(format!(
            "{} needs at least {} at once, which does not fit beside other work in the memory limit of {}; \
             raise the MemoryLimit, or run fewer models at once",
            describe(reservation.consumer().name()),
            ByteSize((own + more) as u64).display().si(),
            ByteSize(self.limit as u64).display().si(),
        )))
    }

    fn reserved(&self) -> usize {
        self.held.load(Relaxed)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit)
    }
}

/// DataFusion's name for an operator, in the words of SQL.
fn describe(consumer: &str) -> &str {
    let known = [
        ("Aggregate", "an aggregate"),
        ("TopK", "an order by with a limit"),
        ("Recursive", "a recursive query"),
    ];
    let found = known.iter().find(|(name, _)| consumer.contains(name));
    found.map_or(consumer, |(_, words)| words)
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} bytes", self.reserved(), self.limit)
    }
}
