//! The body of a lambda, compiled to run over many elements at once.

use std::fmt;

use datafusion::arrow::array::{Int64Array, RecordBatch, new_empty_array};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::functions::math::random;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{ExprSchemable, Volatility};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use xxhash_rust::xxh3::xxh3_64;

use super::arrays::{Batch, Lists, pick, row_index};
use crate::sql::functions::prelude::*;

#[derive(Clone, Copy)]
pub(super) struct Element {
    pub row: usize,
    /// In the values of all lists.
    pub place: usize,
    /// In its own list, from 1.
    pub index: i64,
}

pub(super) struct Closure {
    /// Differs between any two bodies, since kernels are compared by name.
    name: String,
    body: Arc<dyn PhysicalExpr>,
    /// The parameters, and then what is captured.
    inputs: SchemaRef,
    /// The arguments of the kernel that hold what is captured.
    captured: Vec<usize>,
}

/// Whether only the enclosing query knows this value, as it does a column's or that of `now()`.
fn is_outside(node: &Expr) -> bool {
    match node {
        Expr::Column(_) | Expr::LambdaVariable(_) => true,
        Expr::ScalarFunction(call) => {
            call.args.is_empty() && call.func.signature().volatility == Volatility::Stable
        }
        _ => false,
    }
}

impl Closure {
    /// Compiles a typed `body`, and adds what it captures to the kernel's `args`.
    pub fn new(
        body: Expr,
        parameters: &[String],
        types: &[DataType],
        schema: &DFSchema,
        args: &mut Vec<Expr>,
    ) -> Result<Self> {
        let (mut types, mut captured) = (types.to_vec(), Vec::new());
        let input = |at: usize| format!("#{at}");
        let body = body.transform_down(|node| {
            let own = match &node {
                Expr::LambdaVariable(found) => parameters.iter().position(|x| *x == found.name),
                _ => None,
            };
            let at = match own {
                Some(at) => at,
                None if is_outside(&node) => {
                    types.push(node.get_type(schema)?);
                    captured.push(args.len());
                    args.push(node);
                    types.len() - 1
                }
                None => return Ok(Transformed::no(node)),
            };
            let column = Expr::Column(Column::from_name(input(at)));
            Ok(Transformed::new(column, true, TreeNodeRecursion::Jump))
        })?;
        let body = body.data;
        // A volatile argument keeps the optimizer from computing the call once for all rows.
        if body.is_volatile() {
            args.push(random().call(Vec::new()));
        }
        let name = format!("{body} @{:x}", xxh3_64(format!("{body:?}").as_bytes()));
        let fields = types.into_iter().enumerate();
        let fields = fields.map(|(at, found)| Field::new(input(at), found, true));
        let inputs = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let schema = Arc::new(DFSchema::try_from(Arc::clone(&inputs))?);
        let context = SimplifyContext::builder().with_schema(Arc::clone(&schema));
        let simplifier = ExprSimplifier::new(context.build());
        let body = simplifier.simplify(simplifier.coerce(body, &schema)?)?;
        let (props, context) = (ExecutionProps::new(), PhysicalPlanningContext::default());
        Ok(Self {
            name,
            body: create_physical_expr(&body, &schema, &props, &context)?,
            inputs,
            captured,
        })
    }

    /// The result for each of `elements`. The parameters are `so_far` if given, the value and the index.
    pub fn apply(
        &self,
        batch: &Batch,
        so_far: Option<ArrayRef>,
        lists: &Lists,
        elements: &[Element],
    ) -> Result<ArrayRef> {
        if elements.is_empty() {
            return Ok(new_empty_array(&self.body.data_type(&self.inputs)?));
        }
        let mut columns = Vec::from_iter(so_far);
        columns.push(pick(&lists.values, elements.iter().map(|x| x.place))?);
        columns.push(Arc::new(Int64Array::from_iter_values(
            elements.iter().map(|x| x.index),
        )));
        for &arg in &self.captured {
            let values = batch.array(arg)?;
            columns.push(pick(
                values,
                elements.iter().map(|x| row_index(values, x.row)),
            )?);
        }
        let inputs = RecordBatch::try_new(Arc::clone(&self.inputs), columns)?;
        self.body.evaluate(&inputs)?.into_array(elements.len())
    }
}

impl fmt::Display for Closure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}
