//! Streams the probe side through a build side, for every kind of join. Probe rows stay in order.

use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::common::{JoinSide, JoinType};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, async_try_stream};
use futures::TryStreamExt;
use itertools::Itertools;
use tokio::task::coop::consume_budget;

use super::build::BuildSide;
use super::output::{Output, Selection, batch_rows};
use super::pairs::{Matcher, Pairs};
use super::table::{Candidates, NONE};
use crate::arrays::bytes_of;
use crate::exec::memory::{Budget, stream_of};
use crate::exec::operators::columns::slices;
use crate::exec::operators::keys::Keys;

impl BuildSide {
    /// Whether all its output is build rows, which several partitions share out by [`Self::share_of_rows`].
    pub fn shares_out_rows(&self) -> bool {
        self.partitions > 1 && self.spec.subquery_side() == Some(JoinSide::Right)
    }

    /// The join's rows for one probe stream. The last to end also gives the build rows that are due.
    pub fn probe(self: Arc<Self>, mut input: Rows, budget: &Budget) -> Rows {
        if let Some(subquery) = &self.reducer {
            input = subquery
                .clone()
                .reduce_stream(input, self.rows.num_rows(), budget);
        }
        let schema = self.spec.schema.clone();
        let batches = async_try_stream(move |emitter| async move {
            if self.rows.num_rows() == 0 && self.spec.kind.empty_build_side_produces_empty_result()
            {
                return Ok(());
            }
            let (mut output, most) = (Output::new(&self.spec, emitter), self.batch_rows());
            while let Some(batch) = input.try_next().await? {
                let rows = batch.num_rows();
                let step = rows.div_ceil((rows / most).max(1)).max(1);
                for part in slices(batch, step) {
                    self.probe_batch(&part, &mut output).await?;
                }
            }
            drop(input);
            if self.finish_probe() && !self.shares_out_rows() {
                self.emit_build_rows(0..self.rows.num_rows(), &mut output)
                    .await?;
            }
            output.flush().await
        });
        stream_of(schema, batches)
    }

    /// One partition's output, once every probe stream has ended.
    pub fn share_of_rows(self: Arc<Self>, partition: usize) -> Rows {
        let all = self.rows.num_rows();
        let share = all.div_ceil(self.partitions).max(self.batch_rows());
        let rows = all.min(partition * share)..all.min((partition + 1) * share);
        let schema = self.spec.schema.clone();
        let batches = async_try_stream(move |emitter| async move {
            let mut output = Output::new(&self.spec, emitter);
            self.emit_build_rows(rows, &mut output).await?;
            output.flush().await
        });
        stream_of(schema, batches)
    }

    async fn probe_batch(&self, batch: &RecordBatch, output: &mut Output) -> Result<()> {
        let keys = Keys::evaluate(&self.spec.probe_keys, batch)?;
        if let Some(matches) = self.matches.as_ref().filter(|_| self.spec.null_aware) {
            matches.has_probe_row.store(true, Relaxed);
            matches
                .has_probe_null
                .fetch_or(keys.nulls().is_some(), Relaxed);
        }
        let (matcher, candidates) = Matcher::new(self, batch, &keys);
        let (count, subquery) = (batch.num_rows(), self.spec.subquery_side());
        let pads = matches!(self.spec.kind, JoinType::Right | JoinType::Full);
        if subquery == Some(JoinSide::Left) {
            let found = self.find_any(&matcher, candidates).await?;
            return self.emit_by_match(batch, 0..count, found, output).await;
        }
        let mut spans = match candidates {
            Candidates::Many(spans) => spans,
            Candidates::One(mut rows) if pads => {
                if !matcher.is_exact() || self.matches.is_some() {
                    let pairs = self.confirm(&matcher, Pairs::of(rows))?;
                    rows = vec![NONE; count];
                    (pairs.probe.iter().zip(pairs.build))
                        .for_each(|(at, row)| rows[*at as usize] = row);
                }
                let sides = [
                    Selection::padded(&self.rows, rows),
                    Selection::Slice(batch, 0, count),
                ];
                return output.push(count, sides, None).await;
            }
            Candidates::One(rows) => {
                let pairs = self.confirm(&matcher, Pairs::of(rows))?;
                return self.emit_pairs(batch, pairs, output).await;
            }
        };
        if let Some(matches) = self
            .matches
            .as_ref()
            .filter(|_| subquery.is_some() && matcher.is_exact())
        {
            spans.iter().for_each(|span| matches.mark_span(span));
            return Ok(());
        }
        let most = batch_rows(self.width + bytes_of(batch.columns()) / count);
        if keys.columns.is_empty() && self.range.is_none() && !pads && count >= most / 4 {
            // Every pair is a candidate, and no order is promised, so the batch need not be copied.
            for row in 0..self.rows.num_rows() as u32 {
                let pairs = self.confirm(&matcher, Pairs::of(repeat_n(row, count).collect()))?;
                self.emit_pairs(batch, pairs, output).await?;
            }
            return Ok(());
        }
        let (mut row, mut padded) = (0, 0);
        while row < count {
            let pairs = matcher.take(&mut spans, row..count, most, most);
            row += spans[row..]
                .iter()
                .take_while(|it| it.start == it.end)
                .count();
            let mut pairs = self.confirm(&matcher, pairs)?;
            if pads {
                padded = pairs.pad(padded..row as u32);
            }
            self.emit_pairs(batch, pairs, output).await?;
        }
        Ok(())
    }

    /// The candidates that match. Their build rows are marked, if the join asks which have matched.
    fn confirm(&self, matcher: &Matcher<'_>, mut pairs: Pairs) -> Result<Pairs> {
        if let Some(matches) = &self.matches
            && self.spec.subquery_side().is_some()
            && !matcher.is_exact()
        {
            pairs.retain(|row| !matches.has(row));
        }
        matcher.filter(&mut pairs)?;
        if let Some(matches) = &self.matches {
            pairs.build.iter().for_each(|row| matches.mark(*row));
        }
        Ok(pairs)
    }

    /// Whether each probe row has a match. It tries ever more candidates of those that have none yet.
    async fn find_any(
        &self,
        matcher: &Matcher<'_>,
        candidates: Candidates,
    ) -> Result<BooleanBuffer> {
        let mut found;
        match candidates {
            Candidates::One(rows) if matcher.is_exact() => {
                return Ok(BooleanBuffer::collect_bool(rows.len(), |at| {
                    rows[at] != NONE
                }));
            }
            Candidates::One(rows) => {
                found = vec![false; rows.len()];
                let pairs = self.confirm(matcher, Pairs::of(rows))?;
                pairs
                    .probe
                    .iter()
                    .for_each(|row| found[*row as usize] = true);
            }
            Candidates::Many(mut spans) => {
                found = vec![false; spans.len()];
                let (mut open, mut each) = ((0..spans.len()).collect_vec(), 1);
                while !open.is_empty() {
                    for rows in open.chunks(self.batch_rows() / each) {
                        let most = rows.len() * each;
                        let mut pairs = matcher.take(&mut spans, rows.iter().copied(), each, most);
                        matcher.filter(&mut pairs)?;
                        pairs
                            .probe
                            .iter()
                            .for_each(|row| found[*row as usize] = true);
                        consume_budget().await;
                    }
                    open.retain(|row| !found[*row] && !spans[*row].is_empty());
                    each = self.batch_rows().min(2 * each);
                }
            }
        }
        Ok(BooleanBuffer::collect_bool(found.len(), |at| found[at]))
    }

    async fn emit_pairs(
        &self,
        batch: &RecordBatch,
        pairs: Pairs,
        output: &mut Output,
    ) -> Result<()> {
        // A join may test pairs for long and give none. It can be cancelled here.
        consume_budget().await;
        let count = pairs.len();
        let build = match self.spec.kind {
            _ if self.spec.subquery_side().is_some() => return Ok(()),
            JoinType::Right | JoinType::Full => Selection::padded(&self.rows, pairs.build),
            _ => Selection::of(&self.rows, pairs.build),
        };
        output
            .push(
                count,
                [build, Selection::in_order(batch, pairs.probe)],
                None,
            )
            .await
    }

    async fn emit_build_rows(&self, rows: Range<usize>, output: &mut Output) -> Result<()> {
        let Some(matches) = self
            .matches
            .as_ref()
            .filter(|it| !it.has_probe_null.load(Relaxed))
        else {
            return Ok(());
        };
        for start in rows.clone().step_by(self.batch_rows()) {
            let count = self.batch_rows().min(rows.end - start);
            let mut found =
                BooleanBuffer::collect_bool(count, |at| matches.has((start + at) as u32));
            // NULL is `not in` nothing but the empty set.
            if matches.has_probe_row.load(Relaxed)
                && let Some(nulls) =
                    Keys::evaluate(&self.spec.build_keys, &self.rows.slice(start, count))?.nulls()
            {
                found = &found | &!nulls.inner();
            }
            self.emit_by_match(&self.rows, start..start + count, found, output)
                .await?;
        }
        Ok(())
    }

    /// Gives those `rows` of `side` that the join wants, given which of them have `found` a match.
    async fn emit_by_match(
        &self,
        side: &RecordBatch,
        rows: Range<usize>,
        found: BooleanBuffer,
        output: &mut Output,
    ) -> Result<()> {
        let wanted = match self.spec.kind {
            JoinType::LeftMark | JoinType::RightMark => BooleanBuffer::new_set(rows.len()),
            JoinType::LeftSemi | JoinType::RightSemi => found.clone(),
            _ => !&found,
        };
        let count = wanted.count_set_bits();
        let indices = || {
            wanted
                .set_indices()
                .map(|at| (rows.start + at) as u32)
                .collect()
        };
        let sides = match self.spec.subquery_side() == Some(JoinSide::Left) {
            true if count == rows.len() => [Selection::Absent, Selection::Slice(side, 0, count)],
            true => [Selection::Absent, Selection::of(side, indices())],
            false => [Selection::of(side, indices()), Selection::Absent],
        };
        output.push(count, sides, Some(found)).await
    }
}
