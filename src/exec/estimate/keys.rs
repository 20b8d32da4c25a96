//! How many pairs of rows agree in their join keys.
//!
//! Of all pairs, one in `d` agrees in a key that has `d` values. Each of the columns that a query
//! equates gets such a divisor, and a join of some of them divides by all but their smallest.

use datafusion::common::JoinType;
use itertools::Itertools;

use super::{ColumnEstimate, Evidence};

/// The share of rows that an anti join keeps even if all seem to have a match.
const LEAST_UNMATCHED: f64 = 0.2;

/// One of the columns that a join equates.
#[derive(Debug, Clone, Copy)]
pub(in crate::exec) struct KeyColumn {
    pub value: ColumnEstimate,
    rows: f64,
}

impl KeyColumn {
    pub fn new(value: ColumnEstimate, rows: f64) -> Self {
        Self { value, rows }
    }
}

/// The divisor of each of `columns`, which are all equated.
pub(in crate::exec) fn divisors(columns: &[KeyColumn]) -> Vec<f64> {
    let values = || columns.iter().map(|column| &column.value);
    let is_counted = |value: &&ColumnEstimate| value.evidence == Evidence::Counted;
    let mut domain = (values().filter(is_counted).map(|it| it.domain)).fold(1.0, f64::max);
    // Where values have not been counted, the smallest table has the key and the others refer to it.
    if !values().all(|it| is_counted(&it)) {
        let bounds = values().map(|it| {
            if is_counted(&it) {
                it.table_rows
            } else {
                it.domain
            }
        });
        domain = domain.max(bounds.fold(f64::INFINITY, f64::min));
    }
    // A calendar may span centuries, and the rows that refer to it a few years.
    let used = values().filter_map(|it| it.span()).fold(domain, f64::min);
    let divisor = |column: &KeyColumn| {
        let distinct = column.value.distinct().min(domain);
        // A filter that leaves few keys likely picks among those in use. One that leaves many cannot.
        let divisor = match distinct > 2.0 * used {
            true => column.value.domain.min(domain),
            false => distinct.max(used),
        };
        match column.value.is_unique {
            true => divisor.max(column.rows),
            false => divisor,
        }
    };
    columns.iter().map(divisor).collect()
}

/// The divisor for two relations that are joined on several keys, each with its own divisor.
///
/// The columns of a composite key are far from independent. It has as many values as one of the
/// two tables has rows, and statistics do not tell which.
pub(in crate::exec) fn composite_divisor(keys: &[([KeyColumn; 2], f64)]) -> f64 {
    let table_rows = |side: usize| {
        let rows = keys.iter().map(|(pair, _)| pair[side].value.table_rows);
        rows.fold(1.0, f64::max)
    };
    let each = || keys.iter().map(|(_, divisor)| *divisor);
    let most = each().fold((table_rows(0) * table_rows(1)).sqrt(), f64::max);
    each().product::<f64>().min(most)
}

/// The rows that a join gives for each row of its left side. Its filter passes `share` of the pairs.
pub(in crate::exec) fn fan_out(
    kind: JoinType,
    keys: &[[KeyColumn; 2]],
    right_rows: f64,
    share: f64,
) -> f64 {
    let with_divisor =
        |pair: &[KeyColumn; 2]| (*pair, divisors(pair).into_iter().fold(1.0, f64::max));
    let divisor = composite_divisor(&keys.iter().map(with_divisor).collect_vec());
    let matches = right_rows / divisor * share;
    let right_keys: f64 = keys.iter().map(|[_, key]| key.value.distinct()).product();
    let matched = (right_keys / divisor).min(matches).min(1.0);
    match kind {
        JoinType::Inner => matches,
        JoinType::LeftSemi => matched,
        JoinType::LeftAnti => (1.0 - matched).max(LEAST_UNMATCHED),
        JoinType::LeftMark => 1.0,
        _ => matches.max(1.0),
    }
}
