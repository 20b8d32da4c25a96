//! What a source consists of, and how to read only some of it, or what it held before.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;

use super::FileStamp;
use super::hive::ConstantColumns;
use crate::error::Result;
use crate::scan::{DataFile, FileSet, FileTable};
use crate::storage::Location;
use crate::table::TableVersion;

#[derive(Clone)]
pub(crate) enum Contents {
    Table(Arc<TableVersion>),
    Files(Arc<Vec<FileStamp>>, Arc<dyn FileSource>),
}

/// Bytes that are to be read as a file of some source.
pub(crate) struct FilePart {
    /// The file's path as the query spells it, which gives its Hive columns and its compression.
    pub name: String,
    pub location: Location,
    pub bytes: u64,
    /// Where the wanted records start, in a file that [`is_appendable`](FileSource::is_appendable).
    pub start: u64,
}

/// Reads files with the columns and types of one source.
pub(crate) trait FileSource: Send + Sync {
    /// A table of only its files at these positions.
    fn of_files(&self, files: &[usize]) -> Arc<dyn TableProvider>;

    fn of_parts(&self, parts: Vec<FilePart>) -> Result<Arc<dyn TableProvider>>;

    /// Whether lines that are added to the file at this position can be read alone.
    fn is_appendable(&self, _file: usize) -> bool {
        false
    }
}

pub(super) struct ParquetSource {
    pub table: FileTable,
    pub constants: ConstantColumns,
}

impl FileSource for ParquetSource {
    fn of_files(&self, files: &[usize]) -> Arc<dyn TableProvider> {
        Arc::new(self.table.clone().of_files(files))
    }

    fn of_parts(&self, parts: Vec<FilePart>) -> Result<Arc<dyn TableProvider>> {
        let values = self.constants.values(&parts)?;
        let open = |(row, part): (usize, FilePart)| {
            let value = |column| ScalarValue::try_from_array(column, row);
            let constants = values.columns().iter().map(|it| value(it.as_ref()));
            let constants = constants.collect::<Result<_, _>>()?;
            Ok(Arc::new(DataFile::new(
                part.location,
                part.bytes,
                constants,
            )))
        };
        let files = FileSet {
            files: (parts.into_iter().enumerate().map(open)).collect::<Result<_>>()?,
            ..self.table.files().clone()
        };
        Ok(Arc::new(FileTable::new(Arc::new(files))))
    }
}
