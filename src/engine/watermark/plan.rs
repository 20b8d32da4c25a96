//! Finds the high-water marks in an incremental run's plan, and the scans that they filter.
//!
//! A mark is a lower bound that comes from the model's own table, as in `ts > (select max(ts) from this)`.

use std::collections::{BTreeSet, HashSet};

use chrono::{DateTime, Utc};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, ScalarValue, TableReference};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, TableScan, lit};
use itertools::Itertools;

use crate::catalog::TableName;
use crate::exec::scans;
use crate::sql::FunctionId;
use crate::sql::lineage::{Origin, replace_columns};
use crate::sql::terms::{LowerBound, Term, computed};

/// A condition that grows past this many parts on its way down to a scan is not followed further.
const MOST_PARTS: usize = 200;

/// A scan, and the conditions above it in terms of its columns.
pub(super) struct Filtered {
    pub scan: TableScan,
    pub marks: Vec<LowerBound>,
    pub others: Vec<Expr>,
}

/// Tells a mark from any other lower bound.
pub(super) struct Finder {
    now: DateTime<Utc>,
    /// The columns behind each thing that the query compares with a value from its table.
    subjects: HashSet<BTreeSet<(TableReference, String)>>,
    /// The signatures of the other terms that it has before such values are folded in.
    fixed: HashSet<u64>,
    /// The greatest value of each of the table's columns, which its template may have looked up.
    looked_up: Vec<(String, ScalarValue)>,
}

impl Finder {
    /// `query` is that of the model of `table`, with no values folded in.
    pub fn new(
        table: &TableName,
        query: &LogicalPlan,
        looked_up: Vec<(String, ScalarValue)>,
        now: DateTime<Utc>,
    ) -> Self {
        let own = scans(query).into_iter().find(|it| table.is_scanned_by(it));
        let (mut subjects, mut fixed) = (HashSet::new(), HashSet::new());
        _ = query.apply_with_subqueries(|node| {
            let predicate = match node {
                LogicalPlan::Filter(filter) => Some(&filter.predicate),
                LogicalPlan::Join(join) => join.filter.as_ref(),
                _ => None,
            };
            let Some((predicate, own)) = predicate.zip(own.as_ref()) else {
                return Ok(TreeNodeRecursion::Continue);
            };
            let columns = Origin::of_columns(node);
            let origin = |value: &Expr| Origin::of(value, node.schema(), &columns);
            let is_stored = |value: &Expr| {
                let has_subquery = value.exists(|part| {
                    Ok(matches!(part, Expr::ScalarSubquery(inner)
                        if scans(&inner.subquery).iter().any(|it| table.is_scanned_by(it))))
                });
                has_subquery.unwrap_or_default()
                    || (origin(value).sources.iter()).any(|(scan, _)| *scan == own.table_name)
            };
            for term in split_conjunction(predicate) {
                let Expr::BinaryExpr(BinaryExpr { left, right, .. }) = term else {
                    continue;
                };
                match [(left, right), (right, left)]
                    .into_iter()
                    .find(|it| is_stored(it.1))
                {
                    Some((subject, _)) => subjects.insert(origin(subject).sources),
                    None => fixed.insert(origin(term).signature),
                };
            }
            Ok(TreeNodeRecursion::Continue)
        });
        Self {
            now,
            subjects,
            fixed,
            looked_up,
        }
    }

    /// The marks of `rows`, which is the query with its values folded in, and each of its scans.
    pub fn find(&self, rows: &LogicalPlan) -> (Vec<LowerBound>, Vec<Filtered>) {
        let mut found = Default::default();
        if !self.subjects.is_empty() || !self.looked_up.is_empty() {
            self.descend(rows, Vec::new(), Vec::new(), &mut found);
        }
        found
    }

    fn mark(&self, term: &Term) -> Option<LowerBound> {
        let mark = term.lower_bound()?;
        let (origin, bound) = (&mark.origin, &mark.value);
        let is_folded =
            self.subjects.contains(&origin.sources) && !self.fixed.contains(&term.origin.signature);
        let is_looked_up = |value: &ScalarValue| {
            self.looked_up.iter().any(|(name, greatest)| {
                let is_same = |(_, own): &(_, String)| own.eq_ignore_ascii_case(name);
                (greatest.data_type().is_temporal() && bound.data_type().is_temporal()
                    || origin.sources.iter().any(is_same))
                    && (value.cast_to(&greatest.data_type())).is_ok_and(|it| it == *greatest)
            })
        };
        let is_pasted = (term.written).exists(|it| Ok(it.as_literal().is_some_and(is_looked_up)));
        (is_folded || is_pasted.unwrap_or_default()).then_some(mark)
    }

    #[recursive::recursive]
    fn descend(
        &self,
        plan: &LogicalPlan,
        mut marks: Vec<LowerBound>,
        mut others: Vec<Expr>,
        found: &mut (Vec<LowerBound>, Vec<Filtered>),
    ) {
        _ = plan.apply_subqueries(|inner| {
            self.descend(inner, Vec::new(), Vec::new(), found);
            Ok(TreeNodeRecursion::Continue)
        });
        match plan {
            LogicalPlan::TableScan(scan) => {
                let scan = scan.clone();
                return found.1.push(Filtered {
                    scan,
                    marks,
                    others,
                });
            }
            LogicalPlan::Filter(filter) => {
                for term in Term::all_of(filter, self.now) {
                    match self.mark(&term) {
                        Some(mark) => {
                            found.0.push(mark.clone());
                            marks.push(mark);
                        }
                        None => others.push(term.expr),
                    }
                }
            }
            _ => {}
        }
        for input in plan.inputs() {
            let lowered = marks.iter().filter_map(|mark| {
                Some(LowerBound {
                    subject: beneath(plan, input, &mark.subject)?,
                    ..mark.clone()
                })
            });
            let rest = others.iter().filter_map(|it| beneath(plan, input, it));
            self.descend(input, lowered.collect(), rest.collect(), found);
        }
    }
}

/// `value`, which is over the columns of `plan`, over those of its `input`, if they are enough.
fn beneath(plan: &LogicalPlan, input: &LogicalPlan, value: &Expr) -> Option<Expr> {
    let lowered = |column: &Column| {
        let at = || plan.schema().maybe_index_of_column(column);
        match plan {
            LogicalPlan::Projection(node) => Some(node.expr[at()?].clone().unalias_nested().data),
            LogicalPlan::Aggregate(node) => node.group_expr.get(at()?).cloned(),
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => {
                Some(input.schema().qualified_field(at()?).into())
            }
            _ => (input.schema().has_column(column)).then(|| Expr::Column(column.clone())),
        }
    };
    let is_enough = (value.column_refs().into_iter()).all(|it| lowered(it).is_some());
    let (value, mut parts) = (is_enough.then(|| replace_columns(value, lowered))?, 0);
    _ = value.apply(|_| {
        parts += 1;
        Ok(TreeNodeRecursion::Continue)
    });
    (parts <= MOST_PARTS).then_some(value)
}

impl LowerBound {
    /// The columns that it compares.
    pub fn columns(&self) -> Vec<&str> {
        let columns = self.subject.column_refs().into_iter();
        columns.map(|it| it.name.as_str()).sorted().collect()
    }

    /// Whether it keeps out every row whose subject is at most `highest`.
    pub fn stops(&self, highest: &ScalarValue) -> bool {
        *highest < self.value || !self.is_inclusive && *highest == self.value
    }

    /// The most that its subject can be in rows whose columns are at most `greatest`, if that can be told.
    pub fn highest(
        &self,
        greatest: &dyn Fn(&str) -> Option<ScalarValue>,
        now: DateTime<Utc>,
    ) -> Option<ScalarValue> {
        highest(&self.subject, greatest, now).filter(|it| !it.is_null())
    }
}

fn highest(
    value: &Expr,
    greatest: &dyn Fn(&str) -> Option<ScalarValue>,
    now: DateTime<Utc>,
) -> Option<ScalarValue> {
    let of_any = |values: Vec<&Expr>| {
        let values = values.into_iter().map(|it| highest(it, greatest, now));
        let values: Vec<_> = values.collect::<Option<_>>()?;
        (values.into_iter()).reduce(|a, b| if a.is_null() || b > a { b } else { a })
    };
    match value {
        Expr::Column(column) => return greatest(&column.name),
        Expr::Case(case) => {
            let results = case.when_then_expr.iter().map(|(_, then)| &**then);
            return of_any(results.chain(case.else_expr.as_deref()).collect());
        }
        Expr::ScalarFunction(call)
            if matches!(
                FunctionId::of(value),
                FunctionId::Coalesce | FunctionId::Greatest
            ) =>
        {
            return of_any(call.args.iter().collect());
        }
        _ if FunctionId::of(value).keeps_order() => {}
        Expr::BinaryExpr(BinaryExpr {
            op: Operator::Plus | Operator::Minus,
            right,
            ..
        }) if !right.any_column_refs() => {}
        Expr::Cast(_) | Expr::TryCast(_) => {}
        constant if !constant.any_column_refs() => {}
        _ => return None,
    }
    let mut from = Vec::new();
    let known = value.clone().map_children(|part| {
        let known = part
            .any_column_refs()
            .then(|| highest(&part, greatest, now));
        let Some(known) = known.flatten() else {
            return Ok(Transformed::no(part));
        };
        from.push(known.data_type());
        Ok(Transformed::yes(lit(known)))
    });
    let result = computed(known.ok()?.data, now).ok()?.as_literal()?.clone();
    let to = result.data_type();
    // Text sorts as the times that it spells do, but not as the numbers.
    let keeps_order = from
        .iter()
        .all(|from| from.is_string() == to.is_string() || from.is_temporal() || to.is_temporal());
    keeps_order.then_some(result)
}
