//! Widens a snapshot's column, since neither `on_schema_change` nor a full refresh can retype it.

use datafusion::arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};

use super::attempt::Attempt;
use super::file_types::with_type;
use crate::catalog::Scope;
use crate::delta::{find_field, stored_type};
use crate::error::{Error, Result};
use crate::exec::conform;
use crate::table::TableVersion;

impl Attempt {
    /// The columns of `table` that cannot hold some value of `rows`, but whose own values all fit the type
    /// that `rows` has. Each has its name in lower case, its stored type and its next.
    pub(super) async fn wider_columns(
        &self,
        rows: &LogicalPlan,
        table: &TableVersion,
    ) -> Result<Vec<(String, (DataType, DataType))>> {
        let mut columns = Vec::new();
        for stored in table.schema().fields() {
            let (name, from) = (stored.name(), stored.data_type());
            let selected = find_field(rows.schema().fields(), name);
            let Some(selected) = selected.and_then(|it| stored_type(name, it.1.data_type()).ok())
            else {
                continue;
            };
            let to = wider(from, &selected);
            if to != *from
                && !self.fits(rows.clone(), stored.clone()).await?
                && self
                    .fits(
                        Scope::scan(&self.name, table)?,
                        with_type(stored, to.clone()),
                    )
                    .await?
            {
                columns.push((name.to_lowercase(), (from.clone(), to)));
            }
        }
        Ok(columns)
    }

    /// Whether `column` can hold each value that `rows` has under its name.
    async fn fits(&self, rows: LogicalPlan, column: FieldRef) -> Result<bool> {
        let all = count(ident(column.name()));
        let cast = LogicalPlanBuilder::new(conform(rows, &Schema::new(vec![column]))?);
        let counted = cast.aggregate(Vec::<Expr>::new(), [all])?.build()?;
        match self.planner().collect(counted).await {
            Err(Error::Column { .. }) => Ok(false),
            other => other.map(|_| true),
        }
    }
}

/// `stored`, with the `selected` type for each number, and for each date that has become a timestamp.
fn wider(stored: &DataType, selected: &DataType) -> DataType {
    use DataType::*;
    match (stored, selected) {
        (Struct(own), Struct(other)) => {
            let field = |field: &FieldRef| match find_field(other, field.name()) {
                Some((_, other)) => with_type(field, wider(field.data_type(), other.data_type())),
                None => field.clone(),
            };
            Struct(own.iter().map(field).collect())
        }
        (List(own), List(other)) => List(with_type(own, wider(own.data_type(), other.data_type()))),
        (Date32, Timestamp(..)) => selected.clone(),
        _ if stored.is_numeric() && selected.is_numeric() => selected.clone(),
        _ => stored.clone(),
    }
}
