//! Drops the columns that a statement never names before its tables are joined.
//!
//! The optimizer would drop them too, but only after each step of planning had copied them at each join.

use std::collections::HashSet;

use datafusion::common::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::{Planner, nodes};

/// Dropping fewer columns is not worth a node.
const LEAST_DROPPED: usize = 4;

/// The words of a statement, in lower case.
pub(in crate::sql) struct Words(HashSet<String>);

impl Words {
    /// `None` if the statement may use columns without naming them.
    pub fn of(sql: &str) -> Option<Self> {
        let lower = sql.to_ascii_lowercase();
        let words: HashSet<_> = lower.split(|it| !is_in_word(it)).collect();
        let is_plain = !words.contains("columns") && !words.contains("natural");
        is_plain.then(|| Self(words.into_iter().map(str::to_owned).collect()))
    }

    fn may_name(&self, column: &str) -> bool {
        !column.chars().all(is_in_word) || self.0.contains(&column.to_ascii_lowercase())
    }
}

fn is_in_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

impl Planner<'_> {
    /// One side of a join. If a dropped column is used after all, planning fails, and starts again without [`Words`].
    pub(super) fn narrowed(&mut self, side: LogicalPlan) -> Result<LogicalPlan> {
        let words = self.words.filter(|_| self.scope.names_its_columns);
        let (Some(words), LogicalPlan::SubqueryAlias(_)) = (words, &side) else {
            return Ok(side);
        };
        let columns = side.schema().iter();
        let kept = columns.filter(|(_, field)| words.may_name(field.name()));
        let kept: Vec<_> = kept.map(Expr::from).collect();
        if kept.is_empty() || kept.len() + LEAST_DROPPED > side.schema().fields().len() {
            return Ok(side);
        }
        self.has_narrowed = true;
        nodes::project(side, kept)
    }
}
