//! Runs the sqllogictest files of `tests/sql`, whose README describes them.

use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::{env, fs};

use datafusion::arrow::datatypes::DataType;
use futures::FutureExt;
use itertools::Itertools;

use super::{Fixture, cells};
use crate::sql::data_type;

pub(super) const SETUP: &str = "tests/sql/setup.slt";

#[tokio::test(flavor = "multi_thread")]
async fn files_give_duckdbs_answers() {
    let files: Vec<PathBuf> = match env::var("SLT") {
        Ok(chosen) => chosen.split(',').map(PathBuf::from).collect(),
        Err(_) => fs::read_dir("tests/sql")
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension().is_some_and(|ending| ending == "slt"))
            .sorted()
            .collect(),
    };
    assert!(!files.is_empty());
    let runs = files.into_iter().map(|path| {
        tokio::spawn(async move { run(&mut Fixture::new().await, &path).await }.boxed())
    });
    let mut faults = Vec::new();
    for run in runs.collect_vec() {
        faults.extend(run.await.unwrap());
    }
    let count = faults.len();
    assert!(count == 0, "{}\n{count} records differ", faults.join("\n"));
}

/// Runs a file, and describes each record that fails.
pub(super) async fn run(fixture: &mut Fixture, path: &Path) -> Vec<String> {
    let text = fs::read_to_string(path).unwrap();
    let mut faults = Vec::new();
    for record in records(&text) {
        let outcome = AssertUnwindSafe(record.check(fixture).boxed()).catch_unwind();
        if let Err(fault) = outcome.await.unwrap_or_else(|_| Err("panicked".into())) {
            let (path, line, sql) = (path.display(), record.line, &record.sql);
            faults.push(format!("{path}:{line}: {sql}\n  {fault}"));
        }
    }
    faults
}

struct Record<'a> {
    line: usize,
    names: Option<&'a str>,
    types: Option<&'a str>,
    header: &'a str,
    sql: String,
    rows: Vec<&'a str>,
}

fn records(text: &str) -> Vec<Record<'_>> {
    let lines = text.lines().enumerate().collect_vec();
    let blocks = lines.split(|(_, line)| line.is_empty());
    let is_note = |line: &str| line.starts_with('#') || line == "onlyif accrete";
    let records = blocks.filter_map(|block| {
        let (notes, body) = block.split_at(block.iter().position(|(_, line)| !is_note(line))?);
        let note = |name: &str| notes.iter().find_map(|&(_, line)| line.strip_prefix(name));
        let mut rest = body[1..].iter().map(|&(_, line)| line);
        let sql = rest.by_ref().take_while(|line| *line != "----").join("\n");
        Some(Record {
            line: body[0].0 + 1,
            names: note("# names: "),
            types: note("# types: "),
            header: body[0].1,
            sql,
            rows: rest.collect(),
        })
    });
    records.collect()
}

impl Record<'_> {
    async fn check(&self, fixture: &mut Fixture) -> Result<(), String> {
        if self.header == "statement ok" {
            let definition = self.sql.strip_prefix("create table ");
            let (name, query) = definition
                .and_then(|definition| definition.split_once(" as"))
                .ok_or("a statement must be `create table NAME as QUERY`")?;
            return fixture.create(name, query).await.map_err(brief);
        }
        if let Some(wanted) = self.header.strip_prefix("query error") {
            return match fixture.rows(&self.sql).await {
                Err(error) if error.to_string().contains(wanted.trim()) => Ok(()),
                Err(error) => Err(format!("wanted{wanted}, got {}", brief(error))),
                Ok(rows) => Err(format!("wanted an error, got {}", rows.join(" | "))),
            };
        }
        if !self.header.starts_with("query ") {
            return Err(format!("not recorded yet: {}", self.header));
        }
        let frame = fixture.frame(&self.sql).await.map_err(brief)?;
        let fields = frame.schema().fields().clone();
        if env::var_os("SLT_PLANS").is_some() {
            let plans = frame.clone().explain(false, false).map_err(brief)?;
            println!("{}\n{}", self.sql, plans.to_string().await.map_err(brief)?);
        }
        let rows = cells(frame).await.map_err(brief)?;
        let mut rows = rows.iter().map(|row| row.join("\t")).collect_vec();
        if self.header.ends_with(" rowsort") {
            rows.sort();
        }
        let ours = fields.iter().map(|field| field.data_type()).collect_vec();
        let mut pairs = self.rows.iter().zip(&rows);
        if rows.len() != self.rows.len() || !pairs.all(|(a, b)| same_row(a, b, &ours)) {
            let (theirs, ours) = (self.rows.join(" | "), rows.join(" | "));
            return Err(format!("DuckDB: {theirs}\n  ours:   {ours}"));
        }
        if let Some(theirs) = self.types
            && !theirs.split("; ").zip(&ours).all(|(a, b)| same_type(a, b))
        {
            let ours = ours.iter().join("; ");
            return Err(format!("DuckDB: {theirs}\n  ours:   {ours}"));
        }
        let ours = fields.iter().map(|field| field.name()).join("; ");
        match self.names {
            Some(theirs) if theirs != ours => Err(format!("DuckDB: {theirs}\n  ours:   {ours}")),
            _ => Ok(()),
        }
    }
}

fn brief(error: impl ToString) -> String {
    let message: String = error.to_string().chars().take(400).collect();
    format!("error: {message}")
}

fn same_row(theirs: &str, ours: &str, types: &[&DataType]) -> bool {
    let same_cell = |((a, b), data_type): ((&str, &str), &&DataType)| {
        let tolerance = match data_type {
            DataType::Float32 => 1e-6,
            DataType::Float64 => 1e-12,
            _ => return a == b,
        };
        match (a.parse::<f64>(), b.parse::<f64>()) {
            (Ok(x), Ok(y)) if x.is_finite() => (x - y).abs() <= tolerance * x.abs(),
            _ => a == b,
        }
    };
    let mut cells = theirs.split('\t').zip(ours.split('\t')).zip(types);
    theirs.split('\t').count() == types.len() && cells.all(same_cell)
}

fn same_type(theirs: &str, ours: &DataType) -> bool {
    match data_type(theirs) {
        _ if theirs.contains("\"NULL\"") => true,
        _ if theirs.starts_with("HUGEINT") && is_bigint(ours) => true,
        Ok(theirs) => alike(&theirs, ours),
        // A type that cannot be written here, such as a struct without names.
        Err(_) => ours.is_nested() || ours.is_string(),
    }
}

fn is_bigint(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) => is_bigint(item.data_type()),
        other => *other == DataType::Int64,
    }
}

/// Equal but for the precision of decimals, the layout of text, and what may be NULL.
fn alike(theirs: &DataType, ours: &DataType) -> bool {
    use DataType::{Decimal128, List, Map, Struct};
    match (theirs, ours) {
        (Decimal128(_, a), Decimal128(_, b)) => a == b,
        (List(a), List(b)) | (Map(a, _), Map(b, _)) => alike(a.data_type(), b.data_type()),
        (Struct(a), Struct(b)) => {
            let mut fields = a.iter().zip(b.iter());
            a.len() == b.len() && fields.all(|(a, b)| alike(a.data_type(), b.data_type()))
        }
        (a, b) => a == b || (a.is_string() && b.is_string()),
    }
}
