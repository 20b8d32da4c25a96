//! Matches the rebuild's rows with the table's, and gives each unmatched row its [`DriftKind`].

use std::cmp::Ordering;

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::{DataType, Float64Type, UInt64Type};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, ident, lit, when};
use futures::TryStreamExt;
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::floats::Tolerance;
use super::rows::ID;
use super::{Comparison, DriftKind};
use crate::error::Result;
use crate::exec::{numbered, row_hash};

/// What makes a stored row and a rebuilt one versions of each other.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Identity {
    /// All their columns are equal.
    Row,
    Key,
    /// All but these columns are equal. They were added later, so a stored row may have NULL there.
    RowBeside(Vec<String>),
}

impl Identity {
    pub fn hash(&self, comparison: &Comparison) -> Expr {
        match self {
            Self::Row => comparison.exact_hash(),
            Self::Key => row_hash(comparison.key.clone()),
            Self::RowBeside(blank) => {
                comparison.rounded_hash(|name| !blank.iter().any(|it| it == name))
            }
        }
    }

    /// The hash of each column in which a new version may fill a blank, or NULL where the row has one.
    fn fillable(&self, comparison: &Comparison) -> Vec<Expr> {
        let Self::RowBeside(names) = self else {
            return Vec::new();
        };
        let hash = |name: &String| {
            when(
                ident(name).is_not_null(),
                comparison.rounded_hash(|other| other == name),
            )
            .end()
            .ok()
        };
        names.iter().filter_map(hash).collect()
    }
}

/// The ids of the rows that differ, or of some of them.
#[derive(Debug, Clone, Default)]
pub(crate) struct Unmatched {
    pub(super) missing: RoaringTreemap,
    pub(super) new_versions: RoaringTreemap,
    pub(super) old_versions: RoaringTreemap,
    pub(super) twice: RoaringTreemap,
    pub(super) gone: RoaringTreemap,
}

impl Unmatched {
    /// The rows `ids`, all of one kind. Changed rows also have the ids of their `old_versions`.
    pub(super) fn of_kind(
        kind: DriftKind,
        ids: RoaringTreemap,
        old_versions: impl FnOnce() -> RoaringTreemap,
    ) -> Self {
        let mut all = Self::default();
        match kind {
            DriftKind::NeverSelected => all.missing = ids,
            DriftKind::InsertedTwice => all.twice = ids,
            DriftKind::NoLongerProduced => all.gone = ids,
            DriftKind::Changed => (all.new_versions, all.old_versions) = (ids, old_versions()),
        }
        all
    }

    /// For changed rows, those of their new versions.
    pub(super) fn of(&self, kind: DriftKind) -> &RoaringTreemap {
        match kind {
            DriftKind::NeverSelected => &self.missing,
            DriftKind::Changed => &self.new_versions,
            DriftKind::InsertedTwice => &self.twice,
            DriftKind::NoLongerProduced => &self.gone,
        }
    }

    pub fn count(&self, kind: DriftKind) -> u64 {
        self.of(kind).len()
    }

    pub fn rows(&self) -> u64 {
        self.missing.len() + self.new_versions.len() + self.twice.len() + self.gone.len()
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, |own, other| *own |= other);
    }

    pub fn remove(&mut self, other: &Self) {
        self.combine(other, |own, other| *own -= other);
    }

    pub fn retain(&mut self, other: &Self) {
        self.combine(other, |own, other| *own &= other);
    }

    fn combine(&mut self, other: &Self, combine: fn(&mut RoaringTreemap, &RoaringTreemap)) {
        combine(&mut self.missing, &other.missing);
        combine(&mut self.new_versions, &other.new_versions);
        combine(&mut self.old_versions, &other.old_versions);
        combine(&mut self.twice, &other.twice);
        combine(&mut self.gone, &other.gone);
    }
}

struct Row {
    id: u64,
    exact: u64,
    floats: Vec<Option<f64>>,
    is_in_window: bool,
    fillable: Vec<Option<u64>>,
}

/// The rows of one identity.
#[derive(Default)]
struct Group {
    rebuilt: Vec<Row>,
    stored: Vec<Row>,
}

struct Matcher {
    tolerances: Vec<Tolerance>,
    has_key: bool,
    key_may_be_group: bool,
    unmatched: Unmatched,
}

/// `rebuilt` and `stored` have the column [`ID`].
pub(super) async fn unmatched(
    comparison: &Comparison,
    identity: &Identity,
    [rebuilt, stored]: [LogicalPlan; 2],
) -> Result<Unmatched> {
    let floats = || {
        comparison
            .columns
            .iter()
            .filter(|it| it.tolerance.is_some())
    };
    let narrow = |rows, is_stored: bool| {
        let mut columns = vec![
            identity.hash(comparison),
            ident(ID),
            comparison.exact_hash(),
            lit(is_stored),
            comparison.window.clone().unwrap_or(lit(true)).is_true(),
        ];
        columns.extend(floats().map(|it| cast(ident(&it.name), DataType::Float64)));
        columns.extend(identity.fillable(comparison));
        LogicalPlanBuilder::new(rows).project(numbered(columns))
    };
    let rows = narrow(rebuilt, false)?.union(narrow(stored, true)?.build()?)?;
    let first = Expr::from(rows.schema().qualified_field(0));
    let (rows, state) = (rows.sort_by([first])?.build()?, &comparison.planner.state);
    let mut batches = crate::exec::stream(state, &rows, "compare with a rebuild").await?;
    let mut matcher = Matcher {
        tolerances: floats().filter_map(|it| it.tolerance).collect(),
        has_key: *identity == Identity::Key,
        key_may_be_group: comparison.key_may_be_group,
        unmatched: Unmatched::default(),
    };
    let (mut group, mut current) = (Group::default(), 0);
    while let Some(batch) = batches.try_next().await? {
        let [identities, ids, exact] =
            [0, 1, 2].map(|at| batch.column(at).as_primitive::<UInt64Type>());
        let [is_stored, is_in_window] = [3, 4].map(|at| batch.column(at).as_boolean());
        let (floats, fillable) = batch.columns()[5..].split_at(matcher.tolerances.len());
        let fillable = fillable
            .iter()
            .map(|it| it.as_primitive::<UInt64Type>())
            .collect_vec();
        let floats = floats
            .iter()
            .map(|it| it.as_primitive::<Float64Type>())
            .collect_vec();
        for at in 0..batch.num_rows() {
            if std::mem::replace(&mut current, identities.value(at)) != current {
                matcher.settle(std::mem::take(&mut group));
            }
            let side = if is_stored.value(at) {
                &mut group.stored
            } else {
                &mut group.rebuilt
            };
            side.push(Row {
                id: ids.value(at),
                exact: exact.value(at),
                floats: floats
                    .iter()
                    .map(|it| it.is_valid(at).then(|| it.value(at)))
                    .collect(),
                is_in_window: is_in_window.value(at),
                fillable: fillable
                    .iter()
                    .map(|it| it.is_valid(at).then(|| it.value(at)))
                    .collect(),
            });
        }
    }
    matcher.settle(group);
    Ok(matcher.unmatched)
}

impl Matcher {
    fn settle(
        &mut self,
        Group {
            mut rebuilt,
            mut stored,
        }: Group,
    ) {
        // Of two copies, the one that was stored first stays.
        for side in [&mut rebuilt, &mut stored] {
            side.sort_by(|a, b| self.order(a, b).then(a.id.cmp(&b.id)));
        }
        let (mut missing, mut surplus) = (Vec::new(), Vec::new());
        let pairs = rebuilt
            .iter()
            .merge_join_by(&stored, |a, b| match self.are_same(a, b) {
                true => Ordering::Equal,
                false => self.order(a, b),
            });
        for pair in pairs.filter(|pair| !pair.is_both()) {
            let (new, old) = pair.left_and_right();
            missing.extend(new);
            surplus.extend(old);
        }
        if !missing.iter().chain(&surplus).any(|row| row.is_in_window) {
            return;
        }
        let is_group =
            self.key_may_be_group && !stored.iter().all(|row| self.are_same(row, &stored[0]));
        let has_one_row = self.has_key && !is_group && !rebuilt.is_empty();
        for row in surplus {
            let place = rebuilt.partition_point(|other| self.order(other, row).is_lt());
            let mut near = rebuilt[place.saturating_sub(1)..].iter().take(2);
            let is_copy = near.any(|other| self.are_same(other, row));
            let found = &mut self.unmatched;
            // With no key, a new version must keep every value that the row has.
            let replaces = |new: &&Row| {
                let mut values = row.fillable.iter().zip(&new.fillable);
                values.all(|(old, new)| old.is_none() || old == new)
            };
            if let Some(at) = (!is_copy && (has_one_row || row.fillable.contains(&None)))
                .then(|| missing.iter().rposition(replaces))
                .flatten()
            {
                let new = missing.swap_remove(at);
                found.new_versions.insert(new.id);
                found.old_versions.insert(row.id);
            } else if is_copy || has_one_row {
                found.twice.insert(row.id);
            } else if row.is_in_window {
                found.gone.insert(row.id);
            }
        }
        self.unmatched
            .missing
            .extend(missing.iter().map(|row| row.id));
    }

    fn are_same(&self, a: &Row, b: &Row) -> bool {
        let mut floats = self.tolerances.iter().zip(a.floats.iter().zip(&b.floats));
        a.exact == b.exact
            && floats.all(|(tolerance, pair)| match pair {
                (Some(a), Some(b)) => tolerance.allows(*a, *b),
                (a, b) => a.is_none() && b.is_none(),
            })
    }

    fn order(&self, a: &Row, b: &Row) -> Ordering {
        let floats = self.tolerances.iter().zip(a.floats.iter().zip(&b.floats));
        let mut orders = floats.map(|(tolerance, pair)| match pair {
            (Some(a), Some(b)) => tolerance.rounded(*a).total_cmp(&tolerance.rounded(*b)),
            (a, b) => a.is_some().cmp(&b.is_some()),
        });
        (a.exact.cmp(&b.exact))
            .then_with(|| orders.find(|it| it.is_ne()).unwrap_or(Ordering::Equal))
    }
}
