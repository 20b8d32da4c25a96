//! Estimates what following a change costs, beside computing a plan whole.
//!
//! The unit is the time in which one value is scanned, about a nanosecond.

use std::collections::HashMap;

use datafusion::common::TableReference;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan, TableScan};
use itertools::Itertools;

use super::keys::source;
use super::lookup::{file_table, is_plain, pushed_down};
use super::node::Node;
use super::operators::{Flips, Side, counts_up_to, rule};
use super::plans::is_of;
use crate::exec::Estimates;
use crate::scan::FileSet;
use crate::sql::Materialized;
use crate::table::FileSizes;

/// Encoding and writing a value.
pub(super) const WRITE: f64 = 8.0;
/// The share of its work that a scan does for scattered keys: it decodes their column, and touches most pages of the others.
const SCATTERED: f64 = 0.5;
/// A guess at the share of rows between a bound's old and new values.
const FLIPPED: f64 = 0.03;

/// What counts as small. It follows from the size of a row group, which is the least that is usually read.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    row_group_rows: f64,
    pub is_forced: bool,
}

impl Scale {
    pub fn of(sizes: FileSizes) -> Self {
        Self {
            row_group_rows: sizes.row_group_rows as f64,
            is_forced: false,
        }
    }

    /// An input of up to this size is read whole, rather than by keys.
    pub fn small_bytes(self) -> u64 {
        self.row_group_rows as u64 * 4
    }

    /// Up to this many rows are computed again sooner than their state is written.
    pub fn small_rows(self) -> f64 {
        self.row_group_rows / 2.0
    }

    /// Up to this many take less time than planning does.
    pub fn tiny_rows(self) -> f64 {
        self.row_group_rows / 16.0
    }

    /// The cost of planning and starting one plan.
    pub fn plan(self) -> f64 {
        self.row_group_rows
    }
}

pub(super) fn width(plan: &LogicalPlan) -> f64 {
    plan.schema().fields().len().max(1) as f64
}

/// The cost of holding, hashing and cancelling one row of `plan`.
pub(super) fn consolidation(plan: &LogicalPlan) -> f64 {
    20.0 + 3.0 * width(plan)
}

fn rows_of(scan: &TableScan) -> f64 {
    let stated = || {
        Some(
            *source_as_provider(&scan.source)
                .ok()?
                .statistics()?
                .num_rows
                .get_value()?,
        )
    };
    match file_table(scan) {
        Some(table) => table.files().known_rows(),
        None => stated().unwrap_or(0) as f64,
    }
}

/// The sum of `value` over the scans of `plan`, given the rows of each as far as they are known without reading.
pub(super) fn sum_scans(plan: &LogicalPlan, value: impl Fn(&LogicalPlan, f64) -> f64) -> f64 {
    let mut sum = 0.0;
    Materialized::visit(plan, &mut |node| {
        if let LogicalPlan::TableScan(scan) = node {
            sum += value(node, rows_of(scan));
        }
    });
    sum
}

/// Roughly how many rows the tables and files under `plan` have.
pub(crate) fn scanned_rows(plan: &LogicalPlan) -> f64 {
    sum_scans(plan, |_, rows| rows)
}

/// The cost of writing all rows of `table`.
pub(super) fn writing(table: &FileSet) -> f64 {
    table.known_rows() * table.schema.fields().len() as f64 * WRITE
}

/// Some rows, and the cost of computing them.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    pub rows: f64,
    pub cost: f64,
}

pub(super) struct CostModel<'a> {
    pub estimates: Estimates<'a>,
    pub scale: Scale,
}

impl CostModel<'_> {
    fn rows(&self, plan: &LogicalPlan) -> f64 {
        self.estimates.rows(plan)
    }

    /// The cost of the operator at the top of `plan`, over all its rows.
    fn own(&self, plan: &LogicalPlan) -> f64 {
        let (inputs, rows) = (plan.inputs(), self.rows(plan));
        let inputs = inputs.iter().map(|it| self.rows(it)).collect_vec();
        match (plan, &inputs[..]) {
            (LogicalPlan::TableScan(_), _) => rows * width(plan),
            // The smaller side's keys filter the scan of the larger.
            (LogicalPlan::Join(_), [a, b]) => 4.0 * (a.min(*b) + rows) + 0.5 * a.max(*b),
            // Many groups do not fit the cache.
            (LogicalPlan::Aggregate(_), [input]) if rows > 1e5 => input * (8.0 + width(plan)),
            (LogicalPlan::Aggregate(_), [input]) => input * width(plan),
            (LogicalPlan::Window(_), [input]) => 25.0 * input,
            (LogicalPlan::Sort(_), [input]) => 5.0 * input,
            _ => 0.5 * rows,
        }
    }

    /// The cost of computing all rows of `plan`.
    pub fn whole(&self, plan: &LogicalPlan) -> f64 {
        self.partly(plan, 1.0, &HashMap::new())
    }

    /// The cost of a `share` of them, where each of `overlaps` is the share of a table that statistics leave to read.
    #[recursive::recursive]
    fn partly(
        &self,
        plan: &LogicalPlan,
        share: f64,
        overlaps: &HashMap<TableReference, f64>,
    ) -> f64 {
        let own = match plan {
            LogicalPlan::TableScan(scan) => {
                let overlap = overlaps.get(&scan.table_name).unwrap_or(&1.0);
                let unpruned = if file_table(scan).is_some() {
                    SCATTERED * overlap
                } else {
                    1.0
                };
                self.own(plan) * (share + unpruned).min(1.0)
            }
            LogicalPlan::Join(_) if share < 1.0 => self.own(plan) * share + 3.0 * self.scale.plan(),
            _ => self.own(plan) * share,
        };
        let inputs = plan.inputs().into_iter();
        own + inputs
            .map(|it| self.partly(it, share, overlaps))
            .sum::<f64>()
    }

    /// The rows of `plan` that have one of so many `keys` in `values`.
    fn lookup(&self, plan: &LogicalPlan, mut values: Vec<Expr>, keys: f64) -> Work {
        values.retain(|value| is_plain(plan, value));
        let share = match values.is_empty() {
            true => 1.0,
            // Keys are drawn at random, and so may repeat.
            false => 1.0 - (-keys / self.estimates.distinct(plan, &values)).exp(),
        };
        self.narrowed(plan, &values, share)
    }

    /// A `share` of the rows of `plan`, which are chosen by `values`.
    fn narrowed(&self, plan: &LogicalPlan, values: &[Expr], share: f64) -> Work {
        let (mut direct, mut overlaps) = (HashMap::new(), HashMap::new());
        (values.iter()).for_each(|value| add_overlaps(plan, value, &mut direct));
        // Other tables are read by the keys of their joins.
        _ = plan.apply(|node| {
            if let LogicalPlan::Join(join) = node {
                for (left, right) in &join.on {
                    add_overlaps(&join.left, left, &mut overlaps);
                    add_overlaps(&join.right, right, &mut overlaps);
                }
            }
            Ok(TreeNodeRecursion::Continue)
        });
        let read = if direct.is_empty() { 1.0 } else { share };
        overlaps.extend(direct);
        Work {
            rows: self.rows(plan) * share,
            cost: self.partly(plan, read, &overlaps) + 2.0 * self.scale.plan(),
        }
    }

    /// The rows that `node` gains and loses, once those of its leaves have been read.
    #[recursive::recursive]
    pub fn delta(&self, node: &Node<'_>) -> Work {
        if let Some(leaf) = &node.leaf {
            let rows = leaf.counts().map_or(0, |it| it.added + it.retired) as f64;
            return Work { rows, cost: 0.0 };
        }
        if !node.is_changed {
            return Work::default();
        }
        let inputs = node.inputs.iter().map(|it| self.delta(it)).collect_vec();
        let (rows, cost) =
            (inputs.iter()).fold((0.0, 0.0), |sum, it| (sum.0 + it.rows, sum.1 + it.cost));
        let own = match (node.plan, &node.inputs[..]) {
            (LogicalPlan::Join(join), _) => self.joined(node.plan, join, &inputs),
            // Its input seldom runs empty.
            _ if counts_up_to(node.plan).is_some() => Work {
                rows: 0.0,
                cost: 3.0 * self.scale.plan(),
            },
            (_, [input]) => self.through(node, input.plan, rows),
            _ => Work { rows, cost: 0.0 },
        };
        Work {
            rows: own.rows,
            cost: cost + own.cost,
        }
    }

    /// The work of a node whose one `input` has so many `changed` rows.
    fn through(&self, node: &Node<'_>, input: &LogicalPlan, changed: f64) -> Work {
        let ratio = self.rows(node.plan) / self.rows(input);
        let (read, passed) = match rule(node.plan).group_keys() {
            Some(_) if node.has_moved => (self.narrowed(input, &[], 1.0), 0.0),
            Some(keys) => (self.lookup(input, keys, changed), 0.0),
            None if node.has_moved => match Flips::of(node) {
                flips if flips.are_bounded() => {
                    (self.narrowed(input, &flips.compared, FLIPPED), changed)
                }
                _ => (self.narrowed(input, &[], 1.0), changed),
            },
            None => {
                let rows = changed * ratio;
                return Work {
                    rows,
                    cost: changed,
                };
            }
        };
        let each = self.own(node.plan) / self.rows(input) + consolidation(input);
        let mut rows = 2.0 * read.rows * ratio;
        if !node.has_moved {
            // Most rows of a group are as they were.
            rows = rows.min(4.0 * changed);
        }
        Work {
            rows: rows + passed * ratio,
            cost: read.cost + 2.0 * read.rows * each + 2.0 * self.scale.plan(),
        }
    }

    fn joined(&self, plan: &LogicalPlan, join: &Join, changes: &[Work]) -> Work {
        let mut work = Work::default();
        for side in Side::BOTH {
            let (changed, own, other) = (
                side.pick(changes).0.rows,
                side.of(join),
                side.other().of(join),
            );
            if changed == 0.0 {
                continue;
            }
            let (own_keys, other_keys): (Vec<_>, Vec<_>) =
                side.equalities(&join.on).into_iter().unzip();
            let keys = changed.min(self.estimates.distinct(own, &own_keys));
            let matches = self.lookup(other, other_keys, keys);
            let mut rows = changed * self.rows(plan) / self.rows(own);
            work.cost += matches.cost + changed * consolidation(own) + self.scale.plan();
            if join.join_type != JoinType::Inner && !side.stands_alone(join) {
                let peers = self.lookup(own, own_keys, keys);
                let pairs = matches.rows * (self.rows(plan) / self.rows(other)).max(1.0);
                work.cost += peers.cost
                    + 2.0 * (peers.rows * consolidation(own) + pairs * consolidation(plan));
                rows = rows.min(2.0 * pairs);
            }
            work.rows += rows;
        }
        work
    }
}

/// Notes for each table in `plan` that keys on `value` reach how well its statistics prune by them.
#[recursive::recursive]
fn add_overlaps(plan: &LogicalPlan, value: &Expr, overlaps: &mut HashMap<TableReference, f64>) {
    match plan {
        LogicalPlan::TableScan(scan) => {
            let overlap = file_table(scan).and_then(|table| {
                let (column, _) = source(value, &table.files().schema)?;
                Some(table.files().overlap(column))
            });
            let least = overlaps.entry(scan.table_name.clone()).or_insert(1.0);
            *least = least.min(overlap.unwrap_or(1.0));
        }
        LogicalPlan::Join(join) => {
            let sides = [&join.left, &join.right].into_iter();
            (sides.filter(|side| is_of(side, value)))
                .for_each(|side| add_overlaps(side, value, overlaps));
        }
        _ if rule(plan).group_keys().is_some_and(|keys| keys.is_empty()) => {}
        _ => {
            for input in plan.inputs() {
                for (_, value) in pushed_down(plan, input, &[(value.clone(), value.clone())]) {
                    add_overlaps(input, &value, overlaps);
                }
            }
        }
    }
}
