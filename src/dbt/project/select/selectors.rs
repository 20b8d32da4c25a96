//! `selectors.yml`: named selections.

use std::cell::Cell;

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::spec::{Criterion, SelectionSpec};
use crate::dbt::project::config::Config;
use crate::dbt::project::{Manifest, error_location, files, yaml};
use crate::dbt::template::{Map, did_you_mean};
use crate::error::{Error, Result};

const FILE: &str = "selectors.yml";
/// The limit on a selector's size once its references to other selectors are expanded.
const MAX_PARTS: usize = 100_000;
const MAX_DEPTH: usize = 64;

/// The unparsed selectors. Only the one in use is parsed, with those that it references.
#[derive(Default)]
pub(super) struct Selectors {
    definitions: IndexMap<String, Json>,
    pub(super) default: Option<String>,
    /// The parts parsed so far and the current depth, for the limits.
    parts: Cell<usize>,
    depth: Cell<usize>,
}

impl Selectors {
    pub(super) fn read(manifest: &Manifest, warnings: &mut Vec<String>) -> Result<Self> {
        let (path, mut selectors) = (manifest.root.join(FILE), Self::default());
        if !path.is_file() {
            return Ok(selectors);
        }
        let document = yaml::parse_public(&files::read_text(&path, FILE)?, FILE, warnings)?;
        let shape =
            "`selectors` must be a list of entries that each have a `name` and a `definition`";
        let listed = match document.get("selectors") {
            None | Some(Json::Null) => return Ok(selectors),
            Some(listed) => listed.as_array().ok_or_else(|| Error::file(FILE, shape))?,
        };
        for entry in listed {
            let name = yaml::text(entry.get("name")).ok().flatten();
            let name = name.ok_or_else(|| Error::file(FILE, shape))?;
            let fail = |cause: String| fail(manifest, &name, cause);
            let render = |key: &str| {
                let value = entry.get(key).unwrap_or(&Json::Null);
                let rendered = manifest.templates.render_value(value, &manifest.scope);
                rendered.map_err(|cause| fail(format!("in `{key}`: {cause}")))
            };
            let is_default = yaml::flag(Some(&render("default")?));
            if is_default.map_err(|cause| fail(format!("`default` {cause}")))? == Some(true)
                && let Some(first) = selectors.default.replace(name.clone())
            {
                return Err(fail(format!("`{first}` is the default too; keep one")));
            }
            if selectors
                .definitions
                .insert(name.clone(), render("definition")?)
                .is_some()
            {
                return Err(fail("the name stands twice; rename one".to_owned()));
            }
        }
        Ok(selectors)
    }

    pub(super) fn spec(&self, manifest: &Manifest, name: &str) -> Result<SelectionSpec> {
        let Some((position, _, definition)) = self.definitions.get_full(name) else {
            let hint = did_you_mean(name, self.definitions.keys().map(String::as_str));
            return Err(Error::file(
                FILE,
                format!("there is no selector `{name}`{hint}"),
            ));
        };
        (self.definition(definition, position)).map_err(|cause| fail(manifest, name, cause))
    }

    /// Parses part of the selector at `position`, which may reference only the selectors above it.
    fn definition(&self, definition: &Json, position: usize) -> Result<SelectionSpec, String> {
        self.parts.update(|parts| parts + 1);
        let depth = self.depth.replace(self.depth.get() + 1);
        if self.parts.get() > MAX_PARTS || depth > MAX_DEPTH {
            return Err(format!(
                "with the selectors that it names, it has more than {MAX_PARTS} parts or {MAX_DEPTH} levels; select by a tag instead"
            ));
        }
        let spec = self.part(definition, position);
        self.depth.set(depth);
        spec
    }

    fn part(&self, definition: &Json, position: usize) -> Result<SelectionSpec, String> {
        let fields = match definition {
            Json::String(text) => return SelectionSpec::shorthand(text),
            Json::Object(fields) => fields,
            other => return Err(format!("a definition is text or a mapping, not {other}")),
        };
        let mut excluded = self.list(fields, "exclude", position)?;
        let spec = match ["union", "intersection"].map(|key| fields.contains_key(key)) {
            [true, true] => {
                return Err(
                    "`union` and `intersection` stand side by side; put one inside the other"
                        .to_owned(),
                );
            }
            [true, false] => {
                SelectionSpec::Union(self.members(fields, "union", position, &mut excluded)?)
            }
            [false, true] => SelectionSpec::Intersection(self.members(
                fields,
                "intersection",
                position,
                &mut excluded,
            )?),
            [false, false] => self.criterion(fields, position)?,
        };
        Ok(match excluded.is_empty() {
            true => spec,
            false => {
                SelectionSpec::Difference(Box::new(spec), Box::new(SelectionSpec::Union(excluded)))
            }
        })
    }

    fn list(&self, fields: &Map, key: &str, position: usize) -> Result<Vec<SelectionSpec>, String> {
        items(fields, key)?
            .iter()
            .map(|item| self.definition(item, position))
            .collect()
    }

    /// The members of a union or intersection. A member with only `exclude:` is subtracted from the whole.
    fn members(
        &self,
        fields: &Map,
        key: &str,
        position: usize,
        excluded: &mut Vec<SelectionSpec>,
    ) -> Result<Vec<SelectionSpec>, String> {
        let mut members = Vec::new();
        for item in items(fields, key)? {
            match item
                .as_object()
                .filter(|it| it.len() == 1 && it.contains_key("exclude"))
            {
                Some(exclusion) => excluded.extend(self.list(exclusion, "exclude", position)?),
                None => members.push(self.definition(item, position)?),
            }
        }
        Ok(members)
    }

    fn criterion(&self, fields: &Map, position: usize) -> Result<SelectionSpec, String> {
        let (method, value, options) = match (fields.get("method"), fields.iter().next()) {
            (Some(Json::String(method)), _) => (method, fields.get("value"), Config::from(fields)),
            (None, Some((method, value))) if fields.len() == 1 => {
                (method, Some(value), Config::default())
            }
            _ => {
                return Err(
                    "a criterion needs `method` and `value`, or one key as in `tag: nightly`"
                        .to_owned(),
                );
            }
        };
        let value = match value {
            Some(Json::Bool(flag)) => Some(flag.to_string()),
            other => yaml::text(other).map_err(|cause| format!("`value` {cause}"))?,
        };
        let value = value.ok_or_else(|| format!("the method `{method}` needs a `value`"))?;
        if method == "selector" {
            let earlier = self
                .definitions
                .get_full(&value)
                .filter(|(at, ..)| *at < position);
            let (position, _, definition) = earlier
                .ok_or_else(|| format!("`{value}` is not a selector that stands above this one"))?;
            return self.definition(definition, position);
        }
        let depth = |direction: &str| -> Result<usize, String> {
            let key = format!("{direction}_depth");
            match (options.flag(direction)?, options.text(&key)?) {
                (None | Some(false), _) => Ok(0),
                (_, None) => Ok(usize::MAX),
                (_, Some(depth)) => depth
                    .parse()
                    .map_err(|_| format!("`{key}` must be a whole number")),
            }
        };
        Ok(SelectionSpec::Criterion(Criterion {
            text: format!("{method}:{value}"),
            method: method.parse()?,
            value,
            parents: depth("parents")?,
            children: depth("children")?,
            childrens_parents: options.flag("childrens_parents")? == Some(true),
            indirect: (options.text("indirect_selection")?.map(|mode| mode.parse())).transpose()?,
        }))
    }
}

impl Manifest {
    /// The selectors as the manifest lists them. Errors in the file are reported only when a selector is used.
    pub(in crate::dbt::project) fn selector_entries(&self) -> Vec<(String, Json)> {
        let selectors = Selectors::read(self, &mut Vec::new()).unwrap_or_default();
        let entry = |(name, definition): (String, Json)| {
            let mut entry = serde_json::json!({"name": name, "definition": definition});
            if selectors.default.as_ref() == Some(&name) {
                entry["default"] = true.into();
            }
            (name, entry)
        };
        selectors
            .definitions
            .clone()
            .into_iter()
            .map(entry)
            .collect()
    }
}

impl SelectionSpec {
    /// A definition that is written as on the command line.
    fn shorthand(text: &str) -> Result<Self, String> {
        match text.trim().contains([' ', ',']) {
            true => Self::arguments(&[text.to_owned()]),
            false => Criterion::parse(text.trim()).map(Self::Criterion),
        }
    }
}

fn items<'a>(fields: &'a Map, key: &str) -> Result<&'a [Json], String> {
    match fields.get(key) {
        None => Ok(&[]),
        Some(Json::Array(items)) => Ok(items),
        Some(_) => Err(format!("`{key}` must be a list")),
    }
}

fn fail(manifest: &Manifest, name: &str, cause: String) -> Error {
    let trail = [name, cause.split('`').nth(1).unwrap_or_default()];
    error_location::at_names(
        &manifest.root,
        FILE,
        &trail,
        format!("selector `{name}`: {cause}"),
    )
}
