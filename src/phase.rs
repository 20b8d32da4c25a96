//! Times the phases of a run, and opens a `tracing` span for each.
//!
//! The clock is task-local, so code at any depth enters a phase without being handed anything.
//! Tasks from [`task::spawn`](crate::task::spawn) share the clock and the span of their parent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{Instrument, Span, field, info_span};

use crate::figures::Timings;

tokio::task_local! {
    static CONTEXT: Context;
}

#[derive(Clone, Default)]
struct Context {
    clock: Option<Arc<Mutex<Clock>>>,
    /// The names of the enclosing [`step`]s, each followed by a colon.
    steps: Arc<str>,
}

impl Context {
    fn current() -> Self {
        CONTEXT.try_with(Self::clone).unwrap_or_default()
    }
}

/// A field of [`Timings`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    #[cfg(feature = "dbt")]
    Compile = 0,
    Plan = 1,
    Evaluate,
    Write,
    Commit,
}

impl Phase {
    /// The phase lasts until the guard is dropped. The caller enters the guard's span.
    pub fn start(self) -> PhaseGuard {
        let span = match self {
            #[cfg(feature = "dbt")]
            Self::Compile => info_span!(target: "accrete", "compile"),
            Self::Plan => info_span!(target: "accrete", "plan"),
            Self::Evaluate => {
                info_span!(target: "accrete", "evaluate", title = field::Empty, rows = field::Empty)
            }
            Self::Write => {
                info_span!(target: "accrete", "write", title = field::Empty, rows = field::Empty)
            }
            Self::Commit => info_span!(target: "accrete", "commit"),
        };
        let clock = Context::current().clock;
        if let Some(clock) = &clock {
            clock.lock().tick().open.push(self);
        }
        PhaseGuard {
            phase: self,
            clock,
            span,
        }
    }

    /// Awaits `work` in this phase.
    pub async fn time<T>(self, work: impl Future<Output = T>) -> T {
        let guard = self.start();
        work.instrument(guard.span.clone()).await
    }

    /// Calls `work` in this phase.
    #[cfg(feature = "dbt")]
    pub fn time_call<T>(self, work: impl FnOnce() -> T) -> T {
        self.start().span.in_scope(work)
    }
}

pub(crate) struct PhaseGuard {
    phase: Phase,
    clock: Option<Arc<Mutex<Clock>>>,
    pub span: Span,
}

impl Drop for PhaseGuard {
    fn drop(&mut self) {
        if let Some(clock) = &self.clock {
            let mut clock = clock.lock();
            let open = &mut clock.tick().open;
            if let Some(position) = open.iter().rposition(|it| *it == self.phase) {
                open.remove(position);
            }
        }
    }
}

/// Gives each moment to one phase, so that the phases add up to the wall time even where they nest
/// or run in parallel: to the open phase that started last, or to planning if none is open.
struct Clock {
    open: Vec<Phase>,
    since: Instant,
    totals: [Duration; 5],
}

impl Clock {
    fn tick(&mut self) -> &mut Self {
        let (phase, now) = (*self.open.last().unwrap_or(&Phase::Plan), Instant::now());
        self.totals[phase as usize] += now - std::mem::replace(&mut self.since, now);
        self
    }
}

/// Awaits `work`, and tells how long each phase of it took. Calls may nest.
pub(crate) async fn measure<T>(work: impl Future<Output = T>) -> (T, Timings) {
    let mut context = Context::current();
    let new = || Clock {
        open: Vec::new(),
        since: Instant::now(),
        totals: Default::default(),
    };
    let clock = (context.clock).get_or_insert_with(|| Arc::new(Mutex::new(new())));
    let clock = clock.clone();
    let before = clock.lock().tick().totals;
    let done = CONTEXT.scope(context, work).await;
    let after = clock.lock().tick().totals;
    let [compile, plan, evaluate, write, commit] = std::array::from_fn(|at| after[at] - before[at]);
    let timings = Timings {
        compile,
        plan,
        evaluate,
        write,
        commit,
    };
    (done, timings)
}

/// Awaits `work` as a named part of a run, such as a hook or a batch. Its plans carry the name.
pub(crate) async fn step<T>(name: &str, work: impl Future<Output = T>) -> T {
    let mut context = Context::current();
    context.steps = format!("{}{name}: ", context.steps).into();
    let work = work.instrument(info_span!(target: "accrete", "step", name));
    CONTEXT.scope(context, work).await
}

/// `title` after the names of the enclosing [`step`]s.
pub(crate) fn qualified(title: &str) -> String {
    format!("{}{title}", Context::current().steps)
}

/// `work`, for another task, with the clock, steps and span of this one.
pub(crate) fn inherit<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CONTEXT.scope(Context::current(), work.in_current_span())
}
