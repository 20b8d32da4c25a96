//! Explains a project's models.

use crate::error::{Error, Result};
use crate::{Explanation, Invocation, Project};

impl Project {
    /// [Explains](crate::Engine::explain) each selected model and snapshot. Inputs are taken as they are now.
    pub async fn explain(
        &self,
        invocation: &Invocation,
        with_plans: bool,
    ) -> Result<Vec<Explanation>> {
        self.explain_each(invocation, with_plans, false).await
    }

    /// [Runs and explains](crate::Engine::explain_analyze) each selected model and snapshot, and commits nothing.
    pub async fn explain_analyze(&self, invocation: &Invocation) -> Result<Vec<Explanation>> {
        self.explain_each(invocation, false, true).await
    }

    async fn explain_each(
        &self,
        invocation: &Invocation,
        with_plans: bool,
        analyzes: bool,
    ) -> Result<Vec<Explanation>> {
        let (selected_models, mut explanations) = (self.selected_models(invocation)?, Vec::new());
        if selected_models.is_empty() {
            return Err(Error::Config(
                "no model or snapshot is selected; `accrete ls` shows what a selector picks".into(),
            ));
        }
        for subject in selected_models {
            let Some(stored) = subject.stored()? else {
                explanations.push(Explanation {
                    table: subject
                        .node()
                        .table()
                        .map(ToString::to_string)
                        .unwrap_or_default(),
                    reason: "the model is a view or ephemeral, and stores no rows".into(),
                    strategy: "none: its readers plan its query".into(),
                    ..Explanation::default()
                });
                continue;
            };
            let (engine, model, options) = subject.typed(stored)?;
            let explanation = match analyzes {
                true => engine.explain_analyze(&model, &options).await,
                false => engine.explain(&model, &options, with_plans).await,
            };
            let mut explanation =
                explanation.map_err(|error| error.clone().with_message(subject.message(&error)))?;
            for scan in &mut explanation.scans {
                let relative = std::path::Path::new(&scan.location).strip_prefix(self.root());
                scan.location =
                    relative.map_or(scan.location.clone(), |path| path.display().to_string());
            }
            explanations.push(explanation);
        }
        Ok(explanations)
    }
}
