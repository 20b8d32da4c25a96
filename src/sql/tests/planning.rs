//! Relations, plan shapes, lone expressions, errors and depth.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Volatility, col, create_udf, lit,
};
use datafusion::physical_plan::{collect, displayable};
use datafusion::prelude::DataFrame;
use itertools::Itertools;

use super::Fixture;
use crate::sql::{Literal, Position, Relation, data_type, plan_expr};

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
        "year(ts) = 2024",
        "year(d) >= 2024",
        "date_trunc('month', tz) = date '2024-01-01'",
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
async fn repeated_names_become_distinct() {
    let fixture = Fixture::new().await;
    let frame = fixture.frame("select 1, 1, id, ID from orders").await;
    let frame = frame.unwrap();
    let names = frame.schema().fields().iter().map(|field| field.name());
    assert_eq!(names.collect_vec(), ["1", "1_1", "Id", "Id_1"]);
}

/// These would take minutes over large tables if each row met each other.
#[tokio::test]
async fn subqueries_and_asof_joins_hash_or_sort() {
    let fixture = Fixture::new().await;
    for (sql, scans) in [
        (
            "from orders o asof join events e on o.id = e.id and total >= x",
            2,
        ),
        (
            "from orders o join events e on o.id is not distinct from e.id",
            2,
        ),
        (
            "from orders o where not exists (from events e where e.id = o.id and x > total)",
            2,
        ),
        (
            "select (select count(*) from events e where e.id = o.id + 1) from orders o",
            2,
        ),
        (
            "select (select d from events e where e.id = o.id order by x limit 1) from orders o",
            2,
        ),
        ("from nested, unnest(items)", 1),
    ] {
        let frame = fixture.frame(sql).await.unwrap();
        let plan = frame.create_physical_plan().await.unwrap();
        let plan = displayable(plan.as_ref()).indent(false).to_string();
        assert!(
            !plan.contains("NestedLoop") && !plan.contains("CrossJoin"),
            "{plan}"
        );
        assert_eq!(plan.matches("DataSourceExec").count(), scans, "{plan}");
    }
}

#[tokio::test]
async fn not_in_pairs_rows_only_with_patterns_of_nulls() {
    let fixture = Fixture::new().await;
    let sql = "from range(500) t(i) where (nullif(i % 2, 0), i) not in (select nullif(j % 3, 0), j from range(400) u(j))";
    let frame = fixture.frame(sql).await.unwrap();
    let plan = frame.create_physical_plan().await.unwrap();
    let rows = collect(plan.clone(), fixture.state.task_ctx())
        .await
        .unwrap();
    assert!(rows.iter().map(|batch| batch.num_rows()).sum::<usize>() >= 100);
    let mut loops = 0;
    plan.apply(|node| {
        if node.name() == "NestedLoopJoinExec" {
            loops += 1;
            let built = node.metrics().unwrap().sum_by_name("build_input_rows");
            let probed = node.metrics().unwrap().sum_by_name("input_rows");
            assert!(built.unwrap().as_usize().min(probed.unwrap().as_usize()) <= 4);
        }
        Ok(TreeNodeRecursion::Continue)
    })
    .unwrap();
    assert!(loops > 0);
}

#[tokio::test]
async fn a_view_keeps_its_uuids() {
    let mut fixture = Fixture::new().await;
    let view = fixture
        .frame("select md5('a')::uuid as id, id::text as name")
        .await;
    let view = view.unwrap().into_unoptimized_plan();
    fixture.tables.push(("users".to_owned(), view));
    let rows = fixture.rows("select id = upper(md5('a')), name = upper(name) from users");
    assert_eq!(rows.await.unwrap(), ["true; false"]);
}

#[tokio::test]
async fn the_options_of_files_take_constants_in_every_form() {
    let fixture = Fixture::new().await;
    let sql = "from read_csv('a' || '.csv', delim => chr(9), columns = struct_pack(A := 'int'), encoding = utf8)";
    fixture.frame(sql).await.unwrap();
    let text = |text: &str| Literal::Text(text.into());
    let call = Relation::Files {
        function: Some("read_csv".into()),
        paths: vec!["a.csv".into()],
        options: vec![
            ("delim".into(), text("\t")),
            (
                "columns".into(),
                Literal::Struct(vec![("A".into(), text("int"))]),
            ),
            ("encoding".into(), text("utf8")),
        ],
    };
    assert_eq!(*fixture.asked.lock(), [call]);
}

#[tokio::test]
async fn an_error_has_a_kind_and_a_position() {
    use datafusion::common::DataFusionError::{NotImplemented, Plan};
    let fixture = Fixture::new().await;
    for (sql, is_unsupported, column) in [
        ("select nope from orders", false, 8),
        ("select 1 +", false, 11),
        ("select id::money from orders", true, 8),
        ("select id collate nocase from orders", true, 11),
        ("from generate_serie(1)", true, 6),
    ] {
        let error = fixture.rows(sql).await.unwrap_err();
        let kind = (error.find_root(), is_unsupported);
        assert!(
            matches!(kind, (NotImplemented(_), true) | (Plan(_), false)),
            "{error}"
        );
        assert_eq!(Position::of(&error), Some(Position { line: 1, column }));
    }
}

#[tokio::test]
async fn an_error_shows_its_line() {
    let fixture = Fixture::new().await;
    let error = fixture.error("select id,\n\ttotl + 1\nfrom orders").await;
    let wanted =
        "column \"totl\" not found; did you mean \"Total\"? (line 2, column 2)\n   totl + 1\n   ^";
    assert_eq!(error, wanted);
    let long = format!("select {} é nope from orders", "1 + ".repeat(100));
    let error = fixture.error(&long).await;
    let [_, line, mark] = error.lines().collect_array().unwrap();
    assert_eq!(line.chars().nth(mark.len() - 1), Some('é'));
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
        "select ordrs.id from orders",
        "with recent as (from orders) from recnt",
        "from generate_serie(3)",
        "select id from orders where id > (select max(total) from customers)",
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
        let error = fixture.error(sql).await;
        errors.extend(error.lines().next().map(str::to_owned));
    }
    insta::assert_snapshot!(errors.join("\n"), @r#"
    the SQL is empty
    syntax error: expected an expression, found ) (line 2, column 21)
    syntax error: Unterminated string literal (line 1, column 8)
    syntax error: expected an expression, found the end (line 1, column 11)
    only one statement is allowed (line 1, column 11)
    syntax error: expected a query, found drop (line 1, column 1)
    syntax error: expected a query, found insert (line 1, column 22)
    column "totl" not found; did you mean "Total"? (line 2, column 3)
    column "o.nme" not found; did you mean "Name"? (line 1, column 8)
    table "x" not found; the tables are orders (line 1, column 8)
    table "ordrs" not found; did you mean "orders"? (line 1, column 8)
    table "recnt" not found; did you mean "recent"? (line 1, column 35)
    the table function generate_serie() is not supported; did you mean generate_series? (line 1, column 6)
    "Total" is not a column of the table that the subquery aggregates, which has customerid, Name
    column "nam" not found; did you mean "Name"? (line 1, column 8)
    column "customerid" is ambiguous; write orders.CustomerId or customers.customerid (line 1, column 8)
    column "Id" must be in GROUP BY or in an aggregate, such as any_value() (line 1, column 8)
    the function lenght does not exist; did you mean length? (line 1, column 8)
    md5(value) does not take 2 arguments (line 1, column 8)
    cannot compute DATE * INTEGER; use an interval (line 1, column 8)
    cannot mix DATE and BOOLEAN in a comparison; add a cast (line 1, column 29)
    the type money is not supported (line 1, column 8)
    'fortnight' is not a unit of time; use year, quarter, month, week, day, hour, minute, second, millisecond or microsecond (line 1, column 8)
    COLLATE is not supported; compare lower() or strip_accents() of the text (line 1, column 11)
    a sample is not supported; write ORDER BY random() LIMIT n (line 1, column 22)
    read_csv() needs a quoted path or a list of them first (line 1, column 15)
    cannot cast 'a' to INTEGER
    cannot cast 'soon' to TIMESTAMP
    cannot cast '1x' to DECIMAL(4,1)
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
        .chain([chain(500, "select 1", " except ")])
    {
        let error = fixture.error(&sql).await;
        assert!(error.contains("deep"), "{error}");
    }
    let doubling = (0..60)
        .map(|i| format!("a{i} + a{i} as a{}", i + 1))
        .join(", ");
    let error = fixture.error(&format!("select 1 as a0, {doubling}")).await;
    assert!(error.contains("too large"), "{error}");
}
