//! What the report shows, from the last run's artifact and the tables' logs.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::arrow::array::Array;
use datafusion::arrow::compute::{cast, concat, rank};
use datafusion::arrow::datatypes::DataType;
use futures::FutureExt;
use itertools::Itertools;
use serde::Deserialize;

use crate::dbt::project::{Manifest, NodeId, topological_order};
use crate::dbt::run::SelectedModel;
use crate::delta::show_value;
use crate::engine::{BatchStatus, Inspection};
use crate::error::Result;
use crate::insight::scale::points;
use crate::insight::{Advice, Audit};
use crate::strategy::{Batch, Granularity};
use crate::table::{AsOf, TableVersion, Version};

const RUNS: usize = 40;

/// The last command's nodes, in the order in which they started.
pub(super) struct Timeline {
    pub started: DateTime<Utc>,
    pub bars: Vec<Bar>,
}

pub(super) struct Bar {
    pub node: NodeId,
    pub status: String,
    /// In seconds from the start of the first.
    pub start: f64,
    pub end: f64,
    /// Whether it is on the critical path.
    pub is_critical: bool,
}

impl Timeline {
    /// `None` if no run has left its results.
    pub fn of_last_run(manifest: &Manifest) -> Option<Self> {
        #[derive(Deserialize)]
        struct Results {
            results: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            unique_id: String,
            status: String,
            timing: Vec<Timing>,
        }
        #[derive(Deserialize)]
        struct Timing {
            started_at: DateTime<Utc>,
            completed_at: DateTime<Utc>,
        }
        let text = std::fs::read(manifest.target_dir.join("run_results.json")).ok()?;
        let Results { results } = serde_json::from_slice(&text).ok()?;
        let started = results
            .iter()
            .flat_map(|it| &it.timing)
            .map(|it| it.started_at)
            .min()?;
        let bar = |entry: Entry| {
            Some(Bar {
                node: manifest.graph.by_id(&entry.unique_id)?,
                start: (entry.timing.first()?.started_at - started).as_seconds_f64(),
                end: (entry.timing.last()?.completed_at - started).as_seconds_f64(),
                status: entry.status,
                is_critical: false,
            })
        };
        let mut bars = results
            .into_iter()
            .filter_map(bar)
            .sorted_by(|a, b| a.start.total_cmp(&b.start))
            .collect_vec();
        let ran: HashMap<_, _> = bars
            .iter()
            .map(|bar| (bar.node, bar.end - bar.start))
            .collect();
        let mut path = critical_path(manifest, &ran);
        path.sort_unstable();
        bars.iter_mut()
            .for_each(|bar| bar.is_critical = path.binary_search(&bar.node).is_ok());
        Some(Self { started, bars })
    }
}

/// The critical path: the chain of nodes that would take longest even with unlimited threads.
fn critical_path(manifest: &Manifest, seconds: &HashMap<NodeId, f64>) -> Vec<NodeId> {
    let order = manifest
        .graph
        .order(&seconds.keys().copied().sorted().collect_vec(), true);
    let mut ends = vec![0.0_f64; order.parents.len()];
    let latest = |ends: &[f64], nodes: &[NodeId]| {
        nodes
            .iter()
            .copied()
            .max_by(|a, b| ends[*a].total_cmp(&ends[*b]))
    };
    for id in topological_order(&order.children) {
        ends[id] = latest(&ends, &order.parents[id]).map_or(0.0, |parent| ends[parent])
            + seconds.get(&id).unwrap_or(&0.0);
    }
    let last = latest(&ends, &(0..ends.len()).collect_vec());
    std::iter::successors(last, |id| latest(&ends, &order.parents[*id])).collect()
}

#[derive(Default)]
pub(super) struct ModelFacts {
    pub unique_id: String,
    pub name: String,
    pub kind: String,
    pub description: String,
    pub rows: u64,
    pub bytes: u64,
    /// Oldest first.
    pub runs: Vec<Version>,
    pub last_build: Option<Version>,
    pub files: Option<FileMap>,
    pub batches: Vec<(Batch, BatchStatus)>,
    pub batch_size: Option<Granularity>,
    pub audit: Option<Audit>,
    pub advice: Option<Advice>,
    pub error: Option<String>,
}

/// The files that the last run found or wrote, with their min and max on one column.
pub(super) struct FileMap {
    pub column: String,
    pub least: String,
    pub greatest: String,
    pub files: Vec<MappedFile>,
}

pub(super) struct MappedFile {
    /// Between 0 and 1.
    pub from: f64,
    pub to: f64,
    pub label: String,
    pub state: FileState,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileState {
    Skipped,
    Read,
    Written,
}

impl ModelFacts {
    /// `None` for a model that stores no table.
    pub async fn of(
        subject: &SelectedModel,
        audit: Option<Audit>,
        advice: Option<Advice>,
    ) -> Option<Self> {
        let stored = subject.stored().transpose()?;
        let facts = async {
            let (engine, model, options) = subject.typed(stored?)?;
            Ok(engine
                .inspect(&model, &options, |model| Self::of_table(model).boxed())
                .await?
                .0)
        };
        let facts = facts.await.unwrap_or_else(|error| Self {
            error: Some(subject.message(&error)),
            ..Self::default()
        });
        let node = subject.node();
        Some(Self {
            unique_id: node.unique_id.clone(),
            name: node.name.clone(),
            description: node.description.clone(),
            audit,
            advice,
            ..facts
        })
    }

    async fn of_table(model: Inspection) -> Result<Self> {
        let mut facts = Self {
            kind: model.kind().into(),
            ..Self::default()
        };
        let Some(table) = model.table().await? else {
            return Ok(facts);
        };
        (facts.rows, facts.bytes) = (table.files().live_rows().await?, table.files().bytes());
        let history = table.history(usize::MAX).await?;
        facts.last_build = history.iter().find(|it| it.is_build()).cloned();
        facts.runs = history
            .into_iter()
            .filter(Version::is_run)
            .take(RUNS)
            .collect();
        facts.runs.reverse();
        let key = model
            .strategy()
            .into_iter()
            .flat_map(|it| it.key_columns())
            .cloned();
        let column = model.order(&table).await?.0.into_iter().chain(key).next();
        if let Some((column, run)) = column.zip(facts.runs.last()) {
            facts.files = FileMap::of(&table, run, &column).await?;
        }
        if let Some(settings) = model.microbatch() {
            let unit = settings.calendar.unit;
            let most = match unit {
                Granularity::Hour => 24 * 371,
                Granularity::Day => 371,
                _ => 240,
            };
            (facts.batches, facts.batch_size) =
                (model.batch_states(settings, most).await?, Some(unit));
        }
        Ok(facts)
    }
}

impl FileMap {
    async fn of(table: &TableVersion, run: &Version, column: &str) -> Result<Option<Self>> {
        let meter = Arc::default();
        let Ok(after) = table.as_of(AsOf::Version(run.number), &meter).await else {
            return Ok(None);
        };
        let before = match run.number.checked_sub(1).filter(|_| !run.is_build()) {
            Some(number) => table.as_of(AsOf::Version(number), &meter).await.ok(),
            None => None,
        };
        let Some((_, field)) = crate::delta::find_field(after.schema().fields(), column) else {
            return Ok(None);
        };
        let mut files = before
            .iter()
            .flat_map(|it| it.files().files.iter().cloned())
            .collect_vec();
        let found = files.len();
        let known: std::collections::HashMap<_, _> = files
            .iter()
            .map(|file| file.location.to_string())
            .zip(0..)
            .collect();
        files.extend(
            after
                .files()
                .files
                .iter()
                .filter(|file| !known.contains_key(&file.location.to_string()))
                .cloned(),
        );
        // A key index finds the rows to delete without reading their file. Show such a file as read anyway.
        let mut lost_rows = vec![false; found];
        for now in &after.files().files {
            if let Some(&at) = known.get(&now.location.to_string()) {
                lost_rows[at] = files[at].live_rows().await? != now.live_rows().await?;
            }
        }
        let mut all = after.files().as_ref().clone();
        all.files = files;
        let Some(bounds) = all.bounds(field) else {
            return Ok(None);
        };
        let ends = concat(&[&bounds.min, &bounds.max])?;
        // Text has no distances, so place it by rank.
        let places: Vec<Option<f64>> = match points(&ends) {
            Some(points) => points.iter().map(|point| Some(point? as f64)).collect(),
            None if ends.null_count() == ends.len() => return Ok(None),
            None => {
                let plain = if ends.data_type().is_string() {
                    cast(&ends, &DataType::Utf8)?
                } else {
                    ends.clone()
                };
                rank(&plain, None)?
                    .into_iter()
                    .enumerate()
                    .map(|(at, rank)| ends.is_valid(at).then_some(rank.into()))
                    .collect()
            }
        };
        let known = places
            .iter()
            .enumerate()
            .filter_map(|(at, place)| Some((at, (*place)?)));
        let Some(((first, least), (last, greatest))) =
            known.minmax_by(|a, b| a.1.total_cmp(&b.1)).into_option()
        else {
            return Ok(None);
        };
        let (count, share) = (all.files.len(), |place: f64| {
            (place - least) / (greatest - least).max(1.0)
        });
        let file = |at: usize| MappedFile {
            from: places[at].map_or(0.0, share),
            to: places[count + at].map_or(1.0, share),
            label: format!(
                "{} to {}, {}",
                show_value(&ends, at),
                show_value(&ends, count + at),
                crate::insight::words::bytes(all.files[at].size)
            ),
            state: match at < found {
                true if lost_rows[at] || run.read.iter().any(|read| read.contains(&at)) => {
                    FileState::Read
                }
                true => FileState::Skipped,
                false => FileState::Written,
            },
        };
        Ok(Some(Self {
            column: field.name().clone(),
            least: show_value(&ends, first),
            greatest: show_value(&ends, last),
            files: (0..count).map(file).collect(),
        }))
    }
}
