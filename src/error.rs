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
use crate::redact;

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model or query failed. A failed model leaves its table as it was, but for [`Error::Batches`].
///
/// Its `Display` and `Debug` hold no secret and no control character but line breaks and tabs, so it can be logged as it is.
#[derive(Clone)]
#[non_exhaustive]
pub enum Error {
    /// A setting that cannot work.
    Config(String),
    /// A file that is missing, damaged or ambiguous.
    File {
        /// The file, as users know it.
        path: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A column whose type or value cannot be stored unchanged.
    Column {
        /// The column, with the path to the field if it is nested.
        column: String,
        /// What cannot be stored, and the way out.
        cause: String,
    },
    /// The model's columns differ from the table's in a way that its settings forbid.
    SchemaChange(String),
    /// Rows that the strategy could only write by losing or doubling some.
    Rows(String),
    /// A name that is no table, view or registered data.
    NotFound(String),
    /// Some batches of a microbatch model failed. The others are committed.
    Batches(Box<FailedBatches>),
    /// Other writers kept committing first.
    Contended {
        /// The table's name.
        table: String,
        /// How often the model was planned and staged.
        attempts: u32,
    },
    /// An error inside a view or ephemeral model that was being read.
    Within {
        /// The file that defines it.
        origin: String,
        /// The error itself.
        cause: Box<Error>,
    },
    /// SQL that could not be planned or run.
    Query(Arc<DataFusionError>),
    /// A request that the store refused.
    Storage(Arc<object_store::Error>),
    /// A cluster that could not be reached, that refused the work, or that lost it.
    Cluster(String),
    /// An error of the caller's own, such as one from a model's function.
    External(Arc<dyn std::error::Error + Send + Sync>),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&redact::message(&match self {
            Self::Config(message)
            | Self::SchemaChange(message)
            | Self::Rows(message)
            | Self::NotFound(message)
            | Self::Cluster(message) => message.clone(),
            Self::File { path, cause } => format!("{}: {cause}", redact::escape_controls(path)),
            Self::Column { column, cause } => {
                format!("column \"{}\" {cause}", redact::escape_controls(column))
            }
            Self::Batches(batches) => batches.to_string(),
            Self::Contended { table, attempts } => format!(
                "other writers committed to {table} first on each of {attempts} attempts; run it again"
            ),
            Self::Within { origin, cause } => format!("in {origin}: {cause}"),
            Self::Query(error) => query_message(error),
            Self::Storage(error) => error.to_string(),
            Self::External(error) => error.to_string(),
        }))
    }
}

/// The message, since `unwrap` and a `main` that returns an error print this.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Error").field(&self.to_string()).finish()
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let first = match self {
            Self::Storage(error) => error.source(),
            Self::External(error) => error.source(),
            _ => None,
        }?;
        // A reporter prints the whole chain, so it ends here if any part of it is not safe to show.
        let mut causes = std::iter::successors(Some(first), |cause| (*cause).source());
        let is_safe = |text: String| redact::message(&text) == text;
        causes.all(|it| is_safe(it.to_string())).then_some(first)
    }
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

    /// Whether a store or a cluster failed or memory ran out, which says nothing about the query or its rows.
    pub(crate) fn is_outage(&self) -> bool {
        match self {
            Self::Within { cause, .. } => cause.is_outage(),
            Self::Query(error) => {
                matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
            }
            other => matches!(other, Self::Storage(_) | Self::Cluster(_)),
        }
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
