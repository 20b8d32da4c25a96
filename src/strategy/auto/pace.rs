//! How long a view's past runs took, which corrects the estimates that proved too hopeful.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// With fewer rows in the inputs, a run's time is mostly fixed costs and noise.
const LEAST_ROWS: f64 = 250_000.0;
/// So is a difference of fewer milliseconds.
const NOISE: f64 = 50.0;
/// A refresh spares the models downstream, so it may take somewhat longer than a rebuild.
const TOLERANCE: f64 = 1.2;
/// A refresh that was estimated at less than this share of a rebuild was slow for another reason.
const LEAST_ESTIMATE: f64 = 0.02;
/// After two slow refreshes, this many runs rebuild before one tries again.
const SKIPPED_RUNS: u32 = 8;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Pace {
    last: Run,
    /// The rows of the inputs in the last run.
    rows: f64,
    /// The milliseconds that the latest rebuild took for each row of the inputs.
    rebuild: Option<f64>,
    /// Whether the refresh before the last was slow. Once may be the machine's fault.
    was_slow: bool,
    /// Runs in which at least this share of the inputs has changed rebuild, so many more times.
    slow: Option<(f64, u32)>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Run {
    #[default]
    Build,
    Rebuild,
    Refresh {
        /// The share of the inputs that had changed.
        changed: f64,
        /// The estimated share of a rebuild's cost.
        estimate: f64,
    },
}

impl Pace {
    /// Takes in how long the last run took.
    pub fn learn(&mut self, duration: Option<Duration>) {
        let Some(duration) = duration.filter(|_| self.rows >= LEAST_ROWS) else {
            return;
        };
        let milliseconds = duration.as_secs_f64() * 1000.0;
        match self.last {
            Run::Build | Run::Rebuild => self.rebuild = Some(milliseconds / self.rows),
            Run::Refresh { changed, estimate } => {
                let is_slow = self
                    .rebuild
                    .is_some_and(|each| milliseconds > TOLERANCE * each * self.rows + NOISE);
                let is_slow = is_slow && estimate >= LEAST_ESTIMATE;
                if std::mem::replace(&mut self.was_slow, is_slow) && is_slow {
                    self.skip_from(changed);
                }
            }
        }
    }

    fn skip_from(&mut self, changed: f64) {
        self.slow = Some((changed / 4.0, SKIPPED_RUNS));
    }

    /// Whether a run in which this share of the inputs has `changed` is to rebuild without trying a refresh.
    pub fn skips(&mut self, changed: f64) -> bool {
        let Some((least, left)) = self.slow.filter(|(least, _)| changed >= *least) else {
            return false;
        };
        self.slow = (left > 1).then_some((least, left - 1));
        true
    }

    /// How long a refresh may take before it is given up.
    pub fn patience(&self, rows: f64) -> Option<Duration> {
        let rebuild = self.rebuild.filter(|_| rows >= LEAST_ROWS)? * rows;
        Duration::try_from_secs_f64((rebuild + 5.0 * NOISE) / 1000.0).ok()
    }

    /// Whether the next run is likely to use the state that a rebuild leaves.
    pub fn wants_state(&self) -> bool {
        self.last != Run::Rebuild && self.slow.is_none()
    }

    pub fn built(&mut self, rows: f64) {
        (self.last, self.rows) = (Run::Build, rows);
    }

    /// `given_up` is the share of the inputs that had changed, if a refresh ran out of time first.
    pub fn rebuilt(&mut self, rows: f64, given_up: Option<f64>) {
        (self.last, self.rows) = (Run::Rebuild, rows);
        given_up
            .into_iter()
            .for_each(|changed| self.skip_from(changed));
    }

    pub fn refreshed(&mut self, rows: f64, changed: f64, estimate: f64) {
        (self.last, self.rows) = (Run::Refresh { changed, estimate }, rows);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_refresh_is_not_tried_again_for_a_while() {
        let (mut pace, seconds) = (Pace::default(), |it| Some(Duration::from_secs(it)));
        pace.built(1e6);
        pace.learn(seconds(2));
        pace.refreshed(1e6, 0.01, 0.5);
        pace.learn(seconds(1));
        assert!(!pace.skips(0.01));
        pace.learn(seconds(3));
        assert!(!pace.skips(0.01), "once may be noise");
        pace.learn(seconds(3));
        assert!(!pace.skips(0.001), "a far smaller change may still pay");
        assert_eq!(
            (0..20).filter(|_| pace.skips(0.01)).count(),
            SKIPPED_RUNS as usize
        );
    }
}
