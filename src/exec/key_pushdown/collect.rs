//! Collects a join's keys as its build side goes by, for the scans of its probe side.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;

use datafusion::arrow::array::{ArrayRef, RecordBatch, new_empty_array};
use datafusion::arrow::compute::concat;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Statistics, internal_datafusion_err, internal_err};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::{
    ChildStats, ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan,
    PlanProperties, ReplaceChildrenOptions, StatisticsArgs,
};
use futures::StreamExt;
use itertools::Itertools;
use parking_lot::Mutex;

use crate::arrays::compact;
use crate::exec::memory::Budget;
use crate::metrics::around_polls;
use crate::scan::JoinKeys;

type Plan = Arc<dyn ExecutionPlan>;

/// What the filter that is made of the keys needs for each.
const KEY_OVERHEAD: usize = 16;

/// Passes its input on, and publishes the keys once every partition of that has ended.
#[derive(Debug)]
pub(super) struct CollectKeysExec {
    input: Plan,
    state: Arc<State>,
}

#[derive(Debug)]
struct State {
    keys: Vec<Key>,
    /// Each partition's part in the one run that the keys are true of.
    partitions: Mutex<Vec<Progress>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Progress {
    Waiting,
    Running,
    Ended,
}

#[derive(Debug)]
struct Key {
    value: PhysicalExprRef,
    target: Arc<JoinKeys>,
    /// `None` once there are too many to be of use, or for the memory.
    found: Mutex<Option<Found>>,
}

#[derive(Debug, Default)]
struct Found {
    values: Vec<ArrayRef>,
    count: usize,
    account: Option<MemoryReservation>,
}

impl Key {
    fn add(&self, batch: &RecordBatch, budget: &Budget) {
        if self.found.lock().is_none() {
            return;
        }
        // If the key cannot be computed, the join will say so.
        let values = self.value.evaluate(batch);
        let values = values.and_then(|values| values.into_array(batch.num_rows()));
        let values = values.map(|values| compact(&values));
        let mut found = self.found.lock();
        *found = found
            .take()
            .zip(values.ok())
            .and_then(|(mut found, values)| {
                let size = values.to_data().get_slice_memory_size().ok()?;
                let account = found.account.get_or_insert_with(|| budget.account("keys"));
                found.count += values.len();
                let fits = budget.try_keep(account, 2 * size + KEY_OVERHEAD * values.len());
                found.values.push(values);
                (fits && found.count <= self.target.most()).then_some(found)
            });
    }

    fn publish(&self, input: &Plan, budget: &Budget) -> Result<()> {
        let Some(found) = self.found.lock().take() else {
            return Ok(());
        };
        let values = match found.values.is_empty() {
            true => new_empty_array(&self.value.data_type(&input.schema())?),
            false => concat(&found.values.iter().map(AsRef::as_ref).collect_vec())?,
        };
        let account = found.account.unwrap_or_else(|| budget.account("keys"));
        self.target.publish(values, account);
        Ok(())
    }
}

impl CollectKeysExec {
    /// Gives the values of each expression over `input` to the scans that share its [`JoinKeys`].
    pub fn new(input: Plan, keys: Vec<(PhysicalExprRef, Arc<JoinKeys>)>) -> Self {
        let key = |(value, target)| Key {
            value,
            target,
            found: Mutex::new(Some(Found::default())),
        };
        let state = Arc::new(State {
            keys: keys.into_iter().map(key).collect(),
            partitions: Mutex::default(),
        });
        Self { input, state }
    }
}

impl State {
    /// Whether all partitions have ended with this step.
    fn advance(
        &self,
        input: &Plan,
        partition: usize,
        from: Progress,
        to: Progress,
    ) -> Result<bool> {
        let mut partitions = self.partitions.lock();
        let count = input.properties().partitioning.partition_count();
        partitions.resize(count, Progress::Waiting);
        if std::mem::replace(&mut partitions[partition], to) != from {
            return internal_err!("a join's build side ran twice");
        }
        Ok(partitions.iter().all(|it| *it == Progress::Ended))
    }
}

impl DisplayAs for CollectKeysExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let keys = self.state.keys.iter().map(|key| &key.value);
        write!(f, "CollectKeysExec: keys=[{}]", keys.format(", "))
    }
}

impl ExecutionPlan for CollectKeysExec {
    fn name(&self) -> &str {
        "CollectKeysExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn replace_children(
        self: Arc<Self>,
        mut children: Vec<Plan>,
        _: ReplaceChildrenOptions,
    ) -> Result<Plan> {
        Ok(Arc::new(Self {
            input: (children.pop()).ok_or_else(|| internal_datafusion_err!("no input"))?,
            state: self.state.clone(),
        }))
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let anew = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
        self.replace_children(children, anew)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(inputs[0].clone())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let budget = Budget::new(&context.runtime_env());
        let rows = self.input.execute(partition, context)?;
        let (input, state, mut own) = (self.input.clone(), self.state.clone(), Progress::Waiting);
        Ok(around_polls(rows, move |rows, cx| {
            let mut advance = |from, to| match own == from {
                true => state.advance(&input, partition, std::mem::replace(&mut own, to), to),
                false => Ok(false),
            };
            advance(Progress::Waiting, Progress::Running)?;
            let next = rows.poll_next_unpin(cx);
            match &next {
                Poll::Ready(Some(Ok(batch))) => {
                    state.keys.iter().for_each(|key| key.add(batch, &budget));
                }
                Poll::Ready(None) if advance(Progress::Running, Progress::Ended)? => {
                    (state.keys.iter()).try_for_each(|key| key.publish(&input, &budget))?;
                }
                _ => {}
            }
            next
        }))
    }
}
