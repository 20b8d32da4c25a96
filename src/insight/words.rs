//! Formats counts, sizes, durations and expressions for messages.

use std::time::Duration;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::Expr;

use crate::delta::show_value;
use crate::sql::FunctionId;

/// `1 row`, or `1,204 rows`.
pub(crate) fn counted(count: u64, thing: &str) -> String {
    let ending = match count {
        1 => "",
        _ if thing.ends_with("ch") => "es",
        _ => "s",
    };
    format!("{} {thing}{ending}", indicatif::HumanCount(count))
}

pub(crate) fn bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

pub(crate) fn percent(part: f64, whole: f64) -> String {
    match 100.0 * part / whole.max(f64::MIN_POSITIVE) {
        share if share > 0.0 && share < 0.01 => "under 0.01%".into(),
        share if share > 0.0 && share < 1.0 => format!("{share:.2}%"),
        share if share > 99.5 && share < 100.0 => "over 99.5%".into(),
        share => format!("{share:.0}%"),
    }
}

/// In its largest unit, such as `2.5 days`.
pub(crate) fn duration(time: Duration) -> String {
    let units = [
        (86_400.0, "day"),
        (3600.0, "hour"),
        (60.0, "minute"),
        (1.0, "second"),
    ];
    match units
        .into_iter()
        .find(|(size, _)| time.as_secs_f64() >= *size)
    {
        Some((size, unit)) => {
            let count = (time.as_secs_f64() / size * 10.0).round() / 10.0;
            format!("{count} {unit}{}", if count == 1.0 { "" } else { "s" })
        }
        None => format!("{} ms", time.as_millis()),
    }
}

pub(crate) fn value(value: &ScalarValue) -> String {
    match value.to_array() {
        Ok(values) if !value.is_null() => show_value(&values, 0),
        _ => "NULL".into(),
    }
}

/// An expression with unqualified column names, and literals as SQL writes them.
pub(crate) fn expression(expr: &Expr) -> String {
    let plain = expr.clone().transform_up(|part| {
        let name = match &part {
            Expr::Literal(literal, _) => value(literal),
            Expr::Column(column) => column.name.clone(),
            // The planner adds these wherever text is wanted.
            Expr::Cast(cast) if cast.field.data_type().is_string() => {
                return Ok(Transformed::yes(*cast.expr.clone()));
            }
            Expr::ScalarFunction(call)
                if *FunctionId::of(&part) == FunctionId::Cast(DataType::Utf8View) =>
            {
                return Ok(Transformed::yes(call.args[0].clone()));
            }
            _ => return Ok(Transformed::no(part)),
        };
        Ok(Transformed::yes(Expr::Column(Column::new_unqualified(
            name,
        ))))
    });
    plain.map_or_else(|_| expr.to_string(), |plain| plain.data.to_string())
}
