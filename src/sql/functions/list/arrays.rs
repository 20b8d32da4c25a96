//! Reading and building the arrays of list kernels.
//!
//! A constant argument stays one row long, and every reader here answers for any row from that one.

use std::ops::Range;

use datafusion::arrow::array::{
    Int64Array, ListArray, NullBufferBuilder, UInt64Array, new_null_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{cast, concat, take};
use datafusion::arrow::datatypes::{Field, Int64Type};
use datafusion::common::{DataFusionError, internal_datafusion_err, internal_err};
use datafusion::logical_expr::ColumnarValue;

use crate::sql::functions::prelude::*;

/// Arrow counts the elements of all lists in a batch with an `i32`.
const MAX_ELEMENTS: usize = i32::MAX as usize;
const NULL_INDEX: u64 = u64::MAX;

/// The arguments of one call of a kernel.
pub(in crate::sql::functions) struct Batch {
    pub arrays: Vec<ArrayRef>,
    pub rows: usize,
}

impl Batch {
    pub fn array(&self, arg: usize) -> Result<&ArrayRef> {
        let array = self.arrays.get(arg);
        array.ok_or_else(|| internal_datafusion_err!("argument {arg} is missing"))
    }

    /// An argument with a value for each row, even if it is constant.
    pub fn column(&self, arg: usize) -> Result<ArrayRef> {
        let array = self.array(arg)?;
        if array.len() == self.rows {
            return Ok(Arc::clone(array));
        }
        gather(array, vec![0; self.rows])
    }

    pub fn lists(&self, arg: usize) -> Result<Lists> {
        Lists::new(self.array(arg)?)
    }

    pub fn integers(&self, arg: usize) -> Result<Integers> {
        let numbers = cast(self.array(arg)?, &DataType::Int64)?;
        Ok(Integers(numbers.as_primitive::<Int64Type>().clone()))
    }
}

/// A kernel over a [`Batch`].
pub(in crate::sql::functions) fn kernel(
    name: impl Into<String>,
    returns: DataType,
    run: impl Fn(&Batch) -> Result<ArrayRef> + Send + Sync + 'static,
) -> Kernel {
    Kernel::new(name, returns, move |args| invoke(args, &run))
}

fn invoke(
    args: &[ColumnarValue],
    run: &dyn Fn(&Batch) -> Result<ArrayRef>,
) -> Result<ColumnarValue> {
    let rows = args.iter().find_map(|arg| match arg {
        ColumnarValue::Array(array) => Some(array.len()),
        ColumnarValue::Scalar(_) => None,
    });
    let arrays = args.iter().map(|arg| arg.to_array(1));
    let result = run(&Batch {
        arrays: arrays.collect::<Result<_>>()?,
        rows: rows.unwrap_or(1),
    })?;
    Ok(match rows {
        Some(_) => result.into(),
        None => ScalarValue::try_from_array(&result, 0)?.into(),
    })
}

/// The index of the value for `row` in `array`: 0 if it is a constant.
#[inline]
pub(in crate::sql::functions) fn row_index(array: &dyn Array, row: usize) -> usize {
    if array.len() == 1 { 0 } else { row }
}

pub(in crate::sql::functions) struct Integers(Int64Array);

impl Integers {
    #[inline]
    pub fn get(&self, row: usize) -> Option<i64> {
        let row = row_index(&self.0, row);
        self.0.is_valid(row).then(|| self.0.value(row))
    }
}

/// A column of lists, or of maps as lists of their entries.
pub(in crate::sql::functions) struct Lists {
    lists: ListArray,
    first: usize,
    /// The elements of all rows, and no others.
    pub values: ArrayRef,
}

impl Lists {
    pub fn new(array: &ArrayRef) -> Result<Self> {
        let lists = match array.data_type() {
            DataType::List(_) => array.as_list::<i32>().clone(),
            DataType::Map(entry, _) => {
                let map = array.as_map();
                let (offsets, nulls) = (map.offsets().clone(), map.nulls().cloned());
                let entries = Arc::new(map.entries().clone());
                ListArray::try_new(Arc::clone(entry), offsets, entries, nulls)?
            }
            DataType::LargeList(item)
            | DataType::FixedSizeList(item, _)
            | DataType::ListView(item)
            | DataType::LargeListView(item) => {
                return Self::new(&cast(array, &DataType::List(Arc::clone(item)))?);
            }
            other => return internal_err!("expected a list, not {other}"),
        };
        let offsets = lists.value_offsets();
        let (first, last) = (offsets[0] as usize, offsets[lists.len()] as usize);
        Ok(Self {
            values: lists.values().slice(first, last - first),
            first,
            lists,
        })
    }

    /// The indices of a row's elements in `values`, unless the list is NULL.
    #[inline]
    pub fn get(&self, row: usize) -> Option<Range<usize>> {
        let offsets = self.lists.value_offsets();
        let row = if offsets.len() == 2 { 0 } else { row };
        let offset = |at: usize| offsets[at] as usize - self.first;
        let is_valid = self.lists.nulls().is_none_or(|nulls| nulls.is_valid(row));
        is_valid.then(|| offset(row)..offset(row + 1))
    }

    pub fn nulls(&self) -> Option<NullBuffer> {
        self.lists.nulls().cloned()
    }

    /// The indices in `values` of each list's elements. A NULL list may have some too.
    #[inline]
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        let index = |offset: i32| offset as usize - self.first;
        (self.lists.value_offsets().windows(2)).map(move |ends| index(ends[0])..index(ends[1]))
    }

    /// For each of `rows` lists, the `values` that `choose` picks given its row and elements. NULL stays NULL.
    pub fn select<I: IntoIterator<Item = usize>>(
        &self,
        rows: usize,
        values: &ArrayRef,
        mut choose: impl FnMut(usize, Range<usize>) -> I,
    ) -> Result<ArrayRef> {
        let mut picks = ListPicker::new();
        for row in 0..rows {
            match self.get(row) {
                Some(indices) => picks.list(choose(row, indices))?,
                None => picks.null()?,
            }
        }
        picks.finish(values)
    }
}

/// The lengths of lists as they are built.
pub(in crate::sql::functions) struct ListOffsets {
    offsets: Vec<i32>,
    nulls: NullBufferBuilder,
    elements: usize,
}

impl ListOffsets {
    pub fn new() -> Self {
        Self {
            offsets: vec![0],
            nulls: NullBufferBuilder::new(0),
            elements: 0,
        }
    }

    /// Fails unless `length` more elements fit, before any memory is spent on them.
    #[inline]
    pub fn check(&self, length: usize) -> Result<()> {
        if length > MAX_ELEMENTS - self.elements {
            return Err(too_many_elements());
        }
        Ok(())
    }

    /// Adds a list of this length, or a NULL.
    #[inline]
    pub fn push(&mut self, length: Option<usize>) -> Result<()> {
        self.check(length.unwrap_or(0))?;
        self.elements += length.unwrap_or(0);
        self.offsets.push(self.elements as i32);
        self.nulls.append(length.is_some());
        Ok(())
    }

    pub fn finish(mut self, values: ArrayRef) -> Result<ArrayRef> {
        let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
        let offsets = OffsetBuffer::new(self.offsets.into());
        let lists = ListArray::try_new(item, offsets, values, self.nulls.finish())?;
        Ok(Arc::new(lists))
    }
}

#[cold]
fn too_many_elements() -> DataFusionError {
    exec_datafusion_err!("the lists would hold more than {MAX_ELEMENTS} elements")
}

/// `values` as `count` lists of one length.
pub(in crate::sql::functions) fn equal_lists(values: ArrayRef, count: usize) -> Result<ArrayRef> {
    ListOffsets::new().check(values.len())?;
    let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
    let offsets = OffsetBuffer::from_repeated_length(values.len() / count.max(1), count);
    Ok(Arc::new(ListArray::try_new(item, offsets, values, None)?))
}

/// Lists that are built by picking elements of one array.
pub(in crate::sql::functions) struct ListPicker {
    shape: ListOffsets,
    indices: Vec<u64>,
}

impl ListPicker {
    pub fn new() -> Self {
        Self {
            shape: ListOffsets::new(),
            indices: Vec::new(),
        }
    }

    /// Adds a list of the elements at `indices`, where `None` is a NULL element.
    pub fn list<P: Into<Option<usize>>>(
        &mut self,
        indices: impl IntoIterator<Item = P>,
    ) -> Result<()> {
        let indices = indices.into_iter();
        self.shape.check(indices.size_hint().0)?;
        let before = self.indices.len();
        self.indices.extend(indices.map(index_or_null));
        self.shape.push(Some(self.indices.len() - before))
    }

    pub fn null(&mut self) -> Result<()> {
        self.shape.push(None)
    }

    pub fn finish(self, values: &ArrayRef) -> Result<ArrayRef> {
        self.shape.finish(gather(values, self.indices)?)
    }
}

#[inline]
fn index_or_null(index: impl Into<Option<usize>>) -> u64 {
    index.into().map_or(NULL_INDEX, |at| at as u64)
}

/// The values at `indices`, with NULL for a [`NULL_INDEX`].
pub(super) fn gather(values: &ArrayRef, mut indices: Vec<u64>) -> Result<ArrayRef> {
    if values.is_empty() {
        return Ok(new_null_array(values.data_type(), indices.len()));
    }
    let mut nulls = None;
    if indices.contains(&NULL_INDEX) {
        let is_valid = BooleanBuffer::collect_bool(indices.len(), |at| indices[at] != NULL_INDEX);
        (!&is_valid).set_indices().for_each(|at| indices[at] = 0);
        nulls = Some(is_valid.into());
    }
    Ok(take(
        values,
        &UInt64Array::new(indices.into(), nulls),
        None,
    )?)
}

/// Like [`gather`], for indices that are yet to be collected.
pub(in crate::sql::functions) fn pick<P: Into<Option<usize>>>(
    values: &ArrayRef,
    indices: impl IntoIterator<Item = P>,
) -> Result<ArrayRef> {
    gather(values, indices.into_iter().map(index_or_null).collect())
}

/// Arrays of one type end to end, and the index at which each starts.
pub(in crate::sql::functions) fn chain<'a>(
    arrays: impl IntoIterator<Item = &'a ArrayRef>,
) -> Result<(ArrayRef, Vec<usize>)> {
    let arrays: Vec<&dyn Array> = arrays.into_iter().map(|array| array.as_ref()).collect();
    let starts = arrays.iter().scan(0, |next, array| {
        Some(std::mem::replace(next, *next + array.len()))
    });
    Ok((concat(&arrays)?, starts.collect()))
}
