//! Converts bound syntax to DataFusion expressions.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, Result, TableReference};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};
use datafusion::sql::planner::PlannerContext;
use datafusion::sql::sqlparser::ast::Expr as Sql;
use indexmap::IndexMap;

use super::Planner;
use super::unnest::is_unnest;
use crate::sql::functions::Typed;
use crate::sql::functions::cast::convert;
use crate::sql::syntax::{self, call, number};
use crate::sql::workarounds::null_keys;
use crate::sql::{errors, size, typing};

const PLACEHOLDER: &str = "#value";

/// The column that a bound name refers to.
pub(super) fn column_of(sql: &Sql) -> Option<Column> {
    let (name, qualifier) = syntax::name_parts(sql)?.split_last()?;
    let table = match qualifier {
        [] => None,
        [table] => Some(TableReference::bare(&*table.value)),
        [schema, table] => Some(TableReference::partial(&*schema.value, &*table.value)),
        [.., catalog, schema, table] => Some(TableReference::full(
            &*catalog.value,
            &*schema.value,
            &*table.value,
        )),
    };
    Some(Column::new(table, &name.value))
}

pub(super) fn is_name(sql: &Sql) -> bool {
    syntax::name_parts(sql).is_some()
}

fn field_of<'s>(schema: &'s DFSchema, column: &Column) -> Option<&'s FieldRef> {
    let mut fields = schema.iter();
    let found = fields.find(|(qualifier, field)| {
        *field.name() == column.name && *qualifier == column.relation.as_ref()
    });
    found.map(|(_, field)| field)
}

impl Planner<'_> {
    /// A bound name that refers to `value`.
    pub(super) fn placeholder(&mut self, value: Typed) -> Sql {
        self.placeholders.push(value);
        let name = format!("{PLACEHOLDER}{}", self.placeholders.len() - 1);
        Sql::Identifier(syntax::exact(&name))
    }

    /// `sql` over the columns of `schema` and of the enclosing queries.
    pub(super) fn typed(&mut self, mut sql: Sql, schema: &DFSchema) -> Result<Typed> {
        if let Some(call) = syntax::find(&mut sql, &is_unnest).pop() {
            let message = "unnest belongs in the select list or in FROM, outside any aggregate";
            return Err(errors::at(syntax::span_of(call), message));
        }
        // DataFusion sees only the names in use, each as a column. The others' values go in later.
        let mut fields = IndexMap::new();
        let mut values = HashMap::new();
        for name in syntax::find(&mut sql, &is_name) {
            let Some(column) = column_of(name) else {
                continue;
            };
            if let Some(field) = field_of(schema, &column) {
                fields.insert(column, Arc::clone(field));
            } else if let Some(value) = self.value_elsewhere(&column) {
                let field = Field::new(&column.name, value.data_type, true);
                fields.insert(column.clone(), Arc::new(field));
                values.insert(column, value.expr);
            }
        }
        let span = syntax::span_of(&mut sql);
        let mut typed = match fields.first().filter(|_| is_name(&sql)) {
            Some((column, field)) => {
                Typed::of(Expr::Column(column.clone()), field.data_type().clone())
            }
            None => (self.over_fields(sql, fields)).map_err(|error| errors::locate(error, span))?,
        };
        if !values.is_empty() {
            typed.expr = substitute(typed.expr, &|part| values.get(part.try_as_col()?).cloned())?;
        }
        Ok(typed)
    }

    fn over_fields(&self, sql: Sql, fields: IndexMap<Column, FieldRef>) -> Result<Typed> {
        let fields = fields
            .into_iter()
            .map(|(column, field)| (column.relation, field));
        let schema = DFSchema::new_with_metadata(fields.collect(), HashMap::new())?;
        let planner = self.context.planner();
        let expr = planner.sql_to_expr(sql, &schema, &mut PlannerContext::new())?;
        let typed = Typed::new(typing::expr(expr, &schema, self.state)?, &schema)?;
        if typed.data_type.is_nested() {
            size::check_type(&typed.data_type)?;
        }
        Ok(typed)
    }

    /// The value of a placeholder, or a column of an enclosing query.
    fn value_elsewhere(&mut self, column: &Column) -> Option<Typed> {
        if let (None, Some(index)) = (&column.relation, column.name.strip_prefix(PLACEHOLDER)) {
            return self.placeholders.get(index.parse::<usize>().ok()?).cloned();
        }
        let mut scopes = self.outer.iter().rev();
        let field = scopes.find_map(|scope| field_of(scope.schema.as_ref()?, column))?;
        self.correlated = true;
        Some(Typed {
            data_type: field.data_type().clone(),
            expr: Expr::OuterReferenceColumn(Arc::clone(field), column.clone()),
        })
    }

    /// The type of bound syntax, before any of it is lifted into the plan.
    pub(super) fn type_of(&mut self, sql: &Sql) -> Result<DataType> {
        let mut sql = sql.clone();
        as_first_item(&mut sql);
        self.null_subqueries(&mut sql)?;
        let schema = self.scope.schema_or_empty();
        Ok(self.typed(sql, &schema)?.data_type)
    }

    /// `sql` as the condition of a filter or a join.
    pub(super) fn condition(&mut self, sql: Sql, schema: &DFSchema) -> Result<Expr> {
        Ok(convert(self.typed(sql, schema)?, &DataType::Boolean))
    }

    /// Plans `sql` over the rows of `plan`, to which it may join the subqueries that it needs.
    pub(super) fn evaluate(&mut self, plan: &mut LogicalPlan, mut sql: Sql) -> Result<Typed> {
        self.join_subqueries(plan, &mut sql)?;
        self.typed(sql, plan.schema())
    }
}

/// Puts an expression of the same type in the place of each `unnest`.
fn as_first_item(sql: &mut Sql) {
    syntax::children(sql).into_iter().for_each(as_first_item);
    if is_unnest(sql) {
        let list = syntax::children(sql).into_iter().map(syntax::take);
        *sql = call("array_extract", list.chain([number(1)]).collect::<Vec<_>>());
    }
}

/// Replaces the outermost parts of `expr` for which `value` has something.
pub(super) fn substitute(expr: Expr, value: &dyn Fn(&Expr) -> Option<Expr>) -> Result<Expr> {
    try_substitute(expr, &mut |part| Ok(value(part)))
}

/// [`substitute`] with a `value` that may fail or have side effects.
pub(super) fn try_substitute(
    expr: Expr,
    value: &mut dyn FnMut(&Expr) -> Result<Option<Expr>>,
) -> Result<Expr> {
    if let Some(replacement) = value(&expr)? {
        return Ok(replacement);
    }
    let parts = expr.map_children(|part| try_substitute(part, value).map(Transformed::yes));
    Ok(parts?.data)
}

/// Rewrites each conjunct `a IS NOT DISTINCT FROM b` as an equality that a hash join can use.
pub(super) fn with_hashable_keys(test: Expr) -> Expr {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = test else {
        return test;
    };
    match op {
        Operator::And => with_hashable_keys(*left).and(with_hashable_keys(*right)),
        Operator::IsNotDistinctFrom if left.any_column_refs() && right.any_column_refs() => {
            null_keys::not_distinct(vec![*left], vec![*right])
        }
        op => Expr::BinaryExpr(BinaryExpr { left, op, right }),
    }
}
