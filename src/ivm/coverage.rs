//! Proves, from plans alone, that an incremental filter passes whole partitions.
//!
//! ```text
//! select ts::date as day, … where ts >= '2024-03-09'     the partition day = 2024-03-09
//!
//! range     in the partition, `ts` runs from that midnight to just before the next
//! term      only the incremental plan has `ts >= '2024-03-09'`
//! proof     it holds at both ends of the range, and so for each row
//! ```
//!
//! Whatever is not understood is left unproven, for the caller to settle by reading rows.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Date32Array, RecordBatch, RecordBatchOptions, Scalar,
    UInt32Array,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::kernels::cmp::{gt_eq, lt_eq, not_distinct};
use datafusion::arrow::compute::{and, cast, take};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, DFSchemaRef, JoinType};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Distinct, Expr, ExprSchemable, Join, LogicalPlan, Operator, ident, lit,
};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use itertools::Itertools;

use super::keys::source;
use super::operators::{keeps_columns, rule};
use super::plans::{columns, is_of};
use crate::delta::find_field;
use crate::exec::{Planner, lossless_cast};
use crate::prune::{Bucket, Calendar, Granularity};
use crate::sql::lineage::{Origin, replace_columns};

/// The days from 1970 to 2099.
const DAYS: i32 = 47_482;
/// The most partitions that are looked for among those days.
const MOST_TRIED: usize = 400;

/// For each of `partitions`, which has a column for each of `by`, whether `batch` surely has all the
/// rows that `whole` has there. `is_listed` says that `batch` may have no row in some.
pub(crate) fn whole_partitions(
    planner: &Planner,
    [batch, whole]: [&LogicalPlan; 2],
    by: &[(String, Bucket)],
    partitions: &RecordBatch,
    is_listed: bool,
) -> BooleanBuffer {
    let ranges = |plan: &LogicalPlan| {
        let range = |((name, bucket), values): (&(String, Bucket), &ArrayRef)| {
            let (at, field) = find_field(plan.schema().fields(), name)?;
            let [first, last] = bucket.ends(values).ok()?;
            Some(Range {
                value: columns(plan, &[at]).pop()?,
                ends: [
                    lossless_cast(&first, field.data_type())?,
                    lossless_cast(&last, field.data_type())?,
                ],
            })
        };
        by.iter()
            .zip(partitions.columns())
            .filter_map(range)
            .collect_vec()
    };
    let proof = Proof {
        planner,
        partitions: partitions.num_rows(),
    };
    proof.covers((batch, ranges(batch)), (whole, ranges(whole)), !is_listed)
}

/// The least and the greatest that `value` can be in the rows behind each partition.
#[derive(Clone)]
struct Range {
    value: Expr,
    ends: [ArrayRef; 2],
}

/// A plan, and what is known of those of its rows that are behind the partitions.
type Rows<'a> = (&'a LogicalPlan, Vec<Range>);

/// One term of a `where`, with constant columns filled in.
struct Term<'a> {
    expr: Expr,
    signature: u64,
    schema: DFSchemaRef,
    ranges: Vec<Range>,
    /// Whether a subquery in its filter uses the row's columns, which `expr` then does not show.
    is_correlated: bool,
    /// For a join that picks rows, as `in (select …)` does, its kind, conditions and other side.
    /// `expr` then only names the values that it looks up.
    lookup: Option<(JoinType, Vec<Expr>, &'a LogicalPlan)>,
}

impl<'a> Term<'a> {
    fn of_filter(filter: &LogicalPlan, predicate: &Expr, (input, ranges): &Rows<'_>) -> Vec<Self> {
        let (schema, origins) = (input.schema(), Origin::of_columns(input));
        let (ranges, is_correlated) = (
            with_their_columns(ranges, schema),
            has_correlated_subquery(filter),
        );
        let constant = |column: &Column| {
            origins[schema.maybe_index_of_column(column)?]
                .literal()
                .cloned()
        };
        let term = |term: &Expr| Self {
            expr: replace_columns(term, constant),
            signature: Origin::of(term, schema, &origins).signature,
            schema: schema.clone(),
            ranges: ranges.clone(),
            is_correlated,
            lookup: None,
        };
        split_conjunction(predicate).into_iter().map(term).collect()
    }

    /// What a join asks of the rows of its `left` input.
    fn of_join(plan: &'a LogicalPlan, (left, ranges): &Rows<'_>) -> Self {
        let (conditions, mut expr) = (plan.expressions(), lit(true));
        for condition in &conditions {
            _ = condition.apply(|part| {
                if !is_of(left, part) {
                    return Ok(TreeNodeRecursion::Continue);
                }
                expr = std::mem::take(&mut expr).and(part.clone().is_null());
                Ok(TreeNodeRecursion::Jump)
            });
        }
        Self {
            signature: Origin::of(&expr, left.schema(), &Origin::of_columns(left)).signature,
            expr,
            schema: left.schema().clone(),
            ranges: with_their_columns(ranges, left.schema()),
            is_correlated: false,
            lookup: match plan {
                LogicalPlan::Join(join) => Some((join.join_type, conditions, join.right.as_ref())),
                _ => None,
            },
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        self.signature == other.signature && self.expr == other.expr && self.lookup == other.lookup
    }
}

struct Proof<'a> {
    planner: &'a Planner,
    partitions: usize,
}

impl Proof<'_> {
    fn all(&self, proven: bool) -> BooleanBuffer {
        BooleanBuffer::collect_bool(self.partitions, |_| proven)
    }

    /// `has_rows` says that each partition got a row from `batch`, and so passed its filters once.
    #[recursive::recursive]
    fn covers(&self, batch: Rows<'_>, whole: Rows<'_>, has_rows: bool) -> BooleanBuffer {
        let (mut terms, mut usual) = (Vec::new(), Vec::new());
        let (mut batch, whole) = (
            under_filters(batch, &mut terms),
            under_filters(whole, &mut usual),
        );
        // A join that only the batch has, as with the days that have changed, picks rows too.
        while matches!(batch.0, LogicalPlan::Join(join) if join.join_type == JoinType::Inner)
            && !matches!(whole.0, LogicalPlan::Join(_))
            && let Some(left) = inputs(&batch).into_iter().next()
        {
            terms.push(Term::of_join(batch.0, &left));
            batch = under_filters(left, &mut terms);
        }
        let mut proven = self.all(true);
        for (terms, others, has_rows) in [(&terms, &usual, has_rows), (&usual, &terms, false)] {
            for term in terms
                .iter()
                .filter(|term| !others.iter().any(|it| it.is_same(term)))
            {
                proven = &proven & &self.passes_all(term, has_rows);
            }
        }
        if batch.0 == whole.0 {
            return proven;
        }
        let is_alike = match (batch.0, whole.0) {
            (LogicalPlan::Join(a), LogicalPlan::Join(b)) => {
                a.join_type == b.join_type && join_terms(batch.0) == join_terms(whole.0)
            }
            (LogicalPlan::Union(a), LogicalPlan::Union(b)) => a.inputs.len() == b.inputs.len(),
            (LogicalPlan::Aggregate(a), LogicalPlan::Aggregate(b)) => {
                a.group_expr == b.group_expr && a.aggr_expr == b.aggr_expr
            }
            _ => false,
        };
        if !is_alike {
            return self.all(false);
        }
        for (at, (own, other)) in inputs(&batch).into_iter().zip(inputs(&whole)).enumerate() {
            let is_needed = match batch.0 {
                LogicalPlan::Join(join) => match (join.join_type, at) {
                    // Rows that are only looked up decide no row's partition, nor whether it is there.
                    (JoinType::Left, 1) | (JoinType::Right, 0) if own.1.is_empty() => continue,
                    (JoinType::Inner, _) | (JoinType::Left, 0) | (JoinType::Right, 1) => true,
                    _ => false,
                },
                LogicalPlan::Union(_) => false,
                _ => true,
            };
            proven = &proven & &self.covers(own, other, has_rows && is_needed);
        }
        proven
    }

    /// Where `term` passes all of a partition's rows.
    fn passes_all(&self, term: &Term<'_>, has_rows: bool) -> BooleanBuffer {
        if term.lookup.is_some() {
            let is_steady = self.holds_as_one(&term.expr, &term.ranges, true);
            return is_steady
                .filter(|_| has_rows)
                .unwrap_or_else(|| self.all(false));
        }
        let holds = self.holds(&term.expr, &term.ranges, has_rows && !term.is_correlated);
        let is_open = holds.count_set_bits() < self.partitions;
        match is_open.then(|| self.holds_by_days(term)).flatten() {
            Some(by_days) => &holds | &by_days,
            None => holds,
        }
    }

    /// Where `term` is true of all rows in `ranges`. `has_passed` says that it was true of one.
    fn holds(&self, term: &Expr, ranges: &[Range], has_passed: bool) -> BooleanBuffer {
        let proven =
            (self.holds_as_one(term, ranges, has_passed)).unwrap_or_else(|| self.all(false));
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = term else {
            return proven;
        };
        let part = |part: &Expr| self.holds(part, ranges, false);
        match op {
            Operator::And => &proven | &(&part(left) & &part(right)),
            Operator::Or => &proven | &(&part(left) | &part(right)),
            _ => proven,
        }
    }

    fn holds_as_one(
        &self,
        term: &Expr,
        ranges: &[Range],
        has_passed: bool,
    ) -> Option<BooleanBuffer> {
        let (term, ends) = self.at_ends(term, ranges)?;
        let schema = ends[0].schema();
        // These never fall as their column rises, so one that is the same at both ends is the same throughout.
        let rises = |part: &Expr| source(part, &schema).is_some();
        let (mut is_steady, mut parts) = (self.all(true), Vec::new());
        let found = term.apply(|part| {
            Ok(if rises(part) || part.try_as_col().is_some() {
                parts.push(part);
                TreeNodeRecursion::Jump
            } else {
                TreeNodeRecursion::Continue
            })
        });
        found.ok()?;
        for part in parts {
            let (first, last) = (self.value(part, &ends[0])?, self.value(part, &ends[1])?);
            is_steady = &is_steady & not_distinct(&first, &last).ok()?.values();
        }
        let passes = |end: &RecordBatch| {
            let values = self.value(&term, end);
            let values = values.as_ref().and_then(|it| it.as_boolean_opt());
            values.map_or_else(|| self.all(false), true_rows)
        };
        let is_bound = |value: &Expr, bound: &Expr| rises(value) && !bound.any_column_refs();
        let is_interval = match &term {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                use Operator::*;
                matches!(op, Lt | LtEq | Gt | GtEq)
                    && (is_bound(left, right) || is_bound(right, left))
            }
            Expr::Between(it) => {
                !it.negated && is_bound(&it.expr, &it.low) && is_bound(&it.expr, &it.high)
            }
            Expr::IsNotNull(value) => rises(value),
            _ => false,
        };
        let first = passes(&ends[0]);
        let proven = if has_passed {
            is_steady
        } else {
            &is_steady & &first
        };
        Some(match is_interval {
            true => &proven | &(&first & &passes(&ends[1])),
            false => proven,
        })
    }

    /// Where a term on a date or time holds, if partitions are computed from that in some other way, such
    /// as `strftime(ts, '%Y-%m')` or `year(ts), month(ts)`. Trying each day shows which belong to a partition.
    fn holds_by_days(&self, term: &Term<'_>) -> Option<BooleanBuffer> {
        let column = term.expr.column_refs().into_iter().exactly_one().ok()?;
        let (value, day) = (
            Expr::Column(column.clone()),
            Bucket::Time(Calendar::utc(Granularity::Day)),
        );
        let data_type = value.get_type(term.schema.as_ref()).ok()?;
        let is_of_it = |it: &&Range| it.value.column_refs().into_iter().eq([column]);
        let parts = term.ranges.iter().filter(is_of_it).collect_vec();
        let is_known = parts.iter().any(|it| it.value == value);
        if parts.is_empty() || is_known || !day.accepts(&data_type) || self.partitions > MOST_TRIED
        {
            return None;
        }
        let days: ArrayRef = Arc::new((0..DAYS).map(Some).chain([None]).collect::<Date32Array>());
        let ends = day.ends(&cast(&days, &data_type).ok()?).ok()?;
        let calendar = [Range { value, ends }];
        let each_day = Proof {
            planner: self.planner,
            partitions: days.len(),
        };
        let by_day = |part: &Range| {
            let (value, ends) = each_day.at_ends(&part.value, &calendar)?;
            let (first, last) = (self.value(&value, &ends[0])?, self.value(&value, &ends[1])?);
            (first.to_data() == last.to_data()).then(|| (first, part.ends.clone()))
        };
        let parts = parts.into_iter().filter_map(by_day).collect_vec();
        let span = |partition: usize| {
            let mut inside = each_day.all(true);
            for (values, ends) in &parts {
                let end = |at: usize| Scalar::new(ends[at].slice(partition, 1));
                let within =
                    and(&gt_eq(values, &end(0)).ok()?, &lt_eq(values, &end(1)).ok()?).ok()?;
                inside = &inside & &true_rows(&within);
            }
            let (first, last) = inside.set_indices().minmax().into_option()?;
            // One that reaches an end of the calendar, or takes in NULL, may hold anything.
            (first > 0 && last + 1 < DAYS as usize).then_some([first as u32, last as u32])
        };
        let spans = (0..self.partitions).map(span).collect_vec();
        let end = |at: usize| {
            let days: UInt32Array = spans.iter().map(|span| span.map(|it| it[at])).collect();
            take(&calendar[0].ends[at], &days, None).ok()
        };
        let range = Range {
            value: calendar[0].value.clone(),
            ends: [end(0)?, end(1)?],
        };
        let has_span: BooleanBuffer = spans.iter().map(Option::is_some).collect();
        Some(&has_span & &self.holds(&term.expr, &[range], false))
    }

    /// `term` over the first and over the last values of `ranges`, if it depends on nothing else.
    fn at_ends(&self, term: &Expr, ranges: &[Range]) -> Option<(Expr, [RecordBatch; 2])> {
        let name = |at: usize| format!("__accrete_range_{at}");
        let term = term.clone().transform_down(|part| {
            Ok(match ranges.iter().position(|range| range.value == part) {
                Some(at) => Transformed::new(ident(name(at)), true, TreeNodeRecursion::Jump),
                None => Transformed::no(part),
            })
        });
        let term = term.ok()?.data;
        let fields = ranges.iter().enumerate();
        let fields =
            fields.map(|(at, it)| Field::new(name(at), it.ends[0].data_type().clone(), true));
        let schema = Arc::new(Schema::new(fields.collect_vec()));
        let is_known = (term.column_refs().iter()).all(|it| schema.index_of(&it.name).is_ok());
        if !is_known || term.is_volatile() {
            return None;
        }
        let end = |end: usize| {
            let values = ranges.iter().map(|it| it.ends[end].clone()).collect();
            let options = RecordBatchOptions::new().with_row_count(Some(self.partitions));
            RecordBatch::try_new_with_options(schema.clone(), values, &options).ok()
        };
        Some((term, [end(0)?, end(1)?]))
    }

    /// `None` if it fails, as it does for a subquery.
    fn value(&self, expr: &Expr, rows: &RecordBatch) -> Option<ArrayRef> {
        let schema = Arc::new(DFSchema::try_from(rows.schema()).ok()?);
        let context = SimplifyContext::builder()
            .with_schema(schema.clone())
            .with_query_execution_start_time(Some(self.planner.now()));
        let expr = ExprSimplifier::new(context.build())
            .simplify(expr.clone())
            .ok()?;
        let expr = self
            .planner
            .state
            .create_physical_expr(expr, &schema)
            .ok()?;
        expr.evaluate(rows).ok()?.into_array(rows.num_rows()).ok()
    }
}

/// The first scan, join, union, aggregate or the like under `rows`. The terms of the filters on the way go to `terms`.
///
/// A window function is passed by: fewer rows under it may change its values, but take away no row.
fn under_filters<'a>(mut rows: Rows<'a>, terms: &mut Vec<Term<'a>>) -> Rows<'a> {
    use LogicalPlan::{Distinct, Filter, Join, Projection, Unnest, Window};
    loop {
        let plan = rows.0;
        let passes = match plan {
            Join(join) => matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti),
            Projection(_) | Window(_) | Unnest(_) | Distinct(_) => true,
            _ => keeps_columns(plan),
        };
        let Some(below) = inputs(&rows).into_iter().next().filter(|_| passes) else {
            return rows;
        };
        match plan {
            Join(_) => terms.push(Term::of_join(plan, &below)),
            Filter(filter) => terms.extend(Term::of_filter(plan, &filter.predicate, &below)),
            _ => {}
        }
        rows = below;
    }
}

/// The inputs of a plan, each with the ranges that carry over to it.
fn inputs<'a>((plan, ranges): &Rows<'a>) -> Vec<Rows<'a>> {
    let plan: &'a LogicalPlan = plan;
    let of_input = |(position, input): (usize, &'a LogicalPlan)| {
        let value = |at: usize| match plan {
            LogicalPlan::Distinct(Distinct::On(node)) => node.select_expr.get(at).cloned(),
            LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) | LogicalPlan::Unnest(_) => {
                rule(plan).input_expr(input, at)
            }
            LogicalPlan::Join(join) => on_side(join, columns(plan, &[at]).pop()?, position),
            _ => (at < input.schema().fields().len()).then(|| columns(input, &[at]).pop())?,
        };
        let of = |column: &_| {
            Some(
                value(plan.schema().maybe_index_of_column(column)?)?
                    .unalias_nested()
                    .data,
            )
        };
        let kept = (ranges.iter()).filter(|it| {
            it.value
                .column_refs()
                .into_iter()
                .all(|it| of(it).is_some())
        });
        let lowered = kept.map(|range| Range {
            value: replace_columns(&range.value, of),
            ends: range.ends.clone(),
        });
        (input, lowered.collect())
    };
    plan.inputs()
        .into_iter()
        .enumerate()
        .map(of_input)
        .collect()
}

/// A join's `column` in terms of its input at `position`: itself, or what the join holds equal to it.
fn on_side(join: &Join, column: Expr, position: usize) -> Option<Expr> {
    let side = if position == 0 {
        &join.left
    } else {
        &join.right
    };
    let written = (join.filter.iter().flat_map(split_conjunction)).filter_map(|term| match term {
        Expr::BinaryExpr(it) if it.op == Operator::Eq => Some((&*it.left, &*it.right)),
        _ => None,
    });
    let pairs = join.on.iter().map(|(a, b)| (a, b)).chain(written);
    let equal = (pairs.flat_map(|(a, b)| [(a, b), (b, a)]))
        .filter_map(|(a, b)| (*a == column).then_some(b));
    std::iter::once(&column)
        .chain(equal)
        .find(|it| is_of(side, it))
        .cloned()
}

/// A join's conditions, each with how its columns are computed.
fn join_terms(join: &LogicalPlan) -> Vec<(Expr, Vec<u64>)> {
    let sides = join.inputs();
    let origins = sides
        .iter()
        .map(|side| Origin::of_columns(side))
        .collect_vec();
    let with_signatures = |term: Expr| {
        let of = |(side, origins): (&&LogicalPlan, &Vec<Origin>)| {
            Origin::of(&term, side.schema(), origins).signature
        };
        let signatures = sides.iter().zip(&origins).map(of).collect_vec();
        (term, signatures)
    };
    join.expressions()
        .into_iter()
        .map(with_signatures)
        .collect()
}

/// `ranges`, and for a value such as `ts::date` the range of its column too.
fn with_their_columns(ranges: &[Range], schema: &DFSchema) -> Vec<Range> {
    let of_column = |range: &Range| {
        let column = range.value.column_refs().into_iter().exactly_one().ok()?;
        let value = Expr::Column(column.clone());
        let data_type = value.get_type(schema).ok()?;
        let field = Field::new(&column.name, data_type.clone(), true);
        let (_, bucket) = source(&range.value, &Schema::new(vec![field]))?;
        let ends = |at: usize| {
            bucket
                .ends(&lossless_cast(&range.ends[at], &data_type)?)
                .ok()
        };
        let ([first, _], [_, last]) = (ends(0)?, ends(1)?);
        Some(Range {
            value,
            ends: [first, last],
        })
    };
    (ranges.iter().cloned())
        .chain(ranges.iter().filter_map(of_column))
        .collect()
}

fn true_rows(values: &BooleanArray) -> BooleanBuffer {
    match values.nulls() {
        Some(nulls) => values.values() & nulls.inner(),
        None => values.values().clone(),
    }
}

fn has_correlated_subquery(filter: &LogicalPlan) -> bool {
    let mut found = false;
    _ = filter.apply_subqueries(|subquery| {
        subquery.apply_with_subqueries(|node| {
            found |= node.contains_outer_reference();
            Ok(TreeNodeRecursion::Continue)
        })
    });
    found
}
