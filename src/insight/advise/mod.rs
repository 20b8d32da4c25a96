//! `advise`: recommends a materialization, strategy, clustering and lookback from a model's history and data.
//!
//! `facts`, `lateness` and `clustering` measure, `rules` decides, and `block` writes the config to paste.

mod block;
mod clustering;
mod facts;
mod lateness;
mod rules;

use std::fmt;
use std::time::Duration;

use futures::FutureExt;
use itertools::Itertools;
use serde::Serialize;

use super::audit::{Audit, AuditOptions, AuditStatus};
use crate::error::Result;
use crate::{Engine, Model, RunOptions};
pub(crate) use block::{ConfigArgument, Settings};
use facts::Measurements;

/// Options for [`Engine::advise`].
#[derive(Debug, Clone, Default)]
pub struct AdviceOptions {
    /// The schedule window: how long a run may take.
    pub window: Option<Duration>,
    /// As in [`AuditOptions::event_time`].
    pub event_time: Option<String>,
    /// As in [`AuditOptions::key`].
    pub key: Vec<String>,
}

/// The advice for one model. It displays as `accrete advise` prints it.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// The model's name.
    pub model: String,
    /// What it is now: `table`, or the name of its strategy.
    pub current: String,
    /// What it should be. `None` if there is too little history, or no strategy fits.
    pub recommended: Option<String>,
    /// The conclusions, by topic.
    pub statements: Vec<Statement>,
    /// A `config()` block to replace the model's own, with its other settings kept, and the filter that goes with it.
    pub config: Option<String>,
    /// The error, if the model could not be examined.
    pub error: Option<String>,
}

/// One conclusion, with its evidence.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Statement {
    /// What it is about.
    pub topic: Topic,
    /// The conclusion, as a sentence.
    pub text: String,
    /// The measurements behind it.
    pub figures: Vec<String>,
}

/// What a statement is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Topic {
    /// Whether the model should be incremental at all.
    Incremental,
    /// Which strategy.
    Strategy,
    /// Which `cluster_by`.
    Clustering,
    /// Which lookback.
    Lookback,
    /// A filter and a strategy that give wrong rows together.
    UnsafePair,
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Incremental => "Incremental?",
            Self::Strategy => "Strategy",
            Self::Clustering => "Clustering",
            Self::Lookback => "Lookback",
            Self::UnsafePair => "Unsafe pair",
        })
    }
}

impl Engine {
    /// Advises on a model that stores a table. An incremental model is audited first. Nothing is written.
    pub async fn advise(&self, model: &Model, options: &AdviceOptions) -> Result<Advice> {
        let of_audit = AuditOptions {
            key: options.key.clone(),
            ..AuditOptions::default()
        };
        let audit = match model.is_table() {
            true => None,
            false => self.audit(model, &of_audit).await.ok(),
        };
        self.advise_with(
            model,
            &RunOptions::default(),
            &Settings::default(),
            options,
            audit.as_ref(),
        )
        .await
    }

    pub(crate) async fn advise_with(
        &self,
        model: &Model,
        run: &RunOptions,
        settings: &Settings,
        options: &AdviceOptions,
        audit: Option<&Audit>,
    ) -> Result<Advice> {
        let audit = (audit.filter(|_| !model.is_table()))
            .filter(|audit| matches!(audit.status, AuditStatus::Equal | AuditStatus::Drifted));
        let work = |model: crate::engine::Inspection| {
            let advice = async move {
                let named = Advice {
                    model: model.name().name().into(),
                    current: model.kind().into(),
                    ..Advice::default()
                };
                Ok(rules::advise(
                    named,
                    Measurements::measure(model, options, audit).await?.as_ref(),
                    settings,
                ))
            };
            advice.boxed()
        };
        Ok(self.inspect(model, run, work).await?.0)
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(error) = &self.error {
            return writeln!(f, "{}: could not be examined: {error}", self.model);
        }
        writeln!(f, "{} ({})", self.model, self.current)?;
        for statement in &self.statements {
            writeln!(f, "  {:<14}{}", statement.topic, statement.text)?;
            (statement.figures.iter())
                .try_for_each(|figure| writeln!(f, "  {:<14}- {figure}", ""))?;
        }
        match &self.config {
            Some(config) => writeln!(
                f,
                "\n{}",
                config
                    .lines()
                    .map(|line| format!("    {line}"))
                    .format("\n")
            ),
            None => Ok(()),
        }
    }
}
