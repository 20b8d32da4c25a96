//! Advises on a project's models.

use super::audit;
use crate::dbt::project::{Node, Resource, merge_setting};
use crate::dbt::run::SelectedModel;
use crate::dbt::template::config_arguments;
use crate::error::{Error, Result};
use crate::insight::Settings;
use crate::{Advice, AdviceOptions, Audit, AuditOptions, Invocation, Project};

impl Project {
    /// [Advises](crate::Engine::advise) on each selected table and incremental model. `on_advice` gets each result when
    /// it is ready.
    pub async fn advise(
        &self,
        invocation: &Invocation,
        options: &AdviceOptions,
        mut on_advice: impl FnMut(&Advice),
    ) -> Result<Vec<Advice>> {
        let mut all = Vec::new();
        for subject in self.selected_models(invocation)? {
            let audit = match subject.stored() {
                Ok(Some(stored)) if stored.keeps_rows() => {
                    Box::pin(audit::of_model(&subject, &AuditOptions::default())).await
                }
                _ => None,
            };
            all.extend(
                Box::pin(of_model(&subject, options, audit.as_ref()))
                    .await
                    .inspect(&mut on_advice),
            );
        }
        Ok(all)
    }
}

/// `None` for a view, an external model or a snapshot.
pub(crate) async fn of_model(
    subject: &SelectedModel,
    options: &AdviceOptions,
    audit: Option<&Audit>,
) -> Option<Advice> {
    let node = subject.node();
    let stored = subject
        .stored()
        .transpose()
        .filter(|_| node.resource == Resource::Model)?;
    if stored
        .as_ref()
        .is_ok_and(|stored| stored.external.is_some())
    {
        return None;
    }
    let advice = async {
        let stored = stored?;
        let options = AdviceOptions {
            window: options.window,
            event_time: node.config.text("event_time").map_err(Error::Config)?,
            key: subject.key(stored),
        };
        let (engine, model, run) = subject.typed(stored)?;
        engine
            .advise_with(&model, &run, &settings(node), &options, audit)
            .await
    };
    let advice = advice.await.unwrap_or_else(|error| Advice {
        error: Some(subject.message(&error)),
        ..Advice::default()
    });
    Some(Advice {
        model: node.name.clone(),
        ..advice
    })
}

fn settings(node: &Node) -> Settings {
    let keys = node.config.entries().keys();
    Settings {
        written: config_arguments(&node.code),
        keys: keys
            .filter(|key| node.config.is_set(key))
            .cloned()
            .collect(),
        is_protected: node.config.flag("full_refresh") == Ok(Some(false)),
        of_merge: merge_setting(&node.config),
    }
}
