//! Relations, plan shapes, lone expressions, errors and depth.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Volatility, col, create_udf, lit,
};
use datafusion::prelude::DataFrame;
use itertools::Itertools;

use super::Fixture;
use crate::sql::{Literal, Relation, data_type, plan_expr};

#[tokio::test]
async fn each_relation_is_resolved_once_and_no_cte() {
    let fixture = Fixture::new().await;
    let sql = "with c as (select id from Main.Orders) select 1 from c, main.ORDERS, 'a/b.parquet', \"x.CSV\",
        READ_CSV(['p', 'q'], Header = true, skip := -1, types = {'a': 'int'}, names = ['n']) where b.id = 1; -- done";
    fixture.frame(sql).await.unwrap();
    let text = |text: &str| Literal::Text(text.into());
    let file = |path: &str| Relation::Files {
        function: None,
        paths: vec![path.into()],
        options: vec![],
    };
    let call = Relation::Files {
        function: Some("read_csv".into()),
        paths: vec!["p".into(), "q".into()],
        options: vec![
            ("header".into(), Literal::Bool(true)),
            ("skip".into(), Literal::Number("-1".into())),
            (
                "types".into(),
                Literal::Struct(vec![("a".into(), text("int"))]),
            ),
            ("names".into(), Literal::List(vec![text("n")])),
        ],
    };
    let name = Relation::Name(vec!["Main".into(), "Orders".into()]);
    assert_eq!(
        *fixture.asked.lock(),
        [name, file("a/b.parquet"), file("x.CSV"), call]
    );
}

#[tokio::test]
async fn a_high_water_mark_is_a_plain_max_over_the_scan() {
    let frame = Fixture::new()
        .await
        .frame("select max(ID) from main.orders")
        .await
        .unwrap();
    insta::assert_snapshot!(frame.logical_plan(), @r"
    Projection: max(orders.Id) AS max(ID)
      Aggregate: groupBy=[[]], aggr=[[max(orders.Id)]]
        SubqueryAlias: orders
          TableScan: orders
    ");
}

#[tokio::test]
async fn comparisons_with_constants_end_as_column_against_literal() {
    let fixture = Fixture::new().await;
    for condition in [
        "ts > '2024-01-01'",
        "ts >= date '2024-01-01'",
        "ts > now() - interval 3 day",
        "ts::date = '2024-01-02'",
        "tz > timestamp '2024-01-01'",
        "tz >= current_date",
        "ms > timestamp '2024-01-01 00:00:00.0005'",
        "ns > timestamp '2024-01-01'",
        "d >= current_date - 3",
        "d > timestamp '2024-01-01 10:00:00'",
        "d > dateadd(day, -7, current_date)",
        "d >= date_trunc('month', now())",
        "d between date '2024-01-01' and '2024-01-07'",
        "id > 1 + 1",
        "small > 5::bigint",
        "u > 1",
        "x > 1.5",
        "total > 1",
    ] {
        let sql = format!(
            "select 1 from events, (select id as small, total from orders) where {condition}"
        );
        let plan = fixture
            .frame(&sql)
            .await
            .unwrap()
            .into_optimized_plan()
            .unwrap();
        let mut filters = 0;
        plan.apply(|node| {
            if let LogicalPlan::Filter(filter) = node {
                filters += 1;
                let prunes = split_conjunction(&filter.predicate).iter().all(|term| {
                    matches!(term, Expr::BinaryExpr(term)
                        if term.left.try_as_col().is_some() && term.right.as_literal().is_some())
                });
                assert!(
                    prunes && matches!(*filter.input, LogicalPlan::TableScan(_)),
                    "{condition}\n{plan}"
                );
            }
            Ok(TreeNodeRecursion::Continue)
        })
        .unwrap();
        assert_eq!(filters, 1, "{condition}\n{plan}");
    }
}

#[tokio::test]
async fn a_lone_expression_sees_real_columns_in_any_case() {
    let fixture = Fixture::new().await;
    let side = |alias| {
        LogicalPlanBuilder::from(fixture.tables[0].1.clone())
            .alias(alias)
            .unwrap()
    };
    let both =
        side("\"DBT_INTERNAL_DEST\"").cross_join(side("dbt_internal_source").build().unwrap());
    let both = DataFrame::new(fixture.state.clone(), both.unwrap().build().unwrap());
    let plan = |sql| plan_expr(&fixture.state, sql, both.schema(), &fixture);

    let sql = "dbt_internal_dest.ID / 2 > DBT_INTERNAL_SOURCE.id
        and dbt_internal_dest.id in (select id from events)";
    let matches = both.clone().filter(plan(sql).await.unwrap()).unwrap();
    assert_eq!(matches.count().await.unwrap(), 1);
    assert!(
        plan("total > 1")
            .await
            .unwrap_err()
            .to_string()
            .contains("ambiguous")
    );
}

#[tokio::test]
async fn a_callers_functions_and_frames_keep_their_meaning() {
    let mut fixture = Fixture::new().await;
    let int = DataType::Int64;
    let same = create_udf(
        "SameValue",
        vec![int.clone()],
        int,
        Volatility::Immutable,
        Arc::new(|args| Ok(args[0].clone())),
    );
    fixture.state.register_udf(Arc::new(same)).unwrap();
    let halves = LogicalPlanBuilder::from(fixture.tables[2].1.clone())
        .project([(col("id") / lit(2)).alias("half")]);
    fixture
        .tables
        .push(("halves".into(), halves.unwrap().build().unwrap()));
    let rows = fixture
        .rows("select samevalue(half), SAMEVALUE(7) from halves order by 1")
        .await;
    assert_eq!(rows.unwrap(), ["0; 7", "1; 7", "1; 7"]);
}

#[tokio::test]
async fn units_may_be_bare_or_quoted() {
    let sql = "select dateadd(day, -7, d), DATEADD('Month', id, ts), datediff(HOUR, d, ts) from events where id = 2";
    let rows = Fixture::new().await.rows(sql).await.unwrap();
    assert_eq!(rows, ["2023-12-26 00:00:00; 2024-03-02 12:30:00.25; 12"]);
}

#[tokio::test]
async fn expressions_are_named_by_their_text() {
    let frame = Fixture::new()
        .await
        .frame("select 1, 1, count(*), sum(id)+1 from orders")
        .await
        .unwrap();
    let names = frame
        .schema()
        .fields()
        .iter()
        .map(|field| field.name())
        .collect_vec();
    assert_eq!(names, ["1", "1_1", "count(*)", "sum(id) + 1"]);
}

#[test]
fn type_names() {
    assert_eq!(
        data_type("DECIMAL(10,2)").unwrap(),
        DataType::Decimal128(10, 2)
    );
    assert_eq!(data_type("text").unwrap(), DataType::Utf8View);
    assert_eq!(
        data_type("timestamptz").unwrap(),
        DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
    );
    for wrong in ["", "decimal(50)", "decimal(2,3)", "int; select 1", "money"] {
        assert!(data_type(wrong).is_err(), "{wrong}");
    }
}

#[tokio::test]
async fn errors_are_short_and_placed() {
    let fixture = Fixture::new().await;
    let mut errors = Vec::new();
    for sql in [
        "-- nothing",
        "select id,\n  from orders where )",
        "select 'open",
        "select 1 +",
        "select 1; select 2",
        "drop table orders",
        "with a as (select 1) insert into orders select 1",
        "select id,\n  totl from orders",
        "select o.nme from customers o",
        "select x.id from orders",
        "select nam from orders, events, customers",
        "select customerid from orders, customers",
        "select id, count(*) from orders",
        "select lenght('a')",
        "select md5(1, 2)",
        "select d * 2 from events",
        "select id from events where d > true",
        "select id::money from orders",
        "select date_trunc('fortnight', d) from events",
        "select id collate nocase from orders",
        "select * from orders tablesample (10)",
        "select * from read_csv(1)",
        "select \"note text\"::int from orders",
        "select 'soon'::timestamp",
        "select '1x'::decimal(4, 1)",
        "select 2147483647 + id from orders",
    ] {
        errors.push(fixture.error(sql).await);
    }
    insta::assert_snapshot!(errors.join("\n"), @r#"
    the SQL is empty
    syntax error: expected an expression, found ) (line 2, column 21)
    syntax error: Unterminated string literal (line 1, column 8)
    syntax error: expected an expression, found the end
    only one statement is allowed (line 1, column 11)
    syntax error: expected SELECT, VALUES, or a subquery in the query body, found drop (line 1, column 1)
    only a query can be run, not INSERT INTO orders SELECT 1
    column "totl" not found; the columns are Id, CustomerId, Total, Note Text (line 2, column 3)
    column "o.nme" not found; the columns are customerid, Name (line 1, column 8)
    table "x" not found; the tables are orders (line 1, column 8)
    column "nam" not found; the nearest of 14 are Name, ns, Id, id, d (line 1, column 8)
    column "customerid" is ambiguous; write orders.CustomerId or customers.customerid (line 1, column 8)
    'orders.Id' must appear in GROUP BY clause because it's not an aggregate expression (line 1, column 8)
    Invalid function 'lenght'. Did you mean 'length'? (line 1, column 8)
    No function matches the given name and argument types 'md5(Int64, Int64)'. You might need to add explicit type casts.
    cannot compute Date32 * Int64; use an interval
    Cannot infer common argument type for comparison operation Date32 > Boolean
    the type money is not supported (line 1, column 8)
    'fortnight' is not a unit of time; use year, quarter, month, week, day, hour, minute, second, millisecond or microsecond
    not supported: Collate
    samples, versions and ordinality are not supported (line 1, column 15)
    read_csv() needs a quoted path or a list of them first (line 1, column 15)
    cannot cast 'a' to Int32
    Parser error: Error parsing timestamp from 'soon': timestamp must contain at least 10 characters
    Cast error: Cannot cast string '1x' to value of Decimal128(38, 10) type
    Arithmetic overflow: Overflow happened on: 2147483647 + 1
    "#);
}

#[tokio::test]
async fn deep_sql_runs_or_is_refused() {
    let fixture = Fixture::new().await;
    let chain = |n: usize, term: &str, op: &str| vec![term; n].join(op);
    let ctes = |n: usize| {
        (0..n)
            .map(|i| format!("c{} as (select id + 1 as id from c{i})", i + 1))
            .join(", ")
    };
    let queries = |nesting: usize, steps: usize| {
        [
            format!("select {} from orders", chain(nesting, "id", " + ")),
            format!(
                "select {}id{} from orders",
                "abs(".repeat(nesting),
                ")".repeat(nesting)
            ),
            format!(
                "{}from orders{}",
                "from (".repeat(nesting / 2),
                ")".repeat(nesting / 2)
            ),
            format!("with c0 as (from orders), {} from c{steps}", ctes(steps)),
        ]
    };
    let chains = [
        format!("select {} from customers", chain(300, "name", " || ")),
        format!(
            "select id from orders where {}",
            (0..300).map(|i| format!("id > {i}")).join(" or ")
        ),
        chain(220, "select 1", " union all "),
    ];
    for sql in queries(120, 85).into_iter().chain(chains) {
        assert!(!fixture.rows(&sql).await.unwrap().is_empty());
    }
    for sql in queries(20_000, 1000)
        .into_iter()
        .chain([chain(1500, "select 1", " union ")])
    {
        let error = fixture.error(&sql).await;
        assert!(error.contains("deep"), "{error}");
    }
}
