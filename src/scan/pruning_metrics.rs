//! What each step of pruning leaves of a scan, for `explain`.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use itertools::Itertools;
use parking_lot::Mutex;

use super::load_footers;
use super::read::{Reader, RowGroupScan};
use crate::error::Result;

/// What is left of a table or source after one step of pruning.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct PruningStep {
    /// `stored`, `file bounds`, `row group bounds`, `key index`, `page bounds` or `columns`.
    pub step: &'static str,
    /// Data files.
    pub files: usize,
    /// Row groups in them.
    pub row_groups: usize,
    /// Their size. Pages count by their share of the rows.
    pub bytes: u64,
}

/// The bytes that remain to be read of each row group, by its file and number.
type Remaining = BTreeMap<(String, usize), u64>;

/// As an extension of a session's config, it records each scan that is planned. Scans of one folder add up.
#[derive(Debug, Default)]
pub(crate) struct PruningMetrics(Mutex<IndexMap<String, IndexMap<&'static str, Remaining>>>);

impl PruningMetrics {
    /// Each folder that was scanned, with its steps.
    pub fn steps(&self) -> Vec<(String, Vec<PruningStep>)> {
        let step = |(step, left): (&&'static str, &Remaining)| PruningStep {
            step,
            files: left.keys().map(|(file, _)| file).dedup().count(),
            row_groups: left.len(),
            bytes: left.values().sum(),
        };
        let folders = self.0.lock();
        folders
            .iter()
            .map(|(folder, steps)| (folder.clone(), steps.iter().map(step).collect()))
            .collect()
    }

    /// Records a scan that keeps the files `kept`, and their row groups `scans`. It reads every footer.
    pub(super) async fn record(
        &self,
        reader: &Reader,
        kept: &[usize],
        scans: &[RowGroupScan],
    ) -> Result<()> {
        let files = &reader.files.files;
        let footers = load_footers(files).await?;
        let size =
            |file: usize, group| footers[file].parquet().row_group(group).compressed_size() as u64;
        let entry = |file: usize, group, bytes| ((files[file].location.to_string(), group), bytes);
        let groups_of = |wanted: &BTreeSet<usize>| -> Remaining {
            let groups = wanted
                .iter()
                .flat_map(|&file| (0..footers[file].row_groups()).map(move |group| (file, group)));
            groups
                .map(|(file, group)| entry(file, group, size(file, group)))
                .collect()
        };
        let [mut groups, mut indexed, mut pages, mut columns] = <[Remaining; 4]>::default();
        for scan in scans {
            let (file, group, bytes) = (scan.file, scan.group, size(scan.file, scan.group));
            groups.extend([entry(file, group, bytes)]);
            if reader.hits(scan).is_some_and(<[_]>::is_empty) {
                continue;
            }
            indexed.extend([entry(file, group, bytes)]);
            let rows = files[file].paged_footer().await?.kept_rows(
                group,
                &reader.files,
                &reader.pruner,
            )?;
            let share = rows.iter().map(|rows| rows.end - rows.start).sum::<u64>() as f64
                / scan.len() as f64;
            let wanted = reader
                .output
                .fields()
                .iter()
                .filter_map(|field| footers[file].position(field.name()))
                .collect_vec();
            let (leaves, chunks) = (
                &footers[file].schema.decodable,
                footers[file].parquet().row_group(group).columns(),
            );
            let chunks = chunks
                .iter()
                .enumerate()
                .filter(|(leaf, _)| wanted.contains(&leaves.get_column_root_idx(*leaf)));
            let own: i64 = chunks.map(|(_, chunk)| chunk.compressed_size()).sum();
            if share > 0.0 {
                pages.extend([entry(file, group, (bytes as f64 * share) as u64)]);
                columns.extend([entry(file, group, (own as f64 * share) as u64)]);
            }
        }
        let steps = [
            ("stored", groups_of(&(0..files.len()).collect())),
            ("file bounds", groups_of(&kept.iter().copied().collect())),
            ("row group bounds", groups),
            ("key index", indexed),
            ("page bounds", pages),
            ("columns", columns),
        ];
        let Some(folder) = common_folder(files.iter().map(|file| file.location.to_string())) else {
            return Ok(());
        };
        let mut folders = self.0.lock();
        let known = folders.entry(folder).or_default();
        for (step, left) in steps {
            let known = known.entry(step).or_default();
            for (group, bytes) in left {
                let most = known.entry(group).or_default();
                *most = bytes.max(*most);
            }
        }
        Ok(())
    }
}

fn common_folder(paths: impl Iterator<Item = String>) -> Option<String> {
    paths
        .reduce(|a, b| {
            let shared = a.split('/').zip(b.split('/')).take_while(|(a, b)| a == b);
            shared.map(|(part, _)| part).join("/")
        })
        .map(|path| match path.rsplit_once('/') {
            Some((folder, file)) if file.ends_with(".parquet") && file.starts_with("part-") => {
                folder.to_owned()
            }
            _ => path,
        })
}
