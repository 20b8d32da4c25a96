//! Prints a run's progress: one line for each node, and updates for those that take long.

use std::cmp::Ordering;
use std::io::IsTerminal;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accrete::{
    Action, Command, Event, Meter, NodeResult, Outcome, Project, RunResults, Status,
    escape_controls,
};
use console::Style;
use indicatif::{DecimalBytes, HumanCount, MultiProgress, ProgressBar};
use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::globals::Level;
use super::log::{DbtEvent, Logger, output, paint};

/// How often a long-running node gets a progress line when stderr is not a terminal.
const PLAIN_INTERVAL: Duration = Duration::from_secs(10);

struct Running {
    unique_id: String,
    name: String,
    meter: Arc<Meter>,
    started: Instant,
    last_shown: Instant,
    /// Made at the first tick, so quick nodes never draw one.
    bar: Option<ProgressBar>,
}

pub(super) struct Reporter<'a> {
    project: &'a Project,
    command: Command,
    log: &'a Logger,
    /// `None` unless stderr is a terminal.
    bars: Option<MultiProgress>,
    running: Vec<Running>,
    finished: usize,
    total: usize,
}

impl<'a> Reporter<'a> {
    pub(super) fn new(project: &'a Project, command: Command, log: &'a Logger) -> Self {
        let bars = (std::io::stderr().is_terminal() && !log.is_json()).then(MultiProgress::new);
        Self {
            project,
            command,
            log,
            bars: bars.filter(|bars| !bars.is_hidden()),
            running: Vec::new(),
            finished: 0,
            total: 0,
        }
    }

    pub(super) fn event(&mut self, event: Event) {
        let is_operation = self.command == Command::RunOperation;
        match event {
            Event::Planned {
                models,
                snapshots,
                seeds,
                tests,
                sources,
                hooks,
            } => self.announce(&[
                (models, "model"),
                (snapshots, "snapshot"),
                (seeds, "seed"),
                (tests, "test"),
                (sources, "source"),
                (hooks, "hook"),
                (usize::from(is_operation), "macro"),
            ]),
            Event::Warning(message) => self.above_bars(|| self.log.warning(&message)),
            Event::Started {
                unique_id,
                name,
                meter,
            } => {
                if self.log.is_json() {
                    let info = json!({"unique_id": unique_id, "node_name": name, "node_status": "started"});
                    let line = format!("START {name}");
                    (self.log).event(
                        Level::Info,
                        ("LogStartLine", "Q011"),
                        &line,
                        || json!({"node_info": info}),
                    );
                }
                self.running.push(Running {
                    unique_id: unique_id.to_owned(),
                    name: name.to_owned(),
                    meter,
                    started: Instant::now(),
                    last_shown: Instant::now(),
                    bar: None,
                });
            }
            // Under `run-operation`, what the macro prints is its result, such as generated code, so it goes to stdout.
            Event::Log { message, .. } if is_operation => self.above_bars(|| output(&message)),
            Event::Log { name, message } => self.above_bars(|| {
                let line = format!("{name}: {message}");
                (self.log).event(
                    Level::Info,
                    ("JinjaLogInfo", "I062"),
                    &line,
                    || json!({"msg": message}),
                );
            }),
            Event::Finished(result) => self.finish(result),
            _ => {}
        }
    }

    fn announce(&mut self, counts: &[(usize, &str)]) {
        self.total = counts.iter().map(|(count, _)| count).sum();
        let mut present = (counts.iter().filter(|(count, _)| *count > 0))
            .map(|(count, noun)| plural(*count, noun));
        self.log.note(&format!(
            "{}: {}, target {}, lake {}",
            self.project.name(),
            if self.total == 0 {
                "no nodes".to_owned()
            } else {
                present.join(", ")
            },
            self.project.target(),
            shorten(Path::new(self.project.lake())),
        ));
    }

    fn finish(&mut self, result: &NodeResult) {
        let at = (self.running.iter()).position(|node| node.unique_id == result.unique_id);
        if let Some(bar) = at.and_then(|at| self.running.remove(at).bar) {
            bar.finish_and_clear();
        }
        self.finished += 1;
        let (red, yellow) = (Style::new().red().bold(), Style::new().yellow());
        let (mark, style, level) = match &result.status {
            Status::Error(_) => ("ERROR", red, Level::Error),
            Status::Fail(_) => ("FAIL", red, Level::Error),
            Status::PartialSuccess(_) => ("PART", red, Level::Error),
            Status::Warn(_) => ("WARN", yellow, Level::Warn),
            Status::Skipped { .. } => ("SKIP", yellow, Level::Info),
            Status::Pass => ("PASS", Style::new().green(), Level::Info),
            _ => ("OK", Style::new().green(), Level::Info),
        };
        let line = format!("{:<24} {}", escape_controls(&result.name), detail(result));
        let label = format!(
            "{:>width$}/{} {:<5} ",
            self.finished,
            self.total,
            paint(style, mark),
            width = self.total.to_string().len(),
        );
        self.above_bars(|| {
            self.log
                .labelled(level, kind(result), &label, &line, || self.data(result));
            for warning in &result.warnings {
                let message = format!("{}: {warning}", result.name);
                match warning {
                    accrete::Warning::DeletionVectors => self.log.note(&format!("note: {message}")),
                    _ => self.log.warning(&message),
                }
            }
        });
    }

    /// What dbt's event for a finished node holds.
    fn data(&self, result: &NodeResult) -> Json {
        let relation = result.relation.as_ref().map(|table| {
            json!({
                "database": table.database(),
                "schema": table.schema(),
                "alias": table.name(),
                "relation_name": table.quoted(),
            })
        });
        json!({
            "status": result.status_name(),
            "index": self.finished,
            "total": self.total,
            "execution_time": result.elapsed.as_secs_f64(),
            "num_failures": result.failures,
            "adapter_response": result.figures(),
            "node_info": {
                "unique_id": result.unique_id,
                "node_name": result.name,
                "node_path": result.path,
                "resource_type": result.resource_type,
                "node_status": result.status_name(),
                "node_started_at": result.started_at,
                "node_finished_at": result.started_at + result.elapsed,
                "node_relation": relation,
            },
        })
    }

    /// Shows how far the running nodes have come.
    pub(super) fn tick(&mut self) {
        if !self.log.shows(Level::Info) {
            return;
        }
        for model in &mut self.running {
            let meter = &model.meter;
            let batches = match meter.batches() {
                (_, 0) => String::new(),
                (done, all) => format!("{done} of {all} batches, "),
            };
            let progress = format!(
                "{}: {batches}read {} from {} of {} files, wrote {} rows ({}); {}s",
                escape_controls(&model.name),
                DecimalBytes(meter.bytes_read()),
                meter.files_read(),
                meter.files_total(),
                HumanCount(meter.rows_written()),
                DecimalBytes(meter.bytes_written()),
                model.started.elapsed().as_secs(),
            );
            if let Some(bars) = &self.bars {
                let bar = model
                    .bar
                    .get_or_insert_with(|| bars.add(ProgressBar::new_spinner()));
                bar.set_message(progress);
                bar.tick();
            } else if model.last_shown.elapsed() >= PLAIN_INTERVAL {
                model.last_shown = Instant::now();
                self.log.note(&format!("running {progress}"));
            }
        }
    }

    /// Errors come last, where a long run does not scroll them away.
    pub(super) fn summary(&self, run: &RunResults) {
        let (mut warned, mut failed, mut skipped) = (0, 0, 0);
        for result in &run.results {
            let mut text = match &result.status {
                Status::Error(message) | Status::PartialSuccess(message) => message.clone(),
                Status::Fail(message) => {
                    format!("{}: {} failed: {message}", result.path, result.name)
                }
                other => {
                    warned += usize::from(matches!(other, Status::Warn(_)));
                    skipped += usize::from(matches!(other, Status::Skipped { .. }));
                    continue;
                }
            };
            failed += 1;
            if matches!(result.status, Status::Error(_)) && result.resource_type.ends_with("test") {
                text += &format!("\n  in the test {}", result.name);
            }
            if let Some(path) = &result.compiled_path {
                text += &format!("\n  its SQL is in {}", shorten(path));
            }
            match (&result.status, &result.relation) {
                (Status::PartialSuccess(_), _) => {
                    text += "\n  the other batches are stored, and `accrete retry` builds only the failed ones";
                }
                (Status::Fail(_), Some(table)) => {
                    text += &format!("\n  its failing rows are in {table}")
                }
                _ => {}
            }
            self.log.error(("RunResultError", "Z024"), &text);
        }
        let ok = run.results.len() - warned - failed - skipped;
        let line = format!(
            "Done in {}: {ok} ok, {}{failed} failed, {skipped} skipped",
            seconds(run.elapsed),
            if warned > 0 {
                format!("{warned} warned, ")
            } else {
                String::new()
            },
        );
        self.log.event(Level::Info, ("StatsLine", "Z023"), &line, || {
            json!({"stats": {"pass": ok, "warn": warned, "error": failed, "skip": skipped, "total": run.results.len()}})
        });
    }

    fn above_bars(&self, show: impl FnOnce()) {
        match &self.bars {
            Some(bars) => bars.suspend(show),
            None => show(),
        }
    }
}

/// The end of a node's line.
fn detail(result: &NodeResult) -> String {
    let time = seconds(result.elapsed);
    match &result.status {
        Status::Error(_) => format!("failed in {time}"),
        Status::PartialSuccess(_) => format!("partial success in {time}"),
        Status::Skipped { .. } => result.message(),
        Status::Success(outcome)
            if outcome.action != Action::View || outcome.figures.rows_deleted > 0 =>
        {
            let figures = &outcome.figures;
            let batches = match outcome.batches.len() {
                0 => String::new(),
                1 => ", 1 batch".to_owned(),
                count => format!(", {count} batches"),
            };
            let executors = match outcome.cluster_tasks.len() {
                0 => String::new(),
                count => format!(" on {}", plural(count, "executor")),
            };
            format!(
                "{}{batches}: {} inserted, {} updated, {} deleted{}; read {} of {} files; {time}{executors}",
                result.message(),
                HumanCount(figures.rows_inserted),
                HumanCount(figures.rows_updated),
                HumanCount(figures.rows_deleted),
                net_change(outcome),
                HumanCount(figures.files_read),
                HumanCount(figures.files_total),
            )
        }
        _ => format!(
            "{}; {time}",
            result.message().lines().next().unwrap_or_default()
        ),
    }
}

/// A rebuild counts every old row as deleted, so also say whether the table grew or shrank.
fn net_change(outcome: &Outcome) -> String {
    let (after, before) = (outcome.figures.rows_inserted, outcome.figures.rows_deleted);
    // A first build replaces nothing, though its hooks may delete rows.
    if before == 0 || outcome.version == Some(0) || !outcome.action.replaces_all_rows() {
        return String::new();
    }
    let change = match after.cmp(&before) {
        Ordering::Less => format!("{} fewer", HumanCount(before - after)),
        Ordering::Equal => "as many".to_owned(),
        Ordering::Greater => format!("{} more", HumanCount(after - before)),
    };
    format!(" (all rows replaced, by {change})")
}

/// The event with which dbt reports such a node.
fn kind(result: &NodeResult) -> DbtEvent {
    match result.resource_type {
        _ if matches!(result.status, Status::Skipped { .. }) => ("SkippingDetails", "Q034"),
        "test" | "unit_test" => ("LogTestResult", "Q007"),
        "seed" => ("LogSeedResult", "Q016"),
        "snapshot" => ("LogSnapshotResult", "Q015"),
        "source" => ("LogFreshnessResult", "Q018"),
        "operation" => ("LogHookEndLine", "Q033"),
        _ => ("LogModelResult", "Q012"),
    }
}

/// `path` relative to the current folder, if it is inside it.
pub(super) fn shorten(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    let below = path
        .strip_prefix(here)
        .or_else(|_| path.strip_prefix("."))
        .ok()
        .filter(|below| !below.as_os_str().is_empty());
    below.unwrap_or(path).display().to_string()
}

fn seconds(time: Duration) -> String {
    match time.as_millis() {
        millis @ 0..1000 => format!("{millis} ms"),
        _ => format!("{:.1} s", time.as_secs_f64()),
    }
}

pub(super) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
