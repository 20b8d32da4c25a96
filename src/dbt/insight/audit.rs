//! Audits a project's models, with what their configs, tests and templates say.

use futures::FutureExt;
use itertools::Itertools;

use crate::dbt::project::StoredConfig;
use crate::dbt::run::SelectedModel;
use crate::error::{Error, Result};
use crate::insight::filter::terms;
use crate::insight::{Audit, AuditHints, AuditOptions, AuditStatus, LeftOut};
use crate::sql::lineage::Origin;
use crate::{Engine, Invocation, Model, Project, RunOptions};

impl Project {
    /// [Audits](Engine::audit) each selected incremental model and maintained table, parents first. `on_audit` gets each result when it is
    /// ready.
    ///
    /// A model's config and tests supply its key, its event time and the columns to ignore, in addition to `options`.
    pub async fn audit(
        &self,
        invocation: &Invocation,
        options: &AuditOptions,
        mut on_audit: impl FnMut(&Audit),
    ) -> Result<Vec<Audit>> {
        if options.repair {
            self.check_target().await?;
        }
        let mut audits = Vec::new();
        for subject in self.selected_models(invocation)? {
            audits.extend(
                Box::pin(of_model(&subject, options))
                    .await
                    .inspect(&mut on_audit),
            );
        }
        Ok(audits)
    }
}

/// `None` for a model that is neither incremental nor a maintained table.
pub(crate) async fn of_model(subject: &SelectedModel, options: &AuditOptions) -> Option<Audit> {
    let (node, table) = (subject.node(), subject.node().table()?);
    let audit = match subject.stored().transpose()? {
        Ok(stored) if !stored.keeps_rows() && !stored.is_maintained_table() => return None,
        Ok(stored) if stored.audit == Some(false) => Ok(Audit::without_result(
            &node.name,
            table,
            AuditStatus::Skipped,
            "its config has audit=false",
        )),
        Ok(stored) => audit(subject, stored, options).await,
        Err(error) => Err(error),
    };
    Some(match audit {
        Ok(audit) => Audit {
            model: node.name.clone(),
            ..audit
        },
        Err(error) => Audit::without_result(
            &node.name,
            table,
            AuditStatus::Error,
            &subject.message(&error),
        ),
    })
}

async fn audit(
    subject: &SelectedModel,
    stored: &StoredConfig,
    options: &AuditOptions,
) -> Result<Audit> {
    let mut options = options.clone();
    let event_time = subject
        .node()
        .config
        .text("event_time")
        .map_err(Error::Config)?;
    options.event_time = options.event_time.or(event_time);
    if options.key.is_empty() {
        options.key = subject.key(stored);
    }
    options.ignore.extend(
        stored
            .unaudited
            .iter()
            .map(|(column, reason)| LeftOut::new(column, *reason)),
    );
    let set_columns = stored.in_macro.iter().flat_map(|it| &it.set_columns);
    options.ignore.extend(
        set_columns.map(|column| LeftOut::new(column, "a merge clause gives it its value")),
    );
    let typed = subject.typed(stored)?;
    let mut hints = AuditHints {
        updated: stored.updated_columns.clone(),
        has_update_condition: subject.node().config.is_set("merge_update_condition"),
        ..AuditHints::default()
    };
    // A time that a template inserts is just a literal in the plan. Find those by comparing with a render at another
    // time.
    if let (Ok((columns, filters)), Ok((other_columns, other_filters))) = (
        signatures(&typed).await,
        signatures(&subject.twin(stored)?).await,
    ) {
        hints.stamped = columns
            .into_iter()
            .filter(|column| {
                other_columns
                    .iter()
                    .any(|other| other.0 == column.0 && other.1 != column.1)
            })
            .map(|(name, _)| name)
            .collect();
        hints.filters_by_clock = filters != other_filters;
    }
    let (engine, model, run) = typed;
    engine.audit_with(&model, &run, &options, &hints).await
}

type Signatures = (Vec<(String, u64)>, Vec<u64>);

/// The signature of each of a query's columns, and of its filters' terms.
async fn signatures((engine, model, options): &(Engine, Model, RunOptions)) -> Result<Signatures> {
    let work = |model: crate::engine::Inspection| {
        let signatures = async move {
            model.prepare(None).await?;
            let query = model.plain_query().await?;
            let columns = query
                .schema()
                .fields()
                .iter()
                .zip(Origin::of_columns(&query));
            let filters = terms(&model, &query)
                .into_iter()
                .map(|term| term.origin.signature);
            Ok((
                columns
                    .map(|(field, origin)| (field.name().clone(), origin.signature))
                    .collect_vec(),
                filters.collect_vec(),
            ))
        };
        signatures.boxed()
    };
    Ok(engine.inspect(model, options, work).await?.0)
}
