//! The keys of the groups to recompute, and the stored columns by which they prune a scan.

use datafusion::arrow::datatypes::{DataType, Schema, TimeUnit};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use itertools::Itertools;

use super::DeltaPlanner;
use crate::error::Result;
use crate::exec::{JoinKey, Spool};
use crate::prune::{Bucket, Calendar, Granularity};
use crate::scan::FileTable;
use crate::sql::{FunctionId, Unit};

/// Rows of key values, each once.
#[derive(Clone)]
pub(crate) struct Keys {
    rows: Spool,
    /// Whether no key has a NULL, so that the rows which an outer join pads are not wanted.
    pub(super) lack_nulls: bool,
    /// Whether all of a table's rows with these keys are about to be replaced.
    pub(super) are_replaced: bool,
}

/// One of the keys' columns, and the expression whose values it holds.
pub(super) type Part = (Expr, Expr);

impl Keys {
    pub fn count(&self) -> usize {
        self.rows.rows()
    }

    pub fn plan(&self) -> LogicalPlan {
        self.rows.plan()
    }

    pub(super) fn width(&self) -> usize {
        self.plan().schema().fields().len()
    }

    /// Each of its columns with the next of `values`.
    pub(super) fn parts(&self, values: Vec<Expr>) -> Vec<Part> {
        let plan = self.plan();
        plan.schema()
            .fields()
            .iter()
            .map(|field| ident(field.name()))
            .zip(values)
            .collect()
    }
}

impl DeltaPlanner {
    /// The distinct `values` among `rows`.
    pub async fn keys(&self, rows: LogicalPlan, values: &[Expr]) -> Result<Keys> {
        let id = crate::sql::unique_name("key");
        let named = values
            .iter()
            .enumerate()
            .map(|(at, value)| value.clone().alias(format!("{id}_{at}")));
        let keys = LogicalPlanBuilder::new(rows).project(named)?.distinct()?;
        Ok(Keys {
            rows: self.spool(keys.build()?).await?,
            lack_nulls: false,
            are_replaced: false,
        })
    }

    /// `table`, pruned by those `parts` of `keys` that follow from one of its columns.
    pub(super) async fn prune(
        &self,
        table: FileTable,
        keys: &Keys,
        parts: &[Part],
    ) -> Result<FileTable> {
        let stored = table.files().schema.clone();
        let on = parts.iter().filter_map(|(key, value)| {
            let (name, bucket) = source(value, &stored)?;
            Some(JoinKey {
                value: key.clone(),
                column: stored.fields().find(name)?.1.clone(),
                bucket,
            })
        });
        let on = on.unique_by(|key| key.value.clone()).collect_vec();
        self.planner.push_down_keys(keys.plan(), on, table).await
    }
}

/// The column of which `value` is a copy or the start of a period, with a bucket in which the two always agree.
pub(super) fn source<'a>(value: &'a Expr, stored: &Schema) -> Option<(&'a str, Bucket)> {
    use Granularity::*;
    let (mut value, mut unit) = (value, None);
    let rank = |unit: &Granularity| [Hour, Day, Month, Year].iter().position(|it| it == unit);
    loop {
        let (inner, cut) = match value {
            Expr::Column(column) => {
                let bucket = unit.map_or(Bucket::Value, |unit| Bucket::Time(Calendar::utc(unit)));
                let field = stored.field_with_name(&column.name).ok()?;
                return bucket
                    .accepts(field.data_type())
                    .then_some((&column.name, bucket));
            }
            Expr::Alias(alias) => (&*alias.expr, None),
            Expr::Cast(cast) if cast.field.data_type().is_integer() => {
                let column = cast.expr.try_as_col()?;
                stored
                    .field_with_name(&column.name)
                    .ok()
                    .filter(|it| it.data_type().is_integer())?;
                (&*cast.expr, None)
            }
            Expr::ScalarFunction(call) => {
                let partition = Bucket::of(&call.func);
                if let (Some(range @ Bucket::Range { .. }), None) = (partition, unit) {
                    let (column, bucket) = source(call.args.first()?, stored)?;
                    return (bucket == Bucket::Value).then_some((column, range));
                }
                let period = [Hour, Day, Month, Year]
                    .into_iter()
                    .find(|unit| partition == Some(Bucket::Time(Calendar::utc(*unit))));
                let cut = match FunctionId::of(value) {
                    _ if period.is_some() => period?,
                    FunctionId::Truncate(Unit::Second | Unit::Minute | Unit::Hour) => Hour,
                    // With a zone or without, since the session's is UTC.
                    FunctionId::Cast(DataType::Timestamp(TimeUnit::Microsecond, _)) => Hour,
                    FunctionId::Truncate(Unit::Day) | FunctionId::Cast(DataType::Date32) => Day,
                    FunctionId::Truncate(Unit::Month) => Month,
                    FunctionId::Truncate(Unit::Quarter | Unit::Year) => Year,
                    _ => return None,
                };
                (call.args.first()?, Some(cut))
            }
            _ => return None,
        };
        (value, unit) = (inner, unit.into_iter().chain(cut).max_by_key(rank));
    }
}
