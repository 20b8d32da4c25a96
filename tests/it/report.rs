//! `accrete report`. `tests/report_in_browser.py` looks at the same page in Chromium.

use crate::support::TestProject;

#[test]
fn the_page_has_each_part_and_keeps_users_text_as_text() {
    let merge = "{{ config(materialized='incremental', unique_key='id', cluster_by='id') }}
        select * from 'landing/*.csv' {% if is_incremental() %} where n > (select max(n) from {{ this }}) {% endif %}";
    let batches = "{{ config(materialized='incremental', incremental_strategy='microbatch', event_time='day', batch_size='year', begin='2023-01-01') }}
        select date '2024-01-01' as day from {{ ref('m') }}";
    let project = TestProject::new(&[
        ("models/m.sql", merge),
        ("models/years.sql", batches),
        (
            "models/m.yml",
            "models: [{name: m, description: '<img src=x> & \"more\"'}]",
        ),
        ("landing/1.csv", "id,n\na,1\nb,1\n"),
    ]);
    project.ok(&["report"]);
    assert!(
        project
            .read("target/report.html")
            .contains("has not been built")
    );
    for (file, rows) in [
        (1, "a,1\nb,1\nc,1\nd,1"),
        (2, "x,2\ny,2\nz,2"),
        (3, "zz,3"),
        (4, "<script>,0"),
    ] {
        project.write(&format!("landing/{file}.csv"), format!("id,n\n{rows}\n"));
        project.ok(&["run"]);
    }
    project.write("landing/2.csv", "id,n\nx,5\ny,2\nz,2\n");
    project.ok(&["run"]);
    let before = project.lake_files();
    project
        .ok(&["report", "--output", "out/page.html"])
        .says(&["out/page.html"]);
    assert_eq!(project.lake_files(), before);

    let page = project.read("out/page.html");
    for part in [
        "class=\"timeline\"",
        "bar critical",
        "class=\"lineage\"",
        "last full refresh",
        "batch finished",
        "never selected",
        "Lookback",
        "prefers-color-scheme",
    ] {
        assert!(page.contains(part), "no {part}");
    }
    for count in ["2 skipped", "1 read", "1 written"] {
        assert!(page.contains(count), "no {count}");
    }
    assert!(
        page.contains("&lt;script&gt;")
            && page.contains("&lt;img src=x&gt; &amp; &quot;more&quot;")
    );
    assert!(
        !["<script", "<img", "http:", "https:"]
            .iter()
            .any(|it| page.contains(it))
    );
}
