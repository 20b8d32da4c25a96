//! The SQL macros of the default database. They are kept in the lake, since views call them.

use std::sync::Arc;

use object_store::ObjectStoreExt;
use tokio::sync::Mutex;

use super::Catalog;
use crate::error::{Error, Result};
use crate::sql::statement::{Macro, Macros};
use crate::storage::Location;

/// `None` until the file has been read.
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
            match definition {
                Some(definition) => macros.insert(name.to_owned(), definition.clone()),
                None => macros.remove(name),
            };
            let text = serde_json::to_vec_pretty(&macros).map_err(Error::external)?;
            let file = self.macro_file()?;
            file.store().put(file.path(), text.into()).await?;
        }
        *known = Some(Arc::new(macros));
        Ok(())
    }

    async fn read_macros(&self) -> Result<Macros> {
        let file = self.macro_file()?;
        let bytes = match file.store().get(file.path()).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(Macros::new()),
            found => found?.bytes().await?,
        };
        serde_json::from_slice(&bytes).map_err(|_| {
            let cause = "the record of SQL macros is damaged; delete it and create them again";
            Error::file(&file, cause)
        })
    }

    fn macro_file(&self) -> Result<Location> {
        let database = self.defaults.0.to_lowercase();
        self.lake.join(&format!("{database}/_macros.json"))
    }
}
