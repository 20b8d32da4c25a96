//! Keeps a table's column types in step with those of the files behind it.
//!
//! A CSV or JSON column with no value yet has no known type, and a model's column that comes from it
//! is *untyped*. Delta needs a type, so it gets a placeholder. The first real type replaces that,
//! and does not count as a schema change.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef, Fields, Schema, TimeUnit};
use datafusion::common::{DataFusionError, TableReference};
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::attempt::Attempt;
use super::model::Materialization;
use super::{Model, RunOptions};
use crate::catalog::{TableName, TypeMemory, UNTYPED};
use crate::delta::{find_field, stored_type, type_name};
use crate::error::{Error, Result, Warning};
use crate::scan::FileSet;
use crate::sql::Mistake;
use crate::sql::lineage::Origin;
use crate::strategy::{Evolution, OnSchemaChange, reconcile};
use crate::table::{Staged, TableVersion};

/// What a run has learnt of its untyped columns, by their names in lower case.
#[derive(Default)]
pub(super) struct Untyped {
    /// The columns of the model's query.
    selected: BTreeSet<String>,
    /// Those of them that come from a column with no value yet.
    still: BTreeSet<String>,
    /// The old and new type of each column that now has a real type, or in a snapshot a wider one.
    typed: HashMap<String, (DataType, DataType)>,
}

impl Model {
    /// `None` unless the model's table outlasts a run's files.
    pub(super) fn type_memory(&self, name: &TableName, options: &RunOptions) -> Option<TypeMemory> {
        use Materialization::*;
        let keeps_table = match self.materialization {
            Incremental(_) | Microbatch(_) => !options.full_refresh,
            Snapshot(_) => true,
            _ => return None,
        };
        Some(TypeMemory::of(keeps_table.then(|| name.clone())))
    }
}

/// One of the model's columns, and the table's of that name.
struct Column<'a> {
    selected: &'a FieldRef,
    stored: Option<&'a FieldRef>,
    origin: Origin,
}

impl Column<'_> {
    /// The stored column, if the model gives it another type.
    fn retyped(&self) -> Option<&FieldRef> {
        let selected = stored_type("", self.selected.data_type()).ok();
        self.stored
            .filter(|it| Some(it.data_type()) != selected.as_ref())
    }
}

impl Attempt {
    /// Compares the types of the model's `rows` with its table's. Tells whether the query must be planned again,
    /// since some of its files are to be read with other types.
    pub(super) fn settle_types<'a>(&'a self, rows: &'a LogicalPlan) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            let (types, table) = (&self.scope.types, self.scope.remembering_table().await?);
            let was_untyped = table
                .as_deref()
                .map(TableVersion::untyped_columns)
                .unwrap_or_default();
            if let (Materialization::Snapshot(_), Some(table)) =
                (&self.model.materialization, &table)
            {
                for (name, types) in self.wider_columns(rows, table).await? {
                    self.untyped.lock().typed.insert(name, types);
                }
            }
            let mut inputs = self.scope.inputs().into_values();
            if was_untyped.is_empty()
                && !inputs.any(|it| it.pinned(UNTYPED).is_some())
                && !types.any(|it| {
                    !(it.guessed.is_empty() && it.widened.is_empty() && it.untyped.is_empty())
                })
            {
                return Ok(false);
            }
            let mut columns = Vec::new();
            for (selected, origin) in rows.schema().fields().iter().zip(Origin::of_columns(rows)) {
                let stored = (table.as_ref())
                    .and_then(|it| find_field(it.schema().fields(), selected.name()));
                columns.push(Column {
                    selected,
                    stored: stored.map(|(_, field)| field),
                    origin,
                });
            }
            if let Some(table) = &table
                && self.adopt_stored_types(&columns, table.files()).await?
            {
                // The model's function may have run statements, which must not take effect twice.
                if let Some(retry) = types.memory.as_ref().and_then(|it| it.retry.as_ref()) {
                    retry.request();
                    return Err(Error::internal(
                        "the files must be read again, with the table's types",
                    ));
                }
                return Ok(true);
            }
            self.check_widenings(rows, &columns)?;
            for column in &columns {
                let name = column.selected.name().to_lowercase();
                let sources = &column.origin.sources;
                let is_untyped = sources.iter().any(|it| self.is_untyped(it));
                let was_untyped = was_untyped.contains(&name);
                // A table from before types were remembered lists no untyped columns.
                let may_be_blank =
                    was_untyped || sources.iter().any(|it| self.guessed(it).is_some());
                let mut typed = None;
                if let Some((stored, table)) = column.retyped().zip(table.as_ref())
                    && may_be_blank
                {
                    let (from, to) = (stored.data_type(), column.selected.data_type());
                    // A number such as `coalesce(rebate, 0)` had its type from the constant alone.
                    let was_provisional =
                        was_untyped && !is_untyped && from.is_numeric() && !from.is_floating();
                    let to = match was_provisional && to.is_numeric() {
                        true => to.clone(),
                        false => with_types(table.files(), stored.name().clone(), from, to).await?,
                    };
                    typed =
                        Some((from.clone(), stored_type(&name, &to)?)).filter(|it| it.0 != it.1);
                }
                let mut untyped = self.untyped.lock();
                untyped
                    .typed
                    .extend(typed.map(|types| (name.clone(), types)));
                untyped.still.extend(is_untyped.then(|| name.clone()));
                untyped.selected.insert(name);
            }
            Ok(false)
        })
    }

    fn is_untyped(&self, (scan, column): &(TableReference, String)) -> bool {
        match self.scope.types.of_scan(scan) {
            Some(source) => source.untyped.contains(column),
            None => self.scope.inputs().iter().any(|(name, table)| {
                name.reference() == *scan
                    && table.untyped_columns().contains(&column.to_lowercase())
            }),
        }
    }

    /// The type of a file's column, if it comes from the sample alone.
    fn guessed(&self, (scan, column): &(TableReference, String)) -> Option<DataType> {
        let source = self.scope.types.of_scan(scan)?;
        let found = source.guessed.iter().find(|(name, _)| name == column);
        found.map(|(_, data_type)| data_type.clone())
    }

    /// Reads a file's column with the table's type, if it is stored unchanged and no type is remembered for it.
    async fn adopt_stored_types(&self, columns: &[Column<'_>], files: &FileSet) -> Result<bool> {
        use DataType::*;
        let (types, mut has_adopted) = (&self.scope.types, false);
        for column in columns {
            let (Some(stored), Some(read)) = (column.retyped(), column.origin.unchanged()) else {
                continue;
            };
            let can_be_read = matches!(
                stored.data_type(),
                Utf8View | Boolean | Int64 | Float64 | Date32 | Timestamp(TimeUnit::Microsecond, _)
            );
            if let Some((memory, source)) = types.memory.as_ref().zip(types.of_scan(&read.0))
                && can_be_read
                && self.guessed(read).is_some()
                && !files.is_blank(stored.name()).await?
            {
                has_adopted |= memory.adopt(&source, &read.1, type_name(stored.data_type()));
            }
        }
        Ok(has_adopted)
    }

    /// Refuses a value that would widen a stored column's numbers to text, which sorts and compares differently.
    fn check_widenings(&self, rows: &LogicalPlan, columns: &[Column<'_>]) -> Result<()> {
        let may_retype =
            self.model.on_schema_change == OnSchemaChange::SyncAllColumns || self.model.is_mirror();
        let way_out = match self.model.materialization {
            Materialization::Snapshot(_) => "select it under another name",
            _ => "retype it with on_schema_change='sync_all_columns' or RunOptions::full_refresh",
        };
        for scan in crate::exec::scans(rows) {
            let Some(source) = self.scope.types.of_scan(&scan.table_name) else {
                continue;
            };
            for widening in &source.widened {
                let read = (scan.table_name.clone(), widening.column.clone());
                let mut fed = columns
                    .iter()
                    .filter(|it| it.origin.sources.contains(&read));
                let follows = |stored: &FieldRef| {
                    let name = stored.name().to_lowercase();
                    may_retype
                        || !widening.to.is_string() && self.untyped.lock().typed.contains_key(&name)
                };
                let refusing = fed.find_map(|it| it.retyped().filter(|it| !follows(it)));
                let is_text = widening.to.is_string();
                if let Some(stored) = refusing.filter(|_| is_text) {
                    let (name, kept) = (stored.name(), type_name(stored.data_type()));
                    let cause = format!(
                        "{widening}, and the table stores `{name}` as {kept}. Correct the file, say how it is written \
                         with nullstr, dateformat or decimal_separator, cast the column in the model, or {way_out}"
                    );
                    return Err(Error::file(widening.file(), cause));
                }
                if is_text || refusing.is_some() {
                    (self.scope.meter()).warn(Warning::file(widening.file(), widening));
                }
            }
        }
        Ok(())
    }

    /// Adds a hint to `error` if the SQL may treat a column as text that was only text while it had no value.
    pub(super) async fn blame_first_values(&self, error: Error) -> Error {
        let (origin, cause) = match &error {
            Error::Within { origin, cause } => (Some(origin.clone()), &**cause),
            other => (None, other),
        };
        let (wants_text, found) = match cause.sql_mistake() {
            Some(Mistake::UsedAsText(found)) => (true, type_name(found)),
            Some(Mistake::BadText(found)) => (false, type_name(found)),
            _ => return error,
        };
        let message = cause.to_string();
        let sources = self.scope.types.all();
        let firsts = (sources.iter().flat_map(|it| &it.first_values))
            .filter(|it| type_name(&it.to) == found)
            .unique_by(|it| it.column.clone())
            .collect_vec();
        let (facts, declared) = if firsts.is_empty() {
            let table = self.table().await.ok().flatten().filter(|_| wants_text);
            let Some(names) = table
                .map(|it| it.untyped_columns())
                .filter(|it| !it.is_empty())
            else {
                return error;
            };
            let names = names.iter().join("`, `");
            let facts = format!(
                "the last run had no value for `{names}`, and a first one gives a file's column its type"
            );
            (facts, "'column': 'varchar'".to_owned())
        } else {
            let mut facts = firsts.iter().map(|it| format!("{}: {it}", it.file()));
            let mut declared = firsts
                .iter()
                .map(|it| format!("'{}': 'varchar'", it.column));
            (facts.join("; "), declared.join(", "))
        };
        let cause = DataFusionError::Plan(format!(
            "{facts}. If text is meant, give read_csv or read_json types={{{declared}}}. \
             If not, change the SQL that treats it as text: {message}"
        ));
        let cause = Error::from(match error.sql_position() {
            Some(position) => position.attach(cause),
            None => cause,
        });
        match origin {
            Some(origin) => cause.within(origin),
            None => cause,
        }
    }

    /// Like [`reconcile`], but a column that is untyped on either side has not changed.
    pub(super) fn reconcile(
        &self,
        stored: &Schema,
        selected: &Schema,
        mode: OnSchemaChange,
        keeps_missing: bool,
    ) -> Result<Evolution> {
        let untyped = self.untyped.lock();
        let table = each_type(stored, |field| {
            let (from, to) = untyped.typed.get(&field.name().to_lowercase())?;
            (from == field.data_type()).then(|| to.clone())
        });
        let model = each_type(selected, |field| {
            let is_untyped = untyped.still.contains(&field.name().to_lowercase());
            let (_, own) = find_field(table.fields(), field.name())?;
            (is_untyped && *field.data_type() == DataType::Utf8View)
                .then(|| own.data_type().clone())
        });
        let mut evolution = reconcile(&table, &model, mode, keeps_missing)?;
        // Other readers refuse a file whose column has another type than the table's.
        evolution.rewrite |= table.fields() != stored.fields();
        Ok(evolution)
    }

    /// Records the files' types and the untyped columns in the table's next version.
    pub(super) async fn record_types(&self, staged: &mut Staged, keeps_rows: bool) -> Result<()> {
        self.scope.remember_types(staged).await?;
        let kept = staged.base().filter(|_| keeps_rows).cloned();
        let before = kept
            .as_deref()
            .map(TableVersion::untyped_columns)
            .unwrap_or_default();
        let untyped = self.untyped.lock();
        let has_type = |name: &String| {
            let stored = kept
                .as_ref()
                .and_then(|it| find_field(it.schema().fields(), name));
            !before.contains(name) && stored.is_some_and(|(_, it)| !it.data_type().is_string())
        };
        let is_stored = |name: &&String| find_field(staged.schema().fields(), name).is_some();
        let names = untyped.still.iter().filter(|name| !has_type(name));
        let names = names.chain(before.difference(&untyped.selected));
        let names: BTreeSet<_> = names.filter(is_stored).collect();
        let text = serde_json::to_string(&names).map_err(Error::internal)?;
        let text = (!names.is_empty()).then_some(text);
        staged.repin(UNTYPED, text)
    }
}

/// `schema`, with each column retyped for which `other` gives a type.
fn each_type(schema: &Schema, other: impl Fn(&FieldRef) -> Option<DataType>) -> Schema {
    let fields = schema.fields().iter().map(|field| match other(field) {
        Some(data_type) => with_type(field, data_type),
        None => field.clone(),
    });
    Schema::new(fields.collect::<Fields>())
}

pub(super) fn with_type(field: &FieldRef, data_type: DataType) -> FieldRef {
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// The `stored` type at `path`, with the `selected` type for each part that is all NULL and has a placeholder type.
fn with_types<'a>(
    files: &'a FileSet,
    path: String,
    stored: &'a DataType,
    selected: &'a DataType,
) -> BoxFuture<'a, Result<DataType>> {
    use DataType::*;
    Box::pin(async move {
        Ok(match (stored, selected) {
            (Struct(own), Struct(other)) => {
                let mut fields = Vec::new();
                for field in own {
                    let other = find_field(other, field.name()).map_or(field, |(_, other)| other);
                    let path = format!("{path}.{}", field.name());
                    let next = with_types(files, path, field.data_type(), other.data_type());
                    fields.push(with_type(field, next.await?));
                }
                Struct(fields.into())
            }
            (List(own), List(other)) => {
                let next = with_types(files, path, own.data_type(), other.data_type());
                List(with_type(own, next.await?))
            }
            // A bare NULL is stored as an integer.
            (Utf8 | Utf8View | Int32, _) if !selected.is_null() && selected != stored => {
                match files.is_blank(&path).await? {
                    true => selected.clone(),
                    false => stored.clone(),
                }
            }
            _ => stored.clone(),
        })
    })
}
