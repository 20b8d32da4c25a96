//! Medians and other quantiles, all exact.

use std::cmp::Ordering;
use std::ops::Range;

use datafusion::arrow::array::{
    Decimal128Array, Float64Array, Int64Array, IntervalMonthDayNanoArray,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType::{Decimal128, Duration, Float32, Float64, Int64};
use datafusion::arrow::datatypes::{
    Decimal128Type, Float64Type, Int64Type, IntervalMonthDayNano, TimeUnit,
};

use super::Call;
use super::groups::reduce_groups;
use super::reduce::reduce;
use crate::sql::functions::common_type;
use crate::sql::functions::compare::comparator;
use crate::sql::functions::list::arrays::equal_lists;
use crate::sql::functions::list::arrays::pick;
use crate::sql::functions::math::positive_nan;
use crate::sql::functions::prelude::*;
use crate::sql::functions::time::MICROS_PER_DAY;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// One of the values.
    Discrete,
    /// Between two values, with the least at 0 and the greatest at 1.
    Continuous,
    /// Between two values, each in the middle of its share. A t-digest of few values gives this.
    Midpoints,
}

/// The type in which values of type `from` have points between them.
fn continuum(from: &DataType) -> Option<DataType> {
    Some(match from {
        Float32 => Float32,
        _ if is_whole(from) || from.is_floating() || from.is_null() => Float64,
        _ if from.is_decimal() => {
            let (precision, scale) = types::digits(from);
            Decimal128(precision, scale)
        }
        _ if is_instant(from) => common_type::timestamp([from]),
        _ if is_time(from) => TIME,
        _ if is_interval(from) => INTERVAL,
        _ => return None,
    })
}

pub(super) fn median(call: Call) -> Result<Expr> {
    let [value] = call.take()?;
    let method = match continuum(&value.data_type) {
        Some(_) => Method::Continuous,
        None => Method::Discrete,
    };
    quantiles(call, value, method, vec![0.5], false)
}

/// The quantile for a fraction, or a list for a list. A negative one counts from the greatest value.
pub(super) fn at(call: Call, method: Method) -> Result<Expr> {
    let [value, wanted] = call.take()?;
    let as_list = types::item(&wanted.data_type).is_some();
    let to = if as_list {
        DataType::new_list(Float64, true)
    } else {
        Float64
    };
    let fractions = match constant::value(&call.expect(wanted, &to)?) {
        Some(ScalarValue::List(list)) if list.is_valid(0) => {
            list.value(0).as_primitive::<Float64Type>().iter().collect()
        }
        Some(ScalarValue::Float64(fraction)) => fraction.map(|fraction| vec![fraction]),
        _ => None,
    };
    let Some(mut fractions) = fractions.filter(|all: &Vec<f64>| all.iter().all(|x| x.abs() <= 1.0))
    else {
        return plan_err!(
            "{} needs a constant between 0 and 1, or a list of them",
            call.name
        );
    };
    if call.order_by.first().is_some_and(|sort| !sort.asc) {
        fractions
            .iter_mut()
            .for_each(|fraction| *fraction = -*fraction);
    }
    quantiles(call, value, method, fractions, as_list)
}

fn quantiles(
    mut call: Call,
    value: Typed,
    method: Method,
    fractions: Vec<f64>,
    list: bool,
) -> Result<Expr> {
    let from = value.data_type.clone();
    let working = match (method, continuum(&from)) {
        (Method::Discrete, _) => from.clone(),
        (_, Some(working)) => working,
        (_, None) => return plan_err!("{} cannot take {}", call.name, types::name(&from)),
    };
    let item = if method == Method::Midpoints {
        from
    } else {
        working.clone()
    };
    let returns = if list {
        DataType::new_list(item.clone(), true)
    } else {
        item.clone()
    };
    let name = format!("quantile_{method:?}_{fractions:?}");
    call.order_by.clear();
    reduce_groups(
        call,
        name,
        returns,
        value.cast(&working),
        move |values, groups| {
            let found = match method {
                Method::Discrete => discrete(values, groups, &fractions)?,
                _ => continuous(values, groups, &fractions, method)?,
            };
            let found = convert::array(&found, &item, OnFailure::Error)?;
            match list {
                true => equal_lists(found, groups.len()),
                false => Ok(found),
            }
        },
    )
}

/// What `find` gives for the values of each group and for each fraction.
fn each<T, U>(
    mut values: Vec<T>,
    groups: &[Range<usize>],
    fractions: &[f64],
    find: impl Fn(&mut [T], f64) -> U,
) -> Vec<U> {
    let pairs = groups.iter().cartesian_product(fractions);
    (pairs.map(|(group, fraction)| find(&mut values[group.clone()], *fraction))).collect()
}

fn discrete(values: &ArrayRef, groups: &[Range<usize>], fractions: &[f64]) -> Result<ArrayRef> {
    let (compare, rows) = (comparator(values, values)?, (0..values.len()).collect());
    let found = each(rows, groups, fractions, |rows, fraction| {
        // As doubles, 0.07 times 100 is a little over 7.
        let count = rows.len();
        let share = fraction.abs() * count as f64 * (1.0 - 2.0 * f64::EPSILON);
        let rank = (share.ceil() as usize).clamp(1, count);
        let at = if fraction.is_sign_negative() {
            count - rank
        } else {
            rank - 1
        };
        *rows.select_nth_unstable_by(at, |a, b| compare(*a, *b)).1
    });
    pick(values, found)
}

/// The values on either side of a quantile, and how far along from the lower it lies.
fn neighbours<T: Copy>(
    values: &mut [T],
    fraction: f64,
    method: Method,
    order: impl Fn(&T, &T) -> Ordering + Copy,
) -> (T, T, f64) {
    let fraction = if fraction.is_sign_negative() {
        1.0 + fraction
    } else {
        fraction
    };
    let last = (values.len() - 1) as f64;
    let place = match method {
        Method::Midpoints => (fraction * (last + 1.0) - 0.5).clamp(0.0, last),
        _ => fraction * last,
    };
    let (_, low, above) = values.select_nth_unstable_by(place as usize, order);
    let along = place - (place as usize) as f64;
    let above = if along == 0.0 { &[] } else { &*above };
    (
        *low,
        above.iter().copied().min_by(order).unwrap_or(*low),
        along,
    )
}

fn between_floats(values: &mut [f64], fraction: f64, method: Method) -> f64 {
    match neighbours(values, fraction, method, f64::total_cmp) {
        (low, high, along) if along == 0.0 || low == high => low,
        (low, high, along) => positive_nan(low * (1.0 - along) + high * along),
    }
}

/// A decimal is cut towards zero, and a time is rounded.
fn between_integers(values: &mut [i128], fraction: f64, method: Method, cut: bool) -> i128 {
    let (low, high, along) = neighbours(values, fraction, method, i128::cmp);
    let step = high.abs_diff(low) as f64 * along;
    let step = match cut {
        true if low as f64 + step < 0.0 => step.ceil(),
        true => step.floor(),
        false => step.round(),
    };
    low.saturating_add(step as i128).min(high)
}

fn to_doubles(values: &ArrayRef) -> Result<Vec<f64>> {
    let doubles = cast(values, &Float64)?;
    Ok(doubles.as_primitive::<Float64Type>().values().to_vec())
}

fn continuous(
    values: &ArrayRef,
    groups: &[Range<usize>],
    fractions: &[f64],
    method: Method,
) -> Result<ArrayRef> {
    let from = values.data_type();
    if from.is_floating() {
        let find = |doubles: &mut [f64], x| between_floats(doubles, x, method);
        let found = each(to_doubles(values)?, groups, fractions, find);
        return Ok(Arc::new(Float64Array::from(found)));
    }
    if let Some(decimals) = values.as_primitive_opt::<Decimal128Type>() {
        let find = |digits: &mut [i128], x| between_integers(digits, x, method, true);
        let found =
            Decimal128Array::from(each(decimals.values().to_vec(), groups, fractions, find));
        return Ok(Arc::new(found.with_data_type(from.clone())));
    }
    let ticks = match is_interval(from) {
        true => convert::array(values, &Duration(TimeUnit::Microsecond), OnFailure::Error)?,
        false => Arc::clone(values),
    };
    let ticks = cast(&ticks, &Int64)?;
    let ticks = ticks.as_primitive::<Int64Type>().values().iter();
    let ticks = ticks.map(|&ticks| i128::from(ticks)).collect_vec();
    let find = |ticks: &mut [i128], x| between_integers(ticks, x, method, false) as i64;
    let found = each(ticks, groups, fractions, find).into_iter();
    if is_interval(from) {
        return Ok(Arc::new(IntervalMonthDayNanoArray::from_iter_values(
            found.map(interval),
        )));
    }
    Ok(cast(&Int64Array::from_iter_values(found), from)?)
}

fn interval(micros: i64) -> IntervalMonthDayNano {
    let days = (micros / MICROS_PER_DAY) as i32;
    IntervalMonthDayNano::new(days / 30, days % 30, micros % MICROS_PER_DAY * 1000)
}

/// `mad`: the median distance from the median.
pub(super) fn deviation(call: Call) -> Result<Expr> {
    let [value] = call.take()?;
    let Some(to) = continuum(&value.data_type).filter(DataType::is_numeric) else {
        return unsupported_err!("mad of {} is not supported", types::name(&value.data_type));
    };
    let function = Box::new(|columns: &[ArrayRef]| {
        let (values, method) = (&columns[0], Method::Continuous);
        if let Decimal128(precision, scale) = *values.data_type() {
            let mut digits = values.as_primitive::<Decimal128Type>().values().to_vec();
            let middle = between_integers(&mut digits, 0.5, method, true);
            digits
                .iter_mut()
                .for_each(|x| *x = x.saturating_sub(middle).saturating_abs());
            let found = between_integers(&mut digits, 0.5, method, true);
            return Ok(ScalarValue::Decimal128(Some(found), precision, scale));
        }
        let mut doubles = to_doubles(values)?;
        let middle = between_floats(&mut doubles, 0.5, method);
        doubles.iter_mut().for_each(|x| *x = (*x - middle).abs());
        ScalarValue::from(between_floats(&mut doubles, 0.5, method)).cast_to(values.data_type())
    });
    let call = call.without_nulls(&value);
    let args = vec![convert(value, &to)];
    reduce(&call, "mad".into(), to, args, function)
}
