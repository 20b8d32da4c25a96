//! A strategy written with the public API alone can do what `Auto` does.

use std::sync::Arc;

use accrete::datafusion::arrow::array::Int32Array;
use accrete::datafusion::logical_expr::{LogicalPlanBuilder, ident, lit};
use accrete::strategy::{
    Auto, Change, Increment, KeySet, RebuildReason, RefreshMode, Strategy, WriteMode,
};
use accrete::{Action, AuditOptions, Error, Model, Result, RunOptions, async_trait};

use super::{SIZES, shop};
use crate::lake::{Lake, block_on};

/// Appends the rows that its input has gained, under a batch number that it keeps as its state.
#[derive(Debug)]
struct Journal {
    is_stateful: bool,
}

#[async_trait]
impl Strategy for Journal {
    fn name(&self) -> &str {
        "journal"
    }

    fn is_stateful(&self) -> bool {
        self.is_stateful
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        let input = match increment.input_changes().await? {
            Ok(mut inputs) => inputs.remove(0),
            Err(reason) => return Ok(Change::rebuild(reason)),
        };
        if input.retired.is_some() {
            return Ok(Change::rebuild(RebuildReason::Other("rows left".into())));
        }
        let Some(added) = input.added else {
            return Ok(Change::no_op());
        };
        let batch = increment.state::<i32>()?.unwrap_or(0) + 1;
        increment.explain(format!("this is batch {batch}"));
        let rows =
            LogicalPlanBuilder::new(added).project([ident("id"), lit(batch).alias("batch")])?;
        Change::none().arrive(rows.build()?)?.with_state(batch)
    }
}

fn journal(is_stateful: bool) -> Model {
    Model::sql("m", "select id, 0 as batch from events").incremental(Journal { is_stateful })
}

#[test]
fn a_strategy_follows_its_inputs_and_keeps_state() {
    block_on(async {
        let (lake, model) = (Lake::new(), journal(true));
        lake.execute("create table events as select 1 as id").await;
        assert_eq!(lake.run(&model).await.action, Action::Built);
        lake.execute("insert into events values (2), (3)").await;
        lake.run(&model).await;

        let idle = lake.run(&model).await;
        assert_eq!((idle.action, idle.version), (Action::Unchanged, Some(1)));

        // A run that fails consumes no change and keeps no state, and neither does `explain`.
        lake.execute("insert into events values (4)").await;
        let failing = journal(true).post_hook(|_| async { Err(Error::external("no")) });
        lake.error(&failing).await;
        let options = RunOptions::default();
        let told = lake.engine.explain(&model, &options, false).await.unwrap();
        assert_eq!(told.filter.last().unwrap(), "this is batch 2");
        lake.engine.optimize(&model, &Arc::default()).await.unwrap();
        lake.run(&model).await;
        assert_eq!(lake.rows("from m").await, ["1|0", "2|1", "3|1", "4|2"]);

        lake.execute("delete from events where id < 4").await;
        let reason = RebuildReason::Other("rows left".into());
        assert_eq!(lake.run(&model).await.action, Action::Rebuilt { reason });
        lake.execute("insert into events values (5)").await;
        lake.run(&model).await;
        assert_eq!(lake.rows("from m").await, ["4|0", "5|1"]);

        lake.execute("delete from m where id = 4").await;
        let reason = RebuildReason::TableChanged;
        assert_eq!(lake.run(&model).await.action, Action::Rebuilt { reason });
        assert_eq!(lake.rows("from m").await, ["4|0", "5|0"]);

        let refused = lake.error(&journal(false)).await;
        assert!(matches!(refused, Error::Config(_)), "{refused}");
    });
}

/// Drops the shard that it is given, or else asks for a rebuild. It is not stateful.
#[derive(Debug)]
struct DropShard(Option<i32>);

#[async_trait]
impl Strategy for DropShard {
    fn name(&self) -> &str {
        "drop_shard"
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        let Some(shard) = self.0 else {
            return Ok(Change::rebuild(RebuildReason::Other("asked".into())));
        };
        let keys =
            KeySet::default().with_column("shard", Arc::new(Int32Array::from(vec![shard])))?;
        let (change, others) = increment.retire_files_of(keys)?;
        let others = LogicalPlanBuilder::new(others).filter(ident("shard").eq(lit(shard)))?;
        change.retire(others.build()?)
    }
}

#[test]
fn any_strategy_can_drop_files_unread_and_ask_for_a_rebuild() {
    block_on(async {
        let lake = Lake::new();
        let model = |shard| {
            let model = Model::sql("m", "select (range // 1000)::int as shard from range(3000)");
            (model.incremental(DropShard(shard)).cluster_by(["shard"])).file_sizes(SIZES)
        };
        lake.run(&model(None)).await;
        let figures = lake.run(&model(Some(1))).await.figures;
        assert_eq!((figures.rows_deleted, figures.files_read), (1000, 0));
        assert_eq!(lake.rows("select distinct shard from m").await, ["0", "2"]);

        let reason = RebuildReason::Other("asked".into());
        let rebuilt = lake.run(&model(None)).await;
        assert_eq!(rebuilt.action, Action::Rebuilt { reason });
        assert_eq!(lake.rows("select count(*) from m").await, ["3000"]);
    });
}

/// `Auto` under another type and another name.
#[derive(Debug)]
struct Wrapped;

#[async_trait]
impl Strategy for Wrapped {
    fn name(&self) -> &str {
        "wrapped"
    }

    fn write_mode(&self) -> WriteMode {
        Auto.write_mode()
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        Auto.plan(increment).await
    }
}

/// What explain, audit and a run say after each of a series of changes.
async fn transcript(strategy: impl Strategy + 'static) -> Vec<String> {
    let (lake, name) = (shop().await, strategy.name().to_owned());
    // Only `Auto` itself keeps state tables, and a median has none.
    let query = "select day, median(amount * id) as typical from sales group by day";
    let model = Model::sql("m", query)
        .incremental(strategy)
        .refresh_mode(RefreshMode::Incremental)
        .file_sizes(SIZES);
    let (engine, mut lines) = (&lake.engine, Vec::new());
    for change in [
        "select 1",
        "select 1",
        "update sales set amount = 100 where id = 1500",
        "delete from sales where id < 1000",
        "delete from m where day = '2024-01-05'",
    ] {
        lake.execute(change).await;
        let (run, audit) = (RunOptions::default(), AuditOptions::default());
        let told = engine.explain(&model, &run, false).await.unwrap();
        let findings = engine.audit(&model, &audit).await.unwrap().findings;
        let ran = lake.run(&model).await;
        assert_eq!(lake.rows("from m").await, lake.rows(query).await);
        let line = format!(
            "{:?} {:?} {} {} {:?} {:?} {findings:?}",
            ran.action,
            ran.version,
            ran.figures.files_read,
            told.reason,
            told.filter.last(),
            told.rows_retired,
        );
        lines.push(line.replace(&name, "NAME"));
    }
    lines
}

#[test]
fn a_strategy_that_delegates_to_auto_behaves_as_auto_does() {
    block_on(async {
        let wrapped = transcript(Wrapped).await;
        assert_eq!(wrapped, transcript(Auto).await);
        let actions = [
            "Built",
            "Unchanged",
            "Incremented",
            "Incremented",
            "Rebuilt",
        ];
        for (line, action) in wrapped.iter().zip(actions) {
            assert!(line.starts_with(action), "{line}");
        }
    });
}

#[test]
fn a_strategy_that_delegates_to_auto_keeps_the_rows_of_files_that_have_gone() {
    block_on(async {
        let lake = Lake::new();
        lake.execute("copy (select 1 as id) to 'a.parquet'; copy (select 2 as id) to 'b.parquet'")
            .await;
        let model = Model::sql("m", "from read_parquet('*.parquet')").incremental(Wrapped);
        lake.run(&model).await;
        std::fs::remove_file(lake.folder.path().join("a.parquet")).unwrap();
        let refused = lake.error(&model).await;
        assert!(matches!(refused, Error::HistoryLoss { .. }), "{refused}");
        assert_eq!(lake.rows("from m").await, ["1", "2"]);
    });
}
