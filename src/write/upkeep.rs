//! Picks the files that a run rewrites, so that neither dead rows nor small files pile up.

use itertools::Itertools;

use super::FileSizes;

/// Files of one size class that are merged at a time; also the ratio between classes. A row is so
/// rewritten about once for each eightfold growth of its file.
const FAN_IN: usize = 8;
/// The newest files of a class are left alone, since corrections and overwrites mostly hit them.
const SPARED: usize = 4;
const SMALL_BYTES: u64 = 16 << 20;

/// A stored file as it would be after the run's change.
#[derive(Debug, Clone, Copy)]
pub(super) struct Candidate {
    /// Its place in the table, oldest first.
    pub position: usize,
    pub live: u64,
    pub bytes: u64,
    /// Whether it has to be rewritten whatever its size.
    pub spoiled: bool,
}

/// Groups of files, each to be rewritten as one: all the spoiled, and at most one file's worth of
/// rows from each class of small files.
pub(super) fn rewrites(files: &[Candidate], sizes: FileSizes) -> Vec<Vec<usize>> {
    let full = sizes.file_rows as u64;
    let (spoiled, sound): (Vec<&Candidate>, Vec<_>) = files.iter().partition(|file| file.spoiled);
    let mut groups = pack(&spoiled, full);
    let class = |file: &&Candidate| (full / file.live.max(1)).max(1).ilog(FAN_IN as u64).min(3);
    let small = sound
        .into_iter()
        .filter(|file| class(file) > 0 && file.bytes < SMALL_BYTES);
    for (_, class) in small
        .into_group_map_by(class)
        .into_iter()
        .sorted_by_key(|(class, _)| *class)
    {
        if class.len() >= FAN_IN + SPARED {
            groups.extend(
                pack(&class[..class.len() - SPARED], full)
                    .into_iter()
                    .next(),
            );
        }
    }
    groups
}

/// Neighbours in time share a group, which keeps a time-clustered table's files from overlapping.
fn pack(files: &[&Candidate], full: u64) -> Vec<Vec<usize>> {
    let (mut group, mut rows) = (0, 0);
    let groups = files.iter().chunk_by(|file| {
        rows += file.live;
        if rows > full {
            (group, rows) = (group + 1, file.live);
        }
        group
    });
    groups
        .into_iter()
        .map(|(_, files)| files.map(|file| file.position).collect())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_small_runs_leave_few_files_and_rewrite_each_row_a_few_times() {
        let (mut sizes, mut rewritten) = (Vec::<u64>::new(), 0);
        for _ in 0..1000 {
            let candidate = |(position, &live): (usize, &u64)| Candidate {
                position,
                live,
                bytes: live,
                spoiled: false,
            };
            let groups = rewrites(
                &sizes.iter().enumerate().map(candidate).collect_vec(),
                FileSizes::default(),
            );
            let merged = groups
                .iter()
                .map(|group| {
                    group
                        .iter()
                        .map(|&file| std::mem::take(&mut sizes[file]))
                        .sum()
                })
                .collect_vec();
            rewritten += merged.iter().sum::<u64>();
            sizes.retain(|&rows| rows > 0);
            sizes.extend(merged.into_iter().chain([2000]));
            assert!(sizes.len() <= 40, "{sizes:?}");
        }
        assert!(rewritten <= 3 * 1000 * 2000);
    }
}
