//! Picks out the differences that come from expired source files. Repairing those would lose history.

use datafusion::arrow::datatypes::DataType;
use datafusion::functions::math::expr_fn::abs;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, lit};

use super::matching::Unmatched;
use super::rows::{NEW, OLD, of};
use super::trend::{Trend, negative_terms};
use super::{Compared, Drift, DriftKind};
use crate::catalog::GoneFiles;
use crate::error::Result;
use crate::exec::Planner;
use crate::sql::lineage::replace_columns;

/// Which stored rows were built from source files that have gone. Columns have no qualifier.
pub(crate) struct Expiry {
    /// The rows for which no record rules it out. A difference there counts if it looks like a loss.
    pub perhaps: Expr,
    /// The rows for which a record says so. Any difference counts, since new rows can hide a loss in a sum.
    pub surely: Expr,
    /// The files, as far as their paths are on record.
    pub gone: GoneFiles,
    /// Whether files are known to have gone, though not which rows they fed.
    pub has_happened: bool,
    /// Whether a sum may rise when it loses a term.
    pub has_negative_terms: bool,
}

impl Expiry {
    /// For all rows alike.
    pub fn of_all(perhaps: bool, surely: bool) -> Self {
        Self {
            perhaps: lit(perhaps),
            surely: lit(surely),
            gone: GoneFiles::default(),
            has_happened: false,
            has_negative_terms: false,
        }
    }

    pub fn is_possible(&self) -> bool {
        self.perhaps != lit(false)
    }

    /// For a table of `query`, some of whose files have gone. The signs in those are taken to be like the others'.
    pub async fn of_some(planner: &Planner, query: &LogicalPlan) -> Result<Self> {
        let mut has_negative_terms = false;
        for terms in negative_terms(query)? {
            has_negative_terms = has_negative_terms || planner.collect(terms).await?.num_rows() > 0;
        }
        Ok(Self {
            has_happened: true,
            has_negative_terms,
            ..Self::of_all(true, false)
        })
    }
}

impl Drift {
    /// How many of the table's rows a rebuild would lose. If files are not known to have gone, only
    /// the differences that look like a loss count.
    pub async fn rows_lost(&self, files_have_gone: bool) -> Result<u64> {
        use DriftKind::*;
        Ok(match files_have_gone {
            true => self.count(NoLongerProduced) + self.count(InsertedTwice) + self.count(Changed),
            false => self.history().await? + self.keyless_copies(),
        })
    }

    /// With no key, a second copy of a row may have come from a second file.
    pub fn keyless_copies(&self) -> u64 {
        match self.is_keyed() {
            true => 0,
            false => self.count(DriftKind::InsertedTwice),
        }
    }

    /// How many changed rows look as if made of fewer source rows in the rebuild.
    pub async fn fallen_totals(&self) -> Result<u64> {
        let fallen = self.lost_totals(&Expiry::of_all(true, false)).await?;
        Ok(fallen.count(DriftKind::Changed))
    }

    /// How many of the table's rows may be the only record of rows that the source has lost.
    pub async fn history(&self) -> Result<u64> {
        Ok(self.count(DriftKind::NoLongerProduced) + self.fallen_totals().await?)
    }

    /// The changed rows whose stored values may stand for rows that have expired.
    pub async fn lost_totals(&self, expiry: &Expiry) -> Result<Unmatched> {
        if self.count(DriftKind::Changed) == 0 {
            return Ok(Unmatched::default());
        }
        let columns = &self.comparison.columns;
        let totals = || columns.iter().filter(|it| it.total.is_some());
        let differs = |column: &Compared| {
            let hash = self.comparison.rounded_hash(|name| name == column.name);
            let [new, old] = [NEW, OLD].map(|side| on(side, &hash));
            new.not_eq(old).and(of(OLD, &column.name).is_not_null())
        };
        let is_blanked = |column: &Compared| {
            let [new, old] = [NEW, OLD].map(|side| of(side, &column.name));
            new.is_null().and(old.is_not_null())
        };
        let is_unclear = |column: &Compared| match column.total {
            Some(Trend::Sums) => expiry.has_negative_terms,
            total => total == Some(Trend::Unknown),
        };
        let has_less = |less, more| {
            let signs = columns.iter().filter(|it| !is_unclear(it));
            any(signs.filter_map(|it| Some(it.has_fewer_rows(less, more)?.and(differs(it)))))
        };
        // An average can move either way. It counts as having gained rows only if another aggregate has.
        let unclear = totals().filter(|it| is_unclear(it));
        let needs_rows = |it: &&Compared| it.total.is_some() || it.is_optional;
        let has_none = any(columns.iter().filter(needs_rows).map(is_blanked));
        // `coalesce` can make any value of an outer join's NULL.
        let looked_up = columns
            .iter()
            .filter(|it| it.is_optional && it.total.is_none());
        let has_other_match = any(looked_up.map(differs));
        let has_fallen = (has_less(NEW, OLD).or(has_none))
            .or(has_other_match.clone().and(lit(expiry.has_happened)))
            .or(any(unclear.map(differs)).and(!has_less(OLD, NEW)));
        let has_moved = any(totals().map(differs))
            .or(any(columns.iter().map(is_blanked)))
            .or(has_other_match);
        let is_lost =
            (on(OLD, &expiry.perhaps).and(has_fallen)).or(on(OLD, &expiry.surely).and(has_moved));
        let lost = self.pairs()?.filter(is_lost)?;
        self.ids_of(DriftKind::Changed, lost).await
    }

    /// Those [`keyless_copies`](Self::keyless_copies) of which `has_expired` holds.
    pub async fn lost_copies(&self, has_expired: Expr) -> Result<Unmatched> {
        if self.keyless_copies() == 0 {
            return Ok(Unmatched::default());
        }
        let kind = DriftKind::InsertedTwice;
        let copies = LogicalPlanBuilder::new(self.rows(kind)?).filter(has_expired)?;
        self.ids_of(kind, copies).await
    }
}

impl Compared {
    /// Whether this column comes from fewer rows on the side `less` than on the side `more`, if its value can tell.
    fn has_fewer_rows(&self, less: &str, more: &str) -> Option<Expr> {
        let [less, more] = [less, more].map(|side| of(side, &self.name));
        let size = |value| abs(cast(value, DataType::Float64));
        Some(match self.total.or(self.choice)? {
            Trend::Grows | Trend::Sums => size(less).lt(size(more)),
            Trend::Rises => less.lt(more),
            Trend::Falls => less.gt(more),
            Trend::Unknown => return None,
        })
    }
}

/// `value` in one version of a changed row.
pub(super) fn on(side: &str, value: &Expr) -> Expr {
    replace_columns(value, |column| Some(of(side, &column.name)))
}

/// Never NULL.
fn any(conditions: impl Iterator<Item = Expr>) -> Expr {
    conditions.fold(lit(false), Expr::or).is_true()
}
