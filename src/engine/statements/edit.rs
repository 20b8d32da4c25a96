//! Stages an `insert`, `update`, `delete` or `merge`: stored rows retire by address, and rows arrive.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, UInt32Type, UInt64Type};
use datafusion::common::{ScalarValue, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use futures::future::BoxFuture;
use itertools::Itertools;
use object_store::memory::InMemory;
use roaring::RoaringTreemap;

use super::narrow::narrow;
use super::{Executor, plan, rules};
use crate::catalog::{Scope, TableName, sql_type};
use crate::delta::{show_value, stored_schema};
use crate::engine::layout::layout;
use crate::engine::transaction::StagedWrite;
use crate::engine::{Action, Model};
use crate::error::{Error, Result, show_row};
use crate::exec::{Planner, Spool, conform};
use crate::figures::Figures;
use crate::scan::{FILE, FileTable, ROW};
use crate::sql;
use crate::sql::statement::{
    Edit, Effect, MATCHED, Query, SOURCE, Statement, TARGET, Table, TableColumn,
};
use crate::storage::Location;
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
            let proposal = StagedWrite::of(&writer.staged, action, written).await?;
            self.advance(statement, &table, proposal).await
        })
    }

    /// A temporary table is only a plan, so it gets its addresses as a table in memory that is never committed.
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

    fn apply(mut self, edit: &'a Edit) -> BoxFuture<'a, Result<Figures>> {
        Box::pin(async move {
            let (files, staged) = (self.stored.files(), &self.writer.staged);
            files.count_as_stored();
            staged.carry_state(crate::table::Edit::Rows).await?;
            if edit.deletes_all() {
                (0..files.files.len()).for_each(|file| staged.remove(file));
                return Ok(Figures {
                    rows_deleted: files.live_rows().await?,
                    ..Figures::default()
                });
            }
            let (mut arrive, mut updates, mut deletes) = (Vec::new(), Vec::new(), Vec::new());
            for effect in self.effects(edit).await? {
                match effect {
                    Effect::Insert(query) => {
                        arrive.push(self.typed(plan(&self.scope, query).await?)?);
                    }
                    Effect::Update(query) => {
                        let rows = self.narrowed(query).await?;
                        updates.push(self.planner.evaluate(self.typed(rows)?).await?);
                    }
                    Effect::Delete(query) => {
                        let rows = named(self.narrowed(query).await?, &address_fields())?;
                        deletes.push(self.planner.evaluate(rows).await?.plan());
                    }
                    Effect::Fail(clause, query) => self.refuse_any(clause, query).await?,
                }
            }
            let (mut retire, mut rows_updated) = (deletes, 0);
            if !updates.is_empty() {
                let updates = self.settled(Spool::concat(&updates)?, &retire).await?;
                rows_updated = updates.rows() as u64;
                retire.push(addresses(updates.plan())?);
                arrive.insert(0, conform(updates.plan(), self.stored.schema())?);
            }
            let mut arrive = arrive.into_iter().map(LogicalPlanBuilder::new);
            let arrive = match arrive.next() {
                Some(first) => Some(arrive.try_fold(first, |all, next| all.union(next.build()?))?),
                None => None,
            };
            let arrive = arrive.map(LogicalPlanBuilder::build).transpose()?;
            let arriving = self.writer.arrive(arrive.as_ref());
            let written = (self.writer).increment(files, &retire, arriving, Rewrite::AsNeeded);
            let (retired, arrived) = written.await?;
            Ok(Figures {
                rows_inserted: arrived.saturating_sub(rows_updated),
                rows_updated,
                rows_deleted: retired.saturating_sub(rows_updated),
                ..Figures::default()
            })
        })
    }

    /// The edit's queries, once the scope knows the tables that they read.
    async fn effects(&mut self, edit: &Edit) -> Result<Vec<Effect>> {
        let defaults = rules::of(self.stored)?.defaults;
        let columns = self
            .stored
            .schema()
            .fields()
            .iter()
            .map(|field| TableColumn {
                name: field.name().clone(),
                sql_type: (!field.data_type().is_nested()).then(|| sql_type(field.data_type())),
                default: (defaults.iter())
                    .find_map(|(name, value)| (name == field.name()).then(|| value.clone())),
            });
        let table = Table {
            columns: columns.collect(),
            address: [FILE, ROW],
        };
        self.scope = self.scope.with_local(TARGET, self.addressed()?);
        let Some(source) = edit.source(&table)? else {
            return Ok(edit.effects(&table, &[])?);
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
            let matched = self.narrowed(matched).await?;
            let matched = self.planner.evaluate(matched).await?;
            self.scope = self.scope.with_local(MATCHED, matched.plan());
        }
        Ok(edit.effects(&table, &names)?)
    }

    fn addressed(&self) -> Result<LogicalPlan> {
        let table = FileTable::new(self.stored.files().clone()).with_addresses();
        let source = provider_as_source(Arc::new(table));
        Ok(LogicalPlanBuilder::scan(TableReference::bare(TARGET), source, None)?.build()?)
    }

    async fn narrowed(&mut self, query: Query) -> Result<LogicalPlan> {
        let layout = &self.writer.layout;
        let indexed: &[String] = match layout.indexed_key {
            Some(_) => &layout.key_columns,
            None => &[],
        };
        let rows = plan(&self.scope, query).await?;
        let (rows, key) = narrow(&self.planner, rows, self.stored.files(), indexed).await?;
        if self.key.is_empty() {
            self.key = key;
        }
        Ok(rows)
    }

    /// `rows` under the names and types of the table's columns, and then of an address if they have one.
    fn typed(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let fields = self
            .stored
            .schema()
            .fields()
            .iter()
            .map(|it| it.as_ref().clone());
        named(rows, &fields.chain(address_fields()).collect_vec())
    }

    async fn refuse_any(&self, clause: &str, query: Query) -> Result<()> {
        let rows = plan(&self.scope, query).await?;
        let rows = named(rows, &[Field::new("message", DataType::Utf8View, true)])?;
        let rows = LogicalPlanBuilder::new(rows).limit(0, Some(1))?.build()?;
        let rows = self.planner.collect(rows).await?;
        let Some(message) = rows
            .column(0)
            .as_string_view_opt()
            .filter(|it| !it.is_empty())
        else {
            return Ok(());
        };
        let message = message
            .iter()
            .flatten()
            .map(|it| format!(": {it}"))
            .join("");
        Err(Error::Rows(format!(
            "a row of the merge into {} reached {clause} THEN ERROR{message}",
            self.table
        )))
    }

    /// `updates` with one row for each stored row. Two that disagree, or one beside a delete, are
    /// an error, where DuckDB would pick one.
    async fn settled(&self, mut updates: Spool, deletes: &[LogicalPlan]) -> Result<Spool> {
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
        plans.push((addresses(updates.plan())?, true));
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

fn address_fields() -> [Field; 2] {
    [
        Field::new(FILE, DataType::UInt32, true),
        Field::new(ROW, DataType::UInt64, true),
    ]
}

fn addresses(rows: LogicalPlan) -> Result<LogicalPlan> {
    conform(rows, &Schema::new(address_fields().to_vec()))
}

/// Gives the columns of `rows`, in order, the names of `fields`, and casts them as DuckDB does on an assignment.
fn named(rows: LogicalPlan, fields: &[Field]) -> Result<LogicalPlan> {
    let own = rows.schema().clone();
    let columns = own.iter().zip(fields).map(|(column, field)| {
        let (value, to) = (Expr::from(column), field.data_type());
        let value = match column.1.data_type() {
            from if from == to => value,
            DataType::Null => lit(ScalarValue::try_new_null(to)?),
            _ => sql::cast(value, &own, to)?,
        };
        Ok(value.alias(field.name()))
    });
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let rows = LogicalPlanBuilder::new(rows).project(columns)?.build()?;
    // A cast names the members of a list or map in its own way.
    conform(
        rows,
        &Schema::new(fields[..own.fields().len().min(fields.len())].to_vec()),
    )
}
