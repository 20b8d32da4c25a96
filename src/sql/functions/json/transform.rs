//! `from_json`, whose second argument describes the type to read.

use datafusion::arrow::datatypes::Field;

use super::decode::{Strictness, decode};
use super::value::{Json, Kind, excerpt};
use super::{Texts, document};
use crate::sql::functions::list::arrays::kernel;
use crate::sql::functions::list::list_type;
use crate::sql::functions::prelude::*;
use crate::sql::{depth, parse};

/// The deepest type that a structure may describe.
const MAX_DEPTH: usize = 64;

/// `from_json(json, structure)`.
pub(super) fn transform(args: Vec<Typed>, mode: Strictness) -> Result<Expr> {
    let [json, structure] = take(args, "from_json(json, structure)")?;
    let Some(structure) = structure.text_literal() else {
        return plan_err!(
            "from_json takes its structure as constant text, such as '[\"INTEGER\"]'"
        );
    };
    let to = described(Json::parse(structure)?, 0)?;
    let name = format!("from_json_{mode:?}({structure})");
    let decoded = kernel(name, to.clone(), move |batch| {
        let texts = Texts::new(batch.array(0)?)?;
        decode(&mut (0..batch.rows).map(|row| texts.get(row)), &to, mode)
    });
    Ok(decoded
        .with_may_fail(true)
        .call([document(json, "from_json")?]))
}

/// The type that a structure such as `{"a": ["INTEGER"]}` describes.
fn described(structure: Json, depth: usize) -> Result<DataType> {
    if depth > MAX_DEPTH {
        return plan_err!("the JSON structure is nested too deeply");
    }
    let members = structure.members().collect_vec();
    match (structure.kind(), &structure.items().collect_vec()[..]) {
        (Kind::Text, _) if structure.text().eq_ignore_ascii_case("null") => Ok(DataType::Null),
        (Kind::Text, _) if structure.text().eq_ignore_ascii_case("uuid") => {
            unsupported_err!("UUID in a JSON structure is not supported; read VARCHAR and cast it")
        }
        (Kind::Text, _) => {
            let name = structure.text();
            depth::with_stack_for(&name, || types::to_arrow(&parse::data_type(&name)?))
        }
        (Kind::Array, [item]) => Ok(list_type(&described(*item, depth + 1)?)),
        (Kind::Object, _)
            if !members.is_empty()
                && members
                    .iter()
                    .map(|(key, _)| key.to_lowercase())
                    .all_unique() =>
        {
            let fields = members.iter().map(|(key, member)| {
                Ok(Field::new(
                    key.as_ref(),
                    described(*member, depth + 1)?,
                    true,
                ))
            });
            Ok(DataType::Struct(fields.collect::<Result<_>>()?))
        }
        _ => plan_err!(
            "{} is not a JSON structure: a type's name, an array of one structure, or an object of some",
            excerpt(structure.raw())
        ),
    }
}
