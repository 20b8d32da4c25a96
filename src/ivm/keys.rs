//! The keys of the groups to compute again, and how a scan prunes by them.

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Schema, TimeUnit};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use itertools::Itertools;

use super::DeltaPlanner;
use crate::error::Result;
use crate::exec::Spool;
use crate::prune::{Bucket, Calendar, Granularity, KeySet};
use crate::sql::{FunctionId, Unit};

/// Rows of key values, each once.
#[derive(Clone)]
pub(crate) struct Keys(Spool);

/// One of the keys' columns, and the expression whose values it holds.
pub(super) type Part = (Expr, Expr);

impl Keys {
    pub fn count(&self) -> usize {
        self.0.rows()
    }

    pub(super) fn plan(&self) -> LogicalPlan {
        self.0.plan()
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
        Ok(Keys(self.planner.evaluate(keys.build()?).await?))
    }

    /// What a scan with the columns `stored` can prune by, if anything.
    pub(super) async fn key_set(
        &self,
        keys: &Keys,
        parts: &[Part],
        stored: &Schema,
    ) -> Result<Option<KeySet>> {
        let usable = parts
            .iter()
            .filter_map(|(key, value)| Some((key, source(value, stored)?)));
        let usable = usable
            .unique_by(|(key, _)| *key)
            .unique_by(|(_, (name, _))| *name)
            .collect_vec();
        if usable.is_empty() || keys.0.bytes() > self.planner.budget().limit() / 16 {
            return Ok(None);
        }
        let values = LogicalPlanBuilder::new(keys.plan())
            .project(usable.iter().map(|(key, _)| (*key).clone()))?;
        let (values, mut set) = (self.planner.collect(values.build()?).await?, None::<KeySet>);
        for ((_, (name, bucket)), values) in usable.into_iter().zip(values.columns()) {
            if let Some(values) = exactly(values, stored.field_with_name(name)?.data_type()) {
                set = Some(set.unwrap_or_default().with_buckets(
                    name,
                    bucket,
                    bucket.apply(&values)?,
                )?);
            }
        }
        Ok(set)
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

/// `values` in the type `to`, if none changes.
pub(super) fn exactly(values: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    // Arrow multiplies days unchecked, and `infinity` is a date.
    if *values.data_type() == DataType::Date32 && to != values.data_type() {
        let days = cast(values, &DataType::Int32).ok()?;
        let days = datafusion::arrow::array::as_primitive_array::<
            datafusion::arrow::datatypes::Int32Type,
        >(&days);
        days.iter()
            .flatten()
            .all(|day| day.unsigned_abs() < 10_000_000)
            .then_some(())?;
    }
    let converted = cast(values, to).ok()?;
    (cast(&converted, values.data_type()).ok()?.to_data() == values.to_data()).then_some(converted)
}
