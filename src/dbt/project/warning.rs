//! Warnings, and how `--warn-error` and `--warn-error-options` treat them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::yaml;
use crate::dbt::template::Map;
use crate::dbt::wording::reword;
use crate::error::{Error, Result};
pub(crate) use crate::warning::Warning;

/// Receives warnings.
pub(crate) type Warn = Arc<dyn Fn(Warning) + Send + Sync>;

impl Warning {
    /// About the project's files, where dbt has no event of its own.
    pub(crate) const PROJECT: &str = "ProjectWarning";
    /// About a node's config.
    pub(crate) const CONFIG: &str = "ValidationWarning";
    /// From `exceptions.warn`.
    pub(crate) const JINJA: &str = "JinjaLogWarning";
    /// From the engine: about files, rows or tables.
    pub(crate) const ENGINE: &str = "AdapterEventWarning";
    /// A data test beyond its threshold for a warning.
    pub(crate) const TEST: &str = "LogTestResult";

    /// Something to know, which no option makes an error.
    const NOTE: &str = "Note";

    pub(crate) fn new(event: &'static str, message: impl ToString) -> Self {
        let message = message.to_string();
        Self::Project { event, message }
    }

    /// The name of dbt's event, by which `warn_error_options` chooses it.
    pub(crate) fn event(&self) -> &'static str {
        match self {
            Self::Project { event, .. } => event,
            Self::DeletionVectors => Self::NOTE,
            _ => Self::ENGINE,
        }
    }

    /// Prefixes the message with `file`, for a warning that is reported by another node.
    pub(crate) fn within(self, file: &str) -> Self {
        Self::new(self.event(), format!("{file}: {self}"))
    }
}

/// Which warnings fail a run and which are dropped, by the names of dbt's events, such as
/// `LogTestResult`. `docs/reference/commands.md` lists them. The default leaves every warning a warning.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WarnError {
    /// The warnings that become errors. `all` means every one.
    pub error: Vec<String>,
    /// The warnings that stay warnings despite `all`.
    pub warn: Vec<String>,
    /// The warnings that are not shown.
    pub silence: Vec<String>,
}

impl WarnError {
    /// What `--warn-error` asks for.
    pub fn all() -> Self {
        Self {
            error: vec!["all".to_owned()],
            ..Self::default()
        }
    }

    /// Reads the YAML of `--warn-error-options`, such as `{error: all, warn: [NothingToDo]}`.
    pub fn parse(yaml: &str) -> Result<Self> {
        const FLAG: &str = "--warn-error-options";
        Self::read(&yaml::parse(yaml, FLAG)?).map_err(|cause| Error::file(FLAG, cause))
    }

    fn read(options: &Map) -> Result<Self, String> {
        let mut read = Self::default();
        for (key, value) in options {
            let names = match key.as_str() {
                "error" | "include" => &mut read.error,
                "warn" | "exclude" => &mut read.warn,
                "silence" => &mut read.silence,
                _ => return Err(format!("`{key}` is none of error, warn and silence")),
            };
            let items = value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice);
            names.extend(items.iter().filter_map(Json::as_str).map(str::to_owned));
        }
        Ok(read)
    }

    /// `given`, or else the setting in the project's `flags:`. A plain `--warn-error` keeps the project's `silence`
    /// list.
    pub(crate) fn over(given: Option<&Self>, flags: &Map) -> Result<Option<Self>> {
        let fail = |cause| Error::file("dbt_project.yml", format!("under `flags`: {cause}"));
        let options = flags.get("warn_error_options").and_then(Json::as_object);
        let options = options.map(Self::read).transpose().map_err(fail)?;
        let is_all = flags.get("warn_error").and_then(Json::as_bool) == Some(true);
        Ok(match given.cloned().or(is_all.then(Self::all)) {
            Some(chosen) if chosen == Self::all() => Some(Self {
                silence: options.unwrap_or_default().silence,
                ..chosen
            }),
            chosen => chosen.or(options),
        })
    }

    /// The [reworded](crate::Project::reword) messages of the `warnings` that are to be shown. Fails with all those that are errors.
    pub fn check(&self, warnings: impl IntoIterator<Item = Warning>) -> Result<Vec<String>> {
        let heard = warnings
            .into_iter()
            .filter(|it| !self.is_silenced(it.event()));
        let (warnings, shown): (Vec<_>, Vec<_>) = heard.partition(|it| self.is_error(it.event()));
        if warnings.is_empty() {
            return Ok(shown.iter().map(reword).collect());
        }
        let lines = warnings.iter().map(|it| {
            let event = it.event();
            format!("{it} (a warning, {event}, which --warn-error or its options make an error)")
        });
        let message = lines.collect::<Vec<_>>().join("\n  ");
        Err(Error::Warnings { warnings, message })
    }

    pub(crate) fn is_error(&self, name: &str) -> bool {
        let has = |names: &[String], name: &str| names.iter().any(|it| it == name);
        let all = has(&self.error, "all") || has(&self.error, "*");
        let may_fail = name != Warning::NOTE && !self.is_silenced(name);
        may_fail && (has(&self.error, name) || all && !has(&self.warn, name))
    }

    pub(crate) fn is_silenced(&self, name: &str) -> bool {
        self.silence.iter().any(|it| it == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_become_errors_by_name() {
        let is_error = |yaml| WarnError::parse(yaml).unwrap().is_error("NothingToDo");
        assert!(is_error("{error: all}"));
        assert!(is_error("{include: [NothingToDo]}"));
        assert!(!is_error("{error: all, warn: [NothingToDo]}"));
        assert!(!is_error("{error: '*', silence: [NothingToDo]}"));
        assert!(!is_error("{error: [LogTestResult]}"));
    }
}
