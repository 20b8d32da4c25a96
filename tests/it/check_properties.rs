//! Data tests that follow random changes give the verdicts and counts of their plain queries.

use std::collections::BTreeMap;
use std::time::Duration;

use accrete::strategy::RefreshMode;
use accrete::{AsOf, Engine, Invocation, NodeResult, Project, ProjectOptions, VacuumOptions};
use fastrand::Rng;

use crate::lake::{block_on, lines, seeded};
use crate::support::TestProject;

const STEPS: usize = 8;
/// Each round takes one of so many shares of the tests.
const SHARES: usize = 4;

const SOURCES: &str = "
sources:
  - name: raw
    schema: main
    tables:
      - {name: child}
      - {name: parent}
      - {name: files, config: {external_location: 'files/*.parquet'}}
";

/// A test's subject and its entry under `data_tests`, or with no subject its SQL. Then its `fail_calc` and `limit`.
type Test = (&'static str, &'static str, &'static str, Option<u64>);

const COUNT: &str = "count(*)";

#[rustfmt::skip]
const TESTS: &[Test] = &[
    ("plain", "unique: {column_name: id", COUNT, None),
    ("plain", "unique: {column_name: code", "coalesce(sum(n_records), 0)", None),
    ("plain", "unique: {column_name: \"id || '-' || kind\"", COUNT, Some(1)),
    ("plain", "unique: {column_name: id, where: \"kind = 'a'\"", COUNT, None),
    ("plain", "not_null: {column_name: kind", COUNT, None),
    ("plain", "not_null: {column_name: amount, store_failures: true", COUNT, Some(2)),
    ("plain", "accepted_values: {column_name: kind, values: [a, b]", COUNT, None),
    ("plain", "accepted_values: {column_name: kind, values: [a]", "coalesce(sum(n_records), 0)", None),
    ("plain", "relationships: {column_name: parent_id, to: \"source('raw', 'parent')\", field: id", COUNT, None),
    ("plain", "relationships: {column_name: parent_id, to: \"ref('plain')\", field: id", COUNT, None),
    ("plain", "relationships: {column_name: id, to: \"ref('landed')\", field: id", COUNT, None),
    ("joined", "unique: {column_name: id", COUNT, None),
    ("joined", "not_null: {column_name: name", COUNT, None),
    ("both", "unique: {column_name: id", COUNT, None),
    ("landed", "unique: {column_name: id", COUNT, None),
    ("landed", "accepted_values: {column_name: kind, values: [a, b]", COUNT, None),
    ("copied", "unique: {column_name: id", COUNT, None),
    ("copied", "relationships: {column_name: parent_id, to: \"source('raw', 'parent')\", field: id", COUNT, None),
    ("copied", "accepted_values: {column_name: kind, values: [a, b]", COUNT, None),
    ("copied", "not_null: {column_name: amount", COUNT, None),
    ("", "select id, kind from child group by all having count(*) > 1", COUNT, None),
    ("", "select amount::double from child where id % 4 = 0 group by 1 having count(*) > 1", COUNT, None),
    ("", "from child where not (amount >= 0)", "coalesce(min(amount), 0)", None),
    ("", "from child where amount > 5 order by amount desc, id", "coalesce(sum(amount), 0)", Some(3)),
    ("", "from child c where not exists (from parent p where p.id = c.parent_id)", COUNT, None),
    ("", "from child c where not exists (from parent p where p.id = c.parent_id and p.id < c.id)", COUNT, None),
    ("", "from child where parent_id not in (select id from parent)", COUNT, None),
    ("", "select parent_id from child except select id from parent", COUNT, None),
    ("", "select (select sum(amount) from child where kind = 'x') as x, (select count(name) from parent) as n", "max(coalesce(x + 1000, 0) + n)", None),
    ("", "select kind, sum(amount) filter (id % 2 = 0) as s from child group by 1 having s is null or s > 60", COUNT, None),
    ("", "select parent_id from child group by 1 having count(distinct kind) > 1 and max(amount) > 6", COUNT, None),
    ("", "from child qualify row_number() over (partition by code order by id) > 1", COUNT, None),
];

/// Every test warns, so that none keeps another from running.
fn project_with(tests: &[(usize, &Test)]) -> TestProject {
    let project = TestProject::new(&[
        ("models/sources.yml", SOURCES),
        ("models/plain.sql", "from {{ source('raw', 'child') }}"),
        ("models/landed.sql", "from {{ source('raw', 'files') }}"),
        (
            "models/joined.sql",
            "select c.id, p.name from child c join parent p on p.id = c.parent_id",
        ),
        (
            "models/both.sql",
            "select id from child union all select -1 - id from parent",
        ),
        // Its tests see staged rows, which the last of them sometimes keeps from committing.
        (
            "models/copied.sql",
            "{{ config(materialized='incremental', incremental_strategy='delete+insert', unique_key='code', publish='after_tests',
                post_hook='delete from {{ this }} where code not in (select code from child)') }}
             from child",
        ),
        (
            "tests/blocks.sql",
            "from {{ ref('copied') }} where amount < 0",
        ),
    ]);
    let mut entries: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for &(at, &(subject, text, fail_calc, limit)) in tests {
        if subject.is_empty() {
            let limit = limit.map(|it| format!(", limit={it}")).unwrap_or_default();
            let config = format!("config(severity='warn', fail_calc='{fail_calc}'{limit})");
            project.write(
                &format!("tests/t{at}.sql"),
                format!("{{{{ {config} }}}} {text}"),
            );
        } else {
            let limit = limit.map(|it| format!(", limit: {it}")).unwrap_or_default();
            entries.entry(subject).or_default().push(format!(
                "{{{text}, name: t{at}, severity: warn, fail_calc: '{fail_calc}'{limit}}}}}"
            ));
        }
    }
    let models = (entries.iter())
        .map(|(name, tests)| format!("  - {{name: {name}, data_tests: [{}]}}\n", tests.join(", ")));
    project.write(
        "models/tests.yml",
        format!("models:\n{}", String::from_iter(models)),
    );
    project
}

struct Data<'a> {
    files: &'a TestProject,
    engine: &'a Engine,
    random: Rng,
    next_id: usize,
}

impl Data<'_> {
    async fn execute(&self, sql: &str) {
        self.engine.execute(sql).await.unwrap();
    }

    fn sound_rows(&mut self, count: usize) -> String {
        self.next_id += count;
        format!(
            "select range::int as id, md5(range::text) as code, (range % 6)::int as parent_id,
                ['a', 'b'][1 + range % 2] as kind, (range * 0.25)::decimal(8, 2) as amount from range({}, {})",
            self.next_id - count,
            self.next_id
        )
    }

    async fn land(&self, name: usize, rows: &str) {
        self.execute(&format!("copy ({rows}) to 'files/{name}.parquet'"))
            .await;
    }

    async fn start(&mut self) {
        let rows = self.sound_rows(30);
        self.execute(&format!("create table child as {rows}")).await;
        self.execute("create table parent as select range::int as id, 'p' as name from range(9)")
            .await;
        self.land(0, &rows).await;
    }

    async fn change(&mut self) {
        let (id, parent) = (self.random.usize(..self.next_id), self.random.usize(..9));
        let file = 1 + self.random.usize(..3);
        let fault = [
            "kind = 'x'",
            "kind = null",
            "kind = 'y', amount = null",
            "amount = -1",
            "parent_id = 77",
            "parent_id = null",
            "id = id + 2",
        ];
        let fault = fault[self.random.usize(..fault.len())];
        let sql = match self.random.usize(..17) {
            0..=2 => {
                let rows = self.sound_rows(3);
                self.land(self.next_id, &rows).await;
                format!("insert into child {rows}")
            }
            3 | 4 => format!("update child set {fault} where id in ({id}, {id} + 7)"),
            5 => format!("insert into child from child where id = {id}"),
            6 => format!("update child set amount = amount + 1 where id % 9 = {parent}"),
            7 => format!("delete from child where id between {id} and {id} + 2"),
            8 => format!("delete from parent where id = {parent}"),
            9 => format!("insert into parent values ({parent}, nullif('{file}', '1')), (null, 'n')"),
            10 => format!("update parent set name = 'q' where id >= {parent}"),
            11 | 12 => "delete from child where not coalesce(kind in ('a', 'b') and amount >= 0 and parent_id < 6, false)
                    or id in (select id from child group by 1 having count(*) > 1);
                delete from parent where id is null or name is null or id in (select id from parent group by 1 having count(*) > 1);
                insert into parent select range, 'p' from range(6) where range not in (select id from parent)".into(),
            13 => {
                let rows = format!("from child where id = {id}");
                return self.land(file, &rows).await;
            }
            14 => {
                for file in 1..4 {
                    _ = std::fs::remove_file(self.files.root().join(format!("files/{file}.parquet")));
                }
                return;
            }
            15 => {
                let latest = self.engine.history("child", 1).await.unwrap()[0].number;
                let earlier = AsOf::Version(latest.saturating_sub(file as u64));
                // It may have been vacuumed.
                return drop(self.engine.restore("child", earlier).await);
            }
            _ => {
                self.execute("create or replace table child as from child").await;
                let options = VacuumOptions {
                    retain: (file == 1).then_some(Duration::ZERO),
                    dry_run: false,
                };
                return drop(self.engine.vacuum("child", options).await.unwrap());
            }
        };
        self.execute(&sql).await;
    }
}

async fn assert_plain(engine: &Engine, result: &NodeResult, test: &Test, place: &str) {
    let (_, text, fail_calc, limit) = *test;
    let limit = limit.map(|it| format!("limit {it}")).unwrap_or_default();
    let rows = format!("from ({}) {limit}", result.compiled_sql.as_ref().unwrap());
    let query = format!("select round({fail_calc})::bigint from ({rows})");
    let expected = lines(engine.query(&query).await.unwrap()).await;
    let found = result.failures.map(|it| it.to_string());
    assert_eq!(
        Vec::from_iter(found),
        expected,
        "{place}: {text}: {result:?}"
    );
    if let Some(table) = &result.relation {
        let query = format!("select count(*) from {}", table.quoted());
        assert_eq!(lines(engine.query(&query).await.unwrap()).await, expected);
    }
}

#[test]
fn verdicts_equal_those_of_the_plain_queries() {
    let mut methods: BTreeMap<String, usize> = BTreeMap::new();
    for round in 0..seeded(SHARES as u32).cases as usize {
        let tests = TESTS.iter().enumerate();
        let tests = Vec::from_iter(tests.filter(|(at, _)| at % SHARES == round % SHARES));
        let files = project_with(&tests);
        let project = Project::load(&ProjectOptions::new(files.root())).unwrap();
        let invocation = Invocation {
            refresh_mode: Some(RefreshMode::Incremental),
            ..Invocation::default()
        };
        let mut data = Data {
            files: &files,
            engine: project.engine(),
            random: Rng::with_seed(round as u64),
            next_id: 0,
        };
        block_on(async {
            data.start().await;
            for step in 0..STEPS {
                let place = format!("round {round}, step {step}");
                let run = project.run(&invocation).await.unwrap();
                let is_blocked = data.engine.query("from child where amount < 0").await;
                let is_blocked = !lines(is_blocked.unwrap()).await.is_empty();
                assert_eq!(run.is_success(), !is_blocked, "{place}: {run:?}");
                for (at, test) in &tests {
                    let name = format!("t{at}");
                    let result = run.results.iter().find(|it| it.name == name).unwrap();
                    if !is_blocked || test.0 != "copied" {
                        assert_plain(data.engine, result, test, &place).await;
                    }
                }
                for result in files.results() {
                    if let Some(method) = result["adapter_response"]["check"].as_str() {
                        *methods.entry(method.to_owned()).or_default() += 1;
                    }
                }
                for _ in 0..data.random.usize(1..4) {
                    data.change().await;
                }
            }
        });
    }
    assert!(methods["incremental"] > methods["full"], "{methods:?}");
    assert!(methods["unchanged"] > 0, "{methods:?}");
}
