//! Joins run in an order that keeps their results small, whatever order the query lists them in.

use accrete::{FileSizes, Model, RunOptions};
use itertools::Itertools;

use crate::lake::{Lake, block_on};

const SALES: u64 = 60_000;
const SIZES: FileSizes = FileSizes {
    file_rows: 10_000,
    row_group_rows: 5000,
    page_rows: 5000,
};

/// Two years of sales, a calendar of 55 years, and the tables that the sales refer to.
async fn shop() -> Lake {
    let lake = Lake::new();
    let tables = [
        (
            "sales",
            "select id, id % 2000 as customer, id % 499 as item, 10000 + id % 730 as day, id % 7 as amount from range(60000) r(id)",
        ),
        (
            "days",
            "select id, id // 365 as year from range(20000) r(id)",
        ),
        (
            "items",
            "select id, 'brand ' || id % 100 as brand from range(499) r(id)",
        ),
        (
            "customers",
            "select id, id % 25 as nation, md5(id::text) as email from range(2000) r(id)",
        ),
        (
            "nations",
            "select id, 'nation ' || id as name from range(25) r(id)",
        ),
        (
            "returns",
            "select id * 10 as sale, 'broken' as reason from range(6000) r(id)",
        ),
    ];
    for (name, rows) in tables {
        lake.run(&Model::sql(name, rows).file_sizes(SIZES)).await;
    }
    lake
}

/// The most rows that any join of the query gives, and the most that any builds on.
async fn largest(lake: &Lake, query: &str) -> (u64, u64) {
    let (model, options) = (Model::sql("m", query), RunOptions::default());
    let explained = lake.engine.explain_analyze(&model, &options).await;
    let analysis = explained.unwrap().analysis.unwrap();
    let operators = analysis
        .plans
        .iter()
        .flat_map(|it| &it.operators)
        .collect_vec();
    let joins = || operators.iter().positions(|it| it.name.contains("Join"));
    let rows = |from: usize| operators[from..].iter().find_map(|it| it.rows).unwrap();
    let built = joins().map(|at| rows(at + 1)).max().unwrap();
    (joins().map(rows).max().unwrap(), built)
}

#[test]
fn the_most_selective_join_comes_first_and_small_sides_build() {
    block_on(async {
        let lake = shop().await;
        // One brand is a hundredth of the sales. One year is less of the calendar, but half of the sales.
        let conditions = "s.day = d.id and s.item = i.id and s.customer = c.id and d.year = 28 and i.brand = 'brand 7'";
        for from in [
            "days d, customers c, items i, sales s",
            "sales s, customers c, days d, items i",
        ] {
            let query = format!("select s.id, c.email from {from} where {conditions}");
            let (given, built) = largest(&lake, &query).await;
            assert!(
                given < SALES / 90 && built <= 2000,
                "{from}: {given}, {built}"
            );
        }

        let chained = "with enriched as (
                select s.id, s.item, upper(c.email) as email, r.reason from sales s
                left join customers c on c.id = s.customer left join returns r on r.sale = s.id)
            select e.* from enriched e join items i on i.id = e.item where i.brand = 'brand 7'";
        assert!(largest(&lake, chained).await.0 < SALES / 90);

        let subquery = "select s.id, c.email from sales s join customers c on c.id = s.customer
            where c.nation in (select id from nations where name = 'nation 3')";
        assert_eq!(largest(&lake, subquery).await, (SALES / 25, 2000 / 25));
    });
}

#[test]
fn rows_are_summed_before_they_are_joined_to_text() {
    block_on(async {
        let lake = shop().await;
        let query = "select c.email, count(*) as n, sum(s.amount * s.item) as total
            from sales s join customers c on c.id = s.customer group by all";
        assert_eq!(largest(&lake, query).await, (2000, 2000));
        let found = lake
            .rows(&format!("select sum(n), sum(total) from ({query})"))
            .await;
        assert_eq!(
            found,
            lake.rows("select count(*), sum(amount * item) from sales")
                .await
        );
    });
}

#[test]
fn a_product_that_may_overflow_is_not_summed_before_the_join_that_drops_its_row() {
    block_on(async {
        let lake = shop().await;
        // The one large amount is in a file whose footer is not sampled, and has no customer.
        let rows = "select id, if(id = 25000, 2000, customer) as customer, if(id = 25000, 1::bigint << 62, 1) as amount
            from sales order by id";
        lake.run(&Model::sql("odd", rows).file_sizes(SIZES)).await;
        let query = "select sum(total) from (select c.email, sum(o.amount * 4) as total
            from odd o join customers c on c.id = o.customer group by all)";
        assert_eq!(lake.rows(query).await, [(4 * (SALES - 1)).to_string()]);
    });
}
