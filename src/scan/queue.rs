//! Which partition reads which row group.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::compute::{SortOptions, concat, sort_to_indices};
use datafusion::arrow::datatypes::Field;
use itertools::Itertools;
use parking_lot::Mutex;

use super::dynamic::FilterSource;
use super::exec::assign_partitions;
use super::read::{Reader, RowGroupScan};
use crate::error::{Error, Result};

/// The row groups that are left of a scan which runs once. They are divided when the first
/// partition starts, since the joins above have their keys by then.
#[derive(Debug)]
pub(crate) struct Queue {
    /// Whether a partition that has finished takes over row groups of the others.
    any_order: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    shares: Vec<VecDeque<RowGroupScan>>,
    started: Vec<bool>,
}

impl Queue {
    pub fn new(any_order: bool) -> Arc<Self> {
        Arc::new(Self {
            any_order,
            state: Mutex::default(),
        })
    }

    pub(super) fn start(
        &self,
        partition: usize,
        reader: &Reader,
        planned: &[Vec<RowGroupScan>],
    ) -> Result<()> {
        let mut state = self.state.lock();
        if state.started.is_empty() {
            let shares = self.divide(reader, planned)?.into_iter();
            let shares = shares.pad_using(planned.len(), |_| Vec::new());
            state.shares = shares.map(VecDeque::from).collect();
            state.started = vec![false; planned.len()];
        }
        match std::mem::replace(&mut state.started[partition], true) {
            true => Err(Error::internal("a scan that shares its work ran twice")),
            false => Ok(()),
        }
    }

    pub(super) fn next(&self, partition: usize) -> Option<RowGroupScan> {
        let shares = &mut self.state.lock().shares;
        shares[partition].pop_front().or_else(|| {
            let longest = shares.iter_mut().max_by_key(|share| share.len());
            longest.filter(|_| self.any_order)?.pop_back()
        })
    }

    fn divide(
        &self,
        reader: &Reader,
        planned: &[Vec<RowGroupScan>],
    ) -> Result<Vec<Vec<RowGroupScan>>> {
        let (snapshots, mut scans) = (reader.snapshots()?, Vec::new());
        for scan in planned.iter().flatten() {
            // Stealing evens the work out by itself.
            if self.any_order || reader.may_hold(scan, &snapshots)? {
                scans.push(scan.clone());
            }
        }
        let top = reader.dynamic.iter().find_map(|it| match &it.source {
            FilterSource::TopK(_, _, order) if self.any_order => Some((&it.column, *order)),
            _ => None,
        });
        let Some(ranks) = top.and_then(|(column, order)| best_first(reader, &scans, column, order))
        else {
            return Ok(assign_partitions(scans, planned.len()));
        };
        let share = |partition| {
            let own = ranks.iter().skip(partition).step_by(planned.len());
            own.map(|&at| scans[at as usize].clone()).collect()
        };
        Ok((0..planned.len()).map(share).collect())
    }
}

/// The positions of `scans` by their bounds, so that the first rows read give a top-k sort a tight one.
fn best_first(
    reader: &Reader,
    scans: &[RowGroupScan],
    column: &Field,
    order: SortOptions,
) -> Option<Vec<u32>> {
    let best = scans.iter().map(|scan| {
        let bounds = reader.bounds(scan, column.name())?;
        Some(if order.descending {
            bounds.max
        } else {
            bounds.min
        })
    });
    let best: Vec<_> = best.collect::<Option<_>>()?;
    let best = concat(&best.iter().map(AsRef::as_ref).collect_vec()).ok()?;
    let ranks = sort_to_indices(&best, Some(order), None).ok()?;
    Some(ranks.values().to_vec())
}
