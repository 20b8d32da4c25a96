//! A per-file index from a key's hash to its rows, for keys that have no locality.
//!
//! Every file of UUIDs has nearly the same bounds, so a merge would read the whole key column: 36
//! bytes a row. With the index it reads about two. The index is derived data. One that is missing
//! or damaged is ignored, and a later run builds it again.
//!
//! The hash is 128 bits of BLAKE3, so a hit needs no confirmation against the stored key. Entries
//! are grouped into buckets by the hash's first bits, and the file holds, in order:
//!
//! | Part | Bytes | Read |
//! |---|---|---|
//! | `AKI1`, and an XXH3 of the next two parts | 12 | always |
//! | The number of entries in each bucket | 1 a bucket | always |
//! | The 16 bits of each hash that follow its bucket's | 2 an entry | always |
//! | The last 112 bits of each hash, its row, and a checksum | 22 an entry | where those 16 bits match |
//!
//! Numbers are little-endian, and checksums are seeded with the index's name. A file of only
//! `AKI1` says that its keys repeat too much for an index to pay.

mod build;
mod hash;
mod probe;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field};
use itertools::Itertools;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub(crate) use build::IndexBuilder;
pub(super) use probe::{Hit, Lookup, Probe};

use crate::delta::type_name;
use crate::error::Result;
use crate::prune::supports_min_max;

const MAGIC: &[u8; 4] = b"AKI1";
const HEADER: usize = 12;
const TAIL: usize = 14;
const ENTRY: usize = TAIL + 8;
/// A smaller file's keys are read sooner than its index.
const LEAST_ROWS: u64 = 2048;

/// The columns that an index covers, by name.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct IndexedKey(Vec<Field>);

impl IndexedKey {
    /// `None` unless some column is text: numbers are scanned about as fast as an index is read.
    pub fn new(columns: impl IntoIterator<Item = Field>) -> Option<Self> {
        let columns = columns
            .into_iter()
            .filter(|field| supports_min_max(field.data_type()));
        let columns = columns
            .sorted_by(|a, b| a.name().cmp(b.name()))
            .dedup()
            .collect_vec();
        columns
            .iter()
            .any(|field| field.data_type().is_string())
            .then_some(Self(columns))
    }

    pub fn columns(&self) -> &[Field] {
        &self.0
    }

    /// Whether a file of this many rows gets an index.
    pub fn suits(rows: u64) -> bool {
        (LEAST_ROWS..=u32::MAX.into()).contains(&rows)
    }

    /// The path, in the table's folder, of the index of the data file `data`.
    pub fn index_of(&self, data: &str) -> String {
        let key = self
            .0
            .iter()
            .map(|field| format!("{:?} {}", field.name(), type_name(field.data_type())))
            .join(",");
        format!(
            "_accrete/keys/{}-{:016x}.idx",
            data.trim_end_matches(".parquet"),
            xxh3_64(key.as_bytes())
        )
    }

    /// The hash of each row of `parts`, which follow the order of [`columns`](Self::columns).
    pub fn hashes(parts: &[ArrayRef]) -> Result<Vec<u128>> {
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
                    (_, width) => width
                        .map(|width| &data.buffers()[0][(data.offset() + row) * width..][..width]),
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
}

/// Where the parts of one index lie, which follows from its data file's row count.
struct Shape {
    entries: usize,
    bucket_bits: u32,
    seed: u64,
}

impl Shape {
    /// Buckets hold four to eight entries on average.
    fn new(name: &str, entries: usize) -> Self {
        Self {
            entries,
            bucket_bits: (entries / 4).max(2).ilog2(),
            seed: xxh3_64(name.as_bytes()),
        }
    }

    #[inline]
    fn bucket(&self, hash: u128) -> usize {
        ((hash >> 64) as u64 >> (64 - self.bucket_bits)) as usize
    }

    #[inline]
    fn fingerprint(&self, hash: u128) -> [u8; 2] {
        (((hash >> 64) as u64 >> (48 - self.bucket_bits)) as u16).to_le_bytes()
    }

    fn fingerprints_start(&self) -> usize {
        HEADER + (1 << self.bucket_bits)
    }

    fn entries_start(&self) -> usize {
        self.fingerprints_start() + 2 * self.entries
    }

    /// Of the counts and fingerprints.
    fn checksum(&self, index: &[u8]) -> [u8; 8] {
        xxh3_64_with_seed(&index[HEADER..self.entries_start()], self.seed).to_le_bytes()
    }

    fn has_sound_head(&self, index: &[u8]) -> bool {
        index[..HEADER] == [&MAGIC[..], &self.checksum(index)].concat()
    }

    /// It covers the position, so that an entry is valid nowhere else.
    #[inline]
    fn entry_checksum(&self, position: usize, entry: &[u8]) -> [u8; 4] {
        (xxh3_64_with_seed(&entry[..TAIL + 4], self.seed ^ position as u64) as u32).to_le_bytes()
    }
}
