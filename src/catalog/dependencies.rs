//! What the plan of a query was made from, noted while it is planned.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Fields;
use datafusion::arrow::util::display::array_value_to_string;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use super::Scope;
use crate::error::{Error, Result};
use crate::sql::statement::Query;
use crate::sql::{self, type_name};

/// All that decides which rows a query gives, but for the rows of its inputs, the clock and chance.
#[derive(Debug, Default)]
pub(crate) struct Dependencies {
    /// A hash of each query's tokens, macro, resolved name and value that the planner computed. No build changes them.
    pub hashes: BTreeSet<u128>,
    /// Something that it reads and that has no versions, such as a temporary table.
    pub untracked: Option<String>,
    /// A function registered from Rust that it calls.
    pub function: Option<String>,
}

/// A hash of a list of texts, which is the same on every machine.
pub(crate) fn hash_of(texts: impl IntoIterator<Item = impl AsRef<str>>) -> u128 {
    let mut hasher = Xxh3::new();
    for text in texts {
        hasher.update(&(text.as_ref().len() as u64).to_le_bytes());
        hasher.update(text.as_ref().as_bytes());
    }
    hasher.digest128()
}

/// The name and SQL type of each column.
pub(crate) fn spelled(fields: &Fields) -> impl Iterator<Item = String> {
    (fields.iter()).flat_map(|it| [it.name().clone(), type_name(it.data_type())])
}

impl Scope {
    /// A scope that notes in `dependencies` what its plans are made from.
    pub fn noting(&self, dependencies: &Arc<Mutex<Dependencies>>) -> Self {
        let mut scope = self.clone();
        scope.dependencies = Some(dependencies.clone());
        scope
    }

    /// Notes a fact about the view that is being planned, or else about the query itself.
    pub(super) fn note(&self, kind: &str, words: impl IntoIterator<Item = String>) {
        if let Some(dependencies) = &self.dependencies {
            let place = self.open_views.last().cloned().unwrap_or_default();
            let hash = hash_of([kind.to_owned(), place].into_iter().chain(words));
            dependencies.lock().hashes.insert(hash);
        }
    }

    pub(super) fn note_untracked(&self, name: &[String]) {
        if let Some(dependencies) = &self.dependencies {
            dependencies.lock().untracked = Some(name.join("."));
        }
    }

    /// Notes the text of `query`, and the macros and registered functions that it calls.
    pub(super) async fn note_query(&self, query: &str) -> Result<()> {
        let Some(dependencies) = &self.dependencies else {
            return Ok(());
        };
        self.note("query", sql::exact_tokens(query));
        let macros = self.catalog().macros().await?;
        let functions = &self.catalog().functions;
        if macros.is_empty() && functions.read().is_empty() {
            return Ok(());
        }
        for name in Query::parse(query)?.calls(&macros) {
            if let Some(called) = macros.get(&name) {
                let definition = serde_json::to_string(called).map_err(Error::internal)?;
                self.note("macro", [name, definition]);
            } else if functions.read().contains(&name) {
                dependencies.lock().function = Some(name);
            }
        }
        Ok(())
    }

    /// Notes rows that became a part of the plan, such as the values of a `PIVOT`.
    pub(super) fn note_rows(&self, rows: &RecordBatch) -> Result<()> {
        let Some(dependencies) = &self.dependencies else {
            return Ok(());
        };
        // Their position tells two such results apart.
        let mut words = vec![dependencies.lock().hashes.len().to_string()];
        for values in rows.columns() {
            for row in 0..values.len() {
                words.push(values.is_null(row).to_string());
                words.push(array_value_to_string(values, row)?);
            }
        }
        self.note("rows", words);
        Ok(())
    }
}
