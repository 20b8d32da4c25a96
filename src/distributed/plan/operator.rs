//! One of DataFusion's operators as bytes, without its inputs.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::{internal_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::displayable;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr_with_converter;
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalPlanNodeExt,
    PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use datafusion_proto::protobuf::{PhysicalExprNode, PhysicalExtensionNode, PhysicalPlanNode};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{Plan, Site, windows};
use crate::distributed::wire::Blob;

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::distributed) struct OperatorSpec {
    pub name: String,
    node: Blob,
    clauses: Vec<Option<windows::Clause>>,
}

/// An error says why an executor could not run `node` as it is meant.
pub(super) fn encode(node: &Plan, site: &Site) -> Result<OperatorSpec> {
    // Each of these computes partition N from partition N of an input, or from a whole input.
    let is_known = node.is::<ProjectionExec>()
        || node.is::<FilterExec>()
        || node.is::<AggregateExec>()
        || node.is::<SortExec>()
        || node.is::<HashJoinExec>()
        || node.is::<NestedLoopJoinExec>()
        || node.is::<CrossJoinExec>()
        || node.is::<UnnestExec>()
        || node.is::<LocalLimitExec>()
        || node.is::<GlobalLimitExec>()
        || windows::functions(node).is_some();
    if !is_known {
        return match node.name() {
            "RecursiveQueryExec" => plan_err!("a recursive query cannot be divided into tasks"),
            "ScalarSubqueryExec" => plan_err!("a subquery that is used as a value cannot be sent"),
            other => plan_err!("{other} cannot be divided into tasks"),
        };
    }
    let inputs: Vec<_> = node.children().into_iter().cloned().collect();
    let encoded = PhysicalPlanNode::try_from_physical_plan_with_converter(
        node.clone(),
        site,
        &Inputs(&inputs),
    )?;
    let encoded = OperatorSpec {
        name: node.name().into(),
        node: Blob(encoded.encode_to_vec()),
        clauses: windows::clauses(node, site)?,
    };
    let decoded = decode(&encoded, &inputs, site)?;
    let line = |node: &Plan| displayable(node.as_ref()).one_line().to_string();
    let types = |node: &Plan| {
        let fields = node.schema().fields().clone();
        Vec::from_iter(fields.iter().map(|field| field.data_type().clone()))
    };
    match line(node) == line(&decoded) && types(node) == types(&decoded) {
        true => Ok(encoded),
        false => plan_err!("{} would arrive changed", node.name()),
    }
}

pub(super) fn decode(encoded: &OperatorSpec, inputs: &[Plan], site: &Site) -> Result<Plan> {
    let node: PhysicalPlanNode = encoded.node.message()?;
    let node = node.try_into_physical_plan_with_converter(&site.context, site, &Inputs(inputs))?;
    windows::restore(node, &encoded.clauses, site)
}

/// Encodes each input as its position, so that the bytes hold one operator only.
struct Inputs<'a>(&'a [Plan]);

impl PhysicalProtoConverterExtension for Inputs<'_> {
    fn execution_plan_to_proto(
        &self,
        plan: &Plan,
        _: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalPlanNode> {
        let position = self.0.iter().position(|input| Arc::ptr_eq(input, plan));
        let position = position.ok_or_else(|| internal_datafusion_err!("no input"))?;
        let node = PhysicalExtensionNode {
            node: vec![position as u8],
            inputs: Vec::new(),
        };
        Ok(PhysicalPlanNode {
            physical_plan_type: Some(PhysicalPlanType::Extension(node)),
        })
    }

    fn proto_to_execution_plan(
        &self,
        node: &PhysicalPlanNode,
        _: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Plan> {
        let position = match &node.physical_plan_type {
            Some(PhysicalPlanType::Extension(it)) => it.node.first(),
            _ => None,
        };
        let input = position.and_then(|position| self.0.get(usize::from(*position)));
        input
            .cloned()
            .ok_or_else(|| internal_datafusion_err!("no input"))
    }

    fn physical_expr_to_proto(
        &self,
        expr: &PhysicalExprRef,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        serialize_physical_expr_with_converter(expr, codec, self)
    }

    fn proto_to_physical_expr(
        &self,
        expr: &PhysicalExprNode,
        columns: &Schema,
        context: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<PhysicalExprRef> {
        self.default_proto_to_physical_expr(expr, columns, context)
    }
}
