//! A seed's models and steps, as plain data.

use std::fmt;

use accrete::strategy::RefreshMode;
use fastrand::Rng;
use itertools::Itertools;

use super::operators::Operators;
use super::query::Query;
use crate::faults::store::Fault;

pub const TABLES: [&str; 2] = ["a", "b"];
pub const FOLDER: &str = "memory://test/c";
pub const FILES: &str = "'memory://test/c/*.parquet'";
pub const MODELS: [&str; 3] = ["m0", "m1", "m2"];
pub const COLUMNS: &str = "k::int as k, g::text as g, v::int as v, t::timestamp as t, d::decimal(12, 2) as d, f::double as f";

/// The model of seed 0. It needs the rules that a few short sequences would seldom come to.
const RARE_RULES: &str =
    "select l.g, max(l.v) as v, min(l.t) as t, count(*) as n from $0 l full join $1 r using (k, v)
    where coalesce(l.k, r.v) >= (select count(*) % 3 from $1) group by l.g";

const UPDATES: &[&str] = &[
    "k = k + 1",
    "k = null",
    "g = 'y'",
    "v = 9 - v",
    "v = null",
    "v = v",
    "t = t + interval 1 day",
    "d = d + 0.01",
    "f = 1e16",
    "f = 0.25",
    "f = '-0.0'::double",
    "f = 0",
];

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    /// In tiny files, sorted by `k`.
    Append(&'static str, String),
    /// Replaces the rows that have the same `k`, by deletion vectors.
    Upsert(&'static str, String),
    Execute(String),
    /// A statement that changes a table's columns.
    Reshape(String),
    /// Writes the source file with this number, which may exist.
    Land(u32, String),
    Remove(u32),
    /// Moves the clock by so many hours.
    Wait(i64),
    Optimize(&'static str),
    /// Goes back so many versions.
    Restore(&'static str, u64),
    Vacuum(&'static str),
    /// Adds a row to a model's table behind its back.
    Tamper(&'static str),
    /// Runs the first so many models and checks them.
    Refresh(usize, RefreshMode),
    /// Runs the first model with a fault after so many requests.
    Fail(Fault, usize),
    Audit,
}

#[derive(Debug, Clone)]
pub struct Sequence {
    pub seed: u64,
    /// Each but the first reads the one before it.
    pub models: Vec<Query>,
    /// Whether they are plain tables, or have the strategy `auto`.
    pub are_tables: bool,
    pub mode: RefreshMode,
    /// With tiny files, every input is large enough to be pruned by the other side of its join.
    pub has_tiny_files: bool,
    /// Whether plans run on several partitions and in small batches.
    pub is_parallel: bool,
    /// The steps that create the inputs.
    pub start: Vec<Step>,
    pub steps: Vec<Step>,
}

impl Sequence {
    pub fn new(seed: u64, refreshes: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let keys = random.choice([3, 6, 6, 12, 40]).unwrap();
        let sizes = [(); 3].map(|()| random.choice([4, 12, 24, 40, 60]).unwrap());
        let (mut models, mut refreshes) = (models(random.fork(), keys, sizes), refreshes);
        if seed == 0 {
            let tables = TABLES.map(|table| scan(table, 1.0));
            (models, refreshes) = (vec![Query::new(RARE_RULES, tables.into(), 1.0)], 20);
        }
        let text = models.iter().map(Query::sql).join(" ");
        let is_read = |input: &&str| models.iter().any(|it| it.reads(input));
        let mut steps = Steps {
            inputs: ["a", "b", FILES].into_iter().filter(is_read).collect(),
            models: models.len(),
            mode: match random.u32(..6) {
                0 if seed > 0 => RefreshMode::Auto,
                _ => RefreshMode::Incremental,
            },
            only_inserts: random.u32(..10) == 0 && seed > 0,
            reads_clock: text.contains("now()") || text.contains("current_date"),
            files: 1,
            keys,
            random: random.fork(),
        };
        let start = (steps.inputs.clone().into_iter()).map(|input| match input {
            "a" => Step::Append(input, steps.rows(sizes[0])),
            "b" => Step::Append(input, steps.rows(sizes[1])),
            _ => Step::Land(0, steps.rows(sizes[2])),
        });
        Self {
            start: start.collect(),
            steps: steps.all(refreshes),
            are_tables: steps.mode == RefreshMode::Auto || random.bool(),
            mode: steps.mode,
            has_tiny_files: random.u32(..4) > 0,
            is_parallel: random.u32(..6) == 0,
            seed,
            models,
        }
    }
}

impl fmt::Display for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "seed {}: plain tables {}, mode {:?}, tiny files {}, parallel {}",
            self.seed, self.are_tables, self.mode, self.has_tiny_files, self.is_parallel
        )?;
        for (name, query) in MODELS.iter().zip(&self.models) {
            writeln!(f, "{name}: {}", query.sql())?;
        }
        for step in self.start.iter().chain(&self.steps) {
            writeln!(f, "  {}", format!("{step:?}").replace(COLUMNS, "..."))?;
        }
        Ok(())
    }
}

fn scan(name: &str, rows: f64) -> Query {
    Query::new(format!("select k, g, v, t, d, f from {name}"), vec![], rows)
}

fn models(mut random: Rng, keys: u32, sizes: [usize; 3]) -> Vec<Query> {
    let inputs = [("a", 0), ("a", 0), ("b", 1), ("b", 1), (FILES, 2)];
    let mut operators = Operators {
        // The steps add some rows.
        leaves: Vec::from(inputs.map(|(name, at)| scan(name, sizes[at] as f64 + 10.0))),
        keys: keys.into(),
        random: random.fork(),
    };
    let count = random.choice([1, 1, 1, 1, 1, 1, 2, 2, 3]).unwrap();
    let depth = random.choice([0, 1, 1, 1, 2, 2, 2, 3]).unwrap();
    let mut models = vec![operators.query(depth)];
    for name in &MODELS[..count - 1] {
        let upstream = scan(name, models.last().unwrap().rows);
        operators.leaves.push(upstream.clone());
        models.push(operators.above(upstream, 1));
    }
    if depth == 0 || random.u32(..5) < 2 {
        let last = models.pop().unwrap();
        models.push(operators.top(last));
    }
    models
}

struct Steps {
    random: Rng,
    inputs: Vec<&'static str>,
    models: usize,
    mode: RefreshMode,
    only_inserts: bool,
    reads_clock: bool,
    /// The number of the next source file.
    files: u32,
    keys: u32,
}

impl Steps {
    fn all(&mut self, refreshes: usize) -> Vec<Step> {
        let mut steps = vec![Step::Refresh(self.models, self.mode)];
        for _ in 0..refreshes {
            for _ in 0..self.random.choice([1, 1, 1, 1, 2, 2, 3]).unwrap() {
                steps.extend(self.change());
            }
            steps.extend(self.upset());
            if self.reads_clock && self.random.bool() {
                let hours = [1, 5, 13, 24, 50, -3, -24, -60];
                steps.push(Step::Wait(self.random.choice(hours).unwrap()));
            }
            steps.push(match self.random.u32(..60) {
                0 => Step::Refresh(self.models, RefreshMode::Full),
                1 => Step::Refresh(self.models, RefreshMode::Auto),
                2 => Step::Refresh(self.models, RefreshMode::Incremental),
                3..=7 => Step::Refresh(1, self.mode),
                _ => Step::Refresh(self.models, self.mode),
            });
            if self.random.u32(..25) == 0 {
                steps.push(Step::Refresh(self.models, self.mode));
            }
        }
        if self.random.u32(..4) == 0 {
            steps.extend([Step::Refresh(self.models, self.mode), Step::Audit]);
        }
        steps
    }

    /// A change to an input's rows.
    fn change(&mut self) -> Vec<Step> {
        let table = *self.random.choice(&self.inputs).unwrap();
        let kind = self.random.u32(..if self.only_inserts { 12 } else { 40 });
        let count = self.random.usize(1..5);
        if table == FILES {
            let old = self.random.u32(..self.files);
            return vec![match kind {
                34..=36 => Step::Land(old, self.rows(4 * count)),
                37.. if old > 0 => Step::Remove(old),
                _ => {
                    self.files += 1;
                    Step::Land(self.files - 1, self.rows(count))
                }
            }];
        }
        let some = match self.random.u32(..8) {
            0 => format!("k = {}", self.random.u32(..self.keys)),
            1 => format!("v = (select max(v) from {table})"),
            2 => format!("t = (select min(t) from {table})"),
            3 => "f > 1e12 or f < -1e12".into(),
            4 => "k is null or g is null".into(),
            _ => format!("v = {}", self.random.u32(..10)),
        };
        let execute = Step::Execute;
        vec![match kind {
            0..=7 => Step::Append(table, self.rows(count)),
            8..=10 => execute(format!("insert into {table} by name {}", self.rows(count))),
            11 | 12 => execute(format!(
                "insert into {table} (from {table} where {some} order by all limit 3)"
            )),
            13..=21 => execute(format!("delete from {table} where {some}")),
            22..=32 => {
                let update = self.random.choice(UPDATES).unwrap();
                execute(format!("update {table} set {update} where {some}"))
            }
            33..=37 => Step::Upsert(table, self.rows(count)),
            38 => Step::Append(table, self.rows(6 * count)),
            _ => {
                return vec![
                    execute(format!("delete from {table}")),
                    Step::Refresh(self.models, self.mode),
                    Step::Append(table, self.rows(8 * count)),
                ];
            }
        }]
    }

    /// Now and then, something other than a change to the rows.
    fn upset(&mut self) -> Option<Step> {
        let model = MODELS[self.random.usize(..self.models)];
        let table = Some(*self.random.choice(&self.inputs).unwrap()).filter(|it| *it != FILES);
        Some(match self.random.u32(..100) {
            0..=2 => Step::Optimize(table?),
            3..=5 => Step::Optimize(model),
            6..=8 => Step::Restore(table?, self.random.u64(1..5)),
            9..=11 => Step::Restore(model, self.random.u64(1..5)),
            12 => Step::Vacuum(table?),
            13..=15 => Step::Vacuum(model),
            16 => Step::Tamper(model),
            17 | 18 => {
                let columns = self.random.choice([
                    "k, g, v, t, d, f",
                    "f, d, t, v, g, k",
                    "k, g, v::bigint as v, t, d, f",
                    "k, g, v, t, d::decimal(15, 3) as d, f",
                    "k, g, v, t, d, f, v + 1 as more",
                ])?;
                let table = table?;
                Step::Reshape(format!(
                    "create or replace table {table} as select {columns} from {table}"
                ))
            }
            19..=23 => {
                let faults = [
                    Fault::Refused,
                    Fault::Unconfirmed,
                    Fault::Crash,
                    Fault::Full,
                ];
                let fault = self.random.choice(faults)?;
                let requests = if faults[..2].contains(&fault) { 50 } else { 6 };
                Step::Fail(fault, self.random.usize(..requests))
            }
            _ => return None,
        })
    }

    fn rows(&mut self, count: usize) -> String {
        let random = &mut self.random;
        let row = |_| {
            let odd = ["nan", "inf", "-inf", "-0.0", "0.0", "1e16", "1e16"];
            let values = [
                random.u32(..self.keys).to_string(),
                random.choice(["x", "y", "z"]).unwrap().into(),
                random.u32(..10).to_string(),
                format!("2024-01-0{} {}:00:00", random.u32(1..9), random.u32(10..13)),
                format!("{:.2}", f64::from(random.i32(-10..20)) * 0.83),
                match random.u32(..8) {
                    0 => random.choice(odd).unwrap().into(),
                    _ => (f64::from(random.i32(-3..9)) / 4.0).to_string(),
                },
            ];
            let literal = |value| match random.u32(..10) {
                0 => "null".into(),
                _ => format!("'{value}'"),
            };
            values.map(literal)
        };
        values((0..count).map(row))
    }
}

/// A query of `rows`, whose cells are text literals or `null`.
pub fn values(rows: impl Iterator<Item = [String; 6]>) -> String {
    let rows = rows.map(|row| format!("({})", row.join(","))).join(", ");
    format!("select {COLUMNS} from (values {rows}) r(k, g, v, t, d, f)")
}
