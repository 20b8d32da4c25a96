//! Projects a plan onto a table's schema, with casts that fail rather than change a value.

use datafusion::arrow::array::StringArray;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, Projection, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility, lit,
};

use crate::delta::{cast_exact, find_field, show_value};
use crate::error::{Error, Result};
use crate::sql;

/// `rows` with the columns of `table`, matched by name. Those that it lacks are NULL.
pub(crate) fn conform(rows: LogicalPlan, table: &Schema) -> Result<LogicalPlan> {
    let own = rows.schema().clone();
    // A builder would search the input for each column, which takes long for a thousand of them.
    let (mut columns, mut fields, mut origins) = (Vec::new(), Vec::new(), Vec::new());
    for (at, field) in table.fields().iter().enumerate() {
        let in_place = own.fields().get(at).filter(|it| it.name() == field.name());
        let found =
            (in_place.map(|it| (at, it))).or_else(|| find_field(own.fields(), field.name()));
        let column = |position| Expr::from(own.qualified_field(position));
        let computed = || Field::new(field.name(), field.data_type().clone(), true);
        let (value, result) = match found {
            Some((position, found)) if found.data_type() == field.data_type() => (
                column(position),
                found.as_ref().clone().with_name(field.name()),
            ),
            Some((position, _)) => (stored_as(column(position), field), computed()),
            None => (
                lit(ScalarValue::try_new_null(field.data_type())?),
                computed(),
            ),
        };
        let unchanged = found.filter(|(_, it)| it.data_type() == field.data_type());
        origins.push(unchanged.map_or(usize::MAX, |(position, _)| position));
        columns.push(value.alias(field.name()));
        fields.push(result);
    }
    let schema = DFSchema::from_unqualified_fields(fields.into(), own.metadata().clone())?;
    // They tell a comparison by which columns the rows are grouped.
    let keys = own
        .functional_dependencies()
        .project_functional_dependencies(&origins, origins.len());
    let schema = schema.with_functional_dependencies(keys)?;
    let projection = Projection::try_new_with_schema(columns, rows.into(), schema.into())?;
    Ok(LogicalPlan::Projection(projection))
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
