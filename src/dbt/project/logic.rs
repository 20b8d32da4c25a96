//! A fingerprint of a model's logic: text that changes only when some row would be computed differently.
//!
//! A variable that only selects rows, such as the day of a daily run, is not logic. To find such variables, each is
//! replaced by a fixed value. If the query then agrees with the real one on every row that both select, the fingerprint
//! uses the fixed value.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use serde_json::Value as Json;

use super::compile::{Purpose, RenderOptions};
use super::node::NodeId;
use super::{Manifest, Materialization};
use crate::dbt::template::{Probe, Variable};
use crate::sql::row_choice::RowChoice;
use crate::sql::without_layout;

/// The fixed values to try. A template may parse its variable, so the first one that renders is used.
const TEXTS: [&str; 6] = [
    "2001-02-03",
    "2001-02-03 04:05:06",
    "2001-02-03T04:05:06",
    "2001-02-03T04:05:06+00:00",
    "2001-02",
    "2001/02/03",
];
const NUMBERS: [u64; 6] = [
    7,
    2001,
    200_102,
    20_010_203,
    2_001_020_304,
    20_010_203_040_506,
];

type StandIns = BTreeMap<Variable, Option<Json>>;

pub(crate) struct Logic {
    pub(crate) text: String,
    /// The variables that only select rows, worded for messages.
    pub(crate) chosen_by: Vec<String>,
}

/// The query of a model, or of a view that it reads.
#[derive(Clone)]
struct RenderedQuery {
    id: NodeId,
    purpose: Purpose,
    sql: String,
    /// The variables that its template read.
    read: BTreeMap<Variable, Json>,
}

impl Manifest {
    /// The normalized SQL of the model and of the views that it reads, rendered for a full refresh with a frozen clock.
    /// It runs no query. `None` if a template cannot be rendered that way.
    pub(crate) fn logic(self: &Arc<Self>, id: NodeId) -> Option<Logic> {
        let mut order = Vec::new();
        self.with_views(id, &mut BTreeSet::new(), &mut order);
        let mut stand_ins = StandIns::new();
        // A template that queries the lake fails without a connection. Query results are data, not logic, so fall back
        // to parsing.
        let parts = order.into_iter().rev().map(|id| {
            (self.part(id, Purpose::Read, &stand_ins))
                .or_else(|| self.part(id, Purpose::Outline, &stand_ins))
        });
        let mut parts: Vec<_> = parts.collect::<Option<_>>()?;
        let read: BTreeMap<_, _> = parts.iter().flat_map(|it| it.read.clone()).collect();
        if let Some(key) = self.key_words(id) {
            for (variable, value) in read {
                self.stand_in_for(&variable, &value, &key, &mut parts, &mut stand_ins);
            }
        }
        let words = parts.iter().map(|part| self.words(part));
        let words: Vec<_> = words.collect::<Option<_>>()?;
        let chosen_by = stand_ins.into_keys().map(|variable| match variable {
            Variable::Var(name) => format!("the var `{name}`"),
            Variable::Env(name) => format!("the environment variable {name}"),
        });
        Some(Logic {
            text: words.into_iter().sorted().join("\n"),
            chosen_by: chosen_by.collect(),
        })
    }

    /// Adds to `order` the views that `id` reads, each before its readers, and then `id`.
    #[recursive::recursive]
    fn with_views(&self, id: NodeId, seen: &mut BTreeSet<NodeId>, order: &mut Vec<NodeId>) {
        let nodes = &self.graph.nodes;
        for &parent in &nodes[id].parents {
            if nodes[parent].model().is_some_and(|it| !it.is_stored) && seen.insert(parent) {
                self.with_views(parent, seen, order);
            }
        }
        order.push(id);
    }

    /// The identifiers in a model's key and partitions. `None` for a microbatch model, whose batch selects its rows.
    fn key_words(&self, id: NodeId) -> Option<Vec<String>> {
        let node = &self.graph.nodes[id];
        let Ok(Materialization::Stored(stored)) = &node.model()?.materialization else {
            return None;
        };
        let partitions = ["partition_by", "partitioned_by"].into_iter();
        let partitions = partitions.filter_map(|key| node.config.get(key));
        let partitions = partitions.map(|it| it.get("field").unwrap_or(it).to_string());
        let text = stored
            .unique_key
            .iter()
            .cloned()
            .chain(partitions)
            .join(" ");
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        let words = words.filter(|word| !word.is_empty()).map(str::to_owned);
        (!stored.is_microbatch()).then(|| words.collect())
    }

    /// If `variable` only selects rows, renders `parts` again with a fixed value for it, and adds that to `stand_ins`.
    fn stand_in_for(
        self: &Arc<Self>,
        variable: &Variable,
        value: &Json,
        key: &[String],
        parts: &mut Vec<RenderedQuery>,
        stand_ins: &mut StandIns,
    ) -> Option<()> {
        let choice = |parts: &[RenderedQuery]| {
            let name =
                |part: &RenderedQuery| Some(self.graph.nodes[part.id].table()?.parts().join("."));
            let names: Vec<_> = parts.iter().map(name).collect::<Option<_>>()?;
            let queries = (names.iter().zip(parts)).map(|(name, it)| (&**name, &*it.sql));
            RowChoice::of(queries, key, is_time(value))
        };
        // Try it unset first, so that runs with and without the variable get the same fingerprint.
        let fixed = (0..TEXTS.len()).map(|attempt| Some(fixed(value, attempt)));
        for stand_in in std::iter::once(None).chain(fixed) {
            let (mut tried, is_fixed) = (stand_ins.clone(), stand_in.is_some());
            tried.insert(variable.clone(), stand_in);
            let others = parts.iter().map(|it| match it.read.contains_key(variable) {
                true => self.part(it.id, it.purpose, &tried),
                false => Some(it.clone()),
            });
            let Some(others) = others.collect::<Option<Vec<_>>>() else {
                continue;
            };
            if parts.iter().zip(&others).all(|(a, b)| a.sql == b.sql) {
                break;
            }
            let Some(other) = choice(&others) else {
                continue;
            };
            if choice(parts)?.agrees_with(&other) {
                (*parts, *stand_ins) = (others, tried);
                return Some(());
            } else if is_fixed {
                break;
            }
        }
        None
    }

    fn part(
        self: &Arc<Self>,
        id: NodeId,
        purpose: Purpose,
        stand_ins: &StandIns,
    ) -> Option<RenderedQuery> {
        let node = &self.graph.nodes[id];
        let probe = Arc::new(Probe {
            stand_ins: stand_ins.clone(),
            ..Probe::default()
        });
        let rendering = RenderOptions {
            freezes_clock: true,
            batch: match &node.model()?.materialization {
                Ok(Materialization::Stored(stored)) => stored.fixed_batch(),
                _ => None,
            },
            probe: Some(Arc::clone(&probe)),
            ..RenderOptions::default()
        };
        let mut sql = self.compile_to(purpose, id, rendering).ok()?.sql;
        // The location of a source's files is not logic either.
        let parents = node.parents.iter().map(|parent| &self.graph.nodes[*parent]);
        for (parent, source) in
            parents.filter_map(|it| Some((it, it.source()?.relation.as_ref().ok()?)))
        {
            sql = sql.replace(&source.sql, &crate::sql::quote(&parent.unique_id));
        }
        let read = std::mem::take(&mut *probe.read.lock());
        Some(RenderedQuery {
            id,
            purpose,
            sql,
            read,
        })
    }

    fn words(&self, part: &RenderedQuery) -> Option<String> {
        let nodes = &self.graph.nodes;
        let inputs = (nodes[part.id].parents.iter())
            .filter(|_| part.purpose == Purpose::Outline)
            .map(|parent| &nodes[*parent].unique_id)
            .sorted()
            .join(" ");
        Some(without_layout(&part.sql)? + &inputs)
    }
}

/// A fixed value of the same type and shape as `value`.
fn fixed(value: &Json, attempt: usize) -> Json {
    match value {
        Json::Null | Json::Bool(_) => true.into(),
        Json::Number(_) => NUMBERS[attempt].into(),
        Json::String(text) if text.parse::<f64>().is_ok() => NUMBERS[attempt].to_string().into(),
        Json::String(_) => TEXTS[attempt].into(),
        Json::Array(items) => vec![fixed(items.first().unwrap_or(&"".into()), attempt); 2].into(),
        Json::Object(entries) => (entries.iter())
            .map(|(key, item)| (key.clone(), fixed(item, attempt)))
            .collect(),
    }
}

/// Whether `value` starts with a year and month, as `2024-03` and `202403` do.
fn is_time(value: &Json) -> bool {
    let text = match value {
        Json::Array(items) => return items.iter().any(is_time),
        Json::Object(entries) => return entries.values().any(is_time),
        Json::String(text) => text.clone(),
        other => other.to_string(),
    };
    let digits = text.trim_start_matches('\'').replace(['-', '/'], "");
    let month = digits.get(..6).and_then(|it| it.parse::<u32>().ok());
    month.is_some_and(|it| (1900..2200).contains(&(it / 100)) && (1..=12).contains(&(it % 100)))
}
