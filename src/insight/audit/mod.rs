//! `audit`: compares a table with what a full refresh would give, and repairs it on request.

mod causes;
mod intent;
mod outcome;
mod repair;

use std::ops::Range;

use chrono::NaiveDateTime;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, ident};
use futures::future::BoxFuture;
use itertools::Itertools;

pub use outcome::{Audit, AuditStatus, Finding, LeftOut, Repair};

use self::intent::IntentCheck;
use self::repair::RepairPlan;
use super::examine::BuiltModel;
use crate::delta::{find_field, show_value};
use crate::drift::{Drift, DriftKind};
use crate::engine::Inspection;
use crate::error::{Error, Result};
use crate::exec::numbered;
use crate::prune::{Calendar, Granularity};
use crate::strategy::{Batch, beyond_calendar};
use crate::{Engine, Model, RunOptions};

const SAMPLES: usize = 5;
/// With no key, a sample shows this many columns.
const SAMPLE_COLUMNS: usize = 6;

/// Options for [`Engine::audit`].
#[derive(Debug, Clone, Default)]
pub struct AuditOptions {
    /// Compare only the rows with an event time in this range, in UTC. A microbatch model takes it in its own time
    /// zone, and widens it to whole batches.
    pub window: Option<Range<NaiveDateTime>>,
    /// The column that holds the event time. By default, the one that the model is partitioned,
    /// clustered or filtered by.
    pub event_time: Option<String>,
    /// The columns that identify a row. By default the strategy's key, or the columns that the query groups by.
    pub key: Vec<String>,
    /// Columns that are expected to differ. They are not compared, and a repair keeps their stored values.
    pub ignore: Vec<LeftOut>,
    /// Whether to fix the differences, in one commit.
    pub repair: bool,
    /// Whether a repair may also delete rows that the query no longer produces, and lower aggregates whose source files
    /// may have expired.
    pub allow_deletes: bool,
}

/// What a dbt project knows about a model and the engine cannot see.
#[derive(Clone, Default)]
pub(crate) struct AuditHints {
    /// Columns into which a template writes the current time or the invocation id.
    pub stamped: Vec<String>,
    /// Whether a template writes the time into a filter.
    pub filters_by_clock: bool,
    /// `merge_update_columns`: if not empty, the only columns that a merge updates.
    pub updated: Vec<String>,
    /// Whether a merge updates only the rows that meet a condition.
    pub has_update_condition: bool,
}

impl Engine {
    /// Compares the table of an incremental model, or a maintained table, with what a full refresh would give.
    ///
    /// It writes nothing unless [`repair`](AuditOptions::repair) is set.
    pub async fn audit(&self, model: &Model, options: &AuditOptions) -> Result<Audit> {
        self.audit_with(
            model,
            &RunOptions::default(),
            options,
            &AuditHints::default(),
        )
        .await
    }

    pub(crate) async fn audit_with(
        &self,
        model: &Model,
        run: &RunOptions,
        options: &AuditOptions,
        hints: &AuditHints,
    ) -> Result<Audit> {
        if let Some(Range { start, end }) = options.window.clone().filter(Range::is_empty) {
            return Err(Error::Config(format!(
                "the window's start, {start}, must be before its end, {end}"
            )));
        }
        let (mut audit, outcome) = self
            .inspect(model, run, |model| audit(model, options, hints))
            .await?;
        if let Some(repair) = &mut audit.repair {
            repair.version = outcome.version;
        }
        Ok(audit)
    }
}

fn audit<'a>(
    model: Inspection,
    options: &'a AuditOptions,
    hints: &'a AuditHints,
) -> BoxFuture<'a, Result<Audit>> {
    Box::pin(async move {
        let name = model.name().clone();
        let skipped = |reason: &str| {
            Ok(Audit::without_result(
                name.name(),
                &name,
                AuditStatus::Skipped,
                reason,
            ))
        };
        let table = match model.table().await? {
            _ if !model.is_incremental() && !model.is_mirror() => {
                return skipped("it is not incremental");
            }
            None => return skipped("it has not been built"),
            Some(table) => table,
        };
        if model.is_table()
            && let Some(reason) = model.obstacle().await?
        {
            return skipped(&format!("every run rebuilds it: {reason}"));
        }
        let state_faults = match options.window {
            Some(_) => Vec::new(),
            None => model.audit_state().await?,
        };
        let rebuild = model.rebuild(options.window.clone()).await?;
        let examined = BuiltModel::new(model.clone(), table.clone(), rebuild.query.clone()).await?;
        let (mut comparison, evolution, key) =
            model.compare(&table, &rebuild, &options.key).await?;
        let spelled = |name: &str| {
            Some(
                find_field(evolution.schema.fields(), name.trim_matches(['"', '`']))?
                    .1
                    .name()
                    .clone(),
            )
        };

        let selected = || {
            rebuild
                .query
                .schema()
                .fields()
                .iter()
                .map(|field| field.name())
        };
        let varying = (comparison.volatile.iter())
            .map(|(name, function)| LeftOut::new(name, format!("it depends on {function}()")));
        let stamped = hints.stamped.iter().map(|name| {
            LeftOut::new(
                name,
                "its template writes the time or the id of the run into it",
            )
        });
        let is_among =
            |names: &[String], name: &str| names.iter().any(|it| spelled(it) == spelled(name));
        let frozen = selected().filter(|name| {
            !hints.updated.is_empty() && !is_among(&hints.updated, name) && !is_among(&key, name)
        });
        let mut kept = options.ignore.clone();
        if let Some(unknown) = kept.iter().find(|it| spelled(&it.column).is_none()) {
            return Err(Error::Config(format!(
                "\"{}\" is to be left out of the audit, but is not one of the model's columns: {}",
                unknown.column,
                selected().join(", ")
            )));
        }
        let computed = model
            .strategy()
            .into_iter()
            .flat_map(|it| it.computed_columns());
        kept.extend(computed.map(|name| LeftOut::new(&name, "a merge clause gives it its value")));
        kept.extend(frozen.map(|name| LeftOut::new(name, "the merge never updates it")));
        kept.retain(|it| !is_among(&evolution.added, &it.column));
        kept.extend(
            evolution
                .missing
                .iter()
                .map(|name| LeftOut::new(name, "the model no longer selects it")),
        );
        let left_out = varying.chain(stamped).chain(kept.iter().cloned());
        let left_out = left_out.filter_map(|it| {
            Some(LeftOut {
                column: spelled(&it.column)?,
                ..it
            })
        });
        let left_out = left_out.unique_by(|it| it.column.clone()).collect_vec();
        left_out
            .iter()
            .for_each(|it| comparison.leave_out(&it.column));
        if (comparison.key.iter().flat_map(Expr::column_refs))
            .any(|part| left_out.iter().any(|it| it.column == part.name))
        {
            comparison.key.clear();
        }

        if let Some(window) = &options.window {
            let Some(column) = examined.event_time(options.event_time.as_deref()).await? else {
                return skipped("it has no date or timestamp column for the window to apply to");
            };
            let window = span(&model, window)?
                .holds(ident(column), &evolution.schema.clone().try_into()?)?;
            match model.microbatch() {
                Some(_) => comparison.cut_to(window)?,
                None => comparison.window = Some(window),
            }
        }
        let shown = comparison.key.clone();
        let drift = comparison.run().await.map_err(|error| match error {
            Error::Storage(_) => error,
            _ if evolution.retyped.is_empty() => error,
            _ => Error::SchemaChange(format!(
                "the model has changed the type of {}, and its values do not fit the table; \
                 run it with RunOptions::full_refresh, or once with on_schema_change='sync_all_columns', and audit it then",
                evolution.retyped.join(", ")
            )),
        })?;
        let kept = kept.iter().filter_map(|it| spelled(&it.column));
        let kept = kept.collect_vec();
        let trial = IntentCheck {
            model: &model,
            table: &table,
            evolution: &evolution,
            drift: &drift,
            kept: &kept,
            has_clauses: model.has_clauses() || hints.has_update_condition,
        };
        let mut intent = trial.intent().await?;
        intent.unclear.remove(&intent.meant);
        let drift = drift.without(&intent.meant);
        let drift = drift.without_new_versions(&intent.deleted);
        let shown = match shown.is_empty() || !drift.is_keyed() {
            true => selected()
                .filter_map(|name| spelled(name))
                .filter(|name| left_out.iter().all(|it| it.column != *name))
                .take(SAMPLE_COLUMNS)
                .map(ident)
                .collect(),
            false => shown,
        };
        let mut audit = Audit {
            rows_stored: drift.stored_rows,
            rows_rebuilt: drift.rebuilt_rows,
            key: if drift.is_keyed() { key } else { Vec::new() },
            new_columns: evolution.added.clone(),
            retyped_columns: evolution.retyped.clone(),
            fallen_totals: drift.fallen_totals().await?,
            rows_meant: intent.meant.rows(),
            left_out,
            ..Audit::without_result(name.name(), &name, AuditStatus::Equal, "")
        };
        if !state_faults.is_empty() {
            (audit.status, audit.state_faults) = (AuditStatus::Drifted, state_faults);
        }
        for kind in [
            DriftKind::NeverSelected,
            DriftKind::InsertedTwice,
            DriftKind::NoLongerProduced,
            DriftKind::Changed,
        ] {
            if drift.count(kind) > 0 {
                let columns = if kind == DriftKind::Changed {
                    drift.changed_columns().await?
                } else {
                    Vec::new()
                };
                let mut finding = Finding {
                    kind,
                    rows: drift.count(kind),
                    samples: samples(&model, &drift, kind, &shown).await?,
                    columns,
                    causes: Vec::new(),
                };
                finding.causes = causes::of(&examined, &drift, &finding, &audit, hints).await?;
                audit.findings.push(finding);
                audit.status = AuditStatus::Drifted;
            }
        }

        if options.repair {
            let mending = RepairPlan {
                examined: &examined,
                evolution: &evolution,
                drift: &drift,
                unclear: intent.unclear,
                kept: &kept,
                options,
            };
            mending.write(&mut audit).await?;
        }
        Ok(audit)
    })
}

/// The event-time range to audit: `window`, widened to whole batches for a microbatch model.
fn span(model: &Inspection, window: &Range<NaiveDateTime>) -> Result<Batch> {
    let calendar = model
        .microbatch()
        .map_or(Calendar::utc(Granularity::Day), |settings| {
            settings.calendar
        });
    let (start, end) = calendar
        .instant(window.start)
        .zip(calendar.instant(window.end))
        .ok_or_else(beyond_calendar)?;
    if model.microbatch().is_none() {
        return Ok(Batch::spanning(calendar, start..end));
    }
    let batch = |instant| {
        Batch::new(
            calendar,
            calendar.period(instant).ok_or_else(beyond_calendar)?,
        )
    };
    Ok(batch(start)?.until(&batch(end - 1)?))
}

/// The first few rows of one kind, each as `a = 1, b = 'x'`.
async fn samples(
    model: &Inspection,
    drift: &Drift,
    kind: DriftKind,
    shown: &[Expr],
) -> Result<Vec<String>> {
    if shown.is_empty() {
        return Ok(Vec::new());
    }
    let rows = LogicalPlanBuilder::new(drift.rows(kind)?).project(numbered(shown.to_vec()))?;
    let order = rows
        .schema()
        .iter()
        .filter(|(_, field)| !field.data_type().is_nested())
        .map(Expr::from)
        .collect_vec();
    let rows = if order.is_empty() {
        rows
    } else {
        rows.sort_by(order)?
    };
    let rows = model
        .planner()
        .collect(rows.limit(0, Some(SAMPLES))?.build()?)
        .await?;
    let sample = |row| {
        let mut values = shown.iter().zip(rows.columns()).map(|(name, values)| {
            format!(
                "{} = {}",
                super::words::expression(name),
                show_value(values, row)
            )
        });
        values.join(", ")
    };
    Ok((0..rows.num_rows()).map(sample).dedup().collect())
}
