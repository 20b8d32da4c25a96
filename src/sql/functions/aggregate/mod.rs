//! Aggregates and window functions, as macros over DataFusion's.
//!
//! A macro gets the whole [`Call`] and gives an expression over any number of DataFusion's calls, so
//! that one definition serves for groups and for windows, with `DISTINCT`, `FILTER` and `ORDER BY`.

mod call;
mod frame;
mod gather;
mod groups;
mod ordered_list;
mod pick;
mod quantile;
pub(crate) mod reduce;
mod statistics;
mod sum;
mod window;

use std::sync::LazyLock;

use datafusion::common::DFSchema;
use datafusion::functions_aggregate::bit_and_or_xor::{bit_and_udaf, bit_or_udaf, bit_xor_udaf};
use datafusion::functions_aggregate::stddev::{stddev_pop_udaf, stddev_udaf};
use datafusion::functions_aggregate::variance::{var_pop_udaf, var_samp_udaf};
use datafusion::functions_window::{cume_dist, lead_lag, nth_value, rank, row_number};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility, WindowFunctionDefinition,
};

use super::lookup::is_built_in;
use super::prelude::*;
use super::{any_arguments, json};
pub(in crate::sql) use call::Call;
pub(crate) use ordered_list::OrderedList;
use pick::{End, Nulls};
use quantile::Method;
use statistics::Paired;

type Expand = fn(Call) -> Result<Expr>;

const MACROS: &[(&str, Expand)] = by_name! {
    "any_value" => pick::any_value,
    "approx_count_distinct" => sum::count_distinct,
    "approx_quantile" => |call| quantile::at(call, Method::Midpoints),
    "approx_top_k" => gather::most_frequent,
    "arbitrary" | "first" | "first_value" => |call| pick::edge(call, End::Low),
    "arg_max" | "argmax" | "max_by" => |call| pick::by(call, End::High, Nulls::Skipped),
    "arg_max_null" => |call| pick::by(call, End::High, Nulls::Values),
    "arg_max_nulls_last" => |call| pick::by(call, End::High, Nulls::Last),
    "arg_min" | "argmin" | "min_by" => |call| pick::by(call, End::Low, Nulls::Skipped),
    "arg_min_null" => |call| pick::by(call, End::Low, Nulls::Values),
    "arg_min_nulls_last" => |call| pick::by(call, End::Low, Nulls::Last),
    "array_agg" | "list" => gather::list,
    "avg" | "mean" => sum::mean,
    "bit_and" => |call| sum::bits(call, bit_and_udaf()),
    "bit_or" => |call| sum::bits(call, bit_or_udaf()),
    "bit_xor" => |call| sum::bits(call, bit_xor_udaf()),
    "bool_and" | "booland_agg" | "logical_and" => |call| pick::logical(call, End::Low),
    "bool_or" | "boolor_agg" | "logical_or" => |call| pick::logical(call, End::High),
    "corr" => |call| statistics::paired(call, Paired::Correlation),
    "count" | "count_star" => sum::count,
    "count_if" | "countif" => sum::count_if,
    "covar_pop" => |call| statistics::paired(call, Paired::Covariance),
    "covar_samp" => |call| statistics::paired(call, Paired::SampleCovariance),
    "cume_dist" => |call| window::rank(call, cume_dist::cume_dist_udwf()),
    "dense_rank" | "rank_dense" => |call| window::rank(call, rank::dense_rank_udwf()),
    "entropy" => gather::entropy,
    "favg" => |call| statistics::of_doubles(call, statistics::kahan_mean),
    "fsum" | "kahan_sum" | "sumkahan" => |call| {
        statistics::of_doubles(call, statistics::kahan_sum)
    },
    "geomean" | "geometric_mean" => statistics::geometric_mean,
    "group_concat" | "listagg" | "string_agg" => gather::join,
    "histogram" => gather::histogram,
    "json_group_array" => |call| json::group::array(call, gather::list),
    "json_group_object" => |call| json::group::object(call, gather::list),
    "json_group_structure" => |call| json::group::structure(call, gather::list),
    "kurtosis" => |call| statistics::of_doubles(call, statistics::kurtosis),
    "kurtosis_pop" => |call| statistics::of_doubles(call, statistics::kurtosis_pop),
    "lag" => |call| window::shift(call, lead_lag::lag_udwf()),
    "last" | "last_value" => |call| pick::edge(call, End::High),
    "lead" => |call| window::shift(call, lead_lag::lead_udwf()),
    "mad" => quantile::deviation,
    "max" => |call| pick::extreme(call, End::High),
    "median" => quantile::median,
    "min" => |call| pick::extreme(call, End::Low),
    "mode" => gather::mode,
    "nth_value" => |call| window::nth(call, nth_value::nth_value_udwf()),
    "ntile" => window::tile,
    "percent_rank" => |call| window::rank(call, rank::percent_rank_udwf()),
    "percentile_cont" | "quantile_cont" => |call| quantile::at(call, Method::Continuous),
    "percentile_disc" | "quantile" | "quantile_disc" => |call| quantile::at(call, Method::Discrete),
    "product" => |call| statistics::of_doubles(call, |values| Some(values.iter().product())),
    "rank" => |call| window::rank(call, rank::rank_udwf()),
    "regr_avgx" => |call| statistics::paired(call, Paired::MeanX),
    "regr_avgy" => |call| statistics::paired(call, Paired::MeanY),
    "regr_count" => |call| statistics::paired(call, Paired::Count),
    "regr_intercept" => |call| statistics::paired(call, Paired::Intercept),
    "regr_r2" => |call| statistics::paired(call, Paired::Determination),
    "regr_slope" => |call| statistics::paired(call, Paired::Slope),
    "regr_sxx" => |call| statistics::paired(call, Paired::SquaresX),
    "regr_sxy" => |call| statistics::paired(call, Paired::Products),
    "regr_syy" => |call| statistics::paired(call, Paired::SquaresY),
    "row_number" => |call| window::rank(call, row_number::row_number_udwf()),
    "sem" => statistics::standard_error,
    "skewness" => |call| statistics::of_doubles(call, statistics::skewness),
    "stddev" | "stddev_samp" => |call| statistics::spread(call, stddev_udaf()),
    "stddev_pop" => |call| statistics::spread(call, stddev_pop_udaf()),
    "sum" => sum::sum,
    "var_pop" => |call| statistics::spread(call, var_pop_udaf()),
    "var_samp" | "variance" => |call| statistics::spread(call, var_samp_udaf()),
    "wavg" | "weighted_avg" => sum::weighted_mean,
};

fn find(name: &str) -> Option<(&'static str, Expand)> {
    MACROS.iter().find(|(known, _)| *known == name).copied()
}

pub(super) fn names<'a>() -> impl Iterator<Item = &'a str> {
    MACROS.iter().map(|(name, _)| *name)
}

pub(crate) fn named(name: &str) -> Option<Arc<AggregateUDF>> {
    let (name, _) = find(name)?;
    Some(Arc::new(Macro { name }.into()))
}

/// Expands an aggregate or window call whose parts are typed. A caller's own function stays.
pub(in crate::sql) fn expand(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let ours =
        |function: &AggregateUDF| find(function.name()).filter(|_| function.inner().is::<Macro>());
    let found = match &mut expr {
        Expr::AggregateFunction(call) => ours(&call.func),
        Expr::WindowFunction(call) => {
            frame::settle(&mut call.params, schema)?;
            match &call.fun {
                WindowFunctionDefinition::AggregateUDF(function) => ours(function),
                // The planner passes over aggregates named `first_value` and the like.
                WindowFunctionDefinition::WindowUDF(function) => find(function.name())
                    .filter(|_| is_built_in(function.name(), &**function.inner())),
            }
        }
        _ => None,
    };
    match found {
        Some((name, expand)) => expand(Call::parse(name, expr, schema)?),
        None => Ok(expr),
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Macro {
    name: &'static str,
}

impl AggregateUDFImpl for Macro {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> = LazyLock::new(|| any_arguments(Volatility::Immutable));
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        unsupported_err!("{} is not supported in this place", self.name)
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        unsupported_err!("{} is not supported in this place", self.name)
    }

    fn supports_null_handling_clause(&self) -> bool {
        matches!(self.name, "first_value" | "last_value" | "array_agg")
    }

    /// For these, the planner makes the value to order by the first argument.
    fn supports_within_group_clause(&self) -> bool {
        matches!(self.name, "mode" | "percentile_cont" | "percentile_disc")
    }
}
