//! The source files that a run has read, and which of them a later run lacks. A file that was only
//! renamed, or whose path the query now spells differently, has not gone.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use futures::{FutureExt, StreamExt};
use itertools::Itertools;
use object_store::ObjectStoreExt;

use super::Catalog;
use super::input::{Input, InputVersion};
use crate::error::Result;
use crate::sources::short_hash;

const CONCURRENT_REQUESTS: usize = 16;
const NAMES_SHOWN: usize = 5;

/// Where each source file lies, by its key: the hash of its path as the query spells it. A path
/// holds no credentials, and starts at the project's folder if it lies within, since that may move.
pub(crate) type Paths = BTreeMap<String, String>;

/// Each source file's edition, by its key: a hash of its size, time and ETag.
pub(crate) type Editions = BTreeMap<String, String>;

/// The source files that one run has read.
#[derive(Debug, Clone, Default)]
pub(crate) struct SourceFiles {
    /// Empty in a high-water mark's record, and in those of earlier releases.
    pub paths: Paths,
    pub editions: Editions,
}

/// The key that a file has now.
pub(crate) struct Found {
    pub key: String,
    /// Whether it has another path too, which its rows may show.
    pub has_moved: bool,
}

/// Some source files that have gone. It displays as a list of their first few paths.
#[derive(Debug, Clone, Default)]
pub(crate) struct GoneFiles {
    pub paths: Vec<String>,
    /// How many more there are, whose paths were not recorded.
    pub unnamed: usize,
}

impl SourceFiles {
    pub fn of<'a>(inputs: impl IntoIterator<Item = &'a Input>, catalog: &Catalog) -> Result<Self> {
        let stamps = inputs.into_iter().flat_map(Input::stamps).collect_vec();
        let mut files = Self::default();
        if stamps.is_empty() {
            return Ok(files);
        }
        let base = base_folder(catalog)?;
        for file in stamps {
            let location = file.location.to_string();
            let path = location.strip_prefix(&base).unwrap_or(&location);
            files.paths.insert(file.path.clone(), path.to_owned());
            (files.editions).insert(file.path.clone(), file.edition.clone());
        }
        Ok(files)
    }

    /// From a record that has no paths.
    pub fn from_editions(editions: Editions) -> Self {
        let paths = Paths::new();
        Self { paths, editions }
    }

    /// From the paths and input versions in a table's state.
    pub fn recorded<'a>(paths: Paths, inputs: impl IntoIterator<Item = &'a InputVersion>) -> Self {
        let files = inputs.into_iter().filter_map(InputVersion::files).flatten();
        Self {
            paths,
            editions: (files.map(|(key, it)| (key.clone(), it.edition.clone()))).collect(),
        }
    }

    /// Without the files whose paths were left out on purpose.
    pub fn only_with_paths(mut self) -> Self {
        self.editions.retain(|key, _| self.paths.contains_key(key));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.keys().next().is_none()
    }

    fn keys(&self) -> impl Iterator<Item = &String> {
        self.paths.keys().merge(self.editions.keys()).dedup()
    }

    fn has(&self, key: &str) -> bool {
        self.paths.contains_key(key) || self.editions.contains_key(key)
    }

    /// Those of these files that are among the files of `now` under another key.
    pub fn respelt_in(&self, now: &Self, catalog: &Catalog) -> Result<HashMap<String, Found>> {
        let missing = self.keys().filter(|key| !now.has(key)).collect_vec();
        if missing.is_empty() {
            return Ok(HashMap::new());
        }
        let base = base_folder(catalog)?;
        // An older state has only the hash of some spelling.
        let mut by_spelling = HashMap::new();
        for (key, path) in &now.paths {
            let spellings = [path.clone(), format!("./{path}"), format!("{base}{path}")];
            by_spelling.extend(spellings.map(|it| (short_hash(&it), key)));
        }
        // A file keeps its size, time and ETag when it is renamed, or its folder is.
        let new = now.editions.iter().filter(|(key, _)| !self.has(key));
        let mut by_edition: HashMap<_, _> = new.map(|(key, edition)| (edition, key)).collect();
        let found = missing.into_iter().filter_map(|old| {
            let path = self.paths.get(old).map(|path| short_hash(path));
            let (key, has_moved) = match by_spelling.get(path.as_ref().unwrap_or(old)) {
                Some(key) => ((*key).clone(), false),
                None => (by_edition.remove(self.editions.get(old)?)?.clone(), true),
            };
            Some((old.clone(), Found { key, has_moved }))
        });
        Ok(found.collect())
    }

    /// The keys of those of these files that `now` lacks, however it spells them.
    pub fn missing_in(&self, now: &Self, catalog: &Catalog) -> Result<Vec<String>> {
        let respelt = self.respelt_in(now, catalog)?;
        let is_missing = |key: &&String| !now.has(key) && !respelt.contains_key(*key);
        Ok(self.keys().filter(is_missing).cloned().collect())
    }

    /// Those of the files `keys` that the store no longer has. The query may merely have stopped reading the others.
    pub async fn gone(&self, keys: &[String], catalog: &Catalog) -> GoneFiles {
        let paths = keys.iter().filter_map(|key| self.paths.get(key).cloned());
        let checks = paths.map(|path| {
            let location = catalog.locate(&path);
            let check = async move {
                let is_there = match location {
                    Ok(file) => file.store().head(file.path()).await.is_ok(),
                    Err(_) => false,
                };
                (!is_there).then_some(path)
            };
            check.boxed()
        });
        let checks = checks.collect_vec();
        let unnamed = keys.len() - checks.len();
        let checks = futures::stream::iter(checks).buffered(CONCURRENT_REQUESTS);
        let gone: Vec<_> = checks.collect().await;
        GoneFiles {
            paths: gone.into_iter().flatten().sorted().collect(),
            unnamed,
        }
    }
}

fn base_folder(catalog: &Catalog) -> Result<String> {
    let folder = catalog.locate(".")?.to_string();
    Ok(format!("{}/", folder.trim_end_matches('/')))
}

impl GoneFiles {
    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.unnamed == 0
    }
}

impl fmt::Display for GoneFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.paths.iter().take(NAMES_SHOWN).join(", ");
        match self.paths.len().saturating_sub(NAMES_SHOWN) + self.unnamed {
            _ if self.paths.is_empty() => f.write_str("their names were not recorded"),
            0 => f.write_str(&shown),
            more => write!(f, "{shown} and {more} more"),
        }
    }
}
