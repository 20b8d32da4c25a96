//! What the store says of a source file, by which a later run tells that it has not changed.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::TryStreamExt;
use itertools::Itertools;
use object_store::{ObjectMeta, ObjectStoreExt};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::listing::SourceFile;
use crate::error::{Error, Result};
use crate::storage::{Location, Meter};

/// Kernels date files by a clock that moves at least every 10 ms.
const TICK: Duration = Duration::from_millis(11);
/// Some file systems keep only seconds, or every other one.
const COARSE_TICK: Duration = Duration::from_secs(2);
/// A piece of this size is hashed while it is still in the processor's cache.
const LOCAL_PIECE_BYTES: u64 = 256 << 10;
const REMOTE_PIECE_BYTES: u64 = 8 << 20;

/// Which file a source has, and which edition of it.
#[derive(Debug, Clone)]
pub(crate) struct FileStamp {
    /// Its path as the query spells it.
    pub name: String,
    /// The hash of that.
    pub path: String,
    /// A hash of its size, time and ETag. It survives a rename, and so may a change on a local disk.
    pub edition: String,
    /// A hash of a local file's inode and ctime, which no write leaves as they were.
    pub status: Option<String>,
    /// Whether the same edition and status prove the same bytes. They do not on a store without ETags.
    pub is_conclusive: bool,
    pub location: Location,
    pub bytes: u64,
    /// Known if it has a footer.
    pub rows: Option<u64>,
    pub milliseconds: i64,
    /// The hash of its bytes, once this run has read them for that.
    pub hash: Arc<OnceLock<String>>,
}

impl FileStamp {
    /// The stamps of `files`, which nothing has been read of yet.
    ///
    /// A second write within one tick of the clock leaves the same status. So if the stamps are to be `recorded`,
    /// this waits until each file's tick is over: any write that the run does not see then has a later one.
    /// Otherwise a local file gets a status that equals no other.
    pub(super) async fn of(files: &[SourceFile], meter: &Arc<Meter>, recorded: bool) -> Vec<Self> {
        let unknown = (!recorded).then(|| uuid::Uuid::new_v4().to_string());
        let mut wait = Duration::ZERO;
        let stamp = |file: &SourceFile| {
            let found = match &unknown {
                Some(it) => (file.location.is_on_disk()).then(|| (it.clone(), Duration::ZERO)),
                None => status(&file.location),
            };
            wait = wait.max(found.as_ref().map(|it| it.1).unwrap_or_default());
            Self {
                name: file.name.clone(),
                path: short_hash(&file.name),
                edition: file.edition.clone(),
                status: found.map(|it| it.0),
                is_conclusive: file.has_etag,
                location: file.location.metered(meter),
                bytes: file.size,
                rows: None,
                milliseconds: file.modified,
                hash: Arc::default(),
            }
        };
        let stamps = files.iter().map(stamp).collect();
        if !wait.is_zero() {
            // The caller's runtime may have no timer.
            _ = tokio::task::spawn_blocking(move || std::thread::sleep(wait)).await;
        }
        stamps
    }

    /// Whether the file is still as it was listed.
    pub async fn is_current(&self) -> bool {
        if let Some(listed) = &self.status {
            return status(&self.location).is_some_and(|(now, _)| now == *listed);
        }
        let found = self.location.store().head(self.location.path()).await;
        found.is_ok_and(|found| edition(&found) == self.edition)
    }

    /// Hands each piece of the file to `take`, and returns the hash of all.
    pub async fn read(&self, take: &mut (dyn FnMut(Bytes) + Send)) -> Result<&str> {
        let hash = read_hashed(&self.location, self.bytes, take).await?;
        if !self.is_current().await {
            return Err(Error::file(
                &self.name,
                "it changed while it was being read",
            ));
        }
        Ok(self.hash.get_or_init(|| hash))
    }

    /// The hash of its bytes, which are read unless it is known.
    pub async fn hashed(&self) -> Result<&str> {
        match self.hash.get() {
            Some(hash) => Ok(hash),
            None => self.read(&mut drop).await,
        }
    }
}

/// A hash of the stamps of the file at `place`, or of all but our own hidden files in that folder.
pub(crate) async fn stamp_of_all(
    place: &Location,
    is_folder: bool,
    meter: &Arc<Meter>,
) -> Result<String> {
    let store = place.metered(meter).store().clone();
    let mut found: Vec<ObjectMeta> = match is_folder {
        true => store.list(Some(place.path())).try_collect().await?,
        false => vec![store.head(place.path()).await?],
    };
    found.retain(|it| !(it.location.filename()).is_some_and(|it| it.starts_with(".accrete-")));
    let file = |it: &ObjectMeta| {
        SourceFile::new(it.location.to_string(), place.at(it.location.clone()), it)
    };
    let stamps = FileStamp::of(&found.iter().map(file).collect_vec(), meter, true).await;
    if let Some(file) = stamps.iter().find(|it| !it.is_conclusive) {
        return Err(Error::file(&file.location, "its store gives no ETag"));
    }
    let words = |it: &FileStamp| format!("{} {} {:?}", it.path, it.edition, it.status);
    Ok(short_hash(&stamps.iter().map(words).sorted().join(" ")))
}

/// Hands the first `bytes` of `file` to `take` in pieces, and returns their hash.
pub(crate) async fn read_hashed(
    file: &Location,
    bytes: u64,
    take: &mut (dyn FnMut(Bytes) + Send),
) -> Result<String> {
    let step = match file.is_on_disk() {
        true => LOCAL_PIECE_BYTES,
        false => REMOTE_PIECE_BYTES,
    };
    let mut hasher = Xxh3::new();
    for start in (0..bytes).step_by(step as usize) {
        let range = start..bytes.min(start + step);
        let ranges = std::slice::from_ref(&range);
        for piece in file.store().get_ranges(file.path(), ranges).await? {
            hasher.update(&piece);
            take(piece);
        }
        // A disk's reads never yield.
        tokio::task::coop::consume_budget().await;
    }
    Ok(spelled_hash(&hasher))
}

pub(crate) fn spelled_hash(hasher: &Xxh3) -> String {
    format!("{:032x}", hasher.digest128())
}

pub(super) fn edition(file: &ObjectMeta) -> String {
    // A listing and a single request may give the time in other units, and the tag in quotes.
    let (seconds, tag) = (file.last_modified.timestamp(), file.e_tag.as_deref());
    let tag = tag.unwrap_or_default().trim_matches('"');
    short_hash(&format!("{} {seconds} {tag}", file.size))
}

/// A local file's status, and for how long another write could leave that as it is.
fn status(file: &Location) -> Option<(String, Duration)> {
    let (inode, seconds, nanoseconds) = inode_and_ctime(&file.local_path()?)?;
    let changed = SystemTime::UNIX_EPOCH + Duration::new(seconds, nanoseconds);
    let tick = if nanoseconds == 0 { COARSE_TICK } else { TICK };
    let wait = tick.saturating_sub(changed.elapsed().unwrap_or_default());
    Some((
        short_hash(&format!("{inode} {seconds} {nanoseconds}")),
        wait,
    ))
}

#[cfg(unix)]
fn inode_and_ctime(path: &std::path::Path) -> Option<(u64, u64, u32)> {
    use std::os::unix::fs::MetadataExt;
    let found = std::fs::metadata(path).ok()?;
    let (seconds, nanoseconds) = (found.ctime().try_into(), found.ctime_nsec().try_into());
    Some((found.ino(), seconds.ok()?, nanoseconds.ok()?))
}

#[cfg(not(unix))]
fn inode_and_ctime(_: &std::path::Path) -> Option<(u64, u64, u32)> {
    None
}

pub(crate) fn short_hash(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}
