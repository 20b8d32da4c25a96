//! Which batches a table has had built, committed together with their rows.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::lookback::InputRecord;
use super::plan::InputChanges;
use crate::error::Result;
use crate::strategy::{Batch, Microbatch};
use crate::table::TableVersion;

/// Time ranges rather than batches, so that it outlasts a change of `batch_size` or zone.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct BatchState {
    event_time: String,
    /// The model's `begin` at its latest run. Later runs fill the gaps after it.
    begin: i64,
    /// Built or tried at least once, so microbatch may replace any rows there.
    recorded: Spans,
    /// Built after its lookback had passed, or inherited. Rebuilt only when asked for.
    finished: Spans,
    /// Under `lookback='auto'`, where a batch is finished from when it is built until a change touches it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watch: Option<InputRecord>,
}

/// All that a table's state holds.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct State {
    microbatch: Option<BatchState>,
}

impl BatchState {
    /// The table's batch state, or an empty one if it has none for this event time.
    pub async fn of(table: Option<&TableVersion>, settings: &Microbatch) -> Result<Self> {
        let event_time = settings.event_time.to_lowercase();
        let stored = match table {
            Some(table) => Self::stored_in(table).await?,
            None => None,
        };
        let begin = settings.instant(settings.begin)?;
        let stored = stored
            .filter(|state| state.event_time == event_time)
            .unwrap_or_default();
        Ok(Self {
            event_time,
            begin,
            watch: stored.watch.filter(|_| settings.follows_inputs),
            ..stored
        })
    }

    pub async fn stored_in(table: &TableVersion) -> Result<Option<Self>> {
        Ok(table
            .state::<State>()
            .await?
            .and_then(|state| state.microbatch))
    }

    /// Whether later runs are still to build some of the time of `batch`, which may be another model's.
    pub fn may_change(&self, batch: &Batch) -> bool {
        let begun = self.begin.max(batch.span.start)..batch.span.end;
        !begun.is_empty() && !self.finished.covers(&begun)
    }

    pub fn into_state(self) -> impl Serialize {
        State {
            microbatch: Some(self),
        }
    }

    pub fn is_finished(&self, batch: &Batch) -> bool {
        self.finished.covers(&batch.span)
    }

    pub fn has_record(&self, batch: &Batch) -> bool {
        self.recorded.overlaps(&batch.span)
    }

    /// Makes the touched batches due, unless an earlier commit, perhaps another writer's, has moved the input record on.
    pub fn apply_changes(&mut self, changes: &InputChanges) {
        if self.watch == changes.before {
            self.watch = Some(changes.watch.clone());
            (changes.touched.0.iter()).for_each(|span| self.finished.set(span, false));
        }
    }

    /// Notes that `batch` now has just the rows that its inputs give.
    pub fn trust(&mut self, batch: &Batch) {
        if let Some(watch) = &mut self.watch {
            watch.trust(&batch.span);
        }
    }

    /// Notes that `batch` was built or tried, and whether a later run can skip it.
    pub fn record(&mut self, batch: &Batch, finished: bool) {
        self.recorded.set(&batch.span, true);
        self.finished.set(&batch.span, finished);
    }
}

/// Sorted spans of microseconds that neither overlap nor touch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Spans(Vec<Range<i64>>);

impl Spans {
    pub fn overlaps(&self, wanted: &Range<i64>) -> bool {
        let candidate = self
            .0
            .get(self.0.partition_point(|span| span.end <= wanted.start));
        candidate.is_some_and(|span| span.start < wanted.end)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Range<i64>> {
        self.0.iter()
    }

    pub fn remove(&mut self, other: &Self) {
        other.0.iter().for_each(|span| self.set(span, false));
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|span| self.set(span, true));
    }

    pub fn covers(&self, wanted: &Range<i64>) -> bool {
        let candidate = self
            .0
            .get(self.0.partition_point(|span| span.end < wanted.end));
        candidate.is_some_and(|span| span.start <= wanted.start)
    }

    /// Adds `span`, or takes it out.
    pub fn set(&mut self, span: &Range<i64>, included: bool) {
        let touched = self.0.partition_point(|other| other.end < span.start)
            ..self.0.partition_point(|other| other.start <= span.end);
        let start = self.0[touched.clone()]
            .first()
            .map_or(span.start, |first| first.start.min(span.start));
        let end = self.0[touched.clone()]
            .last()
            .map_or(span.end, |last| last.end.max(span.end));
        let parts = if included {
            [start..end, end..end]
        } else {
            [start..span.start, span.end..end]
        };
        self.0
            .splice(touched, parts.into_iter().filter(|part| !part.is_empty()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_join_and_split() {
        let mut spans = Spans::default();
        for (span, included) in [
            (0..2, true),
            (6..9, true),
            (2..4, true),
            (7..8, false),
            (4..5, false),
            (11..12, false),
        ] {
            spans.set(&span, included);
        }
        assert_eq!(spans.0, [0..4, 6..7, 8..9]);
        assert!(spans.covers(&(1..4)) && !spans.covers(&(3..7)) && !spans.covers(&(7..8)));
    }
}
