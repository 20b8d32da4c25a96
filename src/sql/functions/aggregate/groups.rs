//! Aggregates written as a function of the values of many groups at once.

use std::ops::Range;

use super::Call;
use super::reduce::reduce;
use crate::sql::functions::list::arrays::{Lists, pick};
use crate::sql::functions::prelude::*;

/// `function` of the values that are not NULL, or NULL if there are none. It gets the values of
/// several groups and the range of each, which is never empty, and gives a result for each.
///
/// Two with the same `name` and type must be the same function.
pub(super) fn reduce_groups(
    call: Call,
    name: String,
    returns: DataType,
    value: Typed,
    function: impl Fn(&ArrayRef, &[Range<usize>]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> Result<Expr> {
    let call = call.without_nulls(&value);
    if call.over.is_some() || call.needs_own_distinct(&value.expr) {
        let one = Box::new(move |columns: &[ArrayRef]| {
            let all = 0..columns[0].len();
            ScalarValue::try_from_array(&function(&columns[0], &[all])?, 0)
        });
        return reduce(&call, name, returns, vec![value.expr], one);
    }
    let kernel = Kernel::over_arrays(name, returns, move |args| {
        let (lists, mut groups) = (Lists::new(&args[0])?, Vec::new());
        let places = (0..args[0].len()).map(|row| {
            groups.push(lists.get(row).filter(|group| !group.is_empty())?);
            Some(groups.len() - 1)
        });
        let places = places.collect_vec();
        let results = function(&lists.values, &groups)?;
        match groups.len() == places.len() {
            true => Ok(results),
            false => pick(&results, places),
        }
    });
    Ok(kernel.call([call.collect(value.expr)]))
}
