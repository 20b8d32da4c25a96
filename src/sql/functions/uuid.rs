//! UUIDs, which are text in lower case with hyphens. They sort as DuckDB's do.

use datafusion::arrow::array::UInt64Array;
use datafusion::arrow::compute;
use datafusion::arrow::datatypes::TimeUnit;
use datafusion::functions::string;
use datafusion::logical_expr::cast;
use uuid::Uuid;

use super::Expand;
use super::prelude::*;
use super::rows;
use crate::sql::errors::excerpt;
use crate::sql::map_leaves;

/// Macros that the planner adds where it knows a value to be a UUID.
pub(in crate::sql) const RESPELL: &str = "__respell_uuid";
pub(in crate::sql) const TO_BYTES: &str = "__uuid_bytes";
pub(in crate::sql) const TO_TEXT: &str = "__uuid_text";

pub(super) const MACROS: &[(&str, Expand)] = &[
    (RESPELL, |args| {
        take::<1>(args, "a cast").map(|[value]| respell(value).expr)
    }),
    (TO_BYTES, bytes),
    // A cast that changes no value, but after which the value counts as plain text.
    (TO_TEXT, |args| {
        take::<1>(args, "a cast").map(|[value]| cast(value.expr, TEXT))
    }),
    ("gen_random_uuid", random),
    ("generate_uuid", random),
    ("uuid", random),
    ("uuid_extract_timestamp", timestamp),
    ("uuid_extract_version", version),
    ("uuid_string", random),
    ("uuidv4", random),
    ("uuidv7", timed),
];

pub(in crate::sql) fn is_type_name(name: &str) -> bool {
    name.eq_ignore_ascii_case("uuid") || name.eq_ignore_ascii_case("guid")
}

/// Whether a type, as it was written, may hold UUIDs.
pub(in crate::sql) fn is_in_type(text: &str) -> bool {
    text.split(|c: char| !c.is_alphabetic()).any(is_type_name)
}

/// Whether DuckDB's function of this name gives a UUID.
pub(in crate::sql) fn is_generator(name: &str) -> bool {
    matches!(name, "gen_random_uuid" | "uuid" | "uuidv4" | "uuidv7")
}

/// Whether the typed expression makes a UUID, rather than passing one on.
pub(in crate::sql) fn is_made_by(expr: &Expr) -> bool {
    match expr {
        Expr::Cast(cast) => *FunctionId::of(&cast.expr) == FunctionId::RandomUuid,
        other => *FunctionId::of(other) == FunctionId::ToUuid,
    }
}

/// Whether the text is a UUID as it is written out: in lower case, with its hyphens.
fn is_canonical(text: &str) -> bool {
    const SHAPE: &[u8; 36] = b"00000000-0000-0000-0000-000000000000";
    let fits = |(&byte, &shape): (&u8, &u8)| {
        let is_digit = (byte.wrapping_sub(b'0') < 10) | (byte.wrapping_sub(b'a') < 6);
        (byte == shape) | (is_digit & (shape != b'-'))
    };
    <&[u8; 36]>::try_from(text.as_bytes()).is_ok_and(|bytes| {
        bytes
            .iter()
            .zip(SHAPE)
            .fold(true, |all, pair| all & fits(pair))
    })
}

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
        if !is_blob && is_canonical(row.text(0)) {
            return Ok(row.text(0).into());
        }
        let parsed = match is_blob {
            true => Uuid::from_slice(row.bytes(0))
                .map_err(|_| exec_datafusion_err!("a UUID has 16 bytes")),
            false => parse(row.text(0)),
        };
        cell(parsed, on_failure)
    });
    let value = if is_blob { value } else { value.cast(&TEXT) };
    kernel.with_id(FunctionId::ToUuid).call([value.expr])
}

/// Finishes a cast to a nested type, some of whose `leaves` are UUIDs.
pub(super) fn within(value: Typed, leaves: Vec<bool>, on_failure: OnFailure) -> Expr {
    let (name, id) = match leaves.contains(&false) {
        true => (
            format!("some_to_uuid_{on_failure:?}_{leaves:?}"),
            FunctionId::Other,
        ),
        false => (format!("to_uuid_leaves_{on_failure:?}"), FunctionId::ToUuid),
    };
    let kernel = Kernel::over_arrays(name, value.data_type, move |args| {
        // A slice of lists still holds the items of other rows, which must not fail.
        let all = UInt64Array::from_iter_values(0..args[0].len() as u64);
        let values = compute::take(&args[0], &all, None)?;
        let mut leaves = leaves.iter();
        map_leaves(&values, &mut |leaf| match leaves.next() {
            Some(true) => rows::map(leaf, &TEXT, |row| cell(parse(row.text(0)), on_failure)),
            _ => Ok(leaf.clone()),
        })
    });
    kernel.with_id(id).call([value.expr])
}

fn cell(parsed: Result<Uuid>, on_failure: OnFailure) -> Result<Cell<'static>> {
    match parsed {
        Err(_) if on_failure == OnFailure::Null => Ok(Cell::Null),
        parsed => Ok(parsed?.to_string().into()),
    }
}

/// Casts a value that is compared with a UUID. Text that is not a valid one stays, and so equals no UUID.
pub(in crate::sql) fn respell(value: Typed) -> Typed {
    match value.value_type() {
        found if found.is_binary() => Typed::of(from(value, OnFailure::Error), TEXT),
        found if found.is_string() && *found != types::JSON => {
            Typed::of(respelling().call([convert(value, &TEXT)]), TEXT)
        }
        _ => value,
    }
}

pub(crate) fn respelling() -> Kernel {
    Kernel::rows("to_uuid_or_same", TEXT, |row| {
        let text = row.text(0);
        let is_usual = |(at, byte): (usize, u8)| match at {
            8 | 13 | 18 | 23 => byte == b'-',
            _ => matches!(byte, b'0'..=b'9' | b'a'..=b'f'),
        };
        if text.len() < 32 || text.bytes().enumerate().all(is_usual) {
            return Ok(text.into());
        }
        Ok(parse(text).map_or(text.into(), |id| id.to_string().into()))
    })
    .with_id(FunctionId::ToUuid)
}

fn bytes(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("uuid_bytes", DataType::Binary, |row| {
        Ok(parse(row.text(0))?.as_bytes().to_vec().into())
    });
    kernel.bind(args, "a cast", &[TEXT], 0)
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
    Ok(kernel.with_id(FunctionId::ToUuid).call([random(args)?]))
}

fn version(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("uuid_extract_version", DataType::UInt32, |row| {
        Ok(Cell::Int(parse(row.text(0))?.get_version_num() as i64))
    });
    kernel.bind(args, "uuid_extract_version(uuid)", &[TEXT], 0)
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
    kernel.bind(args, "uuid_extract_timestamp(uuid)", &[TEXT], 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_canonical_if_a_cast_keeps_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut bytes = Uuid::from_u128(random.u128(..)).to_string().into_bytes();
            bytes[random.usize(..36)] = random.u8(b'+'..b'i');
            let text = String::from_utf8(bytes).unwrap();
            let is_kept = parse(&text).is_ok_and(|uuid| uuid.to_string() == text);
            assert_eq!(is_canonical(&text), is_kept, "{text}");
        }
    }
}
