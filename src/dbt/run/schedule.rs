//! The scheduler: a node starts once its ancestors are done and a thread is free.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::Command;
use super::results::{Event, NodeResult, Status};
use super::task::RunContext;
use crate::dbt::project::{NodeId, Order};
use crate::{Meter, redact};

/// Tracks which nodes may start. Unselected nodes pass through it too, so that order and failures propagate across
/// them.
struct Frontier {
    children: Vec<Vec<NodeId>>,
    unfinished_parents: Vec<usize>,
    failed_ancestor: Vec<Option<NodeId>>,
    ready: BTreeSet<NodeId>,
}

impl Frontier {
    fn new(order: Order) -> Self {
        let unfinished_parents: Vec<_> = order.parents.iter().map(Vec::len).collect();
        Self {
            children: order.children,
            ready: (0..unfinished_parents.len())
                .filter(|id| unfinished_parents[*id] == 0)
                .collect(),
            failed_ancestor: vec![None; unfinished_parents.len()],
            unfinished_parents,
        }
    }

    /// `failure` is the node itself or an ancestor, if either failed.
    fn finish(&mut self, id: NodeId, failure: Option<NodeId>) {
        for &child in &self.children[id] {
            self.failed_ancestor[child] = self.failed_ancestor[child].or(failure);
            self.unfinished_parents[child] -= 1;
            if self.unfinished_parents[child] == 0 {
                self.ready.insert(child);
            }
        }
    }
}

/// Runs the sorted nodes `selected`, and appends to `results`. If `results` already has a failed hook, all are skipped.
pub(super) async fn run(
    task: &RunContext,
    selected: &[NodeId],
    results: &mut Vec<NodeResult>,
    on_event: &mut impl FnMut(Event),
) {
    let (manifest, invocation) = (&task.project.manifest, &task.invocation);
    let graph = &manifest.graph;
    let cores = || match selected.len() {
        0 | 1 => 1,
        _ => std::thread::available_parallelism().map_or(1, usize::from),
    };
    let threads = (invocation.threads.filter(|threads| *threads > 0))
        .or(manifest.target.threads)
        .unwrap_or_else(cores);
    let mut frontier = Frontier::new(graph.order(selected, invocation.command == Command::Build));
    let mut free_slots: BTreeSet<usize> = (1..=threads.min(selected.len()).max(1)).collect();
    let (mut running, mut owners) = (JoinSet::new(), HashMap::new());
    let (log_sender, mut logs) = mpsc::unbounded_channel::<(NodeId, String)>();
    let failed_hook = results.iter().find(|result| !result.is_success());
    let mut stopped_by = failed_hook.map(|result| result.name.clone());
    loop {
        while let Some(&slot) = free_slots.first()
            && let Some(id) = frontier.ready.pop_first()
        {
            let (node, failure) = (&graph.nodes[id], frontier.failed_ancestor[id]);
            let failed_name = failure.map(|failed| &graph.nodes[failed].name);
            if selected.binary_search(&id).is_err() {
                frontier.finish(id, failure);
            } else if let Some(after) = failed_name.or(stopped_by.as_ref()).cloned() {
                let result = NodeResult::new(node, Status::Skipped { after });
                on_event(Event::Finished(&result));
                results.push(result);
                frontier.finish(id, failure);
            } else {
                let meter = Arc::new(Meter::default());
                on_event(Event::Started {
                    unique_id: &node.unique_id,
                    name: &node.name,
                    meter: Arc::clone(&meter),
                });
                let sender = log_sender.clone();
                let log =
                    Arc::new(move |text: String| drop(sender.send((id, redact::message(&text)))));
                free_slots.remove(&slot);
                owners.insert(
                    running
                        .spawn(task.job(id, meter, log).run().in_current_span())
                        .id(),
                    (id, slot),
                );
            }
        }
        let joined = tokio::select! {
            // A node's messages come before its result.
            biased;
            Some((id, message)) = logs.recv() => {
                on_event(Event::Log { name: &graph.nodes[id].name, message });
                continue;
            }
            joined = running.join_next_with_id() => joined,
        };
        let Some(joined) = joined else {
            return;
        };
        let owner = joined
            .as_ref()
            .map_or_else(|error| error.id(), |(owner, _)| *owner);
        if let Some((id, slot)) = owners.remove(&owner) {
            let node = &graph.nodes[id];
            let mut result = match joined {
                Ok((_, result)) => result,
                // A panic, as in a caller's own function, fails one node and not the run.
                Err(error) => {
                    let message = format!("{}: {error}", node.path);
                    NodeResult::new(node, Status::Executed)
                        .failed(crate::Error::internal(error), message)
                }
            };
            result.thread = slot;
            free_slots.insert(slot);
            if !result.is_success() && invocation.fail_fast == Some(true) {
                stopped_by.get_or_insert_with(|| node.name.clone());
            }
            // `compile` and `optimize` do not depend on ancestors, so they go on and report every error.
            let blocks = !result.is_success()
                && !matches!(invocation.command, Command::Compile | Command::Optimize);
            frontier.finish(id, blocks.then_some(id));
            on_event(Event::Finished(&result));
            results.push(result);
        }
    }
}
