//! The rows that differ, as plans.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanArray};
use datafusion::arrow::datatypes::{DataType, Int64Type, UInt64Type};
use datafusion::common::{Column, JoinType};
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, cast, ident, lit,
};
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::digest::Digest;
use super::matching::{Identity, Unmatched, unmatched};
use super::{Comparison, DriftKind};
use crate::error::Result;
use crate::exec::numbered;
use crate::scan::{FILE, ROW};
use crate::sql::function;
use crate::sql::lineage::replace_columns;
use crate::strategy::Change;

/// The column that numbers each side's rows.
pub(super) const ID: &str = "__accrete_id";
const IDENTITY: &str = "__accrete_identity";
const TURN: &str = "__accrete_turn";
pub(super) const NEW: &str = "new";
pub(super) const OLD: &str = "old";

/// How a table differs from its rebuild.
#[derive(Clone)]
pub(crate) struct Drift {
    pub(super) comparison: Comparison,
    /// How many rows the rebuild has in the window.
    pub rebuilt_rows: u64,
    pub stored_rows: u64,
    /// The rows of the rebuild and of the table among which the differences lie.
    suspects: [LogicalPlan; 2],
    identity: Identity,
    ids: Unmatched,
}

impl Drift {
    pub(super) async fn gather(
        comparison: Comparison,
        digest: &Digest,
        place: &Expr,
    ) -> Result<Self> {
        let mut wanted = digest.suspects(place);
        // A key's other version may lie outside the window.
        if let Some(window) = comparison
            .window
            .clone()
            .filter(|_| comparison.key.is_empty())
        {
            wanted = wanted.and(window);
        }
        let suspects =
            |rows: &LogicalPlan| LogicalPlanBuilder::new(rows.clone()).filter(wanted.clone());
        let rebuilt = suspects(&comparison.rebuilt)?.window([row_number().alias(ID)])?;
        let [file, row] = [FILE, ROW].map(|name| cast(ident(name), DataType::UInt64));
        let stored = with(
            suspects(&comparison.stored)?,
            (file * lit(1_u64 << 40) + row).alias(ID),
        )?;
        let planner = &comparison.planner;
        let (rebuilt, stored) = (rebuilt.build()?, stored.build()?);
        let (rebuilt, stored) =
            futures::try_join!(planner.evaluate(rebuilt), planner.evaluate(stored))?;
        Ok(Self {
            rebuilt_rows: digest.rebuilt_rows,
            stored_rows: digest.stored_rows,
            suspects: [rebuilt.plan(), stored.plan()],
            identity: Identity::Row,
            ids: Unmatched::default(),
            comparison,
        })
    }

    pub(super) async fn matched(self, identity: Identity) -> Result<Self> {
        let ids = unmatched(&self.comparison, &identity, self.suspects.clone()).await?;
        Ok(Self {
            identity,
            ids,
            ..self
        })
    }

    /// Whether rows were matched by the comparison's key.
    pub fn is_keyed(&self) -> bool {
        self.identity == Identity::Key
    }

    pub fn count(&self, kind: DriftKind) -> u64 {
        self.ids.count(kind)
    }

    pub fn rows_that_differ(&self) -> u64 {
        self.ids.rows()
    }

    /// For a changed row, its new version.
    pub fn rows(&self, kind: DriftKind) -> Result<LogicalPlan> {
        let side = match kind {
            DriftKind::NeverSelected | DriftKind::Changed => &self.suspects[0],
            DriftKind::InsertedTwice | DriftKind::NoLongerProduced => &self.suspects[1],
        };
        Ok(among(side, self.ids.of(kind).clone())?.build()?)
    }

    /// The differences of one kind.
    pub fn all(&self, kind: DriftKind) -> Unmatched {
        let ids = self.ids.of(kind).clone();
        Unmatched::of_kind(kind, ids, || self.ids.old_versions.clone())
    }

    /// The same, as if the rows `some` did not differ.
    pub fn without(&self, some: &Unmatched) -> Self {
        let mut rest = self.clone();
        rest.ids.remove(some);
        rest
    }

    /// The same, as if the rebuild lacked the new versions of these changed rows.
    pub fn without_new_versions(&self, changed: &Unmatched) -> Self {
        let mut rest = self.without(changed);
        rest.ids.gone |= &changed.old_versions & &self.ids.old_versions;
        rest
    }

    /// The columns in which some changed row differs.
    pub async fn changed_columns(&self) -> Result<Vec<String>> {
        let names = self
            .comparison
            .columns
            .iter()
            .map(|it| &it.name)
            .collect_vec();
        let differences = names.iter().map(|name| {
            let hash = self.comparison.rounded_hash(|other| other == *name);
            let [new, old] =
                [NEW, OLD].map(|side| replace_columns(&hash, |it| Some(of(side, &it.name))));
            sum(cast(new.not_eq(old), DataType::Int64))
        });
        let counts = self
            .pairs()?
            .aggregate(Vec::<Expr>::new(), numbered(differences.collect()))?;
        let counts = self.comparison.planner.collect(counts.build()?).await?;
        let differs = |at: &usize| {
            counts
                .column(*at)
                .as_primitive::<Int64Type>()
                .iter()
                .any(|it| it > Some(0))
        };
        Ok((0..names.len())
            .filter(differs)
            .map(|at| names[at].clone())
            .collect())
    }

    /// The change that mends the table. Changed rows keep their values in the columns `kept`.
    pub fn repair(&self, kept: &[String]) -> Result<Change> {
        let ([rebuilt, stored], ids) = (&self.suspects, &self.ids);
        let retired = &ids.old_versions | &ids.twice | &ids.gone;
        let change = Change::none().retire(among(stored, retired)?.build()?)?;
        let names = self
            .comparison
            .rebuilt
            .schema()
            .fields()
            .iter()
            .map(|it| it.name());
        let whole = |ids| {
            among(rebuilt, ids)?
                .project(names.clone().map(ident))?
                .build()
        };
        if kept.is_empty() || ids.new_versions.is_empty() {
            return change.arrive(whole(&ids.missing | &ids.new_versions)?);
        }
        let value =
            |name: &String| of(if kept.contains(name) { OLD } else { NEW }, name).alias(name);
        let changed = self.pairs()?.project(names.clone().map(value))?.build()?;
        change.arrive(whole(ids.missing.clone())?)?.arrive(changed)
    }

    /// Each changed row's two versions.
    pub(super) fn pairs(&self) -> Result<LogicalPlanBuilder> {
        let side = |rows, ids: &RoaringTreemap, name| {
            let rows = with(
                among(rows, ids.clone())?,
                self.identity.hash(&self.comparison).alias(IDENTITY),
            )?;
            let turn = row_number().partition_by(vec![ident(IDENTITY)]).build()?;
            rows.window([turn.alias(TURN)])?.alias(name)
        };
        let new = side(&self.suspects[0], &self.ids.new_versions, NEW)?;
        let old = side(&self.suspects[1], &self.ids.old_versions, OLD)?.build()?;
        let same = [IDENTITY, TURN].map(|name| of(NEW, name).eq(of(OLD, name)));
        Ok(new.join_on(old, JoinType::Inner, same)?)
    }
}

pub(super) fn of(side: &str, name: &str) -> Expr {
    Expr::Column(Column::new(Some(side), name))
}

type Built = datafusion::error::Result<LogicalPlanBuilder>;

fn with(rows: LogicalPlanBuilder, more: Expr) -> Built {
    let columns = rows.schema().columns().into_iter().map(Expr::Column);
    rows.project(columns.chain([more]))
}

fn among(rows: &LogicalPlan, ids: RoaringTreemap) -> Built {
    // Functions of one name count as the same.
    let name = crate::sql::unique_name("is_among");
    LogicalPlanBuilder::new(rows.clone()).filter(function(
        name,
        DataType::Boolean,
        vec![ident(ID)],
        move |args| {
            let own = args[0].as_primitive::<UInt64Type>();
            Ok(Arc::new(BooleanArray::from_unary(own, |id| {
                ids.contains(id)
            })))
        },
    ))
}
