//! The library without a project, and its refusals of bad settings.

use std::sync::Arc;

use accrete::datafusion::arrow::array::AsArray;
use accrete::datafusion::arrow::datatypes::{DataType, Int64Type};
use accrete::datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use accrete::datafusion::prelude::{SessionContext, col, lit};
use accrete::strategy::{
    Append, DeleteInsert, Granularity, InsertOverwrite, Key, Merge, PartitionBy, UpdateColumns,
};
use accrete::{Model, ModelContext, RunOptions, TableName};

use crate::lake::{Lake, lines};

#[tokio::test]
async fn a_model_reads_registered_data_and_functions_and_is_served_to_another_session() {
    let lake = Lake::new();
    let double = |arguments: &[ColumnarValue]| {
        let values = arguments[0].to_array(1)?;
        Ok(ColumnarValue::Array(Arc::new(
            values
                .as_primitive::<Int64Type>()
                .unary::<_, Int64Type>(|value| value * 2),
        )))
    };
    lake.engine.register_udf(create_udf(
        "twice",
        vec![DataType::Int64],
        DataType::Int64,
        Volatility::Immutable,
        Arc::new(double),
    ));
    let own = SessionContext::new();
    lake.engine.register_dataframe(
        "Input",
        own.sql("select value as id from range(4)").await.unwrap(),
    );
    let model = Model::new("marts.doubled", |context: ModelContext| async move {
        let rows = context.sql("select twice(id) as id from input").await?;
        Ok(if context.this()?.is_some() {
            rows.filter(col("id").eq(lit(6)))?
        } else {
            rows
        })
    });
    let model = model.incremental(Append);
    lake.run(&model).await;

    lake.engine.serve(&own).await.unwrap();
    let served = async || {
        lines(
            own.sql("select id from lake.marts.doubled where id > 2")
                .await
                .unwrap(),
        )
        .await
    };
    assert_eq!(served().await, ["4", "6"]);
    lake.run(&model).await;
    assert_eq!(served().await, ["4", "6", "6"]);
    lake.engine
        .run_with(
            &model,
            RunOptions {
                full_refresh: true,
                ..RunOptions::default()
            },
        )
        .await
        .unwrap();
    assert_eq!(served().await, ["4", "6"]);
}

#[tokio::test]
async fn predicates_take_each_of_dbts_aliases() {
    let rows = |v: u8| format!("select 1 as id, {v} as v, now()::timestamp as session_start");
    for alias in [
        "DBT_INTERNAL_DEST.",
        "DBT_INCREMENTAL_TARGET.",
        "dbt_internal_target.",
        "",
    ] {
        let lake = Lake::new();
        let key = Key::from("id").predicates(vec![format!(
            "{alias}session_start > dateadd(day, -7, current_date)"
        )]);
        lake.run(&Model::sql("t", rows(0))).await;
        assert_eq!(
            lake.run(&Model::sql("t", rows(1)).incremental(Merge::new(key.clone())))
                .await
                .figures
                .rows_updated,
            1
        );
        assert_eq!(
            lake.run(&Model::sql("t", rows(2)).incremental(DeleteInsert::new(key)))
                .await
                .figures
                .rows_deleted,
            1
        );
    }
}

#[tokio::test]
async fn predicates_may_hold_subqueries_and_name_the_batch() {
    let lake = Lake::new();
    let rows = |v: &str| format!("select range as id, range as n, '{v}' as v from range(3)");
    lake.run(&Model::sql("t", rows(""))).await;
    for predicate in [
        "DBT_INTERNAL_DEST.n in (select n from t)",
        "DBT_INTERNAL_DEST.n >= (select min(n) from DBT_INTERNAL_SOURCE)",
        "DBT_INTERNAL_DEST.n <= DBT_INTERNAL_SOURCE.n",
    ] {
        let merge = Merge::new(Key::from("id").predicates(vec![predicate.into()]));
        assert_eq!(
            lake.run(&Model::sql("t", rows(predicate)).incremental(merge))
                .await
                .figures
                .rows_updated,
            3,
            "{predicate}"
        );
    }
}

#[tokio::test]
async fn overwrites_follow_the_calendar() {
    let times = [
        "1969-12-31 23:59:59",
        "2024-01-31 23:30:00",
        "2024-02-01 00:00:00",
        "2024-02-29 23:00:00",
        "2024-02-29 23:59:59",
        "2024-03-01 00:00:00",
    ];
    let all = format!(
        "select cast(x as timestamp) as at, cast(x as date) as day from (values ('{}')) v(x)",
        times.join("'), ('")
    );
    let one = "select timestamp '2024-02-29 23:10:00' as at, date '2024-02-29' as day";
    for (unit, replaced) in [
        (Granularity::Hour, 2),
        (Granularity::Day, 2),
        (Granularity::Month, 3),
        (Granularity::Year, 5),
    ] {
        for column in ["at", "day"] {
            let lake = Lake::new();
            let overwrite = InsertOverwrite::new(vec![PartitionBy::time(column, unit)]);
            lake.run(&Model::sql("t", &all).incremental(overwrite.clone()))
                .await;
            assert_eq!(
                lake.run(&Model::sql("t", one).incremental(overwrite))
                    .await
                    .figures
                    .rows_deleted,
                replaced,
                "{column} {unit:?}"
            );
        }
    }
}

#[tokio::test]
async fn bad_settings_fail_the_first_run_and_name_their_cause() {
    let model = || Model::sql("t", "select 1 as id, 'a' as label");
    let cases = [
        (model().incremental(Merge::new("idd")), "unique_key \"idd\""),
        (
            model().incremental(DeleteInsert::new(Key::new(["id", "nope"]))),
            "unique_key \"nope\"",
        ),
        (
            model().incremental(Merge::new("'id'")),
            "does not follow from a row's columns",
        ),
        (
            model().incremental(Merge::new("id").keep_latest_by("at")),
            "keep_latest_by \"at\"",
        ),
        (
            model().incremental(Merge::new("id").update(UpdateColumns::Only(vec!["lable".into()]))),
            "columns: id, label",
        ),
        (
            model().incremental(InsertOverwrite::new(vec![])),
            "needs partition_by",
        ),
        (
            model().incremental(InsertOverwrite::new(vec![PartitionBy::time(
                "label",
                Granularity::Day,
            )])),
            "is varchar",
        ),
        (
            model().incremental(InsertOverwrite::new(vec![PartitionBy::range("id", 0, 0)])),
            "interval above zero",
        ),
        (model().cluster_by(["day"]), "cluster_by \"day\""),
    ];
    let lake = Lake::new();
    for (model, words) in cases {
        let message = lake.refusal(&model).await;
        assert!(message.contains(words), "{message}");
        assert!(!lake.table_folder("t").exists());
    }
}

#[test]
fn no_name_leads_out_of_the_lake() {
    for name in ["..", "a/b", "a\\b", "", " ", "a\n"] {
        assert!(TableName::new("db", "main", name).is_err(), "{name:?}");
    }
}

#[tokio::test]
async fn the_latest_row_stays_even_where_few_columns_are_updated() {
    let lake = Lake::new();
    let merge = Merge::new("id")
        .keep_latest_by("t")
        .update(UpdateColumns::Only(vec!["v".into()]));
    for (t, v) in [(1, "first"), (5, "new"), (3, "stale")] {
        lake.run(
            &Model::sql("t", format!("select 1 as id, {t} as t, '{v}' as v"))
                .incremental(merge.clone()),
        )
        .await;
    }
    assert_eq!(lake.rows("from t").await, ["1|5|new"]);
}

#[tokio::test]
async fn the_usual_mistakes_with_a_high_water_mark_are_named() {
    let lake = Lake::new();
    let model = |filter| {
        Model::sql(
            "t",
            format!("select range as renamed from range(3) where {filter}"),
        )
        .incremental(Merge::new("renamed"))
    };
    lake.run(&model("false")).await;
    let stuck = lake
        .run(&model("range > (select max(renamed) from t)"))
        .await;
    assert_eq!(stuck.warnings[0], accrete::Warning::StillEmpty);
    let message = lake
        .refusal(&model("range > (select max(range) from t)"))
        .await;
    assert!(
        message.contains("\"range\" is not a column") && message.contains("renamed"),
        "{message}"
    );
}
