//! Cardinality estimates: how many rows a logical plan gives, and what its columns hold.
//!
//! `tables` and `sample` have the statistics of the scans, `selectivity` the effect of filters, and `keys` that of joins.

mod keys;
mod plan;
mod sample;
mod selectivity;
mod tables;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{Column, DFSchema, JoinType};
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Aggregate, Expr, FetchType, Join, LogicalPlan};
use itertools::Itertools;

pub(super) use keys::{KeyColumn, composite_divisor, divisors, fan_out};
pub(crate) use plan::Estimates;
pub(super) use selectivity::{join_selectivity, magnitude_of};
pub(super) use tables::TableEstimates;

use crate::sql::{FunctionId, Unit};

/// The rows of a table of which nothing is known.
const UNKNOWN_ROWS: f64 = 1e6;
/// The items of a list.
const UNNESTED_ROWS: f64 = 4.0;
/// Products of estimates stay finite below this.
pub(super) const MOST_ROWS: f64 = 1e100;

#[derive(Debug, Clone)]
pub(super) struct Estimate {
    /// At least 1, so that an estimate that is too low does not hide the cost of all above it.
    pub rows: f64,
    pub columns: Vec<ColumnEstimate>,
    /// The rows that aggregates in the plan consume, which a filter on its scans would cut.
    pub grouped_rows: f64,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct ColumnEstimate {
    /// How many values its rows draw from. Only a filter on the column itself narrows that.
    pub domain: f64,
    pub evidence: Evidence,
    /// Its least and greatest value, as numbers.
    pub range: Option<(f64, f64)>,
    /// What the absolute value of a number or date is sure not to exceed. All else here is a guess.
    pub magnitude: f64,
    /// Whether its values lie 1 apart, as integers and dates do.
    pub is_discrete: bool,
    pub null_share: f64,
    /// The bytes of one value.
    pub width: f64,
    /// The rows of the table that it comes from. Columns that agree in this are taken to be of one table.
    pub table_rows: f64,
    /// How many of those rows are left.
    pub rows_left: f64,
    pub is_unique: bool,
    /// Whether it is a copy of a scanned column, so that a join's keys can filter the scan.
    pub is_scanned: bool,
}

/// What a column's domain rests on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    /// Nothing is known of its values.
    None,
    /// It has many values, and at most this many.
    UpperBound,
    /// Dictionaries, or a range that its values must fill.
    Counted,
}

impl ColumnEstimate {
    fn unknown(data_type: &DataType, rows: f64) -> Self {
        let is_flag = *data_type == DataType::Boolean;
        Self {
            domain: if is_flag { 2.0 } else { rows },
            evidence: if is_flag {
                Evidence::Counted
            } else {
                Evidence::None
            },
            range: None,
            magnitude: f64::INFINITY,
            is_discrete: data_type.is_integer() || *data_type == DataType::Date32,
            null_share: 0.05,
            width: data_type.primitive_width().unwrap_or(24) as f64,
            table_rows: rows,
            rows_left: rows,
            is_unique: false,
            is_scanned: false,
        }
    }

    /// How many different values the rows have.
    pub fn distinct(&self) -> f64 {
        self.domain.min(self.rows_left).max(1.0)
    }

    /// How many values its range has room for.
    fn span(&self) -> Option<f64> {
        let (low, high) = self.range.filter(|_| self.is_discrete)?;
        Some((high - low + 1.0).max(1.0))
    }

    /// Whether most of its range lies outside that of `other`.
    pub fn outspans(&self, other: &Self) -> bool {
        (self.span().zip(other.span())).is_some_and(|(own, other)| own > 4.0 * other)
    }

    fn with_domain(self, domain: f64) -> Self {
        Self {
            domain: domain.max(1.0),
            evidence: Evidence::Counted,
            ..self
        }
    }
}

/// The estimate for the column that an expression names.
pub(super) type Lookup<'a> = dyn Fn(&Column) -> Option<ColumnEstimate> + 'a;

/// What is known of the values of `expr`, over `rows` rows.
pub(super) fn value_of(expr: &Expr, rows: f64, lookup: &Lookup<'_>) -> ColumnEstimate {
    let unknown = ColumnEstimate::unknown(&DataType::Int64, rows);
    match expr {
        Expr::Column(column) => lookup(column).unwrap_or(unknown),
        Expr::Alias(alias) => value_of(&alias.expr, rows, lookup),
        Expr::Cast(cast) if cast.field.data_type().is_integer() => {
            value_of(&cast.expr, rows, lookup)
        }
        _ if expr.is_volatile_node() => unknown,
        _ => {
            // A function has no more results than arguments.
            let read = expr
                .column_refs()
                .into_iter()
                .filter_map(lookup)
                .collect_vec();
            let domain: f64 = read.iter().map(|it| it.domain).product();
            let widest = read.iter().max_by(|a, b| a.domain.total_cmp(&b.domain));
            let value = ColumnEstimate {
                range: None,
                magnitude: f64::INFINITY,
                is_unique: false,
                is_scanned: false,
                ..*widest.unwrap_or(&unknown)
            };
            match FunctionId::of(expr) {
                _ if read.is_empty() => value.with_domain(1.0),
                FunctionId::Extract(Unit::Year) => value.with_domain(domain.min(10.0)),
                FunctionId::Extract(_) => value.with_domain(domain.min(30.0)),
                FunctionId::Truncate(_) | FunctionId::Cast(DataType::Date32) => {
                    value.with_domain(domain.min(1000.0))
                }
                _ => ColumnEstimate {
                    domain: domain.min(value.table_rows.max(rows)),
                    ..value
                },
            }
        }
    }
}

/// How many combinations of `keys` there are in `rows` rows.
pub(super) fn groups(keys: &[ColumnEstimate], rows: f64) -> f64 {
    let by_table = keys.iter().into_group_map_by(|it| it.table_rows.to_bits());
    let of_table = |keys: &Vec<&ColumnEstimate>| {
        let combinations: f64 = keys.iter().map(|it| it.distinct()).product();
        combinations.min(keys.iter().map(|it| it.rows_left).fold(1.0, f64::max))
    };
    let tables = by_table.values().map(of_table).sorted_by(f64::total_cmp);
    tables.product::<f64>().min(rows)
}

/// The partition keys of `call`, if it numbers the rows of each partition.
fn ranked_within(call: &Expr) -> Option<&[Expr]> {
    match (call, FunctionId::of(call)) {
        (Expr::Alias(alias), _) => ranked_within(&alias.expr),
        (Expr::WindowFunction(call), FunctionId::RowNumber | FunctionId::Rank) => {
            Some(&call.params.partition_by)
        }
        _ => None,
    }
}

impl Estimate {
    fn unknown(schema: &DFSchema, rows: f64) -> Self {
        let rows = rows.clamp(1.0, MOST_ROWS);
        let column = |field: &FieldRef| ColumnEstimate::unknown(field.data_type(), rows);
        Self {
            rows,
            columns: schema.fields().iter().map(column).collect(),
            grouped_rows: 0.0,
        }
    }

    pub fn bytes(&self) -> f64 {
        self.rows * (8.0 + self.columns.iter().map(|it| it.width).sum::<f64>())
    }

    /// What is known of `expr`, if the estimate is of rows with the columns of `schema`.
    pub fn value(&self, expr: &Expr, schema: &DFSchema) -> ColumnEstimate {
        value_of(expr, self.rows, &|column| self.column(column, schema))
    }

    fn column(&self, column: &Column, schema: &DFSchema) -> Option<ColumnEstimate> {
        let position = schema.maybe_index_of_column(column)?;
        self.columns.get(position).copied()
    }

    pub fn with_rows(mut self, rows: f64) -> Self {
        self.rows = rows.clamp(1.0, MOST_ROWS);
        for column in &mut self.columns {
            column.rows_left = column.rows_left.min(self.rows);
        }
        self
    }

    /// The estimate for `node`, given those for its inputs.
    pub fn of(node: &LogicalPlan, inputs: &[Self], tables: &TableEstimates) -> Self {
        let schema = node.schema();
        match (node, inputs) {
            (LogicalPlan::TableScan(scan), _) => tables.of(scan),
            (LogicalPlan::Values(values), _) => Self::unknown(schema, values.values.len() as f64),
            (LogicalPlan::EmptyRelation(_), _) => Self::unknown(schema, 1.0),
            (LogicalPlan::Join(join), [left, right]) => Self::joined(join, left, right),
            (LogicalPlan::Union(_), _) => Self::union(inputs, schema),
            (_, [input]) => input.clone().through(node),
            _ => Self::unknown(schema, UNKNOWN_ROWS),
        }
    }

    /// The estimate for `node`, if this is the one for its only input.
    fn through(mut self, node: &LogicalPlan) -> Self {
        let (schema, rows) = (node.schema(), self.rows);
        match node {
            LogicalPlan::Filter(filter) => self.filtered(&filter.predicate, schema),
            LogicalPlan::Projection(projection) => {
                let values = (projection.expr.iter().zip(schema.fields())).map(|(expr, field)| {
                    let mut value = self.value(expr, projection.input.schema());
                    if let Some(width) = field.data_type().primitive_width() {
                        value.width = width as f64;
                    }
                    value
                });
                self.columns = values.collect();
                self
            }
            LogicalPlan::Aggregate(aggregate) => self.grouped(aggregate),
            LogicalPlan::Sort(sort) => self.limited(sort.fetch),
            LogicalPlan::Limit(limit) => match limit.get_fetch_type() {
                Ok(FetchType::Literal(fetch)) => self.limited(fetch),
                _ => self,
            },
            LogicalPlan::Window(window) => {
                let added = Self::unknown(schema, rows).columns;
                let added = added.into_iter().skip(self.columns.len());
                for (mut column, call) in added.zip(&window.window_expr) {
                    if let Some(keys) = ranked_within(call) {
                        let keys = keys.iter().map(|key| self.value(key, schema));
                        let each = rows / groups(&keys.collect_vec(), rows);
                        column = column.with_domain(each);
                        column.range = Some((1.0, column.domain));
                    }
                    self.columns.push(column);
                }
                self
            }
            LogicalPlan::Unnest(_) => Self::unknown(schema, rows * UNNESTED_ROWS),
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Subquery(_) => self,
            _ => Self::unknown(schema, rows),
        }
    }

    fn limited(mut self, fetch: Option<usize>) -> Self {
        let Some(fetch) = fetch else { return self };
        (self.columns.iter_mut()).for_each(|column| column.is_scanned = false);
        let rows = self.rows.min(fetch as f64);
        self.with_rows(rows)
    }

    pub fn grouped(self, aggregate: &Aggregate) -> Self {
        let keys = grouping_set_to_exprlist(&aggregate.group_expr).unwrap_or_default();
        let value = |key: &&Expr| self.value(key, aggregate.input.schema());
        let mut keys = keys.iter().map(value).collect_vec();
        let mut rows = groups(&keys, self.rows);
        match (&aggregate.group_expr[..], &mut keys[..]) {
            ([Expr::GroupingSet(_)], keys) => {
                keys.iter_mut().for_each(|key| key.is_scanned = false);
                rows *= 2.0;
            }
            (_, [key]) => key.is_unique = true,
            _ => {}
        }
        // Rows are grouped because their keys repeat.
        if rows > self.rows / 2.0 && keys.iter().all(|it| it.evidence != Evidence::Counted) {
            rows = self.rows / 2.0;
        }
        let mut groups = Self::unknown(&aggregate.schema, rows);
        (groups.columns.iter_mut().zip(keys)).for_each(|(column, key)| *column = key);
        groups.grouped_rows = self.grouped_rows + self.rows;
        groups.with_rows(rows)
    }

    fn union(inputs: &[Self], schema: &DFSchema) -> Self {
        let all = inputs.iter().cloned().reduce(|mut all, other| {
            for (a, b) in all.columns.iter_mut().zip(other.columns) {
                let is_constant = |it: &ColumnEstimate| it.domain <= 1.0;
                *a = ColumnEstimate {
                    domain: a.domain.max(b.domain) + f64::from(is_constant(a) || is_constant(&b)),
                    evidence: a.evidence.min(b.evidence),
                    range: (a.range.zip(b.range)).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1))),
                    magnitude: a.magnitude.max(b.magnitude),
                    table_rows: a.table_rows + b.table_rows,
                    rows_left: a.rows_left + b.rows_left,
                    is_unique: false,
                    ..*a
                };
            }
            all.rows += other.rows;
            all.grouped_rows += other.grouped_rows;
            all
        });
        all.unwrap_or_else(|| Self::unknown(schema, 1.0))
    }

    fn joined(join: &Join, left: &Self, right: &Self) -> Self {
        use JoinType::*;
        let (of_left, of_right) = (join.left.schema(), join.right.schema());
        let key = |(a, b): &(Expr, Expr)| {
            let (a, b) = (left.value(a, of_left), right.value(b, of_right));
            [KeyColumn::new(a, left.rows), KeyColumn::new(b, right.rows)]
        };
        let mut keys = join.on.iter().map(key).collect_vec();
        let lookup = |it: &_| left.column(it, of_left).or(right.column(it, of_right));
        let share = (join.filter.as_ref()).map_or(1.0, |it| join_selectivity(it, &lookup));
        let (mut kind, mut outer, mut inner) = (join.join_type, left, right);
        if matches!(kind, Right | RightSemi | RightAnti | RightMark) {
            keys.iter_mut().for_each(|pair| pair.reverse());
            (kind, outer, inner) = (kind.swap(), right, left);
        }
        let mut rows = outer.rows * fan_out(kind, &keys, inner.rows, share);
        if kind == Full {
            rows = rows.max(inner.rows);
        }
        let columns = match kind {
            LeftSemi | LeftAnti | LeftMark => outer.columns.clone(),
            _ => (left.columns.iter().chain(&right.columns).copied())
                .update(|column| column.is_unique = false)
                .collect(),
        };
        let mark = |_| ColumnEstimate::unknown(&DataType::Boolean, rows);
        let columns = columns
            .into_iter()
            .pad_using(join.schema.fields().len(), mark);
        let joined = Self {
            rows,
            columns: columns.collect(),
            grouped_rows: outer.grouped_rows,
        };
        joined.with_rows(rows)
    }
}
