//! Finding elements, and lists as sets.

use std::ops::Range;

use datafusion::arrow::array::{BooleanArray, Int32Array, Scalar, UInt64Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::kernels::cmp::not_distinct;
use hashbrown::{HashMap, HashSet};

use super::arrays::{Batch, ListPicker, Lists, kernel, row_index};
use super::keys::Keys;
use super::{List, alike, any_value, is_list, list_type, meet};
use crate::sql::functions::compare::has_several_forms;
use crate::sql::functions::prelude::*;
use crate::sql::functions::{record, text};

/// Lists with the keys of their elements.
struct Sets {
    lists: Lists,
    keys: Keys,
}

impl Sets {
    fn new(batch: &Batch, arg: usize) -> Result<Self> {
        let lists = batch.lists(arg)?;
        let keys = Keys::new(&lists.values)?;
        Ok(Self { lists, keys })
    }

    /// The keys at `indices`, without NULLs.
    fn keys(&self, indices: Range<usize>) -> impl Iterator<Item = &[u8]> {
        indices.filter_map(|at| self.keys.get(at))
    }

    fn set(&self, indices: Range<usize>) -> HashSet<&[u8]> {
        let mut set = HashSet::with_capacity(indices.len());
        set.extend(self.keys(indices));
        set
    }
}

/// A value to look for in each list.
pub(in crate::sql::functions) struct Search {
    sets: Sets,
    /// Turns a row's index into that of its value.
    mask: usize,
    wanted_keys: Keys,
}

impl Search {
    /// The first argument holds the lists, and the second the values.
    pub fn new(batch: &Batch) -> Result<Self> {
        let wanted = batch.array(1)?;
        Ok(Self {
            sets: Sets::new(batch, 0)?,
            wanted_keys: Keys::new(wanted)?,
            mask: row_index(wanted, usize::MAX),
        })
    }

    #[inline]
    fn wanted(&self, row: usize) -> Option<&[u8]> {
        self.wanted_keys.get(row & self.mask)
    }

    /// How many elements come before the first match. A NULL matches a NULL.
    #[inline]
    pub fn find(&self, row: usize) -> Option<usize> {
        let (mut indices, wanted) = (self.sets.lists.get(row)?, self.wanted(row));
        indices.position(|at| self.sets.keys.get(at) == wanted)
    }
}

/// A list and a value, with the elements and the value in one type.
pub(in crate::sql::functions) fn operands(args: Vec<Typed>, usage: &str) -> Result<[Expr; 2]> {
    let [list, value] = take(args, usage)?;
    let list = List::new(list, usage)?;
    let item = meet(&[any_value(&list.item), value.clone()], usage)?;
    Ok([list.of(&item), convert(value, &item)])
}

/// `contains` and `x in y`, for a list, a map, a tuple or text.
pub(super) fn contains(args: Vec<Typed>) -> Result<Expr> {
    match args.first() {
        Some(first) if is_list(first) || first.data_type.is_null() => list_contains(args),
        Some(first) if matches!(first.data_type, DataType::Map(..)) => record::map_contains(args),
        Some(first) if matches!(first.data_type, DataType::Struct(_)) => record::contains(args),
        _ => text::contains(args),
    }
}

pub(in crate::sql::functions) fn list_contains(args: Vec<Typed>) -> Result<Expr> {
    let is_written_out = args
        .first()
        .is_some_and(|list| *FunctionId::of(&list.expr) == FunctionId::ListValue);
    let [list, value] = operands(args, "list_contains(list, element)")?;
    if is_written_out && let Some(constants) = plain_constants(&list) {
        return Ok(value.in_list(constants, false));
    }
    let found = kernel("list_contains", DataType::Boolean, |batch| {
        let (lists, wanted) = (batch.lists(0)?, batch.array(1)?);
        // A plain constant is compared with all elements at once.
        if wanted.len() == 1
            && wanted.logical_null_count() == 0
            && equals_by_bits(wanted.data_type())
        {
            let equal = not_distinct(&lists.values, &Scalar::new(wanted))?
                .into_parts()
                .0;
            let (mut matches, mut ranges) = (equal.set_indices().peekable(), lists.ranges());
            let found = BooleanBuffer::collect_bool(batch.rows, |_| {
                let end = ranges.next().map_or(0, |indices| indices.end);
                std::iter::from_fn(|| matches.next_if(|&at| at < end)).count() > 0
            });
            return Ok(Arc::new(BooleanArray::new(found, lists.nulls())));
        }
        let search = Search::new(batch)?;
        let found = (0..batch.rows).map(|row| {
            if !search.sets.lists.get(row)?.is_empty() {
                search.wanted(row)?;
            }
            Some(search.find(row).is_some())
        });
        Ok(Arc::new(found.collect::<BooleanArray>()))
    });
    Ok(found.call([list, value]))
}

/// The elements of a constant list but for its NULLs, if they suit `IN`, which hashes them and prunes.
fn plain_constants(list: &Expr) -> Option<Vec<Expr>> {
    let ScalarValue::List(list) = constant::value(&Typed::of(list.clone(), DataType::Null))? else {
        return None;
    };
    let items = list.iter().next()??;
    if !equals_by_bits(items.data_type()) || items.logical_null_count() == items.len() {
        return None;
    }
    let known = (0..items.len()).filter(|&at| items.is_valid(at));
    known
        .map(|at| ScalarValue::try_from_array(&items, at).ok().map(lit))
        .collect()
}

fn equals_by_bits(data_type: &DataType) -> bool {
    !data_type.is_nested() && !has_several_forms(data_type)
}

pub(in crate::sql::functions) fn position(args: Vec<Typed>) -> Result<Expr> {
    let found = kernel("list_position", DataType::Int32, |batch| {
        let search = Search::new(batch)?;
        let found = (0..batch.rows).map(|row| Some(search.find(row)? as i32 + 1));
        Ok(Arc::new(found.collect::<Int32Array>()))
    });
    Ok(found.call(operands(args, "list_position(list, element)")?))
}

pub(super) fn has_any(args: Vec<Typed>) -> Result<Expr> {
    has(args, "list_has_any(list, list)", false)
}

pub(super) fn has_all(args: Vec<Typed>) -> Result<Expr> {
    has(args, "list_has_all(list, list)", true)
}

fn has(args: Vec<Typed>, usage: &str, all: bool) -> Result<Expr> {
    let (lists, _) = alike(take::<2>(args, usage)?, usage)?;
    let found = kernel(usage, DataType::Boolean, move |batch| {
        // The set of a constant list is built only once, so `list_has_any` takes that side.
        let first = usize::from(!all && batch.array(1)?.len() == 1);
        let (left, right) = (Sets::new(batch, first)?, Sets::new(batch, 1 - first)?);
        let (mut known, mut present) = (0..0, HashSet::new());
        let found = (0..batch.rows).map(|row| {
            let indices = left.lists.get(row)?;
            if indices != known {
                (present, known) = (left.set(indices.clone()), indices);
            }
            let mut wanted = right.keys(right.lists.get(row)?);
            Some(if all {
                wanted.all(|key| present.contains(key))
            } else {
                wanted.any(|key| present.contains(key))
            })
        });
        Ok(Arc::new(found.collect::<BooleanArray>()))
    });
    Ok(found.call(lists))
}

/// The distinct elements that both lists have, in the order of the longer, or else of the second.
pub(super) fn intersect(args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "list_intersect(list, list)";
    let (lists, item) = alike(take::<2>(args, USAGE)?, USAGE)?;
    let shared = kernel("list_intersect", list_type(&item), |batch| {
        let (left, right) = (Sets::new(batch, 0)?, Sets::new(batch, 1)?);
        let mut picks = ListPicker::new();
        for row in 0..batch.rows {
            let Some(first) = left.lists.get(row) else {
                picks.null()?;
                continue;
            };
            let second = right.lists.get(row).unwrap_or_default();
            let order = if first.len() > second.len() {
                left.keys(first.clone())
            } else {
                right.keys(second.clone())
            };
            let in_second = right.set(second);
            let indices = first.rev().filter_map(|at| Some((left.keys.get(at)?, at)));
            let mut indices: HashMap<_, _> = indices.collect();
            let order = order.filter(|key| in_second.contains(key));
            picks.list(order.filter_map(|key| indices.remove(key)))?;
        }
        picks.finish(&left.lists.values)
    });
    Ok(shared.call(lists))
}

/// The first of each value that is not NULL.
pub(super) fn distinct(args: Vec<Typed>) -> Result<Expr> {
    let [list] = take(args, "list_distinct(list)")?;
    let list = List::new(list, "list_distinct")?;
    let distinct = kernel("list_distinct", list_type(&list.item), |batch| {
        let Sets { lists, keys } = &Sets::new(batch, 0)?;
        lists.select(batch.rows, &lists.values, |_, all| {
            let mut seen = HashSet::with_capacity(all.len());
            all.filter(move |at| keys.get(*at).is_some_and(|key| seen.insert(key)))
        })
    });
    Ok(distinct.call([list.expr()]))
}

/// The number of distinct values that are not NULL.
pub(super) fn unique(args: Vec<Typed>) -> Result<Expr> {
    let [list] = take(args, "list_unique(list)")?;
    let count = kernel("list_unique", DataType::UInt64, |batch| {
        let sets = Sets::new(batch, 0)?;
        let counts = (0..batch.rows).map(|row| Some(sets.set(sets.lists.get(row)?).len() as u64));
        Ok(Arc::new(counts.collect::<UInt64Array>()))
    });
    Ok(count.call([List::new(list, "list_unique")?.expr()]))
}
