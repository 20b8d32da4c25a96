//! Commands that look at a project and write no table: `ls`, `show`, `parse`, `debug`, and SQL given inline.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use serde_json::Value as Json;

use super::warnings::{NodeWarnings, Warnings};
use super::{Invocation, Project, seed, sql_error};
use crate::Meter;
use crate::dbt::project::{
    IndirectSelection, Log, NodeKind, RenderOptions, Resource, WarnError, Warning, redact_entry,
};
use crate::error::Result;

/// What `ls --output json` gives by default.
const LISTED_KEYS: [&str; 10] = [
    "name",
    "resource_type",
    "package_name",
    "original_file_path",
    "unique_id",
    "alias",
    "source_name",
    "config",
    "tags",
    "depends_on",
];

/// How [`Project::list`] names a node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ListFormat {
    /// By a selector that chooses it.
    #[default]
    Selector,
    /// By its name.
    Name,
    /// By its file.
    Path,
    /// As an object with these keys of its entry in `manifest.json`, such as `config.materialized`.
    /// With none, dbt's usual ones.
    Json(Vec<String>),
}

/// The result of [`Project::list`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Listing {
    /// One line per selected node, sorted by unique id.
    pub lines: Vec<String>,
    /// Warnings about the project or the selection.
    pub warnings: Vec<String>,
}

/// The first rows of a query.
#[derive(Debug)]
#[non_exhaustive]
pub struct Preview {
    /// The node's name; `None` for SQL that was given inline.
    pub name: Option<String>,
    /// The rows.
    pub rows: RecordBatch,
}

impl Project {
    /// The nodes that `invocation` selects, whatever its command.
    pub fn list(&self, invocation: &Invocation, format: &ListFormat) -> Result<Listing> {
        let (manifest, invocation) = (&self.manifest, invocation.over(&self.manifest.flags)?);
        let nodes = &manifest.graph.nodes;
        let mut warnings = Warnings::of_project(manifest, &invocation)?;
        let mut selected = warnings.select(manifest)?;
        let lists_analyses =
            (invocation.resource_types.iter()).any(|it| it == "analysis" || it == "all");
        selected.retain(|id| lists_analyses || nodes[*id].resource != Resource::Analysis);
        selected.sort_by_key(|id| &nodes[*id].unique_id);
        if selected.is_empty() {
            warnings.add("NoNodesSelected", "No nodes are selected".to_owned())?;
        }
        let lines = selected.into_iter().map(|id| match format {
            ListFormat::Selector => manifest.selector_of(id),
            ListFormat::Name => manifest.search_name(id),
            ListFormat::Path => nodes[id].original_file_path.clone(),
            ListFormat::Json(keys) => {
                let mut entry = manifest.node_json(id);
                redact_entry(&mut entry);
                pick(&entry, keys).to_string()
            }
        });
        let lines = lines.collect();
        if invocation.write_json != Some(false)
            && let Err(error) = manifest.write_manifest(&HashMap::new())
        {
            warnings.add(Warning::ENGINE, error)?;
        }
        Ok(Listing {
            lines,
            warnings: warnings.kept,
        })
    }

    /// Writes `manifest.json` and returns the project's warnings, including the errors that will fail single nodes.
    pub fn parse(&self, invocation: &Invocation) -> Result<Vec<String>> {
        let invocation = invocation.over(&self.manifest.flags)?;
        let mut warnings = Warnings::of_project(&self.manifest, &invocation)?;
        for node in &self.manifest.graph.nodes {
            let fault = node
                .fault
                .iter()
                .map(|it| Warning::new(Warning::PROJECT, it));
            let own = node.known_warnings().map(|it| it.within(&node.path));
            warnings.extend(fault.chain(own))?;
        }
        if invocation.write_json != Some(false) {
            self.manifest.write_manifest(&HashMap::new())?;
        }
        Ok(warnings.kept)
    }

    /// Which warnings are errors, according to `invocation` and the project's `flags:`.
    pub fn warn_error(&self, invocation: &Invocation) -> Result<WarnError> {
        let options = WarnError::over(invocation.warn_error.as_ref(), &self.manifest.flags)?;
        Ok(options.unwrap_or_default())
    }

    /// Checks that the lake can be read, and gives the schemas that the target's database has.
    pub async fn check_lake(&self) -> Result<Vec<String>> {
        let connection = self.engine.connection();
        connection.schemas(&self.manifest.target.database).await
    }

    /// The target's database and schema.
    pub fn defaults(&self) -> (&str, &str) {
        (&self.manifest.target.database, &self.manifest.target.schema)
    }

    /// Renders `template` as if it were a model. `log` receives what it logs.
    pub async fn compile_inline(
        &self,
        invocation: &Invocation,
        template: &str,
        log: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<String> {
        let log: Log = Arc::new(log);
        let (sql, warnings) = self.inline(invocation, template, &log)?;
        warnings.check()?.into_iter().for_each(log.as_ref());
        Ok(sql)
    }

    /// What `template` renders to, and its warnings.
    fn inline(
        &self,
        invocation: &Invocation,
        template: &str,
        log: &Log,
    ) -> Result<(String, Arc<NodeWarnings>)> {
        let invocation = invocation.over(&self.manifest.flags)?;
        let warnings = NodeWarnings::new(&invocation, Arc::default(), Vec::new());
        let task = self.task(invocation, &[])?.warning(&warnings);
        let rendering = RenderOptions {
            full_refresh: task.invocation.full_refresh,
            substitute: task.substitute.clone(),
            ..task.project.rendering(&task.connection(), log)
        };
        let sql = self
            .manifest
            .render(None, "--inline", template, rendering)?;
        Ok((sql, warnings))
    }

    /// Up to `limit` rows of the query that `template` renders to.
    pub async fn show_inline(
        &self,
        invocation: &Invocation,
        template: &str,
        limit: Option<usize>,
        log: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<Preview> {
        let (log, meter): (Log, Arc<Meter>) = (Arc::new(log), Arc::default());
        let (sql, warnings) = self.inline(invocation, template, &log)?;
        let rows = self.head(&sql, limit, &meter).await?;
        warnings.extend(meter.warnings());
        warnings.check()?.into_iter().for_each(log.as_ref());
        Ok(Preview { name: None, rows })
    }

    /// Up to `limit` rows of each selected model, snapshot, seed, data test or analysis. They come
    /// from its query or file as it is now, and not from its table.
    pub async fn show(
        &self,
        invocation: &Invocation,
        limit: Option<usize>,
        log: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<Vec<Preview>> {
        let invocation = Invocation {
            indirect_selection: Some(IndirectSelection::Empty),
            ..invocation.over(&self.manifest.flags)?
        };
        let mut warnings = Warnings::of_project(&self.manifest, &invocation)?;
        let selected = warnings.select(&self.manifest)?;
        warnings.kept.into_iter().for_each(&log);
        let (task, log): (_, Log) = (self.task(invocation.clone(), &selected)?, Arc::new(log));
        let mut previews = Vec::new();
        for id in selected {
            let job = task.job(id, Arc::default(), Arc::clone(&log));
            let node = job.node();
            let rows = match &node.kind {
                NodeKind::Seed(file) => {
                    let rows = seed::read(&job, id, file).await?;
                    rows.slice(0, rows.num_rows().min(limit.unwrap_or(usize::MAX)))
                }
                NodeKind::Model(_) | NodeKind::Test(_) | NodeKind::Analysis => {
                    let sql = job.query().await?;
                    self.head(&sql, limit, &job.meter).await.map_err(|cause| {
                        let message = sql_error::message(&self.manifest, node, Some(&sql), &cause);
                        cause.with_message(message)
                    })?
                }
                _ => continue,
            };
            job.warnings.check()?.into_iter().for_each(log.as_ref());
            previews.push(Preview {
                name: Some(node.name.clone()),
                rows,
            });
        }
        Ok(previews)
    }

    async fn head(
        &self,
        sql: &str,
        limit: Option<usize>,
        meter: &Arc<Meter>,
    ) -> Result<RecordBatch> {
        seed::collect(self.engine.query_with(sql, meter).await?.limit(0, limit)?).await
    }
}

/// The entries of `node` that `keys` name, with dots between their levels.
fn pick(node: &Json, keys: &[String]) -> Json {
    let keys = match keys {
        [] => LISTED_KEYS.to_vec(),
        _ => keys
            .iter()
            .flat_map(|keys| keys.split_whitespace())
            .collect(),
    };
    let entry = |key: &str| {
        let value = key
            .split('.')
            .try_fold(node, |outer, part| outer.get(part))?;
        Some((key.to_owned(), value.clone()))
    };
    Json::Object(keys.into_iter().filter_map(entry).collect())
}
