//! Deletion vectors: the row numbers deleted from a data file, in Delta's on-disk format.
//!
//! A vector file is a version byte, then for each vector its length (big-endian), the magic number (little-endian), a
//! portable 64-bit roaring bitmap, and a CRC-32 of the magic and the bitmap.

use deltalake_core::kernel::{DeletionVectorDescriptor, StorageType};
use object_store::ObjectStoreExt;
use roaring::RoaringTreemap;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::storage::Location;

const MAGIC: [u8; 4] = 1_681_511_377u32.to_le_bytes();
const VERSION: u8 = 1;
/// The length of a UUID in Z85.
const ENCODED_ID: usize = 20;

/// The location of one data file's deletion vector.
#[derive(Debug, Clone)]
pub(crate) struct DeletionVector {
    pub table: Location,
    pub descriptor: DeletionVectorDescriptor,
}

impl DeletionVector {
    pub fn dead_rows(&self) -> u64 {
        self.descriptor.cardinality as u64
    }

    pub async fn read(&self) -> Result<RoaringTreemap> {
        let DeletionVectorDescriptor {
            path_or_inline_dv: text,
            offset,
            size_in_bytes,
            ..
        } = &self.descriptor;
        let (file, vector) = match self.descriptor.storage_type {
            StorageType::Inline => (
                self.table.clone(),
                z85::decode(text).ok().and_then(|bytes| decode(&bytes)),
            ),
            StorageType::UuidRelativePath => {
                let file = self.table.join(&relative_path(&self.table, text)?)?;
                let start = offset.unwrap_or(1) as u64;
                let range = start..start + *size_in_bytes as u64 + 8;
                let frame = file.store().get_range(file.path(), range).await;
                let frame = frame.map_err(|cause| {
                    Error::file(&file, format!("cannot read this deletion vector: {cause}"))
                })?;
                let vector = checked(&frame).and_then(decode);
                (file, vector)
            }
            StorageType::AbsolutePath => return Err(outside(&self.table)),
        };
        vector
            .filter(|vector| vector.len() == self.dead_rows())
            .ok_or_else(|| {
                Error::file(
                    file,
                    "a deletion vector is damaged; restore the file from a backup",
                )
            })
    }
}

/// The path in the table's folder of the file that holds `vector`. `None` for an inline vector.
pub(crate) fn vector_file(
    table: &Location,
    vector: &DeletionVectorDescriptor,
) -> Result<Option<String>> {
    match vector.storage_type {
        StorageType::Inline => Ok(None),
        StorageType::UuidRelativePath => relative_path(table, &vector.path_or_inline_dv).map(Some),
        StorageType::AbsolutePath => Err(outside(table)),
    }
}

/// `text` is an optional folder followed by the file's id.
fn relative_path(table: &Location, text: &str) -> Result<String> {
    let parts = text
        .len()
        .checked_sub(ENCODED_ID)
        .and_then(|middle| text.split_at_checked(middle));
    let parts = parts
        .and_then(|(folder, id)| Some((folder, Uuid::from_slice(&z85::decode(id).ok()?).ok()?)));
    match parts {
        Some(("", id)) => Ok(file_name(id)),
        Some((folder, id)) => Ok(format!("{folder}/{}", file_name(id))),
        None => Err(Error::file(
            table,
            "the log names a deletion vector wrongly",
        )),
    }
}

fn outside(table: &Location) -> Error {
    Error::unsupported(format!(
        "{table}: deletion vectors outside the table's folder are not supported"
    ))
}

fn file_name(id: Uuid) -> String {
    format!("deletion_vector_{id}.bin")
}

/// Replaces the last bytes of `id` with a hash of the others. All writers name vector files alike, so this is how a
/// vacuum tells our leftovers from files that another tool is about to commit.
fn signed(id: Uuid) -> Uuid {
    let mut bytes = id.into_bytes();
    let hash = xxh3_64(&bytes[..12]).to_be_bytes();
    bytes[12..].copy_from_slice(&hash[..4]);
    Uuid::from_bytes(bytes)
}

/// Whether `path` is that of a vector file that we wrote.
pub(crate) fn is_our_vector_file(path: &str) -> bool {
    let id = path.strip_prefix("deletion_vector_");
    let id = id.and_then(|rest| rest.strip_suffix(".bin")?.parse().ok());
    id.is_some_and(|id| signed(id) == id)
}

/// The body of a frame, if its CRC matches.
fn checked(frame: &[u8]) -> Option<&[u8]> {
    let (body, checksum) = frame.get(4..)?.split_last_chunk()?;
    (crc32fast::hash(body) == u32::from_be_bytes(*checksum)).then_some(body)
}

fn decode(body: &[u8]) -> Option<RoaringTreemap> {
    RoaringTreemap::deserialize_from(body.strip_prefix(&MAGIC)?).ok()
}

/// The vectors of one commit, gathered in one file.
pub(crate) struct VectorFile {
    id: Uuid,
    bytes: Vec<u8>,
}

impl VectorFile {
    pub fn new() -> Self {
        Self {
            id: signed(Uuid::new_v4()),
            bytes: vec![VERSION],
        }
    }

    pub fn name(&self) -> String {
        file_name(self.id)
    }

    pub fn push(&mut self, dead: &RoaringTreemap) -> Result<DeletionVectorDescriptor> {
        let mut body = MAGIC.to_vec();
        dead.serialize_into(&mut body).map_err(Error::internal)?;
        let offset = i32::try_from(self.bytes.len()).map_err(Error::internal)?;
        let size_in_bytes = i32::try_from(body.len()).map_err(Error::internal)?;
        self.bytes.extend(size_in_bytes.to_be_bytes());
        self.bytes.extend(&body);
        self.bytes.extend(crc32fast::hash(&body).to_be_bytes());
        Ok(DeletionVectorDescriptor {
            storage_type: StorageType::UuidRelativePath,
            path_or_inline_dv: z85::encode(self.id.as_bytes()),
            offset: Some(offset),
            size_in_bytes,
            cardinality: dead.len() as i64,
        })
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}
