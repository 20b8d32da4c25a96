//! The first rows of each key in a table that is large and wide enough to be read twice.

use accrete::strategy::Merge;
use accrete::{Model, RunOptions};

use crate::lake::Lake;

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_that_is_read_twice_gives_the_rows_that_one_pass_does() {
    let lake = Lake::new();
    let rows = "select id, nullif(id * 7 % 5003, 0)::int as k, (id % 9)::int as v, 'a' as a, 'b' as b, id::text as c
                from range(210000) r(id)";
    let model = |query: &str| Model::sql("t", query).incremental(Merge::new("id"));
    lake.run(&model(rows)).await;
    // This leaves deleted rows behind.
    let changed = format!("select * replace (-1 as v) from ({rows}) where id % 410 = 0");
    lake.run(&model(&changed)).await;
    let stored = lake.engine.query("from t").await.unwrap();
    (lake
        .engine
        .register_batches("plain", stored.collect().await.unwrap()))
    .unwrap();
    for query in [
        "from # where v <> 3 qualify row_number() over (partition by k order by v, id desc) = 1",
        "select *, rank() over (partition by m order by v) as n from (select *, k % 3 as m from #) qualify n <= 200",
        "select distinct on (k) * from # order by k, id",
        "from # order by v desc, id limit 9000",
    ] {
        let (twice, once) = (query.replace('#', "t"), query.replace('#', "plain"));
        let (model, options) = (Model::sql("m", &twice), RunOptions::default());
        let profile = lake.engine.explain_analyze(&model, &options).await.unwrap();
        assert!(
            profile.to_string().contains("TopPerKeyScanExec"),
            "{profile}"
        );
        assert_eq!(lake.rows(&twice).await, lake.rows(&once).await, "{query}");
    }
}
