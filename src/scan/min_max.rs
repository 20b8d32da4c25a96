//! Answers `min` and `max` of a column from statistics, where those are exact.
//!
//! This is the high-water mark of `where ts > (select max(ts) from {{ this }})`. Usually the log
//! holds it. Where the row with the bound may be dead, only the row groups whose bound beats the
//! best value so far are read.

use std::sync::Arc;

use datafusion::arrow::compute::{SortOptions, sort_limit, sort_to_indices};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::ScalarValue;
use futures::TryStreamExt;

use super::FileSet;
use super::read::{Reader, RowGroupScan};
use crate::error::Result;
use crate::prune::{MinMaxStats, Nulls, supports_min_max};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum MinMax {
    Min,
    Max,
}

impl MinMax {
    /// Whether `value` lies beyond `best`, which is NULL until a value is found.
    fn beats(self, value: &ScalarValue, best: &ScalarValue) -> bool {
        !value.is_null()
            && (best.is_null()
                || if self == Self::Max {
                    value > best
                } else {
                    value < best
                })
    }

    /// The zones that hold values, most promising first, each with its bound (NULL if unknown).
    fn candidates(
        self,
        bounds: Option<MinMaxStats>,
        count: usize,
    ) -> Result<Vec<(usize, ScalarValue)>> {
        let Some(bounds) = bounds else {
            return Ok((0..count).map(|zone| (zone, ScalarValue::Null)).collect());
        };
        let values = if self == Self::Max {
            &bounds.max
        } else {
            &bounds.min
        };
        let order = SortOptions {
            descending: self == Self::Max,
            nulls_first: true,
        };
        let zones = sort_to_indices(values, Some(order), None)?;
        let zones = zones
            .values()
            .iter()
            .map(|&zone| zone as usize)
            .filter(|&zone| bounds.nulls[zone] != Nulls::All);
        zones
            .map(|zone| Ok((zone, ScalarValue::try_from_array(values, zone)?)))
            .collect()
    }
}

impl FileSet {
    /// The extreme of the live values of `field`, or `None` if bounds are of no help.
    pub async fn extreme(
        self: &Arc<Self>,
        field: &Field,
        extreme: MinMax,
    ) -> Result<Option<ScalarValue>> {
        if !supports_min_max(field.data_type()) {
            return Ok(None);
        }
        self.count_as_stored();
        let reader = Arc::new(Reader::plain(
            self.clone(),
            Arc::new(Schema::new(vec![field.clone()])),
        ));
        let constant = self.constant(field.name()).is_some();
        let mut best = ScalarValue::try_new_null(field.data_type())?;
        let bounds = self.bounds(field);
        let logged = bounds.is_some();
        let bounds = match bounds {
            Some(bounds) => Some(bounds),
            None => self.footer_bounds(field).await?,
        };
        for (position, bound) in extreme.candidates(bounds, self.files.len())? {
            let file = &self.files[position];
            if !bound.is_null() && !extreme.beats(&bound, &best) {
                break;
            }
            if file.live_rows().await? == 0 {
                continue;
            }
            // A string's bound may be cut, and any bound may belong to a dead row.
            let exact = logged
                && file.stats.exact
                && file.dead_rows() == 0
                && !field.data_type().is_string();
            if !bound.is_null() && (constant || exact) {
                return Ok(Some(bound));
            }
            let footer = file.footer().await?;
            for (group, bound) in
                extreme.candidates(footer.row_group_bounds(field), footer.row_groups())?
            {
                if bound.is_null() {
                    return Ok(None);
                }
                if !extreme.beats(&bound, &best) {
                    break;
                }
                let mut batches = reader
                    .clone()
                    .read(RowGroupScan {
                        file: position,
                        group,
                        rows: footer.rows_of(group),
                    })
                    .await?;
                while let Some(batch) = batches.try_next().await? {
                    let order = SortOptions {
                        descending: extreme == MinMax::Max,
                        nulls_first: false,
                    };
                    let value = ScalarValue::try_from_array(
                        &sort_limit(batch.column(0), Some(order), Some(1))?,
                        0,
                    )?;
                    if extreme.beats(&value, &best) {
                        best = value;
                    }
                }
            }
        }
        Ok(Some(best))
    }
}
