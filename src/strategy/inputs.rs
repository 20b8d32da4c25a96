//! What a stateful strategy learns of the time since its last run: its inputs' changes, and its own state.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::TableReference;
use datafusion::logical_expr::LogicalPlan;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Increment, RebuildReason, RefreshMode};
use crate::catalog::{Input, InputVersion};
use crate::error::{Error, Result};
use crate::table::{FileSizes, TableVersion};

/// How a table or a set of files that the query reads has changed since the model's last run.
///
/// An update retires a row and adds one. A row that was rewritten unchanged may be among both.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct InputChange {
    /// The table's name, or the files' path.
    pub name: String,
    /// The name under which the query's plan scans it.
    pub scan: TableReference,
    /// The rows that it has gained, with all its columns.
    pub added: Option<LogicalPlan>,
    /// The rows that it has lost.
    pub retired: Option<LogicalPlan>,
    /// The stored size of both.
    pub changed_bytes: u64,
    /// The stored size of the whole input.
    pub total_bytes: u64,
    /// How many rows `added` has. This and the next two are `None` for CSV and JSON, which would have to be read.
    pub added_rows: Option<u64>,
    /// How many rows `retired` has.
    pub retired_rows: Option<u64>,
    /// How many rows the whole input has now.
    pub total_rows: Option<u64>,
}

impl InputChange {
    /// Whether it has neither gained nor lost rows.
    pub fn is_empty(&self) -> bool {
        self.added.is_none() && self.retired.is_none()
    }
}

/// What the engine has kept for a stateful strategy.
pub(crate) struct LastRun {
    /// What each of the query's scans reads now, or why its changes cannot be known.
    pub inputs: Result<Vec<(TableReference, Input)>, RebuildReason>,
    /// What the last run read, by each input's id.
    pub versions: BTreeMap<String, InputVersion>,
    /// Whether the strategy can fall back on all rows, should those of a replaced file fail to be read.
    pub follows_replaced_files: bool,
    /// Whether the rows of source files that have gone may simply retire.
    pub may_lose_files: bool,
    pub state: Option<Value>,
    /// A mirror's state tables, by their ids.
    pub state_tables: BTreeMap<String, Arc<TableVersion>>,
    /// How long the last run took to stage its change.
    pub duration: Option<Duration>,
    pub file_sizes: FileSizes,
    pub refresh_mode: RefreshMode,
    /// Whether the query ends by sorting on values that the table does not have, so that only a whole result is in order.
    pub has_hidden_order: bool,
}

impl fmt::Debug for LastRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LastRun").finish_non_exhaustive()
    }
}

impl Increment {
    /// The changes to each of the query's inputs since the last run that committed. It reads logs and
    /// listings, and a source file only if its time or inode has changed but not its size; the plans read the rows.
    ///
    /// They are not known, and a [rebuild](super::Change::rebuild) is the usual answer, if a source
    /// file was replaced or removed, an input's history was vacuumed, an input is registered data,
    /// or something other than the model has changed the table's rows.
    /// The strategy must be [stateful](super::Strategy::is_stateful).
    pub async fn input_changes(&self) -> Result<Result<Vec<InputChange>, RebuildReason>> {
        let (last, mut changes) = (self.last_run()?, Vec::new());
        let inputs = match &last.inputs {
            Ok(inputs) => inputs,
            Err(reason) => return Ok(Err(reason.clone())),
        };
        for (scan, input) in inputs {
            match self
                .change_of(scan, input, last.versions.get(&input.id))
                .await
            {
                Ok(change) => changes.push(change),
                Err(cause) => {
                    let input = crate::redact::message(&input.name);
                    return Ok(Err(RebuildReason::UnknownChanges { input, cause }));
                }
            }
        }
        Ok(Ok(changes))
    }

    /// The state that the strategy [committed](super::Change::with_state) last.
    ///
    /// There is none after a build, under another strategy's name, or once something other than the
    /// model has changed the table's rows. The strategy must be [stateful](super::Strategy::is_stateful).
    pub fn state<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let state = self.last_run()?.state.as_ref().map(T::deserialize);
        state.transpose().map_err(|cause| {
            Error::Config(format!(
                "the strategy cannot read the state that it stored ({cause}); rebuild the table with RunOptions::full_refresh"
            ))
        })
    }

    pub(super) fn last_run(&self) -> Result<&LastRun> {
        self.last_run.as_ref().ok_or_else(not_stateful)
    }

    /// An error says why the change is not known.
    async fn change_of(
        &self,
        scan: &TableReference,
        input: &Input,
        seen: Option<&InputVersion>,
    ) -> Result<InputChange, String> {
        let seen = seen.ok_or("it has not been read before")?;
        let found = input.since(seen).await.map_err(|it| it.to_string())?;
        // A rebuild first checks that no history is lost.
        let may_lose = input.is_output || self.last_run().is_ok_and(|it| it.may_lose_files);
        if !found.removed_files.is_empty() && !may_lose {
            return Err("a file was removed".into());
        }
        let is_gain = found.replaced_files.is_empty() && found.removed_files.is_empty();
        if !is_gain && !self.last_run().is_ok_and(|it| it.follows_replaced_files) {
            return Err(match found.removed_files.is_empty() {
                true => "a file was replaced, and its old rows are gone".into(),
                false => "a file was removed".into(),
            });
        }
        let found = input.with_old_rows(found, seen, self.table.location());
        let found = found.await.map_err(|it| it.to_string())?;
        let (name, size) = (&input.name, bytesize::ByteSize(found.bytes).display().si());
        self.explain(match (&found.added, &found.retired) {
            (None, None) => format!("{name} has not changed"),
            _ if is_gain && !input.is_table() => {
                let files = found.new_files.len();
                format!("{name} has gained {files} of its files ({size})")
            }
            (Some(_), None) => format!("{name} has gained rows ({size})"),
            (None, Some(_)) => format!("{name} has lost rows ({size})"),
            _ => format!("{name} has gained and lost rows ({size})"),
        });
        Ok(InputChange {
            name: name.clone(),
            scan: scan.clone(),
            added: found.added,
            retired: found.retired,
            changed_bytes: found.bytes,
            total_bytes: input.bytes(),
            added_rows: found.added_rows,
            retired_rows: found.retired_rows,
            total_rows: input.rows(),
        })
    }
}

pub(crate) fn not_stateful() -> Error {
    Error::Config(
        "a strategy that uses its state or its inputs' changes must return true from Strategy::is_stateful".into(),
    )
}
