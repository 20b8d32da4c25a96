//! `create`, `alter` and `drop`.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion::logical_expr::{EmptyRelation, LogicalPlan};
use futures::future::BoxFuture;

use super::{Executor, Output, counted, nothing, plan, rules, taken};
use crate::catalog::{RelationKind, TableName};
use crate::delta::{find_field, stored_schema};
use crate::engine::Action;
use crate::engine::transaction::StagedWrite;
use crate::engine::view::view_mark;
use crate::error::{Error, Result};
use crate::exec::conform;
use crate::figures::Figures;
use crate::sql::statement::{Existing, Rules, Statement, TableBody};
use crate::table::NewSchema;
use crate::write::Writer;

impl<'a> Executor<'a> {
    pub(super) fn define(self, statement: &'a Arc<Statement>) -> BoxFuture<'a, Result<Output>> {
        Box::pin(async move {
            match &**statement {
                Statement::CreateTable {
                    name,
                    existing,
                    temporary: true,
                    body,
                } => return self.create_temporary(name, *existing, body).await,
                Statement::CreateTable {
                    name,
                    existing,
                    body,
                    ..
                } => {
                    let table = self.table(name)?;
                    if self
                        .may_create(&table, RelationKind::Table, *existing)
                        .await?
                    {
                        let write = self.create_table(&table, body).await?;
                        return counted(self.advance(statement, &table, write).await?);
                    }
                }
                Statement::CreateView {
                    name,
                    existing,
                    query,
                } => {
                    let table = self.table(name)?;
                    if self
                        .may_create(&table, RelationKind::View, *existing)
                        .await?
                    {
                        self.scope.describe(self.scope.plan(query).await?)?;
                        let trial = self.transaction.trial;
                        let mark =
                            view_mark(self.scope, &table, Some(query.clone()), trial).await?;
                        self.advance(statement, &table, mark).await?;
                    }
                }
                Statement::AddColumn {
                    table,
                    column,
                    data_type,
                    if_not_exists,
                } => {
                    let table = self.table(table)?;
                    let added = self.add_column(&table, column, data_type, *if_not_exists);
                    self.advance(statement, &table, added.await?).await?;
                }
                Statement::Drop {
                    name,
                    is_view,
                    if_exists,
                } => self.drop(statement, name, *is_view, *if_exists).await?,
                Statement::CreateIndex {
                    table,
                    index,
                    if_not_exists,
                } => {
                    self.create_index(statement, table, index, *if_not_exists)
                        .await?
                }
                Statement::DropIndex(name) => self.drop_index(statement, name).await?,
                Statement::CreateSchema(name) => {
                    let schema = self.schema(name)?;
                    self.record_schema(&schema, true).await?;
                }
                Statement::DropSchema { name, cascade } => self.drop_schema(name, *cascade).await?,
                _ => {}
            }
            Ok(nothing())
        })
    }

    async fn may_create(
        self,
        table: &TableName,
        wanted: RelationKind,
        existing: Existing,
    ) -> Result<bool> {
        let version = self.scope.version(table).await?;
        // An ordinary run does not see a table that a trial run built.
        let Some(version) =
            version.filter(|it| it.is_readable() && (self.transaction.trial || !it.is_trial()))
        else {
            return Ok(true);
        };
        let kind = if version.is_view() { "view" } else { "table" };
        match existing {
            Existing::Keep => Ok(false),
            Existing::Refuse => Err(taken(kind, table)),
            Existing::Replace if version.is_view() == (wanted == RelationKind::View) => Ok(true),
            Existing::Replace => Err(Error::Config(format!("{table} is a {kind}; drop it first"))),
        }
    }

    async fn rows_of(self, body: &TableBody) -> Result<LogicalPlan> {
        match body {
            TableBody::Rows(query) | TableBody::Renamed(query, _) => {
                plan(self.scope, query.clone()).await
            }
            TableBody::Columns(columns, _) => {
                let fields = columns
                    .iter()
                    .map(|it| Field::new(&it.0, it.1.clone(), true));
                let schema = stored_schema(&Schema::new(fields.collect::<Fields>()))?;
                Ok(LogicalPlan::EmptyRelation(EmptyRelation {
                    produce_one_row: false,
                    schema: Arc::new(schema.try_into()?),
                }))
            }
        }
    }

    async fn rules_of(self, body: &TableBody) -> Result<Rules> {
        let catalog = self.scope.catalog();
        match body {
            TableBody::Columns(_, rules) => Ok(rules.clone()),
            TableBody::Renamed(_, former) if catalog.temporary_table(former).is_none() => {
                rules::of(&*self.stored(&self.table(former)?).await?)
            }
            _ => Ok(Rules::default()),
        }
    }

    async fn create_table(self, table: &TableName, body: &TableBody) -> Result<StagedWrite> {
        let rows = self.rows_of(body).await?;
        let schema = stored_schema(rows.schema().as_arrow())?;
        let mut writer = self
            .writer(table, NewSchema::Replace(schema.clone()))
            .await?;
        let declared = self.rules_of(body).await?;
        if let Some(staged) = Arc::get_mut(&mut writer.staged) {
            rules::record(&declared, staged, &self.scope.planner()).await?;
        }
        let written = writer.build(&conform(rows, &schema)?).await;
        let rows = written.map(|rows_inserted| Figures {
            rows_inserted,
            ..Figures::default()
        });
        StagedWrite::of(&writer.staged, Action::Built, rows).await
    }

    async fn create_temporary(
        self,
        name: &[String],
        existing: Existing,
        body: &TableBody,
    ) -> Result<Output> {
        let catalog = self.scope.catalog();
        let Some(name) = catalog.temporary_name(name) else {
            return Err(Error::Config(
                "a temporary table has no schema; give it a bare name".into(),
            ));
        };
        if matches!(body, TableBody::Columns(_, rules) if *rules != Rules::default()) {
            return Err(Error::unsupported(
                "a temporary table with defaults or constraints is not supported",
            ));
        }
        let exists = catalog.temporary.read().contains_key(&name);
        match (exists, existing) {
            (true, Existing::Refuse) => return Err(taken("table", name)),
            (true, Existing::Keep) => return Ok(nothing()),
            _ => {}
        }
        let rows = self.scope.planner().hold(self.rows_of(body).await?).await?;
        catalog.temporary.write().insert(name, rows.plan());
        Ok((super::count(rows.rows() as u64)?, Figures::default()))
    }

    async fn add_column(
        self,
        table: &TableName,
        column: &str,
        data_type: &DataType,
        if_not_exists: bool,
    ) -> Result<StagedWrite> {
        let mut fields = self.stored(table).await?.schema().fields().to_vec();
        if !(if_not_exists && find_field(&fields.clone().into(), column).is_some()) {
            fields.push(Arc::new(Field::new(column, data_type.clone(), true)));
        }
        let next = NewSchema::Keep(stored_schema(&Schema::new(fields))?);
        let Writer { staged, .. } = self.writer(table, next).await?;
        let action = Action::Incremented {
            strategy: "add columns".into(),
        };
        let kept = staged.carry_state(crate::table::Edit::Rows).await;
        StagedWrite::of(&staged, action, kept.map(|()| Figures::default())).await
    }

    /// Stages a version that marks the table as dropped, so that the one before can be restored.
    async fn drop(
        self,
        statement: &Arc<Statement>,
        name: &[String],
        is_view: bool,
        if_exists: bool,
    ) -> Result<()> {
        let catalog = self.scope.catalog();
        if let Some(name) = catalog.temporary_name(name)
            && catalog.temporary.write().remove(&name).is_some()
        {
            return Ok(());
        }
        let table = self.table(name)?;
        match self
            .scope
            .version(&table)
            .await?
            .filter(|it| it.is_readable())
        {
            None if if_exists => Ok(()),
            None => Err(self.scope.missing(&table)),
            Some(version) if version.is_view() != is_view => {
                let kind = if is_view { "table" } else { "view" };
                Err(Error::Config(format!(
                    "{table} is a {kind}; write `drop {kind}`"
                )))
            }
            Some(_) => {
                let mut mark = view_mark(self.scope, &table, None, self.transaction.trial).await?;
                mark.action = Action::Incremented {
                    strategy: "drop".into(),
                };
                self.advance(statement, &table, mark).await.map(drop)
            }
        }
    }

    /// Some table's name in the schema that `name` stands for.
    pub(super) fn schema(self, name: &[String]) -> Result<TableName> {
        let parts = [name, &["table".to_owned()]].concat();
        self.scope.catalog().complete(&parts)
    }

    /// The project's own views stay, since its files define them.
    async fn drop_schema(self, name: &[String], cascade: bool) -> Result<()> {
        let schema = self.schema(name)?;
        let inside = self
            .scope
            .relations(schema.database(), Some(schema.schema()));
        for (table, kind) in inside.await? {
            if !self
                .scope
                .version(&table)
                .await?
                .is_some_and(|it| it.is_readable())
            {
                continue;
            } else if !cascade {
                return Err(Error::Config(format!(
                    "the schema {} still holds {table}; add `cascade` to drop all that it holds",
                    name.join(".")
                )));
            }
            let statement = Arc::new(Statement::Drop {
                name: table.parts().to_vec(),
                is_view: kind == RelationKind::View,
                if_exists: true,
            });
            self.run(&statement).await?;
        }
        self.record_schema(&schema, false).await
    }

    async fn record_schema(self, schema: &TableName, exists: bool) -> Result<()> {
        match self.is_dry() {
            true => Ok(()),
            false => self.scope.catalog().record_schema(schema, exists).await,
        }
    }

    /// Whether no commit will follow, so that nothing but staged files may be written.
    pub(super) fn is_dry(self) -> bool {
        self.transaction.is_dry || crate::table::Sandbox::of(self.scope.state()).is_some()
    }
}
