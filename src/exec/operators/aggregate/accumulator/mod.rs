//! What each aggregate call keeps for the groups of one table.
//!
//! Ours have the same states as DataFusion's, so either may merge what the other began. They count
//! all that they hold, and hold no views into their input's pages.

mod collected;
mod covariance;
mod distinct;
mod list;
mod order;
mod pick;
mod sum;

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::error::Result;
use datafusion::functions_aggregate::array_agg::ArrayAgg;
use datafusion::functions_aggregate::count::Count;
use datafusion::functions_aggregate::covariance::{CovariancePopulation, CovarianceSample};
use datafusion::functions_aggregate::first_last::{FirstValue, LastValue};
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::Column;

use crate::sql::functions::aggregate::OrderedList;
use covariance::Covariance;
pub(super) use distinct::Distinct;
use distinct::Seen;
use list::List;
use pick::Pick;
use sum::ExactSum;
pub(super) use sum::without_widening;

/// DataFusion's `GroupsAccumulator`, less what only its own operator needs. It gives its groups once.
pub(super) trait Accumulator: Send {
    /// `args` are followed by the call's sort keys. `total` is the number of groups so far.
    fn update(
        &mut self,
        args: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()>;

    fn merge(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()>;

    fn states(&mut self) -> Result<Vec<ArrayRef>>;

    fn evaluate(&mut self) -> Result<ArrayRef>;

    fn size(&self) -> usize;

    fn as_distinct(&mut self) -> Option<&mut Distinct> {
        None
    }
}

/// Which accumulator serves a call.
#[derive(Debug, Clone)]
pub(super) enum Kind {
    DataFusion,
    Sum,
    Covariance {
        is_sample: bool,
    },
    List,
    /// A count or sum of distinct values, with the same call over all values.
    Distinct(Arc<AggregateFunctionExpr>),
    FirstOrLast {
        is_last: bool,
    },
    /// `min` or `max` of text.
    MinOrMax {
        is_max: bool,
    },
}

impl Kind {
    /// `None` if the call needs its rows in order.
    pub fn of(call: &AggregateFunctionExpr) -> Result<Option<Self>> {
        let (function, returns) = (call.fun().inner(), call.field().data_type().clone());
        let (args, order) = (call.expressions(), call.order_bys());
        let is_list = function.is::<OrderedList>() || function.is::<ArrayAgg>() && order.is_empty();
        let is_by_value = order.iter().all(|key| args.contains(&key.expr));
        Ok(Some(if is_list && (is_by_value || !call.is_distinct()) {
            Self::List
        } else if function.is::<FirstValue>() || function.is::<LastValue>() {
            let is_last = function.is::<LastValue>();
            Self::FirstOrLast { is_last }
        } else if !order.is_empty() {
            return Ok(None);
        } else if (function.is::<Min>() || function.is::<Max>()) && returns.is_string() {
            let is_max = function.is::<Max>();
            Self::MinOrMax { is_max }
        } else if call.is_distinct() {
            Self::over_distinct(call)?
        } else if function.is::<Sum>() && sum::is_wide(&returns) {
            Self::Sum
        } else if function.is::<CovariancePopulation>() || function.is::<CovarianceSample>() {
            let is_sample = function.is::<CovarianceSample>();
            Self::Covariance { is_sample }
        } else {
            Self::DataFusion
        }))
    }

    fn over_distinct(call: &AggregateFunctionExpr) -> Result<Self> {
        let function = call.fun().inner();
        let is_exact = function.is::<Count>()
            || function.is::<Sum>() && sum::is_wide(call.field().data_type());
        if !is_exact || call.expressions().len() != 1 {
            return Ok(Self::DataFusion);
        }
        let schema = Schema::new(vec![Field::new("value", item_type(call)?, true)]);
        let value = Arc::new(Column::new("value", 0));
        let plain = AggregateExprBuilder::new(Arc::new(call.fun().clone()), vec![value]);
        let plain = plain.schema(Arc::new(schema)).alias(call.name()).build()?;
        Ok(Self::Distinct(Arc::new(plain)))
    }

    /// With `is_final`, it need not be able to give states. Unless `is_grouped`, it has one group.
    pub fn accumulator(
        &self,
        call: &Arc<AggregateFunctionExpr>,
        is_final: bool,
        is_grouped: bool,
    ) -> Result<Box<dyn Accumulator>> {
        let seen = Seen::new(is_grouped);
        Ok(match self {
            Self::Sum => Box::new(ExactSum::new(call.field().data_type().clone())),
            Self::Covariance { is_sample } => Box::new(Covariance::new(*is_sample)),
            Self::List => Box::new(List::new(call, call.ignore_nulls(), seen)?),
            Self::Distinct(plain) if is_final => {
                Box::new(Distinct::new(plain, item_type(call)?, seen)?)
            }
            Self::Distinct(_) => Box::new(List::new(call, true, seen)?),
            Self::FirstOrLast { is_last } => Box::new(Pick::first_or_last(call, *is_last)?),
            Self::MinOrMax { is_max } => Box::new(Pick::min_or_max(call, *is_max)),
            Self::DataFusion if call.groups_accumulator_supported() => {
                Box::new(call.create_groups_accumulator()?)
            }
            Self::DataFusion => {
                let call = call.clone();
                let each = GroupsAccumulatorAdapter::new(move || call.create_accumulator());
                Box::new(Box::new(each) as Box<dyn GroupsAccumulator>)
            }
        })
    }
}

/// The type of the values that a call's state lists.
fn item_type(call: &AggregateFunctionExpr) -> Result<DataType> {
    Ok(match call.state_fields()?[0].data_type() {
        DataType::List(item) => item.data_type().clone(),
        other => other.clone(),
    })
}

/// The rows that pass `filter` and in which `known` is not NULL, or `None` for all.
fn selected(filter: Option<&BooleanArray>, known: Option<&ArrayRef>) -> Option<BooleanBuffer> {
    let nulls = [
        filter.and_then(|it| it.nulls().cloned()),
        known.and_then(|it| it.logical_nulls()),
    ];
    let masks = nulls.into_iter().flatten().map(|it| it.into_inner());
    let all = (masks.chain(filter.map(|it| it.values().clone()))).reduce(|a, b| &a & &b);
    all.filter(|all| all.count_set_bits() < all.len())
}

impl Accumulator for Box<dyn GroupsAccumulator> {
    fn update(
        &mut self,
        args: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.update_batch(args, groups, filter, total)
    }

    fn merge(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.merge_batch(states, groups, total)
    }

    fn states(&mut self) -> Result<Vec<ArrayRef>> {
        self.state(EmitTo::All)
    }

    fn evaluate(&mut self) -> Result<ArrayRef> {
        self.as_mut().evaluate(EmitTo::All)
    }

    fn size(&self) -> usize {
        self.as_ref().size()
    }
}
