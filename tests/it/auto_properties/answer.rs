//! Decides whether a table's rows are those that a rebuild could give.

use accrete::Engine;
use accrete::datafusion::arrow::array::{Array, AsArray};
use accrete::datafusion::arrow::datatypes::Float64Type;
use accrete::datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use itertools::Itertools;

use super::query::Query;

/// Words of the operators to which 0.0 and -0.0 are one value, so that they may give either.
const BLIND_TO_SIGN: &[&str] = &[
    "(l.f)",
    "group by",
    "distinct",
    "order by",
    "union (",
    "except",
    "intersect",
];

/// How exactly floats must agree.
#[derive(Clone, Copy)]
pub struct Floats {
    sign_of_zero: bool,
    last_digits: bool,
}

impl Floats {
    pub fn of(sql: &str) -> Self {
        Self {
            sign_of_zero: !BLIND_TO_SIGN.iter().any(|it| sql.contains(it)),
            last_digits: !sql.contains("stddev") && !sql.contains("var_pop"),
        }
    }

    fn text(self, value: f64) -> String {
        let value = value + if self.sign_of_zero { -0.0 } else { 0.0 };
        match self.last_digits {
            true => value.to_string(),
            // The nudge keeps a short fraction from lying just where it rounds up or down.
            false => format!("{:.7}", value + 1.37e-10),
        }
    }
}

/// The rows of `sql` as sorted lines.
pub async fn rows(engine: &Engine, sql: &str, floats: Floats) -> Result<Vec<String>, String> {
    let mut lines = rows_in_order(engine, sql, floats).await?;
    lines.sort();
    Ok(lines)
}

async fn rows_in_order(engine: &Engine, sql: &str, floats: Floats) -> Result<Vec<String>, String> {
    let failed = |error: &dyn std::error::Error| format!("a plain query failed: {error}\n{sql}");
    let frame = engine.query(sql).await.map_err(|it| failed(&it))?;
    let (options, mut lines) = (FormatOptions::new().with_null("NULL"), Vec::new());
    for batch in frame.collect().await.map_err(|it| failed(&it))? {
        let mut rows = vec![String::new(); batch.num_rows()];
        for (at, column) in batch.columns().iter().enumerate() {
            let cells = ArrayFormatter::try_new(column, &options).unwrap();
            for (row, line) in rows.iter_mut().enumerate() {
                *line += if at == 0 { "" } else { "|" };
                *line += &match column.as_primitive_opt::<Float64Type>() {
                    Some(it) if it.is_valid(row) => floats.text(it.value(row)),
                    _ => cells.value(row).to_string(),
                };
            }
        }
        lines.append(&mut rows);
    }
    Ok(lines)
}

/// Whether the query has just one answer now. An error says how `table` differs from every answer.
pub async fn check(engine: &Engine, table: &str, query: &Query) -> Result<bool, String> {
    let (sql, columns) = (query.sql(), query.agreed.unwrap_or("*"));
    let floats = Floats::of(&sql);
    for ties in query.open_ties() {
        if !rows(engine, &ties, floats).await?.is_empty() {
            return Ok(false);
        }
    }
    let stored = rows(engine, &format!("select {columns} from {table}"), floats).await?;
    let rebuilt = rows(engine, &format!("select {columns} from ({sql})"), floats).await?;
    let (mut extra, missing) = (without(&stored, &rebuilt), without(&rebuilt, &stored));
    if query.agreed.is_some() {
        let picked = rows(engine, &format!("from {table}"), floats).await?;
        let offered = rows(engine, &query.input().sql(), floats).await?;
        extra.extend(without(&picked, &offered));
    }
    match extra.is_empty() && missing.is_empty() {
        true => Ok(query.agreed.is_none()),
        false => Err(format!(
            "wrong rows: {table} should not have {extra:?}, and lacks {missing:?}"
        )),
    }
}

/// A table that is read in one partition comes in the order of its query, which leaves no ties.
pub async fn check_order(engine: &Engine, table: &str, sql: &str) -> Result<(), String> {
    let stored = rows_in_order(engine, &format!("from {table}"), Floats::of(sql)).await?;
    match stored == rows_in_order(engine, sql, Floats::of(sql)).await? {
        true => Ok(()),
        false => Err(format!("wrong order: {table} has {stored:?}")),
    }
}

/// The difference of two multisets.
fn without(rows: &[String], others: &[String]) -> Vec<String> {
    let pairs = rows.iter().merge_join_by(others, Ord::cmp);
    pairs.filter_map(|it| it.just_left().cloned()).collect()
}
