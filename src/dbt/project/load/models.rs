//! Models, snapshots and seeds: the nodes that `ref` can name.

use itertools::Itertools;
use serde_json::Value as Json;

use super::columns;
use super::parser::{NodeParser, ParseOptions, ParsedNodes, warn_of_typos};
use super::properties::{NodePatch, Properties};
use crate::TableName;
use crate::dbt::project::config::Config;
use crate::dbt::project::files::ProjectFile;
use crate::dbt::project::materialization::Materialization;
use crate::dbt::project::naming::Naming;
use crate::dbt::project::node::{
    Hook, Hooks, ModelNode, ModelVersion, Node, NodeKind, Resource, SeedNode,
};
use crate::dbt::project::yaml;
use crate::dbt::template::{Dependency, Map, snapshot_blocks};
use crate::error::Result;

/// Finds a node's YAML entry, by its resource type and the stem of its file.
pub(super) type PatchLookup<'a> = &'a dyn Fn(Resource, &str) -> Option<&'a NodePatch<'a>>;

impl NodeParser<'_> {
    pub(super) fn models(&self, described: PatchLookup, found: &mut ParsedNodes) -> Result<()> {
        for file in &self.package.models {
            if !file.is_sql() && file.extension != "py" {
                continue;
            }
            let described = described(Resource::Model, &file.stem);
            let version = described.and_then(|it| Some((&it.entry.name, it.version.clone()?)));
            let mut node = match &version {
                None => self.node(Resource::Model, file, &[&file.stem]),
                Some((name, version)) => {
                    let suffix = format!("v{}", version.this);
                    let mut node = self.node(Resource::Model, file, &[name, &suffix]);
                    node.unique_id = format!("model.{}.{name}.{suffix}", node.package);
                    node.name.clone_from(name);
                    node
                }
            };
            node.code = file.read()?;
            self.model(node, described, version.map(|(_, it)| it), found)?;
        }
        Ok(())
    }

    /// The `{% snapshot %}` blocks, and the YAML entries that have a `relation`.
    pub(super) fn snapshots(
        &self,
        properties: &Properties,
        described: PatchLookup,
        found: &mut ParsedNodes,
    ) -> Result<()> {
        for file in self.package.snapshots.iter().filter(|file| file.is_sql()) {
            let text = file.read()?;
            let blocks = snapshot_blocks(&file.path, &text)?;
            if blocks.is_empty() && !text.trim().is_empty() {
                found.warnings.push(format!(
                    "{}: there is no {{% snapshot name %}} block, so the file has no effect",
                    file.path
                ));
            }
            for (name, code) in blocks {
                // A file may hold several snapshots, so dbt adds the file's name to the fqn.
                let mut node = self.node(Resource::Snapshot, file, &[&file.stem, &name]);
                node.code = code;
                self.model(node, described(Resource::Snapshot, &name), None, found)?;
            }
        }
        for ((resource, name), described) in &properties.described {
            let relation = described
                .entry
                .fields
                .get("relation")
                .and_then(Json::as_str);
            let Some(relation) = relation.filter(|_| *resource == Resource::Snapshot) else {
                continue;
            };
            let mut node = self.node(Resource::Snapshot, described.entry.file, &[name]);
            let function = relation.split_once('(').map(|(it, _)| it.trim());
            if !matches!(function, Some("ref" | "source")) {
                let cause =
                    "`relation` must be ref('model') or source('source', 'table'), with no braces";
                return Err(self.fail_node(&node, cause.to_owned()));
            }
            node.code = format!("select * from {{{{ {relation} }}}}");
            node.relative_path = format!("{}/{name}.sql", node.relative_path);
            self.model(node, Some(described), None, found)?;
        }
        Ok(())
    }

    fn model(
        &self,
        mut node: Node,
        described: Option<&NodePatch>,
        version: Option<ModelVersion>,
        found: &mut ParsedNodes,
    ) -> Result<()> {
        if let Some(described) = described {
            described.apply_to(&mut node);
        }
        let is_python = node.path.ends_with(".py");
        if node.resource == Resource::Snapshot {
            node.config.set_default("materialized", "snapshot");
        } else if is_python {
            (node.config).apply(&Map::from_iter([(
                "materialized".to_owned(),
                "table".into(),
            )]));
            let calls = self.record(&node, &python_calls(&node.code), None);
            node.dependencies = calls.dependencies;
        }
        let finish = ParseOptions {
            version: version.as_ref().map(|version| version.this.as_str()),
            skips_render: is_python,
            ..ParseOptions::default()
        };
        let Some(mut table) = self.parse(&mut node, finish, found)? else {
            return Ok(());
        };
        let mut model = ModelNode {
            table: table.clone(),
            is_stored: false,
            materialization: Ok(Materialization::View),
            hooks: Hooks::default(),
            contract_enforced: false,
            constraints: Vec::new(),
            version,
        };
        let read = match is_python {
            true => Err("Python models are not supported; write it in SQL".to_owned()),
            false => self.read_model(&mut node, &mut model),
        };
        if let (Err(cause), None) = (read, &node.fault) {
            node.fault = Some(self.fail_node(&node, cause).to_string());
        }
        if let Some(fault) = &node.fault {
            model.materialization = Err(fault.clone());
        }
        model.is_stored = match &model.materialization {
            Ok(materialization) => matches!(materialization, Materialization::Stored(_)),
            Err(_) => matches!(
                node.config.get("materialized").and_then(Json::as_str),
                Some("table" | "incremental" | "snapshot" | "external")
            ),
        };
        if model.is_ephemeral() {
            node.written.alias = Some(table.name().to_owned());
            // An ephemeral model has no table, so give it a name that cannot clash with one.
            let own = node
                .unique_id
                .split('.')
                .skip(1 + usize::from(self.is_root()));
            let name = format!("__dbt__cte__{}", own.format("_"));
            table = TableName::new(table.database(), table.schema(), &name)?;
        }
        node.kind = NodeKind::Model(ModelNode { table, ..model });
        found.nodes.push(node);
        Ok(())
    }

    fn read_model(&self, node: &mut Node, model: &mut ModelNode) -> Result<(), String> {
        model.hooks = self.hooks(node, &model.table)?;
        model.constraints = columns::constraints(&node.written.entry, None)?;
        let own = node.columns.iter().flat_map(|column| &column.constraints);
        let keys = (own.chain(&model.constraints)).filter_map(|constraint| constraint.to.as_ref());
        let referenced: Vec<_> = keys.map(|to| self.reference(node, to)).try_collect()?;
        depend_on_others(node, referenced);

        let contract = yaml::field(node.config.entries(), "contract", yaml::mapping)?;
        model.contract_enforced = yaml::field(&contract, "enforced", yaml::flag)? == Some(true);
        let access = ["private", "protected", "public"].map(|name| (name, ()));
        node.config.choice("access", &access)?;
        let naming = Naming {
            scope: self.scope,
            ..*self.naming
        };
        let (config, warnings) = (&node.config, &mut node.warnings);
        let materialization =
            Materialization::new(node.resource, config, &node.code, &naming, warnings)?;
        if !matches!(materialization, Materialization::Ephemeral) {
            self.naming.target.check_database(model.table.database())?;
        }
        model.materialization = Ok(materialization);
        Ok(())
    }

    pub(super) fn seeds(&self, described: PatchLookup, found: &mut ParsedNodes) -> Result<()> {
        for file in (self.package.seeds.iter()).filter(|file| file.extension == "csv") {
            let mut node = self.node(Resource::Seed, file, &[&file.stem]);
            if let Some(described) = described(Resource::Seed, &file.stem) {
                described.apply_to(&mut node);
            }
            let Some(table) = self.parse(&mut node, ParseOptions::default(), found)? else {
                continue;
            };
            warn_of_typos(
                &mut node,
                &[
                    "column_types",
                    "delimiter",
                    "enabled",
                    "schema",
                    "alias",
                    "pre_hook",
                    "post_hook",
                ],
            );
            let mut seed = plain_seed(file, table);
            if let Err(cause) = self.read_seed(&mut node, &mut seed) {
                node.fault = Some(format!("{}: {cause}", node.path));
            }
            node.kind = NodeKind::Seed(seed);
            found.nodes.push(node);
        }
        Ok(())
    }

    fn read_seed(&self, node: &mut Node, seed: &mut SeedNode) -> Result<(), String> {
        self.naming.target.check_database(seed.table.database())?;
        seed.hooks = self.hooks(node, &seed.table)?;
        let settings = node.config.entries();
        seed.full_refresh = node.config.flag("full_refresh")?;
        // Not trimmed, since it may be a tab.
        seed.delimiter = yaml::field(settings, "delimiter", yaml::text)?;
        for (column, sql_type) in yaml::field(settings, "column_types", yaml::mapping)? {
            let Json::String(sql_type) = sql_type else {
                return Err(format!(
                    "`column_types` must give `{column}` a type such as varchar, not {sql_type}"
                ));
            };
            seed.column_types.push((column, sql_type));
        }
        Ok(())
    }

    /// Reads a node's hooks, and adds their refs to its dependencies.
    fn hooks(&self, node: &mut Node, table: &TableName) -> Result<Hooks, String> {
        let hooks = Hooks {
            pre: hook_list(&node.config, "pre_hook")?,
            post: hook_list(&node.config, "post_hook")?,
        };
        for hook in hooks.pre.iter().chain(&hooks.post) {
            // Ignore render errors here. The hook reports them when it runs.
            let recorded = self.record(node, &hook.sql, Some(table));
            node.written.macros.extend(recorded.macros);
            depend_on_others(node, recorded.dependencies);
        }
        Ok(hooks)
    }
}

fn plain_seed(file: &ProjectFile, table: TableName) -> SeedNode {
    SeedNode {
        table,
        file: file.full_path.clone(),
        column_types: Vec::new(),
        delimiter: None,
        full_refresh: None,
        hooks: Hooks::default(),
    }
}

/// Adds dependencies, except on the node itself, which a hook or foreign key may name.
fn depend_on_others(node: &mut Node, named: Vec<Dependency>) {
    let is_own = |dependency: &Dependency| matches!(dependency, Dependency::Model { name, .. } if *name == node.name);
    let others: Vec<_> = named.into_iter().filter(|it| !is_own(it)).collect();
    node.dependencies.extend(others);
}

/// Reads hooks given as SQL, as `{sql, transaction}`, as that in JSON text (from `after_commit`), or as a list of
/// those.
fn hook_list(config: &Config, key: &str) -> Result<Vec<Hook>, String> {
    fn add(value: &Json, hooks: &mut Vec<Hook>) -> Option<()> {
        match value {
            Json::Null => {}
            Json::Array(items) => items.iter().try_for_each(|item| add(item, hooks))?,
            Json::Object(hook) => hooks.push(Hook {
                sql: hook.get("sql")?.as_str()?.to_owned(),
                transaction: yaml::flag(hook.get("transaction")).ok()?.unwrap_or(true),
            }),
            Json::String(text) => match serde_json::from_str::<Json>(text) {
                Ok(hook) if hook.is_object() => add(&hook, hooks)?,
                _ => hooks.push(Hook {
                    sql: text.clone(),
                    transaction: true,
                }),
            },
            _ => return None,
        }
        Some(())
    }
    let mut hooks = Vec::new();
    add(config.get(key).unwrap_or(&Json::Null), &mut hooks)
        .ok_or_else(|| format!("`{key}` must be SQL, a mapping with `sql`, or a list of those"))?;
    Ok(hooks)
}

/// The `dbt.ref(...)` and `dbt.source(...)` calls of a Python model, as Jinja. The model cannot run, but needs its
/// edges so that selectors work.
fn python_calls(code: &str) -> String {
    let lines = code.lines().filter(|line| !line.trim().starts_with('#'));
    (lines.flat_map(|line| line.split("dbt.").skip(1)))
        .filter(|rest| rest.starts_with("ref(") || rest.starts_with("source("))
        .filter_map(|rest| Some(format!("{{{{ {}) }}}}", rest.split_once(')')?.0)))
        .collect()
}
