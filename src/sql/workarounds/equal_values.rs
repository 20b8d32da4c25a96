//! Groups equal values that DataFusion tells apart by their bits, such as `1 day` and `24 hours`.
//!
//! ```text
//! select count(*) from (select distinct v from (values (interval '1 day'), (interval '24 hours')) t(v))
//! right: 1
//! DataFusion: 2
//! ```

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan};

use crate::sql::functions::Typed;
use crate::sql::functions::compare::{needs_key, sort_key};
use crate::sql::query::nodes::{aggregate, column, project, typed_columns};

/// What to group by in the place of `value`, if DataFusion would tell its equal values apart.
pub(in crate::sql) fn key_for(value: &Expr, data_type: &DataType) -> Option<Expr> {
    needs_key(data_type).then(|| sort_key(Typed::of(value.clone(), data_type.clone())))
}

/// One of each set of rows that are not distinct.
pub(in crate::sql) fn distinct(input: LogicalPlan) -> Result<LogicalPlan> {
    let columns = typed_columns(&input);
    if !columns.iter().any(|column| needs_key(&column.data_type)) {
        return Ok(LogicalPlan::Distinct(Distinct::All(Arc::new(input))));
    }
    let (mut keys, mut calls, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
    for (at, (value, (qualifier, field))) in
        columns.into_iter().zip(input.schema().iter()).enumerate()
    {
        let Some(key) = key_for(&value.expr, &value.data_type) else {
            keys.push(value.expr.clone());
            outputs.push(value.expr);
            continue;
        };
        let first = format!("#first{at}");
        calls.push(
            first_value_udaf()
                .call(vec![value.expr.clone()])
                .alias(&first),
        );
        keys.push(key.alias(format!("#distinct{at}")));
        outputs.push(column(&first).alias_qualified(qualifier.cloned(), field.name()));
    }
    project(aggregate(input, keys, calls)?, outputs)
}
