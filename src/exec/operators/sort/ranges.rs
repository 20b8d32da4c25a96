//! Sorts rows in memory by sample sort: they are split into key ranges that fit the CPU's cache, and
//! each range is sorted on its own. No column is ever read at random across all rows, and no merge follows.

use std::cmp::Ordering;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::compute::{
    LexicographicalComparator, SortColumn, concat, concat_batches, interleave, take,
};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream as Rows;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::{Sorter, key_prefixes, sort_indices};
use crate::arrays::{compact, compact_batch};
use crate::exec::memory::{logical_size, stream_of};
use crate::exec::operators::columns::{bucket_order, bucket_starts};

/// A column of so many rows, or their keys twice, fits a core's own cache. Tests split at small sizes.
pub(super) const RANGE_ROWS: usize = if cfg!(test) { 1 << 7 } else { 1 << 15 };
const MOST_RANGES: usize = 2048;
const SAMPLES_PER_RANGE: usize = 16;

/// Rows in memory, with the bytes of each batch.
#[derive(Debug, Default)]
pub(super) struct Batches {
    pub all: Vec<(RecordBatch, usize)>,
    pub rows: usize,
    pub bytes: usize,
}

impl Batches {
    pub fn push(&mut self, batch: RecordBatch, bytes: usize) {
        if batch.num_rows() > 0 {
            self.rows += batch.num_rows();
            self.bytes += bytes;
            self.all.push((batch, bytes));
        }
    }

    pub fn append(&mut self, other: Self) {
        for (batch, bytes) in other.all {
            self.push(batch, bytes);
        }
    }

    /// One column of all rows, of which there are some.
    pub fn column(&self, at: usize) -> Result<ArrayRef> {
        Ok(concat(&self.arrays(at))?)
    }

    fn arrays(&self, at: usize) -> Vec<&dyn Array> {
        (self.all.iter().map(|(it, _)| it.column(at).as_ref())).collect()
    }

    /// The same rows, in groups of about `rows` rows or `bytes` bytes, whichever is less.
    fn chunks(self, rows: usize, bytes: usize) -> Vec<Self> {
        let (mut chunks, mut last) = (Vec::new(), Self::default());
        for (batch, size) in self.all {
            let count = batch.num_rows();
            let step = rows.min(count * bytes / size.max(1)).max(1);
            for start in (0..count).step_by(step) {
                let length = step.min(count - start);
                if last.rows + length > rows || last.bytes >= bytes {
                    chunks.push(std::mem::take(&mut last));
                }
                let part = match length == count {
                    true => batch.clone(),
                    false => batch.slice(start, length),
                };
                last.push(part, size * length / count);
            }
        }
        chunks.push(last);
        chunks
    }
}

impl Sorter {
    /// `rows` in order. They are split first if they are more than `ranges` ranges' worth.
    pub(super) fn sorted(self: &Arc<Self>, rows: Batches, ranges: usize) -> Rows {
        let this = self.clone();
        let sorted = async move {
            if rows.rows <= ranges * RANGE_ROWS && rows.bytes <= 2 * this.range_bytes {
                tokio::task::consume_budget().await;
                return Ok(stream::iter([this.sort_range(rows)]).left_stream());
            }
            let ranges = this.split(rows, this.keys.len()).await?;
            let sort = |this: Arc<Self>, range| async move { this.sort_range(range) };
            Result::<_>::Ok(this.in_parallel(ranges, sort).right_stream())
        };
        let batches = stream::once(sorted).try_flatten();
        let batches = batches.map_ok(|it| stream::iter(it).map(Ok)).try_flatten();
        stream_of(self.schema.clone(), batches)
    }

    /// `rows` as ascending ranges of the first `keys` keys. Rows that tie keep their order.
    pub(super) async fn split(
        self: &Arc<Self>,
        rows: Batches,
        keys: usize,
    ) -> Result<Vec<Batches>> {
        let count = (rows.rows / RANGE_ROWS).max(rows.bytes / self.range_bytes);
        let count = count.min(MOST_RANGES).min(rows.rows);
        if count < 2 || keys == 0 {
            return Ok(vec![rows]);
        }
        let splitters = Arc::new(self.splitters(&rows, keys, count)?);
        // Each range gets a slice of each chunk, and slices should not be tiny.
        let chunks = rows.chunks((2 * RANGE_ROWS).max(192 * count), self.range_bytes);
        let mut scattered = self.in_parallel(chunks, move |this, chunk| {
            let splitters = splitters.clone();
            async move { this.scatter(chunk, &splitters) }
        });
        let mut ranges = (0..count).map(|_| Batches::default()).collect_vec();
        while let Some(slices) = scattered.try_next().await? {
            for (range, batch, bytes) in slices {
                ranges[range].push(batch, bytes);
            }
        }
        ranges.retain(|range| range.rows > 0);
        Ok(ranges)
    }

    /// Up to `count - 1` keys that cut `rows` into even ranges. A frequent key comes twice.
    fn splitters(&self, rows: &Batches, keys: usize, count: usize) -> Result<Vec<ArrayRef>> {
        let step = (rows.rows / (count * SAMPLES_PER_RANGE)).max(1);
        let (mut random, mut picks, mut row) = (fastrand::Rng::with_seed(0), Vec::new(), 0);
        for (at, (batch, _)) in rows.all.iter().enumerate() {
            while row < batch.num_rows() {
                picks.push((at, row));
                row += random.usize(1..2 * step);
            }
            row -= batch.num_rows();
        }
        let sample = self.keys[..keys]
            .iter()
            .map(|(at, _)| interleave(&rows.arrays(*at), &picks));
        let sample = self.sort_columns(sample.try_collect()?);
        let order = sort_indices(&sample, picks.len())?;
        let (sampled, mut chosen) = (
            LexicographicalComparator::try_new(&sample)?,
            Vec::<u32>::new(),
        );
        for at in (1..count).map(|range| range * picks.len() / count) {
            let row = order.as_ref().map_or(at as u32, |order| order[at]);
            let before = chosen.iter().nth_back(1);
            if before.is_none_or(|before| sampled.compare(*before as usize, row as usize).is_ne()) {
                chosen.push(row);
            }
        }
        let chosen = UInt32Array::from(chosen);
        let splitter = |key: &SortColumn| Ok(compact(&take(&key.values, &chosen, None)?));
        sample.iter().map(splitter).collect()
    }

    /// The range of each row: how many splitters are less, and one more if the next is equal.
    /// A key that is a splitter twice so has a range of its own, which needs no sort.
    fn find_ranges(&self, chunk: &Batches, splitters: &[ArrayRef]) -> Result<Vec<u16>> {
        let count = splitters[0].len();
        let keys = self.keys.iter().zip(splitters).map(|((at, _), splitters)| {
            concat(&[vec![splitters.as_ref()], chunk.arrays(*at)].concat())
        });
        let keys = self.sort_columns(keys.try_collect()?);
        let (words, is_whole) = key_prefixes(&keys, count + chunk.rows, u64::BITS)?;
        let (bounds, words) = words.split_at(count);
        let whole = LexicographicalComparator::try_new(&keys)?;
        let find = |(row, word): (usize, &u64)| {
            let mut less = bounds.partition_point(|bound| bound < word);
            let ties = bounds.get(less) == Some(word);
            if is_whole || !ties {
                return less as u16 + u16::from(ties);
            }
            let (mut end, mut is_equal) = (bounds.partition_point(|bound| bound <= word), false);
            while less < end {
                let middle = less.midpoint(end);
                match whole.compare(middle, count + row) {
                    Ordering::Less => less = middle + 1,
                    order => (end, is_equal) = (middle, order.is_eq()),
                }
            }
            less as u16 + u16::from(is_equal)
        };
        Ok(words.iter().enumerate().map(find).collect())
    }

    /// The rows of `chunk` by range, each slice with its bytes.
    fn scatter(
        &self,
        mut chunk: Batches,
        splitters: &[ArrayRef],
    ) -> Result<Vec<(usize, RecordBatch, usize)>> {
        let mut ranges = self.find_ranges(&chunk, splitters)?;
        if !ranges.is_sorted() {
            let starts = bucket_starts(&ranges, splitters[0].len() + 1);
            let order = bucket_order(&ranges, &starts);
            for (range, (start, end)) in starts.iter().tuple_windows().enumerate() {
                ranges[*start as usize..*end as usize].fill(range as u16);
            }
            let columns = (0..self.schema.fields().len())
                .map(|at| Ok(compact(&take(&chunk.column(at)?, &order, None)?)));
            let batch = RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_>>()?)?;
            chunk.all = vec![(batch, chunk.bytes)];
        }
        let (mut slices, mut ranges) = (Vec::new(), &ranges[..]);
        for (batch, bytes) in chunk.all {
            let (count, mut start) = (batch.num_rows(), 0);
            while start < count {
                let length = ranges[..count - start].partition_point(|it| *it == ranges[0]);
                let slice = batch.slice(start, length);
                slices.push((ranges[0].into(), slice, bytes * length / count));
                (start, ranges) = (start + length, &ranges[length..]);
            }
        }
        Ok(slices)
    }

    fn sort_range(&self, mut range: Batches) -> Result<Vec<RecordBatch>> {
        if range.rows == 0 {
            return Ok(Vec::new());
        }
        let keys = self.keys.iter().map(|(at, _)| range.column(*at));
        let keys = self.sort_columns(keys.try_collect()?);
        let (batch_rows, batch_bytes) = (self.batch_rows(), self.range_bytes / 4);
        let Some(order) = sort_indices(&keys, range.rows)? else {
            let join = |chunk: Batches| match &chunk.all[..] {
                [(only, _)] => Ok(only.clone()),
                all => {
                    let batch = concat_batches(&self.schema, all.iter().map(|it| &it.0))?;
                    Ok(compact_batch(&batch)?)
                }
            };
            let chunks = range.chunks(batch_rows, batch_bytes);
            return chunks.into_iter().map(join).collect();
        };
        // A slice's bytes are only its share of a chunk's, which matters where rows are wide.
        if range.bytes > 256 * range.rows {
            range.bytes = range.all.iter().map(|it| logical_size(&it.0)).sum();
        }
        let count = (range.rows.div_ceil(batch_rows)).max(range.bytes / batch_bytes);
        let (step, order) = (range.rows.div_ceil(count), UInt32Array::from(order));
        let mut batches = vec![Vec::new(); range.rows.div_ceil(step)];
        for at in 0..self.schema.fields().len() {
            // Text is copied before its rows are shuffled, while it can be read in order.
            let column = compact(&match self.keys.iter().position(|key| key.0 == at) {
                Some(key) => keys[key].values.clone(),
                None => range.column(at)?,
            });
            for (batch, start) in batches.iter_mut().zip((0..).step_by(step)) {
                let rows = order.slice(start, step.min(range.rows - start));
                batch.push(take(&column, &rows, None)?);
            }
        }
        let batch = |columns| Ok(RecordBatch::try_new(self.schema.clone(), columns)?);
        batches.into_iter().map(batch).collect()
    }
}
