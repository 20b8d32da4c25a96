//! Common table expressions.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, TableReference};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::{LogicalPlanBuilder, RecursiveQuery};
use datafusion::sql::sqlparser::ast::{Cte, Ident, SetExpr, SetOperator, SetQuantifier};
use itertools::Itertools;

use super::from::renamed;
use super::order::Rows;
use super::{Planner, nodes};
use crate::sql::types::TEXT;
use crate::sql::{depth, errors, size};

pub(super) struct Defined {
    rows: Rows,
    reads: usize,
    /// Whether it calls `random()` or the like.
    is_volatile: bool,
}

impl Planner<'_> {
    /// [`find`](crate::sql::relation::find) has given the CTE a name that no other has.
    pub(super) fn define(&mut self, cte: &Cte, recursive: bool) -> Result<()> {
        let before = self.volatile_calls;
        let rows = match recursive {
            true => self.query_with(&cte.query, &|planner, body| planner.recursive(cte, body))?,
            false => self.query(&cte.query)?,
        };
        let rows = renamed(rows, Some(&cte.alias))?;
        self.register(cte, rows, self.volatile_calls > before);
        Ok(())
    }

    fn register(&mut self, cte: &Cte, rows: Rows, is_volatile: bool) {
        let defined = Defined {
            rows,
            reads: 0,
            is_volatile,
        };
        self.ctes.insert(cte.alias.name.value.clone(), defined);
    }

    pub(super) fn read_cte(&mut self, key: &str, written: &Ident) -> Result<Rows> {
        let refuse = |problem| Err(errors::at(written.span, format!("{written} {problem}")));
        let Some(cte) = self.ctes.get_mut(key) else {
            return refuse("reads itself, which it may only do after its last UNION");
        };
        cte.reads += 1;
        // DuckDB computes a CTE once. Each reader here would draw other values.
        if cte.is_volatile && cte.reads > 1 {
            return refuse("draws random values, so reading it twice is not supported; store it");
        }
        // Only a second read makes the plan grow faster than the text.
        if cte.reads == 2 {
            size::check_plan(&cte.rows.plan, depth::MAX_PLAN_DEPTH)
                .map_err(|error| errors::locate(error, written.span))?;
        }
        self.volatile_calls += usize::from(cte.is_volatile);
        Ok(cte.rows.clone())
    }

    /// The body of a CTE that may read itself.
    fn recursive(&mut self, cte: &Cte, body: &SetExpr) -> Result<Rows> {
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
        let table = CteWorkTable::new(key, Arc::new(Schema::new(fields.collect_vec())));
        let source = provider_as_source(Arc::new(table));
        let so_far = LogicalPlanBuilder::scan(TableReference::bare(&**key), source, None)?;
        self.register(cte, so_far.build()?.into(), false);

        let step = self.set_expr(right)?.unordered()?;
        let reads = self.ctes.get(key).map_or(0, |defined| defined.reads);
        if reads == 0 || step.schema().fields().len() != wanted.len() {
            return self.set_operation(*op, *quantifier, vec![first, step]);
        }
        // The first term settles the types.
        let first = Arc::new(nodes::reshape(first, wanted.clone())?);
        let step = Arc::new(nodes::reshape(step, wanted)?);
        let distinct = *quantifier != SetQuantifier::All;
        let query = RecursiveQuery::try_new(key.clone(), first, step, distinct)?;
        Ok(LogicalPlan::RecursiveQuery(query).into())
    }
}
