//! What a staged change needs to take over files that other processes have written.

use itertools::Itertools;

use super::{NewFile, Staged};
use crate::error::Result;
use crate::storage::Location;
use crate::table::TableVersion;

impl NewFile {
    /// Its path in the table's folder.
    pub fn name(&self) -> &str {
        &self.add.path
    }

    pub fn size(&self) -> u64 {
        self.add.size as u64
    }
}

impl Staged {
    /// The table's folder.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// `files` as a table.
    pub fn preview_of(&self, files: &[NewFile]) -> Result<TableVersion> {
        self.version_of(files.iter().map(|file| file.add.clone()).collect())
    }

    /// Deletes files that were written but will not be added. One that stays goes with a vacuum.
    pub async fn delete(&self, names: Vec<String>) -> Result<()> {
        let files: Vec<_> = (names.iter().map(|name| self.location.join(name))).try_collect()?;
        self.delete_files(files).await;
        Ok(())
    }
}
