//! Checks which of the rows that differ are present in another plan, such as a dry run's result.

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::UInt64Type;
use datafusion::common::JoinType;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use roaring::RoaringTreemap;

use super::losses::on;
use super::matching::Unmatched;
use super::rows::{ID, NEW, OLD, of};
use super::{Drift, DriftKind};
use crate::error::Result;
use crate::exec::{numbered, row_hash};

const HASH: &str = "__accrete_traced";

/// What a row that differs is looked up by.
#[derive(Clone, Copy)]
pub(crate) enum Trace {
    /// Its key, or its new values if there is no key.
    Key,
    NewValues,
    /// Only a changed row has old and new values. For any other row, the two are the same.
    OldValues,
}

impl Drift {
    /// The differences of one kind that are among `rows`, which have the table's columns.
    pub async fn present(
        &self,
        kind: DriftKind,
        trace: Trace,
        rows: &LogicalPlan,
    ) -> Result<Unmatched> {
        if self.count(kind) == 0 {
            return Ok(Unmatched::default());
        }
        let hash = match trace {
            Trace::Key if self.is_keyed() => row_hash(self.comparison.key.clone()),
            _ => self.comparison.rounded_hash(|_| true),
        };
        let (own, own_hash) = match (kind, trace) {
            (DriftKind::Changed, Trace::OldValues) => (self.pairs()?, on(OLD, &hash)),
            (DriftKind::Changed, _) => (self.pairs()?, on(NEW, &hash)),
            _ => (LogicalPlanBuilder::new(self.rows(kind)?), hash.clone()),
        };
        let others = LogicalPlanBuilder::new(rows.clone()).project([hash.alias(HASH)])?;
        let same = [own_hash.eq(ident(HASH))];
        let found = own.join_on(others.build()?, JoinType::LeftSemi, same)?;
        self.ids_of(kind, found).await
    }

    /// Those that are not [present](Self::present).
    pub async fn absent(
        &self,
        kind: DriftKind,
        trace: Trace,
        rows: &LogicalPlan,
    ) -> Result<Unmatched> {
        let present = self.present(kind, trace, rows).await?;
        let mut absent = self.all(kind);
        absent.remove(&present);
        Ok(absent)
    }

    /// The differences that `rows` are: some of those of `kind`, or for changed rows some of their pairs.
    pub(super) async fn ids_of(
        &self,
        kind: DriftKind,
        rows: LogicalPlanBuilder,
    ) -> Result<Unmatched> {
        let columns: Vec<Expr> = match kind {
            DriftKind::Changed => vec![of(NEW, ID), of(OLD, ID)],
            _ => vec![ident(ID)],
        };
        let rows = rows.project(numbered(columns))?.build()?;
        let rows = self.comparison.planner.collect(rows).await?;
        let ids = |at: usize| -> RoaringTreemap {
            let ids = rows.column(at).as_primitive::<UInt64Type>();
            ids.iter().flatten().collect()
        };
        Ok(Unmatched::of_kind(kind, ids(0), || ids(1)))
    }
}
