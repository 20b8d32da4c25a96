//! Making lists, and joining them.

use std::iter;

use datafusion::arrow::array::{StructArray, new_empty_array};

use super::arrays::{
    Batch, ListOffsets, ListPicker, Lists, chain, equal_lists, gather, kernel, pick, row_index,
};
use super::{List, alike, is_list, list_type, meet};
use crate::sql::functions::constant::null;
use crate::sql::functions::prelude::*;
use crate::sql::functions::{record, text};

/// `[a, b, ...]`.
pub(in crate::sql::functions) fn value(args: Vec<Typed>) -> Result<Expr> {
    Ok(literal(args)?.expr)
}

fn literal(args: Vec<Typed>) -> Result<Typed> {
    let item = meet(&args, "a list")?;
    let data_type = list_type(&item);
    let expr = if args.is_empty() {
        let empty = equal_lists(new_empty_array(&item), 1)?;
        lit(ScalarValue::try_from_array(&empty, 0)?)
    } else {
        let args = args.into_iter().map(|arg| convert(arg, &item));
        kernel("list_value", data_type.clone(), |batch| {
            let (values, starts) = chain(&batch.arrays)?;
            let mut indices = vec![0; batch.rows * starts.len()];
            for (at, (array, start)) in batch.arrays.iter().zip(&starts).enumerate() {
                let mask = row_index(array, usize::MAX);
                for (row, list) in indices.chunks_exact_mut(starts.len()).enumerate() {
                    list[at] = (start + (row & mask)) as u64;
                }
            }
            equal_lists(gather(&values, indices)?, batch.rows)
        })
        .with_id(FunctionId::ListValue)
        .call(args.collect_vec())
    };
    Ok(Typed { expr, data_type })
}

/// `concat`, of lists or of text.
pub(super) fn concat(args: Vec<Typed>) -> Result<Expr> {
    if args.iter().any(is_list) {
        return concat_lists(args);
    }
    text::concat(args)
}

/// `list_concat`, for which a NULL list is an empty one.
pub(super) fn concat_lists(args: Vec<Typed>) -> Result<Expr> {
    if args.is_empty() {
        return plan_err!("list_concat takes at least one list");
    }
    if args.iter().all(|arg| arg.data_type.is_null()) {
        return null(&DataType::Null);
    }
    let (lists, item) = alike(args, "list_concat")?;
    let run = |batch: &Batch| end_to_end(batch, false);
    Ok(kernel("list_concat", list_type(&item), run).call(lists))
}

/// `||`, which gives NULL if either list is NULL.
pub(in crate::sql::functions) fn join(args: Vec<Typed>) -> Result<Expr> {
    let (lists, item) = alike(args, "|| beside a list")?;
    let run = |batch: &Batch| end_to_end(batch, true);
    Ok(kernel("list_join", list_type(&item), run).call(lists))
}

fn all_lists(arrays: &[ArrayRef]) -> Result<Vec<Lists>> {
    arrays.iter().map(Lists::new).collect()
}

fn end_to_end(batch: &Batch, null_spreads: bool) -> Result<ArrayRef> {
    let parts = all_lists(&batch.arrays)?;
    let (values, starts) = chain(parts.iter().map(|part| &part.values))?;
    let mut picks = ListPicker::new();
    for row in 0..batch.rows {
        if null_spreads && parts.iter().any(|part| part.get(row).is_none()) {
            picks.null()?;
            continue;
        }
        picks.list(parts.iter().zip(&starts).flat_map(|(part, start)| {
            part.get(row).unwrap_or_default().map(move |at| start + at)
        }))?;
    }
    picks.finish(&values)
}

pub(super) fn append(args: Vec<Typed>) -> Result<Expr> {
    let [list, element] = take(args, "list_append(list, element)")?;
    concat_lists(vec![list, literal(vec![element])?])
}

pub(super) fn prepend(args: Vec<Typed>) -> Result<Expr> {
    let [element, list] = take(args, "list_prepend(element, list)")?;
    concat_lists(vec![literal(vec![element])?, list])
}

pub(super) fn push_front(args: Vec<Typed>) -> Result<Expr> {
    let [list, element] = take(args, "array_push_front(list, element)")?;
    prepend(vec![element, list])
}

/// `repeat`, of a list or of text.
pub(super) fn repeat(args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "repeat(list, count)";
    if !args.first().is_some_and(is_list) {
        return text::repeat(args);
    }
    let [list, count] = take(args, USAGE)?;
    let list = List::new(list, USAGE)?;
    let repeated = kernel("list_repeat", list_type(&list.item), |batch| {
        let (lists, counts, mut picks) = (batch.lists(0)?, batch.integers(1)?, ListPicker::new());
        for row in 0..batch.rows {
            let (Some(indices), Some(count)) = (lists.get(row), counts.get(row)) else {
                picks.null()?;
                continue;
            };
            let length = indices.len().saturating_mul(count.max(0) as usize);
            picks.list((0..length).map(|at| indices.start + at % indices.len()))?;
        }
        picks.finish(&lists.values)
    });
    Ok(repeated.call([list.expr(), implicit(count, &DataType::Int64, USAGE)?]))
}

pub(super) fn resize(mut args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "list_resize(list, size[, filler])";
    let filler = (args.len() == 3).then(|| args.remove(2));
    let [list, size] = take(args, USAGE)?;
    let list = List::new(list, USAGE)?;
    let filler = match filler {
        Some(filler) => convert(filler, &list.item),
        None => null(&list.item)?,
    };
    let resized = kernel("list_resize", list_type(&list.item), |batch| {
        let (lists, sizes, filler) = (batch.lists(0)?, batch.integers(1)?, batch.array(2)?);
        let mut picks = ListPicker::new();
        for row in 0..batch.rows {
            let Some(indices) = lists.get(row) else {
                picks.null()?;
                continue;
            };
            let Ok(size) = usize::try_from(sizes.get(row).unwrap_or(0)) else {
                return exec_err!("{USAGE} takes no negative size");
            };
            let filler = lists.values.len() + row_index(filler, row);
            picks.list(indices.chain(iter::repeat(filler)).take(size))?;
        }
        picks.finish(&chain([&lists.values, filler])?.0)
    });
    Ok(resized.call([list.expr(), convert(size, &DataType::Int64), filler]))
}

pub(super) fn flatten(args: Vec<Typed>) -> Result<Expr> {
    let [list] = take(args, "flatten(list)")?;
    let list = List::new(list, "flatten")?;
    let item = match types::item(&list.item) {
        Some(item) => item.clone(),
        None if list.item.is_null() => DataType::Null,
        None => {
            let found = types::name(&list.item);
            return plan_err!("flatten takes a list of lists, not of {found}");
        }
    };
    let flat = kernel("flatten", list_type(&item), |batch| {
        let outer = batch.lists(0)?;
        let inner = Lists::new(&outer.values)?;
        outer.select(batch.rows, &inner.values, |_, lists| {
            lists.filter_map(|at| inner.get(at)).flatten()
        })
    });
    Ok(flat.call([list.of(&list_type(&item))]))
}

/// The list without its NULLs.
pub(super) fn compact(args: Vec<Typed>) -> Result<Expr> {
    let [list] = take(args, "array_compact(list)")?;
    let list = List::new(list, "array_compact")?;
    let compact = kernel("array_compact", list_type(&list.item), |batch| {
        let lists = batch.lists(0)?;
        let nulls = lists.values.logical_nulls();
        let known = |at: &usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*at));
        lists.select(batch.rows, &lists.values, |_, all| all.filter(known))
    });
    Ok(compact.call([list.expr()]))
}

/// Tuples of the lists' elements, as many as the longest has, or the shortest if a last argument
/// is true.
pub(super) fn zip(mut args: Vec<Typed>) -> Result<Expr> {
    let truncate = args.pop_if(|last| last.data_type == DataType::Boolean);
    if args.is_empty() {
        return plan_err!("list_zip takes at least one list");
    }
    let lists = args.into_iter().map(|list| List::new(list, "list_zip"));
    let lists = lists.collect::<Result<Vec<_>>>()?;
    let fields = record::unnamed(lists.iter().map(|list| list.item.clone()));
    let returns = list_type(&DataType::Struct(fields.clone()));
    let zipped = kernel("list_zip", returns, move |batch| {
        let (truncate, lists) = (batch.array(0)?.as_boolean(), all_lists(&batch.arrays[1..])?);
        let (mut shape, mut indices) = (ListOffsets::new(), vec![Vec::new(); lists.len()]);
        for row in 0..batch.rows {
            let lengths = lists
                .iter()
                .map(|list| list.get(row).map_or(0, |at| at.len()));
            let at = row_index(truncate, row);
            let shortest = truncate.is_valid(at) && truncate.value(at);
            let length = match shortest {
                true => lengths.min().unwrap_or(0),
                false => lengths.max().unwrap_or(0),
            };
            shape.push(Some(length))?;
            for (list, indices) in lists.iter().zip(&mut indices) {
                let mut elements = list.get(row).unwrap_or_default();
                indices.extend((0..length).map(|_| elements.next()));
            }
        }
        let columns = iter::zip(&lists, indices).map(|(list, indices)| pick(&list.values, indices));
        let tuples = StructArray::try_new(fields.clone(), columns.try_collect()?, None)?;
        shape.finish(Arc::new(tuples))
    });
    let truncate = truncate.map_or(lit(false), |flag| flag.expr);
    let args = iter::once(truncate).chain(lists.into_iter().map(List::expr));
    Ok(zipped.call(args.collect_vec()))
}
