//! Each query in the `.sql` files must give the names, types and rows that DuckDB gave.
//! To add one, write it on a line of its own and run `record.py`.

use datafusion::arrow::datatypes::DataType;
use itertools::Itertools;

use super::Fixture;
use crate::sql::data_type;

#[tokio::test]
async fn names() {
    check(include_str!("names.sql")).await;
}

#[tokio::test]
async fn numbers() {
    check(include_str!("numbers.sql")).await;
}

#[tokio::test]
async fn time() {
    check(include_str!("time.sql")).await;
}

async fn check(file: &str) {
    let fixture = Fixture::new().await;
    let mut faults = Vec::new();
    for (sql, next) in file.lines().tuple_windows() {
        if sql.is_empty() || sql.starts_with("--") {
            continue;
        }
        let answer = next.strip_prefix("--> ").expect("a recorded answer");
        if let Err(fault) = compare(&fixture, sql, answer).await {
            faults.push(format!("{sql}\n  DuckDB: {answer}\n  ours:   {fault}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

async fn compare(fixture: &Fixture, sql: &str, answer: &str) -> Result<(), String> {
    let mut rows = match fixture.rows(sql).await {
        Err(_) if answer == "error" => return Ok(()),
        result => result.map_err(|error| error.to_string())?,
    };
    if !has_final_order(sql) {
        rows.sort();
    }
    let mut parts = answer.split(" | ");
    let header = parts.next().unwrap();
    if answer == "error" || parts.collect_vec() != rows {
        return Err(rows.join(" | "));
    }
    let frame = fixture.frame(sql).await.unwrap();
    for (column, field) in header.split("; ").zip_eq(frame.schema().fields()) {
        let (name, sql_type) = column.rsplit_once(": ").unwrap();
        let is_word = name
            .chars()
            .all(|c| c.is_alphanumeric() || "_ ".contains(c));
        if (is_word && name != field.name()) || !same_type(sql_type, field.data_type()) {
            return Err(format!("{}: {}", field.name(), field.data_type()));
        }
    }
    Ok(())
}

/// Whether an `order by` stands outside all brackets. `record.py` sorts the rows of other queries.
fn has_final_order(sql: &str) -> bool {
    sql.rsplit_once("order by")
        .is_some_and(|(_, keys)| keys.matches('(').count() == keys.matches(')').count())
}

/// Computed decimals may have another precision, and a sum of integers is a BIGINT.
fn same_type(sql_type: &str, ours: &DataType) -> bool {
    if sql_type == "\"NULL\"" {
        return true;
    }
    match (data_type(sql_type).unwrap(), ours) {
        (DataType::Decimal128(_, theirs), DataType::Decimal128(_, ours)) => theirs == *ours,
        (_, DataType::Int64) if sql_type == "HUGEINT" => true,
        (theirs, ours) => theirs.equals_datatype(ours),
    }
}
