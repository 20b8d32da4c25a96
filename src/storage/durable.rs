//! The local disk as a store whose writes survive a power cut.
//!
//! `LocalFileSystem` never syncs. Here a put returns only once the bytes and the name are on
//! disk, and the name appears only after the bytes. So a log entry put after its data files can
//! never be found torn, or pointing at files that were lost.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path as FsPath, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    Attributes, CopyMode, CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult,
    MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

const SMALL_BYTES: u64 = 1 << 20;
const PUT: PutResult = PutResult {
    e_tag: None,
    version: None,
};

#[derive(Clone)]
struct Dispensable;

/// Options for putting a file that a power cut may lose or empty, and that is not worth a sync.
pub(crate) fn dispensable() -> PutOptions {
    let mut options = PutOptions::default();
    options.extensions.insert(Dispensable);
    options
}

#[derive(Clone)]
struct Small;

/// Options for getting all of a file that is likely to be small, such as a log entry. The answer may have no ETag.
pub(crate) fn small() -> GetOptions {
    let mut options = GetOptions::default();
    options.extensions.insert(Small);
    options
}

#[derive(Debug, Default)]
pub(super) struct DurableDisk {
    inner: LocalFileSystem,
}

impl fmt::Display for DurableDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("local disk")
    }
}

#[async_trait]
impl ObjectStore for DurableDisk {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        if let PutMode::Update(_) = options.mode {
            return self.inner.put_opts(path, payload, options).await;
        }
        on_disk(self.inner.path_to_filesystem(path)?, move |target| {
            let mut draft = draft_of(target)?;
            payload.iter().try_for_each(|part| draft.write_all(part))?;
            if options.extensions.get::<Dispensable>().is_some() {
                return Ok(draft.persist(target).map(|_| PUT)?);
            }
            publish(draft, target, &options.mode)
        })
        .await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let target = self.inner.path_to_filesystem(path)?;
        let draft = on_disk(target.clone(), draft_of).await?;
        Ok(Box::new(Upload {
            target,
            draft: Arc::new(Mutex::new(Some(draft))),
            length: 0,
            is_dispensable: options.extensions.get::<Dispensable>().is_some(),
        }))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        // Any failure is left for the usual way to report.
        if options.extensions.get::<Small>().is_some()
            && let Some(found) = read_small(path, &self.inner.path_to_filesystem(path)?)
        {
            return Ok(found);
        }
        self.inner.get_opts(path, options).await
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let file = self.inner.path_to_filesystem(path)?;
        read_ranges(&file, ranges).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::NotFound {
                path: file.display().to_string(),
                source: cause.into(),
            },
            _ => Error::Generic {
                store: "disk",
                source: format!("cannot read {}: {cause}", file.display()).into(),
            },
        })
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list_with_offset(prefix, offset)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let mode = match options.mode {
            CopyMode::Create => PutMode::Create,
            CopyMode::Overwrite => PutMode::Overwrite,
        };
        let bytes = self.get(from).await?.bytes().await?;
        self.put_opts(to, bytes.into(), mode.into()).await.map(drop)
    }
}

/// A file being written in parts. Dropping it removes its temporary file.
#[derive(Debug)]
struct Upload {
    target: PathBuf,
    draft: Arc<Mutex<Option<NamedTempFile>>>,
    length: u64,
    is_dispensable: bool,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (draft, offset) = (self.draft.clone(), self.length);
        self.length += data.content_length() as u64;
        Box::pin(on_disk(self.target.clone(), move |_| {
            let mut draft = draft.lock();
            let file = draft.as_mut().ok_or_else(ended)?;
            file.seek(SeekFrom::Start(offset))?;
            data.iter().try_for_each(|part| file.write_all(part))
        }))
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let (draft, is_dispensable) = (self.draft.lock().take(), self.is_dispensable);
        on_disk(self.target.clone(), move |target| {
            let draft = draft.ok_or_else(ended)?;
            match is_dispensable {
                true => Ok(draft.persist(target).map(|_| PUT)?),
                false => publish(draft, target, &PutMode::Overwrite),
            }
        })
        .await
    }

    async fn abort(&mut self) -> Result<()> {
        self.draft.lock().take();
        Ok(())
    }
}

/// Reads on the calling thread, which is about to decode the bytes anyway. Handing each small read
/// to a pool costs a thread, with a heap of its own, for every read in flight.
fn read_ranges(path: &FsPath, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let read = |range: &Range<u64>| {
        let length = range.end.min(size).saturating_sub(range.start);
        let mut bytes = Vec::with_capacity(length as usize);
        file.seek(SeekFrom::Start(range.start))?;
        (&file).take(length).read_to_end(&mut bytes)?;
        Ok(bytes.into())
    };
    ranges.iter().map(read).collect()
}

/// Like [`read_ranges`], on the calling thread.
fn read_small(location: &Path, path: &FsPath) -> Option<GetResult> {
    let mut file = File::open(path).ok()?;
    let found = file.metadata().ok().filter(|it| it.len() <= SMALL_BYTES)?;
    let mut bytes = Vec::new();
    let size = file.read_to_end(&mut bytes).ok()? as u64;
    Some(GetResult {
        meta: ObjectMeta {
            location: location.clone(),
            last_modified: found.modified().ok()?.into(),
            size,
            e_tag: None,
            version: None,
        },
        payload: GetResultPayload::Stream(Box::pin(futures::stream::iter([Ok(bytes.into())]))),
        range: 0..size,
        attributes: Attributes::new(),
    })
}

fn ended() -> io::Error {
    io::Error::other("the upload has already ended")
}

/// Runs blocking file work off the async threads, and names the file in its error.
async fn on_disk<T: Send + 'static>(
    target: PathBuf,
    work: impl FnOnce(&FsPath) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let path = target.display().to_string();
    tokio::task::spawn_blocking(move || work(&target))
        .await?
        .map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::AlreadyExists {
                path,
                source: cause.into(),
            },
            _ => Error::Generic {
                store: "disk",
                source: format!("cannot write {path}: {cause}").into(),
            },
        })
}

fn folder_of(path: &FsPath) -> &FsPath {
    path.parent().unwrap_or(path)
}

/// A hidden file beside `target`, with the permissions of an ordinary one.
fn draft_of(target: &FsPath) -> io::Result<NamedTempFile> {
    let folder = folder_of(target);
    create_folder(folder)?;
    tempfile::Builder::new()
        .prefix(".draft-")
        .make_in(folder, |path| File::create_new(path))
}

fn publish(draft: NamedTempFile, target: &FsPath, mode: &PutMode) -> io::Result<PutResult> {
    draft.as_file().sync_data()?;
    match mode {
        PutMode::Create => draft.persist_noclobber(target)?,
        _ => draft.persist(target)?,
    };
    sync_folder(folder_of(target))?;
    Ok(PUT)
}

/// Like `create_dir_all`, but each new folder's name is synced too.
fn create_folder(folder: &FsPath) -> io::Result<()> {
    let missing: Vec<_> = folder
        .ancestors()
        .take_while(|folder| !folder.exists())
        .collect();
    if !missing.is_empty() {
        fs::create_dir_all(folder)?;
    }
    missing
        .into_iter()
        .try_for_each(|folder| sync_folder(folder_of(folder)))
}

fn sync_folder(folder: &FsPath) -> io::Result<()> {
    // Windows cannot open a folder as a file, and journals its names anyway.
    if cfg!(unix) {
        File::open(folder)?.sync_all()
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_conditional_put_never_replaces_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = Path::from_absolute_path(folder.path().join("new/entry")).unwrap();
        let disk = DurableDisk::default();
        disk.put_opts(&path, "first".into(), PutMode::Create.into())
            .await
            .unwrap();
        let second = disk
            .put_opts(&path, "second".into(), PutMode::Create.into())
            .await;
        assert!(matches!(second, Err(Error::AlreadyExists { .. })));
        assert_eq!(fs::read(folder.path().join("new/entry")).unwrap(), b"first");
        assert_eq!(fs::read_dir(folder.path().join("new")).unwrap().count(), 1);
    }

    #[tokio::test]
    async fn parts_land_in_order_and_appear_only_when_complete() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("file");
        let path = Path::from_absolute_path(&target).unwrap();
        let mut upload = DurableDisk::default().put_multipart(&path).await.unwrap();
        let (first, second) = (upload.put_part("ab".into()), upload.put_part("cd".into()));
        second.await.unwrap();
        first.await.unwrap();
        assert!(!target.exists());
        upload.complete().await.unwrap();
        assert_eq!(fs::read(target).unwrap(), b"abcd");
    }
}
