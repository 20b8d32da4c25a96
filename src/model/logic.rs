//! Whether a table's rows come from the logic that its model has now.

use super::Model;
use super::attempt::Attempt;
use super::definition::Materialization;
use crate::table::TableVersion;

/// What an incremental table records in the place of its logic, if its model gives none.
const UNKNOWN: &str = "unknown";
/// The same, once rows have been written under a second logic.
const MIXED: &str = "mixed";
/// The same for an `auto` table, whose state knows better.
pub(super) const AUTO: &str = "auto";

impl Model {
    /// What the table records once the model has written rows beside those of `kept`.
    pub(super) fn logic_after(&self, kept: Option<&TableVersion>) -> Option<String> {
        let own = self.logic.as_deref();
        let logic = match &self.materialization {
            Materialization::Auto => AUTO,
            Materialization::Incremental(_) | Materialization::Microbatch(_) => match kept {
                Some(table) if self.logic_differs_from(table) => MIXED,
                Some(table) => own
                    .or(table.logic().filter(|it| *it != AUTO))
                    .unwrap_or(UNKNOWN),
                None => own.unwrap_or(UNKNOWN),
            },
            _ => return None,
        };
        Some(logic.to_owned())
    }

    pub(super) fn logic_differs_from(&self, table: &TableVersion) -> bool {
        let recorded = table.logic().filter(|it| ![UNKNOWN, AUTO].contains(it));
        recorded
            .zip(self.logic.as_deref())
            .is_some_and(|(recorded, own)| recorded != own)
    }
}

pub(crate) const LOGIC_CHANGED: &str = "the model's logic has changed since some of its rows were built, and they keep their old values; \
     rebuild them with --full-refresh, or see them with `accrete audit` and mend them with --repair";

impl Attempt {
    pub fn warn_of_changed_logic(&self, stored: Option<&TableVersion>) {
        if stored.is_some_and(|table| self.model.logic_differs_from(table)) {
            self.scope.meter().warn(LOGIC_CHANGED.into());
        }
    }
}
