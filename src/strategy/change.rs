//! A strategy's answer.

use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ident};

use super::partitions::{Overwritten, Partitioning};
use crate::error::{Error, Result};
use crate::scan::{FILE, ROW};

/// The stored rows that retire and the rows that arrive, as plans that have not run yet.
#[derive(Debug, Clone, Default)]
pub struct Change {
    /// Plans of (file, row number), where a NULL row stands for the whole file.
    pub(crate) retire: Vec<LogicalPlan>,
    pub(crate) arrive: Option<LogicalPlan>,
    pub(crate) updates: bool,
    /// More rows that arrive, and whose partitions retire. Those are known once the rows are written.
    pub(crate) replace: Option<(Partitioning, LogicalPlan)>,
    /// The partitions that retire because the batch is taken for all their rows.
    pub(crate) overwritten: Option<Overwritten>,
}

impl Change {
    /// A change that leaves the table as it is.
    pub fn none() -> Self {
        Self::default()
    }

    /// Retires the rows of `stored`: a plan over [`Increment::stored`](super::Increment::stored)
    /// that has kept its address columns. A row may come more than once.
    pub fn retire(mut self, stored: LogicalPlan) -> Result<Self> {
        let addresses = LogicalPlanBuilder::new(stored)
            .project([ident(FILE), ident(ROW)])
            .map_err(|_| {
                Error::Config(format!(
                    "the rows to retire must keep the columns {FILE} and {ROW} of the stored rows"
                ))
            })?;
        self.retire.push(addresses.build()?);
        Ok(self)
    }

    /// Adds `rows`, which must have the table's columns, matched by name.
    pub fn arrive(mut self, rows: LogicalPlan) -> Result<Self> {
        self.arrive = Some(match self.arrive {
            Some(earlier) => LogicalPlanBuilder::new(earlier)
                .union_by_name(rows)?
                .build()?,
            None => rows,
        });
        Ok(self)
    }

    /// Says that each retired row arrives again, changed, so that the pair counts as one update
    /// rather than as a delete and an insert.
    pub fn as_updates(self) -> Self {
        Self {
            updates: true,
            ..self
        }
    }
}
