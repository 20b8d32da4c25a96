//! A run's arguments as `run_results.json` keeps them, so that it can be retried.

use std::ops::Range;
use std::path::PathBuf;

use chrono::NaiveDateTime;
use serde::{Deserialize, Serialize};

use super::{Command, Invocation, Operation};
use crate::dbt::project::{Manifest, ProjectOptions, WarnError};
use crate::dbt::template::{Map, secret};
use crate::error::{Error, Result};
use crate::strategy::RefreshMode;

#[derive(Serialize, Deserialize)]
pub(super) struct Arguments {
    which: Command,
    select: Vec<String>,
    exclude: Vec<String>,
    full_refresh: bool,
    threads: Option<usize>,
    event_time_start: Option<NaiveDateTime>,
    event_time_end: Option<NaiveDateTime>,
    profiles_dir: Option<PathBuf>,
    profile: Option<String>,
    target: Option<String>,
    lake: Option<String>,
    vars: Map,
    /// The names of the vars that look like secrets, whose values are not saved.
    secret_vars: Vec<String>,
    #[serde(flatten)]
    flags: Flags,
}

/// The arguments that are optional in the file.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Flags {
    selector: Option<String>,
    resource_types: Vec<String>,
    exclude_resource_types: Vec<String>,
    allow_deletes: bool,
    refresh_mode: Option<RefreshMode>,
    empty: bool,
    sample: Option<Range<NaiveDateTime>>,
    store_failures: bool,
    fail_fast: Option<bool>,
    warn_error_options: Option<WarnError>,
    #[serde(rename = "macro")]
    macro_name: Option<String>,
    /// Left out if one of them looks like a secret.
    args: Option<Map>,
}

impl Arguments {
    pub(super) fn new(manifest: &Manifest, invocation: &Invocation) -> Self {
        let (options, target) = (&manifest.options, &manifest.target);
        let (hidden, vars): (Map, Map) = (options.vars.clone().into_iter())
            .partition(|(name, value)| secret::is_var(name, value));
        let operation = invocation.operation.as_ref();
        let is_open = |args: &Map| !args.iter().any(|(name, it)| secret::is_var(name, it));
        let flags = Flags {
            selector: invocation.selector.clone(),
            resource_types: invocation.resource_types.clone(),
            exclude_resource_types: invocation.exclude_resource_types.clone(),
            allow_deletes: invocation.allow_deletes,
            refresh_mode: invocation.refresh_mode,
            empty: invocation.empty,
            sample: invocation.sample.clone(),
            store_failures: invocation.store_failures,
            fail_fast: invocation.fail_fast,
            warn_error_options: invocation.warn_error.clone(),
            macro_name: operation.map(|it| it.name.clone()),
            args: operation.map(|it| it.args.clone()).filter(is_open),
        };
        Self {
            flags,
            which: invocation.command,
            select: invocation.select.clone(),
            exclude: invocation.exclude.clone(),
            full_refresh: invocation.full_refresh,
            threads: invocation.threads,
            event_time_start: invocation.event_time.as_ref().map(|range| range.start),
            event_time_end: invocation.event_time.as_ref().map(|range| range.end),
            profiles_dir: (options.profiles_dir.as_ref())
                .and_then(|dir| std::path::absolute(dir).ok()),
            profile: options.profile.clone(),
            target: target.warehouse.map(|_| target.name.clone()),
            lake: options.lake.as_ref().map(|_| target.lake.clone()),
            vars,
            secret_vars: hidden.keys().cloned().collect(),
        }
    }

    pub(super) fn invocation(&self) -> Result<Invocation> {
        let flags = &self.flags;
        let operation = match (flags.macro_name.clone(), flags.args.clone()) {
            (Some(name), Some(args)) => Some(Operation { name, args }),
            (Some(name), None) => {
                return Err(Error::Config(format!(
                    "the arguments of `{name}` look like secrets, so the last run did not save them; use run-operation again"
                )));
            }
            (None, _) => None,
        };
        Ok(Invocation {
            command: self.which,
            select: self.select.clone(),
            exclude: self.exclude.clone(),
            selector: flags.selector.clone(),
            resource_types: flags.resource_types.clone(),
            exclude_resource_types: flags.exclude_resource_types.clone(),
            full_refresh: self.full_refresh,
            event_time: (self.event_time_start.zip(self.event_time_end))
                .map(|(start, end)| start..end),
            allow_deletes: flags.allow_deletes,
            refresh_mode: flags.refresh_mode,
            empty: flags.empty,
            sample: flags.sample.clone(),
            store_failures: flags.store_failures,
            fail_fast: flags.fail_fast,
            warn_error: flags.warn_error_options.clone(),
            operation,
            threads: self.threads,
            ..Invocation::default()
        })
    }

    /// The run's options, overridden by the vars and folders of `given`.
    pub(super) fn options(self, given: &ProjectOptions) -> Result<ProjectOptions> {
        // A retry must write to the same lake as the run that failed.
        for (flag, now, before) in [
            ("--profile", &given.profile, &self.profile),
            ("--target", &given.target, &self.target),
            ("--lake", &given.absolute_lake()?, &self.lake),
        ] {
            if now.is_some() && now != before {
                return Err(Error::Config(format!(
                    "the last run had another {flag}, and a retry goes on where that run wrote; leave {flag} and its variable out"
                )));
            }
        }
        if let Some(name) = (self.secret_vars.iter()).find(|name| !given.vars.contains_key(*name)) {
            return Err(Error::Config(format!(
                "the var `{name}` looks like a secret, so the last run did not save it; pass it again with --vars"
            )));
        }
        Ok(ProjectOptions {
            profiles_dir: given.profiles_dir.clone().or(self.profiles_dir),
            profile: self.profile,
            target: self.target,
            lake: self.lake,
            vars: self.vars.into_iter().chain(given.vars.clone()).collect(),
            ..given.clone()
        })
    }
}
