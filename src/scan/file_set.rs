//! The data files of a table or source, with their file-level min/max statistics.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::Array;
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{Field, SchemaRef};
use datafusion::common::ScalarValue;

use super::key_index::KeyIndexes;
use super::read::RowGroupScan;
use super::{DataFile, Footer, load_footers};
use crate::delta::stats;
use crate::error::Result;
use crate::prune::{MinMaxStats, Nulls, Pruner, Zones};
use crate::storage::Meter;

/// Files that are read as one table.
#[derive(Debug, Clone)]
pub(crate) struct FileSet {
    /// The columns of a scan. Each file's own are matched by name and cast; those it lacks are NULL.
    pub schema: SchemaRef,
    pub files: Vec<Arc<DataFile>>,
    /// The key indexes of their table, if look-ups may use them.
    pub indexes: Option<Arc<KeyIndexes>>,
    /// The schema to which the log's statistics refer, if the files come from a log.
    pub(crate) logged_schema: Option<SchemaRef>,
    /// Partition columns and the like, whose one value in each file is not stored in its rows.
    pub(crate) constants: Vec<String>,
    pub(crate) meter: Arc<Meter>,
}

impl FileSet {
    /// The same files, read as `schema`, with or without their key indexes.
    pub fn read_as(&self, schema: SchemaRef, use_key_indexes: bool) -> Self {
        Self {
            schema,
            indexes: self.indexes.clone().filter(|_| use_key_indexes),
            ..self.clone()
        }
    }

    /// Counts the files among those that the run could have read.
    pub fn count_as_stored(&self) {
        self.files
            .iter()
            .for_each(|file| self.meter.saw_file(&file.location));
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }

    pub async fn live_rows(&self) -> Result<u64> {
        let mut rows = 0;
        for file in &self.files {
            rows += file.live_rows().await?;
        }
        Ok(rows)
    }

    /// The files as zones, with the bounds that `pruner` can use.
    pub fn zones(&self, pruner: &Pruner) -> Zones {
        pruner.zones(self.files.len(), |name| {
            self.bounds(self.schema.field_with_name(name).ok()?)
        })
    }

    /// A column's bounds in each file, as far as they are known without opening it.
    pub fn bounds(&self, field: &Field) -> Option<MinMaxStats> {
        self.bounds_in(&self.files, field)
    }

    /// The same for some of the files.
    pub(super) fn bounds_in(&self, files: &[Arc<DataFile>], field: &Field) -> Option<MinMaxStats> {
        if let Some(position) = self.constant(field.name()) {
            return constant_bounds(files.iter().map(|file| &file.constants[position]));
        }
        let logged = self
            .logged_schema
            .as_ref()?
            .field_with_name(field.name())
            .ok()?;
        let files: Vec<_> = files.iter().map(|file| &file.stats).collect();
        (logged.data_type() == field.data_type()).then(|| stats::bounds(&files, field).ok())?
    }

    /// A column's bounds in some row groups of the file at `file`, whose footer this is.
    pub(super) fn row_group_bounds(
        &self,
        file: usize,
        footer: &Footer,
        groups: Range<usize>,
        column: &str,
    ) -> Option<MinMaxStats> {
        match self.constant(column) {
            Some(position) => {
                let value = &self.files[file].constants[position];
                constant_bounds(std::iter::repeat_n(value, groups.len()))
            }
            None => footer.bounds_in(self.schema.field_with_name(column).ok()?, groups),
        }
    }

    /// The row groups of the file at `file`, whose footer this is, that `pruner` keeps.
    pub(super) fn row_groups(
        &self,
        file: usize,
        footer: &Footer,
        pruner: &Pruner,
    ) -> Result<Vec<RowGroupScan>> {
        let groups = 0..footer.row_groups();
        let bounds = |name: &str| self.row_group_bounds(file, footer, groups.clone(), name);
        let keep = pruner.keep(&pruner.zones(groups.len(), bounds))?;
        let scans = groups
            .filter(|group| keep[*group])
            .map(|group| RowGroupScan {
                file,
                group,
                rows: footer.rows_of(group),
            });
        Ok(scans.filter(|scan| !scan.rows.is_empty()).collect())
    }

    /// A column's bounds in each file, from their footers.
    pub(super) async fn footer_bounds(&self, field: &Field) -> Result<Option<MinMaxStats>> {
        let footers = load_footers(&self.files).await?;
        let each = footers
            .iter()
            .map(|footer| footer.file_bounds(field))
            .collect::<Result<Option<Vec<_>>>>()?;
        let Some(each) = each.filter(|each| !each.is_empty()) else {
            return Ok(None);
        };
        let all = |side: fn(&MinMaxStats) -> &dyn Array| {
            concat(&each.iter().map(side).collect::<Vec<_>>())
        };
        let nulls = each.iter().map(|bounds| bounds.nulls[0]).collect();
        Ok(Some(MinMaxStats {
            min: all(|bounds| &bounds.min)?,
            max: all(|bounds| &bounds.max)?,
            nulls,
        }))
    }

    /// An upper bound on a column in one file, if its footer has been read. NULL if it has no value.
    pub fn upper_bound(&self, file: usize, column: &str) -> Option<ScalarValue> {
        let (file, field) = (&self.files[file], self.schema.field_with_name(column).ok()?);
        if let Some(position) = self.constant(column) {
            return Some(file.constants[position].clone());
        }
        let bounds = file.known_footer()?.file_bounds(field).ok()??;
        let bound = ScalarValue::try_from_array(&bounds.max, 0).ok()?;
        (!bound.is_null() || bounds.nulls[0] == Nulls::All).then_some(bound)
    }

    /// Whether two files have the same constants, and footers that have been read and are the same.
    pub fn have_equal_footers(&self, a: usize, b: usize) -> bool {
        let (a, b) = (&self.files[a], &self.files[b]);
        let footers = a.known_footer().zip(b.known_footer());
        (a.size, &a.constants) == (b.size, &b.constants)
            && footers.is_some_and(|(a, b)| a.parquet() == b.parquet())
    }

    /// The position of a column among each file's constants.
    pub(super) fn constant(&self, name: &str) -> Option<usize> {
        self.constants.iter().position(|constant| constant == name)
    }
}

/// The bounds of zones that each hold one value.
pub(super) fn constant_bounds<'a>(
    values: impl Iterator<Item = &'a ScalarValue> + Clone,
) -> Option<MinMaxStats> {
    let nulls = values
        .clone()
        .map(|value| {
            if value.is_null() {
                Nulls::All
            } else {
                Nulls::None
            }
        })
        .collect();
    let values = ScalarValue::iter_to_array(values.cloned()).ok()?;
    Some(MinMaxStats {
        min: values.clone(),
        max: values,
        nulls,
    })
}
