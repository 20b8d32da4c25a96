//! The functions that take a lambda.
//!
//! Each call becomes one kernel that holds its lambdas compiled, and takes the columns that they
//! use as arguments. DataFusion's own lambdas only carry a call from its planner to [`typed`]: its
//! optimizer tears them apart in the condition of a join.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::{Field, FieldRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::expr::{HigherOrderFunction, Lambda};
use datafusion::logical_expr::{
    ColumnarValue, HigherOrderFunctionArgs, HigherOrderReturnFieldArgs, HigherOrderSignature,
    HigherOrderUDF, HigherOrderUDFImpl, LambdaParametersProgress, ValueOrLambda, Volatility,
};

use super::arrays::{Batch, ListOffsets, chain, kernel, pick};
use super::closure::{Closure, Element};
use super::{List, any_value, held, list_type, meet};
use crate::sql::functions::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Transform,
    Filter,
    /// A filter and then a transform, which both see the indexes of the whole list.
    Comprehension,
    Reduce,
}

const FUNCTIONS: &[(&str, Kind)] = by_name! {
    "__comprehension" => Kind::Comprehension,
    "apply" | "array_apply" | "array_transform" | "list_apply" | "list_transform" | "transform" =>
        Kind::Transform,
    "array_filter" | "filter" | "list_filter" => Kind::Filter,
    "array_reduce" | "list_reduce" | "reduce" => Kind::Reduce,
};

fn find(name: &str) -> Option<Function> {
    let &(name, kind) = FUNCTIONS.iter().find(|(known, _)| *known == name)?;
    Some(Function { name, kind })
}

/// The function with this lower-case name, if it takes a lambda.
pub(crate) fn named(name: &str) -> Option<Arc<HigherOrderUDF>> {
    Some(Arc::new(find(name)?.into()))
}

/// Types a call. Its list comes first, since that gives the lambda's parameters their types.
pub(in crate::sql) fn typed(
    call: HigherOrderFunction,
    schema: &DFSchema,
    type_expr: &dyn Fn(Expr) -> Result<Expr>,
) -> Result<Expr> {
    let Some(function @ Function { name, kind }) = find(call.name()) else {
        return unsupported_err!("the function {} is not supported", call.name());
    };
    // A value comes as a lambda without parameters, which DataFusion's planner does not type.
    let given = call.args.into_iter().map(|arg| match arg {
        Expr::Lambda(wrapper) if wrapper.params.is_empty() => *wrapper.body,
        other => other,
    });
    let given = given.collect_vec();
    let Some((list, rest)) = given.split_first().filter(|(list, _)| !is_lambda(list)) else {
        return function.misused();
    };
    let value = |expr: &Expr| Typed::new(type_expr(expr.clone())?, schema);
    let body = |lambda: &Lambda, types: &[DataType]| value(&with_types(lambda, types)?);
    let list = List::new(value(list)?, name)?;
    let item = list.item.clone();
    let mut args = vec![list.expr()];
    let (test, map) = match (kind, rest) {
        (Kind::Transform, [Expr::Lambda(map)]) => (None, Some(map)),
        (Kind::Filter, [Expr::Lambda(test)]) => (Some(test), None),
        (Kind::Comprehension, [Expr::Lambda(test), Expr::Lambda(map)]) => (Some(test), Some(map)),
        (Kind::Reduce, [Expr::Lambda(step), start @ ..])
            if start.len() <= 1 && !start.iter().any(is_lambda) =>
        {
            let start = start.first().map(value).transpose()?;
            let types = |so_far: &DataType| [so_far.clone(), item.clone(), DataType::Int64];
            // The type so far widens once, to hold the first step's result.
            let first = start.as_ref().map_or(&item, |start| &start.data_type);
            let result = body(step, &types(first))?;
            let to = meet(&[any_value(first), any_value(&result.data_type)], name)?;
            let has_start = start.is_some();
            args.extend(start.map(|start| start.cast(&to).expr));
            let result = body(step, &types(&to))?.cast(&to);
            let step = Closure::new(result.expr, &step.params, &types(&to), schema, &mut args)?;
            let name = format!("{name}[{step}, {has_start}]");
            let run = kernel(name, to.clone(), move |batch| match has_start {
                true => reduce(batch, &step, batch.column(1)?, 0),
                false => reduce(batch, &step, first_elements(batch, &to)?, 1),
            });
            return Ok(run.call(args));
        }
        _ => return function.misused(),
    };
    let types = [item.clone(), DataType::Int64];
    let mut close = |lambda: &Lambda, to: Option<DataType>| {
        let result = body(lambda, &types)?;
        let to = to.unwrap_or_else(|| held(&result));
        let result = convert(result, &to);
        let closure = Closure::new(result, &lambda.params, &types, schema, &mut args);
        closure.map(|closure| (closure, to))
    };
    let test = test
        .map(|test| close(test, Some(DataType::Boolean)))
        .transpose()?;
    let (map, to) = map.map(|map| close(map, None)).transpose()?.unzip();
    let test = test.map(|(test, _)| test);
    let name = format!("{name}[{}]", test.iter().chain(&map).join(", "));
    let run = kernel(name, list_type(&to.unwrap_or(item)), move |batch| {
        comprehend(batch, test.as_ref(), map.as_ref())
    });
    Ok(run.call(args))
}

fn is_lambda(arg: &Expr) -> bool {
    matches!(arg, Expr::Lambda(_))
}

fn field(name: &str, data_type: &DataType) -> FieldRef {
    Arc::new(Field::new(name, data_type.clone(), true))
}

/// The body with these types for its parameters. An inner lambda that hides one is typed later.
fn with_types(lambda: &Lambda, types: &[DataType]) -> Result<Expr> {
    let body = lambda.body.as_ref().clone().transform_up(|mut node| {
        if let Expr::LambdaVariable(variable) = &mut node
            && let Some(at) = lambda.params.iter().position(|name| *name == variable.name)
        {
            variable.field = types.get(at).map(|found| field(&variable.name, found));
        }
        Ok(Transformed::yes(node))
    });
    Ok(body?.data)
}

/// A call until it is typed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::sql) struct Function {
    name: &'static str,
    kind: Kind,
}

impl Function {
    fn misused<T>(&self) -> Result<T> {
        let example = match self.kind {
            Kind::Reduce => "lambda so_far, x: so_far + x",
            Kind::Filter => "lambda x: x > 0",
            _ => "lambda x: x + 1",
        };
        plan_err!(
            "expected a list and a lambda, as in {}(list, {example})",
            self.name
        )
    }
}

impl HigherOrderUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &HigherOrderSignature {
        static ANY: LazyLock<HigherOrderSignature> =
            LazyLock::new(|| HigherOrderSignature::variadic_any(Volatility::Immutable));
        &ANY
    }

    fn lambda_parameters(
        &self,
        _: usize,
        args: &[ValueOrLambda<FieldRef, Option<FieldRef>>],
    ) -> Result<LambdaParametersProgress> {
        let most = if self.kind == Kind::Reduce { 3 } else { 2 };
        let lambdas = args
            .iter()
            .filter(|arg| matches!(arg, ValueOrLambda::Lambda(_)));
        let each = lambdas.map(|_| vec![field("", &DataType::Null); most]);
        Ok(LambdaParametersProgress::Complete(each.collect()))
    }

    fn return_field_from_args(&self, _: HigherOrderReturnFieldArgs) -> Result<FieldRef> {
        Ok(field("", &DataType::Null))
    }

    fn invoke_with_args(&self, _: HigherOrderFunctionArgs) -> Result<ColumnarValue> {
        unsupported_err!("{} is not supported in this place", self.name)
    }
}

fn comprehend(batch: &Batch, test: Option<&Closure>, map: Option<&Closure>) -> Result<ArrayRef> {
    let lists = batch.lists(0)?;
    let elements = (0..batch.rows).flat_map(|row| {
        let indices = lists.get(row).unwrap_or_default().zip(1..);
        indices.map(move |(place, index)| Element { row, place, index })
    });
    let mut elements = elements.collect_vec();
    if let Some(test) = test {
        let passed = test.apply(batch, None, &lists, &elements)?;
        let mut passed = passed.as_boolean().iter();
        elements.retain(|_| passed.next() == Some(Some(true)));
    }
    let (mut shape, mut left) = (ListOffsets::new(), &elements[..]);
    for row in 0..batch.rows {
        let length = left.iter().take_while(|element| element.row == row).count();
        shape.push(lists.get(row).map(|_| length))?;
        left = &left[length..];
    }
    shape.finish(match map {
        Some(map) => map.apply(batch, None, &lists, &elements)?,
        None => pick(&lists.values, elements.iter().map(|element| element.place))?,
    })
}

fn first_elements(batch: &Batch, to: &DataType) -> Result<ArrayRef> {
    let (lists, rows) = (batch.lists(0)?, 0..batch.rows);
    let mut all = rows.clone().filter_map(|row| lists.get(row));
    if all.any(|indices| indices.is_empty()) {
        return exec_err!("list_reduce of an empty list needs a value to start from");
    }
    let firsts = pick(&lists.values, rows.map(|row| lists.get(row)?.next()))?;
    convert::array(&firsts, to, OnFailure::Error)
}

/// Steps through all lists side by side, from the element after the first `done`.
fn reduce(
    batch: &Batch,
    step: &Closure,
    mut so_far: ArrayRef,
    mut done: usize,
) -> Result<ArrayRef> {
    let (lists, mut rows) = (batch.lists(0)?, (0..so_far.len()).collect_vec());
    let (mut finished, mut indices) = (Vec::new(), vec![None; rows.len()]);
    let mut count = 0;
    loop {
        let (mut going, mut ended, mut elements) = (Vec::new(), Vec::new(), Vec::new());
        for (at, &row) in rows.iter().enumerate() {
            match lists.get(row).map(|mut indices| indices.nth(done)) {
                Some(Some(place)) => {
                    let index = done as i64 + 1;
                    elements.push(Element { row, place, index });
                    going.push(at);
                }
                Some(None) => {
                    indices[row] = Some(count);
                    count += 1;
                    ended.push(at);
                }
                None => {}
            }
        }
        finished.push(pick(&so_far, ended)?);
        if elements.is_empty() {
            return pick(&chain(&finished)?.0, indices);
        }
        so_far = step.apply(batch, Some(pick(&so_far, going)?), &lists, &elements)?;
        rows = elements.iter().map(|element| element.row).collect();
        done += 1;
    }
}
