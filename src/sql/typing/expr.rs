//! Types one expression: DuckDB's rule for each node, and then DataFusion's for what that leaves.

use std::mem;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRewriter};
use datafusion::common::{DFSchema, ExprSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::utils::COUNT_STAR_EXPANSION;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, Subquery, cast, lit};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercionRewriter;
use itertools::Itertools;

use super::{columns, reshape, typed};
use crate::sql::functions::cast::{as_text, convert};
use crate::sql::functions::common_type::common_type;
use crate::sql::functions::{Macro, Typed};
use crate::sql::relation::Inputs;
use crate::sql::types;

pub(super) struct Typer<'a> {
    pub schema: &'a DFSchema,
    /// The columns of the enclosing queries.
    pub outer: &'a DFSchema,
    pub inputs: &'a Inputs,
}

impl Typer<'_> {
    pub fn expr(&self, expr: Expr) -> Result<Expr> {
        let mut coercion = TypeCoercionRewriter::new(self.schema);
        Ok(expr
            .transform_up(|node| {
                coercion
                    .f_up(self.node(node)?)
                    .map(|done| Transformed::yes(done.data))
            })?
            .data)
    }

    fn node(&self, mut expr: Expr) -> Result<Expr> {
        match &mut expr {
            Expr::Literal(value, _) => *value = literal(value)?,
            Expr::OuterReferenceColumn(field, column) => {
                if let Ok(settled) = self.outer.field_from_column(column) {
                    *field = Arc::clone(settled);
                }
            }
            Expr::BinaryExpr(binary) if is_comparison(binary.op) => {
                self.compare([&mut *binary.left, &mut *binary.right])?;
            }
            Expr::BinaryExpr(binary) if binary.op == Operator::StringConcat => {
                for side in [&mut *binary.left, &mut *binary.right] {
                    *side = as_text(Typed::new(mem::take(side), self.schema)?);
                }
            }
            Expr::Between(range) => {
                self.compare([&mut *range.expr, &mut *range.low, &mut *range.high])?
            }
            Expr::InList(test) => self.compare(test.list.iter_mut().chain([&mut *test.expr]))?,
            Expr::Case(case) => {
                if let Some(subject) = &mut case.expr {
                    let tests = case.when_then_expr.iter_mut().map(|(when, _)| &mut **when);
                    self.compare(tests.chain([&mut **subject]))?;
                }
                let results = case.when_then_expr.iter_mut().map(|(_, then)| &mut **then);
                self.cast_all(results.chain(case.else_expr.as_deref_mut()), common_type)?;
            }
            Expr::ScalarSubquery(subquery) => self.subquery(subquery)?,
            Expr::Exists(test) => self.subquery(&mut test.subquery)?,
            Expr::InSubquery(test) => self.compare_with_rows(&mut test.expr, &mut test.subquery)?,
            Expr::SetComparison(test) => {
                self.compare_with_rows(&mut test.expr, &mut test.subquery)?
            }
            Expr::AggregateFunction(call) => {
                self.aggregate(call.func.name(), &mut call.params.args)?
            }
            Expr::WindowFunction(call) => self.aggregate(call.fun.name(), &mut call.params.args)?,
            Expr::ScalarFunction(call) => {
                let args = mem::take(&mut call.args);
                return self.function(ScalarFunction::new_udf(Arc::clone(&call.func), args));
            }
            _ => {}
        }
        Ok(expr)
    }

    fn function(&self, mut call: ScalarFunction) -> Result<Expr> {
        if let Some(function) = call.func.inner().downcast_ref::<Macro>() {
            return function.expand(self.with_types(call.args)?);
        }
        match call.name() {
            "make_array" => self.cast_all(&mut call.args, common_type)?,
            "concat" | "concat_ws" => {
                call.args = self
                    .with_types(call.args)?
                    .into_iter()
                    .map(as_text)
                    .collect();
            }
            "log" => self.cast_all(&mut call.args, |_| Some(DataType::Float64))?,
            _ => {}
        }
        let wider = match call.name() {
            "now" | "to_timestamp" => Some(types::timestamp(TimeUnit::Microsecond, true)),
            "character_length" | "strpos" => Some(DataType::Int64),
            "date_part" => {
                let whole = Expr::ScalarFunction(call.clone())
                    .get_type(self.schema)?
                    .is_integer();
                whole.then_some(DataType::Int64)
            }
            _ => None,
        };
        let call = Expr::ScalarFunction(call);
        Ok(match wider {
            Some(to) => cast(TypeCoercionRewriter::new(self.schema).f_up(call)?.data, to),
            None => call,
        })
    }

    fn aggregate(&self, name: &str, args: &mut [Expr]) -> Result<()> {
        match (name, args) {
            // The form in which the optimizer knows `count(*)`.
            ("count", [one]) if *one == lit(1) => *one = lit(COUNT_STAR_EXPANSION),
            // DataFusion's mean of decimals is a decimal, cut after four more digits.
            ("avg", [value]) if value.get_type(self.schema)?.is_decimal() => {
                *value = cast(mem::take(value), DataType::Float64);
            }
            _ => {}
        }
        Ok(())
    }

    fn subquery(&self, subquery: &mut Subquery) -> Result<()> {
        let mut outer = self.schema.clone();
        outer.merge(self.outer);
        let plan = typed((*subquery.subquery).clone(), &outer, self.inputs)?;
        subquery.outer_ref_columns = plan.all_out_ref_exprs();
        subquery.subquery = Arc::new(plan);
        Ok(())
    }

    fn compare_with_rows(&self, value: &mut Expr, rows: &mut Subquery) -> Result<()> {
        self.subquery(rows)?;
        let left = Typed::new(value.clone(), self.schema)?;
        let sides = columns(&rows.subquery).chain([left.clone()]).collect_vec();
        if let ([_, _], Some(to)) = (&sides[..], common_type(&sides)) {
            *value = convert(left, &to);
            let name = rows.subquery.schema().field(0).name().clone();
            rows.subquery = Arc::new(reshape((*rows.subquery).clone(), vec![(name, to)])?);
        }
        Ok(())
    }

    fn compare<'e>(&self, sides: impl IntoIterator<Item = &'e mut Expr>) -> Result<()> {
        self.cast_all(sides, |sides| {
            // Arrow compares intervals field by field, so that 48 hours would be less than a day.
            let is_span = |side: &Typed| {
                matches!(
                    side.data_type,
                    DataType::Interval(_) | DataType::Duration(_)
                )
            };
            if sides.iter().all(is_span) {
                return Some(DataType::Duration(TimeUnit::Microsecond));
            }
            common_type(sides)
        })
    }

    /// Casts all of `exprs` to the type that `choose` picks, if it picks one.
    pub fn cast_all<'e>(
        &self,
        exprs: impl IntoIterator<Item = &'e mut Expr>,
        choose: impl FnOnce(&[Typed]) -> Option<DataType>,
    ) -> Result<()> {
        let mut places = exprs.into_iter().collect_vec();
        let values = self.with_types(places.iter_mut().map(|place| mem::take(*place)))?;
        let to = choose(&values);
        for (place, value) in places.into_iter().zip(values) {
            *place = match &to {
                Some(to) => convert(value, to),
                None => value.expr,
            };
        }
        Ok(())
    }

    fn with_types(&self, exprs: impl IntoIterator<Item = Expr>) -> Result<Vec<Typed>> {
        exprs
            .into_iter()
            .map(|expr| Typed::new(expr, self.schema))
            .collect()
    }
}

fn is_comparison(op: Operator) -> bool {
    use Operator::*;
    matches!(
        op,
        Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom
    )
}

/// A number as DuckDB types it: INTEGER if it fits, and DOUBLE beyond 38 digits.
fn literal(value: &ScalarValue) -> Result<ScalarValue> {
    Ok(match *value {
        ScalarValue::Int64(Some(n)) if let Ok(n) = i32::try_from(n) => n.into(),
        // The zero of 0.5 counts as a digit.
        ScalarValue::Decimal128(n, precision @ ..38, scale) if precision as i8 == scale => {
            ScalarValue::Decimal128(n, precision + 1, scale)
        }
        ScalarValue::UInt64(_) => value.cast_to(&DataType::Decimal128(38, 0))?,
        ScalarValue::Decimal256(..) => value.cast_to(&DataType::Float64)?,
        _ => value.clone(),
    })
}
