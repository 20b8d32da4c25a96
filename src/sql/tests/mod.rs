//! `answers` compares with DuckDB, and `planning` checks what DuckDB cannot tell.

mod answers;
mod planning;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::{DataFrame, SessionContext};
use itertools::Itertools;
use parking_lot::Mutex;

use super::functions::{Typed, cast::as_text};
use super::{Relation, Relations, plan_query, session};

/// The tables of `tables.txt`. Any files read as the first of them.
struct Fixture {
    state: SessionState,
    tables: Vec<(String, LogicalPlan)>,
    asked: Mutex<Vec<Relation>>,
}

#[async_trait]
impl Relations for Fixture {
    async fn resolve(&self, relation: &Relation) -> Result<LogicalPlan> {
        self.asked.lock().push(relation.clone());
        let table = self.tables.iter().find(|(name, _)| match relation {
            Relation::Name(parts) => name.eq_ignore_ascii_case(parts.last().unwrap()),
            Relation::Files { .. } => true,
        });
        table
            .map(|(_, plan)| plan.clone())
            .ok_or_else(|| plan_datafusion_err!("no {relation:?}"))
    }
}

impl Fixture {
    async fn new() -> Self {
        let mut fixture = Self {
            state: SessionContext::new_with_state(session().build()).state(),
            tables: Vec::new(),
            asked: Mutex::default(),
        };
        for line in include_str!("tables.txt").lines() {
            let (name, sql) = line.split_once(" = ").unwrap();
            let batches = fixture.frame(sql).await.unwrap().collect().await.unwrap();
            let table = MemTable::try_new(batches[0].schema(), vec![batches]).unwrap();
            let scan = LogicalPlanBuilder::scan(name, provider_as_source(Arc::new(table)), None);
            fixture
                .tables
                .push((name.to_owned(), scan.unwrap().build().unwrap()));
        }
        fixture
    }

    async fn frame(&self, sql: &str) -> Result<DataFrame> {
        let plan = plan_query(&self.state, sql, self).await?;
        Ok(DataFrame::new(self.state.clone(), plan))
    }

    /// Each row as text, its cells separated by `; `.
    async fn rows(&self, sql: &str) -> Result<Vec<String>> {
        let frame = self.frame(sql).await?;
        let cells = frame.schema().iter().enumerate().map(|(index, column)| {
            let data_type = column.1.data_type().clone();
            let cell = match data_type {
                DataType::Timestamp(..) => as_text(Typed {
                    expr: column.into(),
                    data_type,
                }),
                _ => Expr::from(column),
            };
            cell.alias(format!("cell{index}"))
        });
        let cells = cells.collect_vec();
        let options = FormatOptions::new().with_null("NULL");
        let mut rows = Vec::new();
        for batch in frame.select(cells)?.collect().await? {
            let columns = batch
                .columns()
                .iter()
                .map(|column| ArrayFormatter::try_new(column, &options));
            let columns: Vec<_> = columns.try_collect()?;
            rows.extend(
                (0..batch.num_rows())
                    .map(|row| columns.iter().map(|column| column.value(row)).join("; ")),
            );
        }
        Ok(rows)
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
