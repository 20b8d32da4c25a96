//! Embeds accrete in a program: Arrow data in, a UDF, an incremental merge, and the result served
//! to the program's own DataFusion session.
//!
//! Run it with `cargo run --example embed`.

use std::sync::Arc;

use accrete::datafusion::arrow::array::{
    ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringArray,
};
use accrete::datafusion::arrow::datatypes::{DataType, Float64Type};
use accrete::datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use accrete::datafusion::prelude::SessionContext;
use accrete::strategy::Merge;
use accrete::{Engine, Model, ModelContext};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let lake = tempfile::tempdir()?;
    let engine = Engine::open(lake.path())?.with_defaults("plant", "main");
    engine.register_udf(celsius());

    // A model is a function of the table's current version, so it can ask what is new.
    let latest = Model::new("latest", |context: ModelContext| async move {
        let mut query =
            "select sensor, tick, celsius(fahrenheit) as celsius from readings".to_owned();
        if context.is_incremental() {
            query += " where tick > (select max(tick) from latest)";
        }
        context.sql(&query).await
    })
    .incremental(Merge::new("sensor").keep_latest_by("tick"))
    .cluster_by(["sensor"]);

    let morning = [
        ("boiler", 1, 194.0),
        ("intake", 2, 50.0),
        ("boiler", 3, 203.0),
    ];
    let evening = [
        ("boiler", 3, 203.0),
        ("intake", 4, 59.0),
        ("outlet", 5, 104.0),
    ];
    for rows in [morning, evening] {
        engine.register_batches("readings", vec![readings(&rows)?])?;
        let figures = engine.run(&latest).await?.figures;
        println!(
            "{} inserted, {} updated",
            figures.rows_inserted, figures.rows_updated
        );
    }

    let session = SessionContext::new();
    engine.serve(&session).await?;
    session
        .sql("select * from plant.main.latest order by sensor")
        .await?
        .show()
        .await?;
    Ok(())
}

fn celsius() -> ScalarUDF {
    let convert = |arguments: &[ColumnarValue]| {
        let fahrenheit = arguments[0].to_array(1)?;
        let celsius: Float64Array = fahrenheit
            .as_primitive::<Float64Type>()
            .unary(|degrees| (degrees - 32.0) * 5.0 / 9.0);
        Ok(ColumnarValue::Array(Arc::new(celsius)))
    };
    create_udf(
        "celsius",
        vec![DataType::Float64],
        DataType::Float64,
        Volatility::Immutable,
        Arc::new(convert),
    )
}

fn readings(rows: &[(&str, i64, f64)]) -> accrete::Result<RecordBatch> {
    let columns: [(_, ArrayRef); 3] = [
        (
            "sensor",
            Arc::new(StringArray::from_iter_values(rows.iter().map(|row| row.0))),
        ),
        (
            "tick",
            Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1))),
        ),
        (
            "fahrenheit",
            Arc::new(Float64Array::from_iter_values(rows.iter().map(|row| row.2))),
        ),
    ];
    Ok(RecordBatch::try_from_iter(columns)?)
}
