//! The selected models as engine [`Model`]s, for `explain`, `audit`, `advise` and `report`.

use std::collections::HashSet;
use std::sync::Arc;

use super::contract::Contract;
use super::task::NodeRun;
use super::warnings::Warnings;
use super::{Invocation, Project, materialize, sql_error};
use crate::dbt::project::{Log, Manifest, Materialization, Node, StoredConfig};
use crate::error::{Error, Result};
use crate::{Engine, Model, RunOptions};

/// A selected model or snapshot.
pub(crate) struct SelectedModel {
    job: NodeRun,
    /// The same node, rendered with a frozen clock.
    twin: NodeRun,
}

impl Project {
    pub(crate) fn manifest(&self) -> &Arc<Manifest> {
        &self.manifest
    }

    /// The selected models and snapshots, parents first. A selector that matches nothing is an error.
    pub(crate) fn selected_models(&self, invocation: &Invocation) -> Result<Vec<SelectedModel>> {
        let (graph, invocation) = (&self.manifest.graph, invocation.over(&self.manifest.flags)?);
        Warnings::of_project(&self.manifest, &invocation)?;
        let mut unmatched = Vec::new();
        let selected: HashSet<_> = self
            .manifest
            .select(&invocation.selection(), &mut unmatched)?
            .into_iter()
            .collect();
        if !unmatched.is_empty() {
            return Err(Error::Config(unmatched.join("; ")));
        }
        let mut ids = graph.sorted();
        ids.retain(|id| selected.contains(id) && graph.nodes[*id].model().is_some());
        let stopped = Self {
            freezes_clock: true,
            ..self.clone()
        };
        let (task, twin) = (
            self.task(invocation.clone(), &ids)?,
            stopped.task(invocation, &ids)?,
        );
        let log: Log = Arc::new(drop);
        let subject = |id| SelectedModel {
            job: task.job(id, Arc::default(), log.clone()),
            twin: twin.job(id, Arc::default(), log.clone()),
        };
        Ok(ids.into_iter().map(subject).collect())
    }
}

impl SelectedModel {
    pub fn node(&self) -> &Node {
        self.job.node()
    }

    /// `None` for a view or an ephemeral model.
    pub fn stored(&self) -> Result<Option<&StoredConfig>> {
        let node = self.node();
        match (&node.fault, node.model().map(|it| &it.materialization)) {
            (Some(fault), _) | (_, Some(Err(fault))) => Err(Error::Config(fault.clone())),
            (_, Some(Ok(Materialization::Stored(stored)))) => Ok(Some(stored)),
            _ => Ok(None),
        }
    }

    /// The engine, the model and the options of its next run.
    pub fn typed(&self, stored: &StoredConfig) -> Result<(Engine, Model, RunOptions)> {
        typed(&self.job, stored)
    }

    /// Like [`typed`](Self::typed), with a frozen clock.
    pub fn twin(&self, stored: &StoredConfig) -> Result<(Engine, Model, RunOptions)> {
        typed(&self.twin, stored)
    }

    /// The model's key: its `unique_key`, or else a column with a `unique` test.
    pub fn key(&self, stored: &StoredConfig) -> Vec<String> {
        if !stored.unique_key.is_empty() {
            return stored.unique_key.clone();
        }
        let graph = &self.job.manifest().graph;
        let tests = graph.children[self.job.id]
            .iter()
            .map(|id| &graph.nodes[*id]);
        let mut tests = tests
            .filter(|test| !test.config.is_set("where"))
            .filter_map(Node::generic_test);
        let unique = tests.find(|test| test.name == "unique");
        unique
            .and_then(|test| test.column.clone())
            .into_iter()
            .collect()
    }

    /// `error` as a run would word it.
    pub fn message(&self, error: &Error) -> String {
        Project::reword(sql_error::message(
            self.job.manifest(),
            self.node(),
            self.job.last_sql().as_deref(),
            error,
        ))
    }
}

fn typed(job: &NodeRun, stored: &StoredConfig) -> Result<(Engine, Model, RunOptions)> {
    let (project, options) = (&job.task.project, job.options(stored));
    let no_model = || Error::Config(format!("{} is no model", job.node().name));
    let node = job.node().model().ok_or_else(no_model)?;
    let contract = Contract::of(job, node)?.map(Arc::new);
    let model = job.guarded(job.model(node, stored, contract.clone()), contract)?;
    let (hooks, model) = materialize::configured(
        project,
        job.id,
        stored,
        model,
        options.full_refresh,
        &job.log,
    )?;
    Ok((project.engine.clone(), hooks.attach(model), options))
}
