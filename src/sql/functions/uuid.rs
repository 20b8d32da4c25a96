//! UUIDs, which are text in lower case with hyphens. They sort as DuckDB's do.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::functions::string;
use datafusion::logical_expr::{Expr, cast};
use uuid::Uuid;

use super::cast::convert;
use super::convert::OnFailure;
use super::kernel::Kernel;
use super::rows::Cell;
use super::{Expand, Typed, bind, take};
use crate::sql::errors::excerpt;
use crate::sql::types::{self, TEXT};

pub(super) const MACROS: &[(&str, Expand)] = &[
    ("gen_random_uuid", random),
    ("generate_uuid", random),
    ("uuid", random),
    ("uuid_extract_timestamp", timestamp),
    ("uuid_extract_version", version),
    ("uuid_string", random),
    ("uuidv4", random),
    ("uuidv7", timed),
];

fn parse(text: &str) -> Result<Uuid> {
    let bare = text.strip_prefix('{').and_then(|x| x.strip_suffix('}'));
    let digits = bare.unwrap_or(text).replace('-', "");
    let parsed = Uuid::try_parse(&digits).ok().filter(|_| digits.len() == 32);
    parsed.ok_or_else(|| exec_datafusion_err!("cannot cast '{}' to UUID", excerpt(text)))
}

/// The cast to UUID.
pub(super) fn from(value: Typed, on_failure: OnFailure) -> Expr {
    let is_blob = value.value_type().is_binary();
    let kernel = Kernel::rows(format!("to_uuid_{on_failure:?}"), TEXT, move |row| {
        let parsed = match is_blob {
            true => Uuid::from_slice(row.bytes(0))
                .map_err(|_| exec_datafusion_err!("a UUID has 16 bytes")),
            false => parse(row.text(0)),
        };
        match parsed {
            Err(_) if on_failure == OnFailure::Null => Ok(Cell::Null),
            parsed => Ok(parsed?.to_string().into()),
        }
    });
    kernel.call([if is_blob {
        value.expr
    } else {
        convert(value, &TEXT)
    }])
}

fn random(args: Vec<Typed>) -> Result<Expr> {
    let [] = take(args, "uuid()")?;
    Ok(cast(string::uuid().call(Vec::new()), TEXT))
}

/// A random one whose first 48 bits become the time.
fn timed(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("uuidv7", TEXT, |row| {
        let millis = chrono::Utc::now().timestamp_millis() as u128;
        let rest = parse(row.text(0))?.as_u128() & ((1 << 76) - 1);
        let bits = (millis << 80) | (7 << 76) | rest;
        Ok(Uuid::from_u128(bits).to_string().into())
    });
    Ok(kernel.call([random(args)?]))
}

fn version(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("uuid_extract_version", DataType::UInt32, |row| {
        Ok(Cell::Int(parse(row.text(0))?.get_version_num() as i64))
    });
    Ok(kernel.call(bind(args, "uuid_extract_version(uuid)", &[TEXT], 0)?))
}

fn timestamp(args: Vec<Typed>) -> Result<Expr> {
    let returns = types::timestamp(TimeUnit::Microsecond, true);
    let kernel = Kernel::rows("uuid_extract_timestamp", returns, |row| {
        let id = parse(row.text(0))?;
        if id.get_version_num() != 7 {
            return exec_err!("{id} holds no time, as it is not of version 7");
        }
        Ok(Cell::Int((id.as_u128() >> 80) as i64 * 1000))
    });
    Ok(kernel.call(bind(args, "uuid_extract_timestamp(uuid)", &[TEXT], 0)?))
}
