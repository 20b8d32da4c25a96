//! DataFusion's two extension codecs, for the functions and expressions within one operator.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::{TableReference, not_impl_err};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{
    AggregateUDF, Extension, HigherOrderUDF, LogicalPlan, ScalarUDF, WindowUDF,
};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr_common::physical_expr::proto_decode::PhysicalExprDecodeCtx;
use datafusion::physical_expr_common::physical_expr::proto_encode::PhysicalExprEncodeCtx;
use datafusion_proto::logical_plan::LogicalExtensionCodec;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};

use super::functions;
use crate::distributed::Site;
use crate::distributed::plan::Plan;
use crate::sql::workarounds::conjuncts::Conjuncts;

/// The methods that both traits have.
macro_rules! function_methods {
    () => {
        function_methods!(ScalarUDF, try_encode_udf, try_decode_udf);
        function_methods!(AggregateUDF, try_encode_udaf, try_decode_udaf);
        function_methods!(WindowUDF, try_encode_udwf, try_decode_udwf);
        function_methods!(
            HigherOrderUDF,
            try_encode_higher_order_function,
            try_decode_higher_order_function
        );
    };
    ($kind:ty, $encode:ident, $decode:ident) => {
        fn $encode(&self, function: &$kind, bytes: &mut Vec<u8>) -> Result<()> {
            functions::encode(function, bytes, self)
        }

        fn $decode(&self, name: &str, bytes: &[u8]) -> Result<Arc<$kind>> {
            functions::decode(name, bytes, self)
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
