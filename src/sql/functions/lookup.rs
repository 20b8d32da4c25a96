//! Which function a name means.
//!
//! In order: one that the caller registered, a macro, and one of DataFusion's. The last counts only
//! if it is verified to mean what DuckDB's does, or if DuckDB has none of that name.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::common::{Result, plan_err};
use datafusion::execution::{SessionState, SessionStateDefaults as Defaults};
use datafusion::logical_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, WindowUDF};
use itertools::Itertools;

use super::{Expand, Macro, VERIFIED, list, macros, named};
use crate::sql::errors::unsupported_err;
use crate::sql::names::nearest_within;

fn duckdb_has(name: &str) -> bool {
    let lines = include_str!("duckdb_names.txt").lines().skip(1);
    lines.flat_map(|line| line.split(' ')).any(|x| x == name)
}

/// Whether DataFusion's function of this name may be called.
fn is_open(name: &str) -> bool {
    VERIFIED.iter().any(|names| names.contains(&name)) || !duckdb_has(name)
}

/// Whether this is DataFusion's own. Its type tells, as some are rebuilt for each session's zone.
pub(crate) fn is_built_in(name: &str, function: &dyn Any) -> bool {
    // Asking each function for its type would page in code all over the binary.
    type Functions = Vec<(String, Arc<dyn Any + Send + Sync>)>;
    static KNOWN: LazyLock<Functions> = LazyLock::new(|| {
        let mut known = Functions::new();
        for function in Defaults::default_scalar_functions() {
            known.push((function.name().into(), function.inner().clone()));
        }
        for function in Defaults::default_aggregate_functions() {
            known.push((function.name().into(), function.inner().clone()));
        }
        for function in Defaults::default_window_functions() {
            known.push((function.name().into(), function.inner().clone()));
        }
        for function in Defaults::default_higher_order_functions() {
            known.push((function.name().into(), function.inner().clone()));
        }
        known
    });
    (KNOWN.iter()).any(|(own, known)| own == name && (**known).type_id() == function.type_id())
}

fn registered<T>(functions: &HashMap<String, Arc<T>>, name: &str) -> Option<Arc<T>> {
    let other_case = || {
        let mut all = functions.iter();
        Some(all.find(|(known, _)| known.eq_ignore_ascii_case(name))?.1)
    };
    functions.get(name).or_else(other_case).cloned()
}

pub(in crate::sql) fn scalar(state: &SessionState, name: &str) -> Option<Arc<ScalarUDF>> {
    match registered(state.scalar_functions(), name) {
        Some(own) if !is_built_in(own.name(), &**own.inner()) => Some(own),
        // The planner asks for a scalar function first.
        _ if registered(state.aggregate_functions(), name).is_some() => None,
        built_in => named(name).or_else(|| built_in.filter(|_| is_open(name))),
    }
}

pub(in crate::sql) fn aggregate(state: &SessionState, name: &str) -> Option<Arc<AggregateUDF>> {
    match registered(state.aggregate_functions(), name) {
        Some(own) if !is_built_in(own.name(), &**own.inner()) => Some(own),
        built_in => super::aggregate::named(name).or_else(|| built_in.filter(|_| is_open(name))),
    }
}

pub(in crate::sql) fn higher_order(
    state: &SessionState,
    name: &str,
) -> Option<Arc<HigherOrderUDF>> {
    match registered(state.higher_order_functions(), name) {
        Some(own) if !is_built_in(own.name(), &**own.inner()) => Some(own),
        built_in => list::lambda::named(name).or_else(|| built_in.filter(|_| is_open(name))),
    }
}

/// A macro stands for each of DataFusion's window functions, so none needs hiding.
pub(in crate::sql) fn window(state: &SessionState, name: &str) -> Option<Arc<WindowUDF>> {
    registered(state.window_functions(), name)
}

pub(in crate::sql) fn is_aggregate(state: &SessionState, name: &str) -> bool {
    aggregate(state, name).is_some()
}

/// How a call expands, if it is of a macro or of a built-in that the planner chose for some syntax.
pub(in crate::sql) fn expansion(function: &ScalarUDF) -> Option<Expand> {
    if let Some(found) = function.inner().downcast_ref::<Macro>() {
        return Some(found.expand);
    }
    let (_, expand) = macros().find(|(name, _)| *name == function.name())?;
    is_built_in(function.name(), &**function.inner()).then_some(*expand)
}

/// Refuses a name that means no function.
pub(in crate::sql) fn check(state: &SessionState, name: &str) -> Result<()> {
    if exists(state, name) {
        return Ok(());
    }
    if duckdb_has(name) {
        return unsupported_err!("the function {name} is not supported");
    }
    let names = names(state);
    match nearest_within(
        name,
        names.iter().map(String::as_str).sorted(),
        1 + name.len() / 5,
    ) {
        Some(known) => plan_err!("the function {name} does not exist; did you mean {known}?"),
        None => plan_err!("the function {name} does not exist"),
    }
}

fn exists(state: &SessionState, name: &str) -> bool {
    scalar(state, name).is_some()
        || is_aggregate(state, name)
        || higher_order(state, name).is_some()
        || window(state, name).is_some()
}

/// The names that a query may call.
pub(in crate::sql) fn names(state: &SessionState) -> Vec<String> {
    let ours = macros().map(|(name, _)| *name);
    let ours = ours.chain(super::aggregate::names());
    let theirs = state.scalar_functions().keys();
    let theirs = theirs.chain(state.aggregate_functions().keys());
    let theirs = theirs.chain(state.higher_order_functions().keys());
    ours.chain(
        theirs
            .map(String::as_str)
            .filter(|name| exists(state, name)),
    )
    .filter(|name| name.starts_with(char::is_alphabetic))
    .map(str::to_owned)
    .collect()
}
