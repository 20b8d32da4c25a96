//! What DataFusion's planner may ask for: tables, functions, operators and types.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, SchemaRef, TimeUnit};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, Result, ScalarValue, TableReference, plan_datafusion_err};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::functions::all_default_functions;
use datafusion::logical_expr::planner::{
    ContextProvider, ExprPlanner, PlannerResult, RawBinaryExpr, RawFieldAccessExpr, TypePlanner,
};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{
    AggregateUDF, Expr, ExprSchemable, GetFieldAccess, HigherOrderUDF, LogicalTableSource,
    ScalarUDF, TableSource, WindowUDF,
};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::sql::planner::{NullOrdering, ParserOptions, SqlToRel};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use super::names::find_name;
use super::relation::Inputs;
use super::{functions, types, typing};

pub(super) struct Context<'a> {
    state: &'a SessionState,
    inputs: &'a Inputs,
    planners: Vec<Arc<dyn ExprPlanner>>,
}

impl<'a> Context<'a> {
    pub(super) fn new(state: &'a SessionState, inputs: &'a Inputs) -> Self {
        let mut planners: Vec<Arc<dyn ExprPlanner>> = vec![Arc::new(Operators)];
        planners.extend_from_slice(state.expr_planners());
        Self {
            state,
            inputs,
            planners,
        }
    }

    pub(super) fn planner(&self) -> SqlToRel<'_, Self> {
        let options = ParserOptions::new()
            .with_enable_ident_normalization(false)
            .with_parse_float_as_decimal(true)
            .with_default_null_ordering(NullOrdering::NullsLast)
            .with_collect_spans(true);
        SqlToRel::new_with_options(self, options)
    }

    /// The value of an argument of `range`, in the types that DataFusion's `range` takes.
    fn constant(&self, arg: Expr) -> Result<Expr> {
        let schema = DFSchema::empty();
        let arg = typing::expr(arg, &schema, self.inputs)?;
        let wanted = match arg.get_type(&schema)? {
            integer if integer.is_integer() => DataType::Int64,
            DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Nanosecond, zone),
            other => other,
        };
        let context = SimplifyContext::builder()
            .with_config_options(Arc::clone(self.state.config_options()))
            .with_query_execution_start_time(Some(chrono::Utc::now()))
            .build();
        ExprSimplifier::new(context).simplify(arg.cast_to(&wanted, &schema)?)
    }
}

fn function<T>(functions: &HashMap<String, Arc<T>>, name: &str) -> Option<Arc<T>> {
    let other_case = || functions.get(find_name(functions.keys(), name)?);
    functions.get(name).or_else(other_case).cloned()
}

impl ContextProvider for Context<'_> {
    /// A stand-in with the relation's columns. The relation's own plan goes in after typing, so
    /// that a caller's DataFrame keeps DataFusion's meaning.
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        let plan = self.inputs.get(name.table());
        let plan = plan.ok_or_else(|| plan_datafusion_err!("table {name} not found"))?;
        Ok(Arc::new(LogicalTableSource::new(Arc::clone(
            plan.schema().inner(),
        ))))
    }

    fn get_table_function_source(
        &self,
        name: &str,
        args: Vec<Expr>,
    ) -> Result<Arc<dyn TableSource>> {
        let table = function(self.state.table_functions(), name)
            .ok_or_else(|| plan_datafusion_err!("table function {name}() not found"))?;
        let args = args
            .into_iter()
            .map(|arg| self.constant(arg))
            .collect::<Result<Vec<_>>>()?;
        let args = TableFunctionArgs::new(&args, self.state);
        Ok(provider_as_source(
            table.create_table_provider_with_args(args)?,
        ))
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> Result<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(
            name, schema,
        ))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(types::Types))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        // A macro replaces DataFusion's function of that name, but not one that the caller registered.
        static BUILT_IN: LazyLock<Vec<Arc<ScalarUDF>>> = LazyLock::new(all_default_functions);
        match (
            function(self.state.scalar_functions(), name),
            functions::named(name),
        ) {
            (Some(registered), Some(ours)) if BUILT_IN.contains(&registered) => Some(ours),
            (registered, ours) => registered.or(ours),
        }
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        function(self.state.higher_order_functions(), name)
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        function(self.state.aggregate_functions(), name)
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        function(self.state.window_functions(), name)
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.state.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        self.state
            .higher_order_functions()
            .keys()
            .cloned()
            .collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.state.window_functions().keys().cloned().collect()
    }
}

/// Hands operators to the macros of the same name, and finds struct fields in any case.
#[derive(Debug)]
struct Operators;

impl ExprPlanner for Operators {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        // DataFusion plans `||` itself for text and lists, and long chains of it far faster.
        let joinable = |side: &Expr| {
            side.get_type(schema)
                .is_ok_and(|found| found.is_string() || found.is_nested())
        };
        let native = expr.op == BinaryOperator::StringConcat
            && (joinable(&expr.right) || joinable(&expr.left));
        Ok(match functions::named(&expr.op.to_string()) {
            Some(operator) if !native => {
                PlannerResult::Planned(operator.call(vec![expr.left, expr.right]))
            }
            _ => PlannerResult::Original(expr),
        })
    }

    fn plan_field_access(
        &self,
        mut access: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawFieldAccessExpr>> {
        if let GetFieldAccess::NamedStructField {
            name: ScalarValue::Utf8(Some(name)),
        } = &mut access.field_access
            && let Ok(DataType::Struct(fields)) = access.expr.get_type(schema)
            && let Some(stored) = find_name(fields.iter().map(|field| field.name()), name)
        {
            name.clone_from(stored);
        }
        Ok(PlannerResult::Original(access))
    }
}
