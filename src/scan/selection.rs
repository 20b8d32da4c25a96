//! The wanted rows of a row group, counted from its start.

use std::ops::Range;

use datafusion::arrow::buffer::BooleanBuffer;
use itertools::{Either, Itertools};
use roaring::RoaringTreemap;

/// Runs that are shorter than this on average are decoded faster row by row.
const SHORT_RUN_ROWS: usize = 128;

/// Ascending rows.
#[derive(Debug, Clone)]
pub(super) enum Selection {
    Runs(Vec<Range<u32>>),
    Rows(Vec<u32>),
}

impl Selection {
    /// `runs` must ascend, and not overlap.
    pub fn of_runs(runs: impl IntoIterator<Item = Range<u32>>) -> Self {
        let runs = runs.into_iter().filter(|run| !run.is_empty());
        let runs = runs.coalesce(|a, b| match a.end == b.start {
            true => Ok(a.start..b.end),
            false => Err((a, b)),
        });
        let runs = runs.collect_vec();
        let rows: usize = runs.iter().map(|run| run.len()).sum();
        if runs.len() < 2 || rows >= runs.len() * SHORT_RUN_ROWS {
            return Self::Runs(runs);
        }
        let mut each = Vec::with_capacity(rows);
        runs.into_iter().for_each(|run| each.extend(run));
        Self::Rows(each)
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Runs(runs) => runs.iter().map(|run| run.len()).sum(),
            Self::Rows(rows) => rows.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn runs(&self) -> impl Iterator<Item = Range<u32>> {
        match self {
            Self::Runs(runs) => Either::Left(runs.iter().cloned()),
            Self::Rows(rows) => Either::Right(
                (rows.chunk_by(|a, b| a + 1 == *b)).map(|run| run[0]..run[0] + run.len() as u32),
            ),
        }
    }

    pub fn overlaps(&self, range: Range<u32>) -> bool {
        let first = match self {
            Self::Runs(runs) => {
                let first = runs.get(runs.partition_point(|run| run.end <= range.start));
                first.map(|run| run.start)
            }
            Self::Rows(rows) => (rows.get(rows.partition_point(|row| *row < range.start))).copied(),
        };
        first.is_some_and(|first| first < range.end)
    }

    /// The rows that lie in `ranges`, which ascend.
    pub fn within(&self, ranges: impl Iterator<Item = Range<u32>>) -> Self {
        let (mut runs, mut kept) = (self.runs().peekable(), Vec::new());
        for range in ranges {
            while let Some(run) = runs.peek().filter(|run| run.start < range.end) {
                kept.push(run.start.max(range.start)..run.end.min(range.end));
                if runs.next_if(|run| run.end <= range.end).is_none() {
                    break;
                }
            }
        }
        Self::of_runs(kept)
    }

    /// Without the rows in `gone`, which counts them from `start` rows earlier.
    pub fn without(self, gone: &RoaringTreemap, start: u64) -> Self {
        let runs = match self {
            _ if gone.is_empty() => return self,
            Self::Rows(mut rows) => {
                rows.retain(|row| !gone.contains(start + u64::from(*row)));
                return Self::Rows(rows);
            }
            Self::Runs(runs) => runs,
        };
        // A change feed leaves out nearly all rows, and must not step through them.
        if runs
            .last()
            .is_some_and(|last| 2 * gone.len() > u64::from(last.end))
        {
            let mut kept = RoaringTreemap::new();
            for run in &runs {
                kept.insert_range(start + u64::from(run.start)..start + u64::from(run.end));
            }
            let all = kept.len();
            kept -= gone;
            if 16 * kept.len() < all {
                let rows = kept.iter().map(|row| (row - start) as u32);
                return Self::of_runs(rows.map(|row| row..row + 1));
            }
        }
        let mut gone = gone.iter();
        gone.advance_to(start);
        let (mut gone, mut kept) = (gone.map(|row| row - start).peekable(), Vec::new());
        for mut run in runs {
            while let Some(row) = gone.next_if(|row| *row < run.end.into()) {
                kept.push(run.start..row as u32);
                run.start = run.start.max(row as u32 + 1);
            }
            kept.push(run);
        }
        Self::of_runs(kept)
    }

    /// Adds to `kept` the rows that pass. `passed` has a bit for each.
    pub fn filter_into(&self, passed: &BooleanBuffer, kept: &mut Vec<u32>) {
        match self {
            Self::Runs(runs) => {
                let mut done = 0;
                for run in runs {
                    add_set_bits(&passed.slice(done, run.len()), run.start, kept);
                    done += run.len();
                }
            }
            Self::Rows(rows) => {
                let start = kept.len();
                add_set_bits(passed, 0, kept);
                (kept[start..].iter_mut()).for_each(|row| *row = rows[*row as usize]);
            }
        }
    }
}

/// Adds to `kept` the position of each set bit, counted from `first`.
fn add_set_bits(passed: &BooleanBuffer, first: u32, kept: &mut Vec<u32>) {
    for (mut word, base) in (passed.bit_chunks().iter_padded()).zip((first..).step_by(64)) {
        match word {
            0 => {}
            u64::MAX => kept.extend(base..base + 64),
            _ => kept.extend((0..word.count_ones()).map(|_| {
                let bit = word.trailing_zeros();
                word &= word - 1;
                base + bit
            })),
        }
    }
}

/// Hands out a selection a batch at a time.
pub(super) struct Cursor {
    rows: Selection,
    /// The first run or row that is left.
    next: usize,
    left: usize,
}

impl Cursor {
    pub fn new(rows: Selection) -> Self {
        Self {
            left: rows.len(),
            rows,
            next: 0,
        }
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// The next `count` rows, of which there must be at least one and at most those left.
    pub fn take(&mut self, mut count: usize) -> Selection {
        self.left -= count;
        let mut taken = Vec::new();
        match &mut self.rows {
            Selection::Rows(rows) => {
                let rows = &rows[self.next..self.next + count];
                self.next += count;
                let span = rows[0]..rows[count - 1] + 1;
                if span.len() != count {
                    return Selection::Rows(rows.to_vec());
                }
                taken.push(span);
            }
            Selection::Runs(runs) => {
                while count > 0 {
                    let run = &mut runs[self.next];
                    let length = run.len().min(count);
                    taken.push(run.start..run.start + length as u32);
                    run.start += length as u32;
                    self.next += usize::from(run.start == run.end);
                    count -= length;
                }
            }
        }
        Selection::Runs(taken)
    }
}
