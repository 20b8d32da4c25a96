//! Which schemas, tables and views there are.

use std::collections::{BTreeSet, HashSet};

use futures::future::{BoxFuture, try_join_all};
use itertools::Itertools;
use object_store::ObjectStoreExt;
use xxhash_rust::xxh3::xxh3_64;

use super::{Catalog, Definition, Scope, TableName};
use crate::error::Result;
use crate::storage::Location;

/// Marks a schema made by `create schema`, so that it is listed while empty. Other schemas exist by having tables.
const SCHEMA_FILE: &str = ".accrete-schema";

/// Whether a name is a table or a view.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum RelationKind {
    /// Stored rows.
    Table,
    /// A query, planned when it is read.
    View,
}

impl Catalog {
    /// The views that the [`Definitions`](super::Definitions) declare.
    pub(super) fn views(&self) -> Vec<TableName> {
        self.definitions.iter().flat_map(|it| it.names()).collect()
    }

    /// The database and name of each schema's folder.
    pub(super) async fn schema_folders(&self) -> Result<Vec<((String, String), Location)>> {
        let mut schemas = Vec::new();
        for (database, folder) in folders(&self.lake).await? {
            let inside = folders(&folder).await?.into_iter();
            schemas.extend(inside.map(|(schema, folder)| ((database.clone(), schema), folder)));
        }
        Ok(schemas)
    }

    /// A name for each folder that may hold a table.
    pub async fn table_folders(&self) -> Result<Vec<TableName>> {
        let mut tables = Vec::new();
        for ((database, schema), folder) in self.schema_folders().await? {
            let (database, schema) = (self.spelled(&database), self.spelled(&schema));
            let names = folders(&folder).await?.into_iter();
            tables.extend(names.flat_map(|it| TableName::new(&database, &schema, &it.0)));
        }
        tables.sort_by_key(TableName::folder);
        Ok(tables)
    }

    /// The table that `parts` names. `None` for a view or source that the project defines.
    pub fn table(&self, parts: &[String]) -> Result<Option<TableName>> {
        let definition = self.definitions.as_ref().map(|it| it.lookup(parts));
        match definition.transpose()?.flatten() {
            Some(Definition::Query { .. }) => Ok(None),
            Some(Definition::Table(table)) => Ok(Some(table)),
            None => self.complete(parts).map(Some),
        }
    }

    /// Like [`Self::table`], but gives a view's or source's full name instead of `None`.
    pub fn table_or_view(&self, parts: &[String]) -> Result<TableName> {
        let (plain, views) = (self.complete(parts)?, self.views());
        let is_named = |view: &&TableName| {
            let mut pairs = view.parts().iter().rev().zip(parts.iter().rev());
            pairs.all(|(a, b)| a.to_lowercase() == b.to_lowercase())
        };
        let view = views.iter().filter(is_named).exactly_one().ok().cloned();
        Ok(self.table(parts)?.or(view).unwrap_or(plain))
    }

    /// Records that the schema of `table` exists, or that it no longer does.
    pub async fn record_schema(&self, table: &TableName, exists: bool) -> Result<()> {
        mark(&self.beside(table, SCHEMA_FILE)?, exists).await
    }

    /// Records that `table` may have a unique index of this name.
    pub async fn record_index(&self, table: &TableName, index: &str) -> Result<()> {
        mark(&self.beside(table, &index_file(index))?, true).await
    }

    /// Whether any table in the schema of `table` ever had an index of this name. If not, no table need be opened.
    pub async fn knows_index(&self, table: &TableName, index: &str) -> Result<bool> {
        is_file(&self.beside(table, &index_file(index))?).await
    }

    /// A file in the folder of the schema of `table`.
    fn beside(&self, table: &TableName, name: &str) -> Result<Location> {
        let file = format!("{}/{}/{name}", table.database(), table.schema());
        self.lake.join(&file.to_lowercase())
    }

    /// Restores the case of a folder name, if it is the default database or schema.
    fn spelled(&self, folder: &str) -> String {
        let mut defaults = [&self.defaults.0, &self.defaults.1].into_iter();
        let found = defaults.find(|name| name.to_lowercase() == folder);
        found.map_or(folder, String::as_str).to_owned()
    }
}

impl Scope {
    /// `None` if there is no such table or view.
    pub async fn kind(&self, name: &TableName) -> Result<Option<RelationKind>> {
        match self.catalog().views().contains(name) {
            true => Ok(Some(RelationKind::View)),
            false => self.stored_kind(name).await,
        }
    }

    async fn stored_kind(&self, name: &TableName) -> Result<Option<RelationKind>> {
        let version = self.version(name).await?.filter(|it| it.is_readable());
        Ok(version.map(|version| match version.is_view() {
            true => RelationKind::View,
            false => RelationKind::Table,
        }))
    }

    /// Every name that may be a table or view, in order. No table is opened.
    pub fn candidates(&self) -> BoxFuture<'_, Result<Vec<TableName>>> {
        Box::pin(async move {
            let catalog = self.catalog();
            let mut stored = self.pinned_names();
            stored.extend(catalog.table_folders().await?);
            let mut names: HashSet<_> = catalog.views().into_iter().collect();
            for name in stored {
                // Folder names are in lower case, so take the spelling from the definition.
                if !names.contains(&name) {
                    names.extend(catalog.table(name.parts()).ok().flatten());
                }
            }
            Ok(names.into_iter().sorted_by_key(TableName::folder).collect())
        })
    }

    /// Those of `names` that exist.
    pub fn existing(
        &self,
        names: Vec<TableName>,
    ) -> BoxFuture<'_, Result<Vec<(TableName, RelationKind)>>> {
        Box::pin(async move {
            let views: &HashSet<_> = &self.catalog().views().into_iter().collect();
            let mut found = Vec::new();
            for names in names.chunks(32) {
                let kinds = names.iter().map(|name| async move {
                    match views.contains(name) {
                        true => Ok(Some(RelationKind::View)),
                        false => self.stored_kind(name).await,
                    }
                });
                let kinds = try_join_all(kinds.collect_vec()).await?;
                let pairs = names.iter().cloned().zip(kinds);
                found.extend(pairs.filter_map(|(name, kind)| Some((name, kind?))));
            }
            Ok(found)
        })
    }

    /// The tables and views of a database, or of one of its schemas.
    pub async fn relations(
        &self,
        database: &str,
        schema: Option<&str>,
    ) -> Result<Vec<(TableName, RelationKind)>> {
        let same = |a: &str, b: &str| a.to_lowercase() == b.to_lowercase();
        let mut names = self.candidates().await?;
        names.retain(|name| {
            same(name.database(), database) && schema.is_none_or(|it| same(name.schema(), it))
        });
        self.existing(names).await
    }

    /// The database and name of each schema: the default one, those that were created, and those with a table or view.
    pub fn schemas(&self) -> BoxFuture<'_, Result<BTreeSet<(String, String)>>> {
        Box::pin(async move {
            let catalog = self.catalog();
            let mut schemas = vec![catalog.defaults.clone()];
            for (name, _) in self.existing(self.candidates().await?).await? {
                schemas.push((name.database().to_owned(), name.schema().to_owned()));
            }
            for ((database, schema), folder) in catalog.schema_folders().await? {
                if is_file(&folder.join(SCHEMA_FILE)?).await? {
                    schemas.push((catalog.spelled(&database), schema));
                }
            }
            let schemas = schemas.into_iter();
            Ok(schemas
                .unique_by(|it| (it.0.to_lowercase(), it.1.to_lowercase()))
                .collect())
        })
    }
}

async fn is_file(file: &Location) -> Result<bool> {
    match file.store().head(file.path()).await {
        Err(object_store::Error::NotFound { .. }) => Ok(false),
        found => Ok(found.map(|_| true)?),
    }
}

pub(super) async fn folders(parent: &Location) -> Result<Vec<(String, Location)>> {
    let listing = parent
        .store()
        .list_with_delimiter(Some(parent.path()))
        .await?;
    let named = listing
        .common_prefixes
        .into_iter()
        .filter_map(|path| Some((path.filename()?.to_owned(), parent.at(path.clone()))));
    Ok(named.collect())
}

/// Puts or deletes an empty file.
async fn mark(file: &Location, exists: bool) -> Result<()> {
    match (is_file(file).await?, exists) {
        (false, true) => drop(file.store().put(file.path(), "".into()).await?),
        (true, false) => file.store().delete(file.path()).await?,
        _ => {}
    }
    Ok(())
}

fn index_file(index: &str) -> String {
    let hash = xxh3_64(index.to_lowercase().as_bytes());
    format!(".accrete-index-{hash:016x}")
}
