//! Rows that are ordered by their bucket, and stored compactly.
//!
//! Touching fresh memory is the main cost of partitioning, so numbers are kept as narrow offsets
//! from their least value, and text with few values as codes.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, NullBufferBuilder, PrimitiveArray, RecordBatch,
    UInt16Array, UInt32Array, make_array,
};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{
    ArrowNativeType, ArrowNativeTypeOp, ArrowPrimitiveType, DataType, SchemaRef, UInt8Type,
    UInt16Type, UInt32Type, UInt64Type,
};
use datafusion::error::Result;
use itertools::Itertools;

use crate::arrays::{bytes_of, native};
use crate::exec::operators::columns::{
    batch_of, bucket_order, bucket_starts, concatenated, copy_rows,
};
use crate::exec::operators::groups::GroupIndex;

const MOST_CODES: usize = 4096;
/// Fewer rows are stored as they are.
const LEAST_ROWS: usize = 512;

pub(super) struct Chunk {
    columns: Vec<Column>,
    /// The first row of each bucket, and then the number of rows.
    starts: Vec<u32>,
    pub bytes: usize,
}

enum Column {
    Plain(ArrayRef),
    Offsets { least: i128, offsets: ArrayRef },
    Codes { values: ArrayRef, codes: ArrayRef },
}

impl Chunk {
    /// `buckets` has one of `count` for each row of `batches`.
    pub fn new(batches: &[RecordBatch], buckets: &[u16], count: usize) -> Result<Self> {
        let starts = bucket_starts(buckets, count);
        let order = bucket_order(buckets, &starts);
        let columns = (0..batches[0].num_columns()).map(|at| {
            let parts = batches.iter().map(|batch| batch.column(at).clone());
            Column::new(&parts.collect_vec(), &order)
        });
        let columns: Vec<_> = columns.try_collect()?;
        let bytes = columns.iter().map(|column| match column {
            Column::Plain(array) | Column::Offsets { offsets: array, .. } => {
                bytes_of(std::slice::from_ref(array))
            }
            Column::Codes { values, codes } => bytes_of(&[values.clone(), codes.clone()]),
        });
        Ok(Self {
            bytes: bytes.sum::<usize>() + 4 * starts.len(),
            columns,
            starts,
        })
    }

    pub fn len(&self) -> usize {
        self.starts[self.starts.len() - 1] as usize
    }

    pub fn rows_of(&self, buckets: &Range<usize>) -> Range<usize> {
        self.starts[buckets.start] as usize..self.starts[buckets.end] as usize
    }

    pub fn read(&self, schema: &SchemaRef, rows: Range<usize>) -> Result<RecordBatch> {
        let part = |array: &ArrayRef| array.slice(rows.start, rows.len());
        let columns = self.columns.iter().zip(schema.fields());
        let columns = columns.map(|(column, field)| match column {
            Column::Plain(array) => Ok(part(array)),
            Column::Codes { values, codes } => Ok(take(values, &part(codes), None)?),
            Column::Offsets { least, offsets } => widen(&part(offsets), *least, field.data_type()),
        });
        batch_of(schema, columns.collect::<Result<_>>()?, rows.len())
    }
}

impl Column {
    fn new(parts: &[ArrayRef], order: &UInt32Array) -> Result<Self> {
        let data_type = parts[0].data_type();
        let compact = match data_type.primitive_width() {
            _ if order.len() < LEAST_ROWS || data_type.is_floating() => None,
            Some(4) => as_offsets::<i32>(parts, order)?,
            Some(8) => as_offsets::<i64>(parts, order)?,
            Some(16) => as_offsets::<i128>(parts, order)?,
            _ if data_type.is_string() => as_codes(parts, order)?,
            _ => None,
        };
        match compact {
            Some(column) => Ok(column),
            None => Ok(Self::Plain(copy_rows(&concatenated(parts)?, order)?)),
        }
    }
}

fn as_codes(parts: &[ArrayRef], order: &UInt32Array) -> Result<Option<Column>> {
    let (mut index, mut values) = (GroupIndex::default(), Vec::new());
    let mut codes = Vec::with_capacity(order.len());
    for part in parts {
        index.insert(std::slice::from_ref(part), part.len())?;
        if index.len() > MOST_CODES.min(order.len() / 8) {
            return Ok(None);
        }
        codes.extend(index.groups.iter().map(|group| *group as u16));
        if !index.new_rows.is_empty() {
            values.push(copy_rows(part, &index.new_rows.clone().into())?);
        }
    }
    Ok(Some(Column::Codes {
        values: concatenated(&values)?,
        codes: take(&UInt16Array::from(codes), order, None)?,
    }))
}

fn as_offsets<T>(parts: &[ArrayRef], order: &UInt32Array) -> Result<Option<Column>>
where
    T: ArrowNativeTypeOp + Ord + Into<i128>,
{
    let (mut least, mut most) = (T::MAX_TOTAL_ORDER, T::MIN_TOTAL_ORDER);
    for part in parts {
        for value in &native::<T>(part) {
            (least, most) = (least.min(*value), most.max(*value));
        }
    }
    let offsets = match most.into().abs_diff(least.into()) {
        ..0x100 => narrow::<T, UInt8Type>(parts, least),
        0x100..0x1_0000 => narrow::<T, UInt16Type>(parts, least),
        0x1_0000..0x1_0000_0000 if size_of::<T>() > 4 => narrow::<T, UInt32Type>(parts, least),
        range if range <= usize::MAX as u128 && size_of::<T>() > 8 => {
            narrow::<T, UInt64Type>(parts, least)
        }
        _ => return Ok(None),
    };
    Ok(Some(Column::Offsets {
        least: least.into(),
        offsets: take(&offsets, order, None)?,
    }))
}

fn narrow<T: ArrowNativeTypeOp, U: ArrowPrimitiveType>(parts: &[ArrayRef], least: T) -> ArrayRef {
    let rows = parts.iter().map(|part| part.len()).sum();
    let (mut offsets, mut nulls) = (Vec::with_capacity(rows), NullBufferBuilder::new(rows));
    for part in parts {
        let offset = |value: &T| U::Native::usize_as(value.sub_wrapping(least).as_usize());
        offsets.extend(native::<T>(part).iter().map(offset));
        match part.nulls() {
            Some(known) => nulls.append_buffer(known),
            None => nulls.append_n_non_nulls(part.len()),
        }
    }
    Arc::new(PrimitiveArray::<U>::new(offsets.into(), nulls.finish()))
}

fn widen(offsets: &ArrayRef, least: i128, to: &DataType) -> Result<ArrayRef> {
    fn add<T: ArrowNativeTypeOp>(offsets: &ArrayRef, least: T) -> Buffer {
        macro_rules! from {
            ($narrow:ty) => {{
                let offsets = offsets.as_primitive::<$narrow>().values().iter();
                let values = offsets.map(|it| least.add_wrapping(T::usize_as(*it as usize)));
                Buffer::from_vec(values.collect_vec())
            }};
        }
        match offsets.data_type() {
            DataType::UInt8 => from!(UInt8Type),
            DataType::UInt16 => from!(UInt16Type),
            DataType::UInt32 => from!(UInt32Type),
            _ => from!(UInt64Type),
        }
    }
    let values = match to.primitive_width() {
        Some(4) => add(offsets, least as i32),
        Some(8) => add(offsets, least as i64),
        _ => add(offsets, least),
    };
    let nulls = offsets.nulls().cloned();
    let data = ArrayData::builder(to.clone()).len(offsets.len());
    Ok(make_array(data.add_buffer(values).nulls(nulls).build()?))
}
