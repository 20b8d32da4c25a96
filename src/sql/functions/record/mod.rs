//! Structs and maps.

mod map;

use datafusion::arrow::array::StructArray;
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::{is_null, nullif};
use datafusion::arrow::datatypes::{Field, Fields};
use datafusion::common::DFSchema;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::when;

use super::constant::null;
use super::list::arrays::kernel;
use super::list::{self, held, list_type, meet, search};
use super::prelude::*;
use super::{Expand, json};
use crate::sql::names::same;
pub(in crate::sql) use map::map_type;
pub(super) use map::{contains as map_contains, from_lists as map_from_lists, value as map_value};

pub(super) const MACROS: &[(&str, Expand)] = by_name! {
    "__field" => field,
    "__map" | "map" => map::new,
    "element_at" | "map_extract" => map::extract,
    "map_concat" => map::concat,
    "map_contains" => map::contains,
    "map_contains_entry" => map::contains_entry,
    "map_contains_value" => map::contains_value,
    "map_entries" => map::entries,
    "map_extract_value" => map::value,
    "map_from_entries" => map::from_entries,
    "map_keys" => map::keys,
    "map_values" => map::values,
    "named_struct" | "struct_pack" => pack,
    "row" => |args| Ok(tuple(args)?.expr),
    "struct_concat" => concat,
    "struct_contains" | "struct_has" => contains,
    "struct_extract" => extract,
    "struct_extract_at" => extract_at,
    "struct_indexof" | "struct_position" => position,
    "struct_insert" => |args| extend(args, "struct_insert", false),
    "struct_keys" => keys,
    "struct_update" => |args| extend(args, "struct_update", true),
    "struct_values" => values,
};

type Members = Vec<(String, Typed)>;

fn position_name(index: usize) -> String {
    format!("element{}", index + 1)
}

/// The fields of a tuple, which Arrow and Parquet need names for.
pub(super) fn unnamed(types: impl IntoIterator<Item = DataType>) -> Fields {
    let types = types.into_iter().enumerate();
    types
        .map(|(index, data_type)| Field::new(position_name(index), data_type, true))
        .collect()
}

/// Whether these are the fields of a tuple such as `(1, 'a')`.
pub(in crate::sql) fn is_unnamed(fields: &Fields) -> bool {
    let mut fields = fields.iter().enumerate().peekable();
    fields.peek().is_some() && fields.all(|(index, field)| *field.name() == position_name(index))
}

/// The first field with this name, ignoring case.
pub(super) fn field_index(fields: &Fields, name: &str) -> Option<usize> {
    fields.iter().position(|field| same(field.name(), name))
}

pub(super) fn struct_array(
    fields: Fields,
    columns: Vec<ArrayRef>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    Ok(Arc::new(StructArray::try_new(fields, columns, nulls)?))
}

fn build(members: Members) -> Result<Typed> {
    if members.is_empty() {
        return plan_err!("a struct needs at least one field");
    }
    let (mut fields, mut args) = (Vec::<Field>::new(), Vec::new());
    for (name, value) in members {
        if fields.iter().any(|field| same(field.name(), &name)) {
            return plan_err!("the struct would have two fields named \"{name}\"");
        }
        let data_type = held(&value);
        args.push(convert(value, &data_type));
        fields.push(Field::new(name, data_type, true));
    }
    let fields = Fields::from(fields);
    let data_type = DataType::Struct(fields.clone());
    let names = fields.iter().map(|field| field.name()).join(", ");
    let name = format!("struct_pack[{names}]");
    let packed = kernel(name, data_type.clone(), move |batch| {
        let columns = (0..fields.len()).map(|arg| batch.column(arg));
        struct_array(fields.clone(), columns.try_collect()?, None)
    });
    let packed = packed.with_id(FunctionId::StructPack);
    Ok(Typed::of(packed.call(args), data_type))
}

/// Named arguments, which arrive as `'name', value` pairs.
fn named(args: impl ExactSizeIterator<Item = Typed>, function: &str) -> Result<Members> {
    let count = args.len();
    let pairs = args
        .tuples()
        .filter_map(|(name, value): (Typed, Typed)| Some((name.text_literal()?.to_owned(), value)));
    let members = pairs.collect_vec();
    if members.len() * 2 != count {
        return plan_err!("each field of {function} needs a name, as in name := value");
    }
    Ok(members)
}

fn pack(args: Vec<Typed>) -> Result<Expr> {
    Ok(build(named(args.into_iter(), "struct_pack")?)?.expr)
}

pub(super) fn tuple(values: Vec<Typed>) -> Result<Typed> {
    build((0..).map(position_name).zip(values).collect())
}

fn fields_of<'a>(record: &'a Typed, function: &str) -> Result<&'a Fields> {
    match &record.data_type {
        DataType::Struct(fields) => Ok(fields),
        other => plan_err!("{function} takes a struct, not {}", types::name(other)),
    }
}

/// The field at `index`, which is NULL where the struct is.
fn member(record: &Typed, index: usize, field: &Field) -> Typed {
    let data_type = field.data_type().clone();
    let name = format!("field[{}]", field.name());
    let column = kernel(name, data_type.clone(), move |batch| -> Result<ArrayRef> {
        let records = batch.array(0)?;
        let column = records.as_struct().column(index);
        if records.null_count() == 0 || column.data_type().is_null() {
            return Ok(Arc::clone(column));
        }
        Ok(nullif(column, &is_null(records)?)?)
    });
    let column = column.with_id(FunctionId::Field(field.name().clone()));
    Typed::of(column.call([record.expr.clone()]), data_type)
}

/// The value that a call of `struct_pack` puts in the field `name`.
pub(in crate::sql) fn packed_field<'c>(call: &'c ScalarFunction, name: &str) -> Option<&'c Expr> {
    let DataType::Struct(fields) = call.func.return_type(&[]).ok()? else {
        return None;
    };
    call.args.get(fields.find(name)?.0)
}

fn members(record: &Typed, function: &str) -> Result<Members> {
    let fields = fields_of(record, function)?.iter().enumerate();
    let members = fields.map(|(index, field)| (field.name().clone(), member(record, index, field)));
    Ok(members.collect())
}

/// `x.name`, for a struct, a map or JSON.
fn field(args: Vec<Typed>) -> Result<Expr> {
    let [value, name] = take(args, "a field")?;
    match value.value_type() {
        DataType::Map(..) => map::value(vec![value, name]),
        DataType::Struct(_) | DataType::Null => extract(vec![value, name]),
        found if *found == json::JSON => json::subscript(vec![value, name]),
        other => {
            let (name, found) = (name.text_literal().unwrap_or(""), types::name(other));
            plan_err!("a value of type {found} has no field \"{name}\"")
        }
    }
}

/// A field by its name in any case, or a tuple's by its position.
pub(super) fn extract(args: Vec<Typed>) -> Result<Expr> {
    let [record, key] = take(args, "struct_extract(struct, name)")?;
    if record.data_type.is_null() {
        return null(&DataType::Null);
    }
    let fields = fields_of(&record, "struct_extract")?;
    let Some(name) = key.text_literal() else {
        if !is_unnamed(fields) {
            return plan_err!("a struct's field is chosen by its name, as constant text");
        }
        return extract_at(vec![record, key]);
    };
    let exact = fields.find(name).map(|(index, _)| index);
    match exact.or_else(|| field_index(fields, name)) {
        Some(index) => Ok(member(&record, index, &fields[index]).expr),
        None => {
            let known = fields.iter().map(|field| field.name()).join(", ");
            plan_err!("the struct has no field \"{name}\"; it has {known}")
        }
    }
}

fn extract_at(args: Vec<Typed>) -> Result<Expr> {
    let [record, position] = take(args, "struct_extract_at(struct, position)")?;
    let fields = fields_of(&record, "struct_extract_at")?;
    let position = position
        .expr
        .as_literal()
        .filter(|_| position.data_type.is_integer());
    if let Some(Ok(ScalarValue::UInt32(Some(position @ 1..)))) =
        position.map(|position| position.cast_to(&DataType::UInt32))
        && let Some(field) = fields.get(position as usize - 1)
    {
        return Ok(member(&record, position as usize - 1, field).expr);
    }
    plan_err!(
        "the position of a field must be a constant from 1 to {}",
        fields.len()
    )
}

fn extend(args: Vec<Typed>, function: &str, replace: bool) -> Result<Expr> {
    let mut args = args.into_iter();
    let (Some(record), 1..) = (args.next(), args.len()) else {
        return plan_err!("expected {function}(struct, name := value, ...)");
    };
    let mut members = members(&record, function)?;
    for new in named(args, function)? {
        match members
            .iter_mut()
            .find(|(name, _)| replace && same(name, &new.0))
        {
            Some(old) => *old = new,
            None => members.push(new),
        }
    }
    Ok(build(members)?.expr)
}

fn concat(args: Vec<Typed>) -> Result<Expr> {
    let (mut all, mut tuples) = (Vec::new(), 0);
    for record in &args {
        tuples += usize::from(is_unnamed(fields_of(record, "struct_concat")?));
        all.extend(members(record, "struct_concat")?);
    }
    match tuples {
        0 => Ok(build(all)?.expr),
        _ if tuples == args.len() => Ok(tuple(without_names(all))?.expr),
        _ => plan_err!("struct_concat cannot join structs that have names with tuples"),
    }
}

fn without_names(members: Members) -> Vec<Typed> {
    members.into_iter().map(|(_, value)| value).collect()
}

/// `result`, or NULL where `record` is.
fn unless_null(record: Typed, result: Expr) -> Result<Expr> {
    when(record.expr.is_not_null(), result).end()
}

fn keys(args: Vec<Typed>) -> Result<Expr> {
    let [record] = take(args, "struct_keys(struct)")?;
    let names = fields_of(&record, "struct_keys")?.iter();
    let names = names.map(|field| Typed::new(lit(field.name()), &DFSchema::empty()));
    let names = list::value(names.try_collect()?)?;
    unless_null(record, names)
}

fn values(args: Vec<Typed>) -> Result<Expr> {
    let [record] = take(args, "struct_values(struct)")?;
    let values = tuple(without_names(members(&record, "struct_values")?))?;
    unless_null(record, values.expr)
}

/// A search in a tuple as one in the list of its fields.
fn as_list(args: Vec<Typed>, function: &str) -> Result<Vec<Typed>> {
    let [record, wanted] = take(args, function)?;
    let values = without_names(members(&record, function)?);
    let list = Typed {
        data_type: list_type(&meet(&values, function)?),
        expr: unless_null(record, list::value(values)?)?,
    };
    Ok(vec![list, wanted])
}

pub(super) fn contains(args: Vec<Typed>) -> Result<Expr> {
    search::list_contains(as_list(args, "struct_contains")?)
}

fn position(args: Vec<Typed>) -> Result<Expr> {
    search::position(as_list(args, "struct_position")?)
}
