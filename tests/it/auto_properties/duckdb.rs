//! Records a model's rows and its inputs for `tests/queries_on_duckdb.py`, since our rebuild shares our bugs.

use accrete::Engine;
use accrete::chrono::NaiveDateTime;
use accrete::datafusion::arrow::datatypes::DataType;
use itertools::Itertools;
use serde_json::{Value, json};

use super::answer::{Floats, rows};
use super::query::Query;
use super::sequence::{COLUMNS, FILES, MODELS, TABLES, values};

pub async fn record(
    engine: &Engine,
    seed: u64,
    table: &str,
    query: &Query,
    now: NaiveDateTime,
) -> Result<Value, String> {
    let (exactly, mut tables) = (Floats::of(""), vec!["set TimeZone = 'UTC'".to_owned()]);
    let names = TABLES.into_iter().chain(MODELS).chain([FILES]);
    for name in names.filter(|it| query.reads(it)) {
        let lines = rows(engine, &format!("select {COLUMNS} from {name}"), exactly).await?;
        let cells = |line: &str| {
            let cells = line.split('|').map(|it| format!("nullif('{it}', 'NULL')"));
            cells.collect_array().unwrap()
        };
        // One more row, which is left out again, since `values` cannot be empty.
        let lines = lines.iter().map(String::as_str);
        let all = values(lines.chain(["0|none|0|NULL|0|0"]).map(cells));
        let name = name.replace(FILES, "c");
        tables.push(format!(
            "create table {name} as {all} where g is distinct from 'none'"
        ));
    }
    let stored = engine.query(&format!("from {table}")).await;
    let stored = stored.map_err(|it| it.to_string())?;
    let as_text = stored.schema().fields().iter().map(|field| {
        let name = field.name();
        match field.data_type() {
            DataType::Float64 | DataType::Decimal128(..) => format!(
                "if(isnan({name}::double), 'nan', (round({name}::double + 1.37e-9, 6) + 0)::text)"
            ),
            _ => format!("{name}::text"),
        }
    });
    let as_text = as_text.enumerate().map(|(at, it)| format!("{it} as c{at}"));
    let as_text = as_text.collect_vec().join(", ");
    let sql = (query.sql().replace(FILES, "c"))
        .replace("now()", &format!("timestamptz '{now}'"))
        .replace("current_date", &format!("date '{}'", now.date()));
    Ok(json!({
        "seed": seed,
        "tables": tables,
        "sql": format!("select {as_text} from ({sql})"),
        "ordered": false,
        "rows": rows(engine, &format!("select {as_text} from {table}"), exactly).await?,
    }))
}
