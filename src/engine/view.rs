//! The empty table version that marks a name as a view or an external model.

use std::sync::Arc;

use super::Action;
use super::transaction::StagedWrite;
use crate::catalog::{Scope, TableName};
use crate::error::Result;
use crate::figures::Figures;
use crate::table::{NewSchema, QUERY, Staged, TRIAL};

/// Stages the marker, so that no reader mistakes the table's old rows for current ones.
/// Readers of the name get the rows of `query`, if there is one.
pub(super) async fn view_mark(
    scope: &Scope,
    table: &TableName,
    query: Option<String>,
    trial: bool,
) -> Result<StagedWrite> {
    let base = scope.version(table).await?;
    let location = scope.catalog().location(table)?;
    let mut staged = Staged::new(&location, base, NewSchema::View, scope.meter())?;
    staged.pin(QUERY, query)?;
    staged.pin(TRIAL, trial.then(|| "true".into()))?;
    Ok(StagedWrite {
        staged: Arc::new(staged),
        action: Action::View,
        rows: Figures::default(),
    })
}
