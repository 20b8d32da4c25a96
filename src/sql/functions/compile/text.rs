//! `||`, and tests of text against constants.

use datafusion::arrow::array::{BooleanArray, StringViewArray, make_view};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::cast;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::LikeExpr;

use super::{Evaluate, Physical, literal, tree};
use crate::sql::functions::prelude::*;
use crate::sql::functions::rows::{self, INLINE};
use crate::sql::functions::text::like_constant_pattern;

/// Up to this many constants, a pass for each is quicker than hashing the text.
const FEW_CONSTANTS: usize = 16;

/// Writes each row once, where DataFusion copies it at each `||` and makes constants into arrays.
pub(super) fn concatenate(whole: &Physical, parts: &[&Physical]) -> Result<Evaluate> {
    let whole = Arc::clone(whole);
    let parts: Vec<_> = parts.iter().copied().map(tree).try_collect()?;
    Ok(Box::new(move |batch| {
        let to = whole.data_type(batch.schema_ref())?;
        if !to.is_string() {
            return whole.evaluate(batch);
        }
        let parts: Vec<_> = parts.iter().map(|it| it.evaluate(batch)).try_collect()?;
        rows::write_each(&parts, &to, Nulls::Propagate, |row, out| {
            (0..row.len()).for_each(|part| row.write(part, out));
            Ok(Cell::Written)
        })
    }))
}

pub(super) fn like(like: &LikeExpr) -> Result<Option<Evaluate>> {
    let pattern = literal(like.pattern()).and_then(|it| it.try_as_str()?);
    // Arrow has the tighter loop for `%literal%`.
    let is_search = |pattern: &str| {
        let inner = pattern
            .strip_prefix('%')
            .and_then(|it| it.strip_suffix('%'));
        inner.is_some_and(|inner| !inner.contains(['%', '_', '\\']))
    };
    let Some(pattern) = pattern.filter(|it| !like.case_insensitive() && !is_search(it)) else {
        return Ok(None);
    };
    let (text, test) = (
        tree(like.expr())?,
        like_constant_pattern(pattern, like.negated()),
    );
    Ok(Some(Box::new(move |batch| test(&[text.evaluate(batch)?]))))
}

/// `IN` or `=`, on the views alone as far as they tell.
pub(super) fn is_in(text: &Physical, list: &[Physical], negated: bool) -> Result<Option<Evaluate>> {
    let constant = |item| match literal(item)? {
        ScalarValue::Utf8View(text) => text.clone(),
        _ => None,
    };
    let list = list
        .iter()
        .take(FEW_CONSTANTS + 1)
        .map(constant)
        .collect::<Option<Vec<_>>>();
    let Some(list) = list.filter(|list| (1..=FEW_CONSTANTS).contains(&list.len())) else {
        return Ok(None);
    };
    let text = tree(text)?;
    Ok(Some(Box::new(move |batch| {
        let texts = cast(&text.evaluate(batch)?.into_array(batch.num_rows())?, &TEXT)?;
        let texts = texts.as_string_view();
        let found = list.iter().map(|constant| equal(texts, constant));
        let found = found.reduce(|any, next| &any | &next);
        let found = found.unwrap_or_else(|| BooleanBuffer::new_unset(texts.len()));
        let found = if negated { !&found } else { found };
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::new(
            found,
            texts.nulls().cloned(),
        ))))
    })))
}

fn equal(texts: &StringViewArray, constant: &str) -> BooleanBuffer {
    let (wanted, views) = (make_view(constant.as_bytes(), 0, 0), &texts.views()[..]);
    if constant.len() <= INLINE {
        return BooleanBuffer::collect_bool(views.len(), |row| views[row] == wanted);
    }
    // The low half has the length and the first four bytes.
    BooleanBuffer::collect_bool(views.len(), |row| {
        views[row] as u64 == wanted as u64 && texts.value(row) == constant
    })
}
