//! Typed errors across Ballista, which passes an error on only as text.
//!
//! A failure is embedded in the message as hexadecimal JSON, and the driver extracts it again.

use datafusion::error::DataFusionError;
use serde::{Deserialize, Serialize};

use crate::error::Error;

const PREFIX: &str = "accrete-failure-";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Failure {
    /// An executor was lost, and some rows with it. The job may succeed if it starts again.
    Interrupted(String),
    /// The cluster cannot do the job.
    Refused(String),
    /// The rest are what the same plan could give in process.
    Column {
        column: String,
        cause: String,
    },
    File {
        path: String,
        cause: String,
    },
    Query(String),
    Unsupported(String),
    Internal(String),
    /// An error on the driver itself.
    #[serde(skip)]
    Here(Error),
}

impl Failure {
    /// `error`, which occurred on the service named `site`.
    pub fn at(site: &str, error: Error) -> Self {
        if let Some(failure) = Self::within(&error.to_string()) {
            return failure;
        }
        match error {
            Error::Column { column, cause } => Self::Column { column, cause },
            Error::File { path, cause } => Self::File {
                path,
                cause: format!("{cause} (on {site})"),
            },
            Error::Query(_) => Self::Query(error.to_string()),
            Error::Unsupported { message, .. } => Self::Unsupported(message),
            Error::Internal { message, .. } => Self::Internal(format!("{message} (on {site})")),
            other => Self::Refused(format!("on {site}: {other}")),
        }
    }

    /// The failure that is embedded in `text`, if any.
    pub fn within(text: &str) -> Option<Self> {
        let (_, rest) = text.split_once(PREFIX)?;
        let digits = rest.split(|c: char| !c.is_ascii_hexdigit()).next()?;
        serde_json::from_slice(&hex::decode(digits).ok()?).ok()
    }
}

impl From<Failure> for DataFusionError {
    fn from(failure: Failure) -> Self {
        match serde_json::to_vec(&failure) {
            // Hexadecimal needs no escapes, however often it is quoted.
            Ok(json) => Self::Execution(format!("{PREFIX}{}.", hex::encode(json))),
            Err(_) => Error::from(failure).into(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Here(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Interrupted(cause) | Failure::Refused(cause) => Self::Cluster(cause),
            Failure::Column { column, cause } => Self::Column { column, cause },
            Failure::File { path, cause } => Self::File { path, cause },
            Failure::Query(cause) => DataFusionError::Execution(cause).into(),
            Failure::Unsupported(message) => Self::unsupported(message),
            Failure::Internal(message) => Self::internal(message),
            Failure::Here(error) => error,
        }
    }
}
