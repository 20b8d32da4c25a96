//! `auto`: an incrementally maintained materialized view, whose table always equals its query.

mod pace;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::{
    Change, Increment, InputChange, Planner, RebuildReason, RefreshMode, Strategy, WriteMode,
};
use crate::error::Result;
use crate::ivm::{
    Delta, DeltaPlanner, Maintained, Obstacle, StateCheck, Update, View, ViewState,
    clock_has_moved, scanned_rows,
};
use crate::sql::lineage::varying_function;
use crate::table::{FileSizes, TableVersion};
use pace::Pace;

/// A changed row is read several times over, so past this share of the inputs a rebuild is cheaper.
const MOST_CHANGED_INPUT: f64 = 0.25;
/// Below this size either way is quick, and a refresh spares the models downstream.
const FEW_BYTES: u64 = 4 << 20;

/// What it commits beside the rows and its state tables.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    #[serde(flatten)]
    view: ViewState,
    pace: Pace,
}

/// Keeps a table equal to its query, which needs no filter and no key.
///
/// A run derives the changes to the table from those to its inputs, with the help of totals that it
/// keeps beside the rows. Where that cannot be done, or would cost more, it rebuilds the table, and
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
        "auto: follows the changes to its inputs".into()
    }

    fn write_mode(&self) -> WriteMode {
        WriteMode::Mirror
    }

    fn is_stateful(&self) -> bool {
        true
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        refresh(increment).await
    }
}

impl Auto {
    /// The change that builds the table of `query` from nothing, with its state.
    pub(crate) fn rebuild(
        planner: &Planner,
        query: LogicalPlan,
        sizes: FileSizes,
        mode: RefreshMode,
        reason: RebuildReason,
    ) -> BoxFuture<'_, Result<Change>> {
        Box::pin(async move {
            let view = View {
                ivm: delta_planner(planner, sizes, mode),
                query,
                tables: &BTreeMap::new(),
                state: ViewState::default(),
            };
            rebuilt(&view, reason, Pace::default()).await
        })
    }

    /// What the state `tables` that were committed with `state` should hold, if no input of `query` has changed since.
    pub(crate) fn state_checks(
        planner: &Planner,
        query: LogicalPlan,
        sizes: FileSizes,
        state: Option<&serde_json::Value>,
        tables: &BTreeMap<String, Arc<TableVersion>>,
    ) -> Result<Vec<StateCheck>> {
        let record = state.and_then(|it| Record::deserialize(it).ok());
        let view = View {
            ivm: DeltaPlanner::new(planner.clone(), sizes),
            query,
            tables,
            state: record.unwrap_or_default().view,
        };
        view.checks()
    }
}

fn delta_planner(planner: &Planner, sizes: FileSizes, mode: RefreshMode) -> DeltaPlanner {
    DeltaPlanner::new(planner.clone(), sizes).forced(mode == RefreshMode::Incremental)
}

fn refresh(increment: &Increment) -> BoxFuture<'_, Result<Change>> {
    Box::pin(async move {
        let (last, planner, query) = (
            increment.last_run()?,
            increment.planner(),
            &increment.selected,
        );
        let Record {
            view: state,
            mut pace,
        } = increment.state().ok().flatten().unwrap_or_default();
        let has_moved = match state.clock() {
            Some(then) => clock_has_moved(query, then, planner.now())?,
            None if varying_function(query).is_some() => {
                return Ok(Change::rebuild(RebuildReason::StateLost));
            }
            None => false,
        };
        let inputs = increment.input_changes().await?;
        if !has_moved && (inputs.as_ref()).is_ok_and(|all| all.iter().all(InputChange::is_empty)) {
            return Ok(Change::no_op());
        }
        pace.learn(last.duration);
        let is_forced = last.refresh_mode == RefreshMode::Incremental;
        let mut view = View {
            ivm: delta_planner(planner, last.file_sizes, last.refresh_mode),
            query: query.clone(),
            tables: &last.state_tables,
            state,
        };
        let inputs = match inputs {
            Ok(inputs) => inputs,
            Err(reason) => return rebuilt(&view, reason, pace).await,
        };
        let changed: u64 = inputs.iter().map(|it| it.changed_bytes).sum();
        let total: u64 = inputs.iter().map(|it| it.total_bytes).sum();
        let (share, rows) = (changed as f64 / total.max(1) as f64, scanned_rows(query));
        if !is_forced {
            if changed > FEW_BYTES && share > MOST_CHANGED_INPUT {
                return rebuilt(&view, RebuildReason::LargeChange, pace).await;
            }
            if pace.skips(share) {
                return rebuilt(&view, RebuildReason::SlowRefresh, pace).await;
            }
            view.ivm = view
                .ivm
                .until(pace.patience(rows).map(|it| Instant::now() + it));
        }
        let deltas = inputs.into_iter().filter_map(|input| {
            let share = input.changed_bytes as f64 / input.total_bytes.max(1) as f64;
            Some((input.scan, Delta::of(input.added, input.retired, share)?))
        });
        let refreshed = view.refresh(deltas.collect(), &increment.files, last.has_hidden_order);
        let mut done = match refreshed.await {
            Ok(done) => done,
            Err(error) => return rebuilt(&view, Obstacle::of(error)?.into(), pace).await,
        };
        done.notes
            .drain(..)
            .for_each(|line| increment.explain(line));
        match &done.update {
            Update::Rebuilt { obstacle, .. } => pace.rebuilt(
                rows,
                (*obstacle == Some(Obstacle::TooSlow)).then_some(share),
            ),
            _ => {
                increment.explain(match done.estimate {
                    ..0.01 => "estimated at under 1% of the cost of a rebuild".into(),
                    share => format!(
                        "estimated at {:.0}% of the cost of a rebuild",
                        100.0 * share
                    ),
                });
                pace.refreshed(rows, share, done.estimate);
            }
        }
        change(done, pace)
    })
}

/// The change that builds the table of `view`, whatever state it has.
async fn rebuilt(view: &View<'_>, reason: RebuildReason, mut pace: Pace) -> Result<Change> {
    let done = view.build(pace.wants_state()).await?;
    match reason {
        RebuildReason::FullBuild => pace.built(scanned_rows(&view.query)),
        _ => pace.rebuilt(scanned_rows(&view.query), None),
    }
    Ok(Change {
        rebuild: Some(reason),
        ..change(done, pace)?
    })
}

fn change(done: Maintained, pace: Pace) -> Result<Change> {
    let mut change = Change::none().with_state(Record {
        view: done.state,
        pace,
    })?;
    change.state_tables = done.tables;
    match done.update {
        Update::None => {}
        Update::Rows(rows) => {
            change = change.as_updates();
            change.retire.extend(rows.retire);
            (change.retired_rows, change.arrive) = (rows.retired, rows.arrive);
        }
        Update::Replaced {
            rows,
            added,
            retired,
        } => {
            (change.whole, change.difference) = (Some(rows), Some((added, retired)));
        }
        Update::Rebuilt { rows, obstacle } => {
            (change.whole, change.rebuild) = (Some(rows), obstacle.map(Into::into))
        }
    }
    Ok(change)
}

impl From<Obstacle> for RebuildReason {
    fn from(obstacle: Obstacle) -> Self {
        match obstacle {
            Obstacle::Unbounded(operator) => Self::Unbounded {
                operator: operator.into(),
            },
            Obstacle::LargeChange => Self::LargeChange,
            Obstacle::SmallInputs | Obstacle::ManyRows => Self::ManyRowsAffected,
            Obstacle::TooSlow => Self::SlowRefresh,
            Obstacle::Ties => Self::Ties,
            Obstacle::MissingRow | Obstacle::Failed(_) => Self::RefreshFailed {
                cause: obstacle.to_string(),
            },
        }
    }
}
