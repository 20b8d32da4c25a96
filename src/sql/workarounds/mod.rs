//! Workarounds for DataFusion's wrong results and failures, one to a file.
//!
//! A file starts with a query, the right answer, and what plain DataFusion gives. A test runs
//! them all, and fails once DataFusion's answer changes: that file may then be deleted.

pub(crate) mod conjuncts;
pub(super) mod equal_values;
pub(crate) mod equivalences;
mod filter_pushdown;
pub(crate) mod null_keys;
pub(crate) mod opaque;
pub(super) mod short_circuit;
pub(super) mod work_table;

use std::sync::Arc;

use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::join_selection::JoinSelection;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;

type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

/// DataFusion's physical rules, with ours among them.
pub(super) fn physical_rules() -> Vec<Rule> {
    let mut rules: Vec<Rule> = vec![Arc::new(conjuncts::GuardConjuncts)];
    for rule in PhysicalOptimizer::new().rules {
        let settles_joins = rule.name() == JoinSelection::new().name();
        rules.push(filter_pushdown::guarded(rule));
        if settles_joins {
            rules.push(Arc::new(equivalences::GuardEquivalences));
        }
    }
    rules
}
