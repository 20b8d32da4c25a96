//! The min/max statistics of pages and of a column chunk.

use datafusion::parquet::basic::Type;
use datafusion::parquet::data_type::{ByteArray, FixedLenByteArray};
use datafusion::parquet::file::statistics::{Statistics, ValueStatistics};
use datafusion::parquet::schema::types::ColumnDescriptor;

/// Longer text is cut, to keep footers small.
const TEXT_BYTES: usize = 64;

#[derive(Debug, Clone, PartialEq, PartialOrd)]
pub(super) enum Bound {
    Boolean(bool),
    Int32(i32),
    Int64(i64),
    Float(f32),
    Double(f64),
    /// With the bytes that it takes.
    Decimal(i128, usize),
    Text(String),
}

impl Bound {
    /// As a column index holds it.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Boolean(value) => vec![u8::from(*value)],
            Self::Int32(value) => value.to_le_bytes().into(),
            Self::Int64(value) => value.to_le_bytes().into(),
            Self::Float(value) => value.to_le_bytes().into(),
            Self::Double(value) => value.to_le_bytes().into(),
            Self::Decimal(value, width) => value.to_be_bytes()[16 - width..].into(),
            Self::Text(value) => value.as_bytes().into(),
        }
    }
}

#[derive(Debug, Clone)]
pub(super) struct Bounds {
    pub min: Bound,
    pub max: Bound,
    min_is_exact: bool,
    max_is_exact: bool,
}

impl Bounds {
    pub fn exact(min: Bound, max: Bound) -> Self {
        Self {
            min,
            max,
            min_is_exact: true,
            max_is_exact: true,
        }
    }

    pub fn of_text(min: &str, max: &str) -> Self {
        let cut = |text: &str| text[..text.floor_char_boundary(TEXT_BYTES)].to_owned();
        let above = |mut prefix: String| loop {
            if let Some(next) = (prefix.pop()?..=char::MAX).nth(1) {
                prefix.push(next);
                return Some(prefix);
            }
        };
        let above = (max.len() > TEXT_BYTES).then(|| above(cut(max))).flatten();
        Self {
            min: Bound::Text(cut(min)),
            min_is_exact: min.len() <= TEXT_BYTES,
            max_is_exact: above.is_none(),
            max: Bound::Text(above.unwrap_or_else(|| max.to_owned())),
        }
    }

    pub fn union(mut self, other: Self) -> Self {
        if other.min < self.min {
            (self.min, self.min_is_exact) = (other.min, other.min_is_exact);
        }
        if other.max > self.max {
            (self.max, self.max_is_exact) = (other.max, other.max_is_exact);
        }
        self
    }
}

pub(super) fn of_chunk(
    column: &ColumnDescriptor,
    bounds: Option<Bounds>,
    distinct: Option<u64>,
    nulls: u64,
) -> Statistics {
    macro_rules! typed {
        ($bound:pat => $value:expr) => {{
            #[allow(unreachable_patterns)]
            let value = |bound: &Bound| match bound {
                $bound => Some($value),
                _ => None,
            };
            let bounds = bounds.as_ref();
            let min = bounds.and_then(|it| value(&it.min));
            let max = bounds.and_then(|it| value(&it.max));
            ValueStatistics::new(min, max, distinct, Some(nulls), false)
                .with_min_is_exact(bounds.is_some_and(|it| it.min_is_exact))
                .with_max_is_exact(bounds.is_some_and(|it| it.max_is_exact))
                .with_backwards_compatible_min_max(column.sort_order().is_signed())
                .into()
        }};
    }
    match column.physical_type() {
        Type::BOOLEAN => typed!(Bound::Boolean(it) => *it),
        Type::INT32 => typed!(Bound::Int32(it) => *it),
        Type::INT64 => typed!(Bound::Int64(it) => *it),
        Type::FLOAT => typed!(Bound::Float(it) => *it),
        Type::DOUBLE => typed!(Bound::Double(it) => *it),
        Type::BYTE_ARRAY => typed!(it => ByteArray::from(it.to_bytes())),
        _ => typed!(it => FixedLenByteArray::from(it.to_bytes())),
    }
}
