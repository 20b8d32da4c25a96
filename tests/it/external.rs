//! Models that are written as files outside the lake.

use serde_json::json;

use crate::support::TestProject;

const ROWS: &str = "select * from (values (1, 'a,\"b', date '2024-01-02'), (2, null, null)) v(id, note, day) where id <= {{ var('most', 9) }} order by id";

fn project(config: &str, query: &str) -> TestProject {
    TestProject::new(&[
        (
            "models/e.sql",
            &format!("{{{{ config(materialized='external', {config}) }}}} {query}"),
        ),
        (
            "models/reader.sql",
            "{{ config(materialized='table') }} from {{ ref('e') }}",
        ),
    ])
}

#[test]
fn each_format_is_written_and_read_back() {
    let lines = "{\"id\":1,\"note\":\"a,\\\"b\",\"day\":\"2024-01-02\"}\n{\"id\":2,\"note\":null,\"day\":null}\n";
    for (config, file, text) in [
        ("", "e.parquet", None),
        (
            "location='out/{{ this.name }}.parquet', options={'codec': 'zstd'}",
            "out/e.parquet",
            None,
        ),
        (
            "format='csv'",
            "e.csv",
            Some("id,note,day\n1,\"a,\"\"b\",2024-01-02\n2,,\n"),
        ),
        (
            "location='out/it\\'s.txt', delimiter='|', options={'header': false, 'null': 'NA'}",
            "out/it's.txt",
            Some("1|\"a,\"\"b\"|2024-01-02\n2|NA|NA\n"),
        ),
        ("location='e.csv.gz'", "e.csv.gz", None),
        ("location='e.json'", "e.json", Some(lines)),
    ] {
        let project = project(config, ROWS);
        project.ok(&["run"]);
        assert!(project.root().join(file).is_file(), "{config}");
        if let Some(text) = text {
            assert_eq!(project.read(file), text);
        }
        let rows = project.rows("select id, note, day + 1 from reader order by id");
        assert_eq!(
            rows,
            json!([[1, "a,\"b", "2024-01-03"], [2, null, null]]),
            "{config}"
        );
        project.ok(&["run", "--vars", "most: 0"]);
        assert_eq!(
            project.rows("select count(*), max(day) + 1 from reader"),
            json!([[0, null]]),
            "{config}"
        );
    }
}

#[test]
fn readers_read_the_file_and_a_failure_leaves_it() {
    let project = project(
        "location='e.csv'",
        "select ({{ var('id', 1) }} || repeat('', range::int))::int as id from range(1)",
    );
    project.ok(&["run"]);
    project.write("e.csv", "id\n7\n");
    project.run(&["run", "--vars", "id: \"'x'\""]).exits(1);
    project.ok(&["run", "--empty"]);
    assert_eq!(project.rows("from e"), json!([[7]]));
}

#[test]
fn only_partitions_of_an_earlier_write_are_deleted() {
    let query = "from (values {{ var('rows') }}) v(id, part)";
    for (options, expected) in [
        ("", json!([[3, "a/b"]])),
        (
            ", 'overwrite_or_ignore': true",
            json!([[2, null], [3, "a/b"]]),
        ),
    ] {
        let project = project(
            &format!("location='out', options={{'partition_by': 'part'{options}}}"),
            query,
        );
        project.write("out/part=mine/notes.txt", "keep");
        project.ok(&["run", "--vars", "rows: \"(1, 'a/b'), (2, null)\""]);
        assert!(
            project
                .root()
                .join("out/part=a%2Fb/data_0.parquet")
                .is_file()
        );
        project.ok(&["run", "--vars", "rows: \"(3, 'a/b')\""]);
        assert_eq!(project.rows("from reader order by id"), expected);
        assert_eq!(project.read("out/part=mine/notes.txt"), "keep");
    }
}

#[test]
fn a_hook_copies_a_table_to_a_file() {
    let model = "{{ config(materialized='table', post_hook=\"copy {{ this }} to 'out.csv' (header, delimiter ';')\") }} select 1.50 as n, '' as t";
    let project = TestProject::new(&[("models/m.sql", model)]);
    project.ok(&["run"]);
    assert_eq!(project.read("out.csv"), "n;t\n1.50;\"\"\n");
}

#[test]
fn what_would_be_ignored_is_refused() {
    for (config, words) in [
        ("format='xlsx'", "`format` must be parquet, csv or json"),
        (
            "options={'dateformat': '%d'}",
            "`dateformat` is not supported",
        ),
        ("options={'partition_by': 'nope'}", "\"nope\""),
        ("plugin='excel'", "`plugin`"),
    ] {
        project(config, ROWS)
            .run(&["run"])
            .exits(1)
            .says(&["models/e.sql", words]);
    }
}
