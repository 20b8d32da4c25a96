//! Whether a table's rows come from the logic that its model has now.

use super::Model;
use super::attempt::Attempt;
use super::model::Materialization;
use crate::error::Warning;
use crate::table::TableVersion;

/// What an incremental table records in the place of its logic, if its model gives none.
const UNKNOWN: &str = "unknown";
/// The same, once rows have been written under a second logic.
const MIXED: &str = "mixed";
/// The same for an `auto` table, whose state knows better.
pub(super) const AUTO: &str = "auto";
/// Starts a hash or [`MIXED`]. Earlier releases wrote none, and hashed the variables that choose rows too.
const PREFIX: &str = "v2:";

impl Model {
    /// Names the variables that choose which rows a run builds, so that a full refresh keeps only those.
    pub(crate) fn chosen_by(self, chosen_by: Vec<String>) -> Self {
        Self { chosen_by, ..self }
    }

    /// What the table records once the model has written rows beside those of `kept`.
    pub(super) fn logic_after(&self, kept: Option<&TableVersion>) -> Option<String> {
        match &self.materialization {
            Materialization::Auto => return Some(AUTO.to_owned()),
            Materialization::Incremental(_) | Materialization::Microbatch(_) => {}
            _ => return None,
        }
        let recorded = kept.and_then(|table| table.logic().filter(|it| *it != AUTO));
        Some(match &self.logic {
            _ if kept.is_some_and(|table| self.logic_differs_from(table)) => {
                format!("{PREFIX}{MIXED}")
            }
            Some(own) => format!("{PREFIX}{own}"),
            None => recorded.unwrap_or(UNKNOWN).to_owned(),
        })
    }

    pub(super) fn logic_differs_from(&self, table: &TableVersion) -> bool {
        let recorded = table.logic().filter(|it| ![UNKNOWN, AUTO].contains(it));
        let recorded = recorded.and_then(|recorded| {
            (recorded.strip_prefix(PREFIX)).or(self.chosen_by.is_empty().then_some(recorded))
        });
        recorded
            .zip(self.logic.as_deref())
            .is_some_and(|(recorded, own)| recorded != own)
    }

    pub(super) fn logic_warning(&self) -> Warning {
        Warning::LogicChanged {
            variables: self.chosen_by.clone(),
        }
    }
}

impl Attempt {
    /// Not in an audit's dry run, where under `--warn-error` it would stop the repair that it advises.
    pub fn warn_of_changed_logic(&self, stored: Option<&TableVersion>) {
        let stored = stored.filter(|_| !self.transaction.is_dry);
        if stored.is_some_and(|table| self.model.logic_differs_from(table)) {
            self.scope.meter().warn(self.model.logic_warning());
        }
    }
}
