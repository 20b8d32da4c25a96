//! Works out what a run records of its inputs: their versions, and for some source files a hash or a copy.
//!
//! A hash later shows that a file which was touched or copied has not changed. A copy gives the rows that it had
//! once it is replaced. Both cost a read, so they are taken of small files first, and as far as the run can afford.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use itertools::Itertools;
use object_store::PutPayload;

use super::file_version::{FileCopy, FileVersion, KnownBytes, Verdict};
use super::input::{Difference, Input, InputVersion};
use crate::error::Result;
use crate::sources::{Contents, FileStamp};
use crate::storage::{Location, dispensable};
use crate::table::{COPIES, Staged};
use crate::task::{joined, spawn};

/// What any run can afford to read.
const SMALL_BYTES: u64 = 1 << 20;
/// Opening a file takes about as long as reading so much of it, and creating one four times as long.
const FILE_BYTES: u64 = 16 << 10;
/// The copies of one table. One at a time is in memory.
const MOST_COPIED_BYTES: u64 = 32 << 20;
const MOST_COPIES: usize = 64;
/// Both editions of a file are read to compare them, which for a larger share of the inputs saves too little.
const COPIED_SHARE: u64 = 4;
const CONCURRENT_HASHES: usize = 4;

/// By each input's id.
pub(crate) type InputVersions = BTreeMap<String, InputVersion>;

/// How many bytes of source files a run may read for its record.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ReadBudget {
    hashed: u64,
    copied: u64,
}

impl ReadBudget {
    pub const SMALL: Self = Self {
        hashed: SMALL_BYTES,
        copied: SMALL_BYTES,
    };

    /// A few percent of a run that has written `bytes`: encoding a byte takes about a hundred times as long as hashing it.
    pub fn after_writing(bytes: u64) -> Option<Self> {
        (bytes > 2 * SMALL_BYTES).then_some(Self {
            hashed: 4 * bytes,
            copied: bytes / 2,
        })
    }

    pub fn hashing(hashed: u64) -> Self {
        Self { hashed, copied: 0 }
    }
}

fn spend(budget: &mut u64, bytes: u64) -> bool {
    budget
        .checked_sub(bytes)
        .map(|left| *budget = left)
        .is_some()
}

/// Which source files are copied.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Copies {
    None,
    /// Those that are small beside all inputs.
    Small,
    /// Any, however little that saves.
    All,
}

#[derive(Clone)]
pub(crate) struct InputRecorder {
    inputs: Vec<Input>,
    /// What the last run recorded.
    pub before: InputVersions,
    copies: Copies,
}

/// A source file, and its place in the record.
struct Entry<'a> {
    file: &'a FileStamp,
    version: &'a mut FileVersion,
    /// Whether the last run did not have these bytes. Older files are not read again for the record's sake.
    is_new: bool,
    /// Whether the last run had another edition of it, or its source has lost a file. That tends to happen again.
    was_replaced: bool,
    is_appendable: bool,
}

impl InputRecorder {
    pub fn new(inputs: impl IntoIterator<Item = Input>, copies: Copies) -> Self {
        let inputs = inputs.into_iter().unique_by(|it| it.id.clone());
        Self {
            inputs: inputs.sorted_by_cached_key(Input::bytes).collect(),
            before: InputVersions::new(),
            copies,
        }
    }

    /// Whether a query over the inputs is so quick that nothing is gained by following their changes.
    pub fn is_small(&self) -> bool {
        self.bytes() <= SMALL_BYTES / 4
    }

    fn bytes(&self) -> u64 {
        self.inputs.iter().map(Input::bytes).sum()
    }

    /// The inputs' versions, with the hashes and copies of the files that are known to be unchanged.
    pub fn versions(&self) -> InputVersions {
        let version = |it: &Input| (it.id.clone(), it.seen_after(self.before.get(&it.id)));
        self.inputs.iter().map(version).collect()
    }

    /// Whether every input has the rows that the last run read.
    pub async fn is_unchanged(&self) -> bool {
        for input in &self.inputs {
            let Some(seen) = self.before.get(&input.id) else {
                return false;
            };
            let is_empty = |it: Difference| {
                it.added.is_none() && it.retired.is_none() && it.removed_files.is_empty()
            };
            if !input.since(seen).await.is_ok_and(is_empty) {
                return false;
            }
        }
        true
    }

    /// The last run's record with the present stamps of unchanged files, if many were read to show that they are.
    pub fn restamped(&self) -> Option<InputVersions> {
        let (mut versions, mut read) = (self.before.clone(), 0);
        for Entry { file, version, .. } in self.entries(&mut versions) {
            if file.hash.get().is_some() && version.verdict(file) == Verdict::Same {
                let now = FileVersion::of(file, Some(version));
                read += if now == *version { 0 } else { file.bytes };
                *version = now;
            }
        }
        (read > SMALL_BYTES).then_some(versions)
    }

    /// The files of `versions`: small sources first, and of each its latest files.
    fn entries<'a>(&'a self, versions: &'a mut InputVersions) -> Vec<Entry<'a>> {
        let mut versions: BTreeMap<_, _> = versions.iter_mut().collect();
        let mut entries = Vec::new();
        for input in &self.inputs {
            let (Contents::Files(files, source), Some(InputVersion::Files(now))) =
                (&input.contents, versions.remove(&input.id))
            else {
                continue;
            };
            let before = self.before.get(&input.id).and_then(InputVersion::files);
            let has_lost = before.is_some_and(|it| it.keys().any(|key| !now.contains_key(key)));
            let mut now: BTreeMap<_, _> = now.iter_mut().collect();
            let files = files.iter().enumerate();
            for (position, file) in files.sorted_by_key(|(_, it)| Reverse(it.milliseconds)) {
                let earlier = before.and_then(|it| it.get(&file.path));
                let is_new = earlier.is_none_or(|it| it.verdict(file) != Verdict::Same);
                let was_replaced = is_new && (earlier.is_some() || has_lost);
                entries.extend(now.remove(&file.path).map(|version| Entry {
                    file,
                    version,
                    is_new,
                    was_replaced,
                    is_appendable: source.is_appendable(position),
                }));
            }
        }
        entries
    }

    /// Adds to `versions` the hashes and copies that `budget` allows. The copies are files of `staged`.
    /// They only save time, so a file that cannot be read or written goes without.
    pub fn add_contents<'a>(
        &'a self,
        versions: &'a mut InputVersions,
        mut budget: ReadBudget,
        staged: Option<&'a Staged>,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let mut room = match self.copies {
                Copies::All => MOST_COPIED_BYTES,
                Copies::Small if !self.is_small() => {
                    MOST_COPIED_BYTES.min(self.bytes() / COPIED_SHARE)
                }
                _ => 0,
            };
            let (mut copies, mut unhashed) = (0, Vec::new());
            for entry in self.entries(versions) {
                let (file, has_copy) = (entry.file, entry.version.copy().is_some());
                let is_wanted = has_copy || entry.was_replaced || self.copies == Copies::All;
                let is_copied = room > 0
                    && copies < MOST_COPIES
                    && file.bytes <= room
                    && can_be_shown(&file.name)
                    && staged.is_some_and(|it| {
                        has_copy
                            || self.copies == Copies::All
                            || shares_readers(&file.location, &it.location)
                    })
                    && (is_wanted
                        || entry.is_new
                            && spend(&mut budget.copied, file.bytes.max(4 * FILE_BYTES)));
                if is_copied {
                    (room, copies) = (room - file.bytes, copies + 1);
                    if let Some(staged) = staged.filter(|_| !has_copy) {
                        budget.hashed = budget.hashed.saturating_sub(file.bytes);
                        entry.version.bytes = copy(file, staged).await.ok();
                    }
                } else if let Some(known) = &mut entry.version.bytes {
                    known.copy = None;
                // An object store's ETag is enough, and reading from it is slow.
                } else if entry.is_new && (file.location.is_on_disk() || !file.is_conclusive) {
                    // It may be a log, and to hash it costs little beside parsing it.
                    let may_grow =
                        entry.was_replaced && entry.is_appendable && self.copies != Copies::None;
                    if may_grow || spend(&mut budget.hashed, file.bytes.max(FILE_BYTES)) {
                        unhashed.push(entry);
                    }
                }
            }
            let hashes = unhashed.iter().map(|it| it.file.clone()).collect_vec();
            let hashes = futures::stream::iter(hashes).map(hash);
            let hashes: Vec<_> = hashes.buffered(CONCURRENT_HASHES).collect().await;
            for (entry, hash) in unhashed.into_iter().zip(hashes) {
                entry.version.bytes = hash.ok();
            }
        })
    }

    /// Forgets the bytes of each file that has changed since it was listed, since the run may have read either
    /// edition. Call it once the run has read all its rows.
    pub fn confirm<'a>(&'a self, versions: &'a mut InputVersions) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let mut entries = self.entries(versions);
            entries.retain(|it| it.version.bytes.is_some());
            let checks = entries.iter().map(|it| it.file.is_current().boxed());
            let checks = futures::stream::iter(checks.collect_vec()).buffered(MOST_COPIES);
            let verdicts: Vec<_> = checks.collect().await;
            for (entry, _) in (entries.into_iter().zip(verdicts)).filter(|(_, holds)| !holds) {
                entry.version.bytes = None;
            }
        })
    }
}

/// Whether those who can read `table` are likely to be allowed all of `file`, which holds more than a model selects.
fn shares_readers(file: &Location, table: &Location) -> bool {
    match (&file.bucket, &table.bucket) {
        // Each set of credentials has a client of its own.
        (Some(a), Some(b)) => Arc::ptr_eq(a, b),
        (None, None) => {
            let [file, table] = [file, table].map(|it| it.local_path().unwrap_or_default());
            // A new table has no folder yet.
            let modes = read_bits(&file).zip(table.ancestors().find_map(read_bits));
            modes.is_some_and(|(file, table)| table & !file == 0)
        }
        _ => false,
    }
}

/// Whether the group and others may read `path`.
#[cfg(unix)]
fn read_bits(path: &Path) -> Option<u32> {
    use std::os::unix::fs::MetadataExt;
    Some(std::fs::metadata(path).ok()?.mode() & 0o044)
}

#[cfg(not(unix))]
fn read_bits(path: &Path) -> Option<u32> {
    path.exists().then_some(0)
}

/// A copy is recorded with its original's path.
fn can_be_shown(name: &str) -> bool {
    crate::redact::message(name) == name
}

fn hash(file: FileStamp) -> BoxFuture<'static, Result<KnownBytes>> {
    Box::pin(joined(spawn(async move {
        Ok(KnownBytes {
            size: file.bytes,
            hash: file.hashed().await?.to_owned(),
            copy: None,
        })
    })))
}

async fn copy(file: &FileStamp, staged: &Staged) -> Result<KnownBytes> {
    let mut pieces: Vec<Bytes> = Vec::new();
    let hash = file.read(&mut |piece| pieces.push(piece)).await?.to_owned();
    let (path, name) = (
        format!("{COPIES}{}", uuid::Uuid::new_v4()),
        file.name.clone(),
    );
    let place = staged.reserve_for_state(&path)?;
    let put = (place.store()).put_opts(place.path(), PutPayload::from_iter(pieces), dispensable());
    put.await?;
    Ok(KnownBytes {
        size: file.bytes,
        hash,
        copy: Some(FileCopy { path, name }),
    })
}
