//! Takes a sequence's steps in a lake in memory, and checks the rows and the path of each run.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use accrete::chrono::{NaiveDateTime, TimeDelta};
use accrete::object_store::memory::InMemory;
use accrete::object_store::{ObjectStore, ObjectStoreExt};
use accrete::strategy::{Append, Auto, DeleteInsert, OnSchemaChange, RebuildReason, RefreshMode};
use accrete::{
    Action, AsOf, AuditOptions, AuditStatus, Engine, Error, Model, Outcome, RunOptions, Stores,
    VacuumOptions,
};
use parking_lot::Mutex;
use serde_json::Value;

use super::answer::{self, Floats};
use super::duckdb;
use super::operators::REST;
use super::query::TIES;
use super::sequence::{FOLDER, MODELS, Sequence, Step};
use super::tally::count;
use crate::faults::store::{Fault, Faulty};
use crate::lake::TINY;

/// Words of the operators that may have no exact delta. Any other query is never rebuilt as unbounded.
const WITHOUT_DELTA: &[&str] = &[
    "recursive",
    "limit",
    "offset",
    "avg(",
    "sum(l.f)",
    "stddev",
    "var_pop",
    "quantile",
    "median",
    "except all",
    "intersect all",
    "select k, g from",
    "l.t > now()",
];
/// Words of the operators that pick among rows by an order in which they may tie.
const MAY_TIE: &[&str] = &[
    TIES,
    "order by v) <= 2",
    "order by l.",
    "distinct on",
    "lateral",
];

/// What has happened that may force a rebuild.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Upset {
    Columns,
    /// An input's old rows are gone.
    History,
    /// A model's table or its state is not as its last run left it.
    Table,
}

#[derive(Debug)]
pub struct Failure {
    /// How many of the steps were taken, with the one that failed.
    pub steps: usize,
    /// Its kind, a colon and the details.
    pub message: String,
}

/// With `log`, it adds records for DuckDB to that.
pub async fn play(sequence: &Sequence, log: Option<&mut Vec<Value>>) -> Result<(), Failure> {
    let store = Arc::new(InMemory::new());
    let clock = Arc::new(Mutex::new("2024-01-05T11:00:00".parse().unwrap()));
    let mut player = Player {
        engine: engine(sequence, store.clone(), &clock),
        sequence,
        store,
        clock,
        log,
        upsets: HashSet::new(),
        all_upsets: HashSet::new(),
        oldest: HashMap::new(),
        built: 0,
        current: 0,
        one_answer: [false; 3],
    };
    for (at, step) in sequence.start.iter().chain(&sequence.steps).enumerate() {
        let steps = (at + 1).saturating_sub(sequence.start.len());
        let taken = Box::pin(player.take(step)).await;
        taken.map_err(|message| Failure { steps, message })?;
    }
    Ok(())
}

type Clock = Arc<Mutex<NaiveDateTime>>;

fn engine(sequence: &Sequence, store: Arc<dyn ObjectStore>, clock: &Clock) -> Engine {
    let (stores, clock) = (Stores::default(), clock.clone());
    let engine = Engine::open_with(
        "memory://test/lake",
        stores.with_store("memory://test", store),
    );
    let (partitions, batch) = match sequence.is_parallel {
        true => ("3", "5"),
        false => ("1", "8192"),
    };
    engine
        .and_then(|it| it.with_setting("datafusion.execution.target_partitions", partitions))
        .and_then(|it| it.with_setting("datafusion.execution.batch_size", batch))
        .unwrap()
        .with_clock(move || clock.lock().and_utc())
}

fn input(table: &str, rows: &str) -> Model {
    let model = Model::sql(table, rows).file_sizes(TINY).cluster_by(["k"]);
    model.on_schema_change(OnSchemaChange::AppendNewColumns)
}

fn failed(error: Error) -> String {
    format!("a step failed: {error}")
}

struct Player<'a> {
    sequence: &'a Sequence,
    store: Arc<InMemory>,
    engine: Engine,
    clock: Clock,
    log: Option<&'a mut Vec<Value>>,
    /// Since all models last ran.
    upsets: HashSet<Upset>,
    all_upsets: HashSet<Upset>,
    /// The first version of each table that a vacuum has left.
    oldest: HashMap<&'static str, u64>,
    /// How many models have a table.
    built: usize,
    /// How many models have run since anything else happened.
    current: usize,
    /// For each model, whether its query had just one answer when it last ran.
    one_answer: [bool; 3],
}

impl Player<'_> {
    fn model(&self, at: usize, mode: RefreshMode) -> Model {
        let sequence = self.sequence;
        let mut model = Model::sql(MODELS[at], sequence.models[at].sql()).refresh_mode(mode);
        if sequence.has_tiny_files {
            model = model.file_sizes(TINY);
        }
        match sequence.are_tables {
            true => model,
            false => model.incremental(Auto),
        }
    }

    fn upset(&mut self, upset: Upset) {
        self.upsets.insert(upset);
        self.all_upsets.insert(upset);
    }

    async fn latest(&self, table: &str) -> Result<u64, String> {
        Ok(self.engine.history(table, 1).await.map_err(failed)?[0].number)
    }

    async fn take(&mut self, step: &Step) -> Result<(), String> {
        let (engine, current) = (self.engine.clone(), std::mem::take(&mut self.current));
        let execute = async |sql: &str| engine.execute(sql).await.map(drop).map_err(failed);
        let run = async |model: Model| engine.run(&model).await.map(drop).map_err(failed);
        let file = |number| format!("c/{number}.parquet").into();
        match *step {
            // A sequence that is being cut down may have lost the model or its first run.
            Step::Optimize(it) | Step::Restore(it, _) | Step::Vacuum(it) | Step::Tamper(it)
                if MODELS[self.built..].contains(&it) => {}
            Step::Append(table, ref rows) => run(input(table, rows).incremental(Append)).await?,
            Step::Upsert(table, ref rows) => {
                let rows = format!("from ({rows}) where k is not null");
                run(input(table, &rows).incremental(DeleteInsert::new("k"))).await?;
            }
            Step::Execute(ref sql) => execute(sql).await?,
            Step::Reshape(ref sql) => {
                self.upset(Upset::Columns);
                execute(sql).await?;
            }
            Step::Land(number, ref rows) => {
                if self.store.head(&file(number)).await.is_ok() {
                    self.upset(Upset::History);
                }
                execute(&format!("copy ({rows}) to '{FOLDER}/{number}.parquet'")).await?;
            }
            Step::Remove(number) => {
                self.upset(Upset::History);
                self.store.delete(&file(number)).await.unwrap();
            }
            Step::Wait(hours) => *self.clock.lock() += TimeDelta::hours(hours),
            Step::Optimize(table) => {
                let model = match MODELS.iter().position(|it| *it == table) {
                    Some(at) => self.model(at, self.sequence.mode),
                    None => input(table, "").incremental(Append),
                };
                let optimized = engine.optimize(&model, &Arc::default()).await;
                optimized.map_err(failed)?;
            }
            Step::Restore(table, back) => {
                let version = self.latest(table).await?.saturating_sub(back);
                let version = version.max(self.oldest.get(table).copied().unwrap_or(0));
                let restored = engine.restore(table, AsOf::Version(version)).await;
                restored.map_err(failed)?;
                // A model lives through it all again, and an input may get back its old columns.
                let again = |it: &&Upset| MODELS.contains(&table) || **it == Upset::Columns;
                self.upsets.extend(self.all_upsets.iter().filter(again));
            }
            Step::Vacuum(table) => {
                let everything = VacuumOptions {
                    retain: Some(Duration::ZERO),
                    dry_run: false,
                };
                engine.vacuum(table, everything).await.map_err(failed)?;
                self.oldest.insert(table, self.latest(table).await?);
                if table != MODELS[self.sequence.models.len() - 1] {
                    self.upset(Upset::History);
                }
            }
            Step::Tamper(table) => {
                self.upset(Upset::Table);
                execute(&format!("insert into {table} (from {table} limit 1)")).await?;
            }
            Step::Refresh(models, mode) => self.refresh(models, mode, current).await?,
            Step::Fail(fault, requests) => self.fail(fault, requests).await?,
            Step::Audit => self.audit(current).await?,
        }
        Ok(())
    }

    async fn run(&self, engine: &Engine, at: usize, mode: RefreshMode) -> Result<Outcome, Error> {
        let options = RunOptions {
            allow_deletes: true,
            ..RunOptions::default()
        };
        engine.run_with(&self.model(at, mode), options).await
    }

    async fn refresh(
        &mut self,
        models: usize,
        mode: RefreshMode,
        current: usize,
    ) -> Result<(), String> {
        let all = self.sequence.models.len();
        for (at, name) in MODELS.iter().enumerate().take(models.min(all)) {
            let outcome = self.run(&self.engine, at, mode).await;
            let outcome = outcome.map_err(|it| format!("a run failed: {name}: {it}"))?;
            self.check_rows(at).await?;
            if at < self.built && mode != RefreshMode::Full {
                self.check_path(at, &outcome, mode, at < current)?;
            }
            self.built = self.built.max(at + 1);
        }
        if models >= all {
            self.upsets.clear();
        }
        match mode {
            RefreshMode::Full => self.upset(Upset::Table),
            _ => self.current = models.min(all),
        }
        Ok(())
    }

    async fn check_rows(&mut self, at: usize) -> Result<(), String> {
        let (table, query) = (MODELS[at], &self.sequence.models[at]);
        self.one_answer[at] = answer::check(&self.engine, table, query).await?;
        let is_one_file = !self.sequence.has_tiny_files && !self.sequence.is_parallel;
        if self.one_answer[at] && is_one_file && query.sql().ends_with(REST) {
            answer::check_order(&self.engine, table, &query.sql()).await?;
        }
        if let Some(log) = self.log.as_mut().filter(|_| self.one_answer[at]) {
            let (seed, now) = (self.sequence.seed, *self.clock.lock());
            log.push(duckdb::record(&self.engine, seed, table, query, now).await?);
        }
        Ok(())
    }

    /// A run may rebuild only for a cause that the steps have given it.
    fn check_path(
        &self,
        at: usize,
        outcome: &Outcome,
        mode: RefreshMode,
        is_current: bool,
    ) -> Result<(), String> {
        use RebuildReason::*;
        let after = |upset| self.upsets.contains(&upset);
        let sql = self.sequence.models[at].sql();
        let has_any = |words: &[&str]| words.iter().any(|it| sql.contains(it));
        let (path, is_allowed) = match &outcome.action {
            Action::Unchanged => ("unchanged", outcome.figures.bytes_written == 0),
            _ if is_current => ("ran with nothing new", false),
            Action::Incremented { .. } => ("incremented", true),
            Action::Rebuilt { reason } => match reason {
                LogicChanged => ("rebuilt for its columns", after(Upset::Columns)),
                UnknownChanges { .. } => (
                    "rebuilt for lost history",
                    after(Upset::History) || after(Upset::Columns),
                ),
                TableChanged | StrategyChanged | StateLost => {
                    ("rebuilt for its table", after(Upset::Table))
                }
                LargeChange | ManyRowsAffected | SlowRefresh => {
                    ("rebuilt by cost", mode == RefreshMode::Auto)
                }
                Unbounded { .. } => (
                    "rebuilt as unbounded",
                    mode == RefreshMode::Auto || has_any(WITHOUT_DELTA),
                ),
                Ties => ("rebuilt for ties", has_any(MAY_TIE)),
                _ => ("rebuilt", false),
            },
            _ => ("built", after(Upset::Table)),
        };
        count(path);
        match is_allowed {
            true => Ok(()),
            false => Err(format!(
                "wrong path, {path}: {} gave {:?} after {:?}",
                MODELS[at], outcome.action, self.upsets
            )),
        }
    }

    /// The run commits whole or not at all.
    async fn fail(&mut self, fault: Fault, requests: usize) -> Result<(), String> {
        if self.built == 0 {
            return Ok(());
        }
        let stored = async || answer::rows(&self.engine, "from m0", Floats::of("")).await;
        let before = stored().await?;
        let faulty = Arc::new(Faulty::new(self.store.clone(), fault, requests));
        let engine = engine(self.sequence, faulty, &self.clock);
        if let Err(error) = self.run(&engine, 0, self.sequence.mode).await {
            count("failed at a fault");
            if !error.to_string().contains("an injected fault") {
                return Err(format!("a fault was misreported: {error}"));
            }
            if stored().await? == before {
                return Ok(());
            }
        }
        self.check_rows(0).await
    }

    async fn audit(&self, models: usize) -> Result<(), String> {
        for at in (0..models).filter(|at| self.one_answer[*at]) {
            let model = self.model(at, self.sequence.mode);
            let audit = self.engine.audit(&model, &AuditOptions::default()).await;
            let audit = audit.map_err(failed)?;
            if audit.status != AuditStatus::Equal {
                return Err(format!("the audit differs: {audit:?}"));
            }
        }
        Ok(())
    }
}
