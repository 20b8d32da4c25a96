//! Deletes the files that no kept version needs.
//!
//! A running writer's files are in no version yet, and their age is no proof that it has ended. So
//! a vacuum lists the folder, then commits an empty version, and only then deletes. Whoever wrote a
//! listed file began before that commit, and must now lose to it: it starts again, or goes on if
//! all its files are too young to be deleted. The same holds for a restore.
//!
//! A full disk has no room for that commit. There the vacuum deletes first, under a lock on the
//! folder. A writer commits under the same lock, once it has seen that its files are still there.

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

use super::{Commit, Staged, TableVersion};
use crate::delta::deletion_vector::{is_our_vector_file, vector_file};
use crate::delta::log::{
    CommitMetadata, FilePath, Log, LogEntry, VacuumMarker, checkpoint_name, checksum_name,
};
use crate::error::{Error, Result, Warning};
use crate::figures::Figures;
use crate::storage::{Location, Meter};

/// The names of the files that we write, vectors apart. Any other is deleted only if the log once held it.
static OUR_FILES: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let id = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
    let names = [
        format!(r"part-[0-9]+-[0-9]+-{id}\.parquet"),
        format!(r"_accrete/state-{id}\.json"),
        format!(r"_accrete/scratch/{id}.*"),
        r"_accrete/keys/.+\.idx".to_owned(),
        r"(.+/)?\.draft-[^/]+".to_owned(),
    ];
    Regex::new(&format!("^({})$", names.join("|"))).ok()
});

/// What a vacuum keeps, and whether it deletes the rest.
#[derive(Debug, Clone, Copy, Default)]
pub struct VacuumOptions {
    /// Every version that was the latest within this time stays readable, and no younger file is
    /// deleted. A query that runs for longer may fail. By default seven days, or the table's
    /// `delta.deletedFileRetentionDuration` if that is longer.
    pub retain: Option<Duration>,
    /// Only says what would be deleted.
    pub dry_run: bool,
}

/// What a vacuum deleted, or in a dry run would.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Vacuumed {
    /// The files' paths in the table's folder, sorted.
    pub files: Vec<String>,
    /// Their size in all.
    pub bytes: u64,
    /// The oldest version that is sure to have its files.
    pub oldest_version: u64,
    /// What else the user should know.
    pub warnings: Vec<Warning>,
}

/// One vacuum of one table. It keeps what it has read between its attempts.
pub(crate) struct Vacuum {
    location: Location,
    meter: Arc<Meter>,
    started: Instant,
    until: DateTime<Utc>,
    dry_run: bool,
    /// The files that are old enough, by their path in the folder.
    old: BTreeMap<String, ObjectMeta>,
    commits: Vec<CommitSummary>,
    /// What has been deleted to make room for the commit, and the oldest version left by that.
    deleted: Option<(Vec<String>, u64)>,
}

/// What a vacuum must know of a commit.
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

    /// `None` if it is to be made again, as when another writer committed first.
    pub fn attempt(&mut self) -> BoxFuture<'_, Result<Option<Vacuumed>>> {
        Box::pin(async move {
            let latest = TableVersion::load(&self.location, &self.meter).await?;
            // With no log, the files of a first build that died look like those of a table whose log is lost.
            let Some(latest) = latest.map(Arc::new) else {
                return Ok(Some(Vacuumed::default()));
            };
            let staged = Staged::unchanged(latest.clone(), &self.meter)?;
            self.catch_up(latest.version).await?;
            let (files, oldest) = match &self.deleted {
                Some(deleted) => deleted.clone(),
                None => {
                    let oldest = self.oldest_kept(latest.version);
                    let mut files = self.unneeded(self.needed(&latest, oldest)?);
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

    /// Reads the commits up to `latest`, from the first that other tools have left.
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

    /// The version that was the latest when the retention began, unless an earlier vacuum kept less.
    fn oldest_kept(&self, latest: u64) -> u64 {
        let recent = self.commits.iter().find(|it| it.time > self.until);
        let oldest = recent.map_or(latest, |commit| commit.version.saturating_sub(1));
        let vacuums = self.commits.iter().filter_map(|commit| commit.vacuum);
        vacuums.map(|vacuum| vacuum.oldest).fold(oldest, u64::max)
    }

    /// The files of the versions from `oldest` on: those of the latest, and those that came or went since.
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

    fn unneeded(&self, needed: HashSet<String>) -> Vec<String> {
        let removed: HashSet<_> = self.commits.iter().flat_map(|it| &it.removed).collect();
        let is_needed = |name: &String| {
            needed.contains(name) || indexed_file(name).is_some_and(|data| needed.contains(&data))
        };
        let is_ours = |name: &String| {
            is_our_vector_file(name) || OUR_FILES.as_ref().is_some_and(|ours| ours.is_match(name))
        };
        let names = self.old.keys();
        names
            .filter(|name| (is_ours(name) || removed.contains(name)) && !is_needed(name))
            .cloned()
            .collect()
    }

    /// Those before the one from which `oldest` is replayed. The entries stay, as the table's history.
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
            // A writer that lost to us deletes its own files.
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
        Ok(Self {
            version: entry.version,
            // The writer's clock may be slow, and a copy of the lake has new files.
            time: entry.time.max(entry.written),
            vacuum: entry.vacuum(),
            added: paths(table, added)?,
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

/// The paths of data files and of their vectors' files.
fn paths<'a>(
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

/// The data file whose key index lies at `path`.
fn indexed_file(path: &str) -> Option<String> {
    let (stem, _key) = path.strip_prefix("_accrete/keys/")?.rsplit_once('-')?;
    Some(format!("{stem}.parquet"))
}
