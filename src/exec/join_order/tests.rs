//! Seeded queries give the same rows with and without join ordering. The tables' statistics are
//! random, so the orders are too.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::stats::Precision::Inexact;
use datafusion::common::{Result, Statistics, not_impl_err};
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableType};
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use fastrand::Rng;
use futures::future::BoxFuture;
use itertools::Itertools;

use crate::sql::{self, Relation, Relations};

#[derive(Debug)]
struct Table(MemTable, Statistics);

#[async_trait::async_trait]
impl TableProvider for Table {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn statistics(&self) -> Option<Statistics> {
        Some(self.1.clone())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.scan(state, projection, filters, limit).await
    }
}

/// Any name is a table of `id`, `a`, `b` and `s`. The text `s` is a number unless `a` is 0.
struct Tables(u64);

impl Relations for Tables {
    fn resolve<'a>(&'a self, relation: &'a Relation) -> BoxFuture<'a, Result<LogicalPlan>> {
        let Relation::Name(name) = relation else {
            unreachable!()
        };
        let mut rng = Rng::with_seed(self.0 * 100 + name[0][1..].parse::<u64>().unwrap());
        let count = rng.i64(4..8);
        let mut keys = || -> Int64Array {
            let key = |_| Some(rng.i64(0..5)).filter(|it| *it < 4);
            (0..count).map(key).collect()
        };
        let (a, b) = (keys(), keys());
        let text = |key: Option<i64>| key.map(|it| ["x", "2", "3", "1"][it as usize]);
        let text: StringViewArray = a.iter().map(text).collect();
        let columns: [(_, ArrayRef, _); 4] = [
            ("id", Arc::new(Int64Array::from_iter_values(0..count)), true),
            ("a", Arc::new(a), true),
            ("b", Arc::new(b), true),
            ("s", Arc::new(text), true),
        ];
        let rows = RecordBatch::try_from_iter_with_nullable(columns).unwrap();
        let mut known = Statistics::new_unknown(&rows.schema());
        known.num_rows = Inexact(1 << rng.u32(0..24));
        for column in &mut known.column_statistics {
            column.distinct_count = Inexact(1 << rng.u32(0..14));
        }
        let table = MemTable::try_new(rows.schema(), vec![vec![rows]]).unwrap();
        let table = provider_as_source(Arc::new(Table(table, known)));
        Box::pin(async move { LogicalPlanBuilder::scan(name[0].as_str(), table, None)?.build() })
    }

    fn collect<'a>(&'a self, _: LogicalPlan) -> BoxFuture<'a, Result<RecordBatch>> {
        Box::pin(async { not_impl_err!("no query needs it") })
    }
}

struct Generator(Rng);

impl Generator {
    fn pick<'a>(&mut self, options: &[&'a str]) -> &'a str {
        options[self.0.usize(..options.len())]
    }

    fn column(&mut self, tables: &[usize]) -> String {
        let table = tables[self.0.usize(..tables.len())];
        format!("r{table}.{}", self.pick(&["id", "id", "a", "b"]))
    }

    fn condition(&mut self, left: &[usize], right: &[usize]) -> String {
        let [a, c] = [(); 2].map(|()| self.column(left));
        let [b, d] = [(); 2].map(|()| self.column(right));
        match self.0.u32(..14) {
            0 => format!("{a} <= {b}"),
            1 => format!("{a} = {b} and {c} = {d}"),
            2 => format!("{a} = {b} and {c} <> {d}"),
            3 => format!("{a} + {c} = {b}"),
            4 => format!("({a} = {b} or {c} = 1)"),
            5 => format!("{a} is not distinct from {b}"),
            6 => format!("coalesce({a}, 1) = {b}"),
            7 => format!("{a} = {b} and {c} + {d} > 1"),
            _ => format!("{a} = {b}"),
        }
    }

    /// A `FROM` and its `WHERE`, with the tables whose columns can be selected.
    fn joins(&mut self, count: usize, may_nest: bool) -> (String, Vec<usize>) {
        let (mut sql, mut seen) = (format!("from {} r0", self.table(may_nest)), vec![0]);
        for next in 1..count {
            let kinds = [
                "", "", "", "", "left", "left", "right", "full", "semi", "anti",
            ];
            let (kind, table) = (self.pick(&kinds), self.table(may_nest));
            let on = self.condition(&seen, &[next]);
            sql += &format!(" {kind} join {table} r{next} on {on}");
            seen.extend((!matches!(kind, "semi" | "anti")).then_some(next));
        }
        let (column, table) = (self.column(&seen), self.table(false));
        let filter = match self.0.u32(..8) {
            0 => self.condition(&seen, &seen),
            1 => format!("{column} is null"),
            2 => format!("({column} = 1 or exists (from {table} e where e.a = r0.id))"),
            3 => format!("{column} not in (select id from {table} where a = 1)"),
            4 => format!("{column} <= (select max(r0.a) {})", self.joins(2, false).0),
            _ => "true".into(),
        };
        (format!("{sql} where {filter}"), seen)
    }

    fn table(&mut self, may_nest: bool) -> String {
        let name = format!("t{}", self.0.u32(..6));
        match self.0.u32(..8) {
            0 | 1 if may_nest => {
                let (from, seen) = self.joins(2, false);
                let [a, b] = [(); 2].map(|()| self.column(&seen));
                let options = [
                    format!("coalesce({a}, 2)"),
                    format!("{a} + {b} - 1"),
                    "1::bigint".into(),
                    a,
                    b,
                ];
                let [a, b] = [(); 2].map(|()| &options[self.0.usize(..options.len())]);
                format!("(select r0.id, {a} as a, {b} as b, r0.s {from})")
            }
            2 => format!(
                "(select a as id, min(id) as a, max(b) as b, min(s) as s from {name} group by a)"
            ),
            _ => name,
        }
    }

    fn query(&mut self) -> String {
        let count = self.0.usize(2..7);
        let (from, seen) = self.joins(count, true);
        let [a, b, c] = [(); 3].map(|()| self.column(&seen));
        let calls = match self.0.u32(..5) {
            0 => format!("count({c}), sum({c}), avg({c})"),
            1 => format!("count(*), min({c}), avg({c}::double) filter ({c} > 1)"),
            2 => format!("sum(case when {a} > 1 then {c} end), count(*) filter ({b} = 1)"),
            3 => format!("avg(case {a} when 1 then {c} else 2 end), max(if({b} > 0, {c}, null))"),
            _ => "count(*)".into(),
        };
        match self.0.u32(..8) {
            0 => format!("select {calls} {from}"),
            1 => format!("select {a} as x, r0.s, {calls} {from} group by rollup (1, 2)"),
            2 => format!("select {a} + {b}, r0.s, {calls} {from} group by all"),
            3 => format!("select x, sum(y) from (select {a} + 1 as x, {b} as y {from}) group by x"),
            5 => {
                let (kind, other) = (self.pick(&["intersect", "except"]), self.joins(2, false).0);
                format!("select {a}, r0.s {from} {kind} select r0.a, r0.s {other}")
            }
            4 => format!("select distinct {a}, r0.s {from}"),
            _ => format!("select {a}, {b}, {c}, r0.s {from}"),
        }
    }
}

/// The sorted rows, and the physical plan.
async fn run(state: &SessionState, sql: &str, seed: u64) -> Result<(Vec<String>, String)> {
    let plan = sql::plan_query(state, sql, &Tables(seed)).await?;
    let plan = state.create_physical_plan(&plan).await?;
    let shown = displayable(plan.as_ref()).indent(false).to_string();
    let mut rows = Vec::new();
    for batch in collect(plan, state.task_ctx()).await? {
        for row in 0..batch.num_rows() {
            let cells = batch.columns().iter();
            rows.push(
                cells
                    .map(|it| array_value_to_string(it, row).unwrap())
                    .join("|"),
            );
        }
    }
    rows.sort();
    Ok((rows, shown))
}

/// Runs the query of each seed both ways, and gives the ordered plans of those that have rows.
async fn compare(seeds: u64, query: impl Fn(&mut Generator) -> String) -> Vec<String> {
    let plain = sql::session().build();
    let ordered = super::configure_session(sql::session()).build();
    let scale = std::env::var("ACCRETE_JOIN_SEEDS").map_or(1, |it| it.parse().unwrap());
    let mut plans = Vec::new();
    for seed in 0..seeds * scale {
        let sql = query(&mut Generator(Rng::with_seed(seed)));
        let expected = run(&plain, &sql, seed).await;
        let (expected, _) = expected.unwrap_or_else(|error| panic!("{seed}: {sql}\n{error}"));
        let found = run(&ordered, &sql, seed).await;
        let (rows, plan) = found.unwrap_or_else(|error| panic!("ordered {seed}: {sql}\n{error}"));
        assert_eq!(rows, expected, "{seed}: {sql}\n{plan}");
        plans.extend((!rows.is_empty()).then_some(plan));
    }
    plans
}

#[tokio::test]
async fn any_joins_keep_their_rows() {
    let plans = compare(60, Generator::query).await;
    for part in [
        "__accrete_partial",
        "RightSemi",
        "LeftAnti",
        "Full",
        "Mark",
        "__accrete_computed",
    ] {
        assert!(plans.iter().any(|plan| plan.contains(part)), "no {part}");
    }
}

#[tokio::test]
async fn a_condition_that_may_fail_stays_behind_the_join_that_guards_it() {
    let query = |generator: &mut Generator| {
        let guard = generator.pick(&[
            "join (from t1 where id > 0) g on g.id = r.a",
            "semi join (from t1 where id > 0) g on g.id = r.a",
            "join t1 g on g.id = r.b and g.id < r.a",
            "anti join (select 0 as id) g on g.id = r.a",
        ]);
        let kind = generator.pick(&["", "left", "semi", "anti"]);
        let on = generator.pick(&["r.s::bigint = o.id", "r.b = o.b and r.s::bigint >= o.id"]);
        format!(
            "select r.id, p.a from t0 r {guard} {kind} join t2 o on {on} join t3 p on p.id = r.b"
        )
    };
    assert!(compare(24, query).await.len() > 12);
}

#[tokio::test]
async fn a_column_that_may_fail_is_computed_behind_the_join_that_guards_it() {
    let query = |generator: &mut Generator| {
        let value = generator.pick(&["r.s::bigint", "9223372036854775807 - r.a + 1"]);
        let on = generator.pick(&["x.b", "x.n % 4"]);
        format!(
            "select x.n, o.a from (select r.b, {value} as n from t0 r join (from t1 where id > 0) g on g.id = r.a) x
            join t2 o on o.id = {on}"
        )
    };
    assert!(compare(24, query).await.len() > 12);
}

#[tokio::test]
async fn more_tables_than_a_search_or_a_set_can_hold_are_joined() {
    for count in [14, 70] {
        let query = |generator: &mut Generator| {
            let mut join = |at: usize| {
                let (kind, other) = (generator.pick(&["", "left"]), generator.0.usize(..at));
                format!("{kind} join t{} r{at} on r{at}.id = r{other}.id", at % 6)
            };
            format!(
                "select r0.a, r9.b from t0 r0 {}",
                (1..count).map(&mut join).join(" ")
            )
        };
        assert!(!compare(1, query).await.is_empty());
    }
}
