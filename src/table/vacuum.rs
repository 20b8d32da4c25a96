//! Vacuum: deletes the files that no retained version needs.
//!
//! A running writer's files are in no version yet, and may be of any age. So a vacuum lists the folder, commits an
//! empty version, and only then deletes. A writer of any listed file started before that commit, and so conflicts with
//! it. It then retries, unless all its files are too new to be deleted. The same holds for a restore.
//!
//! On a full disk that commit fails. The vacuum then deletes first, under a lock on the folder. Writers commit under
//! the same lock, after checking that their files still exist.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use chrono::{DateTime, TimeDelta, Utc};
use deltalake_core::kernel::DeletionVectorDescriptor;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use object_store::ObjectMeta;
use regex::Regex;

use super::state_table::listed_files;
use super::{COPIES, Commit, STATE_TABLES, Staged, TableVersion};
use crate::delta::deletion_vector::{is_our_vector_file, vector_file};
use crate::delta::log::{
    CommitMetadata, FilePath, Log, LogEntry, VacuumMarker, checkpoint_name, checksum_name,
};
use crate::error::{Error, Result, Warning};
use crate::figures::Figures;
use crate::storage::{Location, Meter};

/// Matches the files that we write, except deletion vectors. Other files are deleted only if the log removed them.
static OUR_FILES: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let id = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
    let names = [
        format!(r"part-[0-9]+-[0-9]+-{id}\.parquet"),
        format!(r"_accrete/state-{id}\.json"),
        format!(r"_accrete/retired-{id}\.parquet"),
        format!(r"{COPIES}{id}"),
        format!(r"_accrete/scratch/{id}.*"),
        r"_accrete/keys/.+\.idx".to_owned(),
        r"(.+/)?\.draft-[^/]+".to_owned(),
    ];
    Regex::new(&format!("^({})$", names.join("|"))).ok()
});

const CONCURRENT_READS: usize = 16;

/// Options for [`Engine::vacuum`](crate::Engine::vacuum).
#[derive(Debug, Clone, Copy, Default)]
pub struct VacuumOptions {
    /// The retention period. Every version that was current within it stays readable, and no newer file is deleted. A
    /// query that runs for longer may fail. By default seven days, or the table's `delta.deletedFileRetentionDuration`
    /// if that is longer.
    pub retain: Option<Duration>,
    /// Report what would be deleted, and delete nothing.
    pub dry_run: bool,
}

/// What a vacuum deleted, or what a dry run would delete.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Vacuumed {
    /// The files' paths in the table's folder, sorted.
    pub files: Vec<String>,
    /// Their total size.
    pub bytes: u64,
    /// The oldest version that is sure to be readable.
    pub oldest_version: u64,
    /// Problems that did not stop the vacuum.
    pub warnings: Vec<Warning>,
}

/// One vacuum of one table. It keeps the listing and the log entries between attempts.
pub(crate) struct Vacuum {
    location: Location,
    meter: Arc<Meter>,
    started: Instant,
    until: DateTime<Utc>,
    dry_run: bool,
    /// The files older than the retention period, by their path in the folder.
    old: BTreeMap<String, ObjectMeta>,
    commits: Vec<CommitSummary>,
    /// On a full disk: the files deleted before the commit, and the oldest version that is left.
    deleted: Option<(Vec<String>, u64)>,
}

struct CommitSummary {
    version: u64,
    time: DateTime<Utc>,
    vacuum: Option<VacuumMarker>,
    /// The data, vector and state files that it adds or names.
    added: Vec<String>,
    removed: Vec<String>,
    is_ours: bool,
    state: Option<String>,
}

impl Vacuum {
    pub async fn new(table: &Location, options: VacuumOptions) -> Result<Self> {
        let retain = match options.retain {
            Some(retain) => retain,
            None => default_retention(table).await?,
        };
        let retain = TimeDelta::from_std(retain).unwrap_or(TimeDelta::MAX);
        let until = Utc::now().checked_sub_signed(retain).unwrap_or_default();
        let (started, mut old) = (Instant::now(), BTreeMap::new());
        let mut files = table.store().list(Some(table.path()));
        let unlisted = |cause| Error::file(table, format!("cannot list the folder: {cause}"));
        while let Some(file) = files.try_next().await.map_err(unlisted)? {
            let below = file.location.prefix_match(table.path());
            let name = below.map(|parts| parts.map(|it| it.as_ref().to_owned()).join("/"));
            if let Some(name) = name.filter(|_| file.last_modified <= until) {
                old.insert(name, file);
            }
        }
        Ok(Self {
            location: table.clone(),
            meter: Arc::default(),
            started,
            until,
            dry_run: options.dry_run,
            old,
            commits: Vec::new(),
            deleted: None,
        })
    }

    /// Returns `None` if the caller must try again, as when another writer committed first.
    pub fn attempt(&mut self) -> BoxFuture<'_, Result<Option<Vacuumed>>> {
        Box::pin(async move {
            let latest = TableVersion::load(&self.location, &self.meter).await?;
            // Delete nothing without a log: the leftovers of a crashed first build look like a table that lost its log.
            let Some(latest) = latest.map(Arc::new) else {
                return Ok(Some(Vacuumed::default()));
            };
            let staged = Staged::unchanged(latest.clone(), &self.meter)?;
            self.catch_up(latest.version).await?;
            let (files, oldest) = match &self.deleted {
                Some(deleted) => deleted.clone(),
                None => {
                    let oldest = self.oldest_kept(latest.version);
                    let mut needed = self.needed(&latest, oldest)?;
                    needed.extend(self.state_table_files(&needed).await?);
                    needed.extend(latest.files().index_segments().await?);
                    let mut files = self.unneeded(needed);
                    files.extend(self.stale_checkpoints(oldest).await?);
                    (files, oldest)
                }
            };
            if files.is_empty() || self.dry_run {
                return Ok(Some(self.report(files, oldest)));
            }
            let until = self.until;
            let note = CommitMetadata {
                vacuum: Some(VacuumMarker { oldest, until }),
                ..CommitMetadata::new(Figures::default(), self.started.elapsed())
            };
            let commit = async {
                staged.carry_state(super::Edit::Layout).await?;
                staged.commit("VACUUM", note).await
            };
            let mut warnings = Vec::new();
            match (commit.await, self.deleted.is_some()) {
                (Ok(Commit::Lost), _) => return Ok(None),
                (Ok(_), false) => self.delete(&files).await?,
                (Ok(_), true) => {}
                (Err(cause), false) => {
                    let _lock = self.location.lock().await.ok_or(cause)?;
                    let winner = Log(&self.location).entry(latest.version + 1).await?;
                    if winner.is_none() {
                        self.delete(&files).await?;
                        self.deleted = Some((files, oldest));
                    }
                    return Ok(None);
                }
                (Err(cause), true) => warnings.push(Warning::LogMaintenance(format!(
                    "the files are deleted, but the log cannot note that, so `history` shows the versions before {oldest} as kept: {cause}"
                ))),
            }
            Ok(Some(Vacuumed {
                warnings,
                ..self.report(files, oldest)
            }))
        })
    }

    /// Reads the commits up to `latest` that have not been read yet.
    async fn catch_up(&mut self, latest: u64) -> Result<()> {
        let log = Log(&self.location);
        let first = match self.commits.last() {
            Some(last) => last.version + 1,
            None => log.list(0).await?.first(),
        };
        let mut entries = log.entries(first..=latest);
        while let Some(entry) = entries.try_next().await? {
            self.commits.push(CommitSummary::of(&self.location, entry)?);
        }
        Ok(())
    }

    /// The version that was current at the start of the retention period, unless it is vacuumed already.
    fn oldest_kept(&self, latest: u64) -> u64 {
        let recent = self.commits.iter().find(|it| it.time > self.until);
        let oldest = recent.map_or(latest, |commit| commit.version.saturating_sub(1));
        let vacuums = self.commits.iter().filter_map(|commit| commit.vacuum);
        vacuums.map(|vacuum| vacuum.oldest).fold(oldest, u64::max)
    }

    /// The files of the versions from `oldest` on: those of the latest, and those added or removed since.
    fn needed(&self, latest: &TableVersion, oldest: u64) -> Result<HashSet<String>> {
        let live = (latest.adds.iter()).map(|add| (&add.path, &add.deletion_vector));
        let mut needed: HashSet<_> = paths(&self.location, live)?.into_iter().collect();
        let split = self.commits.partition_point(|it| it.version <= oldest);
        let (before, since) = self.commits.split_at(split);
        for commit in since {
            let files = commit.added.iter().chain(&commit.removed);
            needed.extend(files.chain(&commit.state).cloned());
        }
        let ours = before.iter().rfind(|commit| commit.is_ours);
        needed.extend(ours.and_then(|commit| commit.state.clone()));
        Ok(needed)
    }

    /// The files of state tables and the copies of source files that the `needed` states list.
    async fn state_table_files(&self, needed: &HashSet<String>) -> Result<Vec<String>> {
        let is_listed = |name: &String| name.starts_with(STATE_TABLES) || name.starts_with(COPIES);
        if !self.old.keys().any(is_listed) {
            return Ok(Vec::new());
        }
        let states = self.commits.iter().filter_map(|it| it.state.clone());
        let states = states.filter(|name| needed.contains(name)).unique();
        let reads = states.map(|name| listed_files(&self.location, name));
        let reads = futures::stream::iter(reads.collect_vec());
        reads.buffer_unordered(CONCURRENT_READS).try_concat().await
    }

    fn unneeded(&self, needed: HashSet<String>) -> Vec<String> {
        let removed: HashSet<_> = self.commits.iter().flat_map(|it| &it.removed).collect();
        let is_ours = |name: &String| {
            let name = name.strip_prefix(STATE_TABLES).unwrap_or(name);
            is_our_vector_file(name) || OUR_FILES.as_ref().is_some_and(|ours| ours.is_match(name))
        };
        let names = self.old.keys();
        names
            .filter(|name| (is_ours(name) || removed.contains(name)) && !needed.contains(*name))
            .cloned()
            .collect()
    }

    /// The checkpoints older than the one that `oldest` is replayed from. Log entries are kept, as the table's history.
    async fn stale_checkpoints(&self, oldest: u64) -> Result<Vec<String>> {
        let log = Log(&self.location);
        let (listing, hinted) = futures::try_join!(log.list(0), log.last_checkpoint())?;
        let stale = listing.checkpoints.range(..=oldest).rev().skip(1);
        // Other readers fail if `_last_checkpoint` names one that is gone.
        let stale = stale.filter(|version| hinted.is_some_and(|hinted| **version < hinted));
        let names = stale.flat_map(|version| [checkpoint_name(*version), checksum_name(*version)]);
        Ok(names.filter(|name| self.old.contains_key(name)).collect())
    }

    async fn delete(&self, files: &[String]) -> Result<()> {
        let paths = files.iter().map(|name| Ok(self.old[name].location.clone()));
        let paths = futures::stream::iter(paths.collect_vec()).boxed();
        let mut deleted = self.location.store().delete_stream(paths);
        while let Some(result) = deleted.next().await {
            // A file may be gone already, since a writer that lost the race deletes its own.
            if let Err(cause) = result
                && !matches!(cause, object_store::Error::NotFound { .. })
            {
                let cause = format!("cannot delete all unneeded files: {cause}; vacuum again");
                return Err(Error::file(&self.location, cause));
            }
        }
        Ok(())
    }

    fn report(&self, mut files: Vec<String>, oldest_version: u64) -> Vacuumed {
        files.sort();
        Vacuumed {
            bytes: files.iter().map(|name| self.old[name].size).sum(),
            files,
            oldest_version,
            warnings: Vec::new(),
        }
    }
}

impl CommitSummary {
    fn of(table: &Location, entry: LogEntry) -> Result<Self> {
        let files = entry.actions()?;
        let added = files.added.iter().map(|it| (&it.path, &it.deletion_vector));
        let removed = files.removed.iter();
        let changes = entry.note.as_ref().and_then(|it| it.row_changes.as_ref());
        let retired = Vec::from_iter(changes.map(|it| it.retired.clone()));
        Ok(Self {
            version: entry.version,
            // Take the later time, which keeps more: the writer's clock may lag, and a copied lake has new file times.
            time: entry.time.max(entry.written),
            vacuum: entry.vacuum(),
            added: [paths(table, added)?, retired].concat(),
            removed: paths(table, removed.map(|it| (&it.path, &it.deletion_vector)))?,
            is_ours: entry.note.is_some(),
            state: entry.note.and_then(|note| note.state),
        })
    }
}

async fn default_retention(table: &Location) -> Result<Duration> {
    const PROPERTY: &str = "delta.deletedFileRetentionDuration";
    let week = Duration::from_secs(7 * 24 * 3600);
    let latest = Log(table).latest().await?;
    let Some(text) = latest.and_then(|mut it| it.metadata.configuration.remove(PROPERTY)) else {
        return Ok(week);
    };
    let own = humantime::parse_duration(text.to_lowercase().trim_start_matches("interval"));
    let unclear = |_| {
        Error::file(
            table,
            format!("cannot read {PROPERTY} = {text}; give VacuumOptions::retain"),
        )
    };
    Ok(own.map_err(unclear)?.max(week))
}

/// The paths of data files and of their deletion vector files.
pub(super) fn paths<'a>(
    table: &Location,
    files: impl Iterator<Item = (&'a FilePath, &'a Option<DeletionVectorDescriptor>)>,
) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for (path, vector) in files {
        paths.push(path.to_string());
        if let Some(vector) = vector {
            paths.extend(vector_file(table, vector)?);
        }
    }
    Ok(paths)
}
