//! The options of DuckDB's `copy ... to`.

use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::parquet::basic::Compression;
use itertools::Itertools;

use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Parquet,
    Csv,
    Json,
}

impl Format {
    fn named(name: &str) -> Option<Self> {
        match name.to_lowercase().as_str() {
            "parquet" => Some(Self::Parquet),
            "csv" | "tsv" => Some(Self::Csv),
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Parquet => "parquet",
            Self::Csv => "csv",
            Self::Json => "json",
        }
    }
}

/// Where and how rows are written as files outside the lake.
#[derive(Debug, Clone)]
pub(crate) struct Export {
    /// A file, or a folder if there are partitions.
    pub location: String,
    pub format: Format,
    /// Options for the function that reads the files, each with its value as SQL.
    pub read_options: Vec<(String, String)>,
    pub(super) header: bool,
    pub(super) delimiter: String,
    pub(super) quote: char,
    pub(super) escape: Option<char>,
    pub(super) null: String,
    /// Whether JSON is one array, rather than an object on each line.
    pub(super) array: bool,
    pub(super) codec: Option<String>,
    pub(super) row_group_rows: usize,
    pub(super) partition_by: Vec<String>,
    pub(super) writes_partition_columns: bool,
    in_folder: bool,
    /// Whether the files of earlier writes stay, unless one of the same name is written.
    pub(super) keeps_earlier: bool,
    pattern: String,
    extension: Option<String>,
}

impl Export {
    /// `fallback` is the format where neither the options nor the location's ending give one.
    pub fn new(location: &str, options: &[(String, String)], fallback: Format) -> Result<Self> {
        if location.trim().is_empty() {
            return Err(Error::Config("the location to write to is empty".into()));
        }
        let lower = location.to_lowercase();
        let mut endings = lower
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .split('.')
            .skip(1);
        let codec = match endings.clone().last() {
            Some("gz") => Some("gzip"),
            Some("zst") => Some("zstd"),
            _ => None,
        };
        let ending = endings.by_ref().collect_vec();
        let ending = ending.iter().rev().nth(usize::from(codec.is_some()));
        let is_delimited = options.iter().any(|(name, _)| name == "delimiter");
        let fallback = if is_delimited { Format::Csv } else { fallback };
        let mut export = Self {
            location: location.trim_end_matches('/').to_owned(),
            format: ending.and_then(|it| Format::named(it)).unwrap_or(fallback),
            read_options: Vec::new(),
            header: true,
            delimiter: ",".into(),
            quote: '"',
            escape: None,
            null: String::new(),
            array: false,
            codec: codec.map(str::to_owned),
            row_group_rows: 122_880,
            partition_by: Vec::new(),
            writes_partition_columns: false,
            in_folder: false,
            keeps_earlier: false,
            pattern: "data_{i}".into(),
            extension: None,
        };
        for (name, value) in options {
            (export.set(name, value))
                .map_err(|cause| Error::Config(format!("the write option `{name}` {cause}")))?;
        }
        match export.format {
            Format::Parquet => export.page_compression().map(drop)?,
            _ => export.file_compression().map(drop)?,
        }
        Ok(export)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let flag = || match value.trim().to_lowercase().as_str() {
            "true" | "1" | "" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err("must be true or false"),
        };
        let character = || {
            value
                .chars()
                .exactly_one()
                .map_err(|_| "must be one character")
        };
        let part_of_name = || match value.contains(['/', '\\']) || value.is_empty() {
            true => Err("must be part of a file's name, with no slash"),
            false => Ok(value.to_owned()),
        };
        match name {
            "format" => self.format = Format::named(value).ok_or("must be parquet, csv or json")?,
            "header" => self.header = flag()?,
            "delimiter" | "delim" | "sep" if value.is_empty() => return Err("is empty".into()),
            "delimiter" | "delim" | "sep" => self.delimiter = value.replace("\\t", "\t"),
            "quote" => self.quote = character()?,
            "escape" => self.escape = Some(character()?),
            "null" | "nullstr" => self.null = value.to_owned(),
            "array" => self.array = flag()?,
            "compression" | "codec" => self.codec = Some(value.to_lowercase()),
            "row_group_size" => {
                let rows = value.replace('_', "").parse().ok().filter(|rows| *rows > 0);
                self.row_group_rows = rows.ok_or("must be a number of rows")?;
            }
            "partition_by" => {
                let names = value.trim().trim_matches(['(', ')', '[', ']']).split(',');
                let names = names.map(|name| name.trim().trim_matches(['"', '\'']).to_owned());
                self.partition_by = names.filter(|name| !name.is_empty()).collect();
            }
            "write_partition_columns" => self.writes_partition_columns = flag()?,
            "per_thread_output" => self.in_folder = flag()?,
            "overwrite_or_ignore" => self.keeps_earlier |= flag()?,
            "append" if flag()? => {
                self.keeps_earlier = true;
                if !self.pattern.contains("{uuid}") {
                    self.pattern = "{uuid}".into();
                }
            }
            "filename_pattern" => self.pattern = part_of_name()?,
            "file_extension" => self.extension = Some(part_of_name()?),
            // These change no row, and overwriting is what every write does.
            "append"
            | "overwrite"
            | "use_tmp_file"
            | "compression_level"
            | "parquet_version"
            | "row_group_size_bytes"
            | "preserve_order" => {}
            _ => return Err("is not supported; remove it".into()),
        }
        Ok(())
    }

    pub(super) fn page_compression(&self) -> Result<Compression> {
        Ok(match self.codec.as_deref() {
            None | Some("snappy") => Compression::SNAPPY,
            Some("uncompressed" | "none") => Compression::UNCOMPRESSED,
            Some("gzip") => Compression::GZIP(Default::default()),
            Some("zstd") => Compression::ZSTD(Default::default()),
            Some("brotli") => Compression::BROTLI(Default::default()),
            Some("lz4" | "lz4_raw") => Compression::LZ4_RAW,
            Some(other) => return Err(no_codec(other, "snappy, gzip, zstd, brotli, lz4")),
        })
    }

    pub(super) fn file_compression(&self) -> Result<FileCompressionType> {
        Ok(
            match self
                .codec
                .as_deref()
                .filter(|_| self.format != Format::Parquet)
            {
                None | Some("uncompressed" | "none" | "auto") => FileCompressionType::UNCOMPRESSED,
                Some("gzip") => FileCompressionType::GZIP,
                Some("zstd") => FileCompressionType::ZSTD,
                Some(other) => return Err(no_codec(other, "gzip, zstd")),
            },
        )
    }

    pub(super) fn is_folder(&self) -> bool {
        self.in_folder || !self.partition_by.is_empty()
    }

    pub(super) fn extension(&self) -> String {
        let codec = match self
            .codec
            .as_deref()
            .filter(|_| self.format != Format::Parquet)
        {
            Some("gzip") => ".gz",
            Some("zstd") => ".zst",
            _ => "",
        };
        (self.extension.clone()).unwrap_or_else(|| format!("{}{codec}", self.format.name()))
    }

    /// The name of a file in the folder or in one of its partitions.
    pub(super) fn file_name(&self, id: uuid::Uuid) -> String {
        let mut stem = self.pattern.clone();
        if !stem.contains("{i}") && !stem.contains("{uuid}") {
            stem.push_str("{i}");
        }
        let id = id.to_string();
        let stem = stem.replace("{i}", "0").replace("{uuid}", &id);
        format!("{stem}.{}", self.extension())
    }

    /// Whether readers take the file at this path below the folder.
    pub(super) fn is_read(&self, path: &str) -> bool {
        path.matches('/').count() == self.partition_by.len()
            && !path.starts_with(".accrete-")
            && path.ends_with(&format!(".{}", self.extension()))
    }
}

fn no_codec(codec: &str, known: &str) -> Error {
    Error::Config(format!(
        "the compression `{codec}` is not one of {known} and uncompressed"
    ))
}
