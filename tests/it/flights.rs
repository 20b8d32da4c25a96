//! The example project over the real flights.

use serde_json::{Value, json};

use crate::support::{Ran, TestProject};

const TABLES: [&str; 8] = [
    "timetable",
    "flights",
    "daily_status",
    "daily_status_auto",
    "monthly_routes",
    "monthly_delays",
    "fleet",
    "airline_ranking",
];

/// Runs a command on the example, with its lake and its artifacts in `scratch`.
fn example(scratch: &TestProject, lake: &str, args: &[&str]) -> Ran {
    let mut command = scratch.command(args);
    command.args([
        "--project-dir",
        concat!(env!("CARGO_MANIFEST_DIR"), "/examples/flights"),
    ]);
    command.env("ACCRETE_LAKE", scratch.root().join(lake));
    command.env("DBT_TARGET_PATH", scratch.root().join("target"));
    Ran::of(&mut command).exits(0)
}

/// Lets the months up to `month` happen, and builds that one's batch.
fn replay(scratch: &TestProject, month: u32) {
    let vars = format!("month: {month}");
    let [start, end] = [1, 28].map(|day| format!("2013-{month}-{day}"));
    let args = [
        "build",
        "--vars",
        &vars,
        "--event-time-start",
        &start,
        "--event-time-end",
        &end,
        // A month is so large a share of the first few that a rebuild would be chosen.
        "--refresh-mode",
        "incremental",
    ];
    example(scratch, "replay", &args);
}

fn figure(scratch: &TestProject, model: &str, name: &str) -> u64 {
    scratch.result(model)["adapter_response"][name]
        .as_u64()
        .unwrap()
}

fn stored(lake: &str, table: &str) -> String {
    format!("delta_scan('{lake}/flights/main/{table}')")
}

#[test]
fn building_twice_and_replaying_the_year_give_the_same_rows() {
    let scratch = TestProject::new(&[]);
    example(&scratch, "year", &["build"]);
    example(&scratch, "year", &["build"]);
    let per_key = "select count(*) as n from flights group by flight_date, carrier, flight, origin";
    let sql = format!("select count(*) as keys, max(n) as most from ({per_key})");
    let counts = example(&scratch, "year", &["query", &sql, "--output", "json"]).stdout;
    assert_eq!(
        serde_json::from_str::<Value>(&counts).unwrap(),
        json!([{"keys": 336_776, "most": 1}])
    );

    replay(&scratch, 1);
    for month in 2..=12 {
        replay(&scratch, month);
        assert!((14..=16).contains(&figure(&scratch, "monthly_delays", "rows_inserted")));
        assert!(figure(&scratch, "flights", "rows_inserted") > 20_000);
        assert!(figure(&scratch, "flights", "rows_updated") > 5_000);
        let refreshed = scratch.result("daily_status_auto");
        assert_eq!(refreshed["message"], "auto");
        assert!(figure(&scratch, "daily_status_auto", "rows_updated") < 100);
        assert!(figure(&scratch, "timetable", "files_read") <= 3);
    }
    // Planes that did not fly in December have the same hash as before.
    assert!((1..3_500).contains(&figure(&scratch, "fleet", "rows_updated")));

    example(
        &scratch,
        "replay",
        &["audit", "--exclude", "monthly_delays"],
    );

    example(&scratch, "year", &["build", "--full-refresh"]);
    for table in TABLES {
        let (year, replay) = (stored("year", table), stored("replay", table));
        let count = |table: &str| scratch.rows(&format!("select count(*) from {table}"));
        assert_eq!(count(&replay), count(&year), "{table}");
        // No table has a row twice, so the same count and no row missing mean the same rows.
        let missing = format!("(select * from {year} except select * from {replay})");
        assert_eq!(count(&missing), json!([[0]]), "{table}");
    }

    // A snapshot records what it saw, so only the replay has a history. What must agree is the
    // present: each airline's one open version.
    let versions = |lake, columns, state| {
        let table = stored(lake, "ranking_history");
        scratch.rows(&format!(
            "select {columns} from {table} where dbt_valid_to is {state} order by 1"
        ))
    };
    assert_eq!(
        versions("replay", "airline, place", "null"),
        versions("year", "airline, place", "null")
    );
    assert_eq!(versions("year", "count(*)", "null"), json!([[16]]));
    assert_eq!(versions("year", "count(*)", "not null"), json!([[0]]));
    assert_eq!(
        versions("replay", "count(*) > 16", "not null"),
        json!([[true]])
    );
}
