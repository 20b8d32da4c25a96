//! A model's incremental filter: the conditions that its plan has only on an incremental run.

use std::collections::HashSet;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use itertools::Itertools;

use super::examine::extremes;
use super::scale::{DAY, Scale, point};
use super::words;
use crate::auto::scans;
use crate::error::Result;
use crate::model::Inspection;
use crate::sql::lineage::{Origin, replace_columns};
use crate::table::TableVersion;

#[derive(Default)]
pub(super) struct Filter {
    /// Each condition, with its values folded in.
    pub conditions: Vec<String>,
    pub marks: Vec<Mark>,
    /// Whether rows are compared one by one with the stored ones, as by an anti-join.
    pub looks_up_stored_rows: bool,
    /// Those of the conditions, by which they are found again in the plan.
    signatures: HashSet<u64>,
}

/// A condition that passes the rows above some value, such as `loaded_at > '2024-03-09'`.
pub(super) struct Mark {
    pub text: String,
    /// What is compared, as users know it.
    pub subject: String,
    pub origin: Origin,
    /// The table's column that holds it.
    pub stored_as: Option<String>,
    pub bound: ScalarValue,
    pub passes_bound: bool,
    /// How far the bound lies below the greatest stored value.
    pub lookback: Option<i64>,
    pub signature: u64,
}

impl Mark {
    pub fn scale(&self) -> Option<Scale> {
        Scale::of(&self.bound.data_type())
    }

    /// Whether it passes some stored rows again.
    pub fn overlaps(&self) -> bool {
        self.lookback.map_or(self.passes_bound, |lookback| {
            lookback > 0 || lookback == 0 && self.passes_bound
        })
    }

    /// Whether it passes either all rows or none of each value of `group`.
    pub fn keeps_whole(&self, group: &Origin) -> bool {
        let is_date = self.bound.data_type() == datafusion::arrow::datatypes::DataType::Date32;
        let starts_a_day = self.scale() == Some(Scale::Time)
            && (is_date || self.passes_bound && point(&self.bound).is_some_and(|it| it % DAY == 0));
        group.signature == self.origin.signature
            || starts_a_day && !group.sources.is_empty() && group.sources == self.origin.sources
    }
}

/// One term of a `where`.
pub(super) struct Term {
    /// With its constant parts computed.
    expr: Expr,
    pub origin: Origin,
    /// That of each side, if it is a comparison.
    sides: Vec<Origin>,
}

impl Filter {
    /// Both plans have their single values folded in.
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
            let Some((subject, origin, bound, passes_bound)) = lower_bound(&term) else {
                continue;
            };
            let output = outputs
                .iter()
                .position(|output| output.signature == origin.signature);
            let stored_as = output.and_then(|at| {
                crate::table::find_field(
                    table.schema().fields(),
                    increment.schema().field(at).name(),
                )
            });
            let stored_as = stored_as.map(|(_, field)| field.name().clone());
            let mut lookback = None;
            if let Some(column) = &stored_as {
                let greatest = &extremes(&planner, model.scan(table)?, column).await?[1];
                lookback = match point(greatest).zip(point(&bound)) {
                    Some((greatest, bound)) => Some(greatest.saturating_sub(bound)),
                    None => (*greatest == bound).then_some(0),
                };
            }
            filter.marks.push(Mark {
                text: words::expression(&term.expr),
                subject: words::expression(subject),
                signature: term.origin.signature,
                origin: origin.clone(),
                stored_as,
                bound,
                passes_bound,
                lookback,
            });
        }
        Ok(filter)
    }

    pub fn is_empty(&self) -> bool {
        self.conditions.is_empty() && !self.looks_up_stored_rows
    }
}

/// What a term compares, the value that it must exceed, and whether that value passes itself.
fn lower_bound(term: &Term) -> Option<(&Expr, &Origin, ScalarValue, bool)> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = &term.expr else {
        return None;
    };
    let (subject, origin, op, bound) = match (left.as_literal(), right.as_literal()) {
        (None, Some(bound)) => (left, &term.sides[0], *op, bound),
        (Some(bound), None) => (right, &term.sides[1], op.swap()?, bound),
        _ => return None,
    };
    matches!(op, Operator::Gt | Operator::GtEq)
        .then(|| (&**subject, origin, bound.clone(), op == Operator::GtEq))
}

/// The terms of all filters in `plan`.
pub(super) fn terms(model: &Inspection, plan: &LogicalPlan) -> Vec<Term> {
    let mut terms = Vec::new();
    _ = plan.apply(|node| {
        if let LogicalPlan::Filter(filter) = node {
            let (schema, columns) = (filter.input.schema(), Origin::of_columns(&filter.input));
            let context = SimplifyContext::builder()
                .with_schema(schema.clone())
                .with_query_execution_start_time(Some(model.planner().now()));
            let simplifier = ExprSimplifier::new(context.build());
            for term in split_conjunction(&filter.predicate) {
                let inlined = replace_columns(term, |column| {
                    columns[schema.maybe_index_of_column(column)?]
                        .constant
                        .clone()
                });
                // Only the constant parts, since a comparison with NULL would vanish whole.
                let computed =
                    inlined
                        .clone()
                        .transform_down(|part| match part.any_column_refs() {
                            true => Ok(datafusion::common::tree_node::Transformed::no(part)),
                            false => Ok(datafusion::common::tree_node::Transformed::new(
                                simplifier.simplify(part)?,
                                true,
                                TreeNodeRecursion::Jump,
                            )),
                        });
                let expr = computed.map_or(inlined, |it| it.data);
                let sides = match &expr {
                    Expr::BinaryExpr(sides) => [&sides.left, &sides.right]
                        .map(|side| Origin::of(without_widening(side), schema, &columns))
                        .into_iter()
                        .collect_vec(),
                    _ => Vec::new(),
                };
                terms.push(Term {
                    origin: Origin::of(term, schema, &columns),
                    expr,
                    sides,
                });
            }
        }
        Ok(TreeNodeRecursion::Continue)
    });
    terms
}

/// A date that is compared with a timestamp is still that date, and likewise an integer.
fn without_widening(side: &Expr) -> &Expr {
    match side {
        Expr::Cast(cast) => &cast.expr,
        Expr::ScalarFunction(call)
            if call.name().starts_with("to_Timestamp") && call.args.len() == 1 =>
        {
            &call.args[0]
        }
        other => other,
    }
}
