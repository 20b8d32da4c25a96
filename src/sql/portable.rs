//! Says what each function of a plan is, so that another process can find it or make it again.

use std::any::Any;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, ScalarUDF, ScalarUDFImpl, WindowFunctionDefinition,
    WindowUDF,
};

use super::functions::convert::OnFailure;
use super::functions::kernel::Kernel;
use super::functions::{self, aggregate, cast, compare, list, lookup, uuid};
use super::query::only_row;
pub(crate) use super::typing::recipe::{Node, Recipe};
use super::workarounds::{null_keys, opaque};

/// A function that SQL gives with nothing registered.
#[derive(Debug, Clone)]
pub(crate) enum Own {
    /// One of DataFusion's.
    BuiltIn,
    /// One that stands for others until it is typed. Only a recipe holds it.
    Macro,
    /// A kernel of the planner's, which its name and this result type tell.
    Plain(DataType),
    Made(Recipe),
}

static BUILT_IN: LazyLock<SessionState> = LazyLock::new(|| super::session().build());

impl Own {
    /// `function` is the implementation behind a scalar, aggregate, window or higher-order function.
    pub fn of(name: &str, function: &dyn Any) -> Option<Self> {
        if let Some(recipe) = Recipe::of(function) {
            Some(Self::Made(recipe.clone()))
        } else if let Some(kernel) = function.downcast_ref::<Kernel>() {
            plain(name, kernel.returns()).map(|_| Self::Plain(kernel.returns().clone()))
        } else if lookup::is_macro(function) {
            Some(Self::Macro)
        } else {
            lookup::is_built_in(name, function).then_some(Self::BuiltIn)
        }
    }

    pub fn scalar(&self, name: &str) -> Result<Option<Arc<ScalarUDF>>> {
        let found = match self {
            Self::BuiltIn => BUILT_IN.scalar_functions().get(name).cloned(),
            Self::Macro => functions::named(name),
            Self::Plain(returns) => plain(name, returns).map(|it| Arc::new(it.into())),
            Self::Made(recipe) => match recipe.call()? {
                Expr::ScalarFunction(call) => Some(call.func),
                _ => None,
            },
        };
        Ok(found.filter(|function| function.name() == name))
    }

    pub fn aggregate(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        match self {
            Self::BuiltIn => BUILT_IN.aggregate_functions().get(name).cloned(),
            _ => aggregate::named(name),
        }
    }

    pub fn window(&self, name: &str) -> Result<Option<Arc<WindowUDF>>> {
        let Self::Made(recipe) = self else {
            return Ok(BUILT_IN.window_functions().get(name).cloned());
        };
        Ok(match recipe.call()? {
            Expr::WindowFunction(call) => match call.fun {
                WindowFunctionDefinition::WindowUDF(it) if it.name() == name => Some(it),
                _ => None,
            },
            _ => None,
        })
    }

    pub fn higher_order(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        match self {
            Self::BuiltIn => BUILT_IN.higher_order_functions().get(name).cloned(),
            _ => list::lambda::named(name),
        }
    }
}

fn plain(name: &str, returns: &DataType) -> Option<Kernel> {
    let kernels = [
        cast::kernel(returns, OnFailure::Error),
        compare::key_kernel(returns.clone()),
        opaque::kernel(returns.clone()),
        only_row(returns.clone()),
        null_keys::row_key(),
        uuid::respelling(),
    ];
    kernels
        .into_iter()
        .find(|kernel| kernel.name() == name && kernel.returns() == returns)
}
