//! A merge's `WHEN` clauses as a user gives them, and their check against the table's columns.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::lit;
use itertools::Itertools;

use super::{UpdateColumns, updated_value};
use crate::error::{Error, Result};
use crate::exec::column_position;
use crate::sql::statement::{Action, Clause, Expressions, Rules, Value, When};
use crate::strategy::key::column_of;
use crate::strategy::{Increment, SOURCE};

/// What errors call a clause.
const SETTING: &str = "a merge clause";

/// What a [`Merge`](super::Merge) does with a row, as in the `WHEN ... THEN` of SQL's `MERGE`.
///
/// Conditions and values are SQL expressions. The batch's row is `DBT_INTERNAL_SOURCE` and the
/// stored one `DBT_INTERNAL_DEST`; a bare name will do where only one of them has that column.
///
/// This applies a change data capture feed, in which `op = 'D'` asks for a delete:
///
/// ```
/// use accrete::strategy::{Merge, MergeClause};
/// use accrete::{Engine, Model};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let lake = tempfile::tempdir()?;
/// let merge = Merge::new("id")
///     .when_matched(MergeClause::delete().condition("DBT_INTERNAL_SOURCE.op = 'D'"))
///     .when_matched(MergeClause::update_all().set("edits", "DBT_INTERNAL_DEST.edits + 1"))
///     .when_not_matched(MergeClause::insert_all().condition("op != 'D'"));
/// let orders = |feed: &str| {
///     let query = format!("select *, 0 as edits from (values {feed}) feed(id, op)");
///     Model::sql("orders", query).incremental(merge.clone())
/// };
///
/// let engine = Engine::open(&lake)?;
/// engine.run(&orders("(1, 'I'), (2, 'I')")).await?;
/// let done = engine.run(&orders("(1, 'U'), (2, 'D'), (3, 'I'), (4, 'D')")).await?.figures;
/// assert_eq!((done.rows_inserted, done.rows_updated, done.rows_deleted), (1, 1, 1));
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct MergeClause {
    action: Action,
    condition: Option<String>,
    /// The columns that are copied from the batch's row.
    copied: UpdateColumns,
    by_position: bool,
    /// Columns, each with the SQL of its value.
    pub(super) assignments: Vec<(String, String)>,
    message: Option<String>,
}

impl MergeClause {
    fn new(action: Action) -> Self {
        Self {
            action,
            condition: None,
            copied: UpdateColumns::Only(Vec::new()),
            by_position: false,
            assignments: Vec::new(),
            message: None,
        }
    }

    /// Updates only the columns that are [`set`](Self::set).
    pub fn update() -> Self {
        Self::new(Action::Update)
    }

    /// Updates every column from the batch's row, by name.
    pub fn update_all() -> Self {
        Self::update_columns(UpdateColumns::All)
    }

    /// Updates these columns from the batch's row.
    pub fn update_columns(copied: UpdateColumns) -> Self {
        Self {
            copied,
            ..Self::update()
        }
    }

    /// Inserts a row that has only the columns that are [`set`](Self::set).
    pub fn insert() -> Self {
        Self::new(Action::Insert)
    }

    /// Inserts the batch's row, by name.
    pub fn insert_all() -> Self {
        Self {
            copied: UpdateColumns::All,
            ..Self::insert()
        }
    }

    /// Deletes the stored row.
    pub fn delete() -> Self {
        Self::new(Action::Delete)
    }

    /// Keeps the row from the clauses after this one.
    pub fn do_nothing() -> Self {
        Self::new(Action::DoNothing)
    }

    /// Fails the run with `message`, and writes nothing.
    pub fn error(message: impl Into<String>) -> Self {
        Self {
            message: Some(message.into()).filter(|it: &String| !it.is_empty()),
            ..Self::new(Action::Error)
        }
    }

    /// Takes only the rows for which `condition` holds.
    pub fn condition(self, condition: impl Into<String>) -> Self {
        Self {
            condition: Some(condition.into()),
            ..self
        }
    }

    /// Has an update or an insert give `column` the value of the expression `value`.
    pub fn set(mut self, column: impl Into<String>, value: impl Into<String>) -> Self {
        self.assignments.push((column.into(), value.into()));
        self
    }

    /// Has an update or an insert copy all columns of the batch's row by position, not by name.
    pub fn by_position(self) -> Self {
        Self {
            by_position: true,
            ..self
        }
    }

    pub(super) fn is_update(&self) -> bool {
        self.action == Action::Update
    }

    /// Refuses a clause that makes no sense after `earlier`, whatever the table's columns.
    pub(super) fn check(&self, when: When, earlier: &[(When, Self)]) -> Result<()> {
        let copies = self.by_position || self.copied != UpdateColumns::Only(Vec::new());
        let has_values = copies || !self.assignments.is_empty();
        let takes_all = |(other, it): &(When, Self)| *other == when && it.condition.is_none();
        let problem = match (when, self.action) {
            _ if earlier.iter().any(takes_all) => {
                "follows one that has no condition, so no row could reach it"
            }
            (When::NotMatched, Action::Update | Action::Delete) => {
                "has no stored row to update or delete"
            }
            (When::Matched | When::NotMatchedBySource, Action::Insert) => "cannot insert",
            (When::NotMatchedBySource, _) if copies => "has no row of the batch to copy from",
            (_, Action::Insert | Action::Update) if !has_values => "sets no column",
            (_, Action::Delete | Action::DoNothing | Action::Error) if has_values => {
                "sets columns, which only an update or an insert can"
            }
            _ => {
                let values = self.assignments.iter().map(|(_, value)| value);
                let values = values.filter(|value| !is_default(value));
                return (values.chain(&self.condition)).try_for_each(|sql| parse(sql).map(drop));
            }
        };
        Err(Error::Config(format!("a {when} clause {problem}")))
    }

    /// The clause with a value for each of the table's columns. `source` names the batch's columns.
    pub(super) fn resolve(
        &self,
        when: When,
        increment: &Increment,
        source: &[String],
    ) -> Result<Clause> {
        Ok(Clause {
            when,
            condition: self.condition.as_deref().map(parse).transpose()?,
            action: self.action,
            values: match self.action {
                Action::Insert | Action::Update => self.values(increment, source)?,
                Action::Error => vec![Value::Planned(lit(ScalarValue::Utf8View(
                    self.message.clone(),
                )))],
                Action::Delete | Action::DoNothing => Vec::new(),
            },
        })
    }

    fn values(&self, increment: &Increment, source: &[String]) -> Result<Vec<Value>> {
        let columns = increment.batch.schema();
        let fields = columns.fields();
        if self.by_position && source.len() != fields.len() {
            return Err(Error::Config(format!(
                "{SETTING} copies {} values by position into {} columns: {}",
                source.len(),
                fields.len(),
                fields.iter().map(|field| field.name()).join(", ")
            )));
        }
        let mut assigned = vec![None; fields.len()];
        for (name, value) in &self.assignments {
            let position = column_position(SETTING, name, columns)?;
            if assigned[position].replace(value.as_str()).is_some() {
                return Err(Error::Config(format!(
                    "{SETTING} gives \"{name}\" two values"
                )));
            }
        }
        let kept = (self.copied).kept(Some(SETTING), columns, &increment.missing)?;
        let rules = Rules::parse(increment.table.pinned(Rules::SETTING)).map_err(Error::Config)?;
        let values = fields.iter().enumerate().map(|(position, field)| {
            let default = || match rules.default_of(field.name()) {
                Some(sql) => parse(sql).map(Value::Sql),
                None => Ok(Value::Planned(lit(ScalarValue::Null))),
            };
            Ok(Value::Planned(match assigned[position] {
                Some(sql) if is_default(sql) => return default(),
                Some(sql) => return parse(sql).map(Value::Sql),
                None if self.by_position => column_of(SOURCE, &source[position]),
                None if self.is_update() => {
                    updated_value(field, kept[position], increment).unalias()
                }
                None if kept[position] => return default(),
                None => column_of(SOURCE, field.name()),
            }))
        });
        values.collect()
    }
}

fn parse(sql: &str) -> Result<Expressions> {
    Expressions::parse(sql)
        .map_err(|cause| Error::from(cause).within(format!("{SETTING} \"{sql}\"")))
}

fn is_default(sql: &str) -> bool {
    sql.trim().eq_ignore_ascii_case("default")
}
