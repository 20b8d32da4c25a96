//! Repairs the differences whose repair loses no data, or all of them with `allow_deletes`.

use datafusion::common::JoinType::{Inner, LeftSemi, RightSemi};
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Distinct, LogicalPlan, lit};
use futures::future::BoxFuture;

use super::{Audit, AuditOptions, AuditStatus, Repair};
use crate::drift::DriftKind::{Changed, InsertedTwice, NeverSelected, NoLongerProduced};
use crate::drift::{Drift, Expiry, Unmatched};
use crate::error::{Error, Result};
use crate::insight::examine::BuiltModel;
use crate::sql::lineage::Origin;
use crate::strategy::{Evolution, WriteMode};

pub(super) struct RepairPlan<'a> {
    pub examined: &'a BuiltModel,
    pub evolution: &'a Evolution,
    pub drift: &'a Drift,
    /// The differences that the model's clauses would resolve otherwise than a repair.
    pub unclear: Unmatched,
    /// The columns whose stored values are kept: those not compared, except the ones that vary by time or chance.
    pub kept: &'a [String],
    pub options: &'a AuditOptions,
}

impl<'a> RepairPlan<'a> {
    /// Stages the repair, and records it in `audit`.
    pub fn write(self, audit: &'a mut Audit) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let (model, table, drift) = (&self.examined.model, &self.examined.table, self.drift);
            let (mut held, mut gone_files) = (Unmatched::default(), Vec::new());
            // A plain table keeps no history.
            let may_delete = self.options.allow_deletes || model.is_table();
            if !may_delete && audit.status == AuditStatus::Drifted {
                let query = model.plain_query().await?;
                let expiry = model.expiry(table, &query, self.evolution).await?;
                self.refuse_harm(audit, &query, &expiry)?;
                held = self.held(&expiry).await?;
                gone_files = expiry.gone.paths;
            }
            let mended = drift.without(&held);
            let rows_kept = held.count(NoLongerProduced);
            let rows_left = held.rows() - rows_kept;
            let is_whole = self.options.window.is_none();
            if mended.rows_that_differ() > 0
                || !audit.state_faults.is_empty()
                || !self.evolution.added.is_empty()
                || is_whole && rows_left == 0 && model.has_other_logic(table)
            {
                // Rows that are kept as history match no current logic, so they do not keep the "changed logic" warning
                // alive.
                let is_whole = is_whole && rows_left == 0 && (rows_kept == 0 || drift.is_keyed());
                let (change, keeps_rows) = (mended.repair(self.kept)?, held.rows() > 0);
                let keeps_history = keeps_rows || self.options.window.is_some();
                (model.repair(table, self.evolution, change, is_whole, keeps_history)).await?;
            }
            if audit.status != AuditStatus::Drifted {
                return Ok(());
            }
            if held.rows() == 0 {
                audit.status = AuditStatus::Repaired;
                gone_files.clear();
            }
            audit.repair = Some(Repair {
                rows_inserted: mended.count(NeverSelected),
                rows_updated: mended.count(Changed),
                rows_deleted: mended.count(InsertedTwice) + mended.count(NoLongerProduced),
                rows_kept,
                rows_left,
                gone_files,
                version: None,
            });
            Ok(())
        })
    }

    /// The differences that are repaired only with `allow_deletes`.
    async fn held(&self, expiry: &Expiry) -> Result<Unmatched> {
        let drift = self.drift;
        let mut held = drift.all(NoLongerProduced);
        held.add(&self.unclear);
        held.add(&drift.lost_totals(expiry).await?);
        let mut hazards = self.examined.hazards.iter();
        let may_be_distinct = match hazards.any(|it| it.causes.contains(&InsertedTwice)) {
            true => lit(false),
            false => expiry.perhaps.clone(),
        };
        held.add(&drift.lost_copies(may_be_distinct).await?);
        Ok(held)
    }

    /// Refuses a repair that would lose history or duplicate rows, even though it deletes no expired row.
    fn refuse_harm(&self, audit: &Audit, query: &LogicalPlan, expiry: &Expiry) -> Result<()> {
        let BuiltModel {
            model,
            table,
            filter,
            ..
        } = self.examined;
        let has = |kind| audit.count(kind) > 0;
        let is_stamped = (audit.left_out.iter()).any(|it| !self.kept.contains(&it.column));
        let may_double = audit.key.is_empty() && has(NeverSelected) && has(NoLongerProduced);
        let harm = if may_double && model.has_other_logic(table) {
            "the model's logic has changed and it has no unique key, so a repair would add each row's new version beside its old one"
        } else if may_double && expiry.is_possible() && has_totals(query) {
            "the model has totals and no unique key, so if source files have expired, a repair would add lower totals beside the true ones"
        } else if may_double && expiry.has_happened && combines_rows(query)? {
            "source files have gone, and the model combines rows and has no unique key, so a repair would add rows of the remaining files beside those that they replace"
        } else if has(InsertedTwice)
            && is_stamped
            && model.write_mode() == WriteMode::Append
            && filter.is_empty()
        {
            "each run appends all rows with the time or a random value, so the copies that a repair would delete may be meant; if they are, set audit=false"
        } else {
            return Ok(());
        };
        Err(Error::Rows(format!(
            "{harm}. Nothing was written; add AuditOptions::allow_deletes to make the table equal to a full refresh"
        )))
    }
}

/// Whether the loss of one source row can make `query` give a row that it did not give before.
fn combines_rows(query: &LogicalPlan) -> Result<bool> {
    Ok(query.exists(|node| {
        Ok(match node {
            LogicalPlan::Join(join) => !matches!(join.join_type, Inner | LeftSemi | RightSemi),
            LogicalPlan::Window(_) | LogicalPlan::Limit(_) => true,
            node => matches!(node, LogicalPlan::Distinct(Distinct::On(_))),
        })
    })?)
}

fn has_totals(query: &LogicalPlan) -> bool {
    Origin::of_columns(query).iter().any(|it| it.is_total)
}
