//! SQL macros (`create macro`) of the default database. They are stored in the lake, since views call them.
//!
//! Each has its own file, so that concurrent writers of different macros do not conflict.

use std::sync::Arc;

use futures::future::try_join_all;
use object_store::ObjectStoreExt;
use tokio::sync::Mutex;
use xxhash_rust::xxh3::xxh3_128;

use super::Catalog;
use crate::error::{Error, Result};
use crate::sql::statement::{Macro, Macros};
use crate::storage::Location;

/// `None` until the folder has been read.
pub(crate) type KnownMacros = Arc<Mutex<Option<Arc<Macros>>>>;

impl Catalog {
    pub async fn macros(&self) -> Result<Arc<Macros>> {
        let mut known = self.macros.lock().await;
        match &*known {
            Some(macros) => Ok(macros.clone()),
            None => Ok(known.insert(Arc::new(self.read_macros().await?)).clone()),
        }
    }

    /// Defines the macro `name`, or with `None` drops it.
    pub async fn set_macro(&self, name: &str, definition: Option<&Macro>) -> Result<()> {
        let mut known = self.macros.lock().await;
        let mut macros = self.read_macros().await?;
        if macros.get(name) != definition {
            let file = format!("{:032x}.json", xxh3_128(name.as_bytes()));
            let file = self.macro_folder()?.join(&file)?;
            if let Some(definition) = definition {
                let text = serde_json::to_vec(&(name, definition)).map_err(Error::internal)?;
                file.store().put(file.path(), text.into()).await?;
                macros.insert(name.to_owned(), definition.clone());
            } else {
                file.store().delete(file.path()).await?;
                macros.remove(name);
            }
        }
        *known = Some(Arc::new(macros));
        Ok(())
    }

    async fn read_macros(&self) -> Result<Macros> {
        let folder = self.macro_folder()?;
        let listing = folder.store().list_with_delimiter(Some(folder.path()));
        let mut reads = Vec::new();
        for file in listing.await?.objects {
            if file.location.extension() == Some("json") {
                reads.push(read_macro(folder.at(file.location)));
            }
        }
        Ok(try_join_all(reads).await?.into_iter().flatten().collect())
    }

    fn macro_folder(&self) -> Result<Location> {
        let database = self.defaults.0.to_lowercase();
        self.lake.join(&format!("{database}/_macros"))
    }
}

/// `None` if the macro was dropped after the listing.
async fn read_macro(file: Location) -> Result<Option<(String, Macro)>> {
    let bytes = match file.store().get(file.path()).await {
        Err(object_store::Error::NotFound { .. }) => return Ok(None),
        found => found?.bytes().await?,
    };
    serde_json::from_slice(&bytes).map_err(|_| {
        let cause = "the record of this SQL macro is damaged; delete it and create the macro again";
        Error::file(&file, cause)
    })
}
