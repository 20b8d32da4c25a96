//! Settles the types of a fresh plan, from its leaves up.
//!
//! While DataFusion plans, a type is a guess: a union reports its first branch's, a `CASE` its first
//! result's. So every choice that hangs on a type waits for this pass. It runs once per query, and
//! never over the plans of the query's relations, which it puts in place as it goes.

mod expr;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, TableReference, plan_err};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Projection, RecursiveQuery, SubqueryAlias, Union, Values,
};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercionRewriter;
use itertools::Itertools;

use super::functions::Typed;
use super::functions::cast::convert;
use super::functions::common_type::common_type;
use super::relation::Inputs;
use super::types;
use expr::Typer;

/// Types a query, and gives it the column names `names` and one type for text.
pub(super) fn query(plan: LogicalPlan, names: &[String], inputs: &Inputs) -> Result<LogicalPlan> {
    let plan = typed(plan, &DFSchema::empty(), inputs)?;
    if plan.schema().fields().len() != names.len() {
        return plan_err!("unnest() of a struct is not supported; select its fields");
    }
    let wanted = columns(&plan)
        .zip(names)
        .map(|(column, name)| match column.data_type {
            DataType::Utf8 | DataType::LargeUtf8 => (name.clone(), DataType::Utf8View),
            other => (name.clone(), other),
        });
    let wanted = wanted.collect();
    reshape(plan, wanted)
}

/// Types an expression that stands alone.
pub(super) fn expr(expr: Expr, schema: &DFSchema, inputs: &Inputs) -> Result<Expr> {
    Ok(Typer {
        schema,
        outer: &DFSchema::empty(),
        inputs,
    }
    .expr(expr)?
    .unalias_nested()
    .data)
}

/// `outer` holds the columns of the enclosing queries.
fn typed(plan: LogicalPlan, outer: &DFSchema, inputs: &Inputs) -> Result<LogicalPlan> {
    Ok(plan
        .transform_up(|node| typed_node(node, outer, inputs).map(Transformed::yes))?
        .data)
}

fn typed_node(node: LogicalPlan, outer: &DFSchema, inputs: &Inputs) -> Result<LogicalPlan> {
    let schema = merge_schema(&node.inputs());
    let typer = Typer {
        schema: &schema,
        outer,
        inputs,
    };
    let node = match node {
        LogicalPlan::TableScan(ref scan) => {
            return match scan.table_name.table() {
                "range()" | "generate_series()" => series(scan.table_name.clone(), node),
                key => Ok(inputs.get(key).cloned().unwrap_or(node)),
            };
        }
        LogicalPlan::SubqueryAlias(SubqueryAlias { input, alias, .. }) => {
            let input = match &*input {
                LogicalPlan::SubqueryAlias(inner) => Arc::clone(&inner.input),
                _ => input,
            };
            return SubqueryAlias::try_new(input, alias).map(LogicalPlan::SubqueryAlias);
        }
        LogicalPlan::Values(rows) => return values(rows, &typer),
        LogicalPlan::Union(branches) => return union(branches),
        LogicalPlan::RecursiveQuery(query) => return recursive(query),
        // INTERSECT and EXCEPT, the only joins that come with their keys paired.
        LogicalPlan::Join(mut join) if !join.on.is_empty() => {
            for (left, right) in &mut join.on {
                let pair = [
                    Typed::new(left.clone(), join.left.schema())?,
                    Typed::new(right.clone(), join.right.schema())?,
                ];
                if let Some(to) = common_type(&pair) {
                    [*left, *right] = pair.map(|key| convert(key, &to));
                }
            }
            LogicalPlan::Join(join)
        }
        node => {
            let names = NamePreserver::new(&node);
            let keeping_name = |expr: Expr| {
                let name = names.save(&expr);
                Ok(Transformed::yes(name.restore(typer.expr(expr)?)))
            };
            let node = node.map_expressions(|expr| match expr {
                Expr::GroupingSet(_) => expr.map_children(keeping_name),
                _ => keeping_name(expr),
            });
            node?.data
        }
    };
    TypeCoercionRewriter::new(&schema)
        .coerce_plan(node)?
        .recompute_schema()
}

/// DataFusion's series of timestamps come in nanoseconds.
fn series(name: TableReference, scan: LogicalPlan) -> Result<LogicalPlan> {
    let field = scan.schema().field(0);
    let DataType::Timestamp(_, zone) = field.data_type() else {
        return Ok(scan);
    };
    let wanted = vec![(
        field.name().clone(),
        types::timestamp(TimeUnit::Microsecond, zone.is_some()),
    )];
    LogicalPlanBuilder::from(reshape(scan, wanted)?)
        .alias(name)?
        .build()
}

fn values(
    Values {
        values: mut rows,
        schema,
    }: Values,
    typer: &Typer,
) -> Result<LogicalPlan> {
    for index in 0..schema.fields().len() {
        // Bare casts and the types of NULLs are the planner's guesses; the user's casts are macros.
        for cell in rows.iter_mut().map(|row| &mut row[index]) {
            *cell = match std::mem::take(cell) {
                Expr::Cast(guess) => typer.expr(*guess.expr)?,
                Expr::Literal(guess, _) if guess.is_null() => Expr::default(),
                written => typer.expr(written)?,
            };
        }
        typer.cast_all(rows.iter_mut().map(|row| &mut row[index]), common_type)?;
    }
    LogicalPlanBuilder::values(rows)?.build()
}

fn union(Union { inputs, schema }: Union) -> Result<LogicalPlan> {
    // One wide union for a chain of them keeps the plan shallow.
    let inputs = inputs
        .into_iter()
        .flat_map(|input| match &*input {
            LogicalPlan::Union(inner) => inner.inputs.clone(),
            _ => vec![input],
        })
        .collect_vec();
    let branches = inputs
        .iter()
        .map(|input| columns(input).collect_vec())
        .collect_vec();
    let common = (0..schema.fields().len())
        .map(|index| {
            common_type(
                &branches
                    .iter()
                    .map(|branch| branch[index].clone())
                    .collect_vec(),
            )
        })
        .collect_vec();
    let inputs = inputs.into_iter().map(|input| {
        let wanted = input
            .schema()
            .fields()
            .iter()
            .zip(&common)
            .map(|(field, common)| {
                (
                    field.name().clone(),
                    common.as_ref().unwrap_or(field.data_type()).clone(),
                )
            });
        let wanted = wanted.collect();
        reshape(Arc::unwrap_or_clone(input), wanted).map(Arc::new)
    });
    TypeCoercionRewriter::coerce_union(Union::try_new_with_loose_types(inputs.try_collect()?)?)
}

/// The second term reads the rows so far in the types that the planner guessed, so both yield those.
fn recursive(query: RecursiveQuery) -> Result<LogicalPlan> {
    let fields = query.schema.fields().iter();
    let wanted = fields
        .map(|field| (field.name().clone(), field.data_type().clone()))
        .collect_vec();
    let term = |term| reshape(Arc::unwrap_or_clone(term), wanted.clone()).map(Arc::new);
    let (first, second) = (term(query.static_term)?, term(query.recursive_term)?);
    RecursiveQuery::try_new(query.name, first, second, query.is_distinct)
        .map(LogicalPlan::RecursiveQuery)
}

fn columns(plan: &LogicalPlan) -> impl Iterator<Item = Typed> {
    let columns = plan.schema().iter();
    columns.map(|column| Typed {
        expr: Expr::from(column),
        data_type: column.1.data_type().clone(),
    })
}

/// Gives the plan's columns these names and types, with a projection only if any differs.
fn reshape(plan: LogicalPlan, wanted: Vec<(String, DataType)>) -> Result<LogicalPlan> {
    let mut fields = plan.schema().fields().iter().zip(&wanted);
    if fields.all(|(field, (name, to))| field.name() == name && field.data_type() == to) {
        return Ok(plan);
    }
    let exprs = columns(&plan)
        .zip(wanted)
        .map(|(column, (name, to))| match convert(column, &to) {
            Expr::Column(column) if column.name == name => Expr::Column(column),
            changed => changed.alias(name),
        });
    Projection::try_new(exprs.collect(), Arc::new(plan)).map(LogicalPlan::Projection)
}
