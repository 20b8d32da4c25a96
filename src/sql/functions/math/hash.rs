//! `hash`, with the values of DuckDB 2.0, so that keys made there stay the same.

use datafusion::arrow::array::UInt64Array;
use datafusion::arrow::datatypes::Int64Type;

use super::positive_nan;
use crate::sql::functions::prelude::*;
use crate::sql::functions::rows;

const MULTIPLIER: u64 = 0xd6e8_feb8_6659_fd93;
const OF_NULL: u64 = 0xbf58_476d_1ce4_e5b9;

#[inline]
fn stir(bits: u64) -> u64 {
    (bits ^ (bits >> 32)).wrapping_mul(MULTIPLIER)
}

#[inline]
fn of_bits(bits: u64) -> u64 {
    let stirred = stir(stir(bits));
    stirred ^ (stirred >> 32)
}

fn of_bytes(bytes: &[u8]) -> u64 {
    let seed = 0xe17a_1465 ^ (bytes.len() as u64).wrapping_mul(0xc6a4_a793_5bd1_e995);
    let words = bytes.chunks(8).map(|chunk| {
        chunk
            .iter()
            .rfold(0, |word, byte| word << 8 | u64::from(*byte))
    });
    of_bits(words.fold(seed, |hash, word: u64| {
        (hash ^ word).wrapping_mul(MULTIPLIER)
    }))
}

/// A number is hashed as the 32, 64 or 128 bits in which DuckDB holds its type.
#[inline]
fn of_value(row: &Row, data_type: &DataType) -> u64 {
    let number = row.decimal(0);
    match data_type {
        DataType::Boolean => of_bits(row.boolean(0).into()),
        DataType::Float32 => of_bits((positive_nan(row.double(0) + 0.0) as f32).to_bits().into()),
        DataType::Float64 => of_bits(positive_nan(row.double(0) + 0.0).to_bits()),
        DataType::Decimal128(19.., _) => of_bits(number as u64) ^ of_bits((number >> 64) as u64),
        DataType::Decimal128(..=9, _) => of_bits((number as u32).into()),
        _ => match data_type.primitive_width() {
            Some(..=4) => of_bits((number as u32).into()),
            Some(_) => of_bits(number as u64),
            None => of_bytes(row.bytes(0)),
        },
    }
}

fn of_column(values: &ArrayRef) -> Result<Vec<u64>> {
    let found = values.data_type();
    let readable = match found {
        DataType::UInt64 => convert::array(values, &HUGEINT, OnFailure::Error)?,
        _ => Arc::clone(values),
    };
    let hashes = rows::map(&readable, &DataType::Int64, |row| {
        Ok(Cell::Int(of_value(row, found) as i64))
    })?;
    let hashes = hashes.as_primitive::<Int64Type>().iter();
    Ok(hashes
        .map(|hash| hash.map_or(OF_NULL, |hash| hash as u64))
        .collect())
}

pub(super) fn hash(args: Vec<Typed>) -> Result<Expr> {
    let mut values = Vec::new();
    for arg in args {
        let to = match arg.value_type() {
            found if found.is_nested() || is_interval(found) => {
                return unsupported_err!(
                    "hash of {} is not supported; cast it to text",
                    types::name(found)
                );
            }
            found if found.is_decimal() => {
                let (precision, scale) = types::digits(found);
                DataType::Decimal128(precision, scale)
            }
            found => found.clone(),
        };
        values.push(arg.cast(&to).expr);
    }
    if values.is_empty() {
        return plan_err!("hash needs an argument");
    }
    let kernel = Kernel::over_arrays("hash", DataType::UInt64, |args| {
        let mut hashes = of_column(&args[0])?;
        for next in &args[1..] {
            for (hash, next) in hashes.iter_mut().zip(of_column(next)?) {
                *hash = stir(*hash) ^ next;
            }
        }
        Ok(Arc::new(UInt64Array::from(hashes)))
    });
    Ok(kernel.call(values))
}
