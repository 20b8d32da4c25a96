//! Finds the macros that a template may call, by scanning its text.

use std::collections::HashMap;

use itertools::Itertools;

use crate::dbt::project::Manifest;
use crate::dbt::project::node::Node;
use crate::dbt::template::{Macro, tag_bodies};

/// The macros of the project and its packages.
pub(in crate::dbt::project) struct MacroIndex<'a> {
    manifest: &'a Manifest,
    /// By name, without a dispatch prefix such as `default__`.
    by_stem: HashMap<&'a str, Vec<&'a Macro>>,
}

pub(in crate::dbt::project) fn macro_id(own: &Macro) -> String {
    format!("macro.{}.{}", own.package, own.name)
}

impl<'a> MacroIndex<'a> {
    pub(in crate::dbt::project) fn new(manifest: &'a Manifest) -> Self {
        let macros = manifest.templates.macros().iter();
        let stem = |own: &'a Macro| match own.name.split_once("__") {
            Some((prefix, stem))
                if prefix == "default" || prefix == manifest.target.adapter_type() =>
            {
                stem
            }
            _ => own.name.as_str(),
        };
        Self {
            manifest,
            by_stem: macros.into_group_map_by(|own| stem(own)),
        }
    }

    /// In order of id.
    pub(in crate::dbt::project) fn all(&self) -> impl Iterator<Item = &'a Macro> {
        let macros = self.manifest.templates.macros().iter();
        macros.sorted_by_key(|own| (&own.package, &own.name))
    }

    /// The macros for the manifest: all the user's, and the built-in ones that a macro or node calls.
    pub(in crate::dbt::project) fn listed(&self) -> Vec<&'a Macro> {
        let (macros, nodes) = (self.manifest.templates.macros(), &self.manifest.graph.nodes);
        let by_nodes = nodes.iter().flat_map(|node| &node.written.macros);
        let by_nodes = by_nodes.filter_map(|id| macros.built_in(id.strip_prefix("macro.dbt.")?));
        let by_macros = self
            .all()
            .flat_map(|own| self.called_in(own.body(), &own.package));
        let built_in = by_nodes.chain(by_macros.filter(|it| it.is_built_in()));
        self.all()
            .chain(built_in.unique_by(|it| &it.name))
            .collect()
    }

    /// Whether `id`, from an earlier manifest, was a user's macro that no longer exists.
    pub(in crate::dbt::project) fn is_gone(&self, id: &str) -> bool {
        let name = id.trim_start_matches("macro.");
        let package = name.split('.').next().unwrap_or_default();
        let is_users =
            package == self.manifest.name || self.manifest.packages.contains_key(package);
        is_users
            && self
                .manifest
                .templates
                .macros()
                .find(package, name)
                .is_none()
    }

    /// The ids of the macros that a node's code and hooks call, in any branch.
    pub(in crate::dbt::project) fn of_node(&self, node: &Node) -> Vec<String> {
        let hooks = node.hooks().into_iter();
        let hooks = hooks.flat_map(|hooks| hooks.pre.iter().chain(&hooks.post));
        let texts = [&node.code].into_iter().chain(hooks.map(|hook| &hook.sql));
        let called = texts.flat_map(|text| self.called_in(text, &node.package));
        called.map(macro_id).unique().collect()
    }

    pub(in crate::dbt::project) fn of_macro(&self, own: &Macro) -> Vec<String> {
        if own.is_built_in() {
            return Vec::new();
        }
        let called = self.called_in(own.body(), &own.package).into_iter();
        let others =
            called.filter(|other| (&other.package, &other.name) != (&own.package, &own.name));
        others.map(macro_id).unique().collect()
    }

    fn called_in(&self, text: &str, from: &str) -> Vec<&'a Macro> {
        if self.by_stem.is_empty() {
            return Vec::new();
        }
        let mut found = Vec::new();
        for call in calls(text) {
            let (package, name) = call.rsplit_once('.').unwrap_or(("", call));
            let stem = name.strip_prefix("default__").unwrap_or(name);
            let candidates = self.by_stem.get(stem).or_else(|| self.by_stem.get(name));
            let candidates = candidates.map_or(&[][..], Vec::as_slice);
            let named = |package: &str| {
                candidates
                    .iter()
                    .find(|it| it.name == name && it.package == package)
            };
            let direct = match package {
                "" => named(from).or_else(|| named(&self.manifest.name)),
                package => named(package),
            };
            match direct {
                Some(own) => found.push(*own),
                // A built-in macro, which the user's `default__` or `<adapter>__` variant overrides.
                None if matches!(package, "" | "dbt") => {
                    found.extend(self.manifest.templates.macros().built_in(name));
                    found.extend(variants(candidates, stem));
                }
                None => {}
            }
        }
        for rest in text.split("dispatch(").skip(1) {
            let stem = rest.split(['\'', '"']).nth(1).unwrap_or_default();
            found.extend(variants(
                self.by_stem.get(stem).map_or(&[][..], Vec::as_slice),
                stem,
            ));
        }
        found
    }
}

/// Those of `candidates` that `dispatch` may choose for `stem`.
fn variants<'a>(candidates: &[&'a Macro], stem: &str) -> Vec<&'a Macro> {
    candidates
        .iter()
        .copied()
        .filter(|it| it.name != stem)
        .collect()
}

/// The dotted names that are followed by `(` inside the Jinja tags of `text`.
pub(in crate::dbt::project) fn calls(text: &str) -> impl Iterator<Item = &str> {
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_' || c == '.';
    tag_bodies(text)
        .flat_map(|tag| tag.rsplit('(').skip(1))
        .filter_map(move |before| before.trim_end().rsplit(|c| !is_in_name(c)).next())
        .filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calls_inside_tags_count() {
        let text = "sum({{ a(b.c (1), d) }}) + max(x) {% if e() %}f(){% endif %}";
        assert_eq!(calls(text).sorted().collect::<Vec<_>>(), ["a", "b.c", "e"]);
    }
}
