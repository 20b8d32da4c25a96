//! The nodes of a project's graph.

use std::path::PathBuf;

use super::config::Config;
use super::materialization::Materialization;
use super::warning::Warning;
use crate::TableName;
use crate::dbt::template::{Dependency, Map, Overrides, Relation};

/// An index into [`super::Graph::nodes`].
pub(crate) type NodeId = usize;

/// dbt's `resource_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Resource {
    Model,
    Snapshot,
    Seed,
    Test,
    UnitTest,
    Source,
    Analysis,
    Exposure,
    Operation,
    SemanticModel,
    Metric,
    SavedQuery,
}

impl Resource {
    pub(crate) const ALL: [Self; 12] = [
        Self::Model,
        Self::Snapshot,
        Self::Seed,
        Self::Test,
        Self::UnitTest,
        Self::Source,
        Self::Analysis,
        Self::Exposure,
        Self::Operation,
        Self::SemanticModel,
        Self::Metric,
        Self::SavedQuery,
    ];

    /// As dbt spells it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Snapshot => "snapshot",
            Self::Seed => "seed",
            Self::Test => "test",
            Self::UnitTest => "unit_test",
            Self::Source => "source",
            Self::Analysis => "analysis",
            Self::Exposure => "exposure",
            Self::Operation => "operation",
            Self::SemanticModel => "semantic_model",
            Self::Metric => "metric",
            Self::SavedQuery => "saved_query",
        }
    }

    /// Whether `ref` can name it.
    pub(crate) fn is_refable(self) -> bool {
        matches!(self, Self::Model | Self::Snapshot | Self::Seed)
    }

    /// Whether it belongs to dbt's semantic layer.
    pub(crate) fn is_semantic(self) -> bool {
        matches!(self, Self::SemanticModel | Self::Metric | Self::SavedQuery)
    }

    pub(crate) fn is_test(self) -> bool {
        matches!(self, Self::Test | Self::UnitTest)
    }
}

/// Something that the project or one of its packages defines.
pub(crate) struct Node {
    /// As in dbt, such as `model.<package>.<name>` or `source.<package>.<source>.<name>`.
    pub(crate) unique_id: String,
    pub(crate) name: String,
    pub(crate) resource: Resource,
    /// The name of the project or package that defines it.
    pub(crate) package: String,
    /// The package, the folders and the name.
    pub(crate) fqn: Vec<String>,
    /// The file that defines it, from the root project's folder. This is the one for messages.
    pub(crate) path: String,
    /// The same file from its package's folder: dbt's `original_file_path`.
    pub(crate) original_file_path: String,
    /// dbt's `path`, which mostly starts below the search path, as in `staging/orders.sql`.
    pub(crate) relative_path: String,
    /// The template of a model, snapshot, data test, analysis or operation, and else empty.
    pub(crate) code: String,
    pub(crate) tags: Vec<String>,
    pub(crate) config: Config,
    pub(crate) description: String,
    /// As declared in a properties file.
    pub(crate) columns: Vec<Column>,
    pub(crate) parents: Vec<NodeId>,
    /// An error message, with its file. It fails this node when it is run or read, and not the whole load.
    pub(crate) fault: Option<String>,
    /// Warnings about its config, shown when the node runs.
    pub(crate) warnings: Vec<String>,
    /// What its template gave to `exceptions.warn` while it was parsed.
    pub(super) template_warnings: Vec<String>,
    pub(crate) kind: NodeKind,
    /// Its calls of `ref` and `source`, in order.
    pub(super) dependencies: Vec<Dependency>,
    pub(super) written: ManifestFields,
}

/// The fields that only `manifest.json` and `state:modified` need.
#[derive(Default)]
pub(super) struct ManifestFields {
    /// The properties file that describes it, from its package's folder.
    pub(super) patch_path: Option<String>,
    /// Its rendered entry in that file, without the keys that are parsed into [`Node`].
    pub(super) entry: Map,
    /// The ids of the macros that its code and hooks called during parsing. They may repeat.
    pub(super) macros: Vec<String>,
    /// The name that an ephemeral model's table would have.
    pub(super) alias: Option<String>,
}

pub(crate) enum NodeKind {
    /// A model or a snapshot.
    Model(ModelNode),
    Seed(SeedNode),
    Test(TestNode),
    UnitTest(UnitTestNode),
    Source(SourceNode),
    /// Compiled, and never run.
    Analysis,
    Exposure,
    /// A semantic model, metric or saved query, which is only listed.
    Semantic,
    /// One entry of `on-run-start` or `on-run-end`.
    Operation(RunPhase),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunPhase {
    Start,
    End,
}

/// A column under `columns:`.
#[derive(Debug, Clone, Default)]
pub(crate) struct Column {
    pub(crate) name: String,
    pub(crate) data_type: Option<String>,
    pub(crate) description: String,
    pub(crate) quote: Option<bool>,
    pub(crate) tags: Vec<String>,
    pub(crate) meta: Map,
    pub(crate) constraints: Vec<Constraint>,
    /// The rest of its entry, such as `granularity`.
    pub(super) others: Map,
}

/// An entry of `constraints:`, on a column or on a model.
#[derive(Debug, Clone)]
pub(crate) struct Constraint {
    pub(crate) kind: ConstraintKind,
    pub(crate) name: Option<String>,
    pub(crate) expression: Option<String>,
    /// For a column's own constraint, that column.
    pub(crate) columns: Vec<String>,
    /// What a foreign key points to, as written: `ref('customers')`.
    pub(crate) to: Option<String>,
    pub(crate) to_columns: Vec<String>,
    /// `warn_unenforced` and `warn_unsupported`, which only the manifest shows.
    pub(super) warns: [bool; 2],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConstraintKind {
    NotNull,
    Unique,
    PrimaryKey,
    ForeignKey,
    Check,
    Custom,
}

/// One `pre_hook` or `post_hook`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Hook {
    /// A template, rendered in the node's context when it runs.
    pub(crate) sql: String,
    pub(crate) transaction: bool,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Hooks {
    pub(crate) pre: Vec<Hook>,
    pub(crate) post: Vec<Hook>,
}

/// A model or a snapshot.
pub(crate) struct ModelNode {
    pub(crate) table: TableName,
    /// Whether a `ref` reads a stored table, as opposed to a query. That holds even if the config is invalid.
    pub(crate) is_stored: bool,
    /// An `Err` holds the same message as [`Node::fault`].
    pub(crate) materialization: Result<Materialization, String>,
    pub(crate) hooks: Hooks,
    /// Whether the query must give exactly [`Node::columns`], with their types and constraints.
    pub(crate) contract_enforced: bool,
    /// The model-level constraints. Column-level ones are in [`Column::constraints`].
    pub(crate) constraints: Vec<Constraint>,
    pub(crate) version: Option<ModelVersion>,
}

/// Which version of a model this is, as text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ModelVersion {
    pub(crate) this: String,
    pub(crate) latest: String,
}

pub(crate) struct SeedNode {
    pub(crate) table: TableName,
    /// Absolute.
    pub(crate) file: PathBuf,
    /// SQL types, by column name.
    pub(crate) column_types: Vec<(String, String)>,
    /// `None` unless the config sets one.
    pub(crate) delimiter: Option<String>,
    pub(crate) full_refresh: Option<bool>,
    pub(crate) hooks: Hooks,
}

/// A data test. Its [`Node::code`] renders to the query for the failing rows, with `where` applied.
pub(crate) struct TestNode {
    /// Where failures are stored, and what `this` is.
    pub(crate) table: TableName,
    pub(crate) severity: Severity,
    /// The rest of a condition on the result of `fail_calc`, such as `!= 0`.
    pub(crate) warn_if: String,
    pub(crate) error_if: String,
    pub(crate) fail_calc: String,
    pub(crate) limit: Option<u64>,
    /// `None` leaves it to `--store-failures`.
    pub(crate) store_failures: Option<StoreFailures>,
    pub(crate) refresh_mode: crate::strategy::RefreshMode,
    /// `None` for a singular test.
    pub(crate) generic: Option<GenericTest>,
}

impl TestNode {
    /// Whether `fail_calc` and both thresholds have their defaults.
    pub(crate) fn fails_on_any_row(&self) -> bool {
        [&self.fail_calc, &self.warn_if, &self.error_if] == ["count(*)", "!= 0", "!= 0"]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Severity {
    Warn,
    Error,
}

/// `store_failures` and `store_failures_as` together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreFailures {
    No,
    Table,
    View,
}

/// The use of a `{% test %}` in a properties file.
pub(crate) struct GenericTest {
    /// Such as `unique`.
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) column: Option<String>,
    /// Its arguments as written, with `model` and `column_name`.
    pub(crate) kwargs: Map,
    /// The settings in its entry.
    pub(super) settings: Map,
    /// The YAML entry that declares it, such as `models.orders`.
    pub(super) file_key: String,
    /// The call of `ref` or `source` for that entry.
    pub(super) subject: Dependency,
}

pub(crate) struct UnitTestNode {
    /// The model under test, which is also the only parent.
    pub(crate) model: NodeId,
    pub(crate) given: Vec<Given>,
    pub(crate) expect: Fixture,
    pub(crate) overrides: Overrides,
}

/// The mock rows for one input of the model under test.
pub(crate) struct Given {
    /// A model, snapshot, seed or source. For `input: this`, the model under test.
    pub(crate) input: NodeId,
    pub(crate) rows: Fixture,
}

/// Rows of a unit test. Fixture files, and seeds given without rows, have already been read.
#[derive(Debug, Clone)]
pub(crate) enum Fixture {
    /// From the formats `dict` and `csv`. A CSV cell is text, or null where it is empty.
    Rows(Vec<Map>),
    /// A query, with no Jinja.
    Sql(String),
}

pub(crate) struct SourceNode {
    pub(crate) source_name: String,
    pub(crate) database: String,
    pub(crate) schema: String,
    pub(crate) identifier: String,
    /// An error is a message, with its file, that fails the nodes that read this source.
    pub(crate) relation: Result<Relation, String>,
    pub(crate) freshness: Freshness,
}

/// How old a source's newest row may be. With neither threshold, it is not checked.
#[derive(Debug, Clone, Default)]
pub(crate) struct Freshness {
    pub(crate) warn_after: Option<Age>,
    pub(crate) error_after: Option<Age>,
    /// Whether the setting of highest precedence is `freshness: null`.
    pub(crate) is_off: bool,
    /// A SQL condition on the rows that count.
    pub(crate) filter: Option<String>,
    /// A column or an expression.
    pub(crate) loaded_at_field: Option<String>,
    /// A template, in which `this` is the source.
    pub(crate) loaded_at_query: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Age {
    pub(crate) count: u32,
    /// `minute`, `hour` or `day`.
    pub(crate) period: &'static str,
    pub(crate) seconds: u64,
}

impl Node {
    /// A model or a snapshot.
    pub(crate) fn model(&self) -> Option<&ModelNode> {
        match &self.kind {
            NodeKind::Model(model) => Some(model),
            _ => None,
        }
    }

    pub(crate) fn source(&self) -> Option<&SourceNode> {
        match &self.kind {
            NodeKind::Source(source) => Some(source),
            _ => None,
        }
    }

    pub(crate) fn generic_test(&self) -> Option<&GenericTest> {
        match &self.kind {
            NodeKind::Test(test) => test.generic.as_ref(),
            _ => None,
        }
    }

    pub(crate) fn version(&self) -> Option<&ModelVersion> {
        self.model()?.version.as_ref()
    }

    /// The table of a model, snapshot or seed, or the one for a data test's failures.
    pub(crate) fn table(&self) -> Option<&TableName> {
        match &self.kind {
            NodeKind::Model(ModelNode { table, .. })
            | NodeKind::Seed(SeedNode { table, .. })
            | NodeKind::Test(TestNode { table, .. }) => Some(table),
            _ => None,
        }
    }

    pub(crate) fn hooks(&self) -> Option<&Hooks> {
        match &self.kind {
            NodeKind::Model(ModelNode { hooks, .. }) | NodeKind::Seed(SeedNode { hooks, .. }) => {
                Some(hooks)
            }
            _ => None,
        }
    }

    /// The warnings that are known before it runs.
    pub(crate) fn known_warnings(&self) -> impl Iterator<Item = Warning> {
        let of_config = (self.warnings.iter()).map(|it| Warning::new(Warning::CONFIG, it));
        of_config.chain((self.template_warnings.iter()).map(|it| Warning::new(Warning::JINJA, it)))
    }

    /// The group that it belongs to by its own config.
    pub(super) fn group(&self) -> Option<&str> {
        self.config.get("group")?.as_str()
    }

    /// Who may `ref` a model: `private`, `protected` or `public`.
    pub(super) fn access(&self) -> &str {
        let access = self.config.get("access").and_then(|access| access.as_str());
        access.unwrap_or("protected")
    }

    /// The path of its compiled SQL below `target/compiled/`. Parts such as `..` are dropped, so it stays inside.
    pub(crate) fn compiled_path(&self) -> String {
        let own_file = match &self.kind {
            // Their file may define several nodes.
            NodeKind::Test(TestNode {
                generic: Some(_), ..
            })
            | NodeKind::Operation(_) => Some(self.relative_path.clone()),
            NodeKind::UnitTest(_) => Some(format!("{}.sql", self.name)),
            _ if self.resource == Resource::Snapshot => Some(format!("{}.sql", self.name)),
            _ => None,
        };
        let own_file = own_file.unwrap_or_default();
        let parts = [&self.package, &self.original_file_path, &own_file];
        (parts.into_iter())
            .flat_map(|part| part.split(['/', '\\']))
            .filter(|part| !matches!(*part, "" | "." | "..") && !part.ends_with(':'))
            .collect::<Vec<_>>()
            .join("/")
    }

    pub(crate) fn is_ephemeral(&self) -> bool {
        self.model().is_some_and(ModelNode::is_ephemeral)
    }
}

impl ModelNode {
    /// Also true if the config is invalid, so that the command runs the node and reports the error.
    pub(crate) fn may_be_stored(&self) -> bool {
        matches!(
            self.materialization,
            Ok(Materialization::Stored(_)) | Err(_)
        )
    }

    pub(crate) fn is_ephemeral(&self) -> bool {
        matches!(self.materialization, Ok(Materialization::Ephemeral))
    }
}
