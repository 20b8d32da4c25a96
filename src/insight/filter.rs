//! A model's incremental filter: the conditions that its plan has only on an incremental run.

use std::collections::HashSet;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;

use super::examine::extremes;
use super::scale::{DAY, Scale, point};
use super::words;
use crate::engine::Inspection;
use crate::error::Result;
use crate::exec::scans;
use crate::sql::lineage::Origin;
use crate::sql::terms::{LowerBound, Term};
use crate::table::TableVersion;

#[derive(Default)]
pub(crate) struct Filter {
    /// Each condition, with its values folded in.
    pub conditions: Vec<String>,
    pub marks: Vec<Watermark>,
    /// Whether rows are compared one by one with the stored ones, as by an anti-join.
    pub looks_up_stored_rows: bool,
    /// The signatures of the conditions.
    signatures: HashSet<u64>,
}

/// A lower bound in the filter, and how it relates to the stored rows.
pub(crate) struct Watermark {
    pub text: String,
    /// The compared expression, as text for messages.
    pub subject: String,
    pub bound: LowerBound,
    /// The table's column that stores that expression, if any.
    pub stored_as: Option<String>,
    /// How far the bound lies below the greatest stored value.
    pub lookback: Option<i64>,
    pub signature: u64,
}

impl Watermark {
    pub fn scale(&self) -> Option<Scale> {
        Scale::of(&self.bound.value.data_type())
    }

    /// Whether it selects some already stored rows again.
    pub fn overlaps(&self) -> bool {
        self.lookback.map_or(self.bound.is_inclusive, |lookback| {
            lookback > 0 || lookback == 0 && self.bound.is_inclusive
        })
    }

    /// Whether it never splits a group: for each value of `group`, it selects all rows or none.
    pub fn keeps_whole(&self, group: &Origin) -> bool {
        let is_date =
            self.bound.value.data_type() == datafusion::arrow::datatypes::DataType::Date32;
        let starts_a_day = self.scale() == Some(Scale::Time)
            && (is_date
                || self.bound.is_inclusive
                    && point(&self.bound.value).is_some_and(|it| it % DAY == 0));
        group.signature == self.bound.origin.signature
            || starts_a_day
                && !group.sources.is_empty()
                && group.sources == self.bound.origin.sources
    }
}

impl Filter {
    /// Compares the plans of a full refresh and an incremental run. Their scalar subqueries must be folded to values.
    pub async fn of(
        model: &Inspection,
        table: &TableVersion,
        whole: &LogicalPlan,
        increment: &LogicalPlan,
    ) -> Result<Self> {
        let always: HashSet<_> = terms(model, whole)
            .into_iter()
            .map(|term| term.origin.signature)
            .collect();
        let (outputs, planner) = (Origin::of_columns(increment), model.planner());
        let mut filter = Self {
            looks_up_stored_rows: scans(increment)
                .iter()
                .any(|scan| model.name().is_scanned_by(scan)),
            ..Self::default()
        };
        for term in terms(model, increment) {
            if always.contains(&term.origin.signature)
                || !filter.signatures.insert(term.origin.signature)
            {
                continue;
            }
            filter.conditions.push(words::expression(&term.expr));
            let Some(bound) = term.lower_bound() else {
                continue;
            };
            let output = outputs
                .iter()
                .position(|output| output.signature == bound.origin.signature);
            let stored_as = output.and_then(|at| {
                crate::delta::find_field(
                    table.schema().fields(),
                    increment.schema().field(at).name(),
                )
            });
            let stored_as = stored_as.map(|(_, field)| field.name().clone());
            let mut lookback = None;
            if let Some(column) = &stored_as {
                let greatest = &extremes(&planner, model.scan(table)?, column).await?[1];
                lookback = match point(greatest).zip(point(&bound.value)) {
                    Some((greatest, bound)) => Some(greatest.saturating_sub(bound)),
                    None => (*greatest == bound.value).then_some(0),
                };
            }
            filter.marks.push(Watermark {
                text: words::expression(&term.expr),
                subject: words::expression(&bound.subject),
                signature: term.origin.signature,
                stored_as,
                bound,
                lookback,
            });
        }
        Ok(filter)
    }

    pub fn is_empty(&self) -> bool {
        self.conditions.is_empty() && !self.looks_up_stored_rows
    }
}

/// The terms of all filters in `plan`.
pub(crate) fn terms(model: &Inspection, plan: &LogicalPlan) -> Vec<Term> {
    let mut terms = Vec::new();
    _ = plan.apply(|node| {
        if let LogicalPlan::Filter(filter) = node {
            terms.extend(Term::all_of(filter, model.planner().now()));
        }
        Ok(TreeNodeRecursion::Continue)
    });
    terms
}
