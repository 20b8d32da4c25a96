//! What data tests and contracts share: each is a check, whose record belongs to its node.

use std::sync::atomic::Ordering::Relaxed;

use itertools::Itertools;

use super::task::{NodeRun, RunContext};
use crate::engine::{Check, Checked, Checker};
use crate::error::Result;
use crate::strategy::RefreshMode;

impl NodeRun {
    /// The node's first check, still without a query. The run's flags override the `configured` mode.
    pub fn check(&self, configured: RefreshMode) -> Check<'_> {
        let invocation = &self.task.invocation;
        Check {
            owner: &self.node().unique_id,
            part: 0,
            query: "",
            limit: None,
            summary: None,
            mode: match invocation.full_refresh {
                true => RefreshMode::Full,
                false => invocation.refresh_mode.unwrap_or(configured),
            },
        }
    }

    pub async fn run_check(&self, checker: &Checker, check: &Check<'_>) -> Result<Checked> {
        let checked = checker.run(check).await?;
        (self.task.has_new_records).fetch_or(checked.is_first, Relaxed);
        Ok(checked)
    }
}

impl RunContext {
    /// Records pile up only as new ones come, so only a run that made one looks for those of nodes that have gone.
    pub async fn forget_removed_checks(&self) {
        if self.has_new_records.load(Relaxed) {
            let nodes = self.project.manifest.graph.nodes.iter();
            let owners = nodes.map(|node| node.unique_id.as_str()).collect_vec();
            self.project.engine.forget_checks_except(&owners).await;
        }
    }
}
