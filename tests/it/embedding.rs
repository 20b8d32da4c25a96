//! What an embedding program can set: expressions as keys, session settings and optimizer rules.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use accrete::datafusion::common::tree_node::Transformed;
use accrete::datafusion::config::ConfigOptions;
use accrete::datafusion::error::Result;
use accrete::datafusion::logical_expr::LogicalPlan;
use accrete::datafusion::optimizer::{OptimizerConfig, OptimizerRule};
use accrete::datafusion::physical_optimizer::PhysicalOptimizerRule;
use accrete::datafusion::physical_plan::ExecutionPlan;
use accrete::datafusion::prelude::{col, lit};
use accrete::strategy::{DeleteInsert, Key, Merge};
use accrete::{AuditOptions, AuditStatus, Error, Invocation, Model, Project, ProjectOptions};

use crate::lake::{Lake, lines_in_order};
use crate::support::TestProject;

#[tokio::test]
async fn an_audit_matches_rows_by_a_key_that_lists_columns() {
    let lake = Lake::new();
    let model = |v: u32| {
        Model::sql("t", format!("select 1 as a, 2 as b, {v} as v")).incremental(Merge::new("a, b"))
    };
    lake.run(&model(1)).await;
    let audit = lake.engine.audit(&model(2), &AuditOptions::default()).await;
    assert_eq!(audit.unwrap().key, ["a", "b"]);
}

#[tokio::test]
async fn a_key_may_be_an_expression() {
    let lake = Lake::new();
    let model = |rows: &str, key: Key| {
        let query = format!("from (values {rows}) t(\"Id\", v)");
        Model::sql("t", query).incremental(Merge::new(key))
    };
    // DataFusion's `/` divides integers, where that of the SQL dialect would not.
    let tens = || Key::from(col("id") / lit(10));
    lake.run(&model("(11, 'a'), (21, 'b')", tens())).await;
    let outcome = lake.run(&model("(12, 'c'), (31, 'd')", tens())).await;
    assert_eq!(outcome.figures.rows_updated, 1);
    let whole = model("(12, 'c'), (21, 'b'), (31, 'd')", tens());
    let audit = lake.engine.audit(&whole, &AuditOptions::default()).await;
    assert_eq!(audit.unwrap().status, AuditStatus::Equal);

    let pair = Key::from_exprs([col("id"), col("v")]);
    let rows = Model::sql("t", "select 12 as id, 'c' as v").incremental(DeleteInsert::new(pair));
    lake.run(&rows).await;
    assert_eq!(lake.rows("select v from t").await, ["b", "c", "d"]);

    let unknown = model("(1, 'a')", col("nope").into());
    let error = lake.engine.run(&unknown).await.unwrap_err();
    assert!(matches!(error, Error::Config(_)), "{error}");
}

#[tokio::test]
async fn a_table_is_clustered_by_expressions() {
    let lake = Lake::new();
    let keys = [
        (col("id") % lit(2)).sort(true, false),
        col("id").sort(false, false),
    ];
    let model = Model::sql("t", "select range as id from range(6)");
    lake.run(&model.cluster_by_exprs(keys)).await;
    let stored = lines_in_order(lake.engine.query("from t").await.unwrap()).await;
    assert_eq!(stored.unwrap(), ["4", "2", "0", "5", "3", "1"]);
}

#[derive(Debug, Default)]
struct CountCalls(AtomicUsize);

impl OptimizerRule for CountCalls {
    fn name(&self) -> &str {
        "count_calls"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(Transformed::no(plan))
    }
}

impl PhysicalOptimizerRule for CountCalls {
    fn name(&self) -> &str {
        "count_calls"
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        options: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        assert_eq!(options.execution.batch_size.to_string(), "100");
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(plan)
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[tokio::test]
async fn settings_and_rules_reach_a_projects_models() {
    let files = TestProject::new(&[(
        "models/t.sql",
        "{{ config(materialized='table') }} from range(1000)",
    )]);
    let (logical, physical) = (Arc::<CountCalls>::default(), Arc::<CountCalls>::default());
    let project = Project::load(&ProjectOptions::new(files.root())).unwrap();
    let project = project.with_engine(|engine| {
        engine
            .with_optimizer_rule(logical.clone())
            .with_physical_optimizer_rule(physical.clone())
            .with_setting("datafusion.execution.batch_size", "100")
    });
    let project = project.unwrap();
    assert!(
        project
            .run(&Invocation::default())
            .await
            .unwrap()
            .is_success()
    );
    assert!(logical.0.load(Ordering::Relaxed) > 0);
    assert!(physical.0.load(Ordering::Relaxed) > 0);

    let (state, _) = project.engine().query("from t").await.unwrap().into_parts();
    assert_eq!(
        state.physical_optimizers().last().unwrap().name(),
        "UseOwnOperators"
    );
}

#[test]
fn a_setting_that_is_unknown_or_would_change_rows_is_refused() {
    for (key, value) in [
        ("datafusion.execution.time_zone", "+02:00"),
        ("datafusion.sql_parser.default_null_ordering", "nulls_first"),
        ("datafusion.execution.batch_size", "many"),
        ("batch_size", "100"),
    ] {
        let error = Lake::new().engine.with_setting(key, value).unwrap_err();
        assert!(
            matches!(&error, Error::Config(text) if text.contains(key)),
            "{error}"
        );
    }
}
