//! The entries of `packages.yml` and `dependencies.yml`.

use std::path::Path;

use serde_json::Value as Json;

use super::version::VersionRange;
use crate::dbt::project::{files, yaml};
use crate::dbt::template::{EnvAccess, Macros, Map, Scope, Templates};
use crate::error::{Error, Result};
use crate::redact::{MASK, without_secrets};

const FILES: [&str; 2] = ["packages.yml", "dependencies.yml"];

/// Each kind of entry, with the other keys that it takes.
const KINDS: [(&str, &[&str]); 4] = [
    ("package", &["version", "install_prerelease"]),
    ("git", &["revision", "subdirectory", "warn-unpinned"]),
    ("tarball", &[]),
    ("local", &[]),
];

/// A URL or path that may hold a token. Only its label is ever shown or stored.
#[derive(Clone, PartialEq)]
pub(super) struct PackageUrl {
    pub value: String,
    /// As it is written, with its Jinja and without a password.
    pub label: String,
}

impl PackageUrl {
    pub fn new(value: &str, written: &str) -> Self {
        Self {
            value: value.to_owned(),
            label: without_secrets(written),
        }
    }

    /// Removes from another program's message the parts of the URL that the label hides.
    pub fn scrub(&self, message: &str) -> String {
        let mut message = message.replace(&self.value, &self.label);
        let is_separator = |c: char| !c.is_alphanumeric() && !"-_".contains(c);
        for word in self.value.split(is_separator) {
            if word.len() > 3 && !self.label.contains(word) {
                message = message.replace(word, MASK);
            }
        }
        without_secrets(&message)
    }
}

#[derive(Clone)]
pub(super) enum PackageSource {
    Hub {
        package: String,
        range: VersionRange,
        prereleases: bool,
    },
    Git {
        url: PackageUrl,
        revision: Option<String>,
        subdirectory: Option<String>,
        warns: bool,
    },
    Tarball {
        url: PackageUrl,
        name: String,
    },
    Local(PackageUrl),
}

/// One entry of `packages.yml`.
#[derive(Clone)]
pub(super) struct PackageSpec {
    pub source: PackageSource,
    pub rendered: Map,
    pub written: Map,
}

/// Reads `packages.yml` files. Their Jinja can use `var` and `env_var`, including secrets.
pub(super) struct SpecReader {
    templates: Templates,
    scope: Scope,
}

impl SpecReader {
    pub fn new(vars: Map) -> Self {
        Self {
            templates: Templates::new(Macros::default()),
            scope: Scope::new().with_vars(vars).with_env(EnvAccess::Secrets),
        }
    }

    /// What the project in `dir` depends on. Errors put `prefix` before a file's name.
    pub fn specs(&self, dir: &Path, prefix: &str) -> Result<Vec<PackageSpec>> {
        let (file, entries) = entries(dir, prefix)?;
        let specs = entries.iter().map(|entry| self.spec(entry));
        (specs.collect::<Result<_, String>>()).map_err(|cause| Error::file(file, cause))
    }

    pub fn spec(&self, entry: &Json) -> Result<PackageSpec, String> {
        let written = yaml::mapping(Some(entry)).map_err(|cause| format!("a package {cause}"))?;
        let rendered = self.templates.render_value(entry, &self.scope);
        let rendered = rendered.map_err(|cause| without_secrets(&cause.to_string()))?;
        let rendered = yaml::mapping(Some(&rendered))?;
        Ok(PackageSpec {
            source: source(&rendered, &written)?,
            rendered,
            written,
        })
    }

    /// The name that the project in `dir` gives itself.
    pub fn project_name(&self, dir: &Path, label: &str) -> Result<String> {
        let (path, file) = (
            dir.join("dbt_project.yml"),
            format!("{label}/dbt_project.yml"),
        );
        if !path.is_file() {
            return Err(Error::Config(format!(
                "the package {label} has no dbt_project.yml; check its path or `subdirectory`"
            )));
        }
        let document = yaml::parse(&files::read_text(&path, &file)?, &file)?;
        let name = document.get("name").unwrap_or(&Json::Null);
        let name = self.templates.render_value(name, &self.scope);
        let name = name.map_err(|cause| Error::file(&file, cause))?;
        folder_name(name.as_str().unwrap_or_default()).map_err(|cause| Error::file(&file, cause))
    }
}

/// The file that lists the packages of the project in `dir`, and its entries.
pub(super) fn entries(dir: &Path, prefix: &str) -> Result<(String, Vec<Json>)> {
    let mut found = (String::new(), Vec::new());
    for name in FILES.into_iter().filter(|name| dir.join(name).is_file()) {
        let file = format!("{prefix}{name}");
        let document = yaml::parse(&files::read_text(&dir.join(name), &file)?, &file)?;
        match document.get("packages") {
            None | Some(Json::Null) => {}
            Some(Json::Array(entries)) if entries.is_empty() => {}
            Some(Json::Array(entries)) if found.1.is_empty() => found = (file, entries.clone()),
            Some(Json::Array(_)) => {
                let cause = format!("{} lists packages too; keep them in one file", found.0);
                return Err(Error::file(file, cause));
            }
            Some(_) => return Err(Error::file(file, "`packages` must be a list")),
        }
    }
    Ok(found)
}

/// What to call an entry that has not been rendered.
pub(super) fn label(entry: &Json) -> String {
    let mut keys = KINDS.iter().map(|(kind, _)| *kind).chain(["private"]);
    without_secrets(keys.find_map(|key| entry[key].as_str()).unwrap_or("?"))
}

pub(super) fn folder_name(name: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_alphanumeric() || "_-".contains(c);
    match !name.is_empty() && name.chars().all(is_plain) {
        true => Ok(name.to_owned()),
        false => Err("a package's `name` must be letters, digits and underscores".to_owned()),
    }
}

fn source(entry: &Map, written: &Map) -> Result<PackageSource, String> {
    if entry.contains_key("private") {
        return Err("`private` packages need dbt's platform; give the repository as `git`".into());
    }
    let (kind, keys) = (KINDS.iter().find(|(kind, _)| entry.contains_key(*kind)))
        .ok_or("each package needs one of `package`, `git`, `tarball` and `local`")?;
    let is_known = |key: &str| key == *kind || key == "name" || keys.contains(&key);
    if let Some(key) = entry.keys().find(|key| !is_known(key)) {
        let known = [&[*kind][..], *keys].concat().join(", ");
        return Err(format!(
            "`{key}` is not a key of this package; it takes {known}"
        ));
    }
    let text = |key: &str| yaml::field(entry, key, yaml::text);
    let flag = |key: &str| yaml::field(entry, key, yaml::flag);
    let value = text(kind)?.filter(|value| !value.trim().is_empty());
    let value = value.ok_or_else(|| format!("`{kind}` is empty"))?;
    let as_written = written.get(*kind).and_then(Json::as_str);
    let address = PackageUrl::new(&value, as_written.unwrap_or_default());
    Ok(match *kind {
        "package" => {
            let is_part =
                |part: &str| folder_name(&part.replace('.', "_")).is_ok() && !part.starts_with('.');
            if !value
                .split_once('/')
                .is_some_and(|(a, b)| is_part(a) && is_part(b))
            {
                let label = address.label;
                return Err(format!(
                    "`{label}` is not a hub package's name, such as dbt-labs/dbt_utils"
                ));
            }
            let versions = yaml::field(entry, "version", yaml::texts)?;
            if versions.is_empty() {
                return Err(format!(
                    "{value} needs a `version`, such as [\">=1.0.0\", \"<2.0.0\"]"
                ));
            }
            PackageSource::Hub {
                range: VersionRange::parse(&versions)
                    .map_err(|cause| format!("{value}: {cause}"))?,
                package: value,
                prereleases: flag("install_prerelease")?.unwrap_or(false),
            }
        }
        "git" => PackageSource::Git {
            url: address,
            revision: text("revision")?,
            subdirectory: text("subdirectory")?,
            warns: flag("warn-unpinned")?.unwrap_or(true),
        },
        "tarball" => PackageSource::Tarball {
            url: address,
            name: folder_name(&text("name")?.unwrap_or_default())?,
        },
        _ => PackageSource::Local(address),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_keep_templates_and_lose_passwords() {
        let label = |written: &str| PackageUrl::new("", written).label;
        assert_eq!(label("https://me:hunter2@h/r.git"), "https://h/r.git");
        assert_eq!(
            label("https://h/p.tgz?v=1&token=hunter2"),
            "https://h/p.tgz?v=1&token="
        );
        for kept in ["git@h:r.git", "https://{{ env_var('T') }}@h/r.git"] {
            assert_eq!(label(kept), kept);
        }
        let address = PackageUrl::new("https://h/hunter2/r", "https://h/{{ env_var('T') }}/r");
        assert_eq!(address.scrub("no /hunter2/ here"), "no /*****/ here");
    }
}
