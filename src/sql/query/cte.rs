//! Common table expressions.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, TableReference};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::{LogicalPlanBuilder, RecursiveQuery};
use datafusion::sql::sqlparser::ast::{
    Cte, Ident, Query, SetExpr, SetOperator, SetQuantifier, visit_relations,
};
use itertools::Itertools;

use super::from::renamed;
use super::order::OrderedPlan;
use super::repeatable::{is_nondeterministic, repeatable};
use super::uuid::makes_uuids;
use super::{Materialized, Planner, nodes};
use crate::sql::functions::compare::needs_key;
use crate::sql::types::TEXT;
use crate::sql::workarounds::{equal_values, work_table};
use crate::sql::{depth, errors, size, syntax};

pub(super) struct PlannedCte {
    rows: OrderedPlan,
    reads: usize,
    /// Whether it calls `random()` or the like.
    is_volatile: bool,
}

impl Planner<'_> {
    pub(super) fn count_readers(&mut self, statement: &Query) {
        _ = visit_relations(statement, |name| {
            if let Some(key) = syntax::parts(name).pop() {
                *self.readers.entry(key.value).or_default() += 1;
            }
            ControlFlow::<()>::Continue(())
        });
    }

    /// [`find`](crate::sql::query::relation::find) has given the CTE a name that no other has.
    pub(super) fn define(&mut self, cte: &Cte, recursive: bool) -> Result<()> {
        let before = self.volatile_calls;
        let rows = match recursive {
            true => self.query_with(&cte.query, &|planner, body| planner.recursive(cte, body))?,
            false => self.query(&cte.query)?,
        };
        let mut rows = renamed(rows, Some(&cte.alias))?;
        let mut is_volatile = self.volatile_calls > before;
        if self.readers.get(&cte.alias.name.value) > Some(&1) {
            let size = size::check_plan(&rows.plan, depth::MAX_PLAN_DEPTH)
                .map_err(|error| errors::locate(error, cte.alias.name.span))?;
            is_volatile = is_volatile || is_nondeterministic(&rows.plan)?;
            if !is_volatile {
                rows.plan = repeatable(rows.plan)?;
            }
            if (is_volatile || size.is_large()) && self.is_computed_once(&rows.plan)? {
                rows.plan = match std::mem::take(&mut is_volatile) {
                    true => Materialized::volatile(rows.plan, size.plan_depth)?,
                    false => Materialized::large(rows.plan, size.plan_depth)?,
                };
            }
        }
        self.register(cte, rows, is_volatile);
        Ok(())
    }

    /// The rows of a table or view. Each reader of a volatile view draws its own values.
    pub(super) fn read_input(&mut self, key: &str, plan: &LogicalPlan) -> Result<LogicalPlan> {
        if let Some(known) = self.views.get(key) {
            return Ok(known.clone());
        }
        self.has_uuids |= makes_uuids(plan)?;
        let mut plan = plan.clone();
        if self.readers.get(key) > Some(&1) {
            let size = size::check_plan(&plan, depth::MAX_PLAN_DEPTH)?;
            if size.is_large() && !is_nondeterministic(&plan)? {
                plan = Materialized::large(plan, size.plan_depth)?;
            }
            self.views.insert(key.to_owned(), plan.clone());
        }
        Ok(plan)
    }

    fn register(&mut self, cte: &Cte, rows: OrderedPlan, is_volatile: bool) {
        let defined = PlannedCte {
            rows,
            reads: 0,
            is_volatile,
        };
        self.ctes.insert(cte.alias.name.value.clone(), defined);
    }

    pub(super) fn read_cte(&mut self, key: &str, written: &Ident) -> Result<OrderedPlan> {
        let refuse = |problem| Err(errors::at(written.span, format!("{written} {problem}")));
        let Some(cte) = self.ctes.get_mut(key) else {
            return refuse("reads itself, which it may only do after its last UNION");
        };
        cte.reads += 1;
        // DuckDB computes a CTE once. Each reader here would draw other values.
        if cte.is_volatile && cte.reads > 1 {
            let message = format!(
                "{written} draws random values for each row of the query around it, so reading it twice is not supported"
            );
            return Err(errors::unsupported_at(written.span, message));
        }
        self.volatile_calls += usize::from(cte.is_volatile);
        Ok(cte.rows.clone())
    }

    /// The body of a CTE that may read itself.
    fn recursive(&mut self, cte: &Cte, body: &SetExpr) -> Result<OrderedPlan> {
        let SetExpr::SetOperation {
            left,
            op: op @ SetOperator::Union,
            set_quantifier:
                quantifier @ (SetQuantifier::All | SetQuantifier::Distinct | SetQuantifier::None),
            right,
        } = body
        else {
            return self.set_expr(body);
        };
        let first = renamed(self.set_expr(left)?, Some(&cte.alias))?.unordered()?;
        let wanted = first.schema().fields().iter().map(|field| {
            let data_type = match field.data_type() {
                DataType::Utf8 => TEXT,
                DataType::Null => DataType::Int32,
                other => other.clone(),
            };
            (field.name().clone(), data_type)
        });
        let wanted = wanted.collect_vec();
        let key = &cte.alias.name.value;
        let fields = wanted
            .iter()
            .map(|(name, found)| Field::new(name, found.clone(), true));
        let schema = Arc::new(Schema::new(fields.collect_vec()));
        let table = CteWorkTable::new(key, Arc::clone(&schema));
        let source = provider_as_source(Arc::new(table));
        let so_far = LogicalPlanBuilder::scan(TableReference::bare(&**key), source, None)?;
        self.register(cte, so_far.build()?.into(), false);

        self.working_tables.push(key.clone());
        let step = self.set_expr(right)?.unordered()?;
        self.working_tables.pop();
        let reads = self.ctes.get(key).map_or(0, |defined| defined.reads);
        if reads == 0 || step.schema().fields().len() != wanted.len() {
            return self.set_operation(*op, *quantifier, vec![first, step]);
        }
        // The first term settles the types.
        let first = Arc::new(nodes::reshape(first, wanted.clone())?);
        let has_forms = wanted.iter().any(|(_, found)| needs_key(found));
        let step = Arc::new(nodes::reshape(shared(step, key, schema)?, wanted)?);
        let distinct = *quantifier != SetQuantifier::All;
        let query = RecursiveQuery::try_new(key.clone(), first, step, distinct)?;
        let plan = LogicalPlan::RecursiveQuery(query);
        // The recursion itself tells rows apart by their bits.
        Ok(OrderedPlan::from(if distinct && has_forms {
            equal_values::distinct(plan)?
        } else {
            plan
        }))
    }

    /// Whether `plan` reads a recursive CTE from within, and so changes with each of its steps.
    pub(super) fn reads_working_table(&self, plan: &LogicalPlan) -> Result<bool> {
        let names = &self.working_tables;
        Ok(!names.is_empty()
            && plan.exists(|node| Ok(names.iter().any(|name| is_scan_of(node, name))))?)
    }
}

fn is_scan_of(node: &LogicalPlan, name: &str) -> bool {
    matches!(node, LogicalPlan::TableScan(scan) if scan.table_name.table() == name)
}

/// `step` with a working table that can be scanned as often as it does so.
fn shared(step: LogicalPlan, name: &str, schema: SchemaRef) -> Result<LogicalPlan> {
    let source = provider_as_source(work_table::shared_table(name, schema)?);
    let mut scans = 0;
    let replaced = step.clone().transform_up(|mut node| {
        let is_own = is_scan_of(&node, name);
        if let (true, LogicalPlan::TableScan(scan)) = (is_own, &mut node) {
            scan.source = Arc::clone(&source);
            scans += 1;
        }
        Ok(Transformed::new_transformed(node, is_own))
    })?;
    Ok(if scans > 1 { replaced.data } else { step })
}
