//! Which tables a project's `vacuum` and `restore` may change.

use std::collections::HashSet;

use super::{Invocation, Project};
use crate::TableName;
use crate::dbt::project::NodeId;
use crate::error::{Error, Result};

impl Project {
    /// The tables of the nodes that `invocation` selects. With no selection, every table folder in
    /// the schemas that the project builds into, whatever wrote it.
    pub async fn tables(&self, invocation: &Invocation) -> Result<Vec<TableName>> {
        let (manifest, nodes) = (&self.manifest, &self.manifest.graph.nodes);
        let mut folders = self.engine.table_folders().await?;
        if invocation.selects_all() {
            let schema =
                |it: &TableName| (it.database().to_lowercase(), it.schema().to_lowercase());
            let tables = self.writers().filter_map(|id| nodes[id].table());
            let schemas: HashSet<_> = tables.map(schema).collect();
            folders.retain(|table| schemas.contains(&schema(table)));
            return Ok(folders);
        }
        let invocation = invocation.over(&manifest.flags)?;
        let mut unmatched = Vec::new();
        let selected = manifest.select(&invocation.selection(), &mut unmatched)?;
        // A mistyped `--exclude` would otherwise vacuum the very table that it was meant to protect.
        if !unmatched.is_empty() {
            return Err(Error::Config(unmatched.join("; ")));
        }
        let selected = selected
            .into_iter()
            .filter(|id| nodes[*id].source().is_none());
        let selected: HashSet<_> = selected.filter_map(|id| nodes[id].table()).collect();
        folders.retain(|table| selected.contains(table));
        if folders.is_empty() {
            return Err(Error::Config(
                "no selected node has a table in the lake; `accrete ls` shows what a selector picks"
                    .into(),
            ));
        }
        Ok(folders)
    }

    /// Fails if the project's tables are in folders that belong to another target. A run checks this itself. Call it
    /// before changing tables through the [`engine`](Self::engine).
    pub async fn check_target(&self) -> Result<()> {
        let nodes = &self.manifest.graph.nodes;
        let stored = self.writers().filter(|id| nodes[*id].resource.is_refable());
        self.manifest.guard(&stored.collect::<Vec<_>>()).await
    }

    /// The nodes that may write a table.
    fn writers(&self) -> impl Iterator<Item = NodeId> {
        let nodes = self.manifest.graph.nodes.iter().enumerate();
        nodes.filter_map(|(id, node)| node.source().is_none().then_some(id))
    }
}
