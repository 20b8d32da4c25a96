//! The command, selection and flags of a run.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use chrono::{DateTime, Months, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::dbt::project::{IndirectSelection, Selection, WarnError, parse_yaml};
use crate::dbt::template::Map;
use crate::error::{Error, Result};
use crate::strategy::RefreshMode;

/// What to do with the selected nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Command {
    /// Run seeds, models, snapshots and tests in the graph's order. What depends on a node whose
    /// test fails is skipped.
    #[default]
    Build,
    /// Build the models.
    Run,
    /// Load the seeds.
    Seed,
    /// Update the snapshots.
    Snapshot,
    /// Run the data tests and unit tests.
    Test,
    /// Check how old the sources' newest rows are, and write `sources.json`.
    Freshness,
    /// Call the macro of [`Invocation::operation`].
    RunOperation,
    /// Compact their tables, as [`Engine::optimize`](crate::Engine::optimize) does.
    Optimize,
    /// Render their SQL, and write nothing to the lake.
    Compile,
}

/// The nodes that a retry must run, by unique id. A microbatch model has the time ranges of its failed batches, if any.
pub type Unfinished = BTreeMap<String, Vec<Range<DateTime<Utc>>>>;

/// The macro call for `run-operation`.
#[derive(Debug, Clone, Default)]
pub struct Operation {
    /// `name` or `package.name`.
    pub name: String,
    /// Its keyword arguments.
    pub args: serde_json::Map<String, Json>,
}

impl Operation {
    /// With `args` written as for `--args`: a YAML or JSON mapping, which may be blank.
    pub fn new(name: impl Into<String>, args: &str) -> Result<Self> {
        Ok(Self {
            name: name.into(),
            args: parse_yaml(args, "--args")?,
        })
    }
}

/// A command with its selection. The default builds everything.
///
/// Where a setting is `None`, the `flags:` of `dbt_project.yml` decide.
#[derive(Debug, Clone, Default)]
pub struct Invocation {
    /// What to do.
    pub command: Command,
    /// Selectors in dbt's syntax, such as `+orders` or `tag:daily`. Empty means every node.
    pub select: Vec<String>,
    /// Selectors of nodes to leave out.
    pub exclude: Vec<String>,
    /// The name of a selector in `selectors.yml`.
    pub selector: Option<String>,
    /// The kinds of node to take, such as `model` or `unit_test`. Empty means all.
    pub resource_types: Vec<String>,
    /// The kinds of node to leave out.
    pub exclude_resource_types: Vec<String>,
    /// Which tests come along with the nodes that they test.
    pub indirect_selection: Option<IndirectSelection>,
    /// The folder of an earlier run's artifacts, for `state:` and `result:`.
    pub state: Option<PathBuf>,
    /// Whether tables and incremental models are rebuilt from scratch.
    pub full_refresh: bool,
    /// Takes the place of each model's `refresh_mode`.
    pub refresh_mode: Option<RefreshMode>,
    /// Whether models may [drop rows whose source files have gone](crate::RunOptions::allow_deletes).
    pub allow_deletes: bool,
    /// The event-time range that microbatch models build, in each model's time zone. By default, the batches that are
    /// due.
    pub event_time: Option<Range<NaiveDateTime>>,
    /// `--empty`: every `ref` and `source` has no rows. Only new tables, and those built by such a trial run, are
    /// written.
    pub empty: bool,
    /// `--sample`: inputs with an `event_time` are filtered to this range, in UTC. Tables are written as under
    /// [`empty`](Self::empty).
    pub sample: Option<Range<NaiveDateTime>>,
    /// Whether data tests keep their failing rows, unless their config says otherwise.
    pub store_failures: bool,
    /// Whether the first failure keeps all further nodes from starting.
    pub fail_fast: Option<bool>,
    /// Which warnings are errors.
    pub warn_error: Option<WarnError>,
    /// Whether JSON artifacts are written. By default they are.
    pub write_json: Option<bool>,
    /// Where [`Command::Freshness`] writes, in place of `sources.json`.
    pub output: Option<PathBuf>,
    /// What [`Command::RunOperation`] calls.
    pub operation: Option<Operation>,
    /// What to run in place of the selection. [`Project::load_retry`](crate::Project::load_retry) sets it.
    pub unfinished: Option<Unfinished>,
    /// How many nodes may run at once. By default the target's `threads`, or else one per core.
    pub threads: Option<usize>,
}

impl Invocation {
    /// Adds a selector.
    pub fn select(mut self, selector: impl Into<String>) -> Self {
        self.select.push(selector.into());
        self
    }

    /// Sets [`sample`](Self::sample) from the text of `--sample`: `3 days`, meaning the last three, or
    /// `{start: 2024-03-01, end: 2024-03-09}`.
    pub fn with_sample(self, text: &str) -> Result<Self> {
        let window = match text.trim_start().starts_with('{') {
            true => {
                let bounds = parse_yaml(text, "--sample")?;
                let bound = |name: &str| Self::parse_time(bounds.get(name)?.as_str()?);
                bound("start")
                    .zip(bound("end"))
                    .map(|(start, end)| start..end)
            }
            false => ending_at(text, Utc::now().naive_utc()),
        };
        let forms = "write a count of hours, days, months or years, as in '3 days', or a start before an end, as in \
                     '{start: 2024-03-01, end: 2024-03-09 13:00:00}'";
        let window = window.filter(|window| !window.is_empty());
        Ok(Self {
            sample: Some(window.ok_or_else(|| Error::file("--sample", forms))?),
            ..self
        })
    }

    /// Reads a time as dbt's flags take it: `2024-03-09`, `2024-03-09T13:00:00` or `2024-03-09 13:00:00`.
    pub fn parse_time(text: &str) -> Option<NaiveDateTime> {
        let text = text.trim().replacen('T', " ", 1);
        let midnight = |date: NaiveDate| date.and_time(NaiveTime::MIN);
        NaiveDateTime::parse_from_str(&text, "%Y-%m-%d %H:%M:%S")
            .or_else(|_| text.parse().map(midnight))
            .ok()
            .filter(|_| text.find('-') == Some(4))
    }

    /// Whether no selector or resource type is given.
    pub fn selects_all(&self) -> bool {
        let (kinds, other_kinds) = (&self.resource_types, &self.exclude_resource_types);
        let lists = [&self.select, &self.exclude, kinds, other_kinds];
        self.selector.is_none() && lists.iter().all(|list| list.is_empty())
    }

    /// Fills in the unset options from the project's `flags:`.
    pub(super) fn over(&self, flags: &Map) -> Result<Self> {
        let flag = |name: &str| flags.get(name).and_then(Json::as_bool);
        let indirect = flags.get("indirect_selection").and_then(Json::as_str);
        Ok(Self {
            fail_fast: self.fail_fast.or(flag("fail_fast")),
            write_json: self.write_json.or(flag("write_json")),
            warn_error: WarnError::over(self.warn_error.as_ref(), flags)?,
            indirect_selection: (self.indirect_selection).or_else(|| indirect?.parse().ok()),
            ..self.clone()
        })
    }

    pub(super) fn selection(&self) -> Selection {
        Selection {
            select: self.select.clone(),
            exclude: self.exclude.clone(),
            selector: self.selector.clone(),
            resource_types: self.resource_types.clone(),
            exclude_resource_types: self.exclude_resource_types.clone(),
            indirect: self.indirect_selection,
            state: self.state.clone(),
        }
    }

    /// Whether this is a trial run (`--empty` or `--sample`), whose rows must never replace real ones.
    pub(super) fn is_trial(&self) -> bool {
        self.empty || self.sample.is_some()
    }

    pub(super) fn warning_options(&self) -> &WarnError {
        static NONE: WarnError = WarnError {
            error: Vec::new(),
            warn: Vec::new(),
            silence: Vec::new(),
        };
        self.warn_error.as_ref().unwrap_or(&NONE)
    }

    /// Whether the warning that dbt calls `name` is an error.
    pub(super) fn is_error(&self, name: &str) -> bool {
        self.warning_options().is_error(name)
    }

    /// The batches of the node `unique_id` that are retried.
    pub(super) fn failed_batches(&self, unique_id: &str) -> &[Range<DateTime<Utc>>] {
        let windows = self
            .unfinished
            .as_ref()
            .and_then(|nodes| nodes.get(unique_id));
        windows.map_or(&[], Vec::as_slice)
    }
}

/// Parses text such as `3 days` as the range that ends at `end`.
fn ending_at(text: &str, end: NaiveDateTime) -> Option<Range<NaiveDateTime>> {
    let (count, unit) = text.trim().split_once(' ')?;
    let count: u32 = count.parse().ok()?;
    let start = match unit.trim().to_lowercase().trim_end_matches('s') {
        "hour" => end.checked_sub_signed(TimeDelta::try_hours(count.into())?),
        "day" => end.checked_sub_signed(TimeDelta::try_days(count.into())?),
        "month" => end.checked_sub_months(Months::new(count)),
        "year" => end.checked_sub_months(Months::new(count.checked_mul(12)?)),
        _ => None,
    };
    Some(start?..end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_a_count_of_units_or_two_bounds() {
        let time = |text| Invocation::parse_time(text).unwrap();
        let end = time("2024-03-31T13:00:00");
        assert_eq!(
            ending_at("1 Month", end),
            Some(time("2024-02-29 13:00:00")..end)
        );
        assert_eq!(ending_at("13 hours", end), Some(time("2024-03-31")..end));
        let sample = |text| Invocation::default().with_sample(text).map(|it| it.sample);
        assert_eq!(
            sample("{start: 2024-03-01, end: '2024-03-31 13:00:00'}").unwrap(),
            Some(time("2024-03-01")..end)
        );
        for text in [
            "3",
            "0 days",
            "2 weeks",
            "4000000000 years",
            "{start: 2024-03-01}",
        ] {
            assert!(sample(text).is_err(), "{text}");
        }
    }
}
