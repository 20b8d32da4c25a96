//! `information_schema.tables`, `columns` and `schemata`.
//!
//! Filters on a relation's name are applied first, so that asking for the columns of one table
//! opens one log and plans no view.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{AsArray, RecordBatch, new_empty_array};
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::{ColumnInfo, RelationKind, Scope, TableName};
use crate::error::{Error, Result};

const NAME: &str = "table_catalog table_schema table_name";
const NUMBERS: [&str; 5] = [
    "ordinal_position",
    "character_maximum_length",
    "numeric_precision",
    "numeric_precision_radix",
    "numeric_scale",
];

/// For each view, how many `information_schema` queries are planning it right now.
pub(crate) type ViewsBeingPlanned = Arc<Mutex<HashMap<TableName, usize>>>;
/// Beyond this, assume recursion: the view's own template queries `information_schema`.
const MAX_CONCURRENT: usize = 16;

#[derive(Clone, Copy)]
enum InformationKind {
    Schemata,
    Tables,
    Columns,
}

pub(super) struct InformationTable {
    scope: Scope,
    topic: InformationKind,
    schema: SchemaRef,
}

impl fmt::Debug for InformationTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("information_schema")
    }
}

type Row = Vec<ScalarValue>;

impl InformationTable {
    pub fn new(scope: &Scope, name: &str) -> Result<Self> {
        let (topic, columns) = match name.to_lowercase().as_str() {
            "schemata" => (
                InformationKind::Schemata,
                "catalog_name schema_name".to_owned(),
            ),
            "tables" => (InformationKind::Tables, format!("{NAME} table_type")),
            "columns" => (
                InformationKind::Columns,
                format!(
                    "{NAME} column_name ordinal_position column_default is_nullable data_type \
                     character_maximum_length numeric_precision numeric_precision_radix numeric_scale"
                ),
            ),
            _ => {
                return Err(Error::unsupported(format!(
                    "information_schema.{name} is not supported; there are tables, columns and schemata"
                )));
            }
        };
        Ok(Self {
            scope: scope.clone(),
            topic,
            schema: schema_of(&columns),
        })
    }

    fn rows<'a>(&'a self, filters: &'a [Expr]) -> BoxFuture<'a, Result<RecordBatch>> {
        Box::pin(async move {
            let mut rows = Vec::new();
            if let InformationKind::Schemata = self.topic {
                let schemas = self.scope.schemas().await?;
                rows.extend(schemas.iter().map(|it| vec![text(&it.0), text(&it.1)]));
                return batch(&self.schema, &rows);
            }
            let names = self.wanted(self.scope.candidates().await?, filters)?;
            for (name, kind) in self.scope.existing(names).await? {
                let own: Vec<Row> = match (self.topic, kind) {
                    (InformationKind::Columns, _) => {
                        let columns = self.columns(&name, kind).await?;
                        columns.iter().zip(1..).map(column_row).collect()
                    }
                    (_, RelationKind::Table) => vec![vec![text("BASE TABLE")]],
                    (_, RelationKind::View) => vec![vec![text("VIEW")]],
                };
                rows.extend(own.into_iter().map(|own| [name_row(&name), own].concat()));
            }
            batch(&self.schema, &rows)
        })
    }

    /// `names` without those that a filter on the name alone rules out.
    fn wanted(&self, mut names: Vec<TableName>, filters: &[Expr]) -> Result<Vec<TableName>> {
        let schema = schema_of(NAME);
        let columns = DFSchema::try_from(schema.clone())?;
        for filter in filters.iter().cloned().map(unnormalize_col) {
            let Ok(filter) = self.scope.state().create_physical_expr(filter, &columns) else {
                continue;
            };
            let rows = batch(&schema, &names.iter().map(name_row).collect::<Vec<_>>())?;
            let passes = filter.evaluate(&rows)?.into_array(names.len())?;
            if let Some(passes) = passes.as_boolean_opt() {
                let mut passes = passes.iter();
                names.retain(|_| passes.next() == Some(Some(true)));
            }
        }
        Ok(names)
    }

    /// A view that cannot be planned, as when its inputs are not built yet, is listed with no columns.
    async fn columns(&self, name: &TableName, kind: RelationKind) -> Result<Vec<ColumnInfo>> {
        if kind == RelationKind::Table {
            return self.scope.columns(name).await;
        }
        let count = |change: isize| {
            let mut views_being_planned = self.scope.catalog().views_being_planned.lock();
            let count = views_being_planned.entry(name.clone()).or_default();
            if *count <= MAX_CONCURRENT {
                *count = count.saturating_add_signed(change);
            }
            *count
        };
        if count(1) > MAX_CONCURRENT {
            return Ok(Vec::new());
        }
        let columns = self.scope.columns(name).await;
        count(-1);
        Ok(columns.unwrap_or_default())
    }

    fn plan<'a>(
        &'a self,
        state: &'a dyn Session,
        projection: Option<&'a Vec<usize>>,
        filters: &'a [Expr],
    ) -> BoxFuture<'a, DfResult<Arc<dyn ExecutionPlan>>> {
        Box::pin(async move {
            let rows = self.rows(filters).await?;
            let table = MemTable::try_new(self.schema.clone(), vec![vec![rows]])?;
            table.scan(state, projection, &[], None).await
        })
    }
}

#[async_trait]
impl TableProvider for InformationTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DfResult<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        self.plan(state, projection, filters).await
    }
}

/// The answer to `describe`.
pub(crate) fn description(columns: &[ColumnInfo]) -> Result<RecordBatch> {
    let row = |column: &ColumnInfo| {
        let mut row = vec![text(&column.name), text(&column.sql_type), text("YES")];
        row.resize(6, ScalarValue::Utf8View(None));
        row
    };
    let schema = schema_of("column_name column_type null key default extra");
    batch(&schema, &columns.iter().map(row).collect::<Vec<_>>())
}

/// The answer to `show tables`.
pub(crate) fn table_names(relations: &[(TableName, RelationKind)]) -> Result<RecordBatch> {
    let rows = relations.iter().map(|(table, _)| vec![text(table.name())]);
    batch(&schema_of("name"), &rows.collect::<Vec<_>>())
}

fn name_row(name: &TableName) -> Row {
    name.parts().iter().map(|part| text(part)).collect()
}

fn column_row((column, position): (&ColumnInfo, i32)) -> Row {
    let digits = match column.data_type {
        DataType::Decimal128(digits, scale) => Some((digits.into(), 10, scale.into())),
        DataType::Float32 => Some((24, 2, 0)),
        DataType::Float64 => Some((53, 2, 0)),
        ref other if other.is_signed_integer() => {
            (other.primitive_width()).map(|bytes| (8 * bytes as i32, 2, 0))
        }
        _ => None,
    };
    vec![
        text(&column.name),
        ScalarValue::Int32(Some(position)),
        ScalarValue::Utf8View(None),
        text("YES"),
        text(&column.sql_type),
        ScalarValue::Int32(None),
        ScalarValue::Int32(digits.map(|it| it.0)),
        ScalarValue::Int32(digits.map(|it| it.1)),
        ScalarValue::Int32(digits.map(|it| it.2)),
    ]
}

fn text(value: &str) -> ScalarValue {
    ScalarValue::Utf8View(Some(value.to_owned()))
}

fn schema_of(columns: &str) -> SchemaRef {
    let field = |name: &str| match NUMBERS.contains(&name) {
        true => Field::new(name, DataType::Int32, true),
        false => Field::new(name, DataType::Utf8View, true),
    };
    Arc::new(Schema::new(
        columns.split(' ').map(field).collect::<Fields>(),
    ))
}

fn batch(schema: &SchemaRef, rows: &[Row]) -> Result<RecordBatch> {
    let columns = schema.fields().iter().enumerate();
    let columns = columns.map(|(position, field)| match rows {
        [] => Ok(new_empty_array(field.data_type())),
        _ => ScalarValue::iter_to_array(rows.iter().map(|row| row[position].clone())),
    });
    let columns = columns.collect::<DfResult<_>>()?;
    Ok(RecordBatch::try_new(schema.clone(), columns)?)
}
