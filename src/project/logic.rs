//! A model's logic as text, which stays the same for as long as a full refresh would compute the same.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;

use super::compile::{Purpose, Rendering};
use super::node::NodeId;
use super::{Manifest, Materialization};
use crate::sql::without_layout;

impl Manifest {
    /// The words of the queries of the model and of the views under it, as a full refresh renders
    /// them on a stopped clock. It runs no query. `None` if some template cannot be rendered so.
    pub(crate) fn logic(self: &Arc<Self>, id: NodeId) -> Option<String> {
        let nodes = &self.graph.nodes;
        let (mut parts, mut seen, mut pending) = (Vec::new(), BTreeSet::from([id]), vec![id]);
        while let Some(id) = pending.pop() {
            parts.push(self.words(id)?);
            let is_view = |parent: &NodeId| nodes[*parent].model().is_some_and(|it| !it.is_stored);
            pending.extend(
                nodes[id]
                    .parents
                    .iter()
                    .copied()
                    .filter(|it| is_view(it) && seen.insert(*it)),
            );
        }
        Some(parts.into_iter().sorted().join("\n"))
    }

    fn words(self: &Arc<Self>, id: NodeId) -> Option<String> {
        let node = &self.graph.nodes[id];
        let rendering = Rendering {
            stops_clock: true,
            batch: match &node.model()?.materialization {
                Ok(Materialization::Stored(stored)) => stored.fixed_batch(),
                _ => None,
            },
            ..Rendering::default()
        };
        // With no connection, a template that asks the lake fails. Its answers are data, not logic.
        let (mut sql, is_whole) = match self.compile_to(Purpose::Read, id, rendering.clone()) {
            Ok(compiled) => (compiled.sql, true),
            Err(_) => (
                self.compile_to(Purpose::Outline, id, rendering).ok()?.sql,
                false,
            ),
        };
        let parents = node.parents.iter().map(|parent| &self.graph.nodes[*parent]);
        // Nor is it logic where a source's files lie.
        for (parent, source) in parents
            .clone()
            .filter_map(|it| Some((it, it.source()?.relation.as_ref().ok()?)))
        {
            sql = sql.replace(&source.sql, &crate::sql::quote(&parent.unique_id));
        }
        let inputs = parents
            .filter(|_| !is_whole)
            .map(|parent| &parent.unique_id)
            .sorted()
            .join(" ");
        Some(without_layout(&sql)? + &inputs)
    }
}
