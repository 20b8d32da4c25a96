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
pub(crate) use crate::warning::Warning;

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model or query failed. A failed model leaves its table as it was, but for [`Error::Batches`].
///
/// Match on [`find_root`](Self::find_root), which looks through the errors that only say where another arose.
///
/// Its `Display`, its `Debug` and its chain of sources hold no secret and no control character but line
/// breaks and tabs, so it can be logged as it is. Its fields are not masked.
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
    /// Several rows have a key that must stand for one.
    DuplicateKey {
        /// The table. A strategy may leave it empty, and the engine fills it in.
        table: String,
        /// One such key: each part's name and value.
        key: Vec<(String, String)>,
        /// The cause and the way out.
        message: String,
    },
    /// Several rows have a wholly NULL key, and [`NullKeys`](crate::strategy::NullKeys) does not say what that means.
    NullKey {
        /// The table. A strategy may leave it empty, and the engine fills it in.
        table: String,
        /// The key's parts.
        columns: Vec<String>,
        /// The cause and the way out.
        message: String,
    },
    /// A row breaks `NOT NULL`, a unique key or index, or a constraint of a model's contract.
    Constraint {
        /// The table.
        table: String,
        /// The constraint, such as `not null` or `the unique index by_email`.
        constraint: String,
        /// Names and values of a row that breaks it.
        row: Vec<(String, String)>,
        /// The cause and the way out.
        message: String,
    },
    /// A model's new rows fail its tests, and are not published.
    TestsFailed {
        /// The table.
        table: String,
        /// Each test that failed, with the failures that it counted.
        tests: Vec<(String, i64)>,
        /// What the tests said, and the way out.
        message: String,
    },
    /// The run would drop rows of which the table may hold the only copy.
    HistoryLoss {
        /// The table.
        table: String,
        /// How many rows, if they were counted.
        rows: Option<u64>,
        /// The source files that have gone, as far as they are known.
        files: Vec<String>,
        /// The cause and the way out.
        message: String,
    },
    /// `insert_overwrite` would replace a partition with only a part of its rows.
    PartialPartition {
        /// The table.
        table: String,
        /// One such partition.
        partition: String,
        /// The cause and the way out.
        message: String,
    },
    /// Other rows that could only be written by losing or doubling some.
    Rows(String),
    /// Warnings that a project's options make errors.
    Warnings {
        /// The warnings.
        warnings: Vec<Warning>,
        /// Their messages, each with the name by which the options chose it.
        message: String,
    },
    /// SQL, a setting or a table's feature that accrete does not implement.
    Unsupported {
        /// The form, and what to use in its place if there is something.
        message: String,
        /// The planner's error, if the form is SQL.
        source: Option<Arc<DataFusionError>>,
    },
    /// A panic, or a fault in accrete or DataFusion that no input should cause.
    Internal {
        /// What went wrong.
        message: String,
        /// The error itself.
        source: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// A name that is no table, view or registered data, or a version that a table does not have.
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
    /// An error inside a view, hook, batch or setting.
    Within {
        /// Which one, such as the file that defines the view.
        origin: String,
        /// The error itself.
        cause: Box<Error>,
    },
    /// An error with a fuller message, such as one that quotes a line of a project's file.
    Context {
        /// The whole message, which includes that of `cause`.
        message: String,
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
            | Self::Cluster(message)
            | Self::DuplicateKey { message, .. }
            | Self::NullKey { message, .. }
            | Self::Constraint { message, .. }
            | Self::TestsFailed { message, .. }
            | Self::HistoryLoss { message, .. }
            | Self::PartialPartition { message, .. }
            | Self::Warnings { message, .. }
            | Self::Unsupported { message, .. }
            | Self::Internal { message, .. }
            | Self::Context { message, .. } => message.clone(),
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
        let first: &(dyn std::error::Error + 'static) = match self {
            Self::Within { cause, .. } | Self::Context { cause, .. } => return Some(&**cause),
            Self::Query(error) => &**error,
            Self::Unsupported { source, .. } => source.as_deref()?,
            Self::Internal { source, .. } => &**source,
            Self::Storage(error) => error.source()?,
            Self::External(error) => error.source()?,
            _ => return None,
        };
        // A reporter prints the whole chain, so it ends here if any part of it is not safe to show.
        let mut causes = std::iter::successors(Some(first), |cause| (*cause).source());
        let is_safe = |text: String| redact::message(&text) == text;
        (causes.all(|it| is_safe(format!("{it}\n{it:?}")))).then_some(first)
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
    pub warnings: Vec<Warning>,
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

    /// The error itself, without any [`Within`](Self::Within) or [`Context`](Self::Context) around it.
    pub fn find_root(&self) -> &Self {
        match self {
            Self::Within { cause, .. } | Self::Context { cause, .. } => cause.find_root(),
            root => root,
        }
    }

    /// Whether a store or a cluster failed or memory ran out, which says nothing about the query or its rows.
    pub(crate) fn is_outage(&self) -> bool {
        match self.find_root() {
            Self::Query(error) => {
                matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
            }
            other => matches!(other, Self::Storage(_) | Self::Cluster(_)),
        }
    }

    /// Where in the SQL text it lies. That of an error within a view is in another text, and not given.
    pub(crate) fn sql_position(&self) -> Option<crate::sql::Position> {
        let error: &DataFusionError = match self {
            Self::Query(error) => error,
            Self::Unsupported { source, .. } => source.as_deref()?,
            Self::Internal { source, .. } => source.downcast_ref::<DataFusionError>()?,
            _ => return None,
        };
        crate::sql::Position::of(error)
    }

    /// The mistake in the SQL, if it is one that the engine acts on.
    pub(crate) fn sql_mistake(&self) -> Option<&crate::sql::Mistake> {
        match self {
            Self::Query(error) => crate::sql::Mistake::of(error),
            _ => None,
        }
    }

    pub(crate) fn file(path: impl ToString, cause: impl ToString) -> Self {
        Self::File {
            path: path.to_string(),
            cause: cause.to_string(),
        }
    }

    pub(crate) fn within(self, origin: impl Into<String>) -> Self {
        Self::Within {
            origin: origin.into(),
            cause: Box::new(self),
        }
    }

    pub(crate) fn with_message(self, message: String) -> Self {
        Self::Context {
            message,
            cause: Box::new(self),
        }
    }

    /// Names the table in the error of a strategy, which does not know it.
    pub(crate) fn in_table(mut self, name: impl ToString) -> Self {
        if let Self::DuplicateKey { table, .. } | Self::NullKey { table, .. } = &mut self
            && table.is_empty()
        {
            *table = name.to_string();
        }
        self
    }

    pub(crate) fn unsupported(message: impl Into<String>) -> Self {
        Self::Unsupported {
            message: message.into(),
            source: None,
        }
    }

    pub(crate) fn internal(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let source = error.into();
        Self::Internal {
            message: source.to_string(),
            source: source.into(),
        }
    }

    /// The failure of an upload, which `object_store` reports as an I/O error.
    pub(crate) fn upload(error: std::io::Error) -> Self {
        (error.downcast::<object_store::Error>()).map_or_else(Self::internal, Self::from)
    }
}

/// Names and values for a message, such as `id = 7, day = 2024-01-02`.
pub(crate) fn show_row(row: &[(String, String)]) -> String {
    (row.iter().map(|(name, value)| format!("{name} = {value}"))).join(", ")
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
        ours.unwrap_or_else(|| match error.find_root() {
            DataFusionError::NotImplemented(_) => Self::Unsupported {
                message: query_message(&error),
                source: Some(Arc::new(error)),
            },
            DataFusionError::Internal(_) => Self::Internal {
                message: query_message(&error),
                source: Arc::new(error),
            },
            _ => match error {
                DataFusionError::ObjectStore(error) => Self::Storage(error.into()),
                error => Self::Query(Arc::new(error)),
            },
        })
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
