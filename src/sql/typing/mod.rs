//! Types one expression, from its leaves up: DuckDB's rule for each node, and then DataFusion's for
//! what that leaves. Macros expand here, once the types of their arguments are final.

mod growth;

use std::mem;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRewriter};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, Operator};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercionRewriter;
use itertools::Itertools;

use super::functions::cast::{concatenate, convert};
use super::functions::{Typed, aggregate, attempt, common_type, compare, json, list, lookup};
use super::size::ExprSize;
use super::types::{HUGEINT, TEXT};
use super::workarounds::short_circuit;

/// Wraps [`Typer::step`] for each operator and call, if the session's config has one as an extension.
/// It must not change the result. A cluster's driver learns by it which node made which kernel.
pub(crate) type Hook = fn(&Typer<'_>, Expr) -> Result<Expr>;

/// `expr` with DuckDB's types and no macros. An aggregate or window call may become an expression
/// over several such calls.
pub(super) fn expr(expr: Expr, schema: &DFSchema, state: &SessionState) -> Result<Expr> {
    let hook = state.config().get_extension::<Hook>().map(|hook| *hook);
    let typer = Typer::new(&expr, schema, hook);
    let typed = typer.expr(expr)?;
    ExprSize::of(&typed).check_growth(typer.written)?;
    growth::hide_long_cases(typed, schema)
}

/// The type in which a query gives values of type `found`: one for all text but JSON.
pub(super) fn output_type(found: &DataType) -> DataType {
    match found {
        _ if found.is_string() && *found != json::JSON => TEXT,
        _ => json::plain_lists(found),
    }
}

/// Whether the call's kernel holds expressions, where others are given their values.
pub(crate) fn compiles_its_arguments(call: &Expr) -> bool {
    match call {
        Expr::ScalarFunction(call) => call.name() == "try",
        other => matches!(other, Expr::HigherOrderFunction(_)),
    }
}

pub(crate) struct Typer<'a> {
    pub schema: &'a DFSchema,
    /// The parts of the whole expression, before any macro has repeated its arguments.
    written: usize,
    hook: Option<Hook>,
}

impl<'a> Typer<'a> {
    pub fn new(whole: &Expr, schema: &'a DFSchema, hook: Option<Hook>) -> Self {
        let written = ExprSize::of(whole).written;
        Self {
            schema,
            written,
            hook,
        }
    }

    #[recursive::recursive]
    fn expr(&self, expr: Expr) -> Result<Expr> {
        let expr = match expr {
            Expr::Alias(alias) => return self.expr(*alias.expr),
            whole if compiles_its_arguments(&whole) => whole,
            other => growth::eager_coalesce(self.parts(other)?)?,
        };
        let mut typed = match (self.hook, &expr) {
            (None, _) | (_, Expr::Column(_) | Expr::Literal(..)) => self.step(expr)?,
            (Some(hook), _) => hook(self, expr)?,
        };
        if let Expr::Case(case) = &mut typed {
            short_circuit::guard_case(case, self.schema)?;
        }
        Ok(typed)
    }

    fn parts(&self, expr: Expr) -> Result<Expr> {
        Ok((expr.map_children(|part| self.expr(part).map(Transformed::yes)))?.data)
    }

    /// Types a node whose parts are typed, unless it compiles them.
    pub fn step(&self, expr: Expr) -> Result<Expr> {
        let expr = match expr {
            Expr::HigherOrderFunction(call) => {
                return list::lambda::typed(call, self.schema, &|part| self.expr(part));
            }
            whole if compiles_its_arguments(&whole) => self.parts(whole)?,
            other => other,
        };
        let node = self.node(expr)?;
        Ok(TypeCoercionRewriter::new(self.schema).f_up(node)?.data)
    }

    fn node(&self, mut expr: Expr) -> Result<Expr> {
        match &mut expr {
            Expr::Literal(value, _) => *value = literal(value)?,
            Expr::BinaryExpr(binary) => {
                if let Some(replacement) = self.binary(binary)? {
                    return Ok(replacement);
                }
            }
            Expr::Not(test)
            | Expr::IsTrue(test)
            | Expr::IsFalse(test)
            | Expr::IsUnknown(test)
            | Expr::IsNotTrue(test)
            | Expr::IsNotFalse(test)
            | Expr::IsNotUnknown(test) => self.condition(test)?,
            Expr::Between(range) => {
                let sides = vec![&mut *range.expr, &mut *range.low, &mut *range.high];
                self.rewrite(sides, compare::ordered)?;
            }
            Expr::InList(test) => {
                let sides = std::iter::once(&mut *test.expr).chain(&mut test.list);
                self.rewrite(sides.collect(), compare::listed)?;
            }
            Expr::Case(case) => self.case(case)?,
            Expr::AggregateFunction(_) | Expr::WindowFunction(_) => {
                // All of it, so that the calls that two expansions share are seen to be equal.
                let mut coercion = TypeCoercionRewriter::new(self.schema);
                return Ok(aggregate::expand(expr, self.schema)?
                    .rewrite(&mut coercion)?
                    .data);
            }
            Expr::ScalarFunction(call) => {
                if let Some(expand) = lookup::expansion(&call.func) {
                    let expanded = expand(self.take(call.args.iter_mut())?)?;
                    ExprSize::of(&expanded).check_growth(self.written)?;
                    return match call.name() {
                        "try" => attempt::or_null(expanded, self.schema),
                        _ => Ok(expanded),
                    };
                }
            }
            _ => {}
        }
        Ok(expr)
    }

    /// Casts the operands in place, or gives what stands for the whole operation.
    fn binary(&self, binary: &mut BinaryExpr) -> Result<Option<Expr>> {
        use Operator::*;
        let sides = [&mut *binary.left, &mut *binary.right];
        Ok(match binary.op {
            op @ (Eq | NotEq | IsDistinctFrom | IsNotDistinctFrom | Lt | LtEq | Gt | GtEq) => {
                Some(compare::operator(op, self.take(sides)?)?)
            }
            StringConcat => Some(concatenate(self.take(sides)?)?),
            And | Or => {
                for side in sides {
                    self.condition(side)?;
                }
                short_circuit::guard(binary)?;
                None
            }
            _ => None,
        })
    }

    fn case(&self, case: &mut Case) -> Result<()> {
        let mut tests = case.when_then_expr.iter_mut().map(|(when, _)| &mut **when);
        match case.expr.as_deref_mut() {
            Some(subject) => self.rewrite(tests.chain([subject]).collect(), compare::matched)?,
            None => tests.try_for_each(|test| self.condition(test))?,
        }
        let results = case.when_then_expr.iter_mut().map(|(_, then)| &mut **then);
        let results = results.chain(case.else_expr.as_deref_mut()).collect();
        self.rewrite(results, |values| common_type::unified(values, "CASE"))
    }

    fn condition(&self, test: &mut Expr) -> Result<()> {
        let value = Typed::new(mem::take(test), self.schema)?;
        *test = convert(value, &DataType::Boolean);
        Ok(())
    }

    /// Replaces the expressions in `places` with what `change` makes of them.
    fn rewrite(
        &self,
        mut places: Vec<&mut Expr>,
        change: fn(Vec<Typed>) -> Result<Vec<Expr>>,
    ) -> Result<()> {
        let values = self.take(places.iter_mut().map(|place| &mut **place))?;
        for (place, value) in places.into_iter().zip(change(values)?) {
            *place = value;
        }
        Ok(())
    }

    fn take<'e>(&self, places: impl IntoIterator<Item = &'e mut Expr>) -> Result<Vec<Typed>> {
        let exprs = places.into_iter().map(mem::take);
        exprs
            .map(|expr| Typed::new(expr, self.schema))
            .try_collect()
    }
}

/// A number as DuckDB types it: INTEGER if it fits without its sign.
fn literal(value: &ScalarValue) -> Result<ScalarValue> {
    Ok(match *value {
        ScalarValue::Int64(Some(n)) if i32::try_from(n.unsigned_abs()).is_ok() => (n as i32).into(),
        // The zero of 0.5 counts as a digit.
        ScalarValue::Decimal128(n, precision @ ..38, scale) if precision as i8 == scale => {
            ScalarValue::Decimal128(n, precision + 1, scale)
        }
        ScalarValue::UInt64(_) | ScalarValue::Decimal128(_, 19.., 0) => value.cast_to(&HUGEINT)?,
        _ => value.clone(),
    })
}
