//! Runs an `insert`, `update`, `delete` or `merge`, and stages the change that it makes.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{UInt32Type, UInt64Type};
use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use futures::future::BoxFuture;
use itertools::Itertools;
use object_store::memory::InMemory;
use roaring::RoaringTreemap;

use super::{Executor, plan, rules};
use crate::catalog::{Scope, TableName, sql_type};
use crate::delta::{show_value, stored_schema};
use crate::engine::attempt::write_change;
use crate::engine::layout::layout;
use crate::engine::transaction::StagedWrite;
use crate::engine::{Action, Model};
use crate::error::{Error, Result, show_row};
use crate::exec::{Planner, Spool, conform, select};
use crate::figures::Figures;
use crate::scan::{FILE, FileTable, ROW};
use crate::sql::statement::{
    self, Edit, Effect, MATCHED, Query, SOURCE, Statement, TARGET, Table, TableColumn,
};
use crate::storage::Location;
use crate::strategy::Effects;
use crate::table::{NewSchema, Staged, TableVersion};
use crate::write::{Rewrite, Writer};

impl<'a> Executor<'a> {
    pub(super) fn edit(
        self,
        statement: &'a Arc<Statement>,
        edit: &'a Edit,
    ) -> BoxFuture<'a, Result<Figures>> {
        Box::pin(async move {
            if let Some((name, rows)) = self.scope.catalog().temporary_table(&edit.table) {
                return self.edit_temporary(edit, name, rows).await;
            }
            let table = self.table(&edit.table)?;
            let stored = self.stored(&table).await?;
            let next = NewSchema::Keep(stored.schema().clone());
            let writer = self.writer(&table, next).await?;
            let written = Editor::new(self.scope, &table, &stored, &writer)
                .apply(edit)
                .await;
            let action = Action::Incremented {
                strategy: edit.verb().into(),
            };
            let write = StagedWrite::of(&writer.staged, action, written).await?;
            self.advance(statement, &table, write).await
        })
    }

    /// A temporary table is only a plan, whose rows have no addresses. So it is first written to memory as a table.
    async fn edit_temporary(self, edit: &Edit, name: String, rows: LogicalPlan) -> Result<Figures> {
        let (scope, table) = (self.scope, TableName::new("temp", "main", &name)?);
        let schema = stored_schema(rows.schema().as_arrow())?;
        let model = Model::sql(table.clone(), "");
        let layout = Arc::new(layout(&model, None, &scope.planner(), &schema).await?);
        let memory = Location::new(Arc::new(InMemory::new()), "temporary".into());
        let writer = |base, next| {
            Ok::<_, Error>(Writer {
                state: scope.state().clone(),
                staged: Arc::new(Staged::new(&memory, base, next, &Arc::default())?),
                layout: layout.clone(),
            })
        };
        let before = writer(None, NewSchema::Replace(schema.clone()))?;
        before.build(&conform(rows, &schema)?).await?;
        let before = before.staged.next().await?;
        let after = writer(Some(before.clone()), NewSchema::Keep(schema))?;
        Editor::new(scope, &table, &before, &after)
            .apply(edit)
            .await?;
        let rows = Scope::scan(&table, &after.staged.preview()?)?;
        scope.catalog().temporary.write().insert(name, rows);
        Ok(Figures::default())
    }
}

struct Editor<'a> {
    /// Knows the names that the edit's queries use.
    scope: Scope,
    planner: Planner,
    table: &'a TableName,
    stored: &'a TableVersion,
    writer: &'a Writer,
    /// The stored columns that the statement matches on, as far as they are known.
    key: Vec<String>,
}

impl<'a> Editor<'a> {
    fn new(
        scope: &Scope,
        table: &'a TableName,
        stored: &'a TableVersion,
        writer: &'a Writer,
    ) -> Self {
        Self {
            scope: scope.clone(),
            planner: scope.planner(),
            table,
            stored,
            writer,
            key: Vec::new(),
        }
    }

    fn apply(self, edit: &'a Edit) -> BoxFuture<'a, Result<Figures>> {
        Box::pin(async move {
            let staged = self.writer.staged.clone();
            let figures = self.change_rows(edit).await?;
            // A hook that finds nothing to change leaves the table equal to its query.
            let edit = match staged.is_empty() {
                true => crate::table::Edit::Layout,
                false => crate::table::Edit::Rows,
            };
            staged.carry_state(edit).await.map(|()| figures)
        })
    }

    fn change_rows(mut self, edit: &'a Edit) -> BoxFuture<'a, Result<Figures>> {
        Box::pin(async move {
            let (files, staged) = (self.stored.files(), &self.writer.staged);
            files.count_as_stored();
            if edit.deletes_all() {
                (0..files.files.len()).for_each(|file| staged.remove(file));
                return Ok(Figures {
                    rows_deleted: files.live_rows().await?,
                    ..Figures::default()
                });
            }
            let schema = self.stored.schema().clone();
            let mut effects = Effects::new(self.planner.clone(), self.table.to_string(), schema);
            match self.effect(edit).await? {
                Effect::Rows(action @ statement::Action::Insert, query) => {
                    effects.add(action, plan(&self.scope, query).await?).await?;
                }
                Effect::Rows(action, query) => {
                    effects.add(action, self.pruned(query).await?).await?
                }
                Effect::Merge(clauses, kinds) => {
                    for (when, query, names) in kinds {
                        let rows = self.scope.plan_parsed(query).await?;
                        let columns = rows.schema().columns().into_iter().zip(names);
                        let columns = columns.map(|(own, it)| {
                            Expr::Column(own).alias_qualified(it.relation, it.name)
                        });
                        let rows = LogicalPlanBuilder::new(rows).project(columns)?.build()?;
                        effects.merge(&clauses, when, rows).await?;
                    }
                }
            }
            if !effects.updates.is_empty() {
                let updates = Spool::concat(&effects.updates)?;
                effects.updates = vec![self.deduplicated(updates, &effects.deletes).await?];
            }
            write_change(
                self.writer,
                files,
                effects.into_change()?,
                0,
                Rewrite::AsNeeded,
            )
            .await
        })
    }

    /// Registers the tables that the edit's queries read, and then asks for those queries.
    async fn effect(&mut self, edit: &Edit) -> Result<Effect> {
        let rules = rules::of(self.stored)?;
        let columns = self
            .stored
            .schema()
            .fields()
            .iter()
            .map(|field| TableColumn {
                name: field.name().clone(),
                sql_type: (!field.data_type().is_nested()).then(|| sql_type(field.data_type())),
                default: rules.default_of(field.name()).map(str::to_owned),
            });
        let table = Table {
            columns: columns.collect(),
            address: [FILE, ROW],
        };
        self.scope = self.scope.with_local(TARGET, self.addressed()?);
        let Some(source) = edit.source(&table)? else {
            return Ok(edit.effect(&table, &[])?);
        };
        let mut source = plan(&self.scope, source).await?;
        let names = source.schema().fields().iter().map(|it| it.name().clone());
        let (names, matched) = (names.collect_vec(), edit.matched());
        // A merge reads both of these once for each clause.
        if matched.is_some() {
            source = self.planner.evaluate(source).await?.plan();
        }
        self.scope = self.scope.with_local(SOURCE, source);
        if let Some(matched) = matched {
            let matched = self.pruned(matched).await?;
            let matched = self.planner.evaluate(matched).await?;
            self.scope = self.scope.with_local(MATCHED, matched.plan());
        }
        Ok(edit.effect(&table, &names)?)
    }

    fn addressed(&self) -> Result<LogicalPlan> {
        let table = FileTable::new(self.stored.files().clone()).with_addresses();
        let source = provider_as_source(Arc::new(table));
        Ok(LogicalPlanBuilder::scan(TableReference::bare(TARGET), source, None)?.build()?)
    }

    /// The plan of `query`, whose scan of the table is pruned by the keys that it is joined to.
    async fn pruned(&mut self, query: Query) -> Result<LogicalPlan> {
        let table = FileTable::new(self.stored.files().clone()).with_addresses();
        let rows = plan(&self.scope, query).await?;
        let (rows, key) = (self.planner.push_down_join_keys(rows, TARGET, table)).await?;
        if self.key.is_empty() {
            self.key = key;
        }
        Ok(rows)
    }

    /// `updates` with one row for each stored row. Two that disagree, or one beside a delete, are
    /// an error, where DuckDB would pick one.
    async fn deduplicated(&self, mut updates: Spool, deletes: &[LogicalPlan]) -> Result<Spool> {
        let mut conflict = self.conflict(&updates, deletes).await?;
        if conflict.is_some() {
            let distinct = LogicalPlanBuilder::new(updates.plan())
                .distinct()?
                .build()?;
            updates = self.planner.evaluate(distinct).await?;
            conflict = self.conflict(&updates, deletes).await?;
        }
        let Some((file, row)) = conflict else {
            return Ok(updates);
        };
        let fields = self.stored.schema().fields().iter();
        let key = match self.key.is_empty() {
            true => fields.take(3).map(|field| field.name().clone()).collect(),
            false => self.key.clone(),
        };
        let stored = LogicalPlanBuilder::new(self.addressed()?)
            .filter(ident(FILE).eq(lit(file)).and(ident(ROW).eq(lit(row))))?
            .project(key.iter().map(ident).collect_vec())?;
        let stored = self.planner.collect(stored.build()?).await?;
        let values = key
            .iter()
            .zip(stored.columns())
            .filter(|it| !it.1.is_empty());
        let key = values
            .map(|(name, value)| (name.clone(), show_value(value, 0).to_string()))
            .collect_vec();
        let table = self.table.to_string();
        let message = format!(
            "more than one source row changes the row of {table} with {}, each in its own way; make the source give each key once",
            show_row(&key)
        );
        Err(Error::DuplicateKey {
            table,
            key,
            message,
        })
    }

    /// The address of a row that is updated twice, or both updated and deleted.
    async fn conflict(
        &self,
        updates: &Spool,
        deletes: &[LogicalPlan],
    ) -> Result<Option<(u32, u64)>> {
        let mut seen = RoaringTreemap::new();
        let mut plans = deletes.iter().map(|it| (it.clone(), false)).collect_vec();
        let addresses = select(updates.plan(), vec![ident(FILE), ident(ROW)])?;
        plans.push((addresses.build()?, true));
        for (rows, is_update) in plans {
            let rows = self.planner.collect(rows).await?;
            let files = rows.column(0).as_primitive::<UInt32Type>().values();
            let numbers = rows.column(1).as_primitive::<UInt64Type>().values();
            for (&file, &row) in files.iter().zip(numbers) {
                if !seen.insert((u64::from(file) << 40) | row) && is_update {
                    return Ok(Some((file, row)));
                }
            }
        }
        Ok(None)
    }
}
