//! What a function must know of a whole partition before it can evaluate it a part at a time.

use std::slice::from_ref;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::common::Result;
use datafusion::logical_expr::Accumulator;
use datafusion::physical_expr::window::PlainAggregateWindowExpr;
use itertools::Itertools;

use super::{Aggregate, Carry, Function, Kind, Nth, is_whole};
use crate::arrays::compact;
use crate::exec::operators::columns::concatenated;

pub(in crate::exec::operators::window) struct Total<'a> {
    function: &'a Function,
    accumulator: Option<Box<dyn Accumulator>>,
    /// The first or last value so far.
    picked: Option<ArrayRef>,
}

impl Function {
    /// Whether it can evaluate a partition a part at a time, given its [`Total`].
    pub fn is_incremental_with_total(&self) -> bool {
        match self.kind {
            Kind::Ntile(_) | Kind::PercentRank => true,
            Kind::Framed(Aggregate::Nth(Nth { n: 1, .. })) if is_whole(self.call.as_ref()) => true,
            _ => self.is_incremental() || self.whole_aggregate().is_some(),
        }
    }

    fn whole_aggregate(&self) -> Option<&PlainAggregateWindowExpr> {
        let is_known = matches!(self.kind, Kind::Framed(_)) && is_whole(self.call.as_ref());
        self.call.as_any().downcast_ref().filter(|_| is_known)
    }
}

impl<'a> Total<'a> {
    pub fn new(function: &'a Function) -> Result<Self> {
        let aggregate = function.whole_aggregate().map(|it| it.get_aggregate_expr());
        Ok(Self {
            function,
            accumulator: aggregate.map(|it| it.create_accumulator()).transpose()?,
            picked: None,
        })
    }

    pub fn update(&mut self, batch: &RecordBatch) -> Result<()> {
        let Function { call, args, kind } = self.function;
        let args = || {
            args.iter()
                .map(|it| it.evaluate(batch)?.into_array(batch.num_rows()))
        };
        if let Some(accumulator) = &mut self.accumulator {
            return accumulator.update_batch(&args().collect::<Result<Vec<_>>>()?);
        }
        if let Kind::Framed(Aggregate::Nth(nth)) = kind
            && is_whole(call.as_ref())
        {
            let values = self.picked.take().map(Ok).into_iter().chain(args().take(1));
            let values = concatenated(&values.try_collect::<_, Vec<_>, _>()?)?;
            let picked = nth.of_frames(&values, from_ref(&(0, values.len() as u32)))?;
            self.picked = Some(compact(&picked));
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.accumulator.as_ref().map_or(0, |it| it.size())
    }

    pub fn finish(self, rows: u64) -> Result<Carry> {
        let result = self.accumulator.map(|mut it| it.evaluate()?.to_array());
        Ok(Carry {
            rows: Some(rows),
            result: result.transpose()?.or(self.picked),
            ..Carry::default()
        })
    }
}
