//! Turns a query's syntax into a plan, from its tables up.
//!
//! Each clause goes through two steps. **Binding** ([`bind`]) rewrites an expression's syntax so that
//! nothing is left to look up: over a table with the column `Id`, `ID + 1` becomes `orders."Id" + 1`.
//! Bound syntax can be compared, which is how a key of `GROUP BY` is found in the select list.
//! **Typing** ([`typed`]) makes DataFusion's expression of it, over a plan whose types are final.
//!
//! Between the two, each aggregate, window, `unnest` and subquery is lifted into a node of the plan,
//! and a **placeholder** for its value takes its place in the syntax.

mod asof;
mod bind;
mod call;
mod context;
mod cte;
mod decorrelate;
mod from;
mod group;
mod join;
mod label;
mod materialized;
mod narrow;
pub(super) mod nodes;
mod null_aware_in;
mod order;
mod over_rows;
mod pivot;
pub(super) mod relation;
mod repeatable;
mod repeated;
mod scope;
mod select;
mod sets;
mod star;
pub(crate) mod subquery;
mod table_function;
mod typed;
mod unnest;
mod uuid;
mod window;

use std::cell::Cell;
use std::collections::HashMap;
use std::mem;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{Expr as Sql, Query, SetExpr};

use super::functions::{Typed, constant};
use super::typing;
use context::Context;
pub(crate) use join::is_series;
pub(crate) use materialized::Materialized;
pub(super) use narrow::Words;
use order::OrderedPlan;
use relation::Inputs;
pub(super) use repeatable::is_nondeterministic;
use scope::Scope;

pub(super) struct Planner<'a> {
    state: &'a SessionState,
    context: Context<'a>,
    inputs: &'a Inputs,
    /// Keyed by the unique names that [`relation::find`] gave them.
    ctes: HashMap<String, cte::PlannedCte>,
    /// How often the statement reads each CTE and view.
    readers: HashMap<String, usize>,
    /// The views that have been read, as their readers are to read them.
    views: HashMap<String, LogicalPlan>,
    repeated: repeated::RepeatedQueries,
    /// The recursive CTEs whose recursive term is being planned.
    working_tables: Vec<String>,
    /// The select being planned, and those around it from the outside in.
    scope: Scope,
    outer: Vec<Scope>,
    placeholders: Vec<Typed>,
    subqueries: Vec<subquery::Subplan>,
    names: NameGenerator,
    /// Whether any expression has used a column of an enclosing query. Few do.
    correlated: bool,
    /// Whether any expression or view has made a UUID.
    has_uuids: bool,
    volatile_calls: usize,
    words: Option<&'a Words>,
    /// Whether a column was dropped since it is not among the `words`.
    pub has_narrowed: bool,
    computed: std::slice::Iter<'a, RecordBatch>,
    /// A plan whose rows planning needs, such as the values of a pivot. Planning cannot wait for I/O,
    /// so it fails. The caller runs this plan, adds its rows to `computed`, and plans again.
    pub pending: Option<LogicalPlan>,
}

/// Makes unique names for generated columns and tables.
#[derive(Default)]
struct NameGenerator(Cell<usize>);

impl NameGenerator {
    fn fresh(&self, role: &str) -> String {
        self.0.set(self.0.get() + 1);
        format!("#{role}{}", self.0.get())
    }
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        state: &'a SessionState,
        inputs: &'a Inputs,
        computed: &'a [RecordBatch],
        words: Option<&'a Words>,
    ) -> Self {
        Self {
            state,
            context: Context::new(state),
            inputs,
            ctes: HashMap::new(),
            readers: HashMap::new(),
            views: HashMap::new(),
            repeated: repeated::RepeatedQueries::default(),
            working_tables: Vec::new(),
            scope: Scope::default(),
            outer: Vec::new(),
            placeholders: Vec::new(),
            subqueries: Vec::new(),
            names: NameGenerator::default(),
            correlated: false,
            has_uuids: false,
            volatile_calls: 0,
            words,
            has_narrowed: false,
            computed: computed.iter(),
            pending: None,
        }
    }

    /// Plans a top-level query.
    pub(super) fn statement(&mut self, query: &Query) -> Result<LogicalPlan> {
        self.count_readers(query);
        self.repeated = repeated::RepeatedQueries::of(query);
        let plan = self.query(query)?.finish()?;
        if let Some(column) = self.outer_column(&plan, None)? {
            return plan_err!("a subquery uses {column}, which is not a key of GROUP BY");
        }
        let fields = plan.schema().fields().iter();
        let shape = fields.map(|it| (it.name().clone(), typing::output_type(it.data_type())));
        let shape = shape.collect();
        nodes::reshape(plan, shape)
    }

    /// Plans a top-level expression over the columns of `schema`.
    pub(super) fn expression(&mut self, sql: &Sql, schema: &DFSchema) -> Result<Expr> {
        self.scope = Scope::of_schema(schema);
        let mut sql = self.bind(sql.clone())?;
        self.keep_subqueries(&mut sql, schema)?;
        Ok(self.typed(sql, schema)?.expr)
    }

    fn query(&mut self, query: &Query) -> Result<OrderedPlan> {
        self.query_with(query, &|planner, body| planner.set_expr(body))
    }

    /// Plans a query, with `combine` for a body that is more than one select.
    fn query_with(
        &mut self,
        query: &Query,
        combine: &dyn Fn(&mut Self, &SetExpr) -> Result<OrderedPlan>,
    ) -> Result<OrderedPlan> {
        if let Some(with) = &query.with {
            for cte in &with.cte_tables {
                self.define(cte, with.recursive)?;
            }
        }
        let order = query.order_by.as_ref();
        let rows = match (&*query.body, order) {
            (SetExpr::Select(select), _) => {
                self.in_new_scope(|planner| planner.select(select, order))?
            }
            (body, None) => combine(self, body)?,
            (body, Some(order)) => {
                let rows = combine(self, body)?;
                self.in_new_scope(|planner| planner.order_result(rows, order))?
            }
        };
        match &query.limit_clause {
            Some(limit) => self.in_new_scope(|planner| planner.limit(rows, limit)),
            None => Ok(rows),
        }
    }

    fn in_new_scope<T>(&mut self, plan: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.outer.push(mem::take(&mut self.scope));
        let result = plan(self);
        self.scope = self.outer.pop().unwrap_or_default();
        result
    }

    /// The rows of `plan`, if they are computed already. `what` names them in errors. See [`Self::pending`].
    fn rows_of(&mut self, plan: LogicalPlan, what: &str) -> Result<&'a RecordBatch> {
        if let Some(column) = self.outer_column(&plan, None)? {
            return plan_err!("{what} cannot depend on {column} of the query around it");
        }
        if let Some(rows) = self.computed.next() {
            return Ok(rows);
        }
        self.pending = Some(plan);
        plan_err!("{what} must be computed first")
    }

    /// The values of bound expressions that use no column.
    fn constants(&mut self, values: Vec<Sql>, what: &str) -> Result<Vec<ScalarValue>> {
        let mut plan = nodes::one_row();
        let values = values
            .into_iter()
            .map(|value| self.evaluate(&mut plan, value));
        let values = values.collect::<Result<Vec<_>>>()?;
        if let Some(folded) = values.iter().map(constant::value).collect() {
            return Ok(folded);
        }
        let exprs = values.into_iter();
        let exprs = exprs.map(|value| value.expr.alias(self.names.fresh("constant")));
        let plan = nodes::project(plan, exprs.collect())?;
        let columns = self.rows_of(plan, what)?.columns().iter();
        columns
            .map(|values| ScalarValue::try_from_array(values, 0))
            .collect()
    }
}
