//! Lists the pairs of rows that one probe batch matches, a bounded number at a time.

use std::ops::Range;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{JoinSide, internal_datafusion_err};
use datafusion::error::Result;
use datafusion::physical_plan::joins::utils::ColumnIndex;

use super::build::BuildSide;
use super::output::Selection;
use super::range::Skipper;
use super::spec::{FilterPart, is_true};
use super::table::{Candidates, NONE};
use crate::exec::operators::keys::Keys;

/// The pairs that one store writes.
const AT_ONCE: usize = 8;

#[derive(Default)]
pub(super) struct Pairs {
    pub build: Vec<u32>,
    pub probe: Vec<u32>,
}

impl Pairs {
    /// From the one build row of each probe row, or [`NONE`].
    pub fn of(rows: Vec<u32>) -> Self {
        let all = rows.iter().fold(true, |all, row| all & (*row != NONE));
        let mut pairs = Self {
            probe: (0..rows.len() as u32).collect(),
            build: rows,
        };
        if !all {
            pairs.retain(|row| row != NONE);
        }
        pairs
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.build.len()
    }

    /// Keeps the pairs for whose build row `keep` holds, without branching on it.
    #[inline]
    pub fn retain(&mut self, keep: impl Fn(u32) -> bool) {
        let (count, mut kept) = (self.len(), 0);
        let (build, probe) = (&mut self.build[..count], &mut self.probe[..count]);
        for at in 0..count {
            let row = build[at];
            (build[kept], probe[kept]) = (row, probe[at]);
            kept += usize::from(keep(row));
        }
        self.build.truncate(kept);
        self.probe.truncate(kept);
    }

    /// Adds a pair with [`NONE`], in its place, for each of `rows` that has no pair. The pairs are
    /// in probe order. Gives the first probe row that is not accounted for.
    pub fn pad(&mut self, rows: Range<u32>) -> u32 {
        let (found, mut next) = (std::mem::take(self), rows.start);
        self.build.reserve(found.len().max(rows.len()));
        self.probe.reserve(found.len().max(rows.len()));
        let pairs = found.build.into_iter().zip(found.probe);
        for (build, probe) in pairs.chain([(NONE, rows.end)]) {
            (next..probe).for_each(|row| self.push(NONE, row));
            next = next.max(probe);
            if build != NONE {
                self.push(build, probe);
                next = probe + 1;
            }
        }
        next
    }

    #[inline]
    fn push(&mut self, build: u32, probe: u32) {
        self.build.push(build);
        self.probe.push(probe);
    }
}

/// One probe batch, and what its candidates must still pass.
pub(super) struct Matcher<'a> {
    build: &'a BuildSide,
    probe: &'a RecordBatch,
    skipper: Option<Skipper<'a>>,
    filter: Option<&'a FilterPart>,
}

impl<'a> Matcher<'a> {
    pub fn new(build: &'a BuildSide, probe: &'a RecordBatch, keys: &Keys) -> (Self, Candidates) {
        let (mut skipper, mut filter) = (None, build.filter.as_ref());
        let mut candidates = build.table.lookup(keys);
        if let Candidates::Many(spans) = &mut candidates
            && let Some(range) = &build.range
            // The filter would see only rows whose keys match, so it may fail in others.
            && let Ok(found) = range.narrow(probe, spans)
        {
            (skipper, filter) = (found, range.residual.as_ref());
            // A span starts at a match, so one of a single row has nothing to skip.
            if spans
                .iter()
                .fold(true, |all, it| all & (it.end - it.start <= 1))
            {
                let row = |span: &Range<u32>| span.start | (span.end - span.start).wrapping_sub(1);
                candidates = Candidates::One(spans.iter().map(row).collect());
                skipper = None;
            }
        }
        (
            Self {
                build,
                probe,
                skipper,
                filter,
            },
            candidates,
        )
    }

    /// Whether every candidate is a match.
    pub fn is_exact(&self) -> bool {
        self.filter.is_none() && self.skipper.is_none()
    }

    /// Takes up to `each` candidates from the span of each of `rows`, and up to `most` in all.
    pub fn take(
        &self,
        spans: &mut [Range<u32>],
        rows: impl Iterator<Item = usize>,
        each: usize,
        most: usize,
    ) -> Pairs {
        let (mut build, mut probe) = (vec![0; most + AT_ONCE], vec![0; most + AT_ONCE]);
        let mut filled = 0;
        for row in rows {
            let span = &mut spans[row];
            let count = ((span.end - span.start) as usize)
                .min(each)
                .min(most - filled);
            if let Some(skipper) = &self.skipper {
                for _ in 0..count {
                    span.start = skipper.next(row, span);
                    let Some(at) = span.next() else { break };
                    (build[filled], probe[filled]) = (at, row as u32);
                    filled += 1;
                }
            } else {
                // Short spans are written too far and then overwritten, so their lengths cause no branch.
                let mut at = 0;
                loop {
                    let start = span.start + at as u32;
                    let rows: [u32; AT_ONCE] =
                        std::array::from_fn(|it| start.wrapping_add(it as u32));
                    build[filled + at..][..AT_ONCE].copy_from_slice(&rows);
                    probe[filled + at..][..AT_ONCE].copy_from_slice(&[row as u32; AT_ONCE]);
                    at += AT_ONCE;
                    if at >= count {
                        break;
                    }
                }
                span.start += count as u32;
                filled += count;
            }
            if filled == most {
                break;
            }
        }
        build.truncate(filled);
        probe.truncate(filled);
        Pairs { build, probe }
    }

    /// Drops the pairs that fail the filter.
    pub fn filter(&self, pairs: &mut Pairs) -> Result<()> {
        let Some(filter) = self.filter.filter(|_| pairs.len() > 0) else {
            return Ok(());
        };
        let build = Selection::of(&self.build.rows, pairs.build.clone());
        let probe = Selection::in_order(self.probe, pairs.probe.clone());
        let values = |column: &ColumnIndex| {
            let side = if column.side == JoinSide::Left {
                &build
            } else {
                &probe
            };
            (side.column(column.index)?)
                .ok_or_else(|| internal_datafusion_err!("a pair lacks a row"))
        };
        let passed = is_true(&filter.evaluate(pairs.len(), &values)?)?;
        let count = passed.count_set_bits();
        if count < pairs.len() {
            for (kept, at) in passed.set_indices().enumerate() {
                (pairs.build[kept], pairs.probe[kept]) = (pairs.build[at], pairs.probe[at]);
            }
            pairs.build.truncate(count);
            pairs.probe.truncate(count);
        }
        Ok(())
    }
}
