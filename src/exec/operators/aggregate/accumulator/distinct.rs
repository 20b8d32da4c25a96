//! The last step of `count(distinct x)` and `sum(distinct x)`, in one table of all groups' values.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::internal_err;
use datafusion::error::Result;
use datafusion::functions_aggregate::count::Count;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use itertools::Itertools;

use super::collected::{element_groups, positions};
use super::{Accumulator, selected};
use crate::exec::operators::columns::{batch_of, elements};
use crate::exec::operators::groups::GroupIndex;
use crate::exec::operators::radix::RadixWriter;

pub(in crate::exec::operators::aggregate) struct Distinct {
    /// The same function over all values, which gets each pair once.
    plain: Box<dyn Accumulator>,
    /// The columns of a pair: its group and its value.
    pub pairs: SchemaRef,
    /// Those of them that the function needs back. A count needs no values.
    pub needed: SchemaRef,
    seen: Seen,
    /// Where pairs go if one table would be too large. They come back through [`Self::add_new`].
    pub deferred: Option<RadixWriter>,
    total: usize,
}

impl Distinct {
    pub fn new(plain: &AggregateFunctionExpr, item: DataType, seen: Seen) -> Result<Self> {
        let group = Field::new("group", DataType::UInt32, true);
        let pairs = Arc::new(Schema::new(vec![group, Field::new("value", item, true)]));
        Ok(Self {
            plain: Box::new(plain.create_groups_accumulator()?),
            needed: match plain.fun().inner().is::<Count>() {
                true => Arc::new(pairs.project(&[0])?),
                false => pairs.clone(),
            },
            pairs,
            seen,
            deferred: None,
            total: 0,
        })
    }

    /// Adds values that their groups have not had.
    pub fn add_new(&mut self, values: ArrayRef, groups: &[usize]) -> Result<()> {
        // With no filter, DataFusion would take it that every group has a value.
        let all = BooleanArray::from(vec![true; groups.len()]);
        self.plain.update(&[values], groups, Some(&all), self.total)
    }
}

/// The columns of the pairs in `rows`, or in all rows.
fn pairs(values: &ArrayRef, groups: &[usize], rows: Option<&[u32]>) -> Result<Vec<ArrayRef>> {
    let groups: Vec<u32> = match rows {
        None => groups.iter().map(|it| *it as u32).collect(),
        Some(rows) => (rows.iter().map(|row| groups[*row as usize] as u32)).collect(),
    };
    Ok(vec![
        Arc::new(UInt32Array::from(groups)),
        values_in(values, rows)?,
    ])
}

fn values_in(values: &ArrayRef, rows: Option<&[u32]>) -> Result<ArrayRef> {
    Ok(match rows {
        None => values.clone(),
        Some(rows) => take(values, &UInt32Array::from(rows.to_vec()), None)?,
    })
}

/// The values that each group has had.
pub(in crate::exec::operators::aggregate) struct Seen {
    index: GroupIndex,
    /// With only one group, the key is the value alone, which is far quicker to find.
    is_grouped: bool,
}

impl Seen {
    pub fn new(is_grouped: bool) -> Self {
        let index = GroupIndex::default();
        Self { index, is_grouped }
    }

    /// Adds the values in `rows`, or in all rows. Gives the rows of those that are new to their groups.
    pub fn insert(
        &mut self,
        values: &ArrayRef,
        groups: &[usize],
        rows: Option<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let keys = match self.is_grouped {
            true => pairs(values, groups, rows.as_deref())?,
            false => vec![values_in(values, rows.as_deref())?],
        };
        self.index.insert(&keys, keys[0].len())?;
        Ok(match rows {
            Some(rows) => (self.index.new_rows.iter().map(|at| rows[*at as usize])).collect(),
            None => self.index.new_rows.clone(),
        })
    }

    pub fn size(&self) -> usize {
        self.index.size()
    }
}

impl Accumulator for Distinct {
    fn update(
        &mut self,
        args: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.total = total;
        let rows = selected(filter, Some(&args[0])).as_ref().map(positions);
        if let Some(writer) = &mut self.deferred {
            let pairs = pairs(&args[0], groups, rows.as_deref())?;
            let count = pairs[0].len();
            writer.push(0, batch_of(&self.pairs, pairs, count)?)?;
            return self.add_new(args[0].slice(0, 0), &[]);
        }
        let rows = self.seen.insert(&args[0], groups, rows)?;
        let groups = rows.iter().map(|row| groups[*row as usize]).collect_vec();
        self.add_new(take(&args[0], &UInt32Array::from(rows), None)?, &groups)
    }

    fn merge(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        let (groups, filter) = element_groups(states[0].as_list(), groups);
        let values = elements(states[0].as_list());
        self.update(&[values], &groups, filter.as_ref(), total)
    }

    fn states(&mut self) -> Result<Vec<ArrayRef>> {
        internal_err!("the last step of a distinct aggregate keeps no values")
    }

    fn evaluate(&mut self) -> Result<ArrayRef> {
        self.plain.evaluate()
    }

    fn size(&self) -> usize {
        self.seen.size() + self.plain.size()
    }

    fn as_distinct(&mut self) -> Option<&mut Distinct> {
        Some(self)
    }
}
