//! Collects the warnings of a command and of each node, and applies `--warn-error` to them.

use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;

use super::{Invocation, NodeResult};
use crate::dbt::project::{Manifest, NodeId, Warn, WarnError, Warning};
use crate::error::Result;
use crate::{Meter, Model};

/// The warnings of an invocation as a whole.
pub(super) struct Warnings<'a> {
    invocation: &'a Invocation,
    pub kept: Vec<String>,
}

impl<'a> Warnings<'a> {
    pub fn of_project(manifest: &Manifest, invocation: &'a Invocation) -> Result<Self> {
        let kept = (invocation.warning_options()).check(manifest.warnings.clone())?;
        Ok(Self { invocation, kept })
    }

    /// Keeps the warning that dbt calls `name`, drops it, or makes it an error.
    pub fn add(&mut self, name: &'static str, message: impl ToString) -> Result<()> {
        self.extend([Warning::new(name, message)])
    }

    pub fn extend(&mut self, warnings: impl IntoIterator<Item = Warning>) -> Result<()> {
        let shown = self.invocation.warning_options().check(warnings)?;
        self.kept.extend(shown);
        Ok(())
    }

    /// The nodes of every kind that the selectors choose, sorted.
    pub fn select(&mut self, manifest: &Manifest) -> Result<Vec<NodeId>> {
        let mut unmatched = Vec::new();
        let chosen = manifest.select(&self.invocation.selection(), &mut unmatched)?;
        for warning in unmatched {
            self.add("NoNodesForSelectionCriteria", warning)?;
        }
        Ok(chosen.into_iter().collect())
    }
}

/// The warnings of one node's run: those added here, and those on its meter.
pub(super) struct NodeWarnings {
    options: WarnError,
    meter: Arc<Meter>,
    added: Mutex<Vec<Warning>>,
}

impl NodeWarnings {
    pub fn new(invocation: &Invocation, meter: Arc<Meter>, known: Vec<Warning>) -> Arc<Self> {
        Arc::new(Self {
            options: invocation.warning_options().clone(),
            meter,
            added: Mutex::new(known),
        })
    }

    pub fn add(&self, warning: Warning) {
        let mut added = self.added.lock();
        if !added.contains(&warning) {
            added.push(warning);
        }
    }

    pub fn extend(&self, warnings: impl IntoIterator<Item = Warning>) {
        warnings.into_iter().for_each(|it| self.add(it));
    }

    /// A callback for templates, which adds to these warnings.
    pub fn sink(self: &Arc<Self>) -> Warn {
        let warnings = Arc::clone(self);
        Arc::new(move |warning| warnings.add(warning))
    }

    fn all(&self) -> Vec<Warning> {
        self.extend(self.meter.warnings());
        self.added.lock().clone()
    }

    /// The warnings so far that are not silenced. Fails if any is an error.
    pub fn check(&self) -> Result<Vec<String>> {
        self.options.check(self.all())
    }

    /// Keeps `model` from committing after a warning that is an error.
    pub fn guard(self: &Arc<Self>, model: Model) -> Model {
        if self.options.error.is_empty() {
            return model;
        }
        let warnings = Arc::clone(self);
        model.publish_after(move |_| std::future::ready(warnings.check().map(drop)))
    }

    /// Adds the warnings to `result`. One that is an error fails the node, even if it came too late to stop the commit.
    pub fn conclude(&self, mut result: NodeResult) -> NodeResult {
        let from_engine = (result.outcome().map(|outcome| &outcome.warnings))
            .or(result.failed_batches.as_ref().map(|it| &it.warnings));
        self.extend(from_engine.into_iter().flatten().cloned());
        let heard = self.all().into_iter();
        let heard = heard.filter(|it| !self.options.is_silenced(it.event()));
        result.warnings = heard.collect_vec();
        if let (true, Err(error)) = (result.is_success(), self.check()) {
            let stands = match result.figures() {
                Some(figures) if figures.bytes_written > 0 => {
                    "\n  what it had written by then stays"
                }
                _ => "",
            };
            result.cost = result.figures().copied();
            let message = format!("{}: {error}{stands}", result.path);
            result = result.failed(error, message);
        }
        result
    }
}
