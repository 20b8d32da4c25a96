//! The order within an aggregate call.

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::{LexicographicalComparator, SortColumn, SortOptions};
use datafusion::arrow::datatypes::DataType;
use datafusion::error::Result;
use itertools::Itertools;

use crate::arrays::native;

const SIGN: u64 = 1 << 63;

/// The sort keys among a call's columns.
pub(super) struct Order {
    /// The first key's position. The others follow it.
    pub first: usize,
    pub options: Vec<SortOptions>,
}

impl Order {
    /// A number for each row, such that a row with a lesser one comes first. Only rows with equal
    /// numbers need the [comparator](Self::comparator). `None` if there are no keys.
    pub fn prefixes(&self, columns: &[ArrayRef]) -> Option<Vec<u64>> {
        let (options, keys) = (self.options.first()?, &columns[self.first]);
        let mut prefixes = ascending(keys);
        if options.descending {
            prefixes.iter_mut().for_each(|prefix| *prefix = !*prefix);
        }
        if let Some(nulls) = keys.logical_nulls() {
            for row in (!nulls.inner()).set_indices() {
                prefixes[row] = if options.nulls_first { 0 } else { u64::MAX };
            }
        }
        Some(prefixes)
    }

    pub fn comparator(&self, columns: &[ArrayRef]) -> Result<LexicographicalComparator> {
        let keys = columns.iter().skip(self.first).zip(&self.options);
        let keys = keys.map(|(values, options)| SortColumn {
            values: values.clone(),
            options: Some(*options),
        });
        Ok(LexicographicalComparator::try_new(&keys.collect_vec())?)
    }
}

fn ascending(keys: &ArrayRef) -> Vec<u64> {
    use DataType as T;
    let signed = |value: i64| value as u64 ^ SIGN;
    let float = |value: f64| {
        let bits = value.to_bits() as i64;
        signed(bits ^ ((bits >> 63) & i64::MAX))
    };
    let leading = |bytes: &[u8]| match bytes.first_chunk() {
        Some(first) => u64::from_be_bytes(*first),
        None => (bytes.iter().zip(1..))
            .fold(0, |all, (byte, at)| all | u64::from(*byte) << (64 - 8 * at)),
    };
    match keys.data_type() {
        T::Int32 | T::Date32 | T::Time32(_) => {
            (native::<i32>(keys).iter().map(|it| signed((*it).into()))).collect()
        }
        T::Int64 | T::Timestamp(..) | T::Time64(_) | T::Duration(_) | T::Date64 => {
            native(keys).iter().copied().map(signed).collect()
        }
        T::UInt64 => native(keys).to_vec(),
        T::Float64 => native(keys).iter().copied().map(float).collect(),
        T::Float32 => (native::<f32>(keys).iter().map(|it| float((*it).into()))).collect(),
        T::Decimal128(..) => {
            let clamped = |value: &i128| (*value).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
            native(keys).iter().map(clamped).map(signed).collect()
        }
        T::Utf8View => {
            let texts = keys.as_string_view();
            let prefix = |(row, view): (usize, &u128)| match *view as u32 {
                ..=12 => ((view >> 32) as u64).swap_bytes(),
                _ => leading(texts.value(row).as_bytes()),
            };
            texts.views().iter().enumerate().map(prefix).collect()
        }
        T::Binary => {
            let blobs = keys.as_binary::<i32>();
            (0..blobs.len())
                .map(|row| leading(blobs.value(row)))
                .collect()
        }
        _ => vec![0; keys.len()],
    }
}
