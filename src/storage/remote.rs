//! Wraps a cloud store's client, to reword its errors without secrets and to abort abandoned uploads.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt, future};
use object_store::list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload,
    OBJECT_STORE_COALESCE_DEFAULT, ObjectMeta, ObjectStore, ObjectStoreExt, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result, UploadPart, coalesce_ranges,
};

use super::failure::Failures;
use super::location::Bucket;

pub(super) struct Remote<T> {
    inner: T,
    failures: Arc<Failures>,
}

impl<T: ObjectStore + PaginatedListStore> Remote<T> {
    pub fn bucket(inner: T, failures: Failures) -> Bucket {
        let (root, failures) = (failures.root.clone(), Arc::new(failures));
        let store = Arc::new(Self { inner, failures });
        Bucket::new(root, store.clone(), Some(store))
    }
}

fn explain(failures: &Arc<Failures>, path: Option<&Path>) -> impl Fn(Error) -> Error + use<> {
    let (failures, path) = (failures.clone(), path.cloned());
    move |error| failures.of_request(path.as_ref(), error)
}

/// Not the client's own, which prints its credentials.
impl<T> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.failures.root)
    }
}

impl<T> fmt::Display for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.failures.root)
    }
}

#[async_trait]
impl<T: ObjectStore> ObjectStore for Remote<T> {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        let put = self.inner.put_opts(path, payload, options).await;
        put.map_err(explain(&self.failures, Some(path)))
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let upload = self.inner.put_multipart_opts(path, options).await;
        Ok(Box::new(Upload {
            inner: Some(upload.map_err(explain(&self.failures, Some(path)))?),
            path: path.clone(),
            failures: self.failures.clone(),
        }))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let explain = explain(&self.failures, Some(path));
        let mut found = self.inner.get_opts(path, options).await.map_err(&explain)?;
        if let GetResultPayload::Stream(body) = found.payload {
            found.payload = GetResultPayload::Stream(body.map_err(explain).boxed());
        }
        Ok(found)
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        get_coalesced(self, path, ranges).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let deleted = self.inner.delete_stream(paths);
        deleted.map_err(explain(&self.failures, None)).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let files = self.inner.list(prefix);
        files.map_err(explain(&self.failures, prefix)).boxed()
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        let (files, offset) = (self.inner.list_with_offset(prefix, offset), offset.clone());
        // Some servers ignore the offset.
        let files = files.try_filter(move |file| future::ready(file.location > offset));
        files.map_err(explain(&self.failures, prefix)).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let listing = self.inner.list_with_delimiter(prefix).await;
        listing.map_err(explain(&self.failures, prefix))
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let copied = self.inner.copy_opts(from, to, options).await;
        copied.map_err(explain(&self.failures, Some(from)))
    }
}

#[async_trait]
impl<T: PaginatedListStore> PaginatedListStore for Remote<T> {
    async fn list_paginated(
        &self,
        prefix: Option<&str>,
        options: PaginatedListOptions,
    ) -> Result<PaginatedListResult> {
        let path = prefix.and_then(|prefix| Path::parse(prefix).ok());
        let page = self.inner.list_paginated(prefix, options).await;
        page.map_err(explain(&self.failures, path.as_ref()))
    }
}

/// Fetches ranges that lie close together in one request.
pub(super) async fn get_coalesced(
    store: &impl ObjectStore,
    path: &Path,
    ranges: &[Range<u64>],
) -> Result<Vec<Bytes>> {
    let fetch = |all: Range<u64>| async move {
        if all.is_empty() {
            return Ok(Bytes::new());
        }
        let bytes = store.get_range(path, all.clone()).await?;
        // `coalesce_ranges` would panic on a range that starts past the end.
        let missing = all.start + bytes.len() as u64 + 1..=all.end;
        if ranges.iter().any(|range| missing.contains(&range.start)) {
            return Err(Error::Generic {
                store: "store",
                source: "the file is cut short".into(),
            });
        }
        Ok(bytes)
    };
    coalesce_ranges(ranges, fetch, OBJECT_STORE_COALESCE_DEFAULT).await
}

/// A multipart upload that aborts when dropped, since the parts of an unfinished one stay hidden and are billed.
struct Upload {
    inner: Option<Box<dyn MultipartUpload>>,
    path: Path,
    failures: Arc<Failures>,
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.failures.root, self.path)
    }
}

fn ended() -> Error {
    Error::Generic {
        store: "store",
        source: "the upload has already ended".into(),
    }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let explain = explain(&self.failures, Some(&self.path));
        match &mut self.inner {
            Some(upload) => Box::pin(upload.put_part(data).map_err(explain)),
            None => Box::pin(future::err(ended())),
        }
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let done = self.inner.as_mut().ok_or_else(ended)?.complete().await;
        let done = done.map_err(explain(&self.failures, Some(&self.path)))?;
        self.inner = None;
        Ok(done)
    }

    async fn abort(&mut self) -> Result<()> {
        let aborted = self.inner.take().ok_or_else(ended)?.abort().await;
        aborted.map_err(explain(&self.failures, Some(&self.path)))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut upload) = self.inner.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { drop(upload.abort().await) });
        }
    }
}
