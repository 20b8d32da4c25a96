//! Moments, correlation and regression, in doubles.

use datafusion::arrow::datatypes::DataType::Float64;
use datafusion::arrow::datatypes::Float64Type;
use datafusion::functions_aggregate::average::avg_udaf;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::covariance::{covar_pop_udaf, covar_samp_udaf};
use datafusion::functions_aggregate::stddev::stddev_pop_udaf;
use datafusion::functions_aggregate::variance::var_pop_udaf;
use datafusion::logical_expr::{AggregateUDF, cast};

use super::reduce::{per_frame, reduce_values};
use super::{Call, sum};
use crate::sql::functions::math::{self, positive_nan};
use crate::sql::functions::prelude::*;

fn double(call: &Call) -> Result<Typed> {
    let [value] = call.take()?;
    call.expect(value, &Float64)
}

/// A variance or a standard deviation.
pub(super) fn spread(call: Call, function: Arc<AggregateUDF>) -> Result<Expr> {
    let value = double(&call)?;
    match call.distinct {
        true => per_frame(&call, function, vec![value]),
        false => call.apply(function, vec![value]),
    }
}

pub(super) fn standard_error(call: Call) -> Result<Expr> {
    let count = call.exact(count_udaf(), vec![double(&call)?.expr]);
    let args = vec![spread(call, stddev_pop_udaf())?, count];
    Ok(formula("sem", args, |row| {
        Some(row.double(0) / (row.int(1) as f64).sqrt())
    }))
}

pub(super) fn geometric_mean(mut call: Call) -> Result<Expr> {
    let logarithm = math::unary("ln", vec![double(&call)?], f64::ln)?;
    call.args = vec![Typed::of(logarithm, Float64)];
    math::unary("exp", vec![Typed::of(sum::mean(call)?, Float64)], f64::exp)
}

fn formula(name: &str, args: Vec<Expr>, function: fn(&Row) -> Option<f64>) -> Expr {
    Kernel::rows(name, Float64, move |row| {
        Ok(function(row).map(positive_nan).into())
    })
    .call(args)
}

#[derive(Clone, Copy)]
pub(super) enum Paired {
    Correlation,
    Count,
    Covariance,
    Determination,
    Intercept,
    MeanX,
    MeanY,
    Products,
    SampleCovariance,
    Slope,
    SquaresX,
    SquaresY,
}

/// A function of `(y, x)` over the rows that have both.
pub(super) fn paired(call: Call, kind: Paired) -> Result<Expr> {
    let [y, x] = call.take()?;
    let (y, x) = (call.expect(y, &Float64)?, call.expect(x, &Float64)?);
    if call.distinct {
        return unsupported_err!("{} with DISTINCT is not supported", call.name);
    }
    let call = call.without_nulls(&y).without_nulls(&x);
    let count = || call.exact(count_udaf(), vec![x.expr.clone()]);
    let mean = |side: &Typed| call.apply(avg_udaf(), vec![side.clone()]);
    let variance = |side: &Typed| call.apply(var_pop_udaf(), vec![side.clone()]);
    let covariance = || call.apply(covar_pop_udaf(), vec![y.clone(), x.clone()]);
    let times_count = |mean: Expr| mean * cast(count(), Float64);
    Ok(match kind {
        Paired::Count => cast(count(), DataType::UInt32),
        Paired::MeanX => mean(&x)?,
        Paired::MeanY => mean(&y)?,
        Paired::Covariance => covariance()?,
        Paired::SampleCovariance => call.apply(covar_samp_udaf(), vec![y.clone(), x.clone()])?,
        Paired::SquaresX => times_count(variance(&x)?),
        Paired::SquaresY => times_count(variance(&y)?),
        Paired::Products => times_count(covariance()?),
        Paired::Slope => formula("regr_slope", vec![covariance()?, variance(&x)?], |row| {
            Some(row.double(0) / row.double(1))
        }),
        Paired::Intercept => {
            let args = vec![covariance()?, variance(&x)?, mean(&x)?, mean(&y)?];
            formula("regr_intercept", args, |row| {
                let slope = row.double(0) / row.double(1);
                (row.double(1) != 0.0).then(|| row.double(3) - slope * row.double(2))
            })
        }
        Paired::Correlation => {
            let args = vec![covariance()?, variance(&x)?, variance(&y)?];
            formula("corr", args, |row| Some(correlation(row)))
        }
        Paired::Determination => {
            let args = vec![covariance()?, variance(&x)?, variance(&y)?];
            formula("regr_r2", args, |row| {
                match (row.double(1), row.double(2)) {
                    (0.0, _) => None,
                    (_, 0.0) => Some(1.0),
                    _ => Some(correlation(row).powi(2)),
                }
            })
        }
    })
}

/// From a covariance and two variances.
fn correlation(row: &Row) -> f64 {
    row.double(0) / (row.double(1).sqrt() * row.double(2).sqrt())
}

/// A function of all the values that are not NULL.
pub(super) fn of_doubles(call: Call, function: fn(&[f64]) -> Option<f64>) -> Result<Expr> {
    let value = double(&call)?;
    let name = call.name;
    reduce_values(call, name, Float64, value, move |values| {
        let result = function(values.as_primitive::<Float64Type>().values());
        Ok(ScalarValue::Float64(result.map(positive_nan)))
    })
}

/// Kahan's sum, which carries along what each addition loses.
pub(super) fn kahan_sum(values: &[f64]) -> Option<f64> {
    let (mut sum, mut lost) = (0.0_f64, 0.0_f64);
    for value in values {
        let (term, before) = (value - lost, sum);
        sum += term;
        lost = match sum.is_finite() {
            true => (sum - before) - term,
            false => 0.0,
        };
    }
    Some(sum)
}

pub(super) fn kahan_mean(values: &[f64]) -> Option<f64> {
    Some(kahan_sum(values)? / values.len() as f64)
}

/// The standardized moment of this order, unless all values are the same.
fn moment(values: &[f64], order: i32) -> Option<f64> {
    let mean = kahan_mean(values)?;
    let central = |order: i32| {
        values.iter().map(|x| (x - mean).powi(order)).sum::<f64>() / values.len() as f64
    };
    let varies = values.iter().any(|value| *value != values[0]);
    varies.then(|| central(order) / central(2).sqrt().powi(order))
}

pub(super) fn skewness(values: &[f64]) -> Option<f64> {
    let n = values.len() as f64;
    let biased = moment(values, 3).filter(|_| n > 2.0)?;
    Some(biased * (n * (n - 1.0)).sqrt() / (n - 2.0))
}

pub(super) fn kurtosis_pop(values: &[f64]) -> Option<f64> {
    Some(moment(values, 4)? - 3.0)
}

pub(super) fn kurtosis(values: &[f64]) -> Option<f64> {
    let n = values.len() as f64;
    let biased = moment(values, 4).filter(|_| n > 3.0)?;
    Some((n - 1.0) * ((n + 1.0) * biased - 3.0 * (n - 1.0)) / ((n - 2.0) * (n - 3.0)))
}
