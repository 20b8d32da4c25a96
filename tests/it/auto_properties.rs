//! Random queries over random changes: a maintained table equals its query after every step.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SEQUENCE_SEEDS=0..20000` | The sequences to run |
//! | `SEQUENCE_SHRINK=1` | Cuts each failing sequence down before it is printed |
//! | `QUERY_LOG=rows.jsonl` | Records each refresh for `tests/queries_on_duckdb.py` |

mod aggregates;
mod answer;
mod duckdb;
mod every_request;
mod operators;
mod play;
mod query;
mod sequence;
mod shrink;
mod tally;

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{env, thread};

use itertools::Itertools;
use parking_lot::Mutex;
use tracing::dispatcher::with_default;

use sequence::Sequence;

/// The seeds, and the refreshes of each, unless a variable asks for sequences of the full length.
const USUAL: (Range<u64>, usize) = (0..18, 5);
const REFRESHES: usize = 20;
/// What the sequences must come to between them, lest they pass by never trying it.
const REACHED: &[&str] = &[
    "unchanged",
    "incremented",
    "delta",
    "affected keys",
    "compare",
    "totals",
    "stale groups",
    "top-k",
    "state computed whole",
    "inner join",
    "one-sided join",
    "full join",
    "regroup",
    "moved bound",
    "scalar subquery",
];

/// Says how the sequence fails, if it does.
async fn failure_of(sequence: Sequence, log: Option<&Mutex<File>>) -> Option<String> {
    let mut records = Vec::new();
    let played = play::play(&sequence, log.and(Some(&mut records))).await;
    if let Some(mut log) = log.map(Mutex::lock) {
        for record in records {
            writeln!(log, "{record}").unwrap();
        }
    }
    let (mut sequence, mut failure) = (sequence, played.err()?);
    sequence.steps.truncate(failure.steps);
    if env::var_os("SEQUENCE_SHRINK").is_some() {
        (sequence, failure) = shrink::shrink(sequence, failure).await;
    }
    Some(format!("{sequence}{}", failure.message))
}

#[test]
fn a_table_equals_a_rebuild_after_each_step() {
    let (seeds, refreshes) = env::var("SEQUENCE_SEEDS").map_or(USUAL, |text| {
        let ends = text.split_once("..");
        let (start, end) = ends.expect("SEQUENCE_SEEDS is a range such as 0..5000");
        (start.parse().unwrap()..end.parse().unwrap(), REFRESHES)
    });
    let log = env::var_os("QUERY_LOG").map(|path| Mutex::new(File::create(path).unwrap()));
    let (left, failed) = (Mutex::new(seeds.clone()), Mutex::new(Vec::new()));
    // While there is only one, `tracing` asks just the thread that first comes to an event whether it is wanted.
    let listeners = [tally::listener(), tally::listener()];
    let work = || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().unwrap();
        for seed in std::iter::from_fn(|| left.lock().next()) {
            let played = failure_of(Sequence::new(seed, refreshes), log.as_ref());
            let played = catch_unwind(AssertUnwindSafe(|| runtime.block_on(played)));
            if let Some(failure) = played.unwrap_or_else(|_| Some(format!("seed {seed} panicked")))
            {
                eprintln!("{failure}\n");
                failed.lock().push(seed);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            let worker = thread::Builder::new().stack_size(accrete::THREAD_STACK_BYTES);
            let work = || with_default(&listeners[0], work);
            worker.spawn_scoped(scope, work).unwrap();
        }
    });
    let counts = tally::counts();
    println!("{counts:#?}");
    assert_eq!(failed.into_inner(), [0; 0], "these seeds failed");
    if refreshes < REFRESHES || seeds.count() >= 1000 {
        let missed = REACHED.iter().filter(|it| !counts.contains_key(**it));
        assert_eq!(missed.collect_vec(), [&""; 0], "these were never reached");
    }
}
