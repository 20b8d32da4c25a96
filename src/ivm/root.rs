//! What becomes of the table that holds a query's rows.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::UInt64Type;
use datafusion::logical_expr::{LogicalPlan, ident};
use itertools::Itertools;

use super::assess::Assessed;
use super::cost::scanned_rows;
use super::delta::Changed;
use super::determinism::Ties;
use super::node::Node;
use super::operators::{keeps_columns, names};
use super::plans::{all_positions, columns, project};
use super::{DeltaPlanner, Obstacle};
use crate::error::Result;
use crate::exec::{Spool, row_hash};
use crate::scan::{FILE, FileSet, FileTable, ROW};
use crate::sql::unique_scan;

/// Past this share of a large table's rows, replacing them one by one costs more than a rebuild.
const MOST_AFFECTED_ROWS: f64 = 0.5;

pub(crate) enum Update {
    None,
    Rows(Box<RowChange>),
    /// The rows were few and cheap, and have all been computed. So many differ from the stored ones.
    Replaced {
        rows: LogicalPlan,
        added: u64,
        retired: u64,
    },
    /// The rows are yet to be computed. A refresh says what kept it from following the changes.
    Rebuilt {
        rows: LogicalPlan,
        obstacle: Option<Obstacle>,
    },
}

pub(crate) struct RowChange {
    /// The addresses of the rows that retire.
    pub retire: Option<LogicalPlan>,
    /// Their values, if they are at hand.
    pub retired: Option<LogicalPlan>,
    pub arrive: Option<LogicalPlan>,
}

/// The stored rows of some keys, and the rows that take their place.
pub(super) struct Groups {
    /// With their addresses.
    pub stored: LogicalPlan,
    pub rows: LogicalPlan,
}

/// The live rows of `files`, and their addresses.
pub(super) fn stored_rows(files: &Arc<FileSet>) -> Result<LogicalPlan> {
    let table = FileTable::new(files.clone()).with_addresses();
    Ok(unique_scan("stored", Arc::new(table))?)
}

pub(super) fn addresses_of(stored: LogicalPlan) -> Result<LogicalPlan> {
    project(stored, vec![ident(FILE), ident(ROW)])
}

/// The first operator of `plan` that needs more than one row at a time.
pub(super) fn first_operator(mut plan: &LogicalPlan) -> &LogicalPlan {
    while keeps_columns(plan) || matches!(plan, LogicalPlan::Projection(_)) {
        plan = plan.inputs()[0];
    }
    plan
}

impl DeltaPlanner {
    /// Follows the changes through a plan with the columns of `files`, which hold its rows.
    pub(super) async fn follow(
        &self,
        assessed: &Assessed,
        changed: &Changed,
        files: &Arc<FileSet>,
        notes: &mut Vec<String>,
    ) -> Result<Update> {
        let (root, keyed) = (assessed.node(changed), assessed.keyed(changed));
        root.describe(notes);
        // The table has what such groups were, so there is no need to compute it.
        let top = first_operator(&assessed.plan);
        let prefers_keys =
            keyed.is_ok() && matches!(top, LogicalPlan::Aggregate(_)) && !root.is_insert_only;
        let obstacle = match assessed.check_exact(&root) {
            Ok(()) if prefers_keys => None,
            Ok(()) => {
                let ties = Ties::for_delta(&root);
                match self.refusing(ties).by_delta(&root, files, notes).await {
                    Ok(update) => return Ok(update),
                    Err(error) => match Obstacle::of(error)? {
                        Obstacle::Ties => Some(Obstacle::Ties),
                        other => return Err(other.into()),
                    },
                }
            }
            Err(obstacle) => Some(obstacle),
        };
        let ivm = self.refusing(Ties::RefusedInWindows);
        let keyed =
            keyed.map_err(|own| obstacle.filter(|it| *it == Obstacle::Ties).unwrap_or(own))?;
        let Some(groups) = ivm
            .affected_groups(&keyed.0, &keyed.1, files, notes)
            .await?
        else {
            return Ok(Update::None);
        };
        let retire = ivm.spool(addresses_of(groups.stored)?).await?;
        // A few aggregated rows may stand for much of the inputs.
        if !self.scale.is_forced && retire.rows() as f64 > files.known_rows() * MOST_AFFECTED_ROWS {
            return Err(Obstacle::ManyRows.into());
        }
        let some = |rows: Spool| (rows.rows() > 0).then(|| rows.plan());
        Ok(Update::Rows(Box::new(RowChange {
            arrive: some(ivm.spool(groups.rows).await?),
            retire: some(retire),
            retired: None,
        })))
    }

    async fn by_delta(
        &self,
        root: &Node<'_>,
        files: &Arc<FileSet>,
        notes: &mut Vec<String>,
    ) -> Result<Update> {
        tracing::debug!(rule = "delta");
        let Some(delta) = self.consolidated(root).await? else {
            return Ok(Update::None);
        };
        let (changes, counts) = (delta.changes()?, delta.counts.unwrap_or_default());
        notes.push(format!(
            "the result gains {} rows and loses {}",
            counts.added, counts.retired
        ));
        let is_many = counts.retired as f64
            > (files.known_rows() * MOST_AFFECTED_ROWS).max(self.scale.small_rows());
        let retire = match changes.retired.clone() {
            Some(_) if is_many && !self.scale.is_forced => return Err(Obstacle::ManyRows.into()),
            Some(rows) => Some(self.locate(files, rows).await?),
            None => None,
        };
        Ok(Update::Rows(Box::new(RowChange {
            retire,
            retired: changes.retired,
            arrive: changes.added,
        })))
    }

    /// The rows of `files`, and those of `root`, with the values that its changed rows have in the columns `key`.
    pub(super) async fn affected_groups(
        &self,
        root: &Node<'_>,
        key: &[usize],
        files: &Arc<FileSet>,
        notes: &mut Vec<String>,
    ) -> Result<Option<Groups>> {
        tracing::debug!(rule = "affected keys");
        let (mut keys, values) = (self.keys_of(root, key).await?, columns(root.plan, key));
        keys.are_replaced = true;
        notes.push(format!(
            "the changes reach {} values of {}, whose rows are computed again",
            keys.count(),
            names(&values)
        ));
        if keys.count() == 0 {
            return Ok(None);
        }
        let stored = stored_rows(files)?;
        Ok(Some(Groups {
            stored: self
                .rows_with(&stored, &keys, columns(&stored, key))
                .await?,
            rows: self.rows_with(root.plan, &keys, values).await?,
        }))
    }

    /// Computes all of `rows`, which are few, and compares them with those of `files`.
    pub(super) async fn replace(
        &self,
        rows: LogicalPlan,
        files: &Arc<FileSet>,
        has_order: bool,
    ) -> Result<Update> {
        tracing::debug!(rule = "compare");
        let has_order = has_order || matches!(first_operator(&rows), LogicalPlan::TableScan(_));
        let rows = self.planner.hold(rows).await?.plan();
        // Whatever a small table held, it may now have many rows.
        if scanned_rows(&rows) > 16.0 * self.scale.small_rows().max(1e4) {
            let obstacle = Some(Obstacle::ManyRows);
            return Ok(Update::Rebuilt { rows, obstacle });
        }
        let stored = unique_scan("stored", Arc::new(FileTable::new(files.clone())))?;
        let (now, before) = futures::try_join!(self.hashes(rows.clone()), self.hashes(stored))?;
        let is_reordered = has_order && now != before;
        let both = (now.into_iter().sorted_unstable())
            .merge_join_by(before.into_iter().sorted_unstable(), Ord::cmp);
        let (mut added, mut retired) = (0, 0);
        for row in both {
            added += u64::from(row.is_left());
            retired += u64::from(row.is_right());
        }
        Ok(match added + retired > 0 || is_reordered {
            true => Update::Replaced {
                rows,
                added,
                retired,
            },
            false => Update::None,
        })
    }

    async fn hashes(&self, rows: LogicalPlan) -> Result<Vec<u64>> {
        let hash = row_hash(columns(&rows, &all_positions(&rows))).alias("hash");
        let hashes = self
            .planner
            .collect_as(project(rows, vec![hash])?, "compare rows")
            .await?;
        Ok(hashes
            .column(0)
            .as_primitive::<UInt64Type>()
            .values()
            .to_vec())
    }
}
