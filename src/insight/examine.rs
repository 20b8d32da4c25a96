//! The analysis of a model's table and query that explain, audit and advise share.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::expr_fn::{max, min};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::filter::Filter;
use super::hazards::{self, Hazard};
use super::scale::Scale;
use crate::delta::find_field;
use crate::engine::Inspection;
use crate::error::Result;
use crate::exec::{Planner, fold, numbered};
use crate::sql::lineage::Origin;
use crate::table::TableVersion;

/// A model that has been built, with its incremental filter and the hazards in it.
pub(super) struct BuiltModel {
    pub model: Inspection,
    pub table: Arc<TableVersion>,
    /// The query of a full refresh.
    pub query: LogicalPlan,
    pub filter: Filter,
    pub hazards: Vec<Hazard>,
}

impl BuiltModel {
    pub fn new(
        model: Inspection,
        table: Arc<TableVersion>,
        query: LogicalPlan,
    ) -> BoxFuture<'static, Result<Self>> {
        Box::pin(async move {
            let (mut filter, mut hazards) = (Filter::default(), Vec::new());
            if model.is_incremental() && !model.is_mirror() && model.microbatch().is_none() {
                let increment = model.query(Some(table.clone())).await?;
                filter = Filter::of(&model, &table, &query, &increment).await?;
                hazards = hazards::find(&model, &table, &increment, &filter).await?;
            }
            Ok(Self {
                model,
                table,
                query,
                filter,
                hazards,
            })
        })
    }

    /// The table's spelling of a column.
    pub fn column(&self, name: &str) -> Option<String> {
        let name = name.trim().trim_matches(['"', '`']);
        Some(
            find_field(self.table.schema().fields(), name)?
                .1
                .name()
                .clone(),
        )
    }

    pub fn type_of(&self, column: &str) -> Option<&DataType> {
        Some(
            find_field(self.table.schema().fields(), column)?
                .1
                .data_type(),
        )
    }

    /// The event-time column: `given`, or else the one that the model is batched, partitioned, clustered or filtered
    /// by, or else its first date or timestamp that is neither constant nor the current time.
    pub async fn event_time(&self, given: Option<&str>) -> Result<Option<String>> {
        let (order, _) = self.model.order(&self.table).await?;
        let filtered = self
            .filter
            .marks
            .iter()
            .filter_map(|mark| mark.stored_as.clone());
        let selected = self
            .query
            .schema()
            .fields()
            .iter()
            .zip(Origin::of_columns(&self.query));
        let selected =
            selected.filter(|(_, origin)| origin.varies.is_none() && origin.constant.is_none());
        let names = (given.map(str::to_owned).into_iter())
            .chain(order)
            .chain(filtered)
            .chain(selected.map(|(field, _)| field.name().clone()));
        let is_time = |name: &String| self.type_of(name).and_then(Scale::of) == Some(Scale::Time);
        Ok(names.filter_map(|name| self.column(&name)).find(is_time))
    }
}

/// Computes the aggregates `values` over all of `rows`.
pub(super) async fn summary(
    planner: &Planner,
    rows: LogicalPlan,
    values: Vec<Expr>,
) -> Result<Vec<ScalarValue>> {
    let row = LogicalPlanBuilder::new(rows).aggregate(Vec::<Expr>::new(), numbered(values))?;
    let row = planner.collect(fold(planner, row.build()?).await?).await?;
    let values = row
        .columns()
        .iter()
        .map(|values| ScalarValue::try_from_array(values, 0));
    Ok(values.collect::<Result<_, _>>()?)
}

/// The least and the greatest value of a column.
pub(super) async fn extremes(
    planner: &Planner,
    rows: LogicalPlan,
    column: &str,
) -> Result<Vec<ScalarValue>> {
    let position = crate::exec::column_position("the column", column, rows.schema())?;
    let column = Expr::from(rows.schema().qualified_field(position));
    summary(planner, rows, vec![min(column.clone()), max(column)]).await
}

/// Passes all values of a column through `visit`.
pub(super) async fn each_value(
    planner: &Planner,
    rows: LogicalPlan,
    column: &str,
    mut visit: impl FnMut(&ArrayRef) + Send,
) -> Result<()> {
    let values = LogicalPlanBuilder::new(rows)
        .project([ident(column)])?
        .build()?;
    let mut batches = futures::stream::select_all(planner.execute(&values).await?);
    while let Some(batch) = batches.try_next().await? {
        visit(RecordBatch::column(&batch, 0));
    }
    Ok(())
}
