//! Parquet files and Delta tables outside the lake, as tables to read.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::type_coercion::binary::binary_numeric_coercion;

use crate::delta::find_field;
use crate::error::{Error, Result, Warning};
use crate::scan::{DataFile, FileSet, load_footers};
use crate::storage::{Location, Meter};
use crate::table::TableVersion;

/// One file of a source.
#[derive(Debug)]
pub(crate) struct ParquetFile {
    pub location: Location,
    pub size: u64,
    /// The value of each column that is the same in all its rows, such as a Hive partition.
    pub constants: Vec<ScalarValue>,
}

/// Which columns a set of files has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ParquetColumns {
    /// Those of the first file, which all others must have too, as in DuckDB.
    OfFirst,
    /// Those of any file. All must have the columns that the first shares with the oldest, which is at this position.
    Growing(usize),
    /// Those of any file.
    ByName,
}

/// The latest version of the Delta table at `location`, if there is one.
pub(crate) async fn delta_table(
    location: &Location,
    meter: &Arc<Meter>,
) -> Result<Option<Arc<TableVersion>>> {
    Ok(TableVersion::load(location, meter).await?.map(Arc::new))
}

/// `files` as one table, with the columns `constants` after their own.
///
/// Unlike in DuckDB, a column takes the widest of its types, so that a later file's values are not
/// rounded to fit the first.
pub(crate) async fn parquet_files(
    files: Vec<ParquetFile>,
    constants: Vec<Field>,
    wanted: ParquetColumns,
    meter: &Arc<Meter>,
) -> Result<FileSet> {
    let open = |file: ParquetFile| {
        let location = file.location.metered(meter);
        Arc::new(DataFile::new(location, file.size, file.constants))
    };
    let files: Vec<_> = files.into_iter().map(open).collect();
    let mut columns = Fields::empty();
    let footers = load_footers(&files).await?;
    let is_required = |name: &str| match wanted {
        ParquetColumns::OfFirst => true,
        ParquetColumns::Growing(oldest) => [0, oldest]
            .iter()
            .all(|&at| footers[at].position(name).is_some()),
        ParquetColumns::ByName => false,
    };
    for (position, (file, footer)) in files.iter().zip(&footers).enumerate() {
        let own = footer.columns();
        if own == columns {
            continue;
        }
        let mut merged = Vec::new();
        for column in &columns {
            merged.push(match find_field(&own, column.name()) {
                Some((_, other)) => wider_field(column, other),
                None if !is_required(column.name()) => column.as_ref().clone(),
                None => {
                    return Err(Error::file(&file.location, format!(
                        "lacks the column \"{}\", which {} has; to read it as NULL, use read_parquet(..., union_by_name = true)",
                        column.name(), files[0].location,
                    )));
                }
            });
        }
        for added in own
            .iter()
            .filter(|field| find_field(&columns, field.name()).is_none())
        {
            if wanted != ParquetColumns::OfFirst || position == 0 {
                merged.push(added.as_ref().clone());
            } else {
                meter.warn(Warning::SourceColumnIgnored {
                    column: added.name().clone(),
                    path: files[0].location.to_string(),
                });
            }
        }
        columns = merged.into();
    }
    let constants = Fields::from(constants);
    // A folder's value stands in for a column of the same name.
    let own = columns
        .iter()
        .map(|field| find_field(&constants, field.name()).map_or(field, |(_, constant)| constant));
    let added = constants
        .iter()
        .filter(|field| find_field(&columns, field.name()).is_none());
    let schema = Arc::new(Schema::new(own.chain(added).cloned().collect::<Fields>()));
    let constants = constants.iter().map(|field| field.name().clone()).collect();
    Ok(FileSet {
        schema,
        logged_schema: None,
        constants,
        files,
        indexes: None,
        meter: meter.clone(),
    })
}

fn wider_field(a: &Field, b: &Field) -> Field {
    Field::new(a.name(), wider(a.data_type(), b.data_type()), true)
}

/// A type for values of both. Reading still refuses any value that it would change.
fn wider(a: &DataType, b: &DataType) -> DataType {
    use DataType::*;
    match (a, b) {
        (Null, other) | (Date32, other @ Timestamp(..)) => other.clone(),
        (Timestamp(_, zone), Timestamp(TimeUnit::Nanosecond, _)) => {
            Timestamp(TimeUnit::Nanosecond, zone.clone())
        }
        (List(a), List(b)) => List(Arc::new(wider_field(a, b))),
        (Struct(a), Struct(b)) => {
            let shared = a.iter().map(|field| {
                let other = find_field(b, field.name()).map_or(field, |(_, other)| other);
                wider_field(field, other)
            });
            let added = b.iter().filter(|it| find_field(a, it.name()).is_none());
            let added = added.map(|field| field.as_ref().clone().with_nullable(true));
            Struct(shared.chain(added).collect())
        }
        _ if a == b => a.clone(),
        _ if a.is_numeric() && b.is_numeric() && (a.is_floating() || b.is_floating()) => Float64,
        // JSON beside text is text.
        (LargeUtf8, text) if text.is_string() => text.clone(),
        (_, Utf8View) if !a.is_nested() => Utf8View,
        _ => binary_numeric_coercion(a, b).unwrap_or_else(|| a.clone()),
    }
}
