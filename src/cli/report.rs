//! A run on the terminal: one line for each model, and progress for those that take long.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accrete::{Action, Event, Meter, NodeResult, Project, RunResults, Status};
use console::{Style, StyledObject};
use indicatif::{DecimalBytes, HumanCount, MultiProgress, ProgressBar};

/// How often a long model gets a line where there is no terminal to draw on.
const PLAIN_INTERVAL: Duration = Duration::from_secs(10);

struct Running {
    name: String,
    meter: Arc<Meter>,
    started: Instant,
    last_shown: Instant,
    /// Made at the first tick, so quick models never draw one.
    bar: Option<ProgressBar>,
}

pub(super) struct Reporter<'a> {
    project: &'a Project,
    quiet: bool,
    /// `None` unless stderr is a terminal.
    bars: Option<MultiProgress>,
    running: Vec<Running>,
    finished: usize,
    total: usize,
}

impl<'a> Reporter<'a> {
    pub(super) fn new(project: &'a Project, quiet: bool) -> Self {
        let bars = std::io::stderr().is_terminal().then(MultiProgress::new);
        Self {
            project,
            quiet,
            bars: bars.filter(|bars| !bars.is_hidden()),
            running: Vec::new(),
            finished: 0,
            total: 0,
        }
    }

    pub(super) fn event(&mut self, event: Event) {
        match event {
            Event::Planned { models, snapshots } => {
                self.total = models + snapshots;
                let counts = match (models, snapshots) {
                    (_, 0) => plural(models, "model"),
                    (0, _) => plural(snapshots, "snapshot"),
                    _ => format!(
                        "{}, {}",
                        plural(models, "model"),
                        plural(snapshots, "snapshot")
                    ),
                };
                self.note(&format!(
                    "{}: {}, target {}, lake {}",
                    self.project.name(),
                    counts,
                    self.project.target(),
                    shorten(Path::new(self.project.lake())),
                ));
            }
            Event::Warning(message) => self.warn(&message),
            Event::Started { name, meter } => self.running.push(Running {
                name: name.to_owned(),
                meter,
                started: Instant::now(),
                last_shown: Instant::now(),
                bar: None,
            }),
            Event::Log { name, message } => self.note(&format!("{name}: {message}")),
            Event::Finished(result) => self.finish(result),
            _ => {}
        }
    }

    fn finish(&mut self, result: &NodeResult) {
        let at = self
            .running
            .iter()
            .position(|model| model.name == result.name);
        if let Some(bar) = at.and_then(|at| self.running.remove(at).bar) {
            bar.finish_and_clear();
        }
        self.finished += 1;
        let time = seconds(result.elapsed);
        let (mark, style, detail) = match &result.status {
            Status::Error(_) => (
                "ERROR",
                Style::new().red().bold(),
                format!("failed in {time}"),
            ),
            Status::PartialSuccess(_) => (
                "PART",
                Style::new().red().bold(),
                format!("partial success in {time}"),
            ),
            Status::Skipped { .. } => ("SKIP", Style::new().yellow(), result.message()),
            Status::Success(outcome) if !matches!(outcome.action, Action::View) => {
                let figures = &outcome.figures;
                let batches = match outcome.batches.len() {
                    0 => String::new(),
                    1 => ", 1 batch".to_owned(),
                    count => format!(", {count} batches"),
                };
                let detail = format!(
                    "{}{batches}: {} inserted, {} updated, {} deleted; read {} of {} files; {time}",
                    result.message(),
                    HumanCount(figures.rows_inserted),
                    HumanCount(figures.rows_updated),
                    HumanCount(figures.rows_deleted),
                    HumanCount(figures.files_read),
                    HumanCount(figures.files_total),
                );
                ("OK", Style::new().green(), detail)
            }
            _ => (
                "OK",
                Style::new().green(),
                format!("{}; {time}", result.message()),
            ),
        };
        self.note(&format!(
            "{:>width$}/{} {:<5} {:<24} {detail}",
            self.finished,
            self.total,
            paint(style, mark),
            result.name,
            width = self.total.to_string().len(),
        ));
        for warning in &result.warnings {
            self.warn(&format!("{}: {warning}", result.name));
        }
    }

    /// Shows how far the running models have come.
    pub(super) fn tick(&mut self) {
        if self.quiet {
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
                model.name,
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
                print(&format!("running {progress}"));
            }
        }
    }

    /// Errors come last, where a long run does not scroll them away.
    pub(super) fn summary(&self, run: &RunResults) {
        let (mut failed, mut skipped) = (0, 0);
        for result in &run.results {
            match &result.status {
                Status::Error(message) | Status::PartialSuccess(message) => {
                    failed += 1;
                    error(message);
                    if let Some(path) = &result.compiled_path {
                        print(&format!("  its SQL is in {}", shorten(path)));
                    }
                    if matches!(result.status, Status::PartialSuccess(_)) {
                        print(
                            "  the other batches are stored, and `accrete retry` builds only the failed ones",
                        );
                    }
                }
                Status::Skipped { .. } => skipped += 1,
                _ => {}
            }
        }
        self.note(&format!(
            "Done in {}: {} ok, {failed} failed, {skipped} skipped",
            seconds(run.elapsed),
            run.results.len() - failed - skipped,
        ));
    }

    fn warn(&self, message: &str) {
        self.above_bars(|| warning(message));
    }

    fn note(&self, line: &str) {
        self.above_bars(|| print(line));
    }

    fn above_bars(&self, show: impl FnOnce()) {
        match &self.bars {
            _ if self.quiet => {}
            Some(bars) => bars.suspend(show),
            None => show(),
        }
    }
}

pub(super) fn warning(message: &str) {
    let label = paint(Style::new().yellow().bold(), "warning:");
    print(&format!("{label} {message}"));
}

pub(super) fn error(message: &str) {
    print(&format!(
        "{} {message}",
        paint(Style::new().red().bold(), "error:")
    ));
}

/// Unlike `eprintln!`, this lets a run finish after its reader has gone.
pub(super) fn print(line: &str) {
    drop(std::io::stderr().write_all(format!("{line}\n").as_bytes()));
}

/// `console` leaves the colour out under `NO_COLOR`, and where stderr is no terminal.
fn paint(style: Style, text: &str) -> StyledObject<&str> {
    style.for_stderr().apply_to(text)
}

/// A path from the current folder, where it lies below it.
fn shorten(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    let below = path
        .strip_prefix(here)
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

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
