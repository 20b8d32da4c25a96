//! Resolves one version of each direct and transitive dependency.
//!
//! As in dbt, every requirement seen so far stays in force, and the newest version that meets them all is chosen. There
//! is no backtracking.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use itertools::Itertools;

use super::archive;
use super::git::{self, Checkout};
use super::hub::{Hub, Release};
use super::lock::{self, Lock};
use super::spec::{PackageSource, PackageSpec, PackageUrl, SpecReader};
use super::version::VersionRange;
use crate::dbt::project::Warning;
use crate::dbt::template::{DBT_VERSION, Map};
use crate::error::{Error, Result};
use crate::redact::without_credentials;

const MAX_PACKAGES: usize = 500;

pub(super) struct ResolvedPackage {
    /// Its folder's name.
    pub name: String,
    /// Where it comes from, for messages.
    pub label: String,
    /// Its entry in the lock file.
    pub locked: Map,
    pub files: PackageFiles,
    needs: Vec<PackageSpec>,
}

pub(super) enum PackageFiles {
    /// A local package, which is symlinked.
    Linked(PathBuf),
    Fetched(PathBuf),
    /// A tarball that is fetched only once its version is final.
    Remote(PackageUrl),
}

/// One entry of a `packages.yml`, and the package that has it.
struct Requirement {
    source: PackageSource,
    by: String,
    /// The folder at which a local path starts.
    base: PathBuf,
}

pub(super) struct PackageResolver<'a> {
    pub root: &'a Path,
    pub reader: &'a SpecReader,
    pub hub: Hub,
    /// The versions and commits to keep.
    pub pins: &'a Lock,
    /// A temporary folder, deleted when the command ends.
    pub scratch: &'a Path,
    pub warnings: Vec<Warning>,
}

impl PackageResolver<'_> {
    pub async fn resolve(&mut self, specs: &[PackageSpec]) -> Result<Vec<ResolvedPackage>> {
        let mut demands: IndexMap<String, Vec<Requirement>> = IndexMap::new();
        let mut chosen: IndexMap<String, ResolvedPackage> = IndexMap::new();
        let mut pending = demands_of(specs, "the project", self.root);
        while !pending.is_empty() {
            let mut touched = Vec::new();
            for demand in std::mem::take(&mut pending) {
                touched.push(self.identity(&demand));
                demands
                    .entry(self.identity(&demand))
                    .or_default()
                    .push(demand);
            }
            if demands.len() > MAX_PACKAGES {
                return Err(Error::Config(format!(
                    "the packages need more than {MAX_PACKAGES} others"
                )));
            }
            for key in touched.into_iter().unique() {
                let package = self.choose(&demands[&key]).await?;
                if chosen
                    .get(&key)
                    .is_none_or(|earlier| earlier.locked != package.locked)
                {
                    let base = match &package.files {
                        PackageFiles::Linked(folder) => folder.as_path(),
                        _ => self.root,
                    };
                    pending.extend(demands_of(&package.needs, &package.label, base));
                    chosen.insert(key, package);
                }
            }
        }
        Ok(chosen.into_values().collect())
    }

    /// Gives a package's folder, and downloads it first if that is still to do.
    pub async fn fetch(&mut self, files: &PackageFiles) -> Result<PathBuf> {
        match files {
            PackageFiles::Linked(folder) | PackageFiles::Fetched(folder) => Ok(folder.clone()),
            PackageFiles::Remote(url) => {
                let bytes = self.hub.download(url).await?;
                archive::unpack(&bytes, &self.new_folder()).map_err(|cause| {
                    Error::file(&url.label, format!("cannot unpack this archive: {cause}"))
                })
            }
        }
    }

    fn new_folder(&self) -> PathBuf {
        self.scratch.join(uuid::Uuid::new_v4().simple().to_string())
    }

    /// A key that is equal for all requirements on the same package.
    fn identity(&self, demand: &Requirement) -> String {
        match &demand.source {
            PackageSource::Hub { package, .. } => format!("hub {package}"),
            PackageSource::Git {
                url, subdirectory, ..
            } => format!(
                "git {} {subdirectory:?}",
                without_credentials(&url.value).trim_end_matches(".git")
            ),
            PackageSource::Tarball { name, .. } => format!("tarball {name}"),
            PackageSource::Local(path) => format!("local {}", self.local(demand, path).display()),
        }
    }

    /// The folder of a local package. dbt resolves every such path from the root project, so that is the fallback.
    fn local(&self, demand: &Requirement, path: &PackageUrl) -> PathBuf {
        let places = [demand.base.as_path(), self.root].map(|base| base.join(&path.value));
        let found = places
            .iter()
            .find(|it| it.join("dbt_project.yml").is_file());
        let folder = found.unwrap_or(&places[0]);
        folder.canonicalize().unwrap_or_else(|_| folder.clone())
    }

    /// `demands` are for one package, and there is at least one.
    async fn choose(&mut self, demands: &[Requirement]) -> Result<ResolvedPackage> {
        let first = &demands[0];
        match &first.source {
            PackageSource::Hub { package, .. } => self.choose_release(package, demands).await,
            PackageSource::Git {
                url,
                subdirectory,
                warns,
                ..
            } => {
                self.choose_commit(url, subdirectory.as_deref(), *warns, demands)
                    .await
            }
            PackageSource::Tarball { url, name } => {
                let folder = self.fetch(&PackageFiles::Remote(url.clone())).await?;
                let fields = [("tarball", url.label.as_str()), ("name", name.as_str())];
                let package = self.open(&folder, url.label.clone(), &fields)?;
                Ok(ResolvedPackage {
                    name: name.clone(),
                    ..package
                })
            }
            PackageSource::Local(path) => {
                let folder = self.local(first, path);
                let fields = [("local", path.label.as_str())];
                let package = self.open(&folder, path.label.clone(), &fields)?;
                Ok(ResolvedPackage {
                    files: PackageFiles::Linked(folder),
                    ..package
                })
            }
        }
    }

    fn open(
        &self,
        folder: &Path,
        label: String,
        fields: &[(&str, &str)],
    ) -> Result<ResolvedPackage> {
        let name = self.reader.project_name(folder, &label)?;
        Ok(ResolvedPackage {
            locked: entry(&name, fields),
            needs: self.reader.specs(folder, &format!("{label}/"))?,
            files: PackageFiles::Fetched(folder.to_owned()),
            name,
            label,
        })
    }

    async fn choose_commit(
        &mut self,
        url: &PackageUrl,
        subdirectory: Option<&str>,
        warns: bool,
        demands: &[Requirement],
    ) -> Result<ResolvedPackage> {
        let mut asked: Vec<(&str, &str)> = Vec::new();
        for demand in demands {
            if let PackageSource::Git {
                revision: Some(revision),
                ..
            } = &demand.source
                && asked.iter().all(|(earlier, _)| earlier != revision)
            {
                asked.push((revision, &demand.by));
            }
        }
        if asked.len() > 1 {
            let asked = asked
                .iter()
                .map(|(revision, by)| format!("{revision} by {by}"));
            return Err(Error::Config(format!(
                "{} is needed at several revisions ({}); make them agree",
                url.label,
                asked.format(", ")
            )));
        }
        let asked = asked.first().map_or("HEAD", |(revision, _)| *revision);
        let pinned = self.pins.commit(url, subdirectory);
        if warns && pinned.is_none() && ["HEAD", "main", "master"].contains(&asked) {
            let label = &url.label;
            let message =
                format!("{label} follows {asked}, which moves; give it a tag as its `revision`");
            self.warnings.push(Warning::new("DepsUnpinned", message));
        }
        let checkout = Checkout {
            url: url.clone(),
            revision: pinned.unwrap_or_else(|| asked.to_owned()),
            root: self.root.to_owned(),
            into: self.new_folder(),
        };
        let top = checkout.into.clone();
        let commit = tokio::task::spawn_blocking(move || checkout.run()).await;
        let commit = commit.map_err(Error::internal)??;
        let folder = git::folder_in(&top, subdirectory).ok_or_else(|| {
            let cause = format!("it has no folder `{}`", subdirectory.unwrap_or_default());
            Error::file(&url.label, cause)
        })?;
        let mut fields = vec![("git", url.label.as_str()), ("revision", commit.as_str())];
        fields.extend(subdirectory.map(|folder| ("subdirectory", folder)));
        let label = format!("{} at {}", url.label, commit.get(..8).unwrap_or(&commit));
        self.open(&folder, label, &fields)
    }

    async fn choose_release(
        &mut self,
        package: &str,
        demands: &[Requirement],
    ) -> Result<ResolvedPackage> {
        let (mut ranges, mut takes_prereleases): (Vec<(&VersionRange, &str)>, _) =
            (Vec::new(), false);
        for demand in demands {
            if let PackageSource::Hub {
                range, prereleases, ..
            } = &demand.source
            {
                takes_prereleases |= *prereleases || range.names_a_prerelease();
                ranges.push((range, &demand.by));
            }
        }
        let mut listings = vec![(package.to_owned(), self.hub.listing(package).await?)];
        let moved = listings[0].1.moved(package);
        if let Some(moved) = &moved {
            let message = format!("{package} has moved to {moved}; use that name");
            self.warnings
                .push(Warning::new("PackageRedirectDeprecation", message));
            // Ignore a failure: the listing under the old name may be enough.
            let listing = self.hub.listing(moved).await.ok();
            listings.extend(listing.map(|listing| (moved.clone(), listing)));
        }
        // Install the locked release or fail. Never substitute another.
        let pin = |name: &str| self.pins.pinned(&[("package", Some(name))], "version");
        if let Some(locked) = pin(package).or_else(|| pin(moved.as_deref()?)) {
            // If both names list the version, prefer the name in the lock file.
            let mut named = listings
                .iter()
                .sorted_by_key(|(name, _)| pin(name).is_none());
            let found = named.find_map(|(name, listing)| Some((name, listing.release(&locked)?)));
            let Some((listed_as, (version, release))) = found else {
                return Err(Error::file(
                    lock::FILE,
                    format!(
                        "the hub no longer lists {package} {locked}; choose another version with `accrete deps --upgrade`"
                    ),
                ));
            };
            if !release.suits() {
                let message = format!(
                    "{package} {version} is locked, though it is not made for dbt {DBT_VERSION}, which accrete follows"
                );
                self.warnings.push(Warning::new(Warning::PROJECT, message));
            }
            return self.released(listed_as, version, release);
        }
        let mut known = Vec::new();
        for (listed_as, listing) in &listings {
            let mut releases = listing.releases();
            known.extend(releases.iter().map(|it| it.1));
            releases.retain(|(version, ..)| {
                (takes_prereleases || version.pre.is_empty())
                    && ranges.iter().all(|(range, _)| range.allows(version))
            });
            if let Some((_, version, release)) = releases.last() {
                return self.released(listed_as, version, release);
            }
        }
        let asked = ranges
            .iter()
            .map(|(range, by)| format!("{by} asks for {range}"));
        Err(Error::Config(format!(
            "no version of {package} will do: {}; the newest for this version of dbt are [{}]",
            asked.unique().join(", and "),
            known.iter().rev().take(8).join(", ")
        )))
    }

    fn released(
        &self,
        listed_as: &str,
        version: &str,
        release: &Release,
    ) -> Result<ResolvedPackage> {
        let label = format!("{listed_as} {version}");
        let fail =
            |cause: String| Error::Config(format!("in the hub's listing of {label}: {cause}"));
        let name = super::spec::folder_name(&release.name).map_err(fail)?;
        let needs = release.packages.iter().map(|entry| self.reader.spec(entry));
        let url = &release.downloads.tarball;
        Ok(ResolvedPackage {
            locked: entry(&name, &[("package", listed_as), ("version", version)]),
            needs: needs.collect::<Result<_, String>>().map_err(fail)?,
            files: PackageFiles::Remote(PackageUrl::new(url, url)),
            name,
            label,
        })
    }
}

fn demands_of(specs: &[PackageSpec], by: &str, base: &Path) -> Vec<Requirement> {
    let demand = |spec: &PackageSpec| Requirement {
        source: spec.source.clone(),
        by: by.to_owned(),
        base: base.to_owned(),
    };
    specs.iter().map(demand).collect()
}

fn entry(name: &str, fields: &[(&str, &str)]) -> Map {
    let fields = [&[("name", name)], fields].concat().into_iter();
    fields
        .map(|(key, value)| (key.to_owned(), value.into()))
        .collect()
}
