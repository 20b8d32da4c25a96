//! `report`: one HTML file on a project's last run and on each of its tables.
//!
//! The page has no script and loads nothing. `maud` escapes all text that is put into it.

mod charts;
mod gather;
mod graph;
mod page;

use std::path::{Path, PathBuf};

use futures::FutureExt;

use crate::dbt::insight::{advise, audit};
use crate::error::Result;
use crate::{AdviceOptions, AuditOptions};
use crate::{Invocation, Project};
use gather::{ModelFacts, Timeline};

impl Project {
    /// The report on the selected models, as one page of HTML that needs no other file.
    ///
    /// It audits and advises on each, and takes the last run from `run_results.json`. It writes nothing.
    pub async fn report(&self, invocation: &Invocation, options: &AdviceOptions) -> Result<String> {
        let mut models = Vec::new();
        for subject in self.selected_models(invocation)? {
            let audit = audit::of_model(&subject, &AuditOptions::default())
                .boxed()
                .await;
            let advice = advise::of_model(&subject, options, audit.as_ref())
                .boxed()
                .await;
            models.extend(ModelFacts::of(&subject, audit, advice).boxed().await);
        }
        let timeline = Timeline::of_last_run(self.manifest());
        Ok(Self::reword(
            page::page(self, timeline.as_ref(), &models).into_string(),
        ))
    }

    /// Saves the [report](Self::report) as `file`, or else as `report.html` among the artifacts, and returns its path.
    pub async fn write_report(
        &self,
        invocation: &Invocation,
        options: &AdviceOptions,
        file: Option<&Path>,
    ) -> Result<PathBuf> {
        let path = file.map_or_else(
            || self.manifest().target_dir.join("report.html"),
            Path::to_owned,
        );
        let page = self.report(invocation, options).await?;
        self.manifest()
            .write_artifact(&path, |out| out.write_all(page.as_bytes()))?;
        Ok(path)
    }
}
