//! CTEs, views and subqueries that are computed once for all their readers.

use accrete::{Analysis, FileSizes, Memory, Model, RunOptions};
use itertools::Itertools;

use crate::lake::Lake;

const SHARED: &str = "compute a shared subplan";
const TOTALS: &str = "select day, k, sum(v) as total, max(name) as last from t group by all";

/// `t` has a file for each day.
async fn lake() -> Lake {
    let lake = Lake::new();
    let rows = "select id, id // 100 as day, nullif(hash(id) % 9, 0)::int as k, (hash(id, 1) % 50)::int as v, \
                'name number ' || id % 31 as name from range(1000) r(id)";
    let sizes = FileSizes {
        file_rows: 100,
        row_group_rows: 50,
        page_rows: 50,
    };
    lake.run(&Model::sql("t", rows).file_sizes(sizes)).await;
    let kinds = "select id::int as k, 'kind ' || id % 3 as kind from range(8) r(id)";
    lake.run(&Model::sql("d", kinds)).await;
    lake
}

async fn analyze(lake: &Lake, sql: &str) -> Analysis {
    let (model, options) = (Model::sql("m", sql), RunOptions::default());
    let explanation = lake.engine.explain_analyze(&model, &options).await;
    explanation.unwrap().analysis.unwrap()
}

/// How many files each scan of a table has pruned.
fn pruned(analysis: &Analysis) -> Vec<u64> {
    let operators = analysis.plans.iter().flat_map(|plan| &plan.operators);
    let scans = operators.filter_map(|it| it.counters.get("files_pruned"));
    scans.copied().sorted().collect()
}

fn shared(analysis: &Analysis) -> usize {
    (analysis.plans.iter().filter(|it| it.title == SHARED)).count()
}

#[tokio::test]
async fn a_costly_cte_is_computed_once_in_the_rows_that_are_needed() {
    let lake = lake().await;
    for (query, files_pruned) in [
        (
            "select k, total / (select avg(total) from c) as share from c where day > (select avg(day) from c)",
            0,
        ),
        (
            "select a.k, a.total - b.total as gain from c a join c b using (k) where a.day = 3 and b.day = 7",
            8,
        ),
        (
            "from c where day = 1 and total > 5 union all from c where day = 2 and k = 1",
            8,
        ),
    ] {
        let analysis = analyze(&lake, &format!("with c as ({TOTALS}) {query}")).await;
        assert_eq!(pruned(&analysis), [files_pruned], "{query}\n{analysis}");
        assert!(!analysis.to_string().contains("max(") || query.starts_with("from"));
    }
}

#[tokio::test]
async fn a_subquery_that_is_written_twice_is_computed_once() {
    let lake = lake().await;
    let twice = |rows: &str| format!("select a.k from ({rows}) a join ({rows}) b using (total)");
    assert_eq!(pruned(&analyze(&lake, &twice(TOTALS)).await), [0]);
    let drawn = twice("select k, sum(random()) as total from t group by k");
    assert!(lake.rows(&drawn).await.is_empty());
}

#[tokio::test]
async fn cheap_or_unread_ctes_are_not_spooled() {
    let lake = lake().await;
    let scans =
        "with c as (from t where v > 0) from c where day = 1 union all from c where day = 2";
    let analysis = analyze(&lake, scans).await;
    assert_eq!((shared(&analysis), pruned(&analysis)), (0, vec![9, 9]));

    // The reader of all rows needs one column, and the reader of all columns one file.
    let joins = "with c as (from t left join d using (k)) \
                 from c, (select day as other from c group by day) where day = 1";
    assert_eq!(shared(&analyze(&lake, joins).await), 0);

    let none = format!("with c as ({TOTALS}) select a.k from c a join c b using (k) limit 0");
    assert!(pruned(&analyze(&lake, &none).await).is_empty());
}

#[tokio::test]
async fn aggregates_over_the_same_rows_share_a_pass() {
    let lake = lake().await;
    let query = "select (select count(*) from t where day = 1) as a, (select max(id) from t where day = 4) as b, \
                 (select count(distinct name) from t where day = 4) as c, (select sum(v) from t where day = 99) as d";
    assert_eq!(pruned(&analyze(&lake, query).await), [8]);
    assert_eq!(lake.rows(query).await, ["100|499|31|NULL"]);
}

#[tokio::test]
async fn one_readers_column_may_fail_in_anothers_rows() {
    let lake = lake().await;
    let query = "with c as (select day, (case when day = 1 then max(id::text) else 'x' end)::int as n from t group by day) \
                 select n from c where day = 1 union all select count(day) from c";
    assert_eq!(lake.rows(query).await, ["10", "199"]);
    let query = "select (select sum(replace(day::text, '2', 'x')::int) from t where day = 1), \
                 (select count(*) from t where day = 2)";
    assert_eq!(lake.rows(query).await, ["100|100"]);
}

#[tokio::test]
async fn a_volatile_cte_gives_all_readers_the_same_rows_within_the_memory_limit() {
    let mut lake = Lake::new();
    let memory = Memory::new("2MB".parse().unwrap());
    lake.engine = lake.engine.clone().with_memory(&memory);
    let query = "with c as (select random() as v, repeat('x', 200) || id as pad from range(20000) r(id)) \
                 select count(*) as n from c where v = (select max(v) from c) and length(pad) > 0";
    lake.run(&Model::sql("m", query)).await;
    assert_eq!(lake.rows("from m").await, ["1"]);
    assert!(memory.bytes_spilled() > 0);
    assert_eq!((memory.bytes_held(), memory.bytes_on_disk()), (0, 0));
}

#[tokio::test]
async fn readers_get_the_rows_that_a_table_would_give() {
    let lake = lake().await;
    let bodies = [
        TOTALS,
        "select day, k, v as total, kind as last from t left join d using (k) where id % 7 = 0",
        "select day, k, v as total, name as last from t qualify row_number() over (partition by day, k order by id) = 1",
        "select day, k, sum(v) as total, 'a' as last from t group by all \
         union all select day, null, count(*), 'b' from t group by all",
    ];
    let filters = [
        "true",
        "day = 2",
        "day > 6 and k < 4",
        "k is null",
        "total > 30 or day = 0",
        "last < 'l'",
    ];
    let shapes = [
        "select day, k from A union all select k, total from B",
        "select a.day, a.last, b.total from A a left join B b on a.k = b.k and a.day = b.day + 1",
        "select day, total from A where total >= (select avg(total) from B)",
        "select k, last from A a where not exists (from B b where b.k = a.k and b.total > a.total)",
        "select (select count(*) from A), (select min(last) from B)",
        "with e as (select k, sum(total) as s from A group by k) \
         select x.k, y.s, (select count(*) from B) from e x join e y on x.k = y.k + 1",
    ];
    let mut random = fastrand::Rng::with_seed(2013);
    for (at, body) in bodies.iter().enumerate() {
        lake.run(&Model::sql(format!("c{at}").as_str(), *body))
            .await;
        for shape in shapes.iter().cycle().take(2 * shapes.len()) {
            let mut reader = || format!("(from c{at} where {})", random.choice(filters).unwrap());
            let query = shape.replace('A', &reader()).replace('B', &reader());
            let shared = format!("with c{at} as ({body}) from ({query})");
            assert_eq!(
                lake.rows(&shared).await,
                lake.rows(&query).await,
                "{shared}"
            );
        }
    }
}

#[tokio::test]
async fn joins_with_no_common_key_give_the_rows_of_a_nested_loop() {
    let lake = lake().await;
    let tests = [
        "a.k = b.k or a.v = b.v",
        "(a.k = b.v and a.id < b.id or a.name = b.name or a.v = b.k + 1) and a.day <> b.day",
        "a.k > b.k + 5",
        "a.name <> b.name and a.k < 3",
    ];
    for (test, kind) in (tests.iter()).cartesian_product(["inner", "left", "right", "semi", "anti"])
    {
        let pair = if matches!(kind, "semi" | "anti") {
            ""
        } else {
            ", b.id"
        };
        let query = |on: String| {
            format!(
                "select a.id{pair} from (from t where id % 23 = 0) a {kind} join (from t where id % 83 = 1) b on {on}"
            )
        };
        // No rule looks into a list.
        let plainly = query(format!("[{test}][1]"));
        assert_eq!(
            lake.rows(&query(test.to_string())).await,
            lake.rows(&plainly).await,
            "{plainly}"
        );
    }
}

#[tokio::test]
async fn a_text_file_that_is_read_twice_keeps_its_order() {
    let lake = Lake::new();
    let file = lake.folder.path().join("ids.csv");
    std::fs::write(file, format!("id\n{}\n", (1..=30_000).join("\n"))).unwrap();
    let query = "with c as (from 'ids.csv') select count(*) \
                 from (select id, row_number() over () as n from c) join c using (id) where n = id";
    assert_eq!(shared(&analyze(&lake, query).await), 1);
    assert_eq!(lake.rows(query).await, ["30000"]);
}

#[tokio::test]
async fn readers_that_each_need_a_few_rows_keep_their_copies() {
    let lake = lake().await;
    for query in [
        "with c as (select a.id as i, b.id as j from t a join t b using (k)) \
         select i, j from c where i = 1 union all select i, j from c where j = 2",
        "with c as (select row_number() over () as n from range(100000)) \
         (from c limit 2) union all (from c where n > 7 limit 1)",
        "with c as (select row_number() over () as n from range(100000)) \
         select exists (from c) as a, exists (from c where n > 5) as b",
    ] {
        assert_eq!(shared(&analyze(&lake, query).await), 0, "{query}");
    }
    // A limit would save an aggregate nothing.
    let query = format!("with c as ({TOTALS}) (from c limit 2) union all (from c limit 1)");
    assert_eq!(shared(&analyze(&lake, &query).await), 1);
}

#[tokio::test]
async fn what_a_recursion_does_not_change_is_computed_once() {
    let lake = lake().await;
    let query = "with recursive last as (select max(day + 0) as top from t), \
                 r(n) as (select 0 union all select n + 1 from r, last where n < top) select count(*) from r";
    assert_eq!(shared(&analyze(&lake, query).await), 1);
    assert_eq!(lake.rows(query).await, ["10"]);

    let query = "with recursive days(d) as (select 1 union all select d + 1 from days where d < 20), \
                 r(n) as (select 1 union all select d + 1 from r join days on d = n) \
                 select count(*) from r where exists (from t)";
    assert_eq!(shared(&analyze(&lake, query).await), 1);
    assert_eq!(lake.rows(query).await, ["21"]);

    // Only the limits end it.
    let query = "with recursive r(n) as (select 1 union all select n + 1 from r) \
                 (select n from r where n > 2 limit 1) union all (select row_number() over () from r limit 1)";
    assert_eq!(lake.rows(query).await, ["1", "3"]);
}
