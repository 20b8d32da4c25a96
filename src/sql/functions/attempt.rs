//! `try(expression)`: NULL for each row in which the expression fails.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{ExprSchemable, Volatility, col};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercionRewriter;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::create_physical_expr;

use super::prelude::*;

/// A kernel that evaluates `expr` itself: a batch at once, or if that fails a row at a time.
pub(in crate::sql) fn or_null(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let returns = expr.get_type(schema)?;
    // The constant gives a batch a row even if the expression reads no column.
    let (mut inputs, mut fields) = (vec![lit(true)], Vec::new());
    let body = expr.transform_down(|part| {
        let is_input = match &part {
            Expr::Column(_) | Expr::LambdaVariable(_) => true,
            Expr::ScalarFunction(call) => {
                call.args.is_empty() && call.func.signature().volatility != Volatility::Immutable
            }
            Expr::HigherOrderFunction(_) => {
                return unsupported_err!("a lambda in try() is not supported");
            }
            _ => false,
        };
        if !is_input {
            return Ok(Transformed::no(part));
        }
        let name = format!("input{}", fields.len());
        fields.push(Field::new(&name, part.get_type(schema)?, true));
        inputs.push(part);
        Ok(Transformed::yes(col(name)))
    })?;
    let own = Arc::new(DFSchema::try_from(Schema::new(fields))?);
    let body = body
        .data
        .rewrite(&mut TypeCoercionRewriter::new(&own))?
        .data;
    let (name, nothing) = (format!("try[{body}]"), ScalarValue::try_from(&returns)?);
    let context = SimplifyContext::builder().with_schema(Arc::clone(&own));
    // Only a cast of a constant fails here.
    let Ok(body) = ExprSimplifier::new(context.build()).simplify(body) else {
        return Ok(lit(nothing));
    };
    let (props, planning) = (ExecutionProps::new(), PhysicalPlanningContext::default());
    let body = create_physical_expr(&body, &own, &props, &planning)?;
    let kernel = Kernel::over_arrays(name, returns, move |args| {
        let batch = match &args[1..] {
            [] => RecordBatch::try_from_iter([("row", Arc::clone(&args[0]))])?,
            columns => RecordBatch::try_new(Arc::clone(own.inner()), columns.to_vec())?,
        };
        let run = |rows: &RecordBatch| -> Result<ArrayRef> {
            body.evaluate(rows)?.into_array(rows.num_rows())
        };
        run(&batch).or_else(|_| {
            ScalarValue::iter_to_array((0..batch.num_rows()).map(|row| {
                let one = run(&batch.slice(row, 1));
                let one = one.and_then(|one| ScalarValue::try_from_array(&one, 0));
                one.unwrap_or_else(|_| nothing.clone())
            }))
        })
    });
    Ok(kernel.call(inputs))
}
