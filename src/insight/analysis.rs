//! `explain --analyze`: what each operator did in a run that was not committed.

use std::fmt;
use std::time::Duration;

use indicatif::HumanCount;
use itertools::Itertools;
use serde::Serialize;

use super::Explanation;
use super::words::{bytes, counted};
use crate::error::Result;
use crate::exec::{OperatorProfile, PlanProfile};
use crate::figures::{Figures, Timings};
use crate::{Engine, Model, RunOptions};

/// A backfill runs a plan for each batch, so only the slowest are printed.
const MOST_PRINTED_PLANS: usize = 12;
const MOST_DETAIL_CHARS: usize = 80;

/// The measurements of a run that was not committed.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Analysis {
    /// What the run would have changed, and what it read and wrote.
    pub figures: Figures,
    /// Its time by phase.
    pub timings: Timings,
    /// Its plans, in the order in which they started.
    pub plans: Vec<PlanProfile>,
}

impl Engine {
    /// Like [`explain`](Self::explain), but also runs the model and fills in [`Explanation::analysis`].
    ///
    /// The run is a real one, in this process, with its hooks and its writes. Nothing is committed,
    /// and its files are deleted again. What [`Model::publish_after`] waits for is not run.
    pub async fn explain_analyze(
        &self,
        model: &Model,
        options: &RunOptions,
    ) -> Result<Explanation> {
        // First, so that its figures do not count what explaining reads.
        let (outcome, plans) = self.profile(model, options.clone()).await?;
        let analysis = Analysis {
            figures: outcome.figures,
            timings: outcome.timings,
            plans,
        };
        let explanation = self.explain(model, options, false).await?;
        Ok(Explanation {
            analysis: Some(analysis),
            warnings: (explanation.warnings.into_iter())
                .unique_by(ToString::to_string)
                .collect(),
            ..explanation
        })
    }
}

impl fmt::Display for Analysis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (figures, timings) = (self.figures, self.timings);
        writeln!(
            f,
            "  Ran in {}, and committed nothing",
            time(timings.total() - timings.commit)
        )?;
        writeln!(
            f,
            "    Rows      {} inserted, {} updated, {} deleted",
            HumanCount(figures.rows_inserted),
            HumanCount(figures.rows_updated),
            HumanCount(figures.rows_deleted),
        )?;
        writeln!(
            f,
            "    Storage   read {} from {} of {}, wrote {}",
            bytes(figures.bytes_read),
            figures.files_read,
            counted(figures.files_total, "file"),
            bytes(figures.bytes_written),
        )?;
        writeln!(
            f,
            "    Time      compile {}, plan {}, evaluate {}, write {}",
            time(timings.compile),
            time(timings.plan),
            time(timings.evaluate),
            time(timings.write),
        )?;
        let fastest_first = (self.plans.iter().enumerate()).sorted_by_key(|(_, plan)| plan.elapsed);
        let slowest = fastest_first.rev().take(MOST_PRINTED_PLANS);
        for (position, plan) in slowest.sorted_by_key(|(position, _)| *position) {
            let (number, elapsed) = (position + 1, time(plan.elapsed));
            writeln!(f, "\n  Plan {number}, {elapsed}: {}", plan.title)?;
            row(f, ["rows", "time", "bytes", "spilled"], "operator")?;
            for operator in &plan.operators {
                let cells = cells(operator).map(|cell| cell.unwrap_or_else(|| "-".into()));
                row(f, cells.each_ref().map(String::as_str), &label(operator))?;
            }
        }
        if self.plans.len() > MOST_PRINTED_PLANS {
            let all = self.plans.len();
            writeln!(
                f,
                "\n  These are the {MOST_PRINTED_PLANS} slowest of {all} plans; the JSON form has all"
            )?;
        }
        Ok(())
    }
}

fn row(f: &mut fmt::Formatter<'_>, cells: [&str; 4], label: &str) -> fmt::Result {
    let [rows, time, bytes, spilled] = cells;
    writeln!(f, "  {rows:>13}{time:>10}{bytes:>10}{spilled:>10}  {label}")
}

fn cells(operator: &OperatorProfile) -> [Option<String>; 4] {
    [
        operator.rows.map(|rows| HumanCount(rows).to_string()),
        (!operator.compute.is_zero()).then(|| time(operator.compute)),
        operator.bytes.map(bytes),
        (operator.spilled_bytes > 0).then(|| bytes(operator.spilled_bytes)),
    ]
}

/// The operator's name at its depth, with its main counters and the start of its settings.
fn label(operator: &OperatorProfile) -> String {
    let counter = |name: &str| operator.counters.get(name).copied();
    let mut details: String = operator.details.chars().take(MOST_DETAIL_CHARS).collect();
    if details.len() < operator.details.len() {
        details.push_str("...");
    }
    let parts = [
        counter("files_written").map(|files| format!("files={files}")),
        counter("bytes_scanned").map(|read| format!("read={}", bytes(read))),
        (operator.spill_count > 0).then(|| format!("spills={}", operator.spill_count)),
        (!details.is_empty()).then(|| details.replace('\n', " ")),
    ];
    let (indent, name) = ("  ".repeat(operator.depth), &operator.name);
    match parts.into_iter().flatten().join(", ") {
        parts if parts.is_empty() => format!("{indent}{name}"),
        parts => format!("{indent}{name}: {parts}"),
    }
}

fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds < 1.0 => format!("{:.1} ms", seconds * 1e3),
        seconds => format!("{seconds:.2} s"),
    }
}
