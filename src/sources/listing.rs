//! Finds the files behind a path, a glob or a folder.
//!
//! A glob is followed one segment at a time, so `raw/2024-*/eu/*.csv` lists `raw` and the `eu`
//! folders that it leads to, and nothing else. An object store is asked only for the names that
//! start with `2024-`, and for all that lies under a `**` at once.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use futures::{StreamExt, TryStreamExt, stream};
use globset::{GlobBuilder, GlobMatcher};
use itertools::Itertools;
use object_store::path::{Path as StorePath, PathPart};
use object_store::{ObjectMeta, ObjectStoreExt};

use super::Base;
use super::format::Format;
use super::links;
use crate::error::{Error, Result};
use crate::storage::Location;

const CONCURRENT_LISTINGS: usize = 16;

#[derive(Clone)]
pub(super) struct SourceFile {
    /// The path as the user's pattern spells it.
    pub name: String,
    pub location: Location,
    pub size: u64,
    /// When it was written, in milliseconds since 1970.
    pub modified: i64,
    /// As in [`FileStamp`](super::FileStamp).
    pub edition: String,
    pub has_etag: bool,
}

impl SourceFile {
    pub fn new(name: String, location: Location, meta: &ObjectMeta) -> Self {
        Self {
            name,
            location,
            size: meta.size,
            modified: meta.last_modified.timestamp_millis(),
            edition: super::stamp::edition(meta),
            has_etag: meta.e_tag.is_some(),
        }
    }
}

/// The position of the file that was written first. Of several, the first in order.
pub(super) fn oldest<'a>(files: impl Iterator<Item = &'a SourceFile>) -> usize {
    (files.position_min_by_key(|file| file.modified)).unwrap_or_default()
}

pub(super) fn is_glob(path: &str) -> bool {
    path.contains(['*', '?', '['])
}

/// The file of exactly this name, if there is one.
pub(super) async fn single_file(path: &str, base: &Base<'_>) -> Result<Option<SourceFile>> {
    if path.contains(['*', '?']) {
        return Ok(None);
    }
    let location = base.locate(path)?;
    let found = head(&location).await.map_err(|e| Error::file(path, e))?;
    Ok(found.map(|meta| SourceFile::new(path.to_owned(), location, &meta)))
}

/// The files that a glob matches, or the data files under a folder, in name order.
pub(super) async fn matches(
    path: &str,
    base: &Base<'_>,
    format: Option<Format>,
) -> Result<Vec<SourceFile>> {
    let (folder, pattern) = match path.find(['*', '?', '[']) {
        Some(wildcard) => path.split_at(path[..wildcard].rfind('/').map_or(0, |slash| slash + 1)),
        None => (path, "**"),
    };
    let root = base.locate(if folder.is_empty() { "." } else { folder })?;
    let segments = pattern.split('/').filter(|s| !matches!(*s, "" | "."));
    let segments = segments.map(Segment::new).collect_vec();
    let found = walk(&root, &segments)
        .await
        .map_err(|e| links::listing_error(path, e))?;

    let lacks_slash = !folder.is_empty() && !folder.ends_with('/');
    let slash = if lacks_slash { "/" } else { "" };
    let name_of = |path: &StorePath| {
        let below = &path.as_ref()[root.path().as_ref().len()..];
        format!("{folder}{slash}{}", below.trim_start_matches('/'))
    };
    let mut files: Vec<_> = found
        .into_iter()
        .map(|(path, meta)| SourceFile::new(name_of(&path), root.at(path), &meta))
        .collect();

    // A glob given to a reader means every match. Otherwise notes and the like are left out.
    let is_data = |file: &SourceFile| {
        Format::of_name(&file.name).is_some_and(|found| format.is_none_or(|asked| asked == found))
    };
    if (format.is_none() || !is_glob(path)) && files.iter().any(is_data) {
        files.retain(is_data);
    }
    if files.is_empty() {
        let cause = if is_glob(path) {
            "no file matches this pattern"
        } else {
            "no such file, and no folder with data files"
        };
        let start = if root.is_on_disk() && Path::new(path).is_relative() {
            format!(" (looked in {})", base.dir.display())
        } else {
            String::new()
        };
        return Err(Error::file(path, format!("{cause}{start}")));
    }
    if let Some(table) = delta_table_around(&root, &files).await? {
        let cause = format!(
            "matches the Parquet files of a Delta table, which still hold deleted and replaced rows; \
             read it with delta_scan('{}')",
            root.at(table)
        );
        return Err(Error::file(path, cause));
    }
    Ok(files)
}

enum Segment<'a> {
    Name(PathPart<'a>),
    Wildcard(&'a str, Option<GlobMatcher>),
    /// `**`: any number of folders.
    Descend,
}

impl<'a> Segment<'a> {
    fn new(text: &'a str) -> Self {
        if text == "**" {
            return Self::Descend;
        }
        if !is_glob(text)
            && let Ok(name) = PathPart::parse(text)
        {
            return Self::Name(name);
        }
        // Braces are plain characters to DuckDB.
        let glob = GlobBuilder::new(&text.replace('{', "[{]").replace('}', "[}]")).build();
        Self::Wildcard(text, glob.ok().map(|glob| glob.compile_matcher()))
    }

    fn admits(&self, name: &str) -> bool {
        match self {
            Self::Name(part) => part.as_ref() == name,
            // A folder may really be called `export [1]`.
            Self::Wildcard(text, _) if *text == name => true,
            Self::Wildcard(text, glob) => {
                (text.starts_with(['.', '_']) || !is_hidden(name))
                    && glob.as_ref().is_some_and(|glob| glob.is_match(name))
            }
            Self::Descend => !is_hidden(name),
        }
    }

    /// What every name that it admits begins with.
    fn start(&self) -> &str {
        match self {
            Self::Wildcard(text, _) => text.split(['*', '?', '[', '\\']).next().unwrap_or_default(),
            _ => "",
        }
    }
}

/// Whether `segments` lead to the file with these folders and name.
fn leads_to(segments: &[Segment], names: &[&str]) -> bool {
    // For each number of segments, whether they can stand for the names so far.
    let mut reached = vec![false; segments.len() + 1];
    reached[0] = true;
    for name in names {
        let mut next = vec![false; reached.len()];
        for (at, segment) in segments.iter().enumerate() {
            let descends = matches!(segment, Segment::Descend);
            reached[at + 1] |= reached[at] && descends;
            if reached[at] && segment.admits(name) {
                next[at] |= descends;
                next[at + 1] |= !descends || at + 1 == segments.len();
            }
        }
        reached = next;
    }
    reached[segments.len()]
}

/// What writers leave beside their data: `.part-0.crc`, `_SUCCESS`, `_temporary/`.
fn is_hidden(name: &str) -> bool {
    let is_marker = name.starts_with('_') && !name.contains('=') && Format::of_name(name).is_none();
    is_marker || name.starts_with('.') || name.ends_with(".crc")
}

/// A folder, and the number of the segment to match inside it.
type Step = (StorePath, usize);

async fn walk(
    root: &Location,
    segments: &[Segment<'_>],
) -> object_store::Result<BTreeMap<StorePath, ObjectMeta>> {
    let mut found = BTreeMap::new();
    let mut steps = BTreeSet::from([(root.path().clone(), 0)]);
    while !steps.is_empty() {
        let visits = Vec::from_iter(steps.into_iter().map(|step| visit(root, segments, step)));
        let mut visits = stream::iter(visits).buffer_unordered(CONCURRENT_LISTINGS);
        steps = BTreeSet::new();
        while let Some((files, next)) = visits.try_next().await? {
            found.extend(files.into_iter().map(|file| (file.location.clone(), file)));
            steps.extend(next);
        }
    }
    Ok(found)
}

async fn visit(
    root: &Location,
    segments: &[Segment<'_>],
    (folder, at): Step,
) -> object_store::Result<(Vec<ObjectMeta>, Vec<Step>)> {
    let is_last = at + 1 == segments.len();
    if let Segment::Name(name) = &segments[at] {
        let path = folder.join(name.clone());
        links::check(&root.at(path.clone()))?;
        return Ok(if is_last {
            (head(&root.at(path)).await?.into_iter().collect(), vec![])
        } else {
            (vec![], vec![(path, at + 1)])
        });
    }
    if matches!(segments[at], Segment::Descend) && !root.is_on_disk() {
        let mut files = all_files(&root.at(folder.clone())).await?;
        files.retain(|file| {
            let names = file.location.as_ref().split('/');
            let names: Vec<_> = names.skip(folder.parts_count()).collect();
            leads_to(&segments[at..], &names)
        });
        return Ok((files, vec![]));
    }
    let mut listing = (root.at(folder.clone()).children(segments[at].start())).await?;
    // Consoles and Hadoop mark a folder with an empty object of its name.
    let folders: BTreeSet<_> = listing.common_prefixes.iter().chain([&folder]).collect();
    (listing.objects).retain(|file| file.size > 0 || !folders.contains(&file.location));
    let admits =
        |at: usize, path: &StorePath| segments[at].admits(path.filename().unwrap_or_default());
    // `**` also stands for no folder, so the same listing serves the segments after it.
    let rest = segments[at..].iter();
    let descents = rest.take_while(|s| matches!(s, Segment::Descend)).count();
    let (mut files, mut next) = (Vec::new(), Vec::new());
    let served = at..segments.len().min(at + descents + 1);
    let is_wanted = |name: &str| served.clone().any(|at| may_be_data(&segments[at..], name));
    links::check_in(&root.at(folder.clone()), is_wanted).await?;
    for at in served {
        let is_last = at + 1 == segments.len();
        if is_last {
            let objects = listing.objects.iter();
            files.extend(objects.filter(|file| admits(at, &file.location)).cloned());
        }
        let then = at + usize::from(!matches!(segments[at], Segment::Descend));
        if then < segments.len() {
            let folders = listing.common_prefixes.iter().filter(|it| admits(at, it));
            next.extend(folders.map(|folder| (folder.clone(), then)));
        }
    }
    Ok((files, next))
}

/// Whether a link called `name` would give rows under the first of `segments`, as a file or as a folder.
fn may_be_data(segments: &[Segment], name: &str) -> bool {
    let may_be_folder = !name.contains('.') || name.contains('=');
    let is_data = Format::of_name(name).is_some();
    segments[0].admits(name)
        && match segments {
            [Segment::Descend] => is_data || may_be_folder,
            [Segment::Wildcard(text, _)] if text.ends_with('*') => is_data || may_be_folder,
            [_] => true,
            _ => may_be_folder,
        }
}

/// The files under a folder of an object store, without the empty objects that mark folders.
async fn all_files(folder: &Location) -> object_store::Result<Vec<ObjectMeta>> {
    let listing = folder.store().list(Some(folder.path()));
    let mut files: Vec<_> = listing.try_collect().await?;
    let folders: BTreeSet<_> = (files.iter())
        .flat_map(|file| std::iter::successors(file.location.parent(), StorePath::parent))
        .collect();
    files.retain(|file| {
        let is_data = || Format::of_name(file.location.as_ref()).is_some();
        file.size > 0 || is_data() && !folders.contains(&file.location)
    });
    Ok(files)
}

async fn head(location: &Location) -> object_store::Result<Option<ObjectMeta>> {
    let (store, path) = (location.store(), location.path());
    if path.is_root() {
        return Ok(None);
    }
    match store.head(path).await {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        // Stores that have real folders answer for one as for an empty file.
        Ok(file) if file.size == 0 && !location.is_on_disk() => {
            let inside = store.list(Some(path)).try_next().await?;
            Ok(inside.is_none().then_some(file))
        }
        found => found.map(Some),
    }
}

/// The Delta table, if any, to which one of these files belongs.
async fn delta_table_around(root: &Location, files: &[SourceFile]) -> Result<Option<StorePath>> {
    let mut candidates = BTreeSet::new();
    let is_parquet = |file: &&SourceFile| Format::of_name(&file.name) == Some(Format::Parquet);
    for file in files.iter().filter(is_parquet) {
        // Writers put data at the table's root, in Hive folders, or under two random characters.
        for folder in std::iter::successors(file.location.path().parent(), StorePath::parent) {
            let name = folder.filename().unwrap_or_default();
            let (is_partition, is_prefix) = (name.contains('='), name.len() == 2);
            if !is_partition {
                candidates.insert(folder);
                if !is_prefix {
                    break;
                }
            }
        }
    }
    let checks: Vec<_> = (candidates.into_iter())
        .map(|folder| if_delta_table(root, folder))
        .collect();
    let mut checks = stream::iter(checks).buffered(CONCURRENT_LISTINGS);
    while let Some(found) = checks.try_next().await? {
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

async fn if_delta_table(root: &Location, folder: StorePath) -> Result<Option<StorePath>> {
    let log = folder.clone().join("_delta_log");
    match root.store().list(Some(&log)).try_next().await {
        // The credentials may cover the source's folder and nothing above it.
        Err(object_store::Error::PermissionDenied { .. })
            if !folder.prefix_matches(root.path()) =>
        {
            Ok(None)
        }
        entry => Ok(entry?.map(|_| folder)),
    }
}
