//! Sorting the elements of lists.

use std::cmp::Ordering;
use std::ops::Range;

use datafusion::arrow::array::Int64Array;

use super::arrays::{Batch, ListOffsets, kernel, pick, row_index};
use super::keys::Keys;
use super::{List, list_type};
use crate::sql::functions::prelude::*;

#[derive(Clone, Copy)]
enum Yields {
    Elements,
    Indexes,
}

pub(super) fn sort(args: Vec<Typed>) -> Result<Expr> {
    let usage = "list_sort(list[, 'asc' or 'desc'[, 'nulls first' or 'nulls last']])";
    sorted(args, usage, Yields::Elements)
}

pub(super) fn reverse_sort(mut args: Vec<Typed>) -> Result<Expr> {
    args.insert(args.len().min(1), constant::of_text("desc"));
    let usage = "list_reverse_sort(list[, 'nulls first' or 'nulls last'])";
    sorted(args, usage, Yields::Elements)
}

pub(super) fn grade_up(args: Vec<Typed>) -> Result<Expr> {
    let usage = "list_grade_up(list[, 'asc' or 'desc'[, 'nulls first' or 'nulls last']])";
    sorted(args, usage, Yields::Indexes)
}

fn sorted(args: Vec<Typed>, usage: &str, yields: Yields) -> Result<Expr> {
    let mut args = args.into_iter();
    let (Some(list), 0..=2) = (args.next(), args.len()) else {
        return plan_err!("expected {usage}");
    };
    let list = List::new(list, usage)?;
    let (name, returns) = match yields {
        Yields::Elements => ("list_sort", list_type(&list.item)),
        Yields::Indexes => ("list_grade_up", list_type(&DataType::Int64)),
    };
    let words = args.map(|word| implicit(word, &TEXT, usage));
    let args: Vec<_> = [Ok(list.expr())].into_iter().chain(words).try_collect()?;
    Ok(kernel(name, returns, move |batch| run(batch, yields)).call(args))
}

/// Whether the argument, if given, is the second of two words.
fn option(batch: &Batch, arg: usize, row: usize, words: [&str; 2]) -> Result<bool> {
    let Some(given) = batch.arrays.get(arg) else {
        return Ok(false);
    };
    let at = row_index(given, row);
    let given = match given.is_valid(at) {
        true => given.as_string_view().value(at),
        false => "NULL",
    };
    let word = given.trim().to_ascii_lowercase().replace('_', " ");
    let word = word.strip_suffix("ending").unwrap_or(&word);
    match words.iter().position(|known| *known == word) {
        Some(index) => Ok(index == 1),
        None => exec_err!(
            "a list is sorted '{}' or '{}', not '{given}'",
            words[0],
            words[1]
        ),
    }
}

fn run(batch: &Batch, yields: Yields) -> Result<ArrayRef> {
    let lists = batch.lists(0)?;
    let keys = Keys::new(&lists.values)?;
    let (mut shape, mut order, mut indexes) = (ListOffsets::new(), Vec::new(), Vec::new());
    let options_vary = batch.arrays[1..].iter().any(|given| given.len() > 1);
    let (mut descending, mut nulls_first) = (false, false);
    for row in 0..batch.rows {
        if row == 0 || options_vary {
            descending = option(batch, 1, row, ["asc", "desc"])?;
            nulls_first = option(batch, 2, row, ["nulls last", "nulls first"])?;
        }
        let null_to_value = match nulls_first {
            true => Ordering::Less,
            false => Ordering::Greater,
        };
        let indices = lists.get(row);
        shape.push(indices.as_ref().map(Range::len))?;
        let (indices, done) = (indices.unwrap_or_default(), order.len());
        order.extend(indices.clone());
        order[done..].sort_by(|&a, &b| match (keys.get(a), keys.get(b)) {
            (Some(a), Some(b)) if descending => b.cmp(a),
            (Some(a), Some(b)) => a.cmp(b),
            (None, Some(_)) => null_to_value,
            (Some(_), None) => null_to_value.reverse(),
            (None, None) => Ordering::Equal,
        });
        if let Yields::Indexes = yields {
            let index = |at: &usize| (at - indices.start) as i64 + 1;
            indexes.extend(order[done..].iter().map(index));
        }
    }
    shape.finish(match yields {
        Yields::Elements => pick(&lists.values, order)?,
        Yields::Indexes => Arc::new(Int64Array::from(indexes)),
    })
}
