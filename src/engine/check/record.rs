//! What a check found last, kept in the lake. It is derived data: one that is missing, damaged or
//! stale costs a full check, so it is not synced, and a failure to read or write it is no error.

use std::collections::{BTreeMap, HashSet};

use chrono::{TimeDelta, Utc};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Check;
use crate::catalog::{Catalog, InputVersion, Scope};
use crate::delta::checksum::{Checksum, Integrity};
use crate::delta::log::read;
use crate::engine::Engine;
use crate::error::Result;
use crate::storage::{Location, dispensable};

/// In the folder of the default schema. No table can have this name.
const FOLDER: &str = ".accrete-tests";
/// A test may be missing only from one branch, or belong to another project that builds here.
const UNOWNED_DAYS: i64 = 7;

/// How many rows a query has.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Count {
    pub rows: u64,
    /// Whether it may have more.
    pub is_lower_bound: bool,
}

impl Count {
    pub fn exactly(rows: u64) -> Self {
        Self {
            rows,
            is_lower_bound: false,
        }
    }

    /// Whether it tells how many rows are left under `limit`.
    pub fn decides(self, limit: Option<u64>) -> bool {
        !self.is_lower_bound || limit.is_some_and(|limit| self.rows >= limit)
    }
}

/// What a query gives for certain versions of its inputs. That stays true whatever happens to the lake.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Finding {
    pub inputs: BTreeMap<String, InputVersion>,
    #[serde(flatten)]
    pub count: Count,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<RecordedSummary>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub totals: super::totals::Recorded,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct RecordedSummary {
    pub logic: String,
    /// How many rows it was computed from.
    pub rows: u64,
    /// The bits of each float, since JSON has no NaN and may round.
    pub bits: Vec<Option<u64>>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    logic: String,
    /// The latest first.
    findings: Vec<Finding>,
}

pub(super) struct Record {
    file: Location,
    exists: bool,
    stored: Stored,
}

impl Record {
    /// The record of `check`, with no findings unless they are of this `logic`.
    pub async fn load(scope: &Scope, check: &Check<'_>, logic: &str) -> Result<Self> {
        let name = format!("{}-{}.json", owner_hash(check.owner), check.part);
        let file = folder(scope.catalog())?
            .metered(scope.meter())
            .join(&name)?;
        let bytes = read(&file).await.ok().flatten().map(|(_, bytes)| bytes);
        let findings = (bytes.as_ref())
            .filter(|bytes| Checksum::OBJECT.verify(bytes) == Integrity::Valid)
            .and_then(|bytes| serde_json::from_slice::<Stored>(bytes).ok())
            .filter(|stored| stored.logic == logic);
        let stored = Stored {
            logic: logic.to_owned(),
            findings: findings.map(|it| it.findings).unwrap_or_default(),
        };
        Ok(Self {
            file,
            exists: bytes.is_some(),
            stored,
        })
    }

    pub fn findings(&self) -> &[Finding] {
        &self.stored.findings
    }

    /// Replaces the findings, unless they have this one. Tells whether that made a new file.
    pub async fn save(mut self, finding: Finding, fallback: Option<Finding>) -> bool {
        if self.stored.findings.contains(&finding) {
            return false;
        }
        self.stored.findings = [finding].into_iter().chain(fallback).collect();
        let Ok(text) = serde_json::to_string(&self.stored) else {
            return false;
        };
        let (store, text) = (self.file.store(), Checksum::OBJECT.add(&text));
        let put = store.put_opts(self.file.path(), text.into(), dispensable());
        put.await.is_ok() && !self.exists
    }
}

impl Engine {
    /// Deletes the old records of all checks but those of `owners`.
    pub(crate) async fn forget_checks_except(&self, owners: &[&str]) {
        let Ok(folder) = folder(&self.catalog) else {
            return;
        };
        let Ok(listing) = folder.children("").await else {
            return;
        };
        let owners: HashSet<_> = owners.iter().copied().map(owner_hash).collect();
        let until = Utc::now() - TimeDelta::days(UNOWNED_DAYS);
        let mut unowned = Vec::new();
        for file in listing.objects {
            let name = file.location.filename().and_then(|it| it.split_once('-'));
            if file.last_modified < until && name.is_none_or(|it| !owners.contains(it.0)) {
                unowned.push(Ok(file.location));
            }
        }
        let unowned = futures::stream::iter(unowned).boxed();
        folder.store().delete_stream(unowned).count().await;
    }
}

fn folder(catalog: &Catalog) -> Result<Location> {
    let (database, schema) = &catalog.defaults;
    (catalog.lake).join(&format!("{database}/{schema}/{FOLDER}").to_lowercase())
}

fn owner_hash(owner: &str) -> String {
    format!("{:016x}", xxh3_64(owner.as_bytes()))
}
