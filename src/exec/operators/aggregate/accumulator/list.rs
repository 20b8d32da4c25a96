//! `array_agg`, perhaps distinct or ordered: rows are appended as they come, and sorted once.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, AsArray, BooleanArray, ListArray, StructArray, UInt32Array,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{SortColumn, take};
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
use datafusion::common::{exec_err, internal_err};
use datafusion::error::Result;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use itertools::Itertools;

use super::collected::{Collected, element_groups, positions};
use super::distinct::Seen;
use super::order::Order;
use super::{Accumulator, selected};
use crate::exec::operators::columns::{bucket_order, bucket_starts, elements};
use crate::exec::operators::sort::sort_indices;

pub(super) struct List {
    item: FieldRef,
    /// The items of the second state, which lists each value's sort keys, and their fields.
    sort_keys: Option<(FieldRef, Fields)>,
    order: Order,
    skips_nulls: bool,
    /// If only distinct values count.
    seen: Option<Seen>,
    rows: Collected,
    total: usize,
}

impl List {
    pub fn new(call: &AggregateFunctionExpr, skips_nulls: bool, seen: Seen) -> Result<Self> {
        let states = call.state_fields()?;
        let mut items = states.iter().filter_map(|state| match state.data_type() {
            DataType::List(item) => Some(item.clone()),
            _ => None,
        });
        let Some(item) = items.next() else {
            return internal_err!("the state of {} is no list", call.name());
        };
        let sort_keys = items.find_map(|keys| match keys.data_type() {
            DataType::Struct(fields) => Some((keys.clone(), fields.clone())),
            _ => None,
        });
        let keys = sort_keys.iter().flat_map(|(_, fields)| fields);
        let types = [&item].into_iter().chain(keys);
        Ok(Self {
            rows: Collected::new(types.map(|it| it.data_type().clone()).collect()),
            order: Order {
                // Distinct values are ordered by themselves.
                first: usize::from(!call.is_distinct()),
                options: call.order_bys().iter().map(|key| key.options).collect(),
            },
            seen: call.is_distinct().then_some(seen),
            total: 0,
            item,
            sort_keys,
            skips_nulls,
        })
    }

    /// Where each group starts, and the first `wanted` columns in the order of groups and keys.
    fn sorted(&mut self, wanted: usize) -> Result<(OffsetBuffer<i32>, Vec<ArrayRef>)> {
        self.seen = None;
        let (groups, mut columns) = self.rows.take()?;
        if i32::try_from(groups.len()).is_err() {
            return exec_err!("an aggregate has more than two billion values in one group");
        }
        let (starts, mut keys) = (
            bucket_starts(&groups, self.total),
            self.order.keys(&columns),
        );
        let order = match keys.is_empty() {
            true => (!groups.is_sorted()).then(|| bucket_order(&groups, &starts)),
            false => {
                let (rows, values) = (groups.len(), Arc::new(UInt32Array::from(groups)));
                keys.insert(
                    0,
                    SortColumn {
                        values,
                        options: None,
                    },
                );
                sort_indices(&keys, rows)?.map(UInt32Array::from)
            }
        };
        columns.truncate(wanted);
        if let Some(order) = order {
            columns = columns
                .iter()
                .map(|it| take(it, &order, None))
                .try_collect()?;
        }
        let offsets = starts.into_iter().map(|start| start as i32).collect();
        Ok((OffsetBuffer::new(offsets), columns))
    }
}

impl Accumulator for List {
    fn update(
        &mut self,
        args: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.total = total;
        let kept = selected(filter, self.skips_nulls.then(|| &args[0]));
        let mut rows = kept.as_ref().map(positions);
        if let Some(seen) = &mut self.seen {
            rows = Some(seen.insert(&args[0], groups, rows)?);
        }
        self.rows.push(args, groups, rows)
    }

    fn merge(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        let (groups, filter) = element_groups(states[0].as_list(), groups);
        let mut columns = vec![elements(states[0].as_list())];
        if let Some(keys) = states.get(1) {
            columns.extend_from_slice(elements(keys.as_list()).as_struct().columns());
        }
        self.update(&columns, &groups, filter.as_ref(), total)
    }

    fn states(&mut self) -> Result<Vec<ArrayRef>> {
        let (offsets, mut columns) = self.sorted(usize::MAX)?;
        let values =
            ListArray::try_new(self.item.clone(), offsets.clone(), columns.remove(0), None);
        let mut states: Vec<ArrayRef> = vec![Arc::new(values?)];
        if let Some((item, fields)) = self.sort_keys.take() {
            let keys = Arc::new(StructArray::try_new(fields, columns, None)?);
            states.push(Arc::new(ListArray::try_new(item, offsets, keys, None)?));
        }
        Ok(states)
    }

    fn evaluate(&mut self) -> Result<ArrayRef> {
        let (offsets, mut columns) = self.sorted(1)?;
        let nulls: NullBuffer = offsets.lengths().map(|length| length > 0).collect();
        let lists = ListArray::try_new(self.item.clone(), offsets, columns.remove(0), Some(nulls));
        Ok(Arc::new(lists?))
    }

    fn size(&self) -> usize {
        self.rows.size() + self.seen.as_ref().map_or(0, Seen::size)
    }
}
