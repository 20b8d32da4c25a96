//! What DataFusion's planner may ask for while it plans an expression: functions, operators and types.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, Result, TableReference, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{
    ContextProvider, ExprPlanner, PlannerResult, RawBinaryExpr, TypePlanner,
};
use datafusion::logical_expr::{
    AggregateUDF, HigherOrderUDF, Operator, ScalarUDF, TableSource, WindowUDF, binary_expr,
};
use datafusion::sql::planner::{NullOrdering, ParserOptions, SqlToRel};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use crate::sql::functions::{self, lookup};
use crate::sql::types;

pub(super) struct Context<'a> {
    state: &'a SessionState,
    planners: Vec<Arc<dyn ExprPlanner>>,
}

impl<'a> Context<'a> {
    pub(super) fn new(state: &'a SessionState) -> Self {
        let mut planners: Vec<Arc<dyn ExprPlanner>> = vec![Arc::new(Operators)];
        planners.extend_from_slice(state.expr_planners());
        Self { state, planners }
    }

    pub(super) fn planner(&self) -> SqlToRel<'_, Self> {
        let options = ParserOptions::new()
            .with_enable_ident_normalization(false)
            .with_parse_float_as_decimal(true)
            .with_default_null_ordering(NullOrdering::NullsLast)
            .with_collect_spans(true);
        SqlToRel::new_with_options(self, options)
    }
}

impl ContextProvider for Context<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        plan_err!("the table {name} cannot be read in this place")
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(types::Types))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        lookup::scalar(self.state, name)
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        lookup::higher_order(self.state, name)
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        lookup::aggregate(self.state, name)
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        lookup::window(self.state, name)
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        lookup::names(self.state)
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.state.window_functions().keys().cloned().collect()
    }
}

/// Hands operators to the macros of the same name.
#[derive(Debug)]
struct Operators;

impl ExprPlanner for Operators {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        _: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        // Typing settles `||`. It stays an operator, whose long chains cost far less than calls.
        if expr.op == BinaryOperator::StringConcat {
            let joined = binary_expr(expr.left, Operator::StringConcat, expr.right);
            return Ok(PlannerResult::Planned(joined));
        }
        Ok(match functions::named(&expr.op.to_string()) {
            Some(operator) => PlannerResult::Planned(operator.call(vec![expr.left, expr.right])),
            None => PlannerResult::Original(expr),
        })
    }
}
