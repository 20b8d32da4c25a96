//! The groups of some rows, with an accumulator for each call.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array,
};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use itertools::Itertools;

use super::accumulator::{Accumulator, Kind};
use crate::arrays::bytes_of;
use crate::exec::operators::columns::{batch_of, concatenated, copy_rows};
use crate::exec::operators::groups::GroupIndex;

/// A batch has the keys and then each call's states, as DataFusion's partial aggregate gives them.
pub(super) const STATES: usize = 0;
/// A batch has the keys and then the calls' arguments, sort keys and filters.
pub(super) const RAW: usize = 1;

/// What is computed, over batches of those two layouts.
pub(super) struct Aggregation {
    pub keys: usize,
    pub calls: Vec<Call>,
    /// For each layout.
    pub schemas: Vec<SchemaRef>,
    pub output: SchemaRef,
}

/// A call, with the positions of its columns.
pub(super) struct Call {
    pub function: Arc<AggregateFunctionExpr>,
    pub kind: Kind,
    pub args: Vec<usize>,
    pub filter: Option<usize>,
    pub states: Range<usize>,
}

impl Aggregation {
    pub fn has_distinct(&self) -> bool {
        (self.calls.iter()).any(|call| matches!(call.kind, Kind::Distinct(_)))
    }

    /// Whether some call has no `ORDER BY`, and so takes its rows in the order of the input.
    pub fn sees_order(&self) -> bool {
        self.calls.iter().any(|call| {
            matches!(call.kind, Kind::List | Kind::FirstOrLast { .. })
                && call.function.order_bys().is_empty()
        })
    }

    /// The states of each raw row on its own.
    pub fn row_states(&self, raw: &RecordBatch) -> Result<RecordBatch> {
        let (rows, mut columns) = (raw.num_rows(), raw.columns()[..self.keys].to_vec());
        let groups = (0..rows).collect_vec();
        for call in &self.calls {
            let mut accumulator = call.kind.accumulator(&call.function, false, true)?;
            call.update(accumulator.as_mut(), raw, &groups, rows)?;
            columns.extend(accumulator.states()?);
        }
        batch_of(&self.schemas[STATES], columns, rows)
    }
}

impl Call {
    fn update(
        &self,
        accumulator: &mut dyn Accumulator,
        raw: &RecordBatch,
        groups: &[usize],
        total: usize,
    ) -> Result<()> {
        let args = self.args.iter().map(|at| raw.column(*at).clone());
        let filter = self.filter.map(|at| raw.column(at).as_boolean());
        // A filter that every row passes would only keep the accumulator from its fastest loop.
        let filter = filter.filter(|it| it.true_count() < groups.len());
        accumulator.update(&args.collect_vec(), groups, filter, total)
    }
}

pub(super) struct Table {
    aggregation: Arc<Aggregation>,
    /// The positions of the keys that it groups by.
    keys: Vec<usize>,
    pub index: GroupIndex,
    /// For each key that it gives, its values in the groups that each batch added.
    values: Vec<Vec<ArrayRef>>,
    value_bytes: usize,
    pub accumulators: Vec<Box<dyn Accumulator>>,
}

impl Table {
    /// A table that can give its states. With no keys it has one group, even if no rows come.
    pub fn partial(aggregation: &Arc<Aggregation>, keys: Vec<usize>) -> Result<Self> {
        let mut table = Self::new(aggregation, keys.len(), keys, false)?;
        if let (true, Some(raw)) = (table.keys.is_empty(), aggregation.schemas.get(RAW)) {
            table.index.insert(&[], 1)?;
            let no_row = BooleanArray::from(vec![false]);
            for (call, accumulator) in aggregation.calls.iter().zip(&mut table.accumulators) {
                let null = |at: &usize| new_null_array(raw.field(*at).data_type(), 1);
                let args = call.args.iter().map(null).collect_vec();
                accumulator.update(&args, &[0], Some(&no_row), 1)?;
            }
        }
        Ok(table)
    }

    /// A table that gives results, with as many of the keys as the output has.
    pub fn last(aggregation: &Arc<Aggregation>) -> Result<Self> {
        let given = aggregation.output.fields().len() - aggregation.calls.len();
        Self::new(aggregation, given, (0..aggregation.keys).collect(), true)
    }

    fn new(
        aggregation: &Arc<Aggregation>,
        given: usize,
        keys: Vec<usize>,
        is_final: bool,
    ) -> Result<Self> {
        let calls = aggregation.calls.iter();
        let accumulators = calls.map(|call| {
            call.kind
                .accumulator(&call.function, is_final, !keys.is_empty())
        });
        Ok(Self {
            accumulators: accumulators.try_collect()?,
            aggregation: aggregation.clone(),
            index: GroupIndex::default(),
            values: vec![Vec::new(); given],
            value_bytes: 0,
            keys,
        })
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn size(&self) -> usize {
        let states: usize = self.accumulators.iter().map(|it| it.size()).sum();
        self.index.size() + self.value_bytes + states
    }

    pub fn add(&mut self, layout: usize, batch: &RecordBatch) -> Result<()> {
        let keys = self.keys.iter().map(|at| batch.column(*at).clone());
        let keys = keys.collect_vec();
        self.index.insert(&keys, batch.num_rows())?;
        if !self.index.new_rows.is_empty() {
            let rows = UInt32Array::from(self.index.new_rows.clone());
            for (values, key) in self.values.iter_mut().zip(&keys) {
                let new = copy_rows(key, &rows)?;
                self.value_bytes += bytes_of(std::slice::from_ref(&new));
                values.push(new);
            }
        }
        let (groups, total) = (&self.index.groups, self.index.len());
        for (call, accumulator) in self.aggregation.calls.iter().zip(&mut self.accumulators) {
            match layout {
                RAW => call.update(accumulator.as_mut(), batch, groups, total)?,
                _ => accumulator.merge(&batch.columns()[call.states.clone()], groups, total)?,
            }
        }
        Ok(())
    }

    fn take_keys(&mut self) -> Result<Vec<ArrayRef>> {
        self.index = GroupIndex::default();
        (self.values.drain(..).map(|parts| concatenated(&parts))).collect()
    }

    /// Its keys and then its states. It must have a group.
    pub fn states(mut self) -> Result<Vec<ArrayRef>> {
        let mut columns = self.take_keys()?;
        for mut accumulator in self.accumulators {
            columns.extend(accumulator.states()?);
        }
        Ok(columns)
    }

    pub fn evaluate(mut self) -> Result<RecordBatch> {
        let (output, rows) = (self.aggregation.output.clone(), self.len());
        if rows == 0 {
            return Ok(RecordBatch::new_empty(output));
        }
        let mut columns = self.take_keys()?;
        for mut accumulator in self.accumulators {
            columns.push(accumulator.evaluate()?);
        }
        batch_of(&output, columns, rows)
    }
}
