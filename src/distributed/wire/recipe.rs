//! Lets another process rebuild a kernel, which is a closure and so cannot be serialized.
//!
//! While SQL is typed, each new kernel gets a recipe: the node whose typing made it, with columns in
//! place of the arguments that vary. `round(price * 2, 1)` leaves `round(_0, 1)` and the type of
//! `_0`. Typing that again gives the same kernels in the same order.
//!
//! Recipes are kept beside the plan, not in it, so a plan is the same with or without them.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock, Weak};

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, internal_datafusion_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, ExprSchemable, WindowFunctionDefinition, ident};
use parking_lot::Mutex;

use crate::sql::functions::aggregate::reduce::Frames;
use crate::sql::functions::kernel::Kernel;
use crate::sql::typing::{Hook, Typer, compiles_its_arguments};

/// By the kernel's address, which the weak pointer keeps from being reused.
type Recipes = HashMap<usize, (Weak<dyn Any + Send + Sync>, Recipe)>;

static RECIPES: LazyLock<Mutex<Recipes>> = LazyLock::new(Mutex::default);

#[derive(Debug, Clone)]
pub(super) struct Recipe {
    pub node: Arc<Node>,
    /// Which of the node's kernels it is.
    pub ordinal: usize,
}

/// One node of an expression, before it is typed.
#[derive(Debug)]
pub(super) struct Node {
    pub expr: Expr,
    /// The types of its columns, `_0` and so on.
    pub inputs: Vec<DataType>,
}

/// Gives a recipe to each kernel of the SQL that `state` plans.
pub(crate) fn record_recipes(state: &mut SessionState) {
    state.config_mut().set_extension(Arc::<Hook>::new(record));
}

fn record(typer: &Typer<'_>, expr: Expr) -> Result<Expr> {
    let node = Arc::new(Node::of(&expr, typer.schema)?);
    let typed = typer.step(expr)?;
    node.claim_kernels(&typed)?;
    Ok(typed)
}

impl Node {
    fn of(expr: &Expr, schema: &DFSchema) -> Result<Self> {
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
    fn claim_kernels<'a>(self: &Arc<Self>, typed: &'a Expr) -> Result<Vec<&'a Expr>> {
        let (mut recipes, mut calls) = (RECIPES.lock(), Vec::new());
        // Forget dropped kernels whenever the table is about half full.
        if recipes.len() >= recipes.capacity() / 2 {
            recipes.retain(|_, (kernel, _)| kernel.strong_count() > 0);
            let live = recipes.len();
            recipes.reserve(3 * live);
        }
        typed.apply(|part| {
            if let Some(kernel) = kernel_of(part)
                && let Entry::Vacant(entry) = recipes.entry(address(&*kernel))
            {
                let (node, ordinal) = (self.clone(), calls.len());
                entry.insert((Arc::downgrade(&kernel), Recipe { node, ordinal }));
                calls.push(part);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(calls)
    }
}

impl Recipe {
    /// `None` for any function that typing did not make.
    pub fn of(function: &dyn Any) -> Option<Self> {
        Some(RECIPES.lock().get(&address(function))?.1.clone())
    }

    /// A call of the rebuilt kernel.
    pub fn call(&self) -> Result<Expr> {
        let Node { expr, inputs } = self.node.as_ref();
        let field =
            |(at, found): (usize, &DataType)| Field::new(format!("_{at}"), found.clone(), true);
        let fields: Vec<_> = inputs.iter().enumerate().map(field).collect();
        let schema = DFSchema::try_from(Schema::new(fields))?;
        let typed = Typer::new(expr, &schema, Some(record)).step(expr.clone())?;
        let calls = self.node.claim_kernels(&typed)?;
        let call = calls.get(self.ordinal).copied().cloned();
        call.ok_or_else(|| internal_datafusion_err!("{expr} gives another function here"))
    }
}

fn address(function: &dyn Any) -> usize {
    std::ptr::from_ref(function).addr()
}

fn kernel_of(call: &Expr) -> Option<Arc<dyn Any + Send + Sync>> {
    match call {
        Expr::ScalarFunction(call) if call.func.inner().is::<Kernel>() => {
            Some(call.func.inner().clone() as _)
        }
        Expr::WindowFunction(call) => match &call.fun {
            WindowFunctionDefinition::WindowUDF(it) if it.inner().is::<Frames>() => {
                Some(it.inner().clone() as _)
            }
            _ => None,
        },
        _ => None,
    }
}
