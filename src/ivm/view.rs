//! One run of a view: brings its state tables up to date, and then its own table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::cost::scanned_rows;
use super::delta::Changed;
use super::parameters::{at_time, without_clock};
use super::root::Update;
use super::state::{StateCheck, States, may_keep_state};
use super::{DeltaPlanner, Deltas, Obstacle, StateChange};
use crate::error::Result;
use crate::exec::{conform, fold};
use crate::scan::FileSet;
use crate::table::TableVersion;

/// Larger plans take longer to analyze, operator by operator, than most take to run.
const MOST_NODES: usize = 2000;

/// What a view remembers between runs, beside its state tables.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ViewState {
    /// What `now()` gave, in nanoseconds since 1970.
    clock: Option<i64>,
    /// The top-k states that hold all their input's rows.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) complete: BTreeSet<String>,
}

impl ViewState {
    pub fn clock(&self) -> Option<DateTime<Utc>> {
        self.clock.map(DateTime::from_timestamp_nanos)
    }
}

/// A query, and what its last run left.
pub(crate) struct View<'a> {
    pub ivm: DeltaPlanner,
    pub query: LogicalPlan,
    pub tables: &'a BTreeMap<String, Arc<TableVersion>>,
    pub state: ViewState,
}

/// What a run is to commit. Nothing has been written.
pub(crate) struct Maintained {
    pub update: Update,
    pub tables: Vec<StateChange>,
    pub state: ViewState,
    /// For `explain`.
    pub notes: Vec<String>,
    /// The greatest estimate for any part, as a share of the cost of computing it whole.
    pub estimate: f64,
}

impl<'a> View<'a> {
    /// The query's plan with the clock as a parameter, unless it is too large.
    fn prepared(&self) -> Result<LogicalPlan> {
        let plan = self.ivm.prepare(without_clock(self.query.clone())?)?;
        let mut nodes = 0;
        plan.exists(|_| {
            nodes += 1;
            Ok(nodes > MOST_NODES)
        })?;
        match nodes > MOST_NODES && !self.ivm.scale.is_forced {
            true => Err(Obstacle::Unbounded("a query of thousands of operators").into()),
            false => Ok(plan),
        }
    }

    fn finish(&self, states: States<'_>, update: Update) -> Maintained {
        let state = ViewState {
            clock: self.ivm.planner.now().timestamp_nanos_opt(),
            complete: states.complete,
        };
        Maintained {
            update,
            tables: states.changes,
            state,
            notes: states.notes,
            estimate: states.estimate,
        }
    }

    fn states(&self) -> States<'_> {
        States::new(&self.ivm, self.tables, &self.state)
    }

    /// Computes the state that is worth keeping, if it `keeps_state`, and plans the rows over it.
    pub fn build(&'a self, keeps_state: bool) -> BoxFuture<'a, Result<Maintained>> {
        Box::pin(async move {
            let (mut states, mut rows) = (self.states(), self.query.clone());
            if (keeps_state || self.ivm.scale.is_forced)
                && may_keep_state(&self.query, self.ivm.scale)
            {
                let built = async { states.build(&self.prepared()?).await };
                match built.await {
                    Ok(top) => rows = top.unwrap_or(rows),
                    // If the fault is the query's, it fails again by itself.
                    Err(error) => states = Obstacle::of(error).map(|_| self.states())?,
                }
            }
            let rows = fold(&self.ivm.planner, at_time(&rows, self.ivm.planner.now())?).await?;
            let obstacle = None;
            Ok(self.finish(states, Update::Rebuilt { rows, obstacle }))
        })
    }

    /// Follows `deltas` into the table of `files`. With `has_hidden_order`, only a whole result is in its order.
    ///
    /// If it fails with an [`Obstacle`], the state is of no use, and the view must be [built](Self::build).
    pub fn refresh(
        &'a self,
        deltas: Deltas,
        files: &'a Arc<FileSet>,
        has_hidden_order: bool,
    ) -> BoxFuture<'a, Result<Maintained>> {
        Box::pin(async move {
            let (ivm, scale, mut states) = (&self.ivm, self.ivm.scale, self.states());
            let is_tiny = scanned_rows(&self.query).max(files.known_rows()) <= scale.tiny_rows();
            if is_tiny && !scale.is_forced {
                states
                    .notes
                    .push("its inputs are small, so it is computed whole and compared".into());
                let rows = conform(fold(&ivm.planner, self.query.clone()).await?, &files.schema)?;
                let update = ivm.replace(rows, files, has_hidden_order).await?;
                return Ok(self.finish(states, update));
            }
            let (query, mut changed) = (self.prepared()?, Changed::new(deltas));
            states.update(&query, &mut changed).await?;
            let top = conform(states.substitute(&query)?, &files.schema)?;
            let followed = async {
                let Some(assessed) = ivm
                    .assess(&top, self.state.clock(), &changed, Some(files))
                    .await?
                else {
                    return Ok(Update::None);
                };
                if has_hidden_order {
                    return Err(
                        Obstacle::Unbounded("an order by values that are not selected").into(),
                    );
                }
                states.note_estimate(assessed.share);
                ivm.follow(&assessed, &changed, files, &mut states.notes)
                    .await
            };
            let update = match followed.await {
                Ok(update) => update,
                Err(error) => {
                    let obstacle = Obstacle::of(error)?;
                    self.recompute(&query, &mut states, files, obstacle, has_hidden_order)
                        .await?
                }
            };
            Ok(self.finish(states, update))
        })
    }

    /// Computes all rows of the prepared `query`, from the nearest state.
    async fn recompute(
        &self,
        query: &LogicalPlan,
        states: &mut States<'_>,
        files: &Arc<FileSet>,
        obstacle: Obstacle,
        has_order: bool,
    ) -> Result<Update> {
        let ivm = self.ivm.clone().until(None);
        if obstacle == Obstacle::MissingRow {
            obstacle.warn_if_unexpected(&ivm.planner);
            return Err(obstacle.into());
        }
        let read = states.unkept_rows(query)?;
        let is_small = files.known_rows() <= 2.0 * ivm.scale.small_rows().max(1e4);
        let is_cheap = match (ivm.scale.is_forced, &obstacle) {
            (true, _) | (_, Obstacle::Failed(_)) => read.is_none(),
            _ => read.unwrap_or(0.0) <= ivm.scale.small_rows(),
        };
        if !is_cheap || !is_small {
            states.hold().await?;
            states.build(query).await?;
        }
        let rows = at_time(&states.substitute(query)?, ivm.planner.now())?;
        let rows = fold(&ivm.planner, rows).await?;
        if !is_cheap || !is_small {
            let obstacle = Some(obstacle);
            return Ok(Update::Rebuilt { rows, obstacle });
        }
        let from = if read.is_some() {
            "small inputs"
        } else {
            "its state"
        };
        states
            .notes
            .push(format!("the result is computed from {from}, and compared"));
        ivm.replace(conform(rows, &files.schema)?, files, has_order)
            .await
    }

    /// What each state table should hold, if no input has changed since the last run.
    pub fn checks(&self) -> Result<Vec<StateCheck>> {
        match self.tables.is_empty() {
            true => Ok(Vec::new()),
            false => self.states().checks(&self.prepared()?),
        }
    }
}
