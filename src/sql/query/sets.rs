//! `UNION`, `INTERSECT`, `EXCEPT` and `VALUES`.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::Field;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::{JoinType, LogicalPlan, Values, lit};
use datafusion::sql::sqlparser::ast::{self, SetExpr, SetOperator, SetQuantifier};
use itertools::Itertools;

use super::order::OrderedPlan;
use super::subquery::is_subquery;
use super::typed::is_name;
use super::{Planner, nodes};
use crate::sql::errors::unsupported_err;
use crate::sql::functions::cast::convert;
use crate::sql::functions::{Typed, common_type};
use crate::sql::names::same;
use crate::sql::workarounds::{equal_values, null_keys};
use crate::sql::{errors, syntax};

impl Planner<'_> {
    pub(super) fn set_expr(&mut self, body: &SetExpr) -> Result<OrderedPlan> {
        let (op, quantifier) = match body {
            SetExpr::Select(select) => {
                return self.in_new_scope(|planner| planner.select(select, None));
            }
            SetExpr::Query(query) => return self.query(query),
            SetExpr::Values(values) => return self.in_new_scope(|planner| planner.values(values)),
            SetExpr::SetOperation {
                op, set_quantifier, ..
            } => (*op, *set_quantifier),
            other => return plan_err!("only a query can be run, not {}", errors::excerpt(other)),
        };
        // One wide union for a chain of them keeps the plan shallow.
        let (mut first, mut rest) = (body, Vec::new());
        while let SetExpr::SetOperation {
            left,
            op: next,
            set_quantifier,
            right,
        } = first
            && (rest.is_empty()
                || (op == SetOperator::Union && (*next, *set_quantifier) == (op, quantifier)))
        {
            rest.push(&**right);
            first = left;
        }
        let mut branches = Vec::new();
        for branch in [first].into_iter().chain(rest.into_iter().rev()) {
            branches.push(self.set_expr(branch)?.unordered()?);
        }
        self.set_operation(op, quantifier, branches)
    }

    pub(super) fn set_operation(
        &mut self,
        op: SetOperator,
        quantifier: SetQuantifier,
        branches: Vec<LogicalPlan>,
    ) -> Result<OrderedPlan> {
        use SetQuantifier::{All, AllByName, ByName, DistinctByName};
        let by_name = matches!(quantifier, ByName | AllByName | DistinctByName);
        let all = matches!(quantifier, All | AllByName);
        if by_name && op != SetOperator::Union {
            return unsupported_err!("{op} BY NAME is not supported");
        }
        let mut branches = self.align_branches(branches, by_name, op)?;
        let plan = match op {
            SetOperator::Union => nodes::union(branches)?,
            _ => {
                let (right, mut left) = (branches.remove(1), branches.remove(0));
                // Most of the left side is likely to stay, and fewer rows are cheaper to join.
                if op == SetOperator::Intersect && !all {
                    left = equal_values::distinct(left)?;
                }
                let kind = match op {
                    SetOperator::Intersect => JoinType::LeftSemi,
                    _ => JoinType::LeftAnti,
                };
                let names = nodes::names(&left);
                let (left, right) = (
                    self.number_duplicates(left, all)?,
                    self.number_duplicates(right, all)?,
                );
                let test = null_keys::not_distinct(nodes::columns(&left), nodes::columns(&right));
                nodes::rename(nodes::join(left, right, kind, vec![test])?, names)?
            }
        };
        Ok(OrderedPlan::from(
            match all || op == SetOperator::Intersect {
                true => plan,
                false => equal_values::distinct(plan)?,
            },
        ))
    }

    /// One side of `INTERSECT` or `EXCEPT`. Under `ALL`, the third copy of a row matches only a third.
    fn number_duplicates(&self, mut side: LogicalPlan, all: bool) -> Result<LogicalPlan> {
        if all {
            let columns = nodes::columns(&side);
            side = nodes::number_rows(side, columns, Vec::new(), &self.names.fresh("copy"))?;
        }
        nodes::alias(side, &self.names.fresh("side"))
    }

    fn values(&mut self, values: &ast::Values) -> Result<OrderedPlan> {
        let width = values.rows.first().map_or(0, |row| row.content.len());
        let (mut inputs, mut columns) = (Vec::new(), vec![Vec::new(); width]);
        let mut is_constant = true;
        for row in &values.rows {
            if row.content.len() != width {
                let message =
                    format!("each row of VALUES must have {width} values, as the first has");
                return Err(errors::at(row.opening_token.0.span, message));
            }
            let mut input = nodes::one_row();
            for (cell, column) in row.content.iter().zip(&mut columns) {
                let mut cell = self.bind(cell.clone())?;
                self.forbid(&mut cell, "VALUES")?;
                is_constant &=
                    !syntax::contains(&mut cell, &|part| is_name(part) || is_subquery(part));
                column.push(self.evaluate(&mut input, cell)?);
            }
            inputs.push(input);
        }
        let (mut fields, mut rows) = (Vec::new(), vec![Vec::new(); inputs.len()]);
        for (index, mut column) in columns.into_iter().enumerate() {
            self.coerce_uuid_column(column.iter_mut().zip(&inputs).collect());
            let to = common_type::required(&column, "VALUES")?;
            for (row, cell) in rows.iter_mut().zip(column) {
                row.push(convert(cell, &to));
            }
            fields.push(Field::new(format!("col{index}"), to, true));
        }
        if is_constant {
            let schema = DFSchema::from_unqualified_fields(fields.into(), HashMap::new())?;
            let (schema, values) = (Arc::new(schema), rows);
            return Ok(LogicalPlan::Values(Values { schema, values }).into());
        }
        let selects = inputs.into_iter().zip(rows).map(|(input, row)| {
            let cells = row.into_iter().zip(&fields);
            let cells = cells.map(|(cell, field)| cell.alias(field.name()));
            nodes::project(input, cells.collect())
        });
        Ok(nodes::union(selects.try_collect()?)?.into())
    }

    /// The branches, with the same names and their common types.
    fn align_branches(
        &self,
        branches: Vec<LogicalPlan>,
        by_name: bool,
        op: SetOperator,
    ) -> Result<Vec<LogicalPlan>> {
        let mut names = branches.first().map(nodes::names).unwrap_or_default();
        for name in branches.iter().filter(|_| by_name).flat_map(nodes::names) {
            if !names.iter().any(|known| same(known, &name)) {
                names.push(name);
            }
        }
        let mut table: Vec<Vec<Typed>> = Vec::new();
        for branch in &branches {
            let (own, columns) = (nodes::names(branch), nodes::typed_columns(branch));
            if !by_name && own.len() != names.len() {
                let (first, other) = (names.len(), own.len());
                return plan_err!("the queries of {op} have {first} and {other} columns");
            }
            let named = |name: &String| match own.iter().position(|own| same(own, name)) {
                Some(index) => Ok(columns[index].clone()),
                None => Typed::new(lit(ScalarValue::Null), branch.schema()),
            };
            table.push(match by_name {
                true => names.iter().map(named).try_collect()?,
                false => columns,
            });
        }
        let mut types = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let cells = table.iter_mut().map(|row| &mut row[index]);
            self.coerce_uuid_column(cells.zip(&branches).collect());
            let column = table.iter().map(|row| row[index].clone());
            match common_type::for_union(&column.collect_vec()) {
                Ok(common) => types.push(common),
                Err(error) => return plan_err!("in the column {name}: {}", error.message()),
            }
        }
        let branches = branches.into_iter().zip(table).map(|(branch, columns)| {
            let cells = columns.into_iter().zip(names.iter().zip(&types));
            let exprs = cells.map(|(column, (name, to))| nodes::named(convert(column, to), name));
            match exprs.collect_vec() {
                exprs if exprs == nodes::columns(&branch) => Ok(branch),
                exprs => nodes::project(branch, exprs),
            }
        });
        branches.collect()
    }
}
