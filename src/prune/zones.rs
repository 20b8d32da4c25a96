//! Min/max statistics of some columns, for a list of zones.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, UInt32Array, UInt64Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};

use crate::error::Result;

/// Whether stored min/max statistics of this type can be trusted.
///
/// Those of floats cannot: Parquet leaves NaN out of them, while SQL sorts it above all numbers.
pub(crate) fn supports_min_max(data_type: &DataType) -> bool {
    use DataType::*;
    data_type.is_integer()
        || matches!(
            data_type,
            Boolean | Utf8 | Utf8View | Date32 | Timestamp(..) | Decimal128(..)
        )
}

/// How many of a zone's values are NULL, as far as pruning cares.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nulls {
    None,
    Maybe,
    All,
}

impl Nulls {
    pub fn of(nulls: Option<u64>, rows: Option<u64>) -> Self {
        match nulls {
            Some(0) => Self::None,
            Some(_) if nulls == rows => Self::All,
            _ => Self::Maybe,
        }
    }
}

/// One column's min/max statistics, one entry per zone. NULL means unknown, and a known range may be too wide.
#[derive(Debug, Clone)]
pub(crate) struct MinMaxStats {
    pub min: ArrayRef,
    pub max: ArrayRef,
    pub nulls: Vec<Nulls>,
}

impl MinMaxStats {
    /// The statistics of the zones at `indices`. They also hold for any part of those zones.
    pub fn take(&self, indices: &UInt32Array) -> Result<Self> {
        Ok(Self {
            min: take(&self.min, indices, None)?,
            max: take(&self.max, indices, None)?,
            nulls: indices
                .values()
                .iter()
                .map(|&zone| self.nulls[zone as usize])
                .collect(),
        })
    }
}

/// A list of zones, with statistics for the columns that have any.
#[derive(Debug)]
pub(crate) struct Zones {
    pub count: usize,
    pub columns: HashMap<String, MinMaxStats>,
}

/// DataFusion only asks whether a null count is zero or equals the row count, so each zone reports one row.
impl PruningStatistics for Zones {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.columns.get(&column.name)?.min.clone())
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.columns.get(&column.name)?.max.clone())
    }

    fn num_containers(&self) -> usize {
        self.count
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        let counts = self
            .columns
            .get(&column.name)?
            .nulls
            .iter()
            .map(|nulls| match nulls {
                Nulls::None => Some(0),
                Nulls::Maybe => None,
                Nulls::All => Some(1),
            });
        Some(Arc::new(counts.collect::<UInt64Array>()))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_value(1, self.count)))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
