//! Lets a projection's extractions from one column share a single pass over each document.
//!
//! `j ->> 'a', j ->> 'b'` become fields of one struct, which a projection below computes.

use datafusion::arrow::array::StructArray;
use datafusion::arrow::datatypes::{Field, Fields, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{Operator, ScalarUDF};
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, Column, IsNotNullExpr, IsNullExpr, Literal, TryCastExpr,
};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};
use indexmap::IndexMap;

use super::extract::{Extraction, documents, find_each, paths};
use super::path::Path;
use crate::sql::functions::list::arrays::kernel;
use crate::sql::functions::prelude::*;

/// Plans give the same rows without it.
#[derive(Debug)]
pub(crate) struct ShareJsonParsing;

impl PhysicalOptimizerRule for ShareJsonParsing {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let shared = plan.transform_up(|node| {
            let shared = node
                .downcast_ref()
                .map(|it| share(it, config))
                .transpose()?;
            Ok(shared
                .flatten()
                .map_or(Transformed::no(node), Transformed::yes))
        });
        Ok(shared?.data)
    }

    fn name(&self) -> &str {
        "share_json_parsing"
    }

    fn schema_check(&self) -> bool {
        false
    }
}

/// An extraction from a column at a constant path.
struct Call {
    expr: PhysicalExprRef,
    column: Column,
    extraction: Extraction,
    path: Path,
}

impl Call {
    fn of(expr: &PhysicalExprRef) -> Option<Self> {
        let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
        let kernel = call.fun().inner().downcast_ref::<Kernel>()?;
        let (&FunctionId::JsonExtract(extraction, syntax), [json, path]) =
            (&kernel.id, call.args())
        else {
            return None;
        };
        let path = path
            .downcast_ref::<Literal>()
            .filter(|_| !syntax.gives_many())?;
        let path = paths(&path.value().to_array().ok()?, syntax)
            .ok()?
            .pop()??;
        Some(Self {
            expr: Arc::clone(expr),
            column: json.downcast_ref::<Column>()?.clone(),
            extraction,
            path,
        })
    }
}

/// Whether all its arguments are computed for every row. A document that a `CASE` guards may be malformed.
fn is_eager(expr: &PhysicalExprRef) -> bool {
    let is_logic = |it: &BinaryExpr| matches!(it.op(), Operator::And | Operator::Or);
    expr.downcast_ref::<ScalarFunctionExpr>().is_some()
        || expr.downcast_ref::<CastExpr>().is_some()
        || expr.downcast_ref::<TryCastExpr>().is_some()
        || expr.downcast_ref::<IsNullExpr>().is_some()
        || expr.downcast_ref::<IsNotNullExpr>().is_some()
        || expr.downcast_ref().is_some_and(|it| !is_logic(it))
}

fn share(
    projection: &ProjectionExec,
    config: &ConfigOptions,
) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    let mut by_column = IndexMap::<usize, Vec<Call>>::new();
    for ProjectionExpr { expr, .. } in projection.expr() {
        expr.apply(|part| {
            match Call::of(part) {
                Some(call) => by_column.entry(call.column.index()).or_default().push(call),
                None if is_eager(part) => return Ok(TreeNodeRecursion::Continue),
                None => {}
            }
            Ok(TreeNodeRecursion::Jump)
        })?;
    }
    by_column.retain(|_, calls| calls.len() > 1);
    if by_column.is_empty() {
        return Ok(None);
    }
    let (input, config) = (projection.input().schema(), Arc::new(config.clone()));
    let call = |kernel: Kernel, column: Column, schema: &Schema| -> Result<PhysicalExprRef> {
        let (function, args) = (
            Arc::new(ScalarUDF::from(kernel)),
            vec![Arc::new(column) as _],
        );
        Ok(Arc::new(ScalarFunctionExpr::try_new(
            function,
            args,
            schema,
            Arc::clone(&config),
        )?))
    };
    let kept = input.fields().iter().enumerate();
    let kept = kept.map(|(at, field)| {
        ProjectionExpr::new(Arc::new(Column::new(field.name(), at)), field.name())
    });
    let mut below = kept.collect_vec();
    for (at, calls) in &by_column {
        let all = call(extract_all(calls), calls[0].column.clone(), &input)?;
        below.push(ProjectionExpr::new(all, format!("__json_{at}")));
    }
    let below = ProjectionExec::try_new(below, Arc::clone(projection.input()))?;
    let (schema, mut fields) = (below.schema(), Vec::new());
    for (at, calls) in (input.fields().len()..).zip(by_column.values()) {
        for (index, own) in calls.iter().enumerate() {
            let field = kernel(
                format!("field_{index}"),
                own.extraction.returns(),
                move |batch| Ok(Arc::clone(batch.array(0)?.as_struct().column(index))),
            );
            let all = Column::new(schema.field(at).name(), at);
            fields.push((&own.expr, call(field, all, &schema)?));
        }
    }
    let mut above = projection.expr().to_vec();
    for ProjectionExpr { expr, .. } in &mut above {
        let replace = |part: PhysicalExprRef| {
            Ok(
                match fields.iter().find(|(own, _)| Arc::ptr_eq(own, &part)) {
                    Some((_, field)) => Transformed::yes(Arc::clone(field)),
                    None => Transformed::no(part),
                },
            )
        };
        *expr = Arc::clone(expr).transform_down(replace)?.data;
    }
    let above =
        ProjectionExec::try_new_with_schema_metadata(above, Arc::new(below), &projection.schema());
    Ok(Some(Arc::new(above?)))
}

/// A kernel that gives a struct, with a field for each of `calls`.
fn extract_all(calls: &[Call]) -> Kernel {
    let field =
        |(at, call): (usize, &Call)| Field::new(at.to_string(), call.extraction.returns(), true);
    let fields: Fields = calls.iter().enumerate().map(field).collect();
    let (extractions, paths): (Vec<_>, Vec<_>) = calls
        .iter()
        .map(|it| (it.extraction, it.path.clone()))
        .unzip();
    let name = format!("json_extract_all{extractions:?}{paths:?}");
    kernel(name, DataType::Struct(fields.clone()), move |batch| {
        let documents = documents(batch.array(0)?)?;
        let found = find_each(&documents, batch.rows, &paths)?;
        let columns = extractions
            .iter()
            .zip(&found)
            .map(|(it, found)| it.read(found));
        Ok(Arc::new(StructArray::try_new(
            fields.clone(),
            columns.try_collect()?,
            None,
        )?))
    })
}
