//! How expressions and their functions travel. None is found by its name alone, since a registered
//! function may have that of one of DataFusion's.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::{TableReference, not_impl_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::{SessionStateDefaults, TaskContext};
use datafusion::logical_expr::{
    AggregateUDF, Extension, HigherOrderUDF, LogicalPlan, ScalarUDF, WindowUDF,
};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr_common::physical_expr::proto_decode::PhysicalExprDecodeCtx;
use datafusion::physical_expr_common::physical_expr::proto_encode::PhysicalExprEncodeCtx;
use datafusion_proto::logical_plan::LogicalExtensionCodec;
use datafusion_proto::logical_plan::from_proto::parse_expr;
use datafusion_proto::logical_plan::to_proto::serialize_expr;
use datafusion_proto::physical_plan::from_proto::parse_physical_expr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{Plan, Site};
use crate::distributed::failure::Failure;
use crate::error::Error;
use crate::prune::Bucket;
use crate::sql::Conjuncts;
use crate::sql::portable::{Node, Own, Recipe};
use crate::strategy::PortableFunction;
use crate::wire::{Blob, Exprs};
use crate::write::PortableCurve;

#[derive(Serialize, Deserialize)]
enum Function {
    /// The caller's own, which each executor must have under the same name.
    Registered,
    BuiltIn,
    /// One of DataFusion's as it is outside any session, whose time zone would change `now()` and the like.
    Unconfigured,
    Macro,
    Plain(DataType),
    Made {
        node: Blob,
        inputs: Vec<DataType>,
        ordinal: usize,
    },
    Bucket(Bucket),
    Curve(PortableCurve),
    Strategy(PortableFunction),
}

impl Function {
    fn write(&self, bytes: &mut Vec<u8>) -> Result<()> {
        Ok(serde_json::to_writer(bytes, self).map_err(Error::external)?)
    }

    fn read(bytes: &[u8]) -> Result<Self> {
        Ok(serde_json::from_slice(bytes).map_err(Error::external)?)
    }
}

impl Site {
    /// Describes a function that SQL can give, or that is among the `registered` ones.
    fn describe<T: PartialEq>(
        &self,
        (name, function, inner): (&str, &T, &dyn Any),
        registered: &HashMap<String, Arc<T>>,
    ) -> Result<Function> {
        Ok(match Own::of(name, inner) {
            Some(Own::BuiltIn) => Function::BuiltIn,
            Some(Own::Macro) => Function::Macro,
            Some(Own::Plain(returns)) => Function::Plain(returns),
            Some(Own::Made(Recipe { node, ordinal })) => Function::Made {
                node: Blob(serialize_expr(&node.expr, self)?.encode_to_vec()),
                inputs: node.inputs.clone(),
                ordinal,
            },
            None if registered.get(name).is_some_and(|it| **it == *function) => {
                Function::Registered
            }
            None => return plan_err!("the function {name} is not registered with the engine"),
        })
    }

    /// The function that [`describe`](Self::describe) has described. `own` makes one of SQL's.
    fn find<T>(
        &self,
        (name, function): (&str, Function),
        registered: &HashMap<String, Arc<T>>,
        inner: fn(&T) -> &dyn Any,
        own: impl Fn(Own) -> Result<Option<Arc<T>>>,
    ) -> Result<Arc<T>> {
        let found = match function {
            Function::BuiltIn => own(Own::BuiltIn)?,
            Function::Macro => own(Own::Macro)?,
            Function::Plain(returns) => own(Own::Plain(returns))?,
            Function::Made {
                node,
                inputs,
                ordinal,
            } => {
                let expr = parse_expr(&message(&node)?, &self.context, self)?;
                let node = Arc::new(Node { expr, inputs });
                own(Own::Made(Recipe { node, ordinal }))?
            }
            _ => (registered.get(name).cloned()).filter(|it| Own::of(name, inner(it)).is_none()),
        };
        found.ok_or_else(|| {
            let cause = format!(
                "{} lacks the function {name}; register it with the engine that runs each executor",
                self.name
            );
            Failure::Refused(cause).into()
        })
    }
}

fn unconfigured(name: &str) -> Option<Arc<ScalarUDF>> {
    static ALL: LazyLock<Vec<Arc<ScalarUDF>>> =
        LazyLock::new(SessionStateDefaults::default_scalar_functions);
    ALL.iter().find(|function| function.name() == name).cloned()
}

pub(super) fn message<T: Message + Default>(Blob(bytes): &Blob) -> Result<T> {
    Ok(T::decode(&bytes[..]).map_err(Error::external)?)
}

/// The methods that the codecs of logical and of physical expressions have in common.
macro_rules! function_methods {
    () => {
        fn try_encode_udf(&self, it: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
            let special = (Bucket::of(it).map(Function::Bucket))
                .or_else(|| {
                    (unconfigured(it.name()).as_deref() == Some(it))
                        .then_some(Function::Unconfigured)
                })
                .or_else(|| PortableCurve::of(it).map(Function::Curve))
                .or_else(|| PortableFunction::of(it).map(Function::Strategy));
            let usual = || {
                self.describe(
                    (it.name(), it, &**it.inner()),
                    self.state.scalar_functions(),
                )
            };
            special.map_or_else(usual, Ok)?.write(bytes)
        }

        fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
            Ok(Arc::new(match Function::read(bytes)? {
                Function::Bucket(bucket) => bucket.function(),
                Function::Unconfigured if let Some(function) = unconfigured(name) => {
                    return Ok(function)
                }
                Function::Curve(curve) => curve.function()?,
                Function::Strategy(function) => function.function(),
                other => {
                    let known = self.state.scalar_functions();
                    return self.find(
                        (name, other),
                        known,
                        |it| &**it.inner(),
                        |own| own.scalar(name),
                    );
                }
            }))
        }

        fn try_encode_udaf(&self, it: &AggregateUDF, bytes: &mut Vec<u8>) -> Result<()> {
            let known = self.state.aggregate_functions();
            self.describe((it.name(), it, &**it.inner()), known)?
                .write(bytes)
        }

        fn try_decode_udaf(&self, name: &str, bytes: &[u8]) -> Result<Arc<AggregateUDF>> {
            let (wanted, known) = (
                (name, Function::read(bytes)?),
                self.state.aggregate_functions(),
            );
            self.find(
                wanted,
                known,
                |it| &**it.inner(),
                |own| Ok(own.aggregate(name)),
            )
        }

        fn try_encode_udwf(&self, it: &WindowUDF, bytes: &mut Vec<u8>) -> Result<()> {
            let known = self.state.window_functions();
            self.describe((it.name(), it, &**it.inner()), known)?
                .write(bytes)
        }

        fn try_decode_udwf(&self, name: &str, bytes: &[u8]) -> Result<Arc<WindowUDF>> {
            let (wanted, known) = (
                (name, Function::read(bytes)?),
                self.state.window_functions(),
            );
            self.find(wanted, known, |it| &**it.inner(), |own| own.window(name))
        }

        fn try_encode_higher_order_function(
            &self,
            it: &HigherOrderUDF,
            bytes: &mut Vec<u8>,
        ) -> Result<()> {
            let known = self.state.higher_order_functions();
            self.describe((it.name(), it, &**it.inner()), known)?
                .write(bytes)
        }

        fn try_decode_higher_order_function(
            &self,
            name: &str,
            bytes: &[u8],
        ) -> Result<Arc<HigherOrderUDF>> {
            let (wanted, known) = (
                (name, Function::read(bytes)?),
                self.state.higher_order_functions(),
            );
            self.find(
                wanted,
                known,
                |it| &**it.inner(),
                |own| Ok(own.higher_order(name)),
            )
        }
    };
}

impl PhysicalExtensionCodec for Site {
    function_methods!();

    fn try_encode_expr(
        &self,
        expr: &PhysicalExprRef,
        _: &mut Vec<u8>,
        _: &PhysicalExprEncodeCtx<'_>,
    ) -> Result<()> {
        match expr.is::<Conjuncts>() {
            true => Ok(()),
            false => not_impl_err!("{expr} cannot be sent"),
        }
    }

    fn try_decode_expr(
        &self,
        _: &[u8],
        inputs: &[PhysicalExprRef],
        _: &PhysicalExprDecodeCtx<'_>,
    ) -> Result<PhysicalExprRef> {
        match inputs {
            [condition] => Ok(Arc::new(Conjuncts(condition.clone()))),
            _ => not_impl_err!("an expression of some other program"),
        }
    }

    fn try_encode(
        &self,
        node: Plan,
        _: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        not_impl_err!("{} cannot be sent", node.name())
    }

    fn try_decode(
        &self,
        _: &[u8],
        _: &[Plan],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        not_impl_err!("an operator of some other program")
    }
}

/// For the expressions of recipes, which hold no plans.
impl LogicalExtensionCodec for Site {
    function_methods!();

    fn try_encode(&self, _: &Extension, _: &mut Vec<u8>) -> Result<()> {
        no_plans()
    }

    fn try_decode(&self, _: &[u8], _: &[LogicalPlan], _: &TaskContext) -> Result<Extension> {
        no_plans()
    }

    fn try_encode_table_provider(
        &self,
        _: &TableReference,
        _: Arc<dyn TableProvider>,
        _: &mut Vec<u8>,
    ) -> Result<()> {
        no_plans()
    }

    fn try_decode_table_provider(
        &self,
        _: &[u8],
        _: &TableReference,
        _: SchemaRef,
        _: &TaskContext,
    ) -> Result<Arc<dyn TableProvider>> {
        no_plans()
    }
}

fn no_plans<T>() -> Result<T> {
    not_impl_err!("a subquery cannot be sent as a function's argument")
}

impl Exprs for Site {
    fn encode(&self, expr: &PhysicalExprRef) -> crate::Result<Blob> {
        Ok(Blob(serialize_physical_expr(expr, self)?.encode_to_vec()))
    }

    fn decode(&self, expr: &Blob, columns: &Schema) -> crate::Result<PhysicalExprRef> {
        Ok(parse_physical_expr(
            &message(expr)?,
            &self.context,
            columns,
            self,
        )?)
    }
}
