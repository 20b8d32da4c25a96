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

#[test]
fn text_files_give_back_the_values_that_were_written() {
    let query = "from (values
        (1, '', '1.10', 1.10, 'infinity'::date, 'nan'::double, '{\"a\": [1]}'::json, interval '1 month 2 days', '\\x00a'::blob),
        (2, 'NA', '2', 2.25, '2024-01-02', 0.5, '\"x\"', null, null),
        (3, '  ', '', null, null, null, null, null, null),
        (null, null, null, null, null, null, null, null, null)
    ) v(id, note, code, price, day, ratio, doc, span, bytes)";
    let shown =
        "select columns(*)::text, typeof(code), typeof(price), typeof(day), typeof(doc) from";
    let shown = |from: &str| {
        format!("{shown} (select * replace (json(doc) as doc) from {from}) order by 1")
    };
    for config in [
        "format='csv'",
        "format='csv', options={'null': 'NA', 'header': false}",
        "format='json'",
        "format='parquet'",
    ] {
        let project = project(config, query);
        project.ok(&["run", "-s", "e"]);
        assert_eq!(
            project.rows(&shown("e")),
            project.rows(&shown(&format!("({query})"))),
            "{config}"
        );
    }
}

#[test]
fn a_csv_column_with_spaces_around_its_name_keeps_its_values() {
    let project = project(
        "format='csv'",
        r#"select '1.10' as " code ", 2 as "n ", 1.50 as " price""#,
    );
    project.ok(&["run"]);
    assert_eq!(
        project.rows("select code, n, price::text from reader"),
        json!([["1.10", 2, "1.50"]])
    );
}

#[test]
fn a_folder_of_csv_files_can_gain_a_column() {
    let project = project(
        "location='out', format='csv', options={'partition_by': 'part', 'overwrite_or_ignore': true}",
        "select '{{ var('part', 'a') }}' as part, 1 as n {% if var('part', 'a') == 'b' %}, '1.10' as code {% endif %}",
    );
    project.ok(&["run"]);
    project.ok(&["run", "--warn-error", "--vars", "part: b"]);
    assert_eq!(
        project.rows("select part, n, code from reader order by 1"),
        json!([["a", 1, null], ["b", 1, "1.10"]])
    );
}

#[test]
fn a_csv_file_of_one_column_keeps_its_null_rows() {
    for config in ["format='csv'", "format='csv', options={'header': false}"] {
        let project = project(
            config,
            "from (values (null), (''), (' '), ('a'), (null)) v(note)",
        );
        project.ok(&["run"]);
        assert_eq!(
            project.rows("from reader order by 1"),
            json!([[""], [" "], ["a"], [null], [null]])
        );
    }
}

#[test]
fn json_files_hold_nested_json_and_infinite_dates() {
    let query = "select ['-infinity'::timestamp] as ends, map {1: 'infinity'::date} as days, {'doc': '[1, 2]'::json} as s";
    let project = project("location='e.json'", query);
    project.ok(&["run"]);
    assert_eq!(
        project.read("e.json"),
        "{\"ends\":[\"-infinity\"],\"days\":{\"1\":\"infinity\"},\"s\":{\"doc\":[1,2]}}\n"
    );
    assert_eq!(
        project.rows("select isinf(ends[1]), isinf(days[1]), s.doc[1]::int from reader"),
        json!([[true, true, 2]])
    );
}

#[test]
fn text_that_spells_null_has_a_partition_of_its_own() {
    let query = "from (values (1, 'NULL'), (2, null), (3, '__HIVE_DEFAULT_PARTITION__'), (4, ''), (5, 'null')) v(id, part)";
    let project = project("location='out', options={'partition_by': 'part'}", query);
    project.ok(&["run"]);
    assert_eq!(project.rows("from reader order by id"), project.rows(query));
    assert_eq!(
        project.rows("select id from e where part is null"),
        json!([[2]])
    );
}

#[test]
fn a_failed_write_leaves_no_new_file() {
    // No file system takes a folder's name of this length.
    let query = "select unnest({{ var('parts') }}).replace('z', repeat('z', 300)) as part, 1 as n";
    for (options, expected) in [
        ("", json!([["c"]])),
        (", 'append': true", json!([["a"], ["c"]])),
    ] {
        let project = project(
            &format!("location='out', options={{'partition_by': 'part'{options}}}"),
            query,
        );
        project.ok(&["run", "--vars", "parts: [a]"]);
        project.run(&["run", "--vars", "parts: [b, z]"]).exits(1);
        assert_eq!(project.rows("select part from e"), json!([["a"]]));
        project.ok(&["run", "--warn-error", "--vars", "parts: [c]"]);
        assert_eq!(project.rows("select part from e order by 1"), expected);
    }
}

#[test]
fn the_files_of_a_killed_write_go_with_the_next() {
    let project = project(
        "location='out', options={'partition_by': 'part'}",
        "select 1 as n, 'a' as part",
    );
    project.land("out/part=b/data_0.parquet", "select 2 as n");
    project.write(
        "out/.accrete-pending-0.json",
        "[\"part=b/data_0.parquet\", \"part=c/data_0.parquet\"]",
    );
    project.ok(&["run", "--warn-error"]);
    assert_eq!(project.rows("from e"), json!([[1, "a"]]));
}

#[test]
fn a_model_that_fails_after_appending_takes_its_files_back() {
    let config = "location='out', options={'partition_by': 'part', 'append': true}, post_hook=\"select {{ var('check', 1) }}\"";
    let project = project(config, "select 1 as n, 'a' as part");
    project.ok(&["run"]);
    project.run(&["run", "--vars", "check: missing"]).exits(1);
    assert_eq!(project.rows("select count(*) from e"), json!([[1]]));
    project.ok(&["run"]);
    assert_eq!(project.rows("select count(*) from e"), json!([[2]]));
}

#[cfg(unix)]
#[test]
fn an_append_deletes_a_killed_runs_files_but_not_a_running_ones() {
    let project = project(
        "location='out', options={'partition_by': 'part', 'append': true}",
        "select 1 as n, 'a' as part",
    );
    project.land("out/part=b/5eed.parquet", "select 2 as n");
    project.write(
        "out/.accrete-pending-5eed.json",
        "[\"part=b/5eed.parquet\"]",
    );
    let running = std::fs::File::open(project.root().join("out")).unwrap();
    running.lock_shared().unwrap();
    project.ok(&["run", "--warn-error"]);
    assert_eq!(
        project.rows("select n from e order by 1"),
        json!([[1], [2]])
    );
    running.unlock().unwrap();
    project.ok(&["run", "--warn-error"]);
    assert_eq!(project.rows("select n from e"), json!([[1], [1]]));
}
