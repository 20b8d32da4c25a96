//! A file or folder on some store.

use std::fmt;
use std::path::{Component, Path as FsPath, PathBuf};
use std::sync::Arc;

use object_store::ObjectStore;
use object_store::path::Path;

use super::Meter;
use super::durable::DurableDisk;
use super::metered::Metered;
use crate::error::{Error, Result};

/// A store and a path in it. It displays as the path that users know.
#[derive(Debug, Clone)]
pub(crate) struct Location {
    store: Arc<dyn ObjectStore>,
    path: Path,
}

impl Location {
    pub fn new(store: Arc<dyn ObjectStore>, path: Path) -> Self {
        Self { store, path }
    }

    /// Reads a path or `file://` URL. A relative path starts at `base`; it need not exist.
    pub fn parse(text: &str, base: &FsPath) -> Result<Self> {
        let refuse = |cause: &dyn fmt::Display| Error::file(text, cause);
        let local = match text.split_once("://") {
            None => text,
            Some(("file", path)) => path,
            // The rest of a URL may hold credentials.
            Some((scheme, _)) => {
                return Err(Error::Config(format!(
                    "{scheme}:// locations are not supported yet; use a path on a local disk"
                )));
            }
        };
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
        })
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
        };
        Self {
            store: Arc::new(store),
            path: self.path.clone(),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", self.path)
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
        let lake = Location::parse("../my lake/50%/é", FsPath::new("/no/such")).unwrap();
        assert_eq!(
            lake.join("a b").unwrap().to_string(),
            "/no/my lake/50%/é/a b"
        );
        assert!(lake.join("../out").is_err());
    }
}
