//! Records each plan that runs, with its operators' metrics, for `explain --analyze`.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use datafusion::physical_plan::metrics::{MetricValue, MetricsSet};
use datafusion::physical_plan::{ExecutionPlan, displayable};
use parking_lot::Mutex;
use serde::Serialize;

use super::operators::with_counted_leaves;
use crate::error::Result;
use crate::figures::seconds;
use crate::metrics::OperatorMetrics;
use crate::redact;

/// One physical plan that ran.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct PlanProfile {
    /// What it ran for, such as `write new rows`, after the name of its hook or batch.
    pub title: String,
    /// Wall time from its start to its last row, or last file. Serialized in seconds.
    #[serde(serialize_with = "seconds")]
    pub elapsed: Duration,
    /// Its operators, each followed by its inputs.
    pub operators: Vec<OperatorProfile>,
}

/// What one operator of a plan did, in all its partitions together.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct OperatorProfile {
    /// How many operators stand above it.
    pub depth: usize,
    /// DataFusion's name, such as `HashJoinExec`, or else `ParquetWriter` or `Spool`.
    pub name: String,
    /// Its settings, as DataFusion prints them.
    pub details: String,
    /// The rows that it gave, if it counts them.
    pub rows: Option<u64>,
    /// The memory of those rows, or for a writer the size of its files.
    pub bytes: Option<u64>,
    /// Time spent computing, without its inputs and without waiting. Zero if it takes none or
    /// measures none. Serialized in seconds.
    #[serde(serialize_with = "seconds")]
    pub compute: Duration,
    /// The files that it spilled.
    pub spill_count: u64,
    /// Their size.
    pub spilled_bytes: u64,
    /// Its other counters, such as `bytes_scanned`, `files_pruned` and `files_written`.
    pub counters: BTreeMap<String, u64>,
}

impl OperatorProfile {
    fn new(depth: usize, name: &str, metrics: &MetricsSet) -> Self {
        let mut own = Self {
            depth,
            name: name.to_owned(),
            ..Self::default()
        };
        for metric in metrics.iter() {
            let value = metric.value().as_usize() as u64;
            match metric.value() {
                MetricValue::OutputRows(_) => *own.rows.get_or_insert(0) += value,
                MetricValue::OutputBytes(_) => *own.bytes.get_or_insert(0) += value,
                MetricValue::ElapsedCompute(_) => own.compute += Duration::from_nanos(value),
                MetricValue::SpillCount(_) => own.spill_count += value,
                MetricValue::SpilledBytes(_) => own.spilled_bytes += value,
                MetricValue::Count { name, .. } => {
                    *own.counters.entry(name.to_string()).or_default() += value;
                }
                _ => {}
            }
        }
        own
    }
}

/// As an extension of a session's config, it gets the profile of each plan that the session runs.
#[derive(Debug, Default)]
pub(crate) struct Profiler(Mutex<Vec<PlanProfile>>);

impl Profiler {
    /// The plans so far, in the order in which they started.
    pub fn plans(&self) -> Vec<PlanProfile> {
        self.0.lock().clone()
    }

    pub(super) fn record(
        self: Arc<Self>,
        title: String,
        plan: Arc<dyn ExecutionPlan>,
    ) -> Result<Recording> {
        let plan = with_counted_leaves(plan)?;
        let mut plans = self.0.lock();
        plans.push(PlanProfile {
            title,
            ..PlanProfile::default()
        });
        Ok(Recording {
            profiler: self.clone(),
            position: plans.len() - 1,
            started: Instant::now(),
            plan,
            sink: OnceLock::new(),
        })
    }
}

/// Fills in a plan's profile when it is dropped. The plan itself is not kept, since it may hold rows.
pub(super) struct Recording {
    profiler: Arc<Profiler>,
    position: usize,
    started: Instant,
    /// The plan to run.
    pub plan: Arc<dyn ExecutionPlan>,
    /// What takes the plan's rows.
    pub sink: OnceLock<(&'static str, OperatorMetrics)>,
}

impl Drop for Recording {
    fn drop(&mut self) {
        let (elapsed, mut operators) = (self.started.elapsed(), Vec::new());
        if let Some((name, metrics)) = self.sink.get() {
            operators.push(OperatorProfile::new(0, name, &metrics.set.clone_inner()));
        }
        let mut waiting = vec![(&self.plan, operators.len())];
        while let Some((node, mut depth)) = waiting.pop() {
            let (metrics, children) = (node.metrics(), node.children());
            // An operator with one input and no metrics, such as `CooperativeExec`, only passes rows on.
            if metrics.is_some() || children.len() != 1 {
                let line = displayable(node.as_ref()).one_line().to_string();
                let details = line.split_once(": ").map_or("", |(_, it)| it.trim());
                operators.push(OperatorProfile {
                    details: redact::message(details),
                    ..OperatorProfile::new(depth, node.name(), &metrics.unwrap_or_default())
                });
                depth += 1;
            }
            waiting.extend(children.into_iter().rev().map(|it| (it, depth)));
        }
        let profile = &mut self.profiler.0.lock()[self.position];
        (profile.elapsed, profile.operators) = (elapsed, operators);
    }
}
