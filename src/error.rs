//! The engine's error type.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use datafusion::parquet::errors::ParquetError;

use itertools::Itertools;

use crate::figures::Figures;

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model or query failed. A failed model leaves its table as it was, but for [`Error::Batches`].
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting that cannot work.
    #[error("{0}")]
    Config(String),
    /// A file that is missing, damaged or ambiguous.
    #[error("{path}: {cause}")]
    File {
        /// The file, as users know it.
        path: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A column whose type or value cannot be stored unchanged.
    #[error("column \"{column}\" {cause}")]
    Column {
        /// The column, with the path to the field if it is nested.
        column: String,
        /// What cannot be stored, and the way out.
        cause: String,
    },
    /// The model's columns differ from the table's in a way that its settings forbid.
    #[error("{0}")]
    SchemaChange(String),
    /// Rows that the strategy could only write by losing or doubling some.
    #[error("{0}")]
    Rows(String),
    /// A name that is no table, view or registered data.
    #[error("{0}")]
    NotFound(String),
    /// Some batches of a microbatch model failed. The others are committed.
    #[error("{0}")]
    Batches(Box<FailedBatches>),
    /// Other writers kept committing first.
    #[error(
        "other writers committed to {table} first on each of {attempts} attempts; run it again"
    )]
    Contended {
        /// The table's name.
        table: String,
        /// How often the model was planned and staged.
        attempts: u32,
    },
    /// An error inside a view or ephemeral model that was being read.
    #[error("in {origin}: {cause}")]
    Within {
        /// The file that defines it.
        origin: String,
        /// The error itself.
        cause: Box<Error>,
    },
    /// SQL that could not be planned or run.
    #[error("{}", query_message(.0))]
    Query(Arc<DataFusionError>),
    /// A request that the store refused.
    #[error(transparent)]
    Storage(Arc<object_store::Error>),
    /// A cluster that could not be reached, that refused the work, or that lost it.
    #[error("{0}")]
    Cluster(String),
    /// An error of the caller's own, such as one from a model's function.
    #[error(transparent)]
    External(Arc<dyn std::error::Error + Send + Sync>),
}

/// How a microbatch run went in which not every batch was built.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FailedBatches {
    /// The batches that failed, oldest first.
    pub failed: Vec<FailedBatch>,
    /// The windows of those that are committed.
    pub built: Vec<Range<DateTime<Utc>>>,
    /// What the committed ones changed, and what the run cost.
    pub figures: Figures,
    /// What else the user should know.
    pub warnings: Vec<String>,
}

/// A batch whose window still holds the rows that it held before.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FailedBatch {
    /// Its start in the model's time zone, such as `2024-03-09`.
    pub name: String,
    /// Its window.
    pub window: Range<DateTime<Utc>>,
    /// Why it failed.
    pub cause: Error,
}

impl fmt::Display for FailedBatches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 20;
        write!(
            f,
            "{} of {} batches failed",
            self.failed.len(),
            self.failed.len() + self.built.len()
        )?;
        for (cause, batches) in &self
            .failed
            .iter()
            .take(SHOWN)
            .chunk_by(|batch| batch.cause.to_string())
        {
            write!(
                f,
                "\n  {}: {cause}",
                batches.map(|batch| &batch.name).join(", ")
            )?;
        }
        match self.failed.get(SHOWN..) {
            Some(rest @ [.., last]) => {
                write!(f, "\n  and {} more, up to {}", rest.len(), last.name)
            }
            _ => Ok(()),
        }
    }
}

impl Error {
    /// Wraps an error of the caller's own.
    pub fn external(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::External(error.into().into())
    }

    pub(crate) fn file(path: impl ToString, cause: impl ToString) -> Self {
        Self::File {
            path: path.to_string(),
            cause: cause.to_string(),
        }
    }
}

/// The root cause without the names of the optimizer rules and error classes that wrap it.
pub(crate) fn query_message(error: &DataFusionError) -> String {
    match error.find_root() {
        DataFusionError::ArrowError(cause, _) => cause.to_string(),
        root => root.message().into_owned(),
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        let first: &dyn std::error::Error = &error;
        let ours = std::iter::successors(Some(first), |cause| cause.source())
            .find_map(|cause| cause.downcast_ref::<Self>())
            .cloned();
        ours.unwrap_or_else(|| Self::Query(Arc::new(error)))
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Storage(Arc::new(error))
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}
