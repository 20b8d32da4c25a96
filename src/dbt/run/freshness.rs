//! Checks how old a source's newest row is.

use chrono::{DateTime, TimeDelta, Utc};
use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::TimestampMicrosecondType;
use serde_json::{Value as Json, json};

use super::artifacts::{adapter_response, thread_id, timestamp, timing};
use super::task::{NodeRun, subquery};
use super::{NodeResult, Status};
use crate::dbt::project::{Age, Manifest, SourceNode};
use crate::error::{Error, Result};

/// 0001-01-01, which dbt gives for a source with no rows.
const NEVER_SECONDS: i64 = -62_135_596_800;

/// When a source was last loaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct SourceAge {
    /// The time of its newest row, or `None` if it has no rows. A time without a zone is taken as UTC.
    pub loaded_at: Option<DateTime<Utc>>,
    /// When the check ran.
    pub checked_at: DateTime<Utc>,
}

impl SourceAge {
    fn loaded_or_never(&self) -> DateTime<Utc> {
        (self
            .loaded_at
            .or(DateTime::from_timestamp(NEVER_SECONDS, 0)))
        .unwrap_or_default()
    }

    fn age(&self) -> TimeDelta {
        self.checked_at - self.loaded_or_never()
    }
}

pub(super) async fn check(job: &NodeRun, source: &SourceNode) -> Result<NodeResult> {
    let (node, freshness) = (job.node(), &source.freshness);
    job.manifest().check_collecting_freshness(node)?;
    let newest = match (&freshness.loaded_at_query, &freshness.loaded_at_field) {
        (Some(template), _) => {
            let rendering = job.rendering(&job.task.connection());
            (job.manifest()).render(Some(job.id), &node.path, template, rendering)?
        }
        (None, Some(field)) => {
            let relation = source.relation.clone().map_err(Error::Config)?;
            let filter = freshness.filter.as_deref().unwrap_or("true");
            format!("select max({field}\n) from {} where {filter}", relation.sql)
        }
        (None, None) => {
            return Err(Error::Config(format!(
                "the source {}.{} has a `freshness`, but neither `loaded_at_field` nor `loaded_at_query`; add one",
                source.source_name, node.name
            )));
        }
    };
    let query = format!(
        "select cast({} as timestamp) as loaded_at",
        subquery(&newest)
    );
    let row = job
        .task
        .project
        .engine
        .query_with(&query, &job.meter)
        .await?;
    let row = super::seed::collect(row).await?;
    let times =
        (row.columns().first()).and_then(|it| it.as_primitive_opt::<TimestampMicrosecondType>());
    let micros = times.filter(|times| times.len() == 1 && times.is_valid(0));
    let age = SourceAge {
        loaded_at: micros.and_then(|times| DateTime::from_timestamp_micros(times.value(0))),
        checked_at: Utc::now(),
    };
    let complaint = |key: &str, limit: Option<Age>| {
        let limit = limit.filter(|limit| age.age().as_seconds_f64() > limit.seconds as f64)?;
        let found = match age.loaded_at {
            Some(time) => format!("its newest row is from {}", time.format("%F %T UTC")),
            None => "it has no row with a time".to_owned(),
        };
        let plural = if limit.count == 1 { "" } else { "s" };
        Some(format!(
            "{found}, and `{key}` is {} {}{plural}",
            limit.count, limit.period
        ))
    };
    let stale = complaint("error_after", freshness.error_after);
    let status = match (stale, complaint("warn_after", freshness.warn_after)) {
        (Some(message), _) => Status::Fail(message),
        (_, Some(message)) if job.task.invocation.is_error("LogFreshnessResult") => {
            Status::Fail(message)
        }
        (_, Some(message)) => Status::Warn(message),
        (None, None) => Status::Pass,
    };
    Ok(NodeResult {
        age: Some(age),
        cost: Some(job.meter.figures(Default::default())),
        ..NodeResult::new(node, status)
    })
}

/// A source's entry in `sources.json`. `None` for any other node.
pub(super) fn entry(manifest: &Manifest, result: &NodeResult) -> Option<Json> {
    let id = manifest.graph.by_id(&result.unique_id)?;
    let freshness = &manifest.graph.nodes[id].source()?.freshness;
    let Some(age) = &result.age else {
        return Some(json!({
            "unique_id": result.unique_id,
            "error": result.message(),
            "status": result.status_name(),
        }));
    };
    let limit = |limit: Option<Age>| json!({"count": limit.map(|it| it.count), "period": limit.map(|it| it.period)});
    Some(json!({
        "unique_id": result.unique_id,
        "max_loaded_at": timestamp(age.loaded_or_never()),
        "snapshotted_at": timestamp(age.checked_at),
        "max_loaded_at_time_ago_in_s": age.age().as_seconds_f64(),
        "status": result.status_name(),
        "criteria": {
            "warn_after": limit(freshness.warn_after),
            "error_after": limit(freshness.error_after),
            "filter": freshness.filter,
        },
        "adapter_response": adapter_response(result),
        "timing": timing(result),
        "thread_id": thread_id(result),
        "execution_time": result.elapsed.as_secs_f64(),
    }))
}
