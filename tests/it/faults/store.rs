//! A store that fails at a chosen request.

use std::fmt;
use std::sync::Arc;

use accrete::async_trait;
use accrete::object_store::memory::InMemory;
use accrete::object_store::path::Path;
use accrete::object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload,
    ObjectMeta, ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
    UploadPart,
};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// One request fails, and has no effect.
    Refused,
    /// One request has its effect, and then reports a failure. A read breaks off.
    Unconfirmed,
    /// One write has its effect, and no request gets through after it: the process has died.
    Crash,
    /// From one write on, nothing more can be stored.
    Full,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Request {
    Read,
    Write,
    Delete,
}

#[derive(PartialEq)]
enum Fate {
    Succeeds,
    Fails,
    FailsAfterwards,
}

/// Counts requests, and decides how each goes.
#[derive(Debug)]
pub struct Plan {
    fault: Fault,
    /// The requests of the kind that the fault strikes, that pass before it does.
    left: Mutex<isize>,
    /// `begin PATH` and `end PATH` for each file that was stored.
    pub writes: Mutex<Vec<String>>,
}

impl Plan {
    pub fn has_struck(&self) -> bool {
        *self.left.lock() < 0
    }

    fn next(&self, request: Request) -> Fate {
        let mut left = self.left.lock();
        let counts = match self.fault {
            Fault::Refused | Fault::Unconfirmed => true,
            Fault::Crash => request != Request::Read || *left < 0,
            Fault::Full => request == Request::Write,
        };
        *left -= isize::from(counts);
        match (self.fault, *left) {
            _ if !counts => Fate::Succeeds,
            (Fault::Unconfirmed | Fault::Crash, -1) => Fate::FailsAfterwards,
            (Fault::Refused, -1) | (Fault::Crash | Fault::Full, ..0) => Fate::Fails,
            _ => Fate::Succeeds,
        }
    }

    async fn apply<T>(&self, kind: Request, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.next(kind) {
            Fate::Succeeds => work.await,
            Fate::Fails => Err(injected()),
            Fate::FailsAfterwards => work.await.and(Err(injected())),
        }
    }

    fn note(&self, what: &str, path: &Path) {
        self.writes.lock().push(format!("{what} {path}"));
    }
}

fn injected() -> Error {
    Error::Generic {
        store: "test",
        source: "an injected fault".into(),
    }
}

#[derive(Debug)]
pub struct Faulty {
    inner: Arc<InMemory>,
    pub plan: Arc<Plan>,
}

impl Faulty {
    pub fn new(inner: Arc<InMemory>, fault: Fault, after: usize) -> Self {
        let plan = Arc::new(Plan {
            fault,
            left: Mutex::new(after as isize),
            writes: Mutex::default(),
        });
        Self { inner, plan }
    }
}

impl fmt::Display for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a faulty store")
    }
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(&self, path: &Path, data: PutPayload, how: PutOptions) -> Result<PutResult> {
        self.plan.note("begin", path);
        // So that a caller that does not wait for the put is found out.
        tokio::task::yield_now().await;
        let put = self.inner.put_opts(path, data, how);
        let result = self.plan.apply(Request::Write, put).await;
        self.plan.note("end", path);
        result
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.plan.note("begin", path);
        let begin = self.inner.put_multipart_opts(path, options);
        Ok(Box::new(Upload {
            inner: self.plan.apply(Request::Write, begin).await?,
            plan: self.plan.clone(),
            path: path.clone(),
        }))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let (fate, is_head) = (self.plan.next(Request::Read), options.head);
        if fate == Fate::Fails || fate == Fate::FailsAfterwards && is_head {
            return Err(injected());
        }
        let mut found = self.inner.get_opts(path, options).await;
        if fate == Fate::FailsAfterwards {
            let found = found.as_mut().map_err(|_| injected())?;
            found.payload = GetResultPayload::Stream(stream::iter([Err(injected())]).boxed());
        }
        found
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let (inner, plan) = (self.inner.clone(), self.plan.clone());
        let delete = move |path: Result<Path>| {
            let (inner, plan) = (inner.clone(), plan.clone());
            async move {
                let mut deleted = inner.delete_stream(stream::iter([path]).boxed());
                let deleted = deleted.next().map(Option::unwrap);
                plan.apply(Request::Delete, deleted).await
            }
        };
        paths.then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let files = self.inner.list(prefix);
        let shown = match self.plan.next(Request::Read) {
            Fate::Succeeds => return files,
            Fate::Fails => 0,
            Fate::FailsAfterwards => 1,
        };
        let failure = stream::iter([Err(injected())]);
        files.take(shown).chain(failure).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let list = self.inner.list_with_delimiter(prefix);
        self.plan.apply(Request::Read, list).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let copy = self.inner.copy_opts(from, to, options);
        self.plan.apply(Request::Write, copy).await
    }
}

#[derive(Debug)]
struct Upload {
    inner: Box<dyn MultipartUpload>,
    plan: Arc<Plan>,
    path: Path,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (plan, part) = (self.plan.clone(), self.inner.put_part(data));
        Box::pin(async move { plan.apply(Request::Write, part).await })
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let result = self.plan.apply(Request::Write, self.inner.complete()).await;
        self.plan.note("end", &self.path);
        result
    }

    async fn abort(&mut self) -> Result<()> {
        self.plan.apply(Request::Delete, self.inner.abort()).await
    }
}
