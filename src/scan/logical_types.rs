//! Parquet's logical types that Arrow's decoder would lose or misread.
//!
//! Such a leaf column is decoded in a form that keeps all of its bits, and converted afterwards.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, IntervalMonthDayNanoArray, StringViewArray,
};
use datafusion::arrow::compute::kernels::cmp::lt;
use datafusion::arrow::compute::{cast, nullif};
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Float32Type, Float64Type, IntervalMonthDayNano,
    IntervalUnit, TimeUnit, TimestampMicrosecondType,
};
use datafusion::parquet::arrow::ARROW_SCHEMA_META_KEY;
use datafusion::parquet::basic::{
    ConvertedType, LogicalType, TimeUnit as ParquetUnit, Type as PhysicalType,
};
use datafusion::parquet::errors::Result as ParquetResult;
use datafusion::parquet::file::metadata::{FileMetaData, ParquetMetaData};
use datafusion::parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type, TypePtr};

use super::calendar::{FIRST_UNMOVED_DAY, Legacy, Zone, rebase_day, rebase_micros};
use crate::error::{Error, Result};
use crate::sql::{self, JSON};

/// What is done to a leaf column once it is decoded.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Conversion {
    None,
    Json,
    /// To text, since Arrow and Delta have no such type.
    Uuid,
    /// To text with the offset `+00`, for the same reason.
    TimeInUtc,
    Interval,
    /// From a width or unit that SQL's functions do not take.
    Cast,
    LegacyDate,
    LegacyTimestamp(Option<Zone>),
    Variant,
    /// A logical type that is newer than the decoder.
    Unknown,
}

impl Conversion {
    /// The conversion for each leaf of the file, in order.
    pub fn of_leaves(file: &FileMetaData) -> Vec<Self> {
        fn walk(node: &Type, legacy: Legacy, in_variant: bool, found: &mut Vec<Conversion>) {
            let logical = node.get_basic_info().logical_type_ref();
            let in_variant = in_variant || matches!(logical, Some(LogicalType::Variant(_)));
            match node {
                Type::GroupType { fields, .. } => {
                    for field in fields {
                        walk(field, legacy, in_variant, found);
                    }
                }
                _ if in_variant => found.push(Conversion::Variant),
                leaf => found.push(Conversion::of(leaf, legacy)),
            }
        }
        let mut found = Vec::new();
        walk(file.schema(), Legacy::of(file), false, &mut found);
        // Arrow has no time with a zone, yet pyarrow long marked each of its times as UTC.
        let mut pairs = file.key_value_metadata().into_iter().flatten();
        if pairs.any(|pair| pair.key == ARROW_SCHEMA_META_KEY) {
            let times = found.iter_mut().filter(|it| **it == Self::TimeInUtc);
            times.for_each(|it| *it = Self::None);
        }
        found
    }

    fn of(leaf: &Type, legacy: Legacy) -> Self {
        use ConvertedType::{DATE, INTERVAL, TIMESTAMP_MICROS, TIMESTAMP_MILLIS};
        let info = leaf.get_basic_info();
        let rebased = Self::LegacyTimestamp(legacy.zone);
        match (info.logical_type_ref(), info.converted_type()) {
            (Some(LogicalType::Unknown), _) => Self::None,
            (Some(LogicalType::_Unknown { .. }), _) => Self::Unknown,
            _ if leaf.get_physical_type() == PhysicalType::INT96 && legacy.int96 => rebased,
            (Some(LogicalType::Uuid), _) => Self::Uuid,
            (Some(LogicalType::Json), _) | (None, ConvertedType::JSON) => Self::Json,
            (None, INTERVAL) => Self::Interval,
            (Some(LogicalType::Time(time)), _) if time.is_adjusted_to_u_t_c => Self::TimeInUtc,
            (Some(LogicalType::Date), _) | (None, DATE) if legacy.datetime => Self::LegacyDate,
            (Some(LogicalType::Timestamp(time)), _)
                if legacy.datetime && time.is_adjusted_to_u_t_c =>
            {
                rebased
            }
            (None, TIMESTAMP_MILLIS | TIMESTAMP_MICROS) if legacy.datetime => rebased,
            (Some(LogicalType::Float16), _) | (_, TIMESTAMP_MILLIS) => Self::Cast,
            (Some(LogicalType::Timestamp(time)), _) if time.unit == ParquetUnit::MILLIS => {
                Self::Cast
            }
            (_, ConvertedType::DECIMAL) if is_padded_decimal(leaf) => Self::Cast,
            _ => Self::None,
        }
    }

    /// The type that SQL sees for a leaf that is `decoded` in this one.
    pub fn data_type(self, decoded: &DataType) -> DataType {
        match (self, decoded) {
            (Self::Json, _) => JSON,
            (Self::Uuid | Self::TimeInUtc, _) => DataType::Utf8,
            (Self::Interval, _) => DataType::Interval(IntervalUnit::MonthDayNano),
            (Self::Cast, DataType::Decimal256(digits, scale)) => {
                DataType::Decimal128(*digits, *scale)
            }
            (Self::Cast, DataType::Float16) => DataType::Float32,
            (Self::Cast | Self::LegacyTimestamp(_), DataType::Timestamp(_, zone)) => {
                DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
            }
            _ => decoded.clone(),
        }
    }

    /// Whether decoded values need no more than a cast.
    fn keeps_values(self) -> bool {
        matches!(self, Self::None | Self::Json)
    }

    fn apply(self, column: &str, values: &ArrayRef) -> Result<ArrayRef> {
        let refuse = |cause: &str| Error::Column {
            column: column.into(),
            cause: cause.into(),
        };
        let cast_values = || sql::convert(values, &self.data_type(values.data_type()));
        Ok(match self {
            Self::None | Self::Json => values.clone(),
            Self::Cast => cast_values()?,
            Self::Uuid => {
                let text =
                    |bytes: Option<&[u8]>| Some(uuid::Uuid::from_slice(bytes?).ok()?.to_string());
                let texts = values.as_fixed_size_binary().iter().map(text);
                Arc::new(texts.collect::<StringViewArray>())
            }
            Self::TimeInUtc => {
                let times = sql::to_text(values, &DataType::Utf8View)?;
                let texts = times
                    .as_string_view()
                    .iter()
                    .map(|time| Some(format!("{}+00", time?)));
                Arc::new(texts.collect::<StringViewArray>())
            }
            Self::Interval => {
                let too_long =
                    || refuse("holds an interval of more than 2,147,483,647 months or days");
                let read = |bytes| interval(bytes).ok_or_else(too_long);
                let intervals = values.as_fixed_size_binary().iter();
                let intervals = intervals.map(|bytes| bytes.map(read).transpose());
                Arc::new(intervals.collect::<Result<IntervalMonthDayNanoArray>>()?)
            }
            Self::LegacyDate => {
                let days = values.as_primitive::<Date32Type>();
                // Rebasing moves a day towards 1970, or by ten days at most.
                Arc::new(days.unary::<_, Date32Type>(|day| rebase_day(day.into()) as i32))
            }
            Self::LegacyTimestamp(zone) => {
                let times = cast_values()?;
                let unknown = || {
                    refuse(
                        "holds a time before 1900 in Spark's legacy calendar, whose time zone or year is out of range; write the file again in Spark's CORRECTED rebase mode",
                    )
                };
                let rebased = (times.as_primitive::<TimestampMicrosecondType>())
                    .try_unary::<_, TimestampMicrosecondType, _>(|time| {
                    rebase_micros(time, zone).ok_or_else(unknown)
                })?;
                Arc::new(rebased.with_data_type(times.data_type().clone()))
            }
            Self::Variant => {
                return Err(refuse(
                    "has the Parquet type VARIANT, which is not supported; leave it out of the query, or write it as JSON",
                ));
            }
            Self::Unknown => {
                return Err(refuse(
                    "has a Parquet logical type that this version of accrete does not know; leave it out of the query",
                ));
            }
        })
    }

    /// Of the minimums or maximums of decoded values, those that hold for the converted values too.
    pub fn bounds(self, decoded: ArrayRef) -> Option<ArrayRef> {
        match self {
            Self::None | Self::Json | Self::Cast => Some(decoded),
            Self::LegacyDate | Self::LegacyTimestamp(_) => {
                let first = Int64Array::new_scalar(FIRST_UNMOVED_DAY);
                let days = sql::convert(&decoded, &DataType::Date32).ok()?;
                let moved = lt(&cast(&days, &DataType::Int64).ok()?, &first).ok()?;
                nullif(&decoded, &moved).ok()
            }
            _ => None,
        }
    }
}

/// Whether the decimal has more bytes than its 38 digits or fewer need.
fn is_padded_decimal(leaf: &Type) -> bool {
    matches!(
        leaf,
        Type::PrimitiveType {
            type_length: 17..,
            precision: ..=38,
            ..
        }
    )
}

/// The conversions of one column's leaves.
pub(super) struct Converter(pub Vec<Conversion>);

impl Converter {
    pub fn apply(&self, column: &str, decoded: &ArrayRef) -> Result<ArrayRef> {
        let mut has_floats = false;
        sql::map_leaf_types(decoded.data_type(), &mut |leaf| {
            has_floats |= leaf.is_floating();
            leaf.clone()
        });
        if !has_floats && self.0.iter().all(|conversion| conversion.keeps_values()) {
            return Ok(decoded.clone());
        }
        let mut conversions = self.0.iter();
        sql::map_leaves(decoded, &mut |leaf| {
            let conversion = conversions.next().unwrap_or(&Conversion::None);
            conversion.apply(column, leaf).map(with_one_nan)
        })
    }
}

/// Arrow compares NaNs by their bits, and puts the negative one that `0.0 / 0.0` gives below every number.
fn with_one_nan(values: ArrayRef) -> ArrayRef {
    fn replace<T: ArrowPrimitiveType>(
        values: &ArrayRef,
        is_nan: impl Fn(T::Native) -> bool,
        nan: T::Native,
    ) -> Option<ArrayRef> {
        let floats = values.as_primitive_opt::<T>()?;
        // A count has no early exit, and so is vectorized.
        let count = floats.values().iter().filter(|it| is_nan(**it)).count();
        let one = |value| if is_nan(value) { nan } else { value };
        (count > 0).then(|| Arc::new(floats.unary::<_, T>(one)) as ArrayRef)
    }
    replace::<Float64Type>(&values, f64::is_nan, f64::NAN)
        .or_else(|| replace::<Float32Type>(&values, f32::is_nan, f32::NAN))
        .unwrap_or(values)
}

/// Months, days and milliseconds, each as an unsigned little-endian number.
fn interval(bytes: &[u8]) -> Option<IntervalMonthDayNano> {
    let (&[months, days, millis], _) = bytes.as_chunks::<4>() else {
        return None;
    };
    Some(IntervalMonthDayNano::new(
        u32::from_le_bytes(months).try_into().ok()?,
        u32::from_le_bytes(days).try_into().ok()?,
        i64::from(u32::from_le_bytes(millis)) * 1_000_000,
    ))
}

/// The schema for the decoders, which gives text for `ENUM`, checks that `JSON` is UTF-8, and
/// leaves `INTERVAL` and unknown types as their bytes.
pub(super) fn decodable(schema: &SchemaDescPtr) -> ParquetResult<SchemaDescPtr> {
    let mut leaves = schema.columns().iter();
    if leaves.all(|leaf| decoded_as(leaf.self_type()).is_none()) {
        return Ok(schema.clone());
    }
    let root = annotated(&schema.root_schema_ptr(), &mut decoded_as)?;
    Ok(Arc::new(SchemaDescriptor::new(root)))
}

/// `metadata` with the [`decodable`] schema.
pub(super) fn for_decoder(metadata: &Arc<ParquetMetaData>) -> ParquetResult<Arc<ParquetMetaData>> {
    let file = metadata.file_metadata();
    let schema = decodable(&file.schema_descr_ptr())?;
    if Arc::ptr_eq(&schema, &file.schema_descr_ptr()) {
        return Ok(metadata.clone());
    }
    let file = FileMetaData::new(
        file.version(),
        file.num_rows(),
        file.created_by().map(str::to_owned),
        None,
        schema,
        file.column_orders().cloned(),
    );
    let changed = ParquetMetaData::new(file, metadata.row_groups().to_vec())
        .into_builder()
        .set_column_index(metadata.column_index().cloned())
        .set_offset_index(metadata.offset_index().cloned());
    Ok(Arc::new(changed.build()))
}

fn decoded_as(leaf: &Type) -> Option<ConvertedType> {
    let info = leaf.get_basic_info();
    match (info.logical_type_ref(), info.converted_type()) {
        (Some(LogicalType::Enum | LogicalType::Json), _)
        | (None, ConvertedType::ENUM | ConvertedType::JSON) => Some(ConvertedType::UTF8),
        (Some(LogicalType::_Unknown { .. }), _) | (None, ConvertedType::INTERVAL) => {
            Some(ConvertedType::NONE)
        }
        _ => None,
    }
}

/// The schema below `node`, with each leaf's annotation replaced by the one that `annotation` gives, if any.
pub(crate) fn annotated(
    node: &TypePtr,
    annotation: &mut dyn FnMut(&Type) -> Option<ConvertedType>,
) -> ParquetResult<TypePtr> {
    Ok(Arc::new(match node.as_ref() {
        Type::GroupType { basic_info, fields } => Type::GroupType {
            basic_info: basic_info.clone(),
            fields: (fields.iter().map(|field| annotated(field, annotation)))
                .collect::<ParquetResult<_>>()?,
        },
        Type::PrimitiveType {
            basic_info,
            physical_type,
            type_length,
            ..
        } => {
            let Some(converted) = annotation(node) else {
                return Ok(node.clone());
            };
            Type::primitive_type_builder(basic_info.name(), *physical_type)
                .with_repetition(basic_info.repetition())
                .with_length(*type_length)
                .with_converted_type(converted)
                .with_logical_type((converted == ConvertedType::JSON).then_some(LogicalType::Json))
                .build()?
        }
    }))
}
