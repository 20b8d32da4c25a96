//! The warnings of a high-water mark that lies in the future, or above all rows of a new file.

use serde_json::json;

use crate::support::TestProject;

const MARK: &str = "where ts > (select max(ts) from {{ this }})";

struct Feed {
    project: TestProject,
    format: &'static str,
}

impl Feed {
    /// A model over a view of files, built from one with the hours 10 and 12.
    fn new(format: &'static str, filter: &str) -> Self {
        let model = format!(
            "{{{{ config(materialized='incremental', unique_key='id') }}}}
             select src.* from {{{{ ref('src') }}}} {{% if is_incremental() %}} {filter} {{% endif %}}"
        );
        let view = format!("select id, kind, loaded as ts from 'in/*.{format}'");
        let project = TestProject::new(&[("models/m.sql", &model), ("models/src.sql", &view)]);
        let feed = Self { project, format };
        feed.land("first", &[10, 12]);
        assert_eq!(feed.warnings(), "");
        feed
    }

    /// A row for each of `hours`, counted from the start of 2024.
    fn land(&self, name: &str, hours: &[i64]) {
        self.land_of_kind(name, hours, "a");
    }

    fn land_of_kind(&self, name: &str, hours: &[i64], kind: &str) {
        let rows = format!(
            "select id, '{kind}' as kind, timestamp '2024-01-01' + to_hours(id) as loaded from unnest({hours:?}) t(id)"
        );
        self.project.land(&self.path(name), &rows);
    }

    fn path(&self, name: &str) -> String {
        format!("in/{name}.{}", self.format)
    }

    fn remove(&self, name: &str) {
        std::fs::remove_file(self.project.root().join(self.path(name))).unwrap();
    }

    fn warnings(&self) -> String {
        self.project.ok(&["build"]);
        let warnings = &self.project.result("m")["adapter_response"]["warnings"];
        let warnings = warnings.as_array().into_iter().flatten();
        warnings.map(ToString::to_string).collect()
    }

    #[track_caller]
    fn warns_only_of(&self, name: &str) {
        let (warnings, file) = (self.warnings(), self.path(name));
        assert!(
            warnings.contains(&format!("{file} lies wholly below")),
            "{warnings}"
        );
    }
}

#[test]
fn a_late_file_is_named_once_in_every_format() {
    for format in ["parquet", "csv", "json"] {
        let feed = Feed::new(format, MARK);
        feed.land("next", &[11, 14]);
        assert_eq!(feed.warnings(), "");
        feed.land("late", &[13]);
        feed.land("last", &[15]);
        feed.warns_only_of("late");
        feed.land("later", &[9]);
        feed.warns_only_of("later");
        let files = feed.project.lake_files();
        assert_eq!(feed.warnings(), "");
        assert_eq!(feed.project.lake_files(), files);
    }
}

#[test]
fn a_mark_is_found_however_it_is_written() {
    for filter in [
        "where (select coalesce(max(ts), '1900-01-01') from {{ this }}) < ts",
        "where ts >= (select max(ts) - interval 1 hour from {{ this }})",
        "where ts::date >= (select max(ts)::date from {{ this }})",
        "where date_trunc('hour', ts) > (select max(ts) from {{ this }})",
        "where coalesce(ts, timestamp '2000-01-01') > (select max(ts) from {{ this }})",
        "where id > (select max(id) from {{ this }})",
        "join (select max(ts) as mark from {{ this }}) on ts > mark",
        "where ts > '{{ run_query('select max(ts) from ' ~ this).columns[0][0] }}'",
    ] {
        let feed = Feed::new("parquet", filter);
        feed.land("late", &[-5]);
        let warnings = feed.warnings();
        assert!(
            warnings.contains("late.parquet lies"),
            "{filter}: {warnings}"
        );
    }
}

#[test]
fn a_late_file_counts_whatever_its_time_and_while_old_ones_expire() {
    let feed = Feed::new("parquet", MARK);
    feed.land("second", &[14]);
    feed.land("third", &[18]);
    assert_eq!(feed.warnings(), "");
    feed.remove("first");
    feed.land("late", &[16]);
    let file = std::fs::File::open(feed.project.root().join(feed.path("late"))).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    feed.warns_only_of("late");
}

#[test]
fn files_that_bring_nothing_new_are_no_cause_for_a_warning() {
    let feed = Feed::new("parquet", MARK);
    // The same again: under its own name, under another, and renamed.
    for name in ["first", "copy"] {
        feed.land(name, &[10, 12]);
        assert_eq!(feed.warnings(), "", "{name}");
    }
    feed.remove("copy");
    feed.land("second", &[13]);
    feed.land("third", &[14]);
    assert_eq!(feed.warnings(), "");
    let path = |name| feed.project.root().join(feed.path(name));
    std::fs::rename(path("second"), path("moved")).unwrap();
    assert_eq!(feed.warnings(), "");
    // A compaction.
    feed.remove("first");
    feed.remove("moved");
    feed.land("compacted", &[10, 12, 13]);
    assert_eq!(feed.warnings(), "");
}

#[test]
fn rows_that_are_selected_or_unwanted_are_no_cause_for_a_warning() {
    for filter in [
        "where ts > (select max(ts) - interval 3 hour from {{ this }})",
        "where ts > (select max(ts) from {{ this }}) and kind = 'a'",
        "where ts > (select max(ts) - interval 1 day from {{ this }}) and ts > '2024-01-01 11:30:00'",
        "where ts > (select max(ts) from {{ this }}) or id not in (select id from {{ this }})",
        "where ts >= (select max(ts) from {{ ref('src') }})",
    ] {
        let feed = Feed::new("parquet", filter);
        feed.land_of_kind("late", &[11], "b");
        assert_eq!(feed.warnings(), "", "{filter}");
    }
}

#[test]
fn the_check_reads_no_rows_and_a_repair_answers_it() {
    let feed = Feed::new("parquet", MARK);
    feed.land("late", &[11]);
    for _ in 0..2 {
        let strict = feed.project.run(&["build", "--warn-error"]);
        strict.exits(1).says(&["late.parquet"]);
    }
    feed.project.ok(&["audit", "--repair"]);
    feed.project.ok(&["build", "--warn-error"]);
    assert_eq!(feed.project.rows("select count(*) from m"), json!([[3]]));
    feed.land("next", &[13]);
    assert_eq!(feed.warnings(), "");
    feed.land("later", &[9]);
    feed.warns_only_of("later");
    assert_eq!(
        feed.project.result("m")["adapter_response"]["files_read"],
        0
    );
}

#[test]
fn a_mark_in_the_future_is_reported_by_each_run() {
    let feed = Feed::new("csv", MARK);
    feed.land("wrong", &[24 * 365 * 200]);
    feed.warnings();
    for _ in 0..2 {
        assert!(feed.warnings().contains("lies in the future"));
    }
    let capped = "where ts > (select max(ts) from {{ this }} where ts < now())";
    let model = feed.project.read("models/m.sql").replace(MARK, capped);
    feed.project.write("models/m.sql", model);
    assert_eq!(feed.warnings(), "");
}

#[test]
fn a_local_time_and_a_calendar_may_lie_ahead() {
    let model = |rows: &str| {
        format!(
            "{{{{ config(materialized='incremental') }}}} from {rows} {{% if is_incremental() %}} {MARK} {{% endif %}}"
        )
    };
    let project = TestProject::new(&[
        ("models/local.sql", &model("'in.parquet'")),
        (
            "models/days.sql",
            &model("(select current_date + range::int as ts from range(400))"),
        ),
    ]);
    project.land(
        "in.parquet",
        "select now()::timestamp + interval 13 hour as ts",
    );
    for _ in 0..2 {
        project.ok(&["build", "--warn-error"]);
    }
}
