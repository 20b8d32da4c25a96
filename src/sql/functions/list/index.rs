//! Lengths, subscripts and slices. Indexes count from 1, and negative ones from the end.

use std::ops::Range;

use datafusion::arrow::array::Int64Array;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::Int64Type;

use super::arrays::{Batch, ListPicker, kernel, pick};
use super::{List, is_list, list_type};
use crate::sql::functions::constant::null;
use crate::sql::functions::prelude::*;
use crate::sql::functions::{json, record, text};

/// The type of a bound that is left out, which no SQL type maps to. NULL would make the slice NULL.
const OPEN: DataType = DataType::FixedSizeBinary(1);

pub(super) fn open_bound(_: Vec<Typed>) -> Result<Expr> {
    null(&OPEN)
}

fn integer(value: i64) -> Typed {
    Typed::of(lit(value), DataType::Int64)
}

/// `len`, of a list or of text.
pub(super) fn length(args: Vec<Typed>) -> Result<Expr> {
    if args.len() == 1 && args.iter().all(is_list) {
        return array_length(args);
    }
    text::length(args)
}

pub(super) fn array_length(mut args: Vec<Typed>) -> Result<Expr> {
    if args.len() == 2 {
        let dimension = args.remove(1).expr;
        let dimension = dimension.as_literal().filter(|value| !value.is_null());
        if dimension.is_none_or(|value| value.to_string() != "1") {
            return plan_err!("array_length(list, dimension) takes only the dimension 1");
        }
    }
    let [list] = take(args, "array_length(list)")?;
    let list = List::new(list, "array_length")?;
    Ok(count(list.expr(), DataType::Int64))
}

pub(super) fn cardinality(args: Vec<Typed>) -> Result<Expr> {
    let [value] = take(args, "cardinality(map)")?;
    let value = match value.data_type {
        DataType::Map(..) => value.expr,
        _ => List::new(value, "cardinality")?.expr(),
    };
    Ok(count(value, DataType::UInt64))
}

fn count(list: Expr, to: DataType) -> Expr {
    kernel("list_length", to.clone(), move |batch| {
        let lists = batch.lists(0)?;
        let lengths = lists.ranges().map(|indices| indices.len() as i64);
        Ok(cast(
            &Int64Array::new(lengths.collect(), lists.nulls()),
            &to,
        )?)
    })
    .call([list])
}

/// `x[i]`, whatever `x` is.
pub(super) fn subscript(args: Vec<Typed>) -> Result<Expr> {
    match args.first().map(Typed::value_type) {
        Some(DataType::Struct(_)) => record::extract(args),
        Some(DataType::Map(..)) => record::map_value(args),
        Some(found) if *found == json::JSON => json::subscript(args),
        Some(DataType::Null) if args.len() == 2 => null(&DataType::Null),
        _ => extract(args),
    }
}

/// An element of a list or a character of text.
pub(super) fn extract(args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "list[index]";
    if args.first().is_some_and(|it| it.value_type().is_string()) {
        return text::extract(args);
    }
    let [list, index] = take(args, USAGE)?;
    let list = List::new(list, USAGE)?;
    let element = kernel("list_extract", list.item.clone(), |batch| {
        let (lists, indexes) = (batch.lists(0)?, batch.integers(1)?);
        let indices = (0..batch.rows).map(|row| element(lists.get(row)?, indexes.get(row)?));
        pick(&lists.values, indices)
    });
    let args = [list.expr(), implicit(index, &DataType::Int64, USAGE)?];
    Ok(element.with_id(FunctionId::FirstArgument).call(args))
}

fn element(mut indices: Range<usize>, index: i64) -> Option<usize> {
    let skipped = (index.unsigned_abs() as usize).checked_sub(1)?;
    if index > 0 {
        indices.nth(skipped)
    } else {
        indices.nth_back(skipped)
    }
}

pub(super) fn nth(args: Vec<Typed>, index: i64) -> Result<Expr> {
    let [list] = take(args, "list_first(list) or list_last(list)")?;
    List::new(list.clone(), "list_first or list_last")?;
    extract(vec![list, integer(index)])
}

/// BigQuery's `list[safe_offset(i)]`: an index that counts from `first`, and never from the end.
pub(super) fn counted_from(args: Vec<Typed>, first: i64) -> Result<Expr> {
    let index = Kernel::rows(format!("index_from_{first}"), DataType::Int64, move |row| {
        let index = row.int(0).saturating_add(1 - first);
        Ok(index.max(0).into())
    });
    index.bind(args, "safe_offset(index)", &[DataType::Int64], 0)
}

/// `x[from:to]` and `list[from:to:step]`.
pub(super) fn slice(mut args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "list_slice(list, from, to[, step])";
    let step = (args.len() == 4).then(|| args.remove(3));
    let [value, from, to] = take(args, USAGE)?;
    let open = [from.data_type == OPEN, to.data_type == OPEN];
    let from = if open[0] { integer(1) } else { from };
    let to = if open[1] { integer(-1) } else { to };
    if value.value_type().is_string() || value.value_type().is_binary() {
        if step.is_some() {
            return plan_err!("a slice of text takes no step");
        }
        return text::slice(vec![value, from, to]);
    }
    let list = List::new(value, USAGE)?;
    let step = match step {
        Some(step) => implicit(step, &DataType::Int64, USAGE)?,
        None => lit(1_i64),
    };
    let [from, to] = [from, to].map(|bound| convert(bound, &DataType::Int64));
    let name = format!("list_slice{open:?}");
    let sliced = kernel(name, list_type(&list.item), move |batch| {
        slices(batch, open)
    });
    Ok(sliced.call([list.expr(), from, to, step]))
}

fn slices(batch: &Batch, open: [bool; 2]) -> Result<ArrayRef> {
    let (lists, mut picks) = (batch.lists(0)?, ListPicker::new());
    let (starts, ends, steps) = (batch.integers(1)?, batch.integers(2)?, batch.integers(3)?);
    for row in 0..batch.rows {
        let bounds = [&starts, &ends, &steps].map(|it| it.get(row));
        let (Some(indices), [Some(from), Some(to), Some(step)]) = (lists.get(row), bounds) else {
            picks.null()?;
            continue;
        };
        let stride = step.unsigned_abs() as usize;
        match step {
            0 => return exec_err!("the step of a slice cannot be zero"),
            1.. => picks.list(part(indices, from, to).step_by(stride))?,
            _ => {
                let low = if open[1] { 1 } else { to };
                let high = if open[0] { -1 } else { from };
                picks.list(part(indices, low, high).rev().step_by(stride))?;
            }
        }
    }
    picks.finish(&lists.values)
}

/// The part of `indices` from the SQL index `low` to `high`, both included.
fn part(indices: Range<usize>, low: i64, high: i64) -> Range<usize> {
    let length = indices.len() as i64;
    let from_start = |index: i64| if index < 0 { index + length + 1 } else { index };
    let start = from_start(low).clamp(1, length + 1) - 1;
    let end = from_start(high).clamp(start, length);
    indices.start + start as usize..indices.start + end as usize
}

pub(super) fn between(args: Vec<Typed>, from: i64, to: i64) -> Result<Expr> {
    let [list] = take(args, "array_pop_front(list) or array_pop_back(list)")?;
    slice(vec![list, integer(from), integer(to)])
}

pub(super) fn reverse(args: Vec<Typed>) -> Result<Expr> {
    let [list] = take(args, "list_reverse(list)")?;
    if list.value_type().is_string() {
        return plan_err!("list_reverse takes a list; reverse takes text");
    }
    slice(vec![list, integer(-1), integer(1), integer(-1)])
}

/// `list_select(list, indexes)`.
pub(super) fn select(args: Vec<Typed>) -> Result<Expr> {
    chosen(args, "list_select(list, indexes)", DataType::Int64)
}

/// `list_where(list, flags)`.
pub(super) fn mask(args: Vec<Typed>) -> Result<Expr> {
    chosen(args, "list_where(list, flags)", DataType::Boolean)
}

fn chosen(args: Vec<Typed>, usage: &'static str, choice: DataType) -> Result<Expr> {
    let [list, choices] = take(args, usage)?;
    let (list, choices) = (List::new(list, usage)?, List::new(choices, usage)?);
    let integers = choice.is_integer() && choices.item.is_integer();
    if !(integers || choices.item == choice || choices.item.is_null()) {
        let found = types::name(&choices.item);
        return plan_err!("{usage} cannot choose by a list of {found}");
    }
    let kept = kernel(usage, list_type(&list.item), move |batch| {
        let (lists, choices, mut picks) = (batch.lists(0)?, batch.lists(1)?, ListPicker::new());
        let values = Arc::clone(&choices.values);
        for row in 0..batch.rows {
            let (Some(indices), Some(chosen)) = (lists.get(row), choices.get(row)) else {
                picks.null()?;
                continue;
            };
            if chosen.clone().any(|at| values.is_null(at)) {
                return exec_err!("{usage} takes no NULL in its second list");
            }
            let element = |index: i64| element(indices.clone(), index.max(0));
            if let Some(flags) = values.as_boolean_opt() {
                let indexes = chosen.zip(1..).filter(|(at, _)| flags.value(*at));
                picks.list(indexes.map(|(_, index)| element(index)))?;
            } else {
                let indexes = values.as_primitive::<Int64Type>();
                picks.list(chosen.map(|at| element(indexes.value(at))))?;
            }
        }
        picks.finish(&lists.values)
    });
    Ok(kept.call([list.expr(), choices.of(&choice)]))
}
