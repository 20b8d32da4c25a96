//! Lets another process make a kernel again. A kernel is a closure, and cannot be sent.
//!
//! Each one remembers the node whose typing made it, with columns in the place of the arguments that
//! vary. `round(price * 2, 1)` leaves `round(_0, 1)` and the type of `_0`. Typing that again gives
//! the same kernels in the same order.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, internal_datafusion_err};
use datafusion::logical_expr::{Expr, ExprSchemable, WindowFunctionDefinition, ident};

use super::{Typer, compiles_its_arguments};
use crate::sql::functions::aggregate::Frames;
use crate::sql::functions::kernel::Kernel;
use crate::sql::size::Parts;

/// Where a kernel keeps its recipe. One that the planner made outside any typing has none.
pub(in crate::sql) type Stamp = OnceLock<Recipe>;

#[derive(Debug, Clone)]
pub(crate) struct Recipe {
    pub node: Arc<Node>,
    /// Which of the node's kernels it is.
    pub ordinal: usize,
}

/// One node of an expression, before it is typed.
#[derive(Debug)]
pub(crate) struct Node {
    pub expr: Expr,
    /// The types of its columns, `_0` and so on.
    pub inputs: Vec<DataType>,
}

impl Node {
    pub(super) fn of(expr: &Expr, schema: &DFSchema) -> Result<Self> {
        let (mut inputs, mut known) = (Vec::new(), HashMap::new());
        let mut column = |part: Expr| {
            let data_type = part.get_type(schema)?;
            let position = *known.entry(part).or_insert_with(|| {
                inputs.push(data_type);
                inputs.len() - 1
            });
            Ok(Transformed::yes(ident(format!("_{position}"))))
        };
        let is_column = |part: &Expr| matches!(part, Expr::Column(_));
        let varies = |part: &Expr| Ok(is_column(part) || matches!(part, Expr::LambdaVariable(_)));
        let expr = match compiles_its_arguments(expr) {
            true => expr.clone().transform_up(|part| match is_column(&part) {
                true => column(part),
                false => Ok(Transformed::no(part)),
            }),
            false => expr
                .clone()
                .map_children(|part| match part.exists(varies)? {
                    true => column(part),
                    false => Ok(Transformed::no(part)),
                }),
        };
        let expr = expr?.data;
        Ok(Self { expr, inputs })
    }

    /// Gives a recipe to each kernel in `typed` that has none, and returns their calls.
    pub(super) fn stamp<'a>(self: &Arc<Self>, typed: &'a Expr) -> Result<Vec<&'a Expr>> {
        let mut calls = Vec::new();
        typed.apply(|part| {
            if let Some(stamp) = function_of(part).and_then(stamp_of) {
                let (node, ordinal) = (self.clone(), calls.len());
                calls.extend(stamp.set(Recipe { node, ordinal }).is_ok().then_some(part));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(calls)
    }
}

impl Recipe {
    pub(in crate::sql) fn of(function: &dyn Any) -> Option<&Self> {
        stamp_of(function)?.get()
    }

    /// A call of the kernel, made anew.
    pub(in crate::sql) fn call(&self) -> Result<Expr> {
        let Node { expr, inputs } = self.node.as_ref();
        let field =
            |(at, found): (usize, &DataType)| Field::new(format!("_{at}"), found.clone(), true);
        let fields: Vec<_> = inputs.iter().enumerate().map(field).collect();
        let typer = Typer {
            schema: &DFSchema::try_from(Schema::new(fields))?,
            written: Parts::of(expr).written,
        };
        let typed = typer.step(expr.clone())?;
        let call = self.node.stamp(&typed)?.get(self.ordinal).copied().cloned();
        call.ok_or_else(|| internal_datafusion_err!("{expr} gives another function here"))
    }
}

fn function_of(call: &Expr) -> Option<&dyn Any> {
    match call {
        Expr::ScalarFunction(call) => Some(&**call.func.inner()),
        Expr::WindowFunction(call) => match &call.fun {
            WindowFunctionDefinition::WindowUDF(function) => Some(&**function.inner()),
            WindowFunctionDefinition::AggregateUDF(_) => None,
        },
        _ => None,
    }
}

fn stamp_of(function: &dyn Any) -> Option<&Stamp> {
    let kernel = function.downcast_ref::<Kernel>().map(|it| &it.stamp);
    kernel.or_else(|| function.downcast_ref::<Frames>().map(|it| &it.stamp))
}
