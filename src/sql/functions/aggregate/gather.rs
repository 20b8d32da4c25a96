//! Aggregates that gather values, or count how often each occurs.

use std::cmp::Reverse;
use std::ops::Range;

use datafusion::arrow::array::{
    MapArray, StringViewBuilder, StructArray, UInt64Array, new_null_array,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{HashMap, internal_err};
use datafusion::functions::core;

use super::Call;
use super::groups::reduce_groups;
use super::reduce::{reduce, reduce_values, value_counts};
use crate::sql::functions::list::arrays::pick;
use crate::sql::functions::list::keys::comparable;
use crate::sql::functions::prelude::*;
use crate::sql::functions::record;

pub(super) fn as_list(items: ArrayRef) -> ScalarValue {
    SingleRowListArrayBuilder::new(items).build_list_scalar()
}

/// The argument that says how many values to give.
pub(super) fn limit(call: &Call, count: &Typed) -> Result<usize> {
    let count = call.expect(count.clone(), &DataType::Int64)?;
    match constant::value(&count) {
        Some(ScalarValue::Int64(Some(count @ 1..))) => Ok(count as usize),
        _ => plan_err!("the count of {} must be a positive constant", call.name),
    }
}

pub(super) fn list(mut call: Call) -> Result<Expr> {
    let [value] = call.take()?;
    if call.ignore_nulls {
        call = call.without_nulls(&value);
    }
    if call.over.is_none() && !call.needs_own_distinct(&value.expr) {
        return Ok(call.collect(value.expr));
    }
    let returns = DataType::new_list(value.data_type, true);
    let function = Box::new(|columns: &[ArrayRef]| Ok(as_list(Arc::clone(&columns[0]))));
    reduce(&call, "list".into(), returns, vec![value.expr], function)
}

/// `string_agg`, which takes values of any type.
pub(super) fn join(call: Call) -> Result<Expr> {
    let (value, separator) = match &call.args[..] {
        [value] => (value.clone(), Some(",".to_owned())),
        [value, separator] => (value.clone(), constant::text(separator, "the separator")?),
        _ => return plan_err!("{} takes a value and perhaps a separator", call.name),
    };
    let name = format!("string_agg_{separator:?}");
    reduce_groups(call, name, TEXT, value, move |values, groups| {
        let Some(separator) = &separator else {
            return Ok(new_null_array(&TEXT, groups.len()));
        };
        let texts = convert::array(values, &TEXT, OnFailure::Error)?;
        let (texts, mut joined) = (texts.as_string_view(), String::new());
        let mut results = StringViewBuilder::with_capacity(groups.len());
        for group in groups {
            joined.clear();
            joined.push_str(texts.value(group.start));
            for row in group.start + 1..group.end {
                joined.push_str(separator);
                joined.push_str(texts.value(row));
            }
            results.try_append_value(&joined)?;
        }
        Ok(Arc::new(results.finish()))
    })
}

/// The first rows of the distinct values: the most frequent first, and then in the rows' order.
fn by_frequency(values: &ArrayRef) -> Result<impl Iterator<Item = usize>> {
    let counted = value_counts(values)?.into_iter();
    Ok(counted
        .sorted_by_key(|&(row, count)| (Reverse(count), row))
        .map(|(row, _)| row))
}

pub(super) fn mode(call: Call) -> Result<Expr> {
    // The planner puts the expression of an ORDER BY before the argument, if there is one.
    let value = match &call.args[..] {
        [value] => value.clone(),
        [_, value] if !call.order_by.is_empty() => value.clone(),
        _ => return plan_err!("mode takes one argument"),
    };
    reduce_groups(call, "mode".into(), value.data_type.clone(), value, modes)
}

/// The most frequent value of each group, and of several the one that came first.
fn modes(values: &ArrayRef, groups: &[Range<usize>]) -> Result<ArrayRef> {
    let keys = comparable(values)?;
    let converter = RowConverter::new(vec![SortField::new(keys.data_type().clone())])?;
    let keys = converter.convert_columns(&[keys])?;
    let mut counts = HashMap::new();
    let modes = groups.iter().map(|group| {
        counts.clear();
        counts.shrink_to(group.len().max(64));
        for row in group.clone() {
            let key = keys.row(row).data();
            counts.entry(key).or_insert((0_usize, Reverse(row))).0 += 1;
        }
        counts.values().max().map(|(_, Reverse(row))| *row)
    });
    pick(values, modes)
}

pub(super) fn most_frequent(call: Call) -> Result<Expr> {
    let [value, count] = call.take()?;
    let count = limit(&call, &count)?;
    let name = format!("top_{count}");
    let returns = DataType::new_list(value.data_type.clone(), true);
    reduce_values(call, name, returns, value, move |values| {
        Ok(as_list(pick(values, by_frequency(values)?.take(count))?))
    })
}

pub(super) fn entropy(call: Call) -> Result<Expr> {
    let [value] = call.take()?;
    let bits = reduce_values(call, "entropy", DataType::Float64, value, |values| {
        let (all, counts) = (values.len() as f64, value_counts(values)?);
        let counts = counts.into_iter().map(|(_, count)| count as f64);
        let bits: f64 = counts.map(|count| count / all * (all / count).log2()).sum();
        Ok(ScalarValue::from(bits))
    })?;
    Ok(core::coalesce().call(vec![bits, lit(0.0)]))
}

/// A map from each value to its number of rows.
pub(super) fn histogram(call: Call) -> Result<Expr> {
    let [value] = call.take()?;
    let returns = record::map_type(&value.data_type, &DataType::UInt64);
    let DataType::Map(entries, _) = returns.clone() else {
        return internal_err!("{returns} is not a map");
    };
    let DataType::Struct(fields) = entries.data_type().clone() else {
        return internal_err!("{returns} has no entries");
    };
    reduce_values(call, "histogram", returns, value, move |values| {
        let counted = value_counts(values)?;
        let keys = pick(values, counted.iter().map(|(row, _)| *row))?;
        let counts = UInt64Array::from_iter_values(counted.iter().map(|(_, count)| *count as u64));
        let pairs = StructArray::try_new(fields.clone(), vec![keys, Arc::new(counts)], None)?;
        let offsets = OffsetBuffer::from_lengths([counted.len()]);
        let map = MapArray::try_new(Arc::clone(&entries), offsets, pairs, None, false)?;
        Ok(ScalarValue::Map(Arc::new(map)))
    })
}
