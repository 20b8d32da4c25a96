//! The vertices of a project's graph.

use super::config::Config;
use super::materialization::Materialization;
use crate::TableName;
use crate::template::Relation;

/// A node's place in [`super::Manifest::nodes`].
pub(crate) type NodeId = usize;

/// An enabled model, snapshot or source.
pub(crate) struct Node {
    /// `model.<project>.<name>`, `snapshot.<project>.<name>` or `source.<project>.<source>.<name>`.
    pub(crate) unique_id: String,
    pub(crate) name: String,
    /// The project, the folders and the name.
    pub(super) fqn: Vec<String>,
    /// The file that defines it, relative to the project.
    pub(crate) path: String,
    pub(super) tags: Vec<String>,
    pub(super) config: Config,
    pub(crate) parents: Vec<NodeId>,
    pub(crate) kind: NodeKind,
}

pub(crate) enum NodeKind {
    Model(ModelNode),
    Source(SourceNode),
}

/// The kinds of node that have a query, and that `ref` can name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resource {
    Model,
    Snapshot,
}

impl Resource {
    /// dbt's `resource_type`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Snapshot => "snapshot",
        }
    }
}

/// A model or a snapshot.
pub(crate) struct ModelNode {
    pub(crate) resource: Resource,
    pub(crate) table: TableName,
    pub(super) template: String,
    /// Whether readers get the stored table. They do even if the model cannot be built just now.
    pub(super) is_stored: bool,
    /// An error is a message, with its file, that fails this model alone when it is run or read.
    pub(crate) materialization: Result<Materialization, String>,
    /// Shown when the model runs.
    pub(crate) warnings: Vec<String>,
}

pub(crate) struct SourceNode {
    pub(super) source_name: String,
    /// An error is a message, with its file, that fails the models that read this source.
    pub(super) relation: Result<Relation, String>,
}

impl Node {
    pub(crate) fn model(&self) -> Option<&ModelNode> {
        match &self.kind {
            NodeKind::Model(model) => Some(model),
            NodeKind::Source(_) => None,
        }
    }

    pub(crate) fn is_snapshot(&self) -> bool {
        self.model()
            .is_some_and(|model| model.resource == Resource::Snapshot)
    }

    pub(super) fn source(&self) -> Option<&SourceNode> {
        match &self.kind {
            NodeKind::Source(source) => Some(source),
            NodeKind::Model(_) => None,
        }
    }
}

impl ModelNode {
    /// A model whose config is at fault counts too, so that the fault is reported.
    pub(crate) fn is_stored(&self) -> bool {
        matches!(
            self.materialization,
            Ok(Materialization::Stored(_)) | Err(_)
        )
    }

    pub(crate) fn is_ephemeral(&self) -> bool {
        matches!(self.materialization, Ok(Materialization::Ephemeral))
    }
}

/// Something that `ref` can name but that this version cannot build.
pub(super) struct Unbuilt {
    /// `seed` or `versioned model`.
    pub(super) kind: &'static str,
    pub(super) name: String,
    pub(super) path: String,
}
