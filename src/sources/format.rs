//! Which format a function or a file's name stands for.

use datafusion::datasource::file_format::file_compression_type::FileCompressionType;

use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Parquet,
    Csv,
    Json,
}

impl Format {
    pub(super) fn of_function(function: &str) -> Result<Self> {
        match function.trim_end_matches("_auto") {
            "read_parquet" | "parquet_scan" => Ok(Self::Parquet),
            "read_csv" => Ok(Self::Csv),
            "read_json" | "read_ndjson" => Ok(Self::Json),
            _ => Err(Error::Config(format!("`{function}` does not read files"))),
        }
    }

    pub(super) fn of_name(name: &str) -> Option<Self> {
        match extension(name).0.as_str() {
            "parquet" | "parq" | "pq" => Some(Self::Parquet),
            "csv" | "tsv" => Some(Self::Csv),
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            _ => None,
        }
    }

    /// The one format that all these names tell.
    pub(super) fn of_files<'a>(names: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut first = None;
        for name in names {
            let unknown = "its name tells no format; use read_parquet, read_csv or read_json";
            let format = Self::of_name(name).ok_or_else(|| Error::file(name, unknown))?;
            let (other, expected) = *first.get_or_insert((name, format));
            if format != expected {
                let cause = format!(
                    "its format is not that of {other}; use a pattern that matches one format"
                );
                return Err(Error::file(name, cause));
            }
        }
        first
            .map(|(_, format)| format)
            .ok_or_else(|| Error::Config("the list of files to read is empty".into()))
    }

    pub(super) fn function(self) -> &'static str {
        match self {
            Self::Parquet => "read_parquet",
            Self::Csv => "read_csv",
            Self::Json => "read_json",
        }
    }
}

/// The extension in lower case, and the compression that follows it: `a.CSV.gz` is `csv`, gzip.
pub(super) fn extension(name: &str) -> (String, FileCompressionType) {
    let name = name.to_ascii_lowercase();
    let mut endings = name.split('.').skip(1).collect::<Vec<_>>();
    let compression = match endings.last() {
        Some(&"gz") => FileCompressionType::GZIP,
        Some(&"zst") => FileCompressionType::ZSTD,
        _ => FileCompressionType::UNCOMPRESSED,
    };
    if compression.is_compressed() {
        endings.pop();
    }
    (endings.pop().unwrap_or_default().to_owned(), compression)
}
