//! The report's sections.

use std::time::Duration;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::gather::{FileState, ModelFacts, Timeline};
use super::{charts, graph};
use crate::Project;
use crate::insight::words::{bytes, counted, duration};
use crate::insight::{Advice, Audit, AuditStatus};
use crate::table::Version;

/// The HTML id of a model's section. It uses the position, since a name may hold any character.
pub(super) fn anchor(model: usize) -> String {
    format!("model-{model}")
}

pub(super) fn page(
    project: &Project,
    timeline: Option<&Timeline>,
    models: &[ModelFacts],
) -> Markup {
    let manifest = project.manifest();
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (project.name()) " – accrete report" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header {
                    h1 { (project.name()) }
                    p.faint { "Target " (project.target()) ", as of " (manifest.started_at.format("%F %R")) " UTC" }
                }
                section #models { h2 { "Tables" } (overview(models)) }
                section #lineage { h2 { "Lineage" } (graph::lineage(&manifest.graph, models)) }
                section #timeline {
                    h2 { "Last run" }
                    @if let Some(timeline) = timeline {
                        @let critical = timeline.bars.iter().filter(|bar| bar.is_critical).map(|bar| (bar.end - bar.start).max(0.0));
                        p.faint {
                            "Started " (timeline.started.format("%F %T")) " UTC. " span.key.critical {}
                            "The critical path, which no more threads can shorten, takes " (duration(Duration::from_secs_f64(critical.sum::<f64>().abs()))) "."
                        }
                        div.scroll { (charts::timeline(timeline, &manifest.graph)) }
                    } @else {
                        p.faint { "No run has left a run_results.json." }
                    }
                }
                @for (at, facts) in models.iter().enumerate() { section.model id=(anchor(at)) { (model(facts)) } }
            }
        }
    }
}

fn milliseconds(run: &Version) -> u64 {
    run.elapsed.unwrap_or_default().as_millis() as u64
}

fn time(milliseconds: u64) -> String {
    duration(Duration::from_millis(milliseconds))
}

fn overview(models: &[ModelFacts]) -> Markup {
    html! {
        div.scroll { table {
            thead { tr { th { "Model" } th { "Kind" } th.number { "Rows" } th.number { "Size" } th.number { "Last run" } th.number { "Full refresh" } th { "Audit" } th { "Advice" } } }
            tbody { @for (at, model) in models.iter().enumerate() {
                tr {
                    td { a href={ "#" (anchor(at)) } { (model.name) } }
                    td { (model.kind) }
                    td.number { (indicatif::HumanCount(model.rows)) }
                    td.number { (bytes(model.bytes)) }
                    @for run in [model.runs.last(), model.last_build.as_ref()] { td.number { (run.map(milliseconds).map(time).unwrap_or_default()) } }
                    td { @if let Some(audit) = &model.audit { (verdict(audit)) } }
                    td { @if let Some(advice) = &model.advice {
                        @match &advice.recommended {
                            Some(other) if *other != advice.current => { "change to " (other) },
                            Some(_) => "keep",
                            None => span.faint { "none yet" },
                        }
                    } }
                }
            } }
        } }
    }
}

fn verdict(audit: &Audit) -> Markup {
    html! {
        @match audit.status {
            AuditStatus::Equal | AuditStatus::Repaired => span.badge.good { "equal" },
            AuditStatus::Drifted => span.badge.bad { "drift in " (counted(audit.findings.iter().map(|it| it.rows).sum(), "row")) },
            AuditStatus::Error => span.badge.bad { "error" },
            AuditStatus::Skipped => span.badge { "skipped" },
        }
    }
}

fn model(model: &ModelFacts) -> Markup {
    let io = |run: &Version| run.figures.map_or(0, |it| it.bytes_read + it.bytes_written);
    html! {
        h2 { (model.name) " " span.badge { (model.kind) } }
        @if !model.description.is_empty() { p.description { (model.description) } }
        @if let Some(error) = &model.error { pre.error { (error) } }
        @if model.runs.is_empty() {
            p.faint { "It has not been built." }
        } @else {
            div.pair {
                (charts::runs("Time", &model.runs, model.last_build.as_ref(), milliseconds, time))
                (charts::runs("Bytes read and written", &model.runs, model.last_build.as_ref(), io, bytes))
            }
        }
        @if let Some(map) = &model.files {
            @let count = |state| map.files.iter().filter(|file| file.state == state).count();
            figure {
                figcaption {
                    "Files over " code { (map.column) } " in the last run: "
                    span.key.skipped {} (count(FileState::Skipped)) " skipped "
                    span.key.read {} (count(FileState::Read)) " read "
                    span.key.written {} (count(FileState::Written)) " written"
                }
                div.scroll { (charts::files(map)) }
            }
        }
        @if let Some(size) = model.batch_size {
            figure {
                figcaption { "Batches: " span.key.finished {} "finished " span.key.open {} "due again " span.key.missing {} "never built" }
                div.scroll { (charts::calendar(&model.batches, size)) }
            }
        }
        @if let Some(found) = &model.audit { (audit(found)) }
        @if let Some(found) = &model.advice { (advice(found)) }
    }
}

fn audit(audit: &Audit) -> Markup {
    html! {
        h3 { "Audit " (verdict(audit)) }
        p { (audit.headline()) }
        dl { @for finding in &audit.findings {
            dt { (finding.kind) }
            dd {
                (counted(finding.rows, "row")) @if !finding.columns.is_empty() { ", in " (finding.columns.join(", ")) }
                @for cause in &finding.causes { p { "Likely cause: " (cause) "." } }
                ul { @for sample in &finding.samples { li { code { (sample) } } } }
            }
        } }
        @for left_out in &audit.left_out { p.faint { code { (left_out.column) } " is left out, since " (left_out.reason) "." } }
    }
}

fn advice(advice: &Advice) -> Markup {
    html! {
        h3 { "Advice" }
        @if let Some(error) = &advice.error { pre.error { (error) } }
        dl { @for statement in &advice.statements {
            dt { (statement.topic) }
            dd { (statement.text) ul.faint { @for figure in &statement.figures { li { (figure) } } } }
        } }
        @if let Some(config) = &advice.config { pre { (config) } }
    }
}
