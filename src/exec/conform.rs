//! Projects a plan onto a table's schema, with casts that fail rather than change a value.

use datafusion::arrow::array::StringArray;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility, lit,
};

use crate::delta::{cast_exact, find_field, show_value};
use crate::error::{Error, Result};
use crate::sql;

/// `rows` with the columns of `table`, matched by name. Those that it lacks are NULL.
pub(crate) fn conform(rows: LogicalPlan, table: &Schema) -> Result<LogicalPlan> {
    let own = rows.schema().clone();
    let column = |field: &Field| -> Result<Expr> {
        let value = match find_field(own.fields(), field.name()) {
            Some((position, found)) if found.data_type() == field.data_type() => {
                Expr::from(own.qualified_field(position))
            }
            Some((position, _)) => stored_as(Expr::from(own.qualified_field(position)), field),
            None => lit(ScalarValue::try_new_null(field.data_type())?),
        };
        Ok(value.alias(field.name()))
    };
    let columns = table
        .fields()
        .iter()
        .map(|field| column(field))
        .collect::<Result<Vec<_>>>()?;
    Ok(LogicalPlanBuilder::new(rows).project(columns)?.build()?)
}

/// `value` in the type of `column`. It fails on a value that the cast would change.
pub(crate) fn stored_as(value: Expr, column: &Field) -> Expr {
    ExactCast::function(column.clone()).call(vec![value])
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct ExactCast {
    pub column: Field,
    signature: Signature,
}

impl ExactCast {
    pub fn function(column: Field) -> ScalarUDF {
        let signature = Signature::any(1, Volatility::Immutable);
        ScalarUDF::new_from_impl(Self { column, signature })
    }
}

impl ScalarUDFImpl for ExactCast {
    fn name(&self) -> &str {
        "exact_cast"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.column.data_type().clone())
    }

    fn invoke_with_args(
        &self,
        call: ScalarFunctionArgs,
    ) -> datafusion::error::Result<ColumnarValue> {
        let values = call.args[0].to_array(call.number_rows)?;
        let (column, to) = (self.column.name(), self.column.data_type());
        let values = cast_exact(column, &values, to)?;
        if sql::has_json(to)
            && let Some(text) = sql::malformed_json(&values)?
        {
            let cause = format!(
                "is JSON in the table, but the value {} is not; select to_json({column}), or make the column text with RunOptions::full_refresh",
                show_value(&StringArray::from(vec![text]), 0)
            );
            let column = column.clone();
            return Err(Error::Column { column, cause }.into());
        }
        Ok(values.into())
    }
}
