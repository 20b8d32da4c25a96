//! The numbers that are computed from a check's rows, such as a test's `fail_calc`.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Fields, Float64Type, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::datasource::empty::EmptyTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan, lit};
use futures::future::BoxFuture;

use super::inputs::is_repeatable;
use super::record::{Finding, RecordedSummary};
use crate::catalog::Scope;
use crate::engine::fingerprint::hash_of_query;
use crate::error::Result;
use crate::exec::{Spool, collect, fold, scans};
use crate::sql::Materialized;

/// The name under which a summary reads the check's rows.
pub(crate) const FAILING_ROWS: &str = "failing rows";

pub(super) struct Summary<'a> {
    sql: &'a str,
    columns: SchemaRef,
    /// The positions of the columns that it reads. With none, it depends only on the number of rows.
    pub used: Vec<usize>,
    /// `None` if it depends on more than the rows.
    logic: Option<String>,
}

impl<'a> Summary<'a> {
    pub fn plan(
        scope: &'a Scope,
        sql: &'a str,
        columns: &SchemaRef,
    ) -> BoxFuture<'a, Result<Self>> {
        // The optimizer would count a column that cannot be NULL without reading it.
        let fields = columns.fields().iter();
        let fields: Fields = (fields.map(|it| it.as_ref().clone().with_nullable(true))).collect();
        let columns = Arc::new(Schema::new(fields));
        Box::pin(async move {
            let rows = provider_as_source(Arc::new(EmptyTable::new(columns.clone())));
            let rows = LogicalPlanBuilder::scan(FAILING_ROWS, rows, None)?.build()?;
            let made_from = Arc::default();
            let plan = plan_over(&scope.noting(&made_from), sql, rows).await?;
            let made_from = made_from.lock();
            let is_rows = |scan: &TableScan| scan.table_name.table() == FAILING_ROWS;
            let mut used = BTreeSet::new();
            Materialized::visit(&scope.state().optimize(&plan)?, &mut |node| {
                if let LogicalPlan::TableScan(scan) = node
                    && is_rows(scan)
                {
                    let all = || (0..columns.fields().len()).collect();
                    used.extend(scan.projection.clone().unwrap_or_else(all));
                }
            });
            let is_of_rows = scans(&plan).iter().all(is_rows) && is_repeatable(&plan, &made_from);
            Ok(Self {
                sql,
                columns,
                used: used.into_iter().collect(),
                logic: is_of_rows
                    .then(|| hash_of_query(scope, &plan, &[&made_from], Vec::new()))
                    .transpose()?,
            })
        })
    }

    /// The numbers that `finding` has for the same summary over as many `rows`.
    pub fn recorded(&self, finding: &Finding, rows: u64) -> Option<Vec<Option<f64>>> {
        let recorded = finding.summary.as_ref()?;
        let numbers = recorded.bits.iter().map(|it| it.map(f64::from_bits));
        (Some(&recorded.logic) == self.logic.as_ref() && recorded.rows == rows)
            .then(|| numbers.collect())
    }

    pub fn to_record(&self, rows: u64, numbers: &[Option<f64>]) -> Option<RecordedSummary> {
        Some(RecordedSummary {
            logic: self.logic.clone()?,
            rows,
            bits: numbers.iter().map(|it| it.map(f64::to_bits)).collect(),
        })
    }

    /// The numbers for so many `rows`. `values` has their used columns, unless there are no such values.
    pub fn compute<'b>(
        &'b self,
        scope: &'b Scope,
        rows: u64,
        values: Option<Spool>,
    ) -> BoxFuture<'b, Result<Vec<Option<f64>>>> {
        Box::pin(async move {
            let (rows, used) = match values {
                Some(values) => (values.plan(), &self.used[..]),
                None => (scope.plan(&format!("from range({rows})")).await?, &[][..]),
            };
            let mut columns = Vec::new();
            for (at, field) in self.columns.fields().iter().enumerate() {
                let value = match used.binary_search(&at) {
                    Ok(own) => Expr::from(rows.schema().qualified_field(own)),
                    Err(_) => lit(ScalarValue::try_new_null(field.data_type())?),
                };
                columns.push(value.alias(field.name()));
            }
            let rows = LogicalPlanBuilder::new(rows).project(columns)?.build()?;
            let plan = fold(&scope.planner(), plan_over(scope, self.sql, rows).await?).await?;
            let row = collect(scope.state(), &plan).await?;
            Ok(row.columns().iter().map(number).collect())
        })
    }
}

async fn plan_over(scope: &Scope, sql: &str, rows: LogicalPlan) -> Result<LogicalPlan> {
    scope.analyze(scope.with_local(FAILING_ROWS, rows).plan(sql).await?)
}

fn number(values: &ArrayRef) -> Option<f64> {
    let values = cast(values, &DataType::Float64).ok()?;
    let values = values.as_primitive_opt::<Float64Type>()?;
    (values.len() == 1 && values.is_valid(0)).then(|| values.value(0))
}
