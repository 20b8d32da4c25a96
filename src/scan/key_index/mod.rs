//! Indexes from a key's hash to its rows, for keys that min/max statistics cannot prune.
//!
//! Every file of UUIDs has nearly the same bounds, so a look-up would read the whole key column. An
//! index is a few immutable [segments](segment), each of which covers many data files, and a
//! [manifest](manifest) that lists them. It is derived data: a file that no sound segment covers is
//! scanned, and a later run indexes it.
//!
//! An entry is a `u128`: 96 bits of hash, then a row. The hash of a single column of four or eight
//! bytes is a bijection, and any other is BLAKE3. So a hit is not confirmed against the stored key.

mod encode;
mod hash;
mod locality;
mod manifest;
mod probe;
mod segment;
#[cfg(test)]
mod tests;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field};
use itertools::Itertools;

pub(crate) use locality::{is_repetitive, looks_scattered};
pub(crate) use manifest::{Index, KeyIndexes, Manifest};
pub(super) use probe::{Hit, Probe};
pub(crate) use segment::{Segment, SegmentReader, Shape};

use crate::delta::type_name;
use crate::error::{Error, Result};
use crate::prune::supports_min_max;

/// The bits of an entry that hold its row.
const ROW_MASK: u128 = u32::MAX as u128;

/// The columns that an index covers, sorted by name.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct IndexedKey(Vec<Field>);

impl IndexedKey {
    /// Columns whose equal values may differ in their bytes are left out. `None` if none remains.
    pub fn new(columns: impl IntoIterator<Item = Field>) -> Option<Self> {
        let columns = columns
            .into_iter()
            .filter(|field| supports_min_max(field.data_type()));
        let columns = columns
            .sorted_by(|a, b| a.name().cmp(b.name()))
            .dedup()
            .collect_vec();
        (!columns.is_empty()).then_some(Self(columns))
    }

    pub fn columns(&self) -> &[Field] {
        &self.0
    }

    /// Each column's name and type, by which the manifest knows the key.
    pub fn signature(&self) -> Vec<(String, String)> {
        let part = |it: &Field| (it.name().clone(), type_name(it.data_type()).to_string());
        self.0.iter().map(part).collect()
    }

    /// Text takes ten times as long to scan as numbers do, so its index pays much sooner.
    pub fn has_text(&self) -> bool {
        self.0.iter().any(|field| field.data_type().is_string())
    }

    /// A table of fewer rows is scanned sooner than its index is kept.
    pub fn least_rows(&self, page_rows: usize) -> u64 {
        (page_rows as u64).saturating_mul(if self.has_text() { 1 } else { 16 })
    }

    /// Whether its values fit 64 bits, which then serve as their hash.
    fn is_narrow(&self) -> bool {
        matches!(&self.0[..], [only] if matches!(only.data_type().primitive_width(), Some(4 | 8)))
    }

    /// Its columns among those of `rows`.
    pub fn parts_of(&self, rows: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let part = |field: &Field| {
            let part = rows.column_by_name(field.name());
            let part = part.filter(|part| part.data_type() == field.data_type());
            (part.cloned()).ok_or_else(|| Error::internal("rows lack a column of their index"))
        };
        self.0.iter().map(part).collect()
    }

    /// The entries of `parts`, whose rows count from `first`. A key that is wholly NULL gets none.
    pub fn entries(&self, parts: &[ArrayRef], first: u32) -> Result<Vec<u128>> {
        let mut entries = match parts {
            [only] if self.is_narrow() => narrow_hashes(only),
            _ => wide_hashes(parts)?,
        };
        for (row, entry) in entries.iter_mut().enumerate() {
            *entry = *entry & !ROW_MASK | u128::from(first.wrapping_add(row as u32));
        }
        if let Some(has_value) = has_value(parts) {
            let mut has_value = has_value.iter();
            entries.retain(|_| has_value.next() == Some(true));
        }
        Ok(entries)
    }
}

/// Which rows have a value in some part. `None` if all do.
fn has_value(parts: &[ArrayRef]) -> Option<BooleanBuffer> {
    let valid = parts.iter().map(|part| Some(part.nulls()?.inner().clone()));
    let valid = valid.collect::<Option<Vec<_>>>()?;
    valid.into_iter().reduce(|a, b| &a | &b)
}

fn narrow_hashes(values: &ArrayRef) -> Vec<u128> {
    // The finalizer of SplitMix64, each step of which can be undone.
    let hash = |value: u64| {
        let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        u128::from(value ^ value >> 31) << 64
    };
    let data = values.to_data();
    match data.data_type().primitive_width() {
        Some(4) => (data.buffer::<u32>(0)[..data.len()].iter())
            .map(|value| hash((*value).into()))
            .collect(),
        _ => (data.buffer::<u64>(0)[..data.len()].iter())
            .map(|value| hash(*value))
            .collect(),
    }
}

fn wide_hashes(parts: &[ArrayRef]) -> Result<Vec<u128>> {
    let plain = |part: &ArrayRef| match part.data_type() {
        DataType::Boolean => cast(part, &DataType::Int8),
        DataType::Utf8 => cast(part, &DataType::Utf8View),
        _ => Ok(part.clone()),
    };
    let parts: Vec<_> = parts.iter().map(plain).try_collect()?;
    let parts = parts
        .iter()
        .map(|part| (part.as_string_view_opt(), part.to_data()))
        .collect_vec();
    let write = |row, bytes: &mut Vec<u8>| {
        for (text, data) in &parts {
            let value = match (text, data.data_type().primitive_width()) {
                _ if data.is_null(row) => None,
                (Some(text), _) => Some(text.value(row).as_bytes()),
                (_, width) => {
                    width.map(|width| &data.buffers()[0][(data.offset() + row) * width..][..width])
                }
            };
            // Lengths keep ('a', 'bc') apart from ('ab', 'c'), and NULL from ''.
            let length = value.map_or(0, |value| value.len() as u32 + 1);
            bytes.extend_from_slice(&length.to_le_bytes());
            bytes.extend_from_slice(value.unwrap_or_default());
        }
    };
    let rows = parts.first().map_or(0, |(_, data)| data.len());
    Ok(hash::hash_keys(rows, write))
}
