//! Size-tiered compaction: picks the files to rewrite, so that deleted rows, small files and overlaps stay few.

use std::collections::HashSet;
use std::ops::Range;

use itertools::Itertools;

use crate::table::FileSizes;

/// Files of one size class that are merged at a time; also the ratio between classes. A row is so
/// rewritten about once for each eightfold growth of its file.
const FAN_IN: usize = 8;
/// The newest files of a class are left alone, since corrections and overwrites mostly hit them.
const SPARED: usize = 4;
pub(crate) const SMALL_BYTES: u64 = 16 << 20;
/// Room for two of the largest files, however wide their rows.
const GROUP_BYTES: u64 = 384 << 20;

/// A stored file as it would be after the run's change.
#[derive(Debug, Clone)]
pub(super) struct Candidate {
    /// Its place in the table, oldest first.
    pub position: usize,
    pub live: u64,
    pub bytes: u64,
    /// Whether it has to be rewritten whatever its size.
    pub must_rewrite: bool,
    /// Its min and max of the first cluster column, as ranks among those of all files. They start at 1, and `0..0` is unknown.
    pub span: Range<u32>,
}

impl Candidate {
    /// 0 for a file that is large enough, and one more for each eightfold by which it falls short.
    fn class(&self, sizes: FileSizes) -> u32 {
        let shortfall = if self.bytes < SMALL_BYTES {
            sizes.file_rows as u64 / self.live.max(1)
        } else {
            1
        };
        shortfall.max(1).ilog(FAN_IN as u64).min(3)
    }
}

/// The positions of the files that overlap another.
fn overlapping(files: &[Candidate]) -> HashSet<usize> {
    let known = files.iter().filter(|file| file.span.end > 0);
    let mut found = HashSet::new();
    // Of the files that start no later, the one that reaches furthest.
    let mut furthest: Option<&Candidate> = None;
    for file in known.sorted_by_key(|file| (file.span.start, file.span.end)) {
        if let Some(other) = furthest.filter(|other| file.span.start < other.span.end) {
            found.extend([other.position, file.position]);
        }
        furthest = furthest
            .filter(|other| other.span.end >= file.span.end)
            .or(Some(file));
    }
    found
}

/// Groups of files, each to be rewritten as one: all that must be, at most one file's worth of rows
/// from each class of small files, and at most two files' worth from the deepest overlap.
pub(super) fn rewrites(files: &[Candidate], sizes: FileSizes) -> Vec<Vec<usize>> {
    let full = sizes.file_rows as u64;
    let (forced, others): (Vec<&Candidate>, Vec<_>) =
        files.iter().partition(|file| file.must_rewrite);
    let mut groups = pack(&forced, full);
    for (class, files) in others
        .into_iter()
        .into_group_map_by(|file| file.class(sizes))
        .into_iter()
        .sorted_by_key(|(class, _)| *class)
    {
        let (mergeable, most) = if class == 0 {
            (deepest_overlap(files), 2 * full)
        } else {
            (files, full)
        };
        if mergeable.len() >= FAN_IN + SPARED {
            groups.extend(
                pack(&mergeable[..mergeable.len() - SPARED], most)
                    .into_iter()
                    .find(|group| group.len() > 1),
            );
        }
    }
    groups
}

/// For `optimize`: every file that must be rewritten, is small or overlaps another, to be sorted together.
pub(super) fn to_optimize(files: &[Candidate], sizes: FileSizes) -> Vec<usize> {
    let is_small = |file: &Candidate| file.class(sizes) > 0;
    // Writing ends with a small file, so one is no reason to write again.
    let several_small = files.iter().filter(|file| is_small(file)).count() > 1;
    let overlapping = overlapping(files);
    let wanted = |file: &&Candidate| {
        file.must_rewrite || several_small && is_small(file) || overlapping.contains(&file.position)
    };
    let chosen = files.iter().filter(wanted).collect_vec();
    // What is written may reach across the gaps between the chosen files, and must not overlap those there.
    let spans = || {
        chosen
            .iter()
            .map(|file| &file.span)
            .filter(|span| !span.is_empty())
    };
    let reach = spans().map(|span| span.start).min().unwrap_or(0)
        ..spans().map(|span| span.end).max().unwrap_or(0);
    let within = |file: &&Candidate| {
        wanted(file) || file.span.start < reach.end && reach.start < file.span.end
    };
    files
        .iter()
        .filter(within)
        .map(|file| file.position)
        .collect()
}

/// The most files that share some cluster value, smallest first. Sorted together they become
/// files that lie side by side.
fn deepest_overlap(files: Vec<&Candidate>) -> Vec<&Candidate> {
    let spans = files
        .iter()
        .map(|file| &file.span)
        .filter(|span| !span.is_empty());
    let edges = spans
        .flat_map(|span| [(span.start, 1), (span.end, -1)])
        .sorted();
    let depths = edges.scan(0, |depth, (value, step)| {
        *depth += step;
        Some((*depth, value))
    });
    let deepest = depths.max().map(|(_, value)| value);
    files
        .into_iter()
        .filter(|file| deepest.is_some_and(|value| file.span.contains(&value)))
        .sorted_by_key(|file| file.live)
        .collect()
}

/// Neighbours in time share a group, which keeps a time-clustered table's files from overlapping.
fn pack(files: &[&Candidate], most: u64) -> Vec<Vec<usize>> {
    let (mut group, mut rows, mut bytes) = (0, 0, 0);
    let groups = files.iter().chunk_by(|file| {
        rows += file.live;
        bytes += file.bytes;
        if rows > most || bytes > GROUP_BYTES {
            (group, rows, bytes) = (group + 1, file.live, file.bytes);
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

    fn candidate(position: usize, live: u64, span: Range<u32>) -> Candidate {
        Candidate {
            position,
            live,
            bytes: live,
            must_rewrite: false,
            span,
        }
    }

    #[test]
    fn a_thousand_small_runs_leave_few_files_and_rewrite_each_row_a_few_times() {
        let (mut sizes, mut rewritten) = (Vec::<u64>::new(), 0);
        for _ in 0..1000 {
            let files = sizes
                .iter()
                .enumerate()
                .map(|(position, &live)| candidate(position, live, 0..0))
                .collect_vec();
            let groups = rewrites(&files, FileSizes::default());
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

    #[test]
    fn the_sweep_finds_the_overlaps_that_comparing_each_pair_does() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let mut file = |position| {
                let start = random.u32(0..12);
                candidate(
                    position,
                    1,
                    start..(start + random.u32(0..4)) * start.min(1),
                )
            };
            let files = (0..6).map(&mut file).collect_vec();
            let meet = |a: &Candidate, b: &Candidate| {
                a.position != b.position && a.span.start < b.span.end && b.span.start < a.span.end
            };
            let plain = files.iter().filter(|a| files.iter().any(|b| meet(a, b)));
            let plain: HashSet<_> = plain.map(|file| file.position).collect();
            assert_eq!(overlapping(&files), plain, "{files:?}");
        }
    }

    #[test]
    fn large_files_are_rewritten_only_where_many_overlap_and_only_a_few() {
        let files = |span: fn(u32) -> Range<u32>| {
            (0..20)
                .map(|file| candidate(file as usize, 1 << 20, span(file)))
                .collect_vec()
        };
        assert!(rewrites(&files(|file| file..file + 3), FileSizes::default()).is_empty());
        assert_eq!(
            rewrites(&files(|file| file..99), FileSizes::default()),
            [[0, 1, 2, 3]]
        );
        assert!(to_optimize(&files(|file| file..file + 1), FileSizes::default()).is_empty());
    }
}
