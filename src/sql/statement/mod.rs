//! Statements other than queries, with DuckDB's grammar.
//!
//! Nothing here touches a table. An `insert`, `update`, `delete` or `merge` is an [`Edit`], which
//! assembles its parsed parts into queries for the rows that it changes. Those are planned like
//! any other query, so an expression means the same in both.

mod edit;
mod macros;
mod merge;
mod parse;
mod parse_edit;
mod reader;
mod tree;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast;

pub(crate) use edit::{Edit, Effect, MATCHED, SOURCE, TARGET, Table, TableColumn};
pub(crate) use macros::{Macro, Macros};
pub(crate) use merge::{Action, Clause, Expressions, Value, When};
pub(crate) use parse::parse;

use super::{Relations, depth};

/// One to three parts, as the user spelled them.
pub(crate) type Name = Vec<String>;

/// One statement. One that names several tables, such as `drop table a, b`, is split into one for each.
pub(crate) enum Statement {
    Query(Query),
    Describe(Query),
    ShowTables,
    Edit(Box<Edit>),
    CreateTable {
        name: Name,
        existing: Existing,
        temporary: bool,
        body: TableBody,
    },
    CreateView {
        name: Name,
        existing: Existing,
        query: String,
    },
    AddColumn {
        table: Name,
        column: String,
        data_type: DataType,
        if_not_exists: bool,
    },
    Drop {
        name: Name,
        is_view: bool,
        if_exists: bool,
    },
    /// Only a unique index. A plain one is [`Skipped`](Self::Skipped).
    CreateIndex {
        table: Name,
        index: Index,
        if_not_exists: bool,
    },
    DropIndex(Name),
    CreateSchema(Name),
    DropSchema {
        name: Name,
        cascade: bool,
    },
    CreateMacro {
        name: String,
        existing: Existing,
        definition: Macro,
    },
    DropMacro {
        name: String,
        if_exists: bool,
    },
    Copy {
        rows: Query,
        path: String,
        /// Lower-case names, and values without their quotes.
        options: Vec<(String, String)>,
    },
    /// One that cannot change any row here, such as `analyze`.
    Skipped,
}

/// What `create` does if the name is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Existing {
    Refuse,
    Replace,
    Keep,
}

pub(crate) enum TableBody {
    Rows(Query),
    /// For `alter table ... rename`: the rows of the old table, and its name, by which its rules are found.
    Renamed(Query, Name),
    Columns(Vec<(String, DataType)>, Rules),
}

/// What a table declares beyond names and types.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Rules {
    /// Columns with the text of their default.
    pub defaults: Vec<(String, String)>,
    pub not_null: Vec<String>,
    pub unique: Vec<Vec<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<Index>,
}

impl Rules {
    /// The name under which a table records its rules.
    pub const SETTING: &str = "rules";

    /// Reads the recorded rules, if there are any.
    pub fn parse(recorded: Option<&str>) -> Result<Self, String> {
        let rules = recorded.map_or(Ok(Self::default()), serde_json::from_str);
        rules.map_err(|cause| {
            format!(
                "the table's property accrete.pinned.{} is damaged: {cause}",
                Self::SETTING
            )
        })
    }

    pub fn default_of(&self, column: &str) -> Option<&str> {
        let found = self.defaults.iter().find(|(name, _)| name == column);
        found.map(|(_, value)| value.as_str())
    }
}

/// A unique index.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Index {
    pub name: String,
    /// The text of each column or expression.
    pub keys: Vec<String>,
    /// Whether a model's `indexes` config made it, so that it goes when that no longer lists it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub configured: bool,
}

impl Index {
    pub fn is_named(&self, name: &str) -> bool {
        super::names::same(&self.name, name)
    }
}

/// A parsed query, with the text that its parts come from.
pub(crate) struct Query {
    text: Arc<str>,
    tree: Box<ast::Query>,
}

impl Clone for Query {
    fn clone(&self) -> Self {
        Self {
            text: self.text.clone(),
            tree: depth::with_stack_for(&self.text, || self.tree.clone()),
        }
    }
}

impl Query {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self {
            text: text.into(),
            tree: depth::with_stack_for(text, || super::parse::query(text))?,
        })
    }

    /// The lower-case names of the functions and macros that it calls, by itself or through `macros`.
    pub fn calls(self, macros: &Macros) -> BTreeSet<String> {
        let (Self { text, tree }, mut found) = (self, BTreeSet::new());
        depth::with_stack_for(&text, || {
            macros::calls(&tree, macros, &mut found);
            drop(tree);
        });
        found
    }

    pub async fn plan(
        self,
        state: &SessionState,
        relations: &dyn Relations,
    ) -> Result<LogicalPlan> {
        let macros = relations.macros().await?;
        let Self { text, mut tree } = self;
        if !macros.is_empty() {
            depth::with_stack_for(&text, || macros::expand(&mut tree, &macros))?;
        }
        super::plan_parsed(state, &text, tree, relations).await
    }
}
