//! Lists. DataFusion's functions of these names treat NULLs and indexes otherwise, so none is used.

mod aggregate;
pub(super) mod arrays;
mod build;
mod closure;
mod index;
pub(super) mod keys;
pub(crate) mod lambda;
pub(super) mod search;
mod series;
mod sort;
mod vector;

use super::prelude::*;
use super::{Expand, common_type};
use aggregate::over_list;
pub(super) use build::{join, value};
use series::End;
use vector::Measure;

pub(super) const MACROS: &[(&str, Expand)] = by_name! {
    "__open" => index::open_bound,
    "aggregate" | "array_aggr" | "array_aggregate" | "list_aggr" | "list_aggregate" =>
        aggregate::by_name,
    "array_append" | "array_push_back" | "list_append" => build::append,
    "array_cat" | "array_concat" | "list_cat" | "list_concat" => build::concat_lists,
    "array_contains" | "array_has" | "list_contains" | "list_has" => search::list_contains,
    "array_cosine_distance" | "list_cosine_distance" => |a| Measure::CosineDistance.call(a),
    "array_cosine_similarity" | "list_cosine_similarity" => |a| Measure::Cosine.call(a),
    "array_distance" | "list_distance" => |a| Measure::Distance.call(a),
    "array_distinct" | "list_distinct" => search::distinct,
    "array_dot_product" | "array_inner_product" | "list_dot_product" | "list_inner_product" =>
        |a| Measure::Dot.call(a),
    "array_extract" => index::subscript,
    "array_grade_up" | "grade_up" | "list_grade_up" => sort::grade_up,
    "array_has_all" | "list_has_all" => search::has_all,
    "array_has_any" | "list_has_any" => search::has_any,
    "array_indexof" | "array_position" | "list_indexof" | "list_position" => search::position,
    "array_intersect" | "list_intersect" => search::intersect,
    "array_length" => index::array_length,
    "array_negative_dot_product" | "list_negative_dot_product" => |a| Measure::NegativeDot.call(a),
    "array_negative_inner_product" | "list_negative_inner_product" =>
        |a| Measure::NegativeDot.call(a),
    "array_pop_back" => |a| index::between(a, 1, -2),
    "array_pop_front" => |a| index::between(a, 2, -1),
    "array_prepend" | "list_prepend" => build::prepend,
    "array_push_front" => build::push_front,
    "array_resize" | "list_resize" => build::resize,
    "array_reverse" | "list_reverse" => index::reverse,
    "array_reverse_sort" | "list_reverse_sort" => sort::reverse_sort,
    "array_select" | "list_select" => index::select,
    "array_slice" | "list_slice" => index::slice,
    "array_sort" | "list_sort" => sort::sort,
    "array_to_string" => aggregate::to_string,
    "array_to_string_comma_default" => aggregate::to_string_with_commas,
    "array_unique" | "list_unique" => search::unique,
    "array_value" | "list_pack" | "list_value" => build::value,
    "array_where" | "list_where" => index::mask,
    "array_zip" | "list_zip" => build::zip,
    "cardinality" => index::cardinality,
    "concat" => build::concat,
    "contains" => search::contains,
    "flatten" => build::flatten,
    "generate_series" => |a| series::series(a, End::Included),
    "len" | "length" => index::length,
    "list_any_value" => |a| over_list("any_value", a),
    "list_approx_count_distinct" => |a| over_list("approx_count_distinct", a),
    "list_avg" => |a| over_list("avg", a),
    "list_bit_and" => |a| over_list("bit_and", a),
    "list_bit_or" => |a| over_list("bit_or", a),
    "list_bit_xor" => |a| over_list("bit_xor", a),
    "list_bool_and" => |a| over_list("bool_and", a),
    "list_bool_or" => |a| over_list("bool_or", a),
    "list_count" => |a| over_list("count", a),
    "list_element" | "list_extract" => index::extract,
    "list_entropy" => |a| over_list("entropy", a),
    "list_first" => |a| index::nth(a, 1),
    "list_histogram" => |a| over_list("histogram", a),
    "list_kurtosis" => |a| over_list("kurtosis", a),
    "list_kurtosis_pop" => |a| over_list("kurtosis_pop", a),
    "list_last" => |a| index::nth(a, -1),
    "list_mad" => |a| over_list("mad", a),
    "list_max" => |a| over_list("max", a),
    "list_median" => |a| over_list("median", a),
    "list_min" => |a| over_list("min", a),
    "list_mode" => |a| over_list("mode", a),
    "list_product" => |a| over_list("product", a),
    "list_sem" => |a| over_list("sem", a),
    "list_skewness" => |a| over_list("skewness", a),
    "list_stddev_pop" => |a| over_list("stddev_pop", a),
    "list_stddev_samp" => |a| over_list("stddev_samp", a),
    "list_string_agg" => |a| over_list("string_agg", a),
    "list_sum" => |a| over_list("sum", a),
    "list_var_pop" => |a| over_list("var_pop", a),
    "list_var_samp" => |a| over_list("var_samp", a),
    "range" => |a| series::series(a, End::Excluded),
    "repeat" => build::repeat,
    // Other engines' spellings.
    "array_compact" => build::compact,
    "array_construct" | "make_array" => build::value,
    "array_join" => aggregate::to_string,
    "array_max" => |a| over_list("max", a),
    "array_min" => |a| over_list("min", a),
    "array_size" => index::array_length,
    "arrays_overlap" => search::has_any,
    "generate_array" | "generate_timestamp_array" => |a| series::series(a, End::Included),
    "generate_date_array" => series::dates,
    "safe_offset" => |a| index::counted_from(a, 0),
    "safe_ordinal" => |a| index::counted_from(a, 1),
};

pub(super) fn list_type(item: &DataType) -> DataType {
    DataType::new_list(item.clone(), true)
}

fn is_list(value: &Typed) -> bool {
    types::item(&value.data_type).is_some()
}

/// A non-literal value of this type, for finding a common type.
pub(super) fn any_value(data_type: &DataType) -> Typed {
    Typed::of(Expr::default(), data_type.clone())
}

/// The type that a value has inside a list or a struct.
pub(super) fn held(value: &Typed) -> DataType {
    match value.value_type() {
        DataType::Utf8 => types::TEXT,
        other => other.clone(),
    }
}

/// The common type of `values` as items of a list, or an error that names `function`.
pub(super) fn meet(values: &[Typed], function: &str) -> Result<DataType> {
    match values.iter().map(held).all_equal_value() {
        Ok(only) => Ok(only),
        Err(_) => Ok(held(&any_value(&common_type::required(values, function)?))),
    }
}

/// An argument that is a list. A bare NULL counts as one.
pub(super) struct List {
    list: Typed,
    pub item: DataType,
}

impl List {
    pub fn new(list: Typed, function: &str) -> Result<Self> {
        let item = match types::item(&list.data_type) {
            Some(item) => item.clone(),
            None if list.data_type.is_null() => DataType::Null,
            None => {
                let found = types::name(&list.data_type);
                return plan_err!("{function} takes a list, not {found}");
            }
        };
        Ok(Self { list, item })
    }

    pub fn expr(self) -> Expr {
        if self.list.data_type.is_null() {
            return self.of(&DataType::Null);
        }
        self.list.expr
    }

    /// The list with its elements cast to `item`.
    pub fn of(self, item: &DataType) -> Expr {
        if types::item(&self.list.data_type) == Some(item) {
            return self.list.expr;
        }
        convert(self.list, &list_type(item))
    }
}

/// Lists cast to one type, and the type of their elements.
fn alike(lists: impl IntoIterator<Item = Typed>, function: &str) -> Result<(Vec<Expr>, DataType)> {
    let lists = lists.into_iter().map(|list| List::new(list, function));
    let lists = lists.collect::<Result<Vec<_>>>()?;
    let items = lists.iter().map(|list| any_value(&list.item));
    let item = meet(&items.collect_vec(), function)?;
    Ok((lists.into_iter().map(|list| list.of(&item)).collect(), item))
}
