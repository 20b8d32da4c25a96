//! Commits a staged change, and stages it again for as long as other writers get there first.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::{Action, Outcome};
use crate::catalog::{Scope, TableName};
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::table::{Commit, OPTIMIZE, Staged};

const ATTEMPTS: u32 = 20;

/// A change that is ready to commit.
pub(super) struct Proposal {
    pub staged: Arc<Staged>,
    pub action: Action,
    pub rows: Figures,
}

impl Proposal {
    /// `staged` if it was `written` in full. A failed attempt leaves no files behind.
    pub async fn of(
        staged: &Arc<Staged>,
        action: Action,
        written: Result<Figures>,
    ) -> Result<Self> {
        if written.is_err() {
            staged.discard().await;
        }
        Ok(Self {
            staged: staged.clone(),
            action,
            rows: written?,
        })
    }
}

/// Commits what `stage` proposes for the table `name`. Each attempt gets its own scope from
/// `scope`, so the loser of a commit starts again from the winner's version.
pub(super) async fn commit<F>(
    name: &TableName,
    scope: impl Fn() -> Scope,
    stage: impl Fn(Scope) -> F,
) -> Result<Outcome>
where
    F: Future<Output = Result<Proposal>>,
{
    for attempt in 0..ATTEMPTS {
        let Proposal {
            staged,
            action,
            rows,
        } = stage(scope()).await?;
        let meter = staged.meter();
        if staged.is_empty() && action != Action::Built {
            return Ok(Outcome::new(
                Action::Unchanged,
                staged.base_version(),
                rows,
                meter,
            ));
        }
        let operation = match &action {
            Action::Incremented { strategy } => strategy.to_uppercase(),
            Action::Optimized { .. } => OPTIMIZE.into(),
            Action::View => "REPLACE WITH VIEW".into(),
            _ => "CREATE OR REPLACE TABLE AS SELECT".into(),
        };
        if let Commit::Done { version } = staged
            .commit(&operation, json!(meter.figures(rows)))
            .await?
        {
            return Ok(Outcome::new(action, Some(version), rows, meter));
        }
        // A random share of a growing wait keeps rivals from meeting again.
        let share = f64::from(uuid::Uuid::new_v4().as_bytes()[0]) / 255.0;
        tokio::time::sleep(Duration::from_millis(10 << attempt.min(8)).mul_f64(share)).await;
    }
    Err(Error::Contended {
        table: name.to_string(),
        attempts: ATTEMPTS,
    })
}
