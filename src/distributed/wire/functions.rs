//! Describes each function of a plan, so that another process can find or rebuild it.
//!
//! A name is not enough, since a registered function may have that of one of DataFusion's.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateDefaults};
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, ScalarUDF, WindowFunctionDefinition, WindowUDF,
};
use datafusion_proto::logical_plan::from_proto::parse_expr;
use datafusion_proto::logical_plan::to_proto::serialize_expr;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::Blob;
use super::keys::BucketSpec;
use super::recipe::{Node, Recipe};
use crate::distributed::Site;
use crate::distributed::failure::Failure;
use crate::error::Error;
use crate::exec::conform::ExactCast;
use crate::exec::row_hash;
use crate::prune::Bucket;
use crate::sql::functions::convert::OnFailure;
use crate::sql::functions::kernel::Kernel;
use crate::sql::functions::lookup::is_built_in;
use crate::sql::functions::{self, aggregate, cast, compare, list, uuid};
use crate::sql::query::subquery;
use crate::sql::workarounds::{null_keys, opaque};
use crate::strategy::carry::CarryFields;
use crate::write::z_order::{self, ZOrder};

static BUILT_IN: LazyLock<SessionState> = LazyLock::new(|| crate::sql::session().build());

#[derive(Serialize, Deserialize)]
pub(super) enum FunctionSpec {
    /// The caller's own, which each executor must have under the same name.
    Registered,
    /// One of DataFusion's.
    BuiltIn,
    /// One of our dialect's before it is expanded, which only a recipe holds.
    Macro,
    Recipe {
        node: Blob,
        inputs: Vec<DataType>,
        ordinal: usize,
    },
    /// One of DataFusion's as it is outside any session, whose time zone would change `now()` and the like.
    Unconfigured,
    /// A kernel that the SQL planner adds after typing, with its result type.
    Planner(DataType),
    Bucket(BucketSpec),
    ZOrder(Blob),
    ExactCast(Field),
    CarryFields(DataType),
    RowHash,
    OrderedList,
}

/// What DataFusion's four kinds of functions have in common.
pub(super) trait Udf: PartialEq + Sized {
    /// Its name and implementation.
    fn parts(&self) -> (&str, &dyn Any);

    fn registry(state: &SessionState) -> &HashMap<String, Arc<Self>>;

    fn macro_named(_: &str) -> Option<Arc<Self>> {
        None
    }

    fn called_by(_: Expr) -> Option<Arc<Self>> {
        None
    }

    /// The description, if it is one that only this kind of function has.
    fn special(&self) -> Result<Option<FunctionSpec>> {
        Ok(None)
    }

    fn of_special(_name: &str, _: FunctionSpec) -> Result<Option<Self>> {
        Ok(None)
    }
}

pub(super) fn encode<T: Udf>(function: &T, bytes: &mut Vec<u8>, site: &Site) -> Result<()> {
    let (name, inner) = function.parts();
    let registered = T::registry(&site.state).get(name);
    let spec = if let Some(Recipe { node, ordinal }) = Recipe::of(inner) {
        FunctionSpec::Recipe {
            node: Blob(serialize_expr(&node.expr, site)?.encode_to_vec()),
            inputs: node.inputs.clone(),
            ordinal,
        }
    } else if let Some(spec) = function.special()? {
        spec
    } else if T::macro_named(name).is_some_and(|it| it.parts().1.type_id() == inner.type_id()) {
        FunctionSpec::Macro
    } else if is_built_in(name, inner) {
        FunctionSpec::BuiltIn
    } else if registered.is_some_and(|it| **it == *function) {
        FunctionSpec::Registered
    } else {
        return plan_err!("the function {name} is not registered with the engine");
    };
    Ok(serde_json::to_writer(bytes, &spec).map_err(Error::internal)?)
}

pub(super) fn decode<T: Udf>(name: &str, bytes: &[u8], site: &Site) -> Result<Arc<T>> {
    let in_registry = |state: &SessionState| T::registry(state).get(name).cloned();
    let found = match serde_json::from_slice(bytes).map_err(Error::internal)? {
        FunctionSpec::Registered => {
            in_registry(&site.state).filter(|it| !is_built_in(name, it.parts().1))
        }
        FunctionSpec::BuiltIn => in_registry(&BUILT_IN),
        FunctionSpec::Macro => T::macro_named(name),
        FunctionSpec::Recipe {
            node,
            inputs,
            ordinal,
        } => {
            let expr = parse_expr(&node.message()?, &site.context, site)?;
            let node = Arc::new(Node { expr, inputs });
            T::called_by(Recipe { node, ordinal }.call()?).filter(|it| it.parts().0 == name)
        }
        special => T::of_special(name, special)?.map(Arc::new),
    };
    found.ok_or_else(|| {
        let cause = format!(
            "{} lacks the function {name}; register it with the engine that runs each executor",
            site.name
        );
        Failure::Refused(cause).into()
    })
}

impl Udf for ScalarUDF {
    fn parts(&self) -> (&str, &dyn Any) {
        (self.name(), &**self.inner())
    }

    fn registry(state: &SessionState) -> &HashMap<String, Arc<Self>> {
        state.scalar_functions()
    }

    fn macro_named(name: &str) -> Option<Arc<Self>> {
        functions::named(name)
    }

    fn called_by(call: Expr) -> Option<Arc<Self>> {
        match call {
            Expr::ScalarFunction(call) => Some(call.func),
            _ => None,
        }
    }

    fn special(&self) -> Result<Option<FunctionSpec>> {
        let (name, inner) = self.parts();
        Ok(if let Some(bucket) = Bucket::of(self) {
            Some(FunctionSpec::Bucket(bucket.into()))
        } else if let Some(ZOrder { samples, .. }) = inner.downcast_ref() {
            Some(FunctionSpec::ZOrder(Blob::of_arrays(samples.clone())?))
        } else if let Some(ExactCast { column, .. }) = inner.downcast_ref() {
            Some(FunctionSpec::ExactCast(column.clone()))
        } else if let Some(CarryFields { selected, .. }) = inner.downcast_ref() {
            Some(FunctionSpec::CarryFields(selected.clone()))
        } else if *self == row_hash::function() {
            Some(FunctionSpec::RowHash)
        } else if inner.is::<Kernel>() {
            let returns = self.return_type(&[])?;
            planner_kernel(name, &returns).map(|_| FunctionSpec::Planner(returns))
        } else {
            (unconfigured(name) == Some(self)).then_some(FunctionSpec::Unconfigured)
        })
    }

    fn of_special(name: &str, spec: FunctionSpec) -> Result<Option<Self>> {
        Ok(match spec {
            FunctionSpec::Unconfigured => unconfigured(name).cloned(),
            FunctionSpec::Planner(returns) => planner_kernel(name, &returns),
            FunctionSpec::Bucket(bucket) => Some(bucket.bucket()?.function()),
            FunctionSpec::ZOrder(samples) => Some(z_order::through(samples.arrays()?)),
            FunctionSpec::ExactCast(column) => Some(ExactCast::function(column)),
            FunctionSpec::CarryFields(selected) => Some(CarryFields::function(selected)),
            FunctionSpec::RowHash => Some(row_hash::function()),
            _ => None,
        })
    }
}

fn unconfigured(name: &str) -> Option<&'static ScalarUDF> {
    static ALL: LazyLock<Vec<Arc<ScalarUDF>>> =
        LazyLock::new(SessionStateDefaults::default_scalar_functions);
    ALL.iter().map(Arc::as_ref).find(|it| it.name() == name)
}

fn planner_kernel(name: &str, returns: &DataType) -> Option<ScalarUDF> {
    let kernels = [
        cast::kernel(returns, OnFailure::Error),
        compare::key_kernel(returns.clone()),
        opaque::kernel(returns.clone()),
        subquery::only_row(returns.clone()),
        null_keys::row_key(),
        uuid::respelling(),
    ];
    let mut kernels = kernels.into_iter().map(ScalarUDF::from);
    kernels.find(|it| it.name() == name && it.return_type(&[]).is_ok_and(|own| own == *returns))
}

impl Udf for AggregateUDF {
    fn parts(&self) -> (&str, &dyn Any) {
        (self.name(), &**self.inner())
    }

    fn registry(state: &SessionState) -> &HashMap<String, Arc<Self>> {
        state.aggregate_functions()
    }

    fn macro_named(name: &str) -> Option<Arc<Self>> {
        aggregate::named(name)
    }

    fn special(&self) -> Result<Option<FunctionSpec>> {
        let is_list = self.parts().1.is::<aggregate::OrderedList>();
        Ok(is_list.then_some(FunctionSpec::OrderedList))
    }

    fn of_special(_: &str, spec: FunctionSpec) -> Result<Option<Self>> {
        let is_list = matches!(spec, FunctionSpec::OrderedList);
        Ok(is_list.then(|| aggregate::OrderedList::default().into()))
    }
}

impl Udf for WindowUDF {
    fn parts(&self) -> (&str, &dyn Any) {
        (self.name(), &**self.inner())
    }

    fn registry(state: &SessionState) -> &HashMap<String, Arc<Self>> {
        state.window_functions()
    }

    fn called_by(call: Expr) -> Option<Arc<Self>> {
        match call {
            Expr::WindowFunction(call) => match call.fun {
                WindowFunctionDefinition::WindowUDF(function) => Some(function),
                WindowFunctionDefinition::AggregateUDF(_) => None,
            },
            _ => None,
        }
    }
}

impl Udf for HigherOrderUDF {
    fn parts(&self) -> (&str, &dyn Any) {
        (self.name(), &**self.inner())
    }

    fn registry(state: &SessionState) -> &HashMap<String, Arc<Self>> {
        state.higher_order_functions()
    }

    fn macro_named(name: &str) -> Option<Arc<Self>> {
        list::lambda::named(name)
    }
}
