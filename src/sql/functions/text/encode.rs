//! Text as code points, bytes, digits and digests, and back.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, PAD, STANDARD};
use datafusion::arrow::datatypes::DataType::{Int32, Int64};
use datafusion::logical_expr::cast;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sha2::Digest;

use super::BLOB;
use super::md5::digests;
use crate::sql::functions::prelude::*;

type Run = for<'a> fn(&Row<'a>) -> Result<Cell<'a>>;

fn unary(name: &str, from: DataType, to: DataType, args: Vec<Typed>, run: Run) -> Result<Expr> {
    let args = bind(args, &format!("{name}(value)"), &[from], 0)?;
    Ok(Kernel::rows(name, to, run).call(args))
}

/// The type in which to pass a first argument that may be text or a blob.
fn bytes_type(args: &[Typed]) -> DataType {
    match args.first() {
        Some(arg) if arg.value_type().is_binary() => BLOB,
        _ => TEXT,
    }
}

pub(super) fn ascii(args: Vec<Typed>) -> Result<Expr> {
    unary("ascii", TEXT, Int32, args, |row| {
        Ok(row.text(0).chars().next().map_or(0, u32::from).into())
    })
}

pub(super) fn unicode(args: Vec<Typed>) -> Result<Expr> {
    unary("unicode", TEXT, Int32, args, |row| {
        Ok(row.text(0).chars().next().map_or(-1, |c| c as i64).into())
    })
}

pub(super) fn chr(args: Vec<Typed>) -> Result<Expr> {
    unary("chr", Int64, TEXT, args, |row| {
        match u32::try_from(row.int(0)).ok().and_then(char::from_u32) {
            Some(c) => Ok(c.to_string().into()),
            None => exec_err!("{} is not a Unicode code point", row.int(0)),
        }
    })
}

pub(super) fn octet_length(args: Vec<Typed>) -> Result<Expr> {
    unary("octet_length", bytes_type(&args), Int64, args, |row| {
        Ok((row.bytes(0).len() as i64).into())
    })
}

pub(super) fn bit_length(args: Vec<Typed>) -> Result<Expr> {
    unary("bit_length", TEXT, Int64, args, |row| {
        Ok((row.bytes(0).len() as i64 * 8).into())
    })
}

pub(super) fn md5(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::over_arrays("md5", TEXT, |args| {
        let (values, mut out) = (&args[0], TextBuffer::default());
        let emit = |digest: [u8; 16]| out.push_hex(&digest);
        match values.as_string_view_opt() {
            Some(texts) => digests(texts.len(), |row| texts.value(row).as_bytes(), emit),
            None => digests(
                values.len(),
                |row| values.as_binary::<i32>().value(row),
                emit,
            ),
        }
        let ends = (1..=values.len() as i64).map(|row| row * 32).collect_vec();
        out.finish(&ends, values.nulls().cloned())
    });
    let from = bytes_type(&args);
    kernel.infallible().bind(args, "md5(value)", &[from], 0)
}

/// The half of the digest that starts at byte `start`, as a little-endian number.
pub(super) fn md5_half(name: &str, start: usize, args: Vec<Typed>) -> Result<Expr> {
    let from = bytes_type(&args);
    let kernel = Kernel::rows(name, HUGEINT, move |row| {
        let digest = md5::Md5::digest(row.bytes(0));
        let half = digest.iter().skip(start).take(8).rev();
        Ok(half
            .fold(0_i128, |number, byte| number << 8 | i128::from(*byte))
            .into())
    });
    Ok(cast(kernel.bind(args, name, &[from], 0)?, DataType::UInt64))
}

pub(super) fn md5_number(_: Vec<Typed>) -> Result<Expr> {
    unsupported_err!(
        "md5_number has the type UHUGEINT, which is not supported; use md5_number_lower or \
         md5_number_upper"
    )
}

pub(super) fn sha1(args: Vec<Typed>) -> Result<Expr> {
    digest::<sha1::Sha1>("sha1", args)
}

pub(super) fn sha256(args: Vec<Typed>) -> Result<Expr> {
    digest::<sha2::Sha256>("sha256", args)
}

fn digest<D: Digest>(name: &str, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::text(name, |row, out| {
        out.push_hex(&D::digest(row.bytes(0)));
        Ok(())
    });
    let from = bytes_type(&args);
    kernel.bind(args, &format!("{name}(value)"), &[from], 0)
}

/// Snowflake's.
pub(super) fn sha2(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::text("sha2", |row, out| {
        let bytes = row.bytes(0);
        match if row.len() == 2 { row.int(1) } else { 256 } {
            224 => out.push_hex(&sha2::Sha224::digest(bytes)),
            256 => out.push_hex(&sha2::Sha256::digest(bytes)),
            384 => out.push_hex(&sha2::Sha384::digest(bytes)),
            512 => out.push_hex(&sha2::Sha512::digest(bytes)),
            other => return exec_err!("sha2 has 224, 256, 384 or 512 bits, not {other}"),
        }
        Ok(())
    });
    let from = bytes_type(&args);
    kernel.bind(args, "sha2(value[, bits])", &[from, Int64], 1)
}

/// The digits of an integer, or of each byte of a text or blob, where a digit holds `bits` bits.
/// A negative integer is written in two's complement.
pub(super) fn digits(name: &str, bits: u32, args: Vec<Typed>) -> Result<Expr> {
    let write = move |number: u128, width: usize| match bits {
        1 => format!("{number:0width$b}"),
        _ => format!("{number:0width$X}"),
    };
    if let [arg] = &args[..]
        && is_whole(arg.value_type())
    {
        let wide = *arg.value_type() == HUGEINT;
        let (suffix, mask) = if wide {
            ("128", u128::MAX)
        } else {
            ("64", u64::MAX.into())
        };
        let kernel = Kernel::rows(format!("{name}{suffix}"), TEXT, move |row| {
            Ok(write(row.decimal(0) as u128 & mask, 1).into())
        });
        return Ok(kernel.call([convert(arg.clone(), &HUGEINT)]));
    }
    let kernel = Kernel::rows(name, TEXT, move |row| {
        Ok(match bits {
            1 => row
                .bytes(0)
                .iter()
                .map(|byte| write((*byte).into(), 8))
                .collect(),
            _ => hex::encode_upper(row.bytes(0)),
        }
        .into())
    });
    let from = bytes_type(&args);
    kernel.bind(args, &format!("{name}(value)"), &[from], 0)
}

/// The reverse of [`digits`] for bytes. The first byte may lack leading zeros.
pub(super) fn from_digits(name: &str, bits: u32, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows(name, BLOB, move |row| {
        let byte = |digits: &[u8]| {
            digits.iter().try_fold(0_u8, |byte, digit| {
                Some(byte << bits | char::from(*digit).to_digit(1 << bits)? as u8)
            })
        };
        let bytes = row.bytes(0).rchunks(8 / bits as usize).rev().map(byte);
        match bytes.collect::<Option<Vec<u8>>>() {
            Some(bytes) => Ok(bytes.into()),
            None => exec_err!(
                "'{}' is not made of digits in base {}",
                row.text(0),
                1 << bits
            ),
        }
    });
    kernel.bind(args, &format!("{name}(text)"), &[TEXT], 0)
}

pub(super) fn to_base(args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "to_base(number, radix[, min_length])";
    let kernel = Kernel::rows("to_base", TEXT, |row| {
        let (mut number @ 0.., radix @ 2..=36, width @ 0..=64) =
            (row.int(0), row.int(1), row.int(2))
        else {
            return exec_err!(
                "{USAGE} takes no negative number, a radix from 2 to 36 and a length up to 64"
            );
        };
        let mut digits = Vec::new();
        while number > 0 || digits.len() < width.max(1) as usize {
            digits.extend(char::from_digit((number % radix) as u32, radix as u32));
            number /= radix;
        }
        Ok(String::from_iter(digits.iter().rev().map(char::to_ascii_uppercase)).into())
    });
    kernel.bind(args, USAGE, &[Int64, Int64, Int64], 1)
}

pub(super) fn encode(args: Vec<Typed>) -> Result<Expr> {
    unary("encode", TEXT, BLOB, args, |row| {
        Ok(row.bytes(0).to_vec().into())
    })
}

/// Bytes that are not UTF-8 are an error, unless the mode is `replace` or `ignore`.
pub(super) fn decode(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("decode", TEXT, |row| {
        let mut text = String::new();
        for chunk in row.bytes(0).utf8_chunks() {
            text.push_str(chunk.valid());
            match row.text(1).to_ascii_lowercase().as_str() {
                _ if chunk.invalid().is_empty() => {}
                "replace" => text.extend(chunk.invalid().iter().map(|_| '?')),
                "ignore" => {}
                _ => {
                    return exec_err!(
                        "the blob is not UTF-8; decode(blob, 'replace') or 'ignore' goes on"
                    );
                }
            }
        }
        Ok(text.into())
    });
    kernel.bind(args, "decode(blob[, mode])", &[BLOB, TEXT], 1)
}

pub(super) fn to_base64(args: Vec<Typed>) -> Result<Expr> {
    // A literal is a blob, with its `\x` escapes.
    let literal = args.first().is_some_and(|arg| arg.text_literal().is_some());
    base64_of(if literal { BLOB } else { bytes_type(&args) }, args)
}

/// Snowflake's, which takes text as UTF-8.
pub(super) fn base64_encode(args: Vec<Typed>) -> Result<Expr> {
    base64_of(bytes_type(&args), args)
}

fn base64_of(from: DataType, args: Vec<Typed>) -> Result<Expr> {
    unary("to_base64", from, TEXT, args, |row| {
        Ok(STANDARD.encode(row.bytes(0)).into())
    })
}

pub(super) fn from_base64(args: Vec<Typed>) -> Result<Expr> {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        PAD.with_decode_allow_trailing_bits(true),
    );
    unary("from_base64", TEXT, BLOB, args, |row| {
        match LENIENT.decode(row.text(0)) {
            Ok(bytes) => Ok(bytes.into()),
            Err(error) => exec_err!("'{}' is not base64: {error}", row.text(0)),
        }
    })
}

/// Snowflake's.
pub(super) fn base64_decode_string(args: Vec<Typed>) -> Result<Expr> {
    decode(vec![Typed::of(from_base64(args)?, BLOB)])
}

pub(super) fn url_encode(text: &str) -> Cow<'_, str> {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'.')
        .remove(b'_')
        .remove(b'~');
    utf8_percent_encode(text, RESERVED).into()
}

pub(super) fn url_decode(args: Vec<Typed>) -> Result<Expr> {
    unary("url_decode", TEXT, TEXT, args, |row| {
        let decoded = percent_decode_str(row.text(0)).decode_utf8();
        let invalid = |_| exec_datafusion_err!("'{}' does not decode to UTF-8", row.text(0));
        Ok(decoded.map_err(invalid)?.into())
    })
}

/// A count of bytes with one decimal, which is cut off. `base` is 1000 or 1024.
pub(super) fn format_bytes(base: u64, args: Vec<Typed>) -> Result<Expr> {
    let units = match base {
        1000 => ["kB", "MB", "GB", "TB", "PB"],
        _ => ["KiB", "MiB", "GiB", "TiB", "PiB"],
    };
    let kernel = Kernel::rows(format!("format_bytes_{base}"), TEXT, move |row| {
        let sign = if row.int(0) < 0 { "-" } else { "" };
        let bytes = row.int(0).unsigned_abs();
        let Some(power) = (0..5_u32).rfind(|power| bytes >= base.pow(power + 1)) else {
            return Ok(format!("{sign}{bytes} byte{}", if bytes == 1 { "" } else { "s" }).into());
        };
        let (count, unit) = (bytes / base.pow(power), units[power as usize]);
        Ok(format!("{sign}{}.{} {unit}", count / base, count % base * 10 / base).into())
    });
    kernel.bind(args, "format_bytes(count)", &[Int64], 0)
}
