//! Compares a table's rows with a rebuild's, and sorts the differences by kind.
//!
//! 1. Both sides are read once, and their rows' hashes are summed in buckets (`digest`).
//!    If all sums agree, that is all.
//! 2. The rows of the buckets that differ are computed again and kept.
//! 3. Those are sorted so that rows which may be the same meet, and are matched (`matching`).

mod digest;
mod floats;
mod lookup;
mod losses;
mod matching;
mod rows;
mod trend;

use datafusion::common::{DFSchema, Dependency};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use futures::future::BoxFuture;

pub(crate) use lookup::Trace;
pub(crate) use losses::Expiry;
pub(crate) use matching::Unmatched;
pub(crate) use rows::Drift;

use crate::delta::find_field;
use crate::error::Result;
use crate::exec::{Planner, row_hash};
use crate::sql::lineage::Origin;
use crate::strategy::repeated_key;
use digest::Digest;
use matching::Identity;
use trend::{Trend, choices, optional_scans, trends};

/// How a table's row differs from what a full refresh would give.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DriftKind {
    /// A full refresh has the row, and the table lacks it.
    NeverSelected,
    /// The table has the row, or its key, more often than a full refresh.
    InsertedTwice,
    /// The table has the row, and a full refresh has neither it nor its key.
    NoLongerProduced,
    /// Both have the key, with other values.
    Changed,
}

impl std::fmt::Display for DriftKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::NeverSelected => "never selected",
            Self::InsertedTwice => "inserted twice",
            Self::NoLongerProduced => "no longer produced",
            Self::Changed => "changed",
        })
    }
}

/// Two plans with the same columns and types, and how to compare them. Expressions name columns with no qualifier.
#[derive(Clone)]
pub(crate) struct Comparison {
    planner: Planner,
    /// It may be run twice.
    rebuilt: LogicalPlan,
    /// With the address of each row.
    stored: LogicalPlan,
    columns: Vec<Compared>,
    /// The columns that are left out since they depend on the clock or on chance, each with the function that does.
    pub volatile: Vec<(String, String)>,
    /// What tells one row from another. It counts only if the rebuild never repeats it.
    pub key: Vec<Expr>,
    /// Whether a key that the table has with different rows may stand for a group of them.
    pub key_may_be_group: bool,
    /// The columns that were added after some rows were stored.
    pub columns_added_since_build: Vec<String>,
    /// The rows whose differences count.
    pub window: Option<Expr>,
}

#[derive(Clone)]
struct Compared {
    name: String,
    tolerance: Option<floats::Tolerance>,
    /// How it moves with more source rows, if it is an aggregate.
    total: Option<Trend>,
    /// How it moves with more source rows, if the query keeps one row of several by its order.
    choice: Option<Trend>,
    /// Whether it is NULL where an outer join finds no row.
    is_optional: bool,
}

impl Comparison {
    /// Compares the rebuild's columns but for the volatile ones, with no key. `query` is the plan from which the rebuild's rows come.
    pub fn new(
        planner: &Planner,
        query: &LogicalPlan,
        rebuilt: LogicalPlan,
        stored: LogicalPlan,
    ) -> Self {
        let (origins, trends) = (Origin::of_columns(query), trends(query));
        // A strategy may choose among the query's rows.
        let choices = [choices(query), choices(&rebuilt)].concat();
        let optional = optional_scans(query);
        let selected = query.schema().fields().iter().zip(&origins);
        let volatile = selected.filter_map(|(field, origin)| {
            let (_, stored) = find_field(rebuilt.schema().fields(), field.name())?;
            Some((stored.name().clone(), origin.varies.clone()?))
        });
        let volatile: Vec<_> = volatile.collect();
        let fields = rebuilt.schema().fields().iter();
        let fields = fields.filter(|field| volatile.iter().all(|(name, _)| name != field.name()));
        let columns = fields.map(|field| {
            let is_named = |name: &str| name.eq_ignore_ascii_case(field.name());
            let has_order = !field.data_type().is_nested();
            let origin = (query.schema().fields().iter().zip(&origins))
                .find_map(|(own, origin)| is_named(own.name()).then_some(origin));
            let total = origin.filter(|origin| origin.is_total);
            let total = total.map(|origin| match trends.get(&origin.signature) {
                Some(Trend::Grows | Trend::Sums) if !field.data_type().is_numeric() => {
                    Trend::Unknown
                }
                Some(trend) if has_order => *trend,
                _ => Trend::Unknown,
            });
            let choice = choices.iter().find(|(name, _)| has_order && is_named(name));
            let mut sources = origin.into_iter().flat_map(|origin| &origin.sources);
            Compared {
                name: field.name().clone(),
                tolerance: floats::Tolerance::of(field.data_type(), total.is_some()),
                total,
                choice: choice.map(|(_, trend)| *trend),
                is_optional: sources.any(|(scan, _)| optional.contains(scan)),
            }
        });
        Self {
            planner: planner.clone(),
            columns: columns.collect(),
            volatile,
            rebuilt,
            stored,
            key: Vec::new(),
            key_may_be_group: false,
            columns_added_since_build: Vec::new(),
            window: None,
        }
    }

    pub fn compares(&self, column: &str) -> bool {
        self.columns.iter().any(|it| it.name == column)
    }

    pub fn leave_out(&mut self, column: &str) {
        self.columns.retain(|compared| compared.name != column);
    }

    /// Like setting [`window`](Self::window), where the rebuild has no rows outside it.
    pub fn cut_to(&mut self, window: Expr) -> Result<()> {
        let stored = LogicalPlanBuilder::new(self.stored.clone());
        self.stored = stored.filter(window.clone())?.build()?;
        self.window = Some(window);
        Ok(())
    }

    pub fn run(mut self) -> BoxFuture<'static, Result<Drift>> {
        Box::pin(async move {
            let place = match self.key.is_empty() {
                true => self.exact_hash(),
                false => row_hash(self.key.clone()),
            };
            let digest = Digest::of(&self, &place).await?;
            if digest.differs() {
                let repeated = match self.key.is_empty() {
                    true => None,
                    false => {
                        repeated_key(&self.planner, self.rebuilt.clone(), self.key.clone()).await?
                    }
                };
                if repeated.is_some() {
                    self.key.clear();
                }
            }
            let mut later = self.columns_added_since_build.clone();
            later.retain(|name| self.compares(name));
            let identity = match self.key.is_empty() {
                false => Identity::Key,
                // A row that was stored before a column was added would look both gone and missing.
                true if (1..self.columns.len()).contains(&later.len()) => {
                    Identity::RowBeside(later)
                }
                true => Identity::Row,
            };
            let drift = Drift::gather(self, &digest, &place).await?;
            drift.matched(identity).await
        })
    }

    /// Of the columns that are compared with no tolerance.
    fn exact_hash(&self) -> Expr {
        let exact = self.columns.iter().filter(|it| it.tolerance.is_none());
        row_hash(exact.map(|column| ident(&column.name)).collect())
    }

    /// Of the columns that `wanted` picks, with floats rounded.
    fn rounded_hash(&self, wanted: impl Fn(&str) -> bool) -> Expr {
        let columns = self.columns.iter().filter(|it| wanted(&it.name));
        let value = |column: &Compared| match column.tolerance {
            Some(tolerance) => tolerance.round(ident(&column.name)),
            None => ident(&column.name),
        };
        row_hash(columns.map(value).collect())
    }
}

/// The columns by which `query` groups its rows, if it selects them all.
pub(crate) fn grouping_key(query: &DFSchema) -> Vec<String> {
    let mut known = query.functional_dependencies().iter();
    let key = known.find(|it| {
        it.mode == Dependency::Single && it.target_indices.len() == query.fields().len()
    });
    let positions = key.into_iter().flat_map(|key| &key.source_indices);
    positions
        .map(|&at| query.field(at).name().clone())
        .collect()
}
