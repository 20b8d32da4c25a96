//! Window functions.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{DFSchemaRef, Result};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::sql::sqlparser::ast::{
    DataType, Expr as Sql, Function, Ident, NamedWindowDefinition, NamedWindowExpr, OrderByExpr,
    Value, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowSpec, WindowType,
};
use datafusion::sql::sqlparser::tokenizer::Span;
use indexmap::IndexMap;

use super::call::{ORDERED, is_window};
use super::scope::not_found;
use super::typed::{is_name, try_substitute};
use super::{Planner, bind, nodes};
use crate::sql::functions::lookup;
use crate::sql::names::same;
use crate::sql::{errors, syntax};

/// Functions of a row's position, which have no frame.
const BY_POSITION: [&str; 4] = ["lag", "lead", "ntile", "row_number"];
/// Functions that pick a row of their frame by its position.
const BY_PLACE_IN_FRAME: [&str; 3] = ["first_value", "last_value", "nth_value"];
/// Functions for which all rows tie if their window has no order.
const BY_PEERS: [&str; 5] = [
    "cume_dist",
    "dense_rank",
    "percent_rank",
    "rank",
    "rank_dense",
];

const WHOLE_PARTITION: WindowFrame = WindowFrame {
    units: WindowFrameUnits::Rows,
    start_bound: WindowFrameBound::Preceding(None),
    end_bound: Some(WindowFrameBound::Following(None)),
};

impl Planner<'_> {
    /// Binds `OVER (...)`. `own_order` is the `ORDER BY` among the call's arguments.
    pub(super) fn bind_window(
        &mut self,
        over: WindowType,
        function: &str,
        own_order: Vec<OrderByExpr>,
        span: Span,
    ) -> Result<WindowType> {
        let mut window = match over {
            WindowType::NamedWindow(name) => named(&self.scope.windows, &name)?,
            WindowType::WindowSpec(window) => complete(&self.scope.windows, window)?,
        };
        for key in &mut window.partition_by {
            *key = self.bind(syntax::take(key))?;
        }
        window.order_by = self.sort_keys(window.order_by)?;
        if let Some(frame) = &mut window.window_frame {
            let units = frame.units;
            for bound in [&mut frame.start_bound]
                .into_iter()
                .chain(&mut frame.end_bound)
            {
                if let WindowFrameBound::Preceding(Some(distance))
                | WindowFrameBound::Following(Some(distance)) = bound
                {
                    **distance = self.distance(syntax::take(distance), units)?;
                }
            }
        }
        let is_plain_aggregate = lookup::window(self.state, function).is_none();
        let is_implied = is_plain_aggregate && window.order_by.starts_with(&own_order);
        if !own_order.is_empty() && !is_implied {
            if !is_whole(&window) {
                let message = format!(
                    "{function}(... ORDER BY ...) is not supported over a moving frame; order the window instead"
                );
                return Err(errors::unsupported_at(span, message));
            }
            window.order_by = own_order;
            window.window_frame = Some(WHOLE_PARTITION);
        }
        Ok(WindowType::WindowSpec(window))
    }

    /// A frame's `n` in `n PRECEDING`, as the literal that DataFusion wants. It takes that of a
    /// `RANGE` as text, whatever its type.
    fn distance(&mut self, sql: Sql, units: WindowFrameUnits) -> Result<Sql> {
        if let Some(count) = syntax::as_number(&sql) {
            return Ok(syntax::number(count));
        }
        let mut value = self.bind(sql)?;
        let span = syntax::span_of(&mut value);
        let refuse = || errors::at(span, "a frame's bound must be a constant, and not negative");
        if syntax::contains(&mut value, &is_name) {
            return Err(refuse());
        }
        if units != WindowFrameUnits::Range {
            value = bind::cast("cast", value, DataType::BigInt(None))?;
        }
        let is_float = self.type_of(&value)?.is_floating();
        let value = bind::cast("cast", value, DataType::Text)?;
        let values = self.constants(vec![value], "a frame's bound")?;
        let text = values.first().and_then(|value| value.try_as_str()?);
        let text = text
            .filter(|text| !text.starts_with('-'))
            .ok_or_else(refuse)?;
        let text = match text.parse::<f64>() {
            Ok(number) if is_float => format!("{number:e}"),
            _ => text.to_owned(),
        };
        Ok(Sql::value(Value::Number(text, false)))
    }

    /// Computes the window calls in what comes `later`, and puts placeholders in their place.
    pub(super) fn windows(
        &mut self,
        mut plan: LogicalPlan,
        later: Vec<&mut Sql>,
    ) -> Result<LogicalPlan> {
        // One node for each way to sort.
        let mut sorts: IndexMap<(Vec<Expr>, Vec<SortExpr>), Vec<Expr>> = IndexMap::new();
        let mut known: HashMap<Sql, Sql> = HashMap::new();
        // Calls that are written differently may share a part, as `sum` and `avg` do.
        let mut columns: IndexMap<Expr, String> = IndexMap::new();
        for call in later
            .into_iter()
            .flat_map(|sql| syntax::find(sql, &is_window))
        {
            if let Some(done) = known.get(call) {
                *call = done.clone();
                continue;
            }
            for part in syntax::children(call) {
                self.forbid(part, "a window function")?;
            }
            let mut ordered = call.clone();
            if let (Some(name), Sql::Function(function)) = (syntax::called(call), &mut ordered) {
                inherit_order(name, function, &self.scope.order);
            }
            let mut value = self.evaluate(&mut plan, ordered)?;
            value.expr = try_substitute(value.expr, &mut |part| {
                let Expr::WindowFunction(window) = part else {
                    return Ok(None);
                };
                let name = columns
                    .entry(as_optimized(part, plan.schema()))
                    .or_insert_with(|| {
                        let (params, name) = (&window.params, self.names.fresh("window"));
                        let sort = (params.partition_by.clone(), params.order_by.clone());
                        sorts
                            .entry(sort)
                            .or_default()
                            .push(part.clone().alias(&name));
                        name
                    });
                Ok(Some(nodes::column(name)))
            })?;
            let done = self.placeholder(value);
            known.insert(std::mem::replace(call, done.clone()), done);
        }
        // A window with no keys sees the rows as they come, so it goes before any sort.
        sorts.sort_by_key(|(partition, order), _| !partition.is_empty() || !order.is_empty());
        sorts.into_values().try_fold(plan, nodes::window)
    }
}

fn is_whole(window: &WindowSpec) -> bool {
    match &window.window_frame {
        Some(frame) => *frame == WHOLE_PARTITION,
        None => window.order_by.is_empty(),
    }
}

/// Gives a window with no `ORDER BY` the `order` of a subquery's rows, if the result depends on it.
fn inherit_order(name: &str, call: &mut Function, order: &[OrderByExpr]) {
    let Some(WindowType::WindowSpec(window)) = &mut call.over else {
        return;
    };
    if order.is_empty() || !window.order_by.is_empty() || BY_PEERS.contains(&name) {
        return;
    }
    let units = window.window_frame.as_ref().map(|frame| frame.units);
    let moves = units == Some(WindowFrameUnits::Rows) && !is_whole(window);
    if BY_POSITION.contains(&name) || moves {
        window.order_by = order.to_vec();
    } else if is_whole(window) && (BY_PLACE_IN_FRAME.contains(&name) || ORDERED.contains(&name)) {
        (window.order_by, window.window_frame) = (order.to_vec(), Some(WHOLE_PARTITION));
    }
}

/// What the optimizer will make of a call. It fails on a node that holds the same one twice.
fn as_optimized(call: &Expr, schema: &DFSchemaRef) -> Expr {
    let context = SimplifyContext::builder().with_schema(Arc::clone(schema));
    let simplifier = ExprSimplifier::new(context.build());
    let coerced = simplifier.coerce(call.clone(), schema);
    let simplified = coerced.and_then(|call| simplifier.simplify(call));
    simplified.unwrap_or_else(|_| call.clone())
}

/// The window that `OVER name` means. It may build on those defined before it.
fn named(defined: &[NamedWindowDefinition], name: &Ident) -> Result<WindowSpec> {
    let mut all = defined.iter();
    let Some(index) = all.position(|window| same(&window.0.value, &name.value)) else {
        let known = defined.iter().map(|window| window.0.value.as_str());
        let name = std::slice::from_ref(name);
        return Err(not_found("window", name, known.collect()));
    };
    match &defined[index].1 {
        NamedWindowExpr::NamedWindow(other) => named(&defined[..index], other),
        NamedWindowExpr::WindowSpec(window) => complete(&defined[..index], window.clone()),
    }
}

/// Fills in `OVER (name ORDER BY ...)` from the named window.
fn complete(defined: &[NamedWindowDefinition], mut window: WindowSpec) -> Result<WindowSpec> {
    if let Some(name) = window.window_name.take() {
        let base = named(defined, &name)?;
        window.partition_by.splice(..0, base.partition_by);
        window.order_by.splice(..0, base.order_by);
        window.window_frame = window.window_frame.or(base.window_frame);
    }
    Ok(window)
}
