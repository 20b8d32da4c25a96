//! Seeds, from the file to the table. Their types and layouts are tested beside the reader.

use serde_json::json;

use crate::support::TestProject;

#[test]
fn a_seed_is_written_only_when_its_table_differs() {
    let project = TestProject::new(&[
        ("seeds/s.csv", "id,name,price\n1,a,1.5\n2,,NaN\n"),
        ("models/m.sql", "select count(*) as n from {{ ref('s') }}"),
    ]);
    project.run(&["run"]).exits(1).says(&["does not exist"]);
    project.ok(&["build"]);
    assert_eq!(project.statuses(), "m success, s success");
    project.ok(&["seed"]).says(&["unchanged"]);
    assert_eq!(project.result("s")["adapter_response"]["bytes_written"], 0);
    project
        .ok(&["seed", "--full-refresh"])
        .says(&["2 inserted"]);

    project.write("seeds/s.csv", "id,name,price\n1,b,1.5\n2,,NaN\n");
    project.ok(&["seed"]);
    assert_eq!(project.rows("select name from s"), json!([["b"], [null]]));
    project.write("seeds/s.csv", "id,name\n1,b\n2\n");
    (project.run(&["seed"]).exits(1)).says(&["seeds/s.csv", "line 3"]);
    assert_eq!(project.rows("from m"), json!([[2]]));
    project.write("seeds/s.csv", "only\n");
    project.ok(&["seed"]);
    assert_eq!(project.rows("select count(\"only\") from s"), json!([[0]]));
}

#[test]
fn column_types_convert_as_a_cast_does() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\nseeds:\n  +delimiter: '|'\n  +column_types: {n: bigint, code: text, price: 'numeric(5,1)', seen: timestamp}",
        ),
        (
            "seeds/s.csv",
            "n|code|price|seen\n007|12|1.25|2024-01-02\n null ||3|\n",
        ),
    ]);
    project.ok(&["seed"]).says(&["line 2", "'1.25'", "rounded"]);
    assert_eq!(
        project.rows("from s"),
        json!([
            [7, "12", 1.3, "2024-01-02 00:00:00"],
            [null, null, 3.0, null]
        ])
    );
    project.write("seeds/s.csv", "n|code\n1|a\n1,5|b\n");
    (project.run(&["seed"]).exits(1)).says(&["line 3", "1,5", "`n`", "bigint"]);
}
