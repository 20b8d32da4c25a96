//! What a check's result depends on, and how that has changed.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::optimizer::{Optimizer, OptimizerContext};

use super::plans::has_small_groups;
use super::record::Finding;
use crate::catalog::{Dependencies, Difference, Input, InputVersion, Scope};
use crate::engine::fingerprint::hash_of_query;
use crate::error::Result;
use crate::exec::scans;
use crate::ivm::{Changes, Delta, DeltaPlanner, Deltas, fingerprint};
use crate::sql::lineage::varying_function;

/// Past this share of the inputs, the changed rows cost more to read and to cancel than a full check.
const MOST_CHANGED: f64 = 0.5;
/// Up to this share, looking up the rows that share their keys costs less, unless those are many.
const FEW_CHANGED: f64 = 0.01;

/// A query whose rows follow from its logic and the versions of its inputs.
pub(super) struct Tracked {
    /// With the clock's values in place of its calls.
    pub query: LogicalPlan,
    pub logic: String,
    inputs: Vec<(TableReference, Input)>,
}

/// The inputs of a query, by the names of its scans.
#[derive(Default)]
pub(super) struct InputChanges {
    /// Only of those that have changed.
    pub differences: HashMap<TableReference, Difference>,
    pub bytes: HashMap<TableReference, u64>,
    /// False if changes are followed whatever that costs.
    pub weighs_cost: bool,
}

impl Tracked {
    /// `query` follows from SQL that was planned with `made_from`, and from `settings`. `None` if it depends on anything else.
    pub fn of(
        scope: &Scope,
        query: &LogicalPlan,
        made_from: &Dependencies,
        settings: String,
    ) -> Result<Option<Self>> {
        let (mut query, mut words) = (query.clone(), vec![settings]);
        // The date becomes part of the logic, so a query with `current_date` is followed all day.
        if varying_function(&query).is_some() {
            query = with_clock_read(scope, &query).unwrap_or(query);
            words.push(fingerprint(&query));
        }
        if made_from.untracked.is_some() || !is_repeatable(&query, made_from) {
            return Ok(None);
        }
        // Any other scan is of a series, whose bounds the logic covers.
        let inputs = (scans(&query).iter())
            .filter_map(|scan| Some((scan.table_name.clone(), scope.input(scan)?)))
            .collect();
        Ok(Some(Self {
            logic: hash_of_query(scope, &query, &[made_from], words)?,
            query,
            inputs,
        }))
    }

    pub fn has_input(&self, scan: &TableScan) -> bool {
        self.inputs.iter().any(|(name, _)| *name == scan.table_name)
    }

    pub fn versions(&self) -> BTreeMap<String, InputVersion> {
        let inputs = self.inputs.iter();
        inputs.map(|(_, it)| (it.id.clone(), it.seen())).collect()
    }

    /// The stored size of the inputs that `plan` reads.
    pub fn bytes_of(&self, plan: &LogicalPlan) -> u64 {
        let scans = scans(plan);
        let is_read = |name: &TableReference| scans.iter().any(|scan| scan.table_name == *name);
        let read = self.inputs.iter().filter(|(name, _)| is_read(name));
        read.map(|(_, input)| input.bytes()).sum()
    }

    /// Whether each input has the files that it had for `finding`.
    pub fn is_as_in(&self, finding: &Finding) -> bool {
        self.inputs.iter().all(|(_, input)| {
            let seen = finding.inputs.get(&input.id);
            seen.is_some_and(|seen| input.is_same_as(seen))
        })
    }

    /// `None` if the changes to some input are not known.
    pub async fn changes_since(
        &self,
        finding: &Finding,
        weighs_cost: bool,
    ) -> Option<InputChanges> {
        let mut changes = InputChanges {
            weighs_cost,
            ..InputChanges::default()
        };
        for (scan, input) in &self.inputs {
            let found = input.since(finding.inputs.get(&input.id)?).await.ok()?;
            if found.added.is_some() || found.retired.is_some() || has_unknown_losses(&found) {
                changes.differences.insert(scan.clone(), found);
            }
            changes.bytes.insert(scan.clone(), input.bytes());
        }
        Some(changes)
    }
}

impl InputChanges {
    /// Whether `plan` reads an input that has changed.
    pub fn reach(&self, plan: &LogicalPlan) -> bool {
        (scans(plan).iter()).any(|scan| self.differences.contains_key(&scan.table_name))
    }

    /// The stored size of the inputs of `plan`.
    pub fn input_bytes(&self, plan: &LogicalPlan) -> u64 {
        let scans = scans(plan).into_iter();
        scans.filter_map(|it| self.bytes.get(&it.table_name)).sum()
    }

    /// Whether their changes are more than this `share` of that, and cost counts.
    pub fn exceed(&self, plan: &LogicalPlan, share: f64) -> bool {
        let scans = scans(plan).into_iter();
        let changed = scans.filter_map(|it| Some(self.differences.get(&it.table_name)?.bytes));
        self.weighs_cost && changed.sum::<u64>() as f64 > self.input_bytes(plan) as f64 * share
    }

    /// The very rows that the prepared `plan` has gained and lost. `None` if they are not known, or cost more than it.
    pub async fn of_plan(&self, ivm: &DeltaPlanner, plan: &LogicalPlan) -> Result<Option<Changes>> {
        if self.exceed(plan, MOST_CHANGED) {
            return Ok(None);
        }
        let mut deltas = Deltas::new();
        for scan in scans(plan) {
            let Some(found) = self.differences.get(&scan.table_name) else {
                continue;
            };
            if has_unknown_losses(found) {
                return Ok(None);
            }
            let total = self
                .bytes
                .get(&scan.table_name)
                .copied()
                .unwrap_or_default();
            let share = found.bytes as f64 / total.max(1) as f64;
            let delta = Delta::of(found.added.clone(), found.retired.clone(), share);
            deltas.extend(delta.map(|delta| (scan.table_name, delta)));
        }
        // The cost model of tables takes a look-up for half a scan, where a key index reads a few pages.
        let is_forced = !self.weighs_cost
            || !self.exceed(plan, FEW_CHANGED) && has_small_groups(&ivm.planner, plan).await?;
        let ivm = ivm.clone().forced(is_forced);
        ivm.changes(plan, &deltas).await
    }
}

/// Whether the input has lost rows that can no longer be read.
pub(super) fn has_unknown_losses(difference: &Difference) -> bool {
    !difference.replaced_files.is_empty() || !difference.removed_files.is_empty()
}

/// Whether `plan` gives the same rows whenever its scans do.
pub(super) fn is_repeatable(plan: &LogicalPlan, made_from: &Dependencies) -> bool {
    made_from.function.is_none() && varying_function(plan).is_none()
}

fn with_clock_read(scope: &Scope, query: &LogicalPlan) -> Option<LogicalPlan> {
    let config = OptimizerContext::new_with_config_options(scope.state().config_options().clone())
        .with_query_execution_start_time(scope.planner().now())
        .with_max_passes(1);
    let optimizer = Optimizer::with_rules(vec![Arc::new(SimplifyExpressions::new())]);
    optimizer.optimize(query.clone(), &config, |_, _| {}).ok()
}
