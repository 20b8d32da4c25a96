//! Keeps one target from overwriting another's tables.
//!
//! dbt tells `dev/shop.duckdb` from `prod/shop.duckdb`, and one host from another. A lake has only
//! `<database>/<schema>` folders, so such targets would collide. Two checks prevent that. First, the profile's targets
//! are compared before a run. Second, each schema's folder has a claim file that names its warehouse. That covers what
//! the profile does not show, such as `--lake` and variables that are set only in production.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use object_store::{ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};

use super::naming::{Named, Naming};
use super::node::NodeId;
use super::profile::{Target, warehouse_of_file};
use super::{Manifest, ProjectOptions};
use crate::TableName;
use crate::error::{Error, Result};

const CLAIM_FILE: &str = ".accrete-target";

/// A schema's folder in the lake.
type SchemaFolder = (String, String);

fn folder(table: &TableName) -> SchemaFolder {
    (
        table.database().to_lowercase(),
        table.schema().to_lowercase(),
    )
}

#[derive(Serialize, Deserialize)]
struct Claim {
    target: String,
    /// A hash, since hosts and accounts may be secret.
    warehouse: String,
}

fn to_hex(warehouse: u64) -> String {
    format!("{warehouse:016x}")
}

/// Whether the folder `lake` has a schema that `target` has written, or may have written.
pub(super) fn holds_tables_of(target: &Target, lake: &Path) -> bool {
    let within = |folder: &Path| -> Vec<PathBuf> {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).collect()
    };
    within(lake).iter().any(|database| {
        let is_its_database = database.ends_with(target.database.to_lowercase());
        within(database).iter().any(|schema| {
            let claim = std::fs::read(schema.join(CLAIM_FILE)).ok();
            match claim.and_then(|bytes| serde_json::from_slice::<Claim>(&bytes).ok()) {
                // Match by name too: if the target's `path` has changed, refuse the run rather than start an empty
                // lake.
                Some(claim) => {
                    Some(claim.warehouse) == target.warehouse.map(to_hex)
                        || is_its_database && claim.target == target.name
                }
                None => {
                    is_its_database
                        && within(schema)
                            .iter()
                            .any(|it| it.join("_delta_log").is_dir())
                }
            }
        })
    })
}

impl Manifest {
    /// Refuses to go on if building `nodes` could touch the tables of another target.
    pub(crate) async fn guard(&self, nodes: &[NodeId]) -> Result<()> {
        let Some(warehouse) = self.target.warehouse else {
            return Ok(());
        };
        let tables = nodes.iter().filter_map(|id| self.graph.nodes[*id].table());
        let folders: BTreeSet<SchemaFolder> = tables.map(folder).collect();
        for other in &self.other_targets {
            if other.warehouse != Some(warehouse)
                && same_place(&other.lake, &self.target.lake)
                && let Some((database, schema)) = self.shared_folder(other, &folders)
            {
                return Err(Error::file(
                    &self.profiles_file,
                    format!(
                        "the targets `{}` and `{}` name different warehouses, but both would write to {database}/{schema} in {}; \
                         give each target a folder of its own with `lake:`",
                        self.target.name, other.name, self.target.lake
                    ),
                ));
            }
        }
        let names = self.names_of_warehouse(warehouse);
        for folder in &folders {
            self.claim(folder, &names).await?;
        }
        Ok(())
    }

    /// The hashes that identify this target's `warehouse` in a claim. New claims use the first.
    fn names_of_warehouse(&self, warehouse: u64) -> Vec<String> {
        let mut names = vec![warehouse];
        // Identify a database file next to the lake by its name alone. Then all projects that use it agree, and the
        // file and the lake can be moved together.
        if let Some((folder, name)) = self.target.file_beside_lake() {
            let position = usize::from(folder == self.root);
            names.insert(
                position,
                warehouse_of_file(format!("beside the lake: {name}")),
            );
            if folder.join("dbt_project.yml").is_file() {
                names.push(warehouse_of_file(name));
            }
        }
        names.into_iter().map(to_hex).collect()
    }

    /// A folder in `ours` that the target `other` would also write to.
    fn shared_folder(&self, other: &Target, ours: &BTreeSet<SchemaFolder>) -> Option<SchemaFolder> {
        let suspect = self.folders_of(other).intersection(ours).next()?.clone();
        // Our configs were rendered for this target, so `target_schema=target.schema` only looks shared. Load the
        // project for the other target to be sure. That fails if its variables are not set.
        let options = ProjectOptions {
            target: Some(other.name.clone()),
            ..self.options.clone()
        };
        let Ok(theirs) = Self::load(&options) else {
            return Some(suspect);
        };
        let tables = theirs.graph.nodes.iter().filter_map(|node| node.table());
        tables.map(folder).find(|folder| ours.contains(folder))
    }

    /// The folders that the project's tables would have under `other`, with our configs.
    fn folders_of(&self, other: &Target) -> BTreeSet<SchemaFolder> {
        let naming = Naming {
            templates: &self.templates,
            scope: &(self.scope_of(&self.name).clone()).with_global("target", &other.context()),
            target: other,
        };
        (self.graph.nodes.iter())
            .filter(|node| node.table().is_some())
            .filter_map(|node| {
                let named = Named {
                    resource_type: node.resource.name(),
                    name: &node.name,
                    fqn: &node.fqn,
                    path: &node.path,
                    config: &node.config,
                    version: node.version().map(|version| version.this.as_str()),
                };
                naming.table(&named).ok()
            })
            .map(|table| folder(&table))
            .collect()
    }

    async fn claim(&self, (database, schema): &SchemaFolder, names: &[String]) -> Result<()> {
        let ours = Claim {
            target: self.target.name.clone(),
            warehouse: names.first().cloned().unwrap_or_default(),
        };
        let lake = self.target.stores.lake(&self.target.lake, &self.root)?;
        let file = lake.join(&format!("{database}/{schema}/{CLAIM_FILE}"))?;
        let (store, path) = (file.store(), file.path());
        let found = match store.get(path).await {
            Err(object_store::Error::NotFound { .. }) => {
                let bytes = serde_json::to_vec(&ours).map_err(Error::internal)?;
                match store
                    .put_opts(path, bytes.into(), PutMode::Create.into())
                    .await
                {
                    Err(object_store::Error::AlreadyExists { .. }) => store.get(path).await?,
                    created => return created.map(drop).map_err(|error| Error::file(&file, error)),
                }
            }
            found => found.map_err(|error| Error::file(&file, error))?,
        };
        let theirs: Claim = serde_json::from_slice(&found.bytes().await?).map_err(|_| {
            Error::file(&file, "the record of which target owns this folder is damaged; delete it, and the next run takes the folder")
        })?;
        if names.contains(&theirs.warehouse) {
            return Ok(());
        }
        Err(Error::Config(format!(
            "{database}/{schema} in {} holds the tables of a target `{}` whose path, host or account differs from that of this run's `{}`; \
             give each target a folder of its own with `lake:` in {}. If the same warehouse has only moved, delete {file}",
            self.target.lake, theirs.target, ours.target, self.profiles_file
        )))
    }
}

/// Follows links where the folders exist.
fn same_place(a: &str, b: &str) -> bool {
    let real = |lake: &str| std::fs::canonicalize(lake).ok();
    a == b || real(a).is_some_and(|a| Some(a) == real(b))
}
