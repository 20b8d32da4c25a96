//! Maps column types to those of an exported Parquet file, which allows some that Delta does not.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, FixedSizeBinaryArray, RecordBatch};
use datafusion::arrow::datatypes::{
    DataType, Fields, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, Schema,
    SchemaRef, TimeUnit,
};
use datafusion::parquet::arrow::ArrowSchemaConverter;
use datafusion::parquet::basic::ConvertedType;
use datafusion::parquet::schema::types::SchemaDescriptor;

use crate::delta::show_value;
use crate::error::{Error, Result};
use crate::scan::annotated;
use crate::sql::{self, JSON};

const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
/// Months, days and milliseconds, which Arrow's writer cannot make of an interval.
const INTERVAL_BYTES: i32 = 12;

/// The type in which a leaf is written. Parquet would hold the others as bare integers.
pub(super) fn written_type(leaf: &DataType) -> DataType {
    match leaf {
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
        }
        DataType::Time32(TimeUnit::Second) => DataType::Time64(TimeUnit::Microsecond),
        DataType::Date64 => DataType::Date32,
        DataType::Duration(_) | DataType::Interval(_) => INTERVAL,
        other => other.clone(),
    }
}

/// The columns as Arrow's writer gets them, and the file's schema.
pub(super) fn schemas(columns: &Schema) -> Result<(SchemaRef, SchemaDescriptor)> {
    let mut annotations = Vec::new();
    let fields = columns.fields().iter().map(|field| {
        let data_type = sql::map_leaf_types(field.data_type(), &mut |leaf| {
            let (annotation, data_type) = match leaf {
                found if *found == JSON => (Some(ConvertedType::JSON), JSON),
                found if *found == INTERVAL => (
                    Some(ConvertedType::INTERVAL),
                    DataType::FixedSizeBinary(INTERVAL_BYTES),
                ),
                other => (None, other.clone()),
            };
            annotations.push(annotation);
            data_type
        });
        field.as_ref().clone().with_data_type(data_type)
    });
    let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
    let plain = ArrowSchemaConverter::new().convert(&schema)?;
    let mut annotations = annotations.into_iter();
    let root = annotated(&plain.root_schema_ptr(), &mut |_| {
        annotations.next().flatten()
    })?;
    Ok((schema, SchemaDescriptor::new(root)))
}

/// `rows` in the first of the [`schemas`].
pub(super) fn encoded(rows: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = rows.columns().iter().zip(schema.fields());
    let columns = columns.map(
        |(values, field)| match values.data_type() == field.data_type() {
            true => Ok(values.clone()),
            false => sql::map_leaves(values, &mut |leaf| intervals(field.name(), leaf)),
        },
    );
    Ok(RecordBatch::try_new(
        schema.clone(),
        columns.collect::<Result<_>>()?,
    )?)
}

fn intervals(column: &str, leaf: &ArrayRef) -> Result<ArrayRef> {
    let Some(values) = leaf.as_primitive_opt::<IntervalMonthDayNanoType>() else {
        return Ok(leaf.clone());
    };
    let refuse = |row| Error::Column {
        column: column.into(),
        cause: format!(
            "holds the interval {}, but Parquet's cannot be negative, finer than a millisecond, or have over 1,193 hours; select cast({column} as varchar)",
            show_value(values, row),
            column = crate::sql::spell(column),
        ),
    };
    let bytes = (0..values.len()).map(|row| match values.is_valid(row) {
        true => interval_bytes(values.value(row))
            .map(Some)
            .ok_or_else(|| refuse(row)),
        false => Ok(None),
    });
    let bytes = bytes.collect::<Result<Vec<_>>>()?.into_iter();
    Ok(Arc::new(
        FixedSizeBinaryArray::try_from_sparse_iter_with_size(bytes, INTERVAL_BYTES)?,
    ))
}

fn interval_bytes(value: IntervalMonthDayNano) -> Option<Vec<u8>> {
    let millis = (value.nanoseconds % 1_000_000 == 0).then_some(value.nanoseconds / 1_000_000)?;
    let parts: [u32; 3] = [
        value.months.try_into().ok()?,
        value.days.try_into().ok()?,
        millis.try_into().ok()?,
    ];
    Some(parts.map(u32::to_le_bytes).concat())
}
