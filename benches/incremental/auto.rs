//! `auto` against a rebuild and against the best hand-written model, for a day's rows and ten late ones.

use accrete::strategy::{Append, Auto, InsertOverwrite, Merge, PartitionBy};
use accrete::{Model, ModelContext, RunOptions};
use itertools::Itertools;

use crate::apart;
use crate::events::{Order, ROWS_PER_DAY, land_batch, land_corrections, land_history};
use crate::fixture::{Fixture, report, scale};

/// As many as the race has.
const NEW_ROWS: i64 = 82_191;
const LATE_ROWS: i64 = 10;
const TRIALS: usize = 7;

/// Each query, where `#` stands for the events.
const QUERIES: [(&str, &str); 3] = [
    (
        "daily_aggregate",
        "select event_date, kind, count(*) as n, sum(amount) as total from # group by all",
    ),
    (
        "dimension_join",
        "select event_id, user_id, amount, region, loaded_at from # join countries using (country)",
    ),
    (
        "latest_row",
        "select * from # qualify row_number() over (partition by event_id order by loaded_at desc) = 1",
    ),
];
const EVENTS: &str = "'landing/*.parquet'";

fn by_hand(name: &'static str, query: &'static str) -> Model {
    let table = format!("{name}_by_hand");
    let filter = match name {
        // The shortest lookback that holds the late rows.
        "daily_aggregate" => format!(
            "event_date >= (select max(event_date) - {} from {table})",
            3 * NEW_ROWS / ROWS_PER_DAY
        ),
        _ => format!("loaded_at > (select max(loaded_at) from {table})"),
    };
    let model = Model::new(table.as_str(), move |context: ModelContext| {
        let filter = if context.is_incremental() {
            &filter
        } else {
            "true"
        };
        let query = query.replace('#', &format!("(from {EVENTS} where {filter})"));
        async move { context.sql(&query).await }
    });
    match name {
        "daily_aggregate" => model.incremental(InsertOverwrite::new(vec![PartitionBy::column(
            "event_date",
        )])),
        "dimension_join" => model.incremental(Append),
        _ => model.incremental(Merge::new("event_id")),
    }
}

pub fn bench() {
    if !apart::is_wanted("auto") {
        return;
    }
    let (fixture, days) = (Fixture::new(), 150 * scale());
    land_history(&fixture.landing(), days, Order::Time);
    let countries = "select 'C' || range as country, 'R' || range % 6 as region from range(60)";
    fixture.run(&Model::sql("countries", countries), RunOptions::default());
    let models = QUERIES.map(|(name, query)| {
        [
            Model::sql(name, query.replace('#', EVENTS)).incremental(Auto),
            by_hand(name, query),
        ]
    });
    // A first build is a plain rebuild, and the quicker of the two counts.
    let rebuilds = models.each_ref().map(|pair| {
        pair.iter()
            .map(|model| fixture.run(model, RunOptions::default()).millis())
            .fold(f64::MAX, f64::min)
    });

    let first = days * ROWS_PER_DAY;
    land_batch(
        &fixture.landing(),
        first..first + NEW_ROWS,
        LATE_ROWS,
        3 * NEW_ROWS,
    );
    let median = |model: &Model| {
        let trials = (0..TRIALS).map(|_| fixture.trial(model, RunOptions::default()).millis());
        trials.sorted_by(f64::total_cmp).nth(TRIALS / 2).unwrap()
    };
    let increments = models.each_ref().map(|pair| pair.each_ref().map(median));

    fixture.expire_landing();
    land_corrections(&fixture.landing(), days, 1.0);
    let rows = (0..QUERIES.len()).map(|at| {
        let replacing = RunOptions {
            allow_deletes: true,
            ..RunOptions::default()
        };
        let all_changed = fixture.trial(&models[at][0], replacing).millis();
        let ([auto, by_hand], rebuild) = (increments[at], rebuilds[at]);
        format!(
            "{},{first},{rebuild:.0},{auto:.0},{by_hand:.0},{all_changed:.0}",
            QUERIES[at].0
        )
    });
    report(
        "auto",
        "query,rows,rebuild_ms,auto_ms,by_hand_ms,all_changed_ms",
        &rows.collect_vec(),
    );
}
