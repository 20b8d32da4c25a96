//! Sets up the DataFusion session in which every plan runs. A new physical optimizer rule goes here.

use std::sync::Arc;

use datafusion::execution::SessionState;

use super::join_order;
use super::key_pushdown::PushIntoScans;
use super::memory::Memory;
use super::operators::UseOwnOperators;
use super::operators::join::ShareBuildSides;
use super::round_robin::RepartitionBelowAggregates;
use crate::scan::GroupByCodes;
use crate::sql;

/// The session of the SQL dialect, with our physical rules after DataFusion's, and `memory`'s limit.
pub(crate) fn session(memory: &Memory) -> SessionState {
    let dialect = ShareBuildSides::add_to(sql::session(), memory.limit().bytes());
    let mut state = memory
        .configure_session(join_order::configure_session(dialect))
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
