//! Sets up the DataFusion session in which every plan runs. A new physical optimizer rule goes here.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::SessionState;
use datafusion::physical_optimizer::{PhysicalOptimizerContext, PhysicalOptimizerRule};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::join_order;
use super::key_pushdown::PushIntoScans;
use super::memory::Memory;
use super::operators::UseOwnOperators;
use super::operators::join::ShareBuildSides;
use super::round_robin::RepartitionBelowAggregates;
use crate::scan::GroupByCodes;
use crate::scan::exec::Scan;
use crate::sql;

type Plan = Arc<dyn ExecutionPlan>;

/// The session of the SQL dialect, with our physical rules after DataFusion's, and `memory`'s limit.
pub(crate) fn session(memory: &Memory) -> SessionState {
    let dialect = ShareBuildSides::add_to(sql::session(), memory.limit().bytes());
    let mut session = memory.configure_session(join_order::configure_session(dialect));
    for rule in &mut session.physical_optimizers().get_or_insert_default().rules {
        *rule = Arc::new(UnlessEmpty(rule.clone()));
    }
    let mut state = session
        .with_physical_optimizer_rule(Arc::new(PushIntoScans))
        .with_physical_optimizer_rule(Arc::new(GroupByCodes))
        .with_physical_optimizer_rule(Arc::new(sql::ShareJsonParsing))
        .with_physical_optimizer_rule(Arc::new(RepartitionBelowAggregates))
        // Last, since other rules do not recognise the operators that it wraps.
        .with_physical_optimizer_rule(Arc::new(UseOwnOperators))
        .build();
    // Round-robin repartitioning would shuffle ordered input, and force a clustered write to sort.
    let optimizer = &mut state.config_mut().options_mut().optimizer;
    optimizer.enable_round_robin_repartition = false;
    state
}

/// Skips a rule for the plan of a run that finds nothing new, in which paging in its code would be the main cost.
#[derive(Debug)]
struct UnlessEmpty(Arc<dyn PhysicalOptimizerRule + Send + Sync>);

/// Whether `plan` only filters and projects a scan that is pruned to nothing.
fn is_empty(mut plan: &Plan) -> bool {
    while plan.is::<ProjectionExec>() || plan.is::<FilterExec>() {
        plan = plan.children()[0];
    }
    let source = plan.downcast_ref().map(DataSourceExec::data_source);
    let scan = source.and_then(|it| it.downcast_ref::<Scan>());
    scan.is_some_and(Scan::is_empty)
}

impl PhysicalOptimizerRule for UnlessEmpty {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        self.0.optimize(plan, options)
    }

    fn optimize_with_context(
        &self,
        plan: Plan,
        context: &dyn PhysicalOptimizerContext,
    ) -> Result<Plan> {
        match is_empty(&plan) {
            true => Ok(plan),
            false => self.0.optimize_with_context(plan, context),
        }
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}
