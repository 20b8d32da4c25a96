//! Key pruning: the keys that a scan looks for, sorted so that a zone's min/max is checked by binary search.
//!
//! A set prunes more than its range would. The keys 3 and 900 have the range 3..=900, which overlaps a zone of
//! 100..=200. But the first key at or above 100 is 900, which is past the zone's max, so the zone is skipped.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef, make_comparator};
use datafusion::arrow::compute::{SortOptions, sort};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::ScalarValue;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::Accumulator;
use itertools::Itertools;

use super::key_filter::Bloom;
use super::{Bucket, MinMaxStats, Nulls, Zones, supports_min_max};
use crate::error::{Error, Result};

/// The keys that a scan looks for, so that it can skip the files, row groups and pages that hold none of them.
#[derive(Debug, Clone, Default)]
pub struct KeySet {
    columns: Vec<KeyColumn>,
    /// Whether some part of the key was left out, so that the set only narrows the search.
    pub(crate) partial: bool,
    pub(crate) detail: Detail,
    /// Counts the keys against the memory limit.
    _account: Option<Arc<MemoryReservation>>,
}

#[derive(Debug, Clone, Default)]
pub(crate) enum Detail {
    #[default]
    Exact,
    /// The columns hold only their min and max, and any value between them may be in a key.
    Coarse(Option<Arc<Bloom>>),
}

#[derive(Debug, Clone)]
pub(crate) struct KeyColumn {
    pub name: String,
    pub bucket: Bucket,
    /// This column's value for each key, in the same order in every column.
    pub values: ArrayRef,
    /// The values sorted and without NULLs, computed on first use.
    sorted: OnceLock<ArrayRef>,
}

impl KeySet {
    /// Adds one column of the key: its name in the table, and its value for each key.
    pub fn with_column(self, name: &str, values: ArrayRef) -> Result<Self> {
        self.with_buckets(name, Bucket::Value, values)
    }

    /// Adds a key column whose `values` are partitions of the stored column.
    pub(crate) fn with_buckets(
        mut self,
        name: &str,
        bucket: Bucket,
        values: ArrayRef,
    ) -> Result<Self> {
        if self
            .columns
            .first()
            .is_some_and(|first| first.values.len() != values.len())
        {
            return Err(Error::Config(format!(
                "the key part \"{name}\" needs one value for each key"
            )));
        }
        if supports_min_max(values.data_type()) {
            self.columns.push(KeyColumn {
                name: name.into(),
                bucket,
                values,
                sorted: OnceLock::new(),
            });
        } else {
            self.partial = true;
        }
        Ok(self)
    }

    pub(crate) fn charged_to(self, account: Arc<MemoryReservation>) -> Self {
        Self {
            _account: Some(account),
            ..self
        }
    }

    pub(super) fn coarsened(self, bloom: Bloom) -> Self {
        Self {
            partial: true,
            detail: Detail::Coarse(Some(Arc::new(bloom))),
            ..self
        }
    }

    /// The least and the greatest of keys that have no NULL, and any value between.
    pub(crate) fn range(&self) -> Result<Self> {
        let mut range = Self::default();
        for column in &self.columns {
            let end = |end: &mut dyn Accumulator| {
                end.update_batch(std::slice::from_ref(&column.values))?;
                end.evaluate()
            };
            let data_type = column.values.data_type();
            let ends = [
                end(&mut MinAccumulator::try_new(data_type)?)?,
                end(&mut MaxAccumulator::try_new(data_type)?)?,
            ];
            range = range.with_buckets(
                &column.name,
                column.bucket,
                ScalarValue::iter_to_array(ends)?,
            )?;
        }
        Ok(Self {
            partial: true,
            detail: Detail::Coarse(None),
            ..range
        })
    }

    pub(super) fn detail(&self) -> &Detail {
        &self.detail
    }

    pub(super) fn is_coarse(&self) -> bool {
        matches!(self.detail, Detail::Coarse(_))
    }

    /// Renames and casts the key columns: `stored` returns a column's new name and values, or `None` to keep it.
    pub(crate) fn adapted(
        mut self,
        stored: impl Fn(&str, &ArrayRef) -> Result<Option<(String, ArrayRef)>>,
    ) -> Result<Self> {
        for column in std::mem::take(&mut self.columns) {
            match stored(&column.name, &column.values)? {
                // A cast can change the keys' hashes and their min and max, so a coarse set must drop this column.
                Some(_) if self.is_coarse() => self.detail = Detail::Coarse(None),
                Some((name, values)) => self = self.with_buckets(&name, column.bucket, values)?,
                None => self.columns.push(column),
            }
        }
        Ok(self)
    }

    /// Each key column's name and values. `None` if any holds partitions, or the set is coarse.
    pub(crate) fn plain_parts(&self) -> Option<impl Iterator<Item = (&str, &ArrayRef)>> {
        let plain = self
            .columns
            .iter()
            .all(|column| column.bucket == Bucket::Value);
        (plain && !self.is_coarse()).then(|| {
            self.columns
                .iter()
                .map(|column| (column.name.as_str(), &column.values))
        })
    }

    /// Whether some key may be NULL in every part.
    pub(crate) fn may_hold_null(&self) -> bool {
        self.columns.iter().all(|it| it.values.null_count() > 0)
    }

    pub(crate) fn columns(&self) -> &[KeyColumn] {
        &self.columns
    }

    /// Clears `keep` for each zone that cannot hold any key.
    pub(super) fn prune(&self, zones: &Zones, keep: &mut [bool]) -> Result<()> {
        for column in &self.columns {
            if let Some(bounds) = zones.columns.get(&column.name) {
                keep.iter_mut()
                    .zip(column.overlaps(bounds, self.is_coarse())?)
                    .for_each(|(keep, hit)| *keep &= hit);
            }
        }
        Ok(())
    }

    /// For each zone, whether all its rows certainly have a key in the set.
    pub(crate) fn covers(&self, zones: &Zones) -> Result<Vec<bool>> {
        let mut covered = vec![!self.partial && !self.columns.is_empty(); zones.count];
        let mut constants = Vec::new();
        for column in &self.columns {
            let Some(bounds) = zones.columns.get(&column.name) else {
                return Ok(vec![false; zones.count]);
            };
            let (min, max) = (
                column.bucket.apply(&bounds.min)?,
                column.bucket.apply(&bounds.max)?,
            );
            let min_to_max = make_comparator(&min, &max, SortOptions::default())?;
            for (zone, covered) in covered.iter_mut().enumerate() {
                *covered &= match bounds.nulls[zone] {
                    Nulls::None => min.is_valid(zone) && min_to_max(zone, zone).is_eq(),
                    Nulls::Maybe => false,
                    Nulls::All => min.is_null(zone),
                };
            }
            constants.push(min);
        }
        // Each such zone holds a single key, whose columns must match one and the same key of the set.
        self.prune(zones, &mut covered)?;
        if self.columns.len() > 1 && covered.contains(&true) {
            let values = self
                .columns
                .iter()
                .map(|it| it.values.clone())
                .collect_vec();
            let fields = values
                .iter()
                .map(|it| SortField::new(it.data_type().clone()));
            let rows = RowConverter::new(fields.collect())?;
            let (keys, constants) = (
                rows.convert_columns(&values)?,
                rows.convert_columns(&constants)?,
            );
            let keys: HashSet<_> = keys.iter().collect();
            for (covered, constant) in covered.iter_mut().zip(&constants) {
                *covered &= keys.contains(&constant);
            }
        }
        Ok(covered)
    }
}

impl KeyColumn {
    /// Whether [`Self::sorted`] costs nothing more.
    pub fn is_sorted(&self) -> bool {
        self.sorted.get().is_some()
    }

    pub fn sorted(&self) -> Result<&ArrayRef> {
        if let Some(sorted) = self.sorted.get() {
            return Ok(sorted);
        }
        let nulls_last = SortOptions {
            descending: false,
            nulls_first: false,
        };
        let sorted = sort(&self.values, Some(nulls_last))?
            .slice(0, self.values.len() - self.values.null_count());
        Ok(self.sorted.get_or_init(|| sorted))
    }

    /// Random keys overlap every zone. Trying the first few detects that, and saves sorting them all.
    fn first_keys_overlap_all(&self, min: &ArrayRef, max: &ArrayRef) -> Result<bool> {
        let to_min = make_comparator(&self.values, min, SortOptions::default())?;
        let to_max = make_comparator(&self.values, max, SortOptions::default())?;
        let hit = |zone| {
            (0..self.values.len().min(8))
                .any(|key| to_min(key, zone).is_gt() && to_max(key, zone).is_lt())
        };
        Ok((0..min.len()).all(hit))
    }

    /// For each zone, whether it may hold a key. With `as_range`, any value between the min and max keys counts.
    fn overlaps(&self, bounds: &MinMaxStats, as_range: bool) -> Result<Vec<bool>> {
        let (min, max) = (
            self.bucket.apply(&bounds.min)?,
            self.bucket.apply(&bounds.max)?,
        );
        if self.first_keys_overlap_all(&min, &max)? {
            return Ok(vec![true; bounds.nulls.len()]);
        }
        let sorted = self.sorted()?;
        let to_min = make_comparator(sorted, &min, SortOptions::default())?;
        let to_max = make_comparator(sorted, &max, SortOptions::default())?;
        let seeks_null = self.values.null_count() > 0;
        let overlaps = |(zone, &nulls): (usize, &Nulls)| {
            if seeks_null && nulls != Nulls::None {
                return true;
            }
            let first = partition_point(sorted.len(), |key| {
                min.is_valid(zone) && to_min(key, zone).is_lt()
            });
            let least = if as_range { 0 } else { first };
            nulls != Nulls::All
                && first < sorted.len()
                && (max.is_null(zone) || to_max(least, zone) != Ordering::Greater)
        };
        Ok(bounds.nulls.iter().enumerate().map(overlaps).collect())
    }
}

/// The first index in `0..length` for which `before` is false.
pub(crate) fn partition_point(length: usize, before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, length);
    while low < high {
        let middle = low + (high - low) / 2;
        if before(middle) {
            low = middle + 1
        } else {
            high = middle
        }
    }
    low
}
