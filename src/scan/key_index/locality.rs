//! Decides from the data whether a key needs an index.

use std::ops::Range;

use datafusion::arrow::array::{Array, ArrayRef, make_comparator};
use datafusion::arrow::compute::{SortOptions, cast, concat, rank};
use datafusion::arrow::datatypes::{DataType, Field};
use futures::{StreamExt, TryStreamExt};
use hashbrown::HashSet;
use itertools::Itertools;

use super::IndexedKey;
use crate::error::Result;
use crate::prune::{MinMaxStats, Nulls, hash_rows};
use crate::scan::{FileSet, Footer};

/// Statistics prune well enough if they leave fewer pages than this for a key, and under half the table.
const FEW_PAGES: u64 = 64;
/// Keys with more rows than this stand for groups, such as regions. An index would spare little.
const GROUP_ROWS: usize = 32;
const SAMPLED_PAIRS: usize = 64;
const SAMPLED_FILES: usize = 64;
const CONCURRENT_FOOTERS: usize = 32;

/// Whether the keys of these neighbouring rows stand for groups.
pub(crate) fn is_repetitive(parts: &[ArrayRef]) -> Result<bool> {
    let hashes = hash_rows(parts)?;
    // Keys that are wholly NULL get no entries.
    let nulls = parts.iter().map(Array::null_count).min().unwrap_or(0);
    Ok(HashSet::<&u64>::from_iter(&hashes).len() * GROUP_ROWS < hashes.len() - nulls)
}

/// A guess, from the first rows of a write, at what [`FileSet::scatters`] will say of all of them.
pub(crate) fn looks_scattered(parts: &[ArrayRef]) -> Result<bool> {
    let mut random = fastrand::Rng::with_seed(0);
    for part in parts {
        let (order, rows) = (
            make_comparator(part, part, SortOptions::default())?,
            part.len(),
        );
        let third = rows / 3;
        let pair = |_| order(random.usize(..third), rows - 1 - random.usize(..third));
        let orders = (0..SAMPLED_PAIRS.min(third)).map(pair).collect_vec();
        let rising = orders.iter().filter(|order| order.is_lt()).count();
        let falling = orders.iter().filter(|order| order.is_gt()).count();
        if rising.min(falling) * 8 <= orders.len() {
            return Ok(false);
        }
    }
    Ok(true)
}

impl FileSet {
    /// Whether no column of `key` has page statistics that narrow the search for a typical row.
    pub async fn scatters(&self, key: &IndexedKey, page_rows: usize) -> Result<bool> {
        let step = self.files.len().div_ceil(SAMPLED_FILES).max(1);
        let footers = self.files.iter().step_by(step);
        let footers = footers.map(|file| file.paged_footer()).collect_vec();
        let footers = futures::stream::iter(footers).buffered(CONCURRENT_FOOTERS);
        let footers: Vec<_> = footers.try_collect().await?;
        for field in key.columns() {
            let zones = footers.iter().flat_map(|footer| zones(footer, field));
            let spans = spans(&zones.collect_vec())?;
            if !overlap_much(&spans, FEW_PAGES.saturating_mul(page_rows as u64)) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// For each row group, the rows and the bounds of its pages, or else its own.
fn zones(footer: &Footer, field: &Field) -> Vec<(Vec<u64>, MinMaxStats)> {
    let of_group = |group: usize| {
        let Range { start, end } = footer.rows_of(group);
        let (starts, bounds) = (footer.page_bounds(field, group))
            .or_else(|| Some((vec![0], footer.bounds_in(field, group..group + 1)?)))?;
        let edges = starts.into_iter().chain([end - start]).tuple_windows();
        Some((edges.map(|(start, end)| end - start).collect(), bounds))
    };
    (0..footer.row_groups()).filter_map(of_group).collect()
}

/// The min and the max of each zone that has values, as ranks, and its rows.
fn spans(groups: &[(Vec<u64>, MinMaxStats)]) -> Result<Vec<(u32, u32, u64)>> {
    if groups.is_empty() {
        return Ok(Vec::new());
    }
    let mins = groups.iter().map(|(_, bounds)| bounds.min.as_ref());
    let maxes = groups.iter().map(|(_, bounds)| bounds.max.as_ref());
    let mut values = concat(&mins.chain(maxes).collect_vec())?;
    if values.data_type().is_string() {
        // Arrow ranks no views.
        values = cast(&values, &DataType::Utf8)?;
    }
    let (ranks, count) = (rank(&values, None)?, values.len() / 2);
    let bound = |at, unknown| {
        if values.is_null(at) {
            unknown
        } else {
            ranks[at]
        }
    };
    let zones = (groups.iter()).flat_map(|(rows, bounds)| rows.iter().zip(&bounds.nulls));
    let zones = zones.enumerate().filter(|(_, it)| *it.1 != Nulls::All);
    Ok((zones.map(|(at, it)| (bound(at, 0), bound(count + at, u32::MAX), *it.0))).collect())
}

/// Whether most rows lie in zones that overlap `many` rows of the others, or half of those.
fn overlap_much(spans: &[(u32, u32, u64)], many: u64) -> bool {
    // Each edge, ascending, with the rows of the zones up to it.
    let running = |edge: fn(&(u32, u32, u64)) -> u32| {
        let (edges, mut rows) = (spans.iter().map(|span| (edge(span), span.2)).sorted(), 0);
        let add = |(edge, own)| {
            rows += own;
            (edge, rows)
        };
        edges.map(add).collect_vec()
    };
    let (starts, ends) = (running(|span| span.0), running(|span| span.1));
    let rows_of = |edges: &[(u32, u64)], count: usize| edges[..count].last().map_or(0, |it| it.1);
    let all = rows_of(&starts, starts.len());
    let is_crowded = |&&(min, max, own): &&(u32, u32, u64)| {
        let begun = rows_of(&starts, starts.partition_point(|it| it.0 <= max));
        let ended = rows_of(&ends, ends.partition_point(|it| it.0 < min));
        begun.saturating_sub(ended + own) >= many.min((all - own).div_ceil(2))
    };
    let crowded: u64 = spans.iter().filter(is_crowded).map(|span| span.2).sum();
    crowded * 2 > all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_zones_that_mostly_overlap_need_an_index() {
        let needs = |span: fn(u32) -> (u32, u32)| {
            let spans = (0..1000).map(span).map(|(min, max)| (min, max, 10));
            overlap_much(&spans.collect_vec(), 640)
        };
        assert!(!needs(|zone| (zone * 10, zone * 10 + 9)), "sorted");
        assert!(!needs(|zone| (zone * 10, zone * 10 + 45)), "nearly sorted");
        let corrected = |zone| match zone % 50 {
            0 => (0, 9999),
            _ => (zone * 10, zone * 10 + 9),
        };
        assert!(!needs(corrected), "sorted, with a few corrections");
        assert!(needs(|zone| (zone % 7, 9999 - zone % 5)), "random");
        assert!(needs(|zone| (zone % 4, zone % 4)), "four values");
        assert!(needs(|zone| (zone % 5 * 9, zone % 5 * 9 + 8)), "short runs");
    }
}
