//! Grouping by dictionary codes against the same query over rows in memory.

use accrete::datafusion::physical_plan::displayable;
use accrete::datafusion::prelude::DataFrame;
use accrete::strategy::Merge;
use accrete::{FileSizes, Model};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::lake::{Lake, block_on, lines, seeded};

const SIZES: FileSizes = FileSizes {
    file_rows: 400,
    row_group_rows: 200,
    page_rows: 50,
};

/// The query as two cores would run it, in batches smaller than a row group.
async fn planned(lake: &Lake, query: &str) -> DataFrame {
    let (mut state, plan) = lake.engine.query(query).await.unwrap().into_parts();
    *state.config_mut() = (state.config().clone())
        .with_target_partitions(2)
        .with_batch_size(16);
    DataFrame::new(state, plan)
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn groups_by_codes_equal_groups_by_text(
        loads in vec((1..4u32, 2..9u32, 1..90u32), 1..4),
        cut in 0..800u32,
    ) {
        block_on(async {
            let lake = Lake::new();
            for (load, (step, kinds, run)) in loads.into_iter().enumerate() {
                // Later loads leave dead rows. Kinds come in runs, and one has no amounts at all.
                let kind = format!("(range // {run} % {kinds})");
                let query = format!(
                    "select range as id, case {kind} when 0 then null when 2 then '' else 'kind number ' || {kind} end as kind, \
                     case when {kind} <> 3 then ((range + {load}) * 0.01)::decimal(12, 2) end as amount \
                     from range(0, 800, {})",
                    if load == 0 { 1 } else { step * 2 + 1 },
                );
                let query = format!("{query} union all select 800 + range, 'rare', 1 from range(200)");
                let model = Model::sql("t", query).incremental(Merge::new("id"));
                lake.run(&model.cluster_by(["id"]).file_sizes(SIZES)).await;
            }
            let all = lake.engine.query("from t").await.unwrap().collect().await.unwrap();
            lake.engine.register_batches("plain", all).unwrap();
            for query in [
                "select kind, count(*), count(amount), sum(amount), max(id + 1) from this group by kind".to_owned(),
                format!("select kind, min(amount), sum(id) from this where id % 800 > {cut} group by kind"),
                "select kind, count(kind), min(kind) from this where kind <> '' group by kind".to_owned(),
                "select distinct kind from this".to_owned(),
            ] {
                let coded = lines(planned(&lake, &query.replace("this", "t")).await).await;
                assert_eq!(coded, lake.rows(&query.replace("this", "plain")).await, "{query}");
            }
        });
    }
}

#[tokio::test]
async fn only_text_with_a_small_dictionary_is_grouped_by_codes() {
    let lake = Lake::new();
    let query =
        "select range as id, 'k' || range % 3 as kind, md5(range::text) as hash from range(800)";
    lake.run(&Model::sql("t", query).file_sizes(SIZES)).await;
    for (column, filter, by_codes) in [
        ("kind", "true", true),
        ("kind", "id % 2 = 0", true),
        ("hash", "true", false),
    ] {
        let query = format!("select {column}, count(*) from t where {filter} group by 1");
        let plan = planned(&lake, &query).await.create_physical_plan().await;
        let plan = displayable(plan.unwrap().as_ref())
            .indent(false)
            .to_string();
        assert_eq!(plan.contains("grouped_by_code"), by_codes, "{plan}");
    }
}
