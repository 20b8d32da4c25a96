//! SQL with DuckDB's meaning, planned by DataFusion.
//!
//! A query goes through five steps:
//!
//! 1. [`parse`] reads the text with DuckDB's grammar.
//! 2. [`relation`] finds the tables and files that it reads, and the caller resolves them.
//! 3. [`names`] binds each name, ignoring case, to an exact column, and has [`syntax`] turn forms
//!    that DataFusion lacks into function calls.
//! 4. DataFusion's planner builds a plan, with what [`context`] gives it.
//! 5. [`typing`] settles each type by DuckDB's rules, expands the macros of [`functions`] and
//!    inlines the relations.
//!
//! The result is an ordinary plan that needs no rule of ours to be optimized or run.

mod context;
mod depth;
mod errors;
mod functions;
mod names;
mod parse;
mod relation;
pub(crate) mod statement;
mod syntax;
#[cfg(test)]
mod tests;
mod types;
mod typing;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::prelude::SessionConfig;
use datafusion::sql::planner::PlannerContext;
use datafusion::sql::sqlparser::ast::{Query, Statement};

use context::Context;
use names::Binder;
use relation::Inputs;
pub(crate) use relation::{Literal, Relation, Relations};

/// A session in UTC that sorts NULL last. `now()` has a value once `mark_start_execution` has been
/// called on it, as `SessionContext::state` does.
pub(crate) fn session() -> SessionStateBuilder {
    depth::widen_stack_margin();
    let mut config = SessionConfig::new();
    let options = config.options_mut();
    options.execution.time_zone = Some(types::UTC.to_owned());
    options.sql_parser.default_null_ordering = "nulls_last".to_owned();
    options.sql_parser.parse_float_as_decimal = true;
    SessionStateBuilder::new()
        .with_config(config)
        .with_default_features()
}

/// Plans one query, without optimizing it. Its columns keep their spelling and have distinct names.
pub(crate) async fn plan_query(
    state: &SessionState,
    sql: &str,
    relations: &dyn Relations,
) -> Result<LogicalPlan> {
    let query = depth::with_stack_for(sql, || parse::query(sql))?;
    plan_parsed(state, sql, query, relations).await
}

/// Like [`plan_query`], for a query that was parsed from `sql` or from parts of it.
pub(crate) async fn plan_parsed(
    state: &SessionState,
    sql: &str,
    mut query: Box<Query>,
    relations: &dyn Relations,
) -> Result<LogicalPlan> {
    let found = depth::with_stack_for(sql, || relation::find(&mut query))?;
    let inputs = Inputs::resolve(found, relations, state).await?;
    let limit = depth::plan_limit();
    depth::with_stack_for(sql, || {
        let names = Binder::new(state, &inputs).query(&mut query)?;
        let plan = Context::new(state, &inputs)
            .planner()
            .sql_statement_to_plan(Statement::Query(query))?;
        depth::check_plan(&plan, depth::MAX_PLAN_DEPTH)?;
        let plan = typing::query(plan, &names, &inputs)?;
        depth::check_plan(&plan, limit).map(|()| plan)
    })
    .map_err(errors::shorten)
}

/// Plans an expression over the columns of `schema`, whose names and qualifiers match in any case.
pub(crate) async fn plan_expr(
    state: &SessionState,
    sql: &str,
    schema: &DFSchema,
    relations: &dyn Relations,
) -> Result<Expr> {
    let (mut expr, found) = depth::with_stack_for(sql, || {
        let mut expr = parse::expr(sql)?;
        relation::find(&mut expr).map(|found| (expr, found))
    })?;
    let inputs = Inputs::resolve(found, relations, state).await?;
    depth::with_stack_for(sql, || {
        Binder::new(state, &inputs).expr_over(&mut expr, schema)?;
        let context = Context::new(state, &inputs);
        let expr = context
            .planner()
            .sql_to_expr(expr, schema, &mut PlannerContext::new())?;
        typing::expr(expr, schema, &inputs)
    })
    .map_err(errors::shorten)
}

/// The Arrow type for a SQL type such as `DECIMAL(10,2)`.
pub(crate) fn data_type(sql_type: &str) -> Result<DataType> {
    depth::with_stack_for(sql_type, || types::to_arrow(&parse::data_type(sql_type)?))
}

/// `value` cast as DuckDB casts it.
pub(crate) fn cast(value: Expr, schema: &DFSchema, to: &DataType) -> Result<Expr> {
    Ok(functions::cast::convert(
        functions::Typed::new(value, schema)?,
        to,
    ))
}

/// Timestamps as the text that a cast gives them, in the string type `to`.
pub(crate) fn timestamp_text(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    functions::convert::timestamp_to_text(values, to, functions::convert::OnFailure::Error)
}
