//! `DISTINCT`, `ORDER BY` and `LIMIT`.
//!
//! DuckDB preserves a subquery's order: the query around it keeps it, and so do `list()` and
//! `row_number() over ()`. DataFusion drops such a sort. So an [`OrderedPlan`] carries its sort
//! keys, as hidden columns if needed, and is sorted where the order is used.

use std::sync::Arc;

use datafusion::common::{Result, ScalarValue, plan_datafusion_err};
use datafusion::logical_expr::{Expr, Limit, LogicalPlan, Sort, SortExpr, lit};
use datafusion::sql::sqlparser::ast::{
    DataType, Distinct, Expr as Sql, LimitClause, OrderBy, OrderByKind, OrderByOptions,
};

use super::scope::Column;
use super::{Planner, bind, nodes};
use crate::sql::errors::unsupported_err;
use crate::sql::functions::Typed;
use crate::sql::functions::compare::sort_key;
use crate::sql::names::make_distinct;
use crate::sql::workarounds::equal_values;
use crate::sql::{errors, syntax};

/// A query's plan, and the order that its rows must have wherever order matters.
#[derive(Clone)]
pub(super) struct OrderedPlan {
    pub plan: LogicalPlan,
    /// The columns past this many are hidden.
    pub width: usize,
    /// The indices of the columns that give the order.
    pub order: Vec<(usize, OrderByOptions)>,
}

impl From<LogicalPlan> for OrderedPlan {
    fn from(plan: LogicalPlan) -> Self {
        Self {
            width: plan.schema().fields().len(),
            plan,
            order: Vec::new(),
        }
    }
}

impl OrderedPlan {
    pub fn names(&self) -> Vec<String> {
        let mut names = nodes::names(&self.plan);
        names.truncate(self.width);
        names
    }

    fn keys(&self) -> Vec<SortExpr> {
        let columns = nodes::typed_columns(&self.plan);
        let keys = self.order.iter();
        keys.map(|&(index, options)| sort_by(columns[index].clone(), options))
            .collect()
    }

    fn sorted(&self) -> LogicalPlan {
        if self.order.is_empty() || matches!(self.plan, LogicalPlan::Limit(_)) {
            return self.plan.clone();
        }
        LogicalPlan::Sort(Sort {
            expr: self.keys(),
            input: Arc::new(self.plan.clone()),
            fetch: None,
        })
    }

    /// The visible columns, in order.
    pub fn finish(self) -> Result<LogicalPlan> {
        nodes::rename(self.sorted(), self.names())
    }

    /// The visible columns, in any order.
    pub fn unordered(self) -> Result<LogicalPlan> {
        let names = self.names();
        nodes::rename(self.plan, names)
    }
}

pub(super) fn sort_by(key: Typed, options: OrderByOptions) -> SortExpr {
    sort_key(key).sort(
        options.asc != Some(false),
        options.nulls_first == Some(true),
    )
}

/// A select's final projection, with its `DISTINCT` and `ORDER BY`.
pub(super) struct SelectOutput {
    /// The outputs, and then the keys that are not among them.
    pub columns: Vec<Column>,
    width: usize,
    order: Vec<(usize, OrderByOptions)>,
    /// The indices of the columns that no two rows may share.
    distinct: Option<Vec<usize>>,
}

impl Planner<'_> {
    /// Binds `DISTINCT` and `ORDER BY`. Without the latter, `keeps_order` takes the source's.
    pub(super) fn bind_output(
        &mut self,
        distinct: Option<&Distinct>,
        order: Option<&OrderBy>,
        keeps_order: bool,
    ) -> Result<SelectOutput> {
        let width = self.scope.outputs.len();
        let mut shape = SelectOutput {
            columns: self.scope.outputs.clone(),
            width,
            order: Vec::new(),
            distinct: None,
        };
        match distinct {
            None | Some(Distinct::All) => {}
            Some(Distinct::Distinct) => shape.distinct = Some((0..width).collect()),
            Some(Distinct::On(keys)) => {
                let mut indices = Vec::new();
                for key in keys {
                    indices.extend(self.key_indices(key, &mut shape)?);
                }
                shape.distinct = Some(indices);
            }
        }
        match order.map(|order| &order.kind) {
            Some(&OrderByKind::All(options)) => {
                shape.order.extend((0..width).map(|index| (index, options)));
            }
            Some(OrderByKind::Expressions(keys)) => {
                for key in keys {
                    let indices = self.key_indices(&key.expr, &mut shape)?.into_iter();
                    shape
                        .order
                        .extend(indices.map(|index| (index, key.options)));
                }
            }
            None if keeps_order => {
                for key in &self.scope.order {
                    let index = self.index_or_add(key.expr.clone(), &mut shape);
                    shape.order.push((index, key.options));
                }
            }
            None => {}
        }
        Ok(shape)
    }

    /// The output that the `2` of `ORDER BY 2` refers to.
    pub(super) fn output_by_number(&self, key: &Sql) -> Result<Option<usize>> {
        let width = self.scope.outputs.len();
        match syntax::as_number(key) {
            Some(number) if !(1..=width).contains(&number) => Err(errors::at(
                syntax::span_of(&mut key.clone()),
                format!("there is no column {number}; the select list has {width}"),
            )),
            number => Ok(number.map(|number| number - 1)),
        }
    }

    fn key_indices(&mut self, key: &Sql, shape: &mut SelectOutput) -> Result<Vec<usize>> {
        // Here alone, a bare name means an output before it means a column.
        let output = match key {
            Sql::Nested(inner) => return self.key_indices(inner, shape),
            Sql::Identifier(name) => self.scope.output(name),
            _ => self.output_by_number(key)?,
        };
        if let Some(index) = output {
            return Ok(vec![index]);
        }
        if let Sql::Value(value) = key
            && syntax::as_text(key).is_some()
        {
            let message = "ordering by a string has no effect; a name takes double quotes";
            return Err(errors::at(value.span, message));
        }
        let values = self.bind_each(key)?.into_iter();
        Ok(values
            .map(|value| self.index_or_add(value, shape))
            .collect())
    }

    fn index_or_add(&self, value: Sql, shape: &mut SelectOutput) -> usize {
        let known = shape.columns.iter().position(|other| other.value == value);
        known.unwrap_or_else(|| {
            let name = self.names.fresh("key");
            shape.columns.push(Column { name, value });
            shape.columns.len() - 1
        })
    }

    /// Computes the output columns, and applies `DISTINCT`.
    pub(super) fn project_output(
        &mut self,
        plan: LogicalPlan,
        mut shape: SelectOutput,
    ) -> Result<OrderedPlan> {
        make_distinct(shape.columns.iter_mut().map(|column| &mut column.name));
        let count = shape.columns.len();
        let mut rows = OrderedPlan {
            plan: self.project(plan, shape.columns)?,
            width: shape.width,
            order: shape.order,
        };
        match shape.distinct {
            Some(indices) if (0..count).all(|index| indices.contains(&index)) => {
                rows.plan = equal_values::distinct(rows.plan)?;
            }
            Some(indices) => {
                let (columns, order) = (nodes::columns(&rows.plan), rows.keys());
                let keys = indices.iter().map(|&index| columns[index].clone());
                let rank = self.names.fresh("rank");
                let ranked = nodes::number_rows(rows.plan, keys.collect(), order, &rank)?;
                let firsts = nodes::filter(ranked, nodes::column(&rank).eq(lit(1_u64)))?;
                rows.plan = nodes::project(firsts, columns)?;
            }
            None => {}
        }
        Ok(rows)
    }

    /// Orders the result of a set operation, of `VALUES` or of a query in brackets.
    pub(super) fn order_result(
        &mut self,
        rows: OrderedPlan,
        order: &OrderBy,
    ) -> Result<OrderedPlan> {
        let plan = self.add_source(rows, vec!["unnamed_subquery".to_owned()], None)?;
        self.scope.outputs.clone_from(&self.scope.columns);
        let mut order = order.clone();
        // The tables of the first branch are gone, so a qualifier can mean nothing else.
        if let OrderByKind::Expressions(keys) = &mut order.kind {
            for key in keys {
                if let Sql::CompoundIdentifier(parts) = &key.expr
                    && let (Ok(None), Some(last)) = (self.scope.column(parts), parts.last())
                {
                    key.expr = Sql::Identifier(last.clone());
                }
            }
        }
        let mut shape = self.bind_output(None, Some(&order), false)?;
        for column in &mut shape.columns {
            self.forbid(&mut column.value, "this ORDER BY")?;
        }
        self.project_output(plan, shape)
    }

    pub(super) fn limit(&mut self, rows: OrderedPlan, clause: &LimitClause) -> Result<OrderedPlan> {
        let (fetch, skip) = match clause {
            LimitClause::LimitOffset {
                limit,
                offset,
                limit_by,
            } if limit_by.is_empty() => (limit.as_ref(), offset.as_ref().map(|skip| &skip.value)),
            other => return unsupported_err!("{other} is not supported"),
        };
        let (mut fetch, skip) = (self.row_count(fetch)?, self.row_count(skip)?);
        // In a subquery, DataFusion drops the sort below an offset that has no row count.
        if let Some(Expr::Literal(ScalarValue::Int64(Some(skip @ 1..)), _)) = skip.as_deref()
            && fetch.is_none()
            && !rows.order.is_empty()
        {
            fetch = Some(Box::new(lit(i64::MAX - *skip)));
        }
        let plan = LogicalPlan::Limit(Limit {
            fetch,
            skip,
            input: Arc::new(rows.sorted()),
        });
        Ok(OrderedPlan { plan, ..rows })
    }

    fn row_count(&mut self, sql: Option<&Sql>) -> Result<Option<Box<Expr>>> {
        let Some(sql) = sql else {
            return Ok(None);
        };
        let count = match syntax::as_number(sql).and_then(|count| i64::try_from(count).ok()) {
            Some(count) => count,
            None => {
                let count = bind::cast("cast", self.bind(sql.clone())?, DataType::BigInt(None))?;
                match self.constants(vec![count], "LIMIT or OFFSET")?[..] {
                    [ScalarValue::Int64(Some(count))] => count,
                    _ => return Ok(None),
                }
            }
        };
        let count = (count >= 0).then(|| Some(Box::new(lit(count))));
        count.ok_or_else(|| plan_datafusion_err!("LIMIT and OFFSET cannot be negative"))
    }
}
