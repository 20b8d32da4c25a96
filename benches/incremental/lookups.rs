//! Merges of 1,000 keys with no locality into ten times the rows, at first and after many of them.

use accrete::strategy::Merge;
use accrete::{Model, RunOptions};

use crate::fixture::{Fixture, report, scale};

const KEYS: i64 = 1000;
const RUNS: i64 = 40;

pub fn bench() {
    if !crate::apart::is_wanted("lookups") {
        return;
    }
    let mut lines = Vec::new();
    for (name, key) in [
        ("text", "md5(range::text)"),
        ("integer", "range * 618033989 % 10000000019"),
    ] {
        for rows in [1_000_000, 10_000_000].map(|rows| rows * scale()) {
            let fixture = Fixture::new();
            let merge = |ids: String| {
                let query = format!("select {key} as id, range as v from range({ids})");
                let model = Model::sql("t", query).incremental(Merge::new("id"));
                fixture.run(&model, RunOptions::default())
            };
            merge(rows.to_string());
            let run = |run: i64| match run % 2 {
                0 => merge(format!("{0}, {0} + {KEYS}", rows + run * KEYS)),
                _ => merge(format!("{run}, {rows}, {}", rows / KEYS)),
            };
            let trials: Vec<_> = (0..RUNS).map(run).collect();
            let read: Vec<_> = (trials.iter().map(|it| it.figures.bytes_read / 1000)).collect();
            lines.push(format!(
                "{name},{rows},{},{},{},{},{:.1}",
                read[0],
                read[1],
                read.iter().sum::<u64>() / RUNS as u64,
                read.iter().max().unwrap(),
                trials.iter().map(|it| it.millis()).sum::<f64>() / RUNS as f64
            ));
        }
    }
    let header = "key,rows,kb_read_new,kb_read_stored,kb_read_mean,kb_read_most,ms_mean";
    report("lookups", header, &lines);
}
