//! The state of `order by ... limit k`: the first `k` rows, and as many again to take the place of those that go.
//!
//! It holds every row that sorts before its last. So a changed row that sorts after that is of no
//! interest, until fewer than `k` are left and it is computed again.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    Expr, FetchType, Limit, LogicalPlan, LogicalPlanBuilder, Operator, SkipType, Sort, SortExpr,
    binary_expr, lit,
};
use itertools::Itertools;

use super::columns::Columns;
use super::{Edit, States};
use crate::error::Result;
use crate::exec::{filter, numbered, row_hash};
use crate::ivm::cost::Scale;
use crate::ivm::delta::Changed;
use crate::ivm::determinism::Ties;
use crate::ivm::parameters::at_time;
use crate::ivm::plans::{all_positions, columns, project, renamed};
use crate::ivm::root::stored_rows;
use crate::ivm::{DeltaPlanner, Obstacle};
use crate::scan::FileSet;

/// Each change rewrites the state whole.
const MOST_ROWS: usize = 100_000;
/// The least number of spare rows.
const SLACK: usize = 100;

pub(super) struct TopK {
    limit: Limit,
    order: Vec<SortExpr>,
    input: LogicalPlan,
    /// How many rows the limit skips and takes.
    needed: usize,
    pub capacity: usize,
    pub definition: LogicalPlan,
    columns: Columns,
}

fn first(rows: LogicalPlan, order: Vec<SortExpr>, count: usize) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::new(sorted(rows, order))
        .limit(0, Some(count))?
        .build()?)
}

fn sorted(rows: LogicalPlan, expr: Vec<SortExpr>) -> LogicalPlan {
    let (input, fetch) = (Arc::new(rows), None);
    LogicalPlan::Sort(Sort { expr, input, fetch })
}

fn by_position(rows: LogicalPlan) -> Result<LogicalPlan> {
    let values = columns(&rows, &all_positions(&rows))
        .into_iter()
        .enumerate();
    project(
        rows,
        values
            .map(|(at, it)| it.alias(format!("column_{at}")))
            .collect(),
    )
}

impl TopK {
    /// `None` unless the limit is of a sort, and takes few rows.
    pub fn of(limit: &Limit, scale: Scale) -> Result<Option<Self>> {
        let counts = (limit.get_skip_type()?, limit.get_fetch_type()?);
        let (LogicalPlan::Sort(sort), (SkipType::Literal(skip), FetchType::Literal(Some(fetch)))) =
            (&*limit.input, counts)
        else {
            return Ok(None);
        };
        let needed = skip.saturating_add(fetch);
        // An order that moves with the clock or a subquery would have to be computed whole each time.
        let moves = |key: &SortExpr| {
            let parts = datafusion::common::tree_node::TreeNode::exists(&key.expr, |it| {
                Ok(matches!(it, Expr::Placeholder(_)))
            });
            parts.unwrap_or(true) || crate::exec::has_subquery(&key.expr)
        };
        if needed > MOST_ROWS || sort.fetch.is_some() || sort.expr.iter().any(moves) {
            return Ok(None);
        }
        let capacity = needed + needed.max(SLACK.min(scale.small_rows() as usize)).max(1);
        let (input, order) = ((*sort.input).clone(), sort.expr.clone());
        let rows = by_position(first(input.clone(), order.clone(), capacity)?)?;
        let Some(columns) = Columns::of(&rows) else {
            return Ok(None);
        };
        Ok(Some(Self {
            limit: limit.clone(),
            order,
            input,
            needed,
            capacity,
            definition: columns.to_stored(rows)?,
            columns,
        }))
    }

    pub fn outputs(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        self.columns.to_computed(rows)
    }

    fn as_input(&self, outputs: LogicalPlan) -> Result<LogicalPlan> {
        renamed(outputs, &self.input, &all_positions(&self.input))
    }

    /// The limit's rows. Unless it `is_top`, it breaks ties by a hash, so that what reads it has an exact delta.
    pub fn finish(&self, outputs: LogicalPlan, is_top: bool) -> Result<LogicalPlan> {
        let (rows, mut order) = (self.as_input(outputs)?, self.order.clone());
        if !is_top {
            order.push(row_hash(columns(&rows, &all_positions(&rows))).sort(true, false));
        }
        Ok(LogicalPlan::Limit(Limit {
            input: Arc::new(sorted(rows, order)),
            ..self.limit.clone()
        }))
    }

    /// The sort keys of the first `count` of stored `rows`, and of the input. Rows that tie may differ.
    pub fn keys_to_check(&self, rows: LogicalPlan, count: usize) -> Result<[LogicalPlan; 2]> {
        let keys = || numbered(self.order.iter().map(|it| it.expr.clone()).collect());
        let expected = first(
            self.input.clone(),
            self.order.clone(),
            count.max(self.needed),
        )?;
        Ok([
            project(expected, keys())?,
            project(self.as_input(self.outputs(rows)?)?, keys())?,
        ])
    }

    /// The new state, if that of `files` changes. `is_complete` says whether it holds all of the input's rows.
    pub async fn update(
        &self,
        states: &mut States<'_>,
        changed: &Changed,
        files: &Arc<FileSet>,
        is_complete: &mut bool,
    ) -> Result<Option<Edit>> {
        let Some(mut delta) = states.delta(&self.input, changed, files).await? else {
            return Ok(None);
        };
        tracing::debug!(rule = "top-k");
        states.notes.push(format!(
            "limit: merges the changes into its stored first {} rows",
            self.capacity
        ));
        let ivm = states.ivm.refusing(Ties::Allowed);
        let stored = self.as_input(self.outputs(stored_rows(files)?)?)?;
        let stored = ivm.counted(stored).await?;
        if !*is_complete {
            let test = self.is_not_after(&ivm, stored.rows.clone()).await?;
            let Some(near) = ivm
                .consolidate(Some(filter(delta.rows, test)?.into()))
                .await?
            else {
                return Ok(None);
            };
            delta = near;
        }
        // A row that ties with the last need not have been stored, and then nothing cancels its loss.
        let merged = ivm.consolidate(Some(stored.clone().plus(delta)?)).await?;
        let count = merged
            .as_ref()
            .and_then(|it| it.counts)
            .map_or(0, |it| it.added);
        if count < self.needed && !*is_complete {
            return Err(Obstacle::Unbounded("a limit whose spare rows are used up").into());
        }
        *is_complete &= count <= self.capacity;
        let rows = merged.map_or_else(|| stored.side(-1), |it| it.side(1))?;
        let rows = by_position(first(rows, self.order.clone(), self.capacity)?)?;
        let rows = at_time(&self.columns.to_stored(rows)?, ivm.planner.now())?;
        Ok(Some(Edit::Whole(ivm.planner.hold(rows).await?.plan())))
    }

    /// A test for the rows that sort before the last of `stored`, or tie with it.
    async fn is_not_after(&self, ivm: &DeltaPlanner, stored: LogicalPlan) -> Result<Expr> {
        let last = first(
            stored,
            self.order.iter().map(SortExpr::reverse).collect(),
            1,
        )?;
        let keys = self.order.iter().map(|it| it.expr.clone()).collect_vec();
        let last = ivm.planner.collect(project(last, numbered(keys))?).await?;
        if last.num_rows() == 0 {
            return Err(Obstacle::Unbounded("a limit whose spare rows are used up").into());
        }
        let mut test = lit(true);
        for (key, values) in self.order.iter().zip(last.columns()).rev() {
            let (value, bound) = (key.expr.clone(), ScalarValue::try_from_array(values, 0)?);
            let is_before = match bound.is_null() {
                true => value.clone().is_not_null().and(lit(!key.nulls_first)),
                false => {
                    let operator = if key.asc { Operator::Lt } else { Operator::Gt };
                    let is_null = value.clone().is_null().and(lit(key.nulls_first));
                    binary_expr(value.clone(), operator, lit(bound.clone())).or(is_null)
                }
            };
            test =
                is_before.or(binary_expr(value, Operator::IsNotDistinctFrom, lit(bound)).and(test));
        }
        Ok(test)
    }
}
