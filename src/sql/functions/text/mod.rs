//! Text: slices, edits, patterns, encodings and formats.
//!
//! The functions exported here have names that lists have too; the list macros hand text on to them.

mod edit;
mod encode;
mod format;
mod like;
mod matcher;
mod md5;
mod pattern;
mod pieces;
mod regexp;
mod similarity;
mod slice;
mod spec;

use datafusion::arrow::datatypes::DataType;

use super::Expand;
use crate::sql::types::TEXT;
pub use edit::repeat;
use edit::{Side, unary};
use like::Case;
pub use like::contains;
pub(super) use like::like_constant_pattern;
pub use pieces::concat;
use slice::Letters::{CodePoints, Graphemes};
pub use slice::{extract, length, slice};

const BLOB: DataType = DataType::Binary;

pub(super) const MACROS: &[(&str, Expand)] = by_name! {
    "!~" => |args| Ok(!regexp::matches(args)?),
    "!~*" => |args| Ok(!regexp::matches_any_case(args)?),
    "!~~" | "not_like_escape" => |args| like::unlike(Case::Exact, args),
    "!~~*" | "not_ilike_escape" => |args| like::unlike(Case::Any, args),
    "^@" | "prefix" | "starts_with" => like::starts_with,
    "__glob" | "~~~" => regexp::glob,
    "ascii" => encode::ascii,
    "base64" | "to_base64" => encode::to_base64,
    "bin" | "to_binary" => |args| encode::digits("bin", 1, args),
    "bit_length" => encode::bit_length,
    "char_length" | "character_length" => length,
    "chr" => encode::chr,
    "concat_ws" => pieces::concat_ws,
    "damerau_levenshtein" => similarity::damerau_levenshtein,
    "decode" => encode::decode,
    "editdist3" | "levenshtein" => similarity::levenshtein,
    "encode" => encode::encode,
    "ends_with" | "suffix" => like::ends_with,
    "format" => format::format,
    "format_bytes" | "formatreadablesize" | "pg_size_pretty" => |args| {
        encode::format_bytes(1024, args)
    },
    "formatreadabledecimalsize" => |args| encode::format_bytes(1000, args),
    "from_base64" => encode::from_base64,
    "from_binary" | "unbin" => |args| encode::from_digits("unbin", 1, args),
    "from_hex" | "unhex" => |args| encode::from_digits("unhex", 4, args),
    "hamming" | "mismatches" => similarity::hamming,
    "hex" | "to_hex" => |args| encode::digits("hex", 4, args),
    "ilike_escape" | "~~*" => |args| like::like(Case::Any, args),
    "instr" | "position" | "strpos" => slice::strpos,
    "jaccard" => similarity::jaccard,
    "jaro_similarity" => similarity::jaro,
    "jaro_winkler_similarity" => similarity::jaro_winkler,
    "lcase" | "lower" => |args| edit::lower().bind(args, "lower(text)", &[TEXT], 0),
    "left" => |args| slice::left(CodePoints, args),
    "left_grapheme" => |args| slice::left(Graphemes, args),
    "length_grapheme" => |args| slice::length_in(Graphemes, args),
    "like_escape" | "~~" => |args| like::like(Case::Exact, args),
    "lpad" => |args| edit::pad(Side::Left, args),
    "ltrim" => |args| edit::trim(Side::Left, args),
    "md5" => encode::md5,
    "md5_number" => encode::md5_number,
    "md5_number_lower" => |args| encode::md5_half("md5_number_lower", 8, args),
    "md5_number_upper" => |args| encode::md5_half("md5_number_upper", 0, args),
    "nfc_normalize" => |args| unary("nfc_normalize", edit::nfc_normalize, args),
    "octet_length" | "strlen" => encode::octet_length,
    "ord" | "unicode" => encode::unicode,
    "overlay" => slice::overlay,
    "parse_dirname" => pieces::parse_dirname,
    "parse_dirpath" => pieces::parse_dirpath,
    "parse_filename" => pieces::parse_filename,
    "parse_path" => pieces::parse_path,
    "printf" => format::printf,
    "regexp_escape" => |args| unary("regexp_escape", regexp::escape, args),
    "regexp_extract" => regexp::extract,
    "regexp_extract_all" => regexp::extract_all,
    "regexp_full_match" => regexp::full_match,
    "regexp_matches" | "~" => regexp::matches,
    "regexp_replace" => regexp::replace,
    "regexp_split_to_array" | "str_split_regex" | "string_split_regex" => regexp::split,
    "replace" => edit::replace,
    "reverse" => |args| unary("reverse", edit::reverse, args),
    "right" => |args| slice::right(CodePoints, args),
    "right_grapheme" => |args| slice::right(Graphemes, args),
    "rpad" => |args| edit::pad(Side::Right, args),
    "rtrim" => |args| edit::trim(Side::Right, args),
    "sha1" => encode::sha1,
    "sha256" => encode::sha256,
    "split" | "str_split" | "string_split" | "string_to_array" => pieces::string_split,
    "split_part" => pieces::split_part,
    "strip_accents" => |args| unary("strip_accents", edit::strip_accents, args),
    "substr" | "substring" => |args| slice::substring(CodePoints, args),
    "substring_grapheme" => |args| slice::substring(Graphemes, args),
    "to_base" => encode::to_base,
    "translate" => edit::translate,
    "trim" => |args| edit::trim(Side::Both, args),
    "ucase" | "upper" => |args| edit::upper().bind(args, "upper(text)", &[TEXT], 0),
    "url_decode" => encode::url_decode,
    "url_encode" => |args| unary("url_encode", encode::url_encode, args),
    "~*" => regexp::matches_any_case,
    // Snowflake's, BigQuery's and PostgreSQL's.
    "base64_decode_string" => encode::base64_decode_string,
    "base64_encode" => encode::base64_encode,
    "btrim" => |args| edit::trim(Side::Both, args),
    "byte_length" => encode::octet_length,
    "charindex" => slice::charindex,
    "edit_distance" | "editdistance" => similarity::levenshtein,
    "endswith" => like::ends_with,
    "initcap" => |args| unary("initcap", edit::initcap, args),
    "regexp_contains" => regexp::matches,
    "regexp_count" => regexp::count,
    "regexp_like" => regexp::full_match,
    "regexp_substr" => regexp::substr,
    "sha2" => encode::sha2,
    "startswith" => like::starts_with,
};
