//! Arguments whose value a macro needs while it plans.

use datafusion::arrow::compute::cast;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use super::prelude::*;

/// The value of `arg`, if it is the same for all rows. In a trial expansion, anything but a literal
/// is NULL, so a macro must take a NULL wherever it takes a constant.
pub(in crate::sql) fn value(arg: &Typed) -> Option<ScalarValue> {
    if let Some(value) = arg.expr.as_literal() {
        return Some(value.clone());
    }
    if arg.expr.any_column_refs() {
        return None;
    }
    let folded = ExprSimplifier::new(SimplifyContext::default()).simplify(arg.expr.clone());
    folded.ok()?.as_literal().cloned()
}

/// The value of an argument that must be constant text or NULL.
pub(super) fn text(arg: &Typed, what: &str) -> Result<Option<String>> {
    let found = required(arg, what)?;
    match found.try_as_str() {
        Some(text) => Ok(text.map(str::to_owned)),
        None if found.is_null() => Ok(None),
        None => plan_err!("{what} must be text, not {}", types::name(&arg.data_type)),
    }
}

/// The items of an argument that must be a constant list of text, or NULL.
pub(super) fn texts(arg: &Typed, what: &str) -> Result<Option<Vec<String>>> {
    let list = match required(arg, what)? {
        found if found.is_null() => return Ok(None),
        ScalarValue::List(list) => list,
        _ => return plan_err!("{what} must be a list of text"),
    };
    let items = cast(&list.value(0), &TEXT)?;
    let items = items.as_string_view().iter();
    match items
        .map(|item| item.map(str::to_owned))
        .collect::<Option<Vec<_>>>()
    {
        Some(items) if !items.is_empty() => Ok(Some(items)),
        _ => plan_err!("{what} must have at least one item, and no NULL"),
    }
}

pub(super) fn required(arg: &Typed, what: &str) -> Result<ScalarValue> {
    value(arg).ok_or_else(|| plan_datafusion_err!("{what} must be a constant"))
}

pub(super) fn null(data_type: &DataType) -> Result<Expr> {
    Ok(lit(ScalarValue::try_from(data_type)?))
}

/// A text literal, as an argument for another macro.
pub(super) fn of_text(text: &str) -> Typed {
    Typed::of(lit(ScalarValue::Utf8View(Some(text.to_owned()))), TEXT)
}
