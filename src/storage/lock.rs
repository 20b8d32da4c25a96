//! An advisory lock on a folder of the local disk. Taking it needs no free space.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};

use super::Location;

/// Held until it is dropped, or the process ends.
pub(crate) struct FolderLock {
    _folder: File,
}

impl Location {
    /// Waits for a shared lock on this folder. `None` where folders cannot be locked.
    pub async fn lock_shared(&self) -> Option<FolderLock> {
        self.lock_by(File::lock_shared).await
    }

    /// Waits for an exclusive lock on this folder. `None` where folders cannot be locked.
    pub async fn lock(&self) -> Option<FolderLock> {
        self.lock_by(File::lock).await
    }

    /// Like [`lock`](Self::lock), but does not wait.
    pub fn try_lock(&self) -> Result<FolderLock, TryLockError> {
        let path = (self.local_path()).ok_or(io::Error::from(ErrorKind::Unsupported));
        let folder = path.and_then(File::open).map_err(TryLockError::Error)?;
        folder.try_lock()?;
        Ok(FolderLock { _folder: folder })
    }

    async fn lock_by(&self, lock: fn(&File) -> io::Result<()>) -> Option<FolderLock> {
        let path = self.local_path()?;
        let taking = tokio::task::spawn_blocking(move || {
            let folder = File::open(path).ok()?;
            lock(&folder).ok()?;
            Some(FolderLock { _folder: folder })
        });
        taking.await.ok()?
    }
}
