//! Operators that go wrong if tasks share them carelessly, or that DataFusion does not encode in full.

use std::sync::Arc;

use accrete::datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use accrete::strategy::Merge;

use crate::services::Services;
use crate::twins::{Twins, model};

async fn twins_with_inputs(services: &Services) -> Twins {
    let twins = Twins::on(services.forced());
    let big = "select i as id, nullif(i % 37, 0) as k, 'n' || i % 11 as name, case when i % 4 > 0 then i * 0.25 end as x
               from range(3000) t(i)";
    twins.land(&model("big", big)).await;
    twins
        .land(&model(
            "small",
            "select i * 5 as k, 'n' || i as name from range(12) t(i)",
        ))
        .await;
    twins
}

async fn same_rows(queries: &[&str]) {
    let services = Services::start();
    let twins = twins_with_inputs(&services).await;
    for (at, query) in queries.iter().enumerate() {
        println!("{query}");
        let name = format!("q{at}");
        twins.run(&name, &model(&name, query)).await;
    }
    twins.assert_both_worked(&services);
}

#[tokio::test(flavor = "multi_thread")]
async fn joins() {
    same_rows(&[
        "select id, s.name from big left join small s using (k)",
        "select s.k, id from small s left join big using (k)",
        "select s.k, id from small s full join big b on upper(b.name) = upper(s.name) and id < 50",
        "select s.k, id from small s left join big on id * 100 < s.k * s.k - 1000",
        "select a.id, b.id as other from big a join big b on a.id + 1 = b.id * 2",
        "from small where k not in (select k from big where k > 0)",
        "from small where k not in (select k from big)",
        "from big join (from range(1_000_000_000_000) t(k) limit 3) using (k)",
        "from small s where not exists (from big where big.k = s.k)",
        "select id from big a where exists (from big b where b.name = a.name and b.id > a.id + 2000)",
        "select s.name, b.k, count(*) as n from big b left join small s on s.k = b.k and s.name = 'n1' group by all",
        "select id from big b left join (select k, true as flag from small) s using (k)
         qualify row_number() over (partition by name order by flag, id desc) = 1",
        "select k, id, count(*) as n from big where k = id group by cube (k, id)",
        "select id, (select max(k) from small s where s.name = big.name) as top from big",
        "select id, s.k from big asof join small s on big.id >= s.k",
        "select count(*) as n, count(distinct s.id) as ids from big, (select id from big order by random() limit 3) s",
        "(select k from small order by k limit 3) union all select k from big union all (select 7 from small limit 2)",
        "select row_number() over (order by k) as n from small union select max(k) from small union select k from big",
        "select k from big union all select k from small join (select max(k) as k from big group by name) using (k)",
        "select k from big join small using (k) union all select 1 union all select count(*) from big union all select k from small",
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn groups_windows_and_limits() {
    same_rows(&[
        "select k, avg(x) as a, avg(x::decimal(12, 4)) as b, median(id) as c, count(distinct name) as d,
                string_agg(id, ',' order by id desc) as e, arg_max(name, id) as f, sum(id) filter (x > 9) as g
         from big group by rollup (k)",
        "select k, count(*) as n from (select k from big group by k union all select k from small group by k) group by k",
        "select id, lag(x) over (partition by k order by id) as a, lag(x) over (partition by k order by id desc) as b,
                median(id) over (partition by name order by id rows 2 preceding) as c from big",
        "select id, sum(id) over (partition by k) as total, row_number() over (order by id desc) as n from big where k = 3",
        "select id, lag(x ignore nulls) over w as a, lag(x) over w as b, count(*) filter (x > 100) over w as c,
                sum(id) filter (x > 100) over w as d, min(id) filter (x > 100) over (w rows 3 preceding) as e from big window w as (partition by k order by id)",
        "from big qualify row_number() over (partition by lower(name) order by id desc) = 1",
        "select name, count(*) as n from (from big order by id desc limit 20 offset 5) group by name",
        "select distinct on (k) k, id from big order by k, id desc",
        "select id, unnest(list_transform(range(k % 3), lambda n: n + id)) as n, try(name[2:]::int / 0 + 1) as t from big",
        "from (from big where name ~ 'n[0-9]') where name[2:]::int > 8 and regexp_replace(name, 'n', 'm') <> 'm1'",
        "select id, list_transform([id], lambda n: now() - to_days(n::int))[1] as a, try(current_date + id::int) as b from big",
        "from big where id < 0",
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_driver_computes_what_executors_cannot() {
    let services = Services::start();
    let twins = twins_with_inputs(&services).await;
    let (csv, hive) = (
        format!("{}/names.csv", twins.url),
        format!("{}/hive", twins.url),
    );
    let copy =
        format!("copy big to '{csv}'; copy big to '{hive}' (format parquet, partition_by (name))");
    twins.local.execute(&copy).await.unwrap();
    let own =
        RecordBatch::try_from_iter([("k", Arc::new(Int64Array::from(vec![3, 4])) as ArrayRef)])
            .unwrap();
    for engine in [&twins.local, &twins.remote] {
        engine.register_batches("own", vec![own.clone()]).unwrap();
    }
    let query = format!(
        "with recursive steps(k) as (select 1 union all select k + 1 from steps where k < 9)
         select h.id, h.name, c.x from read_parquet('{hive}/*/*.parquet', hive_partitioning = true) h
         join '{csv}' c using (id) join steps on steps.k = h.k join own on own.k = h.k where h.name <> 'n3'"
    );
    assert!(
        twins
            .run("mixed", &model("mixed", &query))
            .await
            .figures
            .rows_inserted
            > 100
    );

    let query = "with recursive steps(id) as (select id from big union all select id + 2000 from steps where id < 2000) from steps";
    let outcome = twins.run_with("steps", &model("steps", query), false).await;
    assert!(
        matches!(&outcome.warnings[0], accrete::Warning::RanLocally(cause) if cause.contains("recursive")),
        "{:?}",
        outcome.warnings
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn errors_read_as_they_do_in_process() {
    let services = Services::start();
    let twins = twins_with_inputs(&services).await;
    let models = [
        model("t", "select if(id = 2999, name, '1')::int as n from big"),
        model("t", "select if(id = 2999, 0, id) as id from big").incremental(Merge::new("id")),
        model(
            "t",
            "select id, (select id from big where id > 2000) as other from big",
        ),
    ];
    for model in models {
        let expected = twins.local.run(&model).await.unwrap_err().to_string();
        assert_eq!(
            twins.remote.run(&model).await.unwrap_err().to_string(),
            expected
        );
        assert!(twins.remote.query("from t").await.is_err());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn windows_whose_keys_a_filter_has_fixed() {
    same_rows(&[
        "select id, rank() over (partition by k order by id) as n from big where k = 3",
        "from (select id, k, rank() over (partition by k order by x) as n from big) where k = 3",
        "select id, rank() over (partition by k, name order by x desc) as n from big where k = 3",
        "select id, rank() over (partition by name, k order by k, id) as n from big where k = 3 and name = 'n3'",
        "select id, ntile(3) over (partition by k order by id) as a, rank() over (partition by name order by k) as b from big where k = 3",
        "select id, rank() over (partition by c order by id) as n from (select id, 1 as c from big)",
        "select id, rank() over (partition by b.k, s.k order by id) as n from big b join small s on b.k = s.k where s.k = 5",
        "select k, name, rank() over (partition by k order by count(*), name) as n from big where k = 3 group by all",
        "select distinct on (k) k, id from big where k = 3 order by k, id desc",
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_with_several_forms() {
    same_rows(&[
        "select count(*) as n from (select distinct if(id % 2 = 0, to_days(k::int), to_hours(k * 24)) from big)",
        "select count(*) as n from big group by [x * 0 * (id % 3 - 1), k]",
        "select id, rank() over (order by (k, x) desc) as n from big order by x, id limit 50",
        "select k, sum(x order by id) as a, count(distinct x) as b from big group by k",
        "select id, count(*) over (order by id range 2.5 preceding) as n from big",
        "select id, (k, name) in (select nullif(k, 5), name from small) as found from big",
        "select count(*) as n from (select md5(name)::uuid from big union select upper(md5(name)) from small)",
    ])
    .await;
}
