//! Binds names as DuckDB does: ignoring case, quoted or not, and keeping their spelling.
//!
//! DataFusion compares names letter for letter, so the query that it gets leaves nothing to look
//! up. Every table has a unique alias, every column is written as alias and stored name, `*` is
//! expanded, `USING` has become `ON`, and every output has a distinct name. Over a table with the
//! columns `Id` and `Total`, `select *, ID from Orders` becomes
//! `select orders."Id" as "Id", orders."Total" as "Total", orders."Id" as "Id_1" from "#0" orders`.

mod expr;
mod from;
mod scope;
mod select;

use std::collections::HashMap;

use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    Cte, Expr, OrderBy, OrderByExpr, OrderByKind, Query, SetExpr, SetQuantifier,
};

use super::relation::Inputs;
use super::{errors, syntax};
pub(super) use scope::find_name;
use scope::{Column, Scope};

pub(super) struct Binder<'a> {
    state: &'a SessionState,
    inputs: &'a Inputs,
    /// The column names of each CTE, by its unique name.
    ctes: HashMap<String, Vec<String>>,
    /// The select being bound, and those around it from the outside in.
    scope: Scope,
    outer: Vec<Scope>,
}

impl<'a> Binder<'a> {
    pub(super) fn new(state: &'a SessionState, inputs: &'a Inputs) -> Self {
        Self {
            state,
            inputs,
            ctes: HashMap::new(),
            scope: Scope::default(),
            outer: Vec::new(),
        }
    }

    /// Binds an expression that stands alone.
    pub(super) fn expr_over(&mut self, expr: &mut Expr, schema: &DFSchema) -> Result<()> {
        self.scope = Scope::of_schema(schema);
        self.exprs(expr)
    }

    /// Binds a query and returns the names of its columns.
    pub(super) fn query(&mut self, query: &mut Query) -> Result<Vec<String>> {
        self.query_spelled(query, &[])
    }

    /// Outputs that match one of `spellings` take that spelling, for `UNION BY NAME`.
    fn query_spelled(&mut self, query: &mut Query, spellings: &[String]) -> Result<Vec<String>> {
        if !query.pipe_operators.is_empty() {
            return plan_err!("pipe operators are not supported");
        }
        if let Some(with) = &mut query.with {
            for cte in &mut with.cte_tables {
                self.cte(cte, with.recursive)?;
            }
        }
        let names = self.in_new_scope(|binder| {
            let names = match &mut *query.body {
                SetExpr::Select(select) => binder.select(select, spellings)?,
                body => {
                    let names = binder.set_expr(body, spellings)?;
                    let columns = names.iter().map(|name| Column::new(&[], name));
                    binder.scope.outputs = columns.collect();
                    names
                }
            };
            query
                .order_by
                .iter_mut()
                .try_for_each(|order| binder.order_by(order))?;
            Ok(names)
        })?;
        self.exprs(&mut query.limit_clause)?;
        Ok(names)
    }

    fn in_new_scope<T>(&mut self, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.outer.push(std::mem::take(&mut self.scope));
        let result = bind(self);
        self.scope = self.outer.pop().unwrap_or_default();
        result
    }

    fn cte(&mut self, cte: &mut Cte, recursive: bool) -> Result<()> {
        let key = cte.alias.name.value.clone();
        if recursive && let SetExpr::SetOperation { left, .. } = &*cte.query.body {
            // The second term reads the CTE, under the names that the first term gives.
            let names = self.set_expr(&mut left.clone(), &[])?;
            let names = from::rename(names, &mut cte.alias.clone(), false)?;
            self.ctes.insert(key.clone(), names);
        }
        let names = self.query(&mut cte.query)?;
        let names = from::rename(names, &mut cte.alias, starts_with_values(&cte.query.body))?;
        self.ctes.insert(key, names);
        Ok(())
    }

    fn set_expr(&mut self, body: &mut SetExpr, spellings: &[String]) -> Result<Vec<String>> {
        use SetQuantifier::{AllByName, ByName, DistinctByName};
        match body {
            SetExpr::Select(select) => self.in_new_scope(|binder| binder.select(select, spellings)),
            SetExpr::Query(query) => self.query_spelled(query, spellings),
            SetExpr::SetOperation {
                left,
                right,
                set_quantifier,
                ..
            } => {
                let mut names = self.set_expr(left, spellings)?;
                if !matches!(set_quantifier, ByName | AllByName | DistinctByName) {
                    self.set_expr(right, &[])?;
                    return Ok(names);
                }
                for name in self.set_expr(right, &[&names, spellings].concat())? {
                    if !names.contains(&name) {
                        names.push(name);
                    }
                }
                Ok(names)
            }
            SetExpr::Values(values) => {
                self.exprs(values)?;
                let width = values.rows.first().map_or(0, |row| row.content.len());
                Ok((0..width).map(|index| format!("col{index}")).collect())
            }
            other => plan_err!("only a query can be run, not {}", errors::excerpt(other)),
        }
    }

    fn order_by(&mut self, order: &mut OrderBy) -> Result<()> {
        let keys = match &mut order.kind {
            OrderByKind::Expressions(keys) => keys,
            &mut OrderByKind::All(options) => {
                let key = |index| OrderByExpr {
                    expr: syntax::position(index),
                    options,
                    with_fill: None,
                };
                order.kind =
                    OrderByKind::Expressions((0..self.scope.outputs.len()).map(key).collect());
                return Ok(());
            }
        };
        for key in keys.iter_mut().map(|key| &mut key.expr) {
            // Here alone, a bare name means an output before it means a column.
            if let Some(position) = self.scope.position_of_name(key) {
                *key = position;
                continue;
            }
            self.exprs(key)?;
            if let Some(position) = self.scope.position_of_value(key) {
                *key = position;
            }
        }
        Ok(())
    }
}

/// DataFusion names the columns of `VALUES` otherwise, so such a query needs its names spelled out.
fn starts_with_values(body: &SetExpr) -> bool {
    match body {
        SetExpr::Values(_) => true,
        SetExpr::Query(query) => starts_with_values(&query.body),
        SetExpr::SetOperation { left, .. } => starts_with_values(left),
        _ => false,
    }
}
