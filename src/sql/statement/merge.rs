//! The `WHEN` clauses of a merge, as both the `MERGE` statement and the merge strategy give them.

use std::fmt;

use datafusion::common::{DFSchema, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::{Query, macros, tree};
use crate::sql::{Planner, Relations, depth, errors, parse, relation, resolve_and_plan};

/// Which rows a clause is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum When {
    /// Pairs of a stored row and a source row.
    Matched,
    /// Source rows that match no stored row.
    NotMatched,
    /// Stored rows that match no source row.
    NotMatchedBySource,
}

impl fmt::Display for When {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Matched => "WHEN MATCHED",
            Self::NotMatched => "WHEN NOT MATCHED",
            Self::NotMatchedBySource => "WHEN NOT MATCHED BY SOURCE",
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Insert,
    Update,
    Delete,
    DoNothing,
    Error,
}

pub(crate) struct Clause {
    pub when: When,
    pub condition: Option<Expressions>,
    pub action: Action,
    /// The table's columns in order for an insert or an update, and the message for an error.
    pub values: Vec<Value>,
}

pub(crate) enum Value {
    Planned(Expr),
    /// One value for each expression.
    Sql(Expressions),
}

/// Parsed expressions, to be planned over rows that no SQL describes.
pub(crate) struct Expressions {
    /// Has them as its select list, and has the CTEs that their subqueries may read.
    pub(super) query: Query,
    /// The columns of a join's `USING`, whose bare names are not ambiguous.
    pub(super) using: Vec<String>,
}

impl Expressions {
    /// One expression.
    pub fn parse(text: &str) -> Result<Self> {
        let tree = depth::with_stack_for(text, || {
            parse::expr(text).map(|expr| tree::select(vec![expr], Vec::new(), None))
        });
        Ok(Self {
            query: Query {
                text: text.into(),
                tree: tree.map_err(|error| errors::explain(error, text))?,
            },
            using: Vec::new(),
        })
    }

    /// Plans them over the `columns` of `rows`. Returns `rows` joined with whatever their
    /// subqueries need, and their values over that.
    pub async fn plan(
        &self,
        state: &SessionState,
        relations: &dyn Relations,
        rows: &LogicalPlan,
        columns: &DFSchema,
    ) -> Result<(LogicalPlan, Vec<Expr>)> {
        let (Query { text, mut tree }, known) = (self.query.clone(), relations.macros().await?);
        let found = depth::with_stack_for(&text, || {
            macros::expand(&mut tree, &known).and_then(|()| relation::find(&mut tree))
        });
        let plan = |planner: &mut Planner<'_>| {
            planner.over_rows(&tree, rows.clone(), columns, &self.using)
        };
        let planned = resolve_and_plan(state, &text, found, relations, &plan).await;
        depth::with_stack_for(&text, || drop(tree));
        planned.map_err(|error| errors::explain(error, &text))
    }
}
