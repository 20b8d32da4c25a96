//! Shows how a unit test's actual and expected rows differ, ignoring order.

use std::collections::BTreeMap;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use itertools::Itertools;

use crate::error::Result;
use crate::sql;

/// How many rows of each side are shown.
const SHOWN: usize = 20;

/// Longer values stick out of their column.
const WIDEST: usize = 60;

/// A table of the rows that only one side has; `None` if there are none. The first column of
/// `both` tells the model's rows from the expected ones.
pub(super) fn describe(both: &RecordBatch) -> Result<Option<String>> {
    let Some((sides, columns)) = both.columns().split_first() else {
        return Ok(None);
    };
    let options = FormatOptions::new().with_null("NULL");
    let mut cells = vec![Vec::new(); both.num_rows()];
    for column in columns {
        let printable = sql::printable(column)?;
        let (formatter, nulls) = (
            ArrayFormatter::try_new(&printable, &options)?,
            column.logical_nulls(),
        );
        for (row, cells) in cells.iter_mut().enumerate() {
            let value = formatter.value(row).try_to_string()?;
            // Quotes tell the text `NULL` from NULL, and show spaces at the ends.
            cells.push(match column.data_type().is_string() {
                _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => "NULL".to_owned(),
                true => format!("'{}'", value.escape_debug()),
                false if value == "-0.0" => "0.0".to_owned(),
                false => value,
            });
        }
    }
    let mut surplus: BTreeMap<Vec<String>, isize> = BTreeMap::new();
    for (row, is_actual) in cells.into_iter().zip(sides.as_boolean().values()) {
        *surplus.entry(row).or_default() += if is_actual { 1 } else { -1 };
    }
    let side = |sign: isize| {
        let rows = surplus.iter().filter(|(_, count)| count.signum() == sign);
        rows.flat_map(|(row, count)| std::iter::repeat_n(row, count.unsigned_abs()))
            .collect_vec()
    };
    let (missing, unexpected) = (side(-1), side(1));
    if missing.is_empty() && unexpected.is_empty() {
        return Ok(None);
    }
    let fields = both.schema_ref().fields().iter().skip(1);
    let header = fields.map(|field| field.name().clone()).collect_vec();
    let mut lines = vec![(' ', &header)];
    lines.extend(missing.iter().take(SHOWN).map(|row| ('-', *row)));
    lines.extend(unexpected.iter().take(SHOWN).map(|row| ('+', *row)));
    // Sort by the first column, so that a wrong row is next to the expected one.
    lines[1..].sort_by_key(|(_, row)| row.first().cloned());
    let width = |column: usize| {
        lines
            .iter()
            .map(|(_, row)| row[column].chars().count())
            .max()
    };
    let widths = (0..header.len())
        .filter_map(width)
        .map(|it| it.min(WIDEST))
        .collect_vec();
    let mut table = lines.iter().map(|(mark, row)| {
        let mut cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:width$}"));
        format!("  {mark} {}", cells.join(" | ").trim_end())
    });
    Ok(Some(format!(
        "the model's rows differ from the expected: {} missing (-), {} unexpected (+)\n{}",
        missing.len(),
        unexpected.len(),
        table.join("\n")
    )))
}
