//! A store wrapper that counts requests and bytes on a [`Meter`].

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};

use super::Meter;
use super::remote::get_coalesced;

/// Adds the requests and bytes that pass through it to a meter.
#[derive(Debug)]
pub(super) struct Metered<T> {
    pub inner: T,
    pub meter: Arc<Meter>,
    /// Whether `inner` joins nearby ranges into one request. That is then done here, to count the gaps too.
    pub coalesces: bool,
}

impl<T> Metered<T> {
    /// Counts a request, and returns the store to make it on.
    fn asked(&self) -> &T {
        self.meter.requested();
        &self.inner
    }
}

impl<T: fmt::Display> fmt::Display for Metered<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Metered<Arc<dyn ObjectStore>> {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.meter.wrote_bytes(payload.content_length());
        self.asked().put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let inner = self.asked().put_multipart_opts(path, options).await?;
        Ok(Box::new(Metered {
            inner,
            meter: self.meter.clone(),
            coalesces: false,
        }))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let head = options.head;
        let result = self.asked().get_opts(path, options).await?;
        if !head {
            self.meter.read_bytes(result.range.end - result.range.start);
        }
        Ok(result)
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if self.coalesces {
            return get_coalesced(self, path, ranges).await;
        }
        let parts = self.asked().get_ranges(path, ranges).await?;
        self.meter
            .read_bytes(parts.iter().map(|part| part.len() as u64).sum());
        Ok(parts)
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.asked().list(prefix)
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.asked().list_with_offset(prefix, offset)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.asked().list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.asked().copy_opts(from, to, options).await
    }
}

#[async_trait]
impl MultipartUpload for Metered<Box<dyn MultipartUpload>> {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        self.meter.wrote_bytes(data.content_length());
        self.meter.requested();
        self.inner.put_part(data)
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.meter.requested();
        self.inner.complete().await
    }

    async fn abort(&mut self) -> Result<()> {
        self.inner.abort().await
    }
}
