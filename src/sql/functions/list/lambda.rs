//! The functions that take a lambda. DataFusion plans and evaluates the lambdas themselves.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, UInt64Array};
use datafusion::arrow::compute::take_arrays;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, exec_err, plan_err};
use datafusion::logical_expr::expr::{HigherOrderFunction, Lambda};
use datafusion::logical_expr::{
    ColumnarValue, Expr, HigherOrderFunctionArgs, HigherOrderReturnFieldArgs, HigherOrderSignature,
    HigherOrderUDF, HigherOrderUDFImpl, LambdaArgument, LambdaParametersProgress, ValueOrLambda,
    Volatility,
};
use itertools::Itertools;

use super::arrays::{Lists, Shape, chain, gather, pick};
use super::{List, any_value, held, list_type, meet};
use crate::sql::functions::cast::convert;
use crate::sql::functions::constant::null;
use crate::sql::functions::convert::OnFailure;
use crate::sql::functions::{self, Typed};
use crate::sql::types;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Transform,
    Filter,
    /// A filter and then a transform, which both see the indexes of the whole list.
    Comprehension,
    Reduce,
    /// A `Reduce` from the first element. Its third argument is a NULL of the result's type.
    ReduceFromFirst,
}

const FUNCTIONS: &[(&str, Kind)] = &[
    ("__comprehension", Kind::Comprehension),
    ("apply", Kind::Transform),
    ("array_apply", Kind::Transform),
    ("array_filter", Kind::Filter),
    ("array_reduce", Kind::Reduce),
    ("array_transform", Kind::Transform),
    ("filter", Kind::Filter),
    ("list_apply", Kind::Transform),
    ("list_filter", Kind::Filter),
    ("list_reduce", Kind::Reduce),
    ("list_transform", Kind::Transform),
    ("reduce", Kind::Reduce),
    ("transform", Kind::Transform),
];

/// The function with this lower-case name, if it takes a lambda.
pub(in crate::sql) fn named(name: &str) -> Option<Arc<HigherOrderUDF>> {
    let &(name, kind) = FUNCTIONS.iter().find(|(known, _)| *known == name)?;
    Some(Arc::new(Function { name, kind }.into()))
}

/// Types a call. Its list comes first, since that gives the lambda's parameters their types.
pub(in crate::sql) fn typed(
    call: HigherOrderFunction,
    schema: &DFSchema,
    type_expr: &dyn Fn(Expr) -> Result<Expr>,
) -> Result<Expr> {
    let Some(&(name, kind)) = FUNCTIONS.iter().find(|(known, _)| *known == call.name()) else {
        return plan_err!("the function {} is not supported", call.name());
    };
    let mut function = Function { name, kind };
    let value = |expr: &Expr| Typed::new(type_expr(expr.clone())?, schema);
    let body = |lambda: &Lambda, parameters: &[FieldRef]| value(&with_types(lambda, parameters)?);
    let lambda = |like: &Lambda, body: Expr| Expr::Lambda(Lambda::new(like.params.clone(), body));
    // A value comes as a lambda without parameters, which DataFusion's planner does not type.
    let args = call.args.into_iter().map(|arg| match arg {
        Expr::Lambda(wrapper) if wrapper.params.is_empty() => *wrapper.body,
        other => other,
    });
    let args = args.collect_vec();
    let Some((list, rest)) = args.split_first() else {
        return function.misused();
    };
    let list = List::new(value(list)?, name)?;
    let element = parameters(None, &list.item);
    let test = |test: &Lambda| -> Result<Expr> {
        Ok(lambda(
            test,
            convert(body(test, &element)?, &DataType::Boolean),
        ))
    };
    let map = |map: &Lambda| -> Result<Expr> {
        let result = body(map, &element)?;
        let to = held(&result);
        Ok(lambda(map, convert(result, &to)))
    };
    let mut args = match (kind, rest) {
        (Kind::Transform, [Expr::Lambda(first)]) => vec![map(first)?],
        (Kind::Filter, [Expr::Lambda(first)]) => vec![test(first)?],
        (Kind::Comprehension, [Expr::Lambda(first), Expr::Lambda(second)]) => {
            vec![test(first)?, map(second)?]
        }
        (Kind::Reduce, [Expr::Lambda(step), start @ ..]) if start.len() <= 1 => {
            let start = start.first().map(value).transpose()?;
            // The type so far widens once, to hold the first step's result.
            let first = start.as_ref().map_or(&list.item, |start| &start.data_type);
            let result = body(step, &parameters(Some(first), &list.item))?;
            let to = meet(&[any_value(first), any_value(&result.data_type)], name)?;
            let result = body(step, &parameters(Some(&to), &list.item))?;
            let start = match start {
                Some(start) => convert(start, &to),
                None => {
                    function.kind = Kind::ReduceFromFirst;
                    null(&to)?
                }
            };
            vec![lambda(step, convert(result, &to)), start]
        }
        _ => return function.misused(),
    };
    args.insert(0, list.expr());
    let call = HigherOrderFunction::new(Arc::new(function.into()), args);
    Ok(Expr::HigherOrderFunction(call))
}

/// The result so far if there is one, the element, and its index.
fn parameters(so_far: Option<&DataType>, item: &DataType) -> Vec<FieldRef> {
    let types = so_far.into_iter().chain([item, &DataType::Int64]);
    types.map(field).collect()
}

fn field(data_type: &DataType) -> FieldRef {
    Arc::new(Field::new("", data_type.clone(), true))
}

/// The body with these types for its parameters. An inner lambda that hides one is typed later.
fn with_types(lambda: &Lambda, parameters: &[FieldRef]) -> Result<Expr> {
    let body = lambda.body.as_ref().clone().transform_up(|mut node| {
        if let Expr::LambdaVariable(variable) = &mut node
            && let Some(at) = lambda.params.iter().position(|name| *name == variable.name)
            && let Some(parameter) = parameters.get(at)
        {
            let named = parameter.as_ref().clone().with_name(&variable.name);
            variable.field = Some(Arc::new(named));
        }
        Ok(Transformed::yes(node))
    });
    Ok(body?.data)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Function {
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

    fn item<'a, L>(&self, args: &'a [ValueOrLambda<FieldRef, L>]) -> Result<&'a DataType> {
        match args {
            [ValueOrLambda::Value(list), ValueOrLambda::Lambda(_), ..] => {
                List::new(any_value(list.data_type()), self.name)?;
                Ok(types::item(list.data_type()).unwrap_or(&DataType::Null))
            }
            [ValueOrLambda::Lambda(_), ..] => Ok(&DataType::Null),
            _ => self.misused(),
        }
    }

    /// The type of a reduction's result so far.
    fn so_far<'a, L>(
        &self,
        args: &'a [ValueOrLambda<FieldRef, L>],
    ) -> Result<Option<&'a DataType>> {
        Ok(match (self.kind, args.get(2)) {
            (Kind::Transform | Kind::Filter | Kind::Comprehension, _) => None,
            (_, Some(ValueOrLambda::Value(start))) => Some(start.data_type()),
            _ => Some(self.item(args)?),
        })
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
        let each = parameters(self.so_far(args)?, self.item(args)?);
        let lambdas = args
            .iter()
            .filter(|arg| matches!(arg, ValueOrLambda::Lambda(_)));
        Ok(LambdaParametersProgress::Complete(vec![
            each;
            lambdas.count()
        ]))
    }

    fn return_field_from_args(&self, args: HigherOrderReturnFieldArgs) -> Result<FieldRef> {
        let item = self.item(args.arg_fields)?;
        let result = args.arg_fields.iter().rev().find_map(|arg| match arg {
            ValueOrLambda::Lambda(result) => Some(result.data_type()),
            ValueOrLambda::Value(_) => None,
        });
        Ok(field(&match (self.kind, result.unwrap_or(item)) {
            (Kind::Filter, _) => list_type(item),
            (Kind::Transform | Kind::Comprehension, result) => list_type(result),
            (Kind::Reduce | Kind::ReduceFromFirst, result) => result.clone(),
        }))
    }

    /// The lambda of an empty list never runs, so no part of it may be computed beforehand.
    fn short_circuits(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, call: HigherOrderFunctionArgs) -> Result<ColumnarValue> {
        use ValueOrLambda::{Lambda, Value};
        let rows = call.number_rows;
        let [Value(list), Lambda(first), rest @ ..] = &call.args[..] else {
            return self.misused();
        };
        let lists = Lists::new(&list.to_array(rows)?)?;
        let result = match (self.kind, rest) {
            (Kind::Transform, []) => comprehend(&lists, rows, None, Some(first)),
            (Kind::Filter, []) => comprehend(&lists, rows, Some(first), None),
            (Kind::Comprehension, [Lambda(map)]) => {
                comprehend(&lists, rows, Some(first), Some(map))
            }
            (Kind::Reduce, [Value(start)]) => reduce(&lists, first, start.to_array(rows)?, 0),
            (Kind::ReduceFromFirst, [Value(start)]) => {
                let firsts = first_elements(&lists, rows)?;
                let start =
                    functions::convert::array(&firsts, &start.data_type(), OnFailure::Error);
                reduce(&lists, first, start?, 1)
            }
            _ => self.misused(),
        };
        result.map(ColumnarValue::Array)
    }
}

#[derive(Clone, Copy)]
struct Element {
    row: usize,
    /// In the values of all lists.
    place: usize,
    /// In its own list, from 1.
    index: i64,
}

/// Evaluates `lambda` for all `elements` at once.
fn apply(
    lambda: &LambdaArgument,
    so_far: Option<&ArrayRef>,
    lists: &Lists,
    elements: &[Element],
) -> Result<ArrayRef> {
    let values = || pick(&lists.values, elements.iter().map(|element| element.place));
    let indexes = || -> Result<ArrayRef> {
        let indexes = elements.iter().map(|element| element.index);
        Ok(Arc::new(Int64Array::from_iter_values(indexes)))
    };
    let captured = |columns: &[ArrayRef]| -> Result<Vec<ArrayRef>> {
        let rows = elements.iter().map(|element| element.row as u64);
        Ok(take_arrays(
            columns,
            &UInt64Array::from_iter_values(rows),
            None,
        )?)
    };
    let result = match so_far {
        Some(so_far) => lambda.evaluate(&[&|| Ok(Arc::clone(so_far)), &values, &indexes], captured),
        None => lambda.evaluate(&[&values, &indexes], captured),
    };
    result?.into_array(elements.len())
}

fn comprehend(
    lists: &Lists,
    rows: usize,
    test: Option<&LambdaArgument>,
    map: Option<&LambdaArgument>,
) -> Result<ArrayRef> {
    let elements = (0..rows).flat_map(|row| {
        let places = lists.get(row).unwrap_or_default().zip(1..);
        places.map(move |(place, index)| Element { row, place, index })
    });
    let mut elements = elements.collect_vec();
    if let Some(test) = test {
        let passed = apply(test, None, lists, &elements)?;
        let mut passed = passed.as_boolean().iter();
        elements.retain(|_| passed.next() == Some(Some(true)));
    }
    let (mut shape, mut left) = (Shape::new(), &elements[..]);
    for row in 0..rows {
        let length = left.iter().take_while(|element| element.row == row).count();
        shape.push(lists.get(row).map(|_| length))?;
        left = &left[length..];
    }
    shape.finish(match map {
        Some(map) => apply(map, None, lists, &elements)?,
        None => pick(&lists.values, elements.iter().map(|element| element.place))?,
    })
}

fn first_elements(lists: &Lists, rows: usize) -> Result<ArrayRef> {
    if (0..rows).any(|row| lists.get(row).is_some_and(|places| places.is_empty())) {
        return exec_err!("list_reduce of an empty list needs a value to start from");
    }
    pick(&lists.values, (0..rows).map(|row| lists.get(row)?.next()))
}

/// Steps through all lists side by side, from the element after the first `done`.
fn reduce(
    lists: &Lists,
    step: &LambdaArgument,
    mut so_far: ArrayRef,
    mut done: usize,
) -> Result<ArrayRef> {
    let mut rows = (0..so_far.len()).collect_vec();
    let (mut finished, mut places) = (Vec::new(), vec![None; rows.len()]);
    let mut count = 0;
    loop {
        let (mut going, mut ended, mut elements) = (Vec::new(), Vec::new(), Vec::new());
        for (at, &row) in rows.iter().enumerate() {
            match lists.get(row).map(|mut places| places.nth(done)) {
                Some(Some(place)) => {
                    let index = done as i64 + 1;
                    elements.push(Element { row, place, index });
                    going.push(at);
                }
                Some(None) => {
                    places[row] = Some(count);
                    count += 1;
                    ended.push(at);
                }
                None => {}
            }
        }
        finished.push(pick(&so_far, ended)?);
        if elements.is_empty() {
            return gather(&chain(&finished)?.0, &UInt64Array::from(places));
        }
        so_far = apply(step, Some(&pick(&so_far, going)?), lists, &elements)?;
        rows = elements.iter().map(|element| element.row).collect();
        done += 1;
    }
}
