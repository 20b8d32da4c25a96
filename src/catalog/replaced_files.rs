//! The rows that a source has lost with its replaced and removed files, from the copies that a table keeps.

use std::collections::HashMap;

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use super::file_version::{FileVersion, KnownBytes};
use super::input::{Difference, Input, InputVersion, scan};
use crate::error::{Error, Result};
use crate::scan::FileTable;
use crate::sources::{Contents, FilePart, FileStamp, read_hashed, spelled_hash};
use crate::storage::Location;

/// A text file's separator and header are told from its start, which a shorter one may not have had whole.
const LEAST_APPENDED_TO: u64 = 64 << 10;

impl Input {
    /// `found`, which is its difference from `seen`, with the rows that replaced and removed files had. Their copies
    /// lie in the folder `table`. A file that was only appended to needs none, and adds only its new lines.
    pub async fn with_old_rows(
        &self,
        found: Difference,
        seen: &InputVersion,
        table: &Location,
    ) -> Result<Difference> {
        let (Contents::Files(files, source), InputVersion::Files(seen)) = (&self.contents, seen)
        else {
            return Ok(found);
        };
        if found.replaced_files.is_empty() && found.removed_files.is_empty() {
            return Ok(found);
        }
        let (mut lost, mut starts) = (Vec::new(), HashMap::new());
        for key in &found.removed_files {
            lost.push(copy_of(&seen[key], table, "a file was removed")?);
        }
        for (position, key) in &found.new_files {
            let Some(before) = seen.get(key) else {
                continue;
            };
            match &before.bytes {
                Some(known)
                    if source.is_appendable(*position)
                        && was_appended_to(&files[*position], known).await? =>
                {
                    starts.insert(*position, known.size);
                }
                _ => {
                    let cause = "a file was replaced, and its old rows are gone";
                    lost.push(copy_of(before, table, cause)?);
                }
            }
        }
        for (part, hash) in &lost {
            let read = read_hashed(&part.location, part.bytes, &mut drop).await;
            if !read.is_ok_and(|read| read == *hash) {
                let cause = "the copy of a file that has changed is missing or damaged";
                return Err(Error::NotFound(cause.into()));
            }
        }
        let lost: Vec<_> = lost.into_iter().map(|(part, _)| part).collect();
        let (mut found, old_bytes) = (found, lost.iter().map(|it| it.bytes).sum::<u64>());
        found.bytes = found.bytes + old_bytes - starts.values().sum::<u64>();
        if !starts.is_empty() {
            let part = |(position, _): &(usize, String)| FilePart {
                name: files[*position].name.clone(),
                location: files[*position].location.clone(),
                bytes: files[*position].bytes,
                start: starts.get(position).copied().unwrap_or(0),
            };
            let parts = found.new_files.iter().map(part).collect();
            found.added = Some(scan(source.of_parts(parts)?)?);
        }
        if !lost.is_empty() {
            let retired = source.of_parts(lost)?;
            found.retired_rows = match retired.downcast_ref::<FileTable>() {
                Some(parquet) => Some(parquet.files().live_rows().await?),
                None => None,
            };
            found.retired = Some(scan(retired)?);
        }
        Ok(found)
    }
}

/// The copy of `file`, and the hash that it must have.
fn copy_of<'a>(
    file: &'a FileVersion,
    table: &Location,
    cause: &str,
) -> Result<(FilePart, &'a str)> {
    let found = file.bytes.as_ref().zip(file.copy());
    let (known, copy) = found.ok_or_else(|| Error::NotFound(cause.into()))?;
    let part = FilePart {
        name: copy.name.clone(),
        location: table.join(&copy.path)?,
        bytes: known.size,
        start: 0,
    };
    Ok((part, &known.hash))
}

/// Whether `file` starts with the bytes of `before`, and those end with a whole record.
async fn was_appended_to(file: &FileStamp, before: &KnownBytes) -> Result<bool> {
    if !(LEAST_APPENDED_TO..file.bytes).contains(&before.size) {
        return Ok(false);
    }
    let (mut hasher, mut left) = (Xxh3::new(), before.size as usize);
    let (mut last, mut last_visible) = (0, 0);
    let mut take = |piece: Bytes| {
        let old = &piece[..left.min(piece.len())];
        hasher.update(old);
        left -= old.len();
        last = *old.last().unwrap_or(&last);
        last_visible = *old.trim_ascii_end().last().unwrap_or(&last_visible);
    };
    file.read(&mut take).await?;
    // Nothing may follow a JSON array.
    Ok(last == b'\n' && last_visible != b']' && spelled_hash(&hasher) == before.hash)
}
