//! Whether a table's rows come from the logic that its model has now.

use super::Model;
use super::attempt::Attempt;
use super::model::Materialization;
use crate::error::Warning;
use crate::table::TableVersion;

/// Recorded in place of a hash if the model names no logic.
const UNKNOWN: &str = "unknown";
/// Recorded once the table has rows from two versions of the logic.
const MIXED: &str = "mixed";
/// Recorded for a mirror, whose state file has a fingerprint of the whole plan.
pub(super) const MIRROR: &str = "auto";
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
            Materialization::Table => return None,
            _ if self.is_mirror() => return Some(MIRROR.to_owned()),
            Materialization::Incremental(_) | Materialization::Microbatch(_) => {}
            _ => return None,
        }
        let recorded = kept.and_then(|table| table.logic().filter(|it| *it != MIRROR));
        Some(match &self.logic {
            _ if kept.is_some_and(|table| self.logic_differs_from(table)) => {
                format!("{PREFIX}{MIXED}")
            }
            Some(own) => format!("{PREFIX}{own}"),
            None => recorded.unwrap_or(UNKNOWN).to_owned(),
        })
    }

    pub(super) fn logic_differs_from(&self, table: &TableVersion) -> bool {
        let recorded = table.logic().filter(|it| ![UNKNOWN, MIRROR].contains(it));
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
    /// A dry run stays silent: with warnings as errors, it would stop the very repair that the warning advises.
    pub fn warn_of_changed_logic(&self, stored: Option<&TableVersion>) {
        let stored = stored.filter(|_| !self.transaction.is_dry);
        if stored.is_some_and(|table| self.model.logic_differs_from(table)) {
            self.scope.meter().warn(self.model.logic_warning());
        }
    }
}
