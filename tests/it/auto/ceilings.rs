//! Each rule reads a small part of what the first build read, and keeps within the memory limit.

use accrete::chrono::{NaiveDateTime, TimeDelta};
use accrete::strategy::{Append, RefreshMode};
use accrete::{Action, FileSizes, Memory, Model};

use crate::lake::{Lake, block_on};

const SIZES: FileSizes = FileSizes {
    file_rows: 10_000,
    row_group_rows: 2500,
    page_rows: 500,
};
const ROWS: u32 = 60_000;
const LATE_ROW: &str = "insert into sales values (60000, '2024-01-20', 7, 3, 5, 123456.78)";
/// The row is neither the least nor the greatest in anything.
const CORRECTION: &str = "update sales set amount = 500000 where id = 60000";

/// A thousand sales a day. Customers, shops and products are scattered over all of them.
async fn shop(lake: &Lake) {
    let sales = format!(
        "select range as id, date '2024-01-01' + (range // 1000)::int as day, (hash(range, 1) % 500)::int as customer, \
         (hash(range, 2) % 10)::int as shop, (hash(range, 3) % 50)::int as product, \
         (hash(range, 4) % 100000000 * 0.01)::decimal(12, 2) as amount from range({ROWS})"
    );
    let sales = Model::sql("sales", sales).incremental(Append);
    lake.run(&sales.file_sizes(SIZES)).await;
    lake.execute(
        "create table shops as select range::int as shop, range % 3 as region from range(10);
         create table products as select range::int as product, range % 7 as brand from range(50);
         create table customers as select range::int as customer, range % 2 as tier from range(500)",
    )
    .await;
}

fn model(query: &str) -> Model {
    let model = Model::sql("m", query).file_sizes(SIZES);
    model.refresh_mode(RefreshMode::Incremental)
}

/// The bytes that an increment reads.
async fn refresh(lake: &Lake, query: &str) -> u64 {
    let outcome = lake.run(&model(query)).await;
    let is_increment = matches!(outcome.action, Action::Incremented { .. });
    assert!(is_increment, "{query}: {:?}", outcome.action);
    assert_eq!(lake.rows("from m").await, lake.rows(query).await, "{query}");
    outcome.figures.bytes_read
}

/// After each of `changes`, a refresh reads at most a fifth of what the first build did.
fn follows(query: &str, changes: &[&str]) {
    block_on(async {
        let lake = Lake::new();
        shop(&lake).await;
        let whole = lake.run(&model(query)).await.figures.bytes_read;
        for change in changes {
            lake.execute(change).await;
            let read = refresh(&lake, query).await;
            assert!(read <= whole / 5, "{change}: {read} of {whole} bytes");
        }
    });
}

#[test]
fn a_grand_total() {
    let query = "select count(*) as n, sum(amount) as total, avg(amount) as mean from sales";
    follows(query, &[LATE_ROW, CORRECTION]);
}

#[test]
fn a_lifetime_total() {
    let query = "select customer, sum(amount) as total from sales group by customer";
    follows(query, &[LATE_ROW, CORRECTION]);
}

#[test]
fn min_and_max_under_deletes() {
    let by_shop = "select shop, min(amount) as least, max(amount) as most from sales group by shop";
    follows(by_shop, &[LATE_ROW, "delete from sales where id = 60000"]);
    // A group that loses its extreme is read again, and no other.
    let record = "insert into sales values (60000, '2024-01-20', 7, 3, 5, 9999999)";
    let by_day = "select day, max(amount) as most from sales group by day";
    follows(by_day, &[record, "delete from sales where id = 60000"]);
}

#[test]
fn a_count_of_distinct_values() {
    let query =
        "select shop, count(distinct product) as n, sum(amount) as total from sales group by shop";
    let only_sale = "insert into sales values (60000, '2024-01-20', 7, 3, 99, 1)";
    follows(query, &[only_sale, "delete from sales where id = 60000"]);
}

#[test]
fn a_rollup() {
    let query =
        "select shop, product, sum(amount) as total from sales group by rollup (shop, product)";
    follows(query, &[LATE_ROW, CORRECTION]);
}

#[test]
fn a_top_k_that_gains_and_loses_its_first_row() {
    let record = "insert into sales values (60000, '2024-01-20', 7, 3, 5, 9999999)";
    let query = "from sales order by amount desc, id limit 20";
    follows(query, &[record, CORRECTION]);
}

#[test]
fn a_scalar_subquery() {
    let above = "from sales where amount > (select max(amount) - 1000 from sales)";
    follows(above, &[LATE_ROW, CORRECTION]);
    let shares = "select shop, sum(amount) / (select sum(amount) from sales) as share from sales group by shop";
    follows(shares, &[LATE_ROW]);
}

#[test]
fn a_not_in_whose_subquery_changes() {
    let query = "select shop, shop::bigint + 59995 not in (select id from sales where amount > 0) as is_free from shops";
    block_on(async {
        let lake = Lake::new();
        shop(&lake).await;
        lake.run(&model(query)).await;
        lake.execute(LATE_ROW).await;
        // The amounts alone take over three bytes for each row.
        let read = refresh(&lake, query).await;
        assert!(read < u64::from(2 * ROWS), "{read} bytes");
    });
}

#[test]
fn a_star_whose_tables_all_change() {
    let query = "select region, brand, tier, sum(amount) as total from sales
                 join shops using (shop) join products using (product) join customers using (customer) group by all";
    let all = "insert into shops values (10, 1); insert into products values (50, 1); insert into customers values (500, 1);
               insert into sales values (60001, '2024-01-20', 500, 10, 50, 1)";
    follows(query, &[LATE_ROW, all]);
}

#[test]
fn a_window_that_slides_with_the_date() {
    block_on(async {
        let (lake, today) = (Lake::new(), "2024-02-20T09:00:00".parse::<NaiveDateTime>());
        let query = "select shop, sum(amount) as total from sales where day > current_date - 50 group by shop";
        shop(&lake).await;
        lake.set_clock(today.unwrap());
        let whole = lake.run(&model(query)).await.figures.bytes_read;
        lake.set_clock(today.unwrap() + TimeDelta::hours(1));
        let figures = lake.run(&model(query)).await.figures;
        assert_eq!((figures.files_read, figures.bytes_written), (0, 0));
        lake.set_clock(today.unwrap() + TimeDelta::days(1));
        let read = refresh(&lake, query).await;
        assert!(read <= whole / 5, "{read} of {whole} bytes");
    });
}

#[test]
fn state_and_changes_larger_than_the_memory_limit() {
    block_on(async {
        let (mut lake, memory) = (Lake::new(), Memory::new("1MB".parse().unwrap()));
        shop(&lake).await;
        lake.engine = lake.engine.clone().with_memory(&memory);
        let query = "select md5((id % 10000)::text) as key, region, sum(amount) as total, max(day) as latest
                     from sales join shops using (shop) where shop >= 0 group by all";
        lake.run(&model(query)).await;
        lake.execute("update sales set amount = 1 where id % 3 = 0")
            .await;
        // So many changed rows cannot be compared within the limit, and the run falls back.
        lake.run(&model(query)).await;
        lake.execute("insert into sales (from sales where id % 2 = 0)")
            .await;
        let before = memory.bytes_spilled();
        refresh(&lake, query).await;
        assert!(memory.bytes_spilled() > before);
        lake.execute(LATE_ROW).await;
        refresh(&lake, query).await;
        assert_eq!(memory.bytes_held(), 0);
    });
}
