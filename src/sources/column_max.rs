//! The maximum of a column in each source file, found with no extra I/O.
//!
//! A Parquet file has it in its footer. A text file is read whole by each run, so its scan records it.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::min_max::MaxAccumulator;
use datafusion::logical_expr::{Accumulator, Expr};
use parking_lot::Mutex;

use super::scan::TextTable;
use crate::error::Result;
use crate::scan::FileTable;
use crate::storage::Location;

/// What a scan knows of its files, each of which is named by its position.
#[async_trait]
pub(crate) trait ScannedFiles: Send + Sync {
    fn locations(&self) -> Vec<&Location>;

    /// Makes later scans record the maximum of `column`, if the format has no statistics.
    fn watch(&self, _column: &str) {}

    /// No value of `column` in `file` is greater. NULL if it has none, and `None` if that is not known.
    fn greatest(&self, file: usize, column: &str) -> Option<ScalarValue>;

    /// The files that may have rows which pass all `filters`.
    async fn passing(&self, state: &dyn Session, filters: &[Expr]) -> Result<Vec<usize>>;

    /// Whether two files are known to be copies of each other, as far as their metadata tells.
    fn are_copies(&self, _a: usize, _b: usize) -> bool {
        false
    }
}

/// `None` if `table` is not one of files.
pub(crate) fn scanned_files(table: &Arc<dyn TableProvider>) -> Option<&dyn ScannedFiles> {
    if let Some(parquet) = table.downcast_ref::<FileTable>() {
        return Some(parquet);
    }
    Some(table.downcast_ref::<TextTable>()?)
}

#[async_trait]
impl ScannedFiles for FileTable {
    fn locations(&self) -> Vec<&Location> {
        self.files().files.iter().map(|it| &it.location).collect()
    }

    fn greatest(&self, file: usize, column: &str) -> Option<ScalarValue> {
        self.files().upper_bound(file, column)
    }

    async fn passing(&self, state: &dyn Session, filters: &[Expr]) -> Result<Vec<usize>> {
        self.files_passing(state, filters).await
    }

    fn are_copies(&self, a: usize, b: usize) -> bool {
        self.files().have_equal_footers(a, b)
    }
}

/// The columns of one text file that are watched, each with its greatest value once a scan has read them all.
#[derive(Default)]
pub(super) struct ColumnMaxima(Mutex<HashMap<String, Option<ScalarValue>>>);

/// The maxima so far in one scan of a file.
pub(super) struct RunningMax<'a> {
    watched: &'a ColumnMaxima,
    columns: Vec<(String, Option<MaxAccumulator>)>,
}

impl ColumnMaxima {
    pub fn add(&self, column: &str) {
        self.0.lock().entry(column.to_owned()).or_default();
    }

    pub fn greatest(&self, column: &str) -> Option<ScalarValue> {
        self.0.lock().get(column)?.clone()
    }

    pub fn running_max(&self) -> RunningMax<'_> {
        let columns = self.0.lock().keys().map(|it| (it.clone(), None)).collect();
        RunningMax {
            watched: self,
            columns,
        }
    }
}

impl RunningMax<'_> {
    pub fn update(&mut self, batch: &RecordBatch) {
        // A column whose type has no order stays unknown.
        self.columns.retain_mut(|(name, greatest)| {
            let Some(values) = batch.column_by_name(name) else {
                return false;
            };
            if greatest.is_none() {
                *greatest = MaxAccumulator::try_new(values.data_type()).ok();
            }
            let values = std::slice::from_ref(values);
            (greatest.as_mut()).is_some_and(|it| it.update_batch(values).is_ok())
        });
    }

    /// Says that every row has been seen.
    pub fn finish(self) {
        let known = (self.columns.into_iter())
            .filter_map(|(name, greatest)| Some((name, Some(greatest?.evaluate().ok()?))));
        self.watched.0.lock().extend(known);
    }
}
