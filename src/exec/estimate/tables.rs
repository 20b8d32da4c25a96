//! The estimates for a plan's scans, which may take I/O and so are made beforehand.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::stats::Precision::Exact;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{ColumnStatistics, Result, Statistics};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableType};
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};
use futures::future::{BoxFuture, try_join_all};

use super::selectivity::{magnitude_of, number};
use super::{ColumnEstimate, Estimate, Evidence, UNKNOWN_ROWS, sample};
use crate::scan::FileTable;

/// The bytes of a `Utf8View`, beside those of a long text.
const VIEW_BYTES: f64 = 16.0;

/// By the address of each scan's schema, which the copies of a node share.
pub(in crate::exec) struct TableEstimates(HashMap<usize, Estimate>);

fn address(scan: &TableScan) -> usize {
    Arc::as_ptr(&scan.projected_schema).addr()
}

impl TableEstimates {
    pub fn load<'a>(plan: &'a LogicalPlan, state: &'a dyn Session) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            let (mut scans, mut tested) = (Vec::new(), HashSet::new());
            plan.apply_with_subqueries(|node| {
                match node {
                    LogicalPlan::TableScan(scan) => scans.push(scan.clone()),
                    _ => add_tested_columns(node, &mut tested)?,
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
            let all = try_join_all(scans.iter().map(|it| statistics(it, state, &tested))).await?;
            let mut estimates = HashMap::new();
            for (scan, known) in scans.iter().zip(all) {
                let mut estimate = estimate(scan, known);
                // Copies may have come to read other files.
                if estimates.contains_key(&address(scan)) {
                    (estimate.columns.iter_mut()).for_each(|it| it.magnitude = f64::INFINITY);
                }
                estimates.insert(address(scan), estimate);
            }
            Ok(Self(estimates))
        })
    }

    pub(super) fn of(&self, scan: &TableScan) -> Estimate {
        let known = self.0.get(&address(scan)).cloned();
        known.unwrap_or_else(|| Estimate::unknown(&scan.projected_schema, UNKNOWN_ROWS))
    }
}

/// Adds the names of the columns whose values bear on an estimate, given those of the nodes above.
fn add_tested_columns(node: &LogicalPlan, names: &mut HashSet<String>) -> Result<()> {
    let add = |expr: &Expr, names: &mut HashSet<String>| {
        expr.apply(|part| {
            if let Some(column) = part.try_as_col().filter(|it| !names.contains(&it.name)) {
                names.insert(column.name.clone());
            }
            Ok(TreeNodeRecursion::Continue)
        })
    };
    let outputs = node.schema().fields().iter().enumerate();
    match node {
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) | LogicalPlan::Aggregate(_) => {
            node.apply_expressions(|expr| add(expr, names))?;
        }
        LogicalPlan::Window(window) => {
            for call in &window.window_expr {
                if let Expr::WindowFunction(call) = call.clone().unalias() {
                    (call.params.partition_by.iter())
                        .try_for_each(|key| add(key, names).map(drop))?;
                }
            }
        }
        LogicalPlan::Projection(projection) => {
            for (position, field) in outputs {
                if names.contains(field.name()) {
                    add(&projection.expr[position], names)?;
                }
            }
        }
        LogicalPlan::Union(union) => {
            for (position, field) in outputs {
                if names.contains(field.name()) {
                    let fields = union.inputs.iter().map(|it| it.schema().field(position));
                    names.extend(fields.map(|field| field.name().clone()));
                }
            }
        }
        _ => {}
    }
    Ok(())
}

/// The statistics of the columns that `scan` reads.
fn statistics<'a>(
    scan: &'a TableScan,
    state: &'a dyn Session,
    tested: &'a HashSet<String>,
) -> BoxFuture<'a, Result<Statistics>> {
    Box::pin(async move {
        let (table, columns) = (source_as_provider(&scan.source)?, &scan.projected_schema);
        let wanted = |name: &str| tested.contains(name);
        if let Some(files) = table.downcast_ref::<FileTable>() {
            let known = files.estimate(state, &scan.filters, columns.as_arrow(), &wanted);
            return Ok(known.await?);
        }
        let stated = table
            .statistics()
            .map(|known| match known.column_statistics.is_empty() {
                true => known,
                false => known.project(scan.projection.as_ref()),
            });
        // A spool states only its rows, and may have them in memory.
        if let Some(known) = stated
            .clone()
            .filter(|_| table.table_type() != TableType::Temporary)
        {
            return Ok(known);
        }
        let rows = table
            .scan(state, scan.projection.as_ref(), &[], None)
            .await?;
        let rows = rows.as_ref();
        let sampled = sample::of_memory(rows, &wanted)?.or_else(|| sample::of_series(rows));
        if let Some(known) = sampled.or(stated) {
            return Ok(known);
        }
        let known = StatisticsContext::new().compute(rows, &StatisticsArgs::new())?;
        Ok(Arc::unwrap_or_clone(known))
    })
}

fn estimate(scan: &TableScan, known: Statistics) -> Estimate {
    let rows = known.num_rows.get_value();
    let rows = rows.map_or(UNKNOWN_ROWS, |rows| *rows as f64);
    let mut estimate = Estimate::unknown(&scan.projected_schema, rows);
    let fields = scan.projected_schema.fields().iter();
    for ((column, field), known) in
        (estimate.columns.iter_mut().zip(fields)).zip(&known.column_statistics)
    {
        column.learn(known);
        if let (None, Some(bytes)) = (
            field.data_type().primitive_width(),
            known.byte_size.get_value(),
        ) {
            column.width = VIEW_BYTES + *bytes as f64 / column.table_rows;
        }
    }
    estimate.limited(scan.fetch)
}

impl ColumnEstimate {
    fn learn(&mut self, known: &ColumnStatistics) {
        let rows = self.table_rows;
        self.is_scanned = true;
        let ends = known.min_value.get_value().zip(known.max_value.get_value());
        self.range = ends.and_then(|(low, high)| number(low).zip(number(high)));
        if let (Exact(low), Exact(high)) = (&known.min_value, &known.max_value)
            && let Some((low, high)) = magnitude_of(low).zip(magnitude_of(high))
        {
            self.magnitude = low.max(high);
        }
        if let Some(nulls) = known.null_count.get_value() {
            self.null_share = (*nulls as f64 / rows).min(1.0);
        }
        let span = self.span().unwrap_or(f64::INFINITY);
        if let Some(distinct) = known.distinct_count.get_value() {
            *self = self.with_domain((*distinct as f64).min(span).min(rows));
        } else if span <= rows / 2.0 || span == rows {
            // Rows that outnumber their range must fill it, and so do keys that count up.
            *self = self.with_domain(span);
        } else if known.null_count.get_value().is_some() && self.evidence == Evidence::None {
            (self.domain, self.evidence) = (span.min(rows), Evidence::UpperBound);
        }
    }
}
