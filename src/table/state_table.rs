//! State tables: the rows that a maintained view keeps beside its own, such as the sums of each group.
//!
//! They have no log. Their files lie together in one folder, and the table's [state](super::state) lists each
//! one's columns and files. So the commit that names the state commits them too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::state::StateFile;
use super::{COPIES, TableVersion};
use crate::delta::log::{Add, Metadata, ReplayedLog, read};
use crate::delta::protocol::Protocol;
use crate::error::Result;
use crate::storage::Location;

/// Their folder within the table's, with its closing slash.
pub(crate) const STATE_TABLES: &str = "_accrete/state/";

const UUID_LENGTH: usize = uuid::fmt::Hyphenated::LENGTH;

/// One version of a state table, as the state lists it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct StateTable {
    /// As Delta's `schemaString`.
    schema: String,
    files: Vec<Add>,
}

impl StateTable {
    pub fn of(version: &TableVersion) -> Self {
        Self {
            schema: version.metadata.schema_string.clone(),
            files: version.adds.clone(),
        }
    }
}

impl TableVersion {
    /// Opens one of this table's state tables, which takes no request.
    pub fn state_table(&self, listed: StateTable) -> Result<Self> {
        let replay = ReplayedLog {
            version: 0,
            protocol: Protocol::default(),
            metadata: Metadata {
                schema_string: listed.schema,
                ..Metadata::new(0)
            },
            files: listed.files,
        };
        let folder = self.location.join(STATE_TABLES)?;
        Ok(Self::new(folder, replay, &self.files().meter)?.with_key_indexes(None))
    }
}

/// The paths in `table` of the files that the state file `name` lists. A state that is missing or damaged lists none,
/// since no run can find them.
pub(super) async fn listed_files(table: &Location, name: String) -> Result<Vec<String>> {
    #[derive(Default, Deserialize)]
    struct Listing {
        tables: BTreeMap<String, StateTable>,
    }
    let Some((_, bytes)) = read(&table.join(&name)?).await? else {
        return Ok(Vec::new());
    };
    let text = StateFile::of_bytes(name, &bytes).text;
    let listing: Listing = serde_json::from_str(&text).unwrap_or_default();
    let files = listing.tables.values().flat_map(|it| &it.files);
    let paths = super::vacuum::paths(table, files.map(|it| (&it.path, &it.deletion_vector)))?;
    let copies = text.match_indices(COPIES).map(|(start, _)| start);
    let copies = copies.filter_map(|start| text.get(start..start + COPIES.len() + UUID_LENGTH));
    let paths = paths.iter().map(|it| STATE_TABLES.to_owned() + it);
    Ok(paths.chain(copies.map(str::to_owned)).collect())
}
