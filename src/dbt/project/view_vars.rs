//! The `--vars` that each view was built with.
//!
//! dbt stores a view's SQL with the values filled in. We render a view when it is read, so the lake stores the values
//! for later commands that do not pass them.

use std::collections::HashMap;

use object_store::ObjectStoreExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::node::NodeId;
use super::{Manifest, Materialization};
use crate::dbt::template::{Map, Probe, Variable, secret, wait};
use crate::error::{Error, Result};
use crate::storage::Location;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct SavedVars {
    vars: Map,
    /// The names of the vars that look like secrets, whose values are not saved.
    secret_vars: Vec<String>,
}

/// A cache of the saved vars, for one command.
#[derive(Default)]
pub(crate) struct ViewVars(Mutex<HashMap<NodeId, SavedVars>>);

impl ViewVars {
    pub(crate) fn forget(&self) {
        self.0.lock().clear();
    }
}

impl Manifest {
    /// If `id` is a view, its saved vars that this command does not override.
    pub(super) fn kept_vars(&self, id: NodeId) -> Result<Map> {
        let (kept, given) = (self.kept(id)?, &self.options.vars);
        if let Some(name) = kept.secret_vars.iter().find(|it| !given.contains_key(*it)) {
            let cause = format!(
                "the view was built with the var `{name}`, which looks like a secret and was not saved; \
                 pass it again with --vars, or build the view without it"
            );
            return Err(Error::file(&self.graph.nodes[id].path, cause));
        }
        let vars = kept.vars.into_iter();
        Ok(vars.filter(|(name, _)| !given.contains_key(name)).collect())
    }

    /// Saves those of this command's `--vars` that the view's template read, as `probe` recorded.
    pub(crate) async fn keep_vars(&self, id: NodeId, probe: &Probe) -> Result<()> {
        let mut kept = SavedVars::default();
        for (name, value) in &self.options.vars {
            match probe.read.lock().contains_key(&Variable::Var(name.clone())) {
                true if secret::is_var(name, value) => kept.secret_vars.push(name.clone()),
                true => _ = kept.vars.insert(name.clone(), value.clone()),
                false => {}
            }
        }
        let is_known = self.kept(id).is_ok_and(|before| before == kept);
        if let Some(file) = self.file_of_vars(id)?.filter(|_| !is_known) {
            let bytes = serde_json::to_vec(&kept).map_err(Error::internal)?;
            let saved = file.store().put(file.path(), bytes.into()).await;
            saved.map_err(|cause| Error::file(&file, cause))?;
            self.view_vars.0.lock().insert(id, kept);
        }
        Ok(())
    }

    fn kept(&self, id: NodeId) -> Result<SavedVars> {
        if let Some(kept) = self.view_vars.0.lock().get(&id) {
            return Ok(kept.clone());
        }
        let kept = match self.file_of_vars(id)? {
            Some(file) => wait(async || read(&file).await)?,
            None => SavedVars::default(),
        };
        Ok(self.view_vars.0.lock().entry(id).or_insert(kept).clone())
    }

    /// `None` unless `id` is a view whose template may read a var.
    fn file_of_vars(&self, id: NodeId) -> Result<Option<Location>> {
        let node = &self.graph.nodes[id];
        let view = node.model().filter(|model| {
            matches!(model.materialization, Ok(Materialization::View))
                && (self.templates).uses("var", &node.code, self.scope_of(&node.package))
        });
        let Some(table) = view.map(|it| &it.table) else {
            return Ok(None);
        };
        let [database, schema, name] =
            [table.database(), table.schema(), table.name()].map(str::to_lowercase);
        let hash = xxh3_128(name.as_bytes());
        let lake = self.target.stores.lake(&self.target.lake, &self.root)?;
        let file = lake.join(&format!("{database}/{schema}/.accrete-vars-{hash:032x}"))?;
        Ok(Some(file))
    }
}

async fn read(file: &Location) -> Result<SavedVars> {
    let found = match file.store().get(file.path()).await {
        Err(object_store::Error::NotFound { .. }) => return Ok(SavedVars::default()),
        found => found.map_err(|cause| Error::file(file, cause))?,
    };
    serde_json::from_slice(&found.bytes().await?).map_err(|_| {
        Error::file(
            file,
            "the record of a view's vars is damaged; build the view again",
        )
    })
}
