//! Exact sums of integers and decimals, which add each term in the width that it has.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, Decimal128Array, Decimal256Array};
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Decimal256Type, Int32Type, Int64Type, Schema, i256,
};
use datafusion::common::internal_err;
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_expr::expressions::CastExpr;
use datafusion::physical_expr::{NullState, PhysicalExprRef, ScalarFunctionExpr};

use super::Accumulator;
use crate::sql::FunctionId;
use crate::sql::functions::kernel::Kernel;

pub(super) fn is_wide(sum: &DataType) -> bool {
    matches!(sum, DataType::Decimal128(..) | DataType::Decimal256(..))
}

/// A sum's argument without the casts that only make room for the total.
pub(in crate::exec::operators::aggregate) fn without_widening(
    arg: PhysicalExprRef,
    schema: &Schema,
) -> Result<PhysicalExprRef> {
    let digits = |data_type: DataType| match data_type {
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((19, 0)),
        DataType::Decimal128(all, scale) | DataType::Decimal256(all, scale) => Some((all, scale)),
        _ => None,
    };
    let call = arg.downcast_ref::<ScalarFunctionExpr>();
    let kernel = call.and_then(|call| call.fun().inner().downcast_ref::<Kernel>());
    let is_cast =
        arg.is::<CastExpr>() || kernel.is_some_and(|it| matches!(it.id, FunctionId::Cast(_)));
    if let ([value], true) = (&arg.children()[..], is_cast)
        && let Some(from) = digits(value.data_type(schema)?)
        && let Some(to) = digits(arg.data_type(schema)?)
        && from.0 < to.0
        && from.1 == to.1
    {
        return without_widening(Arc::clone(value), schema);
    }
    Ok(arg)
}

pub(super) struct ExactSum {
    returns: DataType,
    sums: Vec<i128>,
    /// How many times 2^128 each sum lacks. It ends with the last group that has ever overflowed.
    carries: Vec<i128>,
    nulls: NullState,
}

impl ExactSum {
    pub fn new(returns: DataType) -> Self {
        Self {
            returns,
            sums: Vec::new(),
            carries: Vec::new(),
            nulls: NullState::new(),
        }
    }
}

#[cold]
fn carry(carries: &mut Vec<i128>, group: usize, more: i128) {
    carries.resize(carries.len().max(group + 1), 0);
    carries[group] = carries[group].wrapping_add(more);
}

#[inline]
fn add(sums: &mut [i128], carries: &mut Vec<i128>, group: usize, term: i128) {
    let (sum, overflowed) = sums[group].overflowing_add(term);
    sums[group] = sum;
    if overflowed {
        carry(carries, group, term.signum());
    }
}

impl Accumulator for ExactSum {
    fn update(
        &mut self,
        args: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.sums.resize(total, 0);
        let (sums, carries) = (&mut self.sums[..], &mut self.carries);
        macro_rules! each {
            ($type:ty, $add:expr) => {
                (self.nulls).accumulate(
                    groups,
                    args[0].as_primitive::<$type>(),
                    filter,
                    total,
                    $add,
                )
            };
        }
        match args[0].data_type() {
            DataType::Int32 => each!(Int32Type, |at, it| add(sums, carries, at, it.into())),
            DataType::Int64 => each!(Int64Type, |at, it| add(sums, carries, at, it.into())),
            DataType::Decimal128(..) => each!(Decimal128Type, |at, it| add(sums, carries, at, it)),
            DataType::Decimal256(..) => each!(Decimal256Type, |group, term| {
                let (low, high) = term.to_parts();
                add(sums, carries, group, low as i128);
                match high.wrapping_add(i128::from((low as i128) < 0)) {
                    0 => {}
                    more => carry(carries, group, more),
                }
            }),
            other => return internal_err!("no exact sum takes {other}"),
        }
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.update(states, groups, None, total)
    }

    fn states(&mut self) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ArrayRef> {
        let (sums, nulls) = (
            std::mem::take(&mut self.sums),
            self.nulls.build(EmitTo::All),
        );
        let returns = self.returns.clone();
        if let DataType::Decimal128(..) = returns {
            return Ok(Arc::new(
                Decimal128Array::new(sums.into(), nulls).with_data_type(returns),
            ));
        }
        let mut sums: Vec<_> = sums.into_iter().map(i256::from_i128).collect();
        for (sum, carry) in sums.iter_mut().zip(&self.carries) {
            *sum = sum.wrapping_add(i256::from_parts(0, *carry));
        }
        Ok(Arc::new(
            Decimal256Array::new(sums.into(), nulls).with_data_type(returns),
        ))
    }

    fn size(&self) -> usize {
        16 * (self.sums.capacity() + self.carries.capacity()) + self.nulls.size()
    }
}
