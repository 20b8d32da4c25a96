//! `PIVOT`, as one filtered aggregate for each new column, and `UNPIVOT`, as lists that are unnested.

use datafusion::arrow::datatypes::DataType as Arrow;
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{
    DataType, Expr as Sql, ExprWithAlias, NullInclusion, PivotValueSource, TableFactor,
};
use itertools::Itertools;

use super::call::is_aggregate;
use super::group::Grouping;
use super::label::label;
use super::scope::Column;
use super::typed::is_name;
use super::{Planner, bind, nodes};
use crate::sql::errors;
use crate::sql::syntax::{self, call, text};

const MAX_COLUMNS: usize = 10_000;

/// One value to pivot on: its part of a column's name, and the test for its rows.
#[derive(Clone)]
struct PivotValue {
    name: String,
    test: Sql,
}

impl Planner<'_> {
    /// See [`parse`](crate::sql::parse) for how the tree holds a pivot.
    pub(super) fn pivot_or_unpivot(&mut self, pivot: &TableFactor) -> Result<LogicalPlan> {
        match pivot {
            TableFactor::Pivot {
                table,
                aggregate_functions,
                value_column,
                value_source: PivotValueSource::List(keys),
                default_on_null: None,
                ..
            } if !value_column.iter().any(is_name) => {
                let plan = self.table(table, false)?;
                self.pivot(plan, value_column, aggregate_functions, keys)
            }
            TableFactor::Unpivot {
                table,
                value: Sql::Tuple(values),
                name,
                columns,
                null_inclusion,
                ..
            } => {
                let plan = self.table(table, false)?;
                let values = values.iter().filter_map(syntax::name_parts).flatten();
                let names = [name]
                    .into_iter()
                    .chain(values)
                    .map(|name| name.value.clone());
                let with_nulls = *null_inclusion == Some(NullInclusion::IncludeNulls);
                self.unpivot(plan, columns, names.collect(), with_nulls)
            }
            other => Err(errors::unsupported(other)),
        }
    }

    fn pivot(
        &mut self,
        plan: LogicalPlan,
        on: &[Sql],
        using: &[ExprWithAlias],
        keys: &[ExprWithAlias],
    ) -> Result<LogicalPlan> {
        let mut used = Vec::new();
        let choices: Vec<_> = (on.iter())
            .map(|item| self.choices(&plan, item, &mut used))
            .try_collect()?;
        let count = choices.iter().map(Vec::len);
        if count.fold(using.len().max(1), usize::saturating_mul) > MAX_COLUMNS {
            return plan_err!("PIVOT would make more than {MAX_COLUMNS} columns");
        }
        let mut measures = Vec::new();
        for item in using {
            measures.push(Column {
                name: (item.alias.as_ref())
                    .map_or_else(|| label(&item.expr), |name| name.value.clone()),
                value: self.bind(item.expr.clone())?,
            });
        }
        let shows_measure =
            on.is_empty() || using.len() > 1 || using.iter().any(|item| item.alias.is_some());
        if using.is_empty() && !on.is_empty() {
            let (name, value) = (String::new(), self.bind(call("count", []))?);
            measures.push(Column { name, value });
        }
        used.extend(measures.iter().map(|measure| measure.value.clone()));
        let mut columns = if keys.is_empty() && !on.is_empty() {
            self.unused(used)
        } else {
            Vec::new()
        };
        for key in keys {
            columns.push(Column {
                name: self.default_name(&key.expr)?,
                value: self.bind(key.expr.clone())?,
            });
        }
        let grouping = Grouping::by(columns.iter().map(|key| key.value.clone()).collect());

        let state = self.state;
        for cell in choices.into_iter().multi_cartesian_product() {
            let tests = cell.iter().map(|choice| choice.test.clone());
            let test = tests.reduce(syntax::and);
            for mut measure in measures.iter().cloned() {
                let calls = syntax::find(&mut measure.value, &|part| is_aggregate(state, part));
                if calls.is_empty() {
                    return plan_err!("PIVOT takes aggregates, not {}", measure.name);
                }
                for call in calls {
                    if let Sql::Function(call) = call {
                        let tests = test
                            .clone()
                            .into_iter()
                            .chain(call.filter.take().map(|own| *own));
                        call.filter = tests.reduce(syntax::and).map(Box::new);
                    }
                }
                let parts = cell.iter().map(|choice| &choice.name);
                measure.name = parts
                    .chain(shows_measure.then_some(&measure.name))
                    .join("_");
                columns.push(measure);
            }
        }
        if columns.is_empty() {
            return plan_err!("PIVOT has no keys and found no values, so it has no columns");
        }
        let values = columns.iter_mut().map(|column| &mut column.value).collect();
        let plan = self.aggregate(plan, grouping, values)?;
        self.project_table(plan, columns)
    }

    /// The values of one item of `ON`, whose bound expression is added to `used`.
    fn choices(
        &mut self,
        plan: &LogicalPlan,
        item: &Sql,
        used: &mut Vec<Sql>,
    ) -> Result<Vec<PivotValue>> {
        let (Sql::InList { expr, .. } | Sql::InSubquery { expr, .. } | Sql::Nested(expr)) = item
        else {
            return Err(errors::unsupported(item));
        };
        let mut subject = self.bind((**expr).clone())?;
        self.forbid(&mut subject, "PIVOT's ON")?;
        used.push(subject.clone());
        let as_text = bind::cast("cast", subject.clone(), DataType::Text)?;
        let found = match item {
            Sql::InList { list, .. } => {
                return list
                    .iter()
                    .map(|value| self.listed(&subject, value))
                    .collect();
            }
            Sql::InSubquery { subquery, .. } => {
                let rows = self.query(subquery)?.finish()?;
                nodes::reshape(rows, vec![("value".to_owned(), Arrow::Utf8View)])?
            }
            _ => {
                let mut rows = plan.clone();
                let value = self
                    .evaluate(&mut rows, as_text.clone())?
                    .expr
                    .alias("#found");
                let found = nodes::column("#found");
                LogicalPlanBuilder::from(nodes::aggregate(rows, vec![value], Vec::new())?)
                    .filter(found.clone().is_not_null())?
                    .sort([found.sort(true, false)])?
                    .limit(0, Some(MAX_COLUMNS + 1))?
                    .build()?
            }
        };
        let rows = self.rows_of(found, "the values of PIVOT")?;
        let mut choices = Vec::new();
        for row in 0..rows.num_rows() {
            if let Some(Some(name)) = ScalarValue::try_from_array(rows.column(0), row)?.try_as_str()
            {
                let test = Sql::IsNotDistinctFrom(Box::new(as_text.clone()), Box::new(text(name)));
                let name = name.to_owned();
                choices.push(PivotValue { name, test });
            }
        }
        Ok(choices
            .into_iter()
            .unique_by(|choice| choice.name.clone())
            .collect())
    }

    /// A value of an `IN` list, where a bare word is text.
    fn listed(&mut self, subject: &Sql, value: &Sql) -> Result<PivotValue> {
        if let Sql::Named { expr, name } = value {
            let (name, test) = (name.value.clone(), self.listed(subject, expr)?.test);
            return Ok(PivotValue { name, test });
        }
        let (subjects, values) = (
            syntax::row_items(subject.clone()),
            syntax::row_items(value.clone()),
        );
        if subjects.len() != values.len() {
            return plan_err!(
                "PIVOT needs {} values in the place of {value}",
                subjects.len()
            );
        }
        let (mut names, mut tests) = (Vec::new(), Vec::new());
        for (subject, value) in subjects.into_iter().zip(values) {
            let value = match value {
                Sql::Identifier(word) => text(&word.value),
                other => other,
            };
            let written = match &value {
                Sql::Cast { expr, .. } => &**expr,
                other => other,
            };
            names.push(syntax::as_text(written).map_or_else(|| label(written), str::to_owned));
            tests.push(Sql::IsNotDistinctFrom(
                Box::new(subject),
                Box::new(self.bind(value)?),
            ));
        }
        let test = tests.into_iter().reduce(syntax::and);
        Ok(PivotValue {
            name: names.join("_"),
            test: test.unwrap_or_else(|| subject.clone()),
        })
    }

    /// The columns in scope that none of the bound expressions mentions.
    fn unused(&self, mut used: Vec<Sql>) -> Vec<Column> {
        let mut columns = self.scope.columns.clone();
        columns.retain(|column| {
            let mut all = used.iter_mut();
            !all.any(|sql| syntax::contains(sql, &|part| *part == column.value))
        });
        columns
    }

    /// `names` are those of the new columns: the one for names, and then those for values.
    fn unpivot(
        &mut self,
        plan: LogicalPlan,
        items: &[ExprWithAlias],
        names: Vec<String>,
        with_nulls: bool,
    ) -> Result<LogicalPlan> {
        let mut lists = vec![Vec::new(); names.len()];
        for item in items {
            for group in self.unpivoted(&item.expr)? {
                if group.len() + 1 != names.len() {
                    let (wanted, item) = (names.len() - 1, &item.expr);
                    return plan_err!(
                        "UNPIVOT needs {wanted} columns in the place of {}",
                        label(item)
                    );
                }
                let own = || group.iter().map(|column| &column.name).join("_");
                let name = item
                    .alias
                    .as_ref()
                    .map_or_else(own, |name| name.value.clone());
                let values = group.into_iter().map(|column| column.value);
                for (list, value) in lists
                    .iter_mut()
                    .zip([text(&name)].into_iter().chain(values))
                {
                    list.push(value);
                }
            }
        }
        let mut columns = self.unused(lists.concat());
        let first_value = columns.len() + 1;
        for (name, list) in names.into_iter().zip(lists) {
            let value = call("unnest", [call("list_value", list)]);
            if let Err(error) = self.type_of(&value) {
                let cause = errors::cause(&error);
                return plan_err!("the columns of UNPIVOT need one type, so cast them: {cause}");
            }
            columns.push(Column { name, value });
        }
        let plan = self.project_table(plan, columns)?;
        let values = nodes::columns(&plan).split_off(first_value);
        let tests = values.into_iter().filter(|_| !with_nulls);
        tests
            .map(|value| value.is_not_null())
            .try_fold(plan, nodes::filter)
    }

    /// The groups of columns that an item stands for. Each value is named for the column in it.
    fn unpivoted(&mut self, item: &Sql) -> Result<Vec<Vec<Column>>> {
        if let Some(columns) = self.expand(&mut item.clone(), None)? {
            return Ok(columns.into_iter().map(|column| vec![column]).collect());
        }
        let mut group = Vec::new();
        for value in syntax::row_items(item.clone()) {
            let mut value = match syntax::as_text(&value) {
                Some(name) => Sql::Identifier(syntax::exact(name)),
                None => value,
            };
            let name = match &syntax::find(&mut value, &is_name)[..] {
                [name] => self.default_name(name)?,
                _ => return plan_err!("each item of UNPIVOT must use one column"),
            };
            let value = self.bind(value)?;
            group.push(Column { name, value });
        }
        Ok(vec![group])
    }
}
