//! Limits the memory that one render holds.
//!
//! Each string and list has a size limit, but a loop could keep any number of large ones. So each large value is
//! tracked here from when it is made until nothing else refers to it.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::dbt::template::python::{Result, Value, fail};

pub(super) const MAX_BYTES: usize = 512 << 20;
/// Smaller values are not tracked. The step limit bounds their total.
const MIN_BYTES: usize = 256;
/// The approximate size of one element, including a short string.
const MEMBER_BYTES: usize = 64;

#[derive(Default)]
pub(super) struct MemoryTracker {
    /// By address, each with its size.
    values: IndexMap<usize, (Value, usize)>,
    bytes: usize,
    /// The bytes still in use at the last sweep.
    live: usize,
}

impl MemoryTracker {
    /// Notes a value that is new or has grown.
    pub fn note(&mut self, value: &Value) -> Result<()> {
        let bytes = match value {
            Value::Str(text) => text.len(),
            Value::List(_) | Value::Tuple(_) => value.len().unwrap_or(0) * MEMBER_BYTES,
            Value::Dict(_) | Value::Set(_) => value.len().unwrap_or(0) * 2 * MEMBER_BYTES,
            _ => 0,
        };
        if bytes < MIN_BYTES {
            return Ok(());
        }
        let before = self.values.insert(sharing(value).0, (value.clone(), bytes));
        self.bytes = self.bytes + bytes - before.map_or(0, |(_, bytes)| bytes);
        if self.bytes > self.live + self.live / 4 + (1 << 20) {
            self.forget_unused();
        }
        if self.live > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            return fail(format!(
                "the template holds more than {limit} MB of values; do they grow without end?"
            ));
        }
        Ok(())
    }

    fn forget_unused(&mut self) {
        // The newest first, since they hold the older ones.
        self.values.reverse();
        self.values.retain(|_, (value, _)| sharing(value).1 > 1);
        self.values.reverse();
        self.live = self.values.values().map(|(_, bytes)| bytes).sum();
        self.bytes = self.live;
    }
}

/// A value's address and reference count.
fn sharing(value: &Value) -> (usize, usize) {
    fn of<T: ?Sized>(shared: &Arc<T>) -> (usize, usize) {
        (Arc::as_ptr(shared).addr(), Arc::strong_count(shared))
    }
    match value {
        Value::Str(text) => of(text),
        Value::List(items) | Value::Tuple(items) => of(items),
        Value::Dict(entries) | Value::Set(entries) => of(entries),
        _ => (0, 0),
    }
}
