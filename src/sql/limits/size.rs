//! Refuses SQL that is too large to plan.
//!
//! A short text can stand for a huge plan. Each reader of a CTE or view gets a copy of it, and a
//! macro or function may repeat its argument, so 60 lines can spell 2^60 parts.

use std::collections::HashMap;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::sql::functions::kernel::Kernel;
use crate::sql::{FunctionId, Materialized, types};

const MAX_BYTES: usize = 8 << 20;
/// Words, numbers, strings and signs in one text.
pub(in crate::sql) const MAX_TOKENS: usize = 1_000_000;
/// Terms of one chain of operators, such as `OR` or `UNION`.
pub(in crate::sql) const MAX_CHAIN: usize = 10_000;
/// Tables in one `FROM`.
pub(in crate::sql) const MAX_TABLES: usize = 256;
const MAX_COLUMNS: usize = 12_000;
/// The parts that may come of repeating what is written once.
pub(in crate::sql) const MAX_GROWTH: usize = 100_000;
/// Nodes of a plan, with a copy of each CTE and view for each of its readers.
pub(in crate::sql) const MAX_STEPS: usize = 25_000;
/// The readers of a larger CTE or view share one copy, so that a chain of them does not double with each link.
const MAX_COPIED_STEPS: usize = 1000;
/// Expression nodes in all those plan nodes, other than columns that are passed on.
const MAX_PARTS: usize = 2_000_000;
/// Lists, structs and maps within each other. Delta's readers stop at about 40.
pub(in crate::sql) const MAX_TYPE_DEPTH: usize = 32;

pub(in crate::sql) fn check_text(sql: &str) -> Result<()> {
    if sql.len() > MAX_BYTES {
        let limit = MAX_BYTES >> 20;
        return plan_err!("the SQL is longer than {limit} MB; move its data to a seed or a file");
    }
    Ok(())
}

pub(in crate::sql) fn check_width(columns: usize) -> Result<()> {
    if columns > MAX_COLUMNS {
        return plan_err!("a select has more than {MAX_COLUMNS} columns; name those that you need");
    }
    Ok(())
}

pub(in crate::sql) fn check_type(data_type: &DataType) -> Result<()> {
    let (mut pending, mut parts) = (vec![(data_type, 0)], 0);
    while let Some((part, depth)) = pending.pop() {
        check_type_depth(depth)?;
        parts += 1;
        if parts > MAX_GROWTH {
            return plan_err!("a type has more than {MAX_GROWTH} fields; keep the value as JSON");
        }
        let members = match part {
            DataType::Struct(fields) => fields.iter().map(|it| it.data_type()).collect(),
            other if let Some(entry) = types::entry(other) => entry.to_vec(),
            other => Vec::from_iter(types::item(other)),
        };
        pending.extend(members.into_iter().map(|member| (member, depth + 1)));
    }
    Ok(())
}

pub(in crate::sql) fn check_type_depth(depth: usize) -> Result<()> {
    if depth > MAX_TYPE_DEPTH {
        return plan_err!(
            "a type is nested more than {MAX_TYPE_DEPTH} levels deep; keep the value as JSON"
        );
    }
    Ok(())
}

/// The size of an expression.
#[derive(Clone, Copy, Default)]
pub(in crate::sql) struct ExprSize {
    pub written: usize,
    /// Once the optimizer has spelled it out.
    pub expanded: usize,
    depth: usize,
}

/// For the computed columns of a plan, by name, the parts of the expressions behind them.
type Computed<'a> = HashMap<&'a str, usize>;

impl ExprSize {
    pub fn of(expr: &Expr) -> Self {
        Self::over(expr, &Computed::new())
    }

    #[recursive::recursive]
    fn over(expr: &Expr, computed: &Computed<'_>) -> Self {
        let column = expr.try_as_col().and_then(|it| computed.get(&*it.name));
        let mut all = Self {
            written: 1,
            depth: 1,
            expanded: column.map_or(1, |parts| *parts),
        };
        // `coalesce(a, b)` becomes `CASE WHEN a IS NOT NULL THEN a ELSE b END`.
        let mut repeated = match expr {
            Expr::ScalarFunction(call)
                if *FunctionId::of(expr) == FunctionId::Coalesce
                    && Kernel::called_by(expr).is_none() =>
            {
                call.args.len().max(1) - 1
            }
            Expr::Between(_) => 1,
            _ => 0,
        };
        let _ = expr.apply_children(|child| {
            let Self {
                written,
                expanded,
                depth,
            } = Self::over(child, computed);
            let copies = if repeated > 0 { 2 } else { 1 };
            repeated = repeated.saturating_sub(1);
            all.written += written;
            all.depth = all.depth.max(depth + 1);
            all.expanded = all.expanded.saturating_add(expanded.saturating_mul(copies));
            Ok(TreeNodeRecursion::Continue)
        });
        all
    }

    /// Refuses what has grown out of all proportion to the `written` parts that it came from.
    pub fn check_growth(self, written: usize) -> Result<()> {
        if self.expanded > MAX_GROWTH + 8 * written {
            return plan_err!(
                "an expression grows to more than {MAX_GROWTH} parts, as each of its levels repeats the one below; \
                 store an inner level as a column of a table"
            );
        }
        Ok(())
    }
}

/// Refuses a plan that is too large, or more than `max_depth` nodes deep. The work is bounded
/// however large the plan is.
pub(in crate::sql) fn check_plan(plan: &LogicalPlan, max_depth: usize) -> Result<PlanSize> {
    let mut size = PlanSize {
        max_depth,
        steps: 0,
        parts: 0,
        plan_depth: 0,
        expr_depth: 0,
    };
    size.add(plan, 0)?;
    super::depth::ensure_stack_margin(size.plan_depth, size.expr_depth);
    Ok(size)
}

pub(in crate::sql) struct PlanSize {
    max_depth: usize,
    steps: usize,
    parts: usize,
    pub plan_depth: usize,
    expr_depth: usize,
}

impl PlanSize {
    /// Whether it is too large to copy for each of its readers.
    pub fn is_large(&self) -> bool {
        self.steps > MAX_COPIED_STEPS
    }

    #[recursive::recursive]
    fn add<'a>(&mut self, plan: &'a LogicalPlan, depth: usize) -> Result<Computed<'a>> {
        const WAY_OUT: &str = "store a part of it as a table";
        const COPIES: &str = "with a copy of each CTE and view for each of its readers";
        self.steps += 1;
        let depth = match plan {
            LogicalPlan::TableScan(scan) => depth + Materialized::of(scan).map_or(0, |it| it.depth),
            _ => depth,
        };
        self.plan_depth = self.plan_depth.max(depth);
        if depth > self.max_depth {
            let limit = self.max_depth;
            return plan_err!(
                "the query is more than {limit} steps deep, with its views; {WAY_OUT}"
            );
        }
        if self.steps > MAX_STEPS {
            return plan_err!("the query has more than {MAX_STEPS} steps, {COPIES}; {WAY_OUT}");
        }
        let mut computed = Computed::new();
        for input in plan.inputs() {
            let mut more = self.add(input, depth + 1)?;
            if more.len() > computed.len() {
                std::mem::swap(&mut more, &mut computed);
            }
            for (name, parts) in more {
                let known = computed.entry(name).or_default();
                *known = parts.max(*known);
            }
        }
        plan.apply_subqueries(|query| {
            self.add(query, depth + 1)?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        // A condition moves down to the tables, and takes in the expression of each column on its way.
        let moves = matches!(plan, LogicalPlan::Filter(_) | LogicalPlan::Join(_));
        let mut sizes = Vec::new();
        plan.apply_expressions(|expr| {
            let parts = ExprSize::over(expr, &computed);
            self.expr_depth = self.expr_depth.max(parts.depth);
            if moves {
                parts.check_growth(parts.written)?;
            }
            self.parts += parts.written - usize::from(matches!(expr, Expr::Column(_)));
            sizes.push(parts.expanded);
            Ok(TreeNodeRecursion::Continue)
        })?;
        if self.parts > MAX_PARTS {
            return plan_err!(
                "the query's expressions have more than {MAX_PARTS} parts, {COPIES}; {WAY_OUT}"
            );
        }
        Ok(match plan {
            LogicalPlan::Projection(_) => {
                let names = plan.schema().fields().iter().map(|it| it.name().as_str());
                names.zip(sizes).filter(|(_, parts)| *parts > 1).collect()
            }
            // No condition on their results moves below them.
            LogicalPlan::Limit(_) => Computed::new(),
            _ => computed,
        })
    }
}
