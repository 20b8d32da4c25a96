//! Suggests likely causes for each kind of difference that an audit finds.

use futures::future::BoxFuture;

use super::{Audit, AuditHints, Finding};
use crate::drift::{Drift, DriftKind};
use crate::error::Result;
use crate::insight::examine::{BuiltModel, each_value};
use crate::insight::filter::{Watermark, terms};
use crate::insight::scale::{point, points};
use crate::insight::words::counted;
use crate::strategy::WriteMode;

pub(super) fn of<'a>(
    model: &'a BuiltModel,
    drift: &'a Drift,
    finding: &'a Finding,
    audit: &'a Audit,
    hints: &'a AuditHints,
) -> BoxFuture<'a, Result<Vec<String>>> {
    Box::pin(async move {
        let (kind, strategy, mut causes) = (finding.kind, model.model.kind(), Vec::new());
        let new: Vec<_> = finding
            .columns
            .iter()
            .filter(|it| audit.new_columns.contains(it))
            .cloned()
            .collect();
        if !new.is_empty() {
            causes.push(format!(
                "the table lacks the new column {}, which AuditOptions::repair adds and fills",
                new.join(", ")
            ));
        }
        if model.model.has_other_logic(&model.table) && kind != DriftKind::InsertedTwice {
            causes.push("changed logic: some rows were built by an earlier version of the model, or of a view or macro that it uses".into());
        }
        let hazards = model
            .hazards
            .iter()
            .filter(|hazard| hazard.causes.contains(&kind));
        causes.extend(hazards.map(|hazard| hazard.text.clone()));
        let mark = model
            .filter
            .marks
            .iter()
            .find(|mark| mark.stored_as.is_some());
        // Without a key, a changed row counts as never selected, so these may not be new rows.
        let are_new = kind == DriftKind::NeverSelected
            && (drift.is_keyed()
                || drift.count(DriftKind::NoLongerProduced) == 0
                || !model.model.has_other_logic(&model.table));
        if let (DriftKind::NeverSelected | DriftKind::Changed, Some(mark)) = (kind, mark)
            && (are_new || causes.is_empty())
        {
            causes.extend(against_mark(model, drift, kind, mark).await?);
        }
        if kind == DriftKind::Changed && audit.fallen_totals > 0 {
            causes.push(format!(
                "the rebuild has lower totals, older versions or lost values in {}, as when source files have expired; then the stored ones are the only true record",
                counted(audit.fallen_totals, "row")
            ));
        }
        let by_clock = hints.filters_by_clock
            || terms(&model.model, &model.query)
                .iter()
                .any(|term| term.origin.varies.is_some());
        if by_clock && matches!(kind, DriftKind::NeverSelected | DriftKind::NoLongerProduced) {
            causes.push("the model filters by the clock or by chance, so each run sees other rows; if that is meant, set audit=false".into());
        }
        if !causes.is_empty() {
            return Ok(causes);
        }
        let mode = model.model.write_mode();
        Ok(vec![match kind {
            DriftKind::InsertedTwice if mode == WriteMode::ReplacePartitions && drift.is_keyed() => {
                format!("a key that moved between partitions: {strategy} wrote its new partition, and never replaced its old one")
            }
            DriftKind::InsertedTwice if mode == WriteMode::Append => "a row came again, perhaps with new values, and append adds it beside the old one; merge on a unique_key".into(),
            DriftKind::InsertedTwice => "the rows were added under another strategy or key, or by something other than the model".into(),
            _ if mode == WriteMode::Mirror => "the inputs have changed since the last run, or something other than the model has changed the table".into(),
            DriftKind::NoLongerProduced => format!("the source has deleted these rows or let them expire, and {strategy} removes only what a batch replaces"),
            _ if model.model.microbatch().is_some_and(|it| it.follows_inputs) => "the source has changed since the last run, or in a batch that is not built again because some of its files have expired".into(),
            _ if model.model.microbatch().is_some() => "the source has changed later than the lookback, after the batch was finished, or since the last run; lookback='auto' follows such changes".into(),
            _ => "the source has changed since the last run, or in rows that the filter does not select".into(),
        }])
    })
}

/// Sorts the differing rows by where they lie relative to the filter's watermark, and gives a cause for each group.
async fn against_mark(
    model: &BuiltModel,
    drift: &Drift,
    kind: DriftKind,
    mark: &Watermark,
) -> Result<Vec<String>> {
    let (Some(column), Some(scale), Some(bound)) =
        (&mark.stored_as, mark.scale(), point(&mark.bound.value))
    else {
        return Ok(Vec::new());
    };
    let ([mut null, mut due, mut tied, mut late], mut earliest) = ([0; 4], bound);
    each_value(
        &model.model.planner(),
        drift.rows(kind)?,
        column,
        |values| {
            for value in points(values).iter().flatten() {
                *match value {
                    None => &mut null,
                    Some(value) if value > bound || value == bound && mark.bound.is_inclusive => {
                        &mut due
                    }
                    Some(value) if value == bound => &mut tied,
                    Some(_) => &mut late,
                } += 1;
                earliest = earliest.min(value.unwrap_or(bound));
            }
        },
    )
    .await?;
    let (text, behind) = (&mark.text, scale.distance(bound.saturating_sub(earliest)));
    let verb = if kind == DriftKind::Changed {
        "changed at the source"
    } else {
        "arrived"
    };
    let causes = [
        (
            late,
            format!(
                "{verb} later than the lookback allows: the filter is now {text}, and the earliest lies {behind} below that"
            ),
        ),
        (
            tied,
            format!(
                "{verb} with the very value at which the filter stands, which {text} does not pass; use `>=` with a strategy that replaces rows"
            ),
        ),
        (
            null,
            format!("with NULL in {column}, which no comparison passes"),
        ),
        (
            due,
            format!("{verb} since the last run, and the filter will pass that on the next"),
        ),
    ];
    let causes = causes.into_iter().filter(|(rows, _)| *rows > 0);
    Ok(causes
        .map(|(rows, cause)| format!("{} {cause}", counted(rows, "row")))
        .collect())
}
