//! Adds a strategy through the public trait: a change feed, in which a row either replaces the
//! stored row of its key or deletes it.
//!
//! The strategy only says which rows retire and which arrive. Pruning, deletion vectors,
//! clustering and the atomic commit come with that.
//!
//! Run it with `cargo run --example custom_strategy`.

use accrete::datafusion::common::{Column, JoinType};
use accrete::datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ident};
use accrete::strategy::{Change, DEST, Increment, KeySet, Planner, SOURCE, Strategy};
use accrete::{Engine, Model, Result, async_trait};

#[derive(Debug)]
struct ChangeFeed {
    key: String,
    /// A boolean column that is true in a row which deletes its key.
    deleted: String,
}

impl ChangeFeed {
    fn without_deletions(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        Ok(LogicalPlanBuilder::new(rows)
            .filter(ident(&self.deleted).is_not_true())?
            .build()?)
    }
}

#[async_trait]
impl Strategy for ChangeFeed {
    fn name(&self) -> &str {
        "change_feed"
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        // The batch is needed three times, so compute it once.
        let planner = increment.planner();
        let batch = planner.evaluate(increment.batch()).await?;

        // Knowing the keys lets the scan skip every file, row group and page that has none of them.
        let keys = planner
            .collect(
                LogicalPlanBuilder::new(batch.plan())
                    .project([ident(&self.key)])?
                    .build()?,
            )
            .await?;
        let stored = increment
            .stored_near(KeySet::default().with_column(&self.key, keys.column(0).clone())?)?;

        let on = (
            vec![Column::new(Some(DEST), &self.key)],
            vec![Column::new(Some(SOURCE), &self.key)],
        );
        let touched =
            LogicalPlanBuilder::new(stored).join(batch.plan(), JoinType::LeftSemi, on, None)?;
        Change::none()
            .retire(touched.build()?)?
            .arrive(self.without_deletions(batch.plan())?)
    }

    async fn build(&self, _: &Planner, batch: LogicalPlan) -> Result<LogicalPlan> {
        self.without_deletions(batch)
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let lake = tempfile::tempdir()?;
    let engine = Engine::open(lake.path())?;
    for changes in [
        "(1, 'open', false), (2, 'open', false)",
        "(1, 'paid', false), (2, null, true), (3, 'open', false)",
    ] {
        let feed = ChangeFeed {
            key: "id".into(),
            deleted: "deleted".into(),
        };
        let query = format!("select * from (values {changes}) feed(id, status, deleted)");
        let figures = engine
            .run(&Model::sql("orders", query).incremental(feed))
            .await?
            .figures;
        println!(
            "{} inserted, {} deleted",
            figures.rows_inserted, figures.rows_deleted
        );
    }
    engine
        .query("select id, status from orders order by id")
        .await?
        .show()
        .await?;
    Ok(())
}
