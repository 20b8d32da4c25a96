//! Keeps DataFusion from moving a filter to the wrong side of a join.
//!
//! Its physical rule finds a filter's columns by name, and after a join names may repeat. Above
//! `a left join b`, it can turn `a.x is distinct from b.x` into `a.x is distinct from a.x`. Our scans
//! get their filters from the logical plan, so only a caller's own file scans need the rule at all.
//!
//! No query is known that goes wrong with DataFusion's own SQL planner. This file can go when
//! `tests/sql/joins.slt` passes without it.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use itertools::Itertools;

use super::Rule;

/// `rule`, guarded if it moves filters.
pub(super) fn guarded(rule: Rule) -> Rule {
    match rule.name().starts_with("FilterPushdown") {
        true => Arc::new(SafeFilterPushdown(rule)),
        false => rule,
    }
}

#[derive(Debug)]
struct SafeFilterPushdown(Rule);

impl PhysicalOptimizerRule for SafeFilterPushdown {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let repeats_a_name = |node: &Arc<dyn ExecutionPlan>| {
            let schema = node.schema();
            Ok(!schema
                .fields()
                .iter()
                .map(|field| field.name())
                .all_unique())
        };
        let scans_files = |node: &Arc<dyn ExecutionPlan>| {
            let source = node.downcast_ref().map(DataSourceExec::data_source);
            Ok(source.is_some_and(|it| it.is::<FileScanConfig>()))
        };
        if !plan.exists(scans_files)? || plan.exists(repeats_a_name)? {
            return Ok(plan);
        }
        self.0.optimize(plan, config)
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}
