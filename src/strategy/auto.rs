//! `auto`: the table always equals its query.

use async_trait::async_trait;

use super::{Change, Increment, Strategy};
use crate::error::Result;

/// Keeps a table equal to its query, which needs no filter and no key.
///
/// A run works out from the query's plan which rows the changes to its inputs can reach, and
/// computes only those. Where that cannot be bounded it rebuilds the table, and
/// [says why](crate::Action::Rebuilt). It loses the rows that the tables under it lose. Where it
/// would lose those of source files that have gone, the run fails unless it
/// [allows deletes](crate::RunOptions::allow_deletes), or the model is a
/// [materialized view](crate::Model::materialized_view).
///
/// ```
/// use accrete::strategy::Auto;
/// use accrete::{Engine, Model};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let lake = tempfile::tempdir()?;
/// let engine = Engine::open(&lake)?;
/// let totals = Model::sql("totals", "select day, sum(amount) from sales group by day").incremental(Auto);
///
/// engine.execute("create table sales as from (values (1, 5), (2, 7)) t(day, amount)").await?;
/// engine.run(&totals).await?;
/// engine.execute("insert into sales values (2, 1)").await?;
/// assert_eq!(engine.run(&totals).await?.figures.rows_updated, 1);
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Copy, Default)]
pub struct Auto;

#[async_trait]
impl Strategy for Auto {
    fn name(&self) -> &str {
        "auto"
    }

    fn describe(&self) -> String {
        "auto: computes again the rows that the changes to its inputs can reach".into()
    }

    /// What every run amounts to. The engine knows this strategy, and takes a shorter way.
    async fn plan(&self, increment: &Increment) -> Result<Change> {
        Change::none()
            .retire(increment.stored()?)?
            .arrive(increment.batch())
    }
}
