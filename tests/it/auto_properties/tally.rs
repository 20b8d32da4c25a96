//! Counts the paths that runs took, and the rules that view maintenance traced.

use std::collections::BTreeMap;
use std::fmt::Debug;

use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Metadata, Subscriber};

static COUNTS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

pub fn count(what: &str) {
    *COUNTS.lock().entry(what.into()).or_default() += 1;
}

pub fn counts() -> BTreeMap<String, u64> {
    COUNTS.lock().clone()
}

/// Counts the rules that run on a thread whose default it is.
pub fn listener() -> Dispatch {
    Dispatch::new(Rules)
}

struct Rules;

impl Subscriber for Rules {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.fields().field("rule").is_some()
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut Self);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

impl Visit for Rules {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        if field.name() == "rule" {
            count(format!("{value:?}").trim_matches('"'));
        }
    }
}
