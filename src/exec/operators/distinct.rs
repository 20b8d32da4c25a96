//! `count(distinct x)` over many groups, in one hash table of the pairs of a group and a value.
//!
//! For all but integers, DataFusion gives each group a table of its own, and one for text starts at
//! several kilobytes. The state is the same as DataFusion's, a list of each group's values, so it spills as usual.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray, UInt64Array, new_empty_array,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::{and, filter, is_not_null, take};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, UInt64Type};
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::functions_aggregate::count::Count;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature,
};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use itertools::Itertools;

/// `aggregate` with its distinct counts replaced, if it has any that need it.
pub(super) fn with_shared_tables(aggregate: &AggregateExec) -> Result<Option<AggregateExec>> {
    let schema = aggregate.input_schema();
    let needs_it = |call: &Arc<AggregateFunctionExpr>| {
        let is_plain =
            |found: DataType| !matches!(found, DataType::Dictionary(..) | DataType::Null);
        call.is_distinct()
            && call.fun().inner().is::<Count>()
            && !call.groups_accumulator_supported()
            && matches!(&call.expressions()[..], [value] if value.data_type(&schema).is_ok_and(is_plain))
    };
    if aggregate.group_expr().is_empty() || !aggregate.aggr_expr().iter().any(needs_it) {
        return Ok(None);
    }
    let calls = aggregate.aggr_expr().iter().map(|call| {
        if !needs_it(call) {
            return Ok(call.clone());
        }
        let function = Arc::new(CountDistinct(Count::new()).into());
        let builder = AggregateExprBuilder::new(function, call.expressions()).distinct();
        let builder = builder.schema(schema.clone()).alias(call.name());
        builder.build().map(Arc::new)
    });
    let calls: Vec<_> = calls.collect::<Result<_>>()?;
    Ok(Some(aggregate.with_new_aggr_exprs(calls)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct CountDistinct(Count);

impl AggregateUDFImpl for CountDistinct {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, args: &[DataType]) -> Result<DataType> {
        self.0.return_type(args)
    }

    fn is_nullable(&self) -> bool {
        false
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.0.accumulator(args)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.0.state_fields(args)
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        let item = Field::new_list_field(args.expr_fields[0].data_type().clone(), true);
        Ok(Box::new(DistinctValues {
            pairs: no_pairs(&item)?,
            item: Arc::new(item),
            groups: 0,
            left_over: None,
        }))
    }
}

struct DistinctValues {
    item: FieldRef,
    pairs: Box<dyn GroupValues>,
    groups: usize,
    /// What an emit of the first groups left. It goes back into `pairs` only if more rows come.
    left_over: Option<ListArray>,
}

fn no_pairs(item: &Field) -> Result<Box<dyn GroupValues>> {
    let pair = vec![Field::new("group", DataType::UInt64, false), item.clone()];
    new_group_values(Schema::new(pair).into(), &GroupOrdering::None)
}

/// Which of `values` count.
fn counted(values: &ArrayRef, condition: Option<&BooleanArray>) -> Result<BooleanArray> {
    let known = is_not_null(values)?;
    Ok(match condition {
        Some(condition) => and(&known, condition)?,
        None => known,
    })
}

impl DistinctValues {
    fn add(&mut self, groups: ArrayRef, values: ArrayRef) -> Result<()> {
        if let Some(lists) = self.left_over.take() {
            self.add_lists(&lists, 0..lists.len())?;
        }
        self.pairs.intern(&[groups, values], &mut Vec::new())
    }

    fn add_lists(&mut self, lists: &ListArray, groups: impl Iterator<Item = usize>) -> Result<()> {
        let offsets = lists.offsets();
        let groups = groups.zip(offsets.lengths());
        let groups = groups.flat_map(|(group, count)| std::iter::repeat_n(group as u64, count));
        let groups = UInt64Array::from(groups.collect_vec());
        let values = lists.values().slice(offsets[0] as usize, groups.len());
        self.add(Arc::new(groups), values)
    }

    fn lists(&self, lengths: &[usize], values: ArrayRef) -> Result<ListArray> {
        i32::try_from(values.len()).map_err(|_| {
            exec_datafusion_err!("count(distinct) has more than two billion values at once")
        })?;
        let offsets = OffsetBuffer::from_lengths(lengths.iter().copied());
        Ok(ListArray::try_new(
            self.item.clone(),
            offsets,
            values,
            None,
        )?)
    }

    /// Empties `pairs` into a list for each group, by a counting sort.
    fn drain(&mut self) -> Result<ListArray> {
        let mut pairs = std::mem::replace(&mut self.pairs, no_pairs(&self.item)?);
        let mut lengths = vec![0; self.groups];
        if pairs.is_empty() {
            let values = new_empty_array(self.item.data_type());
            return self.lists(&lengths, values);
        }
        let columns = pairs.emit(EmitTo::All)?;
        drop(pairs);
        let groups = columns[0].as_primitive::<UInt64Type>().values();
        groups.iter().for_each(|&it| lengths[it as usize] += 1);
        let starts = lengths.iter().scan(0, |end, length| {
            *end += length;
            Some(*end - length)
        });
        let (mut next, mut order) = (starts.collect_vec(), vec![0; groups.len()]);
        for (pair, &group) in groups.iter().enumerate() {
            order[next[group as usize]] = pair as u64;
            next[group as usize] += 1;
        }
        self.lists(
            &lengths,
            take(&columns[1], &UInt64Array::from(order), None)?,
        )
    }

    fn emit(&mut self, emit_to: EmitTo) -> Result<ListArray> {
        let all = match self.left_over.take() {
            Some(all) => all,
            None => self.drain()?,
        };
        let count = match emit_to {
            EmitTo::All => all.len(),
            EmitTo::First(count) => count,
        };
        self.groups = all.len() - count;
        self.left_over = (self.groups > 0).then(|| all.slice(count, self.groups));
        Ok(all.slice(0, count))
    }
}

impl GroupsAccumulator for DistinctValues {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        condition: Option<&BooleanArray>,
        total_groups: usize,
    ) -> Result<()> {
        self.groups = total_groups;
        let kept = counted(&values[0], condition)?;
        let groups = UInt64Array::from_iter_values(groups.iter().map(|&it| it as u64));
        self.add(filter(&groups, &kept)?, filter(&values[0], &kept)?)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.groups = total;
        self.add_lists(states[0].as_list(), groups.iter().copied())
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let lists = self.emit(emit_to)?;
        let counts = lists.offsets().lengths().map(|count| count as i64);
        Ok(Arc::new(Int64Array::from_iter_values(counts)))
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![Arc::new(self.emit(emit_to)?)])
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        condition: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let kept = counted(&values[0], condition)?;
        let lengths = kept.iter().map(|it| usize::from(it == Some(true)));
        let lists = self.lists(&lengths.collect_vec(), filter(&values[0], &kept)?)?;
        Ok(vec![Arc::new(lists)])
    }

    fn size(&self) -> usize {
        let left_over = self.left_over.as_ref();
        self.pairs.size() + left_over.map_or(0, Array::get_array_memory_size)
    }
}
