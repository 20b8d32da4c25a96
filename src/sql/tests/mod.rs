//! `slt` compares with DuckDB, `planning` checks what DuckDB cannot tell, and `workarounds` that each is still needed.

mod planning;
mod slt;
mod workarounds;

use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::{DataFrame, SessionContext};
use futures::future::BoxFuture;
use itertools::Itertools;
use parking_lot::Mutex;

use super::{Relation, Relations, cast, plan_query, session};

/// The tables of `setup.slt`. Any files read as the first of them.
struct Fixture {
    state: SessionState,
    tables: Vec<(String, LogicalPlan)>,
    asked: Mutex<Vec<Relation>>,
}

impl Relations for Fixture {
    fn resolve<'a>(&'a self, relation: &'a Relation) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            self.asked.lock().push(relation.clone());
            let table = self.tables.iter().find(|(name, _)| match relation {
                Relation::Name(parts) => name.eq_ignore_ascii_case(parts.last().unwrap()),
                Relation::Files { .. } => true,
            });
            table
                .map(|(_, plan)| plan.clone())
                .ok_or_else(|| plan_datafusion_err!("no {relation:?}"))
        })
    }

    fn collect<'a>(&'a self, plan: LogicalPlan) -> BoxFuture<'a, Result<RecordBatch>> {
        Box::pin(async move {
            let planned = Arc::clone(plan.schema().inner());
            let batches = DataFrame::new(self.state.clone(), plan).collect().await?;
            let schema = batches.first().map_or(planned, RecordBatch::schema);
            Ok(concat_batches(&schema, &batches)?)
        })
    }
}

impl Fixture {
    async fn new() -> Self {
        let mut fixture = Self {
            state: SessionContext::new_with_state(session().build()).state(),
            tables: Vec::new(),
            asked: Mutex::default(),
        };
        let faults = slt::run(&mut fixture, Path::new(slt::SETUP)).await;
        assert!(faults.is_empty(), "{}", faults.join("\n"));
        fixture
    }

    /// Stores the rows of `sql` as a table, in the place of any of that name.
    async fn create(&mut self, name: &str, sql: &str) -> Result<()> {
        let frame = self.frame(sql).await?;
        let planned = Arc::clone(frame.schema().inner());
        let batches = frame.collect().await?;
        let schema = batches.first().map_or(planned, |batch| batch.schema());
        let table = Arc::new(MemTable::try_new(schema, vec![batches])?);
        let scan = LogicalPlanBuilder::scan(name, provider_as_source(table), None)?.build()?;
        self.tables
            .retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        self.tables.push((name.to_owned(), scan));
        Ok(())
    }

    async fn frame(&self, sql: &str) -> Result<DataFrame> {
        let plan = plan_query(&self.state, sql, self).await?;
        Ok(DataFrame::new(self.state.clone(), plan))
    }

    /// Each row as text, its cells separated by `; `.
    async fn rows(&self, sql: &str) -> Result<Vec<String>> {
        let rows = cells(self.frame(sql).await?).await?;
        Ok(rows.iter().map(|row| row.join("; ")).collect())
    }

    async fn error(&self, sql: &str) -> String {
        self.rows(sql)
            .await
            .unwrap_err()
            .find_root()
            .message()
            .into_owned()
    }
}

/// The rows of `frame`, cast to text and written as `record.py` writes them.
async fn cells(frame: DataFrame) -> Result<Vec<Vec<String>>> {
    let schema = frame.schema();
    let texts = schema.iter().enumerate().map(|(index, column)| {
        let text = cast(Expr::from(column), schema, &DataType::Utf8View);
        text.map(|text| text.alias(format!("cell{index}")))
    });
    let texts = texts.collect::<Result<Vec<_>>>()?;
    let mut rows = Vec::new();
    for batch in frame.select(texts)?.collect().await? {
        rows.extend((0..batch.num_rows()).map(|row| {
            let columns = batch.columns().iter();
            columns
                .map(|column| cell(column.as_string_view().iter().nth(row).flatten()))
                .collect_vec()
        }));
    }
    Ok(rows)
}

fn cell(value: Option<&str>) -> String {
    let text = match value {
        None => "NULL",
        Some("") => "(empty)",
        Some(text) => text,
    };
    let escapes = [('\t', "\\t"), ('\n', "\\n"), ('\r', "\\r"), ('\0', "\\0")];
    let text = escapes
        .iter()
        .fold(text.to_owned(), |text, &(from, to)| text.replace(from, to));
    match text.strip_suffix(' ') {
        Some(start) => format!("{start}\\s"),
        None => text,
    }
}
