//! The report's charts, as SVG. Their colours are the style sheet's.

use std::time::Duration;

use chrono::{Datelike, NaiveDate};
use itertools::Itertools;
use maud::{Markup, html};

use super::gather::{FileMap, FileState, Timeline};
use crate::dbt::project::Graph;
use crate::engine::BatchStatus;
use crate::insight::words::duration;
use crate::strategy::{Batch, Granularity};
use crate::table::Version;

const WIDE: f64 = 1000.0;
const HALF: f64 = 490.0;

fn n(value: f64) -> String {
    format!("{value:.1}")
}

fn frame(width: f64, height: f64) -> String {
    format!("0 0 {width:.0} {height:.0}")
}

/// At most `most` letters of `name`.
pub(super) fn shortened(name: &str, most: usize) -> String {
    console::truncate_str(name, most, "…").into_owned()
}

pub(super) fn timeline(timeline: &Timeline, graph: &Graph) -> Markup {
    const LABEL: f64 = 290.0;
    const ROW: f64 = 20.0;
    let total = timeline
        .bars
        .iter()
        .map(|bar| bar.end)
        .fold(0.001, f64::max);
    let x = |seconds: f64| LABEL + seconds / total * (WIDE - LABEL - 80.0);
    let time = |seconds: f64| duration(Duration::from_secs_f64(seconds.max(0.0)));
    let height = ROW * timeline.bars.len() as f64;
    html! {
        svg.timeline viewBox=(frame(WIDE, height + 22.0)) role="img" aria-label="When each node of the last run ran" {
            @for tick in (0..=4).map(|step| total * f64::from(step) / 4.0) {
                line.grid x1=(n(x(tick))) x2=(n(x(tick))) y1="0" y2=(n(height)) {}
                text.faint x=(n(x(tick))) y=(n(height + 16.0)) text-anchor="middle" { (time(tick)) }
            }
            @for (row, bar) in timeline.bars.iter().enumerate() {
                @let (y, name) = (ROW * row as f64, &graph.nodes[bar.node].name);
                @let failed = !["success", "pass", "warn"].contains(&bar.status.as_str());
                g {
                    title { (name) ": " (bar.status) }
                    text x=(n(LABEL - 8.0)) y=(n(y + 14.0)) text-anchor="end" { (shortened(name, 40)) }
                    rect.bar.critical[bar.is_critical].bad[failed] x=(n(x(bar.start))) y=(n(y + 3.0)) width=(n((x(bar.end) - x(bar.start)).max(2.0))) height="14" rx="2" {}
                    text.faint x=(n(x(bar.end) + 6.0)) y=(n(y + 14.0)) { (time(bar.end - bar.start)) @if failed { ", " (bar.status) } }
                }
            }
        }
    }
}

/// A bar chart of one figure for each run, with the last full refresh as a reference line.
pub(super) fn runs(
    title: &str,
    runs: &[Version],
    build: Option<&Version>,
    value: impl Fn(&Version) -> u64,
    show: impl Fn(u64) -> String,
) -> Markup {
    const TOP: f64 = 22.0;
    const BASE: f64 = 112.0;
    let most = runs
        .iter()
        .chain(build)
        .map(&value)
        .max()
        .unwrap_or(0)
        .max(1);
    let y = |value: u64| BASE - (BASE - TOP) * value as f64 / most as f64;
    let step = (HALF / runs.len().max(1) as f64).min(36.0);
    html! {
        figure {
            figcaption { (title) @if let Some(last) = runs.last() { ": " b { (show(value(last))) } " in the last run" } }
            svg.runs viewBox=(frame(HALF, BASE + 18.0)) role="img" aria-label=(title) {
                @for (turn, run) in runs.iter().enumerate() {
                    @let top = y(value(run)).min(BASE - 1.0);
                    rect.bar.full[run.is_build()] x=(n(step * turn as f64)) y=(n(top)) width=(n(step * 0.8)) height=(n(BASE - top)) rx="1" {
                        title { "version " (run.number) ", " (run.time.format("%F %T")) " UTC, " (run.operation.to_lowercase()) ": " (show(value(run))) }
                    }
                }
                @if let Some(build) = build {
                    line.reference x1="0" x2=(n(HALF)) y1=(n(y(value(build)))) y2=(n(y(value(build)))) {}
                    text.faint x=(n(HALF)) y=(n(BASE + 14.0)) text-anchor="end" { "dashed: last full refresh, " (show(value(build))) }
                }
                line.grid x1="0" x2=(n(HALF)) y1=(n(BASE)) y2=(n(BASE)) {}
                @if let Some((first, last)) = runs.first().zip(runs.last()) {
                    text.faint x="0" y=(n(BASE + 14.0)) { "versions " (first.number) " to " (last.number) }
                }
            }
        }
    }
}

/// Draws each file as a bar from its min to its max. Overlapping files go on different lines.
pub(super) fn files(map: &FileMap) -> Markup {
    const LEAST_WIDTH: f64 = 3.0;
    let mut ends: Vec<f64> = Vec::new();
    let placed = map
        .files
        .iter()
        .sorted_by(|a, b| a.from.total_cmp(&b.from))
        .map(|file| {
            let (from, to) = (
                file.from * (WIDE - LEAST_WIDTH),
                file.to * (WIDE - LEAST_WIDTH),
            );
            let line = ends
                .iter()
                .position(|end| *end <= from)
                .unwrap_or(ends.len());
            ends.resize(ends.len().max(line + 1), 0.0);
            ends[line] = to.max(from + f64::EPSILON * WIDE);
            (file, from, (to - from).max(LEAST_WIDTH), line as f64)
        });
    let placed = placed.collect_vec();
    let row = (240.0 / ends.len().max(1) as f64).clamp(1.0, 14.0);
    let height = row * ends.len() as f64;
    html! {
        svg.files viewBox=(frame(WIDE, height + 20.0)) role="img" aria-label="The table's files over the cluster key" {
            @for (file, x, width, line) in placed {
                rect.file.read[file.state == FileState::Read].written[file.state == FileState::Written] x=(n(x)) y=(n(row * line)) width=(n(width)) height=(n(row * 0.85)) {
                    title { (file.label) }
                }
            }
            text.faint x="0" y=(n(height + 15.0)) { (shortened(&map.least, 60)) }
            text.faint x=(n(WIDE)) y=(n(height + 15.0)) text-anchor="end" { (shortened(&map.greatest, 60)) }
        }
    }
}

/// A calendar of batch states. Hourly and daily batches get a cell per day and a column per week. Monthly and yearly
/// ones get a line per year.
pub(super) fn calendar(batches: &[(Batch, BatchStatus)], size: Granularity) -> Markup {
    const CELL: f64 = 17.0;
    const LEFT: f64 = 40.0;
    let days = batches
        .iter()
        .map(|(batch, state)| (batch.start().date_naive(), *state))
        .into_grouping_map()
        .max();
    let days = days.into_iter().sorted().collect_vec();
    let Some(&(first, _)) = days.first() else {
        return html! {};
    };
    let by_week = matches!(size, Granularity::Hour | Granularity::Day);
    let monday = first.to_epoch_days() - first.weekday().num_days_from_monday() as i32;
    let place = |day: NaiveDate| match by_week {
        true => (
            (day.to_epoch_days() - monday) / 7,
            day.weekday().num_days_from_monday() as i32,
        ),
        false => (day.month0() as i32, day.year() - first.year()),
    };
    let (wide, lines) = if by_week {
        (CELL, 7)
    } else {
        (
            4.0 * CELL,
            days.last().map_or(0, |(day, _)| place(*day).1) + 1,
        )
    };
    html! {
        svg.calendar viewBox=(frame(WIDE, CELL * f64::from(lines + 1))) role="img" aria-label="The state of each batch" {
            @for (at, &(day, state)) in days.iter().enumerate() {
                @let (column, line) = place(day);
                @let (x, y) = (LEFT + wide * f64::from(column), CELL * f64::from(line + 1));
                @let word = match state { BatchStatus::Finished => "finished", BatchStatus::Open => "open", BatchStatus::Missing => "missing" };
                rect class={ "batch " (word) } x=(n(x)) y=(n(y)) width=(n(wide - 3.0)) height=(n(CELL - 3.0)) rx="2" { title { (day) ": " (word) } }
                @if by_week && (day.day() == 1 || at == 0 && day.day() < 8) {
                    text.faint x=(n(x)) y="11" { (day.format("%b %Y")) }
                } @else if !by_week {
                    @if at < 12 { text.faint x=(n(x)) y="11" { (day.format("%b")) } }
                    @if at == 0 || column == 0 { text.faint x="0" y=(n(y + 11.0)) { (day.year()) } }
                }
            }
        }
    }
}
