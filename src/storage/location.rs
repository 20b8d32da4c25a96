//! A file or folder on some store.

use std::fmt;
use std::path::{Component, Path as FsPath, PathBuf};
use std::sync::Arc;

use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ListResult, ObjectStore};
use tokio::sync::OnceCell;

use super::Meter;
use super::conditional::Conditional;
use super::durable::DurableDisk;
use super::metered::Metered;
use crate::error::{Error, Result};

/// A store other than the local disk.
pub(crate) struct Bucket {
    /// Empty for a caller's store that has no URL.
    pub url: String,
    pub store: Arc<dyn ObjectStore>,
    /// The same store, if it is a cloud's.
    cloud: Option<Arc<dyn PaginatedListStore>>,
    pub honours_conditions: OnceCell<bool>,
}

impl Bucket {
    pub fn new(
        url: String,
        store: Arc<dyn ObjectStore>,
        cloud: Option<Arc<dyn PaginatedListStore>>,
    ) -> Self {
        Self {
            url,
            store,
            cloud,
            honours_conditions: OnceCell::new(),
        }
    }
}

/// A store and a path in it. It displays as the path or URL that users know.
#[derive(Clone)]
pub(crate) struct Location {
    store: Arc<dyn ObjectStore>,
    path: Path,
    pub bucket: Option<Arc<Bucket>>,
}

impl Location {
    pub fn new(store: Arc<dyn ObjectStore>, path: Path) -> Self {
        Self::in_bucket(Arc::new(Bucket::new(String::new(), store, None)), path)
    }

    pub(super) fn in_bucket(bucket: Arc<Bucket>, path: Path) -> Self {
        Self {
            store: bucket.store.clone(),
            path,
            bucket: Some(bucket),
        }
    }

    /// Reads a path or `file://` URL. A relative path starts at `base`; it need not exist.
    pub fn on_disk(text: &str, base: &FsPath) -> Result<Self> {
        let refuse = |cause: &dyn fmt::Display| Error::file(text, cause);
        let local = text.split_once("://").map_or(text, |(_, path)| path);
        let joined = match (local.strip_prefix("~/"), std::env::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => base.join(local),
        };
        let absolute = std::path::absolute(joined).map_err(|cause| refuse(&cause))?;
        let path =
            Path::from_absolute_path(without_parents(&absolute)).map_err(|cause| refuse(&cause))?;
        Ok(Self {
            store: Arc::new(DurableDisk::default()),
            path,
            bucket: None,
        })
    }

    /// The same place, where writes are refused if the store ignores conditional puts.
    pub fn for_commits(mut self) -> Self {
        if let Some(bucket) = &self.bucket {
            self.store = Arc::new(Conditional(bucket.clone()));
        }
        self
    }

    /// Whether folders are real here, and not just the prefixes of files' names.
    pub fn is_on_disk(&self) -> bool {
        self.bucket.is_none()
    }

    /// Where this file or folder lies, if that is on the local disk.
    pub fn local_path(&self) -> Option<PathBuf> {
        // The store maps only the paths of files, so a folder's is that of a file in it.
        let inside = self.is_on_disk().then(|| self.path.clone().join("file"))?;
        let inside = LocalFileSystem::new().path_to_filesystem(&inside).ok()?;
        Some(inside.parent()?.to_owned())
    }

    pub fn store(&self) -> &Arc<dyn ObjectStore> {
        &self.store
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Another path on the same store.
    pub fn at(&self, path: Path) -> Self {
        Self {
            store: self.store.clone(),
            path,
            bucket: self.bucket.clone(),
        }
    }

    /// A path below this one, spelled exactly as given. One that could lead elsewhere is refused.
    pub fn join(&self, relative: &str) -> Result<Self> {
        let below = Path::parse(relative).map_err(|cause| Error::file(self, cause))?;
        Ok(self.at(self.path.parts().chain(below.parts()).collect()))
    }

    /// The same place, with its traffic counted on `meter`.
    pub fn metered(&self, meter: &Arc<Meter>) -> Self {
        let store = Metered {
            inner: self.store.clone(),
            meter: meter.clone(),
            coalesces: self.cloud().is_some(),
        };
        Self {
            store: Arc::new(store),
            ..self.clone()
        }
    }

    /// What lies directly in this folder. A cloud's store leaves out the names that do not begin with `start`.
    pub async fn children(&self, start: &str) -> object_store::Result<ListResult> {
        let Some(cloud) = self.cloud().filter(|_| !start.is_empty()) else {
            return self.store.list_with_delimiter(Some(&self.path)).await;
        };
        let prefix = format!("{}/{start}", self.path);
        let prefix = Some(prefix.trim_start_matches('/'));
        let mut options = PaginatedListOptions {
            delimiter: Some("/".into()),
            ..PaginatedListOptions::default()
        };
        let mut all = cloud.list_paginated(prefix, options.clone()).await?;
        while let Some(token) = all.page_token.filter(|token| !token.is_empty()) {
            options.page_token = Some(token);
            let next = cloud.list_paginated(prefix, options.clone()).await?;
            all.result.objects.extend(next.result.objects);
            (all.result.common_prefixes).extend(next.result.common_prefixes);
            all.page_token = next.page_token;
        }
        Ok(all.result)
    }

    fn cloud(&self) -> Option<&dyn PaginatedListStore> {
        self.bucket.as_ref()?.cloud.as_deref()
    }
}

/// Not the store's own, which may print its credentials.
impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = self.bucket.as_ref().map_or("", |bucket| &bucket.url);
        write!(f, "{url}/{}", self.path)
    }
}

/// Resolves `..` as the system would, through links, since a store's paths cannot hold it.
fn without_parents(path: &FsPath) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            resolved = resolved.canonicalize().unwrap_or(resolved);
            resolved.pop();
        } else {
            resolved.push(part);
        }
    }
    resolved
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_keep_their_spelling_and_stay_below_their_folder() {
        let lake = Location::on_disk("../my lake/50%/é", FsPath::new("/no/such")).unwrap();
        assert_eq!(
            lake.join("a b").unwrap().to_string(),
            "/no/my lake/50%/é/a b"
        );
        assert!(lake.join("../out").is_err());
    }
}
