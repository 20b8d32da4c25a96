//! `unique_key` and the settings that say when two rows have the same one.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, JoinType, NullEquality};
use datafusion::logical_expr::utils::{conjunction, disjunction};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder, lit};
use itertools::Itertools;

use super::{KeySet, SOURCE};
use crate::delta::find_field;
use crate::error::{Error, Result, show_row};
use crate::exec::{JoinKey, Planner, bind_columns, join_null_safe, select, unquoted};

/// What a key that is NULL in every part does when it meets another.
///
/// A NULL in only some parts always matches NULL.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NullKeys {
    /// The run fails, since either guess can lose or double rows.
    #[default]
    Error,
    /// They are the same key.
    Match,
    /// They are different keys, so each such row is inserted, as in dbt.
    Append,
}

/// What happens when the predicates hide stored rows that have a key of the batch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OutsidePredicates {
    /// The run fails.
    #[default]
    Error,
    /// The hidden rows stay and the batch's rows are inserted beside them, as in dbt.
    Insert,
}

/// How a batch's rows are matched with stored ones.
#[derive(Debug, Clone)]
pub struct Key {
    pub(super) parts: Vec<String>,
    /// The parts, if they were given as expressions. `parts` then only names them.
    exprs: Vec<Expr>,
    pub(super) null_keys: NullKeys,
    pub(super) predicates: Vec<String>,
    pub(super) outside_predicates: OutsidePredicates,
}

impl Key {
    /// A key made of columns or SQL expressions.
    pub fn new(parts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            parts: parts.into_iter().map(Into::into).collect(),
            exprs: Vec::new(),
            null_keys: NullKeys::default(),
            predicates: Vec::new(),
            outside_predicates: OutsidePredicates::default(),
        }
    }

    /// A key made of DataFusion expressions over the model's columns.
    pub fn from_exprs(parts: impl IntoIterator<Item = Expr>) -> Self {
        let exprs = parts.into_iter().collect_vec();
        let names = exprs.iter().map(|part| match part {
            Expr::Column(column) => column.name.clone(),
            computed => computed.human_display().to_string(),
        });
        let named = Self::new(names);
        Self { exprs, ..named }
    }

    /// Decides what wholly NULL keys do.
    pub fn null_keys(self, null_keys: NullKeys) -> Self {
        Self { null_keys, ..self }
    }

    /// SQL conditions that a stored row must also meet to match: dbt's `incremental_predicates`.
    pub fn predicates(self, predicates: Vec<String>) -> Self {
        Self { predicates, ..self }
    }

    /// Decides what happens to a key that the predicates hide.
    pub fn outside_predicates(self, outside_predicates: OutsidePredicates) -> Self {
        Self {
            outside_predicates,
            ..self
        }
    }

    /// The key as expressions over `columns`.
    pub(super) async fn resolve(&self, planner: &Planner, columns: &DFSchema) -> Result<KeyParts> {
        let mut parts = KeyParts {
            exprs: Vec::new(),
            names: Vec::new(),
            null_keys: self.null_keys,
        };
        let names = self
            .parts
            .iter()
            .flat_map(|part| match self.exprs.is_empty() {
                true => key_list(part, columns),
                false => vec![part.as_str()],
            });
        for (position, name) in names.enumerate().collect_vec() {
            let expr = match self.exprs.get(position) {
                Some(expr) => bind_columns("unique_key", expr, columns)?,
                None => planner.column_or_expr("unique_key", name, columns).await?,
            };
            if expr.is_volatile() || !expr.any_column_refs() {
                return Err(Error::Config(format!(
                    "unique_key \"{name}\" does not follow from a row's columns; name a column, or an expression of columns"
                )));
            }
            if !parts.exprs.contains(&expr) {
                parts.exprs.push(expr);
                parts.names.push(name.trim().to_owned());
            }
        }
        if parts.exprs.is_empty() {
            return Err(Error::Config(
                "unique_key is empty; name a column, or use the append strategy".into(),
            ));
        }
        Ok(parts)
    }
}

/// The parts that `part` stands for. dbt pastes the key into SQL, so 'a, b' has long served as a list.
pub(crate) fn key_list<'a>(part: &'a str, columns: &DFSchema) -> Vec<&'a str> {
    let is_column = |name: &str| find_field(columns.fields(), unquoted(name)).is_some();
    match !is_column(part) && part.split(',').all(is_column) {
        true => part.split(',').map(str::trim).collect(),
        false => vec![part],
    }
}

impl From<&str> for Key {
    fn from(part: &str) -> Self {
        Self::new([part])
    }
}

impl From<Expr> for Key {
    fn from(part: Expr) -> Self {
        Self::from_exprs([part])
    }
}

/// A key whose parts are known expressions.
#[derive(Debug)]
pub(super) struct KeyParts {
    exprs: Vec<Expr>,
    names: Vec<String>,
    pub null_keys: NullKeys,
}

impl KeyParts {
    /// The key of the rows that `relation` qualifies.
    pub fn of(&self, relation: &str) -> Vec<Expr> {
        self.exprs
            .iter()
            .map(|expr| qualified(expr.clone(), relation))
            .collect()
    }

    pub fn wholly_null(&self, relation: &str) -> Expr {
        conjunction(self.of(relation).into_iter().map(Expr::is_null)).unwrap_or(lit(false))
    }

    /// `rows` without those that match no other row.
    pub fn matchable(&self, rows: LogicalPlan, relation: &str) -> Result<LogicalPlan> {
        if self.null_keys != NullKeys::Append {
            return Ok(rows);
        }
        Ok(LogicalPlanBuilder::new(rows)
            .filter(!self.wholly_null(relation))?
            .build()?)
    }

    /// Joins two relations on the key.
    pub fn join(
        &self,
        left: (LogicalPlan, &str),
        kind: JoinType,
        right: (LogicalPlan, &str),
    ) -> Result<LogicalPlan> {
        join_null_safe(
            left.0,
            kind,
            right.0,
            self.of(left.1).into_iter().zip(self.of(right.1)).collect(),
        )
    }

    /// Like [`join`](Self::join), where a pair must also meet `condition`.
    pub fn join_where(
        &self,
        left: (LogicalPlan, &str),
        kind: JoinType,
        right: (LogicalPlan, &str),
        condition: Expr,
    ) -> Result<LogicalPlan> {
        Ok(match self.join(left, kind, right)? {
            LogicalPlan::Join(join) => LogicalPlan::Join(Join {
                filter: Some(condition),
                ..join
            }),
            other => other,
        })
    }

    /// Those of `rows` whose key occurs in `others`, even where one name qualifies both.
    pub fn among(
        &self,
        rows: LogicalPlan,
        relation: &str,
        others: (LogicalPlan, &str),
    ) -> Result<LogicalPlan> {
        let keys = select(others.0, self.of(others.1))?.build()?;
        let on = keys
            .schema()
            .columns()
            .into_iter()
            .map(Expr::Column)
            .zip(self.of(relation))
            .collect();
        join_null_safe(keys, JoinType::RightSemi, rows, on)
    }

    /// Like [`among`](Self::among), where `rows` come from a scan that no [set](Self::set) can be
    /// given to. A join prunes that itself, but only if NULL need not match.
    pub async fn fetch(
        &self,
        planner: &Planner,
        rows: LogicalPlan,
        wanted: LogicalPlan,
    ) -> Result<LogicalPlan> {
        let has_null = disjunction(self.of(SOURCE).into_iter().map(Expr::is_null));
        let nulls = crate::exec::filter(wanted.clone(), has_null.unwrap_or(lit(false)))?;
        let has_null = planner.example(nulls, self.of(SOURCE)).await?.is_some();
        Ok(match self.among(rows, SOURCE, (wanted, SOURCE))? {
            LogicalPlan::Join(join) if !has_null => LogicalPlan::Join(Join {
                null_equality: NullEquality::NullEqualsNothing,
                ..join
            }),
            other => other,
        })
    }

    /// The keys in `rows`, to prune by. Only plain columns have min/max statistics, so parts that
    /// are expressions are left out.
    pub async fn set(
        &self,
        planner: &Planner,
        rows: LogicalPlan,
        relation: &str,
    ) -> Result<KeySet> {
        let on = self.of(relation).into_iter().filter_map(|part| {
            let column = rows
                .schema()
                .qualified_field_from_column(part.try_as_col()?);
            let column = column.ok()?.1.clone();
            Some(JoinKey::equal(part, column))
        });
        let on = on.collect_vec();
        planner.key_set(rows, on).await
    }

    /// Each part's name and value.
    fn row(&self, values: &[String]) -> Vec<(String, String)> {
        self.names.iter().cloned().zip(values.to_vec()).collect()
    }

    /// A key for a message, such as `id = 7`.
    pub fn describe(&self, values: &[String]) -> String {
        show_row(&self.row(values))
    }

    /// `message` is given the key [in words](Self::describe).
    pub fn duplicate_error(
        &self,
        values: &[String],
        message: impl FnOnce(String) -> String,
    ) -> Error {
        Error::DuplicateKey {
            table: String::new(),
            key: self.row(values),
            message: message(self.describe(values)),
        }
    }

    /// Fails on a wholly NULL key among `matched`, which are rows that have met a row of the other
    /// side, unless the key's settings say what that means.
    pub async fn refuse_null_match(
        &self,
        planner: &Planner,
        matched: LogicalPlan,
        relation: &str,
    ) -> Result<()> {
        if self.null_keys != NullKeys::Error {
            return Ok(());
        }
        let nulls = crate::exec::filter(matched, self.wholly_null(relation))?;
        match planner.example(nulls, self.of(relation)).await? {
            Some(_) => Err(self.null_key_error("a stored one")),
            None => Ok(()),
        }
    }

    pub fn null_key_error(&self, meets: &str) -> Error {
        let message = format!(
            "a row of the batch whose unique_key ({}) is NULL meets {meets}; filter such rows out, or set \
             null_keys='match' to treat them as one key, or null_keys='append' to insert each of them",
            self.names.join(", "),
        );
        Error::NullKey {
            table: String::new(),
            columns: self.names.clone(),
            message,
        }
    }
}

/// `expr` with its columns taken from `relation`.
pub(super) fn qualified(expr: Expr, relation: &str) -> Expr {
    let renamed = expr.clone().transform(|part| {
        Ok(match part {
            Expr::Column(column) => Transformed::yes(column_of(relation, &column.name)),
            other => Transformed::no(other),
        })
    });
    renamed.map_or(expr, |renamed| renamed.data)
}

pub(super) fn column_of(relation: &str, name: &str) -> Expr {
    Expr::Column(Column::new(Some(relation), name))
}
