//! A Parquet file's columns, and the Arrow types in which we decode them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use datafusion::parquet::arrow::parquet_to_arrow_schema;
use datafusion::parquet::basic::Type as PhysicalType;
use datafusion::parquet::errors::Result as ParquetResult;
use datafusion::parquet::file::metadata::FileMetaData;
use datafusion::parquet::schema::types::SchemaDescPtr;
use parking_lot::Mutex;

use super::logical_types::{Conversion, Converter, decodable};
use crate::delta::find_field;
use crate::prune::partition_point;
use crate::sql::map_leaf_types;

/// From this many columns, looking each one up by a search would cost more than a map.
const WIDE_COLUMNS: usize = 64;

/// The schema of the file that was opened last, which the next one most likely has too.
static LAST: Mutex<Weak<FileSchema>> = Mutex::new(Weak::new());

/// Views make scans and filters cheaper, but few nested functions take them.
fn with_views(column: DataType) -> DataType {
    match column {
        DataType::Utf8 => DataType::Utf8View,
        other => other,
    }
}

#[derive(Debug)]
pub(super) struct FileSchema {
    /// The file's own schema and the conversion of each leaf, from which all else follows.
    stored: (SchemaDescPtr, Vec<Conversion>),
    /// With the logical types that the decoders are given.
    pub decodable: SchemaDescPtr,
    pub decoded: SchemaRef,
    /// By column, that of each of its leaves. Empty if none needs any.
    pub conversions: Vec<Vec<Conversion>>,
    /// With the types that SQL sees.
    pub columns: Fields,
    /// Each column's position by its name, once it is needed for a wide file.
    positions: OnceLock<HashMap<String, usize>>,
}

impl FileSchema {
    pub fn of(file: &FileMetaData) -> ParquetResult<Arc<Self>> {
        let (schema, conversions) = (file.schema_descr_ptr(), Conversion::of_leaves(file));
        let last = LAST.lock().upgrade().filter(|last| {
            last.stored.0.root_schema() == schema.root_schema() && last.stored.1 == conversions
        });
        if let Some(last) = last {
            return Ok(last);
        }
        let own = Arc::new(Self::new((schema, conversions))?);
        *LAST.lock() = Arc::downgrade(&own);
        Ok(own)
    }

    fn new(stored: (SchemaDescPtr, Vec<Conversion>)) -> ParquetResult<Self> {
        let decodable = decodable(&stored.0)?;
        let mut leaves = decodable.columns().iter().zip(&stored.1);
        let (mut fields, mut columns, mut conversions) = (Vec::new(), Vec::new(), Vec::new());
        // An embedded Arrow schema would only make equal columns differ between files.
        for field in parquet_to_arrow_schema(&decodable, None)?.fields() {
            let mut own = Vec::new();
            let decoded = with_views(map_leaf_types(field.data_type(), &mut |plain| {
                let leaf = leaves.next();
                own.extend(leaf.map(|(_, conversion)| *conversion));
                match leaf.map(|(leaf, _)| leaf.physical_type()) {
                    // Nanoseconds end in 2262.
                    Some(PhysicalType::INT96) if !plain.is_null() => {
                        DataType::Timestamp(TimeUnit::Microsecond, None)
                    }
                    _ => plain.clone(),
                }
            }));
            if own.iter().all(|conversion| *conversion == Conversion::None) {
                own = Vec::new();
            }
            let mut each = own.iter();
            let converted = map_leaf_types(&decoded, &mut |leaf| {
                each.next().unwrap_or(&Conversion::None).data_type(leaf)
            });
            columns.push(Field::new(field.name(), with_views(converted), true));
            fields.push(field.as_ref().clone().with_data_type(decoded));
            conversions.push(own);
        }
        Ok(Self {
            stored,
            decodable,
            decoded: Arc::new(Schema::new(fields)),
            conversions,
            columns: columns.into(),
            positions: OnceLock::new(),
        })
    }

    /// Whether it has so many columns that a scan is likely to read a small share of them.
    pub fn is_wide(&self) -> bool {
        self.decodable.num_columns() >= WIDE_COLUMNS
    }

    /// The position of the column of that name.
    pub fn position(&self, name: &str) -> Option<usize> {
        let fields = self.decoded.fields();
        if fields.len() < WIDE_COLUMNS {
            return find_field(fields, name).map(|(index, _)| index);
        }
        let positions = self.positions.get_or_init(|| {
            // As in `find_field`, the first column of a name wins, and its exact spelling most of all.
            let names = || {
                fields
                    .iter()
                    .map(|field| field.name())
                    .zip(0..fields.len())
                    .rev()
            };
            let folded = names().map(|(name, index)| (name.to_lowercase(), index));
            let exact = names().map(|(name, index)| (name.clone(), index));
            folded.chain(exact).collect()
        });
        let found = positions.get(name);
        found
            .or_else(|| positions.get(&name.to_lowercase()))
            .copied()
    }

    /// The leaves of the column at `position`.
    pub fn leaves(&self, position: usize) -> Range<usize> {
        let schema = &self.decodable;
        let first = |root| {
            partition_point(schema.num_columns(), |it| {
                schema.get_column_root_idx(it) < root
            })
        };
        first(position)..first(position + 1)
    }

    /// What gives the decoded values of the column at `position` their meaning.
    /// A Delta table has a type for `VARIANT`, so there it is left as it is stored.
    pub fn converter(&self, position: usize, is_logged: bool) -> Converter {
        let own = self.conversions[position].iter();
        let own = own.map(|conversion| match conversion {
            Conversion::Variant if is_logged => Conversion::None,
            other => *other,
        });
        Converter(own.collect())
    }
}
