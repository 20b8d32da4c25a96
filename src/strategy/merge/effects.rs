//! Turns merge clauses into plans of the rows to insert, update and delete.
//!
//! The merge strategy and SQL's `MERGE` each find the matched and unmatched rows in their own way,
//! and both apply their clauses here.

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::functions::math::abs;
use datafusion::logical_expr::{Case, Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use futures::future::BoxFuture;
use itertools::Itertools;

use crate::error::{Error, Result};
use crate::exec::{Planner, Spool, conform, filter, fold, select};
use crate::scan::{FILE, ROW};
use crate::sql;
use crate::sql::statement::{Action, Clause, Expressions, Value, When};
use crate::strategy::Change;

/// The rows that a merge or another statement changes.
pub(crate) struct Effects {
    planner: Planner,
    /// What messages call the table.
    table: String,
    /// The table's columns.
    schema: SchemaRef,
    inserts: Vec<LogicalPlan>,
    /// The new values of stored rows, and then their addresses.
    pub updates: Vec<Spool>,
    /// Addresses.
    pub deletes: Vec<LogicalPlan>,
}

impl Effects {
    pub fn new(planner: Planner, table: String, schema: SchemaRef) -> Self {
        Self {
            planner,
            table,
            schema,
            inserts: Vec::new(),
            updates: Vec::new(),
            deletes: Vec::new(),
        }
    }

    /// Applies the clauses for `when` to `rows`. Where those hold stored rows, they have their addresses.
    pub fn merge<'a>(
        &'a mut self,
        clauses: &'a [Clause],
        when: When,
        rows: LogicalPlan,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            for (action, rows) in plan_clauses(&self.planner, clauses, when, rows).await? {
                let state = &self.planner.state;
                let rows = (state.analyzer()).execute_and_check(
                    rows,
                    state.config_options(),
                    |_, _| {},
                )?;
                let rows = fold(&self.planner, rows).await?;
                match action {
                    Action::Error => self.refuse_any(when, rows).await?,
                    _ => self.add(action, rows).await?,
                }
            }
            Ok(())
        })
    }

    /// Adds `rows`, whose columns are taken by position: the table's unless they are deleted, and
    /// then an address unless they are inserted.
    pub async fn add(&mut self, action: Action, rows: LogicalPlan) -> Result<()> {
        let columns = self.schema.fields().iter().map(|it| it.as_ref().clone());
        match action {
            Action::Insert => self.inserts.push(assign(rows, columns.collect())?),
            Action::Update => {
                let rows = assign(rows, columns.chain(address_fields()).collect())?;
                self.updates.push(self.planner.evaluate(rows).await?);
            }
            Action::Delete => {
                let rows = assign(rows, address_fields().into())?;
                self.deletes.push(self.planner.evaluate(rows).await?.plan());
            }
            Action::DoNothing | Action::Error => {}
        }
        Ok(())
    }

    /// No stored row may be updated twice, or both updated and deleted.
    pub fn into_change(self) -> Result<Change> {
        let mut change = Change {
            retire: self.deletes,
            ..Change::none()
        };
        if !self.updates.is_empty() {
            let updates = Spool::concat(&self.updates)?;
            change.updates = updates.rows() as u64;
            change =
                (change.retire(updates.plan())?).arrive(conform(updates.plan(), &self.schema)?)?;
        }
        self.inserts.into_iter().try_fold(change, Change::arrive)
    }

    /// Fails with the message in the first of `rows`, if there are any.
    async fn refuse_any(&self, when: When, rows: LogicalPlan) -> Result<()> {
        let rows = assign(rows, vec![Field::new("message", DataType::Utf8View, true)])?;
        let rows = LogicalPlanBuilder::new(rows).limit(0, Some(1))?.build()?;
        let rows = self.planner.collect(rows).await?;
        let Some(first) = (rows.column(0).as_string_view_opt()).filter(|it| !it.is_empty()) else {
            return Ok(());
        };
        let message = first.iter().flatten().map(|it| format!(": {it}")).join("");
        Err(Error::Rows(format!(
            "a row of the merge into {} reached {when} THEN ERROR{message}",
            self.table
        )))
    }
}

/// For each of the clauses for `when` that does something, its action and the values that it gives
/// the rows that it takes. A row goes to the first clause whose condition holds.
pub(super) async fn plan_clauses(
    planner: &Planner,
    clauses: &[Clause],
    when: When,
    mut rows: LogicalPlan,
) -> Result<Vec<(Action, LogicalPlan)>> {
    let columns = rows.schema().clone();
    let (mut plans, mut earlier) = (Vec::new(), Vec::new());
    let mut clauses = clauses.iter().filter(|it| it.when == when).collect_vec();
    // A last `do nothing` keeps no row from a later clause, so the columns that it tests are not read.
    while clauses
        .pop_if(|it| it.action == Action::DoNothing)
        .is_some()
    {}
    for clause in clauses {
        let mut condition = None;
        if let Some(sql) = &clause.condition {
            for test in plan_sql(planner, sql, &mut rows, &columns).await? {
                condition = Some(sql::cast(test, rows.schema(), &DataType::Boolean)?);
            }
        }
        let mut taken = match takes_row(when, &earlier, condition.clone()) {
            Some(test) => filter(rows.clone(), test)?,
            None => rows.clone(),
        };
        earlier.extend(condition);
        let mut values = Vec::new();
        for value in &clause.values {
            match value {
                Value::Planned(value) => values.push(value.clone()),
                Value::Sql(sql) => {
                    values.extend(plan_sql(planner, sql, &mut taken, &columns).await?)
                }
            }
        }
        match clause.action {
            Action::DoNothing => continue,
            Action::Update | Action::Delete => values.extend([ident(FILE), ident(ROW)]),
            Action::Insert | Action::Error => {}
        }
        let mut taken = select(taken, values)?;
        if (when, clause.action) == (When::Matched, Action::Delete) {
            // This lets the optimizer make a semi join of an inner join, whose pairs may be far more than the rows.
            taken = taken.distinct()?;
        }
        plans.push((clause.action, taken.build()?));
    }
    Ok(plans)
}

/// Plans `sql` over `columns`, and joins its subqueries to `rows`.
async fn plan_sql(
    planner: &Planner,
    sql: &Expressions,
    rows: &mut LogicalPlan,
    columns: &DFSchema,
) -> Result<Vec<Expr>> {
    let planned = sql.plan(&planner.state, planner.relations.as_ref(), rows, columns);
    let (joined, values) = planned.await?;
    *rows = joined;
    Ok(values)
}

/// Whether `condition` holds and none of `earlier` does. A condition may fail on a row that is not
/// its clause's, so each is computed only for the rows that get past those before it.
fn takes_row(when: When, earlier: &[Expr], condition: Option<Expr>) -> Option<Expr> {
    if earlier.is_empty() && (when != When::Matched || condition.is_none()) {
        return condition;
    }
    // Never true, but it keeps a condition on the source from being pushed below the join.
    let unmatched = (when == When::Matched).then(|| ident(FILE).is_null());
    let skipped = unmatched.into_iter().chain(earlier.iter().cloned());
    let branches = (skipped.map(|test| (test, 0))).chain([(condition.unwrap_or(lit(true)), 1)]);
    let branches = branches.map(|(test, taken)| (Box::new(test), Box::new(lit::<i32>(taken))));
    // The call keeps the optimizer from taking the CASE apart, and running its parts on any row.
    let taken = Expr::Case(Case::new(None, branches.collect(), None));
    Some(abs().call(vec![taken]).eq(lit(1)))
}

fn address_fields() -> [Field; 2] {
    [
        Field::new(FILE, DataType::UInt32, true),
        Field::new(ROW, DataType::UInt64, true),
    ]
}

/// Gives the columns of `rows`, in order, the names of `fields`, and casts them as DuckDB does on an assignment.
fn assign(rows: LogicalPlan, fields: Vec<Field>) -> Result<LogicalPlan> {
    let own = rows.schema().clone();
    let columns = own.iter().zip(&fields).map(|(column, field)| {
        let (value, to) = (Expr::from(column), field.data_type());
        let value = match column.1.data_type() {
            from if from == to => value,
            DataType::Null => lit(ScalarValue::try_new_null(to)?),
            _ => sql::cast(value, &own, to)?,
        };
        Ok(value.alias(field.name()))
    });
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let rows = LogicalPlanBuilder::new(rows).project(columns)?.build()?;
    // A cast names the members of a list or map in its own way.
    conform(rows, &Schema::new(fields))
}
