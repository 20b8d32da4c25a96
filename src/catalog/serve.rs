//! The lake as DataFusion catalogs, for a caller's own `SessionContext`.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::view::ViewTable;
use datafusion::catalog::{MemoryCatalogProvider, SchemaProvider, TableProvider};
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::relations::folders;
use super::{Catalog, Scope};
use crate::error::{Error, Result};

impl Catalog {
    /// Registers each database of the lake in `context`, in place of schemas of the same names.
    pub async fn serve(&self, state: Arc<SessionState>, context: &SessionContext) -> Result<()> {
        let mut names = Vec::new();
        for (schema, folder) in self.schema_folders().await? {
            let tables = folders(&folder).await?.into_iter();
            names.extend(tables.map(|(name, _)| (schema.clone(), name)));
        }
        let views = self.views().into_iter();
        names.extend(views.map(|view| {
            (
                (view.database().to_lowercase(), view.schema().to_lowercase()),
                view.name().to_lowercase(),
            )
        }));
        let mut schemas = names.into_iter().unique().into_group_map();
        schemas
            .entry((
                self.defaults.0.to_lowercase(),
                self.defaults.1.to_lowercase(),
            ))
            .or_default();
        for ((database, schema), tables) in schemas {
            let catalog = context
                .catalog(&database)
                .unwrap_or_else(|| Arc::new(MemoryCatalogProvider::new()));
            let served = LakeSchema {
                catalog: self.clone(),
                state: state.clone(),
                path: [database.clone(), schema.clone()],
                tables,
            };
            catalog.register_schema(&schema, Arc::new(served))?;
            context.register_catalog(database, catalog);
        }
        Ok(())
    }
}

/// Opens a table's latest version each time that a query names it.
struct LakeSchema {
    catalog: Catalog,
    state: Arc<SessionState>,
    path: [String; 2],
    /// The tables that existed when the schema was registered. Later ones are not listed, but can be read.
    tables: Vec<String>,
}

impl fmt::Debug for LakeSchema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.path.join("."))
    }
}

impl LakeSchema {
    fn open<'a>(
        &'a self,
        name: &'a str,
    ) -> BoxFuture<'a, datafusion::error::Result<Option<Arc<dyn TableProvider>>>> {
        Box::pin(async move {
            let mut state = self.state.as_ref().clone();
            state.mark_start_execution();
            let scope = Scope::new(self.catalog.clone(), Arc::new(state), Arc::default());
            let [database, schema] = self.path.clone();
            match scope.named(&[database, schema, name.to_owned()]).await {
                // Analyzed here, so that a view keeps its meaning in a session with other rules.
                Ok(plan) => Ok(Some(Arc::new(ViewTable::new(
                    crate::sql::json_as_text(scope.analyze(plan)?)?,
                    None,
                )) as _)),
                Err(Error::NotFound(_)) => Ok(None),
                Err(other) => Err(other.into()),
            }
        })
    }
}

#[async_trait]
impl SchemaProvider for LakeSchema {
    fn table_names(&self) -> Vec<String> {
        self.tables.clone()
    }

    fn table_exist(&self, name: &str) -> bool {
        self.tables.contains(&name.to_lowercase())
    }

    async fn table(&self, name: &str) -> datafusion::error::Result<Option<Arc<dyn TableProvider>>> {
        self.open(name).await
    }
}
