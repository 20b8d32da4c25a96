//! The state of an aggregate: for each group its keys, its row count, and totals from which its results follow.
//!
//! | Call | Totals |
//! |---|---|
//! | `count` | Itself |
//! | `sum`, `avg` | The sum, and the count of values. For floats also their magnitude, that of those taken away since, and how many are not whole |
//! | `bool_and`, `bool_or` | The counts of values, and of true ones |
//! | `min`, `max` | Itself. The group is computed again if it loses that value |
//! | `count(distinct)` | Itself. It follows the list of distinct values, which is an aggregate of its own |
//! | Any other | Itself. The group is computed again whenever it changes |
//!
//! Grouping sets keep only their finest groups, and add those up again.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::functions::math::expr_fn::{abs, floor};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::sum::{sum, sum_udaf};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::{
    COUNT_STAR_EXPANSION, conjunction, grouping_set_to_exprlist,
};
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Expr, ExprSchemable, LogicalPlan, cast, ident, lit, when,
};
use itertools::Itertools;

use super::columns::Columns;
use crate::error::Result;
use crate::exec::filter;
use crate::ivm::plans::{all_positions, columns, named, project, renamed};
use crate::sql::FunctionId;

/// How a total follows a delta.
#[derive(Clone, PartialEq)]
pub(super) enum Kind {
    Count,
    /// It is NULL while the total at `count` is 0.
    Sum {
        count: usize,
    },
    /// The sum of the magnitudes of the floats that have been taken away, whose rounding errors have stayed.
    Removed {
        magnitude: usize,
        count: usize,
        fractions: usize,
    },
    Extreme(Arc<AggregateUDF>),
    /// The count of the rows of the next of the [`distinct_values`].
    Distinct,
    Other,
}

pub(super) struct Total {
    pub kind: Kind,
    /// Over the aggregate's input.
    pub call: Option<AggregateFunction>,
}

pub(super) struct Totals {
    pub aggregate: Aggregate,
    pub keys: Vec<Expr>,
    /// The first is the row count.
    pub totals: Vec<Total>,
    /// The result of each of the aggregate's calls, over the totals' columns.
    results: Vec<Expr>,
    /// All its rows, from the aggregate's input.
    pub definition: LogicalPlan,
    pub columns: Columns,
}

pub(super) fn key_name(at: usize) -> String {
    format!("key_{at}")
}

pub(super) fn total_name(at: usize) -> String {
    format!("total_{at}")
}

pub(super) fn total(at: usize) -> Expr {
    ident(total_name(at))
}

pub(super) fn aggregate(
    rows: LogicalPlan,
    keys: Vec<Expr>,
    calls: Vec<Expr>,
) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Aggregate(Aggregate::try_new(
        Arc::new(rows),
        keys,
        calls,
    )?))
}

fn has_sets(aggregate: &Aggregate) -> bool {
    matches!(aggregate.group_expr[..], [Expr::GroupingSet(_)])
}

fn calls(aggregate: &Aggregate) -> Option<Vec<AggregateFunction>> {
    let call = |expr: &Expr| match expr.clone().unalias_nested().data {
        Expr::AggregateFunction(call) => Some(call),
        _ => None,
    };
    aggregate.aggr_expr.iter().map(call).collect()
}

fn is_distinct_count(call: &AggregateFunction) -> bool {
    call.func.name() == "count" && call.params.distinct && call.params.args.len() == 1
}

/// For each `count(distinct x)` of `node`, the distinct rows of its keys and `x`.
pub(super) fn distinct_values(node: &Aggregate) -> Vec<LogicalPlan> {
    let values = |call: AggregateFunction| {
        let value = call.params.args[0].clone();
        let terms = call
            .params
            .filter
            .map(|it| *it)
            .into_iter()
            .chain([value.clone().is_not_null()]);
        let rows = filter(
            (*node.input).clone(),
            conjunction(terms).unwrap_or(lit(true)),
        )?;
        let values = node
            .group_expr
            .iter()
            .map(|key| key.clone().unalias())
            .chain([value]);
        let values = values
            .enumerate()
            .map(|(at, value)| value.alias(key_name(at)));
        let rows = project(rows, values.collect())?;
        aggregate(
            rows.clone(),
            columns(&rows, &all_positions(&rows)),
            Vec::new(),
        )
    };
    let calls = calls(node).filter(|_| !has_sets(node)).unwrap_or_default();
    let calls = calls.into_iter().filter(is_distinct_count).unique();
    calls.map(values).collect::<Result<_>>().unwrap_or_default()
}

/// Lists totals, each once.
struct Builder<'a>(Vec<Total>, &'a DFSchema);

impl Builder<'_> {
    /// `value` before any cast between numbers, which is NULL in the same rows and cheaper to count.
    fn without_casts(&self, value: Expr) -> Expr {
        let inner = match (&value, FunctionId::of(&value)) {
            (Expr::Cast(cast), _) => Some(&*cast.expr),
            (Expr::ScalarFunction(call), FunctionId::Cast(_)) => call.args.first(),
            _ => None,
        };
        match inner.filter(|it| it.get_type(self.1).is_ok_and(|it| it.is_numeric())) {
            Some(inner) => self.without_casts(inner.clone()),
            None => value,
        }
    }

    fn add(&mut self, kind: Kind, call: Option<AggregateFunction>) -> usize {
        let known = self
            .0
            .iter()
            .position(|it| it.kind == kind && it.call == call);
        known.unwrap_or_else(|| {
            self.0.push(Total { kind, call });
            self.0.len() - 1
        })
    }

    fn call(
        &mut self,
        kind: Kind,
        function: Arc<AggregateUDF>,
        value: Expr,
        filter: Option<Expr>,
    ) -> usize {
        let call = AggregateFunction::new_udf(
            function,
            vec![value],
            false,
            filter.map(Box::new),
            Vec::new(),
            None,
        );
        self.add(kind, Some(call))
    }

    fn count(&mut self, value: Expr, filter: Option<Expr>) -> usize {
        let value = self.without_casts(value);
        self.call(Kind::Count, count_udaf(), value, filter)
    }

    /// The result of `call`, whose one argument has the type `of`.
    fn result(&mut self, call: AggregateFunction, of: &DataType) -> Result<Expr> {
        let (params, name) = (&call.params, call.func.name());
        let ([value], false) = (&params.args[..], params.distinct) else {
            let kind = if is_distinct_count(&call) {
                Kind::Distinct
            } else {
                Kind::Other
            };
            return Ok(total(self.add(kind, Some(call))));
        };
        let (value, filter) = (value.clone(), params.filter.as_deref().cloned());
        let is_double = *of == DataType::Float64;
        Ok(match name {
            "count" => total(self.count(value, filter)),
            "sum" | "avg" if is_double || name == "sum" && (of.is_decimal() || of.is_integer()) => {
                let count = self.count(value.clone(), filter.clone());
                let sum = self.call(
                    Kind::Sum { count },
                    sum_udaf(),
                    value.clone(),
                    filter.clone(),
                );
                if is_double {
                    let magnitude = self.call(
                        Kind::Sum { count },
                        sum_udaf(),
                        abs(value.clone()),
                        filter.clone(),
                    );
                    let is_fraction = conjunction(
                        filter
                            .into_iter()
                            .chain([value.clone().not_eq(floor(value))]),
                    );
                    let fractions = self.count(lit(COUNT_STAR_EXPANSION), is_fraction);
                    self.add(
                        Kind::Removed {
                            magnitude,
                            count,
                            fractions,
                        },
                        None,
                    );
                }
                match name {
                    "avg" => total(sum) / cast(total(count), DataType::Float64),
                    _ => total(sum),
                }
            }
            "bool_and" | "bool_or" => {
                let all = total(self.count(value.clone(), filter.clone()));
                let test = conjunction(filter.into_iter().chain([value]));
                let true_ones = total(self.count(lit(COUNT_STAR_EXPANSION), test));
                let result = match name {
                    "bool_and" => true_ones.eq(all.clone()),
                    _ => true_ones.gt(lit(0_i64)),
                };
                when(all.gt(lit(0_i64)), result).end()?
            }
            "min" | "max" if !of.is_floating() && !of.is_nested() => {
                total(self.add(Kind::Extreme(call.func.clone()), Some(call)))
            }
            _ => total(self.add(Kind::Other, Some(call))),
        })
    }
}

impl Totals {
    /// `None` if the aggregate can have no state.
    pub fn of(node: &Aggregate) -> Result<Option<Self>> {
        let Some(calls) = calls(node) else {
            return Ok(None);
        };
        let keys = grouping_set_to_exprlist(&node.group_expr)?
            .into_iter()
            .cloned()
            .collect_vec();
        let (mut builder, mut results) = (Builder(Vec::new(), node.input.schema()), Vec::new());
        builder.count(lit(COUNT_STAR_EXPANSION), None);
        for call in calls {
            let of = call
                .params
                .args
                .first()
                .map(|it| it.get_type(node.input.schema()));
            results.push(builder.result(call, &of.transpose()?.unwrap_or(DataType::Null))?);
        }
        let totals = builder.0;
        let adds_up = |it: &Total| !matches!(it.kind, Kind::Distinct | Kind::Other);
        if has_sets(node)
            && !(totals.iter().all(adds_up) && keys.iter().all(|it| it.try_as_col().is_some()))
        {
            return Ok(None);
        }
        let rows = computed(node, &keys, &totals)?;
        let Some(columns) = Columns::of(&rows) else {
            return Ok(None);
        };
        Ok(Some(Self {
            aggregate: node.clone(),
            keys: keys.into_iter().map(Expr::unalias).collect(),
            totals,
            results,
            definition: columns.to_stored(rows)?,
            columns,
        }))
    }

    pub fn has(&self, kind: &Kind) -> bool {
        self.totals.iter().any(|it| it.kind == *kind)
    }

    pub fn key_columns(&self) -> Vec<Expr> {
        (0..self.keys.len()).map(|at| ident(key_name(at))).collect()
    }

    /// What the query needs of stored `rows`, row for row.
    pub fn outputs(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let rows = self.columns.to_computed(rows)?;
        if has_sets(&self.aggregate) {
            return Ok(rows);
        }
        let results = self.results.iter().enumerate();
        let results = results.map(|(at, result)| result.clone().alias(format!("result_{at}")));
        project(
            rows,
            self.key_columns().into_iter().chain(results).collect(),
        )
    }

    /// The aggregate's rows, from the [`outputs`](Self::outputs) of all groups.
    pub fn finish(&self, outputs: LogicalPlan) -> Result<LogicalPlan> {
        let like = LogicalPlan::Aggregate(self.aggregate.clone());
        if !has_sets(&self.aggregate) {
            return renamed(outputs, &like, &all_positions(&like));
        }
        let mut values = columns(&outputs, &all_positions(&outputs));
        let totals = values.split_off(self.keys.len());
        let keys = named(values, &like, &all_positions(&like));
        let totals = totals
            .into_iter()
            .enumerate()
            .map(|(at, it)| it.alias(format!("fine_{at}")));
        let rows = project(outputs, keys.chain(totals).collect())?;
        let calls = self.totals.iter().enumerate().map(|(at, total)| {
            let fine = ident(format!("fine_{at}"));
            match &total.kind {
                Kind::Extreme(function) => function.call(vec![fine]).alias(total_name(at)),
                _ => sum(fine).alias(total_name(at)),
            }
        });
        let rows = aggregate(rows, self.aggregate.group_expr.clone(), calls.collect())?;
        let width = like.schema().fields().len() - self.results.len();
        let mut values = columns(&rows, &(0..width).collect_vec());
        // A grand total over no rows has no count to add up.
        let counted = |column: &datafusion::common::Column| {
            let at = (0..self.totals.len()).find(|at| total_name(*at) == column.name)?;
            (self.totals[at].kind == Kind::Count).then(|| coalesce(vec![total(at), lit(0_i64)]))
        };
        for (result, field) in self.results.iter().zip(&like.schema().fields()[width..]) {
            let result = crate::sql::lineage::replace_columns(result, counted);
            values.push(result.cast_to(field.data_type(), rows.schema())?);
        }
        project(rows, named(values, &like, &all_positions(&like)).collect())
    }
}

/// The state's rows in the types in which they are computed.
fn computed(node: &Aggregate, keys: &[Expr], totals: &[Total]) -> Result<LogicalPlan> {
    let mut names: HashSet<_> = keys
        .iter()
        .map(|key| key.schema_name().to_string())
        .collect();
    let calls = totals.iter().enumerate().filter_map(|(at, total)| {
        let call = Expr::AggregateFunction(total.call.clone()?);
        // The optimizer's rewrite of `count(distinct x)` takes no aliases.
        let is_new = names.insert(call.schema_name().to_string());
        Some(match is_new {
            true => call,
            false => call.alias(total_name(at)),
        })
    });
    let rows = aggregate((*node.input).clone(), keys.to_vec(), calls.collect())?;
    let mut own = columns(&rows, &all_positions(&rows)).into_iter();
    let mut values = (own.by_ref().take(keys.len()).enumerate())
        .map(|(at, key)| key.alias(key_name(at)))
        .collect_vec();
    for (at, total) in totals.iter().enumerate() {
        let value = total.call.as_ref().and_then(|_| own.next());
        values.push(value.unwrap_or(lit(0.0)).alias(total_name(at)));
    }
    project(rows, values)
}
