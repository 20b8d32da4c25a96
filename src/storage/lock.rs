//! An advisory lock on a folder of the local disk. Taking it needs no free space.

use std::fs::File;

use object_store::local::LocalFileSystem;

use super::Location;

/// Held until it is dropped, or the process ends.
pub(crate) struct FolderLock {
    _folder: File,
}

impl Location {
    /// Waits until nobody holds this folder alone. `None` where folders cannot be locked.
    pub async fn lock_shared(&self) -> Option<FolderLock> {
        self.lock_by(File::lock_shared).await
    }

    /// Waits until nobody else holds this folder. `None` where folders cannot be locked.
    pub async fn lock(&self) -> Option<FolderLock> {
        self.lock_by(File::lock).await
    }

    async fn lock_by(&self, lock: fn(&File) -> std::io::Result<()>) -> Option<FolderLock> {
        if !self.is_on_disk() {
            return None;
        }
        let path = LocalFileSystem::new().path_to_filesystem(self.path());
        let taking = tokio::task::spawn_blocking(move || {
            let folder = File::open(path.ok()?).ok()?;
            lock(&folder).ok()?;
            Some(FolderLock { _folder: folder })
        });
        taking.await.ok()?
    }
}
