//! Decides a table's next schema when a model's columns have changed.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use itertools::Itertools;

use crate::delta::{check_distinct_names, find_field, stored_schema, stored_type, type_name};
use crate::error::{Error, Result, Warning};
use crate::sql::is_json_and_text;
use crate::write::Rewrite;

/// What an incremental run does when the model's columns differ from the table's.
///
/// A field inside a struct counts as a column. No mode rounds or cuts a value: one that the
/// column's type cannot hold fails the run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnSchemaChange {
    /// The table stays as it is. New columns are left out, with a warning.
    #[default]
    Ignore,
    /// Any difference fails the run.
    Fail,
    /// New columns are added, NULL in the stored rows. Removed ones stay, NULL in new rows.
    AppendNewColumns,
    /// The table takes the model's columns and types. Dropping or retyping one rewrites it.
    SyncAllColumns,
}

/// The table's next schema, and how it differs from the stored one.
#[derive(Debug)]
pub(crate) struct Evolution {
    pub schema: SchemaRef,
    /// Whether the stored files hold columns or types that `schema` lacks. They must then be
    /// rewritten, or a column that is dropped and added again would bring its old values back.
    pub rewrite: bool,
    /// The columns of `schema` that are new.
    pub added: Vec<String>,
    /// The columns of `schema` that the model does not select.
    pub missing: Vec<String>,
    /// Each column whose type differs, with both types.
    pub retyped: Vec<String>,
    pub warnings: Vec<Warning>,
}

impl Evolution {
    pub fn unchanged(schema: SchemaRef) -> Self {
        Self {
            schema,
            rewrite: false,
            added: Vec::new(),
            missing: Vec::new(),
            retyped: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn rewritten_files(&self) -> Rewrite {
        match self.rewrite {
            true => Rewrite::All,
            false => Rewrite::AsNeeded,
        }
    }
}

/// `keeps_missing` says that the strategy can do without a stored column under `Ignore`. If the
/// model also has a new column, that looks like a rename, which would lose values and is refused.
pub(crate) fn reconcile(
    table: &Schema,
    model: &Schema,
    mode: OnSchemaChange,
    keeps_missing: bool,
) -> Result<Evolution> {
    check_distinct_names(model.fields())?;
    let mut diff = SchemaDiff {
        mode,
        ..SchemaDiff::default()
    };
    let fields = diff.fields("", table.fields(), model.fields());
    let absent_from = |schema: &Schema| -> Vec<String> {
        let names = fields.iter().map(|field| field.name().clone());
        (names.filter(|name| find_field(schema.fields(), name).is_none())).collect()
    };
    let (missing, added) = (absent_from(model), absent_from(table));
    let mut warnings = Vec::new();
    let refuse = |way_out: &str| {
        Err(Error::SchemaChange(format!(
            "the model's columns differ from the table's ({}); {way_out}",
            diff.summary()
        )))
    };
    let changed = !(diff.added.is_empty() && diff.removed.is_empty() && diff.retyped.is_empty());
    match mode {
        OnSchemaChange::Fail if changed => {
            return refuse(
                "on_schema_change is 'fail', so run with RunOptions::full_refresh, or set it to 'append_new_columns' or 'sync_all_columns'",
            );
        }
        OnSchemaChange::Ignore
            if !(diff.removed.is_empty()
                || keeps_missing && diff.removed == missing && diff.added.is_empty()) =>
        {
            return refuse(
                "select the removed columns again, set on_schema_change to 'append_new_columns' to keep them or \
                 'sync_all_columns' to drop them, or run with RunOptions::full_refresh",
            );
        }
        OnSchemaChange::Ignore => {
            if !diff.added.is_empty() {
                warnings.push(Warning::NewColumnsIgnored(diff.added.clone()));
            }
            if !missing.is_empty() {
                warnings.push(Warning::ColumnsNotSelected(missing.clone()));
            }
        }
        _ => {}
    }
    let rewrite = mode == OnSchemaChange::SyncAllColumns
        && !(diff.removed.is_empty() && diff.retyped.is_empty());
    Ok(Evolution {
        schema: stored_schema(&Schema::new(fields))?,
        rewrite,
        added,
        missing,
        retyped: diff.retyped,
        warnings,
    })
}

/// Compares the table's fields with the model's, at every depth, and builds the next ones.
#[derive(Default)]
struct SchemaDiff {
    mode: OnSchemaChange,
    added: Vec<String>,
    removed: Vec<String>,
    retyped: Vec<String>,
}

impl SchemaDiff {
    fn fields(&mut self, parent: &str, table: &Fields, model: &Fields) -> Fields {
        let mut next = Vec::new();
        for stored in table {
            let path = format!("{parent}{}", stored.name());
            match find_field(model, stored.name()) {
                Some((_, selected)) => next.push(self.field(&path, stored, selected.data_type())),
                None => {
                    self.removed.push(path);
                    next.extend(
                        (self.mode != OnSchemaChange::SyncAllColumns).then(|| stored.clone()),
                    );
                }
            }
        }
        for selected in model
            .iter()
            .filter(|field| find_field(table, field.name()).is_none())
        {
            self.added.push(format!("{parent}{}", selected.name()));
            next.extend((self.mode != OnSchemaChange::Ignore).then(|| selected.clone()));
        }
        next.into()
    }

    fn field(&mut self, path: &str, stored: &Field, selected: &DataType) -> Arc<Field> {
        use DataType::*;
        let next = match (stored.data_type(), selected) {
            (Struct(table), Struct(model)) => {
                Struct(self.fields(&format!("{path}."), table, model))
            }
            (
                List(item),
                List(other)
                | LargeList(other)
                | FixedSizeList(other, _)
                | ListView(other)
                | LargeListView(other),
            ) => List(self.field(path, item, other.data_type())),
            (Map(entries, sorted), Map(other, _)) => match (entries.data_type(), other.data_type())
            {
                (Struct(table), Struct(model)) => {
                    let pair = table
                        .iter()
                        .zip(model)
                        .map(|(half, other)| self.field(path, half, other.data_type()));
                    Map(
                        Arc::new(Field::new(entries.name(), Struct(pair.collect()), false)),
                        *sorted,
                    )
                }
                _ => stored.data_type().clone(),
            },
            // A bare NULL fits any column.
            (own, Null) => own.clone(),
            // Both are stored as strings, so no file changes.
            (own, _) if is_json_and_text(own, selected) => match self.mode {
                OnSchemaChange::SyncAllColumns => selected.clone(),
                _ => own.clone(),
            },
            (own, _) if stored_type(path, own).ok() == stored_type(path, selected).ok() => {
                own.clone()
            }
            (own, _) => {
                self.retyped.push(format!(
                    "{path} from {} to {}",
                    type_name(own),
                    type_name(selected)
                ));
                if self.mode == OnSchemaChange::SyncAllColumns {
                    selected.clone()
                } else {
                    own.clone()
                }
            }
        };
        Arc::new(stored.clone().with_data_type(next))
    }

    fn summary(&self) -> String {
        let kinds = [
            ("added", &self.added),
            ("removed", &self.removed),
            ("retyped", &self.retyped),
        ];
        kinds
            .iter()
            .filter(|(_, columns)| !columns.is_empty())
            .map(|(kind, columns)| format!("{kind}: {}", columns.join(", ")))
            .join("; ")
    }
}
