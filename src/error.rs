//! The engine's error type.

use std::sync::Arc;

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use datafusion::parquet::errors::ParquetError;

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model or query failed. A failed model leaves its table as it was.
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
    /// Other writers kept committing first.
    #[error(
        "other writers committed to {table} first on each of {attempts} attempts; run it again"
    )]
    Contended {
        /// The table's folder.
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
    /// An error of the caller's own, such as one from a model's function.
    #[error(transparent)]
    External(Arc<dyn std::error::Error + Send + Sync>),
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
fn query_message(error: &DataFusionError) -> String {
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
