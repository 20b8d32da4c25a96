//! Retries after a commit conflict or a vacuum, with exponential backoff.

use std::collections::HashMap;
use std::time::Duration;

use super::transaction::Step;
use crate::catalog::{Scope, TableName};
use crate::error::{Error, Result};
use crate::table::vacuumed_since;

/// Each round has a winner, so this many writers can race for one commit and all succeed.
const ATTEMPTS: u32 = 50;

/// Counts the attempts at one commit.
#[derive(Default)]
pub(super) struct Backoff {
    lost: u32,
    /// The versions whose vacuum has already been blamed for a failure.
    blamed: Vec<(TableName, Option<u64>)>,
}

impl Backoff {
    /// Waits before the next attempt on `table`, unless there have been enough.
    pub async fn wait(&mut self, table: &TableName) -> Result<()> {
        self.lost += 1;
        if self.lost == ATTEMPTS {
            return Err(Error::Contended {
                table: table.to_string(),
                attempts: ATTEMPTS,
            });
        }
        // Jitter keeps the same writers from colliding again.
        let longest = Duration::from_millis(5 << self.lost.min(9));
        tokio::time::sleep(longest.mul_f64(fastrand::f64())).await;
        Ok(())
    }

    /// Finds a table that was vacuumed during a failed attempt. A retention shorter than the attempt
    /// deletes files that it reads, so a retry may succeed.
    pub async fn vacuumed(&mut self, scope: &Scope, steps: &[Step]) -> Option<TableName> {
        let mut seen: HashMap<_, _> = scope.pinned_versions();
        // The scope has the staged versions of these tables, so take their committed ones.
        for step in steps.iter().rev() {
            seen.insert(step.table.clone(), step.write.staged.base_version());
        }
        for (table, version) in seen {
            let location = scope.catalog().location(&table).ok()?;
            if !self.blamed.contains(&(table.clone(), version))
                && vacuumed_since(&location, version).await.ok()?
            {
                self.blamed.push((table.clone(), version));
                return Some(table);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn attempts_are_bounded() {
        let table = TableName::new("lake", "main", "t").unwrap();
        let mut backoff = Backoff {
            lost: ATTEMPTS - 1,
            ..Backoff::default()
        };
        let error = backoff.wait(&table).await.unwrap_err();
        assert!(
            error
                .to_string()
                .contains("lake.main.t first on each of 50")
        );
    }
}
