//! Quicker ways to evaluate some of DataFusion's physical expressions.
//!
//! They are swapped in once a plan is final, so that pruning, the optimizer and the cluster see only
//! the standard ones.

mod lazy;
#[cfg(test)]
mod tests;
mod text;

use std::collections::HashSet;
use std::fmt;
use std::hash::{Hash, Hasher};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, InListExpr, LambdaExpr, LikeExpr, Literal,
};

use super::decimal;
use super::prelude::*;
use crate::sql::workarounds::conjuncts::Conjuncts;

type Physical = Arc<dyn PhysicalExpr>;
type Evaluate = Box<dyn Fn(&RecordBatch) -> Result<ColumnarValue> + Send + Sync>;

/// An expression with the same results, which runs nothing that may fail on more rows than `expr`
/// does. It is `expr` itself if there is nothing to gain.
pub(crate) fn compile(expr: &Physical) -> Result<Physical> {
    // A lambda's variables are columns that only its caller can place.
    match expr.exists(|part| Ok(part.is::<LambdaExpr>()))? {
        true => Ok(Arc::clone(expr)),
        false => tree(expr),
    }
}

#[recursive::recursive]
fn tree(expr: &Physical) -> Result<Physical> {
    let original = Arc::clone(expr);
    Ok(match evaluator(expr)? {
        Some(evaluate) => Arc::new(Compiled { original, evaluate }),
        None if expr.is::<Compiled>() => original,
        None => {
            let compiled = original.map_children(|part| tree(&part).map(Transformed::yes));
            compiled?.data
        }
    })
}

fn evaluator(expr: &Physical) -> Result<Option<Evaluate>> {
    if let Some(case) = expr.downcast_ref() {
        return lazy::case(case);
    }
    if let Some(Conjuncts(condition)) = expr.downcast_ref() {
        // To find out which term guards which, it must still see them.
        let (quick, guarded) = (tree(condition)?, Arc::clone(expr));
        return Ok(Some(Box::new(move |batch| {
            quick.evaluate(batch).or_else(|_| guarded.evaluate(batch))
        })));
    }
    if let Some(cast) = expr.downcast_ref() {
        return self::cast(cast);
    }
    if let Some(like) = expr.downcast_ref::<LikeExpr>() {
        return text::like(like);
    }
    if let Some(test) = expr.downcast_ref::<InListExpr>() {
        return text::is_in(test.expr(), test.list(), test.negated());
    }
    let Some(binary) = expr.downcast_ref::<BinaryExpr>() else {
        return Ok(None);
    };
    match *binary.op() {
        Operator::And => lazy::connective(Operator::And, &conjuncts(expr)).map(Some),
        op @ Operator::Or => lazy::connective(op, &operands(expr, op)).map(Some),
        op @ (Operator::Eq | Operator::NotEq) => {
            let list = std::slice::from_ref(binary.right());
            text::is_in(binary.left(), list, op == Operator::NotEq)
        }
        op @ Operator::StringConcat => text::concatenate(expr, &operands(expr, op)).map(Some),
        _ => Ok(None),
    }
}

/// The operands of a chain of one operator, in order.
fn operands(chain: &Physical, op: Operator) -> Vec<&Physical> {
    let (mut pending, mut found) = (vec![chain], Vec::new());
    while let Some(next) = pending.pop() {
        match next.downcast_ref::<BinaryExpr>() {
            Some(binary) if *binary.op() == op => pending.extend([binary.right(), binary.left()]),
            _ => found.push(next),
        }
    }
    found
}

/// The terms of an `AND`, but for those that a filter's guarded condition has too.
fn conjuncts(chain: &Physical) -> Vec<&Physical> {
    let mut terms = operands(chain, Operator::And);
    if let Some(Conjuncts(condition)) = terms.iter().find_map(|term| term.downcast_ref()) {
        let guarded: HashSet<_> = operands(condition, Operator::And).into_iter().collect();
        terms.retain(|term| !guarded.contains(term));
    }
    terms
}

fn literal(expr: &Physical) -> Option<&ScalarValue> {
    expr.downcast_ref().map(Literal::value)
}

/// Integers to text, and integers and decimals to decimals.
fn cast(cast: &CastExpr) -> Result<Option<Evaluate>> {
    let (to, options) = (cast.cast_type().clone(), cast.cast_options().clone());
    if !matches!(to, TEXT | DataType::Decimal128(..)) {
        return Ok(None);
    }
    let value = tree(cast.expr())?;
    Ok(Some(Box::new(move |batch| {
        match value.evaluate(batch)? {
            ColumnarValue::Array(values)
                if to == TEXT && values.data_type().is_signed_integer() =>
            {
                Ok(convert::format::text(&values)?.into())
            }
            ColumnarValue::Array(values) if let Some(done) = decimal::cast(&values, &to) => {
                Ok(done.into())
            }
            other => other.cast_to(&to, Some(&options)),
        }
    })))
}

/// In all but its evaluation, it is `original`.
struct Compiled {
    original: Physical,
    evaluate: Evaluate,
}

impl PhysicalExpr for Compiled {
    fn data_type(&self, schema: &Schema) -> Result<DataType> {
        self.original.data_type(schema)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.original.nullable(schema)
    }

    fn return_field(&self, schema: &Schema) -> Result<FieldRef> {
        self.original.return_field(schema)
    }

    #[recursive::recursive]
    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        (self.evaluate)(batch)
    }

    fn children(&self) -> Vec<&Physical> {
        self.original.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Physical>) -> Result<Physical> {
        compile(&Arc::clone(&self.original).with_new_children(children)?)
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.original.fmt_sql(f)
    }
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.original, f)
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.original, f)
    }
}

impl PartialEq for Compiled {
    fn eq(&self, other: &Self) -> bool {
        self.original.eq(&other.original)
    }
}

impl Eq for Compiled {}

impl Hash for Compiled {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.original.hash(state);
    }
}
