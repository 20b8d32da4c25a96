//! SQL with DuckDB's meaning, planned by DataFusion.
//!
//! A query goes through these steps:
//!
//! 1. [`parse`] reads the text with DuckDB's grammar. [`statement`] reads what is not a query.
//! 2. [`query`] has the caller resolve its tables, binds its names and builds the plan, node by node.
//! 3. [`typing`] types each expression by DuckDB's rules, and expands the macros of [`functions`].
//! 4. DataFusion optimizes the plan, with the rules of [`optimizer`] and [`workarounds`] added.
//!
//! This folder imports nothing from the rest of the crate.

mod analysis;
mod errors;
pub(crate) mod functions;
mod limits;
mod names;
mod optimizer;
mod parse;
pub(crate) mod query;
pub(crate) mod statement;
#[cfg(test)]
mod tests;
mod types;
pub(crate) mod typing;
pub(crate) mod workarounds;

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, LogicalPlan, ScalarUDF};
use datafusion::optimizer::analyzer::resolve_grouping_function::ResolveGroupingFunction;
use datafusion::prelude::SessionConfig;
use datafusion::sql::sqlparser::ast::Query;
use futures::FutureExt;
use futures::future::BoxFuture;

pub(crate) use analysis::{fallible, lineage, row_choice, terms};
pub(crate) use errors::{Mistake, Position, secrets};
pub(crate) use functions::compile::compile;
pub(crate) use functions::convert::fast_parse;
pub(crate) use functions::id::FunctionId;
pub(crate) use functions::json::{JsonScanner, MalformedJson, ShareJsonParsing};
pub(crate) use functions::time::{TimeDialect, TimeFormat, Unit};
use limits::{depth, size};
#[cfg(feature = "dbt")]
pub(crate) use names::nearest_within;
pub(crate) use names::{quote, quote_text, spell, unique_name, unique_scan};
pub(crate) use optimizer::normalize;
use parse::syntax;
pub(crate) use parse::{exact_tokens, without_layout};
use query::relation::{self, Inputs, RelationRef};
pub(crate) use query::relation::{Literal, Relation, Relations};
pub(crate) use query::{Materialized, is_series};
use query::{Planner, Words};
pub(crate) use types::json::{
    JSON, has_json, has_json_column, is_json, is_json_and_text, json_as_text, malformed_json,
};
pub(crate) use types::leaves::{map_leaf_types, map_leaves};
pub(crate) use types::name::{sql_type, type_name};
pub(crate) use types::printing::printable;
pub use types::printing::to_json;

/// A session in UTC that sorts NULL last. `now()` has a value once `mark_start_execution` has been
/// called on it, as `SessionContext::state` does.
pub(crate) fn session() -> SessionStateBuilder {
    let mut config = SessionConfig::new();
    let options = config.options_mut();
    options.execution.time_zone = Some(types::UTC.to_owned());
    options.sql_parser.default_null_ordering = "nulls_last".to_owned();
    options.sql_parser.parse_float_as_decimal = true;
    // DataFusion's two plans can disagree on whether a CASE may be NULL, which fails this check.
    options.execution.skip_physical_aggregate_schema_check = true;
    // `Schedule` repeats the rules that need it.
    options.optimizer.max_passes = 1;
    SessionStateBuilder::new()
        .with_config(config)
        .with_physical_optimizer_rule(Arc::new(workarounds::work_table::ShareWorkTable))
        .with_default_features()
        .with_analyzer_rules(vec![
            Arc::new(ResolveGroupingFunction::new()),
            Arc::new(optimizer::CoerceTypes),
        ])
        .with_optimizer_rules(vec![Arc::new(optimizer::Schedule)])
        .with_physical_optimizer_rules(workarounds::physical_rules())
}

/// Plans one query, without optimizing it. Its columns keep their spelling and have distinct names.
///
/// A `PIVOT` that does not list its values reads its table here, to find them.
pub(crate) async fn plan_query(
    state: &SessionState,
    sql: &str,
    relations: &dyn Relations,
) -> Result<LogicalPlan> {
    let query = depth::with_stack_for(sql, || parse::query(sql));
    let query = query.map_err(|error| errors::explain(error, sql))?;
    plan_parsed(state, sql, query, relations).await
}

/// The same for a query that was parsed from `sql`, or from a part of it.
pub(crate) async fn plan_parsed(
    state: &SessionState,
    sql: &str,
    mut query: Box<Query>,
    relations: &dyn Relations,
) -> Result<LogicalPlan> {
    let found = depth::with_stack_for(sql, || relation::find(&mut query));
    let limit = depth::plan_limit();
    let plan = |planner: &mut Planner<'_>| {
        let plan = planner.statement(&query)?;
        size::check_plan(&plan, limit).map(|_| plan)
    };
    let planned = resolve_and_plan(state, sql, found, relations, &plan).await;
    depth::with_stack_for(sql, || drop(query));
    planned.map_err(|error| errors::explain(error, sql))
}

/// Plans an expression over the columns of `schema`, whose names and qualifiers match in any case.
pub(crate) async fn plan_expr(
    state: &SessionState,
    sql: &str,
    schema: &DFSchema,
    relations: &dyn Relations,
) -> Result<Expr> {
    let expr = depth::with_stack_for(sql, || parse::expr(sql));
    let mut expr = expr.map_err(|error| errors::explain(error, sql))?;
    let found = depth::with_stack_for(sql, || relation::find(&mut expr));
    let plan = |planner: &mut Planner<'_>| planner.expression(&expr, schema);
    let planned = resolve_and_plan(state, sql, found, relations, &plan).await;
    planned.map_err(|error| errors::explain(error, sql))
}

/// Resolves the relations that were `found`, and runs `plan` until it needs no more rows computed.
fn resolve_and_plan<'a, T: Send + 'a>(
    state: &'a SessionState,
    sql: &'a str,
    found: Result<Vec<RelationRef>>,
    relations: &'a dyn Relations,
    plan: &'a (dyn Fn(&mut Planner<'_>) -> Result<T> + Sync),
) -> BoxFuture<'a, Result<T>> {
    async move {
        let inputs = depth::with_room(Inputs::resolve(found?, relations, state)).await?;
        let (mut computed, mut words) = (Vec::new(), Words::of(sql));
        loop {
            let (planned, pending, has_narrowed) = depth::with_stack_for(sql, || {
                let mut planner = Planner::new(state, &inputs, &computed, words.as_ref());
                (
                    plan(&mut planner),
                    planner.pending.take(),
                    planner.has_narrowed,
                )
            });
            let Some(pending) = pending else {
                if planned.is_err() && has_narrowed {
                    words = None;
                    continue;
                }
                return planned;
            };
            size::check_plan(&pending, depth::plan_limit())?;
            computed.push(relations.collect(pending).await?);
        }
    }
    .boxed()
}

/// The Arrow type for a SQL type such as `DECIMAL(10,2)`.
pub(crate) fn data_type(sql_type: &str) -> Result<DataType> {
    let found = depth::with_stack_for(sql_type, || types::to_arrow(&parse::data_type(sql_type)?))?;
    Ok(typing::output_type(&found))
}

/// `value` cast as DuckDB casts it.
pub(crate) fn cast(value: Expr, schema: &DFSchema, to: &DataType) -> Result<Expr> {
    Ok(functions::cast::convert(
        functions::Typed::new(value, schema)?,
        to,
    ))
}

/// The values as `cast(... as varchar)` gives them, in the string type `to`.
pub fn to_text(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    convert(values, to)
}

/// `values` cast as DuckDB casts them.
pub(crate) fn convert(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    functions::convert::array(values, to, functions::convert::OnFailure::Error)
}

/// A call of a function over whole arrays. Two with the same name must be the same function.
pub(crate) fn function(
    name: impl Into<String>,
    returns: DataType,
    args: Vec<Expr>,
    run: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> Expr {
    kernel(name, returns, run).call(args)
}

/// Such a function, not yet called.
pub(crate) fn kernel(
    name: impl Into<String>,
    returns: DataType,
    run: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> ScalarUDF {
    functions::kernel::Kernel::over_arrays(name, returns, run).into()
}
