//! Evaluates one window function over a block.

mod recognize;
mod total;

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, Float64Array, Int64Array, UInt64Array};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{EmitTo, WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::window::StandardWindowFunctionExpr;
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::windows::WindowExpr;
use itertools::Itertools;

use super::aggregate::{Spread, counts, extremes, first_occurrences, means, sums};
use super::block::{Block, Frame, has_frames};
use super::offset::{Nth, pick};
use super::rank::{Rank, Ranker, share, tile, tiles};
use crate::arrays::compact;
use crate::exec::operators::columns::concatenated;
use crate::sql;
pub(super) use total::Total;

pub(super) struct Function {
    pub call: Arc<dyn WindowExpr>,
    args: Vec<PhysicalExprRef>,
    kind: Kind,
}

enum Kind {
    Rank(Rank),
    PercentRank,
    CumeDist,
    Ntile(u64),
    /// `lag` or `lead`, with its default.
    Shift(Nth, ScalarValue),
    Framed(Aggregate),
    /// Left to DataFusion, one partition at a time.
    Other,
}

/// A function of the values in a frame.
enum Aggregate {
    Nth(Nth),
    Count,
    /// Only for frames that start with their partition.
    CountDistinct,
    Sum,
    Mean,
    Extreme {
        is_max: bool,
    },
    Spread(Spread),
    /// A function whose evaluator takes any frame, and keeps no state.
    Reduce(Arc<dyn StandardWindowFunctionExpr>),
    /// Any aggregate, but only over whole partitions.
    Accumulate(Box<AggregateFunctionExpr>),
}

/// What a function has made of the rows of a partition that are no longer held.
#[derive(Clone, Default)]
pub(super) struct Carry {
    ranker: Ranker,
    count: i64,
    /// One value that stands for them all, such as their sum.
    summary: Option<ArrayRef>,
    /// From a first pass: how many rows the partition has, and the result that they all share.
    rows: Option<u64>,
    result: Option<ArrayRef>,
}

impl Function {
    pub fn new(call: &Arc<dyn WindowExpr>, order: &[PhysicalSortExpr], input: &Schema) -> Self {
        let kind = match recognize::kind(call.as_ref(), input) {
            _ if call.order_by() != order => Kind::Other,
            Some(Kind::Framed(_)) if !has_frames(call.get_window_frame(), order, input) => {
                Kind::Other
            }
            kind => kind.unwrap_or(Kind::Other),
        };
        let compiled = |arg| sql::compile(&arg).unwrap_or(arg);
        let args = call.expressions().into_iter().map(compiled).collect();
        let call = call.clone();
        Self { call, args, kind }
    }

    pub fn rank(&self) -> Option<Rank> {
        match self.kind {
            Kind::Rank(rank) => Some(rank),
            _ => None,
        }
    }

    fn is_cumulative(&self) -> bool {
        self.call.get_window_frame().start_bound.is_unbounded()
    }

    /// Whether it can start on a partition before that has ended, and let go of its first rows.
    pub fn is_incremental(&self) -> bool {
        use Aggregate as A;
        let call = self.call.as_ref();
        let is_open = call.get_window_frame().end_bound.is_unbounded() || is_whole(call);
        let is_incremental = match &self.kind {
            Kind::Rank(_) => true,
            Kind::Shift(nth, _) => !nth.ignores_nulls,
            Kind::Framed(A::Count | A::Sum | A::Extreme { .. } | A::Nth(Nth { n: 1, .. })) => {
                !is_open
            }
            Kind::Framed(_) => !is_open && !self.is_cumulative(),
            _ => false,
        };
        // The arguments of the rows that are kept are computed again.
        is_incremental && !call.expressions().iter().any(is_volatile)
    }

    /// How many rows of a partition that goes on after `block` have their results.
    pub fn ready(&self, block: &Block) -> Result<usize> {
        Ok(match &self.kind {
            Kind::Shift(nth, _) if !nth.from_end => block.rows.saturating_sub(nth.n as usize),
            Kind::Framed(_) if !is_whole(self.call.as_ref()) => {
                let frames = block.frames(self.call.get_window_frame())?;
                let ready = frames.partition_point(|frame| (frame.1 as usize) < block.rows);
                ready.min(block.rows - 1)
            }
            _ => block.rows,
        })
    }

    /// The first row that the results from row `next` on need. The row before tells whether they are its peers.
    pub fn first_needed(&self, block: &Block, next: usize) -> Result<usize> {
        Ok(match &self.kind {
            Kind::Shift(nth, _) if nth.from_end => next.saturating_sub(nth.n as usize),
            Kind::Framed(_) if !is_whole(self.call.as_ref()) => {
                let (start, end) = block.frames(self.call.get_window_frame())?[next];
                (if self.is_cumulative() { end } else { start } as usize).min(next - 1)
            }
            _ => next - 1,
        })
    }

    /// The results of `rows`. If the partition goes on, its `dropped` first rows are added to `carry`.
    pub fn evaluate(
        &self,
        block: &Block,
        rows: Range<usize>,
        carry: &mut Carry,
        dropped: Option<usize>,
    ) -> Result<ArrayRef> {
        let mut ranks = |rank| {
            let peers = match rank {
                Rank::Row => &block.partition_starts,
                _ => block.peer_starts()?,
            };
            let [partitions, peers] =
                [&block.partition_starts, peers].map(|it| it.slice(rows.start, rows.len()));
            Result::<_>::Ok(carry.ranker.ranks(rank, &partitions, &peers))
        };
        let all: ArrayRef = match &self.kind {
            _ if let Some(result) = &carry.result => return pick(result, vec![0; rows.len()]),
            Kind::Ntile(count) if let Some(all) = carry.rows => {
                let tiles = ranks(Rank::Row)?
                    .into_iter()
                    .map(|row| tile(row - 1, all, *count));
                return Ok(Arc::new(UInt64Array::from_iter_values(tiles)));
            }
            Kind::PercentRank if let Some(all) = carry.rows => {
                let share = |rank: u64| (rank - 1) as f64 / (all - 1).max(1) as f64;
                let shares = ranks(Rank::Gapped)?.into_iter().map(share);
                return Ok(Arc::new(Float64Array::from_iter_values(shares)));
            }
            Kind::Rank(rank) => return Ok(Arc::new(UInt64Array::from(ranks(*rank)?))),
            Kind::PercentRank => Arc::new(share(block, false)?),
            Kind::CumeDist => Arc::new(share(block, true)?),
            Kind::Ntile(count) => Arc::new(tiles(block, *count)),
            Kind::Shift(nth, default) => {
                nth.of_neighbours(block, &block.column(&self.args[0])?, default)?
            }
            Kind::Framed(aggregate) => self.over_frames(aggregate, block, carry, dropped)?,
            Kind::Other => {
                let all = concat_batches(block.batches[0].schema_ref(), &block.batches)?;
                let partition = |&(start, end): &Frame| {
                    (self.call).evaluate(&all.slice(start as usize, (end - start) as usize))
                };
                let results = block.partitions.iter().map(partition);
                concatenated(&results.collect::<Result<Vec<_>>>()?)?
            }
        };
        Ok(all.slice(rows.start, rows.len()))
    }

    fn over_frames(
        &self,
        aggregate: &Aggregate,
        block: &Block,
        carry: &mut Carry,
        dropped: Option<usize>,
    ) -> Result<ArrayRef> {
        let mut args: Vec<_> = self.args.iter().map(|it| block.column(it)).try_collect()?;
        if is_whole(self.call.as_ref()) {
            let results = aggregate.evaluate(block, &args, &block.partitions)?;
            return pick(&results, block.partition_numbers());
        }
        let mut frames = block.frames(self.call.get_window_frame())?;
        let (dropped, first) = (
            dropped.filter(|_| self.is_cumulative()),
            block.partitions[0].1,
        );
        if let Aggregate::Count = aggregate {
            let nulls = args[0].logical_nulls();
            let mut results = counts(nulls.as_ref(), &frames);
            (results[..first as usize].iter_mut()).for_each(|it| *it += carry.count);
            carry.count += dropped.map_or(0, |rows| counts(nulls.as_ref(), &[(0, rows as u32)])[0]);
            return Ok(Arc::new(Int64Array::from(results)));
        }
        let carried = usize::from(carry.summary.is_some());
        if let Some(summary) = carry.summary.clone() {
            args[0] = concatenated(&[summary, args[0].clone()])?;
            let moved = |&(start, end): &Frame| (start + u32::from(start > 0), end + 1);
            frames = frames.iter().map(moved).collect_vec().into();
        }
        if let Some(rows @ 1..) = dropped {
            let summary = aggregate.evaluate(block, &args, &[(0, (carried + rows) as u32)])?;
            carry.summary = Some(compact(&summary));
        }
        aggregate.evaluate(block, &args, &frames)
    }
}

/// Whether each frame of `call` is a whole partition.
fn is_whole(call: &dyn WindowExpr) -> bool {
    let frame = call.get_window_frame();
    let all_are_peers = frame.units != WindowFrameUnits::Rows && call.order_by().is_empty();
    [&frame.start_bound, &frame.end_bound]
        .iter()
        .all(|it| it.is_unbounded() || all_are_peers && **it == WindowFrameBound::CurrentRow)
}

impl Aggregate {
    fn evaluate(&self, block: &Block, args: &[ArrayRef], frames: &[Frame]) -> Result<ArrayRef> {
        let (values, range) = (&args[0], |it: &Frame| it.0 as usize..it.1 as usize);
        let count = |nulls: Option<_>| Arc::new(Int64Array::from(counts(nulls.as_ref(), frames)));
        Ok(match self {
            Self::Nth(nth) => nth.of_frames(values, frames)?,
            Self::Count => count(values.logical_nulls()),
            Self::CountDistinct => count(Some(first_occurrences(block, values)?)),
            Self::Sum => sums(values, frames),
            Self::Mean => means(values, frames),
            Self::Extreme { is_max } => extremes(values, frames, *is_max)?,
            Self::Spread(spread) => spread.of_frames(values, frames),
            Self::Reduce(function) => {
                let mut evaluator = function.create_evaluator()?;
                each_frame(frames, |frame| evaluator.evaluate(args, &range(frame)))?
            }
            Self::Accumulate(function) if function.groups_accumulator_supported() => {
                let groups = block.partition_numbers().into_iter().map(|it| it as usize);
                let mut accumulator = function.create_groups_accumulator()?;
                accumulator.update_batch(args, &groups.collect_vec(), None, frames.len())?;
                accumulator.evaluate(EmitTo::All)?
            }
            Self::Accumulate(function) => each_frame(frames, |frame| {
                let (rows, mut accumulator) = (range(frame), function.create_accumulator()?);
                let args = args.iter().map(|it| it.slice(rows.start, rows.len()));
                accumulator.update_batch(&args.collect_vec())?;
                accumulator.evaluate()
            })?,
        })
    }
}

fn each_frame(
    frames: &[Frame],
    mut result: impl FnMut(&Frame) -> Result<ScalarValue>,
) -> Result<ArrayRef> {
    let array = |frames: &[Frame]| {
        ScalarValue::iter_to_array(frames.iter().map(&mut result).collect::<Result<Vec<_>>>()?)
    };
    concatenated(&frames.chunks(1024).map(array).collect::<Result<Vec<_>>>()?)
}
