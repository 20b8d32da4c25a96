//! Writes a view's state tables, as the rows of any table are written.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::logical_expr::ident;
use futures::future::{BoxFuture, join_all};

use super::Model;
use super::attempt::{Attempt, arrivals, write_change};
use super::layout::layout;
use crate::delta::stored_schema;
use crate::error::{Error, Result};
use crate::ivm::{StateChange, StateEdit};
use crate::strategy::{Auto, Change};
use crate::table::{Layout, NewSchema, Staged, StagedState, StateTable, TableVersion};
use crate::write::{Rewrite, Writer};

impl Attempt {
    /// Applies `changes` to the `stored` state tables, all at once, and lists the results.
    pub async fn write_state_tables(
        &self,
        state: &StagedState,
        changes: Vec<StateChange>,
        stored: &BTreeMap<String, Arc<TableVersion>>,
    ) -> Result<BTreeMap<String, StateTable>> {
        let writes = changes.into_iter().map(|change| {
            let stored = stored.get(&change.id).cloned();
            self.write_state_table(state, change, stored)
        });
        // Each runs to its end, so that `state` knows of every file.
        let written = join_all(writes.collect::<Vec<_>>()).await;
        written.into_iter().collect()
    }

    fn write_state_table<'a>(
        &'a self,
        state: &'a StagedState,
        StateChange { id, key, edit }: StateChange,
        stored: Option<Arc<TableVersion>>,
    ) -> BoxFuture<'a, Result<(String, StateTable)>> {
        Box::pin(async move {
            let (writer, written) = match (edit, stored) {
                (StateEdit::Replace(rows), _) => {
                    let rows = self.scope.analyze(rows)?;
                    let schema = stored_schema(rows.schema().as_arrow())?;
                    let rows = arrivals(&Auto, rows, &schema)?;
                    let staged = state.start(None, NewSchema::Replace(schema))?;
                    let writer = self.state_writer(staged, &key).await?;
                    let written = writer.build(&rows).await.map(drop);
                    (writer, written)
                }
                (StateEdit::Update { retire, arrive }, Some(stored)) => {
                    let (files, schema) = (stored.files(), stored.schema());
                    let mut change = Change::none().retire(retire)?;
                    change.arrive = Some(arrivals(&Auto, self.scope.analyze(arrive)?, schema)?);
                    let staged = state.start(Some(stored.clone()), NewSchema::Keep(schema.clone()));
                    let writer = self.state_writer(staged?, &key).await?;
                    let rewrite = match files.live_rows().await? < writer.layout.small_rows {
                        true => Rewrite::InOrder,
                        false => Rewrite::AsNeeded,
                    };
                    let written = write_change(&writer, files, change, 0, rewrite).await;
                    (writer, written.map(drop))
                }
                (StateEdit::Keep, Some(stored)) => return Ok((id, StateTable::of(&stored))),
                (_, None) => return Err(Error::internal(format!("there is no state table {id}"))),
            };
            let listed = state.finish(&writer.staged);
            Ok((id, written.and(listed)?))
        })
    }

    async fn state_writer(&self, staged: Staged, key: &[String]) -> Result<Writer> {
        let sizes = self.model.file_sizes;
        let settings = Model::sql(self.name.clone(), "")
            .cluster_by_exprs(key.iter().map(ident))
            .file_sizes(sizes);
        let layout = Layout {
            // No other tool reads it, so a rewrite pays only while it costs no more than a look-up.
            small_rows: sizes.page_rows as u64,
            ..layout(&settings, None, &self.planner(), staged.schema()).await?
        };
        Ok(Writer {
            state: self.scope.state().clone(),
            staged: Arc::new(staged),
            layout: Arc::new(layout),
        })
    }
}
