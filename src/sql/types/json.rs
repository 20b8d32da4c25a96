//! The type `JSON` outside a query.
//!
//! Plans and stored tables hold JSON as Arrow's `LargeUtf8`, and no other text. A caller's own
//! `LargeUtf8` is plain text, so it is converted on its way in, and JSON on its way out.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::{DataFusionError, Result};
use datafusion::logical_expr::{LogicalPlan, Projection, cast};

use super::leaves::map_leaves;
pub(crate) use crate::sql::functions::json::{JSON, is_json};
use crate::sql::functions::json::{plain_lists, without};

/// Whether the type is JSON or holds some.
pub(crate) fn has_json(data_type: &DataType) -> bool {
    without(data_type) != plain_lists(data_type)
}

/// Whether any column is JSON or holds some.
pub(crate) fn has_json_column(schema: &Schema) -> bool {
    let mut fields = schema.fields().iter();
    fields.any(|field| has_json(field.data_type()))
}

/// Whether one type is JSON and the other plain text.
pub(crate) fn is_json_and_text(one: &DataType, other: &DataType) -> bool {
    one.is_string() && other.is_string() && (*one == JSON) != (*other == JSON)
}

/// `plan` with plain text in the place of JSON.
pub(crate) fn json_as_text(plan: LogicalPlan) -> Result<LogicalPlan> {
    match has_json_column(plan.schema().as_arrow()) {
        true => retyped(plan, without),
        false => Ok(plan),
    }
}

/// The first of the values of type JSON, at any depth, that is not valid JSON.
pub(crate) fn malformed_json(values: &ArrayRef) -> Result<Option<String>> {
    let mut found = None;
    map_leaves(values, &mut |leaf| {
        if let (None, Some(texts)) = (&found, leaf.as_string_opt::<i64>()) {
            let malformed = texts.iter().flatten().find(|text| !is_json(text));
            found = malformed.map(str::to_owned);
        }
        Ok::<_, DataFusionError>(leaf.clone())
    })?;
    Ok(found)
}

/// `plan` with each column cast to what `change` makes of its type.
pub(in crate::sql) fn retyped(
    plan: LogicalPlan,
    change: fn(&DataType) -> DataType,
) -> Result<LogicalPlan> {
    let mut fields = plan.schema().fields().iter().map(|field| field.data_type());
    if fields.all(|found| change(found) == *found) {
        return Ok(plan);
    }
    let exprs = plan.schema().iter().map(|column| {
        let (qualifier, field) = column;
        match change(field.data_type()) {
            to if to == *field.data_type() => column.into(),
            to => cast(column.into(), to).alias_qualified(qualifier.cloned(), field.name()),
        }
    });
    Projection::try_new(exprs.collect(), Arc::new(plan)).map(LogicalPlan::Projection)
}
