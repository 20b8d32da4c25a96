//! Parses what builds no table: analyses, `on-run-*` operations, exposures and groups.

use super::models::PatchLookup;
use super::parser::{NodeParser, ParseOptions, ParsedNodes};
use super::properties::{self, YamlEntry};
use crate::dbt::project::node::{NodeKind, Resource, RunPhase};
use crate::dbt::project::yaml;
use crate::dbt::template::Map;
use crate::error::Result;

/// An entry of `groups:`.
pub(in crate::dbt::project) struct Group {
    pub(in crate::dbt::project) name: String,
    pub(in crate::dbt::project) package: String,
    /// From the package's folder.
    pub(in crate::dbt::project) original_file_path: String,
    pub(in crate::dbt::project) relative_path: String,
    pub(in crate::dbt::project) entry: Map,
}

impl NodeParser<'_> {
    pub(super) fn analyses(&self, described: PatchLookup, found: &mut ParsedNodes) -> Result<()> {
        for file in self.package.analyses.iter().filter(|file| file.is_sql()) {
            let mut node = self.node(Resource::Analysis, file, &[&file.stem]);
            node.fqn.insert(1, "analysis".to_owned());
            node.relative_path.insert_str(0, "analysis/");
            node.code = file.read()?;
            if let Some(described) = described(Resource::Analysis, &file.stem) {
                described.apply_to(&mut node);
            }
            if self
                .parse(&mut node, ParseOptions::default(), found)?
                .is_some()
            {
                found.nodes.push(node);
            }
        }
        Ok(())
    }

    pub(super) fn operations(&self, found: &mut ParsedNodes) -> Result<()> {
        for (key, phase) in [
            ("on-run-start", RunPhase::Start),
            ("on-run-end", RunPhase::End),
        ] {
            let hooks = self.package.raw.unrendered(key, yaml::texts)?;
            for (index, code) in hooks.into_iter().enumerate() {
                let name = format!("{}-{key}-{index}", self.package.name);
                let file = &self.package.project_file;
                let mut node = self.node(Resource::Operation, file, &["hooks", &name]);
                node.relative_path = format!("hooks/{name}.sql");
                node.original_file_path.insert_str(0, "./");
                node.tags = vec![key.to_owned()];
                node.kind = NodeKind::Operation(phase);
                if !self.finish_config(&mut node, found)? {
                    continue;
                }
                node.written.entry.insert("index".to_owned(), index.into());
                // Ignore render errors here, since the hook may need `results`, which exists only at run time.
                let recorded = self.record(&node, &code, None);
                node.written.macros = recorded.macros;
                (node.code, node.dependencies) = (code, recorded.dependencies);
                found.nodes.push(node);
            }
        }
        Ok(())
    }

    pub(super) fn exposure(&self, entry: &YamlEntry, found: &mut ParsedNodes) -> Result<()> {
        let YamlEntry { file, name, fields } = entry;
        let fail = |cause| self.fail_entry(file, "exposure", name, cause);
        let mut node = self.node(Resource::Exposure, file, &[name]);
        node.config
            .apply(&properties::settings(fields).map_err(fail)?);
        if !self.finish_config(&mut node, found)? {
            return Ok(());
        }
        for call in yaml::field(fields, "depends_on", yaml::texts).map_err(fail)? {
            if !call.trim_start().starts_with("metric") {
                let dependency = self.reference(&node, &call).map_err(fail)?;
                node.dependencies.push(dependency);
            }
        }
        node.kind = NodeKind::Exposure;
        node.description = properties::description(fields);
        node.written.entry = fields.clone();
        found.nodes.push(node);
        Ok(())
    }

    pub(super) fn group(&self, entry: &YamlEntry) -> Group {
        Group {
            name: entry.name.clone(),
            package: self.package.name.clone(),
            original_file_path: entry.file.package_path.clone(),
            relative_path: entry.file.relative_path(),
            entry: entry.fields.clone(),
        }
    }
}
