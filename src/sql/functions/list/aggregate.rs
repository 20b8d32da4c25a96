//! Aggregates over the elements of each list.

use datafusion::arrow::array::{BooleanArray, RecordBatch, StringViewBuilder, new_empty_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{and, filter};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{EmitTo, ExprSchemable, col, when};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercionRewriter;
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};
use datafusion::physical_plan::PhysicalExpr;

use super::List;
use super::arrays::{Batch, Lists, kernel, row_index};
use crate::sql::functions::aggregate;
use crate::sql::functions::prelude::*;

const ELEMENT: &str = "element";

/// `list_aggregate(list, 'name', ...)`.
pub(super) fn by_name(mut args: Vec<Typed>) -> Result<Expr> {
    let name = args.get(1).and_then(Typed::text_literal);
    let Some(name) = name.map(str::to_lowercase) else {
        return plan_err!("list_aggregate takes a list and an aggregate's name, such as 'sum'");
    };
    args.remove(1);
    over_list(&name, args)
}

/// The aggregate `name`, expanded as in any query, with a kernel in the place of each call in it.
pub(super) fn over_list(name: &str, args: Vec<Typed>) -> Result<Expr> {
    let Some(function) = aggregate::named(name) else {
        return plan_err!("{name} is not an aggregate function");
    };
    let mut args = args.into_iter();
    let Some(list) = args.next() else {
        return plan_err!("list_{name} takes a list");
    };
    let list = List::new(list, &format!("list_{name}"))?;
    let schema = Schema::new(vec![Field::new(ELEMENT, list.item.clone(), true)]);
    let (schema, list) = (Arc::new(DFSchema::try_from(schema)?), list.expr());
    let options = args.map(|arg| constant::required(&arg, "an option of list_aggregate").map(lit));
    let args = [Ok(col(ELEMENT))]
        .into_iter()
        .chain(options)
        .try_collect()?;
    let expanded = aggregate::expand(function.call(args), &schema)?;
    let expanded = expanded
        .rewrite(&mut TypeCoercionRewriter::new(&schema))?
        .data;
    let result = expanded.transform_up(|call| {
        if !matches!(call, Expr::AggregateFunction(_)) {
            return Ok(Transformed::no(call));
        }
        let (name, to) = (format!("list_{call}"), call.get_type(&schema)?);
        let schema = Arc::clone(&schema);
        let each = kernel(name, to, move |batch| accumulate(&call, &schema, batch));
        Ok(Transformed::yes(each.call([list.clone()])))
    });
    when(list.clone().is_not_null(), result?.data).end()
}

fn accumulate(call: &Expr, schema: &DFSchema, batch: &Batch) -> Result<ArrayRef> {
    let (props, context) = (ExecutionProps::new(), PhysicalPlanningContext::default());
    let call = LoweredAggregateBuilder::new(call, schema, schema.as_arrow(), &props, &context);
    let (call, lists) = (call.build()?, batch.lists(0)?);
    if batch.rows == 0 {
        return Ok(new_empty_array(call.aggregate.field().data_type()));
    }
    let elements =
        RecordBatch::try_new(Arc::clone(schema.inner()), vec![Arc::clone(&lists.values)])?;
    let column =
        |expr: &Arc<dyn PhysicalExpr>| expr.evaluate(&elements)?.into_array(elements.num_rows());
    let mut inputs = call.aggregate.expressions();
    let keys = call.aggregate.order_bys().iter();
    inputs.extend(keys.map(|key| Arc::clone(&key.expr)));
    let inputs: Vec<_> = inputs.iter().map(column).try_collect()?;
    let wanted = call.filter.as_ref().map(column).transpose()?;
    if call.aggregate.order_bys().is_empty() && call.aggregate.groups_accumulator_supported() {
        let wanted = wanted.as_ref().map(|it| it.as_boolean());
        return as_groups(&call.aggregate, &lists, &inputs, wanted);
    }
    let results = (0..batch.rows).map(|row| {
        let indices = lists.get(row).unwrap_or_default();
        let part = |array: &ArrayRef| array.slice(indices.start, indices.len());
        let inputs = inputs.iter().map(|input| match &wanted {
            Some(wanted) => filter(&part(input), part(wanted).as_boolean()),
            None => Ok(part(input)),
        });
        let inputs: Vec<_> = inputs.try_collect()?;
        let mut accumulator = call.aggregate.create_accumulator()?;
        if !indices.is_empty() {
            accumulator.update_batch(&inputs)?;
        }
        accumulator.evaluate()
    });
    ScalarValue::iter_to_array(results.collect::<Result<Vec<_>>>()?)
}

/// Aggregates all lists at once, each as a group. Floats are added in their order, as in DuckDB.
fn as_groups(
    call: &AggregateFunctionExpr,
    lists: &Lists,
    inputs: &[ArrayRef],
    wanted: Option<&BooleanArray>,
) -> Result<ArrayRef> {
    let (mut groups, rows) = (Vec::with_capacity(lists.values.len()), lists.ranges().len());
    for (row, indices) in lists.ranges().enumerate() {
        groups.resize(indices.end, row);
    }
    // There is always a filter, since without one an accumulator assumes that no group is empty.
    let in_list = BooleanBuffer::collect_bool(groups.len(), |at| lists.get(groups[at]).is_some());
    let in_list = BooleanArray::new(in_list, None);
    let filter = wanted.map(|wanted| and(wanted, &in_list)).transpose()?;
    let mut accumulator = call.create_groups_accumulator()?;
    accumulator.update_batch(inputs, &groups, Some(&filter.unwrap_or(in_list)), rows)?;
    accumulator.evaluate(EmitTo::All)
}

pub(super) fn to_string_with_commas(mut args: Vec<Typed>) -> Result<Expr> {
    if args.len() == 1 {
        args.push(constant::of_text(","));
    }
    to_string(args)
}

/// The elements that are not NULL, with a separator between them.
pub(super) fn to_string(args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "array_to_string(list, separator)";
    let [list, separator] = take(args, USAGE)?;
    let joined = kernel("array_to_string", TEXT, |batch| {
        let (lists, separators) = (batch.lists(0)?, batch.array(1)?.as_string_view());
        let (texts, mut joined) = (lists.values.as_string_view(), StringViewBuilder::new());
        let mut text = String::new();
        for row in 0..batch.rows {
            let at = row_index(separators, row);
            let separator = if separators.is_valid(at) {
                separators.value(at)
            } else {
                ","
            };
            let indices = lists.get(row);
            let mut known = indices
                .clone()
                .unwrap_or_default()
                .filter(|at| texts.is_valid(*at))
                .peekable();
            let is_valid = known.peek().is_some() || indices.is_some_and(|it| it.is_empty());
            text.clear();
            text.extend(Itertools::intersperse(
                known.map(|at| texts.value(at)),
                separator,
            ));
            joined.append_option(is_valid.then_some(&text));
        }
        Ok(Arc::new(joined.finish()))
    });
    Ok(joined.call([
        List::new(list, USAGE)?.of(&TEXT),
        implicit(separator, &TEXT, USAGE)?,
    ]))
}
