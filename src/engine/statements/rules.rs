//! Records a table's defaults, constraints and unique indexes, and enforces them on each change.

use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::{DFSchema, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use futures::future::BoxFuture;
use itertools::Itertools;

use crate::catalog::{Scope, TableName};
use crate::delta::find_field;
use crate::engine::model::Model;
use crate::engine::transaction::{Step, Transaction};
use crate::error::{Error, Result, show_row};
use crate::exec::{JoinKey, Planner};
use crate::scan::{FileSet, FileTable, IndexedKey};
use crate::sql::quote;
use crate::sql::statement::Rules;
use crate::strategy::repeated_key;
use crate::table::{FileSizes, Staged, TableVersion};
use crate::write::index::{Occasion, update_indexes};

pub(super) async fn record(rules: &Rules, staged: &mut Staged, planner: &Planner) -> Result<()> {
    for (_, value) in &rules.defaults {
        planner
            .expr("the default", value, &DFSchema::empty())
            .await?;
    }
    let mut keys = rules.unique.iter().flatten();
    if let Some(name) = keys.find(|name| find_field(staged.schema().fields(), name).is_none()) {
        return Err(Error::Config(format!(
            "the key names \"{name}\", which is not a column"
        )));
    }
    store(rules, staged)
}

/// Drops the indexes that the `model`'s config made and no longer lists.
pub(in crate::engine) fn drop_unlisted_indexes(model: &Model, staged: &mut Staged) -> Result<()> {
    let Some(listed) = &model.configured_indexes else {
        return Ok(());
    };
    let mut rules = parse(staged.pinned(Rules::SETTING))?;
    let before = rules.indexes.len();
    (rules.indexes).retain(|it| !it.configured || listed.iter().any(|name| it.is_named(name)));
    match rules.indexes.len() < before {
        true => store(&rules, staged),
        false => Ok(()),
    }
}

fn store(rules: &Rules, staged: &mut Staged) -> Result<()> {
    let text = serde_json::to_string(rules).map_err(Error::internal)?;
    staged.repin(Rules::SETTING, (*rules != Rules::default()).then_some(text))
}

pub(super) fn of(table: &TableVersion) -> Result<Rules> {
    parse(table.pinned(Rules::SETTING))
}

fn parse(text: Option<&str>) -> Result<Rules> {
    Rules::parse(text).map_err(Error::Config)
}

/// Values that no two rows may share. A key with a NULL in it repeats no other.
struct UniqueKey<'a> {
    /// What declares it, for messages.
    origin: String,
    /// How to remove it, for messages.
    way_out: String,
    /// Columns or SQL expressions.
    parts: &'a [String],
}

fn keys(rules: &Rules) -> Vec<UniqueKey<'_>> {
    let constraints = rules.unique.iter().map(|parts| UniqueKey {
        origin: "the unique key".into(),
        way_out: "create the table without that key".into(),
        parts,
    });
    let indexes = rules.indexes.iter().map(|index| UniqueKey {
        origin: format!("the unique index {}", index.name),
        way_out: match index.configured {
            true => "remove it from the config `indexes`".into(),
            false => format!(
                "remove what creates it, and run `drop index {}`",
                quote(&index.name)
            ),
        },
        parts: &index.keys,
    });
    let keys = constraints.chain(indexes);
    keys.unique_by(|key| key.parts).collect()
}

/// Refuses a step that breaks a rule of its table. Stored rows have passed already, so only those
/// that arrive are checked, against the stored ones with their keys. A new key is checked on all rows.
pub(in crate::engine) fn enforce<'a>(
    transaction: &'a Transaction,
    scope: &'a Scope,
    step: &'a Step,
) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let staged = &step.write.staged;
        let rules = parse(staged.pinned(Rules::SETTING))?;
        if rules == Rules::default() || staged.is_empty() {
            return Ok(());
        }
        let before = parse(staged.base().and_then(|base| base.pinned(Rules::SETTING)))?;
        // A key index pays only in a table that later runs add to.
        let model = transaction.model_of(&step.table);
        let uses_indexes = !transaction.is_dry
            && model.is_none_or(|it| it.key_index && (!it.is_table() || it.is_maintained_table()));
        let all = (staged.preview()?.files()).read_as(staged.schema().clone(), uses_indexes);
        let check = Check {
            planner: scope.planner(),
            table: &step.table,
            staged,
            sizes: model.map(|it| it.file_sizes).unwrap_or_default(),
            all: Arc::new(all),
            arrived: staged.preview_new_rows()?.files().clone(),
        };
        for column in &rules.not_null {
            check.not_null(column).await?;
        }
        let checked = keys(&before);
        for key in keys(&rules) {
            let is_new = checked.iter().all(|it| it.parts != key.parts);
            check.unique(&key, is_new).await?;
        }
        Ok(())
    })
}

struct Check<'a> {
    planner: Planner,
    table: &'a TableName,
    staged: &'a Arc<Staged>,
    sizes: FileSizes,
    /// The table after the change.
    all: Arc<FileSet>,
    arrived: Arc<FileSet>,
}

impl Check<'_> {
    fn scan(&self, files: FileTable) -> Result<LogicalPlanBuilder> {
        let name = TableReference::bare(self.table.name());
        let source = provider_as_source(Arc::new(files));
        Ok(LogicalPlanBuilder::scan(name, source, None)?)
    }

    async fn not_null(&self, column: &str) -> Result<()> {
        let Some((_, field)) = find_field(self.all.schema.fields(), column) else {
            return Ok(());
        };
        let rows = self.scan(FileTable::new(self.arrived.clone()))?;
        let nulls = rows.filter(ident(field.name()).is_null())?;
        let null = nulls.limit(0, Some(1))?.build()?;
        match self.planner.collect(null).await?.num_rows() {
            0 => Ok(()),
            _ => Err(Error::Constraint {
                table: self.table.to_string(),
                constraint: "not null".into(),
                row: vec![(column.to_owned(), "NULL".into())],
                message: format!("column \"{column}\" is declared NOT NULL, and would get a NULL"),
            }),
        }
    }

    async fn unique(&self, key: &UniqueKey<'_>, is_new: bool) -> Result<()> {
        // Even if no row arrives, since the change may drop a column.
        let parts = self.parts(key).await?;
        if !is_new && self.arrived.files.is_empty() {
            return Ok(());
        }
        let names = parts
            .iter()
            .filter_map(|part| Some(&part.try_as_col()?.name));
        let columns = names
            .unique()
            .filter_map(|name| self.all.schema.fields().find(name));
        let columns = columns.map(|(_, field)| field.clone()).collect_vec();
        let is_whole = is_new || self.arrived.files.len() == self.all.files.len();
        let names = columns.iter().map(|it| it.name().as_str()).collect_vec();
        if is_whole && self.all.is_unique(&names).await? {
            return Ok(());
        }
        let mut candidates = FileTable::new(self.all.clone());
        if !is_whole {
            let arrived = self.keyed(FileTable::new(self.arrived.clone()), &parts)?;
            let on =
                (columns.iter()).map(|field| JoinKey::equal(ident(field.name()), field.clone()));
            let on = on.collect_vec();
            candidates = self.planner.push_down_keys(arrived, on, candidates).await?;
        }
        let candidates = self.keyed(candidates, &parts)?;
        if let Some(values) = repeated_key(&self.planner, candidates, parts).await? {
            let row = key.parts.iter().cloned().zip(values).collect_vec();
            let (table, constraint) = (self.table.to_string(), key.origin.clone());
            let message = format!(
                "{constraint} of {table} is violated, so nothing is written: two rows would have {}. To allow that, {}",
                show_row(&row),
                key.way_out
            );
            return Err(Error::Constraint {
                table,
                constraint,
                row,
                message,
            });
        }
        self.index(&columns).await
    }

    async fn parts(&self, key: &UniqueKey<'_>) -> Result<Vec<Expr>> {
        let rows = self.scan(FileTable::new(self.all.clone()))?;
        let (origin, mut parts) = (
            format!("{} of {} needs", key.origin, self.table),
            Vec::new(),
        );
        for text in key.parts {
            let part = self
                .planner
                .column_or_expr(&origin, text, rows.schema())
                .await?;
            if part.is_volatile() || !part.any_column_refs() {
                return Err(Error::Config(format!(
                    "{origin} \"{text}\" to depend on the row's columns, and on nothing else"
                )));
            }
            parts.push(part);
        }
        Ok(parts)
    }

    /// The rows of `files` in which no part is NULL.
    fn keyed(&self, files: FileTable, parts: &[Expr]) -> Result<LogicalPlan> {
        let mut known = parts.iter().cloned().map(Expr::is_not_null);
        Ok(known
            .try_fold(self.scan(files)?, LogicalPlanBuilder::filter)?
            .build()?)
    }

    /// Indexes the key's columns for the next look-up, unless statistics prune them.
    async fn index(&self, columns: &[FieldRef]) -> Result<()> {
        let key = IndexedKey::new(columns.iter().map(|field| field.as_ref().clone()));
        let (state, key) = (
            &self.planner.state,
            key.filter(|_| self.all.indexes.is_some()),
        );
        update_indexes(
            state,
            self.staged,
            key.as_slice(),
            self.sizes,
            Occasion::Increment,
        )
        .await
    }
}
