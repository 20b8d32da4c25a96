//! An `insert`, `update`, `delete` or `merge`, as queries for the rows that it changes.
//!
//! `update t set n = n + 1 from s where t.id = s.id` becomes
//! `select t.id, n + 1, <t's address> from <TARGET> as t, s where t.id = s.id`. A merge gives its
//! clauses, and a query for the rows of each kind of clause: an inner join for `matched`, and an
//! anti join from either side for `not matched`.

use std::sync::Arc;

use datafusion::common::{Column, Result, TableReference, plan_err};
use datafusion::sql::sqlparser::ast::{
    self, CastKind, Expr, Ident, JoinConstraint, JoinOperator, SetExpr, TableFactor,
    TableWithJoins, With,
};
use itertools::Itertools;

use super::{Action, Clause, Expressions, Name, Query, Value, When, tree};
use crate::sql::{depth, errors, parse, syntax};

/// What the queries call the table's live rows, with their addresses.
pub(crate) const TARGET: &str = "__accrete_target";
/// What they call the rows of [`Edit::source`].
pub(crate) const SOURCE: &str = "__accrete_source";
/// What they call the rows of [`Edit::matched`].
pub(crate) const MATCHED: &str = "__accrete_matched";

pub(crate) struct Edit {
    pub table: Name,
    pub(super) text: Arc<str>,
    pub(super) alias: String,
    pub(super) with: Option<With>,
    pub(super) form: Form,
}

pub(super) enum Form {
    Insert {
        values: Values,
        /// `None` for `default values`.
        rows: Option<Box<ast::Query>>,
    },
    Update {
        values: Values,
        others: Vec<TableWithJoins>,
        filter: Option<Expr>,
    },
    Delete {
        others: Vec<TableWithJoins>,
        filter: Option<Expr>,
    },
    Merge {
        source: Box<TableFactor>,
        on: JoinConstraint,
        clauses: Vec<ParsedClause>,
    },
}

/// Which columns get which values. No listed column means all of them, in order.
pub(super) enum Values {
    /// From the source's columns of the same names.
    ByName,
    /// From the source's columns, in order.
    ByPosition(Vec<Ident>),
    Given(Vec<Ident>, Vec<Expr>),
}

pub(super) struct ParsedClause {
    pub when: When,
    pub condition: Option<Expr>,
    pub action: Action,
    /// Those of an insert or an update, or the message of an error.
    pub values: Values,
}

/// What an edit must know of its table.
pub(crate) struct Table {
    pub columns: Vec<TableColumn>,
    /// The columns of [`TARGET`] that tell its rows apart.
    pub address: [&'static str; 2],
}

pub(crate) struct TableColumn {
    pub name: String,
    /// Its type in SQL, unless that is nested.
    pub sql_type: Option<String>,
    pub default: Option<String>,
}

/// What an edit does to its table.
pub(crate) enum Effect {
    /// Inserts, updates or deletes the rows of a query. Each has the table's columns in order unless it
    /// is deleted, still in their own types, and then its address unless it is inserted.
    Rows(Action, Query),
    /// Applies clauses. With each kind come its rows, and the names by which the clauses know their columns.
    Merge(Vec<Clause>, Vec<(When, Query, Vec<Column>)>),
}

impl Edit {
    pub fn verb(&self) -> &'static str {
        match self.form {
            Form::Insert { .. } => "insert",
            Form::Update { .. } => "update",
            Form::Delete { .. } => "delete",
            Form::Merge { .. } => "merge",
        }
    }

    pub fn deletes_all(&self) -> bool {
        matches!(&self.form, Form::Delete { others, filter: None } if others.is_empty())
    }

    /// The rows that an insert or a merge brings.
    pub fn source(&self, table: &Table) -> Result<Option<Query>> {
        depth::with_stack_for(&self.text, || {
            let rows = match &self.form {
                Form::Insert {
                    values,
                    rows: Some(rows),
                } => {
                    let mut rows = rows.clone();
                    if let (SetExpr::Values(cells), Values::ByPosition(listed)) =
                        (&mut *rows.body, values)
                    {
                        table.type_cells(listed, cells)?;
                    }
                    rows
                }
                Form::Merge { source, .. } => tree::select_all(tree::alone((**source).clone())),
                _ => return Ok(None),
            };
            Ok(Some(self.query(rows)))
        })
    }

    /// The stored rows that match some row of a merge's source.
    pub fn matched(&self) -> Option<Query> {
        let Form::Merge { on, .. } = &self.form else {
            return None;
        };
        Some(depth::with_stack_for(&self.text, || {
            let semi = JoinOperator::Semi(on.clone());
            let rows = tree::join(self.stored(TARGET), semi, self.incoming());
            self.query(tree::select_all(rows))
        }))
    }

    /// `source` holds the names of the columns of [`Self::source`].
    pub fn effect(&self, table: &Table, source: &[String]) -> Result<Effect> {
        depth::with_stack_for(&self.text, || {
            let rows = |values: Vec<Expr>, others: &[TableWithJoins], filter: &Option<Expr>| {
                let from = [&[self.stored(TARGET)], others].concat();
                let address = table.address.map(|name| tree::column(&self.alias, name));
                tree::select(
                    values.into_iter().chain(address).collect(),
                    from,
                    filter.clone(),
                )
            };
            let (action, rows) = match &self.form {
                Form::Insert { values, rows } => {
                    let from = rows.iter().map(|_| self.incoming()).collect();
                    let values = self.inserted(table, values, source)?;
                    (Action::Insert, tree::select(values, from, None))
                }
                Form::Update {
                    values,
                    others,
                    filter,
                } => {
                    let values = self.updated(table, values, source)?;
                    (Action::Update, rows(values, others, filter))
                }
                Form::Delete { others, filter } if others.is_empty() => {
                    (Action::Delete, rows(Vec::new(), others, filter))
                }
                // `distinct` lets the optimizer make a semi join of an inner join, whose pairs may be far more than the rows.
                Form::Delete { others, filter } => (
                    Action::Delete,
                    tree::distinct(rows(Vec::new(), others, filter)),
                ),
                Form::Merge { on, clauses, .. } => return self.merge(table, source, on, clauses),
            };
            Ok(Effect::Rows(action, self.query(rows)))
        })
    }

    fn merge(
        &self,
        table: &Table,
        source: &[String],
        on: &JoinConstraint,
        clauses: &[ParsedClause],
    ) -> Result<Effect> {
        let using: Vec<Ident> = match on {
            JoinConstraint::Using(names) => names.iter().flat_map(syntax::parts).collect(),
            _ => Vec::new(),
        };
        let expressions = |values| Expressions {
            query: self.query(tree::select(values, Vec::new(), None)),
            using: using.iter().map(|name| name.value.clone()).collect(),
        };
        let resolved = clauses.iter().map(|clause| {
            let values = match (clause.action, &clause.values) {
                (Action::Insert, values) => self.inserted(table, values, source)?,
                (Action::Update, values) => self.updated(table, values, source)?,
                (_, Values::Given(_, message)) => message.clone(),
                _ => Vec::new(),
            };
            Ok(Clause {
                when: clause.when,
                condition: clause.condition.clone().map(|it| expressions(vec![it])),
                action: clause.action,
                values: vec![Value::Sql(expressions(values))],
            })
        });
        let kinds = clauses.iter().map(|clause| clause.when).unique();
        let rows = kinds.map(|when| self.rows_for(when, table, source, on));
        Ok(Effect::Merge(
            resolved.collect::<Result<_>>()?,
            rows.collect(),
        ))
    }

    /// The rows of a merge that the clauses for `when` see, and their columns.
    fn rows_for(
        &self,
        when: When,
        table: &Table,
        source: &[String],
        on: &JoinConstraint,
    ) -> (When, Query, Vec<Column>) {
        let alias = self.source_alias();
        let stored = table.columns.iter().map(|column| column.name.as_str());
        let stored = stored.chain(table.address).map(|name| (&self.alias, name));
        let incoming = source.iter().map(|name| (&alias, name.as_str()));
        let (inner, anti) = (
            JoinOperator::Inner(on.clone()),
            JoinOperator::Anti(on.clone()),
        );
        let (from, names) = match when {
            When::Matched => (
                tree::join(self.stored(MATCHED), inner, self.incoming()),
                stored.chain(incoming).collect_vec(),
            ),
            When::NotMatched => (
                tree::join(self.incoming(), anti, self.stored(MATCHED)),
                incoming.collect(),
            ),
            When::NotMatchedBySource => (
                tree::join(self.stored(TARGET), anti, self.incoming()),
                stored.collect(),
            ),
        };
        let (values, columns) = (names.into_iter())
            .map(|(side, name)| {
                let column = Column::new(Some(TableReference::bare(side.as_str())), name);
                (tree::column(side, name), column)
            })
            .unzip();
        (
            when,
            self.query(tree::select(values, vec![from], None)),
            columns,
        )
    }

    fn inserted(&self, table: &Table, values: &Values, source: &[String]) -> Result<Vec<Expr>> {
        let given = self.assigned(table, values, source)?.into_iter();
        (given.zip(&table.columns))
            .map(|(value, column)| value.map_or_else(|| column.default(), Ok))
            .collect()
    }

    fn updated(&self, table: &Table, values: &Values, source: &[String]) -> Result<Vec<Expr>> {
        let given = self.assigned(table, values, source)?.into_iter();
        let values = given.zip(&table.columns).map(|(value, column)| {
            value.unwrap_or_else(|| tree::column(&self.alias, &column.name))
        });
        Ok(values.collect())
    }

    /// For each of the table's columns, the value that it is given, if any.
    fn assigned(
        &self,
        table: &Table,
        values: &Values,
        source: &[String],
    ) -> Result<Vec<Option<Expr>>> {
        let alias = self.source_alias();
        let incoming = || source.iter().map(|it| tree::column(&alias, it)).collect();
        let (positions, values): (_, Vec<Expr>) = match values {
            Values::ByName => {
                let names = source.iter().map(|name| syntax::exact(name)).collect_vec();
                (table.positions(&names)?, incoming())
            }
            Values::ByPosition(listed) => (table.positions(listed)?, incoming()),
            Values::Given(_, values) if values.is_empty() => (Vec::new(), Vec::new()),
            Values::Given(listed, values) => (table.positions(listed)?, values.clone()),
        };
        if positions.len() != values.len() {
            let names = positions.iter().map(|&at| &table.columns[at].name);
            return plan_err!(
                "the {} gives {} values for {} columns of {}: {}",
                self.verb(),
                values.len(),
                positions.len(),
                self.table.join("."),
                names.format(", ")
            );
        }
        let mut assigned = vec![None; table.columns.len()];
        for (position, value) in positions.into_iter().zip(values) {
            assigned[position] = Some(match is_default(&value) {
                true => table.columns[position].default()?,
                false => value,
            });
        }
        Ok(assigned)
    }

    fn stored(&self, name: &str) -> TableWithJoins {
        tree::named(&[name], Some(&self.alias))
    }

    fn incoming(&self) -> TableWithJoins {
        tree::named(&[SOURCE], Some(&self.source_alias()))
    }

    fn source_alias(&self) -> String {
        let Form::Merge { source, .. } = &self.form else {
            return SOURCE.to_owned();
        };
        let name = match &**source {
            TableFactor::Table {
                alias: Some(alias), ..
            }
            | TableFactor::Derived {
                alias: Some(alias), ..
            }
            | TableFactor::UNNEST {
                alias: Some(alias), ..
            } => Some(alias.name.clone()),
            TableFactor::Table { name, .. } => syntax::parts(name).pop(),
            _ => None,
        };
        name.map_or_else(|| "unnamed_subquery".to_owned(), |name| name.value)
    }

    /// `tree` under the statement's CTEs.
    fn query(&self, mut tree: Box<ast::Query>) -> Query {
        if self.with.is_some() {
            if tree.with.is_some() {
                tree = syntax::query(SetExpr::Query(tree));
            }
            tree.with = self.with.clone();
        }
        Query {
            text: self.text.clone(),
            tree,
        }
    }
}

impl Table {
    fn positions(&self, listed: &[Ident]) -> Result<Vec<usize>> {
        if listed.is_empty() {
            return Ok((0..self.columns.len()).collect());
        }
        let mut positions = Vec::new();
        for Ident { value, span, .. } in listed {
            let mut names = self.columns.iter().map(|column| &column.name);
            let problem = match (names.clone()).position(|name| name.eq_ignore_ascii_case(value)) {
                Some(position) if !positions.contains(&position) => {
                    positions.push(position);
                    continue;
                }
                Some(_) => "is given two values".to_owned(),
                None => format!("is not in the table, which has {}", names.join(", ")),
            };
            return Err(errors::at(*span, format!("column \"{value}\" {problem}")));
        }
        Ok(positions)
    }

    /// Casts each cell of an insert's `values` to its column, so that cells need no common type.
    fn type_cells(&self, listed: &[Ident], cells: &mut ast::Values) -> Result<()> {
        for (index, position) in self.positions(listed)?.into_iter().enumerate() {
            let column = &self.columns[position];
            let data_type = column.sql_type.as_deref().map(parse::data_type);
            let data_type = data_type.transpose()?;
            for cell in (cells.rows.iter_mut()).filter_map(|row| row.content.get_mut(index)) {
                if is_default(cell) {
                    *cell = column.default()?;
                }
                if let Some(data_type) = &data_type {
                    *cell = Expr::Cast {
                        kind: CastKind::Cast,
                        expr: Box::new(std::mem::replace(cell, tree::null())),
                        data_type: data_type.clone(),
                        array: false,
                        format: None,
                    };
                }
            }
        }
        Ok(())
    }
}

impl TableColumn {
    fn default(&self) -> Result<Expr> {
        self.default
            .as_deref()
            .map_or(Ok(tree::null()), parse::expr)
    }
}

fn is_default(value: &Expr) -> bool {
    matches!(value, Expr::Identifier(word)
        if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}
