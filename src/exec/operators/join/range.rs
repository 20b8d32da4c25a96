//! Answers up to two inequalities of a join's filter by search, among the build rows of one key.
//!
//! Each key's rows are sorted by the first inequality, so those that pass it are a prefix. Those
//! that pass the second are a suffix of that if intervals do not nest, as in a band or among the
//! versions of a row. If they do nest, a tree of minima skips the rows that fail.

use std::cmp::Reverse;
use std::hint::select_unpredictable;
use std::ops::Range;

use datafusion::arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::physical_expr::utils::{conjunction_opt, split_conjunction};
use datafusion::physical_plan::joins::utils::JoinFilter;
use itertools::Itertools;

use super::inequality::Inequality;
use super::spec::FilterPart;
use super::table::Runs;
use super::threads::Threads;

/// The searches that advance together, so that their cache misses overlap.
const LANES: usize = 32;
/// A node of the tree has 2 to the power of this many children.
const FAN_BITS: usize = 4;

pub(super) struct RangeIndex {
    first: Inequality,
    /// Its value in each sorted row, and one more so that an empty run can be read.
    firsts: Vec<i64>,
    /// With the least of its values so far in each run, and likewise one more.
    second: Option<(Inequality, Vec<i64>)>,
    /// Only if the second's values do not fall in every run.
    tree: Option<MinTree>,
    /// The other terms of the filter.
    pub residual: Option<FilterPart>,
}

impl RangeIndex {
    /// Sorts `runs`, if `filter` has an inequality.
    pub fn new(
        filter: &JoinFilter,
        build: &RecordBatch,
        runs: &mut Runs,
        threads: Threads,
    ) -> Option<Self> {
        let terms = split_conjunction(filter.expression());
        let found = terms.iter().enumerate();
        let mut found = found
            .filter_map(|(at, term)| Some((at, Inequality::of(term, filter)?)))
            .collect_vec();
        let pairs = (0..found.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
        if let Some((a, b)) = pairs.min_by_key(|(a, b)| Reverse(found[*a].1.affinity(&found[*b].1)))
        {
            let second = found.remove(b);
            found = vec![found.remove(a), second];
        }
        found.sort_by_key(|(_, term)| term.is_open());
        let others = (0..terms.len()).filter(|at| found.iter().all(|it| it.0 != *at));
        let residual = conjunction_opt(others.map(|at| terms[at].clone()));

        // The filter would see only rows whose keys match, so it may fail in others.
        let mut found = found.into_iter().map(|(_, term)| term);
        let (mut first, mut second) = (found.next()?, found.next());
        let firsts = first.values(build).ok()?;
        let seconds = second
            .as_mut()
            .map(|it| it.values(build))
            .transpose()
            .ok()?;
        let entry = |row: &u32| {
            let second = seconds.as_ref().map_or(0, |it| it[*row as usize]);
            (firsts[*row as usize], Reverse(second), *row)
        };
        let mut entries = runs.rows.iter().map(entry).collect_vec();
        drop((firsts, seconds));
        sort_runs(&mut entries, &runs.starts, threads);
        runs.rows = entries.iter().map(|it| it.2).collect();

        let mut tree = None;
        let second = second.map(|second| {
            let values = || entries.iter().map(|it| it.1.0);
            let mut least = values().collect_vec();
            for run in runs.starts.windows(2) {
                for at in run[0] as usize + 1..run[1] as usize {
                    least[at] = least[at].min(least[at - 1]);
                }
            }
            if !values().eq(least.iter().copied()) {
                tree = Some(MinTree::new(values().collect()));
            }
            least.push(0);
            (second, least)
        });
        Some(Self {
            first,
            firsts: entries.iter().map(|it| it.0).chain([0]).collect(),
            second,
            tree,
            residual: residual.map(|it| FilterPart::new(&it, filter)),
        })
    }

    /// Narrows each probe row's span to where its matches are. If rows between those may fail, it
    /// gives a way to skip them. After an error the spans are as they were.
    pub fn narrow(
        &self,
        probe: &RecordBatch,
        spans: &mut [Range<u32>],
    ) -> Result<Option<Skipper<'_>>> {
        let firsts = self.first.limits(probe)?;
        let seconds = self
            .second
            .as_ref()
            .map(|it| it.0.limits(probe))
            .transpose()?;
        let all = (0..spans.len() as u32).collect_vec();
        search(&self.firsts, spans, &all, &firsts, false);
        let Some(((_, least), limits)) = self.second.as_ref().zip(seconds) else {
            return Ok(None);
        };
        // Most rows match at most the last of their span, which takes no search and no branch.
        let (mut wide, mut count) = (all, 0);
        for (row, (span, limit)) in spans.iter_mut().zip(&limits).enumerate() {
            let passes = |back: u32| {
                let value = least[span.end.saturating_sub(back) as usize];
                (span.end - span.start >= back) & (value <= *limit)
            };
            let (last, more) = (passes(1), passes(2));
            span.start = select_unpredictable(more, span.start, span.end - u32::from(last));
            wide[count] = row as u32;
            count += usize::from(more);
        }
        search(least, spans, &wide[..count], &limits, true);
        Ok(self.tree.as_ref().map(|tree| Skipper { tree, limits }))
    }

    pub fn size(&self) -> usize {
        let second = self
            .second
            .as_ref()
            .map_or(0, |(term, least)| term.size() + 8 * least.len());
        let tree = self.tree.as_ref().map_or(0, |it| 9 * it.0[0].len());
        self.first.size() + 8 * self.firsts.len() + second + tree
    }
}

/// Cuts the spans of `rows` down to the values within their limits, which are a prefix unless values
/// are `falling`. The binary searches have no branches, and advance together.
fn search(values: &[i64], spans: &mut [Range<u32>], rows: &[u32], limits: &[i64], falling: bool) {
    let is_before = |at: u32, limit: i64| (values[at as usize] <= limit) != falling;
    for rows in rows.chunks(LANES) {
        let (mut lanes, mut longest) = ([(0, 0, 0); LANES], 0);
        let lanes = &mut lanes[..rows.len()];
        for (lane, row) in lanes.iter_mut().zip(rows) {
            let span = &spans[*row as usize];
            *lane = (span.start, span.end - span.start, limits[*row as usize]);
            longest = longest.max(lane.1);
        }
        while longest > 1 {
            for (base, count, limit) in lanes.iter_mut() {
                let middle = *base + *count / 2;
                *base = select_unpredictable(is_before(middle, *limit), middle, *base);
                *count -= *count / 2;
            }
            longest -= longest / 2;
        }
        for ((base, count, limit), row) in lanes.iter().zip(rows) {
            let span = &mut spans[*row as usize];
            let edge = if falling {
                &mut span.start
            } else {
                &mut span.end
            };
            *edge = base + count * u32::from(is_before(*base, *limit));
        }
    }
}

fn sort_runs<T: Ord + Send>(mut entries: &mut [T], starts: &[u32], threads: Threads) {
    let most = entries.len().div_ceil(threads.0).max(2);
    let (mut waiting, mut pieces) = (Vec::new(), Vec::new());
    for run in starts.windows(2) {
        waiting.extend(entries.split_off_mut(..(run[1] - run[0]) as usize));
        while let Some(piece) = waiting.pop() {
            match piece.len() {
                0 | 1 => {}
                // A run that would keep one thread busy for too long is halved at its median.
                count if count > most && !piece.is_sorted() => {
                    let (low, _, high) = piece.select_nth_unstable(count / 2);
                    waiting.extend([low, high]);
                }
                _ => pieces.push(piece),
            }
        }
    }
    let at_once = pieces.len() / (16 * threads.0) + 1;
    threads.for_each(pieces.chunks_mut(at_once), |pieces| {
        pieces.iter_mut().for_each(|piece| piece.sort_unstable());
    });
}

/// Values, then the least of each few of those, and so on.
struct MinTree(Vec<Vec<i64>>);

impl MinTree {
    fn new(values: Vec<i64>) -> Self {
        let above = |level: &Vec<i64>| {
            let nodes = level
                .chunks(1 << FAN_BITS)
                .filter_map(|it| it.iter().copied().min());
            (level.len() > 1).then(|| nodes.collect())
        };
        Self(std::iter::successors(Some(values), above).collect())
    }
}

/// Finds the build rows that pass the second inequality, for the rows of one probe batch.
pub(super) struct Skipper<'a> {
    tree: &'a MinTree,
    limits: Vec<i64>,
}

impl Skipper<'_> {
    /// The first position in `span` that probe row `row` matches, or its end.
    #[inline]
    pub fn next(&self, row: usize, span: &Range<u32>) -> u32 {
        let (levels, limit) = (&self.tree.0, self.limits[row]);
        let (mut at, mut level) = (span.start as usize, 0);
        while at << (FAN_BITS * level) < span.end as usize {
            if levels[level][at] > limit {
                at += 1;
                if at % (1 << FAN_BITS) == 0 && level + 1 < levels.len() {
                    (at, level) = (at >> FAN_BITS, level + 1);
                }
            } else if level == 0 {
                return at as u32;
            } else {
                (at, level) = (at << FAN_BITS, level - 1);
            }
        }
        span.end
    }
}
