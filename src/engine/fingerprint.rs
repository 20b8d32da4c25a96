//! Tells whether a model's query is still the one that gave its table's rows.
//!
//! A query in SQL is known by its text and by what its names stood for, so an upgrade of accrete or DataFusion leaves
//! its fingerprint as it is. One that was built from DataFrames is known by its plan, which any build may change.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, WindowFunctionDefinition};
use itertools::Itertools;
use parking_lot::Mutex;

use super::attempt::Attempt;
use super::model::Materialization;
use super::{Model, ModelContext};
use crate::catalog::{Dependencies, Scope, hash_of, spelled};
use crate::error::{Error, Result};
use crate::exec::scans;
use crate::ivm;
use crate::sql::Materialized;
use crate::sql::functions::lookup::is_built_in;

/// Raised by a release in which some query gives other rows than before, so that every maintained table is rebuilt.
/// CONTRIBUTING.md says when.
const RESULTS_VERSION: u32 = 1;

/// What a model's function has planned through its context.
#[derive(Default)]
pub(super) struct Trace {
    pub queries: Vec<(LogicalPlan, Dependencies)>,
    /// The plan that it returned.
    pub result: Option<LogicalPlan>,
}

pub(super) struct Fingerprint {
    /// Differs between any two queries that could give other rows from the same inputs.
    pub hash: String,
    /// Something that the query reads and that has no versions.
    pub untracked: Option<String>,
    /// A function of the caller's that it calls, whose body the hash cannot cover.
    pub function: Option<String>,
}

impl Attempt {
    /// Like [`unfolded`](Self::unfolded), with the plan's fingerprint.
    pub async fn fingerprinted(
        &self,
        mut context: ModelContext,
    ) -> Result<(LogicalPlan, Fingerprint)> {
        let trace = Arc::<Mutex<Trace>>::default();
        context.trace = Some(trace.clone());
        let query = self.unfolded(context).await?;
        let Trace { queries, result } = std::mem::take(&mut *trace.lock());
        let result = result.ok_or_else(|| Error::internal("a model's query was not traced"))?;
        let mut words = Vec::from_iter(self.model.logic.clone());
        words.extend(self.model.data_version.clone());
        if let Materialization::Snapshot(settings) = &self.model.materialization {
            words.push(format!("{settings:?}"));
        }
        let (mut untracked, mut function) = (None, None);
        let origins = (queries.iter())
            .filter_map(|(plan, used)| Some((used, columns_of(&result, plan)?)))
            .exactly_one();
        let used = match origins {
            Ok((used, columns)) => {
                words.extend(columns.iter().map(ToString::to_string));
                vec![used]
            }
            Err(_) => {
                let (own, known) = (Parts::of([&result]), queries.iter().map(|it| &it.0));
                (untracked, function) = own.beyond(&Parts::of(known));
                words.push(ivm::fingerprint(&query));
                queries.iter().map(|it| &it.1).collect()
            }
        };
        for used in &used {
            untracked = untracked.or(used.untracked.clone());
            function = function.or(used.function.clone());
        }
        let fingerprint = Fingerprint {
            hash: hash_of_query(&self.scope, &query, &used, words)?,
            untracked: untracked.filter(|_| self.model.data_version.is_none()),
            function,
        };
        Ok((query, fingerprint))
    }
}

/// A hash of `words`, of the columns and inputs of `query`, and of what it was `made_from`.
pub(super) fn hash_of_query(
    scope: &Scope,
    query: &LogicalPlan,
    made_from: &[&Dependencies],
    mut words: Vec<String>,
) -> Result<String> {
    words.push(RESULTS_VERSION.to_string());
    words.extend(spelled(query.schema().fields()));
    for scan in scans(query) {
        words.extend(input_words(scope, &scan)?);
    }
    let hashes = made_from.iter().flat_map(|it| &it.hashes);
    words.extend(hashes.map(ToString::to_string));
    Ok(format!("{:032x}", hash_of(words)))
}

/// Which input `scan` reads, and as what.
fn input_words(scope: &Scope, scan: &TableScan) -> Result<Option<String>> {
    let Some(input) = scope.input(scan) else {
        return Ok(None);
    };
    let mut words = vec![input.id];
    words.extend(spelled(scan.source.schema().fields()));
    // Unless they are remembered, a new file may change the format in which the others' dates are read.
    let typing = scope.types.of_scan(&scan.table_name);
    if let Some(typing) = typing.filter(|it| it.known.is_none()) {
        words.push(serde_json::to_string(&typing.changed).map_err(Error::internal)?);
    }
    Ok(Some(hash_of(words).to_string()))
}

impl Model {
    /// A hash of the settings that all of a table's files follow, and of the checks that all its rows have passed.
    pub(super) fn settings_hash(&self) -> String {
        let sizes = self.file_sizes;
        let mut words = vec![format!(
            "{:?} {} {} {} {} {}",
            self.cluster_method,
            self.deletion_vectors,
            sizes.file_rows,
            sizes.row_group_rows,
            sizes.page_rows,
            self.hooks.checks.len(),
        )];
        words.extend(self.cluster_by.iter().map(ToString::to_string));
        words.extend(self.configured_indexes.iter().flatten().cloned());
        format!("{:032x}", hash_of(words))
    }
}

/// The positions of the columns of `plan` that `result` consists of, if it does nothing else.
fn columns_of(result: &LogicalPlan, plan: &LogicalPlan) -> Option<Vec<usize>> {
    let position = |expr: &Expr| {
        let expr = expr.clone().unalias();
        plan.schema().maybe_index_of_column(expr.try_as_col()?)
    };
    match result {
        _ if result == plan => Some((0..plan.schema().fields().len()).collect()),
        LogicalPlan::Projection(top) if *top.input == *plan => {
            top.expr.iter().map(position).collect()
        }
        _ => None,
    }
}

/// What some plans scan and call.
#[derive(Default)]
struct Parts {
    scans: Vec<TableScan>,
    /// Each function that is not DataFusion's, by name and address.
    functions: HashSet<(String, usize)>,
}

impl Parts {
    fn of<'a>(plans: impl IntoIterator<Item = &'a LogicalPlan>) -> Self {
        let mut parts = Self::default();
        for plan in plans {
            Materialized::visit(plan, &mut |node| {
                if let LogicalPlan::TableScan(scan) = node {
                    parts.scans.push(scan.clone());
                }
                _ = node.apply_expressions(|expr| {
                    expr.apply(|part| {
                        parts.functions.extend(own_function(part));
                        Ok(TreeNodeRecursion::Continue)
                    })
                });
            });
        }
        parts
    }

    /// The names of a scan and of a function that `known` lacks.
    fn beyond(&self, known: &Self) -> (Option<String>, Option<String>) {
        let is_known = |scan: &&TableScan| {
            (known.scans.iter()).any(|it| Arc::ptr_eq(&it.source, &scan.source))
        };
        let scan = self.scans.iter().find(|scan| !is_known(scan));
        let function = self.functions.difference(&known.functions).min();
        (
            scan.map(|it| it.table_name.to_string()),
            function.map(|it| it.0.clone()),
        )
    }
}

fn own_function(expr: &Expr) -> Option<(String, usize)> {
    let (name, function): (_, &dyn std::any::Any) = match expr {
        Expr::ScalarFunction(call) => (call.name(), &**call.func.inner()),
        Expr::AggregateFunction(call) => (call.func.name(), &**call.func.inner()),
        Expr::HigherOrderFunction(call) => (call.func.name(), &**call.func.inner()),
        Expr::WindowFunction(call) => match &call.fun {
            WindowFunctionDefinition::AggregateUDF(it) => (it.name(), &**it.inner()),
            WindowFunctionDefinition::WindowUDF(it) => (it.name(), &**it.inner()),
        },
        _ => return None,
    };
    let address = std::ptr::from_ref(function).addr();
    (!is_built_in(name, function)).then(|| (name.to_owned(), address))
}
