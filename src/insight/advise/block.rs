//! Writes the recommended `config()` block: the model's own, changed only where the advice needs it.

use itertools::Itertools;

use super::facts::{Measurements, rounded_up};
use super::rules::Advised;
use crate::insight::scale::{DAY, Scale};

const KEYED: [&str; 5] = [
    "unique_key",
    "null_keys",
    "outside_predicates",
    "predicates",
    "incremental_predicates",
];
const BATCHED: [&str; 5] = [
    "begin",
    "batch_size",
    "lookback",
    "concurrent_batches",
    "batch_timezone",
];
const CLUSTERED: [&str; 3] = ["cluster_by", "sorted_by", "sort_by"];

/// One argument of a `config()` call, with its value as source text.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ConfigArgument {
    /// `None` for a whole mapping that comes from a variable or a macro.
    pub(crate) key: Option<String>,
    pub(crate) value: String,
}

/// A dbt model's config, as far as advice needs it. A model outside a project has the default.
#[derive(Default)]
pub(crate) struct Settings {
    /// The arguments as source text, so that a `var()` stays a call and no secret is printed.
    pub written: Vec<ConfigArgument>,
    /// The keys that are set, in the model's file or elsewhere.
    pub keys: Vec<String>,
    /// Whether it has `full_refresh=false`.
    pub is_protected: bool,
    /// A setting that only the merge strategy supports, if the model has one.
    pub of_merge: Option<&'static str>,
}

impl Settings {
    fn has(&self, key: &str) -> bool {
        self.keys.iter().any(|it| it == key)
    }

    /// The model's `config()` call, with `advised` first and without `unsuited`.
    fn with(&self, advised: &[(&str, String)], unsuited: &[&str]) -> String {
        let is_advised = |key: &str| advised.iter().any(|(own, _)| *own == key);
        let mut arguments = advised
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect_vec();
        let mut earlier = String::new();
        for ConfigArgument { key, value } in &self.written {
            match key.as_deref() {
                Some(key) if is_advised(key) || unsuited.contains(&key) => {}
                Some(key) => arguments.push(format!("{key}={value}")),
                None => earlier += &format!("{{{{ config({value}) }}}} "),
            }
        }
        // A key set in `dbt_project.yml` or a properties file must be overridden with `none`.
        let is_written = |key: &str| self.written.iter().any(|it| it.key.as_deref() == Some(key));
        let inherited = unsuited
            .iter()
            .filter(|key| self.has(key) && !is_written(key) && !is_advised(key));
        arguments.extend(inherited.map(|key| format!("{key}=none")));
        format!("{earlier}{{{{ config({}) }}}}", arguments.join(", "))
    }
}

/// The block that switches the model from its `current` strategy to `choice`.
pub(super) fn config(
    choice: Advised,
    current: &str,
    facts: &Measurements,
    settings: &Settings,
    cluster_by: Option<&str>,
) -> String {
    let stays = current == choice.name();
    let keeps = |key: &str| stays && settings.has(key);
    let late = facts
        .lateness
        .as_ref()
        .and_then(|it| Some(rounded_up(it.quantile(1.0)?, it.scale)));
    let days = late
        .filter(|_| {
            facts
                .lateness
                .as_ref()
                .is_some_and(|it| it.scale == Scale::Time)
        })
        .map_or(1, |late| (late / DAY).max(1));
    let mut advised = Vec::new();
    if choice == Advised::Table {
        advised.push(("materialized", text("table")));
    } else if !(choice == Advised::Auto && keeps("materialized")) {
        advised.extend([
            ("materialized", text("incremental")),
            ("incremental_strategy", text(choice.name())),
        ]);
    }
    let (mut unsuited, mut filter) = (unsuited(choice, stays), None);
    match (choice, &facts.event_time) {
        // Keep the partition or batch settings if they give the right rows.
        (Advised::Overwrite | Advised::Microbatch, _)
            if keeps("materialized") && !facts.is_wrong() => {}
        (Advised::Overwrite, Some(time)) => {
            let column = sql_name(&time.column);
            let data_type = if time.is_date { "date" } else { "timestamp" };
            let field = text(&time.column);
            advised.push((
                "partition_by",
                format!("{{'field': {field}, 'data_type': '{data_type}', 'granularity': 'day'}}"),
            ));
            unsuited.extend(["partitioned_by", "partitions"]);
            filter = Some(format!(
                "{column} >= (select coalesce(cast(max({column}) as date) - {days}, date '1900-01-01') from {{{{ this }}}})"
            ));
        }
        (Advised::Microbatch, Some(time)) => {
            let batches = [
                ("event_time", text(&time.column)),
                ("batch_size", text("day")),
                ("begin", text(&time.first_day.to_string())),
            ];
            advised.extend(batches.into_iter().filter(|(key, _)| !keeps(key)));
            // `lookback` counts batches, which need not be days.
            let span = facts.batch_span.filter(|_| stays).unwrap_or(DAY);
            if !stays
                || facts.reach.is_some_and(|reach| reach < days * DAY)
                || settings.keys.is_empty()
            {
                advised.push(("lookback", ((days * DAY + span - 1) / span).to_string()));
            }
        }
        (Advised::Append | Advised::Merge, _) => {
            if choice == Advised::Merge && !keeps("unique_key") && !facts.key.is_empty() {
                let key = facts.key.iter().map(|name| text(name)).join(", ");
                advised.push(("unique_key", format!("[{key}]")));
            }
            filter = facts.lateness.as_ref().and_then(|found| {
                let (stored, (start, unit)) = (sql_name(found.stored_as.as_ref()?), if found.scale == Scale::Time { ("'1900-01-01'", DAY) } else { ("-1", 1) });
                let (comparison, back) = match late.filter(|_| choice == Advised::Merge) {
                    None => (">", String::new()),
                    Some(0) => (">=", String::new()),
                    Some(late) if unit == DAY => (">=", format!(" - interval {} day", late / DAY)),
                    Some(late) => (">=", format!(" - {late}")),
                };
                Some(format!("{} {comparison} (select coalesce(max({stored}){back}, {start}) from {{{{ this }}}})", sql_name(&found.column)))
            });
        }
        _ => {}
    }
    let sorted_by = facts
        .clustering
        .as_ref()
        .and_then(|it| it.current.as_deref());
    let is_sorted_so = cluster_by == sorted_by
        && !facts.replaces_groups
        && CLUSTERED.iter().any(|key| settings.has(key));
    if let Some(column) = cluster_by.filter(|_| choice == Advised::Merge && !is_sorted_so) {
        advised.push(("cluster_by", text(column)));
        unsuited.extend(CLUSTERED);
    }
    let filter = filter.map(|filter| format!("\n-- after the query's `from`:\n{{% if is_incremental() %}} where {filter} {{% endif %}}"));
    settings.with(&advised, &unsuited) + &filter.unwrap_or_default()
}

/// The settings of other strategies, which `choice` would refuse or ignore.
fn unsuited(choice: Advised, stays: bool) -> Vec<&'static str> {
    let owners: [(Advised, &[&str]); 3] = [
        (Advised::Merge, &KEYED),
        (Advised::Microbatch, &BATCHED),
        (Advised::Overwrite, &["partitions"]),
    ];
    let others = owners
        .into_iter()
        .filter(|(owner, _)| *owner != choice && !stays);
    let keys = others.flat_map(|(_, keys)| keys.iter().copied());
    keys.chain((choice == Advised::Table && !stays).then_some("incremental_strategy"))
        .collect()
}

/// `name` as a Jinja string literal. Jinja accepts JSON's escapes.
fn text(name: &str) -> String {
    match name.contains(['\'', '\\']) {
        true => serde_json::json!(name).to_string(),
        false => format!("'{name}'"),
    }
}

fn sql_name(name: &str) -> String {
    match name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !name.starts_with(|c: char| c.is_ascii_digit())
    {
        true => name.to_owned(),
        false => crate::sql::quote(name),
    }
}
