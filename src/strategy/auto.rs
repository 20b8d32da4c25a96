//! `auto`: an incrementally maintained materialized view, whose table always equals its query.

use async_trait::async_trait;
use datafusion::error::DataFusionError;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use itertools::Itertools;

use super::{Change, Increment, InputChange, RebuildReason, Strategy, WriteMode};
use crate::error::{Error, Result};
use crate::ivm::{AffectedKeys, Delta, DeltaPlanner, Deltas};
use crate::scan::{FILE, ROW};

/// A changed row is read several times over, so past this share of the inputs a rebuild is cheaper.
const MOST_CHANGED_INPUT: f64 = 0.25;
/// Likewise for the share of the table's rows that are recomputed.
const MOST_AFFECTED_ROWS: f64 = 0.5;
/// So few that retiring them one by one costs next to nothing.
const FEW_ROWS: usize = 100_000;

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

    fn write_mode(&self) -> WriteMode {
        WriteMode::Mirror
    }

    fn is_stateful(&self) -> bool {
        true
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        let inputs = match increment.input_changes().await? {
            Ok(inputs) if inputs.iter().all(InputChange::is_empty) => return Ok(Change::no_op()),
            Ok(inputs) => inputs,
            Err(reason) => return Ok(Change::rebuild(reason)),
        };
        let refreshed = refresh(increment, inputs).await;
        refreshed.or_else(rebuild_after)
    }
}

impl Auto {
    /// The change that builds the table of `query` from nothing, with its state.
    pub(crate) fn rebuild<'a>(
        planner: &'a super::Planner,
        query: LogicalPlan,
        _: crate::table::FileSizes,
        _: super::RefreshMode,
        reason: RebuildReason,
    ) -> futures::future::BoxFuture<'a, Result<Change>> {
        Box::pin(async move {
            Ok(Change {
                whole: Some(crate::exec::fold(planner, query).await?),
                ..Change::rebuild(reason)
            })
        })
    }
}

/// Replaces the rows that the changes to `inputs` affect.
async fn refresh(increment: &Increment, inputs: Vec<InputChange>) -> Result<Change> {
    let planner = increment.planner();
    let ivm = DeltaPlanner::new(planner.clone(), increment.last_run()?.file_sizes);
    let changed: u64 = inputs.iter().map(|it| it.changed_bytes).sum();
    let total: u64 = inputs.iter().map(|it| it.total_bytes).sum();
    // Below that size either way is quick, and a refresh spares the models downstream.
    let large = 4 * ivm.small_bytes.max(1 << 20);
    if changed > large && changed as f64 > total as f64 * MOST_CHANGED_INPUT {
        return Ok(Change::rebuild(RebuildReason::LargeChange));
    }
    let mut deltas = Deltas::new();
    for input in inputs {
        if let Some(delta) = Delta::new(planner, input.added, input.retired).await? {
            deltas.insert(input.scan, delta);
        }
    }
    let query = ivm.prepare(increment.batch())?;
    let (keys, columns) = match ivm.affected_keys(&query, &deltas).await? {
        AffectedKeys::Groups(keys, columns) => (keys, columns),
        AffectedKeys::None => {
            increment.explain("the same rows were written again");
            return Ok(Change::none());
        }
        AffectedKeys::Added(rows) => {
            increment.explain("each new row gives rows of its own, which are added");
            return Change::none().arrive(rows);
        }
        AffectedKeys::Unbounded(operator) => {
            let operator = operator.into();
            return Ok(Change::rebuild(RebuildReason::Unbounded { operator }));
        }
    };
    let name = |at: &usize| query.schema().field(*at).name();
    let (count, names) = (keys.count(), columns.iter().map(name).join(", "));
    increment.explain(format!(
        "the changes reach {count} values of ({names}), whose rows are computed again"
    ));
    if count == 0 {
        return Ok(Change::none());
    }
    let key_of = |plan: &LogicalPlan| {
        let column = |at: &usize| Expr::from(plan.schema().qualified_field(*at));
        columns.iter().map(column).collect_vec()
    };
    let stored = increment.stored()?;
    let retired = ivm.rows_with(&stored, &keys, key_of(&stored)).await?;
    let addresses = LogicalPlanBuilder::new(retired).project([FILE, ROW].map(ident))?;
    let retired = planner.evaluate(addresses.build()?).await?;
    // A few aggregated rows may stand for much of the inputs.
    if (retired.rows() > FEW_ROWS || total > large)
        && retired.rows() as f64 > increment.files.live_rows().await? as f64 * MOST_AFFECTED_ROWS
    {
        return Ok(Change::rebuild(RebuildReason::ManyRowsAffected));
    }
    let arriving = ivm.rows_with(&query, &keys, key_of(&query)).await?;
    let change = Change::none().as_updates().retire(retired.plan())?;
    change.arrive(arriving)
}

/// A refresh evaluates rows that the query never sees together, so it may fail where a rebuild does not.
///
/// A plan that cannot be made means a wrong rule. A release still rebuilds, so that the table is
/// right; a debug build fails, so that no test passes by rebuilding.
fn rebuild_after(error: Error) -> Result<Change> {
    use DataFusionError::{Plan, SchemaError};
    let must_fail = match &error {
        Error::Storage(_) | Error::Cluster(_) => true,
        Error::Internal { .. } => cfg!(debug_assertions),
        Error::Query(cause) => {
            cfg!(debug_assertions) && matches!(cause.find_root(), Plan(_) | SchemaError(..))
        }
        _ => false,
    };
    if must_fail {
        return Err(error);
    }
    let cause = error.to_string();
    Ok(Change::rebuild(RebuildReason::RefreshFailed { cause }))
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_from_the_rows_becomes_a_rebuild() {
        let after = |error: DataFusionError| rebuild_after(error.into());
        assert!(after(DataFusionError::Internal("a wrong rule".into())).is_err());
        assert!(after(DataFusionError::Plan("a wrong rule".into())).is_err());
        let change = after(DataFusionError::Execution("overflow".into()));
        assert!(change.is_ok_and(|it| it.rebuild.is_some()));
    }
}
