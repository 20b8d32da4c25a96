//! Binds the tables and joins of a `FROM`.

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Ident, Join, JoinConstraint, JoinOperator, ObjectName, Spanned,
    TableAlias, TableAliasColumnDef, TableFactor, TableWithJoins,
};
use itertools::Itertools;

use super::scope::{Column, Source, make_distinct, same, unknown_column};
use super::{Binder, starts_with_values};
use crate::sql::{errors, syntax};

/// Which side's rows a join keeps, which decides what its `USING` columns hold.
#[derive(Clone, Copy)]
enum Keeps {
    Left,
    Right,
    Both,
}

impl Binder<'_> {
    pub(super) fn joined_tables(&mut self, tables: &mut TableWithJoins) -> Result<()> {
        let start = self.scope.columns.len();
        self.table(&mut tables.relation)?;
        tables
            .joins
            .iter_mut()
            .try_for_each(|join| self.join(join, start))
    }

    /// Joins one more table to those whose columns begin at `start`.
    fn join(&mut self, join: &mut Join, start: usize) -> Result<()> {
        use JoinOperator as Op;
        let (keeps, constraint) = match &mut join.join_operator {
            Op::Join(on) | Op::Inner(on) | Op::CrossJoin(on) => (Keeps::Left, on),
            Op::Left(on) | Op::LeftOuter(on) => (Keeps::Left, on),
            Op::Right(on) | Op::RightOuter(on) => (Keeps::Right, on),
            Op::FullOuter(on) => (Keeps::Both, on),
            Op::Semi(on) | Op::LeftSemi(on) => {
                join.join_operator = Op::LeftSemi(on.clone());
                return self.filtering_join(join, start);
            }
            Op::Anti(on) | Op::LeftAnti(on) => {
                join.join_operator = Op::LeftAnti(on.clone());
                return self.filtering_join(join, start);
            }
            _ => return Err(unsupported(join)),
        };
        self.constrain(&mut join.relation, constraint, keeps, start)
    }

    /// A semi or anti join: the right side's columns are gone after its condition.
    fn filtering_join(&mut self, join: &mut Join, start: usize) -> Result<()> {
        let (sources, columns) = (self.scope.sources.len(), self.scope.columns.len());
        if let JoinOperator::LeftSemi(on) | JoinOperator::LeftAnti(on) = &mut join.join_operator {
            self.constrain(&mut join.relation, on, Keeps::Left, start)?;
        }
        self.scope.sources.truncate(sources);
        self.scope.columns.truncate(columns);
        Ok(())
    }

    fn constrain(
        &mut self,
        right: &mut TableFactor,
        constraint: &mut JoinConstraint,
        keeps: Keeps,
        start: usize,
    ) -> Result<()> {
        let middle = self.scope.columns.len();
        self.table(right)?;
        let shared = match constraint {
            JoinConstraint::None => return Ok(()),
            JoinConstraint::On(condition) => return self.exprs(condition),
            JoinConstraint::Using(names) => names.iter().flat_map(syntax::parts).collect_vec(),
            JoinConstraint::Natural => {
                let (left, right) = self.scope.columns[start..].split_at(middle - start);
                let shared = left
                    .iter()
                    .filter(|l| right.iter().any(|r| same(&l.name, &r.name)));
                shared.map(|column| syntax::exact(&column.name)).collect()
            }
        };
        let equalities = shared
            .iter()
            .map(|name| self.merge(name, keeps, start, middle));
        let condition = equalities.process_results(|equalities| {
            equalities.reduce(|all, next| syntax::binary(all, BinaryOperator::And, next))
        })?;
        let no_columns = || errors::at(right.span(), "the joined tables share no column name");
        *constraint = JoinConstraint::On(condition.ok_or_else(no_columns)?);
        Ok(())
    }

    /// Makes one column of the two that `USING (name)` joins on, and returns their equality.
    fn merge(&mut self, name: &Ident, keeps: Keeps, start: usize, middle: usize) -> Result<Expr> {
        let columns = &mut self.scope.columns;
        let find = |side: &[Column]| {
            let found = side
                .iter()
                .positions(|column| same(&column.name, &name.value));
            match found.at_most_one() {
                Ok(Some(index)) => Ok(index),
                Ok(None) => Err(unknown_column(std::slice::from_ref(name), side)),
                Err(_) => Err(errors::at(
                    name.span,
                    format!("USING ({name}) is ambiguous"),
                )),
            }
        };
        let index = start + find(&columns[start..middle])?;
        let right = middle + find(&columns[middle..])?;
        let (left, right) = (columns[index].value.clone(), columns.remove(right).value);
        match keeps {
            Keeps::Left => {}
            Keeps::Right => columns[index].value = right.clone(),
            Keeps::Both => {
                columns[index].value = syntax::call("coalesce", [left.clone(), right.clone()]);
            }
        }
        Ok(syntax::binary(left, BinaryOperator::Eq, right))
    }

    fn table(&mut self, table: &mut TableFactor) -> Result<()> {
        // `spell_out` is set where DataFusion would name the columns otherwise.
        let (name, columns, spell_out, alias) = match table {
            TableFactor::Table {
                name,
                alias,
                args,
                version: None,
                sample: None,
                with_ordinality: false,
                ..
            } => {
                let mut parts = syntax::parts(name)
                    .into_iter()
                    .map(|part| part.value)
                    .collect_vec();
                let key = parts.pop().unwrap_or_default().to_lowercase();
                let span = name.span();
                *name = ObjectName::from(vec![Ident::new(&key)]);
                match args {
                    None => (parts, self.columns_of(&key), false, alias),
                    Some(call) if key == "range" || key == "generate_series" => {
                        self.exprs(&mut call.args)?;
                        (vec![key.clone()], vec![key], true, alias)
                    }
                    Some(_) => {
                        let message = format!("the table function {key}() is not supported");
                        return Err(errors::at(span, message));
                    }
                }
            }
            TableFactor::Derived {
                subquery,
                alias,
                sample: None,
                ..
            } => {
                let name = vec!["unnamed_subquery".to_owned()];
                (
                    name,
                    self.query(subquery)?,
                    starts_with_values(&subquery.body),
                    alias,
                )
            }
            TableFactor::UNNEST {
                array_exprs, alias, ..
            } => {
                self.exprs(array_exprs)?;
                let name = "unnest".to_owned();
                (
                    vec![name.clone()],
                    vec![name; array_exprs.len()],
                    true,
                    alias,
                )
            }
            TableFactor::NestedJoin {
                table_with_joins,
                alias: None,
            } => {
                return self.joined_tables(table_with_joins);
            }
            TableFactor::Table { name, .. } => {
                return Err(errors::at(
                    name.span(),
                    "samples, versions and ordinality are not supported",
                ));
            }
            other => return Err(unsupported(other)),
        };
        let name = alias
            .as_ref()
            .map_or(name, |alias| vec![alias.name.value.clone()]);
        let unique = self.unique_alias(name.last().map_or("", String::as_str));
        let alias = alias.get_or_insert_with(|| TableAlias {
            explicit: true,
            name: Ident::new(""),
            columns: Vec::new(),
            at: None,
        });
        let columns = rename(columns, alias, spell_out)?;
        alias.name = syntax::exact(&unique);
        let qualifier = std::slice::from_ref(&unique);
        let columns = columns
            .iter()
            .map(|name| Column::new(qualifier, name))
            .collect_vec();
        self.scope.columns.extend_from_slice(&columns);
        self.scope.sources.push(Source {
            name,
            alias: unique,
            columns,
        });
        Ok(())
    }

    fn columns_of(&self, key: &str) -> Vec<String> {
        match self.inputs.get(key) {
            Some(plan) => plan
                .schema()
                .fields()
                .iter()
                .map(|f| f.name().clone())
                .collect(),
            None => self.ctes.get(key).cloned().unwrap_or_default(),
        }
    }

    /// An alias that no table in sight has, so that a subquery cannot mistake an outer column.
    fn unique_alias(&self, name: &str) -> String {
        let sources = || {
            self.outer
                .iter()
                .chain([&self.scope])
                .flat_map(|scope| &scope.sources)
        };
        let mut alias = name.to_owned();
        while sources().any(|source| source.alias == alias) {
            alias.push('\'');
        }
        alias
    }
}

/// Applies the list in `t(a, b)`, which may be short, and makes the names distinct. The alias gets
/// the whole list if that changes anything, or if `spell_out` is set.
pub(super) fn rename(
    names: Vec<String>,
    alias: &mut TableAlias,
    spell_out: bool,
) -> Result<Vec<String>> {
    if let Some(extra) = alias.columns.get(names.len()) {
        let message = format!(
            "{} names are given to {} columns",
            alias.columns.len(),
            names.len()
        );
        return Err(errors::at(extra.name.span, message));
    }
    let given = alias
        .columns
        .drain(..)
        .map(|column| column.name.value)
        .collect_vec();
    let mut renamed = [&given[..], &names[given.len()..]].concat();
    make_distinct(&mut renamed);
    if spell_out || renamed != names {
        let columns = renamed.iter().map(|name| syntax::exact(name));
        alias.columns = columns
            .map(|name| TableAliasColumnDef {
                name,
                data_type: None,
            })
            .collect();
    }
    Ok(renamed)
}

fn unsupported(form: &(impl Spanned + std::fmt::Display)) -> DataFusionError {
    errors::at(
        form.span(),
        format!("{} is not supported", errors::excerpt(form).trim()),
    )
}
