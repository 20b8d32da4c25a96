//! Checks that a store supports conditional puts. A commit relies on `PutMode::Create` failing where the file exists.
//!
//! Some S3 servers and proxies drop `If-None-Match`, so that a commit would replace another's.
//! Before its first write, the wrapper creates one file twice and deletes it: three requests.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult,
    Result,
};
use uuid::Uuid;

use super::location::Bucket;

/// How often a put is tried while it conflicts with another that is in flight.
const ATTEMPTS: u32 = 8;
const FIRST_PAUSE_MILLIS: u64 = 20;

/// Refuses to write to a bucket that ignores conditional puts.
pub(super) struct Conditional(pub Arc<Bucket>);

impl Conditional {
    /// The store, for writing `path`. The probe's result is cached, unless the probe itself failed.
    async fn writable(&self, path: &Path) -> Result<&dyn ObjectStore> {
        let known = &self.0.honours_conditions;
        if *known.get_or_try_init(|| self.probe(path)).await? {
            return Ok(&*self.0.store);
        }
        let cause = format!(
            "{} does not honour conditional puts, so two writers could overwrite each other's commits; \
             its tables can be read, but to write, keep the lake on a store that does",
            self.0.store
        );
        Err(Error::NotSupported {
            source: cause.into(),
        })
    }

    async fn probe(&self, beside: &Path) -> Result<bool> {
        // The credentials may cover little more than the table's folder. What a crash leaves
        // there is named like any temporary file, so vacuum deletes it.
        let mut folder = beside.parent().unwrap_or_default();
        if folder.filename().is_some_and(|name| name.starts_with('_')) {
            folder = folder.parent().unwrap_or_default();
        }
        let file = folder.join(format!(".draft-probe-{}", Uuid::new_v4()));
        let store = &self.0.store;
        let create = async || {
            store
                .put_opts(&file, "probe".into(), PutMode::Create.into())
                .await
        };
        let second = match create().await {
            // The client repeats a put whose answer was lost, and may meet its own file.
            Ok(_) | Err(Error::AlreadyExists { .. }) => create().await,
            failed => failed,
        };
        // A vacuum with no retention may have deleted the file in between.
        let second = match second {
            Ok(_) => create().await,
            refused => refused,
        };
        // A put that failed may have made the file too. One that stays harms no reader.
        let _ = store.delete(&file).await;
        match second {
            Err(Error::AlreadyExists { .. }) => Ok(true),
            Ok(_) | Err(Error::NotImplemented { .. } | Error::NotSupported { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

impl fmt::Debug for Conditional {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Conditional {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0.store, f)
    }
}

#[async_trait]
impl ObjectStore for Conditional {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        let store = self.writable(path).await?;
        for attempt in 0..ATTEMPTS {
            let put = store.put_opts(path, payload.clone(), options.clone()).await;
            // S3 answers 409 while another put is in flight, and that one may yet fail. It is
            // reported as `AlreadyExists`, which is a lost race only once the file is there.
            if !matches!(put, Err(Error::AlreadyExists { .. }))
                || !matches!(store.head(path).await, Err(Error::NotFound { .. }))
            {
                return put;
            }
            let pause = FIRST_PAUSE_MILLIS << attempt;
            tokio::time::sleep(Duration::from_millis(fastrand::u64(pause..2 * pause))).await;
        }
        Err(Error::Generic {
            store: "store",
            source: format!("other writers kept {path} busy on {ATTEMPTS} attempts; run again")
                .into(),
        })
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let store = self.writable(path).await?;
        store.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.0.store.get_opts(path, options).await
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.0.store.get_ranges(path, ranges).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.0.store.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.0.store.list(prefix)
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.0.store.list_with_offset(prefix, offset)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.store.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.writable(to).await?.copy_opts(from, to, options).await
    }
}
