//! Why changes are not followed through a part of a query, which is then computed whole.

use datafusion::error::DataFusionError;

use crate::error::{Error, Result};
use crate::exec::Planner;
use crate::table::STATE_TABLES;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum Obstacle {
    #[error("a change can reach any row through {0}")]
    Unbounded(&'static str),
    #[error("its inputs are small")]
    SmallInputs,
    #[error("much of its inputs has changed")]
    LargeChange,
    #[error("the changes reach many of its rows")]
    ManyRows,
    #[error("following the changes took too long")]
    TooSlow,
    /// Which of the tied rows an earlier run chose is not known.
    #[error("rows tie in the order of a window function or an aggregate")]
    Ties,
    /// A rule is wrong, or the query does not always give the same rows.
    #[error("a row that was to be removed is not there")]
    MissingRow,
    /// A refresh evaluates rows that the query never sees together, so it may fail where a rebuild does not.
    #[error("{0}")]
    Failed(String),
}

impl From<Obstacle> for Error {
    fn from(obstacle: Obstacle) -> Self {
        Self::external(obstacle)
    }
}

impl Obstacle {
    pub(super) fn warn_if_unexpected(&self, planner: &Planner) {
        if *self == Self::MissingRow {
            planner.warn(format!(
                "{self}, so the rows are computed again; if the query gives one answer for the same inputs, please report this"
            ));
        }
    }

    /// What `error` stands for, unless it is to end the run.
    ///
    /// A plan that cannot be made means a wrong rule. A release still rebuilds, so that the table is
    /// right; a debug build fails, so that no test passes by rebuilding.
    pub fn of(error: Error) -> Result<Self> {
        use DataFusionError::{Plan, SchemaError};
        let must_fail = match error.find_root() {
            Error::External(cause) if let Some(own) = cause.downcast_ref::<Self>() => {
                return Ok(own.clone());
            }
            // State is derived data, and a rebuild does without a file of it.
            Error::Storage(cause) => !matches!(**cause, object_store::Error::NotFound { .. }),
            _ if error.to_string().contains(STATE_TABLES) => false,
            Error::Cluster(_) => true,
            Error::Internal { .. } => cfg!(debug_assertions),
            Error::Query(cause) => {
                cfg!(debug_assertions) && matches!(cause.find_root(), Plan(_) | SchemaError(..))
            }
            _ => false,
        };
        match must_fail {
            true => Err(error),
            false => Ok(Self::Failed(error.to_string())),
        }
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_from_the_rows_is_an_obstacle() {
        let of = |error: DataFusionError| Obstacle::of(error.into());
        assert!(of(DataFusionError::Internal("a wrong rule".into())).is_err());
        assert!(of(DataFusionError::Plan("a wrong rule".into())).is_err());
        assert!(of(DataFusionError::Execution("overflow".into())).is_ok());
        let ties = of(Error::from(Obstacle::Ties).into());
        assert!(ties.is_ok_and(|it| it == Obstacle::Ties));
    }
}
