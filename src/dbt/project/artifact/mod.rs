//! `manifest.json` in version 12 of dbt's schema. Jinja's `model` and `graph`, `ls --output json`
//! and `state:modified` use the same entries.

mod config;
mod macros;
mod node;
mod secrets;
mod semantic;

use std::collections::{BTreeMap, HashMap};
use std::io::{BufWriter, Write};
use std::path::Path;

use chrono::{SecondsFormat, Utc};
use itertools::Itertools;
use md5::{Digest, Md5};
use serde_json::{Value as Json, json};

pub(super) use config::config;
pub(super) use macros::{MacroIndex, calls, macro_id};
pub(super) use node::node;
pub(crate) use secrets::redact;

use super::node::{Node, NodeId, Resource};
use super::{DBT_VERSION, Manifest, files};
use crate::dbt::template::Macro;
use crate::error::{Error, Result};

const FILE: &str = "manifest.json";

/// The sections that both the manifest and Jinja's `graph` have. `functions` is always empty.
const SECTIONS: [&str; 7] = [
    "nodes",
    "sources",
    "exposures",
    "metrics",
    "semantic_models",
    "saved_queries",
    "functions",
];

/// The part of the manifest that lists nodes of this kind.
pub(super) fn section(resource: Resource) -> &'static str {
    match resource {
        Resource::Source => "sources",
        Resource::Exposure => "exposures",
        Resource::UnitTest => "unit_tests",
        Resource::Metric => "metrics",
        Resource::SemanticModel => "semantic_models",
        Resource::SavedQuery => "saved_queries",
        _ => "nodes",
    }
}

impl Manifest {
    /// A node as the manifest lists it.
    pub(crate) fn node_json(&self, id: NodeId) -> Json {
        node(self, &self.graph.nodes[id], None)
    }

    /// Jinja's `graph`.
    pub(crate) fn graph_json(&self) -> Json {
        let mut graph = json!({"groups": self.groups().collect::<Json>()});
        for name in SECTIONS {
            graph[name] = Json::Object(self.entries(name, &HashMap::new()).collect());
        }
        graph
    }

    /// Writes `manifest.json` under the target path, with the SQL of the nodes that were compiled.
    pub(crate) fn write_manifest(&self, compiled: &HashMap<NodeId, &str>) -> Result<()> {
        let path = self.target_dir.join(FILE);
        self.write_artifact(&path, |out| self.write_sections(out, compiled))
    }

    /// Writes a temporary file and renames it to `path`, so that an orchestrator never reads half a file.
    pub(crate) fn write_artifact(
        &self,
        path: &Path,
        contents: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
    ) -> Result<()> {
        let draft = path.with_extension(&self.invocation_id);
        let write = || {
            let file = std::fs::File::create(&draft).or_else(|_| {
                std::fs::create_dir_all(path.parent().unwrap_or(path))?;
                std::fs::File::create(&draft)
            })?;
            let mut out = BufWriter::with_capacity(1 << 16, file);
            contents(&mut out)?;
            out.flush()?;
            drop(out);
            // Delete first: ext4 flushes a file that is renamed over another, which takes up to 10 ms.
            std::fs::remove_file(path).ok();
            std::fs::rename(&draft, path)
        };
        write().map_err(|error: std::io::Error| {
            // The first error is the one to report.
            std::fs::remove_file(&draft).ok();
            let cause = format!("could not be written: {error}");
            Error::file(files::display(path, &self.root), cause)
        })
    }

    /// Streams entry by entry, so that a large manifest is never in memory as a whole.
    fn write_sections(
        &self,
        out: &mut dyn Write,
        compiled: &HashMap<NodeId, &str>,
    ) -> std::io::Result<()> {
        write!(out, "{{\"metadata\":{}", self.metadata())?;
        let mut write = |name: &str, entries: &mut dyn Iterator<Item = (String, Json)>| {
            write!(out, ",\"{name}\":{{")?;
            for (index, (key, mut entry)) in entries.enumerate() {
                redact(&mut entry);
                let mut text = if index == 0 {
                    Vec::new()
                } else {
                    b",".to_vec()
                };
                serde_json::to_writer(&mut text, &key)?;
                text.push(b':');
                serde_json::to_writer(&mut text, &entry)?;
                out.write_all(&text)?;
            }
            out.write_all(b"}")
        };
        let (graph, macros) = (&self.graph, MacroIndex::new(self));
        for name in SECTIONS.into_iter().chain(["unit_tests"]) {
            write(name, &mut self.entries(name, compiled))?;
        }
        write(
            "macros",
            &mut macros
                .listed()
                .into_iter()
                .map(|own| self.macro_entry(own, &macros)),
        )?;
        let docs = self.templates.macros().docs();
        let docs = docs.sorted_by_key(|block| (&block.package, &block.name));
        write("docs", &mut docs.map(|block| self.doc_entry(block)))?;
        write("groups", &mut self.groups())?;

        let ids = |ids: &[NodeId]| -> Json {
            ids.iter()
                .map(|id| graph.nodes[*id].unique_id.as_str())
                .sorted()
                .collect()
        };
        let nodes = graph.nodes.iter();
        write(
            "parent_map",
            &mut nodes
                .clone()
                .map(|it| (it.unique_id.clone(), ids(&it.parents))),
        )?;
        let children = nodes.clone().zip(&graph.children);
        write(
            "child_map",
            &mut children.map(|(it, below)| (it.unique_id.clone(), ids(below))),
        )?;
        let mut members = BTreeMap::<&str, Vec<&str>>::new();
        if !self.groups.is_empty() {
            for (group, node) in nodes.filter_map(|node| Some((graph.group_of(node)?, node))) {
                members.entry(group).or_default().push(&node.unique_id);
            }
        }
        write(
            "group_map",
            &mut members
                .into_iter()
                .map(|(name, ids)| (name.to_owned(), json!(ids))),
        )?;
        write("selectors", &mut self.selector_entries().into_iter())?;
        write("disabled", &mut std::iter::empty())?;
        out.write_all(b"}\n")
    }

    fn metadata(&self) -> Json {
        json!({
            "dbt_schema_version": "https://schemas.getdbt.com/dbt/manifest/v12.json",
            "dbt_version": DBT_VERSION,
            "generated_at": Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true),
            "invocation_id": self.invocation_id,
            "invocation_started_at": self.started_at.to_rfc3339_opts(SecondsFormat::Micros, true),
            "env": {},
            "project_name": self.name,
            "project_id": hex::encode(Md5::digest(self.name.as_bytes())),
            "user_id": null,
            "send_anonymous_usage_stats": false,
            "adapter_type": self.target.adapter_type(),
        })
    }

    fn entries<'a>(
        &'a self,
        name: &'a str,
        compiled: &'a HashMap<NodeId, &str>,
    ) -> impl Iterator<Item = (String, Json)> + 'a {
        let nodes = self.graph.nodes.iter().enumerate();
        let listed = nodes.filter(move |(_, own)| section(own.resource) == name);
        listed.map(move |(id, own): (NodeId, &Node)| {
            let sql = compiled.get(&id).copied();
            (own.unique_id.clone(), node(self, own, sql))
        })
    }

    fn groups(&self) -> impl Iterator<Item = (String, Json)> {
        self.groups.iter().map(|group| {
            let id = format!("group.{}.{}", group.package, group.name);
            let entry = json!({
                "name": group.name,
                "resource_type": "group",
                "package_name": group.package,
                "path": group.relative_path,
                "original_file_path": group.original_file_path,
                "unique_id": id,
                "owner": node::owner(&group.entry),
                "description": group.entry.get("description").and_then(Json::as_str),
                "config": {"meta": group.entry.get("config").and_then(|it| it.get("meta")).unwrap_or(&json!({}))},
            });
            (id, entry)
        })
    }

    fn macro_entry(&self, own: &Macro, macros: &MacroIndex) -> (String, Json) {
        let (id, mut entry) = self.block_entry("macro", own);
        entry["macro_sql"] = own.text().into();
        entry["depends_on"] = json!({"macros": macros.of_macro(own)});
        entry["description"] = "".into();
        entry["meta"] = json!({});
        entry["arguments"] = json!([]);
        (id, entry)
    }

    fn doc_entry(&self, block: &Macro) -> (String, Json) {
        let (id, mut entry) = self.block_entry("doc", block);
        entry["block_contents"] = block.body().trim().into();
        (id, entry)
    }

    fn block_entry(&self, kind: &str, block: &Macro) -> (String, Json) {
        let id = format!("{kind}.{}.{}", block.package, block.name);
        let path = files::display(&self.root.join(&block.path), self.dir_of(&block.package));
        let entry = json!({
            "name": block.name,
            "resource_type": kind,
            "package_name": block.package,
            "path": path,
            "original_file_path": path,
            "unique_id": id,
        });
        (id, entry)
    }

    /// The folder of the project or of one of its packages.
    fn dir_of(&self, package: &str) -> &Path {
        let package = self.packages.get(package);
        package.map_or(&self.root, |package| &package.dir)
    }
}
