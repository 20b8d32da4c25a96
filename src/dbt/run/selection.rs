//! Decides which nodes and hooks a command runs, and checks that their target may write them.

use std::ops::Range;

use super::warnings::Warnings;
use super::{Command, Event, Invocation, data_test};
use crate::dbt::project::{Manifest, Node, NodeId, NodeKind, Resource, RunPhase, StoreFailures};
use crate::error::{Error, Result};

pub(super) struct RunPlan {
    /// Sorted.
    pub nodes: Vec<NodeId>,
    /// Those of `on-run-start`, then those of `on-run-end`.
    pub hooks: Vec<NodeId>,
    pub warnings: Vec<String>,
}

impl RunPlan {
    pub async fn new(manifest: &Manifest, invocation: &Invocation) -> Result<Self> {
        if let Some(Range { start, end }) = &invocation.event_time
            && start >= end
        {
            return Err(Error::Config(format!(
                "--event-time-start ({start}) must be before --event-time-end ({end}), which is not included"
            )));
        }
        let (graph, command) = (&manifest.graph, invocation.command);
        let mut warnings = Warnings::of_project(manifest, invocation)?;
        let mut nodes = Vec::new();
        if command != Command::RunOperation {
            nodes = select(manifest, invocation, &mut warnings)?;
        }
        // A retry may have nothing left but a hook.
        let is_idle = nodes
            .iter()
            .all(|id| graph.nodes[*id].resource == Resource::Operation);
        let freshness_has_hooks = manifest.flags.get("source_freshness_run_project_hooks");
        let has_hooks = !nodes.is_empty()
            && match command {
                Command::Compile | Command::Optimize => false,
                Command::Freshness => freshness_has_hooks.is_none_or(|on| *on != false),
                _ => true,
            };
        let phases = [RunPhase::Start, RunPhase::End]
            .into_iter()
            .filter(|_| has_hooks);
        let hooks: Vec<_> = phases.flat_map(|phase| graph.operations(phase)).collect();
        nodes.retain(|id| graph.nodes[*id].resource != Resource::Operation);
        if is_idle && hooks.is_empty() && command != Command::RunOperation {
            let kind = match command {
                Command::Seed => "seed",
                Command::Snapshot => "snapshot",
                Command::Test => "test",
                Command::Freshness => "source with a `freshness`",
                _ => "model",
            };
            warnings.add(
                "NothingToDo",
                format!("Nothing to do: no {kind} is selected"),
            )?;
        }
        // A macro or a hook may write to any table.
        let may_write_all = command == Command::RunOperation || !hooks.is_empty();
        let written: Vec<NodeId> = (graph.nodes.iter().enumerate())
            .filter(|(id, node)| match &node.kind {
                _ if node.resource.is_refable() && may_write_all => true,
                _ if command == Command::Compile || nodes.binary_search(id).is_err() => false,
                NodeKind::Test(test) => data_test::storage(test, invocation) != StoreFailures::No,
                _ => node.resource.is_refable(),
            })
            .map(|(id, _)| id)
            .collect();
        if !written.is_empty() {
            manifest.guard(&written).await?;
        }
        Ok(Self {
            nodes,
            hooks,
            warnings: warnings.kept,
        })
    }

    pub fn event(&self, manifest: &Manifest) -> Event<'static> {
        let count = |kinds: &[Resource]| {
            let nodes = self.nodes.iter().map(|id| &manifest.graph.nodes[*id]);
            nodes.filter(|node| kinds.contains(&node.resource)).count()
        };
        Event::Planned {
            models: count(&[Resource::Model, Resource::Analysis]),
            snapshots: count(&[Resource::Snapshot]),
            seeds: count(&[Resource::Seed]),
            tests: count(&[Resource::Test, Resource::UnitTest]),
            sources: count(&[Resource::Source]),
            hooks: self.hooks.len(),
        }
    }
}

/// The chosen nodes that the command acts on, sorted.
fn select(
    manifest: &Manifest,
    invocation: &Invocation,
    warnings: &mut Warnings<'_>,
) -> Result<Vec<NodeId>> {
    let mut chosen = match &invocation.unfinished {
        None => warnings.select(manifest)?,
        Some(unfinished) => {
            let mut ids = Vec::new();
            for unique_id in unfinished.keys() {
                match manifest.graph.by_id(unique_id) {
                    Some(id) => ids.push(id),
                    None => warnings.add(
                        "NodeNotFoundOrDisabled",
                        format!("{unique_id} is no longer in the project, and is not retried"),
                    )?,
                }
            }
            ids
        }
    };
    chosen.retain(|id| acts_on(invocation.command, &manifest.graph.nodes[*id]));
    chosen.sort_unstable();
    Ok(chosen)
}

fn acts_on(command: Command, node: &Node) -> bool {
    let resource = node.resource;
    match command {
        _ if resource == Resource::Operation => true,
        Command::Build => (resource.is_refable() && !node.is_ephemeral()) || resource.is_test(),
        Command::Run => resource == Resource::Model && !node.is_ephemeral(),
        Command::Seed => resource == Resource::Seed,
        Command::Snapshot => resource == Resource::Snapshot,
        Command::Test => resource.is_test(),
        Command::Freshness => node.source().is_some_and(|source| {
            source.freshness.warn_after.is_some() || source.freshness.error_after.is_some()
        }),
        Command::Optimize => {
            resource == Resource::Seed || node.model().is_some_and(|model| model.may_be_stored())
        }
        Command::Compile => {
            node.model().is_some() || matches!(resource, Resource::Test | Resource::Analysis)
        }
        Command::RunOperation => false,
    }
}
