//! The same changes into ten times the history, for a project of plain tables and their tests.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use accrete::{Invocation, Project, ProjectOptions};
use itertools::Itertools;
use tokio::runtime::Runtime;

use crate::apart;
use crate::events::{Order, ROWS_PER_DAY, land_batch, land_history};
use crate::fixture::{report, scale};

const NEW_ROWS: i64 = 5000;
/// To the events of the last three days.
const CORRECTIONS: i64 = 1500;
const REFRESHES: usize = 7;

const MODELS: [(&str, &str); 5] = [
    (
        "customers",
        "select range as customer_id, 'R' || range % 12 as region from range(50000)",
    ),
    (
        "latest",
        "select event_id, event_uuid, user_id % 50000 as customer_id, kind, amount, occurred_at from 'landing/*.parquet'
         qualify row_number() over (partition by event_id order by loaded_at desc) = 1",
    ),
    (
        "joined",
        "select e.*, c.region from {{ ref('latest') }} e join {{ ref('customers') }} c using (customer_id)",
    ),
    (
        "lifetime",
        "select customer_id, count(*) as events, sum(amount) as spent, min(occurred_at) as first_seen
         from {{ ref('joined') }} group by customer_id",
    ),
    (
        "top_100",
        "select event_id, region, amount from {{ ref('joined') }} order by amount desc, event_id limit 100",
    ),
];
const TESTS: &str = "
models:
  - name: latest
    columns:
      - {name: event_id, data_tests: [unique, not_null]}
      - name: kind
        data_tests:
          - accepted_values: {arguments: {values: [view, click, cart, buy, refund, search, login, share]}}
  - name: joined
    columns:
      - {name: event_uuid, data_tests: [unique]}
      - name: customer_id
        data_tests:
          - relationships: {arguments: {to: ref('customers'), field: customer_id}}
  - name: lifetime
    columns: [{name: customer_id, data_tests: [unique, not_null]}]
  - name: top_100
    columns: [{name: event_id, data_tests: [unique]}]
";

pub fn bench() {
    if !apart::is_wanted("pipeline") {
        return;
    }
    let days = [25, 250].map(|days| days * scale());
    let [short, long] = days.map(medians);
    let lines = short.iter().map(|(node, short)| {
        let long = long[node];
        format!("{node},{short:.1},{long:.1},{:.2}", long / short)
    });
    let [few, many] = days.map(|days| days * ROWS_PER_DAY);
    let header = format!("node,ms_at_{few}_rows,ms_at_{many}_rows,ratio");
    report("pipeline", &header, &lines.collect_vec());
}

/// The median time of each model, of the tests and of the whole build, over refreshes that follow one another.
fn medians(days: i64) -> BTreeMap<String, f64> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (root, runtime) = (folder.path(), Runtime::new().unwrap());
    let write = |path: &str, text: &str| std::fs::write(root.join(path), text).unwrap();
    std::fs::create_dir(root.join("models")).unwrap();
    let settings = "name: pipeline\nmodels: {+materialized: table}";
    write("dbt_project.yml", settings);
    write("models/schema.yml", TESTS);
    for (name, query) in MODELS {
        write(&format!("models/{name}.sql"), query);
    }
    land_history(&root.join("landing"), days, Order::Time);
    runtime.block_on(build(root));

    let refreshes = (0..REFRESHES as i64).flat_map(|batch| {
        let first = days * ROWS_PER_DAY + batch * NEW_ROWS;
        let (new, reach) = (first..first + NEW_ROWS, 3 * ROWS_PER_DAY);
        land_batch(&root.join("landing"), new, CORRECTIONS, reach);
        runtime.block_on(build(root))
    });
    let median = |(node, mut times): (String, Vec<f64>)| {
        times.sort_by(f64::total_cmp);
        (node, times[REFRESHES / 2])
    };
    refreshes.into_group_map().into_iter().map(median).collect()
}

async fn build(root: &Path) -> BTreeMap<String, f64> {
    let started = Instant::now();
    let project = Project::load(&ProjectOptions::new(root)).unwrap();
    let one_at_a_time = Invocation {
        threads: Some(1),
        ..Invocation::default()
    };
    let run = project.run(&one_at_a_time).await.unwrap();
    let mut millis = BTreeMap::from([("whole".into(), started.elapsed().as_secs_f64() * 1000.0)]);
    assert!(run.is_success(), "{run:?}");
    for node in run.results {
        let name = match node.resource_type {
            "test" => "tests".into(),
            _ => node.name,
        };
        *millis.entry(name).or_default() += node.elapsed.as_secs_f64() * 1000.0;
    }
    millis
}
