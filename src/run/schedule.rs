//! Walks the graph: a model starts once its ancestors are done and a slot is free.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Command;
use super::results::{Event, NodeResult, Status};
use super::task::Task;
use crate::Meter;
use crate::project::{Graph, NodeId};

/// Which nodes may start. Those that are not selected pass through it too, so that order and
/// failure carry across a view that lies between two selected models.
struct Frontier<'a> {
    graph: &'a Graph,
    unfinished_parents: Vec<usize>,
    failed_ancestor: Vec<Option<NodeId>>,
    ready: BTreeSet<NodeId>,
}

impl<'a> Frontier<'a> {
    fn new(graph: &'a Graph) -> Self {
        let unfinished_parents: Vec<_> =
            graph.nodes.iter().map(|node| node.parents.len()).collect();
        Self {
            graph,
            ready: (0..graph.nodes.len())
                .filter(|id| unfinished_parents[*id] == 0)
                .collect(),
            failed_ancestor: vec![None; graph.nodes.len()],
            unfinished_parents,
        }
    }

    /// `failure` is the node itself or an ancestor, if either failed.
    fn finish(&mut self, id: NodeId, failure: Option<NodeId>) {
        for &child in &self.graph.children[id] {
            self.failed_ancestor[child] = self.failed_ancestor[child].or(failure);
            self.unfinished_parents[child] -= 1;
            if self.unfinished_parents[child] == 0 {
                self.ready.insert(child);
            }
        }
    }
}

/// Runs `selected`, which is sorted, with at most `threads` models at a time.
pub(super) async fn run(
    task: &Task,
    selected: &[NodeId],
    threads: usize,
    on_event: &mut impl FnMut(Event),
) -> Vec<NodeResult> {
    let graph = &task.project.manifest.graph;
    let mut frontier = Frontier::new(graph);
    let mut free_slots: BTreeSet<usize> = (1..=threads.min(selected.len()).max(1)).collect();
    let (mut running, mut owners) = (JoinSet::new(), HashMap::new());
    let (log_sender, mut logs) = mpsc::unbounded_channel::<(NodeId, String)>();
    let mut results = Vec::with_capacity(selected.len());
    loop {
        while let Some(&slot) = free_slots.first()
            && let Some(id) = frontier.ready.pop_first()
        {
            let (node, failure) = (&graph.nodes[id], frontier.failed_ancestor[id]);
            if selected.binary_search(&id).is_err() {
                frontier.finish(id, failure);
            } else if let Some(failed) = failure {
                let after = graph.nodes[failed].name.clone();
                let result = NodeResult::new(node, Status::Skipped { after });
                on_event(Event::Finished(&result));
                results.push(result);
                frontier.finish(id, failure);
            } else {
                let meter = Arc::new(Meter::default());
                on_event(Event::Started {
                    name: &node.name,
                    meter: Arc::clone(&meter),
                });
                let sender = log_sender.clone();
                let log = Arc::new(move |message| drop(sender.send((id, message))));
                free_slots.remove(&slot);
                owners.insert(
                    running.spawn(task.clone().run(id, meter, log)).id(),
                    (id, slot),
                );
            }
        }
        let joined = tokio::select! {
            // A model's messages come before its result.
            biased;
            Some((id, message)) = logs.recv() => {
                on_event(Event::Log { name: &graph.nodes[id].name, message });
                continue;
            }
            joined = running.join_next_with_id() => joined,
        };
        let Some(joined) = joined else {
            return results;
        };
        let owner = joined
            .as_ref()
            .map_or_else(|error| error.id(), |(owner, _)| *owner);
        if let Some((id, slot)) = owners.remove(&owner) {
            let node = &graph.nodes[id];
            let mut result = match joined {
                Ok((_, result)) => result,
                // A panic, as in a caller's own function, fails one model and not the run.
                Err(error) => {
                    NodeResult::new(node, Status::Error(format!("{}: {error}", node.path)))
                }
            };
            result.thread = slot;
            free_slots.insert(slot);
            // Rendering needs no ancestor, so `compile` can report every mistake at once.
            let blocks = !result.is_success()
                && !matches!(
                    task.invocation.command,
                    Command::Compile | Command::Optimize
                );
            frontier.finish(id, blocks.then_some(id));
            on_event(Event::Finished(&result));
            results.push(result);
        }
    }
}
