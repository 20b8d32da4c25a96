//! Scans that joins and top-k sorts filter as they run, against the same queries over rows in memory.

use accrete::strategy::Merge;
use accrete::{FileSizes, Model};

use crate::lake::Lake;

const SIZES: FileSizes = FileSizes {
    file_rows: 1000,
    row_group_rows: 250,
    page_rows: 50,
};

/// Stores `query` as the table `name`, and keeps its rows in memory as `plain_name`.
async fn store(lake: &Lake, name: &str, query: &str) {
    let model = |query: String| {
        let model = Model::sql(name, query).incremental(Merge::new("id"));
        model.cluster_by(["id"]).file_sizes(SIZES)
    };
    lake.run(&model(query.into())).await;
    // This leaves deleted rows behind.
    lake.run(&model(format!("from ({query}) where id % 41 = 0")))
        .await;
    let rows = lake.engine.query(&format!("from {name}")).await.unwrap();
    let rows = rows.collect().await.unwrap();
    (lake.engine.register_batches(&format!("plain_{name}"), rows)).unwrap();
}

/// The keys are `dense`, far apart as `sparse`, text as `name`, and narrower as `small`.
fn keyed(key: &str, rows: u32) -> String {
    format!(
        "select id, k as dense, k * 1000000007 as sparse, 'the key number ' || k as name, k::smallint as small,
             date '2024-01-01' + k::int as day, id % 2 * 2 - 1 as sign, id * 37 % 101 as v
         from (select id, case when id % 13 > 0 then {key} end as k from range({rows}) r(id))"
    )
}

async fn lake() -> Lake {
    let lake = Lake::new();
    store(&lake, "facts", &keyed("id // 8", 3000)).await;
    store(&lake, "others", &keyed("id * 7 % 400", 600)).await;
    store(&lake, "few", &keyed("id * id % 90 + 100", 30)).await;
    lake
}

async fn assert_same(lake: &Lake, query: &str) {
    let (stored, plain) = (query.replace('#', ""), query.replace('#', "plain_"));
    assert_eq!(
        lake.rows(&stored).await,
        lake.rows(&plain).await,
        "{stored}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_give_the_rows_that_they_give_without_a_scan() {
    let lake = lake().await;
    let probes = [
        "from #facts",
        "from #facts where v > 20 and name like '%1%' and v + id > 900",
        "select K, v from #facts union all select K, id from #others",
        "select K, sum(v) as v from #facts group by K",
        "select K, count(*) as v from #facts group by rollup (K)",
        "select K, row_number() over (partition by K order by id) as v from #facts",
        "select K, row_number() over (partition by sign order by id) as v from #facts",
        "from #facts order by id desc limit 2000",
        "select a.K, b.v from #facts a join #others b using (K)",
        "select a.K, coalesce(b.v, -1) as v from #facts a left join #others b using (K)",
        "select b.K, a.v from #facts a left join #others b on a.id = b.id * 3",
        "select b.K, a.v from #facts a full join #others b on a.K = b.K",
        "from #facts a where not exists (from #others b where b.K = a.K and b.v > 50)",
        "from #facts where K not in (select K from #others where id between 1 and 13)",
    ];
    let joins = [
        "select p.K, p.v, f.id from (PROBE) p join #few f on p.K = f.K",
        "select p.K, p.v, f.id from #few f left join (PROBE) p on p.K = f.K",
        "select p.K, p.v, f.id from (PROBE) p left join #few f on p.K = f.K",
        "select K, v from (PROBE) where K in (select K from #few where v > 200)",
        "select K, v from (PROBE) where K in (select K from #few)",
        "select id from #few f where not exists (from (PROBE) p where p.K = f.K and p.v > f.v)",
        "select id, K in (select K from (PROBE)) from #few",
        "select p.K, p.v, f.id from (PROBE) p join #few f on p.K is not distinct from f.K",
    ];
    let mut keys = ["dense", "sparse", "name", "small", "day"]
        .into_iter()
        .cycle();
    for probe in probes {
        for (join, key) in joins.into_iter().zip(&mut keys) {
            assert_same(&lake, &join.replace("PROBE", probe).replace('K', key)).await;
        }
    }
    for on in [
        "p.small = f.dense",
        "p.dense = f.small",
        "p.small = f.sparse",
        "p.dense = f.dense and p.sign = f.sign",
    ] {
        assert_same(
            &lake,
            &format!("select p.id, f.id from #facts p join #few f on {on}"),
        )
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_computed_from_part_of_a_group() {
    let lake = lake().await;
    // Each group sums to zero, and its first rows alone to less. They lie in row groups of their own.
    let entries = "select id, id % 500 * 1000000007 as account, case when id < 500 then -1 else 1 end as amount,
        id % 500 as dense from range(1000) r(id)";
    store(&lake, "entries", entries).await;
    for key in ["account = f.sparse", "dense = f.dense"] {
        let sums = format!(
            "select {0}, sqrt(sum(amount)) as root from #entries group by {0}",
            key.split(' ').next().unwrap()
        );
        assert_same(
            &lake,
            &format!("select root, f.id from ({sums}) p join #few f on p.{key}"),
        )
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recursive_query_joins_other_keys_in_each_step() {
    let query = "with recursive steps(id, n) as (select 5::bigint, 0 union all
        select f.id * 3, n + 1 from steps join #facts f using (id) where n < 5) from steps";
    assert_same(&lake().await, query).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_top_k_sort_gives_the_rows_that_it_gives_without_a_scan() {
    let lake = lake().await;
    for key in ["dense", "name", "v", "day"] {
        for order in ["", "desc", "nulls first", "desc nulls first"] {
            let query = format!(
                "select id from #facts where sign > 0 order by {key} {order}, id desc limit 150"
            );
            assert_same(&lake, &query).await;
        }
    }
    let outer = "select a.id from #facts a left join #others b using (id) order by b.v nulls first, a.id limit 9";
    assert_same(&lake, outer).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_and_top_k_sorts_read_only_what_their_keys_need() {
    let lake = Lake::new();
    let sizes = FileSizes {
        file_rows: 8000,
        row_group_rows: 1000,
        page_rows: 250,
    };
    let events = "select id, id // 4 as visit, md5(id::text) as payload from range(40000) r(id)";
    let built = lake
        .run(&Model::sql("events", events).file_sizes(sizes))
        .await;
    let ids = "select id::bigint as id from (values (7), (8), (9001)) v(id)";
    lake.run(&Model::sql("wanted", ids)).await;
    let cases = [
        ("select payload from events join wanted using (id)", 3),
        ("select payload from wanted left join events using (id)", 3),
        (
            "select payload from events where visit in (from wanted)",
            12,
        ),
        (
            "select last from (select visit, max(payload) as last from events group by 1) join wanted on visit = id",
            3,
        ),
        ("select payload from events order by id desc limit 5", 5),
    ];
    for (at, (query, rows)) in cases.into_iter().enumerate() {
        let figures = lake
            .run(&Model::sql(format!("m{at}").as_str(), query))
            .await
            .figures;
        assert_eq!(figures.rows_inserted, rows, "{query}");
        // Each partition of a sort reads a row group before there is a bound.
        let share = if query.contains("limit") {
            40 / (2 + num_partitions())
        } else {
            15
        };
        assert!(
            figures.bytes_read * share <= built.figures.bytes_written || share < 2,
            "{query}: {figures:?}"
        );
    }
}

fn num_partitions() -> u64 {
    std::thread::available_parallelism().unwrap().get() as u64
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_does_not_open_the_many_files_that_lack_its_keys() {
    let lake = Lake::new();
    let files = 70.max(9 * num_partitions());
    let sizes = FileSizes {
        file_rows: 20,
        row_group_rows: 10,
        page_rows: 10,
    };
    let events = format!(
        "select id, 'kind ' || id % 3 as kind from range({}) r(id)",
        files * 20
    );
    lake.run(&Model::sql("events", events).file_sizes(sizes))
        .await;
    let kinds = "select kind, count(*) from events where id < 1380 group by kind";
    assert_eq!(
        lake.rows(kinds).await,
        ["kind 0|460", "kind 1|460", "kind 2|460"]
    );

    lake.run(&Model::sql("wanted", "select 777::bigint as id"))
        .await;
    let joined = lake
        .run(&Model::sql("joined", "from events join wanted using (id)"))
        .await
        .figures;
    let copied = lake.run(&Model::sql("copied", "from events")).await.figures;
    assert_eq!(lake.rows("from joined").await, ["777|kind 0"]);
    assert_eq!((joined.files_read, copied.rows_inserted), (2, files * 20));
    // Nearly all of such a file is its footer.
    let stored = lake.files("events", "parquet").into_iter();
    let stored: u64 = stored.map(|file| file.metadata().unwrap().len()).sum();
    assert!(
        joined.bytes_read + stored / 2 < copied.bytes_read,
        "{joined:?} of {copied:?}"
    );
}
