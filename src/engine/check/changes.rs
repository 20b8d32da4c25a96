//! Brings a record up to date from the changes to the inputs.

use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::DataFrame;
use futures::future::BoxFuture;

use super::emptiness::Proof;
use super::inputs::{InputChanges, Tracked};
use super::record::{Count, Finding};
use super::totals::{Current, Recorded, Totals};
use super::{Check, CheckMethod, Checker};
use crate::catalog::{Difference, Scope};
use crate::engine::mirror::rebuild_after;
use crate::error::{Error, Result};
use crate::exec::scans;
use crate::ivm::DeltaPlanner;
use crate::scan::FileTable;
use crate::sql::Materialized;
use crate::strategy::RefreshMode;
use crate::table::FileSizes;

/// Inputs up to this size are checked in the time that it takes to find their changes.
const SMALL_BYTES: u64 = 256 << 10;

/// What is known of a query's rows without a full check.
#[derive(Default)]
pub(super) struct Followed {
    /// The finding since which the changes are known.
    pub base: Option<Finding>,
    pub count: Option<Count>,
    /// Whether it has the very rows that it had for `base`.
    pub has_same_rows: bool,
    /// A plan for its rows that reads no large input.
    pub rows: Option<LogicalPlan>,
    pub totals: Recorded,
    /// What `count` or `rows` took.
    pub method: CheckMethod,
}

impl Followed {
    fn same_as(base: &Finding, method: CheckMethod) -> Self {
        Self {
            base: Some(base.clone()),
            count: Some(base.count),
            has_same_rows: true,
            rows: None,
            totals: base.totals.clone(),
            method,
        }
    }

    fn with_totals(current: Current, method: CheckMethod) -> Self {
        Self {
            rows: Some(current.query),
            totals: current.recorded,
            method,
            ..Self::default()
        }
    }
}

/// Goes on from the first of `findings` since which the changes are known.
pub(super) fn follow<'a>(
    scope: &'a Scope,
    tracked: &'a Tracked,
    findings: &'a [Finding],
    mode: RefreshMode,
) -> BoxFuture<'a, Result<Followed>> {
    Box::pin(async move {
        let findings = || findings.iter().filter(|_| mode != RefreshMode::Full);
        if let Some(base) = findings().find(|it| tracked.is_as_in(it)) {
            return Ok(Followed::same_as(base, CheckMethod::Unchanged));
        }
        let weighs_cost = mode != RefreshMode::Incremental;
        if weighs_cost && tracked.bytes_of(&tracked.query) <= SMALL_BYTES {
            return Ok(Followed::default());
        }
        let mut since = None;
        for base in findings().collect::<Vec<_>>() {
            match tracked.changes_since(base, weighs_cost).await {
                Some(changes) if changes.differences.is_empty() => {
                    return Ok(Followed::same_as(base, CheckMethod::Unchanged));
                }
                Some(changes) => since = Some((base, changes)),
                None => continue,
            }
            break;
        }
        if since.is_none() && !has_aggregate(&tracked.query) {
            return Ok(Followed::default());
        }
        let followed = follow_changes(scope, tracked, since.as_ref()).await;
        Ok(Followed {
            base: since.map(|(base, _)| base.clone()),
            ..or_full_check(followed)?
        })
    })
}

fn follow_changes<'a>(
    scope: &'a Scope,
    tracked: &'a Tracked,
    since: Option<&'a (&'a Finding, InputChanges)>,
) -> BoxFuture<'a, Result<Followed>> {
    Box::pin(async move {
        let ivm = &DeltaPlanner::new(scope.planner(), FileSizes::default());
        let query = ivm.prepare(tracked.query.clone())?;
        let totals = Totals::of(&query, tracked, ivm.small_bytes())?;
        if let Some((base, changes)) = since {
            let proof = Proof { ivm, changes };
            if let Some(totals) = totals.as_ref().filter(|it| it.are_in(&base.totals)) {
                match totals.update(&base.totals, &proof).await? {
                    Some(now) if now.recorded == base.totals && !changes.reach(&now.query) => {
                        // A limit may have been raised since, and then the rows are counted again.
                        let same = Followed::same_as(base, CheckMethod::Incremental);
                        let rows = Some(now.query);
                        return Ok(Followed { rows, ..same });
                    }
                    Some(now) => return Ok(Followed::with_totals(now, CheckMethod::Incremental)),
                    None => {}
                }
            } else if let Some([gained, lost]) = gained_and_lost(&query, base, &proof).await? {
                let rows = (base.count.rows + gained).checked_sub(lost);
                let rows = (rows.or(base.count.is_lower_bound.then_some(0)))
                    .ok_or_else(|| Error::internal("a check has lost more rows than it had"))?;
                return Ok(Followed {
                    count: Some(Count { rows, ..base.count }),
                    has_same_rows: gained + lost == 0,
                    method: CheckMethod::Incremental,
                    ..Followed::default()
                });
            }
        }
        let computed = match totals {
            Some(totals) => totals.compute(&ivm.planner).await?,
            None => None,
        };
        Ok(computed.map_or_else(Followed::default, |it| {
            Followed::with_totals(it, CheckMethod::Full)
        }))
    })
}

/// How many rows `query` has gained and lost since `base`. `None` if a full check is needed, or cheaper.
async fn gained_and_lost(
    query: &LogicalPlan,
    base: &Finding,
    proof: &Proof<'_>,
) -> Result<Option<[u64; 2]>> {
    let (Proof { ivm, changes }, mut counts) = (proof, [0, 0]);
    if base.count == Count::exactly(0) && proof.stays_empty(query).await? {
        return Ok(Some(counts));
    }
    let Some(rows) = changes.of_plan(ivm, query).await? else {
        return Ok(None);
    };
    for (count, rows) in counts.iter_mut().zip([rows.added, rows.retired]) {
        if let Some(rows) = rows {
            *count = ivm.planner.count(LogicalPlanBuilder::new(rows)).await?;
        }
    }
    Ok(Some(counts))
}

fn has_aggregate(plan: &LogicalPlan) -> bool {
    let mut found = false;
    Materialized::visit(plan, &mut |node| {
        found |= matches!(node, LogicalPlan::Aggregate(_));
    });
    found
}

impl Checker {
    /// Whether looking up the keys of `new_rows` shows that `check` finds no row. Without any new rows it must find none.
    pub fn passes_by_lookup<'a>(
        &'a self,
        check: &'a Check<'a>,
        new_rows: &'a DataFrame,
    ) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            let (scope, new_rows) = (&self.scope, new_rows.logical_plan());
            let (LogicalPlan::TableScan(scan), false) = (new_rows, check.mode == RefreshMode::Full)
            else {
                return Ok(false);
            };
            let query = scope.analyze(scope.plan(check.query).await?)?;
            let mut changes = InputChanges {
                weighs_cost: check.mode == RefreshMode::Auto,
                ..InputChanges::default()
            };
            for scan in scans(&query) {
                let bytes = scope.input(&scan).map_or(0, |input| input.bytes());
                changes.bytes.insert(scan.table_name, bytes);
            }
            let files = datafusion::datasource::source_as_provider(&scan.source)?;
            let added = Difference {
                added: Some(new_rows.clone()),
                bytes: (files.downcast_ref()).map_or(0, FileTable::selected_bytes),
                ..Difference::default()
            };
            changes.differences.insert(scan.table_name.clone(), added);
            let ivm = &DeltaPlanner::new(scope.planner(), FileSizes::default());
            let (query, changes) = (ivm.prepare(query)?, &changes);
            // A query that does not scan the new rows would pass unread.
            if !changes.reach(&query) {
                return Ok(false);
            }
            or_full_check(Proof { ivm, changes }.stays_empty(&query).await)
        })
    }
}

/// Following changes can fail where a full check does not, as a table's refresh can where its rebuild does not.
fn or_full_check<T: Default>(found: Result<T>) -> Result<T> {
    found.or_else(|error| rebuild_after(error).map(|_| T::default()))
}
