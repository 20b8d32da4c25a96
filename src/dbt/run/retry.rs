//! `retry`: finds the failed and skipped nodes in the last `run_results.json`.

use std::ops::Range;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::arguments::Arguments;
use super::artifacts::RUN_RESULTS;
use super::{Invocation, Project, Unfinished};
use crate::dbt::project::ProjectOptions;
use crate::error::{Error, Result};

/// `batch_results`: windows as pairs of start and end.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct BatchResults {
    successful: Vec<[DateTime<Utc>; 2]>,
    failed: Vec<[DateTime<Utc>; 2]>,
}

impl BatchResults {
    /// `None` for a node that had no batches.
    pub(super) fn new(
        successful: &[Range<DateTime<Utc>>],
        failed: &[Range<DateTime<Utc>>],
    ) -> Option<Self> {
        let pair = |window: &Range<DateTime<Utc>>| [window.start, window.end];
        (!successful.is_empty() || !failed.is_empty()).then(|| Self {
            successful: successful.iter().map(pair).collect(),
            failed: failed.iter().map(pair).collect(),
        })
    }
}

#[derive(Deserialize)]
struct LastRun {
    args: Arguments,
    results: Vec<LastResult>,
}

#[derive(Deserialize)]
struct LastResult {
    unique_id: String,
    status: String,
    batch_results: Option<BatchResults>,
}

impl Project {
    /// Loads the project as the last run did, with an invocation for its failed and skipped nodes. `None` if that run
    /// succeeded. The vars of `options` override that run's.
    pub fn load_retry(options: &ProjectOptions) -> Result<Option<(Self, Invocation)>> {
        let target_dir = options.paths()?.target_dir;
        let path = target_dir.join(RUN_RESULTS);
        let fail = |cause: String| Error::file(path.display(), cause);
        let bytes = std::fs::read(&path).map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => fail(
                "there is no such file, and so no run to retry; use `accrete build`, or pass that run's --target-path".to_owned(),
            ),
            _ => fail(error.to_string()),
        })?;
        let last: LastRun = serde_json::from_slice(&bytes).map_err(|error| {
            fail(format!(
                "the file is damaged or was not written by accrete ({error}); run the first command again instead"
            ))
        })?;
        let unfinished: Unfinished = (last.results.into_iter())
            .filter(|result| !matches!(result.status.as_str(), "success" | "pass" | "warn"))
            .map(|result| {
                let failed = result.batch_results.unwrap_or_default().failed;
                (
                    result.unique_id,
                    failed.into_iter().map(|[start, end]| start..end).collect(),
                )
            })
            .collect();
        if unfinished.is_empty() {
            return Ok(None);
        }
        let invocation = Invocation {
            unfinished: Some(unfinished),
            ..last.args.invocation()?
        };
        let options = ProjectOptions {
            target_path: Some(target_dir),
            ..last.args.options(options)?
        };
        Ok(Some((Self::load(&options)?, invocation)))
    }
}
