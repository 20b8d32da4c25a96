//! An `insert`, `update`, `delete` or `merge`, as queries for the rows that go and those that come.
//!
//! `update t set n = n + 1 from s where t.id = s.id` has one effect, the query
//! `select t.id, n + 1, <t's address> from <TARGET> as t, s where t.id = s.id`. A merge has one for
//! each clause, over a join that puts only the right tables in scope: an inner join for `matched`,
//! and an anti join from either side for `not matched`.

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{
    self, CastKind, Expr, Ident, JoinConstraint, JoinOperator, SetExpr, TableFactor,
    TableWithJoins, With,
};
use itertools::Itertools;

use super::{Name, Query, tree};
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
        clauses: Vec<Clause>,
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

pub(super) struct Clause {
    pub side: Side,
    pub condition: Option<Expr>,
    pub action: Action,
}

/// Where a row of a merge is found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Both,
    Source,
    Target,
}

impl Side {
    pub fn clause(self) -> &'static str {
        match self {
            Self::Both => "WHEN MATCHED",
            Self::Source => "WHEN NOT MATCHED",
            Self::Target => "WHEN NOT MATCHED BY SOURCE",
        }
    }
}

pub(super) enum Action {
    Insert(Values),
    Update(Values),
    Delete,
    Nothing,
    Fail(Option<Box<Expr>>),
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

/// Rows that an edit acts on. Values come in the table's order, and still have their own types.
pub(crate) enum Effect {
    /// The values of new rows.
    Insert(Query),
    /// The new values of stored rows, then their addresses.
    Update(Query),
    /// Addresses.
    Delete(Query),
    /// The clause that fails the statement if there are any rows, and a message or NULL in each.
    Fail(&'static str, Query),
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
    pub fn effects(&self, table: &Table, source: &[String]) -> Result<Vec<Effect>> {
        depth::with_stack_for(&self.text, || {
            let rows = |values: Vec<Expr>, others: &[TableWithJoins], filter: &Option<Expr>| {
                let from = [&[self.stored(TARGET)], others].concat();
                tree::select(tree::numbered(values), from, filter.clone())
            };
            Ok(match &self.form {
                Form::Insert { values, rows } => {
                    let values = tree::numbered(self.inserted(table, values, source)?);
                    let from = rows.iter().map(|_| self.incoming()).collect();
                    vec![Effect::Insert(self.query(tree::select(values, from, None)))]
                }
                Form::Update {
                    values,
                    others,
                    filter,
                } => {
                    let values = self.updated(table, values, source)?;
                    vec![Effect::Update(self.query(rows(values, others, filter)))]
                }
                Form::Delete { others, filter } => {
                    let rows = rows(self.address(table), others, filter);
                    vec![self.deletion(rows, !others.is_empty())]
                }
                Form::Merge { on, clauses, .. } => self.merge(table, source, on, clauses)?,
            })
        })
    }

    fn merge(
        &self,
        table: &Table,
        source: &[String],
        on: &JoinConstraint,
        clauses: &[Clause],
    ) -> Result<Vec<Effect>> {
        let mut effects = Vec::new();
        for (position, clause) in clauses.iter().enumerate() {
            let earlier = clauses[..position].iter();
            let earlier = earlier.filter(|earlier| earlier.side == clause.side);
            let mut earlier = earlier.filter_map(|it| it.condition.clone()).collect_vec();
            if clause.side == Side::Both && !(earlier.is_empty() && clause.condition.is_none()) {
                // Never true, but it keeps a condition on the source from meeting unmatched rows.
                let address = tree::column(&self.alias, table.address[0]);
                earlier.insert(0, Expr::IsNull(Box::new(address)));
            }
            let rows = |values: Vec<Expr>| {
                let (inner, anti) = (JoinOperator::Inner, JoinOperator::Anti);
                let from = match clause.side {
                    Side::Both => {
                        tree::join(self.stored(MATCHED), inner(on.clone()), self.incoming())
                    }
                    Side::Source => {
                        tree::join(self.incoming(), anti(on.clone()), self.stored(MATCHED))
                    }
                    Side::Target => {
                        tree::join(self.stored(TARGET), anti(on.clone()), self.incoming())
                    }
                };
                let filter = tree::unless(&earlier, clause.condition.clone());
                tree::select(tree::numbered(values), vec![from], filter)
            };
            effects.push(match &clause.action {
                Action::Insert(values) => {
                    Effect::Insert(self.query(rows(self.inserted(table, values, source)?)))
                }
                Action::Update(values) => {
                    Effect::Update(self.query(rows(self.updated(table, values, source)?)))
                }
                Action::Delete => {
                    self.deletion(rows(self.address(table)), clause.side == Side::Both)
                }
                Action::Fail(message) => {
                    let message = message.as_deref().cloned().unwrap_or_else(tree::null);
                    Effect::Fail(clause.side.clause(), self.query(rows(vec![message])))
                }
                Action::Nothing => continue,
            });
        }
        Ok(effects)
    }

    /// Under `distinct` the optimizer makes a semi join of an inner join, whose pairs may be far more than the rows.
    fn deletion(&self, addresses: Box<ast::Query>, is_joined: bool) -> Effect {
        Effect::Delete(self.query(match is_joined {
            true => tree::distinct(addresses),
            false => addresses,
        }))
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
        Ok(values.chain(self.address(table)).collect())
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

    fn address(&self, table: &Table) -> Vec<Expr> {
        let columns = table.address.map(|name| tree::column(&self.alias, name));
        columns.to_vec()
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
