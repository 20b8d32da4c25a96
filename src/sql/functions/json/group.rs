//! The aggregates that give JSON. Each is given the aggregate `list` to gather its rows with.

use super::encoder::Encoder;
use super::extract::Extraction;
use super::{JSON, describe, encode};
use crate::sql::functions::aggregate::Call;
use crate::sql::functions::list::arrays::kernel;
use crate::sql::functions::prelude::*;
use crate::sql::functions::record;

type Gather = fn(Call) -> Result<Expr>;

pub(in crate::sql::functions) fn array(call: Call, list: Gather) -> Result<Expr> {
    Ok(encode::value(list(call)?))
}

pub(in crate::sql::functions) fn object(mut call: Call, list: Gather) -> Result<Expr> {
    let pair: [Typed; 2] = take(call.args, "json_group_object(key, value)")?;
    call.args = vec![record::tuple(pair.into())?];
    let objects = kernel("json_group_object", JSON, |batch| {
        Ok(Arc::new(
            Encoder::of_pairs(batch.array(0)?)?.documents(batch.rows)?,
        ))
    });
    Ok(objects.call([list(call)?]))
}

pub(in crate::sql::functions) fn structure(call: Call, list: Gather) -> Result<Expr> {
    let of_all = Typed::of(describe::structure_of(array(call, list)?), JSON);
    Extraction::Json.call(
        vec![of_all, constant::of_text("$[0]")],
        "json_group_structure",
    )
}
