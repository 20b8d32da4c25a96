//! DataFusion's type coercion, less the nodes that only pass columns on.
//!
//! It would build each one's schema again, with a search for each column. A plan is analyzed at
//! least twice, and most nodes of a wide one are of this kind.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, JoinType, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Projection};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::{TypeCoercion, TypeCoercionRewriter};

#[derive(Debug)]
pub(in crate::sql) struct CoerceTypes;

impl AnalyzerRule for CoerceTypes {
    fn name(&self) -> &str {
        "type_coercion"
    }

    fn analyze(&self, plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        if config.optimizer.expand_views_at_output || matches!(plan, LogicalPlan::Dml(_)) {
            return TypeCoercion::new().analyze(plan, config);
        }
        let coerced = plan.transform_up_with_subqueries(|node| match is_settled(&node) {
            true => Ok(Transformed::no(node)),
            false => coerce(node).map(Transformed::yes),
        });
        Ok(coerced?.data)
    }
}

fn coerce(mut node: LogicalPlan) -> Result<LogicalPlan> {
    let schema = match (&node, &node.inputs()[..]) {
        (LogicalPlan::TableScan(scan), _) => Arc::new(DFSchema::try_from_qualified_schema(
            scan.table_name.clone(),
            &scan.source.schema(),
        )?),
        (_, [input]) => Arc::clone(input.schema()),
        (_, inputs) => Arc::new(merge_schema(inputs)),
    };
    if let LogicalPlan::Filter(filter) = &mut node {
        let test = std::mem::take(&mut filter.predicate);
        filter.predicate = test.cast_to(&DataType::Boolean, &schema)?;
    }
    let (names, mut rewriter) = (
        NamePreserver::new(&node),
        TypeCoercionRewriter::new(&schema),
    );
    let node = node.map_expressions(|expr| {
        let name = names.save(&expr);
        let coerced = expr.rewrite(&mut rewriter)?;
        Ok(coerced.update_data(|expr| name.restore(expr)))
    })?;
    rewriter.coerce_plan(node.data)?.recompute_schema()
}

/// Whether it computes nothing, and its schema agrees with those of its inputs.
fn is_settled(node: &LogicalPlan) -> bool {
    let are_own = |fields: &mut dyn Iterator<Item = &FieldRef>| {
        let mut own = node.schema().fields().iter();
        own.all(|own| fields.next().is_some_and(|field| own == field)) && fields.next().is_none()
    };
    let has_keys = |plan: &LogicalPlan| !plan.schema().functional_dependencies().is_empty();
    let is_plain = match node {
        LogicalPlan::TableScan(scan) => scan.filters.is_empty(),
        LogicalPlan::SubqueryAlias(alias) => are_own(&mut alias.input.schema().fields().iter()),
        LogicalPlan::Join(join) => {
            let (left, right) = (join.left.schema(), join.right.schema());
            join.join_type == JoinType::Inner
                && join.on.is_empty()
                && join.filter.is_none()
                && are_own(&mut left.fields().iter().chain(right.fields()))
        }
        LogicalPlan::Projection(projection) => picks_columns(projection),
        _ => false,
    };
    is_plain && !has_keys(node) && !node.inputs().into_iter().any(has_keys)
}

/// Whether it only picks columns, in their order and with their types, and perhaps renames them.
fn picks_columns(node: &Projection) -> bool {
    let mut below = node.input.schema().iter();
    (node.expr.iter().zip(node.schema.fields())).all(|(expr, own)| {
        let column = match expr {
            Expr::Alias(alias) if alias.metadata.is_none() => alias.expr.try_as_col(),
            other => other.try_as_col(),
        };
        let found = column.and_then(|column| {
            below.find(|(table, field)| {
                *field.name() == column.name && *table == column.relation.as_ref()
            })
        });
        found.is_some_and(|(_, field)| {
            (field.data_type(), field.is_nullable(), field.metadata())
                == (own.data_type(), own.is_nullable(), own.metadata())
        })
    })
}
