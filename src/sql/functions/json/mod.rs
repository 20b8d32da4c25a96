//! JSON, held as text.
//!
//! In plans and tables, JSON has the Arrow type `LargeUtf8` and other text never does. That is how
//! `json_object('k', x)` knows whether to nest `x` or to quote it, through any column, list or struct.

mod decode;
mod describe;
mod edit;
mod encode;
mod encoder;
mod extract;
mod finder;
pub(super) mod group;
mod path;
mod scanner;
mod shared;
mod transform;
mod value;

use datafusion::arrow::array::{LargeStringArray, StringViewArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::FieldRef;

use super::Expand;
use super::list::arrays::{Lists, kernel};
use super::prelude::*;
use decode::Strictness;
use edit::{Edit, Nulls};
pub(super) use extract::subscript;
pub(crate) use extract::{Extraction, PathSyntax};
pub(crate) use scanner::{JsonScanner, MalformedJson};
pub(crate) use shared::ShareJsonParsing;
use value::Json;

pub(crate) const JSON: DataType = DataType::LargeUtf8;

pub(super) const MACROS: &[(&str, Expand)] = by_name! {
    "->" => |a| Extraction::Json.call(a, "->"),
    "->>" => |a| Extraction::Text.call(a, "->>"),
    "__json_each" => |a| describe::nodes(a, "json_each", false),
    "__json_tree" => |a| describe::nodes(a, "json_tree", true),
    "array_to_json" => |a| encode::only(a, "a list", |found| types::item(found).is_some()),
    "from_json" | "json_transform" => |a| transform::transform(a, Strictness::Lenient),
    "from_json_strict" | "json_transform_strict" => |a| transform::transform(a, Strictness::Strict),
    "json" => minified,
    "json_array" => encode::array,
    "json_array_length" => |a| Extraction::Length.call(a, "json_array_length"),
    "json_contains" => describe::contains,
    "json_deep_merge" => |a| edit::merge(a, "json_deep_merge", Nulls::Skip),
    "json_exists" => |a| Extraction::Exists.call(a, "json_exists"),
    "json_extract" => |a| Extraction::Json.call(a, "json_extract"),
    "json_extract_path" => |a| Extraction::Json.call(a, "json_extract_path"),
    "json_extract_path_text" => |a| Extraction::Text.call(a, "json_extract_path_text"),
    "json_extract_string" => |a| Extraction::Text.call(a, "json_extract_string"),
    "json_insert" => |a| Edit::Insert.call(a, "json_insert"),
    "json_keys" => |a| Extraction::Keys.call(a, "json_keys"),
    "json_merge_patch" => |a| edit::merge(a, "json_merge_patch", Nulls::Remove),
    "json_merge_patch_diff" => edit::difference,
    "json_normalize" => edit::normalize,
    "json_object" => encode::object,
    "json_pretty" => edit::pretty,
    "json_quote" | "to_json" => encode::to_json,
    "json_remove" => |a| Edit::Remove.call(a, "json_remove"),
    "json_replace" => |a| Edit::Replace.call(a, "json_replace"),
    "json_set" => |a| Edit::Set.call(a, "json_set"),
    "json_strip_nulls" => edit::strip_nulls,
    "json_structure" => describe::structure,
    "json_type" => |a| Extraction::Type.call(a, "json_type"),
    "json_valid" => describe::valid,
    "json_value" => |a| Extraction::Value.call(a, "json_value"),
    "row_to_json" => |a| encode::only(a, "a struct", |found| matches!(found, DataType::Struct(_))),
    // Other engines' spellings.
    "json_extract_array" => |a| Extraction::Items.call(a, "json_extract_array"),
    "json_extract_scalar" => |a| Extraction::Scalar.call(a, "json_extract_scalar"),
    "json_extract_string_array" => |a| Extraction::ItemTexts.call(a, "json_extract_string_array"),
    "json_query" => |a| Extraction::Json.call(a, "json_query"),
    "json_query_array" => |a| Extraction::Items.call(a, "json_query_array"),
    "json_value_array" => |a| Extraction::ItemTexts.call(a, "json_value_array"),
    "object_construct" => encode::known_members,
    "object_keys" => |a| Extraction::Keys.call(a, "object_keys"),
    "parse_json" => minified,
    "to_json_string" => to_text,
    "try_parse_json" => try_parse,
};

/// A column of text, or a constant.
struct Texts(StringViewArray);

impl Texts {
    fn new(array: &ArrayRef) -> Result<Self> {
        Ok(Self(cast(array, &TEXT)?.as_string_view().clone()))
    }

    #[inline]
    fn get(&self, row: usize) -> Option<&str> {
        let row = if self.0.len() == 1 { 0 } else { row };
        self.0.is_valid(row).then(|| self.0.value(row))
    }
}

/// An argument that is JSON text, or that is a list, struct or map to be read as such.
fn document(json: Typed, function: &str) -> Result<Expr> {
    match json.value_type() {
        found if found.is_string() => Ok(json.expr),
        found if found.is_nested() || found.is_null() => Ok(encode::value(json.expr)),
        other => plan_err!("{function} takes JSON or text, not {}", types::name(other)),
    }
}

fn minified(args: Vec<Typed>) -> Result<Expr> {
    let [json] = take(args, "json(text)")?;
    Extraction::Json.call(vec![json, extract::root()], "json")
}

fn try_parse(args: Vec<Typed>) -> Result<Expr> {
    let [json] = take(args, "try_parse_json(text)")?;
    let parsed = kernel("try_parse_json", JSON, |batch| {
        validate(batch.array(0)?, OnFailure::Null)
    });
    Ok(encode::value(
        parsed.call([document(json, "try_parse_json")?]),
    ))
}

/// BigQuery's `to_json_string`, which spells NULL out.
fn to_text(args: Vec<Typed>) -> Result<Expr> {
    let [value] = take(args, "to_json_string(value)")?;
    let text = kernel("to_json_string", TEXT, |batch| {
        let texts = encode::encode(batch.array(0)?)?;
        let texts = texts.iter().map(|text| text.unwrap_or("null"));
        Ok(Arc::new(StringViewArray::from_iter_values(texts)))
    });
    Ok(text.call([value.expr]))
}

/// The cast of `values`, if JSON's rules apply to it.
pub(super) fn convert(
    values: &ArrayRef,
    to: &DataType,
    on_failure: OnFailure,
) -> Option<Result<ArrayRef>> {
    let from = values.data_type();
    let is_text = |found: &DataType| found.is_string() && *found != JSON;
    Some(
        if from == to || matches!(from, DataType::Null | DataType::Dictionary(..)) {
            return None;
        } else if *to == JSON && is_text(from) {
            validate(values, on_failure)
        } else if *to == JSON {
            encode::encode(values).map(|json| Arc::new(json) as ArrayRef)
        } else if *from == JSON && is_text(to) {
            cast(values, to).map_err(Into::into)
        } else if *from == JSON || (is_text(from) && types::item(to) == Some(&JSON)) {
            read(values, to, on_failure)
        } else if types::item(from) == Some(&JSON) && is_text(to) {
            print_lists(values, to)
        } else {
            return None;
        },
    )
}

fn parsed(text: Option<&str>, on_failure: OnFailure) -> Result<Option<Json<'_>>> {
    match text.map(Json::parse).transpose() {
        Err(_) if on_failure == OnFailure::Null => Ok(None),
        outcome => outcome,
    }
}

/// Text as JSON, which keeps its spelling.
fn validate(values: &ArrayRef, on_failure: OnFailure) -> Result<ArrayRef> {
    let texts = Texts::new(values)?;
    let valid = texts
        .0
        .iter()
        .map(|text| Ok(parsed(text, on_failure)?.and(text)));
    Ok(Arc::new(valid.collect::<Result<LargeStringArray>>()?))
}

fn read(values: &ArrayRef, to: &DataType, on_failure: OnFailure) -> Result<ArrayRef> {
    let texts = Texts::new(values)?;
    let (mut all, is_valid) = (texts.0.iter(), |text: &&str| Json::is_valid(text));
    match on_failure {
        OnFailure::Error => decode::decode(&mut all, to, Strictness::Exact),
        OnFailure::Null => decode::decode(
            &mut all.map(|it| it.filter(is_valid)),
            to,
            Strictness::Lenient,
        ),
    }
}

/// Lists of JSON as text. Unlike other text in a list, their elements are never quoted.
fn print_lists(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let lists = Lists::new(values)?;
    let items = Texts::new(&lists.values)?;
    let texts = (0..values.len()).map(|row| {
        let items = lists.get(row)?.map(|at| items.get(at).unwrap_or("NULL"));
        Some(format!("[{}]", items.collect::<Vec<_>>().join(", ")))
    });
    Ok(cast(&texts.collect::<StringViewArray>(), to)?)
}

pub(crate) fn is_json(text: &str) -> bool {
    Json::is_valid(text)
}

/// Each value as JSON on one line.
pub(in crate::sql) fn encoded(values: &ArrayRef) -> Result<LargeStringArray> {
    encode::encode(values)
}

/// The type with plain text in the place of JSON at any depth, and one kind of list.
pub(in crate::sql) fn without(data_type: &DataType) -> DataType {
    normalized(data_type, &TEXT)
}

/// The type with one kind of list at any depth.
pub(in crate::sql) fn plain_lists(data_type: &DataType) -> DataType {
    normalized(data_type, &JSON)
}

fn normalized(data_type: &DataType, json: &DataType) -> DataType {
    let field = |field: &FieldRef| {
        let data_type = normalized(field.data_type(), json);
        Arc::new(field.as_ref().clone().with_data_type(data_type))
    };
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            DataType::List(field(item))
        }
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(field).collect()),
        DataType::Map(entry, sorted) => DataType::Map(field(entry), *sorted),
        DataType::Dictionary(_, values) if **values == JSON => json.clone(),
        other if *other == JSON => json.clone(),
        other => other.clone(),
    }
}
